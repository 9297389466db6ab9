"""Decode a run's codes into shapes in the input's coordinates."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import shapely
import xarray

from formlets.coding.ring_table import RingTable
from formlets.coding.run_dataset import get_basis_name, to_codec
from formlets.core import kinds, schema
from formlets.core.dataset import find_label_variables, iter_row_blocks, to_dataset
from formlets.core.errors import format_count, warn_user
from formlets.core.shapes import Shapes, set_flag
from formlets.kernels.codec.basis import BASES
from formlets.kernels.codec.decode import decode_ring
from formlets.kernels.geometry.rings import Rings
from formlets.kernels.geometry.self_intersections import resolve_ring_overlaps

_BLOCK_ROWS = 1024


def decode_blocks(
    run: xarray.Dataset, k: int | None, tolerance: float, points: int | None = None
) -> Iterator[Shapes]:
    """Yield shapes decoded from their first `k` formlets. A shape without a code has a message instead.

    The polygons are valid. Resampling each ring to `points` points may make one invalid, which is flagged.
    """
    for block in iter_row_blocks(run.drop_vars("geometry", errors="ignore"), _BLOCK_ROWS):
        shapes = decode_block(block.compute(), k, tolerance)
        yield shapes if points is None else _resample_shapes(shapes, points)


def _resample_shapes(shapes: Shapes, points: int) -> Shapes:
    has_points = shapes.rings.counts > 0
    xy = shapes.rings.take(np.flatnonzero(has_points)).resample(points).reshape(-1, 2)
    shapes = replace(shapes, rings=Rings.from_counts(xy, has_points * points))
    is_crossing = shapes.usable & ~shapely.is_valid(shapes.polygons())
    return shapes.with_columns(flags=set_flag(shapes.columns["flags"], "crossing", is_crossing))


def stack_main_outlines(shapes: Shapes, points: int) -> xarray.DataArray:
    """Return the main outlines as an array, with NaN for failed shapes. All rings have `points` points."""
    if count := int((shapes.usable & (shapes.ring_counts > 1)).sum()):
        subject = format_count(count, "shape")
        warn_user(f"The array has only the main outlines of {subject} with holes or parts.")
    xy = np.full((len(shapes), points, 2), np.nan)
    xy[shapes.usable] = shapes.rings.take(shapes.main_rings[shapes.usable]).xy.reshape(-1, points, 2)
    table = to_dataset(shapes, {"kind": kinds.SHAPES.name}, geometry=False)
    table = table.set_coords(["flags", *find_label_variables(table).values()])
    coordinates = table.coords.assign(xy=schema.build_code_coordinates(0)["xy"])
    return xarray.DataArray(xy, coordinates, ("outline", "point", "xy"), name="points")


def decode_block(run: xarray.Dataset, k: int | None, tolerance: float) -> Shapes:
    """Decode an in-memory block of rows from their first `k` formlets."""
    table = RingTable.from_run(run)
    basis = BASES[get_basis_name(run)]
    is_coded = table.shapes.usable[table.owners]
    is_coded[list(table.vertices)] = False
    values = {name: column[is_coded] for name, column in table.codes.items()}
    codes = to_codec(values, basis, table.get_key_columns()["name"][is_coded])
    codes = codes if k is None else codes[:, : 1 + k]
    code_of_ring = np.cumsum(is_coded) - 1
    frames = table.codes["frame"]

    def decode_shape(start: int, stop: int) -> list[np.ndarray]:
        rings = [
            decode_ring(basis, codes[code_of_ring[row]], frames[row], tolerance)
            if is_coded[row]
            else table.vertices[row]
            for row in range(start, stop)
        ]
        gap = tolerance * np.abs(frames[start, :, :2]).max()
        return resolve_ring_overlaps(rings, table.parents[start:stop].tolist(), gap)

    bounds = np.append(np.flatnonzero(table.indices == 0), len(table.owners))
    messages = table.shapes.columns["message"].copy()
    rings: list[np.ndarray] = []
    for row, (start, stop) in enumerate(itertools.pairwise(bounds.tolist())):
        try:
            decoded = [] if messages[row] else decode_shape(start, stop)
        except ValueError as error:
            decoded = []
            messages[row] = f"could not be decoded: it {str(error).removeprefix('the curve ')}"
        rings += decoded or [np.empty((0, 2))] * (stop - start)
    columns = table.shapes.columns | {"message": messages}
    holes = table.parents >= 0
    labels = table.shapes.labels
    return Shapes.build(Rings.from_arrays(rings), np.diff(bounds), holes=holes, labels=labels, **columns)
