"""Read an input's files on workers, and stage the shapes on disk until row indices can be assigned."""

import itertools
import json
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from formlets.core.errors import FormletsError
from formlets.core.shapes import Shapes
from formlets.core.spool import Spool, deserialize_records, deserialize_shapes, serialize_shapes
from formlets.engine.executor import Executor, Workload
from formlets.engine.jobs import Job
from formlets.io.reading.batches import FileBatch
from formlets.io.reading.input import Input
from formlets.storage.path import StorePath, translate_write_errors

_STAGED_POINTS = 1 << 17


class StagedBlock(NamedTuple):
    """A block of shapes staged in two files of `directory`, table and geometry, with their checksums."""

    directory: StorePath
    name: str
    rows: int
    points: int
    checksums: dict[str, int]
    left_out: dict[str, int]

    def read_file(self, part: str) -> bytes:
        data = (self.directory / f"{self.name}.{part}").read()
        if zlib.crc32(data) != self.checksums[part]:
            raise FormletsError(f"{self.directory / self.name} is damaged. Run the same command again.")
        return data

    def load(self, with_points: bool) -> Shapes:
        geometry = self.read_file("geometry") if with_points else None
        return deserialize_shapes(self.read_file("table"), geometry).with_left_out(self.left_out)

    def load_records(self) -> list[bytes]:
        return deserialize_records(self.read_file("geometry"))


def stage_input(executor: Executor, data: Input, directory: StorePath) -> list[StagedBlock]:
    """Stage the input in `directory` and return its blocks. Batches from a previous attempt are reused."""
    if not data.sources:
        return _write_staged_blocks(data.get_memory_blocks(), directory, "memory")
    batches = data.make_batches()
    workload = _start_reading(executor, batches)
    jobs = (_make_read_job(executor, i, stage_batch, batch, directory, i) for i, batch in enumerate(batches))
    staged = {}
    for index, blocks in executor.run(jobs, workload, ordered=False):
        staged[index] = blocks
        executor.progress.advance(len(batches[index].sources))
    return [block for index in range(len(batches)) for block in staged[index]]


def stream_input(executor: Executor, data: Input) -> Iterator[Shapes]:
    """Yield the input's shapes in order, without a store. Workers read the files if there are many."""
    blocks = _read_files(executor, data.make_batches()) if data.sources else iter(data.get_memory_blocks())
    for block in blocks:
        if not data.small_object_filter.update(block):
            yield data.apply(block)
            continue
        # Small objects can be identified only after all remaining blocks have been observed.
        with Spool(itertools.chain([block], _iter_observed_blocks(blocks, data))) as spool:
            spooled_blocks = itertools.chain([Shapes.of([], spool.left_out)], spool.iter_raw_blocks())
            yield from map(data.apply, spooled_blocks)
    data.finish()


def _iter_observed_blocks(blocks: Iterable[Shapes], data: Input) -> Iterator[Shapes]:
    for block in blocks:
        data.small_object_filter.update(block)
        yield block


def _read_files(executor: Executor, batches: list[FileBatch]) -> Iterator[Shapes]:
    workload = _start_reading(executor, batches)
    results: Iterable[tuple[FileBatch, Iterable[Shapes]]]
    if executor.is_serial(workload):
        # A job would hold all blocks of a large file at once.
        results = ((batch, batch.read_blocks()) for batch in batches)
    else:
        jobs = (_make_read_job(executor, batch, _read_batch, batch) for batch in batches)
        results = executor.run(jobs, workload)
    for batch, blocks in results:
        yield from blocks
        executor.progress.advance(len(batch.sources))


def _start_reading(executor: Executor, batches: list[FileBatch]) -> Workload:
    sources = [source for batch in batches for source in batch.sources]
    # Image decoding and contour tracing release the GIL; text parsing does not.
    are_images = all(source.is_image for source in sources)
    executor.progress.start_stage("Reading", "files", len(sources))
    seconds = sum(source.estimated_seconds for source in sources)
    return Workload(seconds, len(batches), releases_gil=are_images)


def _read_batch(batch: FileBatch) -> list[Shapes]:
    return list(batch.read_blocks())


def _discard_batch(batch: FileBatch) -> None:
    deque(batch.read_blocks(), maxlen=0)


def _make_read_job(
    executor: Executor, subject: Any, function: Callable[..., Any], batch: FileBatch, *args: Any
) -> Job:
    """Return the job ``function(batch, *args)``. Its retry marks the files that kill a worker as failed."""

    def make_job(batch: FileBatch, retry: Callable[[], Job] | None = None) -> Job:
        description = str(batch.sources[0].path)
        return Job.from_call(subject, function, batch, *args, description=description, retry=retry)

    def make_retry() -> Job:
        probes = (Job.from_call(s, _discard_batch, replace(batch, sources=(s,))) for s in batch.sources)
        return make_job(replace(batch, fatal_sources=executor.find_fatal_subjects(probes)))

    return make_job(batch, make_retry)


def stage_batch(batch: FileBatch, directory: StorePath, batch_index: int) -> list[StagedBlock]:
    """Stage one batch and return its blocks. The JSON listing is written last, to mark completion."""
    listing = directory / f"{batch_index}.json"
    try:
        blocks = [StagedBlock(directory, *fields) for fields in json.loads(listing.read())]
        for block in blocks:
            for part in block.checksums:
                block.read_file(part)
    except FileNotFoundError, ValueError, TypeError, FormletsError:
        blocks = _write_staged_blocks(batch.read_blocks(), directory, str(batch_index))
        with translate_write_errors(directory):
            listing.write(json.dumps([block[1:] for block in blocks]).encode())
    return blocks


def _write_staged_blocks(blocks: Iterable[Shapes], directory: StorePath, prefix: str) -> list[StagedBlock]:
    staged: list[StagedBlock] = []
    for block in _join_small_blocks(blocks):
        name = f"{prefix}-{len(staged)}"
        files = dict(zip(("table", "geometry"), serialize_shapes(block), strict=True))
        with translate_write_errors(directory):
            for part, data in files.items():
                (directory / f"{name}.{part}").write(data)
        checksums = {part: zlib.crc32(data) for part, data in files.items()}
        left_out = dict(block.left_out)
        staged.append(StagedBlock(directory, name, len(block), len(block.rings.xy), checksums, left_out))
    return staged


def _join_small_blocks(blocks: Iterable[Shapes]) -> Iterator[Shapes]:
    """Concatenate small blocks, so that many small input files do not produce as many staged files."""
    pending_blocks: list[Shapes] = []
    point_count = 0
    for block in blocks:
        pending_blocks.append(block)
        point_count += len(block.rings.xy)
        if point_count >= _STAGED_POINTS:
            yield Shapes.concat(pending_blocks)
            pending_blocks = []
            point_count = 0
    if pending_blocks:
        yield Shapes.concat(pending_blocks)
