"""Segmentation of greyscale and colour images, small-object removal, and objects cut by the border."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image
from scipy import ndimage

import formlets
from formlets import FormletsError
from formlets.kernels.geometry.contours import rasterise_rings
from formlets.kernels.geometry.rings import make_ellipse

SIZE = (240, 320)
SEEDS = [
    make_ellipse(np.array(centre), np.array(radii))
    for centre, radii in (((60, 60), (40, 25)), ((250, 70), (20, 35)), ((170, 180), (45, 30)))
]
Y, X = np.meshgrid(*(np.linspace(-1, 1, side) for side in SIZE), indexing="ij")
LIGHTING = {"even": 1 + 0 * X, "ramp": 0.7 + 0.3 * X, "vignette": 1 - 0.28 * (X**2 + Y**2)}


def render_image(rng, background, colours, lighting="even", noise=2.0, rings=SEEDS):
    image = np.ones((*SIZE, 3)) * background
    for ring, colour in zip(rings, colours, strict=True):
        cover = ndimage.gaussian_filter(rasterise_rings([ring], SIZE).astype(float), 0.8)[..., None]
        image += cover * (colour - image)
    image = image * LIGHTING[lighting][..., None] + noise * rng.normal(size=image.shape)
    return np.clip(image, 0, 255).round().astype(np.uint8)


def compute_overlaps(shapes, rings=SEEDS):
    union = shapely.union_all(shapes.polygons())
    return [(truth := shapely.Polygon(ring)).intersection(union).area / truth.area for ring in rings] + [
        shapely.MultiPolygon([*map(shapely.Polygon, rings)]).area / union.area
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["in.png", "in.jpg"])
@pytest.mark.parametrize("noise", [0, 5])
@pytest.mark.parametrize("lighting", LIGHTING)
@pytest.mark.parametrize(
    ("background", "colours"),
    [
        (235, [(40, 90, 30)] * 3),
        (25, [170] * 3),
        (230, [125] * 3),
        ((60, 130, 200), [(190, 100, 60)] * 3),
        (128, [20, 240, 20]),
    ],
    ids=["leaves on white", "otoliths on black", "grey on grey", "equally bright colours", "dark and light"],
)
def test_segmentation_needs_no_threshold(tmp_path, rng, background, colours, lighting, noise, name):
    Image.fromarray(render_image(rng, background, colours, lighting, noise)).save(tmp_path / name)
    shapes = formlets.read(tmp_path / name)
    assert (len(shapes), len(shapes.rings)) == (3, 3)
    # A one-pixel offset changes these areas by 7%, so the tolerance is half a pixel.
    assert compute_overlaps(shapes) == pytest.approx([1] * 4, abs=0.035)


def test_low_contrast_object_is_detected_beside_dark_objects(rng):
    shapes = formlets.read(render_image(rng, 240, [20, 180, 20]), mask="binary")
    assert compute_overlaps(shapes) == pytest.approx([1] * 4, abs=0.035)


def test_densely_packed_objects_are_segmented(rng):
    rings = [make_ellipse(np.array([x, y]), 15.0) for x in range(20, 320, 40) for y in range(20, 240, 40)]
    shapes = formlets.read(render_image(rng, 230, [(50, 90, 40)] * 48, "ramp", rings=rings), mask="binary")
    assert [polygon.area for polygon in shapes.polygons()] == pytest.approx([np.pi * 15**2] * 48, rel=0.06)


def test_background_only_image_is_rejected(tmp_path, rng):
    Image.fromarray(render_image(rng, 220, [], "ramp", rings=[])).save(tmp_path / "in.png")
    with pytest.raises(FormletsError, match="contains only background"):
        formlets.read(tmp_path / "in.png")


def test_images_with_masks_are_not_segmented(tmp_path, rng):
    Image.fromarray(render_image(rng, 235, [40] * 3)).save(tmp_path / "a.jpg")
    Image.fromarray(rasterise_rings(SEEDS, SIZE)).save(tmp_path / "a_mask.png")
    summary = formlets.info(tmp_path)
    assert (summary["usable"], summary["failures"][0]["name"]) == (3, "a.jpg")


def save_scans(directory):
    """Save five scans of a leaf (the second with a speck), one of only a speck, and one scaled-down leaf."""
    speck = make_ellipse(np.array([290, 30]), 3.0)
    for number, rings in enumerate([SEEDS[2:], [SEEDS[2], speck], *[SEEDS[2:]] * 3, [speck]]):
        Image.fromarray(rasterise_rings(rings, SIZE)).save(directory / f"scan{number}.png")
    Image.fromarray(rasterise_rings([SEEDS[2] / 10], (24, 32))).save(directory / "small.png")


def test_small_objects_are_left_out_and_counted(tmp_path):
    save_scans(tmp_path)
    names = [*(f"scan{number}" for number in range(5)), "small"]
    shapes = formlets.read(tmp_path)
    assert (shapes.names, shapes.left_out, shapes.labels) == (names, {"specks of dust": 2}, {})
    run = formlets.encode(tmp_path, tmp_path / "run.zarr", k=1)
    assert (run["name"].values.tolist(), formlets.info(run)["left_out"]) == (names, {"specks of dust": 2})
    assert formlets.read(run).polygons() == shapes.polygons()
    assert len(formlets.read(tmp_path, min_area=0)) == 8


def test_small_object_filter_spares_labels_and_numerous_objects():
    labels = rasterise_rings(SEEDS[2:], SIZE) * 2
    labels[5:9, 5:9] = 3
    assert len(formlets.read(labels, mask="labels")) == 2
    labels[20:80:6, 20:200:6] = labels[21:80:6, 20:200:6] = 1
    assert len(formlets.read(ndimage.binary_dilation(labels, np.ones((3, 3))), mask="binary")) == 302


SCANNER = [(271, "s", 0, "Scanner Inc.")]


@pytest.mark.parametrize(
    ("save_options", "options", "side", "unit"),
    [
        ({"resolution": (254, 254)}, {}, 1, ""),
        ({"resolution": (72, 72), "extratags": SCANNER}, {}, 1, ""),
        ({"resolution": (254, 254), "extratags": SCANNER}, {}, 0.1, "mm"),
        ({"resolution": (254, 254)}, {"pixel_size": "file"}, 0.1, "mm"),
        ({"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}, {}, 0.5, "µm"),
        ({}, {"pixel_size": "127 DPI"}, 0.2, "mm"),
        ({}, {"pixel_size": 3}, 3, "scaled"),
    ],
)
def test_resolution_tag_is_used_only_if_plausible(tmp_path, save_options, options, side, unit):
    tifffile.imwrite(tmp_path / "in.tif", np.pad(np.ones((10, 10), np.uint8), 5), **save_options)
    shapes = formlets.read(tmp_path / "in.tif", **options)
    assert (shapes.polygons()[0].area, shapes[0].unit) == (pytest.approx(99.5 * side**2), unit)


@pytest.mark.parametrize(
    "options",
    [{"threshold": 9}, {"channel": 0}, {"pixel_size": "file"}, {"source_size": "9x9"}, {"pixel_size": "-1"}],
)
def test_inapplicable_read_options_are_rejected(options):
    with pytest.raises(formlets.OptionError, match=next(iter(options))):
        formlets.read(SEEDS, **options)


def test_previews_show_outlines_and_are_excluded_from_input(cli, tmp_path, rng):
    (tmp_path / "scans").mkdir()
    Image.fromarray(render_image(rng, 235, [40] * 3)).save("scans/tray.jpg")
    for _ in range(2):
        status, text, _ = cli("info", "scans", "--preview", "scans/checks", "--pixel-size", "0.1mm")
        assert (status, text.split()[0]) == (0, "3")
    preview = np.asarray(Image.open("scans/checks/tray.png"))
    outline_pixels = np.argwhere((preview == (0, 224, 255)).all(axis=2))[:, ::-1] * SIZE[1] / preview.shape[1]
    outlines = shapely.multilinestrings([*map(shapely.linearrings, SEEDS)])
    assert shapely.hausdorff_distance(shapely.multipoints(outline_pixels), outlines) < 2.5
    Image.new("L", (9, 9)).save("tray.png")
    assert "is not a preview" in cli("info", "scans", "--preview", ".")[2]


@pytest.mark.slow
def test_models_and_stats_exclude_cut_shapes(cli):
    rings = [
        *SEEDS,
        make_ellipse(np.array([0, 180]), 40.0),
        make_ellipse(np.array([300, 200]), np.array([9, 15])),
    ]
    Image.fromarray(rasterise_rings(rings, SIZE)).save("in.png")
    cut = {"shapes that an image's border cuts": 1}
    model = formlets.PointModel(modes=2)
    assert len(model.fit_transform("in.png")) == 5
    assert (model.dataset_.sizes["shape"], formlets.info(model.dataset_)["left_out"]) == (4, cut)
    assert [formlets.align("in.png", keep_cut=keep).sizes["shape"] for keep in (False, True)] == [4, 5]
    run = formlets.encode("in.png", "run.zarr", k=2)
    assert [int(formlets.stats(run, keep_cut=keep)["count"]) for keep in (False, True)] == [4, 5]
    for command in (["stats"], ["model", "fit"]):
        status, _, text = cli(*command, "run.zarr", "-o", "out.zarr", "--overwrite")
        assert (status, "Left out: 1 shapes that an image's border cuts" in text) == (0, True)
        assert "of 5 shapes" in cli(*command, "run.zarr", "-o", "out.zarr", "--overwrite", "--keep-cut")[2]
    with pytest.raises(FormletsError, match="cuts every shape"):
        formlets.stats(run, where="cut")


def test_reference_scans_are_segmented(shared_directory):
    leaves = formlets.read(shared_directory / "data/images/scans/malus_1.jpg")
    areas = np.sort(shapely.area(leaves.polygons()))
    assert (len(leaves), leaves[0].unit) == (9, "")
    assert areas[0] < areas[1] / 4 < areas[-1] / 4 < areas[1]
    otolith, _card = sorted(
        formlets.read(shared_directory / "data/images/scans/otolith.jpg").polygons(), key=lambda p: -p.area
    )
    assert otolith.area == pytest.approx(71_000, rel=0.03)


@pytest.mark.slow
def test_threaded_reading_preserves_warning_filters(tmp_path):
    for number in range(200):
        Image.fromarray(np.pad(np.full((6, 6), 255, "u1"), 4)).save(tmp_path / f"{number}.png", dpi=(72, 72))
    formlets.read(tmp_path / "0.png")
    before = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        assert sum(map(len, pool.map(formlets.read, sorted(tmp_path.iterdir())))) == 200
    assert warnings.filters == before
