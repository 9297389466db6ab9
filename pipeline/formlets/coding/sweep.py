"""Parameter sweeps: a grid of settings, with each cell encoded as a separate run in one store."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np

from formlets.coding.pursuit.methods import resolve_settings
from formlets.coding.run_builder import RunBuilder, create_code_arrays
from formlets.core import kinds, schema
from formlets.core.errors import FormletsError, OptionError
from formlets.core.option_types import split_options
from formlets.core.options import CodingOptions
from formlets.core.schema import DONE, FAILED, PENDING
from formlets.engine.executor import Executor
from formlets.storage.array_group import ArrayGroup, write_array
from formlets.storage.journal import Journal
from formlets.storage.store import STORED, Store
from formlets.storage.verification import InvalidBlocks
from formlets.storage.writer import Draft

MAX_CELLS = 4096
_GRID_VARIABLES = {"error": schema.RING_CODE["error"], "seconds": schema.SECONDS, "status": schema.STATUS}
_BLOCK_VALUES = 1 << 20


class SweepBuilder(RunBuilder):
    """Adds a run for every combination of the varied values, and a grid of their errors and times.

    Attributes
    ----------
    axes : dict
        The option values at each step of each dimension. A dimension's name is its options joined by "_".
        The last dimension varies fastest in `run_settings`.
    """

    kind = kinds.SWEEP

    def __init__(self, base: CodingOptions, vary: Mapping[Any, Iterable[Any]]) -> None:
        if not isinstance(vary, Mapping) or not vary:
            raise OptionError("`vary` must give values for at least one option.")
        self.axes = dict(_parse_axis(options, values) for options, values in vary.items())
        self.shape = [len(steps) for steps in self.axes.values()]
        varied = [name for options in vary for name in _parse_option_names(options)]
        if duplicates := [name for name in varied if varied.count(name) > 1]:
            raise OptionError(f"{duplicates[0]} is varied twice.")
        if (count := math.prod(self.shape)) > MAX_CELLS:
            raise OptionError(f"The sweep has {count:,} cells; the limit is {MAX_CELLS:,}.")
        self.settings = CodingOptions(**{name: v for name, v in asdict(base).items() if name not in varied})
        self.run_settings = [resolve_settings(replace(base, **cell)) for cell in list_cell_options(self.axes)]

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any]) -> Self:
        settings = CodingOptions(**attributes["settings"])
        axes = attributes["vary"].values()
        builder = cls(settings, {tuple(steps[0]): [tuple(s.values()) for s in steps] for steps in axes})
        # The defaults that the store recorded for its varied options may differ from the current ones.
        builder.settings = settings
        return builder

    def build_header(self, fingerprint: str) -> dict[str, Any]:
        return super().build_header(fingerprint) | {"vary": self.axes, "cells": len(self.run_settings)}

    def create_arrays(self, draft: Draft, row_count: int) -> dict[str, Any]:
        path, identity = draft.path, draft.header["identity"]
        (path / schema.CELL_GROUP).set_attributes({})
        for cell_index, settings in enumerate(self.run_settings):
            cell = path / schema.CELL_GROUP / str(cell_index)
            listing = create_code_arrays(cell, identity, settings, row_count, is_cell=True)
            header = RunBuilder(settings).build_header(draft.header["fingerprint"])
            header |= {"identity": identity, "part_of": self.kind.name, "cell": cell_index}
            cell.set_attributes(header | {"sections": listing, "coordinates": "name", "stage": STORED})

        dims = tuple(self.axes)
        coordinates = ["cell"]
        write_array(path, "cell", np.arange(len(self.run_settings)).reshape(self.shape), dims)
        for dim, steps in self.axes.items():
            for name in steps[0]:
                values = np.array([np.nan if step[name] is None else step[name] for step in steps])
                write_array(path, name, values, (dim,))
            if dim not in steps[0]:
                tick_labels = [":".join(map(str, step.values())) for step in steps]
                write_array(path, dim, np.array(tick_labels), (dim,))
                coordinates += steps[0]
        block_rows = max(_BLOCK_VALUES // len(self.run_settings), 1)
        grid = ArrayGroup(path, "grid", tuple(_GRID_VARIABLES), row_count, block_rows, identity)
        variables = {name: replace(v, dims=("outline", *dims)) for name, v in _GRID_VARIABLES.items()}
        grid.create(variables, dict(zip(dims, self.shape, strict=True)), coordinates=" ".join(coordinates))
        return grid.listing

    def fill_arrays(
        self, executor: Executor, store: Store, invalid_blocks: InvalidBlocks, previous_store: Store | None
    ) -> None:
        """Encode the cells, and copy their errors and times into the grid."""
        super().fill_arrays(executor, store, invalid_blocks, previous_store)
        cells = [cell.array_groups["codes"] for cell in store.runs]
        for cell in cells:
            (cell.path / schema.WORK_GROUP).remove()
        grid = store.array_groups["grid"]
        for block_index in range(len(grid)) if any(invalid_blocks.values()) else ():
            rows = grid.get_block_rows(block_index)
            values = {}
            for name in grid.variables:
                values[name] = np.stack([cell.read(name, rows) for cell in cells], 1).reshape(-1, *self.shape)
            grid.write(block_index, values)


def _parse_option_names(options: Any) -> list[str]:
    names = options.split(":") if isinstance(options, str) else options
    return [str(name).strip().replace("-", "_") for name in names]


def _parse_axis(options: Any, values: Iterable[Any]) -> tuple[str, list[dict[str, Any]]]:
    names = _parse_option_names(options)
    key = ":".join(names)
    steps = []
    split_options(dict.fromkeys(names), CodingOptions)
    for value in values.split(",") if isinstance(values, str) else np.atleast_1d(np.array(values, object)):
        parts = value.split(":") if isinstance(value, str) else np.atleast_1d(np.array(value, object))
        if len(parts) != len(names):
            raise OptionError(f"Each value of {key} needs {len(names)} part(s), but got {value!r}.")
        settings = CodingOptions(**{n: _parse_value(n, part) for n, part in zip(names, parts, strict=True)})
        steps.append({name: getattr(settings, name) for name in names})
        if steps[-1] in steps[:-1]:
            raise OptionError(f"{key} has the value {value!r} twice.")
    if not steps:
        raise OptionError(f"{key} has no values.")
    return "_".join(names), steps


def _parse_value(name: str, value: Any) -> Any:
    """Convert a string to the option's type. "default" becomes None, which selects the method's default."""
    if not isinstance(value, str):
        return value
    [option] = CodingOptions.pick(name)
    value_type = option.cli_type if isinstance(option.cli_type, type) else str
    try:
        return None if value.strip() == "default" else value_type(value.strip())
    except ValueError:
        return value


def list_cell_options(axes: Mapping[str, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Return the varied options of each cell, in order of cell index."""
    combinations = itertools.product(*axes.values())
    return [{name: value for step in steps for name, value in step.items()} for steps in combinations]


def find_cell(sweep: Store, options: Mapping[str, Any]) -> Store:
    """Return the cell that matches `options`. Raise unless exactly one matches."""
    if sweep.result_kind is not kinds.SWEEP:
        raise FormletsError(f"{sweep.path} is not a sweep, so it has no cell with {', '.join(options)}.")
    cells = list_cell_options(sweep.attributes["vary"])
    matches = [i for i, cell in enumerate(cells) if options.items() <= (cell | {"cell": i}).items()]
    if len(matches) != 1:
        varied = "; ".join(f"{name}: {sorted({cell[name] for cell in cells}, key=str)}" for name in cells[0])
        raise OptionError(f"{len(matches)} cells of {sweep.path} have {dict(options)}. It varies {varied}.")
    return sweep.open_cell(matches[0])


def count_states(store: Store) -> dict[str, int]:
    """Count a run's rows by status, or a sweep's over all its cells."""
    counts = np.zeros(3, int)
    for run in store.runs:
        codes = run.array_groups["codes"]
        status = codes.read("status", slice(None))
        if not status.all():
            for rows, values in Journal(codes).iter_parts():
                status[rows] = values["status"]
        counts += np.bincount(status, minlength=3)
    return {"done": int(counts[DONE]), "failed": int(counts[FAILED]), "pending": int(counts[PENDING])}


def find_pareto_frontier(errors: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Return a mask of the cells on the Pareto frontier of error and time."""
    min_error = np.inf
    is_on_frontier = np.zeros(len(errors), bool)
    for cell in np.lexsort((errors, seconds)):
        if errors[cell] < min_error:
            min_error = errors[cell]
            is_on_frontier[cell] = True
    return is_on_frontier
