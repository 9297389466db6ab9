"""Expand placeholders in docstrings from the option declarations, so that each option is described once."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from formlets.core import options
from formlets.core.option_types import Option

_PLACEHOLDER = re.compile(r"^(?P<indent> *)\{(?P<stars>\*\*)?(?P<names>[\w, ]+)\}$", re.MULTILINE)
_INPUT_TYPE = "path, array, geometry, table, Shapes or xarray.Dataset"
_SHARED_ENTRIES = {
    "data": (f"data : {_INPUT_TYPE}", "The shapes, as `formlets.read` takes them."),
    "X": (
        f"X : {_INPUT_TYPE}",
        "The shapes, as `formlets.read` takes them. A file that is listed twice gives its rows twice.",
    ),
    "y": ("y : ignored", "Present for compatibility with scikit-learn pipelines."),
    "model": ("model : ShapeModel or path", "A fitted model, or its store."),
    "output": (
        "output : path, optional",
        "A file, directory or store to write, whose suffix selects the format. A summary is then returned.",
    ),
    "table_output": (
        "output : path, optional",
        "A .csv, .tsv, .parquet, .xlsx or .h5ad table to write. A summary is then returned.",
    ),
    "table_directory": ("output : path, optional", "A directory to write every table into, as CSV."),
    "client": ("client : distributed.Client, optional", "The Dask cluster to run on."),
    "progress": ("progress : bool", "Whether to show progress on standard error."),
    "threads": ("workers : int, optional", "The number of threads. Default: one per core."),
}


def document_options[Documented: Callable[..., Any]](documented: Documented) -> Documented:
    """Expand each docstring line that lists names in braces.

    A name is a key of `_SHARED_ENTRIES`, or an options class, which stands for those of its options that are
    parameters of `documented`. After ``**``, all options of the classes are listed as keyword arguments.
    """
    parameters = inspect.signature(documented).parameters

    def expand_placeholder(placeholder: re.Match[str]) -> str:
        names = placeholder["names"].split(", ")
        lines = _format_keywords(names) if placeholder["stars"] else _format_parameters(names, parameters)
        return textwrap.indent("\n".join(lines), placeholder["indent"])

    documented.__doc__ = _PLACEHOLDER.sub(expand_placeholder, documented.__doc__ or "")
    return documented


def _format_parameters(names: list[str], parameters: Mapping[str, inspect.Parameter]) -> Iterator[str]:
    for name in names:
        if name in _SHARED_ENTRIES:
            yield "\n    ".join(_SHARED_ENTRIES[name])
            continue
        for option in getattr(options, name).pick():
            if option.name in parameters:
                is_required = parameters[option.name].default is inspect.Parameter.empty
                yield f"{_format_header(option, is_required)}\n    {option.help}"


def _format_keywords(names: list[str]) -> Iterator[str]:
    yield "**options\n    These are shared by the functions that read shapes.\n"
    for name in names:
        for option in getattr(options, name).pick():
            entry = f"- {_format_header(option)}. {option.help}"
            yield textwrap.fill(entry, 100, initial_indent=" " * 4, subsequent_indent=" " * 6)


def _format_header(option: Option, is_required: bool = False) -> str:
    default = "optional" if option.default in (None, ()) else f"default {option.default!r}".replace("'", '"')
    return f"{option.name} : {option.python_type}" + ("" if is_required else f", {default}")
