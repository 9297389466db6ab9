"""Stack the base classifiers into calibrated probabilities, with weights fitted on cross-validation folds."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import xarray
from scipy import special

from formlets.classification.base_classifiers import CLASSIFIER_CONFIGS, BaseClassifier
from formlets.core.errors import ignore_warnings

Views = Mapping[str, np.ndarray]
"""Feature matrices by view name, each with one row per shape."""

_HELD_OUT_TARGET = 1500
"""No further inner folds are fitted once this many shapes are held out, which suffices for a few weights."""
_MAX_PROTOTYPES = 1200
_PRIOR_STRENGTH = 10.0
"""L2 penalty towards each base classifier's individually fitted weight. It matters for small samples."""
_FALLBACK_WEIGHT = 2.0
"""The weight of standardised scores if no shape can be held out."""
_INLIER_QUANTILE = 0.99
_PREFIX = "expert_"
_ARRAY_FIELDS = [field.name for field in fields(BaseClassifier)[1:]]
_MAX_FOLDS = 5
_MIN_UNSTRATIFIED_UNITS = 100

Fold = tuple[np.ndarray, np.ndarray]
"""The training rows and the held-out rows."""


class Prediction(NamedTuple):
    """Class probabilities, each view's contribution to the scores, and each shape's novelty."""

    probabilities: np.ndarray
    scores_by_view: dict[str, np.ndarray]
    novelty: np.ndarray


@dataclass(frozen=True)
class Ensemble:
    """Base classifiers and their weights.

    `offsets` are added to the class scores. A shape is an outlier (novelty above 1) if its distance from
    every prototype of the first base classifier exceeds the radius of that prototype's class.
    """

    base_classifiers: tuple[BaseClassifier, ...]
    weights: np.ndarray
    offsets: np.ndarray
    radii: np.ndarray

    @classmethod
    def fit(
        cls, views: Views, classes: np.ndarray, units: np.ndarray | None, priors: np.ndarray, seed: int
    ) -> Ensemble:
        """Fit to `views`, which may lack some classes. `priors` are the class frequencies at prediction."""
        rows = np.arange(len(classes))
        base_classifiers = _fit_base_classifiers(views, classes, len(priors), rows, _MAX_PROTOTYPES)
        # Fall back to holding out shapes if holding out units would remove their classes from training.
        held_out = _score_inner_folds(views, classes, units, len(priors), seed)
        held_out = held_out or _score_inner_folds(views, classes, None, len(priors), seed)
        counts = np.bincount(classes, minlength=len(priors))
        if held_out:
            weights, offsets = fit_stacking_weights(held_out.scores, held_out.classes, counts)
            radii = _estimate_radii(held_out.nearest_distances, held_out.nearest_classes, len(priors))
        else:
            scores = (c.compute_scores(c.compute_squared_distances(views[c.view])) for c in base_classifiers)
            spreads = np.array([values.std() for values in scores])
            weights = _FALLBACK_WEIGHT / len(base_classifiers) / np.maximum(spreads, 1e-9)
            offsets = np.where(counts > 0, 0, -np.inf)
            radii = np.ones(len(priors))
        return cls(base_classifiers, weights, offsets + np.log(priors), radii)

    def predict_classes(self, views: Views) -> Prediction:
        """Classify rows that have no NaN."""
        scores_by_view: dict[str, np.ndarray] = {}
        for classifier, weight in zip(self.base_classifiers, self.weights, strict=True):
            squares = classifier.compute_squared_distances(views[classifier.view])
            scores = weight * classifier.compute_scores(squares)
            scores_by_view[classifier.view] = scores_by_view.get(classifier.view, 0) + scores
            if classifier is self.base_classifiers[0]:
                novelty = np.sqrt((squares / self.radii[classifier.prototype_classes] ** 2).min(axis=1))
        probabilities = special.softmax(sum(scores_by_view.values()) + self.offsets, axis=1)
        return Prediction(probabilities, scores_by_view, novelty)

    def to_variables(self) -> dict[str, xarray.Variable]:
        """Serialize the ensemble to variables that `from_variables` restores."""
        arrays = {"offsets": self.offsets, "radii": self.radii}
        for classifier, weight in zip(self.base_classifiers, self.weights, strict=True):
            arrays[f"{classifier.name}_weight"] = np.array([weight])
            arrays |= {f"{classifier.name}_{field}": getattr(classifier, field) for field in _ARRAY_FIELDS}
        return {
            _PREFIX + name: xarray.Variable([f"{_PREFIX}{name}_{axis}" for axis in range(array.ndim)], array)
            for name, array in arrays.items()
        }

    @classmethod
    def from_variables(cls, dataset: xarray.Dataset) -> Ensemble:
        def get_array(name: str) -> np.ndarray:
            return dataset[_PREFIX + name].values

        names = [name for name in CLASSIFIER_CONFIGS if f"{_PREFIX}{name}_weight" in dataset]
        base_classifiers = (
            BaseClassifier(name, *(get_array(f"{name}_{field}") for field in _ARRAY_FIELDS)) for name in names
        )
        weights = np.concatenate([get_array(f"{name}_weight") for name in names])
        return cls(tuple(base_classifiers), weights, get_array("offsets"), get_array("radii"))


class HeldOutScores(NamedTuple):
    """For held-out shapes: all scores, the true classes, and the first classifier's nearest prototypes."""

    scores: np.ndarray
    classes: np.ndarray
    nearest_distances: np.ndarray
    nearest_classes: np.ndarray


def make_folds(classes: np.ndarray, units: np.ndarray | None, seed: int) -> list[Fold]:
    """Return up to five folds, omitting any with no held-out rows or only one training class."""
    from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, StratifiedKFold

    unit_count = len(classes) if units is None else len(np.unique(units))
    count = min(_MAX_FOLDS, int(np.bincount(classes).max()), unit_count)
    if count < 2:
        return []
    splitter_type = StratifiedKFold if units is None else StratifiedGroupKFold
    # StratifiedGroupKFold is slow, and a random split is as balanced if every class has many units.
    if units is not None:
        units_per_class = np.unique(np.unique(np.c_[classes, units], axis=0)[:, 0], return_counts=True)[1]
        splitter_type = GroupKFold if units_per_class.min() >= _MIN_UNSTRATIFIED_UNITS else splitter_type
    splitter = splitter_type(count, shuffle=True, random_state=seed)
    # Classes of very few shapes are allowed.
    with ignore_warnings("sklearn"):
        folds = list(splitter.split(classes, classes, units))
    return [fold for fold in folds if len(fold[1]) and len(np.unique(classes[fold[0]])) > 1]


def score_fold(
    views: Views, classes: np.ndarray, class_count: int, fold: Fold, max_prototypes: int = _MAX_PROTOTYPES
) -> HeldOutScores:
    """Fit the base classifiers to a fold's training rows, and score its held-out rows."""
    training, rows = fold
    base_classifiers = _fit_base_classifiers(views, classes, class_count, training, max_prototypes)
    squares = [base.compute_squared_distances(views[base.view][rows]) for base in base_classifiers]
    scores = np.stack([*map(BaseClassifier.compute_scores, base_classifiers, squares, strict=True)], axis=-1)
    nearest = base_classifiers[0].prototype_classes[squares[0].argmin(axis=1)]
    return HeldOutScores(scores, classes[rows], np.sqrt(squares[0].min(axis=1)), nearest)


def fit_stacking_weights(
    scores: np.ndarray, classes: np.ndarray, training_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of the base classifiers (last axis of `scores`), and each class's score offset.

    The offsets are for equal priors, and are -inf for a class whose `training_counts` is 0.
    """
    log_frequencies = np.log(np.maximum(training_counts, 1) / training_counts.sum())
    spreads = np.maximum(scores.std(axis=(0, 1)), 1e-12)
    individual_fits = [
        _fit_weights(scores[..., [index]] / spread, classes, log_frequencies, np.ones(1), 1e-3)
        for index, spread in enumerate(spreads)
    ]
    temperatures = np.array([weights[0] for weights, _ in individual_fits]) / spreads
    inverse_squared_losses = np.array([loss for _, loss in individual_fits]) ** -2
    prior_mean = inverse_squared_losses / inverse_squared_losses.sum()
    weights = _fit_weights(scores * temperatures, classes, log_frequencies, prior_mean, _PRIOR_STRENGTH)[0]
    # By Bayes' rule, subtracting the log frequencies removes the training prior.
    offsets = np.where(training_counts > 0, (weights[-1] - 1) * log_frequencies, -np.inf)
    return weights[:-1] * temperatures, offsets


def _fit_base_classifiers(
    views: Views, classes: np.ndarray, class_count: int, rows: np.ndarray, max_prototypes: int
) -> tuple[BaseClassifier, ...]:
    return tuple(
        BaseClassifier.fit(name, views[config.view][rows], classes[rows], class_count, max_prototypes)
        for name, config in CLASSIFIER_CONFIGS.items()
        if config.view in views
    )


def _score_inner_folds(
    views: Views, classes: np.ndarray, units: np.ndarray | None, class_count: int, seed: int
) -> HeldOutScores | None:
    parts: list[HeldOutScores] = []
    for training, rows in make_folds(classes, units, seed):
        rows = rows[np.isin(classes[rows], classes[training])]
        if len(rows) and sum(len(part.classes) for part in parts) < _HELD_OUT_TARGET:
            parts.append(score_fold(views, classes, class_count, (training, rows)))
    return HeldOutScores(*map(np.concatenate, zip(*parts, strict=True))) if parts else None


def _fit_weights(
    scores: np.ndarray,
    classes: np.ndarray,
    log_frequencies: np.ndarray,
    prior_mean: np.ndarray,
    strength: float,
) -> tuple[np.ndarray, float]:
    """Fit a multinomial logit with a non-negative weight per base classifier. Return weights and loss."""
    from scipy import optimize

    terms = np.dstack([scores, np.broadcast_to(log_frequencies, scores.shape[:2])])
    terms = terms.reshape(-1, len(prior_mean) + 1)
    prior_mean = np.append(prior_mean, 1)
    strengths = np.append(np.full(len(prior_mean) - 1, strength), 0.5)
    # As in Platt scaling, n correct predictions justify odds of at most about n to 1.
    smoothing = 1 / (len(classes) + 2)
    targets = (1 - smoothing) * np.eye(len(log_frequencies))[classes] + smoothing / len(log_frequencies)

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logs = special.log_softmax((terms @ weights).reshape(targets.shape), axis=1)
        penalty_gradient = strengths * (weights - prior_mean)
        value = penalty_gradient @ (weights - prior_mean) / 2 - np.vdot(targets, logs)
        return value, (np.exp(logs) - targets).ravel() @ terms + penalty_gradient

    bounds = [*[(0, None)] * (len(prior_mean) - 1), (None, None)]
    result = optimize.minimize(
        compute_loss, prior_mean, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-7}
    )
    return result.x, result.fun


def _estimate_radii(distances: np.ndarray, nearest_classes: np.ndarray, class_count: int) -> np.ndarray:
    """Estimate each class's radius: the prototype distance that contains nearly all held-out shapes."""
    pooled_distance = max(np.median(distances), distances.max() / 10, 1e-6)
    counts = np.bincount(nearest_classes, minlength=class_count)
    # Shrink the estimate of a small class towards the pooled distance.
    spreads = (np.bincount(nearest_classes, distances, class_count) + 3 * pooled_distance) / (counts + 3)
    factor = np.quantile(distances / spreads[nearest_classes], _INLIER_QUANTILE, method="higher")
    return spreads * max(factor, 1.2)
