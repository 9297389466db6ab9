"""Build a run in a store: create its code arrays, and fill them with new or reused codes."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import xarray

from formlets.coding.encode_stage import encode_partitions
from formlets.coding.partition import Partition, complete_blocks, encode_partition, find_pending_partitions
from formlets.coding.pursuit.methods import get_max_formlets, get_planned_formlets
from formlets.coding.run_dataset import read_status
from formlets.core import kinds, schema
from formlets.core.dataset import iter_shape_blocks
from formlets.core.options import CodingOptions
from formlets.engine.executor import Executor
from formlets.io.store_builder import StoreBuilder
from formlets.storage.array_group import ArrayGroup, clear_array_cache, create_array, write_array
from formlets.storage.fingerprints import hash_outlines
from formlets.storage.opening import open_dataset
from formlets.storage.path import StorePath
from formlets.storage.store import Store, StoredShapes
from formlets.storage.verification import InvalidBlocks
from formlets.storage.writer import Draft

BLOCK_ROWS = 4096
"""A block of codes uses about 20 files and directories, so a million outlines use about 5,000."""


class RunBuilder(StoreBuilder):
    """Adds a code for each shape."""

    kind = kinds.RUN

    def __init__(self, settings: CodingOptions) -> None:
        self.settings = settings
        self.run_settings = [settings]

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any]) -> Self:
        return cls(CodingOptions(**attributes["settings"]))

    def create_arrays(self, draft: Draft, row_count: int) -> dict[str, Any]:
        return create_code_arrays(draft.path, draft.header["identity"], self.run_settings[0], row_count)

    def fill_arrays(
        self, executor: Executor, store: Store, invalid_blocks: InvalidBlocks, previous_store: Store | None
    ) -> None:
        source = StoredShapes.from_store(store)
        runs = [
            (run, run.array_groups["codes"], settings)
            for run, settings in zip(store.runs, self.run_settings, strict=True)
        ]
        partitions = [
            find_pending_partitions(settings, source, codes, invalid_blocks[codes])
            for _, codes, settings in runs
        ]
        if previous_store and any(partitions):
            partitions = _reuse_codes(previous_store, store, partitions)
        encode_partitions(executor, [*itertools.chain(*partitions)], len(source) * len(runs))
        for run, codes, settings in runs:
            complete_blocks(settings, codes, invalid_blocks[codes])
            _trim_codes(run, settings)


def create_code_arrays(
    path: StorePath, identity: str, settings: CodingOptions, row_count: int, is_cell: bool = False
) -> dict[str, Any]:
    """Create the code arrays and return their listing. Existing codes and their block size are kept.

    With `is_cell`, also create `name` and `seconds`, which each sweep cell stores.
    """
    variables = _declare_code_variables(settings, is_cell)
    existing_section = (path.read_attributes() or {}).get("sections", {}).get("codes")
    block_rows = existing_section["block"] if existing_section else min(BLOCK_ROWS, row_count)
    has_variable_length = get_max_formlets(settings) > get_planned_formlets(settings)
    ragged = tuple(name for name in variables if name in schema.FORMLET_VARIABLES and has_variable_length)
    codes = ArrayGroup(path, "codes", tuple(variables), row_count, block_rows, identity, ragged)
    codes.create(variables, schema.get_code_sizes(row_count, get_max_formlets(settings)))
    for name, values in schema.build_code_coordinates(get_max_formlets(settings)).items():
        write_array(path, name, values, (name,))
    for name, constant in schema.get_constant_variables(settings.basis, settings.method).items():
        create_array(path / name, constant, [row_count], (row_count,))
    return codes.listing


def hash_row_outlines(table: xarray.Dataset) -> list[bytes]:
    """Return the digest of each row's outline."""
    blocks = iter_shape_blocks(table[["geometry", "y_down"]])
    return [digest for block in blocks for digest in hash_outlines(block)]


def _trim_codes(run: Store, settings: CodingOptions) -> None:
    """Truncate the dimension `formlet` of a finished run to the length of its longest code."""
    codes = run.array_groups["codes"]
    if not codes.ragged:
        return
    length = max(get_planned_formlets(settings), int(codes.read("formlet_count", slice(None)).max(initial=0)))
    if len(codes.read("formlet", slice(None))) != length:
        sizes = schema.get_code_sizes(codes.length, length)
        codes.create(_declare_code_variables(settings, run.is_cell), sizes)
        # The coordinate keeps its chunk size and is written last, so its length marks a completed trim.
        coordinate = schema.Variable.from_dtype(np.dtype(np.int64), "formlet", ("formlet",))
        create_array(run.path / "formlet", coordinate, [length], (get_max_formlets(settings),))
        clear_array_cache()


def _declare_code_variables(settings: CodingOptions, is_cell: bool) -> dict[str, schema.Variable]:
    cell_variables = {"name": schema.COLUMNS["name"], "seconds": schema.SECONDS}
    return (cell_variables if is_cell else {}) | schema.get_code_variables(settings.basis)


def _reuse_codes(previous: Store, store: Store, partitions: list[list[Partition]]) -> list[list[Partition]]:
    """Copy codes from a previous run or sweep with the same settings. Return the partitions left to encode.

    A code depends only on its outline and the settings. `partitions` and the result have one list per run.
    """
    previous_digests = hash_row_outlines(open_dataset(previous))
    digests = hash_row_outlines(open_dataset(store))
    remaining = []
    for previous_run, run_partitions in zip(previous.runs, partitions, strict=True):
        codes = open_dataset(previous_run)
        done_rows = np.flatnonzero(read_status(codes) == schema.DONE).tolist()
        row_by_digest = {previous_digests[row]: row for row in done_rows}
        previous_rows = np.array([row_by_digest.get(digest, -1) for digest in digests], int)
        pending_partitions = []
        for partition in run_partitions:
            partition = _with_reused_codes(partition, codes, previous_rows[partition.rows])
            if partition.rows_to_code:
                pending_partitions.append(partition)
            else:
                encode_partition(partition)
        remaining.append(pending_partitions)
    return remaining


def _with_reused_codes(partition: Partition, codes: xarray.Dataset, previous_rows: np.ndarray) -> Partition:
    rows = np.flatnonzero(previous_rows >= 0)
    if not len(rows):
        return partition
    names = [*schema.get_code_variables(partition.settings.basis), "seconds"]
    values = {name: codes.variables[name][previous_rows[rows]].values for name in names if name in codes}
    values.setdefault("formlet_count", np.isfinite(values["gain"]).sum(axis=1))
    return replace(partition, reused_rows=tuple(rows.tolist()), reused_values=values)
