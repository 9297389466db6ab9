"""The commands that classify and cluster shapes."""

from typing import Any

import click

import formlets
from formlets.cli.commands import command
from formlets.cli.options import INPUTS, JSON, TABLE_FILE, add_options, add_output
from formlets.cli.output import finish_command, print_findings
from formlets.core.options import (
    ClassifierOptions,
    ClassifyOptions,
    ComputeOptions,
    DesignOptions,
    GroupOptions,
    MatchOptions,
    OutputOptions,
    ReadOptions,
    TestOptions,
)


@command.command("classify")
@INPUTS
@add_output("CLASSIFIER.zarr", "Store to write.")
@add_options(ClassifyOptions, ClassifierOptions, DesignOptions.pick("unit"))
@add_options(MatchOptions.pick("landmarks", "reflect", "orientation", "keep_cut"))
@add_options(OutputOptions.pick("figure", "overwrite"), ReadOptions, ComputeOptions)
@JSON
def run_classify(inputs: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Train a classifier, and cross-validate its accuracy."""
    from formlets.classification.summary import describe_classifier, summarise_classifier

    classifier = formlets.classify(inputs, output, progress=True, **kwargs)
    findings = summarise_classifier(classifier)
    print_findings(describe_classifier(findings))
    return finish_command(classifier, output, findings)


@command.command("predict")
@click.argument("classifier", metavar="CLASSIFIER.zarr")
@INPUTS
@TABLE_FILE
@add_options(ReadOptions, ComputeOptions)
@JSON
def run_predict(classifier: str, inputs: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Predict each shape's class, and flag outliers."""
    return finish_command(formlets.predict(classifier, inputs, output, progress=True, **kwargs), output)


@command.command("group")
@INPUTS
@TABLE_FILE
@add_options(GroupOptions, MatchOptions.pick("landmarks", "orientation", "keep_cut"))
@add_options(DesignOptions.pick("unit"), TestOptions, OutputOptions.pick("figure"))
@add_options(ReadOptions, ComputeOptions)
@JSON
def run_group(inputs: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Cluster shapes, and compare cluster frequencies."""
    from formlets.classification.summary import describe_groups, summarise_groups

    groups = formlets.group(inputs, output, progress=True, **kwargs)
    findings = summarise_groups(groups)
    print_findings(describe_groups(findings))
    return finish_command(groups, output, findings)
