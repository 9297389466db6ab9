"""Describe each point of a closed curve by its position, tangent and multi-scale turning angles.

A *profile* is a float32 array of shape (channels, samples), equally spaced in arc length. A *guide* is a
profile whose points need not be equally spaced, with an extra channel for their steps. A *path* gives the
position on a profile, in turns, of each point of a guide. It increases by less than one turn in total.
"""

import math

import numpy as np

from formlets.kernels.jit import compile_inline, compile_kernel, compile_routine
from formlets.kernels.simd import LANES, Vector, load, maximum, select_less, sqrt, store

X, Y, TANGENT_X, TANGENT_Y, FIRST_TURNING = range(5)
TURNING_SCALES = (128, 64, 32, 16, 8)
"""Turning channel i compares the chords that span 1 / TURNING_SCALES[i] of the curve on each side."""
CHANNELS = FIRST_TURNING + len(TURNING_SCALES)
STEP = CHANNELS
"""A guide's last channel: the arc length from its previous point, in turns."""
_SMOOTHING_SCALE = 256


def compute_profiles(z: np.ndarray) -> np.ndarray:
    """Return the profiles of rows of equally spaced complex points, centred and scaled to unit RMS radius.

    The number of points must be a multiple of 256.
    """
    samples = z.shape[1]
    profiles = np.empty((len(z), CHANNELS, samples), np.float32)
    _compute_profiles(np.ascontiguousarray(z), np.empty((4, 2 * samples), np.float32), profiles)
    return profiles


@compile_inline
def _compute_unit_chord(curve: np.ndarray, start: int, end: int) -> tuple[Vector, Vector]:
    dx = load(curve, (2 + X, end), LANES) - load(curve, (2 + X, start), LANES)
    dy = load(curve, (2 + Y, end), LANES) - load(curve, (2 + Y, start), LANES)
    inverse_length = 1 / sqrt(dx * dx + dy * dy + 1e-20)
    return dx * inverse_length, dy * inverse_length


@compile_kernel
def _compute_profiles(z: np.ndarray, curve: np.ndarray, profiles: np.ndarray) -> None:
    """Fill `profiles`. The scratch `curve` holds x, y and smoothed x, y, padded by half a turn each way."""
    samples = z.shape[1]
    half = samples // 2
    for row in range(len(z)):
        centre = 0j
        for i in range(samples):
            centre += z[row, i]
        centre /= samples
        squares = 0.0
        for i in range(samples):
            squares += (z[row, i].real - centre.real) ** 2 + (z[row, i].imag - centre.imag) ** 2
        factor = math.sqrt(samples / squares)
        for i in range(samples):
            wrapped_index = i + half + samples if i < half else i - half
            curve[X, half + i] = curve[X, wrapped_index] = (z[row, i].real - centre.real) * factor
            curve[Y, half + i] = curve[Y, wrapped_index] = (z[row, i].imag - centre.imag) * factor
        radius = samples // _SMOOTHING_SCALE
        for axis in range(2):
            for i in range(half // 2, samples + half + half // 2, LANES):
                smoothed = load(curve, (axis, i), LANES)
                for offset in range(1, radius + 1):
                    pair_sum = load(curve, (axis, i - offset), LANES) + load(curve, (axis, i + offset), LANES)
                    smoothed += pair_sum * (1 - offset / (radius + 1))
                store(curve, (2 + axis, i), smoothed * (1 / (radius + 1)))

        for i in range(0, samples, LANES):
            index = half + i
            store(profiles, (row, X, i), load(curve, (X, index), LANES))
            store(profiles, (row, Y, i), load(curve, (Y, index), LANES))
            span = samples // TURNING_SCALES[0]
            tangent_x, tangent_y = _compute_unit_chord(curve, index - span, index + span)
            store(profiles, (row, TANGENT_X, i), tangent_x)
            store(profiles, (row, TANGENT_Y, i), tangent_y)
            for scale in range(len(TURNING_SCALES)):
                span = samples // TURNING_SCALES[scale]
                ax, ay = _compute_unit_chord(curve, index - span, index)
                bx, by = _compute_unit_chord(curve, index, index + span)
                # The signed size is 2 sin(angle / 2), which needs no arctangent.
                size = sqrt(maximum((bx - ax) * (bx - ax) + (by - ay) * (by - ay), 1e-20))
                store(profiles, (row, FIRST_TURNING + scale, i), select_less(ax * by, ay * bx, -size, size))


def mirror_profiles(profiles: np.ndarray) -> np.ndarray:
    """Return the profiles of the curves with x negated, traversed counter-clockwise from the same point."""
    mirrored = np.concatenate([profiles[..., :1], profiles[..., :0:-1]], axis=-1)
    mirrored[:, [X, TANGENT_Y]] *= -1
    return mirrored


def rotate_guides(guides: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Return guides or profiles, each rotated about the origin by its angle."""
    rotations = np.exp(1j * angles)[:, None, None]
    vectors = (guides[:, [X, TANGENT_X]] + 1j * guides[:, [Y, TANGENT_Y]]) * rotations
    result = guides.copy()
    result[:, [X, TANGENT_X]] = vectors.real
    result[:, [Y, TANGENT_Y]] = vectors.imag
    return result


def sample_guides(
    profiles: np.ndarray, paths: np.ndarray, frames: np.ndarray | None = None, rows: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Sample `profiles` along `paths`, and superimpose the results on `frames`: one guide, or one per path.

    Path i lies on the profile ``rows[i]``. Returns the guides, and the angle by which each was rotated.
    """
    rows = np.arange(len(paths)) if rows is None else rows
    guides = np.empty((len(paths), CHANNELS + 1, paths.shape[1]), np.float32)
    angles = np.zeros(len(paths))
    frames = guides[:0] if frames is None else np.ascontiguousarray(frames).reshape(-1, *frames.shape[-2:])
    _sample_guides(profiles, rows, np.ascontiguousarray(paths), frames, guides, angles)
    return guides, angles


@compile_inline
def locate_sample(position: float, samples: int) -> tuple[int, int, np.float32]:
    """Return the sample indices before and after `position` (in turns), and the fraction between them."""
    sample_position = position * samples
    before = math.floor(sample_position)
    return before & (samples - 1), (before + 1) & (samples - 1), np.float32(sample_position - before)


@compile_routine
def fit_similarity(source: np.ndarray, target: np.ndarray) -> tuple[complex, float, complex, complex]:
    """Return the rotation and the scale factor from the source to the target, and the centres of both."""
    count = source.shape[1]
    source_centre = target_centre = product = 0j
    source_squares = target_squares = 0.0
    for i in range(count):
        a = complex(source[X, i], source[Y, i])
        b = complex(target[X, i], target[Y, i])
        source_centre += a
        target_centre += b
        product += b * a.conjugate()
        source_squares += a.real**2 + a.imag**2
        target_squares += b.real**2 + b.imag**2
    source_centre *= 1 / count
    target_centre *= 1 / count
    product -= count * target_centre * source_centre.conjugate()
    source_squares -= count * (source_centre.real**2 + source_centre.imag**2)
    target_squares -= count * (target_centre.real**2 + target_centre.imag**2)
    size = math.sqrt(product.real**2 + product.imag**2)
    rotation = product * (1 / size) if size > 0 else 1 + 0j
    return rotation, math.sqrt(target_squares / source_squares), source_centre, target_centre


@compile_inline
def transform_channels(
    guide: np.ndarray, rotation: complex, scale: float, shift: complex, out: np.ndarray
) -> None:
    """Write a guide's similarity-transformed positions and rotated tangents to `out`."""
    for i in range(0, guide.shape[1], LANES):
        for first in (X, TANGENT_X):
            factor = rotation * (scale if first == X else 1.0)
            offset = shift if first == X else 0j
            x = load(guide, (first, i), LANES)
            y = load(guide, (first + 1, i), LANES)
            store(out, (first, i), x * factor.real - y * factor.imag + offset.real)
            store(out, (first + 1, i), x * factor.imag + y * factor.real + offset.imag)


@compile_kernel
def _sample_guides(
    profiles: np.ndarray,
    rows: np.ndarray,
    paths: np.ndarray,
    frames: np.ndarray,
    guides: np.ndarray,
    angles: np.ndarray,
) -> None:
    count = paths.shape[1]
    for index in range(len(paths)):
        profile = profiles[rows[index]]
        guide = guides[index]
        for i in range(count):
            before, after, fraction = locate_sample(paths[index, i], profile.shape[1])
            for channel in range(CHANNELS):
                value = profile[channel, before]
                guide[channel, i] = value + fraction * (profile[channel, after] - value)
            previous = paths[index, i - 1] if i else paths[index, count - 1] - 1
            guide[STEP, i] = paths[index, i] - previous
        if len(frames):
            rotation, scale, centre, frame_centre = fit_similarity(guide, frames[min(index, len(frames) - 1)])
            transform_channels(guide, rotation, scale, frame_centre - rotation * scale * centre, guide)
            angles[index] = math.atan2(rotation.imag, rotation.real)
