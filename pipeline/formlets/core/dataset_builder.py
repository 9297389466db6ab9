"""Build an xarray dataset from the columns, labels and geometry of a table of shapes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas
import xarray

from formlets.core import schema
from formlets.core.attributes import encode_attributes
from formlets.core.geometry import Geometry
from formlets.core.labels import infer_label_types
from formlets.core.packing import encode_geometry


def build_dataset(
    columns: Mapping[str, np.ndarray],
    labels: Mapping[str, np.ndarray],
    geometry: Geometry | None,
    attributes: Mapping[str, Any],
    dimension: str = "outline",
) -> xarray.Dataset:
    """Make a dataset that is indexed by name.

    Along `outline`, as in a run, labels are data variables. Along `shape`, as in the analyses, they are
    coordinates, so that they stay with a single array such as the scores.
    """
    labels = infer_label_types(labels, len(columns["name"]))
    label_names = schema.assign_label_variable_names(labels, schema.get_reserved_names(attributes, dimension))
    variables = {
        name: make_row_variable(dimension, columns[column], schema.COLUMNS[column])
        for column, name in schema.get_column_variables(attributes["kind"]).items()
    }
    spec = schema.Variable(schema.LABEL_DESCRIPTION)
    variables |= {name: make_row_variable(dimension, labels[key], spec) for key, name in label_names.items()}
    coordinates = ["name"] if dimension == "outline" else variables.keys() - {"message"}
    if geometry is not None:
        variables["geometry"] = make_row_variable(dimension, encode_geometry(geometry), schema.GEOMETRY)
    dataset = xarray.Dataset(variables, attrs=encode_attributes({**attributes, "labels": label_names}))
    return index_by_name(dataset.set_coords(coordinates))


def make_row_variable(dimension: str, values: np.ndarray, spec: schema.Variable) -> xarray.Variable:
    """Return `values` as a variable with the description of `spec`."""
    # Otherwise xarray would pass all text through pandas, to look for dates.
    return xarray.Variable(dimension, values, {"long_name": spec.description}, fastpath=True)


def index_by_name(dataset: xarray.Dataset) -> xarray.Dataset:
    """Make `name` an index, so that ``sel(name=...)`` works and tables line up by name."""
    if "name" in dataset.xindexes:
        return dataset
    names = dataset.variables["name"]
    # By default, pandas would copy the names into its own string dtype.
    index = xarray.indexes.PandasIndex(pandas.Index(names.values, object, name="name"), names.dims[0])
    return dataset.assign_coords(xarray.Coordinates(index.create_variables({"name": names}), {"name": index}))
