"""User-facing exceptions and warnings, and helpers that format their messages.

A message names an option in backticks, in Python syntax: `landmarks=True`, `layout="xyxy"` or `k`.
Python callers see it without the backticks, and the command line shows it as a flag.
"""

import contextlib
import importlib
import os
import re
import shlex
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

OPTION_IN_MESSAGE = re.compile(r'`(?P<name>[a-z_]+)(?:=(?P<value>"[^`]*"|[\w.]+))?`')
BLANK_MESSAGE = "is blank"
"""The prefix of the failure message for an image without objects."""
_MAX_ERROR_LENGTH = 2000
# `skip_file_prefixes` are compared with the file name without its last character.
_INTERNAL_FILES = (f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__.removesuffix(".py"))


def format_as_flags(text: str) -> str:
    """Convert the options in backticks in `text` to command-line flags."""

    def format_flag(option: re.Match[str]) -> str:
        name = option["name"]
        flag = f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"
        value = (option["value"] or "True").strip('"')
        return flag if value == "True" else f"{flag} {shlex.quote(value)}"

    return OPTION_IN_MESSAGE.sub(format_flag, text)


def strip_markup(message: str) -> str:
    """Remove the backticks around the options in `message`."""
    return OPTION_IN_MESSAGE.sub(lambda option: option[0].strip("`"), message)


class FormletsError(Exception):
    """An input, a store or a cluster cannot be used. The message gives the cause, location and remedy."""

    @property
    def message(self) -> str:
        """The text with its options in backticks, for quoting in another error."""
        return super().__str__()

    def __str__(self) -> str:
        return strip_markup(self.message)


class OptionError(FormletsError, ValueError):
    """An option has an invalid value."""


class FormatError(FormletsError):
    """A file cannot be read. The message is a predicate, to which the caller prefixes the file name."""


class AmbiguousFormatError(FormatError):
    """A file can be parsed in several ways. The message names the option that selects one."""


class ResumableError(FormletsError):
    """The cluster or the disk failed. Running the same command again resumes the work."""


class WorkerKilledError(ResumableError):
    """A task repeatedly killed its Dask worker."""

    def __init__(self, task_description: str) -> None:
        super().__init__(
            f"A Dask worker was killed repeatedly on {task_description}. "
            "Increase the workers' memory limit, and run the same command again."
        )


class FormletsWarning(UserWarning):
    """The command completed, but some shapes failed or missed a quality target."""


@contextlib.contextmanager
def convert_to_format_errors() -> Iterator[None]:
    """Convert the exceptions that libraries raise for a malformed file to `FormatError`."""
    try:
        yield
    except FormletsError, MemoryError, ImportError:
        raise
    except UnicodeError as error:
        raise AmbiguousFormatError(
            f'is not {getattr(error, "encoding", "readable")} text. Pass `encoding="cp1252"` for a file from '
            'Windows, or `encoding="utf-16"` for Excel\'s Unicode text.'
        ) from error
    except (EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise FormatError(f"is truncated or damaged ({error}).") from error
    except RecursionError as error:
        raise FormatError("is nested too deeply.") from error
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
        reason = (reason or type(error).__name__).rstrip(".")
        raise FormatError(f"is truncated, damaged or of another format ({reason}).") from error


@contextlib.contextmanager
def prefix_format_errors(subject: object) -> Iterator[None]:
    """Re-raise a `FormatError` as a fatal `FormletsError`, prefixed with the file or argument `subject`."""
    try:
        yield
    except FormatError as error:
        raise FormletsError(f"{subject} {error.message}") from error.__cause__


def require_extra(extra: str, library: str, purpose: str) -> None:
    """Raise `FormletsError` unless `library`, which the package extra `extra` installs, can be imported.

    `purpose` starts the message and names the file, as in "Writing cells.h5ad". The error is not a
    `FormatError`, so it aborts the command instead of failing one file.
    """
    try:
        importlib.import_module(library)
    except ImportError as error:
        state = describe_import_failure(library, error)
        raise FormletsError(
            f'{purpose} needs {library}, which {state}. Run pip install ".[{extra}]" in a clone of formlets.'
        ) from error


def describe_import_failure(library: str, error: Exception) -> str:
    """Return a predicate that states whether `library` is not installed or fails to import."""
    is_missing = getattr(error, "name", "") == library
    return "is not installed" if is_missing else f"does not load ({format_error(error)})"


def warn_user(message: str) -> None:
    """Issue a `FormletsWarning` that is attributed to the first caller outside this package."""
    warnings.warn(strip_markup(message), FormletsWarning, stacklevel=2, skip_file_prefixes=_INTERNAL_FILES)


@contextlib.contextmanager
def ignore_warnings(module: str = "", message: str = "") -> Iterator[None]:
    """Ignore the warnings that match `module` and `message`, which are regular expressions for a prefix.

    `warnings.catch_warnings` replaces the filter list, so two threads can leave all warnings disabled.
    """
    entry = ("ignore", re.compile(message), Warning, re.compile(module), 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(entry)


def format_list(items: Sequence[str], total: int | None = None, max_count: int = 5) -> str:
    """Join the first `max_count` items, and append how many of `total` (default: all items) are omitted."""
    omitted_count = (len(items) if total is None else total) - len(items[:max_count])
    return ", ".join(items[:max_count]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def format_error(error: BaseException) -> str:
    """Return an exception's message as one truncated line without a final period, for quoting."""
    return " ".join(str(error).split())[:_MAX_ERROR_LENGTH].rstrip(".") or type(error).__name__


def format_count(count: int, noun: str) -> str:
    """Format `count` with `noun` in the singular or plural, as in "1 shape" or "1,200 shapes"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
