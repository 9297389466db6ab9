"""Principal component analysis of rows that are accumulated chunk by chunk."""

import functools
from typing import NamedTuple

import numpy as np
import xarray
from scipy import linalg

from formlets.alignment.procrustes import compute_major_axis_rotation
from formlets.core.errors import FormletsError
from formlets.core.options import MAX_MODES
from formlets.engine.chunks import MAX_CHUNK_ROWS, map_rows, reduce_rows
from formlets.engine.executor import Executor

MAX_FEATURES = 1 << 14
"""Limit on features if there are more rows than features, so that the scatter matrix fits in memory."""
ROTATED_POINTS = "rotated_points"
"""Attribute of features that are rotationally aligned points. Its value is the point count."""
_CHUNK_VALUES = 1 << 20
_WIDE_FEATURE_COUNT = 1024
"""Above this feature count, the reduction holds fewer scatter matrices in memory at once."""


class Scatter(NamedTuple):
    """Row count, mean, and sum of the outer products of the deviations from the mean."""

    count: int  # type: ignore[assignment]
    mean: np.ndarray
    matrix: np.ndarray


Summary = np.ndarray | Scatter
"""The rows themselves while they do not outnumber the columns; otherwise only their scatter."""


class Components(NamedTuple):
    """The mean, the modes as rows, their variances in descending order, and the total variance."""

    mean: np.ndarray
    modes: np.ndarray
    variance: np.ndarray
    total: float


def compute_chunk_rows(features: xarray.DataArray) -> int:
    return int(np.clip(_CHUNK_VALUES // features.sizes["feature"], 1, MAX_CHUNK_ROWS))


def summarise_features(executor: Executor, features: xarray.DataArray, seconds: float) -> Summary:
    """Return the summary of all rows without NaN. `seconds` is the estimated time to compute them."""
    fan_in = 2 if features.sizes["feature"] > _WIDE_FEATURE_COUNT else 8
    rows = compute_chunk_rows(features)
    summary = reduce_rows(_summarise_chunk, _merge_summaries, [features.variable], rows, fan_in)
    return executor.compute("Fitting", seconds, summary)[0]


def _summarise_chunk(rows: np.ndarray) -> Summary:
    is_complete = np.isfinite(rows).all(axis=1)
    return _merge_summaries(np.asarray(rows if is_complete.all() else rows[is_complete], float))


def _merge_summaries(*parts: Summary) -> Summary:
    arrays = [part for part in parts if not isinstance(part, Scatter)]
    if len(arrays) == len(parts) and sum(map(len, arrays)) <= arrays[0].shape[1]:
        return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
    return compute_scatter(*parts)


def compute_scatter(*parts: Summary) -> Scatter:
    """Return the scatter of the rows of all parts together."""
    parts = tuple(part for part in parts if count_rows(part))
    if len(parts) == 1 and isinstance(parts[0], Scatter):
        return parts[0]
    counts = np.array([count_rows(part) for part in parts])
    means = np.array([part.mean if isinstance(part, Scatter) else part.mean(axis=0) for part in parts])
    width = means.shape[1]
    if width > MAX_FEATURES:
        raise FormletsError(
            f"PCA of more rows than features supports up to {MAX_FEATURES:,} features, not {width:,}."
        )
    mean = counts @ means / counts.sum()
    # Centring each part on its own mean avoids catastrophic cancellation.
    shifts = (means - mean) * np.sqrt(counts)[:, None]
    matrix = shifts.T @ shifts
    for part, part_mean in zip(parts, means, strict=True):
        if isinstance(part, Scatter):
            matrix += part.matrix
            continue
        deviations = part - part_mean
        matrix += deviations.T @ deviations
    return Scatter(int(counts.sum()), mean, matrix)


def count_rows(summary: Summary) -> int:
    return summary.count if isinstance(summary, Scatter) else len(summary)


def compute_components(summary: Summary) -> Components:
    """Return the PCA of 2 or more rows. Each mode's largest loading (the first, on ties) is positive."""
    summary = _merge_summaries(summary)
    if isinstance(summary, Scatter):
        mean = summary.mean
        deviations = None
        matrix = summary.matrix / (summary.count - 1)
    else:
        mean = summary.mean(axis=0)
        deviations = summary - mean
        matrix = deviations @ deviations.T / (len(summary) - 1)
    total = float(np.trace(matrix))
    side = len(matrix)
    # A partial eigendecomposition is faster only for a small fraction of the eigenvectors.
    method = {"subset_by_index": [side - MAX_MODES, side - 1]} if side > 3 * MAX_MODES else {"driver": "evd"}
    variance, vectors = linalg.eigh(matrix, overwrite_a=True, **method)
    indices = np.flatnonzero(variance > 1e-12 * total)[::-1][:MAX_MODES]
    modes = vectors[:, indices].T if deviations is None else vectors[:, indices].T @ deviations
    modes = modes / np.linalg.norm(modes, axis=1, keepdims=True)
    return Components(mean, modes * _get_largest_loading_signs(modes), variance[indices], total)


def _get_largest_loading_signs(modes: np.ndarray) -> np.ndarray:
    largest = (np.abs(modes) >= (1 - 1e-6) * np.abs(modes).max(axis=1, keepdims=True)).argmax(axis=1)
    return np.sign(np.take_along_axis(modes, largest[:, None], axis=1))


def with_pose_invariant_signs(components: Components, features: xarray.DataArray) -> Components:
    """Fix the modes' signs with the mean's major axis along x, so that input poses do not affect scores."""
    if features.attrs.get(ROTATED_POINTS) != len(components.mean) / 2:
        return components
    rotation = compute_major_axis_rotation(np.ascontiguousarray(components.mean).view(complex))
    rotated_modes = (np.ascontiguousarray(components.modes).view(complex) * rotation).view(float)
    return components._replace(modes=components.modes * _get_largest_loading_signs(rotated_modes))


def require_variation(summary: Summary, relative_noise: float = 0) -> Components:
    """Return the PCA, or raise if the total variance is at most `relative_noise` of the squared mean size."""
    if count_rows(summary) < 2:
        raise FormletsError(f"A model needs at least 2 shapes that differ; there is {count_rows(summary)}.")
    components = compute_components(summary)
    pairs = components.mean[: len(components.mean) // 2 * 2].reshape(-1, 2)
    noise = relative_noise * ((pairs - pairs.mean(axis=0)) ** 2).sum() if relative_noise else 0
    if components.total <= noise or not len(components.modes):
        raise FormletsError("A model needs at least 2 shapes that differ; these are all identical.")
    return components


def count_modes(components: Components, variance: float | None, modes: int | None) -> int:
    """Return the requested `modes`, or else the number of modes that explains the fraction `variance`."""
    target_variance = (variance or 1) * components.total * (1 - 1e-12)
    count = modes or int(np.searchsorted(np.cumsum(components.variance), target_variance)) + 1
    return min(count, len(components.modes))


def project_features(features: xarray.DataArray, mean: np.ndarray, modes: np.ndarray) -> xarray.Dataset:
    """Return each row's `scores`, and its `residual` distance from the subspace of `modes`."""
    outputs = {"scores": ({"mode": len(modes)}, float), "residual": ({}, float)}
    project = functools.partial(_project_chunk, mean, modes)
    variables = map_rows(project, [features.variable], outputs, compute_chunk_rows(features))
    result = features.coords.to_dataset().drop_dims("feature", errors="ignore").assign(variables)
    return result.assign_coords(mode=np.arange(1, len(modes) + 1)).assign_attrs(features.attrs)


def _project_chunk(mean: np.ndarray, modes: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
    deviations = rows - mean
    scores = deviations @ modes.T
    squares = np.einsum("ij,ij->i", deviations, deviations) - (scores**2).sum(axis=1)
    return {"scores": scores, "residual": np.sqrt(np.maximum(squares, 0))}


def describe_components(
    components: Components, count: int, sizes: dict[str, int]
) -> dict[str, xarray.Variable]:
    """Return the variables of the first `count` modes, with the features reshaped to `sizes`."""
    return {
        "mean": xarray.Variable(tuple(sizes), components.mean.reshape(*sizes.values())),
        "modes": xarray.Variable(("mode", *sizes), components.modes[:count].reshape(count, *sizes.values())),
        "variance": xarray.Variable("mode", components.variance[:count]),
        "variance_ratio": xarray.Variable("mode", components.variance[:count] / components.total),
    }
