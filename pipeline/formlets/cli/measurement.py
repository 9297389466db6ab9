"""The commands that measure shapes and search for similar ones."""

from typing import Any

import click

import formlets
from formlets.cli.commands import command
from formlets.cli.options import INPUTS, JSON, OVERWRITE, TABLE_FILE, add_options, add_output
from formlets.cli.output import finish_command, print_status
from formlets.core.options import (
    ComputeOptions,
    DistanceOptions,
    MatchOptions,
    MeasureOptions,
    ReadOptions,
    SearchOptions,
)


@command.command("measure")
@INPUTS
@TABLE_FILE
@add_options(MeasureOptions, MatchOptions.pick("keep_cut"), ReadOptions, ComputeOptions)
@JSON
def run_measure(inputs: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Write a row of shape features for each shape."""
    if "features" in kwargs:
        kwargs["features"] = ",".join(kwargs["features"])
    return finish_command(formlets.measure(inputs, output, progress=True, **kwargs), output)


@command.command("distances")
@INPUTS
@add_output("OUT", "The .npy file, .csv file or store to write.")
@add_options(DistanceOptions, OVERWRITE, ReadOptions, ComputeOptions)
@JSON
def run_distances(inputs: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Write the matrix of pairwise elastic distances."""
    matrix = formlets.distances(inputs, output, progress=True, **kwargs)
    return finish_command(matrix.to_dataset(promote_attrs=True), output)


@command.command("index")
@INPUTS
@add_output("INDEX.zarr", "Store to write.")
@add_options(OVERWRITE, ReadOptions, ComputeOptions)
@JSON
def run_index(inputs: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Build a search index of a collection."""
    return finish_command(formlets.index(inputs, output, progress=True, **kwargs), output)


@command.command("search")
@click.argument("collection", nargs=-1, required=True, metavar="COLLECTION...")
@TABLE_FILE
@add_options(SearchOptions, ReadOptions, ComputeOptions)
@JSON
def run_search(
    collection: tuple[str, ...], output: str, query: tuple[str, ...] | None = None, **kwargs: Any
) -> int:
    """Find the most similar shapes in a collection, or in its index."""
    summary: Any = formlets.search(collection, query, output, progress=True, **kwargs)
    status = finish_command(summary, output)
    if query and (failed := summary.collection["failed"]):
        print_status(
            f"{failed:,} of the collection's {summary.collection['shapes']:,} shapes could not be used."
        )
    return status
