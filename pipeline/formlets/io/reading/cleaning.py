"""Calibrate, validate and repair input shapes, or mark them as failed with a message."""

from dataclasses import replace

import numpy as np
import shapely

from formlets.core.calibration import calibrate_shapes
from formlets.core.errors import FormatError
from formlets.core.labels import compute_merge_order
from formlets.core.shapes import OUTLINE, Shape, Shapes, add_flags
from formlets.core.units import PixelSize, normalise_unit
from formlets.kernels.geometry.repair import (
    UnusableShapeError,
    are_valid_rings,
    drop_repeated_points,
    find_containment_pairs,
    repair_shape,
)

MAX_POINTS = 2_000_000
"""Maximum number of points in one shape."""
MAX_RINGS = 10_000
"""Maximum number of rings in one shape."""


def apply_pixel_size(shapes: Shapes, size: PixelSize) -> Shapes:
    """Convert shapes from pixels to the unit of `size`."""
    if units := {*map(normalise_unit, set(shapes.columns["unit"]))} - {""}:
        raise FormatError(f"is not in pixels but in the unit {min(units)!r}, so it takes no `pixel_size`.")
    return calibrate_shapes(shapes, size)


def clean_shapes(shapes: Shapes, trusted: np.ndarray | bool = False) -> Shapes:
    """Drop repeated points, repair crossings, and order each shape's rings.

    Open curves and landmarks are kept unchanged, after the shape's outlines. Single-ring shapes in the mask
    `trusted` are not repaired.
    """
    is_closed = shapes.roles == OUTLINE
    cleaned = replace(shapes, rings=drop_repeated_points(shapes.rings, is_closed), guessed=None)
    is_valid = (cleaned.ring_counts == 1) & (cleaned.point_counts <= MAX_POINTS)
    to_check = is_valid & is_closed[cleaned.main_rings] & cleaned.usable & ~np.asarray(trusted)
    checked_rings = cleaned.rings if to_check.all() else cleaned.rings.take(cleaned.main_rings[to_check])
    is_valid[to_check] = are_valid_rings(checked_rings)
    cleaned = replace(cleaned, holes=cleaned.holes & ~np.repeat(is_valid, cleaned.ring_counts))
    if (to_repair := ~is_valid & cleaned.usable).any():
        cleaned = _repair_rows(cleaned, to_repair)
    return cleaned if shapes.guessed is None else replace(cleaned, guessed=_find_guessed(shapes, cleaned))


def _repair_rows(shapes: Shapes, to_repair: np.ndarray) -> Shapes:
    table = replace(shapes, labels={})
    repaired = Shapes.of(_repair_or_mark_failed(table[row]) for row in np.flatnonzero(to_repair).tolist())
    merged = Shapes.concat([table[~to_repair], repaired])[compute_merge_order(~to_repair)]
    merged = replace(merged, labels=shapes.labels, left_out=shapes.left_out)
    return replace(merged, has_stated_roles=shapes.has_stated_roles)


def _repair_or_mark_failed(shape: Shape) -> Shape:
    outlines = [index for index, role in enumerate(shape.roles) if role == OUTLINE]
    others = [index for index, role in enumerate(shape.roles) if role != OUTLINE]
    if (points := sum(map(len, shape.rings))) > MAX_POINTS:
        message = f"has {points:,} points; the limit is {MAX_POINTS:,}. Thin it out first."
        return replace(shape, message=message)
    if len(shape.rings) > MAX_RINGS:
        return replace(shape, message=f"has {len(shape.rings):,} rings; the limit is {MAX_RINGS:,}.")
    if not outlines:
        return replace(shape, holes=[False] * len(others))
    try:
        holes = [shape.holes[index] for index in outlines]
        rings, parents, flags = repair_shape([shape.rings[index] for index in outlines], holes)
    except UnusableShapeError as error:
        return replace(shape, message=str(error))
    except shapely.errors.GEOSException as error:
        return replace(shape, message=f"could not be repaired: {error}")
    return replace(
        shape,
        rings=rings + [shape.rings[index] for index in others],
        holes=[parent >= 0 for parent in parents] + [False] * len(others),
        roles=[OUTLINE] * len(rings) + [shape.roles[index] for index in others],
        flags=add_flags(shape.flags, *flags),
    )


def _find_guessed(before: Shapes, after: Shapes) -> np.ndarray:
    """Return the `guessed` mask of `after` by matching coordinates, since cleaning never moves a point."""
    if after.rings is before.rings:
        return before.guessed_mask
    masks = []
    for row in range(len(before)):
        old, new = before[row : row + 1], after[row : row + 1]
        guessed_points = old.rings.xy.view(complex).ravel()[old.guessed_mask]
        masks.append(np.isin(new.rings.xy.view(complex).ravel(), guessed_points))
    return np.concatenate(masks)


def fill_holes(shapes: Shapes) -> Shapes:
    """Drop the holes of clean shapes, and the parts that lay within them."""
    ring_mask = ~shapes.holes
    is_part = ring_mask & (shapes.roles == OUTLINE)
    part_counts = _count_rings(shapes, is_part)
    hole_counts = _count_rings(shapes, shapes.holes)
    for row in np.flatnonzero((part_counts > 1) & (hole_counts > 0) & shapes.usable):
        parts = shapes.main_rings[row] + np.flatnonzero(is_part[slice(*shapes.ring_bounds[row : row + 2])])
        ring_mask[parts[find_containment_pairs(list(shapes.rings.take(parts)))[1]]] = False
    ring_mask[shapes.main_rings] = True
    return _keep_rings(shapes, ring_mask)


def keep_outlines(shapes: Shapes) -> Shapes:
    """Drop curves and landmarks from shapes that have an outline, since a run encodes only outlines."""
    has_outline = np.repeat(shapes.roles[shapes.main_rings] == OUTLINE, shapes.ring_counts)
    is_extra = has_outline & (shapes.roles != OUTLINE)
    if not is_extra.any():
        return shapes
    filtered = _keep_rings(shapes, ~is_extra)
    return filtered.with_left_out({"curves and landmark sets beside an outline": int(is_extra.sum())})


def _count_rings(shapes: Shapes, mask: np.ndarray) -> np.ndarray:
    """Return the number of rings that `mask` selects in each shape."""
    return np.bincount(shapes.ring_owners[mask], minlength=len(shapes))


def _keep_rings(shapes: Shapes, mask: np.ndarray) -> Shapes:
    return shapes.select_rings(np.flatnonzero(mask), _count_rings(shapes, mask))
