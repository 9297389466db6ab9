"""The commands that inspect, convert and label shapes."""

from typing import Any

import click

import formlets
from formlets.cli.commands import command
from formlets.cli.options import INPUTS, JSON, SHAPE_OUTPUT, SHAPES_FILE, add_options
from formlets.cli.output import (
    DONE,
    SOME_FAILED,
    finish_command,
    format_failure_messages,
    is_json_requested,
    print_json,
    print_status,
    require_usable,
)
from formlets.core.errors import FormletsError
from formlets.core.options import ComputeOptions, ConvertOptions, InfoOptions, ReadOptions
from formlets.core.summary import ProgressSummary


@command.command("info")
@INPUTS
@add_options(InfoOptions, ReadOptions, ComputeOptions)
@JSON
def run_info(inputs: tuple[str, ...], **kwargs: Any) -> int:
    """Summarise an input, or the progress of a run."""
    summary = format_failure_messages(formlets.info(inputs, progress=True, **kwargs))
    if is_json_requested():
        print_json(summary)
    else:
        click.echo(summary.format_text())
    if summary.damaged:
        raise FormletsError(f"{inputs[0]} is damaged. To repair it, run the command that made it again.")
    if isinstance(summary, ProgressSummary) or not summary.failed:
        return DONE
    require_usable(summary)
    return SOME_FAILED


@command.command("convert")
@INPUTS
@SHAPES_FILE
@add_options(ConvertOptions, SHAPE_OUTPUT, ReadOptions, ComputeOptions)
@JSON
def run_convert(inputs: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Clean shapes, and write them in another format."""
    return finish_command(formlets.convert(inputs, output, progress=True, **kwargs), output)


@command.command("label")
@click.argument("store", metavar="STORE")
@add_options(ReadOptions.pick("labels"), required=True)
@add_options(ReadOptions.pick("share_labels", "encoding"))
@JSON
def run_label(store: str, **kwargs: Any) -> int:
    """Add or replace the labels of a store, without recomputing it."""
    summary = format_failure_messages(formlets.label(store, progress=True, **kwargs))
    print_status(summary.format_text())
    if is_json_requested():
        print_json(summary)
    return DONE
