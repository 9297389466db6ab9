"""Read the planes of an image file or array. The image type is inferred once per channel of a stack."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from formlets.core.calibration import calibrate_shapes
from formlets.core.errors import BLANK_MESSAGE, FormatError, format_list
from formlets.core.options import ReadOptions
from formlets.core.shapes import Shapes, make_column
from formlets.io.images import tracing
from formlets.io.images.planes import (
    ChunkedArray,
    ImageFile,
    Pixels,
    Plane,
    check_pixel_count,
    format_plane_position,
    iter_positions,
)
from formlets.io.images.segmentation import (
    BlankImageError,
    ImageType,
    as_segmentation,
    detect_image_type,
    infer_foreground,
    segment_image,
)

_SAMPLE_PLANES = 32
_BATCH_PIXELS = 1 << 24
_MAX_BATCH_PLANES = 64


@dataclass(frozen=True)
class InputContext:
    """Properties of the other input files that affect how an image is read.

    With `has_labels`, an image with a single label is a label image. With `has_outlines`, continuous-tone
    images are assumed to be the sources of those outlines or masks, and are not segmented.
    """

    has_labels: bool = False
    has_outlines: bool = False


@dataclass(frozen=True)
class PlaneBatch:
    """The planes of a file that one task reads."""

    planes: tuple[Plane, ...]
    is_single_plane_file: bool


def select_planes(file: ImageFile, options: ReadOptions) -> list[Plane]:
    """Return the planes of `options.channel`, or all planes if it is None."""
    planes = file.list_planes()
    if options.channel is None:
        return planes
    channels = [dict(plane.labels).get("channel", 0) for plane in planes]
    if options.channel not in channels:
        available = format_list([*map(str, sorted({*channels}))])
        raise FormatError(f"has no channel {options.channel}, only {available}.")
    return [plane for plane, channel in zip(planes, channels, strict=True) if channel == options.channel]


def plan_plane_batches(file: ImageFile, options: ReadOptions) -> list[PlaneBatch]:
    """Classify the planes and split them into batches."""
    planes = select_planes(file, options)
    stacks = defaultdict(list)
    for plane in planes:
        stacks[dict(plane.labels).get("channel")].append(plane)
    stack_properties = {channel: _classify_stack(file, stack, options) for channel, stack in stacks.items()}
    classified = [replace(plane, **stack_properties[dict(plane.labels).get("channel")]) for plane in planes]
    count = int(np.clip(_BATCH_PIXELS // max(planes[0].pixels, 1), 1, _MAX_BATCH_PLANES)) if planes else 1
    batches = itertools.batched(classified, count, strict=False)
    return [PlaneBatch(batch, len(planes) == 1) for batch in batches]


def _classify_stack(file: ImageFile, planes: Sequence[Plane], options: ReadOptions) -> dict:
    """Infer a stack's `content` and `foreground` from a sample. `segment_image` checks the other planes."""
    if len(planes) == 1 or planes[0].content or options.mask == "labels" or options.threshold is not None:
        return {}
    max_values = set()
    votes = Counter[str | None]()
    for index in np.unique(np.linspace(0, len(planes) - 1, _SAMPLE_PLANES).astype(int)):
        pixels = file.load(planes[index])
        image_type = ImageType.BINARY if options.mask else detect_image_type(pixels, options)
        if image_type in (ImageType.LABELS, ImageType.CONTINUOUS_TONE):
            return {"content": "labels" if image_type == ImageType.LABELS else "objects"}
        values = pixels.values
        is_light = values > values.min()
        if is_light.ndim == 2 and is_light.any() and (values[is_light] == values.max()).all():
            max_values.add(values.max())
            votes[infer_foreground(is_light ^ pixels.is_inverted)] += 1
    del votes[None]
    if len(max_values) > 1 and not (options.mask or options.foreground):
        return {"content": "labels"}
    return {"content": "objects", "foreground": votes.most_common(1)[0][0] if votes else None}


def read_planes(
    file: ImageFile, options: ReadOptions, part: PlaneBatch | None = None, context: InputContext | None = None
) -> Iterator[Shapes]:
    """Yield the shapes of each plane in `part`, or in the entire file if `part` is None."""
    for batch in [part] if part else plan_plane_batches(file, options):
        for plane in batch.planes:
            try:
                blocks = _trace_plane(file, plane, options, context or InputContext())
                yield from (_apply_plane_metadata(block, plane, options) for block in blocks)
            except BlankImageError:
                if batch.is_single_plane_file:
                    raise
                yield Shapes.of([], {"blank pages": 1})
            except FormatError as error:
                prefix = f"({plane.name}) " if plane.name else ""
                raise type(error)(prefix + error.message) from None


def _trace_plane(
    file: ImageFile, plane: Plane, options: ReadOptions, context: InputContext
) -> Iterator[Shapes]:
    if hasattr(file, "read_formlets_export") and (shapes := file.read_formlets_export(options)):
        yield shapes
        return
    is_declared_labels = plane.content == "stated labels"
    has_mask_options = options.mask == "binary" or options.threshold is not None or options.foreground
    if is_declared_labels and has_mask_options:
        raise FormatError("holds label images, so it takes no `mask`, `threshold` or `foreground`.")
    is_large = plane.pixels > 2 * tracing.TILE_SIDE**2
    if is_large and (is_declared_labels or options.mask == "labels") and hasattr(file, "get_array"):
        array, index = file.get_array(plane)
        blocks = tracing.trace_in_tiles(array, index, options)
        if (first := next(blocks, None)) is None:
            raise BlankImageError(f"{BLANK_MESSAGE}.")
        yield from itertools.chain([first], blocks)
        return
    pixels = file.load(plane)
    if is_declared_labels:
        segments = as_segmentation(pixels.values)
    else:
        content = plane.content
        if context.has_labels and not content:
            content = "" if detect_image_type(pixels, options) == ImageType.CONTINUOUS_TONE else "labels"
        allow_auto_threshold = not context.has_outlines
        segments = segment_image(pixels, options, content, plane.foreground, allow_auto_threshold)
    shapes = tracing.trace_shapes(segments, options)
    # The only object of a mask is named after its file or plane.
    yield shapes.with_columns(name="") if len(shapes) == 1 and segments.labels.dtype == bool else shapes


def _apply_plane_metadata(shapes: Shapes, plane: Plane, options: ReadOptions) -> Shapes:
    if plane.name:
        shapes = shapes.with_columns(name=[f"{plane.name}/{name}".rstrip("/") for name in shapes.names])
    labels = {
        label: make_column(value, len(shapes), object if isinstance(value, str) else np.int64)
        for label, value in plane.labels
    }
    shapes = shapes.with_labels(labels)
    if options.pixel_size == "file" and not (plane.pixel_size and plane.pixel_size.unit):
        raise FormatError('has no resolution for `pixel_size="file"`. Pass the pixel size explicitly.')
    # An explicit `pixel_size` is applied later, as for every other format.
    return shapes if options.explicit_pixel_size else calibrate_shapes(shapes, plane.pixel_size, plane.origin)


class ArrayFile:
    """The `ImageFile` for an array.

    Rows and columns are the dimensions y and x, or else the last two axes longer than 1. A trailing axis of
    length 3 or 4 after them is the colour axis.
    """

    def __init__(self, array: Any) -> None:
        dims = [str(dim) for dim in getattr(array, "dims", ())]
        array = array.data if dims else array
        if array.ndim < 2 or array.dtype.kind not in "biuf" or not math.prod(array.shape):
            raise FormatError(f"has {array.dtype} values in the shape {array.shape}, which is not an image.")
        long_axes = [axis for axis, size in enumerate(array.shape) if size > 1]
        has_colours = len(long_axes) > 2 and array.shape[long_axes[-1]] in (3, 4)
        self._colour_axis = long_axes.pop() if has_colours else None
        y_axis, x_axis = long_axes[-2:] if len(long_axes) >= 2 else (array.ndim - 2, array.ndim - 1)
        if {"y", "x"} <= {*(lower := [dim.lower() for dim in dims])}:
            y_axis = lower.index("y")
            x_axis = lower.index("x")
            self._colour_axis = None
        self._stack_axes = [axis for axis in range(array.ndim) if axis not in (y_axis, x_axis)]
        self._colour_count = 0 if self._colour_axis is None else array.shape[self._colour_axis]
        self._sizes = [1 if axis == self._colour_axis else array.shape[axis] for axis in self._stack_axes]
        self._names = [dims[i] if dims and not dims[i].startswith("dim_") else "" for i in self._stack_axes]
        self._array = ChunkedArray(array, y_axis, x_axis)

    def list_planes(self) -> list[Plane]:
        names = self._names
        if sum(size > 1 for size in self._sizes) > 1:
            names = [name or f"axis{axis}" for name, axis in zip(names, self._stack_axes, strict=True)]
        pixel_count = math.prod(self._array.shape)
        planes = []
        for number, (index, labels) in enumerate(iter_positions(names, self._sizes), 1):
            if not labels and math.prod(self._sizes) > 1:
                labels = {"page": number}
            planes.append(Plane(index, pixel_count, format_plane_position(labels), (*labels.items(),)))
        return planes

    def get_array(self, plane: Plane) -> tuple[ChunkedArray, tuple[int, ...]]:
        if self._colour_count:
            check_pixel_count(*self._array.shape)
        return self._array, plane.address

    def load(self, plane: Plane) -> Pixels:
        if self._colour_axis is None:
            return Pixels(self._array.read_plane(plane.address))
        axis = self._stack_axes.index(self._colour_axis)
        indices = ((*plane.address[:axis], i, *plane.address[axis + 1 :]) for i in range(self._colour_count))
        return Pixels(np.dstack([self._array.read_plane(index) for index in indices]))


def read_mask_array(array: Any, options: ReadOptions) -> Iterator[Shapes]:
    """Yield the shapes of an array that is an image or an image stack."""
    return read_planes(ArrayFile(array if hasattr(array, "ndim") else np.asarray(array)), options)
