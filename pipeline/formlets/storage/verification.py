"""Reread a store, and find the blocks that are unwritten or damaged."""

from collections.abc import Sequence
from typing import Any

from formlets.core.errors import FormletsError
from formlets.engine.executor import Executor, Workload
from formlets.engine.jobs import Job
from formlets.storage.array_group import DAMAGED, INTACT, ArrayGroup, clear_array_cache
from formlets.storage.store import REPAIR_ADVICE, Store

_BLOCKS_PER_JOB = 32
_SECONDS_PER_CHUNK = 0.002

InvalidBlocks = dict[ArrayGroup, dict[int, str]]
"""For each array group, the state of each block that is not intact."""


def find_damaged_blocks(
    executor: Executor, store: Store, groups: Sequence[ArrayGroup]
) -> list[dict[str, Any]]:
    """List the damaged blocks in `groups`, with their row ranges."""
    damaged = []
    for group, states in find_invalid_blocks(executor, groups).items():
        part = f"{group.path.url}/{group.name}".removeprefix(f"{store.path.url}/")
        for block_index, state in states.items():
            if state == DAMAGED:
                rows = group.get_block_rows(block_index)
                damaged.append({"part": part, "block": block_index, "start": rows.start, "stop": rows.stop})
    return damaged


def require_intact(executor: Executor, store: Store, groups: Sequence[ArrayGroup]) -> None:
    """Raise `FormletsError` if any block in `groups` is damaged."""
    if damage := find_damaged_blocks(executor, store, groups):
        raise FormletsError(f"{store.path} is damaged from row {damage[0]['start']:,}. {REPAIR_ADVICE}")


def find_invalid_blocks(executor: Executor, groups: Sequence[ArrayGroup]) -> InvalidBlocks:
    """Verify every block in `groups`, and return the state of those that are unwritten or damaged."""
    invalid_blocks: InvalidBlocks = {group: {} for group in groups}
    checks = [
        (group, range(first, min(first + _BLOCKS_PER_JOB, len(group))))
        for group in invalid_blocks
        for first in range(0, len(group), _BLOCKS_PER_JOB)
    ]
    seconds = _SECONDS_PER_CHUNK * sum(len(group) * len(group.variables) for group in invalid_blocks)

    executor.progress.start_stage("Checking", "blocks", sum(map(len, invalid_blocks)))
    jobs = (Job.from_call(check, check_blocks, *check) for check in checks)
    for (group, block_indices), states in executor.run(jobs, Workload(seconds, len(checks)), ordered=False):
        invalid_blocks[group] |= states
        executor.progress.advance(len(block_indices))
    return {group: dict(sorted(states.items())) for group, states in invalid_blocks.items()}


def check_blocks(group: ArrayGroup, block_indices: range) -> dict[int, str]:
    clear_array_cache()
    return {index: state for index in block_indices if (state := group.check_block(index)) != INTACT}
