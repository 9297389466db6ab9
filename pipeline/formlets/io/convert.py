"""Convert shapes, or the codes of a run, to another format."""

from pathlib import Path
from typing import Any

from formlets.core import kinds
from formlets.core.counter import ShapeCounter
from formlets.core.docstrings import document_options
from formlets.core.paths import Location
from formlets.core.summary import Summary
from formlets.io.info import summarise_store
from formlets.io.output import ShapeOutput, is_store_name
from formlets.io.read import open_input
from formlets.io.reading.staging import stream_input
from formlets.storage.path import StorePath


@document_options
def convert(
    data: Any,
    output: Location,
    *,
    codes: bool = False,
    image_size: int | None = None,
    overwrite: bool = False,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> Summary:
    """Write cleaned shapes in another format.

    Parameters
    ----------
    {data}
    output : path
        A file, directory or store, whose suffix selects the format. An existing file is overwritten.
    {ConvertOptions, OutputOptions, client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    dict
        The `info` summary of the input.

    Examples
    --------
    >>> import formlets
    >>> formlets.convert(formlets.sample("animals"), "animals.geojson")["shapes"]
    99
    """
    destination = ShapeOutput(output, image_size, overwrite)
    if codes:
        return kinds.RUN.resolve("code_export")(data, Path(output).expanduser(), options, client)
    with open_input(data, options, client, progress, output) as (executor, source):
        if is_store_name(output):
            from formlets.io.store_builder import build_store

            path = StorePath.from_location(output)
            build_store(executor, source, path, None, overwrite)
            summary = summarise_store(executor, path)
        else:
            counter = ShapeCounter()
            blocks = counter.count_blocks(stream_input(executor, source))
            destination.write(executor, blocks, is_derived=False)
            summary = counter.summarise() | source.unmatched
    summary.warn()
    return summary
