"""Group a table of open curves into outlines with gaps, and record each curve's assignment."""

import itertools
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from formlets.core.errors import FormletsError
from formlets.core.shapes import CURVE, OUTLINE, Shape, Shapes
from formlets.generative.contour_grouping import MAX_CURVES, group_curves
from formlets.generative.fragments import join_with_gaps
from formlets.generative.prior import Prior
from formlets.io.reading.selection import iter_image_keys
from formlets.kernels.geometry.repair import MAX_COORDINATE

CLUTTER = "curves that belong to no outline"


class CurveGrouping(NamedTuple):
    """Outlines with gaps; a row for each curve; and each curve's `outline`, `order` and `reversed`."""

    outlines: Shapes
    curves: Shapes
    assignments: dict[str, np.ndarray]


def group_table(shapes: Shapes, prior: Prior | None) -> CurveGrouping:
    """Group the curves of each image. Closed and failed shapes are returned unchanged."""
    is_open = shapes.usable & (shapes.roles[shapes.main_rings] == CURVE)
    curves = _split_into_curves(shapes[is_open])
    if not curves.usable.any():
        raise FormletsError('The input has no open curves. To read outlines as open, pass `kind="curves"`.')
    names = np.full(len(curves), "", object)
    orders = np.full(len(curves), np.nan)
    is_reversed = np.zeros(len(curves), bool)
    outlines: list[Shape] = []
    taken_names = {*shapes[~is_open].names}
    free_names = (name for number in itertools.count(1) if (name := f"outline{number}") not in taken_names)
    for rows in _group_rows_by_scene(curves):
        for indices, reversals in group_curves([curves.rings[row] @ [1, 1j] for row in rows], prior):
            member_rows = [rows[index] for index in indices]
            name = next(free_names)
            names[member_rows] = name
            orders[member_rows] = np.arange(1, len(member_rows) + 1)
            is_reversed[member_rows] = reversals
            outlines.append(_build_outline(name, list(curves[member_rows]), reversals))
    clutter = int((curves.usable & (names == "")).sum())
    table = Shapes.concat([Shapes.of(outlines), shapes[~is_open], curves[~curves.usable]])
    table = table.with_left_out(shapes.left_out).with_left_out({CLUTTER: clutter})
    return CurveGrouping(table, curves, {"outline": names, "order": orders, "reversed": is_reversed})


def _split_into_curves(shapes: Shapes) -> Shapes:
    """Split shapes that have several curves, or gaps in one, into rows named name#1, name#2 and so on."""
    rows = []
    originals = []
    for row, shape in enumerate(replace(shapes, labels={})):
        curves = [ring for ring, role in zip(shape.rings, shape.roles, strict=True) if role == CURVE]
        runs = [run for curve in curves for run in _split_visible_runs(curve)] or [np.empty((0, 2))]
        for number, run in enumerate(runs, 1):
            name = f"{shape.name}#{number}" if len(runs) > 1 else shape.name
            message = "" if len(run) else "has fewer than 2 distinct points."
            rows.append(replace(shape, name=name, rings=[run], holes=[False], roles=[CURVE], message=message))
            originals.append(row)
    return Shapes.of(rows).with_labels({name: values[originals] for name, values in shapes.labels.items()})


def _split_visible_runs(curve: np.ndarray) -> list[np.ndarray]:
    is_visible = (np.abs(curve) <= MAX_COORDINATE).all(axis=1)
    bounds = np.flatnonzero(np.diff(is_visible, prepend=False, append=False)).reshape(-1, 2)
    return [curve[start:stop] for start, stop in bounds if np.ptp(curve[start:stop], axis=0).any()]


def _group_rows_by_scene(curves: Shapes) -> list[list[int]]:
    """Return the rows of each scene (image). If every file has one curve, the files form a single scene."""
    has_file_per_curve = len(set(curves.columns["source"])) == len(curves)
    scenes = defaultdict(list)
    for row, (source, *position) in enumerate(iter_image_keys(curves)):
        if curves.columns["message"][row] == "":
            scenes["" if has_file_per_curve else source, *position].append(row)
    for (source, *_), rows in scenes.items():
        if len(rows) > MAX_CURVES:
            raise FormletsError(
                f"{source or 'The input'} has {len(rows):,} curves in one image; "
                f"the limit is {MAX_CURVES:,}. Distinguish its images with the label 'image'."
            )
    return list(scenes.values())


def _build_outline(name: str, curves: list[Shape], is_reversed: np.ndarray) -> Shape:
    """Join `curves` into an outline with gaps, keeping the labels that are equal in all of them."""
    first = curves[0]
    steps = np.where(is_reversed, -1, 1)
    ring = join_with_gaps([curve.rings[0][::step] for curve, step in zip(curves, steps, strict=True)])
    labels = {
        label: value
        for label, value in first.labels.items()
        if all(curve.labels[label] == value for curve in curves)
    }
    labels["curves"] = ", ".join(curve.name for curve in curves)
    return replace(first, name=name, id=name, rings=[ring], roles=[OUTLINE], labels=labels)
