"""Text and JSON summaries of statistical results."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import xarray

from formlets.core import schema
from formlets.core.attributes import decode_attributes
from formlets.core.dataset_summary import FittedSummary, to_records
from formlets.core.errors import format_count
from formlets.core.summary import BaseSummary
from formlets.core.summary_text import format_counts, format_table
from formlets.statistics.tables import build_flat_tables

_SECTION_HEADINGS = {
    "groups": "Groups",
    "anova": "Procrustes ANOVA",
    "pairs": "Pairs",
    "slope_pairs": "Slopes",
    "loadings": "Loadings",
    "quality": "The model",
}
_CLASSIFICATION_METRICS = ("accuracy", "balanced_accuracy", "chance")
_HIDDEN_COLUMNS = ("at_floor", "mean_square", "mahalanobis", "disparity_difference")
_MAX_ROWS = 45


class StatsSummary(FittedSummary):
    """The summary of `formlets.stats`: each group's means, and any tests of the distributions."""

    settings: dict[str, Any]
    distributions: list[dict[str, Any]] | None = None
    unit: str | None = None
    means: list[dict[str, Any]]

    @classmethod
    def from_dataset(cls, result: xarray.Dataset) -> Self:
        summary = super().from_dataset(result)
        columns = {"group": result["group"] if "group" in result.coords else "all", "shapes": result["count"]}
        columns |= {name: result[f"{name}_mean"] for name in (*schema.MEASURES, "error")}
        if "at_bound" in result:
            counts = result["formlet_count"].sel(sign="all")
            at_bound = (result["at_bound"].sel(sign="all") * counts).sum("formlet")
            columns["at_bound"] = at_bound / counts.sum("formlet").where(counts.any("formlet"))
        if "parameter" in result.dims:
            tests = {name: result[f"distribution_{name}"] for name in ("r_squared", "p", "at_floor")}
            summary.distributions = to_records({"parameter": result["parameter"]} | tests)
            summary.unit = result.attrs["unit"]
        summary.means = to_records(columns)
        return summary

    def describe_tables(self) -> Iterator[str]:
        if self.means:
            method = self.settings.get("method")
            yield f"Means, and the share of gains at the no-fold bound, with the method {method}:"
            yield from format_table(self.means)
        if self.distributions:
            yield f"Do the groups' distributions differ, counting each {self.unit} once?"
            yield from format_table(self.distributions)


class ComparisonSummary(BaseSummary):
    """The summary of a statistical test. Its other keys are the result's attributes and tables."""

    left_out: dict[str, int] | None = None

    @property
    def has_failures(self) -> bool:
        return "unusable shapes" in (self.left_out or ())


def summarise_comparison(result: xarray.Dataset) -> ComparisonSummary:
    """Return the tables of `result` as a JSON-compatible dict, without per-shape and per-point tables."""
    tables = build_flat_tables(result.drop_dims({"point", "row", "shape"} & {*result.dims}))
    summary = ComparisonSummary() | decode_attributes(result.attrs)
    if "summary" in tables:
        summary |= to_records(tables["summary"])[0]
    table_names = (*_SECTION_HEADINGS, "individuals", "axes")
    summary |= {name: to_records(tables[name]) for name in table_names if name in tables}
    if "confusion" in result:
        metrics = {name: summary.pop(name) for name in _CLASSIFICATION_METRICS}
        summary["classification"] = metrics | {"confusion": result["confusion"].values.tolist()}
    return summary


def describe_comparison(result: xarray.Dataset) -> Iterator[str]:
    """Yield the lines of text for the tables of `result`, followed by its finding."""
    summary = summarise_comparison(result)
    for name, section_title in _SECTION_HEADINGS.items():
        if records := summary.get(name):
            if name == "anova":
                kind = f" of type {summary['type']}" if "type" in summary else ""
                section_title += (
                    f"{kind}, {summary['permutations']:,} permutations (≤ marks the least p that they allow)"
                )
            if len(records) > _MAX_ROWS and "p" in records[0]:
                section_title += f": the {_MAX_ROWS} clearest of {len(records):,}"
                records = sorted(records, key=lambda record: record["p"] or 1)[:_MAX_ROWS]
            yield from (section_title, *format_table([*map(_format_record, records)]), "")
    if summary.get("disparity_p") is not None:
        yield f"Do the groups differ in disparity? p = {summary['disparity_p']:.2g}"
    if (classification := summary.get("classification")) and classification["balanced_accuracy"] is not None:
        accuracy = classification["balanced_accuracy"]
        chance = classification["chance"]
        yield f"Cross-validated classification: {accuracy:.0%} right (group mean); chance is {chance:.0%}."
    if "covariate" in result.coords and not summary["formula"]:
        for label in {*result["covariate"].values} & {*summary["by"]}:
            yield f"{label} is taken as a measurement. For groups, use the formula C({label})."
    left_out = summary.left_out or {"shapes without a label": summary.get("unlabelled", 0)}
    if any(left_out.values()):
        yield f"Left out: {format_counts(left_out)}"
    if "finding" in summary:
        yield summary["finding"]


def _format_record(record: dict[str, Any]) -> dict[str, Any]:
    shown = {name: value for name, value in record.items() if name not in _HIDDEN_COLUMNS}
    return shown | {"p": f"≤{record['p']:.2g}"} if record.get("at_floor") else shown


def summarise_map(result: xarray.Dataset) -> list[dict[str, Any]]:
    """Return each contrast's regions of consecutive significant points, numbered from 1."""
    are_landmarks = bool(result.attrs["landmarks"])
    summaries = []
    for index, contrast_name in enumerate(result["contrast"].values):
        contrast = result.isel(contrast=index)
        radius = (contrast["before"].values @ [1, 1j]).std()
        distances = np.hypot(*contrast["displacement"].values.T)
        distances = distances if are_landmarks else contrast["outward"].values
        regions = [
            {
                "first_point": int(points[0]) + 1,
                "last_point": int(points[-1]) + 1,
                "displacement": float(distances[points][np.abs(distances[points]).argmax()] / radius),
                "p": float(contrast["p"].values[points].min()),
            }
            for points in _find_regions(contrast["significant"].values, np.sign(distances), are_landmarks)
        ]
        area_share = np.count_nonzero(contrast["area_significant"].values) / max(result.sizes["site"], 1)
        summaries.append({"contrast": contrast_name, "regions": regions, "area_share": float(area_share)})
    return summaries


def _find_regions(is_significant: np.ndarray, signs: np.ndarray, are_landmarks: bool) -> list[np.ndarray]:
    """Return the indices of each cyclic run of significant points of equal sign. Landmarks are singletons."""
    region_keys = is_significant * (np.arange(1, len(signs) + 1) if are_landmarks else signs)
    starts = np.flatnonzero(region_keys != np.roll(region_keys, 1))
    order = np.roll(np.arange(len(region_keys)), -starts[0]) if len(starts) else np.arange(len(region_keys))
    return [points for points in np.split(order, starts[1:] - starts[:1]) if region_keys[points[0]]]


def describe_map(contrasts: list[dict[str, Any]]) -> Iterator[str]:
    """Yield the lines of text for the result of `summarise_map`."""
    for summary in contrasts:
        regions = summary["regions"]
        area_share = summary["area_share"]
        area_text = f", and {area_share:.0%} of the inside changes in area" if area_share else ""
        regions_text = format_count(len(regions), "region") if regions else "no region"
        yield f"{summary['contrast']}: {regions_text} clearly differ{'s' * (len(regions) < 2)}{area_text}."
        if regions:
            yield from (f"  {line}" for line in format_table(regions[:_MAX_ROWS]))
