"""Render the report sections for runs, run statistics and sweeps."""

from typing import Any

import numpy as np
import xarray
from markupsafe import Markup

from formlets.coding.decoding import decode_block
from formlets.coding.run_dataset import read_failures
from formlets.core.dataset_summary import summarise_dataset
from formlets.core.errors import format_count
from formlets.core.shapes import Shape
from formlets.core.summary_text import format_setting
from formlets.figures import runs
from formlets.reporting.page import markup
from formlets.reporting.page.column_info import COLUMN_INFO
from formlets.reporting.page.markup import Attachments, ReportSections
from formlets.reporting.page.svg_paths import build_svg_paths
from formlets.reporting.page.templates import macros
from formlets.reporting.sentences import format_left_out
from formlets.statistics.tables import Columns

_MAX_SLIDER_STEPS = 33
_EXAMPLE_COUNT = 5
_TOLERANCE = 2e-4


def render_run_sections(run: xarray.Dataset, attachments: Attachments) -> ReportSections:
    summary = summarise_dataset(run)
    counts = ", ".join(f"{summary[state]:,} {state}" for state in ("done", "failed", "pending"))
    finding = f"Of {format_count(summary['shapes'], 'shape')} to be coded: {counts}."
    if "mean_overlap" in summary:
        finding += (
            f" A decoded shape overlaps its input by {summary['mean_overlap']:.1%} on average, "
            f"and by {summary['least_overlap']:.1%} at the least."
        )
    sections = ReportSections([macros.render_paragraph(finding)])
    sections.settings.append(markup.render_settings_table(run, attachments))
    shapes = read_failures(run)
    issues = [*markup.iter_failure_issues(shapes), *markup.iter_flag_issues(shapes)]
    sections.checks += markup.render_shape_list(issues, attachments)
    if not summary["done"]:
        return sections
    examples = runs.select_example_fits(run, _EXAMPLE_COUNT)
    sliders = [_build_growth_slider(rank, *fits[0]) for rank, fits in examples.items()]
    sections.details.append(macros.render_heading(3, "Growing a shape, formlet by formlet"))
    sections.details.append(macros.render_widget("sliders", sliders))
    caption = f"The errors of the codes. {COLUMN_INFO['error'].description}"
    sections.checks += [
        attachments.add_figure("error", caption, runs.error_figure(run)),
        macros.render_heading(3, "Best, typical and worst fits"),
        macros.render_note("Each input is grey and its code is a line. The number is the error."),
    ]
    for rank, fits in examples.items():
        sections.checks.append(macros.render_heading(4, rank.capitalize()))
        sections.checks.append(macros.render_block("fits", [_render_fit(*fit) for fit in fits]))
    return sections


def _render_fit(target: Shape, row: xarray.Dataset) -> Markup:
    background, line = build_svg_paths([target, decode_block(row, None, _TOLERANCE)[0]])
    drawing = macros.render_widget("shape", {"behind": background, "path": line})
    return macros.render_captioned(drawing, f"{target.name[-80:]}, {row['error'].values[0]:.2g}")


def _build_growth_slider(rank: str, target: Shape, row: xarray.Dataset) -> dict[str, Any]:
    formlet_count = np.count_nonzero(np.isfinite(row["gain"].values[0]))
    counts = sorted({round(count) for count in np.linspace(0, formlet_count, _MAX_SLIDER_STEPS)})
    background, *paths = build_svg_paths([target, *(decode_block(row, k, _TOLERANCE)[0] for k in counts)])
    return {
        "title": f"{rank}: {target.name}",
        "behind": background,
        "paths": paths,
        "captions": [format_count(k, "formlet") for k in counts],
        "start": len(paths) - 1,
    }


def render_statistics_sections(stats: xarray.Dataset, attachments: Attachments) -> ReportSections:
    summary = summarise_dataset(stats)
    means = _as_columns(summary["means"])
    findings = [attachments.render_table("means", "Means of the shapes and of their codes", means)]
    if tests := summary.get("distributions"):
        caption = f"Do the groups' distributions of formlets differ, counting each {summary['unit']} once?"
        visible_columns = ("parameter", "p", "r_squared")
        columns = _as_columns(tests)
        findings.append(attachments.render_table("distributions", caption, columns, visible_columns))
    caption = "How formlets change as a code grows."
    details = [attachments.add_figure("formlets", caption, runs.statistics_figure(stats))]
    settings = [markup.render_settings_table(stats, attachments)]
    return ReportSections(findings, details, _render_left_out(summary), settings)


def render_sweep_sections(sweep: xarray.Dataset, attachments: Attachments) -> ReportSections:
    summary = summarise_dataset(sweep)
    sections = ReportSections(checks=_render_left_out(summary))
    sections.settings.append(markup.render_settings_table(sweep, attachments))
    if not summary["cells"]:
        sections.findings.append(macros.render_paragraph("No shape has been coded with every setting yet."))
        return sections
    records = [
        {name: format_setting(value) for name, value in cell["options"].items()}
        | {
            "error": cell["error"],
            "ms a shape": 1000 * cell["seconds"],
            "on the frontier": "yes" * cell["frontier"],
        }
        for cell in sorted(summary["cells"], key=lambda cell: (not cell["frontier"], cell["seconds"]))
    ]
    explanation = "Settings are on the frontier if no others are both quicker and closer. Those come first."
    caption = f"Error and time for {format_count(summary['done'], 'shape')}"
    sections.findings += [
        macros.render_paragraph(explanation),
        attachments.render_table("sweep", caption, _as_columns(records)),
        attachments.add_figure("sweep", "Error and time for each setting.", runs.sweep_figure(sweep)),
    ]
    return sections


def _render_left_out(summary: dict[str, Any]) -> list[Markup]:
    listed = format_left_out({"shapes that failed": summary["failed"], **summary["left_out"]})
    return [macros.render_paragraph(f"Left out: {listed}.")] if listed else []


def _as_columns(records: list[dict[str, Any]]) -> Columns:
    columns = {}
    for name, first_value in records[0].items():
        values = [record[name] for record in records]
        if isinstance(first_value, str):
            columns[name] = np.array(values, object)
        else:
            columns[name] = np.array([np.nan if value is None else value for value in values])
    return columns
