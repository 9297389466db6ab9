"""Start a local Dask cluster, or connect to one by address, scheduler file or config file."""

import contextlib
import importlib.machinery
import json
import logging
import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dask
import psutil
import yaml
from distributed import Client, LocalCluster, Security, Status
from distributed.utils import silence_logging_cmgr

from formlets.core.errors import FormletsError, OptionError, format_error, format_list
from formlets.engine import tls as tls_repair
from formlets.engine.slurm import SlurmJobs, build_lifetime_arguments
from formlets.engine.worker_checks import GPU_RESOURCE

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT = 10
_CLUSTER_KINDS = ("address", "scheduler_file", "slurm", "ssh")
_PACKAGES = {"slurm": "dask-jobqueue", "ssh": "asyncssh"}
_LOOPBACK = "127.0.0.1:0"
_TLS_FILES = ("ca", "cert", "key")
_SECURITY_FIELDS = (
    "require_encryption",
    "tls_ca_file",
    *(f"tls_{role}_{name}" for role in ("scheduler", "worker") for name in ("cert", "key")),
)
_LOCAL_CONFIG = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # Dask's profiling and monitoring would take CPU time from the workers.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.diagnostics.nvml": False,
    # Dask's default returns each scratch array to the OS, which causes page faults at the next step.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}


@contextlib.contextmanager
def _suppress_main_import() -> Iterator[None]:
    """Prevent spawned processes from re-importing the user's script, which they do not need.

    Python has no public API for this. If it stops working, scripts need the usual `__name__` guard.
    """
    main = sys.modules.get("__main__") or types.ModuleType("__main__")
    spec = getattr(main, "__spec__", None)
    main.__spec__ = importlib.machinery.ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec


class _GpuCluster(LocalCluster):
    """A local cluster that assigns one GPU to each worker and declares it as a Dask resource."""

    def new_worker_spec(self) -> dict[Any, Any]:
        [(worker_index, spec)] = super().new_worker_spec().items()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpu = visible.split(",")[worker_index] if visible else str(worker_index)
        gpu_options = {"env": {"CUDA_VISIBLE_DEVICES": gpu}, "resources": {GPU_RESOURCE: 1}}
        return {worker_index: spec | {"options": spec["options"] | gpu_options}}


@contextlib.contextmanager
def start_local_client(cores: int, gpus: int = 0) -> Iterator[Client]:
    """Yield a client of one worker process per core, or one per GPU with the cores divided into threads.

    Workers listen on loopback. Temporary TLS certificates exclude other users of the machine.
    """
    log_level = logging.WARNING if logger.isEnabledFor(logging.INFO) else logging.CRITICAL
    logger.info("Starting %d local worker processes", gpus or cores)
    # `silence_logs` expires just before the last connection closes, which sometimes logs a traceback.
    with dask.config.set(_LOCAL_CONFIG), _suppress_main_import(), silence_logging_cmgr(log_level):
        cluster = (_GpuCluster if gpus else LocalCluster)(
            n_workers=0,
            threads_per_worker=cores // (gpus or cores),
            processes=True,
            host="127.0.0.1",
            protocol="tls://",
            security=True,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": _LOOPBACK},
            memory_limit=0,
            preload=[*dask.config.get("distributed.worker.preload"), tls_repair.__name__],
            silence_logs=log_level,
        )
        try:
            cluster.sync(_start_workers, cluster, gpus or cores)
            with Client(cluster, set_as_default=False) as client:
                yield client
        finally:
            cluster.sync(_stop_workers, cluster)
            cluster.close()


async def _start_workers(cluster: Any, count: int | None = None) -> None:
    """Scale the cluster to `count` workers (default: its initial size) and wait until they are launched."""
    if count is not None:
        cluster.scale(count)
    await cluster


async def _stop_workers(cluster: Any) -> None:
    """Kill the worker processes. A graceful shutdown would wait for tasks whose results are not needed."""
    for nanny in cluster.workers.values():
        nanny.status = Status.closing_gracefully
        if nanny.pid:
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(nanny.pid).kill()


@contextlib.contextmanager
def connect_to_cluster(location: str, workers: int | None) -> Iterator[tuple[Client, SlurmJobs | None]]:
    """Yield a client for `location` and its SLURM jobs, if any. Close on exit a cluster started here."""
    path = Path(location).expanduser()
    if path.is_file():
        config = read_config(path)
    elif ":" in location and path.suffix not in (".json", ".yaml", ".yml"):
        config = {"address": location}
    else:
        raise FormletsError(f"{location} is neither a file nor a scheduler address such as tls://host:8786.")
    security = build_security(config, path.parent)
    with contextlib.ExitStack() as stack:
        target = config.get("address")
        slurm = None
        if "scheduler_file" in config:
            target = read_config(path.parent / Path(config["scheduler_file"]).expanduser()).get("address")
        if target is None:
            target, slurm = stack.enter_context(_launch_cluster(config, security, workers, path))
        elif workers:
            raise OptionError("`workers` cannot be set for a cluster that is already running.")
        try:
            client = Client(target, security=security, timeout=_CONNECT_TIMEOUT, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            hint = "Is it running, and do both sides have the same TLS files?"
            raise FormletsError(f"Cannot reach the scheduler at {target}: {error}. {hint}") from error
        try:
            yield client, slurm
        finally:
            with contextlib.suppress(OSError):
                client.close(timeout=2)


def read_config(path: Path) -> dict[str, Any]:
    """Read and validate a cluster config file. For a Dask scheduler file, return only its address."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        config = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise FormletsError(f"Cannot read {path}: {format_error(error)}") from None
    if not isinstance(config, dict) or sum(kind in config for kind in _CLUSTER_KINDS) != 1:
        raise FormletsError(f"{path} must have exactly one of the keys {', '.join(_CLUSTER_KINDS)}.")
    if config.get("type") == "Scheduler":
        return {"address": config["address"]}
    if unknown := [str(key) for key in config if key not in (*_CLUSTER_KINDS, "tls", "workers")]:
        raise FormletsError(f"{path} has the unknown key {format_list(unknown)}.")
    if not (isinstance(count := config.get("workers", 1), int) and count > 0):
        raise FormletsError(f"In {path}, workers must be an integer of at least 1, not {count!r}.")
    return config


def build_security(config: dict[str, Any], config_directory: Path) -> Security | None:
    """Build the TLS settings. Without the key `tls`, return None so that Dask's configuration applies."""
    if (tls := config.get("tls")) is None:
        return None
    if not isinstance(tls, dict) or set(tls) != set(_TLS_FILES):
        raise FormletsError(f"In a cluster's config file, tls needs the keys {', '.join(_TLS_FILES)}.")
    ca, cert, key = ((config_directory / Path(tls[name]).expanduser()).absolute() for name in _TLS_FILES)
    if missing := [str(file) for file in (ca, cert, key) if not file.is_file()]:
        raise FormletsError(f"The TLS file {missing[0]} does not exist.")
    files: dict[str, str] = {}
    for role in ("client", "scheduler", "worker"):
        files |= {f"tls_{role}_cert": str(cert), f"tls_{role}_key": str(key)}
    return Security(require_encryption=True, tls_ca_file=str(ca), **files)


@contextlib.contextmanager
def _launch_cluster(
    config: dict[str, Any], security: Security | None, workers: int | None, path: Path
) -> Iterator[tuple[Any, SlurmJobs | None]]:
    kind = "slurm" if "slurm" in config else "ssh"
    if security is None:
        raise FormletsError(f"{path} needs the key tls: without it anyone could run code on the workers.")
    logger.info("Starting the %s cluster of %s", kind, path)
    with contextlib.ExitStack() as stack:
        try:
            if kind == "slurm":
                cluster = create_slurm_cluster(config["slurm"], security, workers or config.get("workers", 1))
            else:
                cluster = create_ssh_cluster(config["ssh"], security)
            stack.callback(_close_cluster, cluster)
            cluster.sync(_start_workers, cluster)
        except ImportError as error:
            remedy = f"pip install {_PACKAGES[kind]}"
            raise FormletsError(f"{path} needs another package: {remedy} ({error}).") from error
        except Exception as error:  # Each cluster backend raises its own exception types.
            raise FormletsError(f"Cannot start the cluster of {path}: {format_error(error)}") from error
        yield cluster, SlurmJobs(cluster) if kind == "slurm" else None


def _close_cluster(cluster: Any) -> None:
    # After cancelling jobs, Dask asserts that their status is closed, which dask-jobqueue never sets.
    with contextlib.suppress(AssertionError):
        cluster.close()


def _with_dashboard_disabled(options: dict[str, Any]) -> dict[str, Any]:
    """Disable the dashboard and bind HTTP to loopback by default, since it has no authentication."""
    defaults = {"dashboard": False, "dashboard_address": _LOOPBACK}
    return options | {"scheduler_options": defaults | options.get("scheduler_options", {})}


def create_slurm_cluster(options: dict[str, Any], security: Security, workers: int) -> Any:
    from dask_jobqueue import SLURMCluster

    arguments = ["--preload", tls_repair.__name__, "--preload-nanny", tls_repair.__name__]
    arguments += build_lifetime_arguments(options)
    arguments += ["--no-dashboard", "--dashboard-address", _LOOPBACK, *options.get("worker_extra_args", [])]
    options = _with_dashboard_disabled(options) | {"worker_extra_args": arguments}
    # `n_workers` submits the jobs immediately, so a rejection by SLURM raises instead of blocking.
    return SLURMCluster(n_workers=workers, security=security, protocol="tls://", **options)


def create_ssh_cluster(options: dict[str, Any], security: Security) -> Any:
    import asyncssh  # noqa: F401  Fail early: Dask imports it only when it connects.
    from distributed import SSHCluster

    tls = {"protocol": "tls", "security": {name: getattr(security, name) for name in _SECURITY_FIELDS}}
    preload = {"preload": [tls_repair.__name__]}
    options = _with_dashboard_disabled(options)
    options["scheduler_options"] = preload | options["scheduler_options"] | tls
    worker_defaults = preload | {"dashboard_address": _LOOPBACK}
    options["worker_options"] = worker_defaults | options.get("worker_options", {}) | tls
    return SSHCluster(security=security, **options)
