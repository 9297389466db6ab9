"""Jobs, which are small Dask graphs, the interface of the backends that run them, and the thread backend."""

import itertools
import uuid
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, Protocol

import dask.local
import dask.utils
from dask import threaded
from dask.task_spec import Task, TaskRef

from formlets.engine.progress import ProgressCallback

_PENDING_JOBS_PER_THREAD = 4
WORKER_KILLED = object()
"""The result that a backend reports for a job that repeatedly killed its worker."""


@dataclass(eq=False)
class Job:
    """A graph of tasks whose result is that of the last task.

    Attributes
    ----------
    subject
        The value that `Executor.run` yields beside the result.
    lanes
        Tasks in different lanes are sent to different workers where possible.
    description
        The data that the job processes, for error messages: "rows 0 to 99".
    retry
        Builds the job to run instead if this one repeatedly kills its worker.
    """

    subject: Any = None
    graph: dict[Any, Task] = field(default_factory=dict)
    lanes: dict[Any, int] = field(default_factory=dict)
    needs_gpu: bool = False
    description: str = "one task"
    retry: Callable[[], Job] | None = None
    _token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def from_call(cls, subject: Any, function: Callable[..., Any], *args: Any, **fields: Any) -> Job:
        """Return a job with the single task ``function(*args)``, and with the attributes `fields`."""
        job = cls(subject, **fields)
        job.add_task(function, *args)
        return job

    def add_task(self, function: Callable[..., Any], *args: Any, lane: int | None = None) -> TaskRef:
        """Add a task, and return a reference to its result that later tasks can take as an argument."""
        key = f"{dask.utils.funcname(function).strip('_')}-{self._token}-{len(self.graph)}"
        self.graph[key] = Task(key, function, *args)
        if lane is not None:
            self.lanes[key] = lane
        return TaskRef(key)

    @property
    def key(self) -> Any:
        """The key of the last task."""
        return next(reversed(self.graph))


class Backend(Protocol):
    """Where an `Executor` runs work: threads of this process, or a Dask cluster."""

    def iter_results(self, jobs: Iterable[Job], ordered: bool) -> Generator[tuple[Job, Any]]:
        """Yield each job with its result or `WORKER_KILLED`. Only a bounded number of jobs are pending."""

    def compute(
        self, collections: Sequence[Any], description: str, progress: ProgressCallback
    ) -> tuple[Any, ...]:
        """Compute Dask collections as one graph."""

    def broadcast(self, value: Any) -> Any:
        """Return a handle that many jobs can take as an argument, so that `value` is transferred once."""


def compute_together(collections: Sequence[Any], get: Callable[..., Any], **kwargs: Any) -> tuple[Any, ...]:
    """Compute Dask collections as one graph, and concatenate their chunks here. Other objects pass through.

    `dask.compute` optimises datasets and arrays separately, and can then lose a task that both need. On a
    cluster it would also make one worker hold every complete result.
    """
    import dask.array
    from dask.highlevelgraph import HighLevelGraph

    lazy = [item for item in collections if dask.is_dask_collection(item)]
    graph = HighLevelGraph.merge(*(item.__dask_graph__() for item in lazy))
    keys = [item.__dask_keys__() for item in lazy]
    chunks = iter(get(dask.array.optimize(graph, keys), keys, **kwargs))
    results = []
    for item in collections:
        if dask.is_dask_collection(item):
            finalise, args = item.__dask_postcompute__()
            item = finalise(next(chunks), *args)
        results.append(item)
    return tuple(results)


@dataclass(frozen=True)
class ThreadBackend:
    """A pool of `thread_count` threads. With one thread, work runs in the calling thread."""

    thread_count: int

    def iter_results(self, jobs: Iterable[Job], ordered: bool) -> Generator[tuple[Job, Any]]:
        remaining = iter(jobs)
        first_jobs = [*itertools.islice(remaining, 2)]
        jobs = itertools.chain(first_jobs, remaining)
        if self.thread_count > 1 and sum(len(job.graph) for job in first_jobs) != 1:
            yield from self._iter_pool_results(jobs, ordered)
            return
        for job in jobs:
            if len(job.graph) == 1:
                yield job, job.graph[job.key]()
            else:
                yield job, dask.local.get_sync(job.graph, job.key, callbacks=[])

    def _iter_pool_results(self, jobs: Iterable[Job], ordered: bool) -> Generator[tuple[Job, Any]]:
        pool = ThreadPoolExecutor(self.thread_count)
        # These threads only wait for the tasks of a graph, which run in `pool`.
        schedulers = ThreadPoolExecutor(self.thread_count)
        pending: dict[Future[Any], Job] = {}
        max_pending = _PENDING_JOBS_PER_THREAD * self.thread_count
        is_interrupted = False
        try:
            while True:
                for job in itertools.islice(jobs, max_pending - len(pending)):
                    if len(job.graph) == 1:
                        future = pool.submit(job.graph[job.key])
                    else:
                        future = schedulers.submit(threaded.get, job.graph, job.key, pool=pool, callbacks=[])
                    pending[future] = job
                if not pending:
                    return
                future = next(iter(pending if ordered else wait(pending, return_when=FIRST_COMPLETED).done))
                yield pending.pop(future), future.result()
        except KeyboardInterrupt:
            is_interrupted = True
            raise
        finally:
            # Dask would wait forever for a cancelled task, so only whole jobs are cancelled.
            for future in pending:
                future.cancel()
            pool.shutdown(wait=not is_interrupted)
            schedulers.shutdown(wait=not is_interrupted)

    def compute(
        self, collections: Sequence[Any], description: str, progress: ProgressCallback
    ) -> tuple[Any, ...]:
        def on_start(_graph: Any, state: dict[str, Any]) -> None:
            progress.start_stage(description, "tasks", len(state["ready"]) + len(state["waiting"]))

        callbacks = [(None, on_start, None, lambda *_: progress.advance(1), None)]
        if self.thread_count == 1:
            return compute_together(collections, dask.local.get_sync, callbacks=callbacks)
        return compute_together(collections, threaded.get, num_workers=self.thread_count, callbacks=callbacks)

    def broadcast(self, value: Any) -> Any:
        return value
