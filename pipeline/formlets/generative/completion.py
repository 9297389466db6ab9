"""Complete the hidden segments of outlines."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.interpolate import CubicSpline

from formlets.core.shapes import CURVE, IN_BINARY_MASK, OUTLINE, Shape, Shapes, add_flags, add_guessed_label
from formlets.generative.fragments import OUTLINE_POINTS, Fragments, join_with_gaps
from formlets.generative.occlusion import JOINED, OccludedRegion, Occlusion
from formlets.generative.prior import Prior
from formlets.io.reading.cleaning import clean_shapes
from formlets.kernels.geometry.repair import MISSING_COORDINATE, UnusableShapeError
from formlets.kernels.geometry.rings import as_xy
from formlets.kernels.geometry.self_intersections import (
    find_self_intersections,
    is_simple,
    mask_distinct_vertices,
    remove_self_intersections,
)

_SPREAD_SAMPLE_COUNT = 16
_BRIDGE_DENSITY = 3


@dataclass(frozen=True)
class Completion:
    """Reading step from fragments to cleaned outlines, whose mask `guessed` marks the filled-in points.

    With `placeholders`, it prepares the paper's experiment, which needs only each point's position on the
    outline.
    """

    prior: Prior | None = None
    samples: int = 0
    placeholders: bool = False
    occlusion: Occlusion | None = None

    @property
    def identity(self) -> str:
        occluders = [self.occlusion.digest] if self.occlusion else []
        return json.dumps(["complete", self.prior and self.prior.digest, self.samples, *occluders])

    def __call__(self, shapes: Shapes) -> Shapes:
        with_gaps = self._prepare_rings(shapes)
        completions = [list(self._complete_shape(shape, occluded)) for _, shape, occluded in with_gaps]
        originals = np.repeat(np.array([row for row, _, _ in with_gaps], int), [*map(len, completions)])
        result = Shapes.of(itertools.chain.from_iterable(completions), shapes.left_out)
        # Index the labels as columns, which preserves their dtypes.
        labels = {name: values[originals] for name, values in shapes.labels.items() if name != IN_BINARY_MASK}
        result = replace(result, labels=labels | result.labels)
        result = result.with_left_out({JOINED: len(shapes) - len(with_gaps)})
        # The paper's experiment needs its points unchanged, even if the spline through them self-intersects.
        return add_guessed_label(clean_shapes(result, trusted=result.has_flag("placeholders")))

    def _prepare_rings(self, shapes: Shapes) -> list[tuple[int, Shape, OccludedRegion | None]]:
        """Return (row, shape, occluded region) tuples. Shapes are closed rings with gaps and no labels."""
        closed = [_as_ring_with_gaps(shape) for shape in replace(shapes, labels={})]
        if self.occlusion is None:
            return [(row, shape, None) for row, shape in enumerate(closed)]
        visible_shapes = self.occlusion.remove_occluded(Shapes.of(closed).with_labels(shapes.labels))
        return [(row, replace(shape, labels={}), occluded) for row, shape, occluded in visible_shapes]

    def _complete_shape(self, shape: Shape, occluded: OccludedRegion | None) -> Iterator[Shape]:
        """Yield the best completion, and then the samples."""
        outlines = (index for index, role in enumerate(shape.roles) if role == OUTLINE)
        with_gaps = [index for index in outlines if not np.isfinite(shape.rings[index]).all()]
        if with_gaps and self.placeholders and len(shape.rings) > 1:
            shape = replace(shape, message="has holes or parts, which the paper's methods cannot complete.")
        if shape.message or not with_gaps:
            yield shape
            return
        try:
            fills = [self._fill_ring(shape, index, occluded) for index in with_gaps]
        except UnusableShapeError as error:
            yield replace(shape, message=str(error))
            return
        for number in range(1 + self.samples):
            rings = list(shape.rings)
            guessed = [np.zeros(len(ring), bool) for ring in rings]
            for index, (versions, _) in zip(with_gaps, fills, strict=True):
                rings[index], guessed_points = versions[min(number, len(versions) - 1)]
                guessed[index] = np.isin(rings[index] @ [1, 1j], guessed_points)
            suffix = f"~{number}" if number else ""
            yield replace(
                shape,
                name=shape.name + suffix,
                id=shape.id + suffix,
                rings=rings,
                guessed=guessed,
                labels={"spread": fills[0][1]} if self.prior else {},
                flags=add_flags(shape.flags, "completed", "placeholders" * self.placeholders),
            )

    def _fill_ring(
        self, shape: Shape, ring: int, occluded: OccludedRegion | None
    ) -> tuple[list[tuple[np.ndarray, np.ndarray]], float]:
        """Return versions of one ring with their filled-in points, best first, and their spread."""
        xy = shape.rings[ring]
        try:
            fragments = Fragments.from_ring(xy)
        except UnusableShapeError:
            if not ring or occluded is None:
                raise
            # Too little of this hole or secondary part is visible to extrapolate, so close it with chords.
            return [(xy[np.isfinite(xy).all(axis=1)], np.empty(0))], 0
        if self.placeholders:
            positions = fragments.perimeter / OUTLINE_POINTS * np.arange(OUTLINE_POINTS)
            z = fragments.fit_spline()(positions)
            return [(as_xy(z), z[fragments.are_hidden(positions)])], 0
        # The prior models main outlines only, not holes or secondary parts.
        prior = None if ring else self.prior
        bridges = _predict_bridges(prior, fragments, self.samples) if prior else _fit_bridges(fragments)
        if occluded is not None:
            bridges = [occluded.clamp_bridges(predictions) for predictions in bridges]
        spread = np.sqrt(np.mean(np.concatenate([predictions.var(axis=0) for predictions in bridges])))
        versions = [
            _join_with_bridges(fragments.segments, [predictions[number] for predictions in bridges])
            for number in range(1 + self.samples if prior else 1)
        ]
        return versions, float(spread)


def _as_ring_with_gaps(shape: Shape) -> Shape:
    """Join a shape's open curves into one ring, and clear a missing-coordinate error caused by its gaps."""
    if shape.message.startswith(MISSING_COORDINATE):
        shape = replace(shape, message="")
    if shape.roles[0] != CURVE or shape.message:
        return shape
    curves = [xy for xy, role in zip(shape.rings, shape.roles, strict=True) if role == CURVE and len(xy)]
    return replace(shape, rings=[_join_nearest_curves(curves)], holes=[False], roles=[OUTLINE], guessed=())


def _join_nearest_curves(curves: list[np.ndarray]) -> np.ndarray:
    """Return open curves as one ring, each followed by the one whose end is nearest."""
    # A curve whose ends are hidden points has its gap already.
    if len(curves) == 1 and np.isnan(curves[0][[0, -1]]).any():
        return curves[0]
    chain = list[np.ndarray]()
    while curves:
        ends = np.array([(xy[0], xy[-1]) for xy in curves])
        nearest = int(np.argmin(((ends - chain[-1][-1]) ** 2).sum(axis=2))) if chain else 0
        chain.append(curves.pop(nearest // 2)[:: -1 if nearest % 2 else 1])
    return join_with_gaps(chain)


def _count_bridge_points(fragments: Fragments, gap: int) -> int:
    step_count = round(_BRIDGE_DENSITY * OUTLINE_POINTS * fragments.gap_lengths[gap] / fragments.perimeter)
    return max(step_count, 2) + 1


def _fit_bridges(fragments: Fragments) -> list[np.ndarray]:
    """Return one row of points for each gap, from end to end, on a spline through the segments."""
    spline = fragments.fit_spline()
    return [
        spline(np.linspace(start, end, _count_bridge_points(fragments, gap)))[None]
        for gap, (start, end) in enumerate(fragments.gaps)
    ]


def _predict_bridges(prior: Prior, fragments: Fragments, samples: int) -> list[np.ndarray]:
    """Return rows of points for each gap: the best prediction, then plausible alternatives."""
    # The prior includes mirror images, so a clockwise outline can be completed through its mirror image.
    is_clockwise = fragments.signed_area < 0
    fragments = prior.with_likely_lengths(fragments.mirror() if is_clockwise else fragments)
    bridges = []
    for gap in range(len(fragments.segments)):
        predictions = prior.predict_gap(fragments, gap, max(samples, _SPREAD_SAMPLE_COUNT))
        spline = CubicSpline(np.linspace(0, 1, predictions.shape[1]), predictions, axis=1)
        points = spline(np.linspace(0, 1, _count_bridge_points(fragments, gap)))
        bridges.append(points.conj() if is_clockwise else points)
    return bridges


def _join_with_bridges(
    segments: list[np.ndarray], bridges: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the complete ring and its filled-in points.

    A bridge that crosses the outline is flattened towards its chord. If that fails, the ring is untangled.
    """
    pairs = list(zip(segments, bridges, strict=True))
    is_guessed = np.concatenate([np.arange(len(z) + len(bridge) - 2) >= len(z) for z, bridge in pairs])
    rings = []
    for fraction in (1, 0.8, 0.6, 0.4):
        parts = []
        for segment, bridge in pairs:
            chord = np.linspace(bridge[0], bridge[-1], len(bridge))
            parts += [segment, (fraction * bridge + (1 - fraction) * chord)[1:-1]]
        ring = as_xy(np.concatenate(parts))
        rings.append(ring)
        # Where the visible outline touches itself, cleaning will repair it.
        if is_simple(ring) or not (
            mask_distinct_vertices(ring).all()
            and (is_guessed | np.roll(is_guessed, -1))[find_self_intersections(ring)].any()
        ):
            return ring, ring[is_guessed] @ [1, 1j]
    return remove_self_intersections(rings[0]), rings[0][is_guessed] @ [1, 1j]
