"""Basic measures, Fourier descriptors, signatures and measurement tables."""

import json

import anndata
import numpy as np
import openpyxl
import pandas
import pytest
import shapely
from skimage import measure as skimage_measure

import formlets
from formlets import FormletsError, OptionError, Shape
from formlets.engine import chunks
from reference import L_SHAPE, as_xy, as_z
from synthetic_shapes import make_paws, make_random_poses

Y, X = np.mgrid[:200, :200] + 0.5


def compute_signatures(shapes):
    return formlets.measure(shapes, features="signature").filter(like="signature_").to_numpy()


def test_basic_measures_match_shapely(animals):
    polygons = [
        *shapely.polygons(animals[:20]),
        shapely.box(0, 0, 9, 4) - shapely.box(1, 1, 3, 2) | shapely.box(11, 0, 12, 1),
    ]
    table = formlets.measure(polygons)
    hulls = shapely.convex_hull(polygons)
    expected = {
        "area": shapely.area(polygons),
        "perimeter": shapely.length(polygons),
        "convex_area": shapely.area(hulls),
        "solidity": shapely.area(polygons) / shapely.area(hulls),
        "centroid_y": shapely.get_y(shapely.centroid(polygons)),
        "max_x": shapely.bounds(polygons)[:, 2],
        "circularity": 4 * np.pi * shapely.area(polygons) / shapely.length(polygons) ** 2,
    }
    for name, values in expected.items():
        np.testing.assert_allclose(table[name], values, rtol=1e-9, err_msg=name)
    np.testing.assert_allclose(
        table["convexity"][:20], shapely.length(hulls)[:20] / expected["perimeter"][:20]
    )
    assert table.iloc[-1][["parts", "holes", "hole_area"]].tolist() == pytest.approx([2, 1, 2])


@pytest.mark.slow
def test_mask_measures_match_regionprops():
    z = (X - 90 + 1j * (Y - 105)) * np.exp(-0.5j)
    mask = (z.real / 80) ** 2 + (z.imag / 30) ** 2 < 1
    ours = formlets.measure(mask, mask="binary").iloc[0]
    [theirs] = skimage_measure.regionprops(mask.astype(int))
    pairs = {
        "area": "area",
        "major_axis": "axis_major_length",
        "minor_axis": "axis_minor_length",
        "eccentricity": "eccentricity",
        "feret_max": "feret_diameter_max",
    }
    for name, theirs_name in pairs.items():
        assert ours[name] == pytest.approx(theirs[theirs_name], rel=3e-3), name
    # scikit-image has its origin at the first pixel's centre, and measures angles from the row axis.
    assert (ours["centroid_y"] - 0.5, ours["centroid_x"] - 0.5) == pytest.approx(theirs.centroid, abs=0.02)
    assert ours["orientation"] == pytest.approx(90 - np.degrees(theirs.orientation), abs=0.1)


@pytest.mark.parametrize("degrees", [0, 5, 22.5, 45])
@pytest.mark.parametrize("pixel", [(1, 1), (0.5, 0.25)])
def test_mask_perimeter_is_corrected_for_pixelation(degrees, pixel):
    z = ((X - 100.3) * pixel[0] + 1j * (Y - 99.8) * pixel[1]) * np.exp(1j * np.radians(degrees)) / min(pixel)
    options = {"mask": "binary", "pixel_size": f"{pixel[0]}x{pixel[1]}um"}
    disc = formlets.measure(np.abs(z) < 40 + degrees / 10, **options).iloc[0]
    square = formlets.measure(np.maximum(np.abs(z.real), np.abs(z.imag)) < 60, **options).iloc[0]
    # As polygons, the disc would be 5% too long, and the square up to 8%.
    assert disc["perimeter"] / min(pixel) == pytest.approx(2 * np.pi * (40 + degrees / 10), rel=0.01)
    assert square["perimeter"] / min(pixel) == pytest.approx(480, rel=0.015)
    assert disc["unit"] == "µm"


def test_perimeter_smoothing_applies_only_to_pixel_outlines():
    is_inside = np.hypot(X - 100, Y - 100) < 30
    traced = shapely.union_all(shapely.box(X - 0.5, Y - 0.5, X + 0.5, Y + 0.5)[is_inside])
    comb = shapely.union_all(
        [shapely.box(0, 0, 41, 2), *(shapely.box(x, 0, x + 1, 3) for x in range(0, 41, 2))]
    )
    octagon = shapely.Polygon([(1, 0), (5, 0), (6, 1), (6, 4), (5, 5), (1, 5), (0, 4), (0, 1)])
    perimeters = formlets.measure([traced, comb, octagon])["perimeter"].to_numpy()
    assert perimeters[0] == pytest.approx(2 * np.pi * 30, rel=0.007)
    assert perimeters[1:] == pytest.approx([comb.length, octagon.length])


def test_symmetry_and_roughness(rng):
    angles = 2 * np.pi * np.arange(600) / 600
    egg = (1 + 0.2 * np.cos(angles) + 0.2 * np.cos(2 * angles)) * np.exp(1j * angles)
    toothed = egg * (1 + 0.02 * np.cos(60 * angles))
    table = formlets.measure([*as_xy(make_random_poses(rng, 2)(np.array([egg, toothed]))), L_SHAPE])
    assert table["symmetry"].to_numpy()[:2] == pytest.approx(1, abs=1e-3)
    assert table["symmetry"].iloc[2] < 0.95
    assert table["roughness"].iloc[0] < 0.005 < 0.15 < table["roughness"].iloc[1]
    assert len(formlets.read(as_xy(np.array([egg, toothed])), where="roughness > 0.1 and feret_max > 2")) == 1


@pytest.mark.slow
def test_fourier_descriptors_match_ktch(animals):
    harmonic = pytest.importorskip("ktch.harmonic")
    ours = formlets.measure(animals[:12], features="fourier", harmonics=6).filter(like="fourier_").to_numpy()
    theirs = harmonic.EllipticFourierAnalysis(6).fit_transform(animals[:12]).reshape(12, 4, 7)[:, :, 1:]
    # The axis lengths of each harmonic's ellipse are invariant to rotation and start point.
    ours_axes = np.linalg.svd(ours.reshape(12, 6, 2, 2), compute_uv=False)
    theirs_axes = np.linalg.svd(theirs.swapaxes(1, 2).reshape(12, 6, 2, 2), compute_uv=False)
    np.testing.assert_allclose(ours_axes, theirs_axes, atol=1e-9)


@pytest.mark.parametrize("y_axis", ["up", "down"])
def test_fourier_descriptors_have_consistent_orientation(rng, y_axis):
    z = make_random_poses(rng, 30)(make_paws(rng, 30)[0])
    outlines = as_xy(z.conj() if y_axis == "down" else z)
    table = formlets.measure(outlines, features="fourier", harmonics=30, y_axis=y_axis)
    a, b, c, d = table.filter(like="fourier_").to_numpy().reshape(30, 30, 4).transpose(2, 0, 1)
    phases = np.outer(np.arange(1, 31), np.linspace(0, 2 * np.pi, 256, endpoint=False))
    reconstructed = (a + 1j * c) @ np.cos(phases) + (b + 1j * d) @ np.sin(phases)
    assert np.abs(reconstructed - reconstructed.mean(axis=0)).mean(axis=1).max() < 0.3 * reconstructed.std()
    # The reconstructions have the handedness of the displayed outlines.
    both = formlets.align([as_xy(reconstructed[0]), as_xy(z[0])], reflect=True)
    assert both["mirrored"][0] == both["mirrored"][1]


def test_signature_is_invariant_to_pose_start_direction_and_reflection(animals, rng):
    z = np.roll(make_random_poses(rng, 20)(as_z(animals[:20])), 77, axis=1)
    expected = compute_signatures(animals[:20])
    for same in (z, z[:, ::-1], z.conj()):
        np.testing.assert_allclose(compute_signatures(as_xy(same)), expected, atol=1e-5)
    assert np.array_equal(compute_signatures(np.roll(animals[:20], 5, axis=1)[::-1, ::-1])[::-1], expected)


def test_signature_is_continuous(rng):
    """The farthest vertex, where sampling starts, moves to another finger during the sequence."""
    paw = make_paws(rng, 1)[0][0]
    frames = [as_xy(paw) * (1, 1.01**step) for step in range(80)]
    steps = np.linalg.norm(np.diff(compute_signatures(frames), axis=0), axis=1)
    assert len({np.abs(as_z(frame) - as_z(frame).mean()).argmax() // 20 for frame in frames}) > 1
    assert steps.max() < 3 * np.median(steps)


def test_features_of_degenerate_shapes_are_finite():
    sliver = shapely.box(0, 0, 1e4, 1e-2)
    ring = shapely.Point(1e9, 0).buffer(1, 64) - shapely.Point(1e9, 0).buffer(0.5)
    table = formlets.measure(
        [sliver, ring, shapely.Polygon([(0, 0), (1e-9, 0), (0, 1e-9)])], features="basic,signature,fourier"
    )
    assert np.isfinite(table.select_dtypes("number").to_numpy()).all()
    assert table["signature_hole_share"].tolist() == pytest.approx([0, 0.25, 0], abs=1e-3)


@pytest.fixture
def labelled_shapes(animals):
    shapes = [
        Shape(f"s{i}", [animals[i]], labels={"well": "AB"[i % 2], "drug": "=x" * (i % 2), "area": i})
        for i in range(9)
    ]
    return [
        *shapes[:4],
        Shape("flat", [L_SHAPE * (1, 0)], labels={"well": "A", "drug": "", "area": 9}),
        *shapes[4:],
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:1 shape failed")
@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx", ".h5ad"])
def test_table_formats_contain_same_rows(labelled_shapes, cli, suffix, monkeypatch):
    expected = formlets.measure(labelled_shapes)
    formlets.convert(labelled_shapes, "in.zarr")
    monkeypatch.setattr(chunks, "MAX_CHUNK_ROWS", 1)
    status, output, _ = cli("measure", "in.zarr", "-o", f"out{suffix}", "--json", "--workers", 1)
    assert (status, json.loads(output)["failures"][0]["name"]) == (3, "flat")
    if suffix == ".h5ad":
        data = anndata.read_h5ad("out.h5ad")
        table = data.obs.join(data.to_df())
    else:
        read = {".csv": pandas.read_csv, ".parquet": pandas.read_parquet, ".xlsx": pandas.read_excel}[suffix]
        table = read(f"out{suffix}").set_index("name")
    assert list(table)[:6] == ["source", "id", "flags", "well", "drug", "label_area"]
    assert table.index.tolist() == expected.index.tolist()
    np.testing.assert_allclose(table["solidity"], expected["solidity"])
    assert "zero area" in table.loc["flat", "message"]
    if suffix == ".xlsx":
        assert {cell.data_type for cell in openpyxl.load_workbook("out.xlsx").active["F"] if cell.value} == {
            "s"
        }


@pytest.mark.filterwarnings("ignore:1 shape failed")
def test_profiles_are_group_means(labelled_shapes, monkeypatch):
    table = formlets.measure(labelled_shapes)
    monkeypatch.setattr(chunks, "MAX_CHUNK_ROWS", 1)
    profiles = formlets.measure(labelled_shapes, by="well", workers=1)
    np.testing.assert_allclose(profiles["area"], table.groupby("well")["area"].mean())
    np.testing.assert_allclose(profiles["solidity_sd"], table.groupby("well")["solidity"].std())
    assert (profiles["count"].tolist(), profiles["drug"].tolist()) == ([5, 4], ["", "=x"])
    assert not {"orientation", "label_area"} & {*profiles}


def test_measuring_run_adds_error_columns(labelled_shapes):
    run = formlets.encode(labelled_shapes[:4], method="fast", k=8)
    table = formlets.measure(run, where="well == 'B'")
    np.testing.assert_array_equal(table["error_4"], run["error_history"].sel(formlet=4, name=["s1", "s3"]))
    assert table["error_16"].isna().all()


def test_result_tables_are_not_read_as_shapes(animals, cli):
    np.save("a.npy", animals[:5])
    for arguments in (
        ("measure", "-o", "m.xlsx"),
        ("search", "-o", "hits.csv"),
        ("distances", "-o", "d.npy"),
    ):
        assert cli(*arguments, "a.npy")[0] == 0
    assert len(formlets.read(".")) == 5


def test_invalid_measure_options_are_rejected(animals):
    for options in (
        {"features": "zernike"},
        {"harmonics": 5},
        {"keep_cut": True},
        {"output": "x.zarr"},
        {"by": "well"},
    ):
        with pytest.raises(OptionError):
            formlets.measure(animals[:3], **options)
    with pytest.raises(FormletsError, match="No shape has a usable outline"):
        formlets.measure(animals[:3], kind="landmarks")


@pytest.mark.slow
def test_repair_of_rotated_retraced_outline_preserves_area(rng):
    """Rotation separates retraced edges by a rounding error, which can make the default repair fail."""
    cells = formlets.read(formlets.sample("cells"))
    table = pandas.read_csv(formlets.sample("cells")).set_index("name")
    for name in ("cell033", "cell324", "cell519"):
        z = as_z(table.loc[name, ["x", "y"]].to_numpy(float))
        dense = (z[:, None] + np.arange(3) / 3 * (np.roll(z, -1) - z)[:, None]).ravel()
        areas = formlets.measure(as_xy(dense * np.exp(2j * np.pi * rng.random((25, 1)))))["area"]
        np.testing.assert_allclose(areas, formlets.measure(cells[[name]])["area"].item(), rtol=0.01)
