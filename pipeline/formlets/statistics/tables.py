"""Convert the variables of a statistical result to flat tables."""

import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import xarray

from formlets.core.errors import FormletsError
from formlets.core.paths import Location
from formlets.io.formats.export_signature import Signature, read_signature
from formlets.io.formats.writing import write_results
from formlets.io.result_tables import require_local_directory
from formlets.io.tables.arrow_tables import Escape, build_result_table

Columns = dict[str, np.ndarray]

TABLE_NAME_BY_DIMS = {
    ("term",): "anova",
    ("group",): "groups",
    ("pair",): "pairs",
    (): "summary",
    ("group", "predicted"): "confusion",
    ("group", "point"): "means",
    ("slope_on", "group"): "slope_lengths",
    ("slope_on", "group", "point"): "slopes",
    ("slope_on", "pair"): "slope_pairs",
    ("covariate", "percentile"): "covariate_values",
    ("covariate", "percentile", "point"): "predicted_shapes",
    ("point",): "points",
    ("variate",): "canonical_variates",
    ("variate", "point"): "canonical_changes",
    ("shape", "variate"): "canonical_scores",
    ("modes",): "quality",
    ("individual",): "individuals",
    ("individual", "point"): "symmetric_shapes",
    ("axis",): "axes",
    ("measurement", "axis"): "loadings",
    ("axis", "point"): "shape_changes",
    ("shape", "axis"): "scores",
}
"""The table name for variables with these dimensions. The grid cells of a level set count as points."""
_COLUMNS_OF_DIMENSIONS = {"shape": ("name", "shape_group"), "pair": ("pair_first", "pair_second")}


def build_flat_tables(result: xarray.Dataset) -> dict[str, Columns]:
    """Return one long table per set of dimensions. The x and y of a point are adjacent columns."""
    tables: dict[str, Columns] = {}
    for name, variable in result.data_vars.items():
        dims = tuple(str(dim) for dim in variable.dims if dim != "xy")
        table_name = TABLE_NAME_BY_DIMS[(*dims[:-2], "point") if dims[-2:] == ("row", "column") else dims]
        columns = tables.setdefault(table_name, _build_index_columns(result, dims))
        values = variable.values
        if "xy" in variable.dims:
            columns |= {f"{name}_x": values[..., 0].ravel(), f"{name}_y": values[..., 1].ravel()}
        else:
            columns[str(name).removeprefix("pair_")] = values.ravel()
    return tables


def _build_index_columns(result: xarray.Dataset, dims: tuple[str, ...]) -> Columns:
    columns: Columns = {}
    for dim, index in zip(dims, np.indices([result.sizes[dim] for dim in dims]), strict=True):
        names = [name for name in _COLUMNS_OF_DIMENSIONS.get(dim, (dim,)) if name in result.variables]
        for name in names:
            columns[name.removeprefix("pair_").removeprefix("shape_")] = result[name].values[index.ravel()]
        if not names:
            columns[dim] = index.ravel() + 1
    return columns


def with_attributes(tables: dict[str, Columns], attributes: Mapping[str, object]) -> dict[str, Columns]:
    """Return `tables` with the result's `attributes`, such as its finding and unit, added to `summary`."""
    texts = {
        name: np.array([", ".join(value) if isinstance(value, list) else str(value)], object)
        for name, value in attributes.items()
    }
    summary = tables.get("summary", {}) | texts
    return tables | {"summary": summary} if summary else tables


def check_table_directory(output: Location | None) -> None:
    """Raise early if writing tables to `output` would overwrite a file that formlets did not write."""
    if output is None:
        return
    directory = require_local_directory(output, "This result consists of several tables")
    for path in (directory / f"{table_name}.csv" for table_name in TABLE_NAME_BY_DIMS.values()):
        if path.exists() and read_signature(path) != Signature.DERIVED:
            raise FormletsError(f"{path} exists, and formlets did not write it. Choose another directory.")


def write_table_directory(result: xarray.Dataset, output: Location | None) -> None:
    """Write each table of a statistical result as CSV, and delete stale tables of a previous result."""
    if output is None:
        return
    directory = Path(output).expanduser()
    tables = with_attributes(build_flat_tables(result), result.attrs)
    for table_name, columns in tables.items():
        write_results(functools.partial(_as_tables, columns), directory / f"{table_name}.csv")
    for table_name in {*TABLE_NAME_BY_DIMS.values()} - {*tables}:
        (directory / f"{table_name}.csv").unlink(missing_ok=True)


def _as_tables(columns: Mapping[str, np.ndarray], escape: Escape) -> list[pa.Table]:
    return [build_result_table({}, {}, columns, escape)]
