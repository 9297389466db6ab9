"""Estimate a classifier's performance by cross-validation on outer folds."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from formlets.classification.ensemble import (
    Ensemble,
    Fold,
    Prediction,
    Views,
    fit_stacking_weights,
    make_folds,
    score_fold,
)
from formlets.core.errors import ignore_warnings
from formlets.engine.executor import Executor
from formlets.kernels.geometry.rings import make_subsample_slice

MAX_CLASSES = 1000
MAX_TRAINING = 16_384
_MIN_SAMPLES_PER_CLASS = 200
_CALIBRATION_BINS = 10
_CROSS_FIT_PROTOTYPES = 500


@dataclass(frozen=True)
class ClassificationTask:
    """The class of each shape, and its unit if any.

    With `balanced`, the priors are equal. `sampling_fractions` is the sampled fraction of each class.
    """

    classes: np.ndarray
    units: np.ndarray | None
    sampling_fractions: np.ndarray
    balanced: bool
    seed: int

    def fit(self, views: Views, rows: np.ndarray) -> Ensemble:
        """Fit an ensemble to the views of these rows."""
        classes = self.classes[rows]
        counts = np.bincount(classes, minlength=len(self.sampling_fractions))
        counts = np.maximum(counts, 1) / self.sampling_fractions
        priors = np.full(len(counts), 1 / len(counts)) if self.balanced else counts / counts.sum()
        units = None if self.units is None else self.units[rows]
        return Ensemble.fit(views, classes, units, priors, self.seed)


def sample_training_rows(
    classes: np.ndarray, rng: np.random.Generator, max_count: int = MAX_TRAINING
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `max_count` random rows, favouring rare classes, and each class's sampling fraction."""
    counts = np.bincount(classes)
    if len(classes) <= max_count:
        return np.arange(len(classes)), np.ones(len(counts))
    floors = np.minimum(counts, min(_MIN_SAMPLES_PER_CLASS, max_count // len(counts)))
    quotas = floors + (counts - floors) * (max_count - floors.sum()) // (len(classes) - floors.sum())
    order = np.lexsort((rng.random(len(classes)), classes))
    ranks = np.arange(len(classes)) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.sort(order[ranks < np.repeat(quotas, counts)]), quotas / counts


def predict_fold(
    task: ClassificationTask, build_views: Callable[[np.ndarray], Views], fold: Fold
) -> Prediction:
    """Classify a fold's held-out rows. `build_views` maps the training rows to the views of all rows."""
    training, held_out = fold
    views = build_views(training)
    ensemble = task.fit({name: values[training] for name, values in views.items()}, training)
    return ensemble.predict_classes({name: values[held_out] for name, values in views.items()})


def predict_out_of_fold(task: ClassificationTask, views: Views, executor: Executor) -> np.ndarray:
    """Return held-out probabilities under equal priors, at a sixth of the cost of nested cross-validation.

    The base classifiers are fitted once per fold. A fold's weights come from the scores of the other folds.
    """
    count = len(task.sampling_fractions)
    probabilities = np.full((len(task.classes), count), np.nan)
    folds = make_folds(task.classes, task.units, task.seed)
    score = functools.partial(score_fold, views, task.classes, count, max_prototypes=_CROSS_FIT_PROTOTYPES)
    scored = list(executor.map(score, folds))
    for (training, rows), fold_scores in zip(folds, scored, strict=True):
        others = [held_out for held_out in scored if held_out is not fold_scores] or [fold_scores]
        scores = np.concatenate([held_out.scores for held_out in others])
        classes = np.concatenate([held_out.classes for held_out in others])
        counts = np.bincount(task.classes[training], minlength=count)
        sample = make_subsample_slice(len(classes), _CROSS_FIT_PROTOTYPES)
        weights, offsets = fit_stacking_weights(scores[sample], classes[sample], counts)
        probabilities[rows] = special.softmax(fold_scores.scores @ weights + offsets, axis=1)
    return probabilities


def merge_predictions(
    task: ClassificationTask, predictions: Iterable[tuple[np.ndarray, Prediction]]
) -> Prediction:
    """Merge (rows, prediction) pairs into one prediction. Rows that no pair covers are NaN."""
    shape = len(task.classes), len(task.sampling_fractions)
    merged = Prediction(np.full(shape, np.nan), {}, np.full(shape[0], np.nan))
    for rows, prediction in predictions:
        merged.probabilities[rows] = prediction.probabilities
        merged.novelty[rows] = prediction.novelty
        for view, scores in prediction.scores_by_view.items():
            merged.scores_by_view.setdefault(view, np.full(shape, np.nan))[rows] = scores
    return merged


def compute_metrics(task: ClassificationTask, probabilities: np.ndarray) -> dict[str, Any]:
    """Compute the confusion matrix and the summary metrics of held-out `probabilities`, skipping NaN rows."""
    from sklearn.metrics import confusion_matrix, recall_score

    is_predicted = ~np.isnan(probabilities[:, 0])
    probabilities = probabilities[is_predicted]
    classes = task.classes[is_predicted]
    predicted = probabilities.argmax(axis=1)
    labels = np.arange(len(task.sampling_fractions))
    # Inverse-probability weights correct for the subsampling of large classes.
    weights = 1 / task.sampling_fractions[classes]
    confidence = probabilities.max(axis=1)
    bins = np.minimum(confidence * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    # `log_loss` clips at another limit, and `accuracy_score` sums in another order, so their results differ.
    negative_log_likelihood = -np.log(np.maximum(probabilities[np.arange(len(classes)), classes], 1e-15))
    is_correct = predicted == classes
    errors = np.abs(np.bincount(bins, weights * (confidence - is_correct)))
    # scikit-learn rejects empty input, and warns if most classes have a single shape.
    is_empty = not len(classes)
    with np.errstate(invalid="ignore", divide="ignore"), ignore_warnings("sklearn"):
        pairs = {"y_true": classes, "y_pred": predicted, "labels": labels}
        confusion = np.zeros((len(labels), len(labels)), int) if is_empty else confusion_matrix(**pairs)
        recall = confusion.diagonal() / confusion.sum(axis=1)
        balanced = recall.mean() if is_empty else recall_score(**pairs, average="macro", zero_division=np.nan)
        return {
            "confusion": confusion,
            "recall": recall,
            "accuracy": weights[is_correct].sum() / weights.sum(),
            "balanced_accuracy": np.float64(balanced),
            "chance": 1 / len(labels),
            "log_loss": weights @ negative_log_likelihood / weights.sum(),
            "calibration_error": errors.sum() / weights.sum(),
        }
