"""The summaries of runs and sweeps."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray

from formlets.coding.ring_table import RingTable
from formlets.coding.run_dataset import as_run, read_failures, read_status
from formlets.coding.sweep import find_pareto_frontier, list_cell_options
from formlets.core import kinds, schema
from formlets.core.attributes import get_dict_attribute
from formlets.core.counter import MAX_LISTED_FAILURES, ShapeCounter
from formlets.core.dataset import as_table, iter_row_blocks, read_columns, require_variable
from formlets.core.dataset_summary import read_header_fields
from formlets.core.errors import format_count, format_list, warn_user
from formlets.core.labels import as_text
from formlets.core.options import MIN_OVERLAP, PLANNED_FORMLETS, PLANNED_WITH_MAX_ERROR
from formlets.core.summary import DEFAULT_CROSSING_REMEDY, MAX_PRINTED, ProgressSummary
from formlets.core.summary_text import format_setting, format_table
from formlets.storage.further_rings import count_further_rings

_BLOCK_ROWS = 1 << 16


class RunSummary(ProgressSummary):
    """The summary of a run. Errors are those of the main outlines."""

    settings: dict[str, Any]
    rings: int
    mean_error: float | None = None
    max_error: float | None = None
    mean_overlap: float | None = None
    least_overlap: float | None = None
    unfaithful: int | None = None
    unfaithful_names: list[str] | None = None
    lengthened: int | None = None
    most_formlets: int | None = None
    mean_formlets: float | None = None
    missed: int | None = None
    missed_names: list[str] | None = None

    def warn(self, crossing_remedy: str = DEFAULT_CROSSING_REMEDY) -> None:
        super().warn(crossing_remedy)
        if self.unfaithful:
            warn_user(f"{self._describe_unfaithful()}.")
        if self.missed and self.missed_names:
            count = format_count(self.missed, "shape")
            first = self.missed_names[0]
            warn_user(f"{count} did not reach `max_error` within `k` formlets, first {first!r}.")

    def _describe_unfaithful(self, max_count: int = 5) -> str:
        names = format_list(self.unfaithful_names or [], self.unfaithful, max_count)
        count = format_count(self.unfaithful or 0, "shape")
        return f"{count} did not reach an overlap of {MIN_OVERLAP}: {names}"

    def format_headline(self) -> str:
        rings = f" of {self.rings:,} rings" if self.rings > self.shapes else ""
        return f"{super().format_headline()}{rings}: {self.format_states()}"

    def describe_quality(self) -> Iterator[str]:
        if self.mean_error is not None:
            yield f"Error: mean {self.mean_error:.2g}, worst {self.max_error:.2g}"
        if self.mean_overlap is not None:
            yield f"Overlap: mean {self.mean_overlap:.3f}, least {self.least_overlap:.3f}"
        if self.lengthened:
            yield f"{format_count(self.lengthened, 'shape')} needed more formlets, up to {self.most_formlets}"
        if self.unfaithful:
            yield self._describe_unfaithful(MAX_PRINTED)
        if self.mean_formlets is not None:
            yield f"Formlets: {self.mean_formlets:.1f} on average"
        if self.missed and self.missed_names:
            count = format_count(self.missed, "shape")
            k = self.settings["k"] or PLANNED_WITH_MAX_ERROR
            names = format_list(self.missed_names, self.missed, MAX_PRINTED)
            yield f"{count} did not reach {self.settings['max_error']:g} with {k} formlets: {names}"


class SweepSummary(ProgressSummary):
    """The summary of a sweep. Each cell's mean error and time are over the shapes that all cells encoded."""

    cells: list[dict[str, Any]]

    def format_headline(self) -> str:
        return f"{super().format_headline()}: {self.format_states()}{', over all cells' * (self.pending > 0)}"

    def get_fixed_settings(self) -> dict[str, Any]:
        varied = self.cells[0]["options"] if self.cells else ()
        return {name: value for name, value in super().get_fixed_settings().items() if name not in varied}

    def describe_tables(self) -> Iterator[str]:
        if not self.cells:
            return
        yield from format_table([*map(_format_cell_record, self.cells)])
        yield "On the error-time frontier, quickest first:"
        frontier = [cell for cell in self.cells if cell["frontier"]]
        for cell in sorted(frontier, key=lambda cell: cell["seconds"]):
            yield "  " + " ".join(f"{name}={format_setting(v)}" for name, v in cell["options"].items())


def summarise_run(run: xarray.Dataset) -> RunSummary:
    """Return the summary of a run, which is read one block at a time."""
    run = as_run(run)
    counter = ShapeCounter()
    settings = get_dict_attribute(run, "settings")
    max_error = settings.get("max_error")
    status_counts = np.zeros(3, int)
    ring_count = 0
    formlet_total = 0
    errors = []
    overlaps = [np.empty(0)]
    missed: list[str] = []
    unfaithful: list[str] = []
    for block in iter_row_blocks(run, _BLOCK_ROWS):
        status = read_status(block)
        shapes = read_failures(block)
        names = shapes.columns["name"]
        counter.add(shapes)
        status_counts += np.bincount(status, minlength=3)
        ring_count += len(shapes) + sum(map(count_further_rings, as_text(block["further_rings"].values)))
        errors.append(block["error"].values[status == schema.DONE])
        unfaithful += names[shapes.has_flag("unfaithful")].tolist()
        if "overlap" in block:
            overlap = block["overlap"].values
            overlaps.append(overlap[(status == schema.DONE) & np.isfinite(overlap)])
        if max_error:
            table = RingTable.from_run(block)
            is_done = status[table.owners] == schema.DONE
            formlet_total += int(np.isfinite(table.codes["gain"][is_done & (table.indices == 0)]).sum())
            missed += names[np.unique(table.owners[is_done & (table.codes["error"] > max_error)])].tolist()

    pending, done, failed = status_counts.tolist()
    fields = read_header_fields(run) | counter.summarise_rows() | {"failed": failed}
    summary = RunSummary(kind=kinds.RUN.name, **fields, rings=ring_count, done=done, pending=pending)
    if done:
        all_errors = np.concatenate(errors)
        summary.mean_error = float(all_errors.mean())
        summary.max_error = float(all_errors.max())
    if len(all_overlaps := np.concatenate(overlaps)):
        summary.mean_overlap = float(all_overlaps.mean())
        summary.least_overlap = float(all_overlaps.min())
        summary.unfaithful = len(unfaithful)
        summary.unfaithful_names = unfaithful[:MAX_LISTED_FAILURES]
    if done and max_error:
        summary.mean_formlets = formlet_total / done
        summary.missed = len(missed)
        summary.missed_names = missed[:MAX_LISTED_FAILURES]
    elif done and "formlet_count" in run and settings.get("k", 0) is None:
        formlet_counts = np.nan_to_num(run["formlet_count"].values)
        summary.lengthened = int((formlet_counts > PLANNED_FORMLETS).sum())
        summary.most_formlets = int(formlet_counts.max())
    return summary


def summarise_sweep(sweep: xarray.Dataset) -> SweepSummary:
    """Return the summary of a sweep. Its `cells` are empty until no shape is pending."""
    sweep = as_table(sweep)
    axes = get_dict_attribute(sweep, "vary")
    dims = ("outline", *axes)
    grid = {name: require_variable(sweep, name, dims) for name in ("status", "error", "seconds")}
    cell_indices = require_variable(sweep, "cell", tuple(axes)).values.ravel().tolist()
    counter = ShapeCounter()
    errors = np.zeros(len(cell_indices))
    seconds = np.zeros(len(cell_indices))
    done = 0
    pending = 0
    for block in iter_row_blocks(sweep.assign(grid), max((1 << 20) // len(cell_indices), 1)):
        status = read_status(block).reshape(-1, len(cell_indices))
        has_failed = (status == schema.FAILED).any(axis=1)
        messages = np.where(has_failed, "could not be coded; its cells say why.", "")
        counter.add(read_columns(block).with_columns(message=messages))
        is_done = (status == schema.DONE).all(axis=1)
        errors += block["error"].values.reshape(status.shape)[is_done].sum(axis=0)
        seconds += block["seconds"].values.reshape(status.shape)[is_done].sum(axis=0)
        done += int(is_done.sum())
        pending += int((status == schema.PENDING).any(axis=1).sum())

    cells = []
    if done and not pending:
        options = list_cell_options(axes)
        is_on_frontier = find_pareto_frontier(errors, seconds)
        cells = [
            {
                "cell": cell,
                "options": options[cell],
                "error": float(errors[index] / done),
                "seconds": float(seconds[index] / done),
                "frontier": bool(is_on_frontier[index]),
            }
            for index, cell in enumerate(cell_indices)
        ]
    fields = read_header_fields(sweep) | counter.summarise_rows()
    return SweepSummary(kind=kinds.SWEEP.name, **fields, done=done, pending=pending, cells=cells)


def _format_cell_record(cell: dict[str, Any]) -> dict[str, Any]:
    options = {name: format_setting(value) for name, value in cell["options"].items()}
    results = {"error": cell["error"], "ms/shape": 1000 * cell["seconds"], "frontier": "*" * cell["frontier"]}
    return {"cell": cell["cell"]} | options | results
