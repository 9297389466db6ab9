"""Render the report sections for a shape model and its tests, with the score plot and mode slider widgets."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas
import xarray
from markupsafe import Markup

from formlets.core.attributes import get_dict_attribute
from formlets.core.calibration import have_common_unit
from formlets.core.dataset import find_label_variables, read_columns, read_label_values, read_row_values
from formlets.core.labels import as_text, is_missing
from formlets.core.shapes import Shapes
from formlets.figures import classification, difference_maps, morphospace, outlines
from formlets.figures import model as model_figures
from formlets.figures.drawing import GroupStyles
from formlets.figures.model import compute_shapes_along_mode, format_mode_label
from formlets.model.examples import (
    build_training_shapes,
    compute_distances_from_mean,
    flag_outliers,
    has_all_examples,
    select_display_rows,
)
from formlets.reporting import sentences
from formlets.reporting.label_analysis import LabelResult, Overview
from formlets.reporting.methods import describe_methods
from formlets.reporting.page import markup
from formlets.reporting.page.markup import FAILED, LEFT_OUT, Attachments, ReportSections, ShapeIssue
from formlets.reporting.page.svg_paths import build_svg_paths
from formlets.reporting.page.templates import macros
from formlets.statistics.linear_model.model_spec import has_size_variation
from formlets.statistics.tables import Columns, build_flat_tables, with_attributes

_ANOVA_COLUMNS = ("term", "p", "r_squared", "z", "f", "df", "unit")
_PAIR_COLUMNS = ("first", "second", "p_holm", "distance", "mahalanobis")
_MEASURES = ("area", "circularity", "solidity", "elongation")
_PANEL_SHAPES = 200
_NEIGHBOURS = 5
_MAX_SCATTER_POINTS = 1500
_MAX_MODES = 10
_MAX_LABELS = 40
_MAX_TEXT_LENGTH = 120
_MAX_SLIDERS = 6
_DEVIATIONS = np.linspace(-3, 3, 13).tolist()


def render_model_sections(overview: Overview, attachments: Attachments) -> ReportSections:
    return ModelReportRenderer(overview, attachments).render_sections()


class ModelReportRenderer:
    """Renders the sections for one overview, and adds its figures and tables to `attachments`."""

    def __init__(self, overview: Overview, attachments: Attachments) -> None:
        self._overview = overview
        self._model = overview.model
        self._attachments = attachments
        self._add_figure = attachments.add_figure
        self._render_table = attachments.render_table

    def render_sections(self) -> ReportSections:
        rows = select_display_rows(self._model, _MAX_SCATTER_POINTS)
        shapes = build_training_shapes(self._model, rows, self._overview.table)
        methods, references = describe_methods(self._overview)
        sections = ReportSections([*self._render_findings()])
        sections.details += [*self._render_tests(), *self._render_variation(rows, shapes)]
        sections.checks += self._render_checks(rows, shapes)
        sections.settings += [macros.render_paragraph(methods), macros.render_bullets(references)]
        sections.settings.append(markup.render_settings_table(self._model, self._attachments))
        return sections

    def _render_findings(self) -> Iterator[Markup]:
        headlines = macros.render_bullets(sentences.build_headlines(self._overview))
        yield macros.render_block("headlines", [headlines])
        if caveat := sentences.describe_independence_caveat(self._overview):
            yield macros.render_note(caveat)
        for result in self._overview.results:
            yield macros.render_heading(3, f"What differs with {result.label}")
            yield from self._render_label_findings(result)
        if not self._overview.results:
            yield self._render_modes()
        for label, reason in self._overview.skipped_labels.items():
            yield macros.render_note(f"{label} was not tested: {reason}")

    def _render_label_findings(self, result: LabelResult) -> Iterator[Markup]:
        label = result.label
        subject = label if result.has_groups else f"range of {label}"
        caption = f"The mean shape for each {subject}, after alignment."
        means = self._add_figure(f"means-{label}", caption, outlines.means_figure(self._model, label))
        findings: list[str] = []
        if result.has_groups:
            findings += sentences.describe_groups(result, self._compute_medians(result))
        yield macros.render_block("beside", [macros.render_bullets(findings), means]) if findings else means
        if result.differences is not None:
            yield macros.render_block("cards", self._render_maps(label, result.differences))
            yield macros.render_note(
                "The maps show where the mean shape moves. Black rings mark the points that differ clearly."
            )
        yield from map(macros.render_note, result.notes)

    def _render_maps(self, label: str, differences: xarray.Dataset) -> Iterator[Markup]:
        captions = zip(differences["contrast"].values, sentences.describe_regions(differences), strict=True)
        for index, (contrast_name, caption) in enumerate(captions):
            figure = difference_maps.displacement_figure(differences, index)
            yield self._add_figure(f"map-{label}-{contrast_name}", caption, figure)

    def _compute_medians(self, result: LabelResult) -> Columns:
        """Return each group's medians of a few basic measures."""
        measured = self._overview.measurements
        names = [name for name in _MEASURES if name in measured]
        if not names:
            return {}
        if not have_common_unit(read_columns(self._model)):
            names.remove("area")
        table = pandas.DataFrame({name: measured[name] for name in names}, self._model["name"].values)
        grouped = table.loc[result.comparison["name"].values].groupby(result.comparison["shape_group"].values)
        medians = grouped.median().loc[result.comparison["group"].values]
        return {name: medians[name].to_numpy() for name in names}

    def _render_tests(self) -> Iterator[Markup]:
        for test in self._overview.tests:
            subject = " and ".join(test.labels) or "size"
            yield macros.render_heading(3, f"The test of {subject}")
            for name, caption, anova in (
                ("anova", "Procrustes ANOVA", test.anova),
                ("anova-at-equal-size", "The same at equal size", test.at_equal_size),
            ):
                if anova is not None:
                    columns = build_flat_tables(anova)["anova"]
                    yield self._render_table(f"{name}-{subject}", caption, columns, _ANOVA_COLUMNS)
        for result in self._overview.results:
            yield macros.render_heading(3, f"Tables and figures for {result.label}")
            yield from self._render_group_tables(result)
            yield macros.render_block("cards", self._render_label_figures(result))

    def _render_group_tables(self, result: LabelResult) -> Iterator[Markup]:
        """Yield the group and pair tables. The remaining tables are only stored as attachments."""
        label, comparison = result.label, result.comparison
        tables = with_attributes(build_flat_tables(comparison), comparison.attrs)
        del tables["anova"]
        if result.has_groups:
            groups = tables.pop("groups") | self._compute_medians(result)
            caption = "The groups" + ", with the medians of some measures" * bool(self._overview.measurements)
            yield self._render_table(f"groups-{label}", caption, groups)
            pairs = tables.pop("pairs")
            yield self._render_table(f"pairs-{label}", "Pairs of groups", pairs, _PAIR_COLUMNS, "p_holm")
        for name, columns in tables.items():
            self._attachments.store_table(f"{name}-{label}", columns)

    def _render_label_figures(self, result: LabelResult) -> Iterator[Markup]:
        label, comparison = result.label, result.comparison
        regions = morphospace.get_default_regions(comparison.sizes["group"]) if result.has_groups else None
        yield self._render_morphospace(label, regions)
        if not result.has_groups:
            caption = f"Each shape's place along the direction in which shape changes with {label}."
            figure = morphospace.allometry_figure(self._model, against=label)
            yield self._add_figure(f"regression-{label}", caption, figure)
        if "canonical_scores" in comparison:
            caption = (
                "Canonical variates. They are the directions that part the groups best, and so flatter "
                "their differences."
            )
            figure = morphospace.canonical_figure(comparison, regions=regions)
            yield self._add_figure(f"canonical-variates-{label}", caption, figure)
        if "confusion" in result.cross_validation:
            caption = (
                "The confusion matrix. Each row shows what the shapes of one group were taken for, by a "
                "classifier that had not seen them."
            )
            figure = classification.confusion_figure(result.cross_validation)
            yield self._add_figure(f"confusion-{label}", caption, figure)
        if comparison.sizes.get("group", 0) > 2:
            caption = "The groups' mean shapes, joined by average linkage."
            figure = classification.dendrogram_figure(comparison)
            yield self._add_figure(f"dendrogram-{label}", caption, figure)
        if result.differences is not None:
            caption = "A deformation grid. It carries the grey mean shape onto the red one."
            for index, contrast_name in enumerate(result.differences["contrast"].values):
                figure = difference_maps.grid_figure(result.differences, index)
                yield self._add_figure(f"grid-{label}-{contrast_name}", caption, figure)

    def _render_morphospace(self, label: str | None, regions: str | None) -> Markup:
        caption = "The morphospace. Each dot is a shape, and the grey shapes show what lies at each place."
        caption += " An ellipse holds about 95% of its group." * bool(regions)
        figure = morphospace.morphospace_figure(self._model, label, regions=regions)
        return self._add_figure(f"morphospace-{label}" if label else "morphospace", caption, figure)

    def _render_modes(self) -> Markup:
        caption = (
            "The main ways in which the shapes vary. Each row follows one mode from −3 to +3 standard "
            "deviations."
        )
        return self._add_figure("modes", caption, model_figures.modes_figure(self._model))

    def _render_variation(self, rows: np.ndarray, shapes: Shapes) -> Iterator[Markup]:
        yield macros.render_heading(3, "Every shape on any two modes")
        yield _render_score_explorer(self._overview, rows, shapes)
        if len(rows) < (total := self._model.sizes["shape"]):
            yield macros.render_note(
                f"The plot has {len(rows):,} of {total:,} shapes: the most extreme, and a random sample."
            )
        yield macros.render_heading(3, "How the shapes vary")
        yield _render_mode_sliders(self._model)
        yield macros.render_block("cards", self._render_variation_figures())
        variances = {name: self._model[name].values for name in ("mode", "variance", "variance_ratio")}
        table = self._render_table("variance", "The modes", variances)
        yield macros.render_collapsible("The table of variances", table)

    def _render_variation_figures(self) -> Iterator[Markup]:
        model, results = self._model, self._overview.results
        yield self._render_modes() if results else self._render_morphospace(None, None)
        caption = "The share of the variation along each mode."
        yield self._add_figure("variance", caption, model_figures.scree_figure(model))
        sizes = read_row_values(model, "centroid_size")
        if have_common_unit(read_columns(model)) and has_size_variation(sizes):
            label = next((result.label for result in results if result.has_groups), None)
            caption = "Allometry. The small shapes are those predicted at the least and the greatest size."
            yield self._add_figure("allometry", caption, morphospace.allometry_figure(model, label))
        if "correlation" in model:
            caption = "The correlations between the coordinates of the aligned points."
            yield self._add_figure("correlation", caption, model_figures.correlation_figure(model))

    def _render_checks(self, rows: np.ndarray, shapes: Shapes) -> Iterator[Markup]:
        model = self._model
        yield from markup.render_shape_list(_iter_issues(self._overview), self._attachments)
        if left_out := sentences.format_left_out(get_dict_attribute(model, "left_out")):
            yield macros.render_paragraph(f"Left out in all: {left_out}.")
        if label := next((result.label for result in self._overview.results), None):
            shapes = shapes.with_labels({label: read_label_values(model, label)[rows]})
        caption = (
            "The aligned shapes on top of one another, with their mean in black. Parts that correspond "
            "should lie together."
        )
        stack = self._add_figure("stack", caption, outlines.stack_figure(model, label))
        yield macros.render_block("cards", [stack, self._render_outlier_neighbours(rows, shapes)])
        figure = outlines.panel_figure(shapes, label, most=_PANEL_SHAPES)
        yield self._add_figure("panel", "The shapes as they were aligned.", figure)

    def _render_outlier_neighbours(self, rows: np.ndarray, shapes: Shapes) -> Markup:
        scores = self._model["scores"].values[rows]
        outlier = int(compute_distances_from_mean(self._model)[rows].argmax())
        distances = np.linalg.norm(scores - scores[outlier], axis=1)
        nearest = [row for row in np.argsort(distances, kind="stable") if row != outlier][:_NEIGHBOURS]
        caption = (
            "The most unusual shape, beside those nearest to it in the morphospace. Look for a fault of "
            "tracing or of alignment."
        )
        figure = outlines.plot_search_hits(shapes[outlier], shapes[nearest], distances[nearest])
        return self._add_figure("neighbours", caption, figure)


def _iter_issues(overview: Overview) -> Iterator[ShapeIssue]:
    model = overview.model
    modelled = read_columns(model)
    names = modelled.columns["name"]
    unusable = get_dict_attribute(model, "unusable")
    all_shapes = modelled if overview.table is None else read_columns(overview.table)
    yield from markup.iter_failure_issues(all_shapes)
    absent = all_shapes[all_shapes.usable & ~pandas.Index(all_shapes.names).isin(names)]
    for name, is_cut in zip(absent.names, absent.has_flag("cut").tolist(), strict=True):
        message = unusable.get(name, "could not be aligned.")
        yield ShapeIssue(name, LEFT_OUT, "It touches the border of its image." if is_cut else f"It {message}")
    if overview.table is None:
        for name, message in unusable.items():
            yield ShapeIssue(name, FAILED, f"It {message}")
    for result in overview.results:
        for name in names[is_missing(read_label_values(model, result.label))]:
            yield ShapeIssue(name, LEFT_OUT, f"It has no {result.label}, and so is not in that test.")
    for name in names[_find_outliers(model["residual"].values)]:
        yield ShapeIssue(name, "badly fitted", "The model's modes describe it far worse than the others.")
    for name in names[_find_outliers(compute_distances_from_mean(model))]:
        yield ShapeIssue(name, "unusual", "It lies far from the mean shape.")
    if "fits_mirrored" in model.coords:
        for name in names[model["fits_mirrored"].values]:
            yield ShapeIssue(name, "mirror image", "It would clearly fit better as its mirror image.")
    yield from markup.iter_flag_issues(all_shapes)


def _find_outliers(values: np.ndarray) -> np.ndarray:
    """Return the indices of the outliers in `values`, in descending order of value."""
    order = np.argsort(-values, kind="stable")
    return order[flag_outliers(values)[order]]


def _render_score_explorer(overview: Overview, rows: np.ndarray, shapes: Shapes) -> Markup:
    """Render the score plot for the model's `rows`, whose aligned shapes are `shapes`."""
    model = overview.model
    scores = model["scores"].values[rows, :_MAX_MODES]
    tested = [result.label for result in overview.results]
    tested_keys = {label.casefold() for label in tested}
    others = (label for label in find_label_variables(model) if label.casefold() not in tested_keys)
    data = {
        "names": [name[-_MAX_TEXT_LENGTH:] for name in model["name"].values[rows].tolist()],
        "scores": [[float(f"{score:.4g}") for score in row] for row in scores.tolist()],
        "modes": [format_mode_label(model, index) for index in range(scores.shape[1])],
        "labels": [_build_label_colouring(model, label, rows) for label in [*tested, *others][:_MAX_LABELS]],
        "paths": [build_svg_paths([shape])[0] if not shape.message else "" for shape in shapes],
        "remark": "" if overview.table is not None or has_all_examples(model) else "as the model gives it",
    }
    return macros.render_widget("explorer", data)


def _build_label_colouring(model: xarray.Dataset, label: str, rows: np.ndarray) -> dict[str, Any]:
    values = read_label_values(model, label)[rows]
    groups = GroupStyles.from_values(label, values)
    return {
        "title": label,
        "values": [value[:_MAX_TEXT_LENGTH] for value in as_text(values).tolist()],
        "codes": groups.codes.tolist(),
        "groups": [
            {"name": name[:_MAX_TEXT_LENGTH], "colour": style.colour, "marker": style.marker}
            for name, style in zip(groups.names, groups.styles, strict=True)
        ],
    }


def _render_mode_sliders(model: xarray.Dataset) -> Markup:
    """Render a slider that moves the mean shape along each of the first modes."""
    middle = len(_DEVIATIONS) // 2
    captions = [f"{deviation:+.1f} SD" if deviation else "the mean" for deviation in _DEVIATIONS]
    sliders = []
    for index in range(min(model.sizes["mode"], _MAX_SLIDERS)):
        paths = build_svg_paths(list(compute_shapes_along_mode(model, index, _DEVIATIONS)))
        name = f"mode {index + 1}"
        sliders.append(
            {"title": name, "behind": paths[middle], "paths": paths, "captions": captions, "start": middle}
        )
    return macros.render_widget("sliders", sliders)
