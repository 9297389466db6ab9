"""The executor, which runs work inline, on threads, on local processes or on the user's cluster."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import dask.base
import dask.threaded
from dask.system import CPU_COUNT

from formlets.core.errors import OptionError, WorkerKilledError
from formlets.core.options import CodingOptions, ComputeOptions
from formlets.engine.blas_threads import limit_blas_threads
from formlets.engine.jobs import WORKER_KILLED, Backend, Job, ThreadBackend, compute_together
from formlets.engine.progress import ProgressCallback, notify_of_compilation
from formlets.kernels.gpu.device import count_gpus

if TYPE_CHECKING:
    from formlets.engine.cluster import ClusterBackend

logger = logging.getLogger(__name__)

# Processes take seconds to start, and threads share one interpreter, which about four can saturate.
_MAX_SECONDS_PER_THREAD = 8
_MAX_USEFUL_THREADS = 4


@dataclass(frozen=True)
class Workload:
    """An estimate of one stage's work, from which the executor chooses threads or processes.

    Attributes
    ----------
    seconds
        The total processor time.
    task_count
        The number of tasks that can run concurrently.
    releases_gil
        Whether the tasks gain from threads.
    has_large_data
        Whether copying arguments and results between processes is a significant cost.
    """

    seconds: float
    task_count: int
    releases_gil: bool = True
    has_large_data: bool = False


class Executor(contextlib.ExitStack):
    """Run the parallel work of one command.

    `map` applies a function, `run` runs jobs and `compute` computes Dask collections. Work with a `Workload`
    may go to a cluster, and one that was started serves all later stages. Work without one runs on threads of
    this process, and needs no ``with`` block. Within a ``with`` block BLAS is limited to one thread, and
    leaving it closes the cluster and the progress bars.
    """

    def __init__(
        self, options: ComputeOptions | None = None, client: Any = None, show_progress: bool = False
    ) -> None:
        super().__init__()
        self.options = options or ComputeOptions()
        if client is not None and not hasattr(client, "scheduler"):
            raise OptionError(f"`client` must be a distributed.Client, not {client!r}.")
        if client is not None and (self.options.cluster or self.options.workers):
            raise OptionError("`client` selects the cluster, so `workers` and `cluster` cannot be given too.")
        self.progress = ProgressCallback()
        self.local_thread_count = min(self.options.workers or CPU_COUNT, CPU_COUNT)
        self._show_progress = show_progress
        self._client = client
        self._cluster: ClusterBackend | None = None
        self._gpu_count = 0

    @classmethod
    def from_thread_count(cls, thread_count: int) -> Self:
        """Return an executor with exactly this many local threads, which for I/O may exceed the cores."""
        executor = cls(ComputeOptions(thread_count))
        executor.local_thread_count = thread_count
        return executor

    def __enter__(self) -> Self:
        self.enter_context(limit_blas_threads())
        if self._show_progress:
            from formlets.engine.progress_bars import ProgressBars

            self.progress = self.enter_context(contextlib.closing(ProgressBars()))
            self.enter_context(notify_of_compilation(self.progress.notify))
        return self

    @property
    def is_local(self) -> bool:
        """Whether neither a client nor a cluster was specified."""
        return self._client is None and not self.options.cluster

    @property
    def uses_dask_scheduler(self) -> bool:
        """Whether `compute` uses a scheduler that is configured in Dask, such as a default client."""
        # There can be no client before `distributed` is imported, and get_scheduler would import it slowly.
        has_client = "distributed" in sys.modules and dask.base.get_scheduler() is not None
        is_configured = has_client or any(dask.config.get(key, None) for key in ("scheduler", "num_workers"))
        return self.is_local and not self.options.workers and is_configured

    @property
    def workers(self) -> int:
        """The number of threads that are available, locally or on the cluster."""
        if self.is_local:
            return self.options.workers or CPU_COUNT
        return max(self._get_cluster().thread_count, 1)

    def map[Result](
        self, function: Callable[..., Result], *iterables: Iterable[Any], workload: Workload | None = None
    ) -> Iterator[Result]:
        """Yield ``function(*args)`` for the zipped `iterables`, lazily and in order."""
        jobs = (Job.from_call(None, function, *args) for args in zip(*iterables, strict=True))
        return (result for _, result in self.run(jobs, workload))

    def run(
        self, jobs: Iterable[Job], workload: Workload | None = None, *, ordered: bool = True
    ) -> Iterator[tuple[Any, Any]]:
        """Yield each job's subject and result, in the order of `jobs` or else of completion.

        Only a few results are held at a time. A job that repeatedly kills its worker is replaced by its
        `retry`, after all other jobs unless the results are `ordered`.

        Raises
        ------
        WorkerKilledError
            If such a job has no `retry`, or that kills its worker too.
        """
        backend = self._select_backend(workload)
        logger.debug("Running %s on %s", workload or "local jobs", backend)
        deferred_retries = []
        with contextlib.closing(backend.iter_results(jobs, ordered)) as results:
            for job, result in results:
                if result is not WORKER_KILLED:
                    yield job.subject, result
                elif job.retry is None:
                    raise WorkerKilledError(job.description)
                elif ordered:
                    yield from self.run([job.retry()], workload)
                else:
                    deferred_retries.append(job.retry)
        for retry in deferred_retries:
            yield from self.run([retry()], workload)

    def compute(self, description: str | None, seconds: float, *collections: Any) -> tuple[Any, ...]:
        """Compute Dask collections as one graph, given an estimate of their processor time.

        Other objects pass through. Without a `description`, the caller reports the progress.
        """
        graphs = [item.__dask_graph__() for item in collections if dask.is_dask_collection(item)]
        if not graphs:
            return collections
        if self.uses_dask_scheduler:
            return compute_together(collections, dask.base.get_scheduler() or dask.threaded.get)
        backend = self._select_backend(Workload(seconds, max(map(len, graphs)), has_large_data=True))
        logger.debug("Computing %s on %s", description or "a slab", backend)
        progress = self.progress if description else ProgressCallback()
        return backend.compute(collections, description or "", progress)

    def broadcast(self, value: Any, workload: Workload) -> Any:
        """Return a handle that the jobs of `workload` take in place of `value`, to transfer it only once."""
        return self._select_backend(workload).broadcast(value)

    def is_serial(self, workload: Workload) -> bool:
        """Return whether `workload` would run in the calling thread."""
        return self._select_backend(workload) == ThreadBackend(1)

    def find_fatal_subjects(self, jobs: Iterable[Job]) -> tuple[Any, ...]:
        """Return the subjects of the jobs that kill their worker.

        Dask marks every task on a killed worker as suspicious, so the jobs run one at a time.
        """
        results = (pair for job in jobs for pair in self._get_cluster().iter_results([job], ordered=True))
        return tuple(job.subject for job, result in results if result is WORKER_KILLED)

    def connect(self, settings: Iterable[CodingOptions] = ()) -> None:
        """Connect to the user's cluster if there is one, and check the GPUs if `settings` need them."""
        needs_gpu = any(options.device == "gpu" for options in settings)
        if not self.is_local:
            cluster = self._get_cluster()
            if needs_gpu:
                cluster.check_gpus()
        elif needs_gpu:
            self._gpu_count = min(count_gpus(), self.workers)

    def check_workers(self, inputs: Sequence[Path], find_problem: Callable[[], str] = str) -> None:
        """Raise if a worker of the user's cluster has another build, or cannot access `inputs`.

        `find_problem` also runs on each worker, and returns why that worker is unusable, or "".
        """
        if not self.is_local:
            self._get_cluster().check_workers(inputs, find_problem)

    def mark_last_stage(self) -> None:
        """Declare that no stage follows the next one, so that a cluster can release idle workers."""
        if self._cluster:
            self._cluster.is_last_stage = True

    def _select_backend(self, workload: Workload | None) -> Backend:
        if workload is None:
            return ThreadBackend(self.local_thread_count)
        if workload.has_large_data and self.is_local and self.workers <= _MAX_USEFUL_THREADS:
            return ThreadBackend(self.workers)
        if self._cluster or not self.is_local:
            return self._get_cluster()
        workers = min(self.workers, max(workload.task_count, 1))
        thread_count = workers if workload.releases_gil else 1
        max_seconds = _MAX_SECONDS_PER_THREAD * min(thread_count, _MAX_USEFUL_THREADS)
        if workers == 1 or workload.seconds < max_seconds:
            return ThreadBackend(thread_count)
        return self._get_cluster()

    def _get_cluster(self) -> "ClusterBackend":
        """Return the user's cluster, or else local processes. They are started on first use."""
        if self._cluster is None:
            from formlets.engine import deployment
            from formlets.engine.cluster import ClusterBackend

            client, slurm = self._client, None
            if location := self.options.cluster:
                connection = deployment.connect_to_cluster(location, self.options.workers)
                client, slurm = self.enter_context(connection)
            elif client is None:
                client = self.enter_context(deployment.start_local_client(self.workers, self._gpu_count))
            self._cluster = ClusterBackend(client, self.progress, slurm)
            logger.info("Connected to %s", self._cluster)
            if self._gpu_count:
                self._cluster.check_gpus()
        return self._cluster
