"""The root command group. Each subject's module adds its commands, which return the exit status."""

import click

import formlets
from formlets.cli.options import Command


class _Group(click.Group):
    command_class = Command
    group_class = type


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(formlets.__version__, prog_name="formlets")
def command() -> None:
    """Compare, classify and encode 2D outlines. Start with `formlets demo`, and then `formlets analyse`.

    INPUT is a file, directory, glob or store. The suffix of OUT selects its format.

    Exit status: 0 done; 1 stopped, or nothing usable; 2 wrong usage; 3 done, but some shapes failed.
    """
