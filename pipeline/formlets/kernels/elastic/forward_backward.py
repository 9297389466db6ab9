"""Match a guide to a profile by the expected path over all order-preserving paths.

This is the forward-backward algorithm on a ring. Its states are the profile's samples within a band around
the current path. Unlike the Viterbi path, the expected path has sub-sample resolution and varies smoothly
with the shapes.
"""

import math
from typing import NamedTuple

import numpy as np

from formlets.kernels.elastic.profiles import (
    CHANNELS,
    FIRST_TURNING,
    STEP,
    X,
    Y,
    fit_similarity,
    locate_sample,
    transform_channels,
)
from formlets.kernels.elementary import exp
from formlets.kernels.jit import compile_inline, compile_kernel, compile_routine
from formlets.kernels.linalg import allocate_zeros
from formlets.kernels.simd import LANES, fill_like, load, reduce_sum, sqrt, store

_MAX_STEPS = 16
"""A path advances by fewer samples than this from one point of the guide to the next."""
_PADDING = 64
_WARM_UP = 4
"""Both passes start 1 / _WARM_UP of a turn early, which approximates a closed path."""
# The probabilities of a row sum to _ROW_SUM, and none is below _FLOOR. That spans the range of float32
# without denormals, also in the product of the two passes.
_ROW_SUM = 1e18
_FLOOR = 1e-18
_NOISE = 0.01


class MatchLevel(NamedTuple):
    """Parameters of one level of matching.

    Attributes
    ----------
    weights : ndarray of float32
        The weight of each channel in the distance between two points.
    band : int
        The number of candidate samples for each point. It is a multiple of `LANES`.
    sharpness : float
        The decrease in a point's log-likelihood per unit of distance.
    stiffness : float
        The decrease in a step's log-likelihood per unit of squared log stretch.
    """

    weights: np.ndarray
    band: int
    sharpness: float
    stiffness: float


class _Scratch(NamedTuple):
    indices: np.ndarray
    target: np.ndarray
    aligned_guide: np.ndarray
    matched_points: np.ndarray
    band_starts: np.ndarray
    step_weights: np.ndarray
    likelihoods: np.ndarray
    forward: np.ndarray
    backward: np.ndarray


def match_profiles(
    guides: np.ndarray,
    profiles: np.ndarray,
    paths: np.ndarray,
    level: MatchLevel,
    guide_rows: np.ndarray | int | None = None,
    profile_rows: np.ndarray | None = None,
    pins: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the refined `paths` and the cost of each match.

    Path i maps the guide ``guide_rows[i]`` to the profile ``profile_rows[i]``; by default both are i. The
    number of samples is a power of 2. `pins` holds the fixed position of each path point, or NaN if free.
    """
    count = paths.shape[1]
    rows = np.empty((len(paths), 2), np.int64)
    rows[:, 0] = np.arange(len(paths)) if guide_rows is None else guide_rows
    rows[:, 1] = np.arange(len(paths)) if profile_rows is None else profile_rows
    padded_band = level.band + 2 * _PADDING
    scratch = _Scratch(
        np.arange(max(level.band, _MAX_STEPS), dtype=np.float32),
        allocate_zeros(CHANNELS, profiles.shape[2] + level.band),
        allocate_zeros(CHANNELS, count),
        allocate_zeros(2, count),
        np.empty(count, np.int64),
        allocate_zeros(count, _MAX_STEPS),
        allocate_zeros(count, level.band),
        allocate_zeros(count, padded_band),
        allocate_zeros(2, padded_band),
    )
    paths = np.array(paths, float, order="C")
    costs = np.empty(len(paths))
    pins = np.empty((0, count)) if pins is None else np.ascontiguousarray(pins)
    _match_profiles(np.ascontiguousarray(guides), profiles, rows, level, pins, scratch, paths, costs)
    return paths, costs


@compile_kernel
def _match_profiles(
    guides: np.ndarray,
    profiles: np.ndarray,
    rows: np.ndarray,
    level: MatchLevel,
    pins: np.ndarray,
    scratch: _Scratch,
    paths: np.ndarray,
    costs: np.ndarray,
) -> None:
    samples = profiles.shape[2]
    for index in range(len(paths)):
        guide = guides[rows[index, 0]]
        profile = profiles[rows[index, 1]]
        path = paths[index]
        for channel in range(CHANNELS):
            for i in range(0, samples + level.band, LANES):
                values = load(profile, (channel, i & (samples - 1)), LANES)
                store(scratch.target, (channel, i), values * level.weights[channel])
        _align_guide(guide, profile, path, level, scratch)
        _fill_lattice(guide, path, samples, level, scratch)
        if len(pins):
            _apply_pins(pins[index], samples, scratch)
        costs[index] = -_run_forward_pass(samples, scratch) / (len(path) * level.sharpness)
        _run_backward_pass(samples, scratch, path)
        _restore_order(path)


@compile_routine
def _align_guide(
    guide: np.ndarray, profile: np.ndarray, path: np.ndarray, level: MatchLevel, scratch: _Scratch
) -> None:
    """Superimpose the guide on the points of `path`, and weight its channels."""
    count = len(path)
    matched_points = scratch.matched_points
    aligned_guide = scratch.aligned_guide
    for i in range(count):
        before, after, fraction = locate_sample(path[i], profile.shape[1])
        for axis in (X, Y):
            matched_points[axis, i] = profile[axis, before] + fraction * (
                profile[axis, after] - profile[axis, before]
            )
    rotation, scale, centre, matched_centre = fit_similarity(guide, matched_points)
    transform_channels(guide, rotation, scale, matched_centre - rotation * scale * centre, aligned_guide)
    for channel in range(CHANNELS):
        source = aligned_guide if channel < FIRST_TURNING else guide
        for i in range(0, count, LANES):
            store(aligned_guide, (channel, i), load(source, (channel, i), LANES) * level.weights[channel])


@compile_routine
def _fill_lattice(
    guide: np.ndarray, path: np.ndarray, samples: int, level: MatchLevel, scratch: _Scratch
) -> None:
    """Compute the transition probabilities, and each point's likelihood at each sample of its band."""
    steps = load(scratch.indices, 0, _MAX_STEPS)
    for i in range(len(path)):
        expected = min(guide[STEP, i] * samples, _MAX_STEPS - 2)
        excess = steps - expected
        weights = exp(excess * excess / (steps + 0.5) * (-level.stiffness / (expected + 0.5)))
        store(scratch.step_weights, (i, 0), weights * (1 / reduce_sum(weights)))
        scratch.band_starts[i] = math.floor(path[i] * samples + 0.5) - level.band // 2
        first = scratch.band_starts[i] & (samples - 1)
        for state in range(0, level.band, LANES):
            squares = fill_like(load(scratch.indices, 0, LANES), _NOISE)
            for channel in range(CHANNELS):
                target = load(scratch.target, (channel, first + state), LANES)
                difference = target - scratch.aligned_guide[channel, i]
                squares += difference * difference
            store(scratch.likelihoods, (i, state), exp(sqrt(squares) * -level.sharpness))


@compile_routine
def _apply_pins(pins: np.ndarray, samples: int, scratch: _Scratch) -> None:
    for i in range(len(pins)):
        if not math.isnan(pins[i]):
            for state in range(0, scratch.likelihoods.shape[1], LANES):
                offsets = load(scratch.indices, state, LANES) - (pins[i] * samples - scratch.band_starts[i])
                store(scratch.likelihoods, (i, state), exp(-offsets * offsets))


@compile_inline
def _get_band_shift(band_starts: np.ndarray, i: int, samples: int) -> int:
    """Return the offset of the band of point `i` from that of the previous point."""
    advance = band_starts[i] - (band_starts[i - 1] if i else band_starts[len(band_starts) - 1] - samples)
    return min(max(advance, 0), _PADDING - 1)


@compile_inline
def _count_steps(samples: int, count: int) -> int:
    return min(4 * samples // count, _MAX_STEPS)


@compile_routine
def _run_forward_pass(samples: int, scratch: _Scratch) -> float:
    """Compute each state's probability given the preceding points. Return the log-likelihood of one turn."""
    forward = scratch.forward
    count, band = scratch.likelihoods.shape
    step_count = _count_steps(samples, count)
    warm_up = count // _WARM_UP
    for state in range(0, band, LANES):
        store(forward, (count - warm_up - 1, _PADDING + state), fill_like(load(forward, (0, 0), LANES), 1))
    row_sum = np.float32(band)
    log_likelihood = 0.0
    product = 1.0
    for unwrapped_index in range(-warm_up, count):
        i = unwrapped_index & (count - 1)
        previous = (i - 1) & (count - 1)
        start = _PADDING + _get_band_shift(scratch.band_starts, i, samples)
        # A row is normalised by the previous row's sum, which avoids a dependency on its own sum.
        factor = np.float32(_ROW_SUM) / row_sum
        sums = fill_like(load(forward, (0, 0), LANES), 0)
        for state in range(0, band, LANES):
            even = odd = fill_like(sums, 0)
            for step in range(0, step_count, 2):
                offset = start + state - step
                even += load(forward, (previous, offset), LANES) * scratch.step_weights[i, step]
                odd += load(forward, (previous, offset - 1), LANES) * scratch.step_weights[i, step + 1]
            values = (even + odd) * factor * load(scratch.likelihoods, (i, state), LANES) + _FLOOR
            store(forward, (i, _PADDING + state), values)
            sums += values
        row_sum = reduce_sum(sums)
        if unwrapped_index >= 0:
            product *= row_sum * (1 / _ROW_SUM)
            if i & 7 == 7:
                log_likelihood += math.log(product)
                product = 1.0
    return log_likelihood


@compile_routine
def _run_backward_pass(samples: int, scratch: _Scratch, path: np.ndarray) -> None:
    """Compute the backward probabilities, and write each point's posterior mean position to `path`."""
    backward = scratch.backward
    count, band = scratch.likelihoods.shape
    step_count = _count_steps(samples, count)
    last = count + count // _WARM_UP - 1
    for state in range(0, band, LANES):
        store(backward, ((last + 1) & 1, _PADDING + state), fill_like(load(backward, (0, 0), LANES), 1))
    row_sum = np.float32(band)
    for unwrapped_index in range(last, -1, -1):
        i = unwrapped_index & (count - 1)
        following = (i + 1) & (count - 1)
        start = _PADDING - _get_band_shift(scratch.band_starts, following, samples)
        factor = np.float32(_ROW_SUM) / row_sum
        sums = mass = moment = fill_like(load(backward, (0, 0), LANES), 0)
        for state in range(0, band, LANES):
            even = odd = fill_like(sums, 0)
            for step in range(0, step_count, 2):
                offset = start + state + step
                even += load(backward, (following & 1, offset), LANES) * scratch.step_weights[following, step]
                odd += (
                    load(backward, (following & 1, offset + 1), LANES)
                    * scratch.step_weights[following, step + 1]
                )
            beta = (even + odd) * factor + _FLOOR
            values = beta * load(scratch.likelihoods, (i, state), LANES) + _FLOOR
            store(backward, (i & 1, _PADDING + state), values)
            sums += values
            posterior = beta * load(scratch.forward, (i, _PADDING + state), LANES)
            mass += posterior
            moment += posterior * load(scratch.indices, state, LANES)
        row_sum = reduce_sum(sums)
        if unwrapped_index < count:
            path[i] = (scratch.band_starts[i] + np.float64(reduce_sum(moment) / reduce_sum(mass))) / samples


@compile_routine
def _restore_order(path: np.ndarray) -> None:
    """Make `path` strictly increasing. The passes are not exactly cyclic, so one step may be negative."""
    count = len(path)
    min_step = 0.02 / count
    for iteration in range(2):
        for i in range(1 - iteration, count):
            path[i] = max(path[i], (path[i - 1] if i else path[count - 1] - 1) + min_step)
    excess = path[count - 1] + min_step - 1 - path[0]
    if excess > 0:
        for i in range(count):
            path[i] = path[0] + (path[i] - path[0]) * ((1 - min_step) / (1 - min_step + excess))
