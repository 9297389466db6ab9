"""The CUDA kernels: compiled by NVRTC, run on the host in emulation, and run on a GPU if there is one."""

import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import dask
import distributed
import numpy as np
import pytest
import xarray

import formlets
from formlets.coding import encode_batch as work
from formlets.coding import encode_stage, planning
from formlets.engine import cluster as cluster_runner
from formlets.engine import deployment as deploy
from formlets.engine import executor
from formlets.kernels.codec import candidates
from formlets.kernels.codec.basis import BASES
from formlets.kernels.codec.candidates import Dictionary
from formlets.kernels.gpu import device as gpu_device
from formlets.kernels.gpu import launch
from formlets.kernels.gpu.source import generate_source
from reference import BASIS_NAMES, L_SHAPE

pytestmark = pytest.mark.slow

EMULATED = Path(__file__).parents[1] / "emulated"


def clear_gpu_caches():
    for cached in (
        gpu_device.load_cupy,
        launch._compile_kernel,
        candidates._build_shard,
        work._compile_kernels,
    ):
        cached.cache_clear()


@pytest.fixture
def emulated(monkeypatch, tmp_path_factory):
    """The `device_state` of the fake CuPy."""
    if not shutil.which("g++"):
        pytest.skip("emulating CUDA needs g++")
    monkeypatch.syspath_prepend(EMULATED)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cupy"))
    clear_gpu_caches()
    import cupy

    yield cupy.device_state
    sys.modules.pop("cupy", None)
    clear_gpu_caches()


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    if request.param == "emulated":
        return request.getfixturevalue("emulated")
    try:
        return gpu_device.load_cupy()
    except formlets.FormletsError as error:
        pytest.skip(str(error).partition(".")[0])


def make_random_views(rng, curves, points):
    views = rng.normal(size=(curves, 8, points)).astype(np.float32)
    views[:, :2] *= 0.12
    views[:, [4, 7]] *= 0.02
    return views


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("name", "scale_count"), [*((name, 16) for name in BASIS_NAMES), ("gabor", 13), ("gabor", 1)]
)
def test_nvrtc_compiles_without_register_spills(architecture, name, scale_count):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(
        generate_source(BASES[name], scale_count).encode(), b"kernels.cu", 0, [], []
    )
    options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17", b"--ptxas-options=-v"]
    [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    assert re.findall(rb"(\d+) bytes (?:stack frame|spill stores|spill loads)", log) == [b"0"] * 9


@pytest.mark.parametrize(
    ("name", "grid", "scales", "points", "keep", "shard"),
    [
        ("gabor", 17, 13, 128, 25, (0, 1)),
        ("gabor", 23, 13, 192, 4, (1, 3)),
        ("gabor", 5, 37, 160, 9, (0, 1)),
        ("gaussian", 12, 3, 300, 7, (0, 1)),
        ("spline", 12, 3, 50, 7, (0, 1)),
        ("oriented", 6, 3, 128, 7, (0, 1)),
        ("twisted", 6, 3, 128, 7, (0, 1)),
        ("spline", 6, 3, 128, 25, (1, 2)),  # 12 candidates
        ("spline", 4, 3, 128, 3, (1, 2)),  # none
    ],
)
def test_gpu_scan_matches_cpu_scan(any_gpu, rng, name, grid, scales, points, keep, shard):
    cpu, gpu = (Dictionary(BASES[name], grid, scales, device) for device in ("cpu", "gpu"))
    views = make_random_views(rng, 3, points)
    views[2, [4, 7]] = 0  # Every candidate ties.
    (expected_drop, expected_index), (drop, index) = (
        cpu.scan(views, keep, *shard),
        gpu.scan(views, keep, *shard),
    )
    np.testing.assert_allclose(drop, expected_drop, rtol=1e-3)
    assert index[2].tolist() == expected_index[2].tolist()
    every_drop, every_index = cpu.scan(views, len(cpu), *shard)
    for curve, rank in zip(*np.nonzero(index != expected_index), strict=True):
        [score] = every_drop[curve, every_index[curve] == index[curve, rank]]
        assert score == pytest.approx(expected_drop[curve, rank], rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"k": 44},
        {"k": 8, "basis": "oriented", "grid": 6},
        {"k": 8, "basis": "twisted", "grid": 6},
        {"k": 20, "max_error": 0.011, "frame": "paper"},
    ],
)
def test_gpu_dictionary_codes_match_cpu_codes(any_gpu, animals, options):
    options = {"method": "dictionary", "grid": 11, "scales": 13, "workers": 1} | options
    cpu, gpu = (formlets.encode(animals[[9, 31]], device=device, **options) for device in ("cpu", "gpu"))
    for name in ("center", "scale", "gain", "error_history", "error"):
        np.testing.assert_allclose(gpu[name], cpu[name], rtol=2e-3, atol=1e-6)


def test_dictionary_download_count_is_independent_of_k(emulated, animals):
    def count_downloads(k):
        before = emulated.downloads
        formlets.encode(animals[:2], method="dictionary", grid=8, k=k, device="gpu", dictionary_shards=2)
        return emulated.downloads - before

    count_downloads(1)
    assert count_downloads(2) == count_downloads(12) == 2


def test_gpu_grid_search_is_invariant_to_sharding(any_gpu, animals):
    options = {"method": "fast", "k": 3}
    unsharded, sharded = (
        formlets.encode(animals[9:10], device="gpu", dictionary_shards=n, **options) for n in (1, 3)
    )
    assert [unsharded.attrs["settings"][name] for name in ("device", "grid", "scales")] == ["gpu", 51, 13]
    xarray.testing.assert_identical(unsharded, sharded)
    np.testing.assert_allclose(
        unsharded["error"], formlets.encode(animals[9:10], grid=51, **options)["error"], rtol=0.02
    )


def test_batch_size_adapts_to_gpu_memory(emulated, rng):
    dictionary, views = Dictionary(BASES["gabor"], 8, 13, "gpu"), make_random_views(rng, 11, 128)
    expected = dictionary.scan(views, 2)

    def get_batch_sizes():
        emulated.launches.clear()
        np.testing.assert_array_equal(dictionary.scan(views, 2), expected)
        return [grid[1] for name, grid in emulated.launches if name == "scan"]

    assert get_batch_sizes() == [11]
    emulated.free = 8 * 4.5 * views[0].nbytes
    assert get_batch_sizes() == [4, 4, 3]
    emulated.largest_array = 3 * views[0].nbytes
    assert get_batch_sizes() == [2, 2, 2, 2, 2, 1]
    emulated.largest_array = 100
    with pytest.raises(formlets.FormletsError, match="no memory left"):
        get_batch_sizes()


@pytest.mark.parametrize(
    ("status", "text"), [(None, r"CuPy.*not installed.*cuda12"), (35, "driver"), (100, "GPU")]
)
def test_missing_gpu_dependency_is_reported(emulated, tmp_path, status, text):
    emulated.status = status
    if status is None:
        sys.modules["cupy"] = None
    with pytest.raises(formlets.FormletsError, match=f"needs (an NVIDIA )?{text}"):
        formlets.encode([L_SHAPE], tmp_path / "run.zarr", device="gpu")
    assert not (tmp_path / "run.zarr").exists()


def test_local_workers_each_declare_one_gpu(emulated, animals, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    options = {"device": "gpu", "method": "fast", "grid": 9, "k": 3}
    expected = formlets.encode(animals[:2], workers=1, **options)
    with deploy.start_local_client(4, gpus=2) as client:
        worker_devices = client.run(
            lambda dask_worker: (os.environ["CUDA_VISIBLE_DEVICES"], dask_worker.state.total_resources)
        )
        assert sorted(worker_devices.values()) == [("3", {"GPU": 1}), ("5", {"GPU": 1})]
        xarray.testing.assert_identical(
            formlets.encode(animals[:2], client=client, dictionary_shards=2, **options), expected
        )

    monkeypatch.setattr(executor, "_MAX_SECONDS_PER_THREAD", 0)
    clear_gpu_caches()
    emulated.opened = False
    sweep = formlets.sweep(
        animals[:2], tmp_path / "s.zarr", vary={"basis": ["gabor"], "xtol": [0.01, 0.1]}, workers=2, **options
    )
    np.testing.assert_array_equal(sweep["error"].sel(basis="gabor", xtol=0.01), expected["error"])
    assert not emulated.opened, "a GPU that admits one process would have refused its worker"


def test_mixed_cluster_waits_for_gpu_worker_until_timeout(emulated, animals, monkeypatch):
    monkeypatch.setattr(cluster_runner, "_POLL_SECONDS", 0.1)
    options = {"device": "gpu", "method": "fast", "grid": 5, "k": 2}
    local = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "processes": False,
        "protocol": "tcp://",
    }
    with (
        distributed.LocalCluster(n_workers=1, **local) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        [worker] = cluster.workers.values()

        def declare_gpus(count):
            client.sync(worker.set_resources, GPU=count)

        threading.Timer(0.5, declare_gpus, [1]).start()
        assert (formlets.encode(animals[:1], client=client, **options)["status"] == 1).all()

        original = encode_stage.encode_partitions
        monkeypatch.setattr(
            encode_stage, "encode_partitions", lambda *args: declare_gpus(0) or original(*args)
        )
        with (
            dask.config.set({"formlets.worker-timeout": "0.5s"}),
            pytest.raises(
                formlets.FormletsError, match=r"No worker declares a GPU, and none connected within 0\.5 s"
            ),
        ):
            formlets.encode(animals[:1], client=client, **options)


def test_unsupported_gpu_architecture_is_reported(emulated):
    emulated.major = 7
    with pytest.raises(formlets.FormletsError, match=r"Tesla: it is sm_70.*cupy-cuda12x"):
        formlets.encode([L_SHAPE], device="gpu")


@pytest.mark.parametrize("kind", ["CUDADriverError", "CompileException"])
def test_cuda_error_prints_one_line(emulated, cli, kind):
    emulated.error = getattr(sys.modules["cupy"], kind)("device busy\nor unavailable")
    np.save("in.npy", L_SHAPE)
    status, _, messages = cli("encode", "in.npy", "-o", "run.zarr", "--device", "gpu", "--workers", 1)
    assert (status, "Traceback" in messages) == (1, False)
    assert "device busy or unavailable" in messages.splitlines()[-1]


def test_cupy_loads_with_unwritable_cache(emulated, monkeypatch, tmp_path):
    (tmp_path / "home").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CUPY_CACHE_DIR")
    del sys.modules["cupy"]
    assert gpu_device.count_gpus() == 1


def test_cpu_path_never_imports_cupy():
    script = (
        "import formlets, sys; formlets.encode([[(0, 0), (1, 0), (0, 1)]], grid=4, k=2); print(*sys.modules)"
    )
    # With this entry, importing CuPy is an error.
    trap = "import sys; sys.modules['cupy'] = None; "
    assert "formlets.kernels.codec.candidates" in subprocess.check_output(
        [sys.executable, "-c", trap + script], text=True
    )


@pytest.mark.gpu
@pytest.mark.parametrize("any_gpu", ["real"], indirect=True)
def test_gpu_mean_error_matches_cpu(any_gpu, animals):
    cpu, gpu = (
        formlets.encode(animals, method="dictionary", device=d)["error"].mean() for d in ("cpu", "gpu")
    )
    assert gpu == pytest.approx(cpu, rel=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("any_gpu", ["real"], indirect=True)
@pytest.mark.parametrize("method", ["dictionary", "descent"])
def test_gpu_codes_are_invariant_to_workers_and_row_order(any_gpu, animals, monkeypatch, method):
    options = {"method": method, "device": "gpu", "k": 12}
    expected = formlets.encode(animals, workers=1, **options)
    backwards = formlets.encode(animals[::-1], workers=4, **options)
    monkeypatch.setattr(executor, "_MAX_SECONDS_PER_THREAD", 0)
    monkeypatch.setattr(planning, "_MAX_ROWS", 16)
    on_processes = formlets.encode(animals, workers=4, **options)
    for name in ("center", "scale", "gain", "error"):
        np.testing.assert_array_equal(backwards[name][::-1], expected[name])
        np.testing.assert_array_equal(on_processes[name], expected[name])
