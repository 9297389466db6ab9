"""Shape features as a scikit-learn transformer."""

import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from formlets.core import kinds
from formlets.core.docstrings import document_options
from formlets.core.estimator_base import ShapeEstimatorBase, ensure_reiterable
from formlets.core.measures import POSE_MEASURES
from formlets.io.population import read_population
from formlets.io.read import open_input
from formlets.io.result_tables import ResultCounter
from formlets.measurement.feature_sets import FeatureSets


class ShapeFeatures(TransformerMixin, ShapeEstimatorBase):
    """Transform shapes into a feature matrix, for any scikit-learn pipeline.

    The columns are those of `formlets.measure`, without those that describe pose.

    Parameters
    ----------
    features : str or list of str
        Any of "basic", "fourier" and "signature".
    harmonics : int, optional
        As for `formlets.measure`.

    Examples
    --------
    >>> import formlets
    >>> formlets.ShapeFeatures().fit_transform(formlets.sample("animals")).shape
    (99, 479)
    """

    def __init__(self, features: str | Sequence[str] = "signature", *, harmonics: int | None = None) -> None:
        self.features = features
        self.harmonics = harmonics

    @document_options
    def fit(self, X: Any, y: Any = None, **options: Any) -> Self:
        """Learn the reference orientation of the shapes, which only Fourier descriptors need.

        Parameters
        ----------
        {X, y}
        {**ReadOptions, ComputeOptions}

        Returns
        -------
        self

        Examples
        --------
        >>> import formlets
        >>> formlets.ShapeFeatures("fourier").fit(formlets.sample("animals"))
        ShapeFeatures(features='fourier')
        """
        self.feature_sets_ = FeatureSets.from_options(self.features, self.harmonics)
        if "fourier" in self.feature_sets_.names:
            with open_input(X, options, None, False, keep_repeats=True) as (executor, source):
                self.feature_sets_ = self.feature_sets_.fit_atlas(executor, read_population(executor, source))
        return self

    @document_options
    def transform(self, X: Any, **options: Any) -> np.ndarray:
        """Return a row of features for each shape. It is NaN for one that cannot be measured.

        Parameters
        ----------
        {X}
        {**ReadOptions, ComputeOptions}

        Returns
        -------
        ndarray of shape (shapes, features)

        Examples
        --------
        >>> import formlets
        >>> animals = formlets.read(formlets.sample("animals"))
        >>> formlets.ShapeFeatures("fourier", harmonics=8).fit(animals).transform(animals[:5]).shape
        (5, 32)
        """
        column_names = self.get_feature_names_out()
        counter = ResultCounter()
        with open_input(X, options, None, False, keep_repeats=True) as (executor, source):
            table = read_population(executor, source)
            blocks = counter.count_results(self.feature_sets_.measure_table(executor, table))
            rows = [np.array([columns[name] for name in column_names], float).T for _, columns in blocks]
        counter.summarise_results(kinds.MEASUREMENTS, table)
        return np.concatenate(rows)

    @document_options
    def fit_transform(self, X: Any, y: Any = None, **options: Any) -> np.ndarray:
        """Fit, and return the features of the same shapes, read with the same options.

        Parameters
        ----------
        {X, y}
        {**ReadOptions, ComputeOptions}

        Returns
        -------
        ndarray of shape (shapes, features)

        Examples
        --------
        >>> import formlets
        >>> formlets.ShapeFeatures("basic").fit_transform(formlets.sample("animals"), y_axis="down").shape
        (99, 20)
        """
        shapes = ensure_reiterable(X)
        return self.fit(shapes, **options).transform(shapes, **options)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the column names of the features.

        Parameters
        ----------
        input_features : ignored
            Present for compatibility with scikit-learn pipelines.

        Returns
        -------
        ndarray of str

        Examples
        --------
        >>> import formlets
        >>> features = formlets.ShapeFeatures("basic").fit(formlets.sample("animals"))
        >>> features.get_feature_names_out()[:2].tolist()
        ['area', 'perimeter']
        """
        check_is_fitted(self)
        sets = self.feature_sets_
        column_names = itertools.chain.from_iterable(map(sets.get_column_names, sets.names))
        return np.array([name for name in column_names if name not in POSE_MEASURES], object)
