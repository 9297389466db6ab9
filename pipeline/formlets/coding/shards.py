"""Build a task graph that shards each dictionary scan of a partition across several tasks.

Each shard has a copy of the pursuit. At each step it merges the best candidates of all shards by score and
index, exactly as an unsharded scan ranks them, adds the winning formlet and scans its part of the dictionary.
A step therefore costs one round of small messages, and the codes are bitwise identical to unsharded ones.
"""

import contextlib
import copy
import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

from dask.task_spec import TaskRef

from formlets.coding.encode_batch import (
    BATCH_RINGS,
    NUMERICAL_ERRORS,
    EncodeBatch,
    encode_shapes,
    warm_up_kernels,
)
from formlets.coding.partition import Partition, save_partition
from formlets.coding.pursuit.methods import get_planned_formlets
from formlets.coding.run_dataset import Values
from formlets.core.options import CodingOptions
from formlets.engine.jobs import Job
from formlets.kernels.codec.candidates import Ranking, merge_rankings

_FAN_IN = 8
# For this few rows, sending the full state is faster than extracting the rankings in a separate task.
_MAX_ROWS_WITHOUT_EXTRACTION = 8


class ShardResult(NamedTuple):
    """One ranking per unfinished pursuit, the CPU time of the scan, and the shard's encoding state."""

    rankings: list[Ranking]
    seconds: float
    encode_batch: EncodeBatch | None = None


def build_sharded_job(partition: Partition, shard_count: int) -> Job:
    job = Job(partition)
    results = []
    for first_row in range(0, len(partition), BATCH_RINGS):
        states = [job.add_task(_start_batch, partition, first_row, lane=0)] * shard_count
        scans: list[TaskRef] = []
        for _ in range(get_planned_formlets(partition.settings)):
            states = [
                job.add_task(_run_shard_step, state, partition.settings, i, shard_count, *scans, lane=i)
                for i, state in enumerate(states)
            ]
            scans = states
            if len(partition) > _MAX_ROWS_WITHOUT_EXTRACTION:
                scans = [job.add_task(_merge_scan_results, state, lane=i) for i, state in enumerate(states)]
            while len(scans) > _FAN_IN:
                batches = itertools.batched(scans, _FAN_IN, strict=False)
                scans = [job.add_task(_merge_scan_results, *batch) for batch in batches]
        results.append(job.add_task(_finish_batch, states[0], partition, first_row, *scans, lane=0))
    job.add_task(save_partition, partition, *results)
    return job


def _start_batch(partition: Partition, first_row: int) -> ShardResult:
    """Return the initial state. `encode_batch` is None after a numerical error, here or in later steps."""
    try:
        return ShardResult([], 0, EncodeBatch(partition.load(first_row, BATCH_RINGS), partition.settings))
    except NUMERICAL_ERRORS:
        return ShardResult([], 0)


def _run_shard_step(
    state: ShardResult, settings: CodingOptions, shard: int, shard_count: int, *scans: ShardResult
) -> ShardResult:
    warm_up_kernels(settings)
    encode_batch = _advance_batch(state.encode_batch, scans)
    start_time = time.thread_time()
    unfinished = encode_batch.batch.active_pursuits if encode_batch and encode_batch.batch else []
    rankings = [p.dictionary.scan(p.views, p.top_k, shard, shard_count) for p in unfinished if p.dictionary]
    return ShardResult(rankings, time.thread_time() - start_time, encode_batch)


def _merge_scan_results(*scans: ShardResult) -> ShardResult:
    """Merge the shards' rankings for each pursuit.

    Copies on different processors may diverge in their number of pursuits or views. No rankings are returned
    in that case, so `_advance_batch` fails and the batch is encoded without sharding.
    """
    try:
        rankings = [*map(merge_rankings, *(scan.rankings for scan in scans), strict=True)]
    except ValueError:
        rankings = []
    return ShardResult(rankings, sum(scan.seconds for scan in scans))


def _advance_batch(encode_batch: EncodeBatch | None, scans: Sequence[ShardResult]) -> EncodeBatch | None:
    """Return a copy of `encode_batch` with the best formlets added, or None on a numerical error."""
    if not (scans and encode_batch and encode_batch.batch and encode_batch.batch.active_pursuits):
        return encode_batch
    start_time = time.thread_time()
    # Dask may run a task twice, so its input must not be mutated.
    batch = copy.deepcopy(encode_batch.batch)
    encode_batch = copy.copy(encode_batch)
    try:
        best = _merge_scan_results(*scans)
        for pursuit, (_, index) in zip(batch.active_pursuits, best.rankings, strict=True):
            assert pursuit.dictionary is not None
            pursuit.advance(pursuit.dictionary.build_formlets(index))
    except NUMERICAL_ERRORS:
        return None
    encode_batch.batch = batch
    encode_batch.seconds = encode_batch.seconds + best.seconds + time.thread_time() - start_time
    return encode_batch


def _finish_batch(state: ShardResult, partition: Partition, first_row: int, *scans: ShardResult) -> Values:
    with contextlib.suppress(*NUMERICAL_ERRORS):
        if (encode_batch := _advance_batch(state.encode_batch, scans)) is not None:
            return copy.deepcopy(encode_batch).finish()
    return encode_shapes(partition.load(first_row, BATCH_RINGS), partition.settings)
