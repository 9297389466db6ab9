"""Compile kernels with Numba, and cache them on disk."""

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import llvmlite.binding
import numba
import numba.core.cpu
import platformdirs

from formlets.core.errors import FormletsError

_PACKAGE = Path(__file__).parents[1]

# fastmath is off, so that results do not depend on how a loop is vectorised.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# Kernels do not allocate, so Numba's runtime and its reference counting can be disabled. The `_nrt` option
# is private. If it is missing, kernels give the same results more slowly.
_CAN_DISABLE_RUNTIME = hasattr(getattr(numba.core.cpu, "CPUTargetOptions", None), "_nrt")
_OPTIONS |= {"_nrt": False} if _CAN_DISABLE_RUNTIME else {}
_LOCK_TIMEOUT_SECONDS = 60


@functools.cache
def compute_source_digest(*directories: str) -> str:
    """Return a hash of the Python and CUDA sources in these directories of the package."""
    sources = (source for name in directories for source in sorted((_PACKAGE / name).rglob("*.[pc][yu]")))
    return hashlib.sha256("".join(source.read_text("utf-8") for source in sources).encode()).hexdigest()


@functools.cache
def ensure_cache_directory() -> Path | None:
    """Create and return the cache directory for this source and CPU, or None if it is not writable.

    Numba does not invalidate its cache when a callee in another file changes, so the directory name
    includes the hash of all kernel sources.
    """
    digest = hashlib.sha256(compute_source_digest("kernels").encode())
    processor = llvmlite.binding.get_host_cpu_name(), llvmlite.binding.get_host_cpu_features().flatten()
    digest.update(repr((processor, numba.__version__, sys.version_info[:2])).encode())
    root = os.environ.get("FORMLETS_CACHE_DIR") or platformdirs.user_cache_dir("formlets")
    directory = Path(root) / digest.hexdigest()[:16]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return None
    return directory


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    config: Any = numba.config
    if config.DISABLE_JIT:
        return cast(Function, _raise_jit_disabled)
    dispatcher: Any = numba.njit(**_OPTIONS)(function)
    if (directory := ensure_cache_directory()) is None:
        return dispatcher
    previous_directory = config.CACHE_DIR
    config.CACHE_DIR = str(directory)
    try:
        dispatcher.enable_caching()
    finally:
        config.CACHE_DIR = previous_directory
    _patch_cache(getattr(dispatcher, "_cache", None), directory / f"{function.__name__}.saving")
    return dispatcher


def _raise_jit_disabled(*_: Any) -> None:
    raise FormletsError("NUMBA_DISABLE_JIT is set, but formlets' kernels only run compiled. Unset it.")


def _patch_cache(cache: Any, lock_path: Path) -> None:
    """Patch Numba's cache to load faster and to lock on writes. Methods that `cache` lacks are skipped."""
    if _CAN_DISABLE_RUNTIME and hasattr(cache, "_load_overload"):
        # `load_overload` imports the whole compiler, which takes a quarter of a short command's run time.
        # Cached code without the runtime does not need it, and compilation imports it anyway.
        cache.load_overload = cache._load_overload
    if hasattr(cache, "save_overload"):
        cache.save_overload = functools.partial(_save_with_lock, cache.save_overload, lock_path)


def _save_with_lock(save: Callable[..., None], lock_path: Path, *arguments: Any) -> None:
    """Call `save` while holding the lock, or skip it if another writer holds the lock.

    Concurrent writers could pair one's cache index with the other's machine code.
    """
    with contextlib.suppress(OSError):
        if time.time() - lock_path.stat().st_mtime > _LOCK_TIMEOUT_SECONDS:
            lock_path.rmdir()
    with contextlib.suppress(OSError):
        lock_path.mkdir()
        try:
            save(*arguments)
        finally:
            lock_path.rmdir()


def compile_routine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that is inlined into its callers, so that vectors stay in registers."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))
