"""Partitions: the rows that one job encodes, with their source and target."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from formlets.coding.encode_batch import encode_shapes
from formlets.coding.planning import choose_partition_size, split_rows
from formlets.coding.run_dataset import Values
from formlets.core import schema
from formlets.core.errors import ResumableError
from formlets.core.options import CodingOptions
from formlets.core.shapes import Shapes
from formlets.engine.worker_checks import get_build_id, require_build
from formlets.kernels.geometry.rings import pad_with_nan
from formlets.storage.array_group import INTACT, ArrayGroup, require_identity
from formlets.storage.journal import Journal, concatenate_values
from formlets.storage.path import translate_write_errors
from formlets.storage.store import StoredShapes

_FATAL_MESSAGE = "crashed every worker that tried to code it."
_REUSED_MESSAGE = "has a code already."


@dataclass(frozen=True, eq=False)
class Partition:
    """Rows within one block of a store's codes, or in-memory shapes if `target` is None.

    Attributes
    ----------
    fatal_rows : tuple of int
        Rows known to crash a worker, relative to the start of the partition.
    reused_rows, reused_values
        Rows whose codes are copied from a previous run, indexed in the same way, and those codes.
    """

    settings: CodingOptions
    rows: slice
    source: Shapes | StoredShapes
    target: ArrayGroup | None = None
    fatal_rows: tuple[int, ...] = ()
    reused_rows: tuple[int, ...] = ()
    reused_values: Values = field(default_factory=dict)
    build_id: str = field(default_factory=get_build_id)

    def __len__(self) -> int:
        return self.rows.stop - self.rows.start

    @property
    def rows_to_code(self) -> int:
        """The number of rows whose codes are not reused from a previous store."""
        return len(self) - len(self.reused_rows)

    def load(self, first: int = 0, count: int | None = None) -> Shapes:
        """Load `count` rows from `first` (default: all). A message excludes each fatal or reused row."""
        require_build(self.build_id)
        stop = len(self) if count is None else min(first + count, len(self))
        if isinstance(self.source, Shapes):
            shapes = self.source[first:stop]
        else:
            require_identity(self.source.table.path, self.source.table.identity)
            shapes = self.source[self.rows.start + first : self.rows.start + stop]
        rows = np.arange(first, stop)
        messages = np.where(np.isin(rows, self.fatal_rows), _FATAL_MESSAGE, shapes.columns["message"])
        messages = np.where(np.isin(rows, self.reused_rows), _REUSED_MESSAGE, messages)
        return shapes.with_columns(message=messages)


def save_partition(partition: Partition, *parts: Values) -> Values | None:
    """Write a partition's codes to its target, or return them if it has no target."""
    values = concatenate_values(parts)
    for name, reused in partition.reused_values.items():
        if name in schema.FORMLET_VARIABLES:
            values[name] = pad_with_nan(values[name], reused.shape[1])
            reused = pad_with_nan(reused, values[name].shape[1])
        values[name][list(partition.reused_rows)] = reused
    target = partition.target
    if target is None:
        return values
    block_index = partition.rows.start // target.block
    with translate_write_errors(target.path):
        require_identity(target.path, target.identity)
        if partition.rows == target.get_block_rows(block_index):
            target.write(block_index, values)
        else:
            # The task that saves the last partition of a block finds all of them and writes the block.
            Journal(target).save(partition.rows, values)
            Journal(target).complete(block_index, split_block(partition.settings, target, block_index))
    return None


def split_block(settings: CodingOptions, codes: ArrayGroup, block_index: int) -> list[slice]:
    """Return the row slice of each partition of a block."""
    return split_rows(codes.get_block_rows(block_index), choose_partition_size(settings, codes.length))


def find_pending_partitions(
    settings: CodingOptions, source: StoredShapes, codes: ArrayGroup, blocks: Iterable[int]
) -> list[Partition]:
    """Return the partitions of `blocks` that are not in the journal yet."""
    journal = Journal(codes)
    journaled_blocks = set(journal.list_blocks())
    return [
        Partition(settings, rows, source, codes)
        for block_index in blocks
        for rows in split_block(settings, codes, block_index)
        if block_index not in journaled_blocks or journal.load(rows) is None
    ]


def complete_blocks(settings: CodingOptions, codes: ArrayGroup, blocks: Iterable[int]) -> None:
    """Merge any of `blocks` still in the journal, as after an interruption just before the block write."""
    journal = Journal(codes)
    for block_index in set(blocks) & set(journal.list_blocks()):
        is_complete = journal.complete(block_index, split_block(settings, codes, block_index))
        if not is_complete and codes.check_block(block_index) != INTACT:
            raise ResumableError(
                f"Some finished work is missing from {journal.directory}. Run the same command again."
            )
    journal.directory.remove()


def encode_partition(partition: Partition) -> Values | None:
    return save_partition(partition, encode_shapes(partition.load(), partition.settings))


def probe_row(partition: Partition, row: int) -> None:
    """Encode one row to test whether it crashes the worker."""
    encode_shapes(partition.load(row, 1), partition.settings)
