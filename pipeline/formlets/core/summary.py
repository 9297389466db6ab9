"""Typed summaries of results: their fields, their text, their warnings and what decides the exit status.

Each subject adds its own subclass, to which its record in `formlets.core.kinds` refers.
"""

import copy
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Self, dataclass_transform

from formlets.core.errors import format_count, format_list, strip_markup, warn_user
from formlets.core.kinds import KINDS
from formlets.core.summary_text import escape_control_characters, format_counts, format_setting

if TYPE_CHECKING:
    import xarray

DEFAULT_CROSSING_REMEDY = 'with `kind="formlet"`'
MAX_PRINTED = 20
"""Maximum number of names, failures or blocks in each list of a summary's text."""


@dataclass_transform(kw_only_default=True, eq_default=False)
class BaseSummary(dict[str, Any]):
    """A JSON-serializable dict whose keys are also typed attributes, declared as in a dataclass.

    An optional field that is None has no key. The class is not a true dataclass, because pandas and Dask
    would then convert it by its fields instead of treating it as a dict.
    """

    def __init_subclass__(cls) -> None:
        for name in cls.__annotations__:
            setattr(cls, name, _make_key_property(name))

    def __init__(self, **fields: Any) -> None:
        super().__init__({name: value for name, value in fields.items() if value is not None})

    def __or__(self, other: Mapping[str, Any]) -> Self:  # type: ignore[override]
        merged = copy.copy(self)
        merged.update(other)
        return merged

    @property
    def has_failures(self) -> bool:
        """Whether some shapes failed, for which a command exits with status 3."""
        return False


def _make_key_property(name: str) -> property:
    return property(lambda summary: summary.get(name), lambda summary, value: summary.update({name: value}))


class Summary(BaseSummary):
    """The summary of a table of shapes. Subclasses extend its text through the `describe_` methods."""

    kind: str
    shapes: int
    first_names: list[str]
    flags: dict[str, int]
    labels: dict[str, list[Any]]
    failed: int
    failures: list[dict[str, str]]
    usable: int | None = None
    settings: dict[str, Any] | None = None
    left_out: dict[str, int] | None = None
    unmatched: dict[str, Any] | None = None
    damaged: list[dict[str, Any]] | None = None

    @property
    def usable_count(self) -> int:
        """The number of shapes with a result. A command exits with status 1 if it is 0."""
        return self.shapes - self.failed if self.usable is None else self.usable

    @property
    def has_failures(self) -> bool:
        return self.failed > 0

    def warn(self, crossing_remedy: str = DEFAULT_CROSSING_REMEDY) -> None:
        """Warn of the shapes that failed, have no labels or self-intersect."""
        if self.failed:
            first = self.failures[0]
            warn_user(f"{format_count(self.failed, 'shape')} failed. {first['name']!r} {first['message']}")
        warn_of_unmatched(self.unmatched)
        warn_of_crossings(self.flags.get("crossing", 0), self.shapes, crossing_remedy)

    def format_text(self, with_contents: bool = True) -> str:
        """Return the text for a terminal. `with_contents` adds the settings, names and labels."""
        return "\n".join(map(escape_control_characters, self.describe(with_contents)))

    def describe(self, with_contents: bool) -> Iterator[str]:
        """Yield every line of the text."""
        yield self.format_headline()
        if with_contents:
            yield from self.describe_contents()
        yield from self.describe_details()
        yield from self._describe_input_issues()
        yield from self.describe_quality()
        yield from self._describe_failures()
        yield from self.describe_tables()
        if self.damaged is not None:
            yield "Every block that was written passes its checksum."

    def format_headline(self) -> str:
        return f"{KINDS[self.kind].title} {format_count(self.shapes, 'shape')}"

    def get_fixed_settings(self) -> dict[str, Any]:
        """Return the settings that are specified, and that apply to the whole result."""
        return {name: value for name, value in (self.settings or {}).items() if value is not None}

    def describe_contents(self) -> Iterator[str]:
        if settings := self.get_fixed_settings():
            yield "Settings: " + ", ".join(f"{name} {format_setting(v)}" for name, v in settings.items())
        yield f"Names: {format_list(self.first_names, self.shapes)}"
        for label, values in self.labels.items():
            yield f"Label {label}: {', '.join(map(str, values[:6]))}{', ...' * (len(values) > 6)}"

    def describe_details(self) -> Iterator[str]:
        """Yield the lines that precede the flags."""
        yield from ()

    def describe_quality(self) -> Iterator[str]:
        """Yield the lines that precede the failures."""
        yield from ()

    def describe_tables(self) -> Iterator[str]:
        """Yield the lines that follow the failures."""
        yield from ()

    def _describe_input_issues(self) -> Iterator[str]:
        if self.flags:
            yield f"Flags: {format_counts(self.flags)}"
        if self.left_out:
            yield f"Left out: {format_counts(self.left_out)}"
        headings = {"shapes": "Not in the table of labels", "rows": "In the table of labels only"}
        for side, heading in headings.items():
            if self.unmatched and (count := self.unmatched[side]):
                yield f"{heading}: {format_list(self.unmatched[f'first_{side}'], count, MAX_PRINTED)}"

    def _describe_failures(self) -> Iterator[str]:
        printed = self.failures[:MAX_PRINTED]
        for failure in printed:
            file_name = PurePath(failure["source"]).name
            source = "" if failure["name"].endswith(file_name) else f" in {file_name}"
            yield f"Failed: '{failure['name']}'{source} {strip_markup(failure['message'])}"
        if self.failed > len(printed) > 0:
            yield f"... and {self.failed - MAX_PRINTED:,} more failed."


class ProgressSummary(Summary):
    """The summary of a result whose rows are computed one block at a time, and may be unfinished."""

    done: int
    pending: int

    @property
    def usable_count(self) -> int:
        return self.done

    def format_states(self) -> str:
        return format_counts({"done": self.done, "failed": self.failed, "pending": self.pending})


def warn_of_unmatched(unmatched: Mapping[str, Any] | None) -> None:
    """Warn of the shapes and the rows of a label table that did not join."""
    if unmatched and (count := unmatched["shapes"] + unmatched["rows"]):
        names = format_list(unmatched["first_shapes"] + unmatched["first_rows"], count)
        warn_user(f"Unmatched names between the label table and the shapes: {names}.")


def warn_of_unusable(result: xarray.Dataset) -> xarray.Dataset:
    """Warn of the shapes whose results are NaN, unless `result` is lazy. Return `result`."""
    messages = result["message"]
    if not messages.chunks and (names := result["name"].values[messages.values != ""].tolist()):
        count = format_count(len(names), "shape")
        warn_user(f"{count} could not be used, and got NaN: {format_list(names)}.")
    return result


def warn_of_crossings(count: int, total: int, remedy: str = DEFAULT_CROSSING_REMEDY) -> None:
    """Warn that `count` of `total` outlines self-intersect, unless `count` is 0."""
    if count:
        warn_user(f"{count:,} of {format_count(total, 'shape')} self-intersect. None do {remedy}.")
