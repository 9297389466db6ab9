"""Derive the pixel size from an image's resolution tag, if the tag is reliable.

Cameras and editors write an arbitrary value, and a JPEG keeps its value when it is downscaled. By default,
only lossless scanner files and microscope TIFFs are therefore trusted.
"""

from collections.abc import Container, Iterable

from formlets.core.options import ReadOptions
from formlets.core.units import MILLIMETRES_PER_INCH, PixelSize

TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
"""Values of the Orientation tag that swap rows and columns."""
_MAKE_TAGS = (271, 272)
_EXPOSURE_TAGS = {33434, "ExposureTime", 33437, "FNumber", 37386, "FocalLength"}
"""Pillow lists Exif tags by code, and tifffile by name."""
_MIN_SCANNER_DPI = 100


def is_lossless_scan(tags: Container[int], exif_tags: Iterable[int | str], is_lossy: bool) -> bool:
    """Return whether a lossless image names its device, and has none of a camera's exposure tags."""
    return any(tag in tags for tag in _MAKE_TAGS) and _EXPOSURE_TAGS.isdisjoint(exif_tags) and not is_lossy


def convert_dpi(dpi: tuple[float, float], is_scan: bool, options: ReadOptions) -> PixelSize | None:
    """Return the pixel size. An untrusted `dpi` gives only the aspect ratio, with no unit."""
    if not min(dpi) > 0:
        return None
    is_trusted = options.pixel_size == "file" or (is_scan and min(dpi) >= _MIN_SCANNER_DPI)
    # PNG stores integer pixels per metre, so 600 dpi is read back as 599.9988.
    x, y = (round(dots) if abs(dots - round(dots)) < 0.02 and dots > 1 else dots for dots in map(float, dpi))
    unit = "mm" if is_trusted else ""
    return PixelSize.from_metadata(MILLIMETRES_PER_INCH / x, MILLIMETRES_PER_INCH / y, unit)
