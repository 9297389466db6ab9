"""The commands that summarise runs, and test shapes against their labels."""

from typing import Any

import click

import formlets
from formlets.cli.commands import command
from formlets.cli.model import model
from formlets.cli.options import (
    INPUTS,
    JSON,
    MODEL,
    OVERWRITE,
    RUN,
    TABLE_FILE,
    THREADS,
    add_options,
    add_output,
)
from formlets.cli.output import finish_command, print_findings
from formlets.core.options import (
    AdjustOptions,
    CompareOptions,
    ComputeOptions,
    DesignOptions,
    MapOptions,
    MatchOptions,
    OutputOptions,
    PlsOptions,
    ReadOptions,
    RunOptions,
    StatsOptions,
    SymmetryOptions,
    TestOptions,
)

Labels = tuple[str, ...]

_OUTPUT_DIRECTORY = add_output("DIR", "Directory to write every table into, as CSV.", required=False)
# In `--by line treatment`, the parser takes the second label for an argument.
_EXTRA_LABELS = click.argument("extra_labels", nargs=-1, metavar="")


@command.command("stats")
@RUN
@add_output("STATS.zarr", "Store to write.")
@add_options(StatsOptions, RunOptions, DesignOptions.pick("unit"), TestOptions, OVERWRITE)
@add_options(MatchOptions.pick("keep_cut"), ReadOptions.pick("where", "largest"), ComputeOptions)
@JSON
def run_stats(run: str, output: str, **kwargs: Any) -> int:
    """Summarise a run's formlet parameters, errors and shapes."""
    return finish_command(formlets.stats(run, output, progress=True, **kwargs), output)


@model.command("compare")
@MODEL
@_EXTRA_LABELS
@_OUTPUT_DIRECTORY
@add_options(CompareOptions, DesignOptions, TestOptions, THREADS)
@JSON
def run_compare(path: str, by: Labels = (), extra_labels: Labels = (), **kwargs: Any) -> int:
    """Test how shape depends on labels, and evaluate the model."""
    return _print_comparison(
        formlets.model.compare(path, (*by, *extra_labels), **kwargs), kwargs.get("output")
    )


@model.command("map")
@MODEL
@_EXTRA_LABELS
@add_output("MAP.zarr", "Store to write.")
@add_options(MapOptions, DesignOptions, TestOptions, OutputOptions.pick("figure", "overwrite"), THREADS)
@JSON
def run_map(path: str, output: str, by: Labels, extra_labels: Labels = (), **kwargs: Any) -> int:
    """Map where and how shapes differ."""
    from formlets.statistics.summary import describe_map, summarise_map

    result = formlets.model.map(path, (*by, *extra_labels), output, **kwargs)
    contrasts = summarise_map(result)
    print_findings(describe_map(contrasts))
    return finish_command(result, output, {"contrasts": contrasts, "unit": result.attrs["unit"]})


@model.command("adjust")
@MODEL
@TABLE_FILE
@add_options(AdjustOptions, OVERWRITE)
@JSON
def run_adjust(path: str, output: str, **kwargs: Any) -> int:
    """Remove the effects of size or other terms from scores and shapes."""
    return finish_command(formlets.model.adjust(path, output, **kwargs), output)


@model.command("pls")
@MODEL
@_EXTRA_LABELS
@_OUTPUT_DIRECTORY
@add_options(PlsOptions, CompareOptions.pick("features"), DesignOptions.pick(exclude="formula"))
@add_options(TestOptions, THREADS)
@JSON
def run_pls(path: str, against: Labels, extra_labels: Labels = (), **kwargs: Any) -> int:
    """Relate shape to other measurements, by partial least squares."""
    return _print_comparison(
        formlets.model.pls(path, (*against, *extra_labels), **kwargs), kwargs.get("output")
    )


@command.command("symmetry")
@INPUTS
@_OUTPUT_DIRECTORY
@add_options(SymmetryOptions, MatchOptions.pick("landmarks", "points", "orientation", "keep_cut"))
@add_options(TestOptions, ReadOptions, ComputeOptions)
@JSON
def run_symmetry(inputs: tuple[str, ...], output: str | None = None, **kwargs: Any) -> int:
    """Test for directional and fluctuating asymmetry."""
    return _print_comparison(formlets.symmetry(inputs, output, progress=True, **kwargs), output)


def _print_comparison(result: Any, output: str | None) -> int:
    """Print the tables of a statistical test, and finish the command."""
    from formlets.statistics.summary import describe_comparison, summarise_comparison

    print_findings(describe_comparison(result))
    return finish_command(summarise_comparison(result), output)
