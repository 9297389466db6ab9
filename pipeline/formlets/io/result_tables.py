"""Return per-shape results as a data frame, or write them to table files."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas
import pyarrow as pa
import xarray

from formlets.core.attributes import get_dict_attribute
from formlets.core.counter import ShapeCounter
from formlets.core.dataset_summary import ResultSummary
from formlets.core.errors import FormletsError, OptionError
from formlets.core.kinds import ResultKind
from formlets.core.paths import Location
from formlets.core.shapes import Shapes
from formlets.io.formats.writing import is_writable, load_table_writer, write_results
from formlets.io.output import is_store_name
from formlets.io.tables.arrow_tables import Escape, build_result_table
from formlets.storage.path import StorePath

ResultBlock = tuple[Shapes, Mapping[str, np.ndarray]]
"""A block of rows of the table of shapes, and their results by column name."""
NO_OUTLINES = 'No shape has a usable outline. To close open curves or landmarks, pass `kind="outlines"`.'


def check_table_output(output: Location | None, row_count: int = 0) -> None:
    """Raise early if a table with `row_count` rows cannot be written to `output`."""
    if output is None:
        return
    if (location := StorePath.from_location(output)).local is None:
        raise OptionError(f"Only stores can be written to a URL, and {location} is a table.")
    if row_count > (limit := getattr(load_table_writer(Path(output)), "MAX_ROWS", np.inf)):
        raise FormletsError(f"{output} cannot hold {row_count:,} rows; its limit is {limit:,}. Use .parquet.")


def require_local_directory(output: Location, reason: str) -> Path:
    """Return `output` as a local directory path, or raise an error that starts with `reason`."""
    directory = StorePath.from_location(output).local
    if (
        directory is None
        or directory.is_file()
        or is_store_name(output)
        or (is_writable(directory) and not directory.is_dir())
    ):
        raise OptionError(f"{reason}, so {output} must be a local directory.")
    return directory


def collect_or_write_table(
    make_tables: Callable[[Escape], Iterable[pa.Table]], output: Location | None
) -> pandas.DataFrame | None:
    """Return the tables as one data frame or, with `output`, write them and return None."""
    if output is None:
        return pa.concat_tables(make_tables(str)).to_pandas()
    write_results(make_tables, Path(output).expanduser())
    return None


def collect_or_write_rows(blocks: Iterable[ResultBlock], output: Location | None) -> pandas.DataFrame | None:
    """Call `collect_or_write_table` on each shape's identifiers, labels, results and failure `message`."""

    def iter_tables(escape: Escape) -> Iterator[pa.Table]:
        for rows, results in blocks:
            identifiers = {name: rows.columns[name] for name in ("name", "source", "id", "flags")}
            columns = {**results, "message": rows.columns["message"]}
            yield build_result_table(identifiers, rows.labels, columns, escape)

    return collect_or_write_table(iter_tables, output)


class ResultCounter(ShapeCounter):
    """Accumulates the summary of a stream of result blocks."""

    def count_results(self, blocks: Iterable[ResultBlock]) -> Iterator[ResultBlock]:
        """Count each of `blocks` and yield it unchanged. Raise at the end if no shape was usable."""
        is_any_usable = False
        for rows, results in blocks:
            self.add(rows)
            is_any_usable |= bool(rows.usable.any())
            yield rows, results
        if not is_any_usable:
            first_failure = self.summarise_rows()["failures"][0]
            raise FormletsError(f"{NO_OUTLINES} {first_failure['name']!r} {first_failure['message']}")

    def summarise_results(self, kind: ResultKind, table: xarray.Dataset) -> ResultSummary:
        """Return the summary of the counted rows of `table`, and warn of those that failed."""
        left_out = get_dict_attribute(table, "left_out")
        summary = ResultSummary(kind=kind.name, **self.summarise_rows(), left_out=left_out)
        summary.usable = summary.usable_count
        summary.warn()
        return summary
