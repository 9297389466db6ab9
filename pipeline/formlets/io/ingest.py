"""The ingest stage: write an input to a store's table, which determines the row order."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from formlets.core import schema
from formlets.core.errors import FormletsError
from formlets.core.packing import to_base64
from formlets.core.shapes import Shapes
from formlets.core.spool import Spool
from formlets.engine.executor import Executor, Workload
from formlets.engine.jobs import Job
from formlets.io.reading.input import Input
from formlets.io.reading.staging import StagedBlock, stage_input
from formlets.storage.array_group import ArrayGroup, require_identity
from formlets.storage.path import StorePath, translate_write_errors
from formlets.storage.writer import Draft

TABLE_ROWS = 1 << 13
_TARGET_GEOMETRY_POINTS = 1 << 16
"""The target number of points in a block of `geometry`."""
_MIN_GEOMETRY_ROWS = 384
"""Smaller blocks would create too many files for outlines with many points."""
_MAX_GEOMETRY_POINTS = 1 << 23
_POINTS_PER_JOB = 1 << 18
_POINTS_PER_SECOND = 1e7

Selection = tuple[StagedBlock, np.ndarray]
"""A staged block, and the indices of its rows to store."""


def ingest_input(
    executor: Executor, data: Input, draft: Draft, staging_directory: StorePath, keep_labels: bool
) -> dict[str, Any]:
    """Stage and write the shapes, and return the store attributes that describe them.

    With `keep_labels`, existing labels are preserved: they may have been updated since the store was created.
    """
    staged = stage_input(executor, data, staging_directory)
    selections: list[Selection] = []
    for block in staged if data.may_have_small_objects else ():
        data.small_object_filter.update(block.load(with_points=False))

    def iter_annotated_blocks() -> Iterator[Shapes]:
        for block in staged:
            shapes, selected_rows = data.process_block(block.load(data.processing_needs_points))
            selections.append((block, selected_rows))
            yield shapes.without_points()
        data.finish()

    with Spool(iter_annotated_blocks(), staging_directory.local) as spool:
        if not spool.shape_count:
            raise FormletsError("The input has no shapes.")
        table = _write_table(draft, spool)
        attributes = (draft.path.read_attributes() or {}) if keep_labels else write_labels(draft, spool)
    geometry = _write_geometry(executor, draft, selections)
    label_keys = ("labels", "unmatched", "label_revision")
    return {
        **data.unmatched,
        **{key: attributes[key] for key in label_keys if key in attributes},
        "left_out": dict(spool.left_out),
        "coordinates": "name",
        "sections": table.listing | {"labels": attributes["sections"]["labels"]} | geometry.listing,
    }


def _create_group(
    draft: Draft, name: str, variables: Mapping[str, schema.Variable], row_count: int, block_rows: int
) -> ArrayGroup:
    group = ArrayGroup(draft.path, name, tuple(variables), row_count, block_rows, draft.header["identity"])
    group.create(variables, {})
    return group


def _write_table(draft: Draft, spool: Spool) -> ArrayGroup:
    names = schema.get_column_variables(draft.header["kind"])
    names = {column: name for column, name in names.items() if column != "flags"}
    variables = {name: schema.COLUMNS[column] for column, name in names.items()}
    group = _create_group(draft, "table", variables, spool.shape_count, TABLE_ROWS)
    group.write_all({name: block.columns[column] for column, name in names.items()} for block in spool)
    return group


def write_labels(draft: Draft, spool: Spool) -> dict[str, Any]:
    """Write the labels and the flags, which mark unlabelled shapes. Return their store attributes."""
    dtypes = spool.label_types.dtypes
    names = schema.assign_label_variable_names(dtypes, schema.get_reserved_names(draft.header, "outline"))
    variables = {"flags": schema.COLUMNS["flags"]}
    for label, name in names.items():
        variables[name] = schema.Variable.from_dtype(dtypes[label], schema.LABEL_DESCRIPTION)
    group = _create_group(draft, "labels", variables, spool.shape_count, TABLE_ROWS)
    group.write_all(
        {"flags": block.columns["flags"]} | {name: block.labels[label] for label, name in names.items()}
        for block in spool
    )
    return {"labels": names, "sections": group.listing}


def _write_geometry(executor: Executor, draft: Draft, selections: list[Selection]) -> ArrayGroup:
    starts = np.cumsum([0, *(len(selected_rows) for _, selected_rows in selections)])
    staged = [block for block, _ in selections if block.rows]
    points = sum(block.points for block in staged)
    mean_points = max(points / sum(block.rows for block in staged), 1)
    max_points = max(mean_points, *(block.points / block.rows for block in staged))
    target_rows = max(_TARGET_GEOMETRY_POINTS / mean_points, _MIN_GEOMETRY_ROWS)
    block_rows = int(np.clip(min(target_rows, _MAX_GEOMETRY_POINTS / max_points), 1, TABLE_ROWS))
    blocks_per_job = max(int(_POINTS_PER_JOB / mean_points / block_rows), 1)
    group = _create_group(draft, "geometry", {"geometry": schema.GEOMETRY}, int(starts[-1]), block_rows)

    def iter_jobs() -> Iterator[Job]:
        for first_block in range(0, len(group), blocks_per_job):
            block_indices = range(first_block, min(first_block + blocks_per_job, len(group)))
            low = int(np.searchsorted(starts, group.get_block_rows(first_block).start, "right")) - 1
            high = int(np.searchsorted(starts, group.get_block_rows(block_indices[-1]).stop))
            arguments = group, block_indices, selections[low:high], int(starts[low])
            yield Job.from_call(None, store_geometry, *arguments)

    workload = Workload(points / _POINTS_PER_SECOND, len(group) // blocks_per_job)
    deque(executor.run(iter_jobs(), workload, ordered=False), maxlen=0)
    return group


def store_geometry(
    group: ArrayGroup, indices: range, selections: Sequence[Selection], first_row: int
) -> None:
    """Write the geometry blocks `indices` from the staged `selections`, which start at `first_row`."""
    with translate_write_errors(group.path):
        require_identity(group.path, group.identity)
        records = []
        for block, selected_rows in selections:
            staged = block.load_records() if len(selected_rows) else []
            records += [staged[row] for row in selected_rows.tolist()]
        for block_index in indices:
            rows = group.get_block_rows(block_index)
            texts = [to_base64(record) for record in records[rows.start - first_row : rows.stop - first_row]]
            group.write(block_index, {"geometry": np.array(texts, object)})
