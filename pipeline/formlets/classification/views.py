"""The views (feature matrices) that a classifier uses: signature, aligned points and size."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray

from formlets.alignment.correspondence import (
    align_correspondence,
    compute_correspondence,
    learn_correspondence,
)
from formlets.alignment.template import Template
from formlets.classification.ensemble import Views
from formlets.core.measures import compute_measures
from formlets.core.options import ComputeOptions, ModelOptions
from formlets.core.shapes import Shapes
from formlets.engine.chunks import OutputSpecs, compute_in_slabs, map_rows, map_shapes
from formlets.engine.executor import Executor
from formlets.measurement.signatures import SIGNATURE_COLUMNS, SIGNATURE_SECONDS, compute_signatures

Arrays = dict[str, np.ndarray]
_OUTLINE_OUTPUTS: OutputSpecs = {
    "signature": ({"feature": len(SIGNATURE_COLUMNS)}, np.float32),
    "size": ({}, float),
}


def learn_views(
    executor: Executor, table: xarray.Dataset, options: ModelOptions, has_explicit_roles: bool
) -> tuple[Template, Arrays]:
    """Learn a template from an in-memory table. Return it, with each row's view arrays and `message`."""
    template, correspondence = learn_correspondence(executor, table, options, has_explicit_roles)
    variables = xarray.Dataset(_build_variables(table, template, correspondence))
    [measured] = executor.compute("Measuring", table.sizes["shape"] * SIGNATURE_SECONDS, variables)
    return template, {str(name): values.values for name, values in measured.items()}


def map_views(
    executor: Executor,
    table: xarray.Dataset,
    template: Template,
    function: Callable[[Arrays], Arrays],
    outputs: OutputSpecs,
    description: str,
    seconds_per_shape: float,
) -> Iterator[tuple[Shapes, Arrays]]:
    """Yield consecutive rows of `table`, with the `outputs` of `function` for their view arrays."""

    def compute_slab(slab: xarray.Dataset) -> dict[str, xarray.Variable]:
        variables = _build_variables(slab, template, compute_correspondence(slab, template))
        message = variables.pop("message")
        call = functools.partial(_call_with_arrays, function, tuple(variables))
        return map_rows(call, [*variables.values()], outputs) | {"message": message}

    return compute_in_slabs(executor, table, compute_slab, description, seconds_per_shape)


def as_views(arrays: Arrays, uses_size: bool, rows: np.ndarray | slice = slice(None)) -> Arrays:
    """Convert the `rows` of the view arrays to float matrices with one row per shape."""
    views = {"signature": arrays["signature"][rows].astype(float)} if "signature" in arrays else {}
    points = arrays["points"][rows]
    views["points"] = points.reshape(len(points), points.shape[1] * 2)
    return views | ({"size": np.log(arrays["size"][rows])[:, None]} if uses_size else {})


@dataclass(frozen=True)
class Realigner:
    """Recomputes the views of an in-memory table, aligned to a template learned from the training rows."""

    table: xarray.Dataset
    options: ModelOptions
    views: Views

    def __call__(self, training: np.ndarray) -> Views:
        # This already runs inside a task, so it must not submit further tasks.
        executor = Executor(ComputeOptions(workers=1))
        held_out = np.setdiff1d(np.arange(self.table.sizes["shape"]), training)
        training_table = self.table.isel(shape=training)
        template, learned = learn_correspondence(executor, training_table, self.options, True)
        matched = compute_correspondence(self.table.isel(shape=held_out), template)
        points = np.empty((self.table.sizes["shape"], len(template.reference), 2))
        for rows, correspondence in ((training, learned), (held_out, matched)):
            aligned = align_correspondence(correspondence, template)[["aligned"]].reset_coords(drop=True)
            points[rows] = executor.compute(None, 0, aligned)[0]["aligned"].values
        return {**self.views, "points": points.reshape(len(points), -1)}


def _call_with_arrays(function: Callable[[Arrays], Arrays], names: tuple[str, ...], *arrays: Any) -> Arrays:
    return function(dict(zip(names, arrays, strict=True)))


def _build_variables(
    table: xarray.Dataset, template: Template, correspondence: xarray.Dataset
) -> dict[str, xarray.Variable]:
    """Return all views of a table, and each shape's `message`. Landmarks have no signature."""
    alignment = align_correspondence(correspondence, template)
    variables = {"points": alignment.variables["aligned"], "message": alignment.variables["message"]}
    if template.options.landmarks:
        return variables | {"size": alignment.variables["centroid_size"].to_base_variable()}
    return variables | map_shapes(_measure_outlines, table, _OUTLINE_OUTPUTS)


def _measure_outlines(shapes: Shapes) -> Arrays:
    areas = compute_measures(shapes, ["area"])["area"]
    return {"signature": compute_signatures(shapes), "size": np.sqrt(areas)}
