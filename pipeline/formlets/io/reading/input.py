"""A command's input: files, directories, glob patterns, stores or in-memory shapes."""

import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from formlets.core.attributes import get_dict_attribute
from formlets.core.errors import FormatError, FormletsError, OptionError
from formlets.core.labels import as_text
from formlets.core.options import ReadOptions
from formlets.core.paths import Location
from formlets.core.shapes import Shapes
from formlets.core.spool import Spool
from formlets.io.formats.arrays import read_objects
from formlets.io.images.stacks import select_planes
from formlets.io.output_checks import check_output_against_input
from formlets.io.reading.batches import FileBatch, plan_batches
from formlets.io.reading.discovery import DiscoveryResult, Source, find_sources
from formlets.io.reading.file_pairing import ImagePairing
from formlets.io.reading.format_detection import detect_format_hints
from formlets.io.reading.pipeline import Pipeline, Step, clean_block, run_source_steps
from formlets.io.reading.readers import fill_ids, infer_roles
from formlets.io.reading.selection import require_images
from formlets.storage.fingerprints import hash_shapes
from formlets.storage.path import StorePath

if TYPE_CHECKING:
    import xarray

_SKIPPED_EXPORTS = "files that formlets wrote (name them to read them)"


def as_paths(data: Any) -> list[Any]:
    """Return the paths of an input, or an empty list for in-memory data."""
    if isinstance(data, str | os.PathLike):
        return [data]
    is_list = isinstance(data, list | tuple) or (getattr(data, "ndim", 0) == 1 and not is_dataset(data))
    return list(data) if is_list and all(isinstance(item, str | os.PathLike) for item in data) else []


def is_dataset(data: Any) -> bool:
    """Return whether `data` is an `xarray.Dataset`, without importing xarray."""
    return hasattr(type(data), "data_vars")


class InputError(FormletsError):
    """An input without a path cannot be used. The argument is the predicate that follows `subject`."""

    subject = "The input"

    @property
    def message(self) -> str:
        return f"{self.subject} {super().message}"


class Input(Pipeline):
    """The sources or in-memory blocks of one input, with the driver's steps for them. It is read once.

    Parameters
    ----------
    steps
        Functions applied to each block by the worker that reads it.
    keep_repeats
        Whether a file that is listed twice is read twice.
    existing_run
        When appending to a run, the common directory of its source files, and those files. Shapes are then
        named as if all files had been read together.
    """

    def __init__(
        self,
        data: Any,
        options: ReadOptions,
        steps: Sequence[Step] = (),
        keep_repeats: bool = False,
        existing_run: tuple[Path | None, set[str]] = (None, set()),
    ) -> None:
        super().__init__(options.where)
        self.options = options
        self.steps = tuple(steps)
        self.dataset: xarray.Dataset | None = None
        self.has_explicit_roles = bool(options.kind)
        """Whether the input explicitly distinguishes outlines from landmarks, with no untyped point lists."""
        self.get_memory_blocks: Callable[[], Iterable[Shapes]] = tuple
        """Returns the blocks of an in-memory input, after the workers' steps."""
        self._data = data
        old_root, old_files = existing_run
        discovery = DiscoveryResult([], None, 0)
        if paths := as_paths(data):
            discovery = find_sources(paths, options.labels, keep_repeats, old_root)
        elif is_dataset(data):
            self._wrap_dataset(data)
        elif isinstance(data, Spool):
            self.get_memory_blocks = lambda: itertools.chain([Shapes.of([], data.left_out)], data)
        else:
            self._load_objects(data)
        self.sources, self.root, export_count = discovery
        self.left_out = {_SKIPPED_EXPORTS: export_count} if export_count else {}
        self.images = [source for source in self.sources if source.is_image]
        self._stores = [source for source in self.sources if source.is_store]
        self.prefix_names = len(self.sources) > 1 or bool(old_files - {s.location for s in self.sources})
        self.has_explicit_roles |= bool(self.sources) and all(
            source.format and not source.format.has_ambiguous_roles for source in self.sources
        )
        self._reject_inapplicable_options()
        if options.parents is not None:
            self._get_parents = functools.cache(self._read_parents)
        if options.labels is not None:
            from formlets.io.reading.label_table import LabelTable

            self._label_table = LabelTable(options, self._collect_sources())

    @property
    def may_have_small_objects(self) -> bool:
        """Whether `small_object_filter` must observe all blocks before `apply` is called."""
        return bool(self.images or self.options.mask)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the contents, relative paths and read options, independent of the root directory."""
        settings = self.options.specified
        if "labels" in settings:
            settings["labels"] = _hash_labels(self.options.labels)
        if "parents" in settings:
            settings["parents"] = self._parent_input.fingerprint
        if identities := [step.identity for step in self.steps if hasattr(step, "identity")]:
            settings["steps"] = identities
        digest = hashlib.sha256(json.dumps(settings).encode())
        if not self.sources:
            digest.update(hash_shapes(self.get_memory_blocks()).encode())
        for source in self.sources:
            digest.update(json.dumps([source.relative_path, _hash_source(source, self.options)]).encode())
        return digest.hexdigest()

    @property
    def other_inputs(self) -> dict[str, str]:
        """The role of each dependency that the column `source` omits: stores, parents and the label table."""
        inputs = {source.location: "store" for source in self._stores}
        if self.options.parents is not None:
            inputs |= {source.location: "parents" for source in self._parent_input.sources}
        if isinstance(self.options.labels, str):
            inputs[StorePath.from_location(self.options.labels).url] = "labels"
        for source in self._stores:
            inputs |= source.open_store().attributes.get("inputs", {})
        if self.dataset is not None:
            inputs |= get_dict_attribute(self.dataset, "inputs")
        return inputs

    def make_batches(self) -> list[FileBatch]:
        """Split the input's files into batches for workers to read."""
        # Labels are joined on the driver, to avoid sending a large data frame to the workers.
        options = replace(self.options, labels=None, share_labels=False, parents=None)
        hints = detect_format_hints(self.sources, options)
        return [
            FileBatch(sources, options, self.steps, len(self.sources) > 1, self.prefix_names, hints)
            for sources in plan_batches(self.sources, options)
        ]

    def iter_datasets(self) -> Iterator[xarray.Dataset]:
        """Yield the input if it is a dataset, and the dataset of each store among its sources."""
        if self.dataset is not None:
            yield self.dataset
        for source in self._stores:
            from formlets.storage.opening import open_dataset

            yield open_dataset(source.open_store())

    def sample_paths(self) -> list[Path]:
        """Return a sample of the local paths, for checking that a worker can access them."""
        paths = [source.file for source in self.sources if source.path.local]
        return paths[:: len(paths) // 16 + 1] + paths[-1:]

    def check_output_path(self, output: Location | None) -> None:
        """Raise if writing `output` would overwrite any part of the input."""
        if output is not None:
            paths = [*(source.path for source in self.sources), *map(StorePath, self.other_inputs)]
            check_output_against_input(output, paths, self.iter_datasets(), self._iter_object_sources())

    def _wrap_dataset(self, dataset: xarray.Dataset) -> None:
        from formlets.core.dataset import as_table, iter_shape_blocks, require_geometry

        self.dataset = table = as_table(dataset)
        require_geometry(table)

        def iter_blocks() -> Iterator[Shapes]:
            for block in iter_shape_blocks(table):
                block = clean_block(block, self.options, is_stored=True)
                yield require_images(block) if self.options.largest else block

        self.get_memory_blocks = lambda: run_source_steps(iter_blocks(), self.options, self.steps)

    def _load_objects(self, data: Any) -> None:
        try:
            if not isinstance(data, Shapes):
                [data] = infer_roles([read_objects(data, self.options)], self.options)
            self.has_explicit_roles |= data.has_stated_roles
            shapes = fill_ids(clean_block(data, self.options))
        except FormatError as error:
            raise InputError(error.message) from error.__cause__
        if not len(shapes):
            raise InputError("has no shapes.")
        if self.options.largest and not self.options.mask:
            require_images(shapes)
        blocks = list(run_source_steps(shapes.blocks(), self.options, self.steps))
        self.get_memory_blocks = lambda: blocks

    def _reject_inapplicable_options(self) -> None:
        specified = self.options.specified
        if specified.get("pixel_size") == "file" and len(self.images) < max(len(self.sources), 1):
            raise OptionError('`pixel_size="file"` needs image files as the input.')
        image_options = specified.keys() & {"channel", "threshold", "foreground"}
        if image_options and not self.may_have_small_objects:
            raise OptionError(f"`{min(image_options)}` is for images, and the input has none.")
        if "source_size" in specified and not any(".txt" in s.relative_path.lower() for s in self.sources):
            raise OptionError("`source_size` is for YOLO's text files, and the input has none.")

    def _iter_object_sources(self) -> Iterator[str]:
        """Yield the sources of in-memory shapes that are not a dataset."""
        for block in self.get_memory_blocks() if self.dataset is None else ():
            yield from set(block.columns["source"])

    def _collect_sources(self) -> set[str]:
        """Return the values that the column `source` will have."""
        sources = {source.location for source in self.sources if not source.is_store}
        for dataset in self.iter_datasets():
            sources.update(as_text(dataset["source"].values.ravel()) if "source" in dataset.variables else ())
        return sources.union(self._iter_object_sources())

    @functools.cached_property
    def _parent_input(self) -> Input:
        """The `parents` input. A name or number that is not a path selects from the input's own files."""
        data = self.options.parents
        options = ReadOptions(y_axis=self.options.y_axis, encoding=self.options.encoding)
        is_selector = isinstance(data, int) or (isinstance(data, str) and not re.search(r"[/\\.*]", data))
        if is_selector and not (isinstance(data, str) and Path(data).exists()):
            selector = {"channel": int(data)} if str(data).isdecimal() else {"select": data}
            options = replace(options, mask=self.options.mask, **selector)
            data = self._data
        if not (isinstance(data, Shapes) or is_dataset(data)):
            options = replace(options, mask=self.options.mask, pixel_size=self.options.pixel_size)
        return Input(data, options)

    def _read_parents(self) -> ImagePairing:
        parents = self._parent_input
        file_blocks = (block for batch in parents.make_batches() for block in batch.read_blocks())
        table = Shapes.concat(file_blocks if parents.sources else parents.get_memory_blocks())
        if (unread := table.has_flag("unread")).any():
            first = table[int(unread.argmax())]
            raise FormletsError(f"{first.source}, which is among the `parents`, {first.message}")
        parents.small_object_filter.update(table)
        return ImagePairing("parents", parents.apply(table), self._collect_sources())


def _hash_source(source: Source, options: ReadOptions) -> str:
    if not source.is_ome_zarr:
        return _hash_store(source) if source.is_store else _hash_file(source.file)
    try:
        # Only the selected planes are hashed, since the raw images in the same store may be terabytes.
        with source.open_image(options) as file:
            return file.compute_digest(select_planes(file, options))
    except FormatError:
        return "unreadable"


def _hash_labels(labels: Any) -> str:
    if isinstance(labels, str):
        return _hash_file(Path(labels).expanduser())
    return hashlib.sha256(labels.to_csv().encode(errors="replace")).hexdigest()


def _hash_store(source: Source) -> str:
    from formlets.core.dataset import as_table, iter_shape_blocks
    from formlets.storage.opening import open_dataset

    store = source.open_store()
    # An xarray copy may have any subset of the rows, so its stored fingerprint is unreliable.
    if store.is_copy:
        return hash_shapes(iter_shape_blocks(as_table(open_dataset(store))))
    return store.attributes["fingerprint"] + store.attributes.get("label_revision", "")


def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return "unreadable"
