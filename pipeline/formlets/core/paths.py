"""File locations and suffixes."""

import os
from pathlib import PurePath, PurePosixPath

Location = str | os.PathLike[str]


def get_suffix(path: PurePath) -> str:
    """Return the lower-case suffix of `path`. For ".gz", include the preceding suffix."""
    return "".join(path.suffixes[-2:] if path.suffix.lower() == ".gz" else [path.suffix]).lower()


def strip_suffix(name: str) -> str:
    """Return `name` without the suffix that `get_suffix` finds."""
    return name[: len(name) - len(get_suffix(PurePosixPath(name)))]
