"""The commands that complete, synthesise and morph shapes."""

from typing import Any

import click

import formlets
from formlets.cli.commands import command
from formlets.cli.options import INPUTS, JSON, OVERWRITE, SHAPE_OUTPUT, SHAPES_FILE, add_options, add_output
from formlets.cli.output import finish_command, print_status
from formlets.core.errors import format_as_flags
from formlets.core.options import (
    AssembleOptions,
    CodingOptions,
    CompletionOptions,
    ComputeOptions,
    EncodeComputeOptions,
    MorphOptions,
    OutputOptions,
    ReadOptions,
    SampleOptions,
    SynthesisOptions,
)


@command.command("complete")
@INPUTS
@add_output("RUN.zarr", "Store to write or to resume.")
@add_options(CompletionOptions, CodingOptions, OVERWRITE, ReadOptions, EncodeComputeOptions)
@JSON
def run_complete(inputs: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Estimate the hidden segments of outlines, and encode them."""
    from formlets.generative.complete import NOTHING_COMPLETED

    summary = formlets.info(formlets.complete(inputs, output, progress=True, **kwargs))
    status = finish_command(summary, output)
    if "completed" not in summary.flags:
        print_status(format_as_flags(NOTHING_COMPLETED))
    return status


@command.command("assemble")
@INPUTS
@SHAPES_FILE
@add_options(AssembleOptions, CompletionOptions.pick("prior"), SHAPE_OUTPUT, ReadOptions, ComputeOptions)
@JSON
def run_assemble(inputs: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Group open curves into outlines, and complete each."""
    return finish_command(formlets.assemble(inputs, output, progress=True, **kwargs), output)


@command.command("synth")
@add_output("OUT", "File or store to write, or a directory for one mask per shape.")
@add_options(SynthesisOptions, SampleOptions.pick("seed"), OutputOptions.pick(exclude="figure"))
@JSON
def run_synth(n: int, output: str, **kwargs: Any) -> int:
    """Generate random shapes without self-intersections."""
    return finish_command(formlets.synth(n, output, progress=True, **kwargs), output)


@command.command("morph")
@click.argument("a")
@click.argument("b")
@add_output("OUT", "File or store to write, or a .gif.")
@add_options(MorphOptions, SHAPE_OUTPUT, ReadOptions)
@JSON
def run_morph(a: str, b: str, output: str, **kwargs: Any) -> int:
    """Warp outline A into B. FILE::NAME selects one shape of a file."""
    return finish_command(formlets.morph(a, b, output, progress=True, **kwargs), output)
