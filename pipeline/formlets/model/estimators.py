"""The shape models as scikit-learn transformers, whose methods call functions of the model's dataset.

The modules that hold those functions do not import scikit-learn, so the commands start without it.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas
import sklearn
import xarray
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from formlets.core.attributes import get_dict_attribute
from formlets.core.docstrings import document_options
from formlets.core.errors import OptionError
from formlets.core.estimator_base import ShapeEstimatorBase, ensure_reiterable
from formlets.core.options import CompareOptions, ModelOptions, SampleOptions, TestOptions
from formlets.core.paths import Location
from formlets.core.shapes import Shapes
from formlets.core.summary import warn_of_crossings
from formlets.io.output import resolve_store_path
from formlets.io.output_checks import check_output_against_dataset
from formlets.model.fitted_model import (
    fit_dataset,
    fit_model,
    impute_data,
    iter_shape_blocks,
    load_model,
    project_data,
    sample_model_scores,
)
from formlets.model.reconstruction import as_scores, get_modes, get_score_names, get_space
from formlets.model.spaces import CROSSING
from formlets.storage.results import save_result


@document_options
@dataclass(repr=False, eq=False)
class ShapeModel(TransformerMixin, ShapeEstimatorBase):
    """Generalised Procrustes alignment followed by PCA. This is the base class of the three kinds of model.

    Parameters
    ----------
    {ModelOptions}

    Attributes
    ----------
    dataset_ : xarray.Dataset
        The complete state of the fitted model, in its stored form.

    Examples
    --------
    >>> import formlets
    >>> formlets.PointModel(modes=2).fit(formlets.sample("animals")).save("animals.zarr")
    >>> formlets.ShapeModel.load("animals.zarr")
    PointModel(modes=2)
    """

    kind: ClassVar[str] = "points"

    variance: float = ModelOptions.variance
    modes: int | None = ModelOptions.modes
    _: KW_ONLY
    align: str = ModelOptions.align
    reflect: bool = ModelOptions.reflect
    tangent: bool = ModelOptions.tangent
    landmarks: bool = ModelOptions.landmarks
    keep_cut: bool = ModelOptions.keep_cut
    points: int = ModelOptions.points
    match: str = ModelOptions.match
    orientation: str = ModelOptions.orientation
    slide: bool = ModelOptions.slide
    sliders: Any = ModelOptions.sliders
    slide_by: str = ModelOptions.slide_by
    curve_points: int | None = ModelOptions.curve_points
    impute_missing: bool = ModelOptions.impute_missing
    resolution: int = ModelOptions.resolution
    formlets: int = ModelOptions.formlets

    @property
    def _dataset(self) -> xarray.Dataset:
        check_is_fitted(self)
        return self.dataset_

    @property
    def explained_variance_(self) -> np.ndarray:
        """The variance along each mode."""
        return self._dataset["variance"].values

    @property
    def explained_variance_ratio_(self) -> np.ndarray:
        """The fraction of the total variance along each mode."""
        return self._dataset["variance_ratio"].values

    @property
    def mean_(self) -> np.ndarray:
        """The mean shape's points, or its level set."""
        return self._dataset["mean"].values

    @property
    def components_(self) -> np.ndarray:
        """The modes, as rows of features."""
        return get_modes(self._dataset)

    @property
    def n_components_(self) -> int:
        """The number of modes."""
        return self._dataset.sizes["mode"]

    @document_options
    def fit(
        self, X: Any, y: Any = None, *, client: Any = None, progress: bool = False, **options: Any
    ) -> Self:
        """Align shapes, and find their modes of variation.

        Unusable shapes are excluded, with a warning. For a run, its input shapes are used.

        The computation is chunked, and runs on Dask's default client or scheduler unless an option sets one.

        Parameters
        ----------
        {X, y, client, progress}
        {**AnchorOptions, ReadOptions, ComputeOptions}

        Returns
        -------
        self

        Examples
        --------
        >>> import formlets
        >>> formlets.PointModel(modes=3).fit(formlets.sample("animals")).components_.shape
        (3, 256)
        """
        model_options = ModelOptions(**self.get_params())
        self.dataset_ = fit_model(X, self.kind, model_options, options, client, progress, keep_repeats=True)
        return self

    @document_options
    def transform(self, X: Any, *, client: Any = None, progress: bool = False, **options: Any) -> Any:
        """Return the shapes' scores.

        Parameters
        ----------
        {X, client, progress}
        {**AnchorOptions, ReadOptions, ComputeOptions}

        Returns
        -------
        xarray.DataArray
            The scores over `shape` and `mode`, with names, labels and poses as coordinates. After
            ``set_output(transform="pandas")`` they are a data frame that is indexed by name, or as `X` is if
            that is a pandas table with a row for each shape.

        Examples
        --------
        >>> import formlets
        >>> animals = formlets.read(formlets.sample("animals"))
        >>> formlets.PointModel(modes=3).fit(animals).transform(animals).dims
        ('shape', 'mode')
        """
        projection = self.project(X, client=client, progress=progress, **options)
        scores = projection["scores"].assign_attrs(projection.attrs)
        output_config = getattr(self, "_sklearn_output_config", {})
        container = output_config.get("transform", sklearn.get_config()["transform_output"])
        if container == "default":
            return scores
        if container != "pandas":
            return scores.values
        has_index = isinstance(X, pandas.Series | pandas.DataFrame) and len(X) == len(scores)
        index = X.index if has_index else pandas.Index(scores["name"].values, name="name")
        return pandas.DataFrame(scores.values, index, self.get_feature_names_out())

    @document_options
    def fit_transform(
        self, X: Any, y: Any = None, *, client: Any = None, progress: bool = False, **options: Any
    ) -> Any:
        """Fit the model, and return the scores of the same shapes, read with the same options.

        Parameters
        ----------
        {X, y, client, progress}
        {**AnchorOptions, ReadOptions, ComputeOptions}

        Returns
        -------
        xarray.DataArray
            As for `transform`.

        Examples
        --------
        >>> import formlets
        >>> formlets.PointModel(modes=3).fit_transform(formlets.sample("animals"), y_axis="down").shape
        (99, 3)
        """
        shapes = ensure_reiterable(X)
        self.fit(shapes, client=client, progress=progress, **options)
        return self.transform(shapes, client=client, progress=progress, **options)

    @document_options
    def project(
        self, X: Any, *, client: Any = None, progress: bool = False, **options: Any
    ) -> xarray.Dataset:
        """Project shapes into the model's morphospace.

        Parameters
        ----------
        {X, client, progress}
        {**AnchorOptions, ReadOptions, ComputeOptions}

        Returns
        -------
        xarray.Dataset
            Each shape's `scores`, its `residual` distance from the model, and its `log_likelihood` under
            probabilistic PCA. They are NaN for an unusable shape, whose `message` gives the reason.

        Examples
        --------
        >>> import formlets
        >>> model = formlets.PointModel(modes=3).fit(formlets.sample("animals"))
        >>> model.project(formlets.sample("animals"))["scores"].sel(name="duck").shape
        (3,)
        """
        return project_data(self._dataset, X, options, client, progress, keep_repeats=True)

    @document_options
    def score_samples(
        self, X: Any, *, client: Any = None, progress: bool = False, **options: Any
    ) -> xarray.DataArray:
        """Return each shape's log-likelihood under probabilistic PCA. Outliers have the lowest.

        Parameters
        ----------
        {X, client, progress}
        {**AnchorOptions, ReadOptions, ComputeOptions}

        Returns
        -------
        xarray.DataArray
            The log-likelihoods along `shape`.

        Examples
        --------
        >>> import formlets
        >>> animals = formlets.read(formlets.sample("animals"))
        >>> formlets.PointModel(modes=3).fit(animals).score_samples(animals).shape
        (99,)
        """
        return self.project(X, client=client, progress=progress, **options)["log_likelihood"]

    @document_options
    def inverse_transform(self, scores: Any, *, workers: int | None = None) -> Shapes:
        """Generate shapes from scores.

        Parameters
        ----------
        scores : xarray.DataArray, pandas.DataFrame or array of shape (shapes, modes)
            The coordinate `mode`, or the column names PC1, PC2 and so on, identify the modes. A plain array
            starts at the first mode. Omitted modes have a score of 0.
        {threads}

        Returns
        -------
        Shapes
            In the input's coordinates if the scores include poses, and otherwise in the model's frame.

        Examples
        --------
        >>> import formlets
        >>> model = formlets.PointModel(modes=3).fit(formlets.sample("animals"))
        >>> model.inverse_transform([[0.1, 0, 0], [-0.1, 0, 0]])
        <Shapes: 2 shapes, 2 rings>
        """
        shapes = Shapes.concat(iter_shape_blocks(self._dataset, scores, workers))
        warn_of_crossings(int(shapes.has_flag(CROSSING).sum()), len(shapes))
        return shapes

    @document_options
    def reconstruct(self, X: Any, *, client: Any = None, progress: bool = False, **options: Any) -> Shapes:
        """Return the model's closest approximation of each shape, in the input's coordinates.

        Parameters
        ----------
        {X, client, progress}
        {**AnchorOptions, ReadOptions, ComputeOptions}

        Returns
        -------
        Shapes
            The reconstructions, with the names and labels of the input.

        Examples
        --------
        >>> import formlets
        >>> animals = formlets.read(formlets.sample("animals"))
        >>> formlets.PointModel(modes=10).fit(animals).reconstruct(animals[["duck"]]).names
        ['duck']
        """
        projection = self.project(X, client=client, progress=progress, **options)
        return self.inverse_transform(projection, workers=options.get("workers"))

    @document_options
    def sample_scores(
        self, n: int = SampleOptions.n, limit: float = SampleOptions.limit, seed: int | None = None
    ) -> np.ndarray:
        """Sample scores from a truncated normal distribution for each mode.

        Parameters
        ----------
        {SampleOptions}

        Returns
        -------
        ndarray of shape (n, modes)

        Examples
        --------
        >>> import formlets
        >>> formlets.PointModel(modes=3).fit(formlets.sample("animals")).sample_scores(5, seed=0).shape
        (5, 3)
        """
        return sample_model_scores(self._dataset, n, limit, seed)

    @document_options
    def sample(
        self,
        n: int = SampleOptions.n,
        limit: float = SampleOptions.limit,
        seed: int | None = None,
        *,
        workers: int | None = None,
    ) -> Shapes:
        """Sample random shapes, in the model's frame.

        Parameters
        ----------
        {SampleOptions, threads}

        Returns
        -------
        Shapes

        Examples
        --------
        >>> import formlets
        >>> len(formlets.PointModel(modes=3).fit(formlets.sample("animals")).sample(5, seed=0))
        5
        """
        return self.inverse_transform(self.sample_scores(n, limit, seed), workers=workers)

    @document_options
    def compare(
        self,
        by: str | Sequence[str] = (),
        *,
        formula: str | None = None,
        within: str | None = None,
        unit: str | None = None,
        type: str = CompareOptions.type,
        features: str = CompareOptions.features,
        permutations: int = TestOptions.permutations,
        seed: int | None = TestOptions.seed,
        workers: int | None = None,
    ) -> xarray.Dataset:
        """Test how the training shapes depend on their labels, by Procrustes ANOVA.

        Parameters
        ----------
        {CompareOptions, DesignOptions, TestOptions, threads}

        Returns
        -------
        xarray.Dataset
            The ANOVA table along `term`, with the groups' means, pairs, slopes and disparities,
            canonical variates and a cross-validated classification. docs/statistics.md lists the variables.

        Examples
        --------
        >>> import formlets
        >>> model = formlets.PointModel(modes=5).fit(formlets.read(formlets.sample("cells"))[::4])
        >>> bool(model.compare("treatment")["p"].sel(term="treatment") < 0.05)
        True
        """
        from formlets.model.comparison import compare_groups

        return compare_groups(
            self._dataset, by, formula, within, unit, type, features, permutations, seed, workers
        )

    @document_options
    def quality(self, seed: int | None = 0, *, workers: int | None = None) -> xarray.Dataset:
        """Evaluate the model's compactness, generalisation and specificity.

        Parameters
        ----------
        seed : int, optional
            Random seed for the cross-validation folds and the samples.
        {threads}

        Returns
        -------
        xarray.Dataset
            The three metrics, for several numbers of `modes`.

        Examples
        --------
        >>> import formlets
        >>> list(formlets.PointModel(modes=3).fit(formlets.sample("animals")).quality())
        ['compactness', 'generalisation', 'specificity']
        """
        from formlets.model.quality import evaluate_model

        return evaluate_model(self._dataset, seed, workers)

    @document_options
    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean log-likelihood, which scikit-learn uses for model selection.

        Parameters
        ----------
        {X, y}

        Returns
        -------
        float

        Examples
        --------
        >>> import formlets
        >>> animals = formlets.read(formlets.sample("animals"))
        >>> few, many = (formlets.PointModel(modes=modes).fit(animals) for modes in (2, 10))
        >>> many.score(animals) > few.score(animals)
        True
        """
        return float(self.score_samples(X).mean())

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the column names of the scores.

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
        >>> formlets.PointModel(modes=2).fit(formlets.sample("animals")).get_feature_names_out().tolist()
        ['PC1', 'PC2']
        """
        return np.array(get_score_names(self._dataset), object)

    @document_options
    def save(self, store: Location, overwrite: bool = False) -> None:
        """Save the model as a Zarr store.

        Parameters
        ----------
        store : path or URL
            The store to write.
        {OutputOptions}

        Examples
        --------
        >>> import formlets
        >>> formlets.PointModel(modes=3).fit(formlets.sample("animals")).save("model.zarr")
        >>> formlets.ShapeModel.load("model.zarr").n_components_
        3
        """
        check_output_against_dataset(store, self._dataset)
        save_result(self._dataset, resolve_store_path(store), overwrite)

    @classmethod
    def load(cls, store: Location) -> Any:
        """Load a model.

        Parameters
        ----------
        store : path or URL
            The model's store.

        Returns
        -------
        PointModel, LevelSetModel or FormletModel
            The class depends on the kind of model in the store.

        Examples
        --------
        >>> import formlets
        >>> _ = formlets.model.fit(formlets.sample("animals"), "model.zarr", modes=2)
        >>> formlets.ShapeModel.load("model.zarr").n_components_
        2
        """
        return _build_estimator(load_model(store))


@document_options
class PointModel(ShapeModel):
    """PCA of aligned points, as in classic morphometrics. Its samples can self-intersect.

    Parameters
    ----------
    {ModelOptions}

    Examples
    --------
    >>> import formlets
    >>> model = formlets.PointModel(variance=0.9).fit(formlets.sample("animals"))
    >>> float(model.explained_variance_ratio_.sum()) >= 0.9
    True
    """

    @property
    def correlation_(self) -> xarray.DataArray:
        """The correlations between the aligned coordinates x1, y1, x2, y2 and so on."""
        return self._dataset["correlation"]

    @document_options
    def impute(self, X: Any, *, client: Any = None, progress: bool = False, **options: Any) -> Shapes:
        """Impute missing landmarks with their expected positions.

        Parameters
        ----------
        X : path, array, geometry, table, Shapes or xarray.Dataset
            Sets of landmarks, with NaN for the missing ones.
        {client, progress}
        {**ReadOptions, ComputeOptions}

        Returns
        -------
        Shapes

        Examples
        --------
        >>> import formlets, numpy
        >>> boxes = [[(0, 0), (4, 0), (4, height), (0, height)] for height in (1, 2, 3, 4)]
        >>> model = formlets.PointModel(landmarks=True).fit(boxes)
        >>> model.impute([[(0, 0), (4, 0), (4, 2), (numpy.nan, numpy.nan)]])[0].rings[0][3].round() + 0
        array([0., 2.])
        """
        return impute_data(self._dataset, X, options, client, progress)


@document_options
class LevelSetModel(ShapeModel):
    """PCA of signed distance fields, which allows the number of holes and parts to vary.

    Parameters
    ----------
    {ModelOptions}

    Examples
    --------
    >>> import formlets
    >>> formlets.LevelSetModel(modes=3, resolution=32).fit(formlets.sample("animals")).mean_.shape
    (32, 32)
    """

    kind = "levelset"


@document_options
class FormletModel(ShapeModel):
    """A point model in which every shape is a warp of the mean, so that no shape self-intersects.

    Parameters
    ----------
    {ModelOptions}

    Examples
    --------
    >>> import formlets
    >>> model = formlets.FormletModel(modes=3).fit(formlets.sample("animals"))
    >>> all(polygon.is_valid for polygon in model.sample(5, seed=0).polygons())
    True
    """

    kind = "formlet"

    def warp(self, scores: Any, points: Any, inverse: bool = False) -> np.ndarray:
        """Apply the warp from the mean to one shape to arbitrary points in the model's frame.

        Parameters
        ----------
        scores : xarray.DataArray, pandas.Series or array of shape (modes,)
            The shape's scores, as for `inverse_transform`.
        points : array of shape (..., 2)
            The points to transform.
        inverse : bool
            Whether to apply the inverse warp, from the shape to the mean.

        Returns
        -------
        ndarray of the shape of `points`

        Examples
        --------
        >>> import formlets
        >>> model = formlets.FormletModel(modes=3).fit(formlets.sample("animals"))
        >>> model.warp([0.1, 0, 0], model.mean_).shape
        (128, 2)
        """
        rows = as_scores(scores, self._dataset)["scores"].values
        if len(rows) != 1:
            raise OptionError(f"`scores` must describe one shape, not {len(rows)}.")
        space: Any = get_space(self._dataset)
        warp = space.fit_warp(space.mean + rows[0] @ self.components_)
        return np.asarray(warp.inverse(points) if inverse else warp(points))


@document_options
def fit(
    data: Any,
    store: Location | None = None,
    *,
    kind: str | None = None,
    variance: float = ModelOptions.variance,
    modes: int | None = None,
    align: str = ModelOptions.align,
    reflect: bool = False,
    tangent: bool = False,
    landmarks: bool = False,
    keep_cut: bool = False,
    points: int = ModelOptions.points,
    match: str = ModelOptions.match,
    orientation: str = ModelOptions.orientation,
    anchors: Any = None,
    slide: bool = False,
    sliders: Any = None,
    slide_by: str = ModelOptions.slide_by,
    curve_points: int | None = None,
    impute_missing: bool = False,
    resolution: int = ModelOptions.resolution,
    formlets: int = ModelOptions.formlets,
    read_as: str | None = None,
    overwrite: bool = False,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> ShapeModel:
    """Fit a shape model, and save it if a store is given.

    Parameters
    ----------
    {data}
    store : path or URL, optional
        A Zarr store to write. A conflicting store at that path raises an error before fitting starts.
    {FitOptions, ModelOptions, AnchorOptions, OutputOptions, client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    PointModel, LevelSetModel or FormletModel

    Examples
    --------
    >>> import formlets
    >>> formlets.model.fit(formlets.sample("animals"), "model.zarr", kind="formlet", modes=4)
    FormletModel(modes=4)
    """
    options |= ModelOptions.collect(
        *(landmarks, points, match, orientation, slide, sliders, slide_by, curve_points),
        *(impute_missing, align, reflect, keep_cut, variance, modes, tangent, resolution, formlets),
    )
    options["anchors"] = anchors
    return _build_estimator(fit_dataset(data, store, kind, read_as, overwrite, client, progress, **options))


def _build_estimator(dataset: xarray.Dataset) -> ShapeModel:
    """Return a fitted estimator whose state is `dataset`."""
    settings = get_dict_attribute(dataset, "settings")
    estimator_types = {model.kind: model for model in (PointModel, LevelSetModel, FormletModel)}
    estimator = estimator_types[settings["model"]](**asdict(ModelOptions.from_settings(settings)))
    estimator.dataset_ = dataset
    return estimator
