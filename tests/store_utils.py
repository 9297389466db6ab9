"""Compare stores."""

from pathlib import Path


def read_store_files(store):
    """Return the bytes of each file in `store` by relative path, excluding lease files."""
    files = (path for path in Path(store).rglob("*") if path.is_file() and not path.name.startswith("lock"))
    return {str(path.relative_to(store)): path.read_bytes() for path in files}
