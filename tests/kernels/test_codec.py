"""Compiled kernels against plain formulas and finite differences."""

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

import reference
from formlets.coding.pursuit.loop import fit_embryos
from formlets.core.measures import compute_ring_areas
from formlets.kernels.codec import backpropagation
from formlets.kernels.codec.basis import BASES
from formlets.kernels.codec.candidates import Dictionary, merge_rankings
from formlets.kernels.codec.descent import optimise_candidates
from formlets.kernels.codec.levenberg_marquardt import Limits
from formlets.kernels.codec.plane_warp import warp_plane
from formlets.kernels.codec.trace import evaluate_curves, trace_curve, trace_curves
from formlets.kernels.codec.view import AX, AY, BX, BY, CHANNELS, build_fixed_views
from formlets.kernels.geometry.distance import compute_hausdorff_distance
from formlets.kernels.geometry.hull import compute_convex_hulls, compute_feret_diameters
from formlets.kernels.geometry.normalisation import to_canonical_order
from formlets.kernels.geometry.overlap import compare_areas
from formlets.kernels.geometry.rings import Rings, make_ellipse
from formlets.kernels.jit import compile_kernel
from formlets.kernels.linalg import allocate_zeros, compute_gram_matrix, compute_padded_size, solve_cholesky
from formlets.kernels.sparse import (
    allocate_sparse_problem,
    build_normal_equations,
    factorize_problem,
    project_trials,
    solve_triangular,
)
from reference import BASIS_NAMES, as_xy, as_z

T = np.arange(128) / 128
OVAL = 0.15 * np.cos(2 * np.pi * T) + 0.1j * np.sin(2 * np.pi * T)


@pytest.fixture(params=BASIS_NAMES)
def basis(request):
    return BASES[request.param]


def get_tail_factor(basis):
    """Return the tolerance factor: a twist moves points 1.8 times as far, including in the truncated tail."""
    return 1.8 if basis.twisted else 1


def make_view(curve, target):
    return build_fixed_views(as_xy(curve).T[None], as_xy(target).T[None])


def test_evaluate_matches_reference_curve(basis, rng):
    code, t = reference.make_random_code(basis, rng, 20), rng.random(101)
    np.testing.assert_allclose(
        as_z(evaluate_curves(basis, code, t)), reference.evaluate_curve(basis.name, code, t), atol=1e-12
    )


def test_inverse_warp_round_trip(basis, rng):
    code = reference.make_random_code(basis, rng, 12)
    xy = np.vstack([rng.uniform(-0.4, 0.4, (500, 2)), code[1, :2]])
    moved = warp_plane(basis, code, xy)
    np.testing.assert_allclose(
        as_z(moved), reference.apply_formlets(basis.name, code[1:], as_z(xy)), atol=1e-12
    )
    assert np.abs(moved - xy).max() > 0.01
    np.testing.assert_allclose(warp_plane(basis, code, moved, inverse=True), xy, atol=1e-11)


@pytest.mark.parametrize("side", ["low", "high"])
def test_gain_bounds_are_tight(basis, side):
    ray = np.c_[np.linspace(0, 3, 60_001), np.zeros(60_001)]

    def has_fold(fraction):
        code = np.array([np.zeros(6), [0, 0, 1, fraction * getattr(basis, side), 0, 2]])
        return (np.diff(warp_plane(basis, code, ray)[:, 0]) <= 0).any()

    assert not has_fold(0.99999)
    assert has_fold(1.001)


def test_max_twist_does_not_fold():
    ray = np.c_[np.linspace(0, 3, 60_001), np.zeros(60_001)]

    def has_fold(fraction):
        code = np.array([np.zeros(6), [0, 0, 1, fraction * BASES["twisted"].high, np.pi / 2, 0]])
        return (np.diff(np.hypot(*warp_plane(BASES["twisted"], code, ray).T)) <= 0).any()

    assert not has_fold(1)
    assert has_fold(1.03)


def test_embryo_is_least_squares_ellipse(animals):
    rings = Rings.from_stack(animals[[2, 9, 23]] / 2000)
    design = np.c_[np.ones(128), np.cos(2 * np.pi * T), np.sin(2 * np.pi * T)]
    expected = [np.linalg.lstsq(design, even)[0] for even in rings.resample(128)]
    np.testing.assert_allclose(fit_embryos(rings), expected, atol=1e-12)


def test_scan_matches_error_reduction_at_clipped_gain(basis, rng):
    target = reference.apply_formlets(basis.name, reference.make_random_code(basis, rng, 4)[1:], OVAL)
    views, dictionary = make_view(OVAL, target), Dictionary(basis, 7, 3)
    weights = rng.uniform(0.2, 1, 128).astype(np.float32)
    views[0, 2:] *= weights
    drop, index = dictionary.scan(views, len(dictionary))
    assert sorted(index[0]) == list(range(len(dictionary)))
    expected = []
    for formlet in dictionary.build_formlets(index[0]):
        move, residual = (
            weights * reference.compute_displacement(basis.name, formlet, OVAL),
            weights * (target - OVAL),
        )
        gain = np.clip(
            np.vdot(move, residual).real / (np.vdot(move, move).real + 1e-30), basis.low, basis.high
        )
        expected.append(np.sum(np.abs(residual) ** 2 - np.abs(residual - gain * move) ** 2))
    # The scan only ranks candidates, using a polynomial that truncates the profile's tail.
    np.testing.assert_allclose(drop[0], expected, atol=0.06 * get_tail_factor(basis) * max(expected))
    assert expected[0] > 0.97 * max(expected)


@pytest.mark.parametrize("shards", [2, 5, 40])
def test_merged_shards_match_single_scan(shards, rng):
    dictionary = Dictionary(BASES["gabor"], 19, 3)
    # With no residual, every candidate ties.
    views = np.concatenate([make_view(OVAL, OVAL + 0.01 * rng.normal(size=128)), make_view(OVAL, OVAL)])
    parts = [dictionary.scan(views, 120, shard, shards) for shard in range(shards)]
    np.testing.assert_array_equal(merge_rankings(*parts), dictionary.scan(views, 120))
    assert merge_rankings(*parts)[1][1].tolist() == list(range(120))


def test_descent_recovers_known_formlet(basis):
    planted = np.array([0.11, 0.04, 0.23 * basis.stretch, 0.5 * basis.high, 0.6, 1.5])
    planted[4:] = (np.pi / 2, 0) if basis.twisted else planted[4:] * basis.oriented
    views = make_view(OVAL, reference.apply_formlets(basis.name, [planted], OVAL))
    dictionary = Dictionary(basis, 51, 13)
    candidates = dictionary.build_formlets(dictionary.scan(views, 25)[1])
    drop = optimise_candidates(basis, views, candidates, Limits(0.999, 1e-3), 200, 1e-7, 1e-12)
    np.testing.assert_allclose(candidates[0, drop.argmax()], planted, atol=2e-3)


@compile_kernel
def _compute_jacobian(basis, code, t, forward_pass, view, problem, has_tails):
    backpropagation.run_forward_pass(basis, code, t, forward_pass, view)
    for k in range(len(code) if has_tails else 0):
        for block in range(forward_pass.min_squared_u.shape[1]):
            if forward_pass.min_squared_u[k, block] < basis.extent**2:
                forward_pass.min_squared_u[k, block] = 0
    backpropagation.compute_jacobian(basis, code, t, forward_pass, view, problem)


@pytest.mark.slow
def test_jacobian_matches_finite_differences(basis, rng):
    code, normals = (
        reference.make_random_code(basis, rng, 5, min_scale=0.1),
        np.exp(2j * np.pi * rng.random(128)),
    )
    view = allocate_zeros(CHANNELS, 128)
    view[[AX, AY]], view[[BX, BY]] = as_xy(normals).T, 0

    def compute_rows(has_tails):
        problem = allocate_sparse_problem(backpropagation.count_groups(basis, 5), 128)
        _compute_jacobian(
            basis,
            code,
            T.astype(np.float32),
            backpropagation.allocate_forward_cache(6, 128),
            view,
            problem,
            has_tails,
        )
        return problem.jacobian.transpose(0, 2, 1, 3).reshape(-1, 128)

    with_tails, without_tails = compute_rows(True), compute_rows(False)
    unknowns = [(k, column) for k in range(6) for column in range(basis.width if k else 6)]
    for k, column in unknowns:
        step = np.zeros_like(code)
        step[k, column] = 1e-6 * (code[k, 2] if k and column == 2 else 1)  # The unknown is log σ.
        change = reference.evaluate_curve(basis.name, code + step, T) - reference.evaluate_curve(
            basis.name, code - step, T
        )
        expected = (change * normals.conj()).real / 2e-6
        row = backpropagation.get_unknown_offset.py_func(basis, code, k) + column
        largest = np.abs(expected).max()
        np.testing.assert_allclose(with_tails[row], expected, atol=1e-3 * largest + 1e-6)
        # The fit skips blocks of points in a formlet's tail. At the cutoff, the derivative of the Gabor
        # profile with respect to log σ is at most 3.3% of its peak.
        np.testing.assert_allclose(without_tails[row], expected, atol=0.033 * largest + 1e-6)


@compile_kernel
def _solve_least_squares(rows, n, normal, damping, factor, step):
    compute_gram_matrix(rows, n, rows.shape[1], normal)
    return solve_cholesky(normal, n, damping, factor, step)


@pytest.mark.parametrize("n", [4, 6, 37, 134])
def test_dense_solver_matches_numpy(n, rng):
    side = compute_padded_size(n)
    rows, damping, step = allocate_zeros(side, 256), allocate_zeros(side), allocate_zeros(side)
    rows[: n + 1], damping[:n] = rng.normal(size=(n + 1, 256)), 3
    assert _solve_least_squares(
        rows, n, allocate_zeros(side, side), damping, allocate_zeros(side, side), step
    )
    design = rows[:n].astype(float)
    np.testing.assert_allclose(
        step[:n], np.linalg.solve(design @ design.T + 3 * np.eye(n), design @ rows[n]), atol=1e-5
    )


@compile_kernel
def _solve_sparse_least_squares(problem, damping, step, gradient, explained):
    build_normal_equations(problem)
    is_solved = factorize_problem(problem, damping, problem.gradient)
    project_trials(problem, gradient, explained)
    solve_triangular(problem, step)
    return is_solved


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "blocks"), [(1, 1), (6, 3), (70, 80), (133, 20)])
def test_sparse_solver_matches_numpy(groups, blocks, rng):
    problem = allocate_sparse_problem(groups, 32 * blocks, trial_count=20)
    problem.jacobian[:] = rng.normal(size=problem.jacobian.shape)
    widths = rng.choice([1, 2, 1 + blocks // 3], (groups + 5, 1))
    touched = (np.arange(blocks) - rng.integers(blocks, size=(groups + 5, 1))) % blocks < widths
    touched[groups - 1] = True
    for group, block in np.argwhere(touched):
        problem.support[group, block // 64] |= np.int64(1) << block % 64
    rows = (problem.jacobian * touched[..., None, None]).transpose(0, 2, 1, 3).reshape(-1, 32 * blocks)
    n = 4 * groups - 1
    design, residuals, trials = np.split(rows.astype(float), [n, n + 1])
    damping, step, gradient, explained = allocate_zeros(4, problem.vectors.shape[1])
    damping[:], step[n + 3] = 3, 0.5
    assert _solve_sparse_least_squares(problem, damping, step, gradient, explained)

    projector = np.linalg.solve(design @ design.T + 3 * np.eye(n), design)
    np.testing.assert_allclose(step[:n], projector @ (residuals[0] - 0.5 * trials[2]), atol=1e-4)
    remainder = residuals[0] - projector @ residuals[0] @ design
    np.testing.assert_allclose(gradient[n + 1 : n + 21], trials @ remainder, atol=1e-3)
    expected = ((trials @ design.T) * (trials @ projector.T)).sum(axis=1)
    np.testing.assert_allclose(explained[n + 1 : n + 21], expected, atol=1e-3)


def test_overlaps_match_shapely(animals):
    comb = reference.make_comb(20)
    first = [*animals[:8], comb, comb, reference.L_SHAPE]
    second = [
        *animals[:4] + 3,
        *animals[20:24],
        np.add(comb, (0, 0.02)),
        comb[::-1] + 0.3,
        reference.L_SHAPE + 9,
    ]
    expected = [
        reference.compute_overlap(*map(shapely.Polygon, pair)) for pair in zip(first, second, strict=True)
    ]
    np.testing.assert_allclose(
        compare_areas(Rings.from_arrays(first), Rings.from_arrays(second)).overlap, expected, atol=1e-3
    )


def test_distance_matches_shapely(animals):
    a, b = animals[:5] / 500, animals[5:10, ::3] / 500
    sizes = [8 * np.std(as_z(even)) for even in Rings.from_stack(a).resample(128)]
    expected = [reference.compute_error(p, q) * size for p, q, size in zip(a, b, sizes, strict=True)]
    np.testing.assert_allclose(
        compute_hausdorff_distance(Rings.from_stack(a), Rings.from_stack(b)), expected, rtol=1e-4
    )


@pytest.mark.parametrize("tolerance", [1e-3, 1e-5])
def test_trace_is_within_tolerance(basis, tolerance, rng):
    code = reference.make_random_code(basis, rng, 24, min_scale=0.01)
    t, xy = trace_curve(basis, code, tolerance)
    between = t[:, None] + np.diff(t, append=1)[:, None] * np.linspace(0, 1, 9)
    chords = shapely.linestrings(np.stack([xy, np.roll(xy, -1, axis=0)], axis=1))
    points = shapely.points(as_xy(reference.evaluate_curve(basis.name, code, between)))
    assert shapely.distance(points, chords[:, None]).max() <= tolerance


def test_batch_trace_matches_individual_traces(basis, rng):
    codes = np.array([reference.make_random_code(basis, rng, 12, min_scale=0.01) for _ in range(6)])
    codes[1, 5:] = np.nan
    # The smallest tolerances exceed the initial buffer capacity.
    tolerances = np.array([1e-3, 1e-4, 1e-8, 1e-6, 1e-6, 1e-3])
    t, curves = trace_curves(basis, codes, tolerances)
    individual = [
        trace_curve(basis, code[~np.isnan(code[:, 0])], member)
        for code, member in zip(codes, tolerances, strict=True)
    ]
    assert curves.counts.tolist() == [len(member) for member, _ in individual]
    assert curves.counts.max() > 2048
    for batched, parts in zip((t, curves.xy), zip(*individual, strict=True), strict=True):
        np.testing.assert_array_equal(batched, np.concatenate(parts))


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=3, max_size=9))
def test_canonical_order_is_invariant_to_start_and_direction(points):
    """The 3 × 3 lattice produces self-touching and zero-area rings."""
    listings = [np.roll(points, i, axis=0)[::way].tolist() for i in range(len(points)) for way in (1, -1)]
    first, *others = (ring.tolist() for ring in to_canonical_order(Rings.from_stack(np.array(listings))))
    assert all(other == first for other in others)
    assert (first in listings, first[0]) == (True, min(first))
    z = as_z(np.array(first))
    assert (z.conj() * np.roll(z, -1)).imag.sum() >= 0


@pytest.mark.parametrize("is_quantised", [False, True])
def test_hulls_and_feret_diameters_match_shapely(rng, is_quantised):
    point_sets = [rng.normal(size=(count, 2)) * 2 for count in (1, 2, 3, *rng.integers(3, 300, 200))]
    point_sets = [*(xy.round() if is_quantised else xy for xy in point_sets), make_ellipse(np.zeros(2), 1.0)]
    expected = [shapely.MultiPoint(xy).convex_hull for xy in point_sets]
    hulls = compute_convex_hulls(Rings.from_arrays(point_sets))
    np.testing.assert_allclose(compute_ring_areas(hulls), shapely.area(expected), atol=1e-10)
    np.testing.assert_allclose(hulls.compute_lengths()[3:], shapely.length(expected)[3:])
    for xy, hull, (min_diameter, max_diameter) in zip(
        point_sets[3:], expected[3:], compute_feret_diameters(hulls)[3:], strict=True
    ):
        edges = np.diff(as_z(shapely.get_coordinates(hull)))
        assert min_diameter == pytest.approx(
            np.ptp((as_z(xy)[:, None] * np.abs(edges) / edges).imag, axis=0).min()
        )
        assert max_diameter == pytest.approx(np.abs(as_z(xy)[:, None] - as_z(xy)).max())
