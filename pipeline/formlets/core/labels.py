"""Label columns and their type inference.

A column holds integers, floats, booleans or text. A missing value is NaN or the empty string. Readers of text
files cannot infer a column's type until they have read all of it, so they return the dtype `UNTYPED`, which
`LabelTypes` resolves once for the whole input.
"""

import math
import numbers
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from formlets.core.schema import TEXT

UNTYPED = np.dtypes.StringDType()
"""The dtype of raw label text whose type has not been inferred yet."""

# A leading zero, over 15 digits or a bare exponent mark an id such as 007, a barcode or the well 2E10.
_INTEGER_PATTERN = r"[-+]?(0|[1-9]\d{0,14})"
_LITERAL_PATTERNS = {
    "missing": r"",
    "not available": r"na|nan|n/a|#n/a|null",
    "boolean": r"true|false",
    "integer": _INTEGER_PATTERN,
    "float": rf"({_INTEGER_PATTERN}\.\d*|[-+]?\.\d+)(e[-+]?\d+)?|{_INTEGER_PATTERN}e[-+]\d+",
    "comma that may group thousands": r"[-+]?[1-9]\d{0,2},\d{3}",
    "decimal comma": rf"{_INTEGER_PATTERN},\d+(e[-+]?\d+)?",
}
_PATTERNS = {spelling: re.compile(pattern, re.I | re.A) for spelling, pattern in _LITERAL_PATTERNS.items()}
_MISSING_LITERAL_TYPES = {"missing", "not available"}
_NUMERIC_LITERAL_TYPES = {"integer", "float", "comma that may group thousands", "decimal comma"}
_ID_COLUMN_NAME = re.compile(r"(?i:(.*[\W_])?id)|.*[a-z](ID|Id)")


def format_label_value(value: Any) -> str:
    """Format one value as text. A missing value is empty, and an integral float has no decimal point."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bytes):
        # Distinct ids must stay distinct.
        text = value.decode(errors="replace")
        return value.hex() if "\ufffd" in text else text
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    text = str(value)
    # The last two are the missing values of pandas.
    return "" if value is None or text in ("<NA>", "NaT") else text.removesuffix(" 00:00:00")


def as_text(values: Any) -> np.ndarray:
    """Format each value of a column with `format_label_value`."""
    items = values.tolist() if isinstance(values, np.ndarray) else values
    return np.array([item if type(item) is str else format_label_value(item) for item in items], TEXT)


def as_untyped(values: Any) -> np.ndarray:
    """Format a column as `UNTYPED` text, whose type is inferred later."""
    return as_text(values).astype(UNTYPED)


def as_label_column(values: Any) -> np.ndarray:
    """Make a column from Python or NumPy values, which keep their type. Dates become text."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "bif":
        return values.astype({"b": bool, "i": np.int64, "f": float}[values.dtype.kind], copy=False)
    if isinstance(values, np.ndarray) and values.dtype.kind in "Mm":
        values = values.astype(f"{values.dtype.kind}8[us]")
    items = values.tolist() if isinstance(values, np.ndarray) else list(values)
    if set(map(type, items)) <= {str}:
        return np.array(items, TEXT)
    texts = as_text(items)
    present = [item for item, text in zip(items, texts, strict=True) if text]
    is_complete = len(present) == len(items)
    if is_complete and all(isinstance(item, bool | np.bool_) for item in present):
        return np.array(items, bool)
    if not present or not all(map(_is_number, present)):
        return texts
    if is_complete and all(isinstance(item, numbers.Integral) for item in present):
        return np.array(items, np.int64)
    return np.array([item if text else np.nan for item, text in zip(items, texts, strict=True)], float)


def _is_number(item: Any) -> bool:
    """Return whether `item` is numeric. Integers that a float cannot hold exactly are treated as ids."""
    if isinstance(item, numbers.Integral):
        return not isinstance(item, bool) and abs(int(item)) < 2**53
    return isinstance(item, numbers.Real)


def is_missing(values: np.ndarray) -> np.ndarray:
    """Return a mask of a column's missing values."""
    if values.dtype.kind == "f":
        return np.isnan(values)
    return values == "" if values.dtype.kind in "OT" else np.zeros(len(values), bool)


def make_missing_column(length: int) -> np.ndarray:
    """Return a column of missing values, which adopts the dtype of any column it is concatenated with."""
    return np.full(length, "", UNTYPED)


def concatenate_columns(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate columns in a dtype that can hold all their values."""
    if len({column.dtype.kind for column in columns}) == 1:
        return np.concatenate(columns)
    kinds = {column.dtype.kind for column in columns if not is_missing(column).all()}
    if kinds and kinds <= {"i", "f"}:
        numeric = [c if c.dtype.kind in "if" else np.full(len(c), np.nan) for c in columns if len(c)]
        return np.concatenate(numeric)
    return np.concatenate([as_text(column) for column in columns]).astype(TEXT if "O" in kinds else UNTYPED)


def select_values(mask: np.ndarray, where_true: np.ndarray, where_false: np.ndarray) -> np.ndarray:
    """Select values like `np.where`, in a dtype that can hold the selected values."""
    if mask.all() or not mask.any():
        return where_true if mask.all() else where_false
    selected = concatenate_columns([where_true[mask], where_false[~mask]])
    return selected[compute_merge_order(mask)]


def compute_merge_order(mask: np.ndarray) -> np.ndarray:
    """Return the indices that restore the row order of ``concatenate([rows[mask], rows[~mask]])``."""
    return np.argsort(np.argsort(~mask, kind="stable"))


def parse_numbers(values: np.ndarray) -> np.ndarray:
    """Return a column as floats, with NaN for non-numeric values."""
    if values.dtype.kind in "bif":
        return values.astype(float)
    texts = values.tolist()
    parsed = {text: _parse_number(text) for text in set(texts)}
    return np.array([parsed[text] for text in texts], float)


def _parse_number(text: str) -> float:
    try:
        return math.nan if "_" in text else float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        return math.nan


def classify_literal(text: str) -> str:
    """Return the key of `_LITERAL_PATTERNS` that `text` matches, or "text"."""
    text = text.strip().replace("−", "-")
    return next((name for name, pattern in _PATTERNS.items() if pattern.fullmatch(text)), "text")


def _collect_literal_types(values: np.ndarray) -> set[str]:
    if values.dtype.kind in "bif":
        return {{"b": "boolean", "i": "integer", "f": "float"}[values.dtype.kind]}
    if values.dtype.kind == "O":
        return {"missing" if is_missing(values).all() else "text"}
    literal_types = set()
    for text in set(values.tolist()):
        literal_types.add(classify_literal(text))
        if "text" in literal_types:
            break
    return literal_types


class LabelTypes:
    """Infers one dtype for each label from all the blocks of an input."""

    def __init__(self) -> None:
        self._literal_types: dict[str, set[str]] = defaultdict(set)
        self._rows_with_label: Counter[str] = Counter()
        self._rows = 0

    def update(self, labels: Mapping[str, np.ndarray], rows: int) -> None:
        """Record the literal types in the labels of one block of `rows` rows."""
        self._rows += rows
        for label, values in labels.items():
            is_id = values.dtype == UNTYPED and _ID_COLUMN_NAME.fullmatch(label)
            self._literal_types[label] |= {"text"} if is_id else _collect_literal_types(values)
            self._rows_with_label[label] += rows

    @property
    def dtypes(self) -> dict[str, np.dtype]:
        """The type of each label that was observed, in the order of their first appearance."""
        return {label: self._infer_dtype(label) for label in self._literal_types}

    def _infer_dtype(self, label: str) -> np.dtype:
        present = self._literal_types[label] - _MISSING_LITERAL_TYPES
        is_complete = present == self._literal_types[label] and self._rows_with_label[label] == self._rows
        if is_complete and present in ({"boolean"}, {"integer"}):
            return np.dtype(bool if present == {"boolean"} else np.int64)
        is_ambiguous = "comma that may group thousands" in present and "decimal comma" not in present
        return np.dtype(float) if present and present <= _NUMERIC_LITERAL_TYPES and not is_ambiguous else TEXT

    def apply(self, labels: Mapping[str, np.ndarray], rows: int) -> dict[str, np.ndarray]:
        """Return one block's columns in their final types, with those that it lacks as missing values."""
        return {
            label: cast_column(labels[label] if label in labels else make_missing_column(rows), dtype)
            for label, dtype in self.dtypes.items()
        }


def infer_label_types(labels: Mapping[str, np.ndarray], rows: int) -> dict[str, np.ndarray]:
    """Return the labels of a whole table of `rows` rows in their final types."""
    types = LabelTypes()
    types.update(labels, rows)
    return types.apply(labels, rows)


def cast_column(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert a column to the dtype that `LabelTypes` inferred for it."""
    if values.dtype == dtype:
        return values
    if dtype == TEXT:
        return as_text(values)
    if dtype.kind == "b":
        return np.array([text.strip().lower() == "true" for text in values.tolist()], bool)
    return parse_numbers(values).astype(dtype)
