"""Warp each specimen's image into the mean shape."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import xarray
from scipy import ndimage

from formlets.alignment.warping.mean_warper import MeanWarper, get_flipped_mask
from formlets.alignment.warping.warps import sample_image
from formlets.core.dataset import read_columns
from formlets.core.errors import FormatError, FormletsError
from formlets.engine.executor import Executor
from formlets.io.formats.limits import MAX_UNPACKED_BYTES
from formlets.io.image_lookup import (
    ImageFileIndex,
    RegisteredImage,
    load_bands,
    make_plane_key,
    register_to_shape,
)

_MAX_OUTSIDE_FRACTION = 0.05
"""Maximum fraction of a shape that may lie outside its image."""


def _build_grid(outline: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the x of each column and the y of each row, top first, of a pixel grid that covers `outline`."""
    low = outline.min(axis=0)
    high = outline.max(axis=0)
    step = (high - low).max() / side
    counts = np.maximum(np.ceil((high - low) / step - 1e-6), 1)
    centre = (low + high) / 2
    x, y = (step * (np.arange(n) - (n - 1) / 2) for n in counts)
    return centre[0] + x, centre[1] + y[::-1]


def warp_textures(
    matched: xarray.Dataset,
    warper: MeanWarper,
    image_index: ImageFileIndex,
    side: int,
    y_axis: str | None,
    executor: Executor,
) -> xarray.Dataset:
    """Return each matched shape's `texture` on a grid over the mean shape, and the `mean` texture."""
    x, y = _build_grid(warper.outline, side)
    grid = np.stack(np.meshgrid(x, y), axis=-1)
    inside = shapely.contains_xy(shapely.polygons(warper.outline), grid[..., 0], grid[..., 1])
    shapes = read_columns(matched)
    points = matched["points"].values
    flipped = get_flipped_mask(matched).values
    messages = shapes.columns["message"].copy()
    rows_by_image = defaultdict(list)
    for row in np.flatnonzero(shapes.usable).tolist():
        try:
            rows_by_image[image_index.find(shapes[row]), make_plane_key(shapes[row])].append(row)
        except FormatError as error:
            messages[row] = error.message

    def warp_image(image: tuple[Path, Any], rows: Sequence[int]) -> dict[int, np.ndarray | str]:
        """Return the texture values inside the mean, or an error message, for each shape of one image."""
        path, plane_key = image
        try:
            pixels = load_bands(path, plane_key)
        except FormatError as error:
            return dict.fromkeys(rows, f"has the image {path}, which {error.message}")
        results: dict[int, np.ndarray | str] = {}
        for row in rows:
            try:
                xy = warper.warp_onto(points[row], flipped[row])(grid[inside])
                results[row] = _sample_texture(register_to_shape(pixels, shapes[row], y_axis), xy, side)
            except FormatError as error:
                results[row] = error.message
        return results

    textures = np.empty((0, 0, 0, 0), np.float32)
    executor.progress.start_stage("Warping", "shapes", sum(map(len, rows_by_image.values())))
    image_results = executor.map(warp_image, rows_by_image, rows_by_image.values())
    for results in executor.progress.iter_with_progress(image_results, len):
        for row, values in results.items():
            if isinstance(values, str):
                messages[row] = values
                continue
            texture_shape = (len(shapes), *inside.shape, values.shape[1])
            textures = _ensure_band_count(textures, texture_shape, shapes.names[row])
            textures[row, inside] = values
    if not textures.size:
        raise FormletsError(f"No shape has a texture. {shapes.names[0]!r} {messages[0]}")

    has_texture = messages == ""
    mean = textures.mean(axis=0, dtype=float, where=has_texture[:, None, None, None])
    result = matched[["message"]].drop_vars(["mirrored", "fits_mirrored"])
    return result.assign(
        message=("shape", messages),
        texture=(("shape", "row", "column", "band"), textures),
        mean=(("row", "column", "band"), mean),
        inside=(("row", "column"), inside),
    ).assign_coords(row=y, column=x)


def _ensure_band_count(textures: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Return `textures` with enough bands for `shape`. Greyscale fills all 3 bands if others are RGB."""
    bands = textures.shape[3]
    if shape[3] == bands or (shape[3], bands) == (1, 3):
        return textures
    if bands and (shape[3], bands) != (3, 1):
        raise FormletsError(f"The image of {name!r} has {shape[3]} bands, but earlier ones have {bands}.")
    if 4 * np.prod(shape) > MAX_UNPACKED_BYTES:
        raise FormletsError(
            f"The textures would take {4 * np.prod(shape) / 2**30:,.1f} GiB; "
            f"the limit is {MAX_UNPACKED_BYTES >> 30} GiB. Pass a lower `image_size`, or fewer shapes."
        )
    return np.repeat(textures, 3, axis=3) if bands else np.full(shape, np.nan, np.float32)


def _sample_texture(image: RegisteredImage, xy: np.ndarray, side: int) -> np.ndarray:
    """Return the image's values at `xy`, box-filtered over the spacing of those points."""
    xy = image.to_pixels(xy)
    size = np.array(image.pixels.shape[1::-1])
    if ((xy < 0) | (xy > size)).any(axis=1).mean() > _MAX_OUTSIDE_FRACTION:
        raise FormatError(f"does not lie within its image, which has {size[0]} × {size[1]} pixels.")
    pixels_per_point = np.ptp(xy, axis=0).max() / side
    margin = pixels_per_point + 2
    left, top = np.maximum(xy.min(axis=0) - margin, 0).astype(int)
    right, bottom = (xy.max(axis=0) + margin).astype(int)
    window = image.pixels[top:bottom, left:right].astype(np.float32)
    if (width := 2 * int(pixels_per_point / 2) + 1) > 1:
        window = ndimage.uniform_filter(window, (width, width, 1), mode="nearest")
    return sample_image(window, xy - [left, top])
