"""Load a run for reading, select its rows, and export its codes."""

import functools
import os
from collections import Counter
from pathlib import Path
from typing import Any

import xarray

from formlets.coding.ring_table import iter_code_tables
from formlets.coding.run_dataset import as_run, require_finished
from formlets.coding.summary import summarise_run
from formlets.core import kinds
from formlets.core.errors import OptionError
from formlets.core.option_types import split_options
from formlets.core.options import ComputeOptions, ReadOptions
from formlets.core.paths import Location
from formlets.core.summary import Summary
from formlets.engine.executor import Executor
from formlets.io.formats.writing import load_table_writer, write_results
from formlets.io.output_checks import check_output_against_dataset, check_output_against_paths
from formlets.io.reading.input import as_paths
from formlets.io.reading.selection import select_rows
from formlets.storage.opening import open_dataset
from formlets.storage.path import StorePath
from formlets.storage.store import Store
from formlets.storage.verification import require_intact


def load_run(
    run: xarray.Dataset | Location,
    output: Location | None = None,
    partial: bool = False,
    needs_geometry: bool = False,
) -> xarray.Dataset:
    """Return `run` as a dataset. Raise if it is corrupt, unfinished, or would be overwritten by `output`."""
    run_name: object = "The run"
    if isinstance(run, str | os.PathLike):
        run_name = path = StorePath.from_location(run)
        check_output_against_paths(output, [path])
        store = Store.from_path(path).require_rows()
        if kinds.get_kind(store.attributes) is kinds.RUN:
            groups = store.list_all_array_groups()
            groups = [group for group in groups if needs_geometry or group.name != "geometry"]
            require_intact(Executor(ComputeOptions(workers=1)), store, groups)
        run = open_dataset(store)
    run = as_run(run)
    if not partial:
        require_finished(run, run_name)
    check_output_against_dataset(output, run)
    return run


def select_shapes(
    run: xarray.Dataset, where: str | None, largest: bool
) -> tuple[xarray.Dataset, Counter[str]]:
    """Filter a run's rows by `where` and `largest`, and return them with the counts of excluded rows."""
    options = ReadOptions(where=where, largest=largest)
    return select_rows(run, options) if options.specified else (run, Counter())


def export_codes(data: Any, path: Path, options: dict[str, Any], client: Any) -> Summary:
    """Write the codes of the run `data` as a table with a row for each ring, for `convert(codes=True)`."""
    read_options, compute_options = split_options(options, ReadOptions, ComputeOptions)
    option_names = [*read_options.specified, *compute_options.specified, *["client"] * (client is not None)]
    if unsupported_options := [name for name in option_names if name not in ("where", "largest")]:
        raise OptionError(
            f"`{unsupported_options[0]}` has no effect on a run's codes, so it conflicts with `codes=True`."
        )
    load_table_writer(path)
    paths = as_paths(data)
    run = load_run(paths[0] if len(paths) == 1 else data, path, needs_geometry=bool(option_names))
    run, left_out = select_shapes(run, read_options.where, read_options.largest)
    write_results(functools.partial(iter_code_tables, run), path)
    summary = summarise_run(run)
    return summary | {"left_out": summary["left_out"] | left_out}
