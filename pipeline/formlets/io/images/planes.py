"""The interface of image formats: a list of planes whose pixels are loaded on demand."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from formlets.core.errors import FormatError
from formlets.core.units import PixelSize

MAX_PIXELS = 400_000_000
"""Maximum number of pixels in memory at once."""
MAX_PLANES = 10_000_000
_SLAB_PIXELS = 1 << 26
_AXIS_LABELS = {"t": "t", "time": "t", "z": "z", "c": "channel", "channel": "channel"}


@dataclass(frozen=True)
class Plane:
    """One 2D image of a file.

    Attributes
    ----------
    address
        Format-specific location of the plane in its file.
    pixels : int
        Pixel count.
    name : str
        Prefix of the names of its shapes.
    labels : tuple of (str, value)
        Position in the file, such as time and channel.
    pixel_size : PixelSize, optional
        Calibration, if the file has a reliable one.
    origin : tuple of float
        Position of the image corner, in the unit of `pixel_size`.
    content : {"", "stated labels", "labels", "objects"}
        Unknown; declared a label image by the file; or its stack was classified as labels, or not.
    foreground : {"light", "dark"}, optional
        Polarity of the objects in the masks of its stack.
    """

    address: Any
    pixels: int
    name: str = ""
    labels: tuple[tuple[str, Any], ...] = ()
    pixel_size: PixelSize | None = None
    origin: tuple[float, float] = (0, 0)
    content: str = ""
    foreground: str | None = None


class Pixels(NamedTuple):
    """Pixel values of shape (rows, columns), or with a last axis of grey and alpha, RGB or RGBA.

    `is_lossy` means lossy compression, `is_inverted` that 0 is displayed as white, and `is_labels` that the
    format identifies a label image.
    """

    values: np.ndarray
    is_lossy: bool = False
    is_inverted: bool = False
    is_labels: bool = False


class ImageFile(Protocol):
    """An open image file, yielded by the `open_file(location, options)` of an image format's module."""

    def list_planes(self) -> list[Plane]: ...

    def load(self, plane: Plane) -> Pixels: ...


def check_pixel_count(height: int, width: int, remedy: str = "Split it into tiles.") -> None:
    if height * width > MAX_PIXELS:
        raise FormatError(f"has {width:,} × {height:,} pixels; the limit is {MAX_PIXELS:,}. {remedy}")


def iter_positions(axes: Sequence[str], sizes: Sequence[int]) -> Iterator[tuple[tuple, dict[str, int]]]:
    """Yield each plane's index tuple along `axes` with its labels. Axes of length 1 have no label."""
    if math.prod(sizes) > MAX_PLANES:
        raise FormatError(f"has {math.prod(sizes):,} planes; the limit is {MAX_PLANES:,}.")
    labels = [_AXIS_LABELS.get(axis.lower(), axis) for axis in axes]
    for index in itertools.product(*map(range, sizes)):
        yield index, {key: i for key, i, size in zip(labels, index, sizes, strict=True) if key and size > 1}


def format_plane_position(labels: dict[str, int]) -> str:
    """Format position labels as in "t3_z0_c1"."""
    return "_".join(f"{'c' if axis == 'channel' else axis}{index}" for axis, index in labels.items())


class ChunkedArray:
    """Plane reader for a NumPy, Zarr or Dask array. It decodes a chunk once for all planes in it."""

    def __init__(self, array: Any, y_axis: int, x_axis: int) -> None:
        self.shape = array.shape[y_axis], array.shape[x_axis]
        self._array = array
        self._y_axis = y_axis
        self._x_axis = x_axis
        self._stack_axes = [axis for axis in range(array.ndim) if axis not in (y_axis, x_axis)]
        chunks = getattr(array, "chunksize", None) or getattr(array, "chunks", None) or (1,) * array.ndim
        self._depths: list[int] = []
        capacity = _SLAB_PIXELS // max(math.prod(self.shape), 1)
        for axis in reversed(self._stack_axes):
            self._depths.insert(0, max(min(chunks[axis], capacity), 1))
            capacity //= self._depths[0]
        self._slab: tuple[list[int], np.ndarray] | None = None

    def read_plane(self, index: Sequence[int]) -> np.ndarray:
        check_pixel_count(*self.shape)
        starts = [i - i % depth for i, depth in zip(index, self._depths, strict=True)]
        if self._slab is None or self._slab[0] != starts:
            self._slab = starts, self._read(starts, self._depths, slice(None), slice(None))
        return self._slab[1][tuple(np.subtract(index, starts).astype(int))]

    def read_window(self, index: Sequence[int], rows: slice, columns: slice) -> np.ndarray:
        return self._read(index, [1] * len(index), rows, columns)[(0,) * len(index)]

    def _read(self, starts: Sequence[int], depths: Sequence[int], rows: slice, columns: slice) -> np.ndarray:
        key = {axis: slice(i, i + n) for axis, i, n in zip(self._stack_axes, starts, depths, strict=True)}
        key |= {self._y_axis: rows, self._x_axis: columns}
        values = np.asarray(self._array[tuple(key[axis] for axis in sorted(key))])
        return values.transpose(*self._stack_axes, self._y_axis, self._x_axis)
