"""Text and JSON summaries of classifiers, predictions and shape clusters."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import xarray

from formlets.core.attributes import get_dict_attribute
from formlets.core.dataset_summary import FittedSummary, ResultSummary, to_records
from formlets.core.errors import format_count
from formlets.core.summary_text import format_table

_TOP_FEATURE_COUNT = 8
_MAX_CLASSES_SHOWN = 12
_METRIC_NAMES = ("accuracy", "balanced_accuracy", "chance", "log_loss", "calibration_error")


class ClassifierSummary(FittedSummary):
    @classmethod
    def from_dataset(cls, result: xarray.Dataset) -> Self:
        return super().from_dataset(result) | {"unusable": list(get_dict_attribute(result, "unusable"))}

    def describe_details(self) -> Iterator[str]:
        yield from self.describe_unusable()
        yield from super().describe_details()


class PredictionSummary(ResultSummary):
    unfamiliar: int

    def describe_details(self) -> Iterator[str]:
        if self.unfamiliar:
            yield f"Unlike every class: {format_count(self.unfamiliar, 'shape')}"


def summarise_classifier(classifier: xarray.Dataset) -> dict[str, Any]:
    """Return a cross-validated classifier's metrics and class separation as a JSON-compatible dict."""
    summary = to_records({name: classifier[name].values for name in _METRIC_NAMES})[0]
    summary |= {
        "unit": classifier.attrs["unit"],
        "classes": to_records({name: classifier[name].values for name in ("class", "count", "recall")}),
        "confusion": classifier["confusion"].values.tolist(),
        "views": classifier["view_weight"].to_series().to_dict(),
        "point_separation": classifier["point_separation"].values.tolist(),
    }
    if "feature_separation" in classifier:
        separations = classifier["feature_separation"].to_series()
        summary["features"] = separations.nlargest(_TOP_FEATURE_COUNT).to_dict()
    return summary


def describe_classifier(summary: dict[str, Any]) -> Iterator[str]:
    """Yield the lines of text for the result of `summarise_classifier`."""
    yield (
        f"Accuracy with each {summary['unit']} held out once: {summary['accuracy']:.1%}, and "
        f"{summary['balanced_accuracy']:.1%} as a mean over the classes, "
        f"where chance is {summary['chance']:.1%}."
    )
    yield f"Its probabilities are off by {summary['calibration_error']:.1%} on average."
    yield "It goes by: " + ", ".join(f"{view} {weight:.0%}" for view, weight in summary["views"].items())
    if "features" in summary:
        yield "The classes differ most in: " + ", ".join([*summary["features"]][:4])
    classes = summary["classes"]
    if len(classes) <= _MAX_CLASSES_SHOWN:
        column_names = [f"as {record['class']}" for record in classes]
        counts = (dict(zip(column_names, row, strict=True)) for row in summary["confusion"])
        yield from format_table([record | row for record, row in zip(classes, counts, strict=True)])
        return
    confusion = np.array(summary["confusion"])
    np.fill_diagonal(confusion, 0)
    misclassified = [
        record | {"mostly taken for": classes[row.argmax()]["class"]}
        for record, row in zip(classes, confusion, strict=True)
        if row.any()
    ]
    if misclassified:
        misclassified.sort(key=lambda record: record["recall"])
        yield from format_table(misclassified[:_MAX_CLASSES_SHOWN])


def summarise_groups(groups: xarray.Dataset) -> dict[str, Any]:
    """Return the shape clusters, their dendrogram and any frequencies as a JSON-compatible dict."""
    columns = {name: groups[name].values for name in ("mode", "count", "typical", "mode_p") if name in groups}
    summary: dict[str, Any] = {"modes": to_records(columns), "dendrogram": groups["newick"].item()}
    if "frequency" not in groups:
        return summary
    columns = {name: groups[name].values for name in ("level", "units")}
    columns |= {f"mode {mode}": groups["frequency"].sel(mode=mode).values for mode in groups["mode"].values}
    return summary | {
        "frequencies": to_records(columns),
        "level_dendrogram": groups["level_newick"].item(),
        "unit": groups.attrs["unit"],
        **to_records({name: groups[name].values for name in ("p", "at_floor")})[0],
    }


def describe_groups(summary: dict[str, Any]) -> Iterator[str]:
    """Yield the lines of text for the result of `summarise_groups`."""
    # `formlets info` imports this module for a classifier, and does not need the linear models.
    from formlets.statistics.linear_model.findings import format_p_value

    yield from format_table(summary["modes"])
    yield f"Dendrogram: {summary['dendrogram']}"
    if "frequencies" not in summary:
        return
    yield from format_table(summary["frequencies"])
    if summary["p"] is None:
        yield f"The frequencies cannot be tested, since no level has more than one {summary['unit']}."
    else:
        p = format_p_value(summary["p"], summary["at_floor"])
        yield f"Do the frequencies differ, counting each {summary['unit']} once? {p}"
