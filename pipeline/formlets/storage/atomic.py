"""Write files and sets of files atomically, and remove temporary files left by killed processes."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from formlets.core.errors import FormletsError, prefix_format_errors
from formlets.kernels.geometry.repair import UnusableShapeError

INCOMPLETE_SET_MANIFEST = ".formlets-unfinished"
"""File that lists the members of a set while they are being moved into the output directory."""
ANALYSIS_MARKER = ".formlets-analysis"
"""File that marks a directory of results, which input discovery skips."""
_LOCK_FILE_NAME = "lock"


@contextlib.contextmanager
def create_scratch_directory(parent: Path, output_name: str) -> Iterator[Path]:
    """Yield a hidden temporary directory for `output_name`, after removing its abandoned ones."""
    prefix = f".formlets-{hashlib.sha256(os.fsencode(output_name)).hexdigest()[:8]}-"
    parent.mkdir(parents=True, exist_ok=True)
    for directory in parent.glob(f"{prefix}*"):
        if _is_abandoned(directory):
            shutil.rmtree(directory, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as name, contextlib.ExitStack() as stack:
        # Some network file systems do not support locks.
        with contextlib.suppress(NotImplementedError, OSError):
            stack.enter_context(filelock.FileLock(Path(name) / _LOCK_FILE_NAME, timeout=0))
        yield Path(name)


def _is_abandoned(directory: Path) -> bool:
    """Return whether the owner of a scratch directory has exited, which releases the directory's lock."""
    try:
        with filelock.FileLock(directory / _LOCK_FILE_NAME, timeout=0):
            return True
    except NotImplementedError, OSError:
        return False


@contextlib.contextmanager
def _translate_write_errors(output: Path) -> Iterator[None]:
    """Re-raise errors in writing a temporary file as `FormletsError`s that name `output`."""
    try:
        with prefix_format_errors(output):
            yield
    except UnusableShapeError as error:
        raise FormletsError(f"{output} cannot hold a shape that {error}") from None
    except UnicodeEncodeError as error:
        text = error.object[:80]
        raise FormletsError(f"{output} cannot hold the text {text!r}: it is not valid Unicode.") from None
    except OSError as error:
        raise FormletsError(f"Cannot write {output}: {error.strerror or error}.") from error


@contextlib.contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same file name, and rename it to `path` on success."""
    with _translate_write_errors(path), create_scratch_directory(path.parent, path.name) as directory:
        temporary_path = directory / "draft" / path.name
        temporary_path.parent.mkdir()
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)


@contextlib.contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory whose files become the contents of `path`, which must be new or empty.

    An existing directory is filled, not replaced, because it may be a mount point or a working directory.
    """
    exists = path.is_dir()
    with _translate_write_errors(path):
        if exists:
            _remove_incomplete_set(path)
            if any(not file.name.startswith(".") for file in path.iterdir()):
                raise FormletsError(
                    f"{path} is not empty. Writing one file per shape requires a new or empty directory."
                )
        with create_scratch_directory(path if exists else path.parent, path.absolute().name) as directory:
            temporary_path = directory / "draft"
            temporary_path.mkdir()
            yield temporary_path
            if exists:
                _move_files(temporary_path, path)
            else:
                temporary_path.replace(path)


def _move_files(temporary_path: Path, directory: Path) -> None:
    names = [file.name for file in temporary_path.iterdir()]
    manifest = temporary_path.with_name(INCOMPLETE_SET_MANIFEST)
    manifest.write_text(json.dumps(names), "utf-8")
    try:
        manifest.replace(directory / INCOMPLETE_SET_MANIFEST)
        for name in names:
            (temporary_path / name).replace(directory / name)
        (directory / INCOMPLETE_SET_MANIFEST).unlink()
    except BaseException:
        _remove_incomplete_set(directory)
        raise


def _remove_incomplete_set(directory: Path) -> None:
    manifest = directory / INCOMPLETE_SET_MANIFEST
    if manifest.exists():
        for name in json.loads(manifest.read_text("utf-8")):
            (directory / Path(name).name).unlink(missing_ok=True)
        manifest.unlink()
