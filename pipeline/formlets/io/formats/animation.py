"""Write shapes as the frames of an animated GIF."""

from pathlib import Path

import numpy as np
from PIL import Image

from formlets.core.shapes import Shapes
from formlets.kernels.geometry.contours import rasterise_rings
from formlets.storage.atomic import write_file_atomically

_OVERSAMPLING = 2
_FRAME_MILLISECONDS = 60


def write_animation(shapes: Shapes, path: Path, side: int) -> None:
    """Write a `side` x `side` GIF with one black shape per frame, played forwards and then backwards."""
    low = shapes.rings.xy.min(axis=0)
    high = shapes.rings.xy.max(axis=0)
    canvas_side = _OVERSAMPLING * side
    y_sign = 1 if shapes.columns["y_down"][0] else -1
    scale = 0.92 * _OVERSAMPLING * side / (high - low).max() * np.array([1, y_sign])
    frames = []
    for shape in shapes:
        rings = [(ring - (low + high) / 2) * scale + canvas_side / 2 for ring in shape.rings]
        mask = rasterise_rings(rings, (canvas_side, canvas_side))
        frames.append(Image.fromarray(np.uint8(255) * ~mask).reduce(_OVERSAMPLING))
    first, *rest = frames + frames[-2:0:-1]
    with write_file_atomically(path) as temporary_path:
        first.save(
            temporary_path, "GIF", save_all=True, append_images=rest, duration=_FRAME_MILLISECONDS, loop=0
        )
