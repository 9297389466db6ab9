"""Count shapes, flags and failures block by block."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from formlets.core.errors import format_count
from formlets.core.labels import LabelTypes, cast_column, concatenate_columns, is_missing
from formlets.core.shapes import CURVE, LANDMARKS, Shapes
from formlets.core.summary import Summary

MAX_LISTED_FAILURES = 100
"""Maximum number of failed shapes that a summary lists."""
_MAX_EXAMPLES = 10


class InputSummary(Summary):
    """The summary of shapes with their rings. Its `kind` is "outlines" or "landmarks"."""

    rings: int
    points: int
    open_curves: int
    units: list[str]
    formats: list[str] | None = None
    files: int | None = None

    def format_headline(self) -> str:
        rings = f" of {self.rings:,} rings" if self.rings > self.shapes else ""
        failed = f", {self.failed:,} failed" if self.failed else ""
        points = format_count(self.points, "point")
        return f"{format_count(self.shapes, 'shape')}{rings} ({self.kind}), {points}{failed}"

    def describe_contents(self) -> Iterator[str]:
        if self.formats:
            files = f" ({format_count(self.files, 'file')})" if self.files and self.files > 1 else ""
            yield f"Format: {', '.join(self.formats)}{files}"
        yield from super().describe_contents()
        if self.units:
            yield f"Units: {', '.join(self.units)}"
        if self.open_curves:
            yield f"Open curves: {self.open_curves:,}"


class ShapeCounter:
    """Accumulates a JSON-serializable summary of a stream of blocks."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_names: list[str] = []
        self._flags: Counter[str] = Counter()
        self._label_types = LabelTypes()
        self._first_values: dict[str, np.ndarray] = {}
        self._failures: list[dict[str, str]] = []
        self._left_out: Counter[str] = Counter()
        self._units: set[str] = set()

    def add(self, shapes: Shapes) -> None:
        """Count one block."""
        # A placeholder row for an unreadable or truncated file counts as a failure, but not as a shape.
        unread = int(shapes.has_flag("unread").sum())
        self._counts.update(
            rows=len(shapes),
            shapes=len(shapes) - unread,
            rings=len(shapes.rings) - unread,
            points=len(shapes.rings.xy),
            usable=int(shapes.usable.sum()),
            open_curves=int((shapes.roles == CURVE).sum()),
            landmarks=int((shapes.roles[shapes.main_rings] == LANDMARKS).sum()),
        )
        self._first_names += shapes.columns["name"][: _MAX_EXAMPLES - len(self._first_names)].tolist()
        self._left_out += shapes.left_out
        self._units.update(filter(None, shapes.columns["unit"]))
        for flags, count in Counter(shapes.columns["flags"].tolist()).items():
            self._flags.update(dict.fromkeys(filter(None, flags.split(",")), count))
        for row in np.flatnonzero(~shapes.usable)[: MAX_LISTED_FAILURES - len(self._failures)]:
            self._failures.append({key: shapes.columns[key][row] for key in ("name", "source", "message")})

        self._label_types.update(shapes.labels, len(shapes))
        for label, values in shapes.labels.items():
            earlier_values = self._first_values.get(label, values[:0])
            seen = concatenate_columns([earlier_values, values[~is_missing(values)]])
            self._first_values[label] = np.array([*dict.fromkeys(seen.tolist())][:_MAX_EXAMPLES], seen.dtype)

    def count_blocks(self, blocks: Iterable[Shapes]) -> Iterator[Shapes]:
        """Count each of `blocks` and yield it unchanged."""
        for block in blocks:
            self.add(block)
            yield block

    def summarise_rows(self) -> dict[str, Any]:
        """Return the fields of a `Summary` that do not depend on the rings."""
        labels = {}
        for label, values in self._first_values.items():
            typed = cast_column(values, self._label_types.dtypes[label])
            labels[label] = [*dict.fromkeys(typed[~is_missing(typed)].tolist())]
        return {
            "shapes": self._counts["rows"],
            "first_names": self._first_names,
            "flags": dict(self._flags),
            "labels": labels,
            "failed": self._counts["rows"] - self._counts["usable"],
            "failures": self._failures,
        }

    def summarise(self) -> InputSummary:
        """Return the summary of an input for `formlets.info`."""
        counts = self._counts
        fields = self.summarise_rows()
        fields |= {name: counts[name] for name in ("shapes", "rings", "usable", "points", "open_curves")}
        kind = "landmarks" if 2 * counts["landmarks"] > counts["usable"] else "outlines"
        return InputSummary(kind=kind, **fields, left_out=dict(self._left_out), units=sorted(self._units))
