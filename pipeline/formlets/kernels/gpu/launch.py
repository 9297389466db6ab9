"""Launch the CUDA kernels. Each host thread has its own stream, so one can scan while others refine."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from formlets.core.errors import ResumableError
from formlets.kernels.codec.basis import Basis
from formlets.kernels.codec.scan import compute_distance_factors
from formlets.kernels.gpu.device import load_cupy, translate_cuda_errors
from formlets.kernels.gpu.source import THREADS, compute_scales_per_thread, generate_source

_MAX_CURVES = 65_535
# Other threads and processes share the GPU's memory.
_MEMORY_FRACTION = 1 / 8


@functools.cache
def _compile_kernel(basis: Basis, scales_per_thread: int, name: str) -> Any:
    return load_cupy().RawKernel(generate_source(basis, scales_per_thread), name, options=("--std=c++17",))


class Scanner:
    """A subset of a dictionary's sites and their scale factors, resident in GPU memory."""

    def __init__(self, basis: Basis, sites: np.ndarray, scale_factors: np.ndarray) -> None:
        cp = load_cupy()
        self._basis = basis
        self._scales_per_thread = compute_scales_per_thread(len(scale_factors))
        scale_groups = math.ceil(len(scale_factors) / self._scales_per_thread)
        self._block_count = math.ceil(len(sites) / THREADS) * scale_groups
        with translate_cuda_errors(), cp.cuda.Stream.ptds as stream:
            self._sites, self._scale_factors, self._distance_factors = map(
                _upload_array, (sites, scale_factors, compute_distance_factors(basis, scale_factors))
            )
            stream.synchronize()

    def scan(self, views: np.ndarray, top_k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the same result as `formlets.kernels.codec.scan.scan_candidates`."""

        def run_batch(rows: slice) -> tuple[np.ndarray]:
            best_keys = load_cupy().zeros((len(views[rows]), top_k), np.uint64)
            if self._block_count:
                self._select_top_k(_upload_array(views[rows]), best_keys)
            return (load_cupy().asnumpy(best_keys),)

        bytes_per_curve = views[:1].nbytes + 8 * top_k * (self._block_count + 1)
        [keys] = _run_in_batches(run_batch, len(views), bytes_per_curve)
        reductions = ((keys >> 32) - 1).astype(np.uint32).view(np.float32)
        return np.where(keys > 0, reductions, np.float32(-1)), np.where(keys > 0, _decode_indices(keys), 0)

    def run_pursuit(
        self, views: np.ndarray, targets: np.ndarray, aspects: np.ndarray, gain_fraction: float, steps: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Run `steps` steps of the dictionary method entirely on the GPU.

        `views` must have a fixed correspondence. The error is measured against `targets`, polygons of
        shape (curves, 2, points), with x and y multiplied by `aspects`.

        Returns each step's candidate index, its gain and the resulting error, all of shape (curves, steps).
        """

        def run_batch(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            cp = load_cupy()
            view, target, aspect = (_upload_array(array[rows]) for array in (views, targets, aspects))
            best_keys = cp.zeros((steps, len(view), 1), np.uint64)
            outcomes = cp.zeros((steps, len(view), 2), np.float32)
            inputs = view, view.shape[2], self._sites, self._scale_factors, len(self._scale_factors)
            target_arguments = np.float32(gain_fraction), target, target.shape[2], aspect
            for step in range(steps):
                self._select_top_k(view, best_keys[step])
                self._launch(
                    "advance", (len(view),), *inputs, best_keys[step], *target_arguments, outcomes[step]
                )
            return cp.asnumpy(best_keys)[..., 0].T, cp.asnumpy(outcomes).swapaxes(0, 1)

        size = views[:1].nbytes + targets[:1].nbytes + 8 * self._block_count + 16 * steps
        keys, outcomes = _run_in_batches(run_batch, len(views), size)
        return _decode_indices(keys), outcomes[..., 0], outcomes[..., 1]

    def _select_top_k(self, views: Any, best_keys: Any) -> None:
        curves, top_k = best_keys.shape
        block_keys = load_cupy().empty((curves, self._block_count * top_k), np.uint64)
        dictionary = self._sites, len(self._sites), self._distance_factors, len(self._distance_factors)
        grid = self._block_count, curves
        self._launch("scan", grid, views, views.shape[2], *dictionary, top_k, block_keys)
        self._launch("choose", (curves,), block_keys, block_keys.shape[1], top_k, best_keys)

    def _launch(self, name: str, grid: tuple[int, ...], *arguments: Any) -> None:
        # CuPy would pass a Python int as 64 bits.
        typed = tuple(np.int32(value) if isinstance(value, int) else value for value in arguments)
        _compile_kernel(self._basis, self._scales_per_thread, name)(grid, (THREADS,), typed)


def _upload_array(array: np.ndarray) -> Any:
    return load_cupy().asarray(np.ascontiguousarray(array, np.float32))


def _decode_indices(keys: np.ndarray) -> np.ndarray:
    return (~keys.astype(np.uint32)).astype(np.int64)


def _run_in_batches(
    run_batch: Callable[[slice], tuple[np.ndarray, ...]], curves: int, bytes_per_curve: int
) -> list[np.ndarray]:
    """Call `run_batch` on slices of the curves that fit in GPU memory, and concatenate the results."""
    cp = load_cupy()
    parts = []
    start = 0
    with translate_cuda_errors(), cp.cuda.Stream.ptds:
        free_bytes = cp.cuda.runtime.memGetInfo()[0] + cp.get_default_memory_pool().free_bytes()
        batch_size = max(min(int(_MEMORY_FRACTION * free_bytes / bytes_per_curve), curves, _MAX_CURVES), 1)
        while start < curves:
            try:
                parts.append(run_batch(slice(start, start + batch_size)))
                start += batch_size
            except cp.cuda.memory.OutOfMemoryError as error:
                if batch_size == 1:
                    raise ResumableError(
                        "The GPU has no memory left for one curve. Free GPU memory, or use more shards."
                    ) from error
                batch_size //= 2
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]
