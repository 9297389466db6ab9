"""A Zarr store in a directory of a remote file system, such as SFTP.

Zarr's fsspec store does not create parent directories, leaves a partial file if its writer is killed, and
shares one connection among threads.
"""

from collections.abc import AsyncIterator, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any

from zarr.buffer import cpu
from zarr.storage import MemoryStore


@dataclass
class _FileMapping(MutableMapping[str, Any]):
    """A mapping from Zarr keys to buffers, backed by the files under the `StorePath` `root`."""

    root: Any

    def __getitem__(self, key: str) -> Any:
        try:
            return cpu.Buffer.from_bytes((self.root / key).read())
        except FileNotFoundError, NotADirectoryError, IsADirectoryError:
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: Any) -> None:
        (self.root / key).write(value.to_bytes())

    def __delitem__(self, key: str) -> None:
        (self.root / key).remove()

    def __iter__(self) -> Iterator[str]:
        return iter(self.root.list_files())

    def __len__(self) -> int:
        return len(self.root.list_files())


class RemoteDirectoryStore(MemoryStore):
    """Zarr's mapping-backed store, which uses its mapping from one thread. `root` is a `StorePath`."""

    def __init__(self, root: Any, *, read_only: bool = False) -> None:
        super().__init__(_FileMapping(root), read_only=read_only)
        self._root = root

    def with_read_only(self, read_only: bool = False) -> RemoteDirectoryStore:
        return RemoteDirectoryStore(self._root, read_only=read_only)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in (self._root / prefix if prefix else self._root).list():
            yield name
