"""Data loading, timing and table output for the benchmarks."""

import importlib.util
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import llvmlite.binding
import numpy as np

import formlets

# Without cached bytecode, each command would parse the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

SHARED = Path(__file__).parents[2] / "shared"
warnings.simplefilter("ignore", formlets.FormletsWarning)


def load_yardstick():
    """Return the reference module (published pursuit and independent scorer), or None if it is missing."""
    if not (SHARED / "yardstick.py").exists():
        return None
    spec = importlib.util.spec_from_file_location("yardstick", SHARED / "yardstick.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def load_outlines(name):
    """Return the main rings of a sample or reference set as a list of arrays, or None if it is missing."""
    if name.startswith("sample "):
        path = formlets.sample(name.removeprefix("sample "))
    elif not (path := next((SHARED / "data").glob(f"{name}.np?"), None)):
        return None
    return [shape.rings[0] for shape in formlets.read(path)]


def make_outlines(count, points=256):
    """Return `count` distinct outlines: the sample animals under random linear maps."""
    animals = np.array(load_outlines("sample animals"))[:, :: 256 // points]
    rng = np.random.default_rng(0)
    maps = np.eye(2) + 0.15 * rng.normal(size=(count, 2, 2))
    return animals[np.arange(count) % len(animals)] @ maps


def time_call(function, repeats=1, clock=time.perf_counter):
    """Return the minimum time of `repeats` calls, and the last result."""
    times = []
    for _ in range(repeats):
        start = clock()
        result = function()
        times.append(clock() - start)
    return min(times), result


def time_command(*arguments, **environment):
    """Run a formlets command in a subprocess and return its wall time in seconds."""
    line = [sys.executable, "-m", "formlets", *map(str, arguments)]
    env = os.environ | environment
    return time_call(lambda: subprocess.run(line, check=True, capture_output=True, env=env))[0]


def print_heading(section_title, *columns):
    print(f"\n{section_title} ({llvmlite.binding.get_host_cpu_name()}, {os.cpu_count()} cores)\n")
    if columns:
        print_row(*columns)
        print("|" + "---|" * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def run_selected_benchmarks(*benchmarks):
    """Run the benchmarks named on the command line without their `run_` prefix, or all of them."""
    for benchmark in benchmarks:
        if benchmark.__name__.removeprefix("run_") in sys.argv[1:] or len(sys.argv) == 1:
            benchmark()
