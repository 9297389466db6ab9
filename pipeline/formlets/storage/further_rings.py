"""Serialization of a run's variable `further_rings`, which holds a shape's holes and additional parts.

It is empty for a shape of one ring. Otherwise it is the Base64 of a list of little-endian 64-bit floats:
the count of further rings, and then for each of them

1. whether it is a hole, its count of vertices, and its count of formlets;
2. for an uncoded ring, the x and y of its vertices;
3. for a coded ring, whose count of vertices is 0, the values of `schema.RING_CODE` in order.
"""

import binascii
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from formlets.core import schema
from formlets.core.packing import to_base64

_FLOAT = np.dtype("<f8")


class FurtherRing(NamedTuple):
    """A hole or an additional part. It has either `vertices`, or a `code` keyed by variable name."""

    hole: bool
    vertices: np.ndarray | None = None
    code: dict[str, np.ndarray] | None = None


def pack_further_rings(rings: Sequence[FurtherRing]) -> str:
    """Encode one shape's rings as Base64. A code may lack the variables of the oriented basis."""
    if not rings:
        return ""
    numbers: list[Sequence[float] | np.ndarray] = [[len(rings)]]
    for hole, vertices, code in rings:
        if vertices is not None:
            numbers += [[hole, len(vertices), 0], vertices.ravel()]
        elif code is not None:
            absent = np.full(len(code["gain"]), np.nan)
            numbers.append([hole, 0, len(absent)])
            numbers += [np.ravel(code.get(name, absent)) for name in schema.RING_CODE]
    return to_base64(np.concatenate(numbers).astype(_FLOAT).tobytes())


def unpack_further_rings(text: str) -> list[FurtherRing]:
    """Decode the output of `pack_further_rings`."""
    if not text:
        return []
    numbers = np.frombuffer(binascii.a2b_base64(text), _FLOAT)
    position = 1

    def read_values(*shape: int) -> np.ndarray:
        nonlocal position
        start = position
        position += math.prod(shape)
        return numbers[start:position].reshape(shape).astype(float)

    rings = []
    for _ in range(int(numbers[0])):
        hole, vertices, formlets = read_values(3).astype(int).tolist()
        if vertices:
            rings.append(FurtherRing(bool(hole), vertices=read_values(vertices, 2)))
        else:
            sizes = schema.get_code_sizes(1, formlets)
            code = {n: read_values(*(sizes[dim] for dim in v.dims[1:])) for n, v in schema.RING_CODE.items()}
            rings.append(FurtherRing(bool(hole), code=code))
    return rings


def count_further_rings(text: str) -> int:
    """Return the count of rings without unpacking them."""
    return int(np.frombuffer(binascii.a2b_base64(text[:12]), _FLOAT, 1)[0]) if text else 0
