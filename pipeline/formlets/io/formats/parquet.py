"""Read Parquet, GeoParquet and data frames (long or wide tables, or a geometry per row); write Parquet."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import shapely

from formlets.core.errors import AmbiguousFormatError, FormatError, format_list
from formlets.core.labels import as_label_column, as_text, as_untyped
from formlets.core.options import ReadOptions
from formlets.core.shapes import Shapes
from formlets.core.spool import Spool
from formlets.io.formats.export_signature import ExportSettings, Signature
from formlets.io.formats.geometries import build_shapes_from_geometries
from formlets.io.formats.limits import check_unpacked_size
from formlets.io.formats.map_projection import is_geographic, project_if_geographic
from formlets.io.tables.arrow_tables import iter_long_tables
from formlets.io.tables.assembly import read_table
from formlets.io.tables.columns import (
    find_name_columns,
    move_named_index_to_columns,
    parse_column_names,
    resolve_columns_option,
)
from formlets.io.tables.header import build_column_mapping
from formlets.io.tables.rows import Batch

_BATCH_CELLS = 1 << 21
escape_text = str
"""Parquet readers do not evaluate formulas, so text needs no escaping."""
_GEOMETRY_BATCH_ROWS = 1 << 15
_GEOMETRY_NAMES = ("geometry", "geom", "wkb", "wkb_geometry")
_NESTING = {"linestring": 1, "multipoint": 1, "polygon": 2, "multilinestring": 2, "multipolygon": 3}
_NON_SCALAR_TYPES = (shapely.Geometry, list, dict, np.ndarray)


def read_shapes(path: Path, options: ReadOptions) -> Iterator[Shapes]:
    with pq.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            check_unpacked_size(file.metadata.row_group(group).total_byte_size)
        if metadata := _find_geometry_columns(file.schema_arrow):
            yield from _read_geoparquet(file, metadata, options)
            return
        batches = file.iter_batches(_BATCH_CELLS // len(file.schema_arrow) + 1, use_threads=False)
        yield from _read_arrow(file.schema_arrow, batches, options)


def read_pandas(frame: Any, options: ReadOptions) -> Shapes:
    """Read a data frame. A named index counts as a column."""
    frame = move_named_index_to_columns(frame)
    table = pa.table([_to_arrow_array(values) for _, values in frame.items()], [*map(str, frame.columns)])
    shapes = Shapes.concat(_read_arrow(table.schema, table.combine_chunks().to_batches(), options))
    return shapes.with_columns(name=[name or "0" for name in shapes.columns["name"]])


def _to_arrow_array(values: Any) -> pa.Array:
    try:
        return pa.array(values)
    except pa.ArrowException:
        # The column has mixed Python types, such as the ids 7 and "7b".
        return pa.array(values.astype("string"))


def _read_arrow(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], options: ReadOptions
) -> Iterator[Shapes]:
    flat = [index for index, field in enumerate(schema) if not pa.types.is_nested(field.type)]
    columns = build_column_mapping(parse_column_names([schema.field(index).name for index in flat]), options)
    # The table parser returns all labels as text. The types of numeric columns are restored later.
    is_number = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    numeric = {field.name.strip() for field in schema if any(test(field.type) for test in is_number)}
    for shapes in read_table(columns, _iter_batches(batch.select(flat) for batch in batches), options):
        labels = {label: as_untyped(shapes.labels[label]) for label in numeric & {*shapes.labels}}
        yield shapes.with_labels(labels)


def _iter_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[Batch]:
    first = 1
    for batch in batches:
        yield np.arange(first, first + len(batch)), [*map(_as_cells, batch.columns)]
        first += len(batch)


def _as_cells(values: pa.Array) -> pa.Array:
    """Return floating-point `values` unchanged, and all other types as strings."""
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    values = getattr(values, "storage", values)
    if pa.types.is_floating(values.type):
        return values
    if not pa.types.is_timestamp(values.type):
        with contextlib.suppress(pa.ArrowInvalid):
            return values.cast(pa.string()).fill_null("")
    # Timestamps, or bytes that are not valid UTF-8.
    encoded = values.dictionary_encode()
    return pa.array(as_text(encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices).fill_null("")


def write_shapes(spool: Spool, path: Path, export: ExportSettings) -> None:
    write_tables(iter_long_tables(spool), path, export.signature)


def write_tables(tables: Iterable[pa.Table], path: Path, signature: Signature) -> None:
    first = next(remaining_tables := iter(tables))
    with pq.ParquetWriter(path, first.schema.with_metadata({"generator": signature})) as writer:
        writer.write_table(first)
        for table in remaining_tables:
            writer.write_table(table)


def _find_geometry_columns(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """Return the metadata of each geometry column of a Parquet schema, the primary column first."""
    if b"geo" in (schema.metadata or {}):
        geo = json.loads(schema.metadata[b"geo"])
        return {name: geo["columns"][name] for name in (geo["primary_column"], *geo["columns"])}
    binary = (field.name for field in schema if field.type in (pa.binary(), pa.large_binary()))
    return {name: {"crs": None} for name in binary if name.lower() in _GEOMETRY_NAMES}


def _read_geoparquet(file: Any, metadata: dict[str, Any], options: ReadOptions) -> Iterator[Shapes]:
    """Read one shape per row, with the other columns as labels. `metadata` describes the geometry columns."""
    selected = options.select or next(iter(metadata))
    if selected not in metadata:
        raise FormatError(f"has no geometry column {selected!r}, only {format_list(list(metadata))}.")
    # In GeoParquet, a column without a `crs` key is in WGS 84.
    in_degrees = is_geographic(metadata[selected].get("crs", "OGC:CRS84"))
    encoding = metadata[selected].get("encoding", "WKB").lower()
    row_offset = 0
    name_column = None
    for batch in file.iter_batches(_GEOMETRY_BATCH_ROWS, use_threads=False):
        flat = [f.name for f in batch.schema if f.name not in metadata and not pa.types.is_nested(f.type)]
        columns = {name: as_label_column(batch[name].to_pylist()) for name in flat}
        index = columns.pop("__index_level_0__", range(row_offset, row_offset + len(batch)))
        if not row_offset:
            name_column = _find_name_column(columns, options)
        shapes = _build_shapes(_decode_geometries(batch[selected], encoding), columns, name_column, index)
        yield project_if_geographic(shapes, in_degrees, options)
        if not row_offset and in_degrees is None:
            in_degrees = False
        row_offset += len(batch)


def _decode_geometries(cells: pa.Array, encoding: str) -> np.ndarray:
    cells = getattr(cells, "storage", cells)
    if encoding == "wkb":
        return shapely.from_wkb(cells.to_numpy(zero_copy_only=False), on_invalid="fix")
    if encoding not in _NESTING:
        raise FormatError(f"has geometries of the type {encoding}, which are not shapes.")
    offsets: list[np.ndarray] = []
    for _ in range(_NESTING[encoding]):
        offsets.insert(0, np.append(0, np.cumsum(cells.value_lengths().fill_null(0))))
        cells = cells.flatten()
    xy = np.c_[cells.field("x").to_numpy(), cells.field("y").to_numpy()]
    return shapely.from_ragged_array(shapely.GeometryType[encoding.upper()], xy, offsets)


def _find_name_column(columns: dict[str, np.ndarray], options: ReadOptions) -> str | None:
    """Return the name column from `options.columns`, or else the best candidate with unique values."""
    names = list(columns)
    if options.columns:
        explicit_columns = resolve_columns_option(names, options)
        if explicit_columns.keys() != {"name"} or len(explicit_columns["name"]) > 1:
            raise AmbiguousFormatError(
                'has a geometry in each row, so only one column can be chosen: `columns="name=..."`.'
            )
        return names[explicit_columns["name"][0]]
    candidates = (names[i] for i in find_name_columns(names))
    return next((n for n in candidates if len({*as_text(columns[n])} - {""}) == len(columns[n])), None)


def _build_shapes(geometries: np.ndarray, columns: dict, name_column: str | None, index: Any) -> Shapes:
    shapes = build_shapes_from_geometries(geometries)
    names = as_text(columns.pop(name_column) if name_column else index)
    return shapes.with_columns(name=names).with_labels(columns).with_stated_roles()


def read_geometry_frame(frame: Any, geometry_column: str, options: ReadOptions) -> Shapes:
    """Read a data frame whose `geometry_column` holds Shapely geometries.

    The index gives the shape names, unless it is an unnamed integer index.
    """
    columns = {}
    for label, values in frame.items():
        is_nested = any(isinstance(cell, _NON_SCALAR_TYPES) for cell in values.dropna()[:1])
        if not is_nested and label != geometry_column:
            columns[str(label)] = as_label_column(values.tolist())
    is_numbered = frame.index.names == [None] and frame.index.inferred_type == "integer"
    name_column = _find_name_column(columns, options) if is_numbered or options.columns else None
    geometries = [item if isinstance(item, shapely.Geometry) else None for item in frame[geometry_column]]
    shapes = _build_shapes(np.array(geometries, object), columns, name_column, frame.index.tolist())
    crs = getattr(frame[geometry_column].values, "crs", None)
    return project_if_geographic(shapes, bool(crs and crs.is_geographic), options)
