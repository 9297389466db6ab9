"""Write shapes as a PNG mask or label image."""

import itertools
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from formlets.core.calibration import get_pixel_size
from formlets.core.errors import FormatError
from formlets.core.shapes import OUTLINE
from formlets.core.spool import Spool
from formlets.io.formats.export_signature import ExportSettings
from formlets.io.formats.metadata import METADATA_KEY, build_shape_metadata
from formlets.io.images.planes import check_pixel_count
from formlets.kernels.geometry.contours import rasterise_rings, trace_contours
from formlets.kernels.geometry.rings import Rings

_DEFAULT_IMAGE_SIZE = 512
_MARGIN = 4
_SUBPIXELS = 8
_MAX_METADATA_BYTES = 1 << 24


def write_shapes(spool: Spool, path: Path, export: ExportSettings) -> None:
    """Write one shape as a white mask on black, or several as a label image."""
    if spool.roles != {OUTLINE}:
        raise FormatError("cannot hold open curves or landmarks. Write .svg or .csv instead.")
    remedy = f"To write one file per shape, pass a directory as the output, as in {path.stem}/."
    if len(spool.y_down) > 1 or spool.shape_count > 65535:
        raise FormatError(f"cannot hold over 65,535 shapes, or shapes with both directions of y. {remedy}")
    scale, origin, size, is_native = _plan_canvas(spool, export)
    check_pixel_count(size[1], size[0], "Pass `image_size`.")
    labels = np.zeros(size[::-1], np.uint16 if spool.shape_count > 1 else np.uint8)
    metadata_list = []
    for shape in spool.iter_shapes():
        window, rings = _crop_rings([(ring - origin) * scale for ring in shape.rings], size)
        mask = rasterise_rings(rings, labels[window].shape)
        if not mask.any():
            raise FormatError(f"has no pixel inside {shape.name!r}. Pass a larger `image_size`.")
        if sum(not is_hole for is_hole in shape.holes) == 1:
            # Tracing uses 8-connectivity, so the source image's diagonal contacts must round-trip unchanged.
            mask = _connect_components(mask, rings[0], is_8_connected=is_native)
        unoccupied = mask & (labels[window] == 0)
        # Adjacent shapes that were encoded separately overlap slightly along their common edge.
        if np.count_nonzero(unoccupied) < 0.75 * np.count_nonzero(mask):
            raise FormatError(f"cannot hold {shape.name!r}, which overlaps another shape. {remedy}")
        metadata_list.append(build_shape_metadata(shape))
        if export.render_settings.antialias:
            labels[window] = _compute_coverage(rings, mask)
        else:
            label = len(metadata_list) if spool.shape_count > 1 else 255
            labels[window] += unoccupied * labels.dtype.type(label)
    info = PngImagePlugin.PngInfo()
    info.add_text("Software", export.signature)
    metadata = {"size": size, "scale": scale.tolist(), "origin": origin.tolist(), "shapes": metadata_list}
    text = json.dumps(metadata)
    if len(text) < _MAX_METADATA_BYTES:
        info.add_text(METADATA_KEY, text)
    Image.fromarray(labels).save(path, "PNG", pnginfo=info, compress_type=zlib.Z_RLE)


def _plan_canvas(spool: Spool, export: ExportSettings) -> tuple[np.ndarray, np.ndarray, tuple, bool]:
    """Return the scale (pixels per unit in x and y), origin, (width, height) and `is_native`.

    `is_native` means that the pixel grid is that of the image from which the shapes were traced.
    """
    low = spool.low
    high = spool.high
    [y_down] = spool.y_down
    extent = max((high - low).max(), export.extent)
    pixel = get_pixel_size(next(iter(spool))[0])
    if export.render_settings.image_size is None and y_down and spool.units == {pixel.unit if pixel else ""}:
        scale = 1 / np.array(pixel[:2] if pixel else (1.0, 1.0))
        if (low * scale).min() > -_MARGIN and ((high - low) * scale).max() >= _MARGIN:
            corner = np.floor(low * scale) - _MARGIN if export.is_one_of_set else np.zeros(2)
            width, height = (np.ceil(high * scale - corner) + _MARGIN).astype(int).tolist()
            return scale, corner / scale, (width, height), True
    side = export.render_settings.image_size or _DEFAULT_IMAGE_SIZE
    scale = (side - 2 * _MARGIN) / extent * np.array([1, 1 if y_down else -1])
    return scale, (low + high) / 2 - side / 2 / scale, (side, side), False


def _crop_rings(rings: list[np.ndarray], size: tuple[int, int]) -> tuple[Any, list[np.ndarray]]:
    """Return the window of an image of `size` that contains `rings`, and the rings relative to its corner."""
    points = np.concatenate(rings)
    corners = [np.floor(points.min(axis=0)), np.ceil(points.max(axis=0))]
    (left, top), (right, bottom) = np.clip(corners, 0, size).astype(int)
    return np.s_[top:bottom, left:right], [ring - (left, top) for ring in rings]


def _connect_components(mask: np.ndarray, outline: np.ndarray, is_8_connected: bool) -> np.ndarray:
    """Reconnect `mask` by adding pixels along `outline` where a thin part misses all pixel centres."""
    if _is_trivially_connected(mask):
        return mask
    from scipy import ndimage

    structure = ndimage.generate_binary_structure(2, 1 + is_8_connected)
    components, count = ndimage.label(mask, structure)
    if count == 1:
        return mask
    ring = Rings.from_arrays([outline])
    points = ring.resample(int(3 * ring.compute_lengths()[0]) + 3)[0]
    columns, rows = np.clip(points.astype(int), 0, np.subtract(mask.shape[::-1], 1)).T
    is_on_outline = np.zeros_like(mask)
    is_on_outline[rows, columns] = is_on_outline[np.roll(rows, 1), columns] = True
    is_detached = mask & (components != np.bincount(components[mask]).argmax())
    distances = ndimage.distance_transform_edt(~is_detached)
    radius = 1.0
    while count > 1 and radius < 2 * sum(mask.shape):
        joined = mask | (is_on_outline & (distances <= radius))
        count = ndimage.label(joined, structure)[1]
        radius *= 1.5
    return np.asarray(joined)


def _compute_coverage(rings: list[np.ndarray], mask: np.ndarray) -> np.ndarray:
    """Return the fraction of each pixel of `mask` that `rings` cover, scaled to 0-255."""
    shifts = (np.arange(_SUBPIXELS) + 0.5) / _SUBPIXELS - 0.5
    counts = np.zeros(mask.shape, np.uint16)
    for shift in itertools.product(shifts, shifts):
        counts += rasterise_rings([ring - shift for ring in rings], mask.shape)
    # Keep thin parts visible even if they cover no subpixel sample.
    return np.maximum((255 * counts + _SUBPIXELS**2 // 2) // _SUBPIXELS**2, mask)


def _is_trivially_connected(mask: np.ndarray) -> bool:
    """Return whether `mask` has one contour and no diagonal-only contacts: a fast connectivity test."""
    changes_across = mask[:, 1:] != mask[:, :-1]
    changes_down = mask[1:, 1:] != mask[:-1, 1:]
    is_chequered = changes_across[1:] & changes_across[:-1] & changes_down
    return not is_chequered.any() and len(trace_contours(mask).areas) == 1
