"""Start a Dask scheduler, workers and commands as processes on loopback."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import yaml
from distributed import Client, Security

import formlets

WORKER_PRELOAD = Path(__file__).with_name("worker_preload.py")
# Dask's self-monitoring uses CPU time even while a cluster is idle.
MONITORING_OVERRIDES = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__GIL__ENABLED": "False",
}


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition was not met before the timeout."
        time.sleep(0.05)
    return result


def start_module(*arguments, **options):
    """Start a Python module in a new process group and return the process."""
    return subprocess.Popen([sys.executable, "-m", *map(str, arguments)], start_new_session=True, **options)


def start_command(*arguments):
    return start_module("formlets", *arguments, stderr=subprocess.PIPE, text=True)


def kill_process_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with process:
        process.wait()


def count_stored_shapes(store):
    """Return the number of shapes that a running command has stored."""
    with contextlib.suppress(formlets.FormletsError):
        return formlets.info(store)["done"]
    return 0


def get_listening_addresses(process):
    """Return the IP addresses on which a process and its children listen."""
    addresses, parent = set(), psutil.Process(process.pid)
    for member in (parent, *parent.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            addresses |= {c.laddr.ip for c in member.net_connections() if c.status == psutil.CONN_LISTEN}
    return addresses


class Cluster(contextlib.AbstractContextManager):
    """A `dask scheduler` and two `dask worker` processes. `file` is the value for --cluster."""

    def __init__(self, directory, tls=False):
        directory.mkdir(exist_ok=True)
        self.directory, self.file, self.workers = directory, directory / "scheduler.json", []
        self._environment = os.environ | MONITORING_OVERRIDES | {"SPY_DIRECTORY": str(directory)}
        self._flags, self._security = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"], None
        self._flags += ["--no-dashboard", "--scheduler-file", self.file]
        if tls:
            script = Path(__file__).parents[1] / "cluster" / "make_certificates.py"
            subprocess.run([sys.executable, script, directory / "tls"], check=True)
            cert, key = str(directory / "tls/cert.pem"), str(directory / "tls/key.pem")
            self._flags += ["--protocol", "tls", "--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key]
            self._flags += ["--preload", "formlets.engine.tls"]
            self._security = Security(tls_ca_file=cert, tls_client_cert=cert, tls_client_key=key)
        self.scheduler = self._start_dask("scheduler", "--port", 0)
        self.add_worker(), self.add_worker()
        wait_until(lambda: self.file.exists() and self.file.read_text().endswith("}"))
        self.address = json.loads(self.file.read_text())["address"]
        if tls:
            files = {"ca": "tls/cert.pem", "cert": "tls/cert.pem", "key": "tls/key.pem"}
            self.file = directory / "cluster.yaml"
            self.file.write_text(yaml.safe_dump({"scheduler_file": "scheduler.json", "tls": files}))
        self.wait_for_workers(2)

    def wait_for_workers(self, count):
        """Wait until exactly `count` workers are connected."""
        with self.create_client() as client:
            wait_until(lambda: len(client.nthreads()) == count)

    def _start_dask(self, *arguments, **environment):
        options = {
            "env": self._environment | environment,
            "stderr": subprocess.DEVNULL,
            "cwd": self.directory,
        }
        return start_module("dask", *arguments, *self._flags, **options)

    def add_worker(self, **environment):
        preloads = ["--preload", WORKER_PRELOAD, "--preload-nanny", "formlets.engine.tls"]
        self.workers.append(self._start_dask("worker", "--nthreads", 1, *preloads, **environment))

    def create_client(self):
        return Client(self.address, security=self._security, set_as_default=False)

    def read_written_partitions(self, store):
        """Return the partition number of each write that a worker has logged for `store`."""
        log = self.directory / "written"
        lines = [line.rsplit(" ", 1) for line in log.read_text().splitlines()] if log.exists() else []
        return [int(number) for url, number in lines if url == str(store)]

    def __exit__(self, *_):
        for process in (*self.workers, self.scheduler):
            kill_process_group(process)
