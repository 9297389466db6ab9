"""Declare options, and validate their values. The declarations themselves are in `options`."""

import difflib
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple, dataclass_transform

from formlets.core.errors import OptionError


class Option(NamedTuple):
    """The declaration of one option, from which its validation, docstring entry and flag are generated.

    Attributes
    ----------
    help
        The description. It names other options in backticks, as Python spells them.
    python_type
        The accepted values, as a NumPy docstring lists them.
    validate
        Takes the option's name and a value other than None. Returns the normalised value, or raises.
    cli_type
        The type that the command line converts the text to, or a tuple of choices.
    cli_settings
        Further arguments of `click.Option`, such as `metavar`, `multiple` and `required`.
    """

    help: str
    python_type: str
    validate: Callable[[str, Any], Any]
    cli_type: type | tuple[str, ...]
    cli_settings: Mapping[str, Any]
    default: Any = None
    name: str = ""
    section: str = ""


def _declare(option: Option) -> Any:
    return field(default=option.default, metadata={"option": option})


def declare_choice(default: str | None, *others: str, help: str) -> Any:
    """Declare an option whose value is `default`, unless that is None, or one of `others`."""
    choices = (default, *others) if default else others

    def validate(name: str, value: Any) -> str:
        if value not in choices:
            raise OptionError(f"`{name}` must be one of {', '.join(choices)}, not {value!r}.")
        return str(value)

    python_type = "{" + ", ".join(f'"{choice}"' for choice in choices) + "}"
    return _declare(Option(help, python_type, validate, choices, {}, default))


def declare_flag(help: str) -> Any:
    """Declare a boolean option that is false by default."""

    def validate(name: str, value: Any) -> bool:
        if value not in (True, False):
            raise OptionError(f"`{name}` must be True or False, not {value!r}.")
        return bool(value)

    return _declare(Option(help, "bool", validate, bool, {"is_flag": True}, False))


def declare_number(
    number_type: type, low: float, high: float, help: str, default: float | None = None, **cli_settings: Any
) -> Any:
    """Declare an int or float option in the closed interval from `low` to `high`."""

    def validate(name: str, value: Any) -> Any:
        return check_number(name, value, number_type, low, high)

    return _declare(Option(help, number_type.__name__, validate, number_type, cli_settings, default))


def validate_text(name: str, value: Any) -> str:
    """Return a string or a path as a string."""
    if not isinstance(value, str | os.PathLike):
        raise OptionError(f"`{name}` must be a string, not {value!r}.")
    return os.fspath(value)


def declare_text(metavar: str, help: str, python_type: str = "str") -> Any:
    """Declare an option whose value is a string or a path."""
    return _declare(Option(help, python_type, validate_text, str, {"metavar": metavar}))


def declare_object(
    metavar: str,
    python_type: str,
    help: str,
    default: Any = None,
    validate: Callable[[str, Any], Any] = lambda _, value: value,
    **cli_settings: Any,
) -> Any:
    """Declare an option that is text on the command line, and may be another object in Python."""

    def validate_object(name: str, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else validate(name, value)

    cli_settings["metavar"] = metavar
    return _declare(Option(help, python_type, validate_object, str, cli_settings, default))


def declare_labels(help: str, **cli_settings: Any) -> Any:
    """Declare an option that names one label or several. Its flag may be repeated."""
    return declare_object("LABEL", "str or list of str", help, (), multiple=True, **cli_settings)


def check_number(name: str, value: Any, number_type: type, low: float, high: float = math.inf) -> Any:
    """Return `value` as a plain int or float. Raise unless it is one between `low` and `high`."""
    is_integer = number_type is int
    is_number = isinstance(value, numbers.Integral if is_integer else numbers.Real)
    if isinstance(value, bool) or not (is_number and low <= value <= high):
        limits = f"from {low:g} to {high:g}" if high < math.inf else f"of at least {low:g}"
        raise OptionError(f"`{name}` must be a {'whole ' * is_integer}number {limits}, not {value!r}.")
    return number_type(value)


def as_labels(labels: str | Iterable[str]) -> tuple[str, ...]:
    """Return one label or several as a tuple without duplicates."""
    return (labels,) if isinstance(labels, str) else tuple(dict.fromkeys(labels))


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True, eq=False, repr=False)
class Options:
    """A group of options, each validated against its declaration. None selects an option's default.

    Every subclass is a frozen dataclass.
    """

    section: ClassVar[str] = "Options"
    """The heading that --help lists the group's options under."""

    def __init_subclass__(cls) -> None:
        # Generating a docstring, __eq__, __hash__ and __repr__ for each group would slow start-up.
        cls.__doc__ = cls.__doc__ or "A group of options."
        dataclass(cls, frozen=True, eq=False, repr=False)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"

    def __post_init__(self) -> None:
        for member in fields(self):
            value = getattr(self, member.name)
            value = (
                member.default if value is None else member.metadata["option"].validate(member.name, value)
            )
            object.__setattr__(self, member.name, value)

    @classmethod
    def pick(cls, *names: str, exclude: str = "") -> list[Option]:
        """Return the declarations of the options `names`, or by default of all except `exclude`."""
        options = {member.name: member.metadata["option"] for member in fields(cls) if member.name != exclude}
        return [options[name]._replace(name=name, section=cls.section) for name in names or options]

    @classmethod
    def collect(cls, *values: Any) -> dict[str, Any]:
        """Return by name those `values` that are not None. They follow the order of the declarations."""
        pairs = zip(fields(cls), values, strict=False)
        return {member.name: value for member, value in pairs if value is not None}

    @property
    def specified(self) -> dict[str, Any]:
        """The options that are neither None nor False."""
        values = {member.name: getattr(self, member.name) for member in fields(self)}
        return {name: value for name, value in values.items() if value is not None and value is not False}


def split_options(
    options: Mapping[str, Any], *groups: type[Options], explicit: type[Options] = Options
) -> list[Any]:
    """Build one instance of each of `groups` from keyword arguments. Raise for a keyword that none declares.

    `explicit` holds the caller's named parameters, which serve only as suggestions for a misspelled keyword.
    """
    known = [option.name for group in groups for option in fields(group)]
    for name in options:
        if name not in known:
            candidates = [*known, *(option.name for option in fields(explicit))]
            similar = difflib.get_close_matches(name, candidates, 1)
            hint = f"Did you mean {similar[0]}?" if similar else f"The shared options are {', '.join(known)}."
            raise OptionError(f"There is no option {name!r}. {hint}")
    return [
        group(**{option.name: options[option.name] for option in fields(group) if option.name in options})
        for group in groups
    ]
