"""Outline profiles for the elastic matcher, and the settings of its coarse and fine levels.

The guides in a stored model depend on these settings, so changing one changes that model's projections.
"""

import functools
from dataclasses import dataclass

import numpy as np
from scipy import fft

from formlets.alignment.arcs import Arcs
from formlets.kernels.elastic.forward_backward import MatchLevel
from formlets.kernels.elastic.profiles import FIRST_TURNING, STEP, X, Y, compute_profiles, mirror_profiles

FINE_SAMPLES = 512
FINE_POINTS = 128
COARSE_SAMPLES = 128
COARSE_POINTS = 64
# The coarse level selects the start point, so it weights the global layout most. The fine level locates
# corners and tips, so it weights the finest turning angles most.
COARSE = MatchLevel(np.array([3, 3, 0.7, 0.7, 0, 1.2, 1.2, 1.2, 1.2], np.float32), 32, 1.2, 2.0)
FINE = MatchLevel(np.array([1, 1, 1.4, 1.4, 2.5, 1.2, 0.5, 0.25, 0.125], np.float32), 96, 4.0, 1.2)
_HARMONIC_BANDS = (0, 1, 2, 3, 4, 5, 6, 8, 11, 15, 21, 32)


@dataclass(frozen=True)
class Curves:
    """Profiles of a batch of outlines.

    Each profile begins at the outline's farthest vertex, so results do not depend on the input's first
    vertex. `starts` holds that position, in turns. `mirrored` marks the profiles of mirror images.
    """

    fine: np.ndarray
    starts: np.ndarray
    mirrored: np.ndarray

    @classmethod
    def from_arcs(cls, arcs: Arcs, samples: int = FINE_SAMPLES) -> Curves:
        starts = arcs.find_farthest_positions()
        profiles = compute_profiles(arcs.interpolate(starts[:, None] + make_uniform_positions(samples)))
        return cls(profiles, starts, np.zeros(len(starts), bool))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: np.ndarray | slice) -> Curves:
        return Curves(self.fine[rows], self.starts[rows], self.mirrored[rows])

    @functools.cached_property
    def coarse(self) -> np.ndarray:
        return np.ascontiguousarray(self.fine[..., :: self.fine.shape[2] // COARSE_SAMPLES])

    @functools.cached_property
    def mirrored_coarse(self) -> np.ndarray:
        return mirror_profiles(self.coarse)

    @functools.cached_property
    def descriptors(self) -> np.ndarray:
        """Banded spectra of the radius and turning angles, invariant to pose, start point and mirroring."""
        radius = np.hypot(self.coarse[:, X], self.coarse[:, Y])
        signals = np.concatenate([2 * radius[:, None], self.coarse[:, FIRST_TURNING:]], axis=1)
        spectra = fft.rfft(signals, norm="forward")
        power = np.add.reduceat(spectra.real**2 + spectra.imag**2, _HARMONIC_BANDS, axis=2)
        return np.sqrt(np.sqrt(power)).reshape(len(self), -1)

    def with_mirrored(self, mask: np.ndarray | bool = True) -> Curves:
        """Return the curves with those selected by `mask` mirrored."""
        mask = np.broadcast_to(mask, len(self))
        if not mask.any():
            return self
        fine = self.fine.copy()
        fine[mask] = mirror_profiles(fine[mask])
        return Curves(fine, np.where(mask, -self.starts, self.starts), self.mirrored ^ mask)


def make_uniform_positions(count: int) -> np.ndarray:
    """Return `count` equally spaced positions in [0, 1), in turns."""
    return np.arange(count) / count


def interpolate_paths(paths: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolate `paths` at guide `positions`, in turns: one row for all paths, or one row per path."""
    count = paths.shape[1]
    lower_indices = np.floor(positions * count).astype(int)
    turns, index = np.divmod(np.atleast_2d(lower_indices), count)
    closed = np.concatenate([paths, paths[:, :1] + 1], axis=1)
    if positions.ndim == 1:
        low = closed[:, index[0]]
        high = closed[:, index[0] + 1]
    else:
        low = np.take_along_axis(closed, index, axis=1)
        high = np.take_along_axis(closed, index + 1, axis=1)
    return turns + low + (positions * count - lower_indices) * (high - low)


def resample_paths(paths: np.ndarray, count: int) -> np.ndarray:
    """Return `paths` at `count` equally spaced guide positions."""
    return interpolate_paths(paths, make_uniform_positions(count))


def subsample_guides(guides: np.ndarray) -> np.ndarray:
    """Return `guides` subsampled to `COARSE_POINTS` points."""
    stride = guides.shape[2] // COARSE_POINTS
    coarse = guides[..., ::stride].copy()
    steps = np.roll(guides[:, STEP], stride - 1, axis=1)
    coarse[:, STEP] = steps.reshape(len(guides), COARSE_POINTS, stride).sum(axis=2)
    return coarse


def select_min_cost(rows: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Return the index of each row's minimum-cost candidate. The lowest index wins ties."""
    order = np.lexsort((costs, rows))
    return order[np.flatnonzero(np.diff(rows[order], prepend=-1))]
