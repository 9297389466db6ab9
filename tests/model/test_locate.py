"""Locating a model's shape in images."""

import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image

import formlets
from reference import as_xy

Y, X = np.indices((110, 130)) + 0.5
UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(128) / 128)


def make_leaf(lobes):
    """Return an asymmetric complex outline with the y axis up."""
    return UNIT_CIRCLE * (
        1 + lobes * (UNIT_CIRCLE**3).real + 0.2 * (UNIT_CIRCLE**2).imag + 0.12 * (UNIT_CIRCLE**5).imag
    )


def make_posed_polygon(z, radius=30, angle=0.0, centre=65 + 55j):
    return shapely.Polygon(as_xy((z * radius * np.exp(1j * angle)).conj() + centre))


def rasterise_region(region):
    return shapely.contains_xy(region, X, Y)


def compute_overlap(first, second):
    return first.intersection(second).area / first.union(second).area


@pytest.fixture(scope="module")
def model():
    return formlets.model.fit([as_xy(make_leaf(lobes)) for lobes in np.linspace(0.15, 0.45, 9)], modes=2)


@pytest.mark.slow
@pytest.mark.parametrize("contrast", [1, -1])
def test_locate_is_robust_to_noise_and_occlusion(model, rng, contrast):
    truth = make_posed_polygon(make_leaf(0.4), angle=2.0)
    is_barred = np.abs(X - 60) < 6
    image = contrast * (rasterise_region(truth) & ~is_barred) + rng.normal(0, 0.5, X.shape)
    located = formlets.model.locate(model, image)
    assert located.polygons()[0].is_valid
    assert compute_overlap(located.polygons()[0], truth) > 0.93
    [shape] = located
    true_score = model.transform([as_xy(make_leaf(0.4))]).values[0, 0]
    assert shape.labels["PC1"] == pytest.approx(true_score, abs=0.5 * model.explained_variance_[0] ** 0.5)
    assert 0.7 < shape.labels["evidence"] < 0.99
    assert np.median(np.abs(shape.rings[0][shape.guessed[0], 0] - 60)) < 6


@pytest.mark.slow
def test_locate_command_reads_image_types_and_isolates_failures(model, cli, rng, tmp_path):
    truth = make_posed_polygon(make_leaf(0.3), 25, 4.0)
    (tmp_path / "in").mkdir()
    colours = np.where(rasterise_region(truth)[..., None], (150, 90, 90), (90, 150, 90)) + rng.normal(
        0, 15, (*X.shape, 3)
    )
    Image.fromarray(colours.astype(np.uint8)).save("in/colour.png")
    Image.fromarray(rasterise_region(truth) ^ (rng.random(X.shape) < 0.2)).save("in/damaged.png")
    Image.fromarray(rng.integers(0, 255, X.shape, np.uint8)).save("in/noise.png")
    (tmp_path / "in/broken.png").write_text("no picture")
    calibration = {"resolution": (2, 2), "metadata": {"axes": "TYX", "unit": "um"}}
    tifffile.imwrite("in/movie.tif", np.float32([rasterise_region(truth), 0 * X]), imagej=True, **calibration)
    model.save("model.zarr")
    status, _, messages = cli("model", "locate", "model.zarr", "in", "-o", "found.csv")
    assert status == 3
    for failure in (
        "'noise' in noise.png has no match to the model's shape",
        "'broken'",
        "movie.tif is blank",
    ):
        assert failure in messages
    located = formlets.read("found.csv")
    assert located.names == ["colour", "damaged", "movie/t0"]
    assert min(compute_overlap(polygon, truth) for polygon in located.polygons()[:2]) > 0.93
    assert located.polygons()[2].area == pytest.approx(truth.area / 4, rel=0.05)
    assert cli("model", "locate", "model.zarr", "in/colour.png", "-o", "in/colour.png")[0] != 0


@pytest.mark.slow
def test_start_size_and_box_restrict_search(model):
    small = make_posed_polygon(make_leaf(0.2), 12, 1.0, 22 + 25j)
    large = make_posed_polygon(make_leaf(0.4), 26, 3.0, 85 + 65j)
    image = rasterise_region(small | large)
    starts = {"boxed": shapely.box(*small.bounds), "rough": large.simplify(6).buffer(2)}
    located = formlets.model.locate(model, {"both": image}, start=starts)
    assert located.names == ["both/boxed", "both/rough"]
    assert min(map(compute_overlap, located.polygons(), (small, large), strict=True)) > 0.9
    for options in ({"max_size": 40}, {"box": small.bounds}):
        assert compute_overlap(formlets.model.locate(model, image, **options).polygons()[0], small) > 0.9


@pytest.mark.slow
def test_locate_respects_reflection_orientation_and_limit(model):
    mirrored = make_posed_polygon(-make_leaf(0.3).conj())
    assert (
        compute_overlap(
            formlets.model.locate(model, rasterise_region(mirrored), reflect=True).polygons()[0], mirrored
        )
        > 0.95
    )
    assert (
        compute_overlap(formlets.model.locate(model, rasterise_region(mirrored)).polygons()[0], mirrored)
        < 0.9
    )
    rotated = make_posed_polygon(make_leaf(0.3), angle=np.pi)
    assert (
        compute_overlap(
            formlets.model.locate(model, rasterise_region(rotated), orientation="keep").polygons()[0], rotated
        )
        < 0.9
    )
    [clamped] = formlets.model.locate(model, rasterise_region(make_posed_polygon(make_leaf(0.6))), limit=1)
    assert abs(clamped.labels["PC1"]) == pytest.approx(model.explained_variance_[0] ** 0.5)


@pytest.mark.slow
def test_examples_train_boundary_profile(model, rng):
    """The true outline lies inside a halo, whose outer edge has more contrast."""

    def render_image(region):
        return (
            0.7 * rasterise_region(region.buffer(3))
            + 0.3 * rasterise_region(region)
            + rng.normal(0, 0.05, X.shape)
        )

    regions = {
        f"e{i}": make_posed_polygon(make_leaf(lobes), 28, i)
        for i, lobes in enumerate(np.linspace(0.15, 0.45, 6))
    }
    examples = formlets.read(regions, y_axis="down")
    images = {name: render_image(region) for name, region in regions.items()}
    truth = make_posed_polygon(make_leaf(0.33), 28, 0.5)
    plain = formlets.model.locate(model, render_image(truth))
    trained = formlets.model.locate(model, render_image(truth), examples=examples, images=images)
    assert compute_overlap(trained.polygons()[0], truth) > max(
        0.94, compute_overlap(plain.polygons()[0], truth) + 0.03
    )


def test_example_outside_image_is_rejected(model):
    image = rasterise_region(make_posed_polygon(make_leaf(0.3)))
    examples = formlets.read({"a": make_posed_polygon(make_leaf(0.3), centre=900 + 55j)}, y_axis="down")
    with pytest.raises(formlets.FormletsError, match="'a' does not lie within its image"):
        formlets.model.locate(model, image, examples=examples, images={"a": image})


def test_fractional_box_warns_and_locates_nothing(model):
    with pytest.warns(formlets.FormletsWarning, match=r"0\.8 pixels long.*Give it in pixels"):
        located = formlets.model.locate(
            model, rasterise_region(make_posed_polygon(make_leaf(0.3))), box=(0.1, 0.1, 0.9, 0.9)
        )
    assert not located.usable.any()


@pytest.mark.slow
def test_level_set_model_locates_hole():
    body = make_posed_polygon(make_leaf(0.2))
    shapes = [body - shapely.Point(65, 55).buffer(radius) for radius in (0, 0, 0, 9, 11, 13)]
    shapes = [shapely.affinity.scale(shape, 1, 1 + i / 100) for i, shape in enumerate(shapes)]
    model = formlets.model.fit(shapes, kind="levelset", y_axis="down", resolution=32)
    located = formlets.model.locate(model, [rasterise_region(shapes[0]), rasterise_region(shapes[4])])
    assert located.ring_counts.tolist() == [1, 2]
    assert compute_overlap(located.polygons()[1], shapes[4]) > 0.9


def test_rigid_model_recovers_size_score():
    model = formlets.model.fit([as_xy(make_leaf(0.3) * radius) for radius in (20, 25, 30, 35)], align="rigid")
    [shape] = formlets.model.locate(model, rasterise_region(make_posed_polygon(make_leaf(0.3), 34)))
    assert shape.labels["PC1"] == pytest.approx(
        model.transform([as_xy(make_leaf(0.3) * 34)]).item(0), rel=0.1
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"box": "1,2,3"}, "left, top, right and bottom"),
        ({"box": "0,0,9,9", "min_size": 20}, "conflict with min_size"),
        ({"examples": [as_xy(UNIT_CIRCLE)]}, "must be passed together"),
        ({"pictures": np.zeros((3, 90, 90))}, "Pass several images as a list"),
    ],
)
def test_invalid_locate_options_are_rejected(model, options, message):
    with pytest.raises(formlets.OptionError, match=message):
        formlets.model.locate(model, **{"pictures": X} | options)


@pytest.mark.slow
def test_locate_reference_hands_in_noise(shared_directory, rng):
    hands = np.load(shared_directory / "data/hands/hands.npy")
    model = formlets.model.fit(hands[:30], landmarks=True)
    z = hands[33] @ [1, 1j]
    truth = make_posed_polygon((z - z.mean()) / z.std(), 34, 2.5)
    [shape] = formlets.model.locate(model, rasterise_region(truth) + rng.normal(0, 0.5, X.shape))
    assert np.abs(shape.rings[0] - shapely.get_coordinates(truth)[:-1]).mean() < 2
