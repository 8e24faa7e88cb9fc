"""Command-line flags, generated from the declarations in `distseg.core.options`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import click

from distseg.core.errors import format_flag
from distseg.core.option_fields import Choice, Integer, OptionGroup, OptionSpec, Real, parse_flag

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class SectionedOption(click.Option):
    """An option that the help lists under the heading `section`."""

    def __init__(self, *args: Any, section: str, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.section = section


class SectionedCommand(click.Command):
    """A command whose help lists its own options first, and then each option group under its heading."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "section", "Options"), []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def combine_decorators(*decorators: Decorator) -> Decorator:
    def apply_decorators(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def add_option_groups(groups: Sequence[type[OptionGroup]]) -> Decorator:
    """Add a flag for each option of `groups`. A flag that is not given passes None, and the API applies the default."""
    return combine_decorators(
        *(
            _create_flag(field.name, field.default, spec, group.title)
            for group in groups
            for field, spec in zip(dataclasses.fields(group), group.get_specs().values(), strict=True)
            if spec.help
        )
    )


def add_output_option(metavar: str, help: str, **settings: Any) -> Decorator:
    return combine_decorators(
        click.option("-o", "--output", metavar=metavar, help=help, **(settings or {"required": True})),
        click.option("--overwrite", is_flag=True, help="Replace outputs that exist."),
    )


def _create_flag(name: str, default: object, spec: OptionSpec, section: str) -> Decorator:
    settings: dict[str, Any] = {"multiple": spec.is_multiple}
    match spec.parser:
        case Integer():
            settings["type"] = int
        case Real():
            settings["type"] = float
        case Choice(values):
            settings["type"] = click.Choice(values, case_sensitive=False)
        case parser if parser is parse_flag:
            settings["is_flag"] = True
    default_text = spec.default_text or (None if default is None or default is False else str(default))
    help = f"{spec.help}  [default: {default_text}]" if default_text else spec.help
    return click.option(
        format_flag(name),
        name,
        cls=SectionedOption,
        section=section,
        metavar=spec.metavar,
        help=help,
        default=None,
        **settings,
    )


inputs_argument = click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
labels_option = add_output_option("LABELS", "The labels: .tif, .zarr, .png, .ome.tif or .ome.zarr.")
field_option = click.option(
    "--field", metavar="NAME", help="The reference's field that holds the classes.  [default: classification or class]"
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
verbosity_options = combine_decorators(
    json_option, click.option("--quiet", "-q", is_flag=True, help="Print no progress, notes or table.")
)
