"""Feature extraction and classification of shapes, as scikit-learn estimators."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas
import xarray
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from formlets.alignment.population import open_population, warn_of_unused
from formlets.classification import classifier as classifiers
from formlets.classification.classify import ClassifierTrainer
from formlets.core import kinds
from formlets.core.attributes import encode_attributes, get_dict_attribute
from formlets.core.dataset import read_label_values
from formlets.core.docstrings import document_options
from formlets.core.errors import FormletsError, OptionError
from formlets.core.estimator_base import ShapeEstimatorBase
from formlets.core.labels import as_label_column
from formlets.core.options import ClassifyOptions, MatchOptions
from formlets.core.paths import Location
from formlets.io.output import resolve_store_path
from formlets.io.output_checks import check_output_against_dataset
from formlets.io.result_tables import ResultCounter
from formlets.io.stored_results import load_result
from formlets.storage.results import save_result


@document_options
@dataclass(repr=False, eq=False, kw_only=True)
class ShapeClassifier(ClassifierMixin, ShapeEstimatorBase):
    """Classify shapes by their signatures and aligned points, weighted by inner cross-validation.

    Parameters
    ----------
    {ClassifierOptions, MatchOptions, ClassifyOptions}

    Attributes
    ----------
    classes_ : ndarray
        The classes, in the order of the columns of `predict_proba`.
    dataset_ : xarray.Dataset
        The complete state of the fitted classifier, in its stored form.

    Examples
    --------
    >>> import formlets
    >>> cells = formlets.read(formlets.sample("cells"))
    >>> classifier = formlets.ShapeClassifier().fit(cells[::5], cells.labels["treatment"][::5])
    >>> classifier.score(cells[1::5], cells.labels["treatment"][1::5]) > 0.7
    True
    """

    size: bool = False
    balanced: bool = False
    landmarks: bool = False
    reflect: bool = False
    orientation: str = MatchOptions.orientation
    keep_cut: bool = False
    seed: int = ClassifyOptions.seed

    @document_options
    def fit(self, X: Any, y: Any, groups: Any = None, **options: Any) -> Self:
        """Train the classifier. Unusable shapes are excluded, with a warning.

        Parameters
        ----------
        {X}
        y : array of shape (shapes,), or str
            Each shape's class, or the name of the label that holds it.
        groups : array of shape (shapes,), or str, optional
            Each shape's sampling unit, such as its dish. No unit is split across the inner folds.
        {**ReadOptions, ComputeOptions}

        Returns
        -------
        self

        Examples
        --------
        >>> import formlets
        >>> cells = formlets.read(formlets.sample("cells"))
        >>> formlets.ShapeClassifier().fit(cells[::20], "line").classes_.tolist()
        ['dlm8', 'dunn']
        """
        trainer = ClassifierTrainer(
            self.size, self.balanced, self.landmarks, self.reflect, self.orientation, self.keep_cut, self.seed
        )
        if not isinstance(y, str):
            check_classification_targets(y)
        with open_population(X, trainer.matching, options, None, False, keep_repeats=True) as population:
            table = population.read(result_kind=kinds.CLASSIFIER.name)
            classes = _resolve_label_column(table, y, "y")
            units = None if groups is None else _resolve_label_column(table, groups, "groups")
            dataset = trainer.train(population, table, classes, units, validate=False)
            source = population.source
        # The fingerprint must differ if the same shapes are trained with a different `y`.
        class_digest = pandas.util.hash_array(dataset["true_class"].values).cumsum().sum()
        header = trainer.build_header(f"{source.fingerprint}-{class_digest}")
        dataset.attrs |= encode_attributes(header | {"inputs": source.other_inputs})
        original_classes = None if isinstance(y, str) else np.unique(np.asarray(y))
        return self._set_fitted_state(warn_of_unused(dataset), original_classes)

    def _set_fitted_state(self, dataset: xarray.Dataset, original_classes: np.ndarray | None = None) -> Self:
        """Set `dataset_` and `classes_`, which scikit-learn needs sorted and in the dtype of `y`."""
        self.dataset_ = dataset
        names = dataset["class"].values
        if original_classes is not None:
            names = original_classes[pandas.Index(as_label_column(original_classes)).get_indexer(names)]
        self._class_order = np.argsort(names)
        self.classes_ = names[self._class_order]
        return self

    @document_options
    def predict_proba(self, X: Any, **options: Any) -> np.ndarray:
        """Return calibrated probabilities of the classes.

        An unusable shape gets the class frequencies of the training set, with a warning.

        Parameters
        ----------
        {X}
        {**ReadOptions, ComputeOptions}

        Returns
        -------
        ndarray of shape (shapes, classes)

        Examples
        --------
        >>> import formlets
        >>> cells = formlets.read(formlets.sample("cells"))
        >>> formlets.ShapeClassifier().fit(cells[::20], "line").predict_proba(cells[:3]).sum(axis=1).round(6)
        array([1., 1., 1.])
        """
        check_is_fitted(self)
        counter = ResultCounter()
        match_options = classifiers.get_matching_options(self.dataset_)
        with open_population(X, match_options, options, None, False, keep_repeats=True) as population:
            table = population.read()
            predictions = classifiers.apply_classifier(population.executor, self.dataset_, table)
            blocks = counter.count_results(predictions)
            probabilities = np.concatenate([values["probabilities"] for _, values in blocks])
        counter.summarise_results(kinds.PREDICTIONS, table)
        counts = self.dataset_["count"].values
        return np.where(np.isnan(probabilities), counts / counts.sum(), probabilities)[:, self._class_order]

    @document_options
    def predict(self, X: Any, **options: Any) -> np.ndarray:
        """Return each shape's most probable class. `formlets.predict` also flags outliers.

        Parameters
        ----------
        {X}
        {**ReadOptions, ComputeOptions}

        Returns
        -------
        ndarray of shape (shapes,)

        Examples
        --------
        >>> import formlets
        >>> cells = formlets.read(formlets.sample("cells"))
        >>> formlets.ShapeClassifier().fit(cells[::20], "line").predict(cells[:3]).shape
        (3,)
        """
        probabilities = self.predict_proba(X, **options)
        return self.classes_[probabilities.argmax(axis=1)]

    @document_options
    def save(self, store: Location, overwrite: bool = False) -> None:
        """Save the classifier as a Zarr store of plain arrays.

        Parameters
        ----------
        store : path or URL
            The store to write.
        {OutputOptions}

        Examples
        --------
        >>> import formlets
        >>> cells = formlets.read(formlets.sample("cells"))
        >>> formlets.ShapeClassifier().fit(cells[::20], "line").save("lines.zarr")
        >>> formlets.ShapeClassifier.load("lines.zarr").classes_.tolist()
        ['dlm8', 'dunn']
        """
        check_is_fitted(self)
        check_output_against_dataset(store, self.dataset_)
        save_result(self.dataset_, resolve_store_path(store), overwrite)

    @classmethod
    def load(cls, store: Location) -> ShapeClassifier:
        """Load a classifier that `save` or `formlets.classify` has stored.

        Parameters
        ----------
        store : path or URL
            The classifier's store.

        Returns
        -------
        ShapeClassifier

        Examples
        --------
        >>> import formlets
        >>> cells = formlets.read(formlets.sample("cells"))
        >>> _ = formlets.classify(cells[::20], "lines.zarr", by="line", size=True)
        >>> formlets.ShapeClassifier.load("lines.zarr")
        ShapeClassifier(size=True)
        """
        dataset = load_result(store, kinds.CLASSIFIER)
        settings = get_dict_attribute(dataset, "settings")
        return cls(**{name: settings[name] for name in cls().get_params()})._set_fitted_state(dataset)


def _resolve_label_column(table: xarray.Dataset, values: Any, name: str) -> np.ndarray:
    if isinstance(values, str):
        return read_label_values(table, values)
    if values is None:
        raise OptionError(f"`{name}` must give each shape's class.")
    column = as_label_column(column_or_1d(values))
    if len(column) != (shape_count := table.sizes["shape"]):
        raise FormletsError(f"`{name}` has {len(column):,} values, but there are {shape_count:,} shapes.")
    return column
