import typing

import generate_keywords
import numpy as np
import pytest

import distseg
from distseg.cli.commands import cli
from distseg.core.options import SEGMENT_GROUPS, Options


def test_keyword_types_are_generated_from_current_declarations():
    assert generate_keywords.TARGET.read_text("utf-8") == generate_keywords.generate_source()


def test_segment_accepts_same_options_in_python_and_on_command_line():
    [keywords] = typing.get_args(typing.get_type_hints(distseg.segment)["options"])
    flags = {parameter.name for parameter in cli.commands["segment"].params}
    assert keywords.__optional_keys__ - {"progress"} == flags - {"inputs", "output", "overwrite", "as_json", "quiet"}


def test_from_keywords_normalises_values():
    keywords = {"k": np.int64(3), "context": 0, "nodata": " None", "memory_limit": "2GB", "select": "T=1, z=2"}
    options = Options.from_keywords(keywords, SEGMENT_GROUPS)
    assert type(options.clustering.k) is int
    assert options.features.context is None
    assert options.input.nodata == "none"
    assert options.input.axis_indices == {"t": 1, "z": 2}
    assert options.execution.memory_bytes == 2_000_000_000


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"k_max": 1}, "k_max=1 is invalid; use an integer from 2 to 1000"),
        ({"k": True}, "k=True is invalid"),
        ({"k": 2.5}, "k=2.5 is invalid"),
        ({"clip": float("nan")}, "clip=nan is invalid"),
        ({"rule": "best"}, "rule='best' is invalid; use one of auto"),
        ({"standardize": "no"}, "standardize='no' is invalid; use True or False"),
        ({"k_min": 30}, "k_min=30 exceeds the largest K to try, 25"),
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "workers= and scheduler= each"),
    ],
)
def test_from_keywords_spells_invalid_option_as_keyword(keywords, message):
    with pytest.raises(distseg.InputError, match=message):
        Options.from_keywords(keywords, SEGMENT_GROUPS)


def test_from_keywords_suggests_similar_name():
    with pytest.raises(TypeError, match="did you mean 'k_max'"):
        Options.from_keywords({"kmax": 3}, SEGMENT_GROUPS)
