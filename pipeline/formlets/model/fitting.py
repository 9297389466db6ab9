"""Fit the PCA of a population's aligned features, and project shapes onto it."""

import math
from collections import Counter
from typing import Any

import numpy as np
import xarray

from formlets.alignment.correspondence import (
    align_correspondence,
    compute_correspondence,
    learn_correspondence,
    load_sample,
)
from formlets.alignment.population import Population
from formlets.core import kinds, schema
from formlets.core.attributes import encode_attributes, get_dict_attribute
from formlets.core.options import ModelOptions
from formlets.engine.executor import Executor
from formlets.io.population import select_model_population
from formlets.kernels.geometry.rings import make_subsample_slice
from formlets.measurement.signatures import SIGNATURE_SECONDS, build_signature_variable
from formlets.model import pca
from formlets.model.features import (
    compute_bounding_square,
    compute_level_set_features,
    compute_point_features,
    reject_landmarks,
)
from formlets.model.reconstruction import (
    estimate_noise,
    get_model_template,
    get_modes,
    get_space,
    sample_scores,
)
from formlets.model.spaces import CROSSING, SPACES, FormletSpace, LevelSetSpace, PointSpace

_MAX_CACHED_BYTES = 1 << 27
"""Features up to this size are computed once and cached. Larger ones are recomputed in each pass."""
_EXAMPLE_VALUES = 1 << 22
_MAX_CORRELATED = 2048
"""Maximum number of coordinates in a correlation map. Only landmark configurations can exceed it."""
_MAX_SIGNATURES = 1 << 17
_MAX_LISTED_FAILURES = 20


def build_header(fingerprint: str, model_kind: str | None, options: ModelOptions) -> dict[str, Any]:
    """Return the attributes that identify a model."""
    settings = options.settings | {"model": model_kind}
    return schema.build_header(kinds.MODEL.name, fingerprint) | {"settings": settings}


def fit_pca_model(population: Population, model_kind: str | None) -> xarray.Dataset:
    """Return a model fitted to `population`. Unusable shapes are excluded and counted in `left_out`.

    If `model_kind` is None, outlines get a formlet model and landmarks a point model.
    """
    executor = population.executor
    options = population.model_options
    table = population.read()
    is_level_set = model_kind == LevelSetSpace.model_kind
    reject_landmarks(is_level_set and options.landmarks)
    table = select_model_population(table, options.keep_cut)
    has_roles = population.source.has_explicit_roles
    template, correspondence = learn_correspondence(executor, table, options, has_roles, is_level_set)
    options = template.options
    model_kind = model_kind or (PointSpace if options.landmarks else FormletSpace).model_kind
    space_type = SPACES[model_kind]
    box = np.zeros(3)
    alignment = align_correspondence(correspondence, template)
    if is_level_set:
        sample = load_sample(executor, alignment)
        box = compute_bounding_square(sample)
        # If the sample is the whole table, reuse its computed alignment.
        alignment = sample if sample.sizes["shape"] == table.sizes["shape"] else alignment

    seconds = (template.seconds_per_shape + space_type.seconds_per_shape) * table.sizes["shape"]
    features = _compute_features(alignment, is_level_set, box, options)
    rows = features.to_dataset().assign(message=alignment["message"])
    if rows["features"].nbytes <= _MAX_CACHED_BYTES:
        [rows] = executor.compute("Measuring", seconds, rows)
        seconds = 0
    features = rows["features"]
    summary = pca.summarise_features(executor, features, seconds)
    # Outlines that differ only in their start points still differ by the resampling error.
    components = pca.require_variation(summary, 1e-24 if options.landmarks else 1e-7)
    components = pca.with_pose_invariant_signs(components, features)
    space = space_type(options, components.mean, box)
    count = pca.count_modes(components, options.variance, options.modes)
    if isinstance(space, LevelSetSpace) and not options.modes:
        count = _count_modes_for_topology(components, count, space, sample)
    # Raise now, not on first use, if the model cannot build its mean shape.
    space.build_shapes(components.mean[None])

    stride = math.ceil(features.size / _EXAMPLE_VALUES)
    scores = pca.project_features(features, components.mean, components.modes[:count])
    scores = scores.assign(message=rows["message"])
    if not options.landmarks and table.sizes["shape"] <= _MAX_SIGNATURES:
        scores["signature"] = build_signature_variable(table, "signature_feature")
        seconds += SIGNATURE_SECONDS * table.sizes["shape"]
    scores, examples = executor.compute("Scoring", seconds, scores, features.data[::stride])
    is_usable = ~np.isnan(scores["residual"].values)
    unusable = scores.isel(shape=np.flatnonzero(~is_usable)[:_MAX_LISTED_FAILURES])
    model = (scores if is_usable.all() else scores.isel(shape=is_usable)).drop_vars("message")
    sizes = dict(zip(space.dims, space.shape, strict=True))
    model = model.assign(pca.describe_components(components, count, sizes)).assign(template.to_variables())
    model["examples"] = (("shape" if stride == 1 else "example", "feature"), examples[is_usable[::stride]])
    if not is_level_set and len(components.mean) <= _MAX_CORRELATED:
        correlation = _compute_correlation(pca.compute_scatter(summary).matrix)
        model["correlation"] = (("coordinate", "other_coordinate"), correlation)

    left_out = Counter(get_dict_attribute(table, "left_out"))
    left_out += Counter({"unusable shapes": int((~is_usable).sum())})
    attributes = {
        "labels": get_dict_attribute(table, "labels"),
        "total_variance": components.total,
        "box": box.tolist(),
        "left_out": dict(left_out),
        "unusable": dict(zip(unusable["name"].values, unusable["message"].values, strict=True)),
    }
    model.attrs = encode_attributes(build_header(population.fingerprint, model_kind, options) | attributes)
    if space_type is PointSpace and not options.landmarks:
        sampled_scores = sample_scores(components.variance[:count], 100, 3, np.random.default_rng(0))
        samples = space.build_shapes(components.mean + sampled_scores @ components.modes[:count])
        model.attrs["crossing_samples"] = int(samples.has_flag(CROSSING).sum())
    return model.assign_coords(xy=np.array(["x", "y"], object))


def _compute_features(
    alignment: xarray.Dataset, is_level_set: bool, box: np.ndarray, options: ModelOptions
) -> xarray.DataArray:
    if is_level_set:
        return compute_level_set_features(alignment, box, options.resolution)
    return compute_point_features(alignment)


def _compute_correlation(scatter: np.ndarray) -> np.ndarray:
    """Return the correlation matrix of `scatter`. It is NaN for a coordinate with zero variance."""
    deviations = np.sqrt(np.maximum(np.diag(scatter), 0))
    deviations = np.where(deviations > 1e-7 * deviations.max(), deviations, np.nan)
    return np.clip(scatter / np.outer(deviations, deviations), -1, 1)


def _count_modes_for_topology(
    components: pca.Components, count: int, space: LevelSetSpace, sample: xarray.Dataset
) -> int:
    """Return `count`, raised if a few more modes restore the topology. Small holes have little variance."""
    usable = np.flatnonzero(sample["distance"].notnull().values)
    sample = sample.isel(shape=usable[make_subsample_slice(len(usable), 100)])
    fields = compute_level_set_features(sample, space.box, space.options.resolution).values
    expected = [space.count_parts_and_holes(field) for field in fields]
    scores = (fields - components.mean) @ components.modes.T
    for mode_count in range(count, min(2 * count + 12, len(components.modes)) + 1):
        fits = components.mean + scores[:, :mode_count] @ components.modes[:mode_count]
        topologies = map(space.count_parts_and_holes, fits)
        if all(a == b for a, b in zip(topologies, expected, strict=True)):
            return mode_count
    return count


def project_shapes(executor: Executor, model: xarray.Dataset, table: xarray.Dataset) -> xarray.Dataset:
    """Return `scores`, the `residual` distance from the model, and the `log_likelihood`."""
    space = get_space(model)
    template = get_model_template(model)
    alignment = align_correspondence(compute_correspondence(table, template), template)
    features = _compute_features(alignment, isinstance(space, LevelSetSpace), space.box, space.options)
    result = pca.project_features(features, space.mean, get_modes(model)).assign(message=alignment["message"])
    seconds = (template.seconds_per_shape + space.seconds_per_shape) * table.sizes["shape"]
    [result] = executor.compute("Projecting", seconds, result)

    variance = model["variance"].values
    noise, residual_dimensions = estimate_noise(model)
    squared_distance = (result["scores"].values ** 2 / variance).sum(axis=1)
    if residual_dimensions:
        squared_distance += result["residual"].values ** 2 / noise
    log_volume = np.log(2 * np.pi * variance).sum() + residual_dimensions * np.log(2 * np.pi * noise)
    result.attrs = {"kind": kinds.SCORES.name}
    result.attrs |= {name: table.attrs[name] for name in ("labels", "left_out") if name in table.attrs}
    return result.assign(log_likelihood=("shape", -(squared_distance + log_volume) / 2))
