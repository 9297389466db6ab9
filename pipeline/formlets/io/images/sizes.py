"""Read the width and height of an image file, or of the source image of a shape."""

import contextlib
from pathlib import Path

from formlets.core.errors import FormatError
from formlets.core.labels import format_label_value
from formlets.core.shapes import Shape
from formlets.io.formats.registry import find_format
from formlets.io.images.resolution import TRANSPOSED_ORIENTATIONS

_READ_ERRORS = (OSError, ValueError, SyntaxError, FormatError)


def find_canvas_size(shape: Shape) -> tuple[int, int] | None:
    """Return the (width, height) of the image that the shape's coordinates refer to, or None if unknown."""
    width, height = (format_label_value(shape.labels.get(label)) for label in ("image_width", "image_height"))
    if width.isdecimal() and height.isdecimal() and int(width) * int(height):
        return int(width), int(height)
    path = Path(shape.source)
    entry = find_format(path)
    return read_image_size(path) if entry and entry.is_image and not _is_formlets_export(path) else None


def read_image_size(path: Path) -> tuple[int, int] | None:
    """Return (width, height) after applying the Orientation tag, or None if the image is unreadable."""
    with contextlib.suppress(*_READ_ERRORS), path.open("rb") as file:
        if path.suffix.lower() in (".tif", ".tiff"):
            import tifffile

            with tifffile.TiffFile(file) as tiff:
                page = tiff.pages.first
                size = page.imagewidth, page.imagelength
                orientation = page.tags.valueof("Orientation", 1)
        else:
            from PIL import ExifTags

            from formlets.io.images.pillow_files import open_image

            image = open_image(file)
            size = image.size
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return size[::-1] if orientation in TRANSPOSED_ORIENTATIONS else size
    return None


def _is_formlets_export(path: Path) -> bool:
    """Return whether formlets wrote this mask. If so, its shapes are read in their original coordinates."""
    from formlets.io.images.pillow_files import open_image, read_formlets_metadata

    with contextlib.suppress(*_READ_ERRORS), path.open("rb") as file:
        return read_formlets_metadata(open_image(file)) is not None
    return False
