"""Permutation tests of a linear model that keep their size under heteroscedasticity.

Each statistic is studentised by the residuals of the rows that it depends on. Its null distribution is from
permuting residuals, which is exact for equal variances. If the variances may differ, a second scheme permutes
only the residuals' directions and keeps each row's scale. The larger of the two p-values is reported, because
each scheme alone is anti-conservative for some designs.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from formlets.core.groupby import build_averaging_matrix
from formlets.core.options import ComputeOptions, TestOptions
from formlets.engine.executor import Executor
from formlets.statistics.linear_model.linear_fit import LinearFit

Statistic = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Takes coordinates of shape (basis, samples, columns) and residuals of shape (rows, samples, columns).

It returns a row of statistics for each sample.
"""

_BATCH_VALUES = 1 << 18
_JOB_VALUES = 1 << 24
_MAX_JOBS = 64
_TIE_RTOL = 1e-4
"""Statistics within this relative tolerance are ties, to allow for float32 rounding."""
_MAX_DISCARDED_VARIANCE = 0.005
_MIN_TRUNCATION_SIZE = 20_000
_EXACT_FIT_TOLERANCE = 1e-6
_UNBALANCED_COUNT_RATIO = 3
_VARIANCE_TEST_ALPHA = 0.1
_PROJECTION_PARAMETER_LIMIT = 48
_PROJECTED_BATCH = 16


@dataclass(frozen=True)
class Permutations:
    """The permutation count, random seed and executor. Tests with one seed use the same permutations."""

    count: int
    seed: int
    executor: Executor

    def iter_batches(self, blocks: np.ndarray, numbers: range, batch_size: int) -> Iterator[np.ndarray]:
        """Yield the permutations `numbers` in batches of `batch_size`. Rows move only within `blocks`."""
        rng = np.random.default_rng([self.seed, numbers.start])
        inverse_order = np.argsort(np.argsort(blocks, kind="stable"))
        for start in range(0, len(numbers), batch_size):
            size = min(batch_size, len(numbers) - start)
            if blocks.any():
                yield np.argsort(blocks + rng.random((size, len(blocks))), axis=1)[:, inverse_order]
            else:
                yield rng.permuted(np.broadcast_to(inverse_order, (size, len(inverse_order))), axis=1)

    def map(
        self,
        function: Callable[[np.ndarray], np.ndarray],
        blocks: np.ndarray,
        value_count: int,
        min_batch_size: int = 1,
    ) -> np.ndarray:
        """Apply `function` to batches of permutations, of about `value_count` values each; concatenate."""
        step = math.ceil(self.count / min(math.ceil(self.count * value_count / _JOB_VALUES), _MAX_JOBS))
        batch_size = max(_BATCH_VALUES // value_count, min_batch_size)

        def evaluate_range(numbers: range) -> np.ndarray:
            return np.concatenate([*map(function, self.iter_batches(blocks, numbers, batch_size))])

        ranges = [range(start, min(start + step, self.count)) for start in range(0, self.count, step)]
        return np.concatenate([*self.executor.map(evaluate_range, ranges)])


def make_permutations(permutations: int | None, seed: int | None, workers: int | None) -> Permutations:
    """Return the `Permutations` for a permutation test. If `seed` is None, a random seed is drawn."""
    seed = int(np.random.default_rng().integers(2**32)) if seed is None else seed
    options = TestOptions(**TestOptions.collect(permutations, seed))
    return Permutations(options.permutations, options.seed, Executor(ComputeOptions(workers)))


class NullDistribution(NamedTuple):
    """Observed statistics, and null samples from permuting residuals or their directions (`rescaled`)."""

    observed: np.ndarray
    permuted: np.ndarray
    rescaled: np.ndarray

    @property
    def p(self) -> np.ndarray:
        permuted_p = compute_p_values(self.observed, self.permuted)
        return np.maximum(permuted_p, compute_p_values(self.observed, self.rescaled))

    @property
    def is_at_floor(self) -> np.ndarray:
        """Whether no permutation exceeds the statistic, so p is the minimum for this design and count."""
        permuted_p = compute_p_values(self.observed, self.permuted)
        return is_maximum(self.observed, self.permuted) & (self.p == permuted_p)

    @property
    def adjusted_p(self) -> np.ndarray:
        """p-values adjusted for the family-wise error rate over all statistics."""
        adjusted = (_adjust_step_down(self.observed, null) for null in (self.permuted, self.rescaled))
        return np.maximum(np.maximum(*adjusted), self.p)


def compute_p_values(observed: np.ndarray, null: np.ndarray) -> np.ndarray:
    """Compute the fraction of permutations, including the observed order, that reach each statistic."""
    return (1 + (null >= observed * (1 - _TIE_RTOL)).sum(axis=0)) / (1 + len(null))


def is_maximum(observed: np.ndarray, null: np.ndarray) -> np.ndarray:
    """Return for each statistic whether no permutation exceeds it."""
    return null.max(axis=0) <= observed * (1 + _TIE_RTOL)


def _adjust_step_down(observed: np.ndarray, null: np.ndarray) -> np.ndarray:
    """Adjust p-values by Westfall and Young's step-down form of Holm's procedure (joint distribution)."""
    # The cube roots are nearly normal, so after standardising each is equally likely to be the maximum.
    roots = np.cbrt(np.vstack([observed * (1 - _TIE_RTOL), null]), dtype=np.float32)
    roots = (roots - roots[1:].mean(axis=0)) / (roots[1:].std(axis=0) + np.float32(1e-12))
    order = np.argsort(roots[0], kind="stable")
    exceedance_counts = (np.maximum.accumulate(roots[1:, order], axis=1) >= roots[0, order]).sum(axis=0)
    adjusted = np.empty(len(order))
    adjusted[order[::-1]] = np.maximum.accumulate((1 + exceedance_counts[::-1]) / len(roots))
    return adjusted


def compute_effect_size(observed: float, null: np.ndarray) -> float:
    """Compute the z-score of `observed` within `null` after a Box-Cox transform, as in RRPP."""
    from scipy import optimize, special

    values = np.append(observed, null).astype(float)
    if np.ptp(values[1:]) <= _TIE_RTOL * values[1:].max():
        return np.nan
    if values.min() <= 0:
        values = values - values.min() + 1e-4
    values = values / np.exp(np.log(values[1:]).mean())
    power = optimize.minimize_scalar(lambda power: special.boxcox(values[1:], power).var(), bounds=(-5, 5)).x
    transformed = special.boxcox(values, power)
    return float((transformed[0] - transformed.mean()) / transformed.std())


def make_variance_estimator(fit: LinearFit) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from squared residuals of shape (rows, samples) to the rows' variances."""
    factors, is_exact = _compute_variance_factors(fit)

    def estimate_variances(squares: np.ndarray) -> np.ndarray:
        variances = squares * factors[:, None]
        if is_exact.any():
            variances[is_exact] = squares.sum(axis=0) / fit.residual_df
        return variances

    return estimate_variances


def compute_squared_residual_weights(fit: LinearFit, weights: np.ndarray) -> np.ndarray:
    """Convert `weights` on the rows' variances to equivalent weights on the squared residuals."""
    factors, is_exact = _compute_variance_factors(fit)
    return np.asarray(weights * factors + weights[is_exact].sum() / fit.residual_df)


def _compute_variance_factors(fit: LinearFit) -> tuple[np.ndarray, np.ndarray]:
    """Return the factors from squared residuals to variances, and a mask of the rows that are fitted exactly.

    An exactly fitted row, such as the only member of a group, gets the pooled variance.
    """
    residual_fractions = 1 - fit.compute_leverages()
    is_exact = residual_fractions < _EXACT_FIT_TOLERANCE
    factors = np.where(is_exact, 0, 1 / np.maximum(residual_fractions, _EXACT_FIT_TOLERANCE))
    return factors.astype(np.float32), is_exact


def compute_squared_norms(vectors: np.ndarray) -> np.ndarray:
    """Sum the squares along the last of three axes."""
    return np.einsum("ijk,ijk->ij", vectors, vectors)


class _Residuals(NamedTuple):
    """The float32 residuals to permute: as `values`, and as unit `directions` with per-row `spreads`."""

    values: np.ndarray
    directions: np.ndarray
    spreads: np.ndarray

    @classmethod
    def from_fit(cls, fit: LinearFit, residuals: np.ndarray, null_model: np.ndarray | None) -> _Residuals:
        largest = max(residuals.max(), -residuals.min())
        values = np.divide(residuals, largest, out=np.empty(residuals.shape, np.float32), casting="same_kind")
        lengths = np.linalg.norm(values, axis=1, keepdims=True)
        residual_fractions = 1 - fit.compute_leverages(null_model)[:, None]
        pooled_spread = np.sqrt((lengths**2).sum() / residual_fractions.sum())
        spreads = np.where(
            residual_fractions > _EXACT_FIT_TOLERANCE,
            lengths / np.sqrt(np.maximum(residual_fractions, _EXACT_FIT_TOLERANCE)),
            pooled_spread,
        )
        return cls(values, values / np.maximum(lengths, np.float32(1e-6)), spreads.astype(np.float32))


def compute_null_distribution(
    fit: LinearFit,
    values: np.ndarray,
    null_model: np.ndarray | None,
    statistic: Statistic,
    permutations: Permutations,
) -> NullDistribution:
    """Permute the residuals of `null_model` (the full model if None), and refit the full model each time.

    The statistic must not change when the columns of `values` are rotated.
    """
    errors = fit.compute_residuals(values)
    observed = statistic((fit.basis.T @ values)[:, None], errors[:, None])[0]
    residuals = _Residuals.from_fit(
        fit, _reduce_dimensions(fit.compute_residuals(values, null_model), (errors**2).sum()), null_model
    )
    null = _fit_permuted(fit, residuals, statistic, permutations, _may_be_heteroscedastic(fit, errors))
    return NullDistribution(observed, null[:, 0], null[:, -1])


def compute_columnwise_null_distribution(
    fit: LinearFit,
    values: np.ndarray,
    null_model: np.ndarray,
    row_weights: np.ndarray,
    statistic: Statistic,
    permutations: Permutations,
) -> NullDistribution:
    """Compute the null distribution, as `compute_null_distribution` does, of a per-column statistic.

    Instead of residuals, `statistic` receives their squares summed with `row_weights`, as (samples, columns).
    """

    def compute_statistic(coordinates: np.ndarray, errors: np.ndarray) -> np.ndarray:
        variances = np.einsum("i,ijk,ijk->jk", row_weights.astype(errors.dtype), errors, errors)
        return statistic(coordinates, variances)

    errors = fit.compute_residuals(values)
    observed = compute_statistic((fit.basis.T @ values)[:, None], errors[:, None])[0]
    rescale = _may_be_heteroscedastic(fit, errors)
    # With many shapes, each array of residuals takes hundreds of megabytes.
    del errors
    residuals = _Residuals.from_fit(fit, fit.compute_residuals(values, null_model), null_model)
    if fit.basis.shape[1] + fit.blocks.max() < _PROJECTION_PARAMETER_LIMIT:
        null = _project_permuted(fit, residuals, row_weights, statistic, permutations, rescale)
    else:
        null = _fit_permuted(fit, residuals, compute_statistic, permutations, rescale)
    return NullDistribution(observed, null[:, 0], null[:, -1])


def _fit_permuted(
    fit: LinearFit, residuals: _Residuals, statistic: Statistic, permutations: Permutations, rescale: bool
) -> np.ndarray:
    """Return (permutations, schemes, statistics). `rescale` adds the scheme that permutes directions."""
    basis = fit.basis.astype(np.float32)
    averaging = build_averaging_matrix(fit.blocks).astype(np.float32)

    def fit_samples(samples: np.ndarray) -> np.ndarray:
        flat = samples.reshape(len(samples), -1)
        coordinates = basis.T @ flat
        flat -= basis @ coordinates
        return statistic(coordinates.reshape(-1, *samples.shape[1:]), samples)

    def evaluate_schemes(orders: np.ndarray) -> np.ndarray:
        schemes = [fit_samples(residuals.values.take(orders.T, axis=0))]
        if rescale:
            rescaled = residuals.directions.take(orders.T, axis=0)
            flat = rescaled.reshape(len(rescaled), -1)
            flat *= residuals.spreads
            means = averaging @ flat
            flat -= means if len(means) == 1 else means.take(fit.blocks, axis=0)
            schemes.append(fit_samples(rescaled))
        return np.stack(schemes, axis=1)

    return permutations.map(evaluate_schemes, fit.blocks, residuals.values.size)


def _project_permuted(
    fit: LinearFit,
    residuals: _Residuals,
    row_weights: np.ndarray,
    statistic: Statistic,
    permutations: Permutations,
    rescale: bool,
) -> np.ndarray:
    """Compute the result of `_fit_permuted` by permuting the design, which has fewer columns than the data.

    For a design B, weights W and coordinates c = B'x, the weighted squares of x − Bc sum to
    x'Wx − 2c'B'Wx + c'B'WBc. Each term is one matrix product per batch.
    """
    in_block = fit.blocks[:, None] == np.arange(fit.blocks.max() + 1)
    design = np.c_[fit.basis, in_block / np.sqrt(in_block.sum(axis=0))]
    weighted = design * row_weights[:, None]
    gram = (design.T @ weighted).astype(np.float32)
    schemes = [(residuals.values, np.ones_like(residuals.spreads))]
    if rescale:
        schemes.append((residuals.directions, residuals.spreads))
    prepared = []
    for data, scales in schemes:
        factors = np.ascontiguousarray((np.c_[design, weighted] * scales).T, np.float32)
        prepared.append((data, data**2, factors, (row_weights * scales[:, 0] ** 2).astype(np.float32)))

    def evaluate_schemes(orders: np.ndarray) -> np.ndarray:
        inverses = np.empty_like(orders)
        np.put_along_axis(inverses, orders, np.arange(orders.shape[1]), axis=1)
        results = []
        for data, squares, factors, square_weights in prepared:
            products = factors.take(inverses, axis=1).reshape(-1, len(data)) @ data
            coordinates, weighted_coordinates = products.reshape(2, len(gram), len(orders), -1)
            fitted = (coordinates * (np.tensordot(gram, coordinates, 1) - 2 * weighted_coordinates)).sum(0)
            sums = np.maximum(square_weights.take(inverses) @ squares + fitted, 0)
            results.append(statistic(coordinates[: fit.basis.shape[1]], sums))
        return np.stack(results, axis=1)

    return permutations.map(evaluate_schemes, fit.blocks, residuals.values.size, _PROJECTED_BATCH)


def _may_be_heteroscedastic(fit: LinearFit, errors: np.ndarray) -> bool:
    """Return whether rows average very unequal shape counts, or the model predicts the residual norms."""
    from scipy import special

    counts = np.bincount(fit.rows)
    residual_fractions = np.maximum(1 - fit.compute_leverages(), _EXACT_FIT_TOLERANCE)
    lengths = np.sqrt(np.einsum("ij,ij->i", errors, errors) / residual_fractions)
    explained = ((fit.basis.T @ lengths) ** 2).sum() / fit.basis.shape[1]
    mean_square = (fit.compute_residuals(lengths) ** 2).sum() / fit.residual_df
    unexplained = mean_square + 1e-12 * lengths.mean() ** 2 + 1e-300
    p = special.fdtrc(fit.basis.shape[1], fit.residual_df, explained / unexplained)
    return bool(counts.max() >= _UNBALANCED_COUNT_RATIO * counts.min() or p < _VARIANCE_TEST_ALPHA)


def _reduce_dimensions(residuals: np.ndarray, unexplained: float) -> np.ndarray:
    """Rotate `residuals` into fewer columns. A large array may lose 0.5% of the `unexplained` variation."""
    if residuals.size < _MIN_TRUNCATION_SIZE:
        return np.linalg.qr(residuals.T, mode="r").T if len(residuals) < residuals.shape[1] else residuals
    squares, axes = np.linalg.eigh(residuals.T @ residuals)
    return residuals @ axes[:, np.cumsum(squares) > _MAX_DISCARDED_VARIANCE * unexplained]
