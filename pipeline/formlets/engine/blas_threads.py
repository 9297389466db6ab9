"""Limit BLAS to one thread while a command runs.

Commands have their own thread pools. NumPy and SciPy each add a BLAS pool whose idle threads busy-wait,
which can double a command's run time on these small matrices.
"""

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

_LOCK = threading.Lock()
_LIMIT = contextlib.ExitStack()
_reference_count = 0


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, unless OPENBLAS_NUM_THREADS is set.

    The limit is process-wide and reference-counted: the first command sets it and the last one removes it.
    """
    global _reference_count
    with _LOCK:
        if not _reference_count and "OPENBLAS_NUM_THREADS" not in os.environ:
            _LIMIT.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
        _reference_count += 1
    try:
        yield
    finally:
        with _LOCK:
            _reference_count -= 1
            if not _reference_count:
                _LIMIT.close()


def with_single_threaded_blas[Command: Callable[..., Any]](command: Command) -> Command:
    """Decorate a command that does linear algebra outside an executor with `limit_blas_threads`."""
    return limit_blas_threads()(command)


@functools.cache
def _get_threadpool_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    # The controller detects only libraries that are already loaded.
    importlib.import_module("scipy.linalg")
    return ThreadpoolController()
