"""Shapes as SVG paths."""

from collections.abc import Sequence

import numpy as np

from formlets.core.shapes import LANDMARKS, Shape
from formlets.figures.drawing import simplify_ring
from formlets.kernels.geometry.self_intersections import is_simple, mask_distinct_vertices

_SIDE = 1000
_MARGIN = 20
_MAX_RINGS = 20
_TOLERANCE = 1.5
_MAX_DECIMALS = 8


def build_svg_paths(shapes: Sequence[Shape]) -> list[str]:
    """Return upright paths that all fit one box of 1000 by 1000, at one scale."""
    points = np.concatenate([ring for shape in shapes for ring in shape.rings])
    low = np.nanmin(points, axis=0)
    high = np.nanmax(points, axis=0)
    scale = (_SIDE - 2 * _MARGIN) / ((high - low).max() or 1)
    paths = []
    for shape in shapes:
        scales = scale * np.array([1, 1 if shape.y_down else -1])
        rings = ((ring - (low + high) / 2) * scales + _SIDE / 2 for ring in shape.rings[:_MAX_RINGS])
        parts = (
            _format_landmark_path(xy) if role == LANDMARKS else _format_outline_path(xy)
            for xy, role in zip(rings, shape.roles, strict=False)
            if len(xy) > 2
        )
        paths.append("".join(parts))
    return paths


def _format_landmark_path(landmarks: np.ndarray) -> str:
    return "".join(f"M{x - 12:.0f},{y:.0f}h24m-12,-12v24" for x, y in landmarks.tolist())


def _format_outline_path(xy: np.ndarray) -> str:
    """Simplify and round a ring, with enough decimals that a simple ring does not self-intersect."""
    simplified = simplify_ring(xy, _TOLERANCE)
    rounded = simplified.round()
    if not is_simple(rounded[mask_distinct_vertices(rounded)]) and is_simple(xy):
        versions = (ring.round(n) for ring in (simplified, xy) for n in range(1, _MAX_DECIMALS + 1))
        rounded = next((ring for ring in versions if is_simple(ring[mask_distinct_vertices(ring)])), xy)
    return "M" + " ".join(f"{x:.12g},{y:.12g}" for x, y in rounded.tolist()) + "Z"
