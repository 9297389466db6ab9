"""The backend that runs jobs on a Dask cluster, with a bounded number pending."""

import asyncio
import concurrent.futures
import contextlib
import logging
import queue
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

import dask
import dask.utils
from distributed import Future, KilledWorker, futures_of
from distributed.comm import CommClosedError

from formlets.core.errors import (
    FormletsError,
    ResumableError,
    WorkerKilledError,
    format_count,
    format_list,
    ignore_warnings,
)
from formlets.engine import tls  # noqa: F401  The patch also applies to a client that the user created.
from formlets.engine.jobs import WORKER_KILLED, Job, compute_together
from formlets.engine.progress import ProgressCallback
from formlets.engine.slurm import SlurmJobs
from formlets.engine.worker_checks import GPU_RESOURCE, find_gpu_problem, find_worker_problem, get_build_id

logger = logging.getLogger(__name__)

WORKER_TIMEOUT = "formlets.worker-timeout"
"""The Dask configuration key for the time to wait while no suitable worker is running or queued."""
_DEFAULT_WORKER_TIMEOUT = "5 minutes"
_POLL_SECONDS = 2
_SCHEDULER_TIMEOUT = 60
_MAX_PENDING_TASKS = 100_000
# Several tasks share a GPU, so that it scans for one while the others refine.
_GPU_FRACTION = 1 / 16
_LARGE_GRAPH = "Sending large graph"


def _return_argument(value: Any) -> Any:
    return value


class ClusterBackend:
    """The backend for a `distributed.Client`.

    Attributes
    ----------
    is_last_stage : bool
        Whether no stage follows, so that idle SLURM jobs can be cancelled.
    """

    def __init__(self, client: Any, progress: ProgressCallback, slurm: SlurmJobs | None = None) -> None:
        self.client = client
        self.is_last_stage = False
        self._progress = progress
        self._slurm = slurm
        self._address = client.scheduler.address if client.scheduler else "(closed)"
        self._workers: dict[str, dict[str, Any]] = {}
        self._last_poll_time = -float("inf")
        self._idle_since: float | None = None
        self._next_slot = 0

    def __str__(self) -> str:
        return f"the Dask scheduler at {self._address}"

    @property
    def thread_count(self) -> int:
        return sum(self._count_threads(needs_gpu=False).values())

    def _poll_scheduler(self) -> None:
        """Refresh the list of workers, which also detects a lost scheduler."""
        if time.monotonic() - self._last_poll_time < _POLL_SECONDS:
            return
        with self._translate_connection_errors():
            if self.client.status != "running":
                raise CancelledError
            identify = self.client.scheduler.identity
            state = self.client.sync(identify, n_workers=-1, callback_timeout=_SCHEDULER_TIMEOUT)
        if state["workers"].keys() != self._workers.keys():
            logger.info("Workers: %s", format_list([*state["workers"]]) or "none")
        self._workers = state["workers"]
        if self._slurm:
            self._slurm.resubmit_ended_jobs({str(worker["name"]) for worker in self._workers.values()})
        self._last_poll_time = time.monotonic()

    def _check_available_threads(self, needs_gpu: bool = False) -> int:
        """Return the number of suitable threads. Raise if there have been none for the worker timeout."""
        if threads := sum(self._count_threads(needs_gpu).values()):
            self._idle_since = None
            return threads
        timeout = dask.utils.parse_timedelta(dask.config.get(WORKER_TIMEOUT, _DEFAULT_WORKER_TIMEOUT))
        problem = "No worker declares a GPU" if needs_gpu and self._workers else "The cluster has no workers"
        if self._idle_since is None:
            self._progress.notify(f"{problem}. Waiting while any are queued, otherwise for {timeout:g} s.")
        if self._idle_since is None or self._has_queued_workers():
            self._idle_since = time.monotonic()
        if time.monotonic() - self._idle_since > timeout:
            remedy = f"Start one for each with --resources {GPU_RESOURCE}=1" if needs_gpu else "Start some"
            hint = self._slurm.no_workers_hint if self._slurm else remedy
            raise ResumableError(
                f"{problem}, and none connected within {timeout:g} s. "
                f"{hint}, then run the same command again."
            )
        return 0

    def _has_queued_workers(self) -> bool:
        if self._slurm:
            return self._slurm.has_pending_jobs
        # A cluster object that the user created tracks the workers that it has requested.
        cluster = self.client.cluster
        return bool(getattr(cluster, "requested", set()) - getattr(cluster, "observed", set()))

    @contextlib.contextmanager
    def _translate_connection_errors(self, error_type: type[OSError] = OSError) -> Iterator[None]:
        """Report a lost scheduler. Pass `CommClosedError` where a task may raise an `OSError` of its own."""
        try:
            yield
        except (CancelledError, error_type) as error:
            remedy = "Run the same command again to resume."
            raise ResumableError(f"Lost the scheduler at {self._address}. {remedy}") from error

    def check_workers(self, inputs: Sequence[Path], find_problem: Callable[[], str]) -> None:
        """Raise for workers that have another build, cannot access `inputs`, or fail `find_problem`."""
        self._run_check(find_worker_problem, get_build_id(), inputs, find_problem)

    def check_gpus(self) -> None:
        """Wait for a worker that declares a GPU, and raise for those that cannot use theirs."""
        self._wait_for_worker(needs_gpu=True)
        self._run_check(find_gpu_problem)

    def _wait_for_worker(self, needs_gpu: bool = False) -> None:
        while not self._check_available_threads(needs_gpu):
            time.sleep(_POLL_SECONDS / 4)

    def _run_check(self, find_problem: Callable[..., str], *args: Any) -> None:
        """Run `find_problem` on every worker, and raise if any returns a message."""
        self._wait_for_worker()
        with self._translate_connection_errors():
            results = self.client.run(find_problem, *args, on_error="return")
        workers_by_problem: dict[str, list[str]] = {}
        for worker, result in results.items():
            # A connection error only means that the worker has just left.
            if result and not isinstance(result, CommClosedError | OSError):
                problem = result if isinstance(result, str) else f"cannot run {get_build_id()} ({result})"
                workers_by_problem.setdefault(problem, []).append(worker)
        if workers_by_problem:
            lines = (
                f"{format_count(len(names), 'worker')} ({format_list(names)}) {problem}"
                for problem, names in workers_by_problem.items()
            )
            raise FormletsError(f"Not started: {'; '.join(lines)}.")

    def broadcast(self, value: Any) -> Any:
        # Unlike scattered data, the result of a task is recomputed if its worker is lost.
        with self._translate_connection_errors(), ignore_warnings(message=_LARGE_GRAPH):
            return self.client.submit(_return_argument, value, pure=False)

    def compute(
        self, collections: Sequence[Any], description: str, progress: ProgressCallback
    ) -> tuple[Any, ...]:
        self._wait_for_worker()
        progress.notify(f"{description} on {format_count(self.thread_count, 'thread')}.")
        try:
            # In-memory shapes must be sent with the graph.
            with self._translate_connection_errors(CommClosedError), ignore_warnings(message=_LARGE_GRAPH):
                return compute_together(collections, self._get_graph_results)
        except KilledWorker as error:
            raise WorkerKilledError(f"the task {error.task}") from None

    def _get_graph_results(self, graph: Any, keys: Any) -> Any:
        """Call `Client.get`, with the worker timeout applied."""
        futures = self.client.get(graph, keys, sync=False)
        try:
            return self._gather(futures)
        finally:
            for future in futures_of(futures):
                future.release()

    def _gather(self, futures: Any, needs_gpu: bool = False) -> Any:
        """Gather `futures` under the worker timeout, since a result is recomputed if its worker is lost."""

        async def gather_futures() -> Any:
            return await self.client.gather(futures, asynchronous=True)

        gather_task = asyncio.run_coroutine_threadsafe(gather_futures(), self.client.loop.asyncio_loop)
        try:
            while not concurrent.futures.wait([gather_task], _POLL_SECONDS).done:
                self._check_available_threads(needs_gpu)
            return gather_task.result()
        finally:
            gather_task.cancel()

    def iter_results(self, jobs: Iterable[Job], ordered: bool) -> Generator[tuple[Job, Any]]:
        queued = iter(jobs)
        task_count = 0
        pending: dict[Future, Job] = {}
        completed: queue.SimpleQueue[Future] = queue.SimpleQueue()
        ready: deque[Future] = deque()
        try:
            while True:
                threads = self._check_available_threads(any(job.needs_gpu for job in pending.values()))
                window = 2 * threads + 2
                while (
                    len(pending) < window and task_count < _MAX_PENDING_TASKS and (job := next(queued, None))
                ):
                    future = self._submit(job)
                    future.add_done_callback(completed.put)
                    pending[future] = job
                    task_count += len(job.graph)
                if not pending:
                    return
                is_draining = len(pending) < window and task_count < _MAX_PENDING_TASKS
                if self._slurm and self.is_last_stage and is_draining:
                    self._release_idle_workers(self._slurm, pending.values())
                with contextlib.suppress(queue.Empty):
                    ready.append(completed.get(timeout=_POLL_SECONDS / 4))
                while ready and (future := next(iter(pending)) if ordered else ready[0]) in ready:
                    ready.remove(future)
                    job = pending.pop(future)
                    task_count -= len(job.graph)
                    yield job, self._fetch_result(future, job.needs_gpu)
        finally:
            for future in pending:
                future.release()

    def _release_idle_workers(self, slurm: SlurmJobs, pending_jobs: Iterable[Job]) -> None:
        threads = sum(len({0, *job.lanes.values()}) for job in pending_jobs)
        if slurm.is_larger_than_needed(threads):
            with self._translate_connection_errors():
                busy = {worker for worker, tasks in self.client.processing().items() if tasks}
            slurm.shrink(threads, {str(self._workers[key]["name"]) for key in busy & self._workers.keys()})

    def _submit(self, job: Job) -> Future:
        annotations: dict[str, Any] = {"resources": {GPU_RESOURCE: _GPU_FRACTION}} if job.needs_gpu else {}
        if job.lanes and (slots := self._list_slots(job.needs_gpu)):
            # By default, Dask would put all shards on the worker that holds the curves.
            workers = {key: [slots[(self._next_slot + lane) % len(slots)]] for key, lane in job.lanes.items()}
            annotations |= {"workers": defaultdict(list, workers).__getitem__, "allow_other_workers": True}
            self._next_slot += max(job.lanes.values()) + 1
        with self._translate_connection_errors(), dask.annotate(**annotations):
            return self.client.get(job.graph, job.key, sync=False)

    def _count_threads(self, needs_gpu: bool) -> dict[str, int]:
        """Return the thread count of each suitable worker, by address."""
        self._poll_scheduler()
        return {
            address: worker["nthreads"]
            for address, worker in self._workers.items()
            if not needs_gpu or worker["resources"].get(GPU_RESOURCE)
        }

    def _list_slots(self, needs_gpu: bool) -> list[str]:
        """Return one worker address per thread, interleaved so that adjacent slots differ."""
        counts = self._count_threads(needs_gpu)
        ranks = range(max(counts.values(), default=0))
        return [address for rank in ranks for address, count in counts.items() if rank < count]

    def _fetch_result(self, future: Future, needs_gpu: bool) -> Any:
        try:
            with self._translate_connection_errors(CommClosedError):
                return self._gather(future, needs_gpu)
        except KilledWorker as error:
            logger.info("%s", error)
            return WORKER_KILLED
        finally:
            future.release()
