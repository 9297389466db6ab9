"""Generate shapes from a fitted model: reconstruction, random sampling and landmark imputation."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import xarray
from scipy.special import ndtr, ndtri

from formlets.alignment.landmarks import gather_landmarks
from formlets.alignment.procrustes import (
    find_modelled_rings,
    is_projected,
    project_onto_sphere,
    to_input_coordinates,
)
from formlets.alignment.template import Template
from formlets.core import schema
from formlets.core.attributes import get_dict_attribute
from formlets.core.dataset import read_columns, read_row_values
from formlets.core.errors import FormletsError, OptionError, format_count, format_list
from formlets.core.labels import as_text
from formlets.core.options import ModelOptions
from formlets.core.shapes import Shapes
from formlets.kernels.geometry.rings import Rings, as_xy, make_subsample_slice
from formlets.kernels.geometry.self_intersections import is_simple
from formlets.model.spaces import SPACES, LevelSetSpace, PointSpace

_POSE_PARAMETERS = {"similarity": 4, "rigid": 3, "none": 0}
_IMPUTATION_ITERATIONS = 200
_MAX_TRACED = 1000
_POSE_COORDINATES = ("center_x", "center_y", "zoom", "angle", "mirrored", "y_down")


def get_space(model: xarray.Dataset) -> PointSpace:
    settings = get_dict_attribute(model, "settings")
    options = ModelOptions.from_settings(settings)
    return SPACES[settings["model"]](options, model["mean"].values.ravel(), np.array(model.attrs["box"]))


def get_model_template(model: xarray.Dataset) -> Template:
    return Template.from_variables(model, get_space(model).options)


def get_modes(model: xarray.Dataset) -> np.ndarray:
    """Return the modes as rows of features."""
    return model["modes"].values.reshape(model.sizes["mode"], -1)


def build_example_outlines(model: xarray.Dataset) -> Shapes:
    """Return the aligned training shapes that are stored in `model`."""
    space = get_space(model)
    features = model["examples"].values
    if isinstance(space, LevelSetSpace):
        shapes = space.build_shapes(features[make_subsample_slice(len(features), _MAX_TRACED)])
        return shapes[shapes.usable]
    require_outline(model)
    return Shapes.build(Rings.from_stack(features.reshape(len(features), *space.shape)))


def require_outline(model: xarray.Dataset) -> None:
    """Raise if a model is of landmarks that do not follow an outline."""
    if get_space(model).options.landmarks and not is_simple(model["mean"].values):
        raise FormletsError(
            "This operation requires a model of outlines, or of landmarks that follow an outline in order."
        )


def get_score_names(model: xarray.Dataset) -> list[str]:
    return [f"PC{number}" for number in range(1, model.sizes["mode"] + 1)]


def estimate_noise(model: xarray.Dataset) -> tuple[float, int]:
    """Return the variance per residual dimension (outside the modes), and the number of such dimensions."""
    space = get_space(model)
    total = model.attrs["total_variance"]
    removed = 0 if isinstance(space, LevelSetSpace) else _POSE_PARAMETERS[space.options.align]
    residual_dimensions = max(model["mean"].size - removed - model.sizes["mode"], 0)
    residual_variance = max(total - float(model["variance"].sum()), 1e-9 * total)
    return residual_variance / max(residual_dimensions, 1), residual_dimensions


def as_scores(scores: Any, model: xarray.Dataset) -> xarray.Dataset:
    """Convert `scores` of any supported type to a dataset with one column per mode of `model`.

    Labelled scores name their modes, and the other modes are 0. An unlabelled array starts at mode 1.
    """
    attributes = getattr(scores, "attrs", {})
    if isinstance(scores, xarray.Dataset):
        if "scores" not in scores:
            raise OptionError("The dataset has no variable 'scores'.")
        scores = scores["scores"]
    convert = _convert_labelled_scores if isinstance(scores, xarray.DataArray) else _convert_array_scores
    table = convert(scores).compute()
    count = model.sizes["mode"]
    numbers = table["mode"].values.tolist()
    if len(set(numbers)) < len(numbers) or not set(numbers) <= set(range(1, count + 1)):
        raise OptionError(
            f"The model has {format_count(count, 'mode')}, but the scores are for the modes "
            f"{format_list([*map(str, numbers)], max_count=8)}."
        )
    table = table.reindex(mode=np.arange(1, count + 1), fill_value=0.0)
    return table.assign_attrs(labels=attributes.get("labels", model.attrs["labels"]))


def _convert_labelled_scores(scores: xarray.DataArray) -> xarray.Dataset:
    if "mode" not in scores.dims:
        if "mode" not in scores.coords:
            raise OptionError("The scores have no dimension or coordinate 'mode'.")
        scores = scores.expand_dims("mode")
    if "mode" not in scores.coords:
        scores = scores.assign_coords(mode=np.arange(1, scores.sizes["mode"] + 1))
    other_dims = [dim for dim in scores.dims if dim != "mode"]
    if len(other_dims) > 1:
        raise OptionError(f"The scores must have one row for each shape, not the dimensions {scores.dims}.")
    if other_dims and other_dims != ["shape"]:
        # Another dimension, such as that of group means, supplies the row names.
        names = as_text(scores[other_dims[0]].values)
        return _build_score_table(scores.transpose(*other_dims, "mode").values, names, scores["mode"].values)
    scores = scores if other_dims else scores.expand_dims("shape")
    table = scores.transpose("shape", "mode").to_dataset(name="scores")
    if "name" in table.coords:
        return table
    return table.assign_coords(name=("shape", as_text(range(table.sizes["shape"]))))


def _convert_array_scores(scores: Any) -> xarray.Dataset:
    """Convert an array, or a pandas DataFrame or Series with the column names PC1, PC2 and so on."""
    if hasattr(scores, "to_frame"):
        scores = scores.to_frame().T if _parse_mode_numbers(scores.index) else scores.to_frame()
    try:
        values = np.atleast_2d(np.asarray(scores, float))
    except TypeError, ValueError:
        raise OptionError("The scores must be numbers, with a column for each mode.") from None
    if values.ndim != 2:
        raise OptionError(f"The scores must have the shape (shapes, modes), not {values.shape}.")
    column_names = getattr(scores, "columns", None)
    numbers = None if column_names is None else _parse_mode_numbers(column_names)
    if column_names is not None and numbers is None and list(column_names) != list(range(len(column_names))):
        raise OptionError(
            f"The scores' columns must be PC1, PC2 and so on, not {format_list([*map(str, column_names)])}."
        )
    names = as_text(range(len(values)) if column_names is None else scores.index)
    return _build_score_table(values, names, numbers or np.arange(1, values.shape[1] + 1))


def _build_score_table(values: np.ndarray, names: np.ndarray, modes: Any) -> xarray.Dataset:
    return xarray.Dataset({"scores": (("shape", "mode"), values)}, {"name": ("shape", names), "mode": modes})


def _parse_mode_numbers(column_names: Any) -> list[int] | None:
    """Return the mode numbers of PC1, PC2, ... or of a pandas index named 'mode'; otherwise None."""
    if getattr(column_names, "name", None) == "mode":
        return list(column_names)
    matches = [re.fullmatch(r"PC(\d+)", str(column_name)) for column_name in column_names]
    return [int(match[1]) for match in matches if match] if all(matches) else None


def reconstruct_shapes(
    space: PointSpace, modes: np.ndarray, reference: np.ndarray, table: xarray.Dataset
) -> Shapes:
    """Return the shapes, in input coordinates if `table` has poses. NaN scores give failed shapes."""
    scores = table["scores"].values
    has_scores = np.isfinite(scores).all(axis=1)
    features = space.mean + np.where(has_scores[:, None], scores, 0) @ modes
    if is_projected(space.options) and not isinstance(space, LevelSetSpace) and "zoom" in table.coords:
        features = project_onto_sphere(features, reference.ravel() / np.linalg.norm(reference))
    shapes = space.build_shapes(features)
    rows = read_columns(table)
    messages = np.where(has_scores, shapes.columns["message"], "has no scores.")
    missing = [name for name in _POSE_COORDINATES if name not in table.coords]
    # The table's flags describe the input shapes, not their reconstructions.
    columns = rows.columns | {"message": messages, "flags": shapes.columns["flags"]}
    shapes = replace(shapes, columns=columns, labels=rows.labels)
    if set(missing) >= {*_POSE_COORDINATES} - {"y_down"}:
        return shapes.with_columns(y_down=False, unit="")
    if missing:
        raise OptionError(f"The scores lack some pose coordinates: {format_list(missing)}. Keep all or none.")
    pose = {name: read_row_values(table, name) for name in schema.POSE if name in _POSE_COORDINATES}
    return replace(shapes, rings=to_input_coordinates(shapes, pose))


def sample_scores(variance: np.ndarray, count: int, limit: float, rng: np.random.Generator) -> np.ndarray:
    """Return `count` rows of normally distributed scores, truncated at ± `limit` standard deviations."""
    quantiles = rng.uniform(ndtr(-limit), ndtr(limit), (count, len(variance)))
    return np.asarray(ndtri(quantiles)) * np.sqrt(variance)


def impute_landmarks(model: xarray.Dataset, shapes: Shapes) -> Shapes:
    """Return `shapes` with missing landmarks set to their expected positions under probabilistic PCA."""
    template = get_model_template(model)
    if not template.options.landmarks:
        raise FormletsError("Only a model of landmarks can impute landmarks.")
    indices = find_modelled_rings(shapes, True)
    usable = shapes[indices >= 0]
    rings = Rings(shapes.rings.xy.copy(), shapes.rings.offsets)
    # Semilandmarks follow the landmarks in the features, and are not used.
    count = template.landmark_matcher.landmark_count
    mean = get_space(model).mean.view(complex)[:count]
    loadings = np.ascontiguousarray(get_modes(model) * np.sqrt(model["variance"].values)[:, None])
    loadings = loadings.view(complex)[:, :count]
    noise = estimate_noise(model)[0]
    for index, shape, z in zip(indices[indices >= 0], usable, gather_landmarks(usable, count), strict=True):
        is_observed = np.isfinite(z)
        if not is_observed.all():
            filled = _estimate_landmarks(z, mean, loadings, noise, template.options.align)[~is_observed]
            rings[index][~is_observed] = as_xy(filled.conj() if shape.y_down else filled)
    flags = [text.replace("missing", "imputed") for text in shapes.columns["flags"]]
    return replace(shapes, rings=rings).with_columns(flags=flags)


def _estimate_landmarks(
    z: np.ndarray, mean: np.ndarray, loadings: np.ndarray, noise: float, align: str
) -> np.ndarray:
    """Estimate all landmarks by alternately fitting the pose and the scores to the observed ones."""
    is_observed = np.isfinite(z)
    observed = z[is_observed]
    observed_loadings = loadings[:, is_observed]
    gram = (observed_loadings @ observed_loadings.conj().T).real
    inverse = np.linalg.inv(gram + noise * np.eye(len(loadings)))
    estimate = mean
    for _ in range(_IMPUTATION_ITERATIONS):
        centred = estimate[is_observed] - estimate[is_observed].mean()
        similarity = np.vdot(centred, observed - observed.mean()) / np.vdot(centred, centred)
        similarity = {"similarity": similarity, "rigid": similarity / abs(similarity), "none": 1}[align]
        shift = 0 if align == "none" else observed.mean() - similarity * estimate[is_observed].mean()
        deviation = (observed - shift) / similarity - mean[is_observed]
        estimate = mean + inverse @ (observed_loadings.conj() @ deviation).real @ loadings
    return shift + similarity * estimate
