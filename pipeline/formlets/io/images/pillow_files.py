"""Read PNG, JPEG, GIF and BMP images with Pillow."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from formlets.core.errors import FormatError, ignore_warnings
from formlets.core.options import ReadOptions
from formlets.core.shapes import Shapes
from formlets.io.formats.metadata import METADATA_KEY, with_metadata
from formlets.io.images.mask_writer import write_shapes
from formlets.io.images.planes import Pixels, Plane, check_pixel_count
from formlets.io.images.resolution import TRANSPOSED_ORIENTATIONS, convert_dpi, is_lossless_scan
from formlets.io.images.segmentation import (
    ImageType,
    Segmentation,
    detect_image_type,
    move_background_to_zero,
)
from formlets.io.images.tracing import trace_shapes

__all__ = ["open_file", "open_image", "write_shapes"]

_PLUGINS = ("PNG", "JPEG", "GIF", "BMP")
_DIRECT_MODES = ("1", "L", "LA", "RGB", "RGBA", "I", "I;16", "F")


def read_formlets_metadata(image: Image.Image) -> dict[str, Any] | None:
    """Return the formlets metadata of an exported PNG; None if it is absent or the image was resized."""
    metadata = json.loads(image.info.get(METADATA_KEY, "null"))
    return metadata if metadata and metadata["size"] == list(image.size) else None


def open_image(file: Any) -> Image.Image:
    """Open an image without loading its pixels.

    The plugins are called directly because Pillow's pixel limit is global and lower than `MAX_PIXELS`.
    """
    Image.preinit()
    start = file.read(16)
    for factory, accepts in (Image.OPEN[plugin] for plugin in _PLUGINS):
        if accepts and accepts(start):
            file.seek(0)
            image = factory(file, "")
            check_pixel_count(image.height, image.width)
            return image
    raise FormatError(f"is not an image in any of the formats {', '.join(_PLUGINS)}.")


@contextlib.contextmanager
def open_file(location: str, options: ReadOptions) -> Iterator[PillowFile]:
    with Path(location).open("rb") as file:
        yield PillowFile(open_image(file), options)


class PillowFile:
    """The `ImageFile` for an image that Pillow has opened."""

    def __init__(self, image: Image.Image, options: ReadOptions) -> None:
        self._image = image
        self._options = options
        self._is_lossy = image.format in ("JPEG", "MPO")

    def list_planes(self) -> list[Plane]:
        image = self._image
        size = None
        if dpi := image.info.get("dpi"):
            with ignore_warnings("PIL"):
                exif = image.getexif()
                is_scan = is_lossless_scan(exif, exif.get_ifd(ExifTags.IFD.Exif), self._is_lossy)
            is_sideways = exif.get(ExifTags.Base.Orientation, 1) in TRANSPOSED_ORIENTATIONS
            size = convert_dpi(dpi[::-1] if is_sideways else dpi, is_scan, self._options)
        # Additional frames of a camera JPEG are previews.
        count = 1 if self._is_lossy else getattr(image, "n_frames", 1)
        pixel_count = image.width * image.height
        if count == 1:
            return [Plane(0, pixel_count, pixel_size=size)]
        return [Plane(i, pixel_count, f"page{i + 1}", (("page", i + 1),), size) for i in range(count)]

    def load(self, plane: Plane) -> Pixels:
        self._image.seek(plane.address)
        image = self._image
        with ignore_warnings("PIL"):
            if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                image = ImageOps.exif_transpose(image)
        if image.mode == "P" and (indices := self._extract_palette_labels(image)) is not None:
            return Pixels(indices, is_labels=True)
        has_transparent_colour = "transparency" in image.info and image.mode in ("L", "RGB")
        is_direct = image.mode in _DIRECT_MODES and not has_transparent_colour
        return Pixels(np.asarray(image if is_direct else image.convert("RGBA")), self._is_lossy)

    def _extract_palette_labels(self, image: Image.Image) -> np.ndarray | None:
        """Return the indices of a palette image, if they are labels."""
        options = self._options
        indices = np.asarray(image)
        if options.mask or options.threshold is not None:
            return indices if options.mask == "labels" else None
        counts = image.histogram()
        if np.count_nonzero(counts) <= 2 or detect_image_type(Pixels(indices), options) != ImageType.LABELS:
            return None
        # Palette quantisation can assign any index to the background.
        return move_background_to_zero(indices, indices[0, 0]) if counts[0] else indices

    def read_formlets_export(self, options: ReadOptions) -> Shapes | None:
        """Return the shapes of a PNG file that formlets wrote, with their names, labels and coordinates."""
        metadata = read_formlets_metadata(self._image)
        if metadata is None:
            return None
        is_mask = len(metadata["shapes"]) == 1
        labels = np.asarray(self._image.convert("L")) > 127 if is_mask else np.asarray(self._image)
        options = replace(options, min_area=options.min_area or 0)
        shapes = trace_shapes(Segmentation(labels.astype(np.uint16)), options)
        metadata_by_label = {str(i + 1): entry for i, entry in enumerate(metadata["shapes"])}
        restored = []
        for shape in shapes:
            rings = [ring / metadata["scale"] + metadata["origin"] for ring in shape.rings]
            restored.append(with_metadata(replace(shape, rings=rings), metadata_by_label.get(shape.name)))
        return Shapes.of(restored, shapes.left_out)
