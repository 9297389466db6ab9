"""The encode stage: run partitions, and retry those that crash a worker."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from formlets.coding import planning
from formlets.coding.encode_batch import warm_up_kernels
from formlets.coding.partition import Partition, encode_partition, probe_row
from formlets.coding.run_dataset import Values
from formlets.coding.shards import build_sharded_job
from formlets.core.options import CodingOptions
from formlets.core.shapes import Shapes
from formlets.engine.executor import Executor, Workload
from formlets.engine.jobs import Job
from formlets.storage.journal import concatenate_values


def encode_partitions(
    executor: Executor, partitions: Sequence[Partition], total_rows: int
) -> dict[Partition, Values]:
    """Encode the pending partitions of `total_rows` rows. Return the codes of those without a store."""
    results: dict[Partition, Values] = {}
    if not partitions:
        return results
    all_settings = dict.fromkeys(partition.settings for partition in partitions)
    for settings in all_settings if executor.is_local else ():
        # Fill the kernel cache for the workers. Use the CPU, since a GPU may be in exclusive-process mode.
        warm_up_kernels(replace(settings, device="cpu"))
    requested_shards = executor.options.specified.get("dictionary_shards")
    workers = executor.workers
    shard_counts = [
        planning.choose_shard_count(p.settings, len(p), len(partitions), workers, requested_shards)
        for p in partitions
    ]
    row_seconds = {settings: planning.estimate_seconds_per_outline(settings) for settings in all_settings}
    workload = Workload(sum(row_seconds[p.settings] * p.rows_to_code for p in partitions), sum(shard_counts))
    rows_to_code = sum(partition.rows_to_code for partition in partitions)
    executor.mark_last_stage()
    executor.progress.start_stage("Coding", "outlines", total_rows, total_rows - rows_to_code)
    jobs = (
        replace(_make_encode_job(partition, count), retry=functools.partial(_make_retry, executor, partition))
        for partition, count in zip(partitions, shard_counts, strict=True)
    )
    for partition, values in executor.run(jobs, workload, ordered=False):
        executor.progress.advance(partition.rows_to_code)
        if values is not None:
            results[partition] = values
    return results


def _make_encode_job(partition: Partition, shard_count: int) -> Job:
    if shard_count > 1:
        job = build_sharded_job(partition, shard_count)
    else:
        job = Job.from_call(partition, encode_partition, partition)
    description = f"rows {partition.rows.start:,} to {partition.rows.stop - 1:,}"
    return replace(job, needs_gpu=partition.settings.device == "gpu", description=description)


def _make_retry(executor: Executor, partition: Partition) -> Job:
    """Find the rows that kill a worker, and return a job that marks them as failed and encodes the others."""
    executor.progress.notify("A partition repeatedly killed its worker. Retrying its outlines one at a time.")
    needs_gpu = partition.settings.device == "gpu"
    rows = range(len(partition))
    fatal_rows = executor.find_fatal_subjects(
        Job.from_call(row, probe_row, partition, row, needs_gpu=needs_gpu) for row in rows
    )
    return replace(_make_encode_job(replace(partition, fatal_rows=fatal_rows), 1), subject=partition)


def encode_in_memory(executor: Executor, shapes: Shapes, settings: CodingOptions) -> Values:
    """Encode shapes without a store, and return the code variables."""
    slices = planning.split_rows(slice(0, len(shapes)), planning.choose_partition_size(settings, len(shapes)))
    unlabelled = replace(shapes, labels={})
    partitions = [Partition(settings, rows, unlabelled[rows]) for rows in slices]
    results = encode_partitions(executor, partitions, len(shapes))
    return concatenate_values([results[partition] for partition in partitions])
