"""Base classifiers, each of which scores the classes from one view (feature matrix) of the shapes.

A base classifier projects its view into a learned metric space, and compares it there with its prototypes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg

from formlets.core.groupby import compute_group_means

SIGNATURE_STD_FLOOR = 1e-3
"""Added to the standard deviation of each signature column, because smaller differences are noise."""
_MAX_Z_SCORE = 10
"""Features are clipped so that one outlying value, such as an unexpected hole, cannot dominate."""


class ClassifierConfig(NamedTuple):
    """The hyperparameters of a base classifier.

    With `shrinkage`, the view is whitened by the shrunk within-class covariance. With None, each feature is
    weighted by the fraction of its variance that lies between classes. The kernel "means" gives linear
    discriminant analysis, and the others kernel ridge regression.
    """

    view: str
    shrinkage: float | None
    kernel: str
    ridge: float = 0.0


CLASSIFIER_CONFIGS = {
    "distinct": ClassifierConfig("signature", 0.5, "gaussian", 0.03),
    "overlapping": ClassifierConfig("signature", None, "gaussian", 0.5),
    "local": ClassifierConfig("points", 0.5, "exponential", 0.03),
    "linear": ClassifierConfig("points", 0.1, "means"),
    "size": ClassifierConfig("size", 0.1, "means"),
}
"""No single configuration suits both well-separated classes and those that differ in only a few features."""


@dataclass(frozen=True)
class BaseClassifier:
    """A fitted classifier, which centres, scales and projects a view and compares it with `prototypes`."""

    name: str
    centre: np.ndarray
    scale: np.ndarray
    projection: np.ndarray
    prototypes: np.ndarray
    prototype_classes: np.ndarray
    coefficients: np.ndarray

    @classmethod
    def fit(
        cls, name: str, values: np.ndarray, classes: np.ndarray, class_count: int, max_prototypes: int
    ) -> BaseClassifier:
        """Fit the configuration `name` of `CLASSIFIER_CONFIGS`. Some classes may have no rows."""
        config = CLASSIFIER_CONFIGS[name]
        centre = values.mean(axis=0)
        present, codes = np.unique(classes, return_inverse=True)
        means = compute_group_means(values, codes) - centre
        residuals = values - centre - means[codes]
        scale, projection = _find_projection(config, values.var(axis=0), residuals)
        indicators = np.eye(class_count)[present]
        if config.kernel == "means":
            prototypes = _project_features(means, scale, projection)
            return cls(name, centre, scale, projection, prototypes, present, indicators)

        points = _project_features(values - centre, scale, projection)
        # The kernel's width is the RMS distance between two shapes.
        width = np.sqrt(2 * points.var(axis=0).sum()) or 1.0
        points /= width
        rows = _choose_prototypes(codes, max_prototypes)
        targets = indicators[codes] - indicators[codes].mean(axis=0)
        similarities = _to_similarities(config.kernel, _compute_squared_distances(points, points[rows]))
        if len(rows) == len(points):
            system = similarities + config.ridge * np.eye(len(rows))
        else:
            # Nyström approximation: fit all shapes with the kernels of the prototypes only.
            system = similarities.T @ similarities + config.ridge * similarities[rows]
            system += 1e-6 * np.eye(len(rows))
            targets = similarities.T @ targets
        coefficients = linalg.cho_solve(linalg.cho_factor(system, check_finite=False), targets)
        return cls(name, centre, scale, projection / width, points[rows], classes[rows], coefficients)

    @property
    def view(self) -> str:
        return CLASSIFIER_CONFIGS[self.name].view

    def compute_squared_distances(self, values: np.ndarray) -> np.ndarray:
        """Return the squared distance from each row of a view to each prototype."""
        points = _project_features(values - self.centre, self.scale, self.projection)
        return _compute_squared_distances(points, self.prototypes)

    def compute_scores(self, squared_distances: np.ndarray) -> np.ndarray:
        """Return a score for each row and class, whose mean over the classes is 0."""
        kernel = CLASSIFIER_CONFIGS[self.name].kernel
        if kernel == "means":
            # The square root reduces the overconfidence of a Gaussian model in its tails.
            gaps = np.sqrt(squared_distances - squared_distances.min(axis=1, keepdims=True) + 1)
            scores = (gaps.max(axis=1, keepdims=True) - gaps) @ self.coefficients
        else:
            scores = _to_similarities(kernel, squared_distances.copy()) @ self.coefficients
        return scores - scores.mean(axis=1, keepdims=True)


def _find_projection(
    config: ClassifierConfig, variances: np.ndarray, residuals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's scale, and a matrix, or a vector of weights, for the scaled features."""
    within = (residuals**2).mean(axis=0)
    if config.view == "signature":
        scale = np.sqrt(variances) + SIGNATURE_STD_FLOOR
    else:
        # All coordinates share one scale, so that the result is invariant to rotation of the frame.
        scale = np.full(len(variances), np.sqrt(variances.max()) + 1e-9)
    if config.shrinkage is None:
        return scale, (variances - within) / scale**2
    # A single-shape class has no variance, so add a small fraction of the total to the within-class variance.
    spreads = np.sqrt(within + 1e-3 * scale**2)
    spreads = spreads if config.view == "signature" else np.full(len(spreads), np.sqrt((spreads**2).mean()))
    standard = residuals / spreads
    covariance = (1 - config.shrinkage) / len(standard) * (standard.T @ standard)
    factor = linalg.cholesky(covariance + config.shrinkage * np.eye(len(covariance)), check_finite=False)
    return scale, (scale / spreads)[:, None] * linalg.lapack.dtrtri(factor)[0]


def _project_features(centred: np.ndarray, scale: np.ndarray, projection: np.ndarray) -> np.ndarray:
    scaled = np.clip(centred / scale, -_MAX_Z_SCORE, _MAX_Z_SCORE)
    return scaled @ projection if projection.ndim == 2 else scaled * projection


def _choose_prototypes(codes: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` rows, with equally many from each class that has enough."""
    ranks = np.empty(len(codes))
    for code in range(codes.max() + 1):
        rows = np.flatnonzero(codes == code)
        # A golden-ratio sequence samples a class evenly, even if its rows are sorted by unit.
        ranks[rows] = np.argsort(np.argsort(np.arange(len(rows)) * 0.618034 % 1))
    return np.sort(np.argsort(ranks, kind="stable")[:max_count])


def _compute_squared_distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    squares = points @ (-2 * others.T)
    squares += (points**2).sum(axis=1, keepdims=True)
    squares += (others**2).sum(axis=1)
    return np.maximum(squares, 0, out=squares)


def _to_similarities(kernel: str, squares: np.ndarray) -> np.ndarray:
    """Apply a kernel to squared distances in place, since they may be the largest array in training."""
    exponents = squares if kernel == "gaussian" else np.sqrt(squares, out=squares)
    return np.exp(np.negative(exponents, out=exponents), out=exponents)
