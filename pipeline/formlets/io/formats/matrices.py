"""Write a square matrix with one row and one column per shape."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from formlets.core.errors import OptionError
from formlets.core.paths import get_suffix
from formlets.io.formats.export_signature import Signature
from formlets.io.formats.registry import DELIMITED_SUFFIXES
from formlets.io.formats.writing import write_results
from formlets.io.tables.arrow_tables import Escape, to_arrow_column
from formlets.storage.atomic import write_file_atomically

_BLOCK_VALUES = 1 << 22


def validate_matrix_path(output: str | os.PathLike[str]) -> Path:
    """Return `output` as a path. Raise `OptionError` unless it is a local .npy or delimited text file."""
    path = Path(output).expanduser()
    if get_suffix(path) not in (".npy", *DELIMITED_SUFFIXES) or "://" in os.fspath(output):
        raise OptionError(
            f"This result is a matrix, so {output} must be a .npy or .csv file, or end in .zarr."
        )
    return path


def write_matrix(matrix: np.ndarray, names: np.ndarray, path: Path) -> None:
    """Write `matrix`. Delimited text has `names` as its header and first column; .npy omits them."""

    def iter_tables(escape: Escape) -> Iterator[pa.Table]:
        step = max(_BLOCK_VALUES // len(names), 1)
        for start in range(0, len(names), step):
            rows = slice(start, start + step)
            columns = [to_arrow_column(column, escape) for column in (names[rows], *matrix[rows].T)]
            yield pa.table(columns, ["name", *names])

    if get_suffix(path) != ".npy":
        write_results(iter_tables, path)
        return
    with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, matrix)
        file.write(Signature.DERIVED.encode())
