"""Write a table of results as an AnnData file.

Numeric results form the matrix X. The first column is the index of `obs`, which holds all other columns.
"""

from collections.abc import Iterable
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas
import pyarrow as pa

from formlets.io.formats.export_signature import Signature
from formlets.io.tables.arrow_tables import RESULT_COUNT, assign_label_column_names

_CHUNK_VALUES = 1 << 16


def escape_text(text: str) -> str:
    """Replace null characters, which terminate HDF5 strings."""
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}")


def write_tables(tables: Iterable[pa.Table], path: Path, signature: Signature) -> None:
    """Write tables with the same columns as one file. X is appended per table, so it is never in memory."""
    annotations = []
    with h5py.File(path, "w") as file:
        anndata.io.write_elem(file, "/", anndata.AnnData())
        file.attrs["generator"] = str(signature)
        for table in tables:
            results = table.schema.names[table.num_columns - int(table.schema.metadata[RESULT_COUNT]) :]
            numeric = [name for name in results if table[name].type not in (pa.string(), pa.bool_())]
            _append_matrix_rows(file, np.stack([table[name].to_numpy() for name in numeric], 1, dtype=float))
            annotations.append(table.drop_columns(numeric))
        anndata.io.write_elem(file, "obs", _build_frame(pa.concat_tables(annotations)))
        variables = pandas.Index([*map(escape_text, numeric)], object)
        anndata.io.write_elem(file, "var", pandas.DataFrame(index=variables))


def _append_matrix_rows(file: h5py.File, values: np.ndarray) -> None:
    width = values.shape[1]
    if "X" not in file:
        layout = {"maxshape": (None, width), "chunks": (_CHUNK_VALUES // width + 1, width)}
        anndata.io.write_elem(file, "X", values[:0], dataset_kwargs=layout)
    start = len(file["X"])
    file["X"].resize(start + len(values), axis=0)
    file["X"][start:] = values


def _build_frame(table: pa.Table) -> pandas.DataFrame:
    """Index `table` by its first column. Text stays of dtype object, which old anndata releases can read."""
    # Column names become HDF5 dataset names, in which a slash separates groups.
    index_name, *names = (escape_text(name).replace("/", "\N{DIVISION SLASH}") for name in table.column_names)
    index, *columns = (column.to_numpy() for column in table.columns)
    frame = pandas.DataFrame(index=pandas.Index(index, index.dtype, name=index_name))
    names = [*assign_label_column_names(names, ["_index", ".", ""]).values()]
    for name, values in zip(names, columns, strict=True):
        frame[name] = pandas.Series(values, frame.index, values.dtype)
    return frame
