"""Synthetic outlines that are difficult to encode: thin, coiled, sharp-cornered or circular."""

import numpy as np
import shapely
from matplotlib.textpath import TextPath


def _make_stroke(z: np.ndarray, width: float) -> np.ndarray:
    line = shapely.LineString(np.c_[z.real, z.imag])
    return np.array(line.buffer(width / 2).exterior.coords[:-1])


def _make_polar_outline(radius: np.ndarray) -> np.ndarray:
    z = radius * np.exp(2j * np.pi * np.arange(len(radius)) / len(radius))
    return np.c_[z.real, z.imag]


def _make_comb(teeth: int) -> np.ndarray:
    boxes = [shapely.box(2 * i, 0, 2 * i + 1, teeth) for i in range(teeth)]
    return np.array(shapely.union_all([*boxes, shapely.box(0, -1.5, 2 * teeth - 1, 0)]).exterior.coords[:-1])


def make_difficult_outlines() -> dict[str, np.ndarray]:
    """Return 16 thin, sharp-cornered or circular outlines by name."""
    turn = np.linspace(0, 1, 400)
    return {
        "circle": _make_polar_outline(np.ones(720)),
        "triangle": _make_polar_outline(np.ones(3)),
        "needle, round": _make_polar_outline(np.ones(720)) * (100, 1),
        "needle, square": np.array([(0, 0), (100, 0), (100, 1), (0, 1)], float),
        "star, 5 points": _make_polar_outline(np.tile([1, 0.4], 5)),
        "star, 12 points": _make_polar_outline(np.tile([1, 0.4], 12)),
        "comb, 4 teeth": _make_comb(4),
        "comb, 10 teeth": _make_comb(10),
        "spiral, 1 turn": _make_stroke((1 + turn) * np.exp(2j * np.pi * turn), 0.4),
        "spiral, 2 turns": _make_stroke((1 + 2 * turn) * np.exp(4j * np.pi * turn), 0.5),
        **{f"letter {c}": TextPath((0, 0), c, size=100).to_polygons()[0][:-1] for c in "CEGMSW"},
    }


def _compute_union_outline(parts: list[shapely.Geometry]) -> np.ndarray:
    return np.array(shapely.union_all(parts).exterior.coords[:-1])


def _make_limb(*ends: complex, width: float) -> shapely.Polygon:
    return shapely.LineString([(z.real, z.imag) for z in ends]).buffer(width / 2, quad_segs=4)


def _make_tree(rng: np.random.Generator, trunks: int, forks: int, width: float) -> np.ndarray:
    """Return a soma with bent branches that fork and taper, each within a separate sector."""
    parts = [shapely.Point(0, 0).buffer(0.12)]
    tips = [(0j, 2 * np.pi * (trunk + rng.uniform(-0.1, 0.1)) / trunks) for trunk in range(trunks)]
    for level in range(forks + 1):
        sector = 2 * np.pi / trunks / 2**level
        next_tips = []
        for start, angle in tips:
            end = (level + rng.uniform(0.8, 1.2)) / (forks + 1) * np.exp(1j * angle)
            bend = (start + end) / 2 + (end - start) * 1j * rng.uniform(-0.08, 0.08)
            parts.append(_make_limb(start, bend, end, width=width * 0.8**level))
            next_tips += [(end, angle + side * sector / 4) for side in (-1, 1)]
        tips = next_tips
    return _compute_union_outline(parts)


def _make_hairy_cell(rng: np.random.Generator, hairs: int) -> np.ndarray:
    angles = 2 * np.pi * (np.arange(hairs) + rng.uniform(-0.25, 0.25, hairs)) / hairs
    tips = rng.uniform(1.4, 2.4, hairs) * np.exp(1j * angles)
    body = shapely.Polygon(_make_polar_outline(np.ones(64)) * (1, 0.7))
    return _compute_union_outline([body, *(_make_limb(0j, tip, width=0.07) for tip in tips)])


def _make_frond(rng: np.random.Generator, pairs: int) -> np.ndarray:
    parts = [_make_limb(0j, (pairs + 1) * 1j, width=0.25)]
    for level in range(1, pairs + 1):
        for side in (-1, 1):
            reach = rng.uniform(0.9, 1.1) * (1 + 4 * np.sin(np.pi * level / (pairs + 2)))
            base = (level + side / 4) * 1j
            parts.append(_make_limb(base, base + reach * (side + 0.4j), width=0.5))
    return _compute_union_outline(parts)


def _make_maze(rng: np.random.Generator, side: int) -> np.ndarray:
    """Return the outline of the corridors of a random spanning tree of a square grid."""
    path = [0j]
    unvisited = {complex(x, y) for x in range(side) for y in range(side)} - {0j}
    parts = []
    while path:
        neighbours = [path[-1] + step for step in (1, 1j, -1, -1j) if path[-1] + step in unvisited]
        if not neighbours:
            path.pop()
            continue
        path.append(neighbours[rng.integers(len(neighbours))])
        unvisited.remove(path[-1])
        parts.append(_make_limb(*path[-2:], width=0.5))
    return _compute_union_outline(parts)


def make_intricate_outlines(seed: int = 0) -> dict[str, np.ndarray]:
    """Return branched and coiled outlines by name."""
    rng = np.random.default_rng(seed)
    turn = np.linspace(0, 1, 600)
    return {
        "tree, 12 tips": _make_tree(rng, 6, 1, 0.03),
        "tree, 16 tips": _make_tree(rng, 4, 2, 0.025),
        "tree, 24 tips": _make_tree(rng, 3, 3, 0.03),
        "cell, 40 hairs": _make_hairy_cell(rng, 40),
        "frond, 12 pairs": _make_frond(rng, 12),
        "comb, 16 teeth": _make_comb(16),
        "comb, 26 teeth": _make_comb(26),
        "spiral, 4 turns": _make_stroke((1 + 4 * turn) * np.exp(8j * np.pi * turn), 0.45),
        "meander": _make_stroke(12 * turn + 4j * np.sin(12 * np.pi * turn), 0.3),
        "maze, 7 by 7": _make_maze(rng, 7),
    }
