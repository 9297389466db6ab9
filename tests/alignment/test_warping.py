"""Registration, morphing, landmark transfer and texture warping."""

import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.interpolate import RBFInterpolator

import formlets
import reference
from formlets import FormletsError, FormletsWarning
from formlets.kernels.codec import shifts
from reference import as_xy, as_z
from synthetic_shapes import make_paws, make_random_poses

pytestmark = pytest.mark.filterwarnings("ignore:.*fit better mirrored")
seeds = st.integers(0, 2**32 - 1)


def make_random_chain(rng, count, bound_fraction):
    radii = rng.uniform(0.3, 2, count)
    vectors = bound_fraction * shifts.BOUND * radii * np.exp(7j * rng.random(count))
    return np.c_[rng.uniform(-1, 1, (count, 2)), radii, as_xy(vectors)]


@pytest.mark.slow
@given(seeds)
def test_shifts_have_inverse_and_correct_area_change(seed):
    rng = np.random.default_rng(seed)
    chain = make_random_chain(rng, 6, 0.9)
    xy = rng.uniform(-2, 2, (50, 2))
    moved, factors = shifts.shift_points(chain, xy)
    restored, inverse_factors = shifts.shift_points(chain, moved, inverse=True)
    np.testing.assert_allclose(restored, xy, atol=1e-8)
    np.testing.assert_allclose(factors * inverse_factors, 1, rtol=1e-6)
    u, v = (
        (shifts.shift_points(chain, xy + step)[0] - shifts.shift_points(chain, xy - step)[0]) / 2e-6
        for step in 1e-6 * np.eye(2)
    )
    np.testing.assert_allclose(factors, u[:, 0] * v[:, 1] - u[:, 1] * v[:, 0], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("bound_fraction", "folds"), [(0.99, False), (1.01, True)])
def test_shift_bound_is_tight(rng, bound_fraction, folds):
    grid = np.moveaxis(np.mgrid[-3:3:600j, -3:3:600j], 0, -1)
    assert (shifts.shift_points(make_random_chain(rng, 1, bound_fraction), grid)[1].min() < 0) == folds


def sample_interior_points(ring):
    grid = np.stack(np.meshgrid(*np.linspace(ring.min(axis=0), ring.max(axis=0), 40).T), -1).reshape(-1, 2)
    return grid[shapely.contains_xy(shapely.Polygon(ring), *grid.T)]


def compute_ring_overlap(first, second):
    return reference.compute_overlap(*(shapely.make_valid(shapely.Polygon(ring)) for ring in (first, second)))


@pytest.mark.parametrize("row", [0, 25, 50, 75])
def test_affine_copy_registers_without_distortion(animals, row):
    matrix = np.array([[0.4, 1.3], [-0.8, 0.2]])
    warp = formlets.register(animals[row], np.roll(animals[row] @ matrix + 30, 77, axis=0))
    inside = sample_interior_points(animals[row])
    assert np.log(warp.area_change(inside)).std() < 0.01
    np.testing.assert_allclose(warp(inside), inside @ matrix + 30, atol=1)


@pytest.mark.slow
def test_registration_matches_parts_without_folding(rng):
    z, tips = map(make_random_poses(rng, 6), make_paws(rng, 6))
    for first, second in [(0, 1), (2, 3), (4, 5)]:
        warp = formlets.register(as_xy(z[first]), as_xy(z[second]))
        assert compute_ring_overlap(warp(as_xy(z[first])), as_xy(z[second])) > 0.99
        assert np.abs(as_z(warp(as_xy(tips[first]))) - tips[second]).max() < 0.06 * z[second].std()
        inside = sample_interior_points(as_xy(z[first]))
        assert warp.area_change(inside).min() > 0
        assert np.log(warp.area_change(inside)).std() < 0.4
        np.testing.assert_allclose(warp.inverse(warp(inside)), inside, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "max_distortion", "min_overlap"), [("hands/outlines", 0.25, 0.99), ("horses", 0.75, 0.95)]
)
def test_reference_pairs_register_with_low_distortion(
    shared_directory, scores, file, max_distortion, min_overlap
):
    outlines = scores.scrambled(np.load(shared_directory / f"data/{file}.npz")["outlines"][:16])
    distortions = []
    overlaps = []
    for first, second in zip(outlines[::2], outlines[1::2], strict=True):
        warp = formlets.register(first, second)
        assert scores.area_change(warp, scores.inside(first)).min() > 0
        distortions.append(scores.distortion(warp, scores.inside(first)))
        overlaps.append(compute_ring_overlap(warp(first), second))
    assert np.mean(distortions) < max_distortion
    assert np.mean(overlaps) > min_overlap


@pytest.mark.slow
@pytest.mark.parametrize("rows", [(0, 1), (10, 60), (33, 90)])
def test_morph_is_symmetric_with_equal_steps(animals, rows):
    first, second = animals[list(rows)]
    forward = np.array(formlets.morph(first, second, frames=9).polygons())
    backward = np.array(formlets.morph(second, first, frames=9).polygons())
    assert shapely.is_valid(forward).all()
    assert shapely.hausdorff_distance(forward[[0, -1]], shapely.polygons([first, second])).max() < 1e-6
    assert shapely.hausdorff_distance(forward, backward[::-1]).max() < 1e-6
    steps = shapely.hausdorff_distance(forward[1:], forward[:-1])
    assert np.abs(steps / steps.mean() - 1).max() < 0.15


@pytest.mark.slow
def test_default_model_samples_are_valid(animals, cli):
    np.save("animals.npy", animals)
    assert cli("model", "fit", "animals.npy", "-o", "default.zarr")[0] == 0
    samples = formlets.model.sample("default.zarr", 100, seed=1)
    assert shapely.is_valid(
        shapely.polygons([shapely.linearrings(shape.rings[0]) for shape in samples])
    ).all()
    messages = cli("model", "fit", "animals.npy", "--kind", "points", "-o", "points.zarr")[2]
    assert "of 100 random shapes from it cross themselves" in messages
    with pytest.warns(FormletsWarning, match="self-intersect"):
        samples = formlets.model.sample("points.zarr", 100, seed=1)
    is_simple = [shapely.LinearRing(shape.rings[0]).is_simple for shape in samples]
    assert samples.has_flag("crossing").tolist() == [not each for each in is_simple]


@pytest.mark.parametrize("y_axis", ["up", "down"])
def test_landmarks_transfer_on_and_inside_outline(rng, y_axis):
    z, tips = make_paws(rng, 20)
    z, truth = map(
        make_random_poses(rng, 20), (z, np.c_[tips, np.zeros(20), 0.5 * tips[:, 0] / abs(tips[:, 0])])
    )
    z[4] = z[4].conj()
    truth[4] = truth[4].conj()
    shapes = formlets.read({f"s{row}": as_xy(ring) for row, ring in enumerate(z)}, y_axis=y_axis)
    examples = {f"s{row}": as_xy(truth[row]) for row in (4, 7, 11)}
    landmarks = formlets.model.landmark(formlets.model.fit(shapes, reflect=True), shapes, examples=examples)
    errors = np.abs(as_z(np.array(landmarks)) - truth) / z.std(axis=1, keepdims=True)
    assert errors[:, :4].max() < 0.06
    assert errors[:, 4:].mean() < 0.06
    assert errors[[4, 7, 11]].max() == 0
    assert np.flatnonzero(landmarks.labels["marked"]).tolist() == [4, 7, 11]


@pytest.mark.slow
def test_landmark_transfer_is_as_accurate_as_thin_plate_spline(shared_directory):
    data = np.load(shared_directory / "data/grapes.npz")
    shapes = {f"leaf{row}": ring for row, ring in enumerate(data["outlines"])}
    examples = {f"leaf{row}": data["inside"][row] for row in range(5)}
    landmarks = np.array(formlets.model.landmark(formlets.model.fit(shapes), shapes, examples=examples))
    points = formlets.correspond(shapes)["points"].values
    by_spline = [
        np.mean([RBFInterpolator(points[row], target)(data["inside"][row]) for row in range(5)], axis=0)
        for target in points[5:]
    ]
    radii = as_z(data["outlines"][5:]).std(axis=1, keepdims=True)
    ours, theirs = (np.abs(as_z(each - data["inside"][5:])) / radii for each in (landmarks[5:], by_spline))
    assert ours.mean() <= theirs.mean()


@pytest.fixture
def paw_images(rng, cli, tmp_path):
    """Write paw masks, images at twice their scale with a red first finger tip, and a fitted model."""
    z, tips = make_paws(rng, 8)
    turns = 25 * np.exp(2j * np.pi * rng.random((8, 1)))
    for directory in ("masks", "photos"):
        (tmp_path / directory).mkdir()
    for row, (ring, tip) in enumerate(
        zip(z * turns + 80 + 80j, (tips * turns)[:, 0] + 80 + 80j, strict=True)
    ):
        y, x = np.mgrid[:160, :160] + 0.5
        Image.fromarray(shapely.contains_xy(shapely.Polygon(as_xy(ring)), x, y)).save(f"masks/p{row}.png")
        y, x = (np.mgrid[:320, :320] + 0.5) / 2
        is_red = np.abs(x + 1j * y - tip) < 12
        Image.fromarray(np.where(is_red[..., None], [255, 0, 0], [0, 0, 255]).astype("u1")).save(
            f"photos/p{row}.png"
        )
    assert cli("model", "fit", "masks", "-o", "model.zarr")[0] == 0


def test_texture_warps_images_to_mean_shape(paw_images, cli):
    assert cli("model", "texture", "model.zarr", "masks", "--images", "photos", "-o", "textures.zarr")[0] == 0
    textures = formlets.open("textures.zarr")
    assert textures["texture"].dims == ("shape", "row", "column", "band")
    assert (textures["mean"][..., 0].notnull() == textures["inside"]).all()
    np.testing.assert_allclose(textures["mean"], textures["texture"].mean("shape"), atol=1e-3)
    red = textures["mean"].values[..., 0]
    # After warping, the specimens' red regions largely coincide.
    assert (red > 250).sum() > 0.3 * (red > 64).sum() > 0
    assert formlets.info(textures)["shapes"] == formlets.info("textures.zarr")["shapes"] == 8
    formlets.label("textures.zarr", pd.DataFrame({"name": textures["name"].values, "sex": ["f", "m"] * 4}))
    assert formlets.open("textures.zarr")["texture"].groupby("sex").mean().sizes["sex"] == 2


def test_missing_or_mismatched_image_is_reported(paw_images, tmp_path):
    (tmp_path / "photos/p2.png").unlink()
    Image.new("RGB", (320, 100)).save("photos/p5.png")
    with pytest.warns(FormletsWarning, match="p2.*p5"):
        textures = formlets.model.texture("model.zarr", "masks", images="photos")
    assert np.flatnonzero(textures["texture"].isnull().all(["row", "column", "band"])).tolist() == [2, 5]
    assert "different aspect ratio" in textures["message"].values[5]
    with pytest.raises(FormletsError, match="nowhere"):
        formlets.model.texture("model.zarr", "masks", images="nowhere")
