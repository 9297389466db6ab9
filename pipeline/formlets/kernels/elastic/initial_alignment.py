"""Find rigid initial alignments of guides to profiles, and the nearest neighbours of guides."""

import math

import numpy as np

from formlets.kernels.elastic.profiles import CHANNELS, FIRST_TURNING, STEP, TANGENT_X, X
from formlets.kernels.jit import compile_kernel
from formlets.kernels.linalg import allocate_zeros
from formlets.kernels.simd import LANES, fill_like, load, sqrt, store

_DISC_TOLERANCE = 2e-3
"""A curve is a disc, and is not rotated, if its score varies with the angle by less than this fraction."""


def find_rigid_starts(
    guides: np.ndarray,
    profiles: np.ndarray,
    guide_rows: np.ndarray,
    weights: np.ndarray,
    count: int,
    max_rotation: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Slide guides along profiles without stretching, and return the best starts with distinct rotations.

    Row i of `guide_rows` lists the guides to try on profile i. Returns the indices of each profile's `count`
    best guides, the position of their first point in turns, and their mean squared distance. The indices are
    padded with −1 if there are fewer than `count` starts.
    """
    best_guides = np.full((len(profiles), count), -1)
    starts = np.zeros((len(profiles), count))
    costs = np.full((len(profiles), count), np.inf)
    samples = profiles.shape[2]
    target = allocate_zeros(CHANNELS + 1, 2 * samples)
    fits = allocate_zeros(guide_rows.shape[1], 3, samples)
    peaks = np.empty((guide_rows.shape[1] * samples, 5))
    inputs = guides, profiles, np.ascontiguousarray(guide_rows), weights**2, math.cos(max_rotation)
    _find_rigid_starts(*inputs, target, fits, peaks, best_guides, starts, costs)
    return best_guides, starts, costs


@compile_kernel
def _find_rigid_starts(
    guides: np.ndarray,
    profiles: np.ndarray,
    guide_rows: np.ndarray,
    weights: np.ndarray,
    min_cosine: float,
    target: np.ndarray,
    fits: np.ndarray,
    peaks: np.ndarray,
    best_guides: np.ndarray,
    starts: np.ndarray,
    costs: np.ndarray,
) -> None:
    samples = profiles.shape[2]
    for row in range(len(profiles)):
        for i in range(0, 2 * samples, LANES):
            squares = fill_like(load(target, (0, 0), LANES), 0)
            for channel in range(CHANNELS):
                values = load(profiles, (row, channel, i & (samples - 1)), LANES)
                store(target, (channel, i), values * weights[channel])
                squares += values * values * weights[channel]
            store(target, (CHANNELS, i), squares * 0.5)
        peak_count = 0
        for column in range(guide_rows.shape[1]):
            guide = guides[guide_rows[row, column]]
            fit = fits[column]
            energy = 0.0
            for channel in range(CHANNELS):
                for i in range(0, guide.shape[1], 2):
                    energy += weights[channel] * guide[channel, i] ** 2
            for shift in range(0, samples, LANES):
                real = imaginary = turning = fill_like(load(target, (0, 0), LANES), 0)
                position = -guide[STEP, 0]
                for i in range(0, guide.shape[1], 2):
                    position += guide[STEP, i]
                    index = shift + (int(position * samples + 0.5) & (samples - 1))
                    position += guide[STEP, i + 1]
                    for first in (X, TANGENT_X):
                        x = load(target, (first, index), LANES)
                        y = load(target, (first + 1, index), LANES)
                        real += x * guide[first, i] + y * guide[first + 1, i]
                        imaginary += y * guide[first, i] - x * guide[first + 1, i]
                    turning -= load(target, (CHANNELS, index), LANES)
                    for channel in range(FIRST_TURNING, CHANNELS):
                        turning += load(target, (channel, index), LANES) * guide[channel, i]
                size = sqrt(real * real + imaginary * imaginary + 1e-20)
                store(fit, (0, shift), size + turning - energy / 2)
                store(fit, (1, shift), real / size)
                store(fit, (2, shift), imaginary / size)
            min_score = max_score = fit[0, 0]
            for shift in range(samples):
                min_score = min(min_score, fit[0, shift])
                max_score = max(max_score, fit[0, shift])
            is_disc = max_score - min_score < _DISC_TOLERANCE * energy
            for shift in range(samples):
                if is_disc:
                    fit[0, shift] = max_score + (fit[1, shift] - 1) * _DISC_TOLERANCE * energy
                if fit[1, shift] < min_cosine - 1e-6:
                    fit[0, shift] -= 1e4 * (1 + min_cosine - fit[1, shift])
            for shift in range(samples):
                score = fit[0, shift]
                if (
                    score >= fit[0, (shift - 1) & (samples - 1)]
                    and score >= fit[0, (shift + 1) & (samples - 1)]
                ):
                    peaks[peak_count, 0] = score
                    peaks[peak_count, 1] = fit[1, shift]
                    peaks[peak_count, 2] = fit[2, shift]
                    peaks[peak_count, 3] = column
                    peaks[peak_count, 4] = shift
                    peak_count += 1
        for rank in range(best_guides.shape[1]):
            best = 0
            for peak in range(peak_count):
                if peaks[peak, 0] > peaks[best, 0]:
                    best = peak
            if rank and not peaks[best, 0] > -1e4:
                break
            best_guides[row, rank] = guide_rows[row, int(peaks[best, 3])]
            starts[row, rank] = peaks[best, 4] / samples
            costs[row, rank] = max(-4 * peaks[best, 0] / guides.shape[2], 0)
            for peak in range(peak_count):
                if peaks[peak, 1] * peaks[best, 1] + peaks[peak, 2] * peaks[best, 2] > 0.94:
                    peaks[peak, 0] = -np.inf


def as_columns(rows: np.ndarray) -> np.ndarray:
    """Return feature `rows` transposed and padded for `find_nearest`."""
    columns = allocate_zeros(rows.shape[1], -(-len(rows) // (2 * LANES)) * 2 * LANES)
    columns[:, : len(rows)] = rows.T
    columns[:, len(rows) :] = 1e9
    return columns


def find_nearest(columns: np.ndarray, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest columns to each query, and their squared distances. The lowest index wins a tie."""
    indices = np.empty((len(queries), count), np.int64)
    distances = np.empty((len(queries), count))
    queries = np.ascontiguousarray(queries, np.float32)
    _find_nearest(columns, queries, allocate_zeros(columns.shape[1]), indices, distances)
    return indices, distances


@compile_kernel
def _find_nearest(
    columns: np.ndarray, queries: np.ndarray, squares: np.ndarray, indices: np.ndarray, distances: np.ndarray
) -> None:
    count = indices.shape[1]
    for row in range(len(queries)):
        for i in range(0, len(squares), 2 * LANES):
            first = second = fill_like(load(squares, 0, LANES), 0)
            for feature in range(len(columns)):
                difference = load(columns, (feature, i), LANES) - queries[row, feature]
                first += difference * difference
                difference = load(columns, (feature, i + LANES), LANES) - queries[row, feature]
                second += difference * difference
            store(squares, i, first)
            store(squares, i + LANES, second)
        for rank in range(count):
            distances[row, rank] = np.inf
            indices[row, rank] = 0
        for i in range(len(squares)):
            rank = count - 1
            if squares[i] < distances[row, rank]:
                while rank and squares[i] < distances[row, rank - 1]:
                    distances[row, rank] = distances[row, rank - 1]
                    indices[row, rank] = indices[row, rank - 1]
                    rank -= 1
                distances[row, rank] = squares[i]
                indices[row, rank] = i


def blend_guides(guides: np.ndarray, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean of the guides in each row of `indices`, with the same row of `weights`."""
    blends = np.empty((len(indices), *guides.shape[1:]), np.float32)
    fractions = weights / weights.sum(axis=1, keepdims=True)
    flat = guides.reshape(len(guides), -1)
    _blend_guides(flat, np.ascontiguousarray(indices), fractions, blends.reshape(len(indices), flat.shape[1]))
    return blends


@compile_kernel
def _blend_guides(guides: np.ndarray, indices: np.ndarray, fractions: np.ndarray, blends: np.ndarray) -> None:
    for row in range(len(indices)):
        for i in range(0, guides.shape[1], LANES):
            values = fill_like(load(guides, (0, 0), LANES), 0)
            for column in range(indices.shape[1]):
                values += load(guides, (indices[row, column], i), LANES) * fractions[row, column]
            store(blends, (row, i), values)
