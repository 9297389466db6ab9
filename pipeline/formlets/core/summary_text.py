"""Format counts, settings and tables as text for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any


def escape_control_characters(text: str) -> str:
    """Replace the non-printable characters in `text`, such as terminal control codes, by escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def format_counts(counts: Mapping[str, int]) -> str:
    """Return text such as "3 repaired, 1,200 cut"."""
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def format_setting(value: Any) -> str:
    """Return the text of an option's value, where None stands for the default."""
    if isinstance(value, list):
        return " and ".join(map(str, value)) or "none"
    return "default" if value is None else str(value)


def format_table(records: list[dict[str, Any]]) -> Iterator[str]:
    """Yield a header and a line for each record, with right-aligned columns."""
    rows = [[*records[0]], *([*map(_format_cell, record.values())] for record in records)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(text.rjust(width) for text, width in zip(row, widths, strict=True)).rstrip()


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return "-" if value is None else escape_control_characters(str(value))
