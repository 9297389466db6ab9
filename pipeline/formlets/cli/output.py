"""The output and the exit statuses that all commands share."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import click

from formlets.core.errors import FormletsError, format_as_flags
from formlets.core.summary import BaseSummary, Summary
from formlets.core.summary_text import escape_control_characters

DONE = 0
STOPPED = 1
USAGE = 2
SOME_FAILED = 3


def print_status(text: str) -> None:
    click.echo(text, err=True)


def is_json_requested() -> bool:
    return click.get_current_context().meta["as_json"]


def print_findings(lines: Iterable[str]) -> None:
    """Print `lines` on standard output, or on standard error if JSON occupies standard output."""
    click.echo("\n".join(map(escape_control_characters, lines)), err=is_json_requested())


def print_json(summary: BaseSummary) -> None:
    click.echo(json.dumps(summary, indent=2))


def print_result_path(path: object) -> None:
    print_status(escape_control_characters(f"Result: {path}"))


def format_failure_messages(summary: Summary) -> Summary:
    """Return a copy of `summary` whose failure messages name options as command-line flags."""
    failures = [failure | {"message": format_as_flags(failure["message"])} for failure in summary.failures]
    return summary | {"failures": failures}


def require_usable(summary: Summary) -> None:
    if not summary.usable_count:
        raise FormletsError("No shape is usable.")


def finish_command(result: Any, output: str | None, findings: Mapping[str, Any] = {}) -> int:
    """Print the summary of `result`, which is a summary or a dataset, and return the exit status.

    The JSON also gets the keys of `findings`.
    """
    from formlets.storage.path import StorePath

    summary = result
    if not isinstance(result, BaseSummary):
        from formlets.core.dataset_summary import summarise_dataset

        summary = summarise_dataset(result)
        summary.usable = summary.usable_count
    has_rows = isinstance(summary, Summary)
    if has_rows:
        summary = format_failure_messages(summary)
        print_status(summary.format_text(with_contents=False))
    if is_json_requested():
        print_json(summary | findings)
    if has_rows:
        require_usable(summary)
    if output:
        print_result_path(StorePath.from_location(output) if has_rows else output)
    return SOME_FAILED if summary.has_failures else DONE
