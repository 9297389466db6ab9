"""The last two steps of a shape model as public functions: feature extraction and PCA."""

from typing import Any

import xarray

from formlets.alignment.align import compute_unless_lazy
from formlets.alignment.correspondence import load_sample
from formlets.core.dataset import as_table
from formlets.core.docstrings import document_options
from formlets.core.errors import OptionError
from formlets.core.options import ComputeOptions, ModelOptions
from formlets.engine.executor import Executor
from formlets.io.reading.input import is_dataset
from formlets.model import pca as pca_steps
from formlets.model.features import (
    compute_bounding_square,
    compute_level_set_features,
    compute_point_features,
)
from formlets.model.spaces import LevelSetSpace


@document_options
def extract_features(
    alignment: xarray.Dataset,
    kind: str = "points",
    *,
    resolution: int | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    client: Any = None,
    progress: bool = False,
) -> xarray.DataArray:
    """Compute a feature vector for each aligned shape.

    Parameters
    ----------
    alignment : xarray.Dataset
        The result of `align`.
    kind : {"points", "levelset"}
        The aligned points as x1, y1, x2, y2 and so on; or the signed distance to all of a shape's rings,
        which is negative inside, on a square grid around the aligned shapes.
    {ModelOptions, ComputeOptions, client, progress}

    Returns
    -------
    xarray.DataArray
        The features over `shape` and `feature`, with names, labels and poses as coordinates. For a level set,
        the attribute `box` has the x, y and side of the grid.

    Examples
    --------
    >>> import formlets
    >>> alignment = formlets.align(formlets.sample("animals"))
    >>> formlets.extract_features(alignment).shape
    (99, 256)
    >>> formlets.extract_features(alignment, "levelset", resolution=16).shape
    (99, 256)
    """
    if kind not in ("points", "levelset") or (kind == "points" and resolution is not None):
        raise OptionError('`kind` must be "points" or "levelset", and only a level set has a `resolution`.')
    if not is_dataset(alignment) or "aligned" not in alignment.variables:
        raise OptionError("`alignment` must be the result of align.")
    table = as_table(alignment, "shape")
    with Executor(ComputeOptions(workers, cluster), client, progress) as executor:
        if kind == "points":
            return compute_unless_lazy(executor, alignment, compute_point_features(table), "Measuring")
        box = compute_bounding_square(load_sample(executor, table))
        options = ModelOptions() if resolution is None else ModelOptions(resolution=resolution)
        fields = compute_level_set_features(table, box, options.resolution)
        return compute_unless_lazy(executor, alignment, fields, "Measuring", LevelSetSpace.seconds_per_shape)


@document_options
def pca(
    features: xarray.DataArray,
    *,
    variance: float = ModelOptions.variance,
    modes: int | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    client: Any = None,
    progress: bool = False,
) -> xarray.Dataset:
    """Compute the principal components of features, chunk by chunk.

    Parameters
    ----------
    features : xarray.DataArray
        Numeric values over `shape` and `feature`. A row with a NaN is excluded, and gets NaN scores.
    {ModelOptions, ComputeOptions, client, progress}

    Returns
    -------
    xarray.Dataset
        The `mean` and the `modes`, with their `variance` and `variance_ratio`; and each shape's `scores` and
        its `residual` distance from them.

    Examples
    --------
    >>> import formlets
    >>> features = formlets.extract_features(formlets.align(formlets.sample("animals")))
    >>> formlets.pca(features, modes=3)["scores"].sel(name="duck").shape
    (3,)
    """
    model_options = ModelOptions(variance=variance, modes=modes)
    if not isinstance(features, xarray.DataArray) or set(features.dims) != {"shape", "feature"}:
        raise OptionError("The features must be an xarray.DataArray over 'shape' and 'feature'.")
    rows = features.transpose("shape", "feature")
    with Executor(ComputeOptions(workers, cluster), client, progress) as executor:
        components = pca_steps.require_variation(pca_steps.summarise_features(executor, rows, 0))
        components = pca_steps.with_pose_invariant_signs(components, rows)
        count = pca_steps.count_modes(components, model_options.variance, model_options.modes)
        scores = pca_steps.project_features(rows, components.mean, components.modes[:count])
        scores = compute_unless_lazy(executor, features, scores, "Scoring")
    variables = pca_steps.describe_components(components, count, {"feature": rows.sizes["feature"]})
    coordinates = {name: values for name, values in rows.coords.items() if values.dims == ("feature",)}
    return scores.assign(variables).assign_coords(coordinates)
