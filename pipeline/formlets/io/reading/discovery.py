"""Expand paths, directories and glob patterns into files and stores."""

import contextlib
import enum
import glob
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from formlets.core.errors import FormletsError, convert_to_format_errors, format_list
from formlets.core.names import make_natural_sort_key
from formlets.core.options import ReadOptions
from formlets.io.formats.export_signature import Signature, read_signature
from formlets.io.formats.registry import FORMATS, OME_ZARR, Format, find_format
from formlets.storage.atomic import ANALYSIS_MARKER, INCOMPLETE_SET_MANIFEST
from formlets.storage.path import METADATA, StorePath

if TYPE_CHECKING:
    from formlets.storage.store import Store

_OME_KEYS = {"multiscales", "plate", "well", "labels", "bioformats2raw.layout"}


@dataclass(frozen=True)
class Source:
    """A file, a part of a file, or a store. `relative_path` starts at the inputs' common directory."""

    path: StorePath
    relative_path: str
    size: int = 0
    is_store: bool = False
    part: Any = None
    is_ome_zarr: bool = False

    @property
    def format(self) -> Format | None:
        """The file's format, or None for a store."""
        if self.is_ome_zarr:
            return OME_ZARR
        return None if self.is_store else find_format(self.file)

    @property
    def is_image(self) -> bool:
        return self.format is not None and self.format.is_image

    @contextlib.contextmanager
    def open_image(self, options: ReadOptions) -> Iterator[Any]:
        """Open an image source and yield its `ImageFile`. Library exceptions become `FormatError`."""
        assert self.format is not None
        with convert_to_format_errors(), self.format.module.open_file(self.path.url, options) as file:
            yield file

    def open_store(self) -> Store:
        from formlets.storage.store import Store

        return Store.from_path(self.path)

    @property
    def file(self) -> Path:
        return Path(self.path.url)

    @property
    def location(self) -> str:
        """The value of the column `source`."""
        return _as_unicode(self.path.url) if self.path.local else str(self.path)

    @property
    def estimated_seconds(self) -> float:
        """The estimated time to read this source."""
        return 0.002 + (self.size / self.format.bytes_per_second if self.format else 0)

    @property
    def format_name(self) -> str:
        return self.format.name if self.format else "store"


class DiscoveryResult(NamedTuple):
    """The sources of an input, their common directory, and the number of skipped exports."""

    sources: list[Source]
    root: Path | None
    skipped_exports: int


def find_sources(
    paths: Iterable[Any], labels: Any = None, keep_repeats: bool = False, wider_root: Path | None = None
) -> DiscoveryResult:
    """Expand `paths` into sources, in order. Duplicate files are removed unless `keep_repeats` is set.

    The file `labels` is excluded, since it is often in the directory that it describes. The common directory
    is extended to contain `wider_root`.
    """
    label_file = Path(labels).expanduser().resolve() if isinstance(labels, str) else None
    source_paths: list[StorePath] = []
    skipped: set[Path] = set()
    for argument in map(os.fspath, paths):
        if (remote := StorePath.from_location(argument)).local is None:
            source_paths.append(remote)
            continue
        files, exports = _expand_path(argument.removeprefix("file://"), label_file)
        # Symlinks are not resolved, so that they keep their own names.
        source_paths += (StorePath(os.path.normpath(file.absolute())) for file in files)
        skipped.update(Path(os.path.normpath(file.absolute())) for file in exports)
    if not keep_repeats:
        source_paths = list(dict.fromkeys(source_paths))
    if label_file and len(source_paths) > 1:
        source_paths = [path for path in source_paths if not _is_same_file(path.local, label_file)]
    directories = {path.local.parent for path in source_paths if path.local}
    root = Path(os.path.commonpath([*directories, *filter(None, [wider_root])])) if directories else None
    skipped -= {path.local for path in source_paths}
    return DiscoveryResult([_make_source(path, root) for path in source_paths], root, len(skipped))


def _make_source(path: StorePath, root: Path | None) -> Source:
    relative_path = _as_unicode(path.local.relative_to(root).as_posix()) if path.local and root else path.name
    if path.local and not path.local.is_dir():
        return Source(path, relative_path, path.local.stat().st_size if path.local.is_file() else 0)
    is_image = _is_ome_zarr(path)
    return Source(path, relative_path, is_store=not is_image, is_ome_zarr=is_image)


def _is_ome_zarr(path: StorePath) -> bool:
    """Detect OME-Zarr. Version 0.5 uses the same metadata file as a store; version 0.4 uses .zattrs."""
    for name in (METADATA, ".zattrs"):
        with contextlib.suppress(OSError, ValueError, AttributeError, FormletsError):
            document = json.loads((path / name).read())
            if name == METADATA:
                return "ome" in document.get("attributes", {})
            return not _OME_KEYS.isdisjoint(document)
    return False


def _as_unicode(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _is_same_file(path: Path | None, resolved: Path | None) -> bool:
    return bool(path and resolved and path.suffix == resolved.suffix and path.resolve() == resolved)


def _expand_path(argument: str, label_file: Path | None) -> tuple[list[Path], list[Path]]:
    """Return the files and stores that one argument expands to, and the exports that were skipped."""
    path = Path(argument).expanduser()
    matches = [path] if path.exists() else [*map(Path, glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if not matches:
        is_pattern = glob.has_magic(argument)
        raise FormletsError(f"No file matches {argument}." if is_pattern else f"{argument} does not exist.")
    file_paths: list[Path] = []
    exports: list[Path] = []
    for match in matches:
        if match.is_dir() and not _is_zarr(match):
            files = (file for file in _walk_directory(match) if not _is_same_file(file, label_file))
            ranks = {file: _rank_file(file, match) for file in files}
            ranks = {file: rank for file, rank in ranks.items() if rank != _Rank.PREVIEW}
            best = min(ranks.values(), default=_Rank.ORIGINAL)
            if best == _Rank.UNFINISHED or (match / INCOMPLETE_SET_MANIFEST).exists():
                raise FormletsError(
                    f"{match} contains an incomplete set of files. Run the command that wrote it again."
                )
            file_paths += (file for file, rank in ranks.items() if rank == best)
            exports += (file for file, rank in ranks.items() if rank > best)
        elif match.is_dir() or find_format(match):
            file_paths.append(match)
    if not file_paths:
        suffixes = [suffix for entry in FORMATS for suffix in entry.suffixes if not suffix.endswith(".gz")]
        verb = "is" if path.is_file() else "has"
        supported = format_list(suffixes, max_count=99)
        raise FormletsError(f"{argument} {verb} no file that formlets reads: {supported}.")
    keys = {file: [(make_natural_sort_key(p.casefold()), p) for p in file.parts] for file in file_paths}
    return sorted(keys, key=keys.__getitem__), exports


class _Rank(enum.IntEnum):
    """File precedence. A directory expands to its lowest-ranked files, so exports are only a fallback."""

    ORIGINAL = 0
    CONVERTED = 1
    DERIVED = 2
    UNFINISHED = 3
    PREVIEW = 4


def _rank_file(file: Path, directory: Path) -> _Rank:
    signature = read_signature(file)
    # An exported set of files counts as original input when its own directory is the argument.
    if signature is None or (signature == Signature.ONE_OF_SET and file.parent == directory):
        return _Rank.ORIGINAL
    if signature == Signature.PREVIEW:
        return _Rank.PREVIEW
    if (file.parent / INCOMPLETE_SET_MANIFEST).exists():
        return _Rank.UNFINISHED
    return _Rank.DERIVED if signature == Signature.DERIVED else _Rank.CONVERTED


def _is_zarr(path: Path) -> bool:
    return (path / METADATA).exists() or (path / ".zattrs").exists()


def _walk_directory(directory: Path) -> Iterator[Path]:
    """Yield supported files recursively, except hidden files, Office lock files, stores and analyses."""
    visited = [directory.resolve()]

    def should_visit(path: Path) -> bool:
        if path.name.startswith((".", "__MACOSX")) or _is_zarr(path) or (path / ANALYSIS_MARKER).exists():
            return False
        if path.is_symlink():
            # A symlink to a visited directory or an ancestor would cause duplicates or an infinite loop.
            target = path.resolve()
            if visited[0].is_relative_to(target) or any(map(target.is_relative_to, visited)):
                return False
            visited.append(target)
            return True
        return path.resolve() not in visited

    for parent, subdirectories, files in os.walk(directory, followlinks=True):
        children = (Path(parent, name) for name in subdirectories if not name.startswith("."))
        yield from (path for path in children if _is_zarr(path) and _is_ome_zarr(StorePath(str(path))))
        subdirectories[:] = [name for name in sorted(subdirectories) if should_visit(Path(parent, name))]
        yield from (Path(parent, n) for n in files if not n.startswith((".", "~$")) and find_format(Path(n)))
