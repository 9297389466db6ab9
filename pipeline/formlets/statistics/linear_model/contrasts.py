"""Predictions from a fitted linear model, and pairwise tests between groups."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from formlets.core.groupby import find_first_rows
from formlets.statistics.linear_model.design_matrix import Design
from formlets.statistics.linear_model.linear_fit import LinearFit, is_estimable
from formlets.statistics.linear_model.permutation_tests import (
    Permutations,
    compute_null_distribution,
    compute_squared_norms,
    make_variance_estimator,
)

MAX_GROUPS = 500
"""The maximum number of groups that are compared in pairs."""
_MAX_PAIR_WEIGHTS = 1 << 22


class PairwiseTests(NamedTuple):
    """For each pair of groups, in the order of `numpy.triu_indices`: the distance, and its tests."""

    distance: np.ndarray
    p: np.ndarray
    p_holm: np.ndarray
    at_floor: np.ndarray


def build_group_columns(design: Design, factors: Sequence[str], groups: np.ndarray) -> dict[str, np.ndarray]:
    """Return the design columns of each of `factors`, with one row per group."""
    first_rows = find_first_rows(groups)
    return {name: design.predictors[name].get_columns(first_rows) for name in factors}


def predict_values(
    fit: LinearFit, rows: np.ndarray, values: np.ndarray, origin: np.ndarray | None = None
) -> np.ndarray:
    """Fit the shapes' `values`, and predict them at the design `rows` in an average block.

    `origin` is the design row whose prediction is the mean of the values. Default: the fit's mean row.
    """
    means = fit.aggregate_rows(values)
    changes = rows - (fit.mean_row if origin is None else origin)
    return means.mean(axis=0) + fit.estimate_effects(changes, means)


def build_slope_rows(design: Design, covariate: str, settings: dict[str, np.ndarray]) -> np.ndarray:
    """Return the change in the design rows per unit increase of a single-column `covariate`."""
    average = design.predictors[covariate].average
    increased = design.build_rows(settings | {covariate: average + 1})
    return increased - design.build_rows(settings | {covariate: average})


def compare_pairs(
    fit: LinearFit, rows: np.ndarray, values: np.ndarray, permutations: Permutations
) -> PairwiseTests:
    """Test the difference in effect between each pair of design `rows`, with one set of permutations."""
    means = fit.aggregate_rows(values)
    weights, inestimable = fit.compute_contrast_weights(rows - rows.mean(axis=0))
    first, second = np.triu_indices(len(rows), 1)
    is_estimable_pair = np.concatenate(
        [is_estimable(inestimable[group + 1 :] - inestimable[group]) for group in range(len(rows))]
    )
    blank = np.full(len(first), np.nan)
    pairs = PairwiseTests(blank, blank.copy(), blank.copy(), np.zeros(len(first), bool))
    first = first[is_estimable_pair]
    second = second[is_estimable_pair]

    def convert_gram_to_distances(products: np.ndarray) -> np.ndarray:
        squares = products.diagonal(axis1=1, axis2=2)
        return np.maximum(squares[:, first] + squares[:, second] - 2 * products[:, first, second], 0)

    def compute_squared_distances(coordinates: np.ndarray) -> np.ndarray:
        effects = np.tensordot(weights.astype(coordinates.dtype), coordinates, 1).swapaxes(0, 1)
        return convert_gram_to_distances(effects @ effects.swapaxes(1, 2))

    pairs.distance[is_estimable_pair] = np.sqrt(compute_squared_distances((fit.basis.T @ means)[:, None])[0])
    if not (is_estimable_pair.any() and fit.residual_df and fit.compute_residuals(means).any()):
        return pairs
    estimate_variances = make_variance_estimator(fit)
    influences = (weights @ fit.basis.T).astype(np.float32)

    # One product gives all pairs' variances if the weights fit in memory. Otherwise use the covariances.
    is_small = len(first) * len(means) <= _MAX_PAIR_WEIGHTS
    pair_weights = (influences[first] - influences[second]).T ** 2 if is_small else None

    def compute_ratios(coordinates: np.ndarray, errors: np.ndarray) -> np.ndarray:
        variances = estimate_variances(compute_squared_norms(errors)).T
        if pair_weights is None:
            scaled = influences * np.sqrt(variances)[:, None]
            expected = convert_gram_to_distances(scaled @ scaled.swapaxes(1, 2))
        else:
            expected = variances @ pair_weights
        distances = compute_squared_distances(coordinates)
        return distances / np.maximum(expected, 1e-15 * distances + 1e-37)

    # With more than two groups, the reduced model's residuals would contain the other groups' differences.
    null_model = compute_orthogonal_complement(weights[0] - weights[1]) if len(rows) == 2 else None
    null = compute_null_distribution(fit, means, null_model, compute_ratios, permutations)
    pairs.p[is_estimable_pair] = null.p
    pairs.p_holm[is_estimable_pair] = null.adjusted_p
    pairs.at_floor[is_estimable_pair] = null.is_at_floor
    return pairs


def compute_orthogonal_complement(direction: np.ndarray) -> np.ndarray:
    """Return the sub-model in which the effect along `direction` is zero."""
    return np.linalg.svd(direction[None])[2][1:].T
