"""Read-only access to a store's attributes, array groups and input shapes."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from formlets.core import kinds, schema
from formlets.core.attributes import decode_attributes
from formlets.core.dataset import with_geometry
from formlets.core.errors import FormletsError
from formlets.core.shapes import Shapes
from formlets.storage.array_group import DECODE_ERRORS, ArrayGroup
from formlets.storage.path import METADATA, StorePath

# The values of the attribute `stage`.
READING = "reading"
"""The rows are not fixed yet."""
STORED = "stored"
"""The rows are fixed, but some may not be encoded yet."""
MOVING = "moving"
"""A finished replacement in `REPLACEMENT` is being copied into the store's directory."""

REPLACEMENT = f"{schema.WORK_GROUP}/next"
INPUT_ARRAY_GROUPS = ("table", "labels", "geometry")
REPAIR_ADVICE = "To repair it, run the command that made it again."
_INPUT_GROUP_OF_FORMAT_1 = "shapes"


def is_store(attributes: dict[str, Any] | None) -> bool:
    """Return whether `attributes` are those of a formlets store."""
    kind = kinds.get_kind(attributes) if attributes and "format_version" in attributes else None
    return bool(kind and kind.storage)


@dataclass(frozen=True)
class Store:
    """A store, or a cell of a sweep. `path` is the Zarr group that holds its arrays."""

    path: StorePath
    attributes: dict[str, Any]

    @classmethod
    def from_path(cls, path: StorePath) -> Store:
        """Open the store at `path`. Raise `FormletsError` if it is missing or has a newer format."""
        attributes = path.read_attributes()
        if attributes is None or not is_store(attributes):
            reason = "is not a formlets store" if path.exists() else "does not exist"
            raise FormletsError(f"{path} {reason}.")
        if attributes["format_version"] > schema.FORMAT_VERSION:
            version = attributes["version"]
            raise FormletsError(f"{path} was written by formlets {version}. Upgrade to read it.")
        if attributes.get("stage") == MOVING:
            return cls.from_path(path / REPLACEMENT)
        return cls(path, decode_attributes(attributes))

    @property
    def kind(self) -> str:
        return self.attributes["kind"]

    @property
    def result_kind(self) -> kinds.ResultKind:
        """The record of the kind of result that the store holds."""
        return kinds.KINDS[self.kind]

    @property
    def is_outdated(self) -> bool:
        """Whether the store has an older format, which is read through `migration`."""
        return self.attributes["format_version"] < schema.FORMAT_VERSION

    @property
    def has_outdated_pursuit(self) -> bool:
        """Whether this is a run or sweep that was encoded by a different version of the pursuit."""
        return self.result_kind.has_codes and self.attributes.get("pursuit") != schema.PURSUIT_VERSION

    @property
    def is_cell(self) -> bool:
        return "cell" in self.attributes and not self.is_copy

    @functools.cached_property
    def is_copy(self) -> bool:
        """Whether xarray saved it from a dataset. It then has the attributes of a store, but no checksums."""
        internal_paths = (schema.CHECKSUM_GROUP, f"{schema.WORK_GROUP}/{METADATA}")
        return self.has_rows and not any((self.path / name).exists() for name in internal_paths)

    @property
    def has_rows(self) -> bool:
        return self.attributes.get("stage", STORED) == STORED

    def require_rows(self) -> Store:
        """Return this store. Raise if its input has not been read completely."""
        if not self.has_rows:
            raise FormletsError(
                f"{self.path} is unfinished: it has no rows yet. Run the command that started it again."
            )
        return self

    def require_shapes(self) -> Store:
        """Return this store. Raise if it holds no input shapes."""
        if self.require_rows().result_kind.storage == "whole":
            raise FormletsError(f"{self.path} holds {self.result_kind.noun}, and no shapes.")
        return self

    @property
    def sweep(self) -> Store:
        """The sweep that a cell belongs to."""
        return Store.from_path(self.path.parent.parent)

    @property
    def input_of_format_1(self) -> Store:
        """The store that holds the input shapes, which format 1 nested inside a run or sweep."""
        if not self.result_kind.has_codes:
            return self
        owner = self.sweep if self.is_cell else self
        return Store.from_path(owner.path / _INPUT_GROUP_OF_FORMAT_1).require_rows()

    def open_cell(self, index: int) -> Store:
        return Store.from_path(self.path / schema.CELL_GROUP / str(index))

    @property
    def runs(self) -> list[Store]:
        """The stores that hold codes: a sweep's cells, or a run itself."""
        if self.result_kind is kinds.SWEEP:
            return [self.open_cell(index) for index in range(self.attributes["cells"])]
        return [self] if self.result_kind.has_codes else []

    @property
    def array_groups(self) -> dict[str, ArrayGroup]:
        """The checksummed array groups of this store, excluding those of nested stores."""
        return {} if self.is_copy else ArrayGroup.from_attributes(self.path, self.attributes)

    def list_input_array_groups(self) -> list[ArrayGroup]:
        """Return the checksummed arrays that hold the input shapes, which for a cell are its sweep's."""
        if self.is_outdated and self.array_groups:
            return [*self.input_of_format_1.array_groups.values()]
        groups = (self.sweep if self.is_cell else self).array_groups
        return [groups[name] for name in INPUT_ARRAY_GROUPS if name in groups]

    def list_all_array_groups(self) -> list[ArrayGroup]:
        """Return the array groups of the input, the store's own, and for a sweep those of its cells."""
        stores = [self] if self.is_copy else [self, *self.runs]
        groups = (group for store in stores for group in store.array_groups.values())
        return [*dict.fromkeys([*self.list_input_array_groups(), *groups])]

    def list_status_groups(self) -> list[ArrayGroup]:
        """Return the array groups whose rows each have a `status`."""
        return [group for group in self.list_all_array_groups() if "status" in group.variables]

    def is_finished(self) -> bool:
        """Return whether every row is done or has failed."""
        try:
            with translate_read_errors(self.path):
                groups = self.require_rows().list_status_groups()
                return all(group.read("status", slice(None)).all() for group in groups)
        except FormletsError:
            return False


@contextlib.contextmanager
def translate_read_errors(path: StorePath) -> Iterator[None]:
    """Convert a chunk decoding error to a `FormletsError` that reports `path` as damaged."""
    try:
        yield
    except FormletsError:
        raise
    except DECODE_ERRORS as error:
        raise FormletsError(f"{path} is damaged ({error}). {REPAIR_ADVICE}") from error


@dataclass(frozen=True)
class StoredShapes:
    """A handle on the input shapes of a store. It is small enough to send with each encoding job."""

    table: ArrayGroup
    labels: ArrayGroup
    geometry: ArrayGroup

    @classmethod
    def from_store(cls, store: Store) -> StoredShapes:
        groups = store.array_groups
        return cls(groups["table"], groups["labels"], groups["geometry"])

    def __len__(self) -> int:
        return self.table.length

    def __getitem__(self, rows: slice) -> Shapes:
        columns = {name: self.table.read(name, rows) for name in ("name", "y_down")}
        columns["message"] = self.table.read(schema.INPUT_MESSAGE, rows)
        columns["flags"] = self.labels.read("flags", rows)
        table = Shapes.without_rings(rows.stop - rows.start, {}, **columns)
        return with_geometry(table, self.geometry.read("geometry", rows))
