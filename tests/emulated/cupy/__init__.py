"""A fake of the CuPy API subset that the project uses. It compiles CUDA source for the host."""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

device_state = SimpleNamespace(
    free=1 << 30, largest_array=1 << 30, status=0, launches=[], downloads=0, major=9, error=None, opened=False
)
"""Emulated device state, which tests configure and inspect."""
Path(os.environ.get("CUPY_CACHE_DIR") or Path.home() / ".cupy" / "kernel_cache").mkdir(
    parents=True, exist_ok=True
)


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        self.status = status


class CUDADriverError(RuntimeError):
    pass


class CompileException(Exception):
    pass


class DeviceArray:
    """Not an ndarray subclass, so that mixing host and device arrays fails as it does in CuPy."""

    def __init__(self, values):
        _open_device()
        if values.nbytes > device_state.largest_array:
            raise OutOfMemoryError
        self.values, self.shape = values, values.shape

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return DeviceArray(self.values[index])


ndarray = DeviceArray


def asarray(values):
    return DeviceArray(values.copy(order="K"))


def zeros(shape, dtype):
    return DeviceArray(np.zeros(shape, dtype))


def empty(shape, dtype):
    return DeviceArray(np.full(shape, 2**62).astype(dtype))


def asnumpy(array):
    device_state.downloads += 1
    return array.values.copy()


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=lambda: 0)


@functools.cache
def _compile_library(source):
    for name in re.findall(r"__global__ void \S+ (\w+)\(", source):
        source += (
            f'extern "C" int run_{name}(int* shape, void** values, int* sizes, int count)'
            f"{{ return launch({name}, shape, values, sizes, count); }}\n"
        )
    with tempfile.TemporaryDirectory() as directory:
        flags = [
            "-std=c++20",
            "-O1",
            "-shared",
            "-fPIC",
            "-fno-gnu-unique",
            "-Wl,-Bsymbolic",
            "-o",
            f"{directory}/kernels.so",
        ]
        header = ["-include", Path(__file__).with_name("device.hpp")]
        subprocess.run(["g++", *flags, *header, "-x", "c++", "-"], input=source, text=True, check=True)
        return ctypes.CDLL(f"{directory}/kernels.so")


class RawKernel:
    def __init__(self, code, name, options=()):
        self._name, self._run = name, getattr(_compile_library(code), f"run_{name}")

    def __call__(self, grid, block, args):
        assert min(grid) > 0
        assert all(a.values.flags.c_contiguous for a in args if isinstance(a, DeviceArray))
        device_state.launches.append((self._name, grid))
        boxes = [np.array(a.values.ctypes.data if isinstance(a, DeviceArray) else a) for a in args]
        shape, sizes = np.int32([*(*grid, 1)[:2], *block]), np.int32([box.nbytes for box in boxes])
        values = np.uint64([box.ctypes.data for box in boxes])
        status = self._run(
            *(ctypes.c_void_p(array.ctypes.data) for array in (shape, values, sizes)), len(args)
        )
        assert status == 0, ["", "wrong arguments", "unmatched barriers"][status]


def _open_device():
    device_state.opened = True
    if device_state.error:
        raise device_state.error


def _get_device_count():
    if device_state.status:
        raise CUDARuntimeError(device_state.status)
    return len(os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(","))


cuda = SimpleNamespace(
    Stream=SimpleNamespace(ptds=contextlib.nullcontext(SimpleNamespace(synchronize=lambda: None))),
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    nvrtc=SimpleNamespace(getSupportedArchs=lambda: (75, 80, 90), NVRTCError=CompileException),
    compiler=SimpleNamespace(CompileException=CompileException),
    driver=SimpleNamespace(CUDADriverError=CUDADriverError),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        getDeviceCount=_get_device_count,
        getDeviceProperties=lambda _: {"name": b"Tesla", "major": device_state.major, "minor": 0},
        memGetInfo=lambda: _open_device() or (device_state.free, 1 << 30),
    ),
)
