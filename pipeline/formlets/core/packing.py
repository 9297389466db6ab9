"""Pack each shape's rings into one binary record, which is stored in the shape's row.

A record is a list of pairs of little-endian 64-bit floats:

1. the count of rings, and the count of ranges of guessed points;
2. for each ring, its count of points and its kind: 0 part, 1 hole, 2 open curve, 3 landmarks;
3. for each guessed range, its start and stop among the shape's points;
4. the x and y of all the shape's points.

In a dataset a record is encoded as Base64, because text is the only variable-length type that survives
every xarray operation, Zarr and netCDF.
"""

import binascii
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from formlets.core.geometry import CURVE, LANDMARKS, OUTLINE, Geometry
from formlets.kernels.geometry.rings import Rings, compute_offsets, concatenate_ranges

_PAIR = np.dtype("<c16")
_HOLE = 1
_ROLE_OF_KIND = np.array([OUTLINE, OUTLINE, CURVE, LANDMARKS], object)


def to_base64(record: bytes | memoryview) -> str:
    """Encode a record as Base64 text."""
    return binascii.b2a_base64(record, newline=False).decode("ascii")


def pack_geometry(shapes: Geometry) -> list[memoryview]:
    """Return the record of each shape."""
    range_owners, ranges = _find_guessed_ranges(shapes)
    range_counts = np.bincount(range_owners, minlength=len(shapes))
    header_lengths = 1 + shapes.ring_counts + range_counts
    offsets = np.append(0, np.cumsum(header_lengths + shapes.point_counts))
    starts = offsets[:-1]
    kinds = np.select([shapes.roles == CURVE, shapes.roles == LANDMARKS, shapes.holes], [2, 3, _HOLE])

    pairs = np.empty(offsets[-1], _PAIR)
    pairs[starts] = shapes.ring_counts + 1j * range_counts
    pairs[concatenate_ranges(starts + 1, shapes.ring_counts)] = shapes.rings.counts + 1j * kinds
    pairs[concatenate_ranges(starts + 1 + shapes.ring_counts, range_counts)] = ranges
    pairs[_build_point_mask(len(pairs), starts, header_lengths)] = shapes.rings.xy.view(complex).ravel()
    data = pairs.view(np.uint8).data
    return [data[start:stop] for start, stop in itertools.pairwise((offsets * _PAIR.itemsize).tolist())]


def unpack_geometry(records: Sequence[bytes | memoryview]) -> Geometry:
    """Decode the records of `pack_geometry`.

    Raises
    ------
    ValueError
        If a record is truncated or inconsistent.
    """
    lengths = np.array([len(record) for record in records], np.int64) // _PAIR.itemsize
    starts = np.cumsum(lengths) - lengths
    pairs = np.frombuffer(b"".join(records), _PAIR)
    if (lengths < 2).any() or lengths.sum() != len(pairs):
        raise ValueError("a record is truncated")
    counts = pairs[starts]
    if not ((counts.real >= 1) & (counts.imag >= 0) & (counts.real + counts.imag < lengths)).all():
        raise ValueError("a record has no header")
    ring_counts = counts.real.astype(int)
    range_counts = counts.imag.astype(int)
    header_lengths = 1 + ring_counts + range_counts

    rings = pairs[concatenate_ranges(starts + 1, ring_counts)]
    kinds = rings.imag.astype(int)
    points = pairs[_build_point_mask(len(pairs), starts, header_lengths)].astype(complex, copy=False)
    shapes = Geometry(
        rings=Rings.from_counts(points.view(float).reshape(-1, 2), rings.real.astype(int)),
        ring_bounds=compute_offsets(ring_counts),
        holes=kinds == _HOLE,
        roles=_ROLE_OF_KIND[kinds.clip(0, 3)],
    )
    if (rings.real < 0).any() or not np.array_equal(shapes.point_counts, lengths - header_lengths):
        raise ValueError("a record's point count does not match its header")
    if not range_counts.any():
        return shapes

    ranges = pairs[concatenate_ranges(starts + 1 + ring_counts, range_counts)]
    range_starts = np.repeat(shapes.rings.offsets[shapes.main_rings], range_counts) + ranges.real.astype(int)
    guessed = np.zeros(len(points), bool)
    guessed[concatenate_ranges(range_starts, (ranges.imag - ranges.real).astype(int))] = True
    return replace(shapes, guessed=guessed)


def encode_geometry(shapes: Geometry) -> np.ndarray:
    """Return each shape's record as Base64, for the dataset variable `geometry`."""
    return np.array([to_base64(record) for record in pack_geometry(shapes)], object)


def decode_geometry(texts: Iterable[str]) -> Geometry:
    """Decode the output of `encode_geometry`."""
    return unpack_geometry([binascii.a2b_base64(text) for text in texts])


def _build_point_mask(length: int, starts: np.ndarray, header_lengths: np.ndarray) -> np.ndarray:
    is_point = np.ones(length, bool)
    is_point[concatenate_ranges(starts, header_lengths)] = False
    return is_point


def _find_guessed_ranges(shapes: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """Return the row of each range of guessed points, and its start + 1j * stop within that shape."""
    if shapes.guessed is None or not shapes.guessed.any():
        return np.empty(0, int), np.empty(0, complex)
    shape_offsets = shapes.rings.offsets[shapes.ring_bounds]
    points = np.flatnonzero(shapes.guessed)
    owners = np.searchsorted(shape_offsets, points, "right") - 1
    begins = np.append(True, (np.diff(points) > 1) | (np.diff(owners) > 0))
    ends = np.roll(begins, -1)
    within_shape = points - shape_offsets[owners]
    return owners[begins], within_shape[begins] + 1j * (within_shape[ends] + 1)
