"""Read one file or store into blocks of shapes, and assign their roles, names, ids and sources."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from formlets.core.errors import AmbiguousFormatError, FormatError, convert_to_format_errors
from formlets.core.labels import UNTYPED, as_untyped
from formlets.core.options import ComputeOptions, ReadOptions
from formlets.core.paths import strip_suffix
from formlets.core.shapes import LANDMARKS, OUTLINE, ROLES, Shapes
from formlets.engine.executor import Executor
from formlets.io.formats.registry import Format
from formlets.io.formats.role_inference import are_landmarks, may_be_landmarks
from formlets.io.images.stacks import read_planes
from formlets.io.reading.discovery import Source
from formlets.io.reading.format_detection import FormatHints


def read_source(source: Source, options: ReadOptions, hints: FormatHints) -> Iterator[Shapes]:
    """Return the blocks of `source`. An unreadable or empty file raises `FormatError`."""
    entry = source.format
    return _read_file(source, entry, options, hints) if entry else _read_store(source)


def _read_store(source: Source) -> Iterator[Shapes]:
    from formlets.core.dataset import iter_shape_blocks
    from formlets.storage.opening import open_dataset
    from formlets.storage.verification import require_intact

    store = source.open_store().require_shapes()
    with Executor(ComputeOptions(workers=1)) as executor:
        require_intact(executor, store, store.list_input_array_groups())
    return iter_shape_blocks(open_dataset(store))


def _read_file(source: Source, entry: Format, options: ReadOptions, hints: FormatHints) -> Iterator[Shapes]:
    has_shapes = False
    left_out = Counter[str]()
    with convert_to_format_errors():
        blocks = _parse_file(source, entry, options, hints)
        if entry.has_ambiguous_roles:
            blocks = infer_roles(blocks, options, hints.landmark_count)
        else:
            blocks = map(Shapes.with_stated_roles, blocks)
        for block in blocks:
            left_out += block.left_out
            has_shapes |= len(block) > 0
            if not entry.has_typed_labels:
                texts = {label: values for label, values in block.labels.items() if values.dtype == object}
                block = block.with_labels({label: as_untyped(values) for label, values in texts.items()})
            yield block
    if not has_shapes and source.part is None:
        skipped = "".join(f", only {count:,} {description}" for description, count in left_out.items())
        raise FormatError(f"has no shapes{skipped}.")


def _parse_file(source: Source, entry: Format, options: ReadOptions, hints: FormatHints) -> Iterator[Shapes]:
    if not source.size and not source.is_ome_zarr:
        raise FormatError("is empty.")
    if entry.is_image:
        with source.open_image(options) as file:
            yield from read_planes(file, options, source.part, hints.get_context(source))
    else:
        parts = () if source.part is None else (source.part,)
        yield from entry.module.read_shapes(source.file, options, *parts)


def infer_roles(blocks: Iterable[Shapes], options: ReadOptions, landmark_count: int = 0) -> Iterator[Shapes]:
    """Yield the blocks of a file that does not specify whether its points are landmarks, with inferred roles.

    The first block determines the role for the whole file. `landmark_count` is that of `FormatHints`.
    """
    has_landmarks = None
    for block in blocks:
        if not len(block) or block.has_stated_roles or options.kind or options.keeps_gaps:
            yield block
            continue
        if has_landmarks is None:
            matches_sample = block.rings.counts[0] == landmark_count and may_be_landmarks(block)
            has_landmarks = matches_sample or are_landmarks(block)
            count = block.rings.counts[0] if may_be_landmarks(block) else None
        elif not has_landmarks and block.rings.counts[0] == count and are_landmarks(block):
            raise AmbiguousFormatError(
                f"has {count} points for each shape, and only later shapes self-intersect. "
                'Pass `kind="landmarks"` or `kind="outlines"`.'
            )
        yield block.with_roles(LANDMARKS) if has_landmarks else block


def apply_kind(shapes: Shapes, kind: str, is_stored: bool) -> Shapes:
    """Set ring roles from `kind`.

    In multi-ring shapes, landmarks, their accompanying curves and explicit outlines keep their roles.
    """
    has_several_rings = np.repeat(shapes.ring_counts > 1, shapes.ring_counts)
    is_stated = shapes.has_stated_roles or is_stored or bool((shapes.roles != OUTLINE).any())
    keeps_role = (shapes.roles == LANDMARKS) | ((shapes.roles == OUTLINE) & (kind == "curves" and is_stated))
    if kind == "landmarks":
        keeps_role |= np.isin(shapes.ring_owners, shapes.ring_owners[shapes.roles == LANDMARKS])
    roles = np.where(has_several_rings & keeps_role, shapes.roles, ROLES[kind])
    return shapes.with_roles(roles).with_stated_roles()


def assign_identifiers(shapes: Shapes, source: Source, prefix_names: bool) -> Shapes:
    """Set a block's names, ids, source and `folder` label. A stored shape keeps its source and id."""
    stem = strip_suffix(source.relative_path)
    if not source.is_store:
        shapes = fill_ids(shapes, PurePosixPath(stem).name).with_columns(source=source.location)
    names = [f"{stem}/{name}" if name and prefix_names else name or stem for name in shapes.names]
    shapes = shapes.with_columns(name=names)
    if directory := source.relative_path.rpartition("/")[0]:
        return replace(shapes, labels={"folder": np.full(len(shapes), directory, UNTYPED)} | shapes.labels)
    return shapes


def fill_ids(shapes: Shapes, fallback: str = "") -> Shapes:
    """Fill each missing id with the shape's name within its file, or otherwise with `fallback`."""
    pairs = zip(shapes.columns["id"], shapes.columns["name"], strict=True)
    return shapes.with_columns(id=[identifier or name or fallback for identifier, name in pairs])
