"""Model quality by number of modes: compactness, generalisation and specificity."""

from collections.abc import Callable

import numpy as np
import xarray
from scipy.spatial.distance import cdist
from sklearn.model_selection import KFold

from formlets.core.options import ComputeOptions, SampleOptions
from formlets.engine.blas_threads import with_single_threaded_blas
from formlets.engine.executor import Executor
from formlets.kernels.geometry.rings import make_subsample_slice
from formlets.model.pca import compute_components
from formlets.model.reconstruction import get_modes, get_space, sample_scores
from formlets.model.spaces import PointSpace

_FOLD_COUNT = 10
_MAX_SHAPES = 1000
_SAMPLE_COUNT = 200
_MAX_MODE_COUNTS = 8
_MAX_RECONSTRUCTED = 32
"""Rows used to estimate the extra distance of the model's shapes over that of their linear features."""


@with_single_threaded_blas
def evaluate_model(model: xarray.Dataset, seed: int | None, workers: int | None) -> xarray.Dataset:
    """Return the three measures, using feature-space distances (Procrustes for points at unit size)."""
    rng = np.random.default_rng(SampleOptions(seed=seed).seed)
    executor = Executor(ComputeOptions(workers))
    space = get_space(model)
    modes = get_modes(model)
    variance = model["variance"].values
    examples = model["examples"].values[make_subsample_slice(len(model["examples"]), _MAX_SHAPES)]
    counts = np.unique(np.geomspace(1, len(modes), _MAX_MODE_COUNTS).round().astype(int))
    counts = np.arange(1, len(modes) + 1) if len(modes) <= _MAX_MODE_COUNTS else counts

    folds = []
    splitter = KFold(min(_FOLD_COUNT, len(examples)), shuffle=True, random_state=rng.integers(2**32))
    for training, held_out in splitter.split(examples):
        if np.ptp(examples[training], axis=0).any():
            components = compute_components(examples[training])
            folds.append((held_out, components.mean, components.modes[: len(modes)].copy()))

    def measure_fits(rows: slice, features: np.ndarray) -> np.ndarray:
        return np.linalg.norm(features - examples[rows], axis=1)

    def measure_samples(_: slice, features: np.ndarray) -> np.ndarray:
        return cdist(features, examples).min(axis=1)

    def compute_distances(scores: np.ndarray) -> tuple[float, float]:
        count = scores.shape[1]
        fits = np.full_like(examples, np.nan)
        for held_out, mean, fold_modes in folds:
            fits[held_out] = mean + (examples[held_out] - mean) @ fold_modes[:count].T @ fold_modes[:count]
        samples = space.mean + scores @ modes[:count]
        return _compute_mean(space, fits, measure_fits), _compute_mean(space, samples, measure_samples)

    scores = (sample_scores(variance[:count], _SAMPLE_COUNT, 3, rng) for count in counts)
    generalisation, specificity = np.transpose([*executor.map(compute_distances, scores)])
    compactness = np.cumsum(model["variance_ratio"].values)[counts - 1]
    measures = {
        "compactness": ("the share of variance explained", compactness),
        "generalisation": ("mean distance from held-out shapes to their fits", generalisation),
        "specificity": ("mean distance from samples to the nearest real shape", specificity),
    }
    variables = {name: ("modes", values, {"long_name": text}) for name, (text, values) in measures.items()}
    return xarray.Dataset(variables, {"modes": counts})


def _compute_mean(space: PointSpace, features: np.ndarray, measure: Callable[..., np.ndarray]) -> float:
    """Return the mean of `measure(rows, features)`, corrected for the reconstruction of shapes."""
    distances = measure(slice(None), features)
    if np.isnan(distances).any():
        return np.nan
    rows = make_subsample_slice(len(features), _MAX_RECONSTRUCTED)
    corrections = measure(rows, space.reconstruct_features(features[rows])) - distances[rows]
    return distances.mean() + corrections.mean()
