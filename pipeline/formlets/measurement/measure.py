"""Measure shapes."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas
import pyarrow as pa
import xarray

from formlets.core import kinds
from formlets.core.calibration import require_common_unit
from formlets.core.dataset import iter_row_blocks, read_columns, read_label_values, read_row_values
from formlets.core.docstrings import document_options
from formlets.core.errors import FormletsError, OptionError
from formlets.core.groupby import compute_group_moments, find_first_rows, find_groups
from formlets.core.labels import is_missing
from formlets.core.measures import POSE_MEASURES
from formlets.core.option_types import as_labels
from formlets.core.options import MatchOptions, MeasureOptions
from formlets.core.paths import Location
from formlets.core.summary import Summary
from formlets.io.population import read_population, select_model_population
from formlets.io.read import open_input
from formlets.io.reading.input import Input
from formlets.io.result_tables import (
    ResultBlock,
    ResultCounter,
    check_table_output,
    collect_or_write_rows,
    collect_or_write_table,
)
from formlets.io.tables.arrow_tables import Escape, build_result_table
from formlets.measurement.feature_sets import FeatureSets

MAX_PROFILES = 100_000
FORMLET_COUNTS = (4, 8, 16, 32)


@document_options
def measure(
    data: Any,
    output: Location | None = None,
    *,
    features: str | Sequence[str] = MeasureOptions.features,
    harmonics: int | None = None,
    by: str | Sequence[str] = (),
    keep_cut: bool = False,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> pandas.DataFrame | Summary:
    """Measure each shape. docs/features.md defines the columns.

    `keep_cut` applies to the groups' profiles, and needs `by`.

    Parameters
    ----------
    {data}
    {table_output, MeasureOptions, MatchOptions, client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    pandas.DataFrame or dict
        The table, indexed by name or by the labels in `by`; or with `output`, its summary. A shape that
        cannot be measured has NaN, and its `message` gives the reason.

    Examples
    --------
    >>> import formlets, shapely
    >>> table = formlets.measure({"tile": shapely.box(0, 0, 4, 3)})
    >>> table.loc["tile", ["area", "perimeter", "feret_max"]].tolist()
    [12.0, 14.0, 5.0]
    """
    feature_sets = FeatureSets.from_options(features, harmonics)
    labels = list(as_labels(by))
    if MatchOptions(keep_cut=keep_cut).keep_cut and not labels:
        raise OptionError("`keep_cut` needs `by`. Without `by`, every shape is listed with its flags.")
    check_table_output(output)
    counter = ResultCounter()
    with open_input(data, options, client, progress, output) as (executor, source):
        table = read_population(executor, source, output)
        if labels:
            table = select_model_population(table, keep_cut)
        else:
            check_table_output(output, table.sizes["shape"])
        columns = {label: read_label_values(table, label) for label in labels}
        is_basic = "basic" in feature_sets.names
        blocks = counter.count_results(feature_sets.fit_atlas(executor, table).measure_table(executor, table))
        if is_basic:
            blocks = _add_truncation_errors(blocks, source, table)
        if labels:
            build_table = functools.partial(_build_profile_table, blocks, table, columns, is_basic)
            frame = collect_or_write_table(lambda escape: [build_table(escape)], output)
        else:
            if is_basic:
                blocks = ((rows, {"unit": rows.columns["unit"], **results}) for rows, results in blocks)
            frame = collect_or_write_rows(blocks, output)
    summary = counter.summarise_results(kinds.MEASUREMENTS, table) | source.unmatched
    return summary if frame is None else frame.set_index(list(frame.columns[: max(len(labels), 1)]))


def _add_truncation_errors(
    blocks: Iterable[ResultBlock], source: Input, table: xarray.Dataset
) -> Iterator[ResultBlock]:
    """Add the encoding errors to each block, if the input is a single run."""
    run = next(source.iter_datasets(), None) if len(source.sources) <= 1 else None
    errors = {}
    if run is not None and kinds.get_kind(run.attrs) is kinds.RUN and "error_history" in run:
        errors = extract_truncation_errors(run, table["name"].values)
    start = 0
    for rows, results in blocks:
        yield rows, {**results, **{name: error[start : start + len(rows)] for name, error in errors.items()}}
        start += len(rows)


def _build_profile_table(
    blocks: Iterable[ResultBlock],
    table: xarray.Dataset,
    by: dict[str, np.ndarray],
    has_sizes: bool,
    escape: Escape,
) -> pa.Table:
    rows = read_columns(table)
    if has_sizes:
        require_common_unit(rows, "Read them in one unit with `pixel_size`, or select some with `where`.")
    # Shapes with a missing label form a separate group.
    groups = find_groups([*by.values()])[1]
    first_rows = find_first_rows(groups)
    if len(first_rows) > MAX_PROFILES:
        raise FormletsError(f"`by` makes {len(first_rows):,} groups; the limit is {MAX_PROFILES:,}.")
    profiles = _compute_profiles(blocks, groups, len(first_rows))
    labels = {label: values[first_rows] for label, values in by.items()}
    grouping_names = {label.casefold() for label in by}
    # Other labels are included if they are constant within every group, like a well's treatment.
    for label, values in rows.labels.items():
        first_values = values[first_rows[groups]]
        is_constant = ((values == first_values) | (is_missing(values) & is_missing(first_values))).all()
        if is_constant and label.casefold() not in grouping_names:
            labels[label] = values[first_rows]
    units = {"unit": rows.columns["unit"][first_rows]} if has_sizes else {}
    return build_result_table({}, labels, units | profiles, escape)


def _compute_profiles(
    blocks: Iterable[ResultBlock], groups: np.ndarray, group_count: int
) -> dict[str, np.ndarray]:
    """Return each group's count, means and standard deviations. `POSE_MEASURES` are excluded."""
    counts = np.zeros(group_count, int)
    start = 0
    for rows, columns in blocks:
        column_names = [name for name in columns if name not in POSE_MEASURES]
        values = np.column_stack([columns[name] for name in column_names]).astype(float)
        if not start:
            # Shifting by a typical value avoids cancellation in the sums of squares.
            shift = np.nan_to_num(values[rows.usable.argmax()], posinf=0)
            sums = np.zeros((3, group_count, len(column_names)))
        present, codes = np.unique(groups[start : start + len(rows)], return_inverse=True)
        sums[:, present] += compute_group_moments(values - shift, codes, len(present))
        counts[present] += np.bincount(codes[rows.usable], minlength=len(present))
        start += len(rows)

    finite_counts, totals, squares = sums
    with np.errstate(invalid="ignore", divide="ignore"):
        means = shift + totals / finite_counts
        degrees_of_freedom = np.where(finite_counts > 1, finite_counts - 1, np.nan)
        deviations = np.sqrt(np.maximum(squares - totals**2 / finite_counts, 0) / degrees_of_freedom)
    return {
        "count": counts,
        **dict(zip(column_names, means.T, strict=True)),
        **{f"{name}_sd": column for name, column in zip(column_names, deviations.T, strict=True)},
    }


def extract_truncation_errors(run: xarray.Dataset, names: np.ndarray) -> dict[str, np.ndarray]:
    """Return one error column for each of `FORMLET_COUNTS`, with a row for each of `names`.

    A value is NaN if the code has fewer formlets than that count.
    """
    # Importing `coding` loads the codec's kernels, which other inputs do not need.
    from formlets.coding.run_dataset import as_run

    run = as_run(run)
    blocks = (block["error_history"].reindex(formlet=list(FORMLET_COUNTS)) for block in iter_row_blocks(run))
    errors = pandas.DataFrame(
        np.concatenate([block.transpose("outline", "formlet").values for block in blocks]),
        pandas.Index(read_row_values(run, "name"), object),
    )
    if not np.array_equal(errors.index, names):
        # A name that occurs in several rows of a concatenated run is ambiguous, so it gets NaN.
        errors = errors[~errors.index.duplicated(keep=False)].reindex(names)
    return {f"error_{k}": column for k, column in zip(FORMLET_COUNTS, errors.to_numpy().T, strict=True)}
