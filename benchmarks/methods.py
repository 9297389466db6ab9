"""Error and speed of each method, scan throughput, and command latency.

    python benchmarks/methods.py [published] [improved] [lengths] [scan] [latency]

With the reference material in ../shared, codes are scored by its yardstick.py and timed against the
published pursuit. Without it, the benchmarks use the sample data and the stored errors.
"""

import functools
import tempfile
import time

import numba
import numpy as np
import shapely

import common
import formlets
from formlets.kernels.codec.basis import BASES
from formlets.kernels.codec.candidates import Dictionary
from formlets.kernels.codec.scan import scan_candidates as scan_sites
from formlets.kernels.codec.view import build_fixed_views
from formlets.kernels.simd import load, store

YARDSTICK = common.load_yardstick()


@functools.cache
def time_baseline():
    return YARDSTICK.seconds_per_outline(YARDSTICK.as_complex(np.array(common.load_outlines("hemera"))))


def print_method_table(section_title, name, cases):
    name = name if YARDSTICK else "sample animals"
    data = common.load_outlines(name)
    columns = "Mean error", "Worst", "ms an outline", "Speed-up", "Stored error is off by at most", "Crossing"
    common.print_heading(f"{section_title}: {name}", "Method", "Basis", "k", *columns)
    for options in cases:
        formlets.encode(data[:1], workers=1, **options)
        encode = functools.partial(formlets.encode, data, workers=1, **options)
        seconds, run = common.time_call(encode, 3 if options["method"] == "fast" else 1, time.process_time)
        errors = run["error"].values
        speed = f"{time_baseline() * len(data) / seconds:,.0f}×" if YARDSTICK else ""
        discrepancy = ""
        if YARDSTICK and run.attrs["basis"] in YARDSTICK.BASES:
            with tempfile.TemporaryDirectory() as directory:
                run.drop_attrs().assign_attrs(basis=run.attrs["basis"]).to_zarr(directory, consolidated=False)
                curves = zip(data, YARDSTICK.curves(directory), strict=True)
                errors = np.array([YARDSTICK.error(YARDSTICK.as_complex(xy), curve) for xy, curve in curves])
            discrepancy = f"{abs(run['error'] / errors - 1).max():.1%}"
        figures = (
            f"{errors.mean():.5f}",
            f"{errors.max():.4f}",
            f"{1000 * seconds / len(data):.1f}",
            speed,
            discrepancy,
        )
        common.print_row(
            options["method"],
            run.attrs["basis"],
            options.get("k", 32),
            *figures,
            (~shapely.is_valid(formlets.decode(run))).sum(),
        )
    if YARDSTICK:
        print(f"\nThe published pursuit takes {time_baseline():.2f} s an outline.")


def run_published():
    cases = [("dictionary", "gabor"), *(("descent", basis) for basis in ("gabor", "gaussian", "spline"))]
    print_method_table(
        "The paper's methods", "hemera", [{"method": m, "basis": b, "frame": "paper"} for m, b in cases]
    )


def run_improved():
    cases = [(method, "gabor", 32) for method in ("fast", "refined", "best")]
    cases += [("refined", "gabor", 8), *((method, "twisted", 32) for method in ("fast", "refined"))]
    print_method_table(
        "The improved methods", "animals", [{"method": m, "basis": b, "k": k} for m, b, k in cases]
    )


def run_lengths():
    name = "horses" if YARDSTICK else "sample animals"
    data = common.load_outlines(name)[:64]
    common.print_heading(
        f"`refined` on {len(data)} {name}", "k", "Mean error", "ms an outline", "Over k = 32"
    )
    formlets.encode(data[:1], workers=1)
    times = {}
    for k in (32, 64, 128, 256, 512):
        encode = functools.partial(formlets.encode, data, workers=1, k=k)
        times[k], run = common.time_call(encode, 2 if k <= 128 else 1, time.process_time)
        figures = f"{run['error'].mean():.6f}", f"{1000 * times[k] / len(data):.0f}"
        common.print_row(k, *figures, f"{times[k] / times[32]:.1f}×")


def _measure_peak_flops(lanes):
    @numba.njit
    def run_chains(numbers, rounds):
        x = load(numbers, (6, 0), lanes)
        a = load(numbers, (0, 0), lanes)
        b = load(numbers, (1, 0), lanes)
        c = load(numbers, (2, 0), lanes)
        d = load(numbers, (3, 0), lanes)
        e = load(numbers, (4, 0), lanes)
        f = load(numbers, (5, 0), lanes)
        for _ in range(rounds):
            a = a * x + x
            b = b * x + x
            c = c * x + x
            d = d * x + x
            e = e * x + x
            f = f * x + x
        store(numbers, (0, 0), a + b + c + d + e + f)

    numbers = np.full((7, lanes), 0.5, np.float32)
    rounds = 10_000_000
    return 12 * lanes * rounds / common.time_call(lambda: run_chains(numbers, rounds), 4)[0]


def measure_peak_flops():
    """Return one core's peak float32 FLOP/s, from independent multiply-add chains at full register width."""
    return max(_measure_peak_flops(16), _measure_peak_flops(32))


def count_flops_per_pair(basis):
    """Count the FLOPs for the point's offset, the polynomial, its end factor, and the two sums."""
    return 2 + 2 * (basis.degree - 1) + 2 + 5


def sample_views(count):
    turn = np.exp(2j * np.pi * np.arange(128) / 128)
    targets = common.make_outlines(count, 128).transpose(0, 2, 1)
    targets = (targets - targets.mean(axis=2, keepdims=True)) / targets.std(axis=2, keepdims=True) / 128**0.5
    return build_fixed_views(np.tile([turn.real, turn.imag], (count, 1, 1)) / 8, targets)


def run_scan():
    peak = measure_peak_flops()
    views = sample_views(32)
    columns = (
        "Pairs a second",
        "With no candidate out of reach",
        f"Share of the peak of {peak / 1e9:.0f} GFLOP/s",
    )
    common.print_heading("The scan of 64² × 16 candidates against 128 points", "Basis", *columns)
    for basis in (BASES[name] for name in ("gabor", "gaussian", "spline")):
        dictionary = Dictionary(basis, 64, 16)
        pairs = len(dictionary) * views.shape[0] * views.shape[2]
        # At these scales every point is within every candidate's support, so no arithmetic is skipped.
        sites = dictionary.build_sites(np.arange(dictionary.site_count))[None]
        scales = dictionary.scale_factors + 2
        real = pairs / common.time_call(functools.partial(dictionary.scan, views, 25), 4)[0]
        full = pairs / common.time_call(functools.partial(scan_sites, basis, views, sites, scales, 25), 4)[0]
        common.print_row(
            basis.name,
            f"{real / 1e9:.1f} G",
            f"{full / 1e9:.1f} G",
            f"{full * count_flops_per_pair(basis) / peak:.0%}",
        )


def run_latency():
    common.print_heading("Small jobs", "Job", "Time")
    run = formlets.encode(common.load_outlines("sample animals"))
    common.print_row(
        "Decode one outline, in Python",
        f"{common.time_call(lambda: formlets.decode(run), 5)[0] / 99 * 1e3:.2f} ms",
    )
    common.print_row("`formlets --help`", f"{min(common.time_command('--help') for _ in range(3)):.2f} s")
    with tempfile.TemporaryDirectory() as directory:
        np.save(f"{directory}/five.npy", common.make_outlines(5))
        for i, case_name in enumerate(("the very first time", "after that")):
            line = "encode", f"{directory}/five.npy", "-o", f"{directory}/{i}.zarr"
            common.print_row(
                f"`formlets encode` of five outlines, {case_name}",
                f"{common.time_command(*line, FORMLETS_CACHE_DIR=directory):.1f} s",
            )


if __name__ == "__main__":
    common.run_selected_benchmarks(run_published, run_improved, run_lengths, run_scan, run_latency)
