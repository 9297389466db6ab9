"""Adaptive code length and overlap on branched and coiled outlines."""

import numpy as np
import pytest
import shapely
import xarray

import formlets
from formlets.coding.pursuit import methods
from formlets.kernels.codec.guide import build_guide
from reference import L_SHAPE, compute_overlap, get_outer_ring, make_comb

pytestmark = pytest.mark.slow

TURN = np.linspace(0, 1, 400)
SPIRAL = get_outer_ring(
    shapely.LineString((0.4 + 3 * TURN)[:, None] * np.c_[np.cos(19 * TURN), np.sin(19 * TURN)]).buffer(0.2)
)
FORK = np.array([0, 1, 1.9 + 0.4j, 1, 1.8 - 0.5j])
TREE = get_outer_ring(
    shapely.union_all(
        [shapely.LineString(np.c_[z.real, z.imag]).buffer(0.025) for z in FORK * np.exp(1.25j * np.c_[:5])]
    )
)
INTRICATE = {"comb": make_comb(14), "spiral": SPIRAL, "tree": TREE}
CODE_VARIABLES = ["center", "scale", "gain", "embryo", "overlap", "formlet_count"]


def encode_serially(data, **options):
    return formlets.encode(data, workers=1, **options)


def compute_overlaps(shapes, run):
    polygons = [shape if isinstance(shape, shapely.Geometry) else shapely.Polygon(shape) for shape in shapes]
    return [compute_overlap(*pair) for pair in zip(polygons, formlets.decode(run), strict=True)]


@pytest.fixture(scope="module")
def shapes():
    return {"corner": L_SHAPE, **INTRICATE}


@pytest.fixture(scope="module")
def run(shapes):
    return encode_serially(shapes)


@pytest.mark.parametrize("name", INTRICATE)
def test_guide_stages_are_simple_and_increase_in_length(name):
    ring = get_outer_ring(shapely.orient_polygons(shapely.Polygon(INTRICATE[name])))
    stages = build_guide(ring)
    polygons = [shapely.Polygon(stage.xy) for stage in stages]
    assert all(polygon.is_valid for polygon in polygons)
    assert polygons[0].area > 0.8 * polygons[0].convex_hull.area
    assert (np.diff([stage.length for stage in stages]) > 0).all()
    np.testing.assert_array_equal(stages[-1].xy, ring)


def test_default_code_length_reaches_target_overlap(shapes, run):
    np.testing.assert_allclose(run["overlap"], compute_overlaps(shapes.values(), run), atol=3e-3)
    assert (run["overlap"] >= 0.9).all()
    assert all(polygon.is_valid for polygon in formlets.decode(run))
    counts = run["gain"].notnull().sum("formlet")
    np.testing.assert_array_equal(run["formlet_count"], counts)
    np.testing.assert_array_equal(run["error_history"].notnull(), run["gain"].notnull())
    assert counts[0] == 32 < counts.max() == run.sizes["formlet"] < 200
    assert formlets.info(run)["unfaithful"] == 0


def test_simple_shapes_default_to_32_formlets(animals):
    xarray.testing.assert_equal(
        encode_serially(animals[9:12])[CODE_VARIABLES], encode_serially(animals[9:12], k=32)[CODE_VARIABLES]
    )


@pytest.mark.parametrize("options", [{"k": 32}, {"k": 45}, {"method": "descent"}])
def test_explicit_k_is_exact(options):
    run = encode_serially([make_comb(14)], **options)
    assert run["formlet_count"] == run.sizes["formlet"] == options.get("k", 32)
    assert run["overlap"] < 0.9
    assert run["flags"] == ""


@pytest.mark.parametrize(("name", "min_overlap"), [("comb", 0.93), ("spiral", 0.97), ("tree", 0.93)])
def test_pursuit_is_robust_to_perturbation(name, min_overlap, rng):
    ring = INTRICATE[name]
    rings = [ring + rng.uniform(-1e-4, 1e-4, ring.shape) for _ in range(2)]
    assert min(compute_overlaps(rings, encode_serially(rings, k=128))) > min_overlap


def test_max_error_also_requires_overlap():
    run = encode_serially([TREE], max_error=0.003)
    assert run["error"] <= 0.003
    assert compute_overlaps([TREE], run)[0] > 0.897


def test_guided_code_is_invariant_to_start_direction_and_batch(run):
    single = encode_serially({"tree": np.roll(TREE, 40, axis=0)[::-1]})
    batched = run.sel(name=["tree"]).isel(formlet=slice(single.sizes["formlet"]))
    xarray.testing.assert_equal(batched[CODE_VARIABLES], single[CODE_VARIABLES])


def test_overlap_includes_holes_and_parts():
    holed = shapely.box(-1, -2, 28, 15) - shapely.Polygon(make_comb(14))
    multipart = shapely.box(0, 0, 9, 9) | shapely.box(20, 0, 21, 1)
    run = encode_serially([holed, multipart])
    np.testing.assert_allclose(run["overlap"], compute_overlaps([holed, multipart], run), atol=5e-3)
    assert (run["overlap"] >= 0.9).all()
    assert run.sizes["formlet"] == run["formlet_count"][0] > run["gain"][0].notnull().sum()
    assert encode_serially([holed, TREE])["further_rings"][0] == run["further_rings"][0]


def test_store_holds_variable_length_codes(shapes, run, tmp_path):
    path = tmp_path / "run.zarr"
    first = encode_serially({"corner": L_SHAPE}, store=path)
    assert first.sizes["formlet"] == 32
    xarray.testing.assert_equal(
        encode_serially(shapes, store=path, append=True)[CODE_VARIABLES], run[CODE_VARIABLES]
    )
    assert xarray.open_zarr(path, consolidated=False).sizes["formlet"] == run.sizes["formlet"]
    assert formlets.stats(path)["formlet"].size == run.sizes["formlet"]
    with pytest.raises(formlets.FormletsError, match="codes were truncated"):
        formlets.stats(run.isel(formlet=slice(32)))


def test_corrupt_block_of_long_codes_is_repaired(shapes, run, tmp_path):
    path = tmp_path / "run.zarr"
    encode_serially(shapes, store=path)
    max(
        file for file in (path / "gain").rglob("c*") for file in [file, *file.rglob("*")] if file.is_file()
    ).unlink()
    with pytest.raises(formlets.FormletsError, match="damaged"):
        formlets.decode(path)
    xarray.testing.assert_equal(encode_serially(shapes, store=path)[CODE_VARIABLES], run[CODE_VARIABLES])


@pytest.mark.parametrize("is_stored", [False, True])
def test_low_overlap_is_flagged_and_reported(is_stored, monkeypatch, tmp_path):
    monkeypatch.setattr(methods, "MAX_FORMLETS", 34)
    with pytest.warns(formlets.FormletsWarning, match="1 shape did not reach an overlap of 0.9: comb"):
        run = encode_serially(
            {"corner": L_SHAPE, "comb": make_comb(14)}, store=tmp_path / "run.zarr" if is_stored else None
        )
    assert run["flags"].values.tolist() == ["", "unfaithful"]
    assert run["flags"].sel(name="comb") == "unfaithful"
    assert formlets.info(run)["unfaithful_names"] == ["comb"]
    assert len(formlets.decode(run, where="overlap > 0.9")) == 1


def test_label_named_overlap_is_prefixed():
    table = formlets.read([L_SHAPE]).with_labels({"overlap": np.array([7])})
    run = encode_serially(table, k=4)
    assert (run["label_overlap"].item(), run["overlap"].item() < 1) == (7, True)


def test_decode_returns_equally_spaced_point_array(animals):
    with pytest.warns(formlets.FormletsWarning, match="1 shape failed"):
        run = encode_serially({"a": animals[9], "nothing": np.empty((0, 2)), "b": L_SHAPE})
    with pytest.warns(formlets.FormletsWarning, match="1 shape failed"):
        points = formlets.decode(run, points=400)
    assert points.dims == ("outline", "point", "xy")
    assert points.sel(name="nothing").isnull().all()
    corner = points.sel(name="b").values
    assert compute_overlap(shapely.Polygon(corner), shapely.Polygon(L_SHAPE)) > 0.99
    steps = np.hypot(*np.diff(corner, axis=0, append=corner[:1]).T)
    assert np.median(steps) == pytest.approx(shapely.Polygon(L_SHAPE).length / 400, rel=0.02)


def test_undersampled_decoding_flags_self_intersections(run):
    with pytest.warns(formlets.FormletsWarning, match="self-intersect. None do without"):
        points = formlets.decode(run, points=16)
    is_valid = shapely.is_valid(shapely.polygons(points.values))
    assert points["flags"].values.tolist() == ["" if valid else "crossing" for valid in is_valid]


def test_decode_command_writes_point_array(cli):
    encode_serially({"a": L_SHAPE, "b": L_SHAPE * 2}, store="run.zarr", k=8)
    assert cli("decode", "run.zarr", "-o", "points.npy", "--points", 50)[0] == 0
    np.testing.assert_array_equal(np.load("points.npy"), formlets.decode("run.zarr", points=50))


def test_reference_outlines_reach_target_overlap(shared_directory):
    assert (formlets.encode(shared_directory / "data" / "intricate.csv")["overlap"] >= 0.9).all()
