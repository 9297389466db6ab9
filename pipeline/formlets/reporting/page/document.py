"""Render a self-contained HTML page: findings, details, checks and settings."""

from collections.abc import Mapping

import xarray
from markupsafe import Markup

from formlets.core.kinds import KINDS
from formlets.reporting.label_analysis import Overview
from formlets.reporting.page.markup import Attachments, ReportSections
from formlets.reporting.page.model_sections import render_model_sections
from formlets.reporting.page.templates import ASSET_DIRECTORY, environment

_SECTION_HEADINGS = {
    "findings": "Findings",
    "details": "Details",
    "checks": "Checks",
    "settings": "Methods and settings",
}


def render_page(results: Mapping[str, Overview | xarray.Dataset], attachments: Attachments) -> str:
    """Render the page for `results`, keyed by name. Models come first, because they hold the findings."""
    ordered = sorted(results.items(), key=lambda item: not isinstance(item[1], Overview))
    sections: dict[str, dict[str, list[Markup]]] = {name: {} for name in _SECTION_HEADINGS}
    for result_name, result in ordered:
        for name, fragments in vars(_render_result(result, attachments)).items():
            if any(fragments):
                sections[name][result_name] = fragments
    html = environment.get_template("page.html").render(
        page_title=next(iter(results)) if len(results) == 1 else "formlets report",
        result_count=len(results),
        section_headings=_SECTION_HEADINGS,
        sections={name: articles for name, articles in sections.items() if articles},
        style=_read_assets("page.css"),
        script=Markup('"use strict";\n') + _read_assets("drawing.js", "explorer.js", "page.js"),
    )
    return html + "\n"


def _read_assets(*file_names: str) -> Markup:
    return Markup("".join((ASSET_DIRECTORY / name).read_text("utf-8") for name in file_names))


def _render_result(result: Overview | xarray.Dataset, attachments: Attachments) -> ReportSections:
    if isinstance(result, Overview):
        return render_model_sections(result, attachments)
    return KINDS[result.attrs["kind"]].resolve("report_sections")(result, attachments)
