"""Read TIFF files, including the axes and calibration of OME-TIFF and ImageJ hyperstacks.

Other files that the metadata refers to are never opened.
"""

import contextlib
import itertools
import math
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile

from formlets.core.errors import FormatError
from formlets.core.options import ReadOptions
from formlets.core.units import PixelSize, convert_length
from formlets.io.images.planes import Pixels, Plane, check_pixel_count, format_plane_position, iter_positions
from formlets.io.images.resolution import TRANSPOSED_ORIENTATIONS, convert_dpi, is_lossless_scan

_JPEG = (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG)
_ALPHA = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)
_MIN_MICROSCOPE_RESOLUTION = 500
"""In pixels per centimetre. No program's default resolution is this high."""


class _Address(NamedTuple):
    """The offset of a page's header, and the index of the plane within the page.

    `data_offset` is set for the pages of a stack that share the first one's header.
    """

    header_offset: int
    data_offset: int | None
    position: tuple[int | None, ...]


@contextlib.contextmanager
def open_file(location: str, options: ReadOptions) -> Iterator[TiffFile]:
    with tifffile.TiffFile(location, _multifile=False, is_mmstack=False, is_ndtiff=False) as file:
        yield TiffFile(file, options)


class TiffFile:
    """The `ImageFile` for a TIFF that tifffile has opened."""

    def __init__(self, file: Any, options: ReadOptions) -> None:
        self._file = file
        self._options = options

    def list_planes(self) -> list[Plane]:
        file = self._file
        all_series = [series for series in file.series if not series.keyframe.is_reduced] or file.series
        self._check_not_truncated(all_series)
        images = _parse_ome_images(file.ome_metadata) if file.is_ome else []
        is_described = len(images) == len(all_series) and all_series[0].kind == "ome"
        planes: list[Plane] = []
        for number, series in enumerate(all_series):
            # A single file of a multi-file OME dataset still has the pixel size.
            image = images[number] if is_described else _Image({}, images[0].pixel_size if images else None)
            size = image.pixel_size or self._read_pixel_size(series.keyframe)
            if size and _get_orientation(series.keyframe) in TRANSPOSED_ORIENTATIONS:
                size = PixelSize(size.height, size.width, size.unit)
            labels = image.labels or ({"series": number} if is_described and len(images) > 1 else {})
            planes += (replace(plane, pixel_size=size) for plane in _iter_series_planes(series, labels))
        # A stack with a single axis is numbered by page, regardless of the axis name.
        axes = {label for plane in planes for label, _ in plane.labels}
        if len(planes) == 1 or (len({plane.name for plane in planes}) == len(planes) and len(axes) > 1):
            return planes
        if not is_described:
            planes.sort(key=lambda plane: plane.address.header_offset if len(all_series) > 1 else 0)
        return [replace(p, name=f"page{n}", labels=(("page", n), *p.labels)) for n, p in enumerate(planes, 1)]

    def _check_not_truncated(self, all_series: list[Any]) -> None:
        """Raise `FormatError` if the file is truncated; tifffile only logs this and continues."""
        file = self._file
        file.filehandle.seek(file.pages.next_page_offset)
        [next_offset] = struct.unpack(file.tiff.offsetformat, file.filehandle.read(file.tiff.offsetsize))
        count = sum(s.size // (s.keyframe.imagelength * s.keyframe.imagewidth) for s in all_series)
        expected_count = (file.imagej_metadata or {}).get("images", 0)
        ends = [series.dataoffset + series.nbytes for series in all_series if series.dataoffset]
        if next_offset or count < expected_count or max(ends, default=0) > file.filehandle.size:
            raise FormatError(f"is truncated: it ends after page {len(file.pages)}.")

    def _read_pixel_size(self, page: Any) -> PixelSize | None:
        x, y = page.resolution
        if not (x > 0 and y > 0):
            return None
        if (imagej := self._file.imagej_metadata or {}).get("unit"):
            return PixelSize.from_metadata(1 / x, 1 / y, str(imagej["unit"]))
        if page.resolutionunit == tifffile.RESUNIT.CENTIMETER and min(x, y) >= _MIN_MICROSCOPE_RESOLUTION:
            return PixelSize.from_metadata(1e4 / x, 1e4 / y, "µm")
        if page.resolutionunit == tifffile.RESUNIT.NONE:
            return PixelSize.from_metadata(1 / x, 1 / y, "")
        is_scan = is_lossless_scan(page.tags, page.tags.valueof("ExifTag", ()), page.compression in _JPEG)
        return convert_dpi(page.get_resolution(tifffile.RESUNIT.INCH), is_scan, self._options)

    def load(self, plane: Plane) -> Pixels:
        header_offset, data_offset, index = plane.address
        handle = self._file.filehandle
        handle.seek(header_offset)
        page = tifffile.TiffPage(self._file, 0)
        layer_count = max(page.samplesperpixel // 4, 1) * page.imagedepth
        check_pixel_count(page.imagelength, page.imagewidth * layer_count)
        if data_offset is None:
            # tifffile pads a truncated strip with zeros, and only logs it.
            segments = zip(page.dataoffsets, page.databytecounts, strict=False)
            if any(offset + size > handle.size for offset, size in segments):
                raise FormatError("is truncated: it ends within the pixels of a page.")
            values = page.asarray(maxworkers=1)
        else:
            dtype = np.dtype(page.dtype).newbyteorder(self._file.byteorder)
            values = handle.read_array(dtype, page.size, data_offset)
        values = values.reshape(page.shape)[tuple(slice(None) if i is None else i for i in index)]
        axes = [axis for axis, i in zip(page.axes, index, strict=True) if i is None]
        if "S" in axes:
            values = np.moveaxis(values, axes.index("S"), -1)[..., : 4 if _has_alpha(page) else 3]
        is_inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        if is_inverted and values.dtype == bool:
            values = ~values
            is_inverted = False
        values = _apply_orientation(values, _get_orientation(page))
        return Pixels(values, page.compression in _JPEG, is_inverted)


def _iter_series_planes(series: Any, labels: dict[str, Any]) -> Iterator[Plane]:
    """Yield the planes of a series.

    A series is a grid of pages. A page may contain several planes, but colour samples are not split.
    """
    page = series.keyframe
    is_colour = page.photometric >= tifffile.PHOTOMETRIC.RGB or _has_alpha(page)
    # By default, tifffile saves a stack of three or four pages as the planes of one colour image.
    is_stack = series.kind == "shaped" and page.axes == "SYX"
    split = [axis == "Z" or (axis == "S" and (is_stack or not is_colour)) for axis in page.axes]
    inner = list(itertools.compress(zip(page.axes, page.shape, strict=True), split))
    count = series.size // page.size
    outer: list[tuple[str, int]] = []
    for axis, size in zip(series.axes, series.shape, strict=True):
        if math.prod(length for _, length in outer) < count:
            outer.append((axis, size))
    if math.prod(size for _, size in outer) != count:
        outer = [("", count)]
    axis_labels = {"T": "t", "Z": "z", "C": "channel", "S": "" if is_stack else "channel"}
    axes = [axis_labels.get(axis, "") for axis, _ in outer + inner]
    series_labels = dict(labels)
    well = series_labels.pop("well", "")
    for number, (index, position) in enumerate(iter_positions(axes, [size for _, size in outer + inner])):
        page_number = number // math.prod(size for _, size in inner)
        within = iter(index[len(outer) :])
        in_page = tuple(next(within) if is_split else None for is_split in split)
        if series.dataoffset:
            address = _Address(page.offset, series.dataoffset + page_number * page.nbytes, in_page)
        elif (series_page := series[page_number]) is not None:
            address = _Address(series_page.offset, None, in_page)
        else:
            # OME-TIFF need not store every plane.
            continue
        name = "/".join(filter(None, [well, format_plane_position(series_labels | position)]))
        yield Plane(address, page.imagelength * page.imagewidth, name, (*labels.items(), *position.items()))


def _has_alpha(page: Any) -> bool:
    return len(page.extrasamples) == 1 and page.extrasamples[0] in _ALPHA


def _get_orientation(page: Any) -> int:
    return int(page.tags.valueof("Orientation", 1))


def _apply_orientation(values: np.ndarray, orientation: int) -> np.ndarray:
    """Apply the TIFF Orientation tag. Values 5-8 equal values 1-4 after swapping rows and columns."""
    values = values.swapaxes(0, 1) if orientation in TRANSPOSED_ORIENTATIONS else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


class _Image(NamedTuple):
    """The pixel size of an image, and its `well` and `field` labels if it is part of a plate."""

    labels: dict[str, Any]
    pixel_size: PixelSize | None


def _parse_ome_images(xml: str) -> list[_Image]:
    """Describe each image that has pixels in TIFF pages."""
    root = ElementTree.fromstring(xml)
    plate_positions = {
        reference.get("ID"): {"well": _format_well_name(well), "field": field}
        for well in root.iterfind("{*}Plate/{*}Well")
        for field, reference in enumerate(well.iterfind("{*}WellSample/{*}ImageRef"))
    }
    return [
        _Image(plate_positions.get(image.get("ID"), {}), _parse_pixel_size(pixels))
        for image in root.iterfind("{*}Image")
        for pixels in image.iterfind("{*}Pixels")
        if pixels.find("{*}TiffData") is not None
    ]


def _format_well_name(well: ElementTree.Element) -> str:
    row = int(well.get("Row", 0))
    return f"{'A' * (row // 26)}{chr(ord('A') + row % 26)}{int(well.get('Column', 0)) + 1}"


def _parse_pixel_size(pixels: ElementTree.Element) -> PixelSize | None:
    if not (width := pixels.get("PhysicalSizeX")):
        return None
    unit = pixels.get("PhysicalSizeXUnit", "µm")
    if not (height := pixels.get("PhysicalSizeY")):
        return PixelSize.from_metadata(float(width), float(width), unit)
    converted_height = convert_length(float(height), pixels.get("PhysicalSizeYUnit", "µm"), unit)
    return PixelSize.from_metadata(float(width), converted_height, unit)
