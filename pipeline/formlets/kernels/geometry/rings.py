"""A ragged array of closed rings, and arc-length resampling."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from formlets.kernels.jit import compile_inline, compile_kernel
from formlets.kernels.linalg import as_kernel_array


@dataclass(frozen=True)
class Rings:
    """Ring i is ``xy[offsets[i]:offsets[i + 1]]``. Its first point is not repeated at the end."""

    xy: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_arrays(cls, rings: Sequence[np.ndarray]) -> Rings:
        """Pack arrays of shape (points, 2)."""
        xy = np.concatenate(rings, dtype=float) if len(rings) else np.empty((0, 2))
        return cls.from_counts(xy, [len(ring) for ring in rings])

    @classmethod
    def from_counts(cls, xy: np.ndarray, counts: Sequence[int] | np.ndarray) -> Rings:
        """Split `xy` into consecutive rings of `counts` points."""
        return cls(as_kernel_array(xy, float), compute_offsets(counts))

    @classmethod
    def from_stack(cls, xy: np.ndarray) -> Rings:
        """Make rings from an array of shape (rings, points, 2)."""
        return cls.from_counts(xy.reshape(-1, 2), np.full(len(xy), xy.shape[1]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, i: int) -> np.ndarray:
        return self.xy[self.offsets[i] : self.offsets[i + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[i] for i in range(len(self)))

    @property
    def counts(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def take(self, rows: np.ndarray) -> Rings:
        """Return the rings with the indices `rows`."""
        if len(rows) < 64:
            return Rings.from_arrays([self[i] for i in rows])
        counts = self.counts[rows]
        return Rings.from_counts(self.xy.take(concatenate_ranges(self.offsets[rows], counts), axis=0), counts)

    def slice_rings(self, start: int, stop: int) -> Rings:
        """Return the rings from `start` up to `stop`, without a copy."""
        offsets = self.offsets[start : stop + 1]
        return Rings(self.xy[offsets[0] : offsets[-1]], offsets - offsets[0])

    def translate(self, translations: np.ndarray) -> Rings:
        """Return each ring translated by its row of `translations`."""
        return Rings(self.xy + np.repeat(translations, self.counts, axis=0), self.offsets)

    def scale(self, factors: np.ndarray) -> Rings:
        """Return each ring multiplied by its row of `factors`."""
        return Rings(self.xy * np.repeat(factors, self.counts, axis=0), self.offsets)

    def compute_bounds(self) -> np.ndarray:
        """Return (min_x, min_y, max_x, max_y) for each ring. No ring may be empty."""
        bounds = np.empty((len(self), 4))
        _compute_bounds(self.xy, self.offsets, bounds)
        return bounds

    def compute_lengths(self) -> np.ndarray:
        """Return the length of each ring, with its closing edge."""
        lengths = np.empty(len(self))
        _compute_lengths(self.xy, self.offsets, lengths)
        return lengths

    def resample(self, points: int, phase: float = 0.0) -> np.ndarray:
        """Return equally spaced points, of shape (rings, points, 2), from `phase` steps past the start."""
        out = np.empty((len(self), points, 2))
        _resample_rings(self.xy, self.offsets, float(phase), out)
        return out


def compute_offsets(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the start offsets of consecutive runs of length `counts`, followed by the total."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(np.asarray(counts, np.int64), out=offsets[1:])
    return offsets


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of ``range(start, start + count)`` for each start and count."""
    shifts = np.repeat(starts - np.cumsum(counts) + counts, counts)
    return np.arange(len(shifts)) + shifts


def as_xy(z: np.ndarray) -> np.ndarray:
    """Return complex points as pairs of x and y."""
    return np.stack([z.real, z.imag], axis=-1)


def compute_signed_area(z: np.ndarray) -> float:
    """Return the area of a ring of complex points, which is negative if they run clockwise."""
    centred = z - z[:1].sum()
    return float(np.vdot(centred, np.roll(centred, -1)).imag / 2)


def strip_nan_padding(stack: np.ndarray, padded: bool = True) -> Rings:
    """Convert the rows of `stack` to rings. If `padded`, drop their trailing NaN points."""
    xy = as_xy(stack) if stack.dtype.kind == "c" else stack
    xy = np.ascontiguousarray(np.ma.filled(xy.astype(float, copy=False), np.nan))
    if not (padded and np.isnan(xy[:, -1:]).any()):
        return Rings.from_stack(xy)
    point_mask = ~np.logical_and.accumulate(np.isnan(xy).all(axis=2)[:, ::-1], axis=1)[:, ::-1]
    point_mask[~point_mask.any(axis=1)] = True
    return Rings.from_counts(xy[point_mask], point_mask.sum(axis=1))


def pad_with_nan(values: np.ndarray, length: int) -> np.ndarray:
    """Pad the second axis with NaN to at least `length`."""
    if values.shape[1] >= length:
        return values
    padding = np.full((len(values), length - values.shape[1], *values.shape[2:]), np.nan)
    return np.concatenate([values, padding], axis=1)


def make_subsample_slice(count: int, max_count: int) -> slice:
    """Return a slice that selects at most `max_count` evenly spaced items out of `count`."""
    return slice(None, None, max(math.ceil(count / max_count), 1))


def make_ellipse(centre: np.ndarray, radii: np.ndarray | float) -> np.ndarray:
    """Return an axis-aligned ellipse as a ring, whose area is within 0.01% of the exact area."""
    angles = np.linspace(0, 2 * math.pi, 256, endpoint=False)
    return centre + radii * np.c_[np.cos(angles), np.sin(angles)]


@compile_inline
def wrap_index(i: int, m: int) -> int:
    """Return i modulo m, for −m ≤ i < 2m, without a division."""
    return i - m if i >= m else i + m if i < 0 else i


@compile_inline
def compute_ring_length(xy: np.ndarray, first: int, end: int) -> float:
    """Return the length of the ring ``xy[first:end]``, for kernels."""
    length = 0.0
    for a in range(first, end):
        b = a + 1 if a + 1 < end else first
        length += math.sqrt((xy[b, 0] - xy[a, 0]) ** 2 + (xy[b, 1] - xy[a, 1]) ** 2)
    return length


@compile_kernel
def _compute_bounds(xy: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    for ring in range(len(out)):
        for axis in range(2):
            low = np.inf
            high = -np.inf
            for point in range(offsets[ring], offsets[ring + 1]):
                low = min(low, xy[point, axis])
                high = max(high, xy[point, axis])
            out[ring, axis] = low
            out[ring, 2 + axis] = high


@compile_kernel
def _compute_lengths(xy: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    for ring in range(len(out)):
        out[ring] = compute_ring_length(xy, offsets[ring], offsets[ring + 1])


@compile_inline
def resample_ring(xy: np.ndarray, first: int, end: int, length: float, phase: float, out: np.ndarray) -> None:
    """Fill `out` with points at equal arc length along the ring ``xy[first:end]``, for kernels."""
    points = len(out)
    sample = 0
    arc_length = 0.0
    spacing = length / points
    for a in range(first, end):
        b = a + 1 if a + 1 < end else first
        dx = xy[b, 0] - xy[a, 0]
        dy = xy[b, 1] - xy[a, 1]
        edge_length = math.sqrt(dx**2 + dy**2)
        while sample < points and (b == first or (sample + phase) * spacing < arc_length + edge_length):
            fraction = ((sample + phase) * spacing - arc_length) / edge_length if edge_length > 0 else 0.0
            out[sample, 0] = xy[a, 0] + fraction * dx
            out[sample, 1] = xy[a, 1] + fraction * dy
            sample += 1
        arc_length += edge_length


@compile_kernel
def _resample_rings(xy: np.ndarray, offsets: np.ndarray, phase: float, out: np.ndarray) -> None:
    for ring in range(len(out)):
        first = offsets[ring]
        end = offsets[ring + 1]
        resample_ring(xy, first, end, compute_ring_length(xy, first, end), phase, out[ring])
