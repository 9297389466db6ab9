"""Temporally consistent correspondence: match each shape of a track to its previous frame.

A nearly symmetric shape has several start points of nearly equal cost. If frames are matched independently,
the start point switches between them and the scores are discontinuous.
"""

import re
from typing import NamedTuple

import numpy as np
import pandas
import xarray

from formlets.alignment.atlas import Atlas, Matches, propose_paths
from formlets.alignment.profile_sets import (
    COARSE,
    FINE,
    FINE_POINTS,
    Curves,
    resample_paths,
    select_min_cost,
    subsample_guides,
)
from formlets.core.dataset import find_label_variables, read_label_values, read_row_values
from formlets.core.labels import as_text, is_missing
from formlets.kernels.elastic.forward_backward import match_profiles
from formlets.kernels.elastic.profiles import X, Y, sample_guides

_TIME_COLUMN_NAMES = ("t", "time", "timepoint", "frame", "positiont", "page")
_TRACK_COLUMN_NAMES = ("track", "trackid", "tracknumber", "particle", "cellid", "cell", "objectid")
_EXPLICIT_TRACK_NAME_COUNT = 4
"""This many leading `_TRACK_COLUMN_NAMES` always denote a track. Other names and ids may recur by chance."""
_MOVIE_COLUMN_NAMES = ("plate", "well", "field", "fov", "z", "channel", "folder", "movie", "video")
TRACK_START, SAME_ID, SAME_TRACK = range(3)
"""Type of link between a shape and the previous row."""
_ROTATION_COST = 0.1
_MAX_CORRECTION_FRACTION = 0.5
"""A frame moves towards its atlas match by at most this fraction of its change from the previous frame."""


class Tracks(NamedTuple):
    """Row order that makes each track's frames consecutive, and the link type of each ordered row."""

    order: np.ndarray
    links: np.ndarray


def find_tracks(table: xarray.Dataset) -> Tracks | None:
    """Return the tracks of a table whose shapes have a time, and a track or an id that recurs."""
    labels = {re.sub(r"[\W_]+", "", label.casefold()): label for label in find_label_variables(table)}
    time = next((name for name in _TIME_COLUMN_NAMES if name in labels), None)
    if time is None:
        return None
    track = next((name for name in _TRACK_COLUMN_NAMES if name in labels), None)
    ids = read_label_values(table, labels[track]) if track else read_row_values(table, "id")
    times = read_label_values(table, labels[time])
    is_known = ~is_missing(ids) & ~is_missing(times)
    movies = [read_label_values(table, labels[name]) for name in _MOVIE_COLUMN_NAMES if name in labels]
    keys = [pandas.factorize(values)[0] for values in (ids, *movies)]
    # A movie has one file per frame or one file in all. If (track, time) is not unique, assume the latter.
    if np.unique(np.c_[(*keys, pandas.factorize(times)[0])][is_known], axis=0).shape[0] < is_known.sum():
        keys.append(pandas.factorize(read_row_values(table, "source"))[0])
    track_codes = np.where(is_known, np.unique(np.c_[(*keys,)], axis=0, return_inverse=True)[1].ravel(), -1)
    frames = _rank_times(times)
    order = np.lexsort((frames, track_codes))
    track_codes = track_codes[order]
    is_same = np.append(False, np.diff(track_codes) == 0) & (track_codes >= 0)
    # An id that occurs twice at the same time does not identify a track.
    is_same &= ~np.isin(track_codes, track_codes[is_same & np.append(False, np.diff(frames[order]) == 0)])
    link = SAME_TRACK if track in _TRACK_COLUMN_NAMES[:_EXPLICIT_TRACK_NAME_COUNT] else SAME_ID
    return Tracks(order, np.where(is_same, link, TRACK_START)) if is_same.any() else None


def _rank_times(times: np.ndarray) -> np.ndarray:
    """Return the rank of each time. Strings are in natural order, so t9 precedes t10."""
    if times.dtype.kind in "iuf":
        return np.unique(times, return_inverse=True)[1]
    padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), text) for text in as_text(times)]
    return np.unique(padded, return_inverse=True)[1]


def compute_track_chunk_sizes(links: np.ndarray, chunk_size: int) -> tuple[int, ...]:
    """Return chunk sizes of about `chunk_size` ordered rows, such that no track is split."""
    track_starts = np.flatnonzero(links == TRACK_START)
    starts = track_starts[np.unique(track_starts // chunk_size, return_index=True)[1]]
    return tuple(np.diff(starts, append=len(links)).tolist())


def match_along_tracks(atlas: Atlas, matches: Matches, continues_track: np.ndarray) -> Matches:
    """Rematch each curve for which `continues_track` is true to the preceding, already matched row."""
    curves = matches.curves
    paths = matches.paths.copy()
    track_starts = np.maximum.accumulate(np.where(continues_track, 0, np.arange(len(continues_track))))
    curves = curves.with_mirrored(curves.mirrored != curves.mirrored[track_starts])
    depths = np.arange(len(continues_track)) - track_starts
    by_depth = np.split(np.argsort(depths, kind="stable"), np.cumsum(np.bincount(depths))[:-1])
    for rows in by_depth[1:]:
        paths[rows] = _match_next_frame(atlas, curves[rows - 1], paths[rows - 1], curves[rows])
    return Matches(curves, paths, matches.costs)


def _match_next_frame(
    atlas: Atlas, previous_curves: Curves, previous_paths: np.ndarray, curves: Curves
) -> np.ndarray:
    guides = sample_guides(previous_curves.fine, previous_paths)[0]
    coarse = subsample_guides(guides)
    rows, _, paths = propose_paths(coarse, curves.coarse, np.arange(len(curves))[:, None], np.pi)
    paths, costs = match_profiles(coarse, curves.coarse, paths, COARSE, rows, rows)
    angles = sample_guides(curves.coarse, paths, coarse[rows], rows)[1]
    paths = paths[select_min_cost(rows, costs + _ROTATION_COST * (1 - np.cos(angles)))]
    paths = match_profiles(guides, curves.fine, resample_paths(paths, FINE_POINTS), FINE)[0]
    # Matching a curve to itself has a small bias. Subtract it, or a static shape would drift.
    paths -= match_profiles(guides, previous_curves.fine, previous_paths, FINE)[0] - previous_paths
    paths = np.maximum.accumulate(paths, axis=1)

    matched = sample_guides(curves.fine, paths, guides)[0]
    atlas_paths = atlas.refine(curves, paths)
    change = _compute_guide_distances(matched, guides)
    atlas_distance = _compute_guide_distances(matched, sample_guides(curves.fine, atlas_paths, guides)[0])
    fractions = np.minimum(_MAX_CORRECTION_FRACTION * change / (atlas_distance + 1e-12), 1)
    return paths + fractions[:, None] * (atlas_paths - paths)


def _compute_guide_distances(guides: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.linalg.norm((guides - others)[:, [X, Y]], axis=(1, 2))
