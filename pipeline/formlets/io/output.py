"""Write shapes to a file, a directory or a store, which is validated before any work starts."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from formlets.core.counter import ShapeCounter
from formlets.core.errors import OptionError
from formlets.core.names import NameRegistry
from formlets.core.options import ComputeOptions, OutputOptions, ReadOptions
from formlets.core.paths import Location, get_suffix
from formlets.core.shapes import Shapes
from formlets.core.spool import Spool
from formlets.core.summary import DEFAULT_CROSSING_REMEDY, Summary
from formlets.engine.executor import Executor
from formlets.io.formats import writing as files
from formlets.io.formats.export_signature import RenderSettings
from formlets.io.reading.input import Input
from formlets.storage.path import StorePath


def is_store_name(location: Location) -> bool:
    return os.fspath(location).rstrip("/\\").lower().endswith(files.STORE_SUFFIX)


def resolve_store_path(location: Location) -> StorePath:
    """Return the path of an output store. Raise if its suffix is that of another format."""
    if not is_store_name(location) and files.is_writable(Path(location)):
        raise OptionError(
            f"This result is a Zarr store, so end the output's name in .zarr, not {Path(location).suffix}."
        )
    return StorePath.from_location(location)


@dataclass
class ShapeOutput:
    """The destination of a command's shapes, which is memory if `location` is None.

    Construction raises if shapes cannot be written to `location`, or a rendering option does not apply to it.
    """

    location: Location | None
    image_size: int | None = None
    overwrite: bool = False
    progress: bool = False
    workers: int | None = None
    antialias: bool = False
    has_shared_scale: bool = False

    def __post_init__(self) -> None:
        options = OutputOptions(self.image_size, self.antialias)
        self._rendering = RenderSettings(options.image_size, options.antialias, self.has_shared_scale)
        path = Path()
        if self.location is not None and not is_store_name(self.location):
            if (url := StorePath.from_location(self.location)).local is None:
                raise OptionError(f"Only stores can be written to a URL, and {url} does not end in .zarr.")
            files.get_output_format(path := files.resolve_output_path(self.location))
        if options.image_size and get_suffix(path) not in files.IMAGE_SUFFIXES:
            raise OptionError("`image_size` needs an output of PNG or SVG files.")
        if options.antialias and path.name.lower() != "*.png":
            raise OptionError("`antialias` needs an output directory, which gets a PNG file for each shape.")

    def write(self, executor: Executor, blocks: Iterable[Shapes], is_derived: bool = True) -> None:
        """Write shapes to a file, a directory or a store, depending on the suffix of `location`."""
        assert self.location is not None
        # Rows concatenated with xarray may share a name, and would be read back as one shape.
        blocks = map(NameRegistry().make_unique, blocks)
        if not is_store_name(self.location):
            path = files.resolve_output_path(self.location)
            files.write_shapes(blocks, path, is_derived, self._rendering, executor.local_thread_count)
            return
        from formlets.io.store_builder import build_store

        with Spool(blocks) as spool:
            store = StorePath.from_location(self.location)
            build_store(executor, Input(spool, ReadOptions()), store, None, self.overwrite)

    def collect_or_write(
        self,
        blocks: Iterable[Shapes],
        count: int,
        description: str = "Making",
        *,
        is_derived: bool = True,
        crossing_remedy: str = DEFAULT_CROSSING_REMEDY,
    ) -> Shapes | Summary:
        """Return the shapes or, with a `location`, write them and return their summary. Warn of failures."""
        counter = ShapeCounter()
        with Executor(ComputeOptions(self.workers), show_progress=self.progress) as executor:
            executor.progress.start_stage(description, "shapes", count)
            blocks = counter.count_blocks(executor.progress.iter_with_progress(blocks, len))
            if self.location is None:
                shapes = Shapes.concat(blocks)
            else:
                self.write(executor, blocks, is_derived)
        summary = counter.summarise()
        summary.warn(crossing_remedy)
        return shapes if self.location is None else summary
