"""Scaling of the pipeline with input size and worker count.

python benchmarks/scaling.py [workers] [overhead] [memory] [shards] [scheduler] [tables] [million]
"""

import contextlib
import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import common
import formlets
from formlets.coding.pursuit.batch import encode_rings
from formlets.core.options import CodingOptions
from formlets.engine.deployment import start_local_client
from formlets.engine.executor import Executor, Workload
from formlets.kernels.geometry.rings import Rings


@contextlib.contextmanager
def create_input_file(count, points=256):
    """Yield the path of a file of `count` outlines, and a temporary output directory."""
    with tempfile.TemporaryDirectory() as directory:
        stack = np.lib.format.open_memmap(f"{directory}/in.npy", "w+", np.float32, (count, points, 2))
        block = common.make_outlines(min(count, 20_000), points)
        for first in range(0, count, len(block)):
            stack[first : first + len(block)] = block[: count - first] * (1, 1 + first / count)
        stack.flush()
        formlets.encode(block[:1], workers=1)
        yield f"{directory}/in.npy", directory


def measure_command(*arguments):
    """Return a command's wall time, and the peak private memory in MB of it and of its largest worker."""
    start = time.perf_counter()
    peaks = [0, 0]
    process = psutil.Popen(
        [sys.executable, "-m", "formlets", *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            usage = [member.memory_info() for member in (process, *process.children(recursive=True))]
            sizes = [(each.rss - each.shared) / 1e6 for each in usage]
            peaks = np.maximum(peaks, [sizes[0], max(sizes[1:], default=0)])
        time.sleep(0.05)
    assert process.returncode == 0
    return time.perf_counter() - start, *peaks


def run_workers():
    common.print_heading("The whole command, `refined`", "Outlines", "One worker", "Two workers", "Gain")
    for count in (500, 1500):
        with create_input_file(count) as (source, directory):
            lines = [
                ("encode", source, "-o", f"{directory}/run.zarr", "--overwrite", "--workers", n)
                for n in (1, 2)
            ]
            one, two = np.min([[common.time_command(*line) for line in lines] for _ in range(2)], axis=0)
        common.print_row(f"{count:,}", f"{one:.1f} s", f"{two:.1f} s", f"{one / two:.2f}×")


def run_overhead():
    common.print_heading(
        "From a file to a store, `fast`, one worker", "Outlines", "Codec alone", "Pipeline", "Overhead"
    )
    with create_input_file(6000) as (source, directory):
        stack = np.load(source)
        settings = CodingOptions("fast")
        formlets.encode(stack[:1], f"{directory}/warm.zarr", method="fast")
        batches = [Rings.from_stack(stack[first : first + 128]) for first in range(0, len(stack), 128)]
        steps = (
            lambda: [encode_rings(rings, settings) for rings in batches],
            lambda: formlets.encode(
                source, f"{directory}/run.zarr", method="fast", workers=1, overwrite=True
            ),
        )
        codec_seconds, pipeline_seconds = np.min(
            [[common.time_call(step)[0] for step in steps] for _ in range(2)], axis=0
        )
    common.print_row(
        f"{len(stack):,}",
        f"{codec_seconds:.1f} s",
        f"{pipeline_seconds:.1f} s",
        f"{pipeline_seconds / codec_seconds - 1:.1%}",
    )


def _measure_large_run(count, points, *options):
    with create_input_file(count, points) as (source, directory):
        seconds, command_memory, worker = measure_command(
            "encode", source, "-o", f"{directory}/run.zarr", "--method", "fast", *options
        )
        assert formlets.info(f"{directory}/run.zarr")["done"] == count
        inodes = sum(1 for _ in Path(directory, "run.zarr").rglob("*"))
    common.print_row(
        f"{count:,}",
        f"{seconds:.0f} s",
        f"{command_memory:.0f} MB",
        f"{worker:.0f} MB" if worker else "none",
        f"{inodes:,}",
    )


def run_memory():
    common.print_heading(
        "Peak private memory, `fast -k 32`, one worker",
        "Outlines",
        "Time",
        "Command",
        "Worker process",
        "Inodes",
    )
    for count in (6000, 60_000):
        _measure_large_run(count, 256, "-k", 32, "--workers", 1)


def run_million():
    common.print_heading(
        "`fast -k 4`, 64 points each, two workers", "Outlines", "Time", "Command", "Largest worker", "Inodes"
    )
    _measure_large_run(1_000_000, 64, "-k", 4, "--workers", 2)


def run_shards():
    common.print_heading(
        "One outline against 256² × 32 candidates", "Method", "Two workers", "One shard", "Two", "Gain"
    )
    ring = common.make_outlines(1)
    with start_local_client(2) as client:
        for method in ("dictionary", "refined"):
            for case_name, options in (("threads", {"workers": 2}), ("processes", {"client": client})):
                encode = functools.partial(
                    formlets.encode, ring, method=method, grid=256, scales=32, **options
                )
                one, two = (
                    common.time_call(functools.partial(encode, dictionary_shards=n), 3)[0] for n in (1, 2)
                )
                common.print_row(method, case_name, f"{one:.2f} s", f"{two:.2f} s", f"{one / two:.2f}×")


def run_scheduler():
    """Time the scheduler in the client's process, where it also runs with a cluster config file."""
    from formlets.coding.partition import Partition
    from formlets.storage.path import StorePath
    from formlets.storage.store import Store, StoredShapes

    common.print_heading(
        "Processor time of client and scheduler", "For each partition", "Workers fed, at 10 s a partition"
    )
    with tempfile.TemporaryDirectory() as directory, start_local_client(2) as client:
        formlets.encode(common.make_outlines(2), f"{directory}/run.zarr")
        source = StoredShapes.from_store(Store.from_path(StorePath.from_location(f"{directory}/run.zarr")))
        partitions = [Partition(CodingOptions(), slice(0, 2), source, source.table) for _ in range(3000)]
        results = Executor(client=client).map(len, partitions, workload=Workload(0, len(partitions)))
        seconds = common.time_call(lambda: list(results), 1, time.process_time)[0]
    common.print_row(f"{1000 * seconds / 3000:.1f} ms", f"{10 * 3000 / seconds:,.0f}")


def run_tables():
    common.print_heading("The grids of the paper's tables on four outlines", "Table", "Cells", "Time")
    tolerances = ",".join(f"1e-{n}" for n in range(1, 10))
    sizes = "grid:scales=64:16,58:14,51:13,45:11,38:10,32:8,26:6,19:5"
    grids = {
        "2": f"--grid 16 --scales 4 --descents 100 --vary ftol={tolerances} --vary xtol={tolerances}",
        "3 and 4": f"--vary descents=0,1,5,10,15,20,25,30 --vary {sizes}",
    }
    with create_input_file(4) as (source, directory):
        for name, options in grids.items():
            line = (
                "sweep",
                source,
                "-o",
                f"{directory}/{name}.zarr",
                "--method",
                "descent",
                "--frame",
                "paper",
            )
            seconds = common.time_command(*line, *options.split())
            common.print_row(
                name, formlets.open(f"{directory}/{name}.zarr").attrs["cells"], f"{seconds:.0f} s"
            )


if __name__ == "__main__":
    common.run_selected_benchmarks(
        run_workers,
        run_overhead,
        run_memory,
        run_shards,
        run_scheduler,
        run_tables,
        run_million,
    )
