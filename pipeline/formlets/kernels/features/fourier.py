"""Fourier series of outlines: elliptic Fourier descriptors, symmetry and roughness."""

import math

import numpy as np

from formlets.kernels.elementary import cos_turns, sin_turns
from formlets.kernels.features.sampling import POINTS
from formlets.kernels.geometry.arc_length import refine_starts
from formlets.kernels.geometry.normalisation import to_canonical_order
from formlets.kernels.geometry.rings import Rings, wrap_index
from formlets.kernels.jit import compile_inline, compile_kernel, compile_routine
from formlets.kernels.simd import fill_like, load, reduce_sum, store

_SMOOTH_HARMONICS = 10
_COARSE_POINTS = 128
_LANES = 8
_JUMP_X, _JUMP_Y, _POSITION, _COSINE, _SINE, _REAL, _IMAGINARY = range(7)


def compute_fourier_terms(rings: Rings, harmonics: int) -> np.ndarray:
    """Return the exact Fourier terms of counter-clockwise polygons, by arc length.

    The shape is (rings, 2, harmonics): the coefficients of exp(ikt), then those of exp(−ikt).
    """
    rings = to_canonical_order(rings)
    terms = np.empty((len(rings), 2, harmonics), complex)
    work = np.empty((7, rings.counts.max(initial=0) + _LANES))
    _compute_fourier_terms(rings.xy, rings.offsets, rings.compute_lengths(), work, terms)
    return terms


def compute_elliptic_descriptors(terms: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Return Kuhl and Giardina's a, b, c and d of each harmonic, of shape (rings, harmonics, 4).

    Each outline is rotated back by its angle, and scaled so that its first ellipse has a semi-major axis of
    1. It then starts where the circle of its first term crosses the positive x axis. Unlike the end of the
    ellipse's axis, that start point is well defined on a circular outline too.
    """
    first = terms[:, :, :1]
    terms = terms * np.exp(-1j * angles)[:, None, None] / np.abs(first).sum(axis=1, keepdims=True)
    shifts = np.exp(-1j * np.angle(terms[:, 0, :1]) * np.arange(1, terms.shape[2] + 1))
    forward = terms[:, 0] * shifts
    backward = terms[:, 1] * shifts.conj()
    cosines = forward + backward
    sines = 1j * (forward - backward)
    return np.stack([cosines.real, sines.real, cosines.imag, sines.imag], axis=-1)


def compute_symmetry_and_smoothness(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the symmetry and the smoothness of each standard curve.

    Symmetry is 1 minus the Procrustes distance from a curve to its mirror image, at the best start point.
    Smoothness is the length of the curve's first ten harmonics, divided by the length of the curve.
    """
    z = curves[:, 0] + 1j * curves[:, 1].astype(float)
    harmonics = np.rint(np.fft.fftfreq(_COARSE_POINTS) * _COARSE_POINTS).astype(int)
    spectra = np.fft.fft(z, norm="forward").take(harmonics, axis=1)
    # A mirror image with reversed direction has the conjugate spectrum.
    products = spectra**2
    starts = np.abs(np.fft.ifft(products)).argmax(axis=1) / _COARSE_POINTS
    matches = np.empty(len(z), complex)
    refine_starts(products, np.zeros(len(z), bool), starts, matches)
    similarity = np.minimum(np.abs(matches) / np.abs(products).sum(axis=1), 1)

    velocities = np.fft.ifft(spectra * harmonics * (np.abs(harmonics) <= _SMOOTH_HARMONICS), norm="forward")
    length = np.abs(z - np.roll(z, 1, axis=1)).sum(axis=1) / np.sinc(1 / POINTS)
    return 1 - np.sqrt(1 - similarity**2), math.tau * np.abs(velocities).mean(axis=1) / length


@compile_kernel
def _compute_fourier_terms(
    xy: np.ndarray, offsets: np.ndarray, lengths: np.ndarray, work: np.ndarray, out: np.ndarray
) -> None:
    """Sum over the tangent jumps, since a polygon's second derivative is an impulse at each vertex."""
    for index in range(len(out)):
        ring = xy[offsets[index] : offsets[index + 1]]
        count = _compute_tangent_jumps(ring, lengths[index], work)
        for start in range(0, count, _LANES):
            position = load(work, (_POSITION, start), _LANES)
            store(work, (_COSINE, start), cos_turns(position))
            store(work, (_SINE, start), sin_turns(position))
        for harmonic in range(out.shape[2]):
            cosine, sine = _advance_harmonic(work, count)
            scale = -lengths[index] / (math.tau * (harmonic + 1)) ** 2
            out[index, 0, harmonic] = scale * (cosine - 1j * sine)
            out[index, 1, harmonic] = scale * (cosine + 1j * sine)


@compile_routine
def _compute_tangent_jumps(ring: np.ndarray, length: float, work: np.ndarray) -> int:
    """Store each vertex's tangent jump and position in `work`. Return the count, padded to `_LANES`."""
    count = -(-(len(ring) + 1) // _LANES) * _LANES
    position = 0.0
    previous = 0j
    for vertex in range(count):
        edge = 0j
        if vertex < len(ring):
            end = wrap_index(vertex + 1, len(ring))
            edge = complex(ring[end, 0] - ring[vertex, 0], ring[end, 1] - ring[vertex, 1])
        step = math.sqrt(edge.real**2 + edge.imag**2)
        direction = edge * (1 / step) if step > 0 else 0j
        work[_JUMP_X, vertex] = direction.real - previous.real
        work[_JUMP_Y, vertex] = direction.imag - previous.imag
        work[_POSITION, vertex] = position / length
        work[_REAL, vertex] = 1
        work[_IMAGINARY, vertex] = 0
        previous = direction
        position += step
    return count


@compile_inline
def _advance_harmonic(work: np.ndarray, count: int) -> tuple[complex, complex]:
    """Advance each vertex's phase by one harmonic. Return the cosine and sine sums of the tangent jumps."""
    x_cos = y_cos = x_sin = y_sin = fill_like(load(work, (0, 0), _LANES), 0.0)
    for start in range(0, count, _LANES):
        real = load(work, (_REAL, start), _LANES)
        imaginary = load(work, (_IMAGINARY, start), _LANES)
        cosine = real * load(work, (_COSINE, start), _LANES) - imaginary * load(work, (_SINE, start), _LANES)
        sine = real * load(work, (_SINE, start), _LANES) + imaginary * load(work, (_COSINE, start), _LANES)
        store(work, (_REAL, start), cosine)
        store(work, (_IMAGINARY, start), sine)
        x_cos = x_cos + load(work, (_JUMP_X, start), _LANES) * cosine
        y_cos = y_cos + load(work, (_JUMP_Y, start), _LANES) * cosine
        x_sin = x_sin + load(work, (_JUMP_X, start), _LANES) * sine
        y_sin = y_sin + load(work, (_JUMP_Y, start), _LANES) * sine
    return complex(reduce_sum(x_cos), reduce_sum(y_cos)), complex(reduce_sum(x_sin), reduce_sum(y_sin))
