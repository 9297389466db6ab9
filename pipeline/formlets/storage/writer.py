"""Write a store so that a finished result is only ever replaced by a finished one.

A new store is built in place. A replacement is built in the old store's directory `work/next`. When it is
finished, one atomic write sets the store's stage to `MOVING`, which redirects readers to the replacement.
The replacement's arrays are then copied into the store, and the stage is reset. The next writer of the store
completes an interrupted move.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from formlets.core.errors import FormletsError
from formlets.core.kinds import KINDS
from formlets.core.schema import WORK_GROUP
from formlets.storage.array_group import clear_array_cache
from formlets.storage.lease import Lease, LeaseHeldError
from formlets.storage.path import METADATA, StorePath, translate_write_errors
from formlets.storage.store import MOVING, READING, REPLACEMENT, Store, is_store

OTHER_INPUT = "the result for other input"
_LOCK = "lock"


@dataclass(frozen=True)
class Draft:
    """A store under construction at `path`. `is_resumed` is true if it holds work from an earlier attempt."""

    path: StorePath
    header: dict[str, Any]
    is_resumed: bool


class StoreWriter:
    """Holds the lease on a store, and decides where its next contents are built.

    Attributes
    ----------
    old : Store or None
        The store that existed when the lease was acquired.
    """

    def __init__(self, path: StorePath, lease: Lease) -> None:
        self.path = path
        self._lease = lease
        if (path.read_attributes() or {}).get("stage") == MOVING:
            self._complete_move()
        self.old = Store.from_path(path) if is_store(path.read_attributes()) else None
        self.is_replacing = False

    @property
    def work_directory(self) -> StorePath:
        """The directory for temporary files, which is cleared on commit."""
        return self.path / WORK_GROUP

    def start_in_place(self, header: dict[str, Any]) -> Draft:
        """Start a new store, or resume the existing one."""
        header = _with_identity(header)
        if self.old is None:
            try:
                self.path.set_attributes(header | {"stage": READING}, only_if_new=True)
            except FileExistsError:
                raise _make_busy_error(self.path) from None
        else:
            header = {name: self.old.attributes.get(name, value) for name, value in header.items()}
        self.work_directory.set_attributes({})
        return Draft(self.path, header, is_resumed=self.old is not None)

    def start_replacement(self, header: dict[str, Any], resume: bool) -> Draft:
        """Start a draft that will replace the old store. With `resume`, reuse a matching earlier draft."""
        header = _with_identity(header)
        path = self.path / REPLACEMENT
        self.is_replacing = True
        previous = path.read_attributes() or {}
        is_resumed = resume and previous.get("identity") == header["identity"]
        is_resumed &= "label_revision" not in previous
        if not is_resumed:
            _remove_store(path)
            path.set_attributes(header | {"stage": READING})
        return Draft(path, header, is_resumed)

    @contextlib.contextmanager
    def transact(self) -> Iterator[None]:
        """Commit a draft that cannot be resumed, or discard it on an error, which frees a full disk."""
        try:
            yield
        except BaseException:
            self.discard_draft()
            raise
        self.commit()

    def commit(self) -> None:
        """Publish the finished draft as the store's contents, and remove files from earlier attempts."""
        self._lease.require()
        if self.is_replacing:
            attributes = Store.from_path(self.path / REPLACEMENT).attributes
            self.path.set_attributes(attributes | {"stage": MOVING, "replaces": list_members(self.path)})
            self._complete_move()
        self._clear_work_directory()
        if self.old and self.path.local:
            # Killed writers leave partial files.
            for partial in self.path.local.rglob("*." + "[0-9a-f]" * 32 + ".partial"):
                partial.unlink(missing_ok=True)

    def discard_draft(self) -> None:
        """Remove the draft, which would otherwise block a rerun with a corrected input or cluster."""
        self._lease.require()
        if self.old is None:
            self._lease.release()
            _remove_store(self.path)
        elif self.is_replacing and (self.path.read_attributes() or {}).get("stage") != MOVING:
            self._clear_work_directory()

    def _complete_move(self) -> None:
        """Copy the replacement's members into the store. The user's other files there are kept."""
        replacement = self.path / REPLACEMENT
        members = list_members(replacement)
        for name in {*members, *(self.path.read_attributes() or {})["replaces"]}:
            (self.path / name).remove()
        for name in members:
            (replacement / name).copy_to(self.path / name)
        self.work_directory.set_attributes({})
        self.path.set_attributes(Store.from_path(replacement).attributes)
        _remove_store(replacement)
        clear_array_cache()

    def _clear_work_directory(self) -> None:
        _remove_store(self.path / REPLACEMENT)
        for name in self.work_directory.list():
            if name not in (_LOCK, METADATA):
                (self.work_directory / name).remove()


@contextlib.contextmanager
def open_writer(path: StorePath, notify: Callable[[str], None] = lambda _: None) -> Iterator[StoreWriter]:
    """Acquire the lease on a store or an unused path, and yield its writer.

    Raise if `path` holds anything else. `notify` receives a message if the lease must be waited for.
    """
    # Check first, so that the lease's directory is never created inside an unrelated user directory.
    find_existing_store(path)
    try:
        with translate_write_errors(path), Lease(path / WORK_GROUP / _LOCK, notify) as lease:
            clear_array_cache()
            yield StoreWriter(path, lease)
    except LeaseHeldError:
        raise _make_busy_error(path) from None


def find_existing_store(path: StorePath) -> Store | None:
    """Return the store that a command's output would replace, or None if the path is free."""
    if not is_store(attributes := path.read_attributes()):
        if not _is_free(path):
            raise FormletsError(f"{path} exists and is not a formlets store. Choose another output.")
        return None
    store = Store.from_path(path)
    if attributes and "part_of" in attributes and not store.is_copy:
        raise FormletsError(f"{path} is a part of another store. Choose another output.")
    return store


def list_members(path: StorePath) -> list[str]:
    """Return the names of a store's arrays and groups, excluding its work directory."""
    return [name for name in path.list() if name != WORK_GROUP and (path / name / METADATA).exists()]


def describe_difference(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Describe how the `old` attributes differ from the `new` header. Return "" if they match."""
    if old["kind"] != new["kind"]:
        return KINDS[old["kind"]].noun
    if old["fingerprint"] != new["fingerprint"]:
        return OTHER_INPUT
    if json.dumps(old.get("vary")) != json.dumps(new.get("vary")):
        return "a sweep over other values"
    changed = [
        f"{name} {old['settings'].get(name)}, not {value}"
        for name, value in new["settings"].items()
        # A boolean setting that an older version lacked counts as False.
        if old["settings"].get(name, False if isinstance(value, bool) else None) != value
    ]
    return f"a result with other settings ({'; '.join(changed[:3])})" if changed else ""


def make_overwrite_error(path: StorePath, difference: str, other_remedy: str = "") -> FormletsError:
    """Return the error for an existing store that may be replaced only with `overwrite`."""
    remedy = f"Choose another output, or pass `overwrite=True` to replace it.{other_remedy}"
    return FormletsError(f"{path} holds {difference}. {remedy}")


def _with_identity(header: dict[str, Any]) -> dict[str, Any]:
    values = [header.get(key) for key in ("kind", "settings", "vary", "fingerprint", "pursuit")]
    digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
    return {"identity": digest[:32]} | header


def _remove_store(path: StorePath) -> None:
    """Remove the arrays first, so that an interrupted removal leaves a recognisable unfinished store."""
    if attributes := path.read_attributes():
        with contextlib.suppress(OSError):
            path.set_attributes(attributes | {"stage": READING})
        for name in list_members(path):
            (path / name).remove()
    path.remove()


def _is_free(path: StorePath) -> bool:
    """Return whether `path` is absent, empty, or holds only the lock or partial metadata of a killed run."""
    if path.local and path.local.is_file():
        return False
    names = [n for n in path.list() if not (n.startswith(f"{METADATA}.") and n.endswith(".partial"))]
    if names == [WORK_GROUP]:
        return all(name.startswith(_LOCK) for name in (path / WORK_GROUP).list())
    return not names


def _make_busy_error(path: StorePath) -> FormletsError:
    return FormletsError(f"Another command is writing {path}. Wait for it, or stop it.")
