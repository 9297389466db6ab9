"""Resubmit SLURM jobs that reach their walltime, and cancel jobs that are no longer needed."""

import logging
import math
import re
import subprocess
import time
from typing import Any

import dask

from formlets.core.errors import FormletsError, ResumableError, format_error

logger = logging.getLogger(__name__)

QUERY_INTERVAL = 10.0
"""The minimum interval in seconds between queries to SLURM, which is a shared service."""
_STARTUP_SECONDS = 15
_MAX_STAGGER_SECONDS = 300


def build_lifetime_arguments(options: dict[str, Any]) -> list[str]:
    """Return worker arguments for staggered retirement before the walltime, unless the user set `--lifetime`.

    A retiring worker transfers its results. If SLURM kills a worker, Dask marks its tasks as suspicious.
    """
    if any(str(argument).split("=")[0] == "--lifetime" for argument in options.get("worker_extra_args", [])):
        return []
    walltime = _parse_walltime(options.get("walltime") or dask.config.get("jobqueue.slurm.walltime"))
    if not walltime:
        return []
    stagger = min(walltime / 12, _MAX_STAGGER_SECONDS)
    lifetime = max(walltime - 2 * stagger - _STARTUP_SECONDS, walltime / 2)
    return ["--lifetime", f"{lifetime:.0f}s", "--lifetime-stagger", f"{stagger:.0f}s"]


def _parse_walltime(walltime: Any) -> int:
    """Parse a time limit in any sbatch format. Return seconds, or 0 for no limit."""
    text = str(walltime).strip()
    if walltime is None or text.lower() in ("infinite", "unlimited"):
        return 0
    if isinstance(walltime, int) and walltime >= 60:
        # YAML parses 4:00:00 as the integer 14400, which SLURM would interpret as minutes.
        raise FormletsError(f'the walltime {walltime} is ambiguous. Put it in quotes, as in "04:00:00"')
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text)):
        raise FormletsError(f'the walltime must look like "04:00:00", not {text!r}')
    days, first, second, third = match.groups()
    hours, minutes, seconds = (first, second, third) if days or third else (0, first, second)
    return ((int(days or 0) * 24 + int(hours)) * 60 + int(minutes or 0)) * 60 + int(seconds or 0)


class SlurmJobs:
    """Replace the jobs of a `dask_jobqueue.SLURMCluster` as they end.

    SLURM is queried directly: Dask's `adapt` misses a job that ends before its worker connects, and cannot
    report why no worker connects.

    Attributes
    ----------
    has_pending_jobs : bool
        Whether any job is waiting in the queue.
    """

    def __init__(self, cluster: Any) -> None:
        self.has_pending_jobs = True
        self._cluster = cluster
        self._target_job_count = len(cluster.worker_spec)
        job = next(iter(cluster.workers.values()))
        self._threads_per_job = job.worker_cores
        self._log_directory = job.log_directory or "the current directory"
        self._ever_connected_jobs: set[str] = set()
        self._failed_start_count = 0
        self._last_query_time = time.monotonic()
        self._last_shrink_time = -math.inf

    @property
    def no_workers_hint(self) -> str:
        """The hint to show if no worker connects."""
        return f"SLURM starts their jobs, but they do not connect. See their logs in {self._log_directory}"

    def resubmit_ended_jobs(self, workers: set[str]) -> None:
        """Submit a replacement for each ended job. `workers` has the names of the connected workers."""
        connected_jobs = self._find_jobs(workers)
        self._ever_connected_jobs |= connected_jobs
        self._failed_start_count = 0 if connected_jobs else self._failed_start_count
        disconnected_jobs = set(self._cluster.worker_spec) - connected_jobs
        if not disconnected_jobs or time.monotonic() - self._last_query_time < QUERY_INTERVAL:
            return
        self._last_query_time = time.monotonic()
        # Dask cancels and removes a job some time after its worker disconnects.
        jobs = dict(self._cluster.workers)
        ids = {name: str(job.job_id) for name, job in jobs.items() if name in disconnected_jobs}
        if (states := _fetch_job_states()) is None:
            ended_jobs = disconnected_jobs & self._ever_connected_jobs
        else:
            job_states = {name: states.get(job_id, "COMPLETING") for name, job_id in ids.items()}
            ended_jobs = disconnected_jobs - {name for name in ids if job_states[name] != "COMPLETING"}
            self.has_pending_jobs = not {"PENDING", "CONFIGURING"}.isdisjoint(job_states.values())
        self._failed_start_count += len(ended_jobs - self._ever_connected_jobs)
        if self._failed_start_count >= 3 * self._target_job_count and not connected_jobs:
            raise ResumableError(
                f"The cluster has no workers: {self.no_workers_hint}, then run the same command again."
            )
        if ended_jobs:
            logger.info("Resubmitting the ended SLURM jobs %s", sorted(ended_jobs))
        self._resize(ended_jobs)

    def is_larger_than_needed(self, threads: int) -> bool:
        """Return whether fewer jobs would provide `threads` threads, and the last shrink is old enough."""
        is_due = time.monotonic() - self._last_shrink_time > QUERY_INTERVAL / 5
        return is_due and len(self._cluster.worker_spec) > math.ceil(threads / self._threads_per_job)

    def shrink(self, threads: int, busy_workers: set[str]) -> None:
        """Cancel idle and queued jobs, keeping enough jobs for `threads` threads."""
        self._last_shrink_time = time.monotonic()
        self._target_job_count = min(self._target_job_count, math.ceil(threads / self._threads_per_job))
        idle_jobs = set(self._cluster.worker_spec) - self._find_jobs(busy_workers)
        cancellation_order = sorted(idle_jobs, key=lambda name: name in self._ever_connected_jobs)
        self._resize(set(cancellation_order[: len(self._cluster.worker_spec) - self._target_job_count]))

    def _find_jobs(self, workers: set[str]) -> set[str]:
        """Return the jobs that run `workers`. A multi-process job appends group suffixes to worker names."""
        return {
            name
            for name, spec in self._cluster.worker_spec.items()
            if any(name + suffix in workers for suffix in spec.get("group", [""]))
        }

    def _resize(self, jobs_to_remove: set[str]) -> None:
        async def scale_cluster() -> None:
            await self._cluster.scale_down(jobs_to_remove)
            self._cluster.scale(jobs=max(self._target_job_count, len(self._cluster.worker_spec)))
            await self._cluster

        try:
            self._cluster.sync(scale_cluster)
        except RuntimeError as error:
            raise ResumableError(f"SLURM refused a new job for a worker: {format_error(error)}") from error


def _fetch_job_states() -> dict[str, str] | None:
    """Return the state of each of this user's jobs by job id, or None if `squeue` fails."""
    command = ["squeue", "--me", "--noheader", "--format=%i %T"]
    try:
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=30)
    except OSError, subprocess.SubprocessError:
        return None
    return {job: state for job, _, state in (line.strip().partition(" ") for line in output.splitlines())}
