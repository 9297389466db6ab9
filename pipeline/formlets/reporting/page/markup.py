"""The components of a report: figures, tables, sections, and the list of failed or flagged shapes."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xarray
from markupsafe import Markup
from matplotlib.figure import Figure

from formlets.core.attributes import get_dict_attribute
from formlets.core.errors import format_as_flags
from formlets.core.names import FileNameAllocator
from formlets.core.shapes import Shapes
from formlets.core.summary_text import format_setting
from formlets.io.figure_output import render_figure
from formlets.io.formats.delimited import serialize_csv
from formlets.reporting.page.column_info import COLUMN_INFO
from formlets.reporting.page.templates import macros
from formlets.reporting.sentences import format_number
from formlets.statistics.tables import Columns

_MAX_TABLE_ROWS = 40
_PIXELS_PER_INCH = 96
FAILED = "failed"
LEFT_OUT = "left out"
_MAX_ISSUES = 20_000
_FLAG_DESCRIPTIONS = {
    "repaired": "Its outline touched or crossed itself, and was replaced by the area that it enclosed.",
    "slivers": "Its repair left tiny parts or holes, which were dropped.",
    "specks": "Small detached parts of it were dropped.",
    "cut": "It touches the border of its image.",
    "completed": "Part of its outline was guessed.",
    "renamed": "Its name was repeated.",
    "unlabelled": "The table of labels has no row for it.",
}


def sanitize_file_name(name: str) -> str:
    """Replace special characters in `name` with hyphens, and truncate it to 100 characters."""
    return re.sub(r"[^\w.+-]+", "-", name)[:100].strip("-.")


@dataclass
class Attachments:
    """The figures and tables of a page, under names that are safe for files.

    Figures are stored only if `figure_suffix` is set, and in that format.
    """

    figure_suffix: str | None = None
    figures: dict[str, bytes] = field(default_factory=dict)
    tables: dict[str, bytes] = field(default_factory=dict)
    _figure_stem: FileNameAllocator = field(default_factory=FileNameAllocator)
    _table_stem: FileNameAllocator = field(default_factory=FileNameAllocator)

    def add_figure(self, name: str, caption: str, figure: Figure) -> Markup:
        """Render a figure with its caption. The page's script adds a download link."""
        stem = self._figure_stem(sanitize_file_name(name))
        svg = render_figure(figure, ".svg")
        if suffix := self.figure_suffix:
            self.figures[stem + suffix] = svg if suffix == ".svg" else render_figure(figure, suffix)
        width = round(_PIXELS_PER_INCH * figure.get_figwidth())
        return macros.render_image(f"{stem}.svg", svg, width, caption)

    def store_table(self, name: str, columns: Mapping[str, np.ndarray]) -> str:
        """Store a table as CSV, and return its file name."""
        file_name = self._table_stem(sanitize_file_name(name)) + ".csv"
        self.tables[file_name] = serialize_csv(columns)
        return file_name

    def render_download_link(self, name: str, columns: Mapping[str, np.ndarray]) -> Markup:
        """Store a table, and render a link that downloads it as CSV."""
        file_name = self.store_table(name, columns)
        return macros.render_download_link(file_name, self.tables[file_name])

    def render_table(
        self,
        name: str,
        caption: str,
        columns: Columns,
        visible_columns: Iterable[str] | None = None,
        sort_by: str | None = None,
    ) -> Markup:
        """Render a table's `visible_columns`, their descriptions, and a download link for the full table.

        A long table is truncated to its first `_MAX_TABLE_ROWS` rows, after sorting by `sort_by` if given.
        """
        keys = [key for key in (columns if visible_columns is None else visible_columns) if key in columns]
        row_count = len(columns[keys[0]])
        rows = np.arange(row_count)
        if row_count > _MAX_TABLE_ROWS:
            rows = (np.argsort(columns[sort_by], kind="stable") if sort_by else rows)[:_MAX_TABLE_ROWS]
            caption += f" ({_MAX_TABLE_ROWS} of {row_count:,} rows)"
        headers = {key: COLUMN_INFO[key].header if key in COLUMN_INFO else key for key in keys}
        descriptions = {key: COLUMN_INFO[key].description for key in keys if key in COLUMN_INFO}
        cells = [_format_row(columns, keys, row) for row in rows.tolist()]
        download_link = self.render_download_link(name, columns)
        return macros.render_table(caption, headers, cells, download_link, descriptions)


def _format_row(columns: Columns, keys: list[str], row: int) -> dict[str, str]:
    # A p-value that is the minimum which the permutations allow is only an upper bound.
    is_at_floor = "at_floor" in columns and columns["at_floor"][row]
    cells = {}
    for key in keys:
        value = columns[key].item(row)
        if value is None or (isinstance(value, float) and math.isnan(value)):
            cells[key] = ""
        elif not isinstance(value, float):
            cells[key] = str(value)
        elif key in COLUMN_INFO and COLUMN_INFO[key].is_percentage:
            cells[key] = f"{value:.1%}"
        elif key in ("p", "p_holm") and is_at_floor and value == columns["p"][row]:
            cells[key] = f"≤ {format_number(value)}"
        else:
            cells[key] = format_number(value)
    return cells


@dataclass
class ReportSections:
    """The HTML fragments that one result adds to each section of the page."""

    findings: list[Markup] = field(default_factory=list)
    details: list[Markup] = field(default_factory=list)
    checks: list[Markup] = field(default_factory=list)
    settings: list[Markup] = field(default_factory=list)


def render_settings_table(result: xarray.Dataset, attachments: Attachments) -> Markup:
    """Render a table of the settings that are not None, excluding those that a sweep varies."""
    varied = {name for steps in get_dict_attribute(result, "vary").values() for name in steps[0]}
    settings = {
        name: format_setting(value)
        for name, value in get_dict_attribute(result, "settings").items()
        if value is not None and name not in varied
    }
    if not settings:
        return Markup()
    columns = {"setting": np.array([*settings], object), "value": np.array([*settings.values()], object)}
    table = attachments.render_table("settings", "Settings", columns)
    return macros.render_collapsible("All settings", table)


class ShapeIssue(NamedTuple):
    """A shape that failed, was excluded, fits badly or has a flag. The fields are the CSV columns."""

    name: str
    status: str
    reason: str


def iter_failure_issues(shapes: Shapes) -> Iterator[ShapeIssue]:
    failed = shapes[~shapes.usable]
    for name, message in zip(failed.names, failed.columns["message"], strict=True):
        yield ShapeIssue(name, FAILED, f"It {format_as_flags(message)}")


def iter_flag_issues(shapes: Shapes) -> Iterator[ShapeIssue]:
    for name, flags in zip(shapes.names, shapes.columns["flags"].tolist(), strict=True):
        for flag in filter(None, flags.split(",")):
            yield ShapeIssue(name, flag, _FLAG_DESCRIPTIONS.get(flag, ""))


def render_shape_list(issues: Iterable[ShapeIssue], attachments: Attachments) -> Iterator[Markup]:
    """Yield the HTML of a list that is searchable by name. `issues` are in descending order of importance."""
    issues = list(issues)
    if not issues:
        yield macros.render_paragraph("No shape failed, was left out, was repaired or fits badly.")
        return
    counts = Counter(issue.status for issue in issues)
    listed_counts = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    yield macros.render_paragraph(f"Shapes that need a look: {listed_counts}.")
    reasons = list(dict.fromkeys((issue.status, issue.reason) for issue in issues[:_MAX_ISSUES]))
    indices = {reason: index for index, reason in enumerate(reasons)}
    rows = [(issue.name, indices[issue.status, issue.reason]) for issue in issues[:_MAX_ISSUES]]
    yield macros.render_widget("shape-list", {"reasons": reasons, "rows": rows})
    if len(issues) > _MAX_ISSUES:
        yield macros.render_note(
            f"The list holds the first {_MAX_ISSUES:,} of {len(issues):,} entries. The CSV file has all."
        )
    columns = dict(zip(ShapeIssue._fields, np.array(issues, object).T, strict=True))
    yield attachments.render_download_link("checks", columns)
