"""Summarise an input or a store."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from formlets.core import kinds
from formlets.core.counter import ShapeCounter
from formlets.core.docstrings import document_options
from formlets.core.errors import OptionError, format_count
from formlets.core.option_types import split_options
from formlets.core.options import ComputeOptions, ReadOptions
from formlets.core.paths import Location
from formlets.core.shapes import Shapes
from formlets.core.summary import MAX_PRINTED, ProgressSummary, Summary
from formlets.engine.executor import Executor
from formlets.io.read import open_input
from formlets.io.reading.input import is_dataset
from formlets.io.reading.staging import stream_input
from formlets.storage.path import StorePath


@document_options
def info(
    data: Any,
    *,
    verify: bool = False,
    preview: Location | None = None,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> Summary:
    """Summarise the contents of an input or a store, even one that is still being written.

    Parameters
    ----------
    {data, InfoOptions, client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    dict
        `kind`, `shapes`, `first_names`, `flags` (a count for each), `labels`, `failed` and the first
        `failures`. A run or sweep also has `done` and `pending`. With `verify`, `damaged` lists the blocks
        that fail their checksums. With a reading option, a store is read and summarised like any other input.

    Examples
    --------
    >>> import formlets
    >>> summary = formlets.info(formlets.sample("cells"))
    >>> summary["shapes"], sorted(summary["labels"])
    (650, ['line', 'treatment'])
    """
    read_options, _ = split_options(options, ReadOptions, ComputeOptions)
    kind = kinds.get_kind(data.attrs) if is_dataset(data) else None
    is_result = kind and kind.storage and kind is not kinds.SHAPES
    if kind and is_result and not read_options.specified and not verify and preview is None:
        return kind.resolve("summary")(data)
    with open_input(data, options, client, progress) as (executor, source):
        if preview is not None and not source.images:
            raise OptionError("`preview` needs image files as the input.")
        if len(source.sources) == 1 and source.sources[0].is_store and not read_options.specified:
            return summarise_store(executor, source.sources[0].path, verify)
        if verify:
            raise OptionError("`verify=True` needs a single store as the input, and no reading option.")
        counter = ShapeCounter()
        blocks = counter.count_blocks(stream_input(executor, source))
        if preview is None:
            deque(blocks, maxlen=0)
        else:
            from formlets.io.images.preview import write_previews

            shapes = Shapes.concat(blocks)
            executor.progress.start_stage("Drawing", "files", len(source.images))
            images = executor.progress.iter_with_progress(source.images, lambda _: 1)
            write_previews(shapes, images, source.options, Path(preview).expanduser())
    formats = sorted({file.format_name for file in source.sources})
    return counter.summarise() | source.unmatched | {"formats": formats, "files": len(source.sources)}


class UnreadableSummary(ProgressSummary):
    """The summary of a store whose rows cannot be counted, because it has none yet or is damaged."""

    stage: str | None = None

    def describe(self, with_contents: bool) -> Iterator[str]:
        if not self.damaged:
            yield f"An unfinished store ({self.kind}), whose input has not all been read."
            return
        yield f"{format_count(len(self.damaged), 'damaged block')}:"
        for block in self.damaged[:MAX_PRINTED]:
            yield f"  {block['part']} {block['block']}: rows {block['start']:,} to {block['stop'] - 1:,}"


def summarise_store(executor: Executor, path: StorePath, verify: bool = False) -> Summary:
    """Return the summary of the store at `path`. With `verify`, check every block against its checksum."""
    from formlets.core.dataset import iter_row_blocks
    from formlets.storage.opening import open_dataset
    from formlets.storage.store import READING, Store
    from formlets.storage.verification import find_damaged_blocks, require_intact

    store = Store.from_path(path)
    kind = kinds.KINDS[store.attributes["kind"]]
    unreadable = UnreadableSummary(**ShapeCounter().summarise_rows(), kind=kind.name, done=0, pending=0)
    if not store.has_rows:
        return unreadable | {"stage": READING}
    if verify and store.is_copy:
        raise OptionError(f"{path} was saved by xarray, so it has no checksums for `verify=True`.")
    verification = {}
    if verify and kind.storage == "blocks":
        verification = {"damaged": find_damaged_blocks(executor, store, store.list_all_array_groups())}
        if verification["damaged"]:
            # Counting the rows of a corrupt store would fail or give wrong counts.
            return unreadable | verification
    if kind is kinds.SHAPES and not verify:
        require_intact(executor, store, store.list_input_array_groups())
    dataset = open_dataset(store)
    if verify and kind is kinds.INDEX:
        # Loading a record verifies its checksum.
        deque((block.load() for block in iter_row_blocks(dataset)), maxlen=0)
    summary = kind.resolve("summary")(dataset)
    if kind is kinds.SHAPES:
        summary.formats = ["store"]
        summary |= {
            name: store.attributes[name] for name in ("left_out", "unmatched") if name in store.attributes
        }
    if kind.state_counts and summary.pending and not store.is_copy:
        summary |= kind.resolve("state_counts")(store)
    return summary | verification
