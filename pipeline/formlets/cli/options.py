"""Build click commands from the declarations in `formlets.core.options`."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource

from formlets.core.errors import format_as_flags
from formlets.core.option_types import Option, Options
from formlets.core.options import ComputeOptions, OutputOptions

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

INPUTS = click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
MODEL = click.argument("path", metavar="MODEL.zarr")
RUN = click.argument("run", metavar="RUN.zarr")
OVERWRITE = OutputOptions.pick("overwrite")
SHAPE_OUTPUT = OutputOptions.pick("image_size", "overwrite")
THREADS = ComputeOptions.pick("workers")


class _SectionOption(click.Option):
    """An option that --help lists under the heading `section`."""

    def __init__(self, *args: Any, section: str = OutputOptions.section, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.section = section


class Command(click.Command):
    """A command with --verbose, whose help groups the options under headings.

    The callback gets only the options that the user passed, so the Python function's defaults apply.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pending_groups: Any = getattr(self.callback, "option_groups", [])

    def get_params(self, context: click.Context) -> list[click.Parameter]:
        # Building the flags of all commands at import would slow every start.
        if self._pending_groups is not None:
            for group, required in self._pending_groups:
                options = group if isinstance(group, list) else group.pick()
                self.params += [_make_click_option(option, required) for option in options]
            self.params.sort(key=lambda parameter: parameter.name == "as_json")
            help = "Log each stage, cluster events and tracebacks on standard error."
            self.params.append(_SectionOption(["-v", "--verbose"], is_flag=True, help=help))
            self._pending_groups = None
        return super().get_params(context)

    def invoke(self, context: click.Context) -> Any:
        if context.params.pop("verbose"):
            _enable_logging()
        context.meta["as_json"] = context.params.pop("as_json", False)
        context.params = {
            name: value
            for name, value in context.params.items()
            if context.get_parameter_source(name) is not ParameterSource.DEFAULT
        }
        return super().invoke(context)

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[click.Option]] = defaultdict(list, {Options.section: []})
        for parameter in self.get_params(context):
            if isinstance(parameter, click.Option):
                sections[getattr(parameter, "section", Options.section)].append(parameter)
        for section, parameters in sections.items():
            with formatter.section(section):
                formatter.write_dl(filter(None, (option.get_help_record(context) for option in parameters)))


def _enable_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(name)s %(levelname)s: %(message)s", force=True)
    logging.getLogger("formlets").setLevel(logging.DEBUG)


def add_options(*groups: type[Options] | list[Option], required: bool = False) -> Decorator:
    """Return a decorator that adds to a command all options of each class, and each selected option."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        # Decorators apply from the bottom up.
        vars(command).setdefault("option_groups", [])[:0] = [(group, required) for group in groups]
        return command

    return decorate


def _make_click_option(option: Option, required: bool) -> click.Option:
    settings = {"required": required, **option.cli_settings}
    help = format_as_flags(option.help)
    if option.default not in (None, ()) and option.cli_type is not bool and not settings["required"]:
        help += f"  [default: {option.default}]"
    choices = option.cli_type
    return _SectionOption(
        [format_as_flags(f"`{option.name}`"), option.name],
        type=click.Choice(choices, case_sensitive=False) if isinstance(choices, tuple) else option.cli_type,
        help=help,
        section=option.section,
        **settings,
    )


def add_output(metavar: str, help: str, required: bool = True) -> Decorator:
    """Return a decorator that adds --output."""
    return click.option("-o", "--output", required=required, metavar=metavar, help=help)


JSON = click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print the summary as JSON on standard output.",
    cls=_SectionOption,
)
SHAPES_FILE = add_output("OUT", "File, directory or store to write.")
TABLE_FILE = add_output("TABLE", "Table to write: .csv, .tsv, .parquet, .xlsx or .h5ad.")
