"""Statistics of runs, and the quality of models."""

import json
import shutil

import numpy as np
import pytest
import shapely
import xarray
from scipy import stats

import formlets
from formlets import FormletsError, PointModel, Shape
from formlets.engine import chunks
from formlets.statistics import run_statistics as statistics
from reference import L_SHAPE, as_xy, as_z

pytestmark = pytest.mark.filterwarnings("ignore:1 shape failed")


@pytest.fixture(scope="module")
def shapes(animals):
    frame = shapely.box(0, 0, 8, 2) - shapely.box(1, 0.5, 7, 1.5)
    special_shapes = [
        Shape.of_polygons("frame", [frame], labels={"kind": "b"}),
        Shape("flat", [L_SHAPE * (1, 0)]),
    ]
    return [
        *special_shapes,
        *(Shape(str(i), [xy], labels={"kind": "ab"[i % 2]}) for i, xy in enumerate(animals[:9])),
    ]


@pytest.mark.filterwarnings("ignore:.*did not reach")
def test_statistics_match_plain_xarray(shapes):
    run = formlets.encode(shapes, method="fast", k=12, max_error=0.004)
    result = formlets.stats(run, by="kind").sel(group="b")
    group_run = run.isel(outline=(run["kind"] == "b").values)
    assert (result["count"], result.attrs["left_out"]) == (5, {"failed": 1})
    np.testing.assert_allclose(result["scale_mean"].sel(sign="all"), group_run["scale"].mean("outline"))
    np.testing.assert_allclose(
        result["gain_sem"].sel(sign="all")[:3], stats.sem(np.abs(group_run["gain"][:, :3]), nan_policy="omit")
    )
    compressing = (-group_run["gain"] / group_run["scale"]).where(group_run["gain"] < 0)
    np.testing.assert_allclose(
        result["relative_gain_mean"].sel(sign="compressing"), compressing.mean("outline")
    )
    np.testing.assert_allclose(result["error_history_mean"], group_run["error_history"].mean("outline"))
    x, y = np.clip(group_run["center"].values[group_run["gain"].notnull()], -0.499, 0.499).T
    np.testing.assert_array_equal(
        result["location_histogram"], np.histogram2d(y, x, 40, [[-0.5, 0.5]] * 2)[0]
    )
    needed = [
        next((k + 1 for k, e in enumerate(row) if e <= 0.01), np.nan)
        for row in group_run["error_history"].values
    ]
    np.testing.assert_array_equal(
        result["formlets_needed"].sel(level=0.01)[result["shape_group"] == "b"], needed
    )


def test_measures_use_complete_input_geometry(shapes, animals):
    result = formlets.stats(formlets.encode(shapes, k=0))
    assert result["name"].values.tolist() == ["frame", *map(str, range(9))]
    across, along = 8 * 2**3 - 6 * 1**3, 2 * 8**3 - 1 * 6**3
    frame = [float(result[name][0]) for name in ("area", "perimeter", "solidity", "elongation")]
    assert frame == pytest.approx([10, 34, 10 / 16, 1 - (across / along) ** 0.5])
    np.testing.assert_allclose(result["area"][1:], shapely.area(shapely.polygons(animals[:9])))


@pytest.mark.slow
def test_chunked_stats_match_in_memory_stats(shapes, cli, monkeypatch):
    expected = formlets.stats(formlets.encode(shapes, k=4), by="kind")
    formlets.encode(shapes, "run.zarr", k=4)
    monkeypatch.setattr(chunks, "estimate_rows_per_block", lambda _: 3)
    monkeypatch.setattr(statistics, "_CHUNK_ROWS", 4)
    status, _, messages = cli("stats", "run.zarr", "-o", "stats.zarr", "--by", "kind")
    assert (status, "Left out: 1 failed" in messages) == (3, True)
    xarray.testing.assert_allclose(xarray.open_zarr("stats.zarr", consolidated=False).load(), expected)
    assert "no label 'colour'" in cli("stats", "run.zarr", "-o", "other.zarr", "--by", "colour")[2]


def test_fraction_of_gains_at_bound(shapes):
    run = formlets.encode(shapes[2:], method="fast", k=8)
    relative = (run["gain"] / run["scale"]).values
    expected = ((relative < -0.97 / (2 * np.pi)) | (relative > 0.97 * 0.1956187)).mean(axis=0)
    result = formlets.stats(run)
    assert 0 < expected.mean() < 1
    np.testing.assert_allclose(result["at_bound"].sel(sign="all"), expected)
    assert formlets.info(result)["means"][0]["at_bound"] == pytest.approx(expected.mean())


def test_stats_reject_mixed_methods(shapes, tmp_path):
    fast = formlets.encode(shapes[2:5], tmp_path / "fast.zarr", method="fast", k=4)
    both = xarray.concat([fast, formlets.encode(shapes[5:8], k=4)], "outline")
    with pytest.raises(FormletsError, match="methods fast, refined"):
        formlets.stats(both)
    assert formlets.stats(both.isel(outline=slice(3, None))).attrs["settings"]["method"] == "refined"
    shutil.rmtree(tmp_path / "fast.zarr/coding_method")
    assert formlets.open(tmp_path / "fast.zarr")["coding_method"].values.tolist() == ["fast"] * 3


@pytest.mark.slow
def test_parameter_distribution_test_detects_group_difference(cli):
    smooth = formlets.synth(12, k=6, min_scale=2, seed=0)
    ragged = formlets.synth(12, k=30, min_scale=0.2, max_scale=0.6, seed=1)
    labels = [{"kind": "ab"[i // 12], "half": "xy"[i % 2]} for i in range(24)]
    rings = [shape.rings for shape in (*smooth, *ragged)]
    formlets.encode(
        [Shape(str(i), rings[i], labels=labels[i]) for i in range(24)], "run.zarr", method="fast", k=8
    )
    status, output, _ = cli("stats", "run.zarr", "-o", "s.zarr", "--by", "kind", "--test", "--json")
    scale = json.loads(output)["distributions"][0]
    assert (status, scale["parameter"], scale["p"], scale["at_floor"]) == (0, "scale", 0.001, True)
    assert formlets.stats("run.zarr", by="half", test=True)["distribution_p"].min() > 0.05
    assert cli("stats", "run.zarr", "-o", "t.zarr", "--by", "kind", "--unit", "half")[0] == 2


def test_model_quality_by_mode_count(rng):
    z = as_z(L_SHAPE) + rng.normal(size=(60, 2)) * (0.3, 0.15) @ np.eye(6)[[1, 4]]
    quality = PointModel(modes=2, landmarks=True, align="none").fit(as_xy(z)).quality()
    assert quality["compactness"][-1] == pytest.approx(1)
    assert quality["generalisation"].values == pytest.approx([0.15 * (2 / np.pi) ** 0.5, 0], abs=0.03)
    assert (quality["specificity"] < 0.1).all()
