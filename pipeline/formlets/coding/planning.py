"""Estimate run time, and split the work into partitions and shards."""

import math

from formlets.coding.pursuit.methods import can_run_entirely_on_gpu, get_method, get_planned_formlets
from formlets.core.options import CodingOptions
from formlets.kernels.codec.basis import BASES
from formlets.kernels.codec.candidates import Dictionary

# Rough single-core timings for 32 formlets. They affect only the plan, never the codes.
_PURSUIT_SECONDS = {"fast": 0.002, "refined": 0.012, "best": 0.3, "descent": 0.008, "dictionary": 0.002}
_OVERHEAD_SECONDS = 0.0003
_PAIRS_PER_SECOND = {"cpu": 7e9, "gpu": 1e12}
_MIN_SHARD_SECONDS = 0.01
_MAX_ROWS = 2048


def _estimate_formlet_count(settings: CodingOptions) -> float:
    """Estimate the number of formlets in a code. Error scales roughly as that number to the power −1.6."""
    k = get_planned_formlets(settings)
    return min(k, 32 * (0.0004 / settings.max_error) ** (1 / 1.6)) if settings.max_error else k


def _estimate_scan_seconds(settings: CodingOptions) -> float:
    """Estimate the time of one dictionary scan for one outline."""
    method = get_method(settings)
    if not (method.grid and method.scales):
        return 0
    candidates = len(Dictionary(BASES[settings.basis], method.grid, method.scales))
    points = method.count_points(int(_estimate_formlet_count(settings)))
    return method.depths * method.beam * candidates * points / _PAIRS_PER_SECOND[settings.device]


def estimate_seconds_per_outline(settings: CodingOptions) -> float:
    length = _estimate_formlet_count(settings) / 32
    pursuit_seconds = _PURSUIT_SECONDS[settings.method] * max(length, length**1.5)
    return _OVERHEAD_SECONDS + pursuit_seconds + 32 * length * _estimate_scan_seconds(settings)


def choose_partition_size(settings: CodingOptions, row_count: int) -> int:
    """Return the maximum number of rows in a partition.

    It is independent of the worker count, so that a run can resume on any cluster.
    """
    outline_seconds = estimate_seconds_per_outline(settings)
    # Both the number and the duration of partitions grow with the job, up to 10 s per partition.
    seconds = min(max(math.sqrt(outline_seconds * row_count) / 6, 0.4), 10)
    return int(min(max(seconds // outline_seconds, 1), _MAX_ROWS))


def split_rows(rows: slice, max_rows: int) -> list[slice]:
    """Split `rows` into the fewest equal slices of at most `max_rows` rows."""
    count = rows.stop - rows.start
    size = math.ceil(count / max(math.ceil(count / max_rows), 1)) or 1
    return [slice(start, min(start + size, rows.stop)) for start in range(rows.start, rows.stop, size)]


def choose_shard_count(
    settings: CodingOptions, row_count: int, partition_count: int, worker_count: int, requested: int | None
) -> int:
    """Return the number of dictionary shards for a partition: enough to occupy otherwise idle workers."""
    step_seconds = row_count * _estimate_scan_seconds(settings)
    if not step_seconds or can_run_entirely_on_gpu(settings):
        return 1
    useful_count = min(worker_count // max(partition_count, 1), int(step_seconds / _MIN_SHARD_SECONDS))
    return requested or max(useful_count, 1)
