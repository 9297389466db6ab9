"""Read and write NumPy NPY and NPZ files. Pickled objects are never loaded."""

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from formlets.core.errors import AmbiguousFormatError, FormatError, format_list
from formlets.core.options import ReadOptions
from formlets.core.shapes import BLOCK_POINTS, OUTLINE, Shapes
from formlets.core.spool import Spool
from formlets.io.formats.arrays import as_stack, attach_columns, build_shapes_from_stack, read_named_arrays
from formlets.io.formats.export_signature import ExportSettings
from formlets.io.formats.limits import check_unpacked_size
from formlets.io.images.stacks import read_mask_array
from formlets.io.tables.arrow_tables import assign_label_column_names
from formlets.kernels.geometry.rings import Rings

_PART_BLOCKS = 8


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype


def _read_header(file: IO[bytes]) -> _Header:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return _Header(*read_header(file))


def _make_pickle_error(prefix: str) -> FormatError:
    return FormatError(
        f"{prefix} pickled Python objects, which could run code and are never loaded. Save outlines with "
        "np.savez(file, *outlines) or as CSV; from Cellpose, export the masks as PNG or TIFF."
    )


def _map_file(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        header = _read_header(file)
        if header.dtype.hasobject:
            raise _make_pickle_error("holds")
        if path.stat().st_size - file.tell() < math.prod(header.shape) * header.dtype.itemsize:
            raise FormatError(f"is truncated: it ends before its array of shape {header.shape} does.")
    return np.load(path, mmap_mode="r" if math.prod(header.shape) else None)


def _compute_block_rows(points_per_row: int) -> int:
    return max(BLOCK_POINTS // max(points_per_row, 32), 1)


def plan_parts(path: Path, options: ReadOptions) -> list[tuple[int, int] | None]:
    """Return the (start, stop) rows that each task reads. None means the entire file."""
    if path.suffix.lower() == ".npz" or options.mask:
        return [None]
    stack = as_stack(_map_file(path), options)
    rows = _PART_BLOCKS * _compute_block_rows(stack.shape[1])
    return [(start, min(start + rows, len(stack))) for start in range(0, len(stack), rows)] or [None]


def read_shapes(path: Path, options: ReadOptions, part: tuple[int, int] | None = None) -> Iterator[Shapes]:
    if path.suffix.lower() == ".npz":
        yield from _read_archive(path, options)
        return
    if options.mask:
        yield from read_mask_array(_map_file(path), options)
        return
    shape = as_stack(_map_file(path), options).shape
    start, stop = part or (0, shape[0])
    for first in range(start, stop, rows := _compute_block_rows(shape[1])):
        # Remapping the file for each block releases the pages that were already read.
        stack = np.array(as_stack(_map_file(path), options)[first : min(first + rows, stop)])
        block = build_shapes_from_stack(stack, options, first)
        yield block if shape[0] > 1 else block.with_columns(name="")


def _read_archive(path: Path, options: ReadOptions) -> Iterator[Shapes]:
    with zipfile.ZipFile(path) as archive:
        headers = {}
        for member in archive.namelist():
            if member.endswith(".npy"):
                with archive.open(member) as file:
                    headers[member.removesuffix(".npy")] = _read_header(file)
        if options.select is not None and options.select not in headers:
            raise FormatError(f"has no array {options.select!r}, only {format_list(list(headers))}.")
        stacks = [key for key, (size, _, _) in headers.items() if len(size) == 3 and size[2] == 2 < size[1]]
        if len(stacks) > 1 and all(headers[key].shape[0] == 1 for key in stacks):
            stacks = []
        if len(stacks) > 1 and options.select is None:
            raise AmbiguousFormatError(
                f"has several arrays of shapes: {format_list(stacks)}. Choose one with `select`."
            )
        streamed = next((key for key in stacks if options.select in (None, key)), None)
        if streamed and (
            headers[streamed].fortran or headers[streamed].dtype.kind not in "fiu" or options.layout
        ):
            streamed = None
        unselected = [key for key in stacks if options.select not in (None, key)]
        loaded = {key: header for key, header in headers.items() if key not in (streamed, *unselected)}
        if pickles := [key for key, header in loaded.items() if header.dtype.hasobject]:
            raise _make_pickle_error(f"has the array {pickles[0]!r} of")
        check_unpacked_size(sum(math.prod(size) * dtype.itemsize for size, _, dtype in loaded.values()))
        arrays = {key: npy.read_array(archive.open(f"{key}.npy"), allow_pickle=False) for key in loaded}
        if streamed is None:
            yield from read_named_arrays(arrays, options)
        else:
            with archive.open(f"{streamed}.npy") as file:
                yield from attach_columns(_stream_blocks(file, options), headers[streamed].shape[0], arrays)


def _stream_blocks(file: IO[bytes], options: ReadOptions) -> Iterator[Shapes]:
    shape, _, dtype = _read_header(file)
    check_unpacked_size(shape[1] * 2 * dtype.itemsize)
    for first in range(0, shape[0], rows := _compute_block_rows(shape[1])):
        count = min(rows, shape[0] - first)
        stack = np.frombuffer(file.read(count * shape[1] * 2 * dtype.itemsize), dtype)
        yield build_shapes_from_stack(stack.reshape(count, shape[1], 2), options, first)


def write_shapes(spool: Spool, path: Path, export: ExportSettings) -> None:
    """Write one array of (rings, points, 2). An NPZ file also has the names, rings, holes and labels."""
    if path.suffix.lower() == ".npy":
        if spool.ring_count > spool.shape_count:
            raise FormatError(
                "cannot hold shapes that have holes or several parts. Write .npz or .csv instead."
            )
        with path.open("wb") as file:
            _write_stack(spool, file)
            # Readers ignore any bytes after the size that the header declares.
            file.write(export.signature.encode())
        return
    tables = [_build_ring_columns(block, spool) for block in spool]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.comment = export.signature.encode()
        with archive.open("outlines.npy", "w", force_zip64=True) as member:
            _write_stack(spool, member)
        for name in tables[0]:
            values = np.concatenate([table[name] for table in tables])
            stem = name.replace("/", "_").replace("\\", "_")
            with archive.open(f"{stem}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, values.astype(str) if values.dtype == object else values)


def _build_ring_columns(shapes: Shapes, spool: Spool) -> dict[str, np.ndarray]:
    """Return the per-ring arrays of an NPZ file."""
    owners = shapes.ring_owners
    columns = {"name": shapes.columns["name"][owners], "ring": shapes.ring_indices, "hole": shapes.holes}
    if spool.roles != {OUTLINE}:
        columns["role"] = shapes.roles
    if any(spool.y_down):
        columns["y_down"] = shapes.columns["y_down"][owners]
    names = assign_label_column_names(shapes.labels, ("outlines", "role", "y_down", *columns))
    return columns | {name: shapes.labels[label][owners] for label, name in names.items()}


def _write_stack(spool: Spool, file: IO[bytes]) -> None:
    points = spool.longest_ring
    header = {"descr": "<f8", "fortran_order": False, "shape": (spool.ring_count, points, 2)}
    npy.write_array_header_1_0(file, header)
    for block in spool:
        for first in range(0, len(block.rings), rows := _compute_block_rows(points)):
            rings = block.rings.slice_rings(first, first + rows)
            file.write(_pad_rings(rings, block.roles[first : first + rows] == OUTLINE, points).tobytes())


def _pad_rings(rings: Rings, closed: np.ndarray, points: int) -> np.ndarray:
    """Pad rings to length `points`: closed ones repeat their last point to stay valid, others get NaN."""
    stack = rings.xy[np.minimum(rings.offsets[:-1, None] + np.arange(points), rings.offsets[1:, None] - 1)]
    stack[(np.arange(points) >= rings.counts[:, None]) & ~closed[:, None]] = np.nan
    return stack.astype("<f8")
