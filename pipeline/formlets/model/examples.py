"""Select a model's training shapes for display, and return them in aligned coordinates."""

from dataclasses import replace

import numpy as np
import xarray

from formlets.alignment.procrustes import to_aligned_coordinates
from formlets.core import schema
from formlets.core.dataset import from_dataset, get_row_dimension, read_row_values
from formlets.core.shapes import Shapes
from formlets.model.reconstruction import get_modes, get_space
from formlets.model.spaces import FormletSpace, PointSpace

_EXTREME_MODES = 10
_TUKEY_FENCE = 3.0
"""An outlier lies more than this many interquartile ranges above the upper quartile (Tukey's outer fence)."""


def compute_distances_from_mean(model: xarray.Dataset) -> np.ndarray:
    """Return the distance of each aligned training shape from the mean."""
    return np.asarray(np.hypot(np.linalg.norm(model["scores"].values, axis=1), model["residual"].values))


def flag_outliers(values: np.ndarray) -> np.ndarray:
    """Return a mask of the values above Tukey's upper outer fence."""
    lower, upper = np.percentile(values, [25, 75])
    return np.asarray(values > upper + _TUKEY_FENCE * (upper - lower) + 1e-9)


def select_display_rows(model: xarray.Dataset, max_count: int) -> np.ndarray:
    """Return up to `max_count` rows. If there are more, up to a fifth are extremes and the others random."""
    count = model.sizes["shape"]
    if count <= max_count:
        return np.arange(count)
    scores = model["scores"].values[:, :_EXTREME_MODES]
    measures = np.c_[compute_distances_from_mean(model), model["residual"].values, scores, -scores]
    ranks = np.argsort(-measures, axis=0, kind="stable")[: max(max_count // 5 // measures.shape[1], 1)]
    extremes = ranks.ravel()[: max_count // 5]
    order = np.append(extremes, np.random.default_rng(0).permutation(count))
    return np.sort(order[np.sort(np.unique(order, return_index=True)[1])][:max_count])


def has_all_examples(model: xarray.Dataset) -> bool:
    """Return whether `model` stores the features of every training shape, not only its scores."""
    return "shape" in model["examples"].dims


def build_shapes_from_scores(model: xarray.Dataset, scores: np.ndarray) -> Shapes:
    """Return the model's shapes for rows of scores on all of its modes."""
    space = get_space(model)
    return space.build_shapes(space.mean + scores @ get_modes(model))


def build_training_shapes(
    model: xarray.Dataset, rows: np.ndarray, table: xarray.Dataset | None = None
) -> Shapes:
    """Return training shapes in the model's frame.

    With `table`, they are the original outlines. Otherwise they are the points stored in the model or, for a
    very large model, reconstructions from the scores.
    """
    selected = model[["scores"]].isel(shape=rows)
    space = get_space(model)
    if table is not None and not space.options.landmarks:
        row_by_name = {name: row for row, name in enumerate(read_row_values(table, "name").tolist())}
        table_rows = [row_by_name[name] for name in selected["name"].values]
        originals = from_dataset(table.isel({get_row_dimension(table): table_rows}))
        pose = {name: read_row_values(selected, name) for name in schema.POSE}
        return replace(originals, rings=to_aligned_coordinates(originals, pose)).with_columns(y_down=False)
    if has_all_examples(model):
        features = model["examples"].values[rows]
    else:
        features = space.mean + selected["scores"].values @ get_modes(model)
    if isinstance(space, FormletSpace):
        # It would warp its mean onto these points, which only loses detail.
        space = PointSpace(space.options, space.mean, space.box)
    return space.build_shapes(features).with_columns(name=selected["name"].values)
