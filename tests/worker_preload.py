"""Preload script for test workers: logs written partitions and injects failures."""

import contextlib
import os
import time
from pathlib import Path

from distributed import WorkerPlugin

FATAL_POINT_COUNT = 77
"""An outline with this many points kills the worker."""


class KillOncePlugin(WorkerPlugin):
    """Kills the first worker that finishes a Dask array task while the file `fuse` exists."""

    def transition(self, key, start, finish, **_):
        if finish == "memory" and start == "executing" and isinstance(key, tuple):
            with contextlib.suppress(FileNotFoundError):
                Path(os.environ["SPY_DIRECTORY"], "fuse").unlink()
                os._exit(1)


async def dask_setup(worker):
    from formlets.coding import encode_batch as work
    from formlets.engine import worker_checks as guard
    from formlets.storage.journal import Journal

    directory, save, batch = Path(os.environ["SPY_DIRECTORY"]), Journal.save, work.BatchEncoder

    def log_and_save(journal, rows, values):
        number = rows.start // (rows.stop - rows.start)
        while number >= 3 and (directory / "hold").exists():
            time.sleep(0.02)
        with (directory / "written").open("a") as log:
            log.write(f"{journal.group.path.url} {number}\n")
        save(journal, rows, values)

    def make_batch_or_exit(rings, *args):
        if FATAL_POINT_COUNT in rings.counts:
            os._exit(1)
        return batch(rings, *args)

    await worker.plugin_add(KillOncePlugin(), name="fuse")
    Journal.save, work.BatchEncoder = log_and_save, make_batch_or_exit
    guard.__version__ = os.environ.get("SPY_VERSION", guard.__version__)
