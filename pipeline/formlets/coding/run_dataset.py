"""Convert between the codec's arrays and a run's variables."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray

from formlets.coding.pursuit.batch import Codes
from formlets.core import kinds, schema
from formlets.core.attributes import get_dict_attribute
from formlets.core.dataset import (
    MASKED_ROW_MESSAGE,
    as_table,
    read_columns,
    read_row_values,
    require_variable,
    to_dataset,
)
from formlets.core.errors import FormletsError, format_list
from formlets.core.labels import as_text
from formlets.core.shapes import Shapes
from formlets.kernels.codec.basis import BASES, Basis
from formlets.kernels.codec.formlet import CENTER_X, CENTER_Y, COLUMNS, CONCENTRATION, DIRECTION, GAIN, SCALE
from formlets.storage.migration import build_constant_variables
from formlets.storage.opening import mark_unfaithful

Values = dict[str, np.ndarray]
"""A subset of the rows of each run variable, by variable name."""

_ANGULAR_COLUMNS = {"direction": DIRECTION, "concentration": CONCENTRATION}


def _get_angular_columns(basis: Basis) -> dict[str, int]:
    variables = schema.get_code_variables(basis.name)
    return {name: column for name, column in _ANGULAR_COLUMNS.items() if name in variables}


def to_variables(codes: Codes, basis: Basis) -> Values:
    """Return the codec's result as the variables of `schema.RING_CODE`."""
    formlets = codes.codes[:, 1:]
    return {
        "center": formlets[..., [CENTER_X, CENTER_Y]],
        "scale": formlets[..., SCALE],
        "gain": formlets[..., GAIN] * (formlets[..., SCALE] if basis.gain_is_length else 1),
        **{name: formlets[..., column] for name, column in _get_angular_columns(basis).items()},
        "embryo": codes.codes[:, 0].reshape(-1, 3, 2),
        "frame": codes.frames,
        "error": codes.error,
        "error_history": codes.history,
    }


def to_codec(values: Mapping[str, np.ndarray], basis: Basis, names: np.ndarray) -> np.ndarray:
    """Return finished codes in the codec's layout, padded with NaN after the last formlet.

    Raise `FormletsError` for a damaged code, or for a gain that would fold the plane.
    """
    rows, length = values["gain"].shape
    codes = np.zeros((rows, 1 + length, COLUMNS))
    codes[:, 0] = values["embryo"].reshape(-1, COLUMNS)
    formlets = codes[:, 1:]
    formlets[..., [CENTER_X, CENTER_Y]] = values["center"]
    formlets[..., SCALE] = values["scale"]
    with np.errstate(all="ignore"):
        formlets[..., GAIN] = values["gain"] / (values["scale"] if basis.gain_is_length else 1)
    for name, column in _get_angular_columns(basis).items():
        formlets[..., column] = values[name]

    is_unused = np.isnan(values["gain"])
    is_in_bounds = (formlets[..., GAIN] > basis.low) & (formlets[..., GAIN] < basis.high)
    is_in_bounds &= (formlets[..., SCALE] > 0) & (formlets[..., CONCENTRATION] >= 0)
    if basis.twisted:
        is_in_bounds &= np.isin(formlets[..., DIRECTION], (0, np.pi / 2))
    is_valid = (is_unused | (is_in_bounds & np.isfinite(formlets).all(axis=2))).all(axis=1)
    is_valid &= np.isfinite(codes[:, 0]).all(axis=1) & np.isfinite(values["frame"]).all(axis=(1, 2))
    # A missing chunk of gains reads as NaN, and must not be mistaken for a code with no formlets.
    is_valid &= ~(is_unused[:, :1] & np.isfinite(values["scale"][:, :1])).any(axis=1)
    is_valid &= ~(is_unused[:, :-1] & ~is_unused[:, 1:]).any(axis=1)
    if not is_valid.all():
        name = names[~is_valid][0]
        raise FormletsError(f"The code of {name!r} is damaged, or was edited to fold the plane.")
    formlets[is_unused] = np.nan
    return codes


def make_run(shapes: Shapes, values: Values, attributes: Mapping[str, Any]) -> xarray.Dataset:
    """Build an in-memory run, with the same structure as one opened from a store."""
    variables = {
        name: (v.dims, values[name].astype(v.dtype, copy=False), {"long_name": v.description})
        for name, v in schema.get_code_variables(attributes["basis"]).items()
    }
    flags = mark_unfaithful(shapes.columns["flags"], values["overlap"], attributes["settings"])
    run = to_dataset(shapes.with_columns(flags=flags), attributes)
    run = run.assign_coords(schema.build_code_coordinates(values["gain"].shape[1]))
    return run.assign(variables | build_constant_variables(attributes["settings"], len(shapes)))


def as_run(dataset: Any) -> xarray.Dataset:
    """Validate a run that xarray operations may have modified. Return it with dimensions in schema order."""
    if not isinstance(dataset, xarray.Dataset) or not {"gain", "embryo", "status"} & set(dataset.variables):
        raise FormletsError("This needs a run. Create one with encode.")
    if kinds.get_kind(dataset.attrs) is kinds.SWEEP:
        raise FormletsError(
            f"A sweep holds a run for each cell. Use one, such as its directory {schema.CELL_GROUP}/0."
        )
    run = as_table(dataset)
    declared = schema.get_code_variables(get_basis_name(run))
    variables = {
        name: require_variable(run, name, variable.dims)
        for name, variable in declared.items()
        if name in run.variables or name not in schema.WHOLE_SHAPE
    }
    for dimension, expected in schema.build_code_coordinates(run.sizes["formlet"]).items():
        if dimension in run.coords and run[dimension].values.tolist() != expected.tolist():
            raise FormletsError(
                f"The run's {dimension!r} must be {format_list([*map(str, expected)], max_count=3)}, "
                "in that order. Codes can be truncated, but not subsampled or reordered."
            )
    return run.assign(variables)


def get_basis_name(run: xarray.Dataset) -> str:
    """Return the basis name of a run. Raise if its rows have several bases or an unknown one."""
    names = _list_unique_strings(run, "basis") or [run.attrs.get("basis", "gabor")]
    if len(names) > 1 or names[0] not in BASES:
        raise FormletsError(f"The run's codes have the bases {format_list(names)}. Select the rows of one.")
    return names[0]


def get_method_name(run: xarray.Dataset) -> str:
    """Return a run's encoding method. Raise if it has several, since their parameters are not comparable."""
    names = _list_unique_strings(run, schema.CODING_METHOD) if schema.CODING_METHOD in run else []
    if len(names) > 1:
        raise FormletsError(
            f"The run's codes come from the methods {format_list(names)}, whose parameters cannot be pooled. "
            f"Select the rows of one by their {schema.CODING_METHOD!r}."
        )
    return names[0] if names else get_dict_attribute(run, "settings").get("method", "")


def _list_unique_strings(run: xarray.Dataset, name: str) -> list[str]:
    return sorted(set(as_text(read_row_values(run, name))) - {""})


def read_status(run: xarray.Dataset) -> np.ndarray:
    """Load the status of each row. A row masked by xarray counts as failed."""
    return np.nan_to_num(run["status"].values, nan=schema.FAILED).astype(np.uint8)


def read_outcomes(run: xarray.Dataset) -> Shapes:
    """Load a run's columns and labels, with a message for each shape that has no code."""
    status = read_status(run)
    messages = as_text(run["message"].values)
    messages[(status == schema.FAILED) & (messages == "")] = MASKED_ROW_MESSAGE
    messages[status == schema.PENDING] = "is pending."
    return read_columns(run).with_columns(message=messages)


def read_failures(run: xarray.Dataset) -> Shapes:
    """Load a run's columns and labels, with a message only for each shape that failed."""
    shapes = read_outcomes(run)
    messages = np.where(read_status(run) == schema.FAILED, shapes.columns["message"], "")
    return shapes.with_columns(message=messages)


def read_main_codes(run: xarray.Dataset) -> tuple[Basis, np.ndarray]:
    """Return the basis and the main outlines' codes in the codec's layout. All rows must be done."""
    basis = BASES[get_basis_name(run)]
    values = {name: run[name].values for name in schema.RING_CODE if name in run}
    return basis, to_codec(values, basis, read_row_values(run, "name"))


def require_finished(dataset: xarray.Dataset, display_name: object = "The run") -> None:
    """Raise if a run or sweep has rows that are pending."""
    if "status" in dataset and (pending := int((dataset["status"].values == schema.PENDING).sum())):
        raise FormletsError(
            f"{display_name} is unfinished: {pending:,} of {dataset['status'].size:,} outlines are pending. "
            "Run the command that started it again. To use the finished rows, pass `partial=True`."
        )
