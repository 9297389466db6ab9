"""Stores and the kernel cache on shared disks and remote file systems."""

import asyncio
import errno
import fcntl
import json
import os
import subprocess
import sys
import threading
import time

import asyncssh
import numpy as np
import pytest
import xarray

import formlets
from formlets.coding import encode_stage, planning
from formlets.kernels import jit
from formlets.storage import lease
from formlets.storage.path import StorePath
from reference import L_SHAPE
from store_utils import read_store_files

pytestmark = pytest.mark.slow

OPTIONS = {"method": "fast", "k": 2, "workers": 1}


@pytest.fixture(autouse=True)
def _short_leases(monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.6)


def write_stale_lease(store, **holder):
    (store / "work").mkdir(parents=True, exist_ok=True)
    defaults = {"token": "other", "machine": "another node", "process": 1, "renewed": time.time()}
    (store / "work" / "lock").write_text(json.dumps(defaults | holder))


@pytest.mark.parametrize("error_code", [errno.ENOSYS, errno.ENOLCK])
def test_store_needs_no_file_locks_or_hard_links(error_code, monkeypatch, cli):
    def raise_unsupported(*_):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(os, "link", raise_unsupported)
    np.save("in.npy", L_SHAPE)
    assert cli("encode", "in.npy", "-o", "run.zarr", "-k", 2)[0] == 0
    assert cli("encode", "in.npy", "-o", "run.zarr", "-k", 3, "--overwrite")[0] == 0
    assert cli("decode", "run.zarr", "-o", "out.csv")[0] == 0


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("url", ["{}/run.zarr", "memory:/{}/run.zarr"])
def test_second_writer_is_rejected(url, is_remote, tmp_path, monkeypatch):
    store = url.format(tmp_path)
    with lease.Lease(StorePath.from_location(store) / "work" / "lock", print):
        if is_remote:
            names = iter(["this node"] * 2)
            original = lease._get_machine_id
            monkeypatch.setattr(lease, "_get_machine_id", lambda: next(names, original()))
        with pytest.raises(formlets.FormletsError, match="Another command"):
            formlets.encode([L_SHAPE], store, **OPTIONS)
    assert formlets.encode([L_SHAPE], store, **OPTIONS)["status"] == 1


def test_stale_remote_lease_expires(tmp_path, cli):
    np.save("in.npy", L_SHAPE)
    write_stale_lease(tmp_path / "run.zarr")
    status, _, messages = cli("encode", "in.npy", "-o", "run.zarr", "-k", 2)
    assert (status, "Waiting up to 0.6 s" in messages) == (0, True)
    write_stale_lease(tmp_path / "run.zarr", renewed=time.time() - 3600)
    status, _, messages = cli("encode", "in.npy", "-o", "run.zarr", "-k", 2)
    assert (status, "Waiting" in messages) == (0, False)
    assert not (tmp_path / "run.zarr/work/lock").exists()


def test_stale_lease_of_current_process_is_reclaimed(tmp_path):
    write_stale_lease(tmp_path / "run.zarr", machine=lease._get_machine_id(), process=os.getpid())
    assert formlets.encode([L_SHAPE], tmp_path / "run.zarr", **OPTIONS)["status"] == 1


def test_overwrite_aborts_after_losing_lease(tmp_path, monkeypatch):
    formlets.encode([L_SHAPE], store := tmp_path / "run.zarr", **OPTIONS)
    original = encode_stage.encode_partition
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 100)
    monkeypatch.setattr(
        encode_stage, "encode_partition", lambda partition: write_stale_lease(store) or original(partition)
    )
    with pytest.raises(formlets.FormletsError, match="Another command"):
        formlets.encode([L_SHAPE], store, overwrite=True, **OPTIONS | {"k": 3})
    assert formlets.open(store).sizes["formlet"] == 2
    assert "other" in (store / "work/lock").read_text()


def test_url_store_creates_parent_directories(animals, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "_MAX_ROWS", 2)
    url = f"local://{tmp_path}/new/folder/run.zarr"
    for k in (3, 2):
        run = formlets.encode(animals[:5], url, overwrite=True, **OPTIONS | {"k": k})
    xarray.testing.assert_equal(run, formlets.encode(animals[:5], tmp_path / "plain.zarr", **OPTIONS))
    assert read_store_files(tmp_path / "new/folder/run.zarr") == read_store_files(tmp_path / "plain.zarr")
    assert formlets.stats(url, f"local://{tmp_path}/other/stats.zarr")["count"] == 5


def test_small_partitions_do_not_multiply_files(rng, tmp_path, monkeypatch):
    # This gives the partition count of a method that takes 0.5 s per outline.
    monkeypatch.setattr(planning, "_MAX_ROWS", 128)
    corners = np.exp(2j * np.pi * np.arange(6) / 6) * rng.uniform(1, 1.2, (8192, 6))
    formlets.encode(corners, tmp_path / "run.zarr", method="dictionary", grid=2, scales=1, k=1, workers=1)
    chunk_files = [path for path in (tmp_path / "run.zarr").rglob("*") if "c" in path.parent.parts]
    assert 0 < len(chunk_files) / 8192 < 20_000 / 1e6 / 2


def test_kernel_save_is_skipped_while_locked(tmp_path):
    saved = []
    (marker := tmp_path / "kernel.saving").mkdir()
    jit._save_with_lock(saved.append, marker, "now")
    os.utime(marker, (0, 0))
    jit._save_with_lock(saved.append, marker, "once that process must have died")
    assert (saved, marker.exists()) == (["once that process must have died"], False)


def run_python(script, **environment):
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | environment
    )


def test_kernels_run_without_numba_internals(tmp_path):
    script = (
        "import numba.core.cpu, numpy; options = numba.core.cpu.CPUTargetOptions\n"
        "del numba.core.cpu.CPUTargetOptions\n"
        "from formlets.kernels import jit\n"
        "numba.core.cpu.CPUTargetOptions = options\n"
        "jit._patch_cache(None, None)\n"
        "from formlets.kernels.geometry.rings import Rings\n"
        "rings = Rings.from_arrays([numpy.array([(0, 0), (3, 0), (3, 4)])])\n"
        "print('_nrt' in jit._OPTIONS, rings.compute_lengths())"
    )
    assert run_python(script, FORMLETS_CACHE_DIR=str(tmp_path)).stdout == "False [12.]\n"


def test_disabled_jit_prints_one_line_error(tmp_path):
    script = (
        "from formlets.cli.main import run; import formlets\n"
        f"print(run(['encode', str(formlets.sample()), '-o', {str(tmp_path / 'run.zarr')!r}]))"
    )
    result = run_python(script, NUMBA_DISABLE_JIT="1")
    assert (result.stdout, "Traceback" in result.stderr) == ("1\n", False)
    assert result.stderr.splitlines()[-1].startswith("formlets: NUMBA_DISABLE_JIT is set")


@pytest.fixture
def sftp(tmp_path):
    """The URL of an SFTP server on loopback, rooted at `tmp_path`."""

    class AnyPassword(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, *_):
            return True

    async def start_server():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=AnyPassword,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(tmp_path)),
        )

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(start_server())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield f"sftp://user:password@127.0.0.1:{server.get_port()}"
    loop.call_soon_threadsafe(server.close)


def test_store_works_over_sftp(sftp, animals, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "_MAX_ROWS", 2)
    options = OPTIONS | {"workers": 2}
    run = formlets.encode(animals[:5], f"{sftp}/new/run.zarr", **options)
    xarray.testing.assert_equal(run, formlets.encode(animals[:5], tmp_path / "plain.zarr", **options))
    assert read_store_files(tmp_path / "new/run.zarr") == read_store_files(tmp_path / "plain.zarr")
    formlets.encode(animals[:2], f"{sftp}/new/run.zarr", overwrite=True, **options)
    assert len(formlets.decode(f"{sftp}/new/run.zarr")) == 2
