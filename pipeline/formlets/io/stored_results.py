"""Load and save the results that a store holds whole, such as models and classifiers."""

import os
from typing import Any

import xarray

from formlets.core.errors import FormletsError, OptionError
from formlets.core.kinds import ResultKind, get_kind
from formlets.core.paths import Location
from formlets.io.output import resolve_store_path
from formlets.io.output_checks import check_output_against_dataset, check_output_against_paths
from formlets.storage import results
from formlets.storage.opening import open_dataset
from formlets.storage.path import StorePath
from formlets.storage.store import Store


class ResultOutput:
    """The store to save a result in. If `location` is None, the methods do nothing."""

    def __init__(self, location: Location | None, overwrite: bool) -> None:
        self.path = None if location is None else resolve_store_path(location)
        self.overwrite = overwrite

    def check_replaceable(self, header: dict[str, Any]) -> None:
        """Raise, before the result that `header` identifies is computed, if it could not be saved."""
        if self.path:
            results.check_replaceable(self.path, header, self.overwrite)

    def save(self, result: xarray.Dataset) -> None:
        if self.path:
            results.save_result(result, self.path, self.overwrite)


def load_result(result: Any, kind: ResultKind, *outputs: Location | None) -> xarray.Dataset:
    """Return the dataset of a model or classifier, given as an estimator, a dataset or a store's path.

    Raise if one of `outputs` would overwrite its store or its inputs.
    """
    if isinstance(result, str | os.PathLike):
        for output in outputs:
            check_output_against_paths(output, [result])
        store = Store.from_path(path := StorePath.from_location(result))
        if store.attributes["kind"] != kind.name:
            raise FormletsError(f"{path} is not {kind.noun}. Create one with `formlets {kind.command}`.")
        result = open_dataset(store)
    dataset = getattr(result, "dataset_", result)
    if not isinstance(dataset, xarray.Dataset) or get_kind(dataset.attrs) is not kind:
        expected = f"a fitted {kind.name} or the path of its store"
        raise OptionError(f"`{kind.name}` must be {expected}, not {type(result).__name__}.")
    for output in outputs:
        check_output_against_dataset(output, dataset)
    return dataset
