"""Find the image that each shape was traced from, and map the shape's coordinates to its pixels."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from formlets.core.calibration import get_pixel_size
from formlets.core.errors import FormatError, FormletsError, convert_to_format_errors
from formlets.core.labels import format_label_value
from formlets.core.options import ReadOptions
from formlets.core.paths import get_suffix, strip_suffix
from formlets.core.shapes import Shape
from formlets.io.formats.registry import find_format
from formlets.io.images.planes import Plane
from formlets.io.images.sizes import find_canvas_size
from formlets.io.reading.selection import IMAGE_LABELS

NO_IMAGE = "has no image of its name in `images`."
_MASK_WORD = r"(cp_)?(masks?|seg|segmentation|labels?|outlines?|roi|roiset)"
_MASK_AFFIX = re.compile(rf"^{_MASK_WORD}[-_. ]+|[-_. ]+{_MASK_WORD}$", re.IGNORECASE)
_ASPECT_TOLERANCE = 0.02


class RegisteredImage(NamedTuple):
    """Pixels of shape (rows, columns, bands), with the transform from shape to pixel coordinates."""

    pixels: np.ndarray
    scales: np.ndarray
    offsets: np.ndarray

    def to_pixels(self, xy: np.ndarray) -> np.ndarray:
        return np.asarray(xy * self.scales + self.offsets)


class ImageFileIndex:
    """Image files indexed by case-insensitive stem."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self._by_stem = defaultdict(list)
        for path in files:
            self._by_stem[_normalise_stem(path.name)].append(path)

    @classmethod
    def from_directory(cls, directory: str | os.PathLike[str]) -> ImageFileIndex:
        """Index the images in `directory`, recursively."""
        root = Path(directory).expanduser().resolve()
        if not root.is_dir():
            raise FormletsError(f"`images` must be a directory, but {directory} is not.")
        images = (path for path in sorted(root.rglob("*")) if (entry := find_format(path)) and entry.is_image)
        return cls([path for path in images if not path.name.startswith(".") and path.is_file()])

    def find(self, shape: Shape) -> Path:
        """Return the image whose stem matches the shape's label `image`, its source file or its name.

        An affix such as "mask" is stripped from the source's stem. The source file itself is the last resort.
        """
        source_stem = _normalise_stem(shape.source)
        image_stem = _normalise_stem(format_label_value(shape.labels.get("image")))
        stems = [image_stem, _MASK_AFFIX.sub("", source_stem), source_stem]
        stems += [_normalise_stem(shape.name), shape.name.casefold()]
        for stem in filter(None, stems):
            if candidates := [path for path in self._by_stem.get(stem, ()) if str(path) != shape.source]:
                return _select_by_shared_directories(candidates, shape.source)
        if Path(shape.source) in self._by_stem.get(source_stem, ()):
            return Path(shape.source)
        raise FormatError(NO_IMAGE)


def _normalise_stem(path: str) -> str:
    name = PurePath(path.replace("\\", "/")).name
    return (strip_suffix(name) if find_format(PurePath(name)) else name).casefold()


def _select_by_shared_directories(candidates: list[Path], source: str) -> Path:
    """Return the candidate that shares the most directory names with `source`."""
    counts = [len({*path.parent.parts} & {*PurePath(source).parent.parts}) for path in candidates]
    best = [path for path, count in zip(candidates, counts, strict=True) if count == max(counts)]
    if len(best) > 1:
        raise FormatError(f"matches both {best[0]} and {best[1]}.")
    return best[0]


def get_plane_position(plane: Plane) -> dict[str, Any]:
    """Return the labels that give a plane's position in its stack.

    The channels of one image are on different pages, so `page` is included only for a stack without axes.
    """
    labels = dict(plane.labels)
    ignored = ("channel",) if len(labels) == 1 else ("channel", "page")
    return {label: value for label, value in labels.items() if label not in ignored}


def make_position_key(position: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    return tuple((label, format_label_value(value)) for label, value in position.items())


def make_plane_key(shape: Shape) -> tuple[tuple[str, str], ...]:
    """Return the labels that select a shape's planes in a stack. The planes include all channels."""
    return make_position_key({label: shape.labels[label] for label in IMAGE_LABELS if label in shape.labels})


def load_bands(path: Path, key: tuple[tuple[str, str], ...]) -> np.ndarray:
    """Return the colours or channels of an image, or of some planes of a stack, as (rows, columns, bands)."""
    entry = find_format(path)
    assert entry is not None
    with convert_to_format_errors(), entry.module.open_file(str(path), ReadOptions()) as file:
        planes = [p for p in file.list_planes() if {*make_position_key(get_plane_position(p))} <= {*key}]
        if not planes:
            raise FormatError("is a stack, and the shape's labels t, z or page match none of its planes.")
        images = [np.atleast_3d(file.load(plane).values) for plane in planes]
    # A second or fourth band is alpha.
    return np.concatenate([image[..., : 3 if image.shape[2] > 2 else 1] for image in images], axis=2)


def register_to_shape(pixels: np.ndarray, shape: Shape, y_axis: str | None) -> RegisteredImage:
    """Compute the transform from shape coordinates to `pixels`. A mask and its image may differ in scale."""
    size = np.array(pixels.shape[1::-1], float)
    pixel_size = get_pixel_size(shape)
    if shape.unit not in ("", "px", "pixel", "pixels") and pixel_size is None:
        raise FormatError(f"is in the unit {shape.unit!r}, and the size of its image's pixels is not known.")
    scales = 1 / np.array(pixel_size[:2] if pixel_size else (1, 1), float)
    if canvas_size := find_canvas_size(shape):
        ratios = size / canvas_size
        if abs(ratios[0] / ratios[1] - 1) > _ASPECT_TOLERANCE + 1 / min(canvas_size):
            raise FormatError(
                f"was drawn on {canvas_size[0]} × {canvas_size[1]} pixels, "
                f"but its image has a different aspect ratio: {size[0]:.0f} × {size[1]:.0f}."
            )
        scales = scales * ratios
    # By default y is measured from the top, as in images. TPS files measure it from the bottom.
    if not shape.y_down and (y_axis == "up" or get_suffix(PurePath(shape.source)) == ".tps"):
        return RegisteredImage(pixels, scales * [1, -1], size * [0, 1])
    return RegisteredImage(pixels, scales, np.zeros(2))
