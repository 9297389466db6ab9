"""Draw the detected outlines over their source images, for visual inspection."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from formlets.core.calibration import get_pixel_size
from formlets.core.errors import FormatError, FormletsError
from formlets.core.labels import format_label_value
from formlets.core.names import FileNameAllocator
from formlets.core.options import ReadOptions
from formlets.core.paths import strip_suffix
from formlets.core.shapes import Shapes
from formlets.io.formats.export_signature import Signature, read_signature
from formlets.io.images.planes import MAX_PIXELS, Plane
from formlets.io.images.stacks import select_planes
from formlets.io.reading.discovery import Source
from formlets.storage.atomic import write_file_atomically

_MAX_SIDE = 2048
_MIN_SIDE = 512
_OUTLINE_COLOUR = "#00e0ff"
_CUT_OUTLINE_COLOUR = "#ff9000"


def write_previews(shapes: Shapes, sources: Iterable[Source], options: ReadOptions, directory: Path) -> None:
    """Write a PNG file for each image plane, including planes without outlines."""
    rows_by_source = defaultdict(list)
    for row in np.flatnonzero(shapes.usable).tolist():
        rows_by_source[shapes.columns["source"][row]].append(row)
    allocate_stem = FileNameAllocator()
    for source in sources:
        # An unreadable file is already reported as a failure.
        with contextlib.suppress(FormatError), source.open_image(options) as file:
            source_shapes = shapes[rows_by_source[source.location]]
            for plane in select_planes(file, options):
                is_in_plane = np.ones(len(source_shapes), bool)
                for label, value in plane.labels:
                    shape_values = source_shapes.label(label).tolist()
                    is_in_plane &= [format_label_value(other) == str(value) for other in shape_values]
                stem = allocate_stem("/".join(filter(None, [strip_suffix(source.relative_path), plane.name])))
                origin = (0, 0) if options.explicit_pixel_size else plane.origin
                image, zoom = _render_background(file, plane)
                _draw_outlines(image, zoom, source_shapes[is_in_plane], origin)
                _save_preview(image, directory / f"{stem}.png")


def _render_background(file: Any, plane: Plane) -> tuple[Image.Image, float]:
    """Return `plane` as an RGB image whose longer side is within the preview limits, and the zoom factor."""
    step = 1
    if plane.pixels > MAX_PIXELS and hasattr(file, "get_array"):
        array, index = file.get_array(plane)
        step = max(array.shape) // _MAX_SIDE
        values = array.read_window(index, slice(None, None, step), slice(None, None, step))
    else:
        values = file.load(plane).values
    if values.dtype != np.uint8 or values.max() < 128:
        values = np.nan_to_num(values.astype(np.float32))
        values = (255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)
    image = Image.fromarray(values).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "grey"), image).convert("RGB")
    zoom = np.clip(max(image.size), _MIN_SIDE, _MAX_SIDE) / max(image.size)
    size = max(round(image.width * zoom), 1), max(round(image.height * zoom), 1)
    return image.resize(size, Image.Resampling.NEAREST if zoom > 1 else Image.Resampling.BOX), zoom / step


def _draw_outlines(image: Image.Image, zoom: float, shapes: Shapes, origin: tuple[float, float]) -> None:
    canvas = ImageDraw.Draw(image)
    font = ImageFont.load_default(int(np.clip(max(image.size) / 12 / np.sqrt(len(shapes) + 4), 10, 40)))
    captions = []
    for shape in shapes:
        size = get_pixel_size(shape)
        rings = [(ring - origin) * zoom / (size[:2] if size else 1) for ring in shape.rings]
        colour = _CUT_OUTLINE_COLOUR if "cut" in shape.flags else _OUTLINE_COLOUR
        for ring in rings:
            canvas.line(np.vstack([ring, ring[:1]]).ravel().tolist(), colour, 2)
        captions.append(((rings[0].min(axis=0) + rings[0].max(axis=0)) / 2, " ".join(shape.id.split())))
    for centre, text in captions:
        canvas.text(centre.tolist(), text, "white", font, "mm", stroke_width=2, stroke_fill="black")


def _save_preview(image: Image.Image, path: Path) -> None:
    if path.exists() and read_signature(path) != Signature.PREVIEW:
        raise FormletsError(f"{path} exists, and is not a preview. Choose another directory for `preview`.")
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", Signature.PREVIEW)
    with write_file_atomically(path) as temporary_path:
        image.save(temporary_path, "PNG", pnginfo=metadata, compress_level=1)
