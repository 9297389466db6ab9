"""Summarise a dataset of any kind, and the parts that the summaries of most kinds share."""

import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import xarray

from formlets.core import kinds
from formlets.core.attributes import get_dict_attribute
from formlets.core.counter import MAX_LISTED_FAILURES, ShapeCounter
from formlets.core.dataset import as_table, iter_shape_blocks, read_columns, read_row_values
from formlets.core.errors import format_count, format_list
from formlets.core.summary import MAX_PRINTED, Summary


def summarise_dataset(dataset: xarray.Dataset) -> Summary:
    """Return the summary that the dataset's kind declares. Without a kind, the dataset must be a run."""
    return (kinds.get_kind(dataset.attrs) or kinds.RUN).resolve("summary")(dataset)


def summarise_shapes(table: xarray.Dataset) -> Summary:
    """Return the summary of a table of shapes, which is read one block at a time."""
    counter = ShapeCounter()
    for block in iter_shape_blocks(as_table(table)):
        counter.add(block)
    return counter.summarise()


class ResultSummary(Summary):
    """The summary of a result along `shape`, which keeps a row for each shape that failed."""

    mirrored: dict[str, Any] | None = None
    fits_mirrored: dict[str, Any] | None = None

    @classmethod
    def from_dataset(cls, result: xarray.Dataset) -> Self:
        counter = ShapeCounter()
        counter.add(read_columns(as_table(result, "shape")))
        summary = cls(kind=result.attrs["kind"], **read_header_fields(result), **counter.summarise_rows())
        for name in ("mirrored", "fits_mirrored"):
            if name not in result.coords:
                continue
            if names := result["name"].values[read_row_values(result, name) == 1].tolist():
                summary[name] = {"shapes": len(names), "first_names": names[:MAX_LISTED_FAILURES]}
        return summary

    def describe_details(self) -> Iterator[str]:
        hint = "Would clearly fit better mirrored (--reflect)"
        for heading, shapes in (("Mirrored", self.mirrored), (hint, self.fits_mirrored)):
            if shapes:
                names = format_list(shapes["first_names"], shapes["shapes"], MAX_PRINTED)
                yield f"{heading}: {format_count(shapes['shapes'], 'shape')}: {names}"


class FittedSummary(ResultSummary):
    """The summary of a result that is fitted to the usable shapes, and counts the others in `left_out`."""

    unusable: list[str] | None = None

    @property
    def usable_count(self) -> int:
        return self.shapes

    @property
    def has_failures(self) -> bool:
        return not {"failed", "pending", "unusable shapes"}.isdisjoint(self.left_out or ())

    def describe_unusable(self) -> Iterator[str]:
        if self.unusable and self.left_out:
            yield f"Could not be used: {format_list(self.unusable, self.left_out['unusable shapes'])}"


def read_header_fields(dataset: xarray.Dataset) -> dict[str, Any]:
    """Return the fields of a summary that come from the dataset's attributes."""
    names = ["settings", "left_out", *(["unmatched"] if "unmatched" in dataset.attrs else [])]
    return {name: get_dict_attribute(dataset, name) for name in names}


def to_records(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Convert columns to a list of rows for JSON, with None in place of NaN."""
    rows = zip(*(np.atleast_1d(column).tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, map(_replace_nan, row), strict=True)) for row in rows]


def _replace_nan(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value
