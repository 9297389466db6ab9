"""Checks that a worker runs before it accesses a store."""

import os
import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from formlets._version import __version__
from formlets.core.errors import FormletsError
from formlets.kernels.gpu.device import open_gpu
from formlets.kernels.jit import compute_source_digest

GPU_RESOURCE = "GPU"
"""The name of the Dask resource that a worker with a GPU declares, with a quantity of 1."""


def get_build_id() -> str:
    """Return the version and source digest. Installations with the same build id produce the same codes."""
    return f"formlets {__version__} (build {compute_source_digest('kernels', 'coding/pursuit')[:8]})"


def find_worker_problem(expected_build: str, inputs: Sequence[Path], find_problem: Callable[[], str]) -> str:
    """Return the reason that this worker cannot be used, or an empty string."""
    if get_build_id() != expected_build:
        return f"has {get_build_id()}, not {expected_build}"
    if problem := find_problem():
        return problem
    if missing_paths := [path for path in inputs if not os.path.lexists(path)]:
        return f"cannot access the input {missing_paths[0]}"
    return ""


def find_gpu_problem(dask_worker: Any) -> str:
    """Return the reason that this worker cannot use its GPU, or "" if it can or declares none."""
    if not dask_worker.state.total_resources.get(GPU_RESOURCE):
        return ""
    try:
        open_gpu()
    except FormletsError as error:
        return f"cannot use a GPU: {error.message.rstrip('.')}"
    return ""


def require_build(expected_build: str) -> None:
    """Raise if this worker has a different build. It may have joined after the initial check."""
    if get_build_id() != expected_build:
        raise FormletsError(f"The worker on {platform.node()} has {get_build_id()}, not {expected_build}.")
