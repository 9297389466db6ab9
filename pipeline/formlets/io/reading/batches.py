"""Group an input's files into batches that workers can read in parallel."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from formlets.core.errors import FormatError, FormletsError, convert_to_format_errors
from formlets.core.options import ReadOptions
from formlets.core.shapes import Shape, Shapes
from formlets.io.images.stacks import PlaneBatch, plan_plane_batches
from formlets.io.reading.discovery import Source
from formlets.io.reading.format_detection import FormatHints
from formlets.io.reading.pipeline import Step, process_source

_BATCH_BYTES = 1 << 22
_BATCH_FILES = 64


@dataclass(frozen=True)
class FileBatch:
    """Sources that one task reads.

    Attributes
    ----------
    continue_on_error : bool
        Whether an unreadable file becomes a failed shape instead of raising.
    prefix_names : bool
        Whether each shape's name starts with the relative path of its file.
    fatal_sources : tuple of Source
        Sources known to crash a worker.
    """

    sources: tuple[Source, ...]
    options: ReadOptions
    steps: Sequence[Step]
    continue_on_error: bool
    prefix_names: bool
    hints: FormatHints
    fatal_sources: tuple[Source, ...] = ()

    def read_blocks(self) -> Iterator[Shapes]:
        """Read the sources in order."""
        for source in self.sources:
            try:
                if source in self.fatal_sources:
                    raise FormatError("crashed every worker that tried to read it.")
                yield from process_source(source, self.options, self.hints, self.prefix_names, self.steps)
            except FormatError as error:
                if not self.continue_on_error:
                    raise FormletsError(f"{source.path} {error.message}") from error
                message = f"could not be read: the file {error.message}"
                yield Shapes.of(
                    [Shape(source.relative_path, [], flags="unread", message=message, source=source.location)]
                )


def plan_batches(sources: Sequence[Source], options: ReadOptions) -> list[tuple[Source, ...]]:
    """Group small files into batches, and split large files into parts if their format allows it."""
    batches: list[list[Source]] = []
    size = 0
    for source in sources:
        parts = _split_source(source, options)
        for part in parts:
            part_size = source.size // len(parts)
            if source.is_ome_zarr and isinstance(part, PlaneBatch):
                part_size = sum(plane.pixels for plane in part.planes)
            if not batches or size + part_size > _BATCH_BYTES or len(batches[-1]) == _BATCH_FILES:
                batches.append([])
                size = 0
            batches[-1].append(replace(source, part=part, size=part_size))
            size += part_size
    return [tuple(batch) for batch in batches]


def _split_source(source: Source, options: ReadOptions) -> list[Any]:
    # The largest object can be found only by a task that sees the whole file.
    is_small = source.size <= _BATCH_BYTES and not source.is_ome_zarr
    if source.format is None or is_small or options.largest:
        return [None]
    module = source.format.module
    # The task that reads the file raises the same error and reports it.
    with contextlib.suppress(FormatError), convert_to_format_errors():
        if source.is_image:
            with source.open_image(options) as file:
                parts = plan_plane_batches(file, options)
            return parts if source.is_ome_zarr or len(parts) > 1 else [None]
        if hasattr(module, "plan_parts") and not options.keeps_images_whole:
            return list(module.plan_parts(source.file, options))
    return [None]
