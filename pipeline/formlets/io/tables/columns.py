"""Map table columns to roles, from their names and from the option `columns`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from formlets.core.errors import AmbiguousFormatError, FormatError, OptionError, format_list
from formlets.core.options import ReadOptions
from formlets.io.tables.text import strip_formula_escape

NAME_WORDS = ("name", "id", "specimen", "shape", "outline", "individual", "object", "roi", "contour", "cell")
OBJECT_WORDS = ("leaf", "seed", "nucleus", "particle", "polygon")
_NAME_PATTERNS = (
    *(f"{word}(id|name)?" for word in NAME_WORDS),
    *(r".+(id|name)", "|".join(OBJECT_WORDS), "label", "sample", "file", "image"),
)
# These words end in "id" like "leafid", but are not identifiers.
_FALSE_ID_SUFFIX = re.compile(
    r"(.*[\W_])?((in)?valid|hybrid|grid|centroid|[a-z]+ploid|solid|acid|fluid|lipid)", re.I
)
_ROLE_PATTERNS = {
    "ring": "ring",
    "hole": "hole",
    "order": "order|point|vertex|landmark|lm|seq|sequence",
    "role": "role",
    "y_down": "ydown",
    "unit": "xyunit",
}
_AXIS_WORD = r"(?:coords?|coordinates?|pos|position|points?|vertex|lm|landmark|p|pt|px|pixels?|[mcuµn]?m)?"
_LONG = re.compile(rf"{_AXIS_WORD}([xy]){_AXIS_WORD}")
_WIDE = re.compile(rf"{_AXIS_WORD}(?:([xyz]){_AXIS_WORD}(\d{{1,9}})|(\d{{1,9}})([xyz]))")
_UNIT = re.compile(r"[(\[]([^()\[\]]*)[)\]]\s*$")


@dataclass
class ColumnMapping:
    """The column indices for each role. A long table has one x column, and a wide table has many.

    `explicit` holds the columns from the option `columns`, and `name_candidates` those that may name the
    shapes, most likely first. `skip_rows` is the number of rows before the data.
    """

    names: list[str]
    x: list[int]
    y: list[int]
    explicit: dict[str, list[int]]
    skip_rows: int = 1
    has_header: bool = True
    name_candidates: list[int] = field(default_factory=list)
    roles: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        assigned = {i for indices in self.explicit.values() for i in indices}
        for role, words in _ROLE_PATTERNS.items():
            matching = self.find_matching(f"({words})(id|index|number|no)?") if len(self.x) == 1 else []
            if candidates := self.explicit.get(role) or [i for i in matching if i not in assigned]:
                self.roles[role] = candidates[0]
        self.name_candidates = [i for i in find_name_columns(self.names) if i in self.unassigned]

    @property
    def unassigned(self) -> list[int]:
        """The columns that may be names or labels."""
        assigned = {*self.x, *self.y, *self.roles.values(), *self.explicit.get("ignore", ())}
        return [i for i in range(len(self.names)) if i not in assigned]

    @property
    def unit(self) -> str:
        """The unit in brackets in the name of the first x column, or else the empty string."""
        match = _UNIT.search(self.names[self.x[0]])
        return match[1].strip() if match else ""

    def find_matching(self, pattern: str) -> list[int]:
        """Return the `unassigned` columns whose normalised names match `pattern`."""
        return [i for i in self.unassigned if re.fullmatch(pattern, normalise_column_name(self.names[i]))]

    def format_reference(self, index: int) -> str:
        """Return the column's name if it is valid in the option `columns`, or else its 1-based index."""
        return self.names[index] if re.fullmatch(r"[\w .-]+", self.names[index]) else str(index + 1)


def normalise_column_name(column_name: str) -> str:
    """Return `column_name` in lower case, without its unit and punctuation."""
    return re.sub(r"[\W_]", "", _UNIT.sub("", column_name)).lower()


def find_name_columns(names: Sequence[str]) -> list[int]:
    """Return the indices of the columns whose `names` suggest a shape name, most likely first."""
    keys = {i: normalise_column_name(n) for i, n in enumerate(names) if not _FALSE_ID_SUFFIX.fullmatch(n)}
    matches = (i for pattern in _NAME_PATTERNS for i, key in keys.items() if re.fullmatch(pattern, key))
    return list(dict.fromkeys(matches))


def parse_column_names(row: Sequence[str]) -> list[str]:
    """Return the cells of a header row without a leading "#" or formula escape."""
    return [strip_formula_escape(cell.strip().removeprefix("#").strip()) for cell in row]


def move_named_index_to_columns(frame: Any) -> Any:
    """Return a data frame with the levels of a named index as columns, unless it has such columns already."""
    levels = [level for level, name in enumerate(frame.index.names) if name not in frame.columns]
    return frame.reset_index(levels) if levels and frame.index.names != [None] else frame


def deduplicate_column_names(column_names: Sequence[str], indices: Iterable[int]) -> dict[str, int]:
    """Map unique names to `indices`. A duplicate or empty name is suffixed with its 1-based index."""
    index_by_name: dict[str, int] = {}
    for index in indices:
        column_name = column_names[index] or f"column{index + 1}"
        while column_name in index_by_name:
            column_name += str(index + 1)
        index_by_name[column_name] = index
    return index_by_name


def parse_columns_option(options: ReadOptions) -> dict[str, str]:
    """Return the text that the option `columns` gives for each role."""
    pairs = [pair.partition("=") for pair in options.columns.split(",")] if options.columns else []
    text_by_role = {role.strip().lower(): text.strip() for role, _, text in pairs}
    is_known = text_by_role.keys() <= {"name", "x", "y", "ignore", *_ROLE_PATTERNS}
    if not (is_known and all(text_by_role.values())) or ("x" in text_by_role) != ("y" in text_by_role):
        raise OptionError(f"`columns` must look like name=leaf,x=col,y=row, not {options.columns!r}.")
    return text_by_role


def resolve_columns_option(column_names: list[str], options: ReadOptions) -> dict[str, list[int]]:
    """Return the indices per role for the option `columns`: names or 1-based indices, joined by "+"."""
    index_by_name = {str(index + 1): index for index in range(len(column_names))}
    index_by_name |= {name.casefold(): index for index, name in reversed(list(enumerate(column_names)))}
    indices_by_role = {}
    for role, text in parse_columns_option(options).items():
        requested = [text] if text.casefold() in index_by_name else [part.strip() for part in text.split("+")]
        if unknown := [name for name in requested if name.casefold() not in index_by_name]:
            raise FormatError(f"has no column {unknown[0]!r}, only {format_column_names(column_names)}.")
        indices_by_role[role] = [index_by_name[name.casefold()] for name in requested]
    if len(indices_by_role.get("x", ())) != len(indices_by_role.get("y", ())):
        raise OptionError("`columns` must list as many columns for x as for y.")
    return indices_by_role


def format_column_names(column_names: Sequence[str]) -> str:
    """Format up to 12 column names for an error message."""
    return format_list([repr(column_name) for column_name in column_names], max_count=12)


def find_coordinate_columns(column_names: Sequence[str]) -> tuple[list[int], list[int]] | None:
    """Return the indices of the x columns and y columns, or None if no column names match."""
    keys = [normalise_column_name(column_name) for column_name in column_names]
    wide: dict[str, dict[int, int]] = {"x": {}, "y": {}, "z": {}}
    long: dict[str, list[int]] = {"x": [], "y": []}
    for index, key in enumerate(keys):
        if match := _WIDE.fullmatch(key):
            wide[match[1] or match[4]][int(match[2] or match[3])] = index
        elif match := _LONG.fullmatch(key):
            long[match[1]].append(index)
    if len(wide["x"]) >= 3 and wide["y"]:
        if wide["z"]:
            raise FormatError("has z columns: these are 3D points, and formlets are for 2D outlines.")
        if unpaired := sorted(wide["x"].keys() ^ wide["y"].keys()):
            raise FormatError(f"has only one of the columns x{unpaired[0]} and y{unpaired[0]}.")
        return [wide["x"][n] for n in sorted(wide["x"])], [wide["y"][n] for n in sorted(wide["y"])]
    x, y = ([index for index in long[axis] if keys[index] == axis] or long[axis] for axis in "xy")
    if x and y and (len(x) != len(y) or len(x) == 2):
        listed = format_column_names(column_names)
        raise AmbiguousFormatError(f'has several x or y columns in {listed}. Pass `columns="x=...,y=..."`.')
    return (x, y) if x and y else None
