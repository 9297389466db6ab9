"""Bring a store of shapes from any state to finished: create, resume, repair or replace it."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

from formlets.core import kinds, schema
from formlets.core.errors import FormletsError, ResumableError, format_count
from formlets.core.options import CodingOptions
from formlets.engine.executor import Executor
from formlets.engine.worker_checks import get_build_id
from formlets.io.ingest import ingest_input
from formlets.io.reading.input import Input
from formlets.storage.array_group import DAMAGED, UNWRITTEN, clear_array_cache
from formlets.storage.opening import open_dataset
from formlets.storage.path import StorePath
from formlets.storage.store import INPUT_ARRAY_GROUPS, STORED, Store
from formlets.storage.verification import InvalidBlocks, find_invalid_blocks
from formlets.storage.writer import (
    OTHER_INPUT,
    Draft,
    StoreWriter,
    describe_difference,
    make_overwrite_error,
    open_writer,
)


class StoreBuilder:
    """Adds the arrays that a store holds beside its shapes. This base class adds none.

    Attributes
    ----------
    settings : CodingOptions or None
        The settings that the store's header records.
    run_settings : sequence of CodingOptions
        The settings of each of `Store.runs`.
    """

    kind = kinds.SHAPES
    settings: CodingOptions | None = None
    run_settings: Sequence[CodingOptions] = ()

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any]) -> Self:
        """Return the builder of the store that has these attributes."""
        return cls()

    def build_header(self, fingerprint: str) -> dict[str, Any]:
        """Return the attributes that identify the store: its kind, input fingerprint and settings."""
        return schema.build_header(self.kind.name, fingerprint, self.settings)

    def create_arrays(self, draft: Draft, row_count: int) -> dict[str, Any]:
        """Create the arrays, keeping existing blocks. Return their entries for the attribute `sections`."""
        return {}

    def fill_arrays(
        self, executor: Executor, store: Store, invalid_blocks: InvalidBlocks, previous_store: Store | None
    ) -> None:
        """Write the `invalid_blocks` of the arrays, reusing the values of `previous_store` where possible."""


def build_header(data: Input, builder: StoreBuilder) -> dict[str, Any]:
    """Return the builder's header for `data`, with the pursuit's version and the input's locations."""
    header = builder.build_header(data.fingerprint)
    if builder.kind.has_codes:
        header["pursuit"] = schema.PURSUIT_VERSION
    if data.root:
        header |= {"root": str(data.root), "prefix_names": data.prefix_names}
    return header | ({"inputs": inputs} if (inputs := data.other_inputs) else {})


def build_store(
    executor: Executor, data: Input, path: StorePath, builder: StoreBuilder | None, overwrite: bool
) -> None:
    """Store the input, and the arrays of `builder` if there is one. Intact blocks are not rewritten."""
    builder = builder or StoreBuilder()
    header = build_header(data, builder)
    # Connect first, so that a missing cluster or GPU fails before a store is created.
    executor.connect(builder.run_settings)
    with open_writer(path, executor.progress.notify) as writer:
        old = writer.old
        conflict = _find_conflict(old, header) if old else None
        if conflict and not overwrite:
            raise conflict
        # An unfinished run resumes even with `overwrite`, since the user is repeating its command.
        if old and overwrite and (conflict or old.is_finished()):
            draft = writer.start_replacement(header, resume=True)
        else:
            draft = writer.start_in_place(header)
        fill_draft(executor, writer, draft, data, builder)


def _find_conflict(old: Store, header: dict[str, Any]) -> FormletsError | None:
    """Return the error that explains why `old` cannot be resumed as the store with `header`, or None."""
    if old.is_copy:
        return make_overwrite_error(old.path, "a table that xarray saved")
    if old.kind == header["kind"] and (old.is_outdated or old.has_outdated_pursuit):
        remedy = " It still opens as it is, and can be passed as the input of a new store." * old.has_rows
        return make_overwrite_error(old.path, "the result of an earlier version of formlets", remedy)
    if difference := describe_difference(old.attributes, header):
        can_append = difference == OTHER_INPUT and old.result_kind is kinds.RUN
        return make_overwrite_error(old.path, difference, " To add to it, pass `append=True`." * can_append)
    return None


def fill_draft(
    executor: Executor,
    writer: StoreWriter,
    draft: Draft,
    data: Input,
    builder: StoreBuilder,
    previous_store: Store | None = None,
) -> None:
    """Finish a draft and commit it, reusing the values of `previous_store` where possible."""
    try:
        invalid_blocks = _prepare_draft(executor, writer, draft, data, builder)
        store = Store.from_path(draft.path)
    except FormletsError as error:
        if not isinstance(error, ResumableError):
            writer.discard_draft()
        raise
    builder.fill_arrays(executor, store, invalid_blocks, previous_store)
    if writer.is_replacing and not previous_store and (failure := _describe_total_failure(store)):
        writer.discard_draft()
        raise FormletsError(f"No shape is usable, so {writer.path} was left as it was. {failure}")
    writer.commit()


def _describe_total_failure(store: Store) -> str:
    """Return the first shape's failure message if all shapes failed, and otherwise an empty string."""
    runs = store.runs
    if any(schema.DONE in run.array_groups["codes"].read("status", slice(None)) for run in runs):
        return ""
    table = open_dataset(runs[0] if runs else store)
    messages = table["message"].values
    return f"{table['name'].values[0]!r} {messages[0]}" if all(messages) else ""


def _prepare_draft(
    executor: Executor, writer: StoreWriter, draft: Draft, data: Input, builder: StoreBuilder
) -> InvalidBlocks:
    """Ensure that the rows and all arrays exist. Return the blocks that are unwritten or damaged."""
    invalid_blocks = _verify_draft(executor, draft.path) if draft.is_resumed else None
    if invalid_blocks is not None and not any(invalid_blocks.values()):
        return invalid_blocks
    invalid_groups = {group.name for group, states in (invalid_blocks or {}).items() if states}
    if invalid_blocks is None or invalid_groups & {*INPUT_ARRAY_GROUPS}:
        executor.check_workers(data.sample_paths(), draft.path.find_access_problem)
        tag = hashlib.sha256(f"{draft.header['identity']} {get_build_id()} {data.root}".encode()).hexdigest()
        staging_directory = writer.work_directory / tag[:16]
        keep_labels = invalid_blocks is not None and "labels" not in invalid_groups
        attributes = draft.header | ingest_input(executor, data, draft, staging_directory, keep_labels)
    else:
        attributes = Store.from_path(draft.path).attributes
    attributes["sections"] |= builder.create_arrays(draft, attributes["sections"]["table"]["length"])
    # The store can be opened only after these attributes are written.
    draft.path.set_attributes(attributes | {"stage": STORED})
    clear_array_cache()

    if invalid_blocks is not None:
        if damaged_count := sum([*states.values()].count(DAMAGED) for states in invalid_blocks.values()):
            executor.progress.notify(f"Repairing {format_count(damaged_count, 'damaged block')}.")
        return invalid_blocks
    groups = Store.from_path(draft.path).list_status_groups()
    if draft.is_resumed:
        # Intact codes may exist even though the store's metadata was lost.
        return find_invalid_blocks(executor, groups)
    return {group: dict.fromkeys(range(len(group)), UNWRITTEN) for group in groups}


def _verify_draft(executor: Executor, path: StorePath) -> InvalidBlocks | None:
    """Return the invalid blocks, or None if the rows are not written yet or a cell's metadata is missing."""
    try:
        groups = Store.from_path(path).require_rows().list_all_array_groups()
    except FormletsError:
        return None
    executor.check_workers([], path.find_access_problem)
    return find_invalid_blocks(executor, groups) if groups else None
