"""Open an input, and read its shapes into memory."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from formlets.core.counter import ShapeCounter
from formlets.core.docstrings import document_options
from formlets.core.errors import FormletsError
from formlets.core.option_types import split_options
from formlets.core.options import ComputeOptions, ReadOptions
from formlets.core.paths import Location
from formlets.core.shapes import OUTLINE, Shapes
from formlets.engine.executor import Executor
from formlets.io.reading.input import Input, InputError
from formlets.io.reading.staging import stream_input


@contextlib.contextmanager
def open_input(
    data: Any,
    options: dict[str, Any],
    client: Any,
    progress: bool,
    output: Location | None = None,
    landmarks: bool = False,
    keep_repeats: bool = False,
) -> Iterator[tuple[Executor, Input]]:
    """Yield an executor and an input built from `options`. Raise if `output` would overwrite the input.

    With `landmarks`, point lists are read as landmarks, so they are neither repaired nor simplified.
    """
    read_options, compute_options = split_options(options, ReadOptions, ComputeOptions)
    if landmarks and not read_options.kind:
        read_options = replace(read_options, kind="landmarks")
    with Executor(compute_options, client, progress) as executor:
        source = Input(data, read_options, keep_repeats=keep_repeats)
        source.check_output_path(output)
        yield executor, source


def read_outlines(data: Any, options: dict[str, Any], *outputs: Location | None) -> Shapes:
    """Return the usable outlines in `data`. Raise if there are none, or `outputs` would overwrite it."""
    options = options | {"kind": options.get("kind") or "outlines", "workers": 1}
    counter = ShapeCounter()
    with open_input(data, options, None, False) as (executor, source):
        for output in outputs:
            source.check_output_path(output)
        shapes = Shapes.concat(counter.count_blocks(stream_input(executor, source)))
    counter.summarise().warn()
    shapes = shapes[shapes.usable & (shapes.roles[shapes.main_rings] == OUTLINE)]
    if not len(shapes):
        message = "has no usable outline."
        raise FormletsError(f"{data} {message}") if isinstance(data, str | Path) else InputError(message)
    return shapes


@contextlib.contextmanager
def label_input_errors(option: str) -> Iterator[None]:
    """Make `option` the subject of any `InputError` that is raised while reading a secondary input."""
    try:
        yield
    except InputError as error:
        error.subject = f"`{option}`"
        raise


@document_options
def read(data: Any, *, client: Any = None, progress: bool = False, **options: Any) -> Shapes:
    """Read and clean shapes.

    Parameters
    ----------
    data : path, array, geometry, table, Shapes or xarray.Dataset
        A file, directory, glob or store, or a list of them. Or shapes in memory: an array of shape
        (shapes, points, 2), a list or dict of arrays or Shapely geometries, a pandas table of points, or a
        dataset such as a run, whose input shapes are used.
    {client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    Shapes
        Every shape, in order. An unusable shape has a `message`, and a warning is issued.

    Examples
    --------
    >>> import formlets
    >>> cells = formlets.read(formlets.sample("cells"), where="line == 'dunn' and not repaired")
    >>> set(cells.labels["line"])
    {'dunn'}
    """
    counter = ShapeCounter()
    with open_input(data, options, client, progress) as (executor, source):
        shapes = Shapes.concat(counter.count_blocks(stream_input(executor, source))).with_typed_labels()
    (counter.summarise() | source.unmatched).warn()
    return shapes
