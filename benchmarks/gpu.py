"""Compare GPU and CPU speed. It needs CuPy and an NVIDIA GPU.

python benchmarks/gpu.py
"""

import functools
import sys

import common
import formlets
from formlets.kernels.codec.basis import BASES
from formlets.kernels.codec.candidates import Dictionary
from formlets.kernels.gpu.device import load_cupy
from methods import count_flops_per_pair, sample_views

_CHAINS = """
extern "C" __global__ void chains(float* out, float x) {
    float a = threadIdx.x, b = a + 1, c = a + 2, d = a + 3;
#pragma unroll 64
    for (int i = 0; i < 16384; i++) a = a * x + x, b = b * x + x, c = c * x + x, d = d * x + x;
    out[0] = a + b + c + d;
}"""


def measure_peak_flops(cp):
    """Return the GPU's measured peak float32 FLOP/s."""
    kernel = cp.RawKernel(_CHAINS, "chains")
    out = cp.zeros(1, "f4")

    def run_kernel():
        kernel((32768,), (256,), (out, cp.float32(0.5)))
        return out.get()

    return 32768 * 256 * 16384 * 8 / common.time_call(run_kernel, 4)[0]


def run_scan(cp):
    name = cp.cuda.runtime.getDeviceProperties(0)["name"].decode()
    peak = measure_peak_flops(cp)
    columns = "Basis", "Pairs a second", "Times one core", f"Share of {peak / 1e12:.0f} TFLOP/s"
    common.print_heading(f"The scan of 64² × 16 candidates on an {name}, with transfers", *columns)
    for basis in BASES.values():
        rates = []
        for device, curves in (("cpu", 16), ("gpu", 2048)):
            dictionary = Dictionary(basis, 64, 16, device)
            views = sample_views(curves)
            seconds = common.time_call(functools.partial(dictionary.scan, views, 1), 4)[0]
            rates.append(len(dictionary) * curves * views.shape[2] / seconds)
        share = rates[1] * count_flops_per_pair(basis) / peak
        common.print_row(
            basis.name, f"{rates[1] / 1e9:,.0f} G", f"{rates[1] / rates[0]:.0f}×", f"{share:.0%}"
        )


def run_end_to_end():
    columns = "Method", "One core", "All cores", "GPU and all cores", "Times one core", "Change in mean error"
    common.print_heading("Milliseconds for each outline, through `formlets.encode`", *columns)
    serial_count = 100
    for method, count in (("dictionary", 40_000), ("descent", 8000), ("fast", 8000), ("refined", 2000)):
        outlines = common.make_outlines(count)
        encode = functools.partial(formlets.encode, method=method, grid=64 if method == "dictionary" else 51)
        encode(outlines[:1], workers=1)
        encode(outlines[:1], device="gpu")
        one_core = (
            common.time_call(functools.partial(encode, outlines[:serial_count], workers=1))[0] / serial_count
        )
        all_cores, on_cpu = common.time_call(functools.partial(encode, outlines[: count // 4]))
        all_cores /= count // 4
        with_gpu, on_gpu = common.time_call(functools.partial(encode, outlines, device="gpu"))
        with_gpu /= count
        change = float(on_gpu["error"][: count // 4].mean() / on_cpu["error"].mean() - 1)
        times = (f"{1000 * seconds:.3g}" for seconds in (one_core, all_cores, with_gpu))
        common.print_row(method, *times, f"{one_core / with_gpu:.0f}×", f"{change:+.2%}")


if __name__ == "__main__":
    try:
        run_scan(load_cupy())
    except formlets.FormletsError as cause:
        sys.exit(str(cause))
    run_end_to_end()
