"""The location of a store or of one of its members: a local path or an fsspec URL."""

import builtins
import contextlib
import functools
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from formlets.core.errors import FormletsError, ResumableError, require_extra

METADATA = "zarr.json"
_EXTRAS_BY_PROTOCOL = {"http": ("http", "aiohttp"), "https": ("http", "aiohttp"), "s3": ("s3", "s3fs")}
"""The package extra and the library that each URL protocol requires."""


@dataclass(frozen=True)
class StorePath:
    """An absolute path or a URL, so that it resolves identically on every worker."""

    url: str

    @classmethod
    def from_location(cls, location: str | os.PathLike[str] | StorePath) -> StorePath:
        if isinstance(location, StorePath):
            return location
        text = os.fspath(location).removeprefix("file://")
        return cls(text.rstrip("/") if "://" in text else str(Path(text).expanduser().resolve()))

    def __str__(self) -> str:
        if self.local is None:
            scheme, _, remainder = self.url.partition("://")
            host, slash, path = remainder.partition("/")
            # A password in the URL stays out of messages.
            return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"
        with contextlib.suppress(ValueError, OSError):
            return str(self.local.relative_to(Path.cwd()))
        return self.url

    def __truediv__(self, name: str) -> StorePath:
        return StorePath(f"{self.url}/{name}")

    @property
    def parent(self) -> StorePath:
        return StorePath(str(self.local.parent) if self.local else self.url.rpartition("/")[0])

    @property
    def name(self) -> str:
        return self.local.name if self.local else self.url.rpartition("/")[2]

    @functools.cached_property
    def local(self) -> Path | None:
        """The path on this machine, or None for a URL."""
        return None if "://" in self.url else Path(self.url)

    @property
    def zarr(self) -> Any:
        """The store argument to pass to Zarr and xarray."""
        if self.local:
            return self.local
        with self._open_file_system() as (system, _):
            if not _has_directories(system):
                return self.url
        from formlets.storage.remote_directory import RemoteDirectoryStore

        return RemoteDirectoryStore(self)

    @contextlib.contextmanager
    def _open_file_system(self) -> Iterator[tuple[Any, str]]:
        import fsspec

        if self.local:
            yield fsspec.filesystem("file"), self.url
            return
        protocols = self.url.partition("://")[0].split("::")
        if protocols[-1] in _EXTRAS_BY_PROTOCOL:
            require_extra(*_EXTRAS_BY_PROTOCOL[protocols[-1]], f"Using {self}")
        try:
            # Only object stores cache listings, and SFTP would pass the option on to its connection.
            is_async = fsspec.get_filesystem_class(protocols[0]).async_impl
            yield fsspec.url_to_fs(self.url, **({"use_listings_cache": False} if is_async else {}))
        except FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError:
            raise
        except Exception as error:  # fsspec back ends have no common exception class.
            raise FormletsError(f"Cannot use {self}: {error}") from error

    def exists(self) -> bool:
        with self._open_file_system() as (system, path):
            return bool(system.exists(path))

    def list(self) -> list[str]:
        """Return the sorted names of the directory's entries."""
        with self._open_file_system() as (system, path):
            members = system.ls(path, detail=False) if system.isdir(path) else []
        return sorted(filter(None, (member.rpartition("/")[2] for member in members)))

    def list_files(self) -> builtins.list[str]:
        """Return the relative paths of all files, recursively."""
        with self._open_file_system() as (system, path):
            return [file.removeprefix(f"{path}/") for file in system.find(path)]

    def read(self) -> bytes:
        with self._open_file_system() as (system, path):
            return bytes(system.cat_file(path))

    def write(self, data: bytes, only_if_new: bool = False) -> None:
        """Write the file atomically. With `only_if_new`, raise `FileExistsError` if it exists."""
        if self.local is None:
            with self._open_file_system() as (system, path):
                _write_remote(system, path, data, only_if_new)
            return
        self.local.parent.mkdir(parents=True, exist_ok=True)
        partial = self.local.with_name(_make_partial_name(self.name))
        try:
            partial.write_bytes(data)
            if only_if_new:
                _create_exclusive_link(partial, self.local)
            else:
                partial.replace(self.local)
        finally:
            partial.unlink(missing_ok=True)

    def remove(self) -> None:
        """Remove the file or directory, if it exists."""
        with contextlib.suppress(FileNotFoundError), self._open_file_system() as (system, path):
            system.rm(path, recursive=True)

    def copy_to(self, target: StorePath) -> None:
        """Copy a directory within its file system. A local copy uses hard links if they are supported."""
        if self.local:
            shutil.copytree(self.url, target.url, copy_function=_clone_file)
            return
        with self._open_file_system() as (system, path), target._open_file_system() as (_, target_path):
            for file in system.find(path):
                copy = target_path + file.removeprefix(path)
                if _has_directories(system):
                    _write_remote(system, copy, system.cat_file(file), only_if_new=False)
                else:
                    system.cp_file(file, copy)

    def read_attributes(self) -> dict[str, Any] | None:
        """Return the attributes of the Zarr group or array here, or None if there is none."""
        try:
            return dict(json.loads((self / METADATA).read()).get("attributes", {}))
        except FileNotFoundError, NotADirectoryError:
            return None
        except ValueError, AttributeError, TypeError:
            raise FormletsError(f"{self / METADATA} is damaged.") from None

    def find_access_problem(self) -> str:
        """Return why this process cannot read and write the store, or an empty string."""
        try:
            if self.read_attributes() is None:
                return f"cannot access the store {self.local or self}, which needs a shared disk or a URL"
        except (OSError, FormletsError) as error:
            return f"cannot read the store ({error})"
        if self.local and not os.access(self.local, os.W_OK):
            return f"has no write permission for the store {self.local}"
        return ""

    def set_attributes(self, attributes: dict[str, Any], only_if_new: bool = False) -> None:
        """Write Zarr group metadata with `attributes`, without changing the group's members."""
        import zarr

        zarr.create_group(memory_store := dict[str, Any](), attributes=attributes, zarr_format=3)
        (self / METADATA).write(memory_store[METADATA].to_bytes(), only_if_new)


def _make_partial_name(name: str) -> str:
    return f"{name}.{uuid.uuid4().hex}.partial"


def _has_directories(system: Any) -> bool:
    """Return whether `system` is hierarchical. An object store is not, and writes objects atomically."""
    return not system.async_impl and "memory" not in system.protocol


def _write_remote(system: Any, path: str, data: bytes, only_if_new: bool) -> None:
    if not _has_directories(system):
        system.pipe_file(path, data, **({"mode": "create"} if only_if_new else {}))
        return
    if only_if_new and system.exists(path):
        raise FileExistsError(path)
    directory = path.rpartition("/")[0]
    try:
        system.makedirs(directory, exist_ok=True)
    except OSError:
        # Another writer may have created it concurrently.
        system.makedirs(directory, exist_ok=True)
    system.pipe_file(partial := _make_partial_name(path), data)
    system.mv(partial, path)


def _create_exclusive_link(source: Path, target: Path) -> None:
    """Hard-link `source` as `target`, or raise `FileExistsError` if `target` exists."""
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:
        # Without hard links, as on exFAT, the write is not atomic: the file is briefly empty.
        with target.open("xb") as file:
            file.write(source.read_bytes())


def _clone_file(source: str, target: str) -> None:
    """Hard-link a file, or else copy it. Store files are never modified in place, so sharing is safe."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


@contextlib.contextmanager
def translate_write_errors(path: StorePath) -> Iterator[None]:
    """Convert an `OSError`, such as a full or read-only disk, to a user-facing error that names `path`."""
    try:
        yield
    except OSError as error:
        raise ResumableError(
            f"Cannot write {path}: {error.strerror or error}. Fix the error, then run the command again."
        ) from error
