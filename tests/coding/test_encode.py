"""Accuracy and invariances of encoding."""

import numpy as np
import pytest
import shapely
import xarray

import formlets
import reference
from reference import BASIS_NAMES, L_SHAPE, get_outer_ring

pytestmark = pytest.mark.slow

CODE_VARIABLES = ["center", "scale", "gain", "embryo"]
METHODS = ["fast", "refined", "best", "dictionary", "descent"]


def encode_serially(data, **options):
    return formlets.encode(data, workers=1, **options)


@pytest.mark.parametrize(
    ("method", "bound"), [("fast", 0.003), ("refined", 0.0012), ("dictionary", 0.01), ("descent", 0.009)]
)
def test_stored_error_matches_reference(animals, method, bound):
    run = encode_serially(animals[::6], method=method)
    polygons = formlets.decode(run, tolerance=1e-6)
    measured = [
        reference.compute_error(a, get_outer_ring(p)) for a, p in zip(animals[::6], polygons, strict=True)
    ]
    np.testing.assert_allclose(run["error"], measured, rtol=0.02)
    assert np.mean(measured) < bound


def test_slower_methods_have_lower_error(animals):
    fast, refined, best = (encode_serially(animals[:6], method=m, k=16)["error"].mean() for m in METHODS[:3])
    assert fast > refined > best


@pytest.mark.parametrize("basis", BASIS_NAMES)
@pytest.mark.parametrize(("method", "grid"), [*((m, None) for m in METHODS), ("fast", 20), ("best", 12)])
def test_every_method_works_with_every_basis(animals, method, grid, basis):
    run = encode_serially(animals[[24, 31]], method=method, basis=basis, k=12, grid=grid)
    assert (run["error"] < 0.75 * encode_serially(animals[[24, 31]], k=0, method="descent")["error"]).all()
    assert ("direction" in run) == (basis in ("oriented", "twisted"))
    assert all(polygon.is_valid for polygon in formlets.decode(run))


@pytest.mark.parametrize("method", METHODS)
def test_code_is_invariant_to_start_direction_and_batch(animals, method):
    ring = animals[12]
    rings = [animals[3], np.roll(ring, 77, axis=0), ring[::-1], animals[50], np.vstack([ring, ring[:1]])]
    single, batched = (
        encode_serially([ring], method=method, k=10),
        encode_serially(rings, method=method, k=10),
    )
    for row in (1, 2, 4):
        for name in (*CODE_VARIABLES, "frame"):
            np.testing.assert_array_equal(batched[name][row], single[name][0])


def test_threaded_run_matches_serial_run(animals):
    xarray.testing.assert_identical(formlets.encode(animals, workers=2, k=20), encode_serially(animals, k=20))


@pytest.mark.parametrize(("size", "offset"), [(1e-6, 0), (1e9, 0), (1, 1e9), (1e-6, 1)])
def test_decode_uses_input_coordinates(size, offset):
    run = encode_serially([L_SHAPE * size + offset])
    decoded = (get_outer_ring(formlets.decode(run)[0]) - offset) / size
    assert reference.compute_error(L_SHAPE, decoded) < 4e-4
    assert formlets.decode(run)[0].is_valid


def test_paper_frame_scales_axes_independently(animals):
    plain, stretched = (
        encode_serially([animals[0] * factor], frame="paper", k=0) for factor in ((1, 1), (1, 4))
    )
    ratios = [float(run["frame"][0, 1, 1] / run["frame"][0, 0, 0]) for run in (plain, stretched)]
    assert ratios[1] == pytest.approx(4 * ratios[0], rel=0.15)
    uniform = encode_serially([animals[0] * (1, 4)], k=0)["frame"].values[0]
    assert uniform[0, 0] == uniform[1, 1]


def test_code_is_invariant_to_y_axis_direction(animals):
    up, down = encode_serially(animals[:2], k=6), encode_serially(animals[:2] * (1, -1), k=6, y_axis="down")
    xarray.testing.assert_equal(up[CODE_VARIABLES], down[CODE_VARIABLES])
    np.testing.assert_array_equal(
        get_outer_ring(formlets.decode(down)[0]), get_outer_ring(formlets.decode(up)[0]) * (1, -1)
    )


@pytest.mark.parametrize("method", ["fast", "refined", "descent"])
def test_max_error_stops_pursuit_early(animals, method):
    goal = 0.006 if method == "descent" else 0.001
    run = encode_serially(animals[[9, 31, 77, 96]], method=method, max_error=goal)
    used = run["gain"].notnull().sum("formlet")
    assert run.sizes["formlet"] == 128
    assert (run["error"] <= goal).all()
    assert len(set(used.values)) > 1
    for ring, count in zip(animals[[9, 31, 77, 96]], used.values, strict=True):
        # The stopping rule has a margin of a few percent for the sampling error of the distance.
        assert encode_serially([ring], method=method, k=count - 1)["error"] > 0.9 * goal


def test_outlines_above_max_error_are_reported(animals):
    circle = shapely.Point(0, 0).buffer(1, 200)
    with pytest.warns(formlets.FormletsWarning, match="1 shape did not reach max_error.*'ant'"):
        run = encode_serially({"circle": circle, "ant": animals[0]}, max_error=1e-3, k=4)
    assert run["gain"].notnull().sum("formlet").values.tolist() == [0, 4]
    assert formlets.info(run)["missed_names"] == ["ant"]


def test_invalid_shapes_fail_individually():
    shapes = {
        "good": L_SHAPE,
        "gap": np.vstack([L_SHAPE[:2], [np.nan, 1], L_SHAPE[2:]]),
        "pair": [(0, 0), (1, 1), (1, 1)],
        "line": [(0, 0), (1, 1), (2, 2)],
        "nothing": np.empty((0, 2)),
        "open": shapely.LineString(L_SHAPE),
    }
    with pytest.warns(formlets.FormletsWarning, match="5 shapes failed. 'gap'"):
        run = encode_serially(shapes, k=4)
    assert run["status"].values.tolist() == [1, 2, 2, 2, 2, 2]
    for message, expected_message in zip(
        run["message"].values[1:], ["NaN", "2 distinct", "zero area", "0 distinct", "open"], strict=True
    ):
        assert expected_message in message
    with pytest.warns(formlets.FormletsWarning):
        assert [polygon.is_empty for polygon in formlets.decode(run)] == [False] + [True] * 5


def test_numerical_error_fails_only_one_outline(animals, monkeypatch):
    from formlets.coding import encode_batch as work

    original = work.BatchEncoder

    def make_failing_batch(rings, *args):
        if 6 in rings.counts:
            raise FloatingPointError("overflow")
        return original(rings, *args)

    monkeypatch.setattr(work, "BatchEncoder", make_failing_batch)
    with pytest.warns(formlets.FormletsWarning, match="could not be coded: overflow"):
        assert encode_serially([animals[0], L_SHAPE, animals[1]], k=2)["status"].values.tolist() == [1, 2, 1]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"k": -1}, "k must be"),
        ({"k": 2.5}, "whole"),
        ({"method": "quick"}, "one of"),
        ({"metod": "fast"}, "mean method"),
    ],
)
def test_invalid_options_are_rejected(options, text):
    with pytest.raises(formlets.OptionError, match=text):
        encode_serially([L_SHAPE], **options)


@pytest.mark.parametrize(
    ("data", "options", "max_mean_error", "max_error"),
    [
        ("hemera", {"method": "descent", "frame": "paper"}, 0.00476, 0.03),
        ("hemera", {"method": "dictionary", "frame": "paper"}, 0.00535, 0.03),
        ("animals", {"method": "fast"}, 0.0015, 0.009),
        ("animals", {"method": "refined"}, 0.00066, 0.004),
    ],
)
def test_error_is_within_published_bounds(shared_directory, data, options, max_mean_error, max_error):
    error = formlets.encode(shared_directory / "data" / f"{data}.npy", **options)["error"]
    assert error.mean() <= max_mean_error
    assert error.max() <= max_error


def test_twisted_basis_has_lower_error_than_gabor(animals):
    gabor, twisted = (encode_serially(animals[::12], basis=basis, k=24) for basis in ("gabor", "twisted"))
    assert twisted["error"].mean() < 0.75 * gabor["error"].mean()
    counts = formlets.stats(twisted)["formlet_count"].sum("formlet")
    twists = (twisted["direction"] > 0).sum()
    assert (
        counts.sel(sign="all") - counts.sel(sign="expanding") - counts.sel(sign="compressing") == twists > 0
    )
    with pytest.raises(formlets.FormletsError, match="edited"):
        formlets.decode(twisted.assign(direction=twisted["direction"] + 1))


@pytest.mark.parametrize("basis", ["gabor", "gaussian", "spline", "oriented"])
def test_reference_decoder_matches_decode(yardstick, animals, basis, tmp_path):
    run = encode_serially(animals[:5], store=tmp_path / "run.zarr", basis=basis, frame="paper")
    theirs = list(yardstick.curves(tmp_path / "run.zarr"))
    errors = [yardstick.error(reference.as_z(a), z) for a, z in zip(animals[:5], theirs, strict=True)]
    # The reference decoder's chords of 1e-3 cut the corners that oriented formlets produce.
    np.testing.assert_allclose(run["error"], errors, rtol=0.02, atol=1e-5 * (basis == "oriented"))
    for z, polygon in zip(theirs, formlets.decode(run), strict=True):
        assert yardstick.error(z, reference.as_z(get_outer_ring(polygon))) < 5e-5
