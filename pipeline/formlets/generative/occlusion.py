"""Remove the outline segments that an occluder caused, and join the pieces of an object that it split."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import shapely
from scipy import sparse, spatial

from formlets.core.calibration import get_pixel_size
from formlets.core.errors import FormletsError
from formlets.core.shapes import IN_BINARY_MASK, OUTLINE, Shape, Shapes, add_flags
from formlets.core.units import normalise_unit
from formlets.generative.fragments import (
    compute_bending,
    compute_end_direction,
    join_with_gaps,
    resample_curve,
)
from formlets.io.reading.file_pairing import ImagePairing, group_outlines_by_image
from formlets.kernels.geometry.repair import MAX_COORDINATE
from formlets.kernels.geometry.rings import as_xy, compute_signed_area

JOINED = "pieces that were joined to a larger one"
_CONTACT_PIXELS = 1.5
_MIN_PIXELS = 4
_CONTACT_FRACTION = 0.005
"""A vector outline touches an occluder if it comes within this fraction of the outline's width."""
_MIN_POINTS = 3
_CANDIDATE_LINKS = 12
_RELINKING_COST = 0.2
_MIN_CORNER_ANGLE = 0.6
"""An outline that turns by less than this (radians) where it meets a neighbour is in front of it."""


class OccludedRegion(NamedTuple):
    """The region in which an outline is hidden: the occluder dilated by `margin`."""

    region: shapely.Geometry
    margin: float

    @classmethod
    def from_occluder(cls, occluder: shapely.Geometry, margin: float) -> OccludedRegion:
        region = occluder.buffer(margin, quad_segs=2)
        shapely.prepare(region)
        return cls(region, margin)

    def clamp_bridges(self, bridges: np.ndarray) -> np.ndarray:
        """Project rows of complex points into the region, if it caused the gap that they span."""
        endpoints = shapely.points(as_xy(bridges[0, [0, -1]]))
        if not shapely.dwithin(self.region, endpoints, 2 * self.margin).all():
            return bridges
        is_outside = ~shapely.contains_xy(self.region, bridges.real, bridges.imag)
        is_outside[:, [0, -1]] = False
        shortest_lines = shapely.shortest_line(self.region, shapely.points(as_xy(bridges[is_outside])))
        clamped = bridges.copy()
        clamped[is_outside] = shapely.get_coordinates(shortest_lines)[::2] @ [1, 1j]
        return clamped


@dataclass(frozen=True)
class Occlusion:
    """The source of occlusion: `occluders` or, if that is None, each shape's neighbours."""

    occluders: ImagePairing | None = None

    @property
    def digest(self) -> str:
        if self.occluders is None:
            return "neighbours"
        rings = self.occluders.shapes.rings
        return hashlib.sha256(rings.xy.tobytes() + rings.offsets.tobytes()).hexdigest()

    def remove_occluded(self, shapes: Shapes) -> Iterator[tuple[int, Shape, OccludedRegion | None]]:
        """Yield (row, shape with gaps where it was hidden, occluded region) for each remaining row.

        Joined pieces take the row of the largest piece.
        """
        remaining = dict(enumerate(shapes))
        regions: dict[int, OccludedRegion] = {}
        for rows, occluded in self._iter_occluded_regions(shapes):
            for index, shape in _join_visible_pieces([remaining.pop(row) for row in rows], occluded).items():
                remaining[rows[index]] = shape
                regions[rows[index]] = occluded
        for row in sorted(remaining):
            yield row, remaining[row], regions.get(row)

    def _iter_occluded_regions(self, shapes: Shapes) -> Iterator[tuple[list[int], OccludedRegion]]:
        """Yield the rows that may be pieces of one object, and their occluded region."""
        if self.occluders is None:
            for rows in group_outlines_by_image(shapes).values():
                for index, occluded in _iter_neighbour_occlusions(list(shapes[rows])):
                    yield [rows[index]], occluded
            return
        for rows, occluder_rows in self.occluders.iter_image_pairs(shapes):
            if not occluder_rows:
                continue
            first = shapes[rows[0]]
            occluder = _convert_occluders(first, self.occluders.shapes[occluder_rows])
            # Only pieces of a binary mask can be joined: different names or labels mean different objects.
            groups = [rows] if first.labels.get(IN_BINARY_MASK) else [[row] for row in rows]
            dilate_occluder = functools.cache(functools.partial(OccludedRegion.from_occluder, occluder))
            for group in groups:
                yield group, dilate_occluder(_compute_contact_margin(shapes[group[0]]))


def _convert_occluders(shape: Shape, occluders: Shapes) -> shapely.Geometry:
    region = shapely.union_all(occluders.polygons())
    unit = normalise_unit(occluders[0].unit)
    if unit == normalise_unit(shape.unit):
        return region
    if unit or not (pixel := get_pixel_size(shape)):
        raise FormletsError(
            f"{shape.name!r} is in {shape.unit or 'pixels'}, but its `occluder` is in {unit or 'pixels'}."
        )
    return shapely.transform(region, lambda xy: xy * (pixel.width, pixel.height))


def _select_usable_points(ring: np.ndarray) -> np.ndarray:
    """Return `ring` without hidden points and points beyond `MAX_COORDINATE`."""
    return ring[(np.abs(ring) <= MAX_COORDINATE).all(axis=1)]


def _compute_contact_margin(shape: Shape) -> float:
    """Return the distance within which an outline touches an occluder: `_CONTACT_PIXELS` in an image."""
    pixel = get_pixel_size(shape)
    size = np.array(pixel[:2] if pixel else (1.0, 1.0))
    xy = _select_usable_points(shape.rings[0])
    if len(xy) < _MIN_POINTS:
        return float(size.max())
    if shape.y_down and np.ptp(xy / size, axis=0).max() > _MIN_PIXELS:
        return float(_CONTACT_PIXELS * size.max())
    return float(_CONTACT_FRACTION * np.ptp(xy, axis=0).max())


class _Segment(NamedTuple):
    """A visible segment with its object on the left. Its ring continues at index + `successor_offset`."""

    xy: np.ndarray
    owner: int
    successor_offset: int


def _orient_rings(shape: Shape) -> list[np.ndarray]:
    """Return a shape's outlines so that its parts run counter-clockwise, and its holes clockwise."""
    areas = _compute_signed_areas(shape.rings)
    return [
        ring[::-1] if (area < 0) != is_hole else ring
        for ring, area, is_hole, role in zip(shape.rings, areas, shape.holes, shape.roles, strict=True)
        if role == OUTLINE
    ]


def _compute_signed_areas(rings: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([compute_signed_area(_select_usable_points(ring) @ [1, 1j]) for ring in rings])


def _find_hidden_points(ring: np.ndarray, occluded: OccludedRegion) -> tuple[np.ndarray, np.ndarray]:
    """Return `ring` with long edges subdivided where they meet `occluded`, and a mask of hidden points."""
    following = np.roll(ring, -1, axis=0)
    with np.errstate(invalid="ignore"):
        lengths = np.hypot(*(following - ring).T)
    long_edges = np.flatnonzero((lengths > 2 * occluded.margin) & (lengths < MAX_COORDINATE))
    edges = shapely.linestrings(np.stack([ring[long_edges], following[long_edges]], axis=1))
    for edge in long_edges[shapely.intersects(occluded.region, edges)][::-1]:
        count = min(int(lengths[edge] / occluded.margin), 1000) + 1
        ring = np.insert(ring, edge + 1, np.linspace(ring[edge], following[edge], count)[1:-1], axis=0)
    return ring, shapely.contains_xy(occluded.region, *ring.T)


def _split_at_hidden_points(ring: np.ndarray, is_hidden: np.ndarray) -> list[np.ndarray]:
    """Split `ring` at its hidden points. Existing gaps stay inside the runs."""
    first = int(is_hidden.argmax())
    is_hidden = np.roll(is_hidden, -first)
    runs = np.split(np.roll(ring, -first, axis=0), np.flatnonzero(np.diff(is_hidden)) + 1)[1::2]
    visible_indices = [np.flatnonzero(np.isfinite(run).all(axis=1)) for run in runs]
    return [
        run[indices[0] : indices[-1] + 1]
        for run, indices in zip(runs, visible_indices, strict=True)
        if len(indices) >= _MIN_POINTS
    ]


def _join_visible_pieces(pieces: list[Shape], occluded: OccludedRegion) -> dict[int, Shape]:
    """Return the objects formed by `pieces`, each keyed by the index of its largest piece."""
    intact_rings: list[list[np.ndarray]] = [[] for _ in pieces]
    is_touched = np.zeros(len(pieces), bool)
    segments = []
    for owner, piece in enumerate(pieces):
        for ring in _orient_rings(piece):
            dense, is_hidden = _find_hidden_points(ring, occluded)
            if not is_hidden.any():
                intact_rings[owner].append(ring)
                continue
            is_touched[owner] = True
            runs = _split_at_hidden_points(dense, is_hidden)
            segments += [_Segment(run, owner, (i + 1) % len(runs) - i) for i, run in enumerate(runs)]
    successors = _assign_successors(segments, occluded)
    owners = np.array([segment.owner for segment in segments], int)
    links = sparse.coo_array((np.ones(len(owners)), (owners, owners[successors])), (len(pieces),) * 2)
    objects = sparse.csgraph.connected_components(links, directed=False)[1]
    rings_by_object: dict[int, list[np.ndarray]] = {number: [] for number in objects.tolist()}
    for owner, rings in enumerate(intact_rings):
        rings_by_object[objects[owner]] += rings
    for cycle in _iter_cycles(successors):
        rings_by_object[objects[owners[cycle[0]]]].append(join_with_gaps([segments[i].xy for i in cycle]))

    sizes = np.abs(_compute_signed_areas([piece.rings[0] for piece in pieces]))
    results = {}
    for number, rings in rings_by_object.items():
        members = np.flatnonzero(objects == number)
        largest = int(members[sizes[members].argmax()])
        flags = add_flags(*(pieces[member].flags for member in members), "joined" * (len(members) > 1))
        piece = replace(pieces[largest], flags=flags)
        results[largest] = _with_rings(piece, rings) if is_touched[members].any() else piece
    return results


def _with_rings(shape: Shape, rings: list[np.ndarray]) -> Shape:
    """Return `shape` with the oriented `rings`, largest first."""
    areas = _compute_signed_areas(rings)
    if not (areas > 0).any():
        return replace(shape, message="has no outline of its own: all of it lies along its occluder.")
    order = np.argsort(-areas, kind="stable")
    return replace(
        shape,
        rings=[rings[index] for index in order],
        holes=(areas[order] < 0).tolist(),
        roles=[OUTLINE] * len(rings),
        guessed=(),
        flags=add_flags(shape.flags, "completed"),
    )


def _assign_successors(segments: list[_Segment], occluded: OccludedRegion) -> np.ndarray:
    """Return each segment's successor, chosen so that the hidden outline is short and smooth."""
    count = len(segments)
    ring_successors = np.arange(count) + np.array([segment.successor_offset for segment in segments], int)
    if count < 2:
        return ring_successors
    curves = [_select_usable_points(segment.xy) @ [1, 1j] for segment in segments]
    starts = np.array([z[0] for z in curves])
    ends = np.array([z[-1] for z in curves])
    tangent_length = 4 * occluded.margin
    leaving = np.array([compute_end_direction(z, tangent_length) for z in curves])
    arriving = np.array([-compute_end_direction(z[::-1], tangent_length) for z in curves])

    nearest = spatial.KDTree(as_xy(starts)).query(as_xy(ends), min(_CANDIDATE_LINKS, count))[1]
    candidates = np.c_[ring_successors, nearest]
    origins = np.repeat(np.arange(count), candidates.shape[1])
    first, second = np.unique(np.c_[origins, candidates.ravel()], axis=0).T
    chords = starts[second] - ends[first]
    chord_points = shapely.points(as_xy(ends[first, None] + chords[:, None] * np.linspace(0.1, 0.9, 9)))
    is_hidden = shapely.dwithin(occluded.region, chord_points, occluded.margin).all(axis=1)
    is_ring_successor = second == ring_successors[first]
    bending = compute_bending(leaving[first], chords, arriving[second])
    costs = 1 + bending + np.log1p(np.abs(chords) / tangent_length) + _RELINKING_COST * ~is_ring_successor
    is_allowed = is_ring_successor | is_hidden
    graph = sparse.csr_array((costs[is_allowed], (first[is_allowed], second[is_allowed])), (count, count))
    return np.asarray(sparse.csgraph.min_weight_full_bipartite_matching(graph)[1])


def _iter_cycles(successors: np.ndarray) -> Iterator[list[int]]:
    is_done = np.zeros(len(successors), bool)
    for first in range(len(successors)):
        cycle = []
        index = first
        while not is_done[index]:
            is_done[index] = True
            cycle.append(index)
            index = successors[index]
        if cycle:
            yield cycle


def _iter_neighbour_occlusions(shapes: list[Shape]) -> Iterator[tuple[int, OccludedRegion]]:
    """Yield the index and occluded region of each shape of one image that lies behind others.

    Where two objects meet, the front outline continues smoothly and the rear one has corners. If both have
    corners, as after a watershed split, each is treated as occluded by the other.
    """
    regions = np.array([_build_filled_region(shape) for shape in shapes])
    margins = [_compute_contact_margin(shape) for shape in shapes]
    pairs = shapely.STRtree(regions).query(regions, "dwithin", margins).T.tolist()
    corners = {}
    for index, other in pairs:
        if index != other and not regions[other].contains(regions[index].point_on_surface()):
            occluded = OccludedRegion.from_occluder(regions[other], margins[index])
            corners[index, other] = _measure_junction_angle(shapes[index], occluded, regions[index].area)
    in_front: dict[int, list[int]] = {}
    for (index, other), corner in corners.items():
        if corner > max(_MIN_CORNER_ANGLE, 0.6 * corners.get((other, index), 0)):
            in_front.setdefault(index, []).append(other)
    for index, others in in_front.items():
        yield index, OccludedRegion.from_occluder(shapely.union_all(regions[others]), margins[index])


def _build_filled_region(shape: Shape) -> shapely.Geometry:
    outer_rings = (ring for ring, is_hole in zip(shape.rings, shape.holes, strict=True) if not is_hole)
    rings = map(_select_usable_points, outer_rings)
    parts = [shapely.make_valid(shapely.Polygon(ring)) for ring in rings if len(ring) >= _MIN_POINTS]
    return shapely.union_all(parts)


def _measure_junction_angle(shape: Shape, occluded: OccludedRegion, area: float) -> float:
    """Return the mean turning angle of the outline at the points where it enters or leaves `occluded`."""
    tangent_length = max(4 * occluded.margin, 0.15 * np.sqrt(area))
    angles = []
    for ring in _orient_rings(shape):
        ring = _select_usable_points(ring)
        if len(ring) < _MIN_POINTS:
            continue
        closed = np.append(ring, ring[:1], axis=0) @ [1, 1j]
        step = max(occluded.margin / 2, tangent_length / 16)
        z = resample_curve(closed, max(round(np.abs(np.diff(closed)).sum() / step), 8) + 1)[:-1]
        is_hidden = shapely.contains_xy(occluded.region, z.real, z.imag)
        if is_hidden.all() and _compute_signed_areas([ring])[0] < 0:
            # The neighbour fills a hole, and so lies on top.
            return np.pi
        span = round(tangent_length / step)
        turns = np.angle((np.roll(z, -span) - z) * (z - np.roll(z, span)).conj())
        junctions = np.flatnonzero(is_hidden != np.roll(is_hidden, 1))
        windows = (junctions[:, None] + np.arange(-span // 2, span // 2 + 1)) % len(z)
        angles += turns[windows].max(axis=1).tolist()
    return float(np.mean(angles)) if angles else 0.0
