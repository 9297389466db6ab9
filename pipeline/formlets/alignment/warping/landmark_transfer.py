"""Transfer landmarks from a few annotated specimens to all others through the mean shape."""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xarray

from formlets.alignment.correspondence import compute_correspondence
from formlets.alignment.pairwise import build_arcs, compute_vertex_positions
from formlets.alignment.template import Template
from formlets.alignment.warping.mean_warper import MeanWarper, get_flipped_mask
from formlets.core.dataset import read_columns
from formlets.core.errors import FormletsError
from formlets.core.shapes import LANDMARKS, Shapes
from formlets.engine.chunks import map_rows
from formlets.engine.executor import Executor
from formlets.kernels.geometry.rings import Rings, as_xy, make_subsample_slice

_OVERSAMPLING = 4
"""Matched points per model point, so that chords do not cut off tips."""
_ON_OUTLINE_TOLERANCE = 0.025
"""A landmark is on the outline if its median distance from it is below this fraction of the radius."""
_MAX_EXAMPLES = 256
_WARP_SECONDS = 2e-3
_CHUNK_ROWS = 256


class _MeanLandmarks(NamedTuple):
    """Each landmark's position in turns (NaN if it is off the outline), and its point in the mean shape."""

    positions: np.ndarray
    points: np.ndarray


def transfer_landmarks(
    executor: Executor, table: xarray.Dataset, template: Template, examples: np.ndarray
) -> Shapes:
    """Return landmarks for each shape. `examples` has one row of complex points, or of NaN, per shape."""
    warper = MeanWarper(template)
    if template.atlas is not None:
        template = replace(template, reference=np.repeat(template.reference, _OVERSAMPLING))
    matched = compute_correspondence(table, template)
    marked_rows = np.flatnonzero(np.isfinite(examples).any(axis=1))
    rows = marked_rows[make_subsample_slice(len(marked_rows), _MAX_EXAMPLES)]
    [marked] = executor.compute("Matching", template.seconds_per_shape * len(rows), matched.isel(shape=rows))
    landmarks = _map_to_mean(warper, marked, examples[rows])

    outputs = {"landmarks": ({"landmark": examples.shape[1]}, complex)}
    inputs = [matched.variables["points"], get_flipped_mask(matched)]
    transfer = functools.partial(_transfer_chunk, warper, landmarks)
    variables = map_rows(transfer, inputs, outputs, _CHUNK_ROWS) | {"message": matched.variables["message"]}
    seconds_per_shape = template.seconds_per_shape + _WARP_SECONDS * np.isnan(landmarks.positions).any()
    [result] = executor.compute("Carrying", seconds_per_shape * len(examples), xarray.Dataset(variables))
    z = np.where(np.isfinite(examples), examples, result["landmarks"].values)
    metadata = read_columns(table)
    labels = metadata.labels | {"marked": np.isfinite(examples).any(axis=1)}
    shapes = Shapes.build(Rings.from_stack(as_xy(z)), roles=LANDMARKS, labels=labels, **metadata.columns)
    return shapes.with_columns(message=result["message"].values, flags="")


def _map_to_mean(warper: MeanWarper, marked: xarray.Dataset, examples: np.ndarray) -> _MeanLandmarks:
    outline_positions = np.full(examples.shape, np.nan)
    distances = np.full(examples.shape, np.nan)
    in_mean = np.full((*examples.shape, 2), np.nan)
    flipped = get_flipped_mask(marked).values
    for row, (points, is_flipped) in enumerate(zip(marked["points"].values, flipped, strict=True)):
        is_observed = np.isfinite(examples[row]) & np.isfinite(points).all()
        if not is_observed.any():
            continue
        observed = examples[row, is_observed]
        in_mean[row, is_observed] = warper.warp_onto(points, is_flipped).inverse(as_xy(observed))
        z = points @ [1, -1j if is_flipped else 1j]
        observed = observed.conj() if is_flipped else observed
        positions = build_arcs(z).find_nearest_positions(observed[None])
        distances[row, is_observed] = np.abs(build_arcs(z).interpolate(positions)[0] - observed) / z.std()
        knots = np.append(compute_vertex_positions(z), 1)
        outline_positions[row, is_observed] = np.interp(positions[0], knots, np.linspace(0, 1, len(z) + 1))
        if distances[row, is_observed].min() > 1:
            raise FormletsError(
                f"The `examples` of {marked['name'].values[row]!r} lie far from its outline. "
                "They must be in the outline's coordinates."
            )
    if len(unobserved := np.flatnonzero(np.isnan(distances).all(axis=0))):
        raise FormletsError(
            f"Landmark {unobserved[0] + 1} of the `examples` is missing from every usable shape."
        )
    centres = np.angle(np.nansum(np.exp(2j * np.pi * outline_positions), axis=0)) / (2 * np.pi)
    median_positions = centres + np.nanmedian((outline_positions - centres + 0.5) % 1 - 0.5, axis=0)
    is_on_outline = np.nanmedian(distances, axis=0) < _ON_OUTLINE_TOLERANCE
    return _MeanLandmarks(np.where(is_on_outline, median_positions, np.nan), np.nanmedian(in_mean, axis=0))


def _transfer_chunk(
    warper: MeanWarper, landmarks: _MeanLandmarks, points: np.ndarray, flipped: np.ndarray
) -> dict[str, np.ndarray]:
    z = points @ [1, 1j]
    is_inside = np.isnan(landmarks.positions)
    lower_indices, fractions = np.divmod(np.nan_to_num(landmarks.positions) * z.shape[1], 1)
    low, high = (z.take(lower_indices.astype(int) + step, axis=1, mode="wrap") for step in (0, 1))
    transferred = low + fractions * (high - low)
    for row in np.flatnonzero(np.isfinite(z[:, 0]) & is_inside.any()):
        warp = warper.warp_onto(points[row], flipped[row])
        transferred[row, is_inside] = warp(landmarks.points[is_inside]) @ [1, 1j]
    return {"landmarks": transferred}
