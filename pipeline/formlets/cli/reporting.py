"""The commands that run whole analyses and write reports."""

import re
import shlex
from pathlib import Path
from typing import Any

import click

import formlets
from formlets.cli.commands import command
from formlets.cli.options import INPUTS, JSON, OVERWRITE, add_options, add_output
from formlets.cli.output import DONE, finish_command, print_findings, print_result_path, print_status
from formlets.core.options import (
    AnalysisOptions,
    ComputeOptions,
    DesignOptions,
    MatchOptions,
    ReadOptions,
    RunOptions,
    TestOptions,
)

_NEXT_STEPS = """
To do the same with your own files in place of INPUT, such as {sample}:
  formlets info INPUT
  formlets analyse INPUT --by LABEL -o results
  formlets encode INPUT -o run.zarr"""


@command.command("demo")
@click.argument("directory", required=False, metavar="[DIR]")
def run_demo(directory: str | None = None) -> int:
    """Analyse the sample cells, encode the sample animals, and write reports."""
    paths = formlets.demo(*[directory] if directory else [], progress=True)
    print_status(f"{paths['animals']}: {formlets.info(paths['animals']).format_text(with_contents=False)}")
    print_status(paths["findings"].read_text("utf-8").rstrip())
    print_status(
        f"Figure: {paths['growth']}\nReport on the codes: {paths['codes']}\nReport: {paths['report']}"
    )
    print_status(_NEXT_STEPS.format(sample=shlex.quote(str(formlets.sample("cells")))))
    return DONE


@command.command("analyse")
@INPUTS
@add_output("DIR", "Directory to write, or to resume in.")
@add_options(AnalysisOptions, DesignOptions.pick(exclude="formula"), TestOptions)
@add_options(MatchOptions.pick("landmarks", "points", "orientation", "reflect", "keep_cut"))
@add_options(MatchOptions.pick("sliders", "curve_points", "impute_missing"))
@add_options(OVERWRITE, ReadOptions, ComputeOptions)
@JSON
def run_analyse(inputs: tuple[str, ...], output: str, by: tuple[str, ...] = (), **kwargs: Any) -> int:
    """Run a whole study, from shapes to tables, figures and a report."""
    inputs, by = _split_trailing_labels(inputs, by)
    findings, report, summary = formlets.analyse(inputs, output, by=by, progress=True, **kwargs)
    print_findings(findings)
    return finish_command(summary, str(report), {"findings": findings})


def _split_trailing_labels(inputs: tuple[str, ...], by: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    """Move bare words that are not files to `by`, since `--by line treatment` parses as a second input."""
    labels = [
        word for word in inputs[1:] if by and not re.search(r"[/\\.*?]", word) and not Path(word).exists()
    ]
    return tuple(word for word in inputs if word not in labels), (*by, *labels)


@command.command("report")
@click.argument("stores", nargs=-1, required=True, metavar="STORE...")
@add_output("REPORT.html", "HTML page to write.")
@add_options(RunOptions)
def run_report(stores: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Show runs, sweeps, statistics and models on one web page."""
    print_result_path(formlets.report(stores, output, **kwargs))
    return DONE
