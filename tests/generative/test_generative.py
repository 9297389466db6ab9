"""Completion, synthesis, morphing and warps."""

import numpy as np
import pytest
import shapely
import xarray
from PIL import Image
from scipy import ndimage

import formlets
import reference
from formlets.core.measures import compute_measures
from formlets.generative.shapelets import evaluate_shapelet, shapelet_pursuit
from formlets.kernels.geometry.rings import Rings
from reference import BASIS_NAMES, as_xy, as_z, get_outer_ring

T = np.arange(128) / 128
UNIT_CIRCLE = np.exp(2j * np.pi * T)
OVAL = as_xy(UNIT_CIRCLE + 0.2 * UNIT_CIRCLE.conj())


def mask_points(xy, *selections):
    xy = np.array(xy)
    for selection in selections:
        xy[..., selection, :] = np.nan
    return xy


def compute_errors(run, targets):
    return np.array(
        [
            reference.compute_error(a, get_outer_ring(b))
            for a, b in zip(targets, formlets.decode(run), strict=True)
        ]
    )


def make_flowers(rng, count):
    radii = 1 + rng.uniform(0.25, 0.35, (count, 1)) * (UNIT_CIRCLE**5).real
    return Rings.from_stack(as_xy(radii * UNIT_CIRCLE * np.exp(7j * rng.random((count, 1))))).resample(128)


@pytest.mark.slow
def test_complete_fills_and_records_gaps(cli):
    stack = [
        mask_points(OVAL, slice(10, 25)),
        mask_points(OVAL, slice(115, None)),
        mask_points(OVAL, slice(0, 9), slice(60, 70)),
        OVAL,
    ]
    np.save("in.npy", stack)
    assert cli("complete", "in.npy", "-o", "run.zarr")[0] == 0
    run = formlets.open("run.zarr")
    assert compute_errors(run, [OVAL] * 4).max() < 5e-4
    assert run["flags"].values.tolist() == ["completed"] * 3 + [""]
    xarray.testing.assert_equal(run["gain"], formlets.complete(np.array(stack))["gain"])
    for incomplete, shape in zip(stack, formlets.read("run.zarr"), strict=True):
        guessed = [i for text in shape.labels["guessed"].split() for i in range(*map(int, text.split(":")))]
        assert set(as_z(np.delete(shape.rings[0], guessed, axis=0))) == set(
            as_z(incomplete[np.isfinite(incomplete[:, 0])])
        )


def test_complete_closes_open_curves_and_fragments():
    pieces = formlets.Shape("pieces", [OVAL[:50], OVAL[115:64:-1]], roles=["curve"] * 2)
    run = formlets.complete([shapely.LineString(OVAL[20:]), OVAL[:110], pieces])
    assert compute_errors(run, [OVAL] * 3).max() < 0.002 < reference.compute_error(OVAL, OVAL[20:])


def test_complete_restores_mask_cut_by_border(tmp_path):
    Image.fromarray(np.hypot(*(np.indices((100, 100)).T + 0.5 - (50, 22)).T) < 30).save(tmp_path / "disc.png")
    [polygon] = formlets.decode(formlets.complete(tmp_path / "disc.png"))
    assert polygon.bounds == pytest.approx((-8, 20, 52, 80), abs=1.5)


@pytest.mark.slow
def test_prior_outperforms_smooth_completion(rng):
    prior, targets = make_flowers(rng, 20), make_flowers(rng, 4)
    data = mask_points(targets, slice(30, 68))
    data[1], data[2], targets[2] = data[1, ::-1], 50 * data[2] + 9, 50 * targets[2] + 9
    assert (
        compute_errors(formlets.complete(data, prior=prior), targets)
        < 0.2 * compute_errors(formlets.complete(data), targets)
    ).all()

    run = formlets.complete(data[:1], prior=prior + 0.01 * rng.normal(size=prior.shape), samples=3)
    assert run["name"].values.tolist() == ["0", "0~1", "0~2", "0~3"]
    assert len({polygon.area for polygon in formlets.decode(run)}) == 4
    assert 0 < float(run["spread"].values[0]) < 0.2


@pytest.mark.slow
def test_completions_are_valid_polygons(animals):
    run = formlets.complete(mask_points(animals, slice(100, 177)), method="fast")
    assert run.sizes["outline"] == 99
    assert shapely.is_valid(formlets.decode(run)).all()


def test_impossible_completion_fails_with_message():
    far = np.insert(np.c_[np.arange(30.0), np.arange(30) % 2], 30, np.nan, axis=0)
    with pytest.warns(formlets.FormletsWarning, match="3 shapes failed"):
        run = formlets.complete(
            [mask_points(OVAL, slice(20, None)), mask_points(OVAL, slice(3, None)), far, OVAL]
        )
    for message, expected_message in zip(
        run["message"].values,
        ["of its outline visible", "3 visible points", "cannot be bridged"],
        strict=False,
    ):
        assert expected_message in message


def test_descent_fits_only_visible_points(tmp_path):
    even = Rings.from_stack(as_xy(UNIT_CIRCLE * (1 + 0.2 * (UNIT_CIRCLE**3).real))[None]).resample(128)[0]
    is_visible, design = (T < 0.3) | (T >= 0.6), np.c_[np.ones(128), UNIT_CIRCLE.real, UNIT_CIRCLE.imag]
    ellipse = design @ np.linalg.lstsq(design[is_visible], even[is_visible])[0]
    for store in (None, tmp_path / "run.zarr"):
        run = formlets.complete([mask_points(even, ~is_visible)], store, method="descent")
        assert reference.compute_error(ellipse, get_outer_ring(formlets.decode(run, k=0)[0])) < 2e-4
        assert (
            shapely.distance(shapely.points(even[is_visible]), formlets.decode(run)[0].exterior).max() < 0.01
        )


@pytest.mark.slow
def test_completion_error_is_bounded_by_reference_spline(shared_directory, yardstick, tmp_path):
    hands = yardstick.as_complex(np.load(shared_directory / "data/hands/hands.npy"))
    data = yardstick.hide(hands[:20], 0.3)
    for name, prior, bound in (("plain", None, 1.02), ("prior", as_xy(hands[20:]), 0.35)):
        formlets.complete(data, tmp_path / f"{name}.zarr", prior=prior)
        figures = yardstick.score(hands[:20], tmp_path / f"{name}.zarr", 0.3)
        assert figures["mean"] <= bound * figures["spline_mean"]


@pytest.mark.slow
def test_prior_outperforms_spline_on_horses(shared_directory, yardstick):
    horses = np.load(shared_directory / "data/horses.npz")["outlines"].astype(float) @ [1, 1j]
    shapes = formlets.fill_gaps(yardstick.hide(horses[:40], 0.3), prior=as_xy(horses[40:]))
    errors = [
        (
            yardstick.gap_error(z, yardstick.resample(as_z(ring), 2048), gap),
            yardstick.spline_gap_error(z, gap),
        )
        for row, (z, ring) in enumerate(zip(horses, shapes.rings, strict=False))
        for gap in [yardstick.gap(row, 0.3)]
    ]
    assert np.divide(*np.mean(errors, axis=0)) < 0.42


@pytest.mark.slow
def test_model_prior_estimates_gap_length(rng, tmp_path):
    [target] = make_flowers(rng, 1)
    formlets.model.fit(make_flowers(rng, 12), tmp_path / "model.zarr")
    curve = shapely.LineString(target[:96])
    smooth, learned = (formlets.fill_gaps(curve, prior=prior)[0] for prior in (None, tmp_path / "model.zarr"))
    opened = formlets.fill_gaps(curve, prior=formlets.open(tmp_path / "model.zarr"))[0]
    np.testing.assert_array_equal(opened.rings[0], learned.rings[0])
    assert reference.compute_error(target, learned.rings[0]) < 0.3 * reference.compute_error(
        target, smooth.rings[0]
    )


@pytest.mark.slow
def test_heterogeneous_prior_does_not_inflate_perimeter():
    animals = Rings.from_arrays(
        [shape.rings[0] for shape in formlets.read(formlets.sample("animals"))]
    ).resample(128)
    shapes = formlets.fill_gaps([shapely.LineString(xy[:116]) for xy in animals[:12]], prior=animals[20:])
    assert (shapely.length(shapes.polygons()) < 1.08 * shapely.length(shapely.polygons(animals[:12]))).all()


def test_shapelet_pursuit_recovers_known_shapelet():
    planted = as_xy(evaluate_shapelet(T, 40 / 128, 5 / 128)) @ [[0.2, 0.05], [-0.1, 0.15]]
    curves = shapelet_pursuit(mask_points([OVAL + planted], slice(80, 100)), 3)[0]
    residuals = np.abs(curves - OVAL - planted).max(axis=(1, 2))
    assert residuals[1] < 0.01 * residuals[0]
    assert evaluate_shapelet(np.array([0.75]), 0.5, 0.5) == pytest.approx(-np.exp(-1 / 8))


@pytest.mark.slow
def test_synthetic_shapes_are_seeded_valid_and_varied():
    shapes = formlets.synth(2000, seed=1)
    assert shapely.is_valid(shapes.polygons()).all()
    solidity = shapely.area(shapes.polygons()) / shapely.area(shapely.convex_hull(shapes.polygons()))
    assert solidity.mean() < 0.95
    assert solidity.std() > 0.03
    assert (
        formlets.synth(3, seed=2).polygons()
        == formlets.synth(3, seed=2).polygons()
        != formlets.synth(3, seed=3).polygons()
    )
    assert formlets.synth(1, gain=0).polygons()[0].area == pytest.approx(np.pi, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["animals", "cells"])
def test_synth_matches_population_percentiles(name):
    population = formlets.read(formlets.sample(name))
    shapes = formlets.synth(100, like=population, seed=0)
    assert shapely.is_valid(shapes.polygons()).all()
    real, synthetic = compute_measures(population), compute_measures(shapes)
    for measure in ("solidity", "circularity"):
        percentiles = (np.percentile(values[measure], [10, 50, 90]) for values in (synthetic, real))
        np.testing.assert_allclose(*percentiles, rtol=0.15)
    assert np.median(synthetic["elongation"]) == pytest.approx(np.median(real["elongation"]), abs=0.05)


@pytest.mark.slow
def test_synth_from_single_shape_produces_distinct_shapes(animals):
    run = formlets.encode(animals[5:6], k=2)
    shapes = formlets.synth(4, like=run, seed=0)
    assert shapes.polygons() == formlets.synth(4, like=animals[5:6], seed=0).polygons()
    distances = formlets.distances([animals[5], animals[5] * (1, 1.1), *shapes.rings]).values[0]
    assert distances[2:].min() > 2 * distances[1]


@pytest.mark.slow
@pytest.mark.parametrize("is_matched", [False, True])
def test_synth_respects_equal_area_and_min_thickness(animals, is_matched):
    options = {"like": animals[:20]} if is_matched else {}
    polygons = formlets.synth(20, seed=0, equal_area=True, min_thickness=0.2, **options).polygons()
    np.testing.assert_allclose(shapely.area(polygons), np.pi, rtol=0.005)
    assert (shapely.get_num_geometries(shapely.buffer(polygons, -0.095)) == 1).all()


def test_equal_area_masks_have_equal_pixel_sums(cli, tmp_path):
    arguments = ("synth", "-n", 6, "--seed", 3, "--equal-area", "--image-size", 64)
    assert cli(*arguments, "-o", "soft/", "--antialias")[0] == 0
    images = np.array([Image.open(path) for path in tmp_path.glob("soft/*.png")])
    assert len(np.unique(images)) > 30
    np.testing.assert_allclose(images.sum(axis=(1, 2)), images[0].sum(), rtol=0.005)
    assert cli(*arguments, "-o", "drawn/*.svg")[0] == 0
    assert len({path.read_text().split('"')[7].split()[2][:8] for path in tmp_path.glob("drawn/*.svg")}) == 1
    assert "needs an output directory" in cli(*arguments, "-o", "all.svg", "--antialias")[2]


def test_thin_shape_rasterises_to_one_component(tmp_path):
    thread = shapely.LineString([(0, 0), (10, 3.3)]).buffer(0.004)
    dumbbell = shapely.union_all([thread, shapely.Point(0, 0).buffer(1), shapely.Point(10, 3.3).buffer(1)])
    formlets.convert(dumbbell, tmp_path / "dumbbell.png", image_size=64)
    mask = np.array(Image.open(tmp_path / "dumbbell.png")) > 0
    assert ndimage.label(mask)[1] == 1
    assert mask.sum() < 2 * np.pi * (56 / 12) ** 2 + 2 * 56


def test_synthetic_masks_are_4_connected(tmp_path):
    formlets.synth(150, f"{tmp_path}/", seed=0, gain=0.99, min_scale=0.3, image_size=24)
    assert {ndimage.label(Image.open(path))[1] for path in tmp_path.glob("*.png")} == {1}


def test_synth_writes_masks_and_svg_files(cli, tmp_path):
    assert cli("synth", "-n", 3, "-o", "masks/", "--image-size", 128, "--seed", 1)[0] == 0
    assert cli("synth", "-n", 3, "-o", "drawings/*.svg", "--seed", 1)[0] == 0
    assert Image.open("masks/2.png").size == (128, 128)
    areas = (shapely.area(formlets.read(directory).polygons()) for directory in ("masks", "drawings"))
    np.testing.assert_allclose(*areas, rtol=0.03)


def test_morph_interpolates_through_valid_shapes(rng):
    a, b = make_flowers(rng, 1)[0], 3 * OVAL[::-1] + 7
    frames = formlets.morph(a, b, frames=12)
    assert shapely.is_valid(frames.polygons()).all()
    assert (
        max(reference.compute_error(a, frames[0].rings[0]), reference.compute_error(b, frames[-1].rings[0]))
        < 0.001
    )
    assert (np.diff(shapely.area(frames.polygons())) > 0).all()
    assert (
        reference.compute_error(b, formlets.register(a, b)(Rings.from_arrays([a]).resample(900)[0])) < 0.001
    )


def test_morph_of_reference_hands_reaches_target(shared_directory):
    hands = np.load(shared_directory / "data/hands/hands.npy")
    frames = formlets.morph(hands[0], hands[39])
    assert shapely.is_valid(frames.polygons()).all()
    assert reference.compute_error(hands[39], frames[-1].rings[0]) < 0.001


def test_morph_command_selects_shapes_and_writes_gif(cli):
    ends = (f"{formlets.sample()}::{name}" for name in ("duck", "swan"))
    assert cli("morph", *ends, "-o", "out.gif", "--frames", 5)[0] == 0
    assert Image.open("out.gif").n_frames == 8
    assert "FILE::ant" in cli("morph", formlets.sample(), formlets.sample(), "-o", "out.csv")[2]


@pytest.mark.slow
@pytest.mark.parametrize("basis", BASIS_NAMES)
def test_code_warp_has_inverse_and_correct_area_change(animals, basis, rng):
    run = formlets.encode({"beetle": animals[5]}, basis=basis, k=6, y_axis="down")
    warp, points = formlets.warp_of(run, "beetle"), rng.uniform(0, 500, (7, 9, 2))
    ellipse = formlets.decode(run, k=0, tolerance=1e-7)[0]
    assert (
        reference.compute_error(get_outer_ring(formlets.decode(run)[0]), warp(get_outer_ring(ellipse))) < 1e-4
    )
    np.testing.assert_allclose(warp.inverse(warp(points)), points, atol=1e-6)
    steps = [warp(points + step) - warp(points - step) for step in 1e-4 * np.eye(2)]
    np.testing.assert_allclose(
        warp.area_change(points), np.linalg.det(np.stack(steps, axis=-1) / 2e-4), rtol=1e-4
    )


def test_registration_warps_image():
    a, b = shapely.Point(40, 50).buffer(25), shapely.box(25, 30, 85, 70)
    y, x = np.indices((100, 110)) + 0.5
    before, after = (np.dstack([shapely.contains_xy(shape, x, y)] * 3).astype(np.uint8) for shape in (a, b))
    assert np.mean(formlets.register(a, b).image(before, order=0) != after) < 0.01


def test_imputed_point_mask_persists_through_encoding(tmp_path):
    incomplete = mask_points(OVAL, slice(10, 25))
    shapes = formlets.fill_gaps({"whole": OVAL, "broken": incomplete})
    run = formlets.encode(shapes, tmp_path / "run.zarr", k=4)
    np.testing.assert_array_equal(run["gain"], formlets.complete([OVAL, incomplete], k=4)["gain"])
    for shape in (shapes["broken"], formlets.read(run.isel(outline=[1, 0]))[0]):
        assert set(as_z(shape.rings[0][~shape.guessed[0]])) == set(
            as_z(incomplete[np.isfinite(incomplete[:, 0])])
        )
    assert not shapes["whole"].guessed
