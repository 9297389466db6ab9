"""Serialize blocks of shapes as Arrow tables, and spill them to disk to bound memory use."""

import contextlib
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from formlets.core.labels import UNTYPED, LabelTypes
from formlets.core.packing import pack_geometry, unpack_geometry
from formlets.core.shapes import Shape, Shapes

_MAX_BUFFERED_POINTS = 1 << 21
_POINTS_PER_ROW = 32
"""A row's columns and labels take about as much memory as this many points."""
_LABEL_PREFIX = "label:"


def serialize_shapes(shapes: Shapes) -> tuple[bytes, bytes]:
    """Return two Arrow streams: the table, in which untyped labels are large strings, and the geometry."""
    import pyarrow as pa

    text_types = {"O": pa.string(), "T": pa.large_string()}
    columns = shapes.columns | {_LABEL_PREFIX + label: values for label, values in shapes.labels.items()}
    arrays = {name: pa.array(v.tolist(), text_types.get(v.dtype.kind)) for name, v in columns.items()}
    # PyArrow 27 never releases a memoryview that it converts, and so would keep every shape in memory.
    records = pa.array([bytes(record) for record in pack_geometry(shapes)], pa.large_binary())
    streams = []
    for table in (pa.table(arrays), pa.table({"geometry": records})):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        streams.append(sink.getvalue().to_pybytes())
    return streams[0], streams[1]


def deserialize_records(geometry: bytes) -> list[bytes]:
    """Return the records in the geometry stream of `serialize_shapes`."""
    import pyarrow as pa

    return pa.ipc.open_stream(geometry).read_all()["geometry"].to_pylist()


def deserialize_shapes(table: bytes, geometry: bytes | None = None) -> Shapes:
    """Rebuild shapes from the streams of `serialize_shapes`. Without `geometry`, they have no points."""
    import pyarrow as pa

    arrow = pa.ipc.open_stream(table).read_all()
    columns = {}
    labels = {}
    for name, cells in zip(arrow.column_names, arrow.columns, strict=True):
        values = cells.to_numpy().astype(UNTYPED) if cells.type == pa.large_string() else cells.to_numpy()
        if name.startswith(_LABEL_PREFIX):
            labels[name.removeprefix(_LABEL_PREFIX)] = values
        else:
            columns[name] = values
    shapes = Shapes.without_rings(len(arrow), labels, **columns)
    if geometry is None:
        return shapes
    return replace(shapes, **vars(unpack_geometry(deserialize_records(geometry))))


class Spool(contextlib.ExitStack):
    """A re-iterable buffer of shapes, with the summary that a writer needs before it starts.

    The first blocks stay in memory, and the rest spill to a temporary file in `directory`. Iteration yields
    the blocks, each with every label in its final dtype.

    Attributes
    ----------
    shape_count, ring_count, longest_ring : int
        The counts of shapes and of rings, and of the points in the longest ring.
    label_types : LabelTypes
    roles, y_down, units, sources : set
        The values that occur in those columns.
    low, high : ndarray of shape (2,)
        The minimum and maximum corner of the bounding box of all points.
    left_out : Counter
    """

    def __init__(self, blocks: Iterable[Shapes], directory: Path | None = None) -> None:
        super().__init__()
        self.shape_count = 0
        self.ring_count = 0
        self.longest_ring = 0
        self.label_types = LabelTypes()
        self.roles: set[str] = set()
        self.y_down: set[bool] = set()
        self.units: set[str] = set()
        self.sources: set[str] = set()
        self.low = np.full(2, np.inf)
        self.high = np.full(2, -np.inf)
        self.left_out: Counter[str] = Counter()
        self._directory = directory
        self._file: IO[bytes] | None = None
        self._buffered_blocks: list[Shapes] = []
        self._buffered_points = 0
        self._spilled_sizes: list[list[int]] = []
        try:
            for block in blocks:
                self.left_out += block.left_out
                if len(block):
                    self._update_summary(block)
                    self._store_block(replace(block, left_out=Counter()))
        except BaseException:
            self.close()
            raise

    def _update_summary(self, block: Shapes) -> None:
        self.shape_count += len(block)
        self.ring_count += len(block.rings)
        self.longest_ring = max(self.longest_ring, int(block.rings.counts.max()))
        self.label_types.update(block.labels, len(block))
        self.roles.update(block.roles)
        self.y_down.update(block.columns["y_down"].tolist())
        self.units.update(block.columns["unit"])
        self.sources.update(block.columns["source"])
        for axis, values in enumerate(block.rings.xy.T):
            self.low[axis] = np.fmin.reduce(values, initial=self.low[axis])
            self.high[axis] = np.fmax.reduce(values, initial=self.high[axis])

    def _store_block(self, block: Shapes) -> None:
        if self._buffered_points < _MAX_BUFFERED_POINTS:
            self._buffered_blocks.append(block)
            self._buffered_points += len(block.rings.xy) + _POINTS_PER_ROW * len(block)
            return
        if self._file is None:
            self._file = self.enter_context(tempfile.TemporaryFile(dir=self._directory))  # noqa: SIM115
        self._spilled_sizes.append([*map(self._file.write, serialize_shapes(block))])

    def iter_raw_blocks(self) -> Iterator[Shapes]:
        """Yield the blocks with their original labels, before type inference."""
        yield from self._buffered_blocks
        if self._file is not None:
            self._file.seek(0)
            for table_size, geometry_size in self._spilled_sizes:
                yield deserialize_shapes(self._file.read(table_size), self._file.read(geometry_size))

    def iter_shapes(self) -> Iterator[Shape]:
        return itertools.chain.from_iterable(self)

    def __iter__(self) -> Iterator[Shapes]:
        for block in self.iter_raw_blocks():
            yield replace(block, labels=self.label_types.apply(block.labels, len(block)))
