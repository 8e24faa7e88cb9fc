"""Renders the page of an accuracy assessment. Jinja escapes every name, and the page's policy forbids requests."""

import jinja2

from distseg.core.paths import get_file_name
from distseg.core.version import VERSION
from distseg.postprocessing.assessment import Assessment


def render_assessment(assessment: Assessment) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("distseg.report"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template("assessment.html").render(
        assessment=assessment,
        labels_name=get_file_name(assessment.labels_name),
        reference_name=get_file_name(assessment.reference_name),
        version=VERSION,
    )
