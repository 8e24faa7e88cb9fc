"""Declaration of options. One dataclass field yields an option's default, validation, flag and help."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from distseg.core.errors import InputError, format_option

# A parser returns the normalised value, or raises ValueError with a description of the accepted values.
type Parser = Callable[[Any], Any]


@dataclass(frozen=True)
class Integer:
    minimum: int
    maximum: int | None = None

    def __call__(self, value: Any) -> int:
        is_integer = hasattr(value, "__index__") or (isinstance(value, float) and value.is_integer())
        is_in_range = is_integer and value >= self.minimum and (self.maximum is None or value <= self.maximum)
        if isinstance(value, bool) or not is_in_range:
            bounds = f"of at least {self.minimum}" if self.maximum is None else f"from {self.minimum} to {self.maximum}"
            raise ValueError(f"an integer {bounds}")
        return int(value)


@dataclass(frozen=True)
class Real:
    exclusive_maximum: float

    def __call__(self, value: Any) -> float:
        is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_real and 0 <= float(value) < self.exclusive_maximum):
            raise ValueError(f"a number from 0 to below {self.exclusive_maximum:,.0f}")
        return float(value)


@dataclass(frozen=True)
class Choice:
    values: tuple[str, ...]

    def __call__(self, value: Any) -> str:
        if value not in self.values:
            raise ValueError(f"one of {', '.join(self.values)}")
        return str(value)


def parse_flag(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("True or False")
    return bool(value)


@dataclass(frozen=True)
class OptionSpec:
    """The declaration of one option, apart from its name and default."""

    help: str | None  # An option without help has no command-line flag.
    metavar: str | None = None
    parser: Parser | None = None
    default_text: str | None = None  # The help shows this where the default value is None.
    is_zero_disabled: bool = False  # Whether 0 is normalised to None.
    is_multiple: bool = False  # Whether the flag can be repeated.
    is_stored: bool = False  # Whether a model stores the fit's value, as the default when it is applied.


def declare_option(
    help: str | None, metavar: str | None = None, parser: Parser | None = None, *, default: Any = None, **settings: Any
) -> Any:
    """Return a field of an `OptionGroup`. The parameters are those of `OptionSpec`."""
    return dataclasses.field(default=default, metadata={"spec": OptionSpec(help, metavar, parser, **settings)})


@dataclass(frozen=True)
class OptionGroup:
    """Options that are validated and normalised on construction. Subclasses use `declare_option` for every field."""

    title: ClassVar[str]  # The heading of the group in the help.

    def __post_init__(self) -> None:
        for name, spec in self.get_specs().items():
            value = getattr(self, name)
            if value is None or spec.parser is None:
                continue
            try:
                parsed = spec.parser(value)
            except InputError:
                raise
            except ValueError as error:
                raise InputError(f"{format_option(name, value)} is invalid; use {error}.") from None
            object.__setattr__(self, name, None if spec.is_zero_disabled and not parsed else parsed)

    @classmethod
    def get_specs(cls) -> dict[str, OptionSpec]:
        return {field.name: field.metadata["spec"] for field in dataclasses.fields(cls)}

    def get_non_default_values(self) -> dict[str, Any]:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        # A value may be an array, which has no truth value to compare by.
        return {
            field.name: value
            for field, value in values
            if not (isinstance(value, int | float | str | None) and value == field.default)
        }


def filter_options(options: Mapping[str, Any], *groups: type[OptionGroup]) -> dict[str, Any]:
    """Return the keyword arguments that belong to `groups` and are not None."""
    names = {name for group in groups for name in group.get_specs()}
    return {name: value for name, value in options.items() if name in names and value is not None}
