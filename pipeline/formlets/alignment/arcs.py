"""Outlines as functions of arc length, and their correspondence by equal steps."""

import numpy as np
from scipy import fft, ndimage

from formlets.kernels.geometry.arc_length import (
    find_farthest_positions,
    find_nearest_positions,
    interpolate_points,
    refine_starts,
)
from formlets.kernels.geometry.rings import Rings

_BATCH_SIZE = 64
_OVERSAMPLING = 4
_ROUNDNESS_TOLERANCE = 1e-3


class Arcs:
    """Rings as counter-clockwise complex functions of arc length, in turns."""

    def __init__(self, rings: Rings, mirrored: np.ndarray) -> None:
        self._rings = rings
        self._mirrored = mirrored

    def interpolate(self, t: np.ndarray) -> np.ndarray:
        """Return each ring's points at `t`, which has one row per ring or one row for all rings."""
        return interpolate_points(self._rings, t, self._mirrored)

    def find_farthest_positions(self) -> np.ndarray:
        """Return each ring's position farthest from its centre, invariant to pose, start and direction."""
        return find_farthest_positions(self._rings, self._mirrored)

    def find_nearest_positions(self, points: np.ndarray) -> np.ndarray:
        """Return the position on each ring that is nearest to each complex point in its row of `points`."""
        return find_nearest_positions(self._rings, points, self._mirrored)

    def compute_spectra(self, point_count: int) -> np.ndarray:
        """Return `point_count` Fourier coefficients of each ring, in FFT order, with the DC term set to 0."""
        t = np.arange(_OVERSAMPLING * point_count) / (_OVERSAMPLING * point_count)
        spectra = np.empty((len(self._rings), point_count), complex)
        harmonics = compute_harmonic_numbers(point_count)
        # Batching keeps the oversampled points in the CPU cache.
        for start in range(0, len(spectra), _BATCH_SIZE):
            rows = slice(start, start + _BATCH_SIZE)
            dense = interpolate_points(self._rings.slice_rings(start, rows.stop), t, self._mirrored[rows])
            spectra[rows] = fft.fft(dense, norm="forward", overwrite_x=True)[:, harmonics]
        spectra[:, 0] = 0
        return spectra


def compute_harmonic_numbers(point_count: int) -> np.ndarray:
    return np.rint(fft.fftfreq(point_count) * point_count).astype(int)


def shift_starts(spectra: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the spectra of the same curves with their start points advanced by `starts` turns."""
    point_count = spectra.shape[1]
    phases = np.broadcast_to(np.exp(2j * np.pi * starts)[:, None], (len(starts), point_count // 2))
    powers = np.cumprod(phases, axis=1)
    return spectra * np.c_[np.ones(len(starts)), powers[:, : (point_count - 1) // 2], powers[:, ::-1].conj()]


def find_best_starts(
    spectra: np.ndarray, reference: np.ndarray, max_rotation: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each curve's best start point within `max_rotation`, and its correlation with `reference`."""
    products = spectra * reference.conj()
    point_count = len(reference)
    matches = fft.ifft(products, norm="forward")
    magnitudes = np.abs(matches)
    # A disc fits equally well at any angle, so it is not rotated.
    is_round = np.ptp(magnitudes, axis=1) < _ROUNDNESS_TOLERANCE * magnitudes.max(axis=1)
    has_fixed_rotation = is_round | (max_rotation == 0)
    if max_rotation < np.pi:
        magnitudes *= np.abs(np.angle(matches)) <= max_rotation
        has_fixed_rotation |= ~magnitudes.any(axis=1)
    starts = np.where(has_fixed_rotation[:, None], matches.real, magnitudes).argmax(axis=1) / point_count
    best_matches = np.empty(len(starts), complex)
    refine_starts(np.ascontiguousarray(products), has_fixed_rotation, starts, best_matches)
    return starts, best_matches


def slide_positions(arcs: Arcs, t: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return positions `t` moved along their curves towards `targets`, smoothly and preserving order."""
    point_count = t.shape[1]
    z = arcs.interpolate(t)
    chords = arcs.interpolate(t + 1 / point_count) - arcs.interpolate(t - 1 / point_count)
    tangents = chords * point_count / 2
    terms = ((targets - z) * tangents.conj()).real, np.abs(tangents) ** 2
    force, stiffness = (ndimage.gaussian_filter1d(term, point_count / 64, mode="wrap") for term in terms)
    t = t + np.clip(force / stiffness, -2 / point_count, 2 / point_count)
    gaps = np.maximum(np.diff(t, append=t[:, :1] + 1), 0.25 / point_count)
    fractions = gaps / gaps.sum(axis=1, keepdims=True)
    ordered = np.cumsum(fractions, axis=1) - fractions
    return ordered + (t - ordered).mean(axis=1, keepdims=True)
