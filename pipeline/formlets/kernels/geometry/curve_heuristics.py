"""Heuristics that classify a point sequence as a closed outline, an open curve or unordered points."""

import numpy as np

from formlets.kernels.geometry.rings import Rings
from formlets.kernels.geometry.simplicity_precheck import compute_roundness_if_simple
from formlets.kernels.linalg import as_kernel_array


def _compute_edge_vectors(xy: np.ndarray) -> np.ndarray:
    """Return the edges as complex numbers, ending with the closing edge."""
    z = xy @ [1, 1j]
    return np.diff(z, append=z[:1])


def is_closed_curve(xy: np.ndarray) -> bool:
    """Return whether the closing edge is zero, or at most about the median edge length."""
    lengths = np.abs(_compute_edge_vectors(xy))
    if len(xy) < 8:
        return len(xy) > 3 and bool(lengths[-1] == 0)
    return bool(lengths[-1] <= 1.01 * np.median(lengths[:-1]))


def is_open(xy: np.ndarray) -> bool:
    """Return whether the closing edge is over 3 times as long as every other edge."""
    with np.errstate(invalid="ignore"):
        lengths = np.abs(_compute_edge_vectors(xy))
    return len(xy) > 1 and bool(lengths[-1] > 3 * np.fmax.reduce(lengths[:-1]))


def is_ordered_contour(xy: np.ndarray) -> bool:
    """Return whether the points follow a closed curve in short steps with few direction reversals."""
    steps = _compute_edge_vectors(xy)
    is_reversal = (steps * np.roll(steps, 1).conj()).real < 0
    return bool(np.abs(steps).max() < 0.1 * np.abs(steps).sum() and is_reversal.mean() < 0.2)


def has_sharp_reversal(xy: np.ndarray) -> bool:
    """Return whether the edge lengths are very uneven and some turn exceeds 165 degrees."""
    steps = _compute_edge_vectors(xy)
    is_uneven = np.abs(steps).max() > 5 * np.median(np.abs(steps))
    return bool(is_uneven and np.abs(np.angle(steps * np.roll(steps, 1).conj())).max() > np.radians(165))


def is_sorted_by_axis(xy: np.ndarray) -> bool:
    """Return whether there are at least 12 points, sorted by x or by y like the pixels of an image."""
    steps = np.diff(xy, axis=0)
    return len(xy) >= 12 and bool(((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)).any())


def count_crossings(xy: np.ndarray, edges: np.ndarray | slice = slice(None)) -> int:
    """Count the pairs of `edges` that cross properly. Touching, as in pixel contours, does not count."""
    starts = (xy @ [1, 1j])[edges]
    steps = _compute_edge_vectors(xy)[edges, None]
    sides = [(steps.conj() * (ends - starts[:, None])).imag for ends in (starts, starts + steps[:, 0])]
    tolerance = 1e-9 * np.abs(steps) ** 2
    straddles = (np.minimum(*sides) < -tolerance) & (np.maximum(*sides) > tolerance)
    return int((straddles & straddles.T).sum()) // 2


def are_separate_outlines(xy: np.ndarray, starts: np.ndarray) -> bool:
    """Return whether the runs that begin at `starts` are separate outlines, not segments of one."""
    runs = Rings(as_kernel_array(xy, float), np.append(starts, len(xy)))
    if len(runs) > 1:
        lengths = np.abs(_compute_edge_vectors(xy))
        is_continuous = lengths[starts - 1].max() <= np.delete(lengths, starts - 1).max(initial=0)
        if is_continuous and compute_roundness_if_simple(Rings(runs.xy, runs.offsets[[0, -1]]))[0] > 0:
            return False
    return bool(np.mean([len(run) >= 3 and not is_open(run) for run in runs]) >= 0.8)
