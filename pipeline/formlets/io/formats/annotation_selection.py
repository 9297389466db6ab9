"""Select the shapes from the entries of an annotation file."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from formlets.core.options import ReadOptions
from formlets.core.shapes import CURVE, LANDMARKS, OUTLINE, ROLES, Shape, Shapes, add_flags
from formlets.io.images.tracing import is_tightly_cropped

_LEFT_OUT_KEY_BY_ROLE = {CURVE: "open lines", OUTLINE: "outlines", LANDMARKS: "sets of points"}


def select_shapes(
    entries: Iterable[Shape],
    options: ReadOptions,
    left_out: Mapping[str, int] | None = None,
    has_metadata: bool = False,
) -> Shapes:
    """Return the entries that are shapes, counting stray points and lines among outlines as left out.

    If `options.kind` is set, select only that kind. `has_metadata` means that formlets wrote every entry:
    all are selected, and consecutive entries with the same name are merged into one shape.
    """
    shapes = list(entries)
    counts = Counter(left_out or {})
    if has_metadata and not options.kind:
        groups = (list(parts) for _, parts in itertools.groupby(shapes, lambda shape: shape.name))
        return Shapes.of((shape for parts in groups for shape in _restore_exported_shape(parts)), counts)
    selected_roles = _select_roles({_get_role(shape) for shape in shapes if not shape.message}, options.kind)
    selected_shapes = []
    for shape in shapes:
        role = _get_role(shape)
        point_count = sum(map(len, shape.rings))
        if role == LANDMARKS and point_count < 3:
            counts["stray points"] += point_count
        elif role in selected_roles or shape.message:
            selected_shapes.append(shape)
        else:
            counts[_LEFT_OUT_KEY_BY_ROLE[role]] += 1
    return Shapes.of(selected_shapes, counts)


def _get_role(shape: Shape) -> str:
    return shape.roles[0] if shape.roles else OUTLINE


def _select_roles(present_roles: set[str], kind: str | None) -> set[str]:
    """Return the roles to select. If the file lacks `kind`, its other roles are read as that kind."""
    if kind == "outlines":
        return present_roles & {CURVE, OUTLINE} or present_roles
    if kind and ROLES[kind] in present_roles:
        return {ROLES[kind]}
    return {OUTLINE if OUTLINE in present_roles else CURVE, LANDMARKS}


def _restore_exported_shape(parts: list[Shape]) -> list[Shape]:
    """Merge the entries of one shape. A second outline is a user-made copy, so nothing is merged then."""
    return parts if sum(_get_role(part) == OUTLINE for part in parts) > 1 else [join_parts(parts)]


def with_image_size(shape: Shape, width: Any, height: Any) -> Shape:
    """Return `shape` with image size labels, if valid, and the flag "cut" if it runs along the border."""
    if not (str(width).isdecimal() and str(height).isdecimal() and int(width) and int(height)):
        return shape
    size = np.array([int(width), int(height)])
    outlines = [xy for xy, role in itertools.zip_longest(shape.rings, shape.roles) if role in (None, OUTLINE)]
    xy = np.concatenate([np.empty((0, 2)), *outlines])
    # Annotation tools clamp points to the border or to the last pixel before it.
    points_by_side = np.count_nonzero(np.c_[xy <= 0.5, xy >= size - 1], axis=0)
    is_cut = points_by_side.max() >= 2 and not is_tightly_cropped(xy, size)
    labels = {**shape.labels, "image_width": int(width), "image_height": int(height)}
    return replace(shape, labels=labels, flags=add_flags(shape.flags, "cut" * bool(is_cut)))


def join_parts(parts: list[Shape]) -> Shape:
    """Merge `parts` into one shape with the name and labels of the first."""
    return replace(
        parts[0],
        rings=[ring for part in parts for ring in part.rings],
        holes=[hole for part in parts for hole in part.holes or [False] * len(part.rings)],
        roles=[role for part in parts for role in part.roles or [OUTLINE] * len(part.rings)],
        flags=add_flags(",".join(part.flags for part in parts)),
        message=next((part.message for part in parts if part.message), ""),
    )
