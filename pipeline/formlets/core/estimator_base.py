"""The base class and input handling of the scikit-learn estimators."""

from typing import Any

from sklearn.base import BaseEstimator


class ShapeEstimatorBase(BaseEstimator):
    """An estimator whose input is shapes instead of a feature matrix."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        return tags


def ensure_reiterable(data: Any) -> Any:
    """Return `data`, converted to a list if it is an iterator, so that it can be read twice."""
    return list(data) if hasattr(data, "__next__") else data
