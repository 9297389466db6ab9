"""Append an input to a run. The new store is built next to the old one and reuses its codes."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from formlets.coding.pursuit.methods import resolve_settings
from formlets.coding.run_builder import RunBuilder, hash_row_outlines
from formlets.core import kinds
from formlets.core.dataset import as_table, iter_shape_blocks, read_columns
from formlets.core.errors import FormletsError, format_count
from formlets.core.labels import as_text, as_untyped, is_missing, select_values
from formlets.core.options import CodingOptions, ReadOptions
from formlets.core.paths import strip_suffix
from formlets.core.shapes import Shapes
from formlets.core.spool import Spool
from formlets.engine.executor import Executor
from formlets.io.reading.cleaning import keep_outlines
from formlets.io.reading.input import Input
from formlets.io.reading.staging import stream_input
from formlets.io.store_builder import build_header, fill_draft
from formlets.storage.fingerprints import hash_outlines
from formlets.storage.opening import open_dataset
from formlets.storage.path import StorePath
from formlets.storage.store import Store
from formlets.storage.verification import require_intact
from formlets.storage.writer import describe_difference, open_writer


def make_append_builder(run: Store, settings_kwargs: dict[str, Any]) -> RunBuilder:
    """Return the builder with the settings of `run`. Raise if `settings_kwargs` would change them."""
    if run.result_kind is not kinds.RUN or run.is_copy:
        raise FormletsError(f"`append=True` needs a run written by encode, which {run.path} is not.")
    if run.has_outdated_pursuit:
        raise FormletsError(
            f"Cannot append to {run.path}: it was encoded by an earlier version, whose codes differ. "
            "Pass it as the input of encode, and append to the new run."
        )
    builder = RunBuilder(resolve_settings(CodingOptions(**run.attributes["settings"] | settings_kwargs)))
    if difference := describe_difference(run.attributes, builder.build_header(run.attributes["fingerprint"])):
        raise FormletsError(f"{run.path} holds {difference}, so these settings cannot be used to append.")
    return builder


def append_to_run(
    executor: Executor, data: Any, options: ReadOptions, path: StorePath, builder: RunBuilder, overwrite: bool
) -> None:
    """Append the new shapes of `data` to the run at `path`. Existing shapes keep their order.

    A shape whose geometry changed is replaced if `overwrite` is set, and is an error otherwise.
    """
    executor.connect(builder.run_settings)
    with open_writer(path, executor.progress.notify) as writer:
        old = Store.from_path(path).require_rows()
        require_intact(executor, old, old.list_all_array_groups())
        run = as_table(open_dataset(old))
        old_table = read_columns(run)
        old_root = Path(root) if (root := old.attributes.get("root")) and Path(root).is_dir() else None
        old_files = set(filter(_is_existing_absolute_path, set(old_table.columns["source"])))
        new_input = Input(data, options, [keep_outlines], existing_run=(old_root, old_files))
        new_input.check_output_path(path.url)
        if old_root and new_input.root:
            old_table = _rebase_names(old_table, old_root, old.attributes["prefix_names"], new_input)

        new = executor.enter_context(Spool(stream_input(executor, new_input), writer.work_directory.local))
        new_table = Shapes.concat(block.without_points() for block in new)
        matched_rows = _match_rows(old_table, hash_row_outlines(run), new_table, new)
        is_added = ~np.isin(np.arange(len(new_table)), matched_rows)
        is_retained = ~_find_superseded(path, old_table, matched_rows, new_table[is_added], overwrite)
        retained = _update_metadata(old_table, new_table, matched_rows)[is_retained]
        table = Shapes.concat([retained, new_table[is_added]])
        left_out = Counter[str](old.attributes.get("left_out", {}))
        left_out = left_out | new.left_out if (matched_rows >= 0).any() else left_out + new.left_out

        is_selected = np.append(is_retained, is_added)
        blocks = _merge_blocks(table, itertools.chain(iter_shape_blocks(run), new), is_selected)
        blocks = itertools.chain([Shapes.of([], left_out)], blocks)
        merged = Input(executor.enter_context(Spool(blocks, writer.work_directory.local)), ReadOptions())
        header = {name: value for name, value in old.attributes.items() if name in ("root", "prefix_names")}
        header |= build_header(new_input, builder) | new_input.unmatched
        if table.names != new_table.names:
            header["fingerprint"] = merged.fingerprint
        if inputs := old.attributes.get("inputs", {}) | header.get("inputs", {}):
            header["inputs"] = inputs
        fill_draft(executor, writer, writer.start_replacement(header, resume=True), merged, builder, old)


def _is_existing_absolute_path(source: str) -> bool:
    """Return False if the source file was moved, or if store format 1 recorded only a relative path."""
    return Path(source).is_absolute() and Path(source).exists()


def _rebase_names(shapes: Shapes, old_root: Path, had_prefix: bool, new_input: Input) -> Shapes:
    """Recompute a run's names and `folder` labels as if it had been read together with `new_input`."""
    assert new_input.root is not None
    if new_input.root == old_root and had_prefix == new_input.prefix_names:
        return shapes
    names = shapes.names
    directories = as_text(shapes.label("folder"))
    for row, source in enumerate(map(Path, shapes.columns["source"])):
        if not source.is_relative_to(old_root):
            continue
        old_relative_path = source.relative_to(old_root).as_posix()
        new_relative_path = source.relative_to(new_input.root).as_posix()
        old_stem = strip_suffix(old_relative_path)
        if had_prefix and names[row].startswith(old_stem):
            names[row] = strip_suffix(new_relative_path) + names[row].removeprefix(old_stem)
        elif not had_prefix:
            within_file = "" if names[row] == old_stem else f"/{names[row]}"
            names[row] = strip_suffix(new_relative_path) + within_file
        if directories[row] == old_relative_path.rpartition("/")[0]:
            directories[row] = new_relative_path.rpartition("/")[0]
    shapes = shapes.with_columns(name=names)
    return shapes.with_labels({"folder": as_untyped(directories)}) if any(directories) else shapes


def _match_rows(old: Shapes, old_digests: list[bytes], new: Shapes, new_blocks: Spool) -> np.ndarray:
    """Return, for each old shape, the row of the identical new shape, or −1."""
    valid_sources = {"", *filter(_is_existing_absolute_path, set(old.columns["source"]))}
    unmatched: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for row in reversed(range(len(old))):
        source = old.columns["source"][row]
        key = (source, old.columns["id"][row]) if source in valid_sources else (Path(source).name,)
        unmatched[*key, old_digests[row]].append(row)

    matched_rows = np.full(len(old), -1)
    digests = (digest for block in new_blocks for digest in hash_outlines(block))
    keys = zip(new.columns["source"], new.columns["id"], digests, strict=True)
    for row, (source, shape_id, digest) in enumerate(keys):
        candidates = unmatched.get((source, shape_id, digest)) or unmatched.get((Path(source).name, digest))
        if candidates:
            matched_rows[candidates.pop()] = row
    return matched_rows


def _find_superseded(
    path: StorePath, old: Shapes, matched_rows: np.ndarray, added: Shapes, overwrite: bool
) -> np.ndarray:
    """Return a mask of the old shapes that no longer match the contents of their source files."""
    added_sources = set(added.columns["source"]) - {""}
    added_names = set(zip(added.columns["source"], added.names, strict=True))
    is_stale = (matched_rows < 0) & _mask_by_source(old, added_sources)
    is_renewed = [key in added_names for key in zip(old.columns["source"], old.names, strict=True)]
    has_changed = is_stale & old.usable & np.array(is_renewed, bool)
    if has_changed.any() and not overwrite:
        first = old[int(has_changed.argmax())]
        raise FormletsError(
            f"{format_count(int(has_changed.sum()), 'shape')} of {path} changed in the input, first "
            f"{first.name!r} in {first.source}. To replace what changed, also pass `overwrite=True`."
        )
    changed_sources = set(old.columns["source"][has_changed])
    return is_stale & (~old.usable | _mask_by_source(old, changed_sources))


def _mask_by_source(shapes: Shapes, sources: set[str]) -> np.ndarray:
    return np.array([source in sources for source in shapes.columns["source"]], bool)


def _update_metadata(old: Shapes, new: Shapes, matched_rows: np.ndarray) -> Shapes:
    """Copy columns and labels from the matched new shapes. A missing new label keeps its old value."""
    has_match = matched_rows >= 0
    matched = new[matched_rows.clip(0)]
    columns = {name: np.where(has_match, matched.columns[name], v) for name, v in old.columns.items()}
    labels = {
        label: select_values(has_match & ~is_missing(values), values, old.label(label))
        for label, values in matched.labels.items()
    }
    return old.with_columns(**columns).with_labels(labels)


def _merge_blocks(table: Shapes, blocks: Iterator[Shapes], is_selected: np.ndarray) -> Iterator[Shapes]:
    """Yield the rows of `table` with the rings of the selected rows of `blocks`."""
    input_offset = 0
    output_offset = 0
    for block in blocks:
        rings = block[is_selected[input_offset : input_offset + len(block)]]
        rows = table[output_offset : output_offset + len(rings)]
        yield replace(rings, columns=rows.columns, labels=rows.labels)
        input_offset += len(block)
        output_offset += len(rings)
