"""Runs on real Dask processes, with fault injection."""

import asyncio
import contextlib
import http.client
import importlib
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import distributed
import numpy as np
import pytest
import xarray
import yaml
from distributed import Security
from tornado.iostream import SSLIOStream, StreamClosedError

import formlets
from cluster_utils import (
    Cluster,
    count_stored_shapes,
    get_listening_addresses,
    kill_process_group,
    start_command,
    wait_until,
)
from formlets.coding import planning as plan
from formlets.coding import shards as sharding
from formlets.core.options import CodingOptions
from formlets.engine import chunks, executor
from reference import as_xy
from store_utils import read_store_files
from worker_preload import FATAL_POINT_COUNT

pytestmark = pytest.mark.slow

PARTITIONS, ROWS = 5, 30


@pytest.fixture(scope="module")
def job(animals, tmp_path_factory):
    """An input file of several partitions, and the files of the store from an uninterrupted run."""
    directory = tmp_path_factory.mktemp("job")
    # Ellipses encode quickly, and the interleaved animals give the codes different lengths.
    rows = PARTITIONS * ROWS
    circle = np.exp(2j * np.pi * np.arange(256) / 256)
    outlines = as_xy(circle + np.linspace(0.1, 0.5, rows)[:, None] * circle.conj())
    outlines[::PARTITIONS] = animals[:ROWS]
    np.save(directory / "in.npy", outlines)
    formlets.encode(directory / "in.npy", directory / "whole.zarr")
    assert plan.split_rows(slice(0, rows), plan.choose_partition_size(CodingOptions(), rows))[0] == slice(
        0, ROWS
    )
    return directory / "in.npy", read_store_files(directory / "whole.zarr")


@pytest.fixture(scope="module")
def started_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def cluster(started_cluster):
    """The shared cluster, after any worker killed by a previous test has restarted."""
    started_cluster.wait_for_workers(2)
    return started_cluster


@contextlib.contextmanager
def forbid_task_retries(client):
    """Make the scheduler fail a task after the first worker death."""

    def set_allowed_failures(count, dask_scheduler):
        before = dask_scheduler.allowed_failures
        dask_scheduler.allowed_failures = count
        return before

    previous_count = client.run_on_scheduler(set_allowed_failures, 0)
    try:
        yield
    finally:
        client.run_on_scheduler(set_allowed_failures, previous_count)


@contextlib.contextmanager
def start_stalled_run(cluster, source, store):
    """Yield an `encode` process whose workers block on every partition after the first three."""
    (cluster.directory / "hold").touch()
    process = start_command("encode", source, "-o", store, "--cluster", cluster.file)
    try:
        # A blocked worker may have one of the first three partitions in its queue.
        # Check the workers' log first, since it is much cheaper to read than the store.
        wait_until(
            lambda: (
                len(cluster.read_written_partitions(store)) >= 2 and count_stored_shapes(store) >= 2 * ROWS
            )
        )
        yield process
    finally:
        (cluster.directory / "hold").unlink(missing_ok=True)
        kill_process_group(process)


def get_finished_partitions(store):
    return set(np.flatnonzero(formlets.open(store, partial=True)["status"].values[::ROWS]).tolist())


def test_encode_over_tls_with_config_file(job, tmp_path, cli):
    with Cluster(tmp_path / "cluster", tls=True) as cluster:
        assert cluster.address.startswith("tls://")
        assert cli("encode", job[0], "-o", "run.zarr", "--cluster", cluster.file)[0] == 0
        assert sorted(cluster.read_written_partitions(tmp_path / "run.zarr")) == list(range(PARTITIONS))
        assert read_store_files("run.zarr") == job[1]
        status, _, messages = cli("encode", job[0], "-o", "other.zarr", "--cluster", cluster.address)
        assert (status, "TLS" in messages) == (1, True)


def test_encode_with_client_needs_no_store(cluster, job):
    with cluster.create_client() as client:
        run = formlets.encode(job[0], client=client, method="fast")
        assert client.status == "running"
    xarray.testing.assert_identical(run, formlets.encode(job[0], method="fast", workers=1))


@pytest.mark.parametrize(
    ("options", "rows", "shards"),
    [
        ({"method": "dictionary", "k": 5}, 1, 2),
        ({"method": "descent", "k": 3, "basis": "spline"}, 3, 11),
        ({"method": "refined", "grid": 21, "k": 9}, 12, 3),
        ({"method": "fast", "grid": 9, "k": 12, "max_error": 0.006, "basis": "oriented"}, 4, 2),
    ],
)
@pytest.mark.filterwarnings("ignore:.*did not reach")
def test_sharded_encoding_is_bit_identical(cluster, animals, options, rows, shards):
    unsharded = formlets.encode(animals[:rows], workers=1, dictionary_shards=1, **options)
    on_threads = formlets.encode(animals[:rows], workers=2, dictionary_shards=shards, **options)
    on_workers = formlets.encode(animals[:rows], cluster=cluster.address, dictionary_shards=shards, **options)
    xarray.testing.assert_identical(on_threads, unsharded)
    xarray.testing.assert_identical(on_workers, unsharded)


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("extra_item", ["pursuit", "view"])
def test_divergent_shards_fall_back_to_unsharded_encoding(animals, monkeypatch, rows, extra_item):
    options = {"method": "dictionary", "grid": 11, "k": 3, "workers": 1}
    original = sharding._run_shard_step

    def run_divergent_step(state, settings, shard, *args):
        result = original(state, settings, shard, *args)
        if shard == 0 or not result.rankings:
            return result
        [(drop, index)] = result.rankings
        if extra_item == "view":
            return result._replace(rankings=[(np.tile(drop, (2, 1)), np.tile(index, (2, 1)))])
        return result._replace(rankings=[(drop[::-1], index[::-1]), (drop, index)])

    monkeypatch.setattr(sharding, "_run_shard_step", run_divergent_step)
    xarray.testing.assert_identical(
        formlets.encode(animals[:rows], dictionary_shards=2, **options),
        formlets.encode(animals[:rows], dictionary_shards=1, **options),
    )


def test_shards_are_used_only_for_idle_workers():
    large, small = (
        CodingOptions("dictionary", k=32, grid=256, scales=32),
        CodingOptions("dictionary", k=32, grid=8),
    )
    assert plan.choose_shard_count(large, 1, 1, 2, None) == 2
    assert plan.choose_shard_count(large, 1, 100, 2, None) == 1
    assert plan.choose_shard_count(small, 1, 1, 64, None) == 1
    assert plan.choose_shard_count(CodingOptions(k=32), 1, 1, 64, 4) == 1


def test_sweep_on_cluster_matches_local_sweep(cluster, animals, tmp_path):
    vary = {"method": ["fast", "descent"], "k": [2, 3]}
    on_cluster = formlets.sweep(
        animals[:3], tmp_path / "s.zarr", vary=vary, cluster=cluster.file, dictionary_shards=2
    )
    xarray.testing.assert_equal(on_cluster["error"], formlets.sweep(animals[:3], vary=vary)["error"])


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_killed_command_resumes(cluster, job, tmp_path, cli, signal_number):
    store = tmp_path / "run.zarr"
    with start_stalled_run(cluster, job[0], store) as process:
        assert "Another command" in cli("encode", job[0], "-o", store)[2]
        process.send_signal(signal_number)
        messages = process.communicate(timeout=30)[1]
        assert signal_number == signal.SIGKILL or (process.returncode, "Traceback" in messages) == (1, False)
        finished = get_finished_partitions(store)
        assert "unfinished" in cli("decode", store, "-o", "out.csv")[2]
    assert cli("encode", job[0], "-o", store, "--cluster", cluster.file)[0] == 0
    assert read_store_files(store) == job[1]
    assert {cluster.read_written_partitions(store).count(number) for number in finished} == {1}


def test_run_recovers_from_killed_worker_and_scheduler(job, tmp_path, cli):
    with Cluster(tmp_path / "cluster") as cluster:
        with start_stalled_run(cluster, job[0], store := tmp_path / "one.zarr") as process:
            finished = get_finished_partitions(store)
            kill_process_group(cluster.workers.pop())
            (cluster.directory / "hold").unlink()
            assert process.wait(120) == 0
        assert read_store_files(store) == job[1]
        assert {cluster.read_written_partitions(store).count(number) for number in finished} == {1}

        cluster.add_worker()
        with start_stalled_run(cluster, job[0], store := tmp_path / "two.zarr") as process:
            kill_process_group(cluster.scheduler)
            messages = process.communicate(timeout=60)[1]
            assert process.returncode == 1
            assert messages.splitlines()[-1].startswith("formlets: Lost the scheduler")
            assert "Traceback" not in messages
            for worker in cluster.workers:
                kill_process_group(worker)
    assert cli("encode", job[0], "-o", store)[0] == 0
    assert read_store_files(store) == job[1]


def test_align_and_measure_survive_killed_worker(cluster, animals, monkeypatch):
    monkeypatch.setattr(chunks, "estimate_rows_per_block", lambda _: 12)
    analyses = (
        lambda **options: formlets.align(animals[:48], points=32, **options),
        lambda **options: formlets.measure(
            animals[:48], features=["basic", "signature"], **options
        ).to_xarray(),
    )
    for analyse in analyses:
        (fuse := cluster.directory / "fuse").touch()
        on_cluster = analyse(cluster=cluster.file)
        assert not fuse.exists(), "no worker was killed"
        xarray.testing.assert_equal(on_cluster, analyse(workers=1))


def test_cluster_without_workers_times_out(animals):
    options = {
        "n_workers": 0,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "processes": False,
        "protocol": "tcp://",
    }
    with (
        distributed.LocalCluster(**options) as empty,
        dask.config.set({"formlets.worker-timeout": "0.3s"}),
        pytest.raises(formlets.FormletsError, match=r"no workers, and none connected within 0\.3 s"),
    ):
        formlets.encode(animals[:2], cluster=empty.scheduler_address)


def test_kubernetes_scheduler_restricts_http_routes():
    manifest = Path(__file__).parents[2] / "cluster/kubernetes/cluster.yaml"
    resource, policy = yaml.safe_load_all(manifest.read_text())
    scheduler = resource["spec"]["scheduler"]
    [port] = [each["port"] for each in scheduler["service"]["ports"] if each["name"] == "http-dashboard"]
    [rule] = [rule for rule in policy["spec"]["ingress"] if rule["ports"][0]["port"] == port]
    assert {"namespaceSelector", "podSelector"} == set(rule["from"][0])

    environment = {each["name"]: each["value"] for each in scheduler["spec"]["containers"][0]["env"]}
    routes = dask.config.collect_env(environment)["distributed"]["scheduler"]["http"]["routes"]
    options = {"host": "127.0.0.1", "protocol": "tcp://", "processes": False, "dashboard_address": None}
    pages = {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        dask.config.set({"distributed.scheduler.http.routes": routes}),
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options, **pages) as local,
        contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", local.scheduler.http_server.port)
        ) as server,
    ):
        server.request("POST", "/api/v1/retire_workers", '{"n": 1}')
        assert len(json.load(server.getresponse())) == 1
        server.request("GET", "/info/main/workers.html")
        assert server.getresponse().status == 404


def test_outline_that_crashes_worker_fails_in_isolation(cluster, animals, tmp_path):
    shapes = [*animals[:3], animals[3, np.linspace(0, 255, FATAL_POINT_COUNT).astype(int)], animals[4]]
    with (
        cluster.create_client() as client,
        forbid_task_retries(client),
        pytest.warns(formlets.FormletsWarning, match="'3' crashed every worker"),
    ):
        run = formlets.encode(shapes, tmp_path / "run.zarr", cluster=cluster.file, k=2)
    assert run["status"].values.tolist() == [1, 1, 1, 2, 1]


def test_worker_version_mismatch_is_reported(cluster, animals, tmp_path):
    cluster.add_worker(SPY_VERSION="0.0.1")
    try:
        cluster.wait_for_workers(3)
        with (
            cluster.create_client() as client,
            pytest.raises(
                formlets.FormletsError, match=r"1 worker \(tcp://127.0.0.1:\d+\) has formlets 0.0.1"
            ),
        ):
            formlets.encode(animals[:5], tmp_path / "other.zarr", client=client)
    finally:
        kill_process_group(cluster.workers.pop())
    assert not (tmp_path / "other.zarr").exists()


def test_workers_without_store_access_are_reported(cluster, animals):
    with pytest.raises(formlets.FormletsError, match=r"2 workers \(tcp.*cannot access the store memory://"):
        formlets.encode(animals[:2], "memory://only-here.zarr", cluster=cluster.address)


def test_unreachable_scheduler_prints_one_line_error(job, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("formlets.engine.deployment._CONNECT_TIMEOUT", 1)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        status, _, messages = cli("encode", job[0], "-o", "run.zarr", "--cluster", address)
    assert status == 1
    assert messages.startswith(f"formlets: Cannot reach the scheduler at {address}")
    assert not (tmp_path / "run.zarr").exists()


def test_cluster_run_resumes_on_s3(cluster, job, cli, monkeypatch):
    import fsspec
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    settings |= {"AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port())}
    settings |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    try:
        with cluster.create_client() as client:
            client.run(lambda: os.environ.update(settings))
        s3, url = fsspec.filesystem("s3", skip_instance_cache=True), "s3://bucket/run.zarr"
        s3.mkdir("bucket")
        with start_stalled_run(cluster, job[0], url) as process:
            process.kill()
        assert cli("encode", job[0], "-o", url, "--cluster", cluster.file)[0] == 0
        assert "other settings" in cli("encode", job[0], "-o", url, "-k", 3)[2]
        assert cli("decode", url, "-o", "out.csv")[0] == 0
        s3.get("bucket/run.zarr", "copy.zarr", recursive=True)
        assert read_store_files("copy.zarr") == job[1]
    finally:
        server.stop()


def test_local_cluster_binds_loopback_and_exits_on_sigint(animals, tmp_path):
    # This input is large enough to start worker processes, and its first partition finishes quickly.
    np.save(tmp_path / "in.npy", np.tile(animals, (25, 1, 1)))
    process = start_command("encode", tmp_path / "in.npy", "-o", tmp_path / "run.zarr", "--workers", 2)
    try:
        wait_until(lambda: count_stored_shapes(tmp_path / "run.zarr"))
        assert get_listening_addresses(process) == {"127.0.0.1"}
        process.send_signal(signal.SIGINT)
        # The pipe closes only after the workers have exited too.
        messages = process.communicate(timeout=30)[1]
    finally:
        kill_process_group(process)
    assert process.returncode == 1
    assert messages.splitlines()[-1].startswith("formlets: Interrupted")
    assert "Traceback" not in messages


def test_script_needs_no_main_guard(job, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import formlets, {executor.__name__} as engine\n"
        "engine._MAX_SECONDS_PER_THREAD = 0\n"
        "print('started')\n"
        f"formlets.encode({str(job[0])!r}, {str(tmp_path / 'run.zarr')!r}, workers=2)\n"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, "started\n", "")
    assert read_store_files(tmp_path / "run.zarr") == job[1]


def test_local_cluster_logs_nothing_during_shutdown():
    """Dask may log a traceback on closing its last connection, after its own log suppression has ended."""
    script = (
        "import logging, distributed.deploy.cluster as base, formlets.engine.deployment as deploy\n"
        "close = base.Cluster._close\n"
        "def noisy(self):\n"
        "    logging.getLogger('distributed.batched').info('Batched Comm Closed')\n"
        "    print('closing')\n"
        "    return close(self)\n"
        "base.Cluster._close = noisy\n"
        "with deploy.start_local_client(1): pass\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, "closing\n", "")


def test_broken_tls_connection_does_not_affect_others():
    security = Security.temporary()

    def connect_pair():
        server, client = socket.socketpair()
        with ThreadPoolExecutor() as pool:
            accepted = pool.submit(
                security.get_listen_args("scheduler")["ssl_context"].wrap_socket, server, server_side=True
            )
            client = security.get_connection_args("client")["ssl_context"].wrap_socket(client)
            return accepted.result(), client

    async def write_to_closed_peer(connection, peer):
        peer.close()
        stream = SSLIOStream(connection, ssl_options=connection.context)
        with pytest.raises(StreamClosedError):
            await stream.write(b"hello")

    importlib.import_module("formlets.engine.tls")
    healthy, healthy_peer = connect_pair()
    with healthy, healthy_peer:
        healthy.setblocking(False)
        asyncio.run(write_to_closed_peer(*connect_pair()))
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(1)
