"""Train a classifier of shapes, and apply one.

A classifier is an xarray dataset of plain arrays, laid out as its store is.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import xarray

from formlets.alignment.template import Template
from formlets.classification import validation
from formlets.classification.ensemble import Ensemble, Prediction, Views, make_folds
from formlets.classification.validation import MAX_CLASSES, ClassificationTask
from formlets.classification.views import Arrays, Realigner, as_views, learn_views, map_views
from formlets.core import kinds, schema
from formlets.core.attributes import encode_attributes, get_dict_attribute
from formlets.core.calibration import get_size_units, require_common_unit
from formlets.core.dataset import read_columns
from formlets.core.errors import FormletsError, format_count, format_list
from formlets.core.groupby import compute_group_means, find_groups
from formlets.core.labels import as_text, is_missing
from formlets.core.options import ClassifierOptions, ModelOptions
from formlets.core.shapes import Shapes
from formlets.engine.chunks import OutputSpecs
from formlets.engine.executor import Executor, Workload
from formlets.engine.jobs import Job
from formlets.io.population import drop_cut_shapes
from formlets.measurement.signatures import SIGNATURE_COLUMNS, SIGNATURE_SECONDS

_FOLD_SECONDS = 2e-3
"""Estimated time per shape and fold."""
_MAX_LISTED_FAILURES = 20


def build_classifier_header(
    fingerprint: str, matching: ModelOptions, options: ClassifierOptions, **extra_settings: Any
) -> dict[str, Any]:
    """Build the attributes (fingerprint and settings) that identify a classifier."""
    matching_settings = {name: getattr(matching, name) for name in ("reflect", "orientation", "keep_cut")}
    settings = asdict(options) | matching_settings | extra_settings
    return schema.build_header(kinds.CLASSIFIER.name, fingerprint) | {"settings": settings}


def train_classifier(
    executor: Executor,
    table: xarray.Dataset,
    labels: np.ndarray,
    units: np.ndarray | None,
    matching: ModelOptions,
    options: ClassifierOptions,
    *,
    has_explicit_roles: bool,
    seed: int,
    validate: bool,
) -> xarray.Dataset:
    """Train a classifier of a table's `labels`. With `validate`, include cross-validation metrics.

    Unusable shapes, and those without a label or unit, are excluded and counted in `left_out`.
    """
    rows, left_out = _select_labelled_rows(table, labels, units, matching.keep_cut)
    _, classes = _encode_classes(labels[rows])
    sample, sampling_fractions = validation.sample_training_rows(classes, np.random.default_rng(seed))
    left_out["shapes beyond the sample that is trained on"] = len(rows) - len(sample)
    rows = rows[sample]
    [table] = executor.compute("Sampling", 0, table.isel(shape=rows))
    template, arrays = learn_views(executor, table.load(), matching, has_explicit_roles)

    is_usable = ~np.isnan(arrays["points"][:, 0, 0])
    failures = dict(zip(table["name"].values[~is_usable], arrays["message"][~is_usable], strict=True))
    left_out["unusable shapes"] = len(failures)
    table = table.isel(shape=is_usable)
    rows = rows[is_usable]
    sampling_fractions = sampling_fractions[np.unique(classes[sample][is_usable])]
    names, classes = _encode_classes(labels[rows])
    if options.size:
        remedy = "Read them in one unit with `pixel_size`, or leave `size` out."
        require_common_unit(read_columns(table), remedy)
    views = as_views(arrays, options.size, is_usable)
    unit_codes = None if units is None else find_groups([units[rows]])[1]
    task = ClassificationTask(classes, unit_codes, sampling_fractions, options.balanced, seed)

    realigner = Realigner(table, template.options, views)
    ensemble, prediction = _fit_and_validate(executor, task, realigner, validate)
    coordinates = {"class": names, "xy": np.array(["x", "y"], object)}
    classifier = table.drop_vars(["geometry", "message"]).assign_coords(coordinates)
    classifier = classifier.assign(_describe_classes(views, classes) | ensemble.to_variables())
    classifier = classifier.assign(template.to_variables() | {"true_class": ("shape", names[classes])})
    if prediction:
        classifier = classifier.assign(_describe_validation(task, prediction, names))
    attributes = {
        "labels": get_dict_attribute(table, "labels"),
        "left_out": dict(+(left_out + Counter(get_dict_attribute(table, "left_out")))),
        "unusable": dict([*failures.items()][:_MAX_LISTED_FAILURES]),
        "matching": asdict(template.options),
        "scale": get_size_units(read_columns(table))[0] if options.size else "",
    }
    classifier.attrs = encode_attributes(attributes)
    return classifier


def get_matching_options(classifier: xarray.Dataset) -> ModelOptions:
    """Return the options for correspondence and alignment that are stored in `classifier`."""
    return ModelOptions.from_settings(get_dict_attribute(classifier, "matching"))


def apply_classifier(
    executor: Executor, classifier: xarray.Dataset, table: xarray.Dataset
) -> Iterator[tuple[Shapes, dict[str, np.ndarray]]]:
    """Yield consecutive rows of a table with their `probabilities` and `novelty`, or NaN."""
    template = Template.from_variables(classifier, get_matching_options(classifier))
    ensemble = Ensemble.from_variables(classifier)
    uses_size = get_dict_attribute(classifier, "settings")["size"]
    if uses_size:
        _require_scale(read_columns(table), classifier.attrs["scale"])
    outputs: OutputSpecs = {
        "probabilities": ({"class": len(ensemble.offsets)}, float),
        "novelty": ({}, float),
    }
    predict = functools.partial(_predict_rows, ensemble, uses_size)
    seconds = template.seconds_per_shape + 2 * SIGNATURE_SECONDS
    return map_views(executor, table, template, predict, outputs, "Classifying", seconds)


def decode_class_names(names: np.ndarray, classes: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Convert class indices to `names`, with a missing value where `is_known` is False."""
    if is_known.all():
        return names[classes]
    return np.where(is_known, names[classes], "" if names.dtype == object else np.nan)


def _select_labelled_rows(
    table: xarray.Dataset, labels: np.ndarray, units: np.ndarray | None, keep_cut: bool
) -> tuple[np.ndarray, Counter[str]]:
    numbered = table[["flags"]].assign(row=("shape", np.arange(len(labels))))
    numbered, left_out = (numbered, Counter[str]()) if keep_cut else drop_cut_shapes(numbered)
    rows = numbered["row"].values
    is_labelled = ~is_missing(labels[rows]) & (units is None or ~is_missing(units[rows]))
    return rows[is_labelled], left_out + Counter({"shapes without a label": int((~is_labelled).sum())})


def _encode_classes(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    names, classes = find_groups([labels]) if len(labels) else (labels, labels)
    if not 2 <= len(names) <= MAX_CLASSES:
        listed = f"{len(names):,}: {format_list(as_text(names[:5]).tolist(), len(names))}"
        raise FormletsError(
            f"A classifier needs from 2 to {MAX_CLASSES:,} classes, "
            f"and the usable shapes have {listed if len(names) else 'none'}."
        )
    return names, classes


def _fit_and_validate(
    executor: Executor, task: ClassificationTask, realigner: Realigner, validate: bool
) -> tuple[Ensemble, Prediction | None]:
    classes = task.classes
    folds = make_folds(classes, task.units, task.seed) if validate else []
    if validate and not any(np.isin(classes[rows], classes[training]).any() for training, rows in folds):
        noun = "shapes" if task.units is None else "values of `unit`"
        raise FormletsError(f"No class has two {noun}, so none can be held out to measure the accuracy.")
    count = len(classes)
    jobs = [Job.from_call(None, ClassificationTask.fit, task, realigner.views, np.arange(count))]
    jobs += [Job.from_call(fold[1], validation.predict_fold, task, realigner, fold) for fold in folds]
    executor.progress.start_stage("Training", "tasks", len(jobs))
    results = executor.run(jobs, Workload(len(jobs) * count * _FOLD_SECONDS, len(jobs), has_large_data=True))
    (_, ensemble), *predictions = executor.progress.iter_with_progress(results, lambda _: 1)
    return ensemble, validation.merge_predictions(task, predictions) if validate else None


def _describe_classes(views: Views, classes: np.ndarray) -> dict[str, Any]:
    """Return class means and separations: the fraction of each feature's variance between classes."""
    counts = np.bincount(classes)
    means = {name: compute_group_means(values, classes) for name, values in views.items()}
    between = {name: counts @ (means[name] - views[name].mean(axis=0)) ** 2 / len(classes) for name in views}
    by_point = between["points"].reshape(-1, 2).sum(axis=1)
    totals = views["points"].var(axis=0).reshape(-1, 2).sum(axis=1)
    variables: dict[str, Any] = {
        "count": ("class", counts),
        "class_mean": (("class", "point", "xy"), means["points"].reshape(len(counts), -1, 2)),
        "point_separation": ("point", by_point / (totals + 1e-18)),
    }
    if "signature" in views:
        variables["feature"] = np.array(SIGNATURE_COLUMNS, object)
        separations = between["signature"] / (views["signature"].var(axis=0) + 1e-8)
        variables["feature_separation"] = ("feature", separations)
    return variables


def _describe_validation(task: ClassificationTask, held_out: Prediction, names: np.ndarray) -> dict[str, Any]:
    """Return the metrics. A view's weight is its fraction of the held-out scores' standard deviations."""
    metrics = validation.compute_metrics(task, held_out.probabilities)
    spreads = np.array([np.nanstd(scores) for scores in held_out.scores_by_view.values()])
    predicted = decode_class_names(names, held_out.probabilities.argmax(axis=1), ~np.isnan(held_out.novelty))
    return metrics | {
        "predicted_class": names,
        "confusion": (("class", "predicted_class"), metrics["confusion"]),
        "recall": ("class", metrics["recall"]),
        "view": np.array([*held_out.scores_by_view], object),
        "view_weight": ("view", spreads / max(spreads.sum(), 1e-300)),
        "predicted": ("shape", predicted),
        "probability": ("shape", held_out.probabilities.max(axis=1)),
    }


def _require_scale(shapes: Shapes, scale: str) -> None:
    units = get_size_units(shapes)
    if len(rows := np.flatnonzero((units != scale) & shapes.usable)):
        raise FormletsError(
            f"The classifier uses size in {scale or 'pixels'}, but {shapes.names[rows[0]]!r} is in "
            f"{units[rows[0]] or 'pixels'}, as are {format_count(len(rows), 'shape')} in all. "
            "Read them in its unit with `pixel_size`."
        )


def _predict_rows(ensemble: Ensemble, uses_size: bool, arrays: Arrays) -> Arrays:
    is_usable = ~np.isnan(arrays["points"][:, 0, 0])
    probabilities = np.full((len(is_usable), len(ensemble.offsets)), np.nan)
    novelty = np.full(len(is_usable), np.nan)
    if is_usable.any():
        views = as_views(arrays, uses_size, is_usable)
        probabilities[is_usable], _, novelty[is_usable] = ensemble.predict_classes(views)
    return {"probabilities": probabilities, "novelty": novelty}
