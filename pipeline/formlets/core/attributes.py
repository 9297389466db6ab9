"""Dataset attributes whose values are dicts, which are saved as JSON text."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

_NESTED_ATTRIBUTES = (
    *("settings", "labels", "left_out", "unmatched", "vary", "sections", "inputs", "unusable", "matching"),
)


class JsonAttribute(str, Mapping[str, Any]):  # type: ignore[misc]
    """An attribute that is used like a read-only dict, and is saved as JSON text.

    netCDF cannot hold a dict as an attribute, and xarray has no other way to convert one.
    """

    def to_dict(self) -> dict[str, Any]:
        return json.loads(str(self))

    def __getitem__(self, key: Any) -> Any:
        return self.to_dict()[key] if isinstance(key, str) else str(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.to_dict())

    def __len__(self) -> int:
        return len(self.to_dict())

    def __contains__(self, key: object) -> bool:
        return key in self.to_dict()

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return self.to_dict() | dict(other)

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) if isinstance(other, str) else self.to_dict() == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def encode_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes with each dict converted to a `JsonAttribute`."""
    return {
        name: JsonAttribute(json.dumps(value)) if isinstance(value, dict) else value
        for name, value in attributes.items()
    }


def decode_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return attributes with plain dicts, whether they come from a store or were saved by xarray."""
    return {
        name: json.loads(str(value)) if name in _NESTED_ATTRIBUTES and isinstance(value, str) else value
        for name, value in attributes.items()
    }


def get_dict_attribute(dataset: Any, name: str) -> dict[str, Any]:
    """Return the nested attribute `name` as a dict, which is empty if the attribute is missing."""
    return decode_attributes({name: dataset.attrs.get(name, {})})[name]
