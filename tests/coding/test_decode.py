"""Validity of decoded shapes."""

import numpy as np
import pytest
import shapely
from hypothesis import assume, given
from hypothesis import strategies as st

import formlets
import reference
from formlets.kernels.codec.basis import BASES
from formlets.kernels.codec.decode import decode_ring
from formlets.kernels.geometry.self_intersections import (
    build_polygon,
    remove_self_intersections,
    resolve_ring_overlaps,
)
from reference import BASIS_NAMES, L_SHAPE

SEEDS = st.integers(0, 2**32)


@pytest.mark.slow
@pytest.mark.parametrize("name", BASIS_NAMES)
@given(
    seed=SEEDS,
    count=st.integers(1, 48),
    offset=st.sampled_from([0, 1e9]),
    tolerance=st.sampled_from([1e-2, 5e-5]),
)
def test_gains_at_bounds_decode_to_simple_rings(name, seed, count, offset, tolerance):
    basis, edge = BASES[name], 1 - 1e-9
    code = reference.make_random_code(
        basis, np.random.default_rng(seed), count, [edge * basis.low, edge * basis.high]
    )
    # Such gains can shrink the curve a millionfold, so the offset is in units of its size.
    size = np.abs(np.diff(reference.evaluate_curve(name, code, np.linspace(0, 1, 9)))).max()
    # A curve smaller than the floating-point spacing has no polygon, and decoding reports that.
    assume(size > 1e-14)
    offset *= size
    ring = decode_ring(basis, code, np.array([[1, 0, offset], [0, 1, offset]], float), tolerance)
    assert shapely.Polygon(ring).is_valid


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=25))
def test_untangle_returns_simple_ring_from_input_vertices(points):
    ring = np.array([(-5, -5), (12, -5), *points, (-5, 12)], float)
    simple = remove_self_intersections(ring)
    assert shapely.LinearRing(simple).is_simple
    assert set(map(tuple, simple)) <= set(map(tuple, ring))


@given(SEEDS)
def test_overlapping_rings_are_separated(seed):
    rng = np.random.default_rng(seed)
    parents = [-1, 0, 0, -1, 3, -1]
    radii = [1, *rng.uniform(0.05, 1, 5)]
    rings = [
        reference.get_outer_ring(shapely.Point(rng.normal(size=2) / 2).buffer(radius)) for radius in radii
    ]
    separated = resolve_ring_overlaps(rings, parents, 1e-3)
    assert len(separated) == 6
    assert build_polygon(separated, parents).is_valid


def test_decode_restores_holes_and_parts():
    ring = shapely.Point(0, 0).buffer(10).difference(shapely.box(-5, -5, 5, 5))
    shape = shapely.MultiPolygon([shapely.Point(0, 0).buffer(2), ring, shapely.Polygon(L_SHAPE + 20)])
    run = formlets.encode([shape], workers=1)
    assert run.sizes["outline"] == 1
    assert formlets.ring_codes(run)["hole"].values.tolist() == [False, True, False, False]
    assert formlets.ring_codes(run)["parent"].values.tolist() == [-1, 0, -1, -1]
    [decoded] = formlets.decode(run)
    assert decoded.is_valid
    assert decoded.symmetric_difference(shape).area < 0.01 * shape.area
    assert formlets.decode(run.isel(outline=0)) == [decoded]


@pytest.mark.slow
def test_sample_cells_are_valid_at_every_prefix():
    run = formlets.encode(formlets.sample("cells"), method="fast")
    assert formlets.info(run)["flags"]["repaired"] == 370
    for k in (0, 3, None):
        polygons = formlets.decode(run, k=k)
        assert len(polygons) == 650
        assert shapely.is_valid(polygons).all()
        assert not shapely.is_empty(polygons).any()


def test_decoded_prefix_matches_shorter_code(animals):
    run = formlets.encode(animals[:2], method="descent", k=9, workers=1)
    assert formlets.decode(run, k=5) == formlets.decode(formlets.encode(animals[:2], method="descent", k=5))


def test_decode_rejects_gain_out_of_bounds():
    run = formlets.encode({"L": L_SHAPE}, k=3, workers=1)
    run["gain"][0, 1] = run["scale"][0, 1]
    with pytest.raises(formlets.FormletsError, match=r"'L'.*fold"):
        formlets.decode(run)
