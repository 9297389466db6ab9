"""Encode batches of shapes. Each shape ends with the status done, or failed with a message."""

import functools
import itertools
import time
from dataclasses import replace

import numpy as np

from formlets.coding.pursuit.batch import BatchEncoder, encode_rings
from formlets.coding.pursuit.methods import get_method, get_planned_formlets
from formlets.coding.run_dataset import Values, to_variables
from formlets.core import schema
from formlets.core.measures import compute_ring_areas
from formlets.core.options import CodingOptions
from formlets.core.shapes import CURVE, LANDMARKS, Shapes
from formlets.kernels.codec.basis import BASES
from formlets.kernels.codec.guide import build_guide
from formlets.kernels.geometry.overlap import Areas
from formlets.kernels.geometry.rings import Rings
from formlets.storage.further_rings import FurtherRing, pack_further_rings
from formlets.storage.journal import concatenate_values

BATCH_RINGS = 128
NUMERICAL_ERRORS = (ValueError, ArithmeticError)
SMALL_RING_VERTICES = 64
SMALL_RING_AREA_FRACTION = 0.05
"""A hole or part with at most `SMALL_RING_VERTICES` vertices and under this fraction of the main outline's
area is stored as vertices, which are exact and smaller than a default code."""
_UNSUPPORTED_ROLE_MESSAGES = {
    CURVE: 'is an open curve. To close it, pass `kind="outlines"`.',
    LANDMARKS: 'is a set of landmarks. If they run in order along an outline, pass `kind="outlines"`.',
}


class EncodeBatch:
    """The encoding state of a batch. A downward y axis is flipped first, and the frame flips it back."""

    def __init__(self, shapes: Shapes, settings: CodingOptions) -> None:
        pairs = zip(shapes.columns["message"], shapes.roles[shapes.main_rings], strict=True)
        messages = [message or _UNSUPPORTED_ROLE_MESSAGES.get(role, "") for message, role in pairs]
        self._shapes = shapes.with_columns(message=messages)
        self._settings = settings
        self._coded_rings = np.flatnonzero(_needs_code(self._shapes))
        if len(self._coded_rings):
            warm_up_kernels(settings)
        start_time = time.thread_time()
        owners = shapes.ring_owners[self._coded_rings]
        self._flips = np.where(shapes.columns["y_down"][owners, None], [1.0, -1.0], 1.0)
        self.batch = None
        if len(owners):
            rings = shapes.rings if len(owners) == len(shapes.rings) else shapes.rings.take(self._coded_rings)
            hidden = self._find_placeholder_indices()
            self.batch = BatchEncoder(rings.scale(self._flips), settings, hidden, self._compute_slack())
        self.seconds = time.thread_time() - start_time

    def _find_placeholder_indices(self) -> list[np.ndarray]:
        """Return, for each coded ring, the indices of the points that the paper's completion test ignores."""
        shapes = self._shapes
        if shapes.guessed is None or get_method(self._settings).rematch:
            return []
        is_placeholder = shapes.guessed & np.repeat(shapes.has_flag("placeholders"), shapes.point_counts)
        masks = np.split(is_placeholder, shapes.rings.offsets[1:-1])
        return [np.flatnonzero(masks[ring]) for ring in self._coded_rings]

    def _compute_slack(self) -> np.ndarray:
        """Divide each shape's area error budget among its coded rings, in proportion to their lengths.

        A ring's slack is its part of that budget divided by the budget that it would have as a single shape.
        """
        shapes = self._shapes
        if len(shapes.rings) == len(shapes):
            return np.ones(len(self._coded_rings))
        areas = compute_ring_areas(shapes.rings)
        shape_areas = np.bincount(shapes.ring_owners, np.where(shapes.holes, -areas, areas))
        owners = shapes.ring_owners[self._coded_rings]
        lengths = shapes.rings.compute_lengths()[self._coded_rings]
        budgets = shape_areas[owners] * lengths / np.bincount(owners, lengths)[owners]
        return np.where(shapes.ring_counts[owners] == 1, 1, budgets / areas[self._coded_rings])

    def _compute_overlaps(self, coded_areas: Areas) -> np.ndarray:
        """Return each usable shape's overlap, over its coded rings and those stored as vertices."""
        shapes = self._shapes
        areas = np.zeros((3, len(shapes.rings)))
        if len(self._coded_rings) < len(shapes.rings):
            areas[:2] = compute_ring_areas(shapes.rings)
        areas[:, self._coded_rings] = coded_areas
        areas[:2, shapes.holes] *= -1
        return Areas(*np.add.reduceat(areas, shapes.main_rings, axis=1)[:, shapes.usable]).overlap

    def __sizeof__(self) -> int:
        """Estimate the size. Dask schedules a task near its largest input, so a shard stays on its worker."""
        return 40_000 * max(len(self._coded_rings), 1)

    def finish(self) -> Values:
        """Run the remaining pursuit steps. Return the code variables, with `name` and `seconds`."""
        start_time = time.thread_time()
        shapes = self._shapes
        codes = self.batch.finish() if self.batch else None
        length = codes.history.shape[1] if codes else get_planned_formlets(self._settings)
        sizes = schema.get_code_sizes(len(shapes), length)
        variables = schema.get_code_variables(self._settings.basis)
        values = {name: variable.allocate(sizes) for name, variable in variables.items()}
        if codes is not None:
            codes.frames *= self._flips[:, :, None]
            if not np.isfinite(codes.error).all():
                raise ArithmeticError("its fit is not finite")
            ring_values = to_variables(codes, BASES[self._settings.basis])
            is_main = shapes.ring_indices[self._coded_rings] == 0
            for name, array in ring_values.items():
                values[name][shapes.usable] = array[is_main]
            values["overlap"][shapes.usable] = self._compute_overlaps(codes.areas)
            counts = np.isfinite(ring_values["gain"]).sum(axis=1)
            np.maximum.at(values["formlet_count"], shapes.ring_owners[self._coded_rings], counts)
            for row in np.flatnonzero(shapes.usable & (shapes.ring_counts > 1)).tolist():
                values["further_rings"][row] = self._pack_further_rings(row, ring_values)
        seconds = (self.seconds + time.thread_time() - start_time) / max(shapes.usable.sum(), 1)
        return values | {
            "name": shapes.columns["name"],
            "message": shapes.columns["message"],
            "status": np.where(shapes.usable, schema.DONE, schema.FAILED),
            "seconds": np.where(shapes.usable, seconds, np.nan),
        }

    def _pack_further_rings(self, row: int, ring_values: Values) -> str:
        shapes = self._shapes
        rings = np.arange(shapes.ring_bounds[row] + 1, shapes.ring_bounds[row + 1])
        positions = np.searchsorted(self._coded_rings, rings).tolist()
        is_coded = np.isin(rings, self._coded_rings).tolist()
        further_rings = [
            FurtherRing(shapes.holes[ring], code=self._extract_ring_code(ring_values, position))
            if has_code
            else FurtherRing(shapes.holes[ring], vertices=shapes.rings[ring])
            for ring, position, has_code in zip(rings.tolist(), positions, is_coded, strict=True)
        ]
        return pack_further_rings(further_rings)

    def _extract_ring_code(self, ring_values: Values, position: int) -> Values:
        """Return one ring's code, without the padding that other rings of the batch required."""
        length = max(get_planned_formlets(self._settings), np.isfinite(ring_values["gain"][position]).sum())
        return {
            name: values[position, :length] if name in schema.FORMLET_VARIABLES else values[position]
            for name, values in ring_values.items()
        }


def _needs_code(shapes: Shapes) -> np.ndarray:
    """Return a mask of the rings to encode."""
    is_usable = np.repeat(shapes.usable, shapes.ring_counts)
    if len(shapes.rings) == len(shapes):
        return is_usable
    areas = compute_ring_areas(shapes.rings)
    is_small = areas < SMALL_RING_AREA_FRACTION * np.repeat(areas[shapes.main_rings], shapes.ring_counts)
    return is_usable & ~(is_small & (shapes.rings.counts <= SMALL_RING_VERTICES))


def encode_shapes(shapes: Shapes, settings: CodingOptions) -> Values:
    """Encode shapes in the calling thread, in batches of about `BATCH_RINGS` rings."""
    counts = np.add.reduceat(_needs_code(shapes), shapes.main_rings, dtype=int)
    rings_before = np.cumsum(counts) - counts
    # Each batch has a fixed cost per step, so a small remainder is merged into the other batches.
    batch_count = max(round(counts.sum() / BATCH_RINGS), 1)
    split_indices = np.flatnonzero(np.diff(rings_before * batch_count // (counts.sum() + 1))) + 1
    bounds = itertools.pairwise([0, *split_indices.tolist(), len(shapes)])
    return concatenate_values([_encode_batch(shapes[start:stop], settings) for start, stop in bounds])


def _encode_batch(shapes: Shapes, settings: CodingOptions) -> Values:
    try:
        return EncodeBatch(shapes, settings).finish()
    except NUMERICAL_ERRORS as error:
        if len(shapes) > 1:
            rows = range(len(shapes))
            return concatenate_values([_encode_batch(shapes[row : row + 1], settings) for row in rows])
        return EncodeBatch(shapes.with_columns(message=f"could not be coded: {error}."), settings).finish()


def warm_up_kernels(settings: CodingOptions) -> None:
    """Compile or load the kernels that `settings` uses, so that timings exclude compilation."""
    method = get_method(settings)
    settings = replace(settings, k=2, max_error=None, xtol=None, ftol=None)
    _compile_kernels(replace(settings, grid=method.grid and 4, scales=method.scales))


@functools.cache
def _compile_kernels(settings: CodingOptions) -> None:
    sample_outline = np.array([(0, 0), (4, 0), (4, 1), (1, 1), (1, 3), (0, 3)], float)
    encode_rings(Rings.from_arrays([sample_outline]), settings)
    if get_method(settings).rematch:
        build_guide(sample_outline)
