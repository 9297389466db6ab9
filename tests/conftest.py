import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import formlets
from formlets.cli.main import run
from formlets.coding import encode_batch

SHARED = Path(__file__).parents[2] / "shared"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def shared_directory():
    if not (SHARED / "yardstick.py").exists():
        pytest.skip("needs the reference material in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def yardstick(shared_directory):
    spec = importlib.util.spec_from_file_location("yardstick", shared_directory / "yardstick.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def scores(shared_directory):
    """The reference module of independent metrics for correspondence, warps and retrieval."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(shared_directory)
        return importlib.import_module("scores")


@pytest.fixture(scope="session")
def animals():
    """The sample animals, of shape (99, 256, 2)."""
    stack = np.array([shape.rings[0] for shape in formlets.read(formlets.sample())])
    stack.flags.writeable = False
    return stack


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def encoded_ring_counts(monkeypatch):
    """The number of rings in each encoded batch."""
    counts = []
    original = encode_batch.BatchEncoder
    monkeypatch.setattr(
        encode_batch, "BatchEncoder", lambda rings, *args: counts.append(len(rings)) or original(rings, *args)
    )
    return counts


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """A function that runs a command in-process in `tmp_path` and returns (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments):
        status = run([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run_cli
