"""Read MATLAB files: numeric arrays, or cell arrays and structs that contain point lists."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from formlets.core.errors import AmbiguousFormatError, FormatError, format_list, require_extra
from formlets.core.options import ReadOptions
from formlets.core.shapes import Shape, Shapes
from formlets.io.formats.arrays import build_shape_from_object, read_named_arrays
from formlets.io.formats.limits import check_depth, check_unpacked_size


def read_shapes(path: Path, options: ReadOptions) -> Iterator[Shapes]:
    variables = {name: value for name, value in _load_variables(path).items() if not name.startswith("__")}
    if options.select not in (None, *variables):
        raise FormatError(f"has no variable {options.select!r}, only {format_list(list(variables))}.")
    selected = [*variables] if options.select is None else [options.select]
    containers = [name for name in selected if _is_container(variables[name])]
    if shapes := [shape for name in containers for shape in _iter_nested_shapes(name, variables[name], 0)]:
        stacks = [name for name, value in variables.items() if _is_stack(value)]
        if stacks and options.select is None:
            names = format_list([*containers, *stacks])
            raise AmbiguousFormatError(
                f"has several variables that may be shapes: {names}. Choose one with `select`."
            )
        yield from Shapes.of(shapes).blocks()
    elif shape := _build_shape_from_xy_fields("", variables):
        yield Shapes.of([shape])
    else:
        arrays = {
            name: np.array(value, object) if _is_container(value) else np.asarray(value)
            for name, value in variables.items()
        }
        yield from read_named_arrays(arrays, options)


def _load_variables(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        if scipy.io.matlab.matfile_version(file)[0] < 2:
            check_unpacked_size(sum(8 * math.prod(shape) for _, shape, _ in scipy.io.whosmat(file)))
            return scipy.io.loadmat(file, squeeze_me=True, struct_as_record=False)
    for library in ("h5py", "pymatreader"):
        require_extra("hdf5", library, f"Reading {path}, a file of MATLAB's version 7.3,")
    import h5py
    import pymatreader

    with h5py.File(path, "r") as file:
        links: dict[str, Any] = {}
        file.visititems_links(links.__setitem__)
        size = 0
        for name, link in links.items():
            item = file[name] if isinstance(link, h5py.HardLink) else None
            if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
                raise FormatError(f"has a link at {name!r}, and links are never followed.")
            size += getattr(item, "nbytes", 0)
        check_unpacked_size(size)
    return dict(pymatreader.read_mat(path))


def _is_container(value: Any) -> bool:
    """Return whether `value` is a cell array or a struct."""
    has_objects = getattr(value, "dtype", None) == np.dtype(object)
    return has_objects or isinstance(value, list | Mapping | scipy.io.matlab.mat_struct)


def _is_stack(value: Any) -> bool:
    is_numeric_array = isinstance(value, np.ndarray) and not _is_container(value)
    return is_numeric_array and value.ndim == 3 and 2 in value.shape[1:]


def _iter_nested_shapes(name: str, value: Any, depth: int) -> Iterator[Shape]:
    """Yield the point lists nested in `value`, each named by its MATLAB indexing expression."""
    check_depth(depth)
    if isinstance(value, scipy.io.matlab.mat_struct):
        value = {key: getattr(value, key) for key in value._fieldnames}
    if isinstance(value, Mapping):
        if xy_shape := _build_shape_from_xy_fields(name, value):
            shapes = [xy_shape]
        else:
            shapes = []
            for key, item in value.items():
                shapes += _iter_nested_shapes(f"{name}.{key}", item, depth + 1)
        texts = {key: item for key, item in value.items() if isinstance(item, str)}
        stored_name = texts.pop("name", None) if len(shapes) == 1 else None
        for shape in shapes:
            yield replace(shape, name=stored_name or shape.name, labels=texts | dict(shape.labels))
    elif _is_container(value):
        for i, item in enumerate(value if isinstance(value, list) else value.ravel("F")):
            for shape in _iter_nested_shapes(f"{name}{{{i + 1}}}", item, depth + 1):
                column = {"column": i // len(value) + 1} if getattr(value, "ndim", 1) == 2 else {}
                yield replace(shape, labels=column | dict(shape.labels))
    elif isinstance(value, np.ndarray) and _is_point_list(value):
        yield build_shape_from_object(name, value)


def _is_point_list(array: np.ndarray) -> bool:
    return array.size > 2 and (array.dtype.kind == "c" or (array.ndim == 2 and 2 in array.shape))


def _build_shape_from_xy_fields(name: str, fields: Mapping[str, Any]) -> Shape | None:
    x, y = (next((value for key, value in fields.items() if key.lower() == axis), None) for axis in "xy")
    if not (isinstance(x, np.ndarray) and isinstance(y, np.ndarray)) or _is_container(x):
        return None
    return build_shape_from_object(name, np.c_[x, y]) if x.shape == y.shape == (x.size,) else None
