"""The visible segments of an outline, and the gaps between them.

In a ring, NaN points are hidden points, so their count gives a gap's length. An infinite point marks a gap of
unknown length.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.interpolate import CubicSpline

from formlets.kernels.geometry.repair import MAX_COORDINATE, UnusableShapeError
from formlets.kernels.geometry.rings import compute_signed_area

OUTLINE_POINTS = 128
"""Number of equally spaced points to which completion resamples a whole outline."""
MIN_VISIBLE_FRACTION = 0.25
MIN_VISIBLE_POINTS = 5
_GAP = np.full((1, 2), np.inf)


def join_with_gaps(curves: Sequence[np.ndarray]) -> np.ndarray:
    """Return a ring in which each of `curves` is followed by a gap of unknown length."""
    return np.concatenate([part for curve in curves for part in (curve, _GAP)] or [_GAP])


def compute_arc_lengths(z: np.ndarray) -> np.ndarray:
    """Return the cumulative arc length at each point of an open complex curve."""
    return np.append(0, np.cumsum(np.abs(np.diff(z))))


def resample_curve(z: np.ndarray, count: int) -> np.ndarray:
    """Return `count` equally spaced points along an open curve, including both endpoints."""
    arc = compute_arc_lengths(z)
    return np.interp(np.linspace(0, arc[-1], count), arc, z)


@dataclass(frozen=True)
class Fragments:
    """A ring's visible segments in order, each followed by a gap. Lengths are arc lengths.

    Attributes
    ----------
    segments : list of complex ndarray
    arcs : list of ndarray
        The cumulative arc length at each point of each segment.
    gap_lengths : ndarray
    is_estimated : ndarray of bool
        Whether each gap's length is an estimate.
    """

    segments: list[np.ndarray]
    arcs: list[np.ndarray]
    gap_lengths: np.ndarray
    is_estimated: np.ndarray

    @classmethod
    def from_ring(cls, xy: np.ndarray) -> Fragments:
        """Return the fragments of a ring with gaps. Raise `UnusableShapeError` if it cannot be completed."""
        is_visible = np.isfinite(xy).all(axis=1)
        visible_count = is_visible.sum()
        if visible_count < MIN_VISIBLE_POINTS or np.abs(xy[is_visible]).max() > MAX_COORDINATE:
            raise UnusableShapeError(
                f"has {visible_count} visible points; at least {MIN_VISIBLE_POINTS} usable ones are needed."
            )
        first = np.flatnonzero(is_visible & ~np.roll(is_visible, 1))[0]
        bounds = np.flatnonzero(np.diff(np.roll(is_visible, -first))) + 1
        parts = np.split(np.roll(xy, -first, axis=0), bounds)
        visible, hidden = parts[::2], parts[1::2]
        segments = [(z := part @ [1, 1j])[np.append(True, z[1:] != z[:-1])] for part in visible]
        steps = [np.abs(np.diff(z)) for z in segments]
        if len(all_steps := np.concatenate(steps)) < 2:
            raise UnusableShapeError("has no visible segment, only isolated points.")
        # Chords cut corners, so for evenly spaced points the median step is more accurate than each chord.
        median_step = float(np.median(all_steps))
        if all_steps.max() < 1.05 * median_step:
            steps = [np.full(len(lengths), median_step) for lengths in steps]
        mean_step = np.concatenate(steps).mean()
        is_estimated = np.array([np.isinf(gap).any() for gap in hidden])
        gap_lengths = []
        for index, gap in enumerate(hidden):
            before = segments[index]
            after = segments[(index + 1) % len(segments)]
            chord = abs(after[0] - before[-1])
            if is_estimated[index]:
                length = max(estimate_gap_length(before, after), median_step)
            elif chord > 3 * (length := (len(gap) + 1) * mean_step):
                raise UnusableShapeError(
                    f"has a gap that cannot be bridged: its ends are too far apart for {len(gap)} points."
                )
            gap_lengths.append(max(length, chord))
        arcs = [np.append(0, np.cumsum(lengths)) for lengths in steps]
        fragments = cls(segments, arcs, np.array(gap_lengths), is_estimated)
        if (fraction := fragments.visible_fraction) < MIN_VISIBLE_FRACTION:
            raise UnusableShapeError(
                f"has only {fraction:.0%} of its outline visible; "
                f"at least {MIN_VISIBLE_FRACTION:.0%} is needed."
            )
        return fragments

    @property
    def gaps(self) -> np.ndarray:
        """The start and end position of each gap. The first segment starts at 0."""
        ends = np.cumsum([arc[-1] for arc in self.arcs] + self.gap_lengths)
        return np.c_[ends - self.gap_lengths, ends]

    @property
    def starts(self) -> np.ndarray:
        """The start position of each segment."""
        return np.append(0, self.gaps[:-1, 1])

    @property
    def perimeter(self) -> float:
        return float(self.gaps[-1, 1])

    @property
    def visible_fraction(self) -> float:
        return float(1 - self.gap_lengths.sum() / self.perimeter)

    @property
    def signed_area(self) -> float:
        """The area enclosed by the segments and the gaps' chords. Negative if they run clockwise."""
        return compute_signed_area(np.concatenate(self.segments))

    def mirror(self) -> Fragments:
        return replace(self, segments=[z.conj() for z in self.segments])

    def with_gap_length(self, gap: int, length: float) -> Fragments:
        """Return a copy in which `gap` has the given `length`."""
        lengths = self.gap_lengths.copy()
        lengths[gap] = length
        return replace(self, gap_lengths=lengths)

    def interpolate(self, positions: np.ndarray) -> np.ndarray:
        """Return the points at the arc-length `positions`. In a gap they lie on its chord."""
        knots = np.concatenate([start + arc for start, arc in zip(self.starts, self.arcs, strict=True)])
        return np.interp(positions, knots, np.concatenate(self.segments), period=self.perimeter)

    def are_hidden(self, positions: np.ndarray) -> np.ndarray:
        """Return a mask of the positions that lie inside a gap."""
        margin = self.perimeter / OUTLINE_POINTS / 99
        bounds = (self.gaps + np.array([margin, -margin])).ravel()
        return np.searchsorted(np.maximum.accumulate(bounds), positions % self.perimeter) % 2 == 1

    def fit_spline(self) -> CubicSpline:
        """Return a periodic spline whose knots are far enough apart to smooth out pixel noise."""
        spacing = self.perimeter / OUTLINE_POINTS
        if self.is_estimated.any():
            spacing = max(spacing, self.gap_lengths.max() / 8)
        knots = [
            start + (np.linspace(0, arc[-1], max(round(arc[-1] / spacing), 1) + 1) if len(arc) > 1 else arc)
            for start, arc in zip(self.starts, self.arcs, strict=True)
        ]
        points = self.interpolate(np.concatenate(knots))
        positions = np.concatenate([*knots, [self.perimeter]])
        return CubicSpline(positions, np.append(points, points[0]), bc_type="periodic")


def compute_end_direction(z: np.ndarray, span: float) -> complex:
    """Return the outward unit tangent at the last point of `z`, estimated over an arc length of `span`."""
    backwards = z[::-1]
    inner = backwards[min(max(int(np.searchsorted(compute_arc_lengths(backwards), span)), 1), len(z) - 1)]
    return complex(np.exp(1j * np.angle(z[-1] - inner)))


def compute_bending(leaving: np.ndarray, chords: np.ndarray, arriving: np.ndarray) -> np.ndarray:
    """Return the sum of the squared angles between each gap's chord and the tangents at its two ends."""
    return np.angle(leaving * chords.conj()) ** 2 + np.angle(arriving * chords.conj()) ** 2


def estimate_gap_length(before: np.ndarray, after: np.ndarray) -> float:
    """Return the length of a circular arc that approximately matches the tangents at both ends of a gap."""
    chord = after[0] - before[-1]
    leaving = np.angle(compute_end_direction(before, abs(chord) / 4) * np.conj(chord))
    meeting = np.angle(-compute_end_direction(after[::-1], abs(chord) / 4) * np.conj(chord))
    return float(abs(chord) / np.sinc(min(abs(meeting - leaving) / 2, 2) / np.pi))
