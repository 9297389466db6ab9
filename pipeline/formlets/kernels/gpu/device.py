"""Load CuPy, check for a usable GPU, and translate CUDA errors."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from formlets.core.errors import FormletsError, ResumableError, describe_import_failure, format_error

_NO_DEVICE = 100
_FOR_CUDA_12 = "pip install 'cupy-cuda12x[ctk]'"
_INSTALL = (
    f"Run {_FOR_CUDA_12}, or 'cupy-cuda13x[ctk]' if nvidia-smi shows CUDA 13 and the GPU is Turing or later."
)


@functools.cache
def load_cupy() -> Any:
    """Import and return CuPy, after checking that it has a GPU for which it can compile."""
    _ensure_kernel_cache()
    try:
        import cupy
    except (ImportError, OSError, RuntimeError) as error:
        state = describe_import_failure("cupy", error)
        raise FormletsError(f'`device="gpu"` needs CuPy, which {state}. {_INSTALL}') from error
    try:
        gpu_count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status != _NO_DEVICE:
            raise FormletsError(
                '`device="gpu"` needs an NVIDIA driver, '
                f"and it is missing or too old for this CuPy ({error}). "
                "Install the driver from your distribution or from NVIDIA, until nvidia-smi shows the GPU."
            ) from error
        gpu_count = 0
    if not gpu_count:
        raise FormletsError(
            '`device="gpu"` needs an NVIDIA GPU, and the driver shows none. Check CUDA_VISIBLE_DEVICES; '
            "on a cluster, request a GPU (in SLURM, --gres=gpu:1)."
        )
    try:
        min_architecture = min(cupy.cuda.nvrtc.getSupportedArchs())
    except (ImportError, RuntimeError, OSError) as error:
        raise FormletsError(
            f'`device="gpu"` needs CUDA\'s compiler library, NVRTC ({format_error(error)}). {_INSTALL}'
        ) from error
    with _translate_errors(cupy):
        # Querying a GPU's properties does not create a CUDA context.
        for properties in map(cupy.cuda.runtime.getDeviceProperties, range(gpu_count)):
            if (architecture := 10 * properties["major"] + properties["minor"]) < min_architecture:
                remedy = (
                    f"Run pip uninstall cupy-cuda13x, and {_FOR_CUDA_12}."
                    if min_architecture >= 75
                    else "Use a newer GPU."
                )
                raise FormletsError(
                    f'`device="gpu"` cannot use the {properties["name"].decode()}: it is sm_{architecture}, '
                    f"and this CUDA compiles for sm_{min_architecture} and later. {remedy}"
                )
    return cupy


def _ensure_kernel_cache() -> None:
    """Use a temporary CuPy cache if the home directory is read-only, where importing CuPy would fail."""
    if "CUPY_CACHE_DIR" in os.environ:
        return
    try:
        (directory := Path.home() / ".cupy" / "kernel_cache").mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError, RuntimeError:
        os.environ["CUPY_CACHE_DIR"] = _get_temporary_directory().name


@functools.cache
def _get_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    """Return a temporary directory that exists until this process exits."""
    return tempfile.TemporaryDirectory(prefix="formlets-cupy-")


def translate_cuda_errors() -> contextlib.AbstractContextManager[None]:
    """Return a context manager that converts CUDA exceptions to `ResumableError`, with a one-line message."""
    return _translate_errors(load_cupy())


@contextlib.contextmanager
def _translate_errors(cupy: Any) -> Iterator[None]:
    cuda = cupy.cuda
    try:
        yield
    except (cuda.compiler.CompileException, cuda.nvrtc.NVRTCError, OSError) as error:
        raise ResumableError(
            f"CUDA could not compile or store its kernels: {format_error(error)}. {_INSTALL}"
        ) from error
    except (
        cuda.runtime.CUDARuntimeError,
        cuda.driver.CUDADriverError,
        cuda.memory.OutOfMemoryError,
    ) as error:
        raise ResumableError(
            f"The GPU failed: {format_error(error)}. Check with nvidia-smi whether another process uses it, "
            "then run the same command again."
        ) from error


def open_gpu() -> None:
    """Raise if this process cannot create a CUDA context, as on a busy GPU in exclusive-process mode."""
    with translate_cuda_errors():
        load_cupy().cuda.runtime.memGetInfo()


def count_gpus() -> int:
    return int(load_cupy().cuda.runtime.getDeviceCount())
