"""Point correspondence of outlines, by elastic matching or by equal steps of arc length."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from scipy import fft

from formlets.alignment import anchors as anchoring
from formlets.alignment import tracks
from formlets.alignment.arcs import compute_harmonic_numbers, find_best_starts, shift_starts, slide_positions
from formlets.alignment.atlas import Atlas, PoseConstraints
from formlets.alignment.atlas_learning import choose_exemplars, learn_atlas
from formlets.alignment.procrustes import (
    MIRROR_DISTANCE_RATIO,
    MatchedPoints,
    compute_major_axis_rotation,
    compute_row_norms,
    compute_upright_rotation,
    conjugate_rows,
    find_central_row,
    get_main_arcs,
)
from formlets.alignment.profile_sets import Curves, make_uniform_positions, resample_paths
from formlets.core.errors import FormletsError
from formlets.core.options import ModelOptions
from formlets.core.shapes import Shapes

_MAX_ITERATIONS = 100
_SLIDE_ITERATIONS = 12
_BATCH_SIZE = 128
"""Outlines per batch, chosen so that their profiles fit in the CPU cache."""
_ORIENTED_MAX_ROTATION = math.radians(50)
"""Maximum rotation in the start-point search if the input orientation is preserved."""
_MAX_ANCHOR_DISTANCE = 0.25
"""Maximum distance of an anchor from its outline, in radii."""


def learn_outline_atlas(shapes: Shapes, options: ModelOptions, anchors: np.ndarray | None) -> Atlas:
    """Learn an atlas. `anchors` has a row of complex points in input coordinates, or NaN, per shape."""
    positions = None
    if anchors is not None:
        positions = _find_anchor_positions(shapes, anchors)
        is_anchored = np.isfinite(positions[:, 0])
        if not is_anchored.any():
            raise FormletsError("No shape has all its `anchors`.")
        shapes = shapes[is_anchored]
        positions = positions[is_anchored]
    rows = choose_exemplars(get_main_arcs(shapes))
    curves = Curves.from_arcs(get_main_arcs(shapes[rows]))
    positions = None if positions is None else positions[rows]
    return learn_atlas(curves, _get_pose_constraints(options), positions, options.points)


@dataclass(frozen=True)
class ElasticMatcher:
    """Elastic matcher of outlines to an atlas, which returns `point_count` points of each."""

    options: ModelOptions
    atlas: Atlas
    point_count: int

    def match(self, shapes: Shapes, anchors: np.ndarray | None, links: np.ndarray | None) -> MatchedPoints:
        """Return the corresponding points of each outline. `links` is `Tracks.links`."""
        continues_track = np.zeros(len(shapes), bool)
        if links is not None:
            continues_track = _detect_track_continuations(shapes, links)
        positions = None if anchors is None else _find_anchor_positions(shapes, anchors)
        if positions is not None:
            continues_track &= np.isnan(positions[:, 0])
        parts = []
        sizes = tracks.compute_track_chunk_sizes(continues_track, _BATCH_SIZE)
        for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
            batch_anchors = None if positions is None else positions[start:stop]
            parts.append(self._match_batch(shapes[start:stop], batch_anchors, continues_track[start:stop]))
        return MatchedPoints(*(np.concatenate(values) for values in zip(*parts, strict=True)))

    def _match_batch(
        self, shapes: Shapes, anchors: np.ndarray | None, continues_track: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        curves = Curves.from_arcs(get_main_arcs(shapes))
        matches = self.atlas.match(curves, _get_pose_constraints(self.options), anchors)
        if np.isinf(matches.costs).any():
            name = shapes.names[np.isinf(matches.costs).argmax()]
            raise FormletsError(
                f"The `anchors` of {name!r} are in a different order along the outline than in most shapes. "
                "Correct them or, if it is a mirror image, pass `reflect=True`."
            )
        if continues_track.any():
            matches = tracks.match_along_tracks(self.atlas, matches, continues_track)
        curves = matches.curves
        paths = resample_paths(matches.paths, self.point_count)
        if anchors is not None:
            targets = anchoring.compute_targets(curves, anchors, self.atlas.anchor_places)
            paths = anchoring.snap_to_anchors(paths, self.atlas.anchor_places, targets)
        z = get_main_arcs(shapes, curves.mirrored).interpolate(curves.starts[:, None] + paths)
        fits_mirrored = np.zeros(len(z), bool) if self.options.reflect else self.atlas.detect_mirrored(curves)
        return z, curves.mirrored, fits_mirrored


def _get_pose_constraints(options: ModelOptions) -> PoseConstraints:
    keeps_orientation = options.orientation == "keep" or options.align == "none"
    return PoseConstraints(_ORIENTED_MAX_ROTATION if keeps_orientation else np.pi, options.reflect)


def _find_anchor_positions(shapes: Shapes, anchors: np.ndarray) -> np.ndarray:
    """Return the anchors' positions on each outline, in turns. The row is NaN if any anchor is missing."""
    arcs = get_main_arcs(shapes)
    anchors = conjugate_rows(anchors, shapes.columns["y_down"])
    positions = arcs.find_nearest_positions(anchors)
    positions[~np.isfinite(anchors).all(axis=1)] = np.nan
    radii = arcs.interpolate(make_uniform_positions(64)).std(axis=1, keepdims=True)
    distances = np.abs(arcs.interpolate(np.nan_to_num(positions)) - anchors)
    is_too_far = np.isfinite(positions) & (distances > _MAX_ANCHOR_DISTANCE * radii)
    if is_too_far.any():
        row, column = np.argwhere(is_too_far)[0]
        raise FormletsError(
            f"Anchor {column + 1} of {shapes.names[row]!r} lies far from its outline. "
            "`anchors` must be on the outlines, and in their coordinates."
        )
    return positions


def _detect_track_continuations(shapes: Shapes, links: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that continue a track. A `SAME_ID` link must move by less than a radius."""
    z = get_main_arcs(shapes).interpolate(make_uniform_positions(32))
    radii = z.std(axis=1)
    is_near = np.abs(np.diff(z.mean(axis=1))) < np.maximum(radii[1:], radii[:-1])
    return np.append(False, (links[1:] == tracks.SAME_TRACK) | ((links[1:] == tracks.SAME_ID) & is_near))


def match_by_arc_length(shapes: Shapes, reference: np.ndarray, options: ModelOptions) -> MatchedPoints:
    """Return equally spaced points of each outline, from the start point that best matches `reference`."""
    point_count = len(reference)
    arcs = get_main_arcs(shapes)
    spectra = arcs.compute_spectra(point_count)
    mean = fft.fft(reference, norm="forward")
    starts, match, mirrored = _match_spectra(spectra, mean, options)
    fits_mirrored = np.zeros(len(shapes), bool)
    if not options.reflect:
        norms = compute_row_norms(spectra) * np.linalg.norm(mean)
        mirrored_misfits = norms - np.abs(find_best_starts(spectra.conj(), mean, np.pi)[1])
        fits_mirrored = mirrored_misfits < MIRROR_DISTANCE_RATIO**2 * (norms - np.abs(match)) - 1e-6 * norms
    arcs = get_main_arcs(shapes, mirrored) if mirrored.any() else arcs
    t = starts[:, None] + make_uniform_positions(point_count)
    for _ in range(_SLIDE_ITERATIONS * options.slide):
        z = arcs.interpolate(t)
        similarity = (z @ reference.conj())[:, None]
        similarity = similarity.real if options.align == "none" else similarity
        t = slide_positions(arcs, t, z.mean(axis=1, keepdims=True) + similarity * reference)
    return MatchedPoints(arcs.interpolate(t), mirrored, fits_mirrored)


def _match_spectra(spectra: np.ndarray, mean: np.ndarray, options: ModelOptions) -> tuple[np.ndarray, ...]:
    """Return each curve's best start, its match with the mean there, and whether it is mirrored."""
    max_rotation = 0 if options.align == "none" else _get_pose_constraints(options).max_rotation
    starts, match = find_best_starts(spectra, mean, max_rotation)
    mirrored = np.zeros(len(spectra), bool)
    if options.reflect:
        # A mirror image traversed in reverse has the conjugate spectrum. Negating it keeps it upright.
        mirrored_starts, mirrored_match = find_best_starts(-spectra.conj(), mean, max_rotation)
        mirrored = np.abs(mirrored_match) > np.abs(match)
        starts = np.where(mirrored, mirrored_starts, starts)
        match = np.where(mirrored, -mirrored_match, match)
    return starts, match, mirrored


def compute_arc_length_mean(shapes: Shapes, options: ModelOptions) -> np.ndarray:
    """Return the Procrustes mean of equally spaced points, at unit size."""
    spectra = get_main_arcs(shapes).compute_spectra(options.points)
    spectra = spectra / compute_row_norms(spectra)[:, None]
    mean = spectra[find_central_row(np.abs(spectra))]
    for _ in range(_MAX_ITERATIONS):
        previous_mean = mean
        starts, match, mirrored = _match_spectra(spectra, mean, options)
        angles = np.angle(match) * (options.align != "none")
        mean = np.exp(-1j * angles) @ shift_starts(conjugate_rows(spectra, mirrored), starts)
        mean /= np.linalg.norm(mean)
        if np.linalg.norm(mean - previous_mean) < 1e-6:
            break
        if options.orientation == "keep":
            mean *= np.exp(1j * np.angle(np.exp(1j * (angles + np.pi * mirrored)).sum()))
    if 2 * mirrored.sum() > len(mirrored):
        mean = mean.conj()
        angles = -angles
        mirrored = ~mirrored
    # Start the mean at an end of its major axis, so that it does not depend on the initial shape.
    dense = np.zeros(64 * len(mean), complex)
    axis_rotation = 1 if options.align == "none" else compute_major_axis_rotation(fft.ifft(mean))
    dense[compute_harmonic_numbers(len(mean))] = mean * axis_rotation
    z = fft.ifft(shift_starts(mean[None], np.array([fft.ifft(dense).real.argmax() / len(dense)]))[0])
    rotation = 1 if options.align == "none" else compute_upright_rotation(z, angles[~mirrored])
    return z * rotation / np.linalg.norm(z)
