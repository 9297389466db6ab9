"""Add or replace the labels of a store without recomputing its results."""

import hashlib
from typing import Any

import xarray

from formlets.core.attributes import encode_attributes, get_dict_attribute
from formlets.core.dataset import find_label_variables, read_columns, to_dataset
from formlets.core.docstrings import document_options
from formlets.core.errors import FormletsError, OptionError
from formlets.core.labels import as_text
from formlets.core.options import ReadOptions
from formlets.core.paths import Location
from formlets.core.shapes import Shapes
from formlets.core.spool import Spool
from formlets.core.summary import Summary, warn_of_unmatched
from formlets.engine.executor import Executor
from formlets.io.info import summarise_store
from formlets.io.ingest import write_labels
from formlets.io.reading.input import Input
from formlets.io.reading.label_table import LabelTable
from formlets.io.store_builder import fill_draft
from formlets.storage.opening import open_dataset
from formlets.storage.path import StorePath
from formlets.storage.results import write_result
from formlets.storage.store import Store
from formlets.storage.verification import require_intact
from formlets.storage.writer import StoreWriter, list_members, open_writer


@document_options
def label(
    store: Location,
    labels: Any,
    *,
    share_labels: bool = False,
    encoding: str | None = None,
    progress: bool = False,
) -> Summary:
    """Add labels to a store, or replace them, without recomputing any result.

    Labels and shapes that the table does not contain are unchanged.

    Parameters
    ----------
    store : path or URL
        A store of any kind.
    {ReadOptions, progress}

    Returns
    -------
    dict
        The `info` summary of the updated store. `unmatched` lists the rows and shapes that did not join.

    Examples
    --------
    >>> import formlets, pandas
    >>> _ = formlets.encode(formlets.read(formlets.sample())[["duck", "swan"]], "birds.zarr", k=4)
    >>> _ = formlets.label("birds.zarr", pandas.DataFrame({"name": ["swan", "duck"], "kg": [11.0, 1.2]}))
    >>> formlets.open("birds.zarr")["kg"].values.tolist()
    [1.2, 11.0]
    """
    if labels is None:
        raise OptionError("`labels` must be a table of labels.")
    options = ReadOptions(labels=labels, share_labels=share_labels, encoding=encoding)
    with Executor(show_progress=progress) as executor:
        unmatched = {"unmatched": _update_store_labels(executor, StorePath.from_location(store), options)}
        summary = summarise_store(executor, StorePath.from_location(store), verify=False) | unmatched
    warn_of_unmatched(unmatched["unmatched"])
    return summary


def _update_store_labels(executor: Executor, path: StorePath, options: ReadOptions) -> dict[str, Any]:
    """Join a label table to a store. Return a summary of the unmatched table rows and shapes."""
    store = Store.from_path(path).require_rows()
    if store.is_copy:
        raise FormletsError(f"{path} was saved by xarray. Change its labels with xarray too.")
    if not store.result_kind.can_relabel:
        raise FormletsError(f"{path} holds {store.result_kind.noun}. Label its shapes, and rebuild it.")
    with open_writer(path, executor.progress.notify) as writer:
        store = Store.from_path(path)
        groups = store.list_all_array_groups() if store.is_outdated else store.list_input_array_groups()
        require_intact(executor, store, [group for group in groups if group.name != "geometry"])
        dataset = open_dataset(store)
        before = read_columns(dataset)
        label_table = LabelTable(options, set(before.columns["source"]))
        shapes = label_table.join(before).with_typed_labels()
        unmatched = label_table.finish()
        inputs = store.attributes.get("inputs", {})
        if isinstance(options.labels, str):
            inputs = inputs | {StorePath.from_location(options.labels).url: "labels"}
        attributes = {"unmatched": unmatched, "label_revision": _hash_labels(shapes)}
        if inputs:
            attributes["inputs"] = inputs

        if store.result_kind.storage == "whole":
            result = _replace_result_labels(dataset, before, shapes)
            write_result(writer, result.assign_attrs(encode_attributes(attributes)))
            return unmatched
        if store.is_outdated:
            _upgrade_store(executor, writer, store, dataset)
        _replace_labels(writer, Store.from_path(path), shapes, attributes)
    return unmatched


def _hash_labels(shapes: Shapes) -> str:
    contents = [(name, values.dtype.kind, as_text(values).tolist()) for name, values in shapes.labels.items()]
    return hashlib.sha256(ascii([contents, shapes.columns["flags"].tolist()]).encode()).hexdigest()[:16]


def _replace_result_labels(result: xarray.Dataset, before: Shapes, after: Shapes) -> xarray.Dataset:
    for label in get_dict_attribute(result, "settings").get("by", ()):
        names = [name for name in after.labels if name.casefold() == label.casefold()]
        if any(as_text(after.labels[n]).tolist() != as_text(before.label(n)).tolist() for n in names):
            raise FormletsError(
                f"These statistics are grouped by {label!r}, so that label cannot change. "
                "Label the run, and recompute its statistics."
            )
    table = to_dataset(after, {"kind": result.attrs["kind"]}, "shape", geometry=False)
    names = ["flags", *get_dict_attribute(table, "labels").values()]
    result = result.drop_vars(find_label_variables(result).values())
    result = result.assign_coords({name: table.variables[name] for name in names})
    return result.assign_attrs(labels=table.attrs["labels"])


def _upgrade_store(executor: Executor, writer: StoreWriter, store: Store, dataset: xarray.Dataset) -> None:
    """Rewrite a store of an older format in the current format, reusing its codes."""
    if not store.is_finished():
        raise FormletsError(
            f"{store.path} is unfinished. Run its command again with `overwrite=True`, and then label it."
        )
    builder = store.result_kind.resolve("builder").from_attributes(store.attributes)
    header = builder.build_header(store.attributes["fingerprint"])
    data = Input(dataset, ReadOptions())
    data.left_out = store.attributes.get("left_out", {})
    fill_draft(executor, writer, writer.start_replacement(header, resume=False), data, builder, store)


def _replace_labels(writer: StoreWriter, store: Store, shapes: Shapes, attributes: dict[str, Any]) -> None:
    """Replace the store with a copy that has new labels and shares all other arrays."""
    draft = writer.start_replacement(store.attributes | attributes, resume=False)
    with writer.transact():
        for name in list_members(store.path):
            if name not in store.array_groups["labels"].variables:
                (store.path / name).copy_to(draft.path / name)
        label_attributes = write_labels(draft, Spool([shapes]))
        sections = store.attributes["sections"] | label_attributes["sections"]
        draft.path.set_attributes(draft.header | label_attributes | {"sections": sections})
