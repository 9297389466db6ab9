"""Read stores of format 1 as datasets of format 2. The stores themselves are not changed.

In format 1 a run had a row for each ring, and kept its input in a nested store. Labels were text, and shapes
had no id.
"""

import functools
import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import xarray

from formlets.core import kinds, schema
from formlets.core.attributes import get_dict_attribute
from formlets.core.dataset_builder import make_row_variable
from formlets.core.packing import encode_geometry
from formlets.core.paths import strip_suffix
from formlets.core.shapes import Shapes
from formlets.kernels.geometry.rings import Rings
from formlets.storage.fingerprints import hash_statistics
from formlets.storage.further_rings import FurtherRing, pack_further_rings
from formlets.storage.lazy import Key, make_lazy_variable

_BLOCK = 256
_GUESSED_LABEL = "guessed"


def upgrade_table(old: xarray.Dataset, rings: xarray.Dataset) -> xarray.Dataset:
    """Convert a shapes store, a run or a sweep. `rings` is the store of its input."""
    bounds = np.append(np.flatnonzero(rings["ring"].values == 0), rings.sizes["outline"])
    main_rings = bounds[:-1]
    attributes = _upgrade_attributes(old.attrs, "outline")
    variables = {
        name: _select_rows(rings[column].variable, main_rings)
        for column, name in schema.get_column_variables(attributes["kind"]).items()
        if column != "id"
    }
    variables["id"] = _compute_rows(_derive_ids, rings, bounds, schema.COLUMNS["id"])
    variables["geometry"] = _compute_rows(_convert_geometry, rings, bounds, schema.GEOMETRY)
    for label, name in attributes["labels"].items():
        variables[name] = _select_rows(rings[rings.attrs["labels"][label]].variable, main_rings)
    if kinds.KINDS[attributes["kind"]].has_codes:
        variables |= _build_code_variables(old, bounds)
    coordinates = {name: old.variables[name] for name in old.coords}
    return xarray.Dataset(variables, coordinates, attributes).set_coords("name")


def upgrade_result(old: xarray.Dataset) -> xarray.Dataset:
    """Convert a model or statistics, which did not record their shapes' sources."""
    attributes = _upgrade_attributes(old.attrs, "shape")
    renamed = {old.attrs["labels"][label]: name for label, name in attributes["labels"].items()}
    result = old.rename_vars({before: after for before, after in renamed.items() if before != after})
    names = result["name"].values
    result = result.assign_coords(source=("shape", np.full(len(names), "", object)), id=("shape", names))
    if kinds.get_kind(attributes) is kinds.STATS:
        attributes["fingerprint"] = hash_statistics(names, result["error"].values)
    else:
        attributes["unusable"] = dict.fromkeys(attributes["unusable"], "could not be used.")
        if result.sizes["example"] == len(names):
            result["examples"] = (("shape", "feature"), result["examples"].values)
    result.attrs = attributes
    return result


def rename_conflicting_labels(table: xarray.Dataset) -> xarray.Dataset:
    """Rename the label variables of an older run whose names the current schema reserves."""
    labels = get_dict_attribute(table, "labels")
    if kinds.get_kind(table.attrs) is kinds.SHAPES or not schema.WHOLE_SHAPE.keys() & labels.values():
        return table
    used_names = {*schema.WHOLE_SHAPE, *map(str, table.variables)}
    renamed = schema.assign_label_variable_names(schema.WHOLE_SHAPE.keys() & labels.values(), used_names)
    return table.rename_vars(renamed).assign_attrs(labels={k: renamed.get(v, v) for k, v in labels.items()})


def build_constant_variables(settings: Mapping[str, Any], row_count: int) -> dict[str, xarray.Variable]:
    """Return the variables of a run that have one value in every row."""
    specs = schema.get_constant_variables(settings["basis"], settings["method"])
    sizes = {"outline": row_count}
    return {name: make_row_variable("outline", spec.allocate(sizes), spec) for name, spec in specs.items()}


def _upgrade_attributes(old: dict[str, Any], row_dimension: str) -> dict[str, Any]:
    labels = schema.assign_label_variable_names(old["labels"], schema.get_reserved_names(old, row_dimension))
    attributes = {name: value for name, value in old.items() if name != "sections"}
    return attributes | {"format_version": schema.FORMAT_VERSION, "labels": labels}


def _build_code_variables(old: xarray.Dataset, bounds: np.ndarray) -> dict[str, xarray.Variable]:
    """Return the variables that coding adds, with a row for each shape.

    A shape is failed if any of its rings failed, and otherwise pending if any ring is pending.
    """
    main_rings = bounds[:-1]
    ring_status = old["status"].variable.values
    status = np.maximum.reduceat(ring_status, main_rings)
    is_pending = np.minimum.reduceat(ring_status, main_rings) == schema.PENDING
    status[is_pending & (status != schema.FAILED)] = schema.PENDING
    names = [name for name in schema.RING_CODE if name in old]
    variables = {name: _select_rows(old[name].variable, main_rings) for name in names}
    variables["status"] = xarray.Variable(old["status"].dims, status, old["status"].attrs)
    if "seconds" in old:
        seconds = np.add.reduceat(old["seconds"].values, main_rings)
        variables["seconds"] = xarray.Variable(old["seconds"].dims, seconds, old["seconds"].attrs)
    if kinds.get_kind(old.attrs) is kinds.RUN:
        specs = schema.get_code_variables(old.attrs["basis"])
        for name, function in {"message": _merge_messages, "further_rings": _convert_further_rings}.items():
            variables[name] = _compute_rows(function, old, bounds, specs[name])
        variables |= build_constant_variables(old.attrs["settings"], len(status))
    return variables


def _select_rows(variable: xarray.Variable, rows: np.ndarray) -> xarray.Variable:
    sizes = dict(variable.sizes) | {"outline": len(rows)}
    read = functools.partial(_read_selected, variable, rows)
    return make_lazy_variable(read, sizes, variable.dtype, variable.attrs, None)


def _read_selected(variable: xarray.Variable, rows: np.ndarray, key: Key) -> np.ndarray:
    return variable[(rows[key[0]], *key[1:])].values


_BlockFunction = Callable[[xarray.Dataset, np.ndarray], Any]
"""Maps the rings and ring bounds of consecutive shapes to one string per shape."""


def _compute_rows(
    function: _BlockFunction, rings: xarray.Dataset, bounds: np.ndarray, spec: schema.Variable
) -> xarray.Variable:
    read = functools.partial(_read_computed, function, rings, bounds)
    attributes = {"long_name": spec.description}
    return make_lazy_variable(read, {"outline": len(bounds) - 1}, schema.TEXT, attributes, _BLOCK)


def _read_computed(
    function: _BlockFunction, rings: xarray.Dataset, bounds: np.ndarray, key: Key
) -> np.ndarray:
    rows = np.arange(len(bounds) - 1)[key[0]]
    requested_rows = np.atleast_1d(rows)
    values = np.empty(len(requested_rows), object)
    for group in np.unique(requested_rows // (8 * _BLOCK)):
        in_group = requested_rows // (8 * _BLOCK) == group
        first = requested_rows[in_group].min()
        group_bounds = bounds[first : requested_rows[in_group].max() + 2]
        group_rings = rings.isel(outline=slice(group_bounds[0], group_bounds[-1]))
        texts = function(group_rings, group_bounds - group_bounds[0])
        values[in_group] = np.array(texts, object)[requested_rows[in_group] - first]
    return values.reshape(np.shape(rows))


def _derive_ids(rings: xarray.Dataset, bounds: np.ndarray) -> list[str]:
    """Recover ids from names by stripping the file stem, the page prefix and the duplicate suffix."""
    ids = []
    columns = (rings[name].values[bounds[:-1]] for name in ("name", "source", "flags"))
    for name, source, flags in zip(*columns, strict=True):
        name = name.rpartition("#")[0] if "renamed" in flags.split(",") else name
        stem = strip_suffix(source)
        id_in_file = re.sub(r"^page\d+/", "", name.removeprefix(f"{stem}/"))
        ids.append(PurePosixPath(stem).name if name == stem else id_in_file)
    return ids


def _convert_geometry(rings: xarray.Dataset, bounds: np.ndarray) -> np.ndarray:
    counts = rings["point_count"].values
    first_point = int(rings["point_start"].values[0])
    points = rings["points"][first_point : first_point + counts.sum()].values
    holes = rings["hole"].values
    roles = rings["role"].values
    shapes = Shapes.build(Rings.from_counts(points, counts), np.diff(bounds), holes=holes, roles=roles)
    if _GUESSED_LABEL not in rings.attrs["labels"]:
        return encode_geometry(shapes)
    # Completion listed each ring's guessed points as start:stop.
    guessed = np.zeros(len(points), bool)
    ring_ranges = rings[rings.attrs["labels"][_GUESSED_LABEL]].values
    for offset, ranges in zip(shapes.rings.offsets, ring_ranges, strict=False):
        for start, stop in re.findall(r"(\d+):(\d+)", ranges):
            guessed[offset + int(start) : offset + int(stop)] = True
    return encode_geometry(replace(shapes, guessed=guessed))


def _merge_messages(run: xarray.Dataset, bounds: np.ndarray) -> list[str]:
    messages = run["message"].values
    return [next(filter(None, messages[start:stop]), "") for start, stop in itertools.pairwise(bounds)]


def _convert_further_rings(run: xarray.Dataset, bounds: np.ndarray) -> list[str]:
    if len(bounds) == run.sizes["outline"] + 1:
        return [""] * run.sizes["outline"]
    codes = {name: run[name].values for name in schema.RING_CODE if name in run}
    holes = run["hole"].values
    is_done = run["status"].values == schema.DONE
    texts = []
    for start, stop in itertools.pairwise(bounds):
        rows = range(start + 1, stop) if is_done[start:stop].all() else ()
        rings = [FurtherRing(holes[row], code={name: v[row] for name, v in codes.items()}) for row in rows]
        texts.append(pack_further_rings(rings))
    return texts
