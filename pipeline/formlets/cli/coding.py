"""The commands that encode and decode shapes."""

from typing import Any

import click

import formlets
from formlets.cli.commands import command
from formlets.cli.options import (
    INPUTS,
    JSON,
    OVERWRITE,
    RUN,
    SHAPE_OUTPUT,
    SHAPES_FILE,
    add_options,
    add_output,
)
from formlets.cli.output import finish_command
from formlets.core.errors import OptionError
from formlets.core.options import (
    CodingOptions,
    DecodeOptions,
    EncodeComputeOptions,
    EncodeOptions,
    ReadOptions,
    RunOptions,
)


@command.command("encode")
@INPUTS
@add_output("RUN.zarr", "Store to write or to resume.")
@add_options(EncodeOptions, CodingOptions, OVERWRITE, ReadOptions, EncodeComputeOptions)
@JSON
def run_encode(inputs: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Encode outlines into a store. Repeating the command resumes."""
    return finish_command(formlets.info(formlets.encode(inputs, output, progress=True, **kwargs)), output)


@command.command("decode")
@RUN
@SHAPES_FILE
@add_options(DecodeOptions, RunOptions, SHAPE_OUTPUT, ReadOptions.pick("where", "largest"))
@JSON
def run_decode(run: str, output: str, **kwargs: Any) -> int:
    """Decode a run's codes into valid polygons."""
    return finish_command(formlets.decode(run, output, progress=True, **kwargs), output)


@command.command("sweep")
@INPUTS
@add_output("SWEEP.zarr", "Store to write or to resume.")
@click.option(
    "--vary",
    multiple=True,
    required=True,
    metavar="OPTION=A,B",
    help="Values of an option: xtol=0.1,0.001. Options that vary together: grid:scales=51:13,19:5.",
)
@add_options(CodingOptions, OVERWRITE, ReadOptions, EncodeComputeOptions)
@JSON
def run_sweep(inputs: tuple[str, ...], output: str, vary: tuple[str, ...], **kwargs: Any) -> int:
    """Encode with a grid of settings, and compare error and time."""
    axes = {names: values for names, _, values in (text.partition("=") for text in vary)}
    if len(axes) < len(vary) or not all(axes.values()):
        raise OptionError("Each --vary needs an option of its own and values, as in --vary xtol=0.1,0.001.")
    result = formlets.sweep(inputs, output, vary=axes, progress=True, **kwargs)
    return finish_command(formlets.info(result), output)
