"""An exclusive write lease on a store: a small file that its holder renews periodically.

It needs no file-system locks, which Lustre, some NFS mounts and all object stores lack. Nor does it need
closely synchronised clocks: a lease has expired once it is observed unchanged for `EXPIRY_SECONDS`.
"""

import contextlib
import json
import os
import platform
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from formlets.core.errors import FormletsError
from formlets.storage.path import StorePath

EXPIRY_SECONDS = 30.0
_RENEWALS_PER_EXPIRY = 10
_CLOCK_ERROR_SECONDS = 600
_SETTLING_SECONDS = 0.1
_ACTIVE_TOKENS: set[str] = set()
"""Tokens of the leases that this process holds. After Ctrl-C, a lease's file may outlive the lease."""


class LeaseHeldError(Exception):
    """Another process has the lease."""


class Lease(contextlib.AbstractContextManager["Lease"]):
    """Acquires the lease file `path` on entry, or raises `LeaseHeldError`. `notify` reports any wait."""

    def __init__(self, path: StorePath, notify: Callable[[str], None]) -> None:
        self._path = path
        self._notify = notify
        self._token = uuid.uuid4().hex
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew_until_released, daemon=True)

    def __enter__(self) -> Lease:
        _ACTIVE_TOKENS.add(self._token)
        try:
            self._acquire()
        except BaseException:
            _ACTIVE_TOKENS.discard(self._token)
            raise
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def require(self) -> None:
        """Raise if another process has taken the lease over, as it may if this one was suspended."""
        if self._read().get("token", self._token) != self._token:
            raise LeaseHeldError

    def release(self) -> None:
        """Release the lease. If its file cannot be removed, the lease expires."""
        _ACTIVE_TOKENS.discard(self._token)
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(OSError, FormletsError):
            if self._read().get("token") == self._token:
                self._path.remove()

    def _acquire(self) -> None:
        try:
            self._write(only_if_new=True)
        except FileExistsError:
            self._wait_for_expiry()
            # If two processes take over concurrently, the last writer wins.
            self._write()
            time.sleep(_SETTLING_SECONDS)
            self.require()

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path.read()))
        except FileNotFoundError, NotADirectoryError, ValueError, TypeError:
            return {}

    def _write(self, only_if_new: bool = False) -> None:
        holder = {"token": self._token, "machine": _get_machine_id(), "process": os.getpid()}
        self._path.write(json.dumps(holder | {"renewed": time.time()}).encode(), only_if_new)

    def _renew_until_released(self) -> None:
        while not self._released.wait(EXPIRY_SECONDS / _RENEWALS_PER_EXPIRY):
            # A persistent I/O error will be reported by the command's other writes.
            with contextlib.suppress(OSError, FormletsError, LeaseHeldError):
                self.require()
                self._write()

    def _wait_for_expiry(self) -> None:
        if not (holder := self._read()):
            return
        if holder.get("machine") == _get_machine_id():
            if holder["process"] == os.getpid():
                is_held = holder["token"] in _ACTIVE_TOKENS
            else:
                is_held = time.time() - holder["renewed"] < EXPIRY_SECONDS and _is_running(holder["process"])
            if is_held:
                raise LeaseHeldError
            return
        if time.time() - holder.get("renewed", 0) > EXPIRY_SECONDS + _CLOCK_ERROR_SECONDS:
            return
        self._notify(f"Waiting up to {EXPIRY_SECONDS:g} s for another host's lease on the store to expire.")
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(EXPIRY_SECONDS / _RENEWALS_PER_EXPIRY / 4)
            if not (current_holder := self._read()):
                return
            if current_holder != holder:
                raise LeaseHeldError


def _get_machine_id() -> str:
    """Return an identifier of this PID namespace. A host name is not enough: containers may share one."""
    parts = [platform.node()]
    with contextlib.suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        parts += [boot_id, str(Path("/proc/self/ns/pid").readlink())]
    return " ".join(parts)


def _is_running(process: int) -> bool:
    import psutil

    try:
        return bool(psutil.Process(process).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True
