"""Backward compatibility with stores from earlier versions.

`format_1.tar.gz` has stores written by 0.1.0 and 0.2.0, with their expected results. `first_pursuit.tar.gz`
has a format 2 run without the `overlap` variable, and its decoded shapes.
"""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import xarray

import formlets
from formlets import FormletsError
from store_utils import read_store_files

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:1 shape (failed|could not)")]
OPTIONS = {"method": "fast", "k": 4, "workers": 1}
NAMES = [*(f"s{i}" for i in range(8)), "flat"]
LEGACY_ERROR = r"holds the result of an earlier version.*overwrite=True.*still opens.*input of a new store"


@pytest.fixture(autouse=True)
def _stores(tmp_path, monkeypatch):
    for archive in ("format_1.tar.gz", "first_pursuit.tar.gz"):
        shutil.unpack_archive(Path(__file__).with_name(archive), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def load_expected(key):
    return json.loads(Path("expected.json").read_text())[key]


def assert_decodes_as_before(run):
    for polygon, before in zip(
        formlets.decode(run), shapely.from_wkb(load_expected("decoded")), strict=False
    ):
        # The expected polygons were decoded on another CPU, which may round differently.
        assert polygon.symmetric_difference(before).area <= 1e-6 * before.area


def test_format_1_stores_open():
    for name in ("shapes", "run", "sweep"):
        assert formlets.info(f"{name}.zarr", verify=True)["damaged"] == []
        shapes = formlets.read(f"{name}.zarr")
        assert [(shape.name, shape.labels) for shape in shapes] == [
            ("frame", {"kind": "a"}),
            ("L", {"kind": "b"}),
        ]
        assert [polygon.area for polygon in shapes.polygons()] == [77, 6]
    model = formlets.ShapeModel.load("model.zarr")
    np.testing.assert_allclose(model.transform(shapes), model.dataset_["scores"], atol=1e-6)
    assert model.reconstruct(shapes).polygons()[1].area == pytest.approx(6, rel=0.02)
    assert "checksum" in xarray.open_zarr("checked_model.zarr", consolidated=False).attrs
    xarray.testing.assert_equal(formlets.open("checked_model.zarr"), model.dataset_)
    assert formlets.open("stats.zarr")["area"].sel(name=["frame", "L"]).values.tolist() == [77, 6]
    for run in (formlets.open("run.zarr"), formlets.open("sweep.zarr", k=16)):
        for decoded, polygon in zip(formlets.decode(run), shapes.polygons(), strict=True):
            assert decoded.intersection(polygon).area > 0.98 * decoded.union(polygon).area
    assert formlets.open("sweep.zarr")["error"].sizes["outline"] == 2


def test_format_1_run_has_one_row_per_shape_and_decodes_unchanged():
    before = read_store_files("leaves.zarr")
    run = formlets.open("leaves.zarr")
    assert run["name"].values.tolist() == run["id"].values.tolist() == NAMES
    assert run["dose"].values.tolist() == ["1", "10", "3", "1", "10", "3", "1", "10", "1"]
    assert formlets.read(run)["s7"].labels == {"dose": "10", "id": "007"}
    assert_decodes_as_before(run)
    assert formlets.decode(run.isel(outline=[5, 1])) == [formlets.decode(run)[row] for row in (5, 1)]
    assert formlets.read(run).polygons() == formlets.read("leaves.csv").polygons()
    xarray.testing.assert_equal(formlets.open("leaves.zarr", chunks={}).compute(), run)
    assert read_store_files("leaves.zarr") == before


@pytest.mark.parametrize("kind", ["levelset", "formlet"])
def test_legacy_models_reproduce_scores(kind):
    model = formlets.ShapeModel.load(f"{kind}_model.zarr")
    np.testing.assert_allclose(model.transform("leaves.csv")[:8], load_expected(kind), atol=1e-6)
    assert model.compare("dose", permutations=9)["group"].values.tolist() == ["1", "3", "10"]
    assert formlets.report([model, "leaves.zarr", "grouped_stats.zarr"], "report.html").exists()


def test_legacy_imputed_points_become_mask():
    [shape] = formlets.read("completed.zarr")
    assert (~shape.guessed[0]).sum() == 19
    assert formlets.decode("completed.zarr")[0].area == pytest.approx(np.pi, rel=0.05)


@pytest.mark.parametrize("store", ["unfinished.zarr", "unfinished_from_memory.zarr"])
def test_unfinished_legacy_run_requires_overwrite(store):
    data = "leaves.csv" if store == "unfinished.zarr" else formlets.read("leaves.csv").polygons()[:8]
    before = read_store_files(Path(store))
    assert formlets.open(store, partial=True)["status"].values[:3].tolist() == [1, 0, 0]
    for options in (OPTIONS, OPTIONS | {"k": 5}):
        with pytest.raises(FormletsError, match=f"{store} {LEGACY_ERROR}"):
            formlets.encode(data, store, **options)
    assert read_store_files(store) == before
    formlets.encode(store, "new.zarr", **OPTIONS)

    run = formlets.encode(data, store, overwrite=True, **OPTIONS)
    xarray.testing.assert_equal(run["gain"], formlets.encode(data, **OPTIONS)["gain"])
    assert xarray.open_zarr(store, consolidated=False).attrs["format_version"] == 2
    assert formlets.info(store, verify=True)["damaged"] == []
    assert not Path(store, "shapes").exists()


def test_unfinished_legacy_sweep_requires_overwrite():
    options = {"vary": {"k": [2, 3]}, "method": "fast", "workers": 1}
    with pytest.raises(FormletsError, match=f"unfinished_sweep.zarr {LEGACY_ERROR}"):
        formlets.sweep("leaves.csv", "unfinished_sweep.zarr", **options)
    sweep = formlets.sweep("leaves.csv", "unfinished_sweep.zarr", overwrite=True, **options)
    assert sweep["error"][:8].notnull().all()


@pytest.mark.parametrize(
    ("store", "run_command"),
    [
        ("shapes.zarr", formlets.convert),
        ("leaves.zarr", functools.partial(formlets.encode, **OPTIONS)),
        ("first_pursuit.zarr", functools.partial(formlets.encode, **OPTIONS)),
        ("sweep.zarr", functools.partial(formlets.sweep, vary={"k": [2, 3]}, method="fast", workers=1)),
    ],
)
def test_command_on_legacy_store_is_rejected_with_working_remedies(store, run_command):
    before = read_store_files(store)
    names = formlets.open(store)["name"].values.tolist()
    with pytest.raises(FormletsError, match=f"{store} {LEGACY_ERROR}"):
        run_command("leaves.csv", store)
    assert read_store_files(store) == before

    run_command(store, "new.zarr")
    assert formlets.open("new.zarr")["name"].values.tolist() == names
    run_command("leaves.csv", store, overwrite=True)
    assert formlets.open(store)["name"].values.tolist() == NAMES
    run_command("leaves.csv", store)


def test_statistics_and_model_commands_rerun_on_legacy_stores(encoded_ring_counts):
    statistics = formlets.stats("leaves.zarr", "grouped_stats.zarr", by="dose")
    assert statistics["group"].values.tolist() == ["1", "3", "10"]
    settings = {"kind": "formlet", "modes": 2, "points": 16, "resolution": 16, "formlets": 4}
    # The default `match` gives a different model, which must not replace the stored one without `overwrite`.
    with pytest.raises(formlets.FormletsError, match="match arc, not elastic"):
        formlets.model.fit("leaves.csv", "formlet_model.zarr", **settings)
    formlets.model.fit("leaves.csv", "formlet_model.zarr", match="arc", **settings)
    assert encoded_ring_counts == []


@pytest.mark.parametrize(
    "store", ["leaves.zarr", "shapes.zarr", "sweep.zarr", "formlet_model.zarr", "grouped_stats.zarr"]
)
def test_legacy_store_can_be_labelled(store, encoded_ring_counts):
    before = formlets.open(store).load()
    names = before["name"].values
    formlets.label(store, pd.DataFrame({"name": names, "mass": np.arange(len(names))}))
    after = formlets.open(store)
    assert after["mass"].values.tolist() == list(range(len(names)))
    for name in before.variables:
        np.testing.assert_array_equal(after[name], before[name])
    assert encoded_ring_counts == []
    if store == "leaves.zarr":
        assert_decodes_as_before(after)


@pytest.mark.parametrize("store", ["leaves.zarr", "first_pursuit.zarr"])
def test_append_to_legacy_run_is_rejected(store):
    np.save("more.npy", [(0, 0), (4, 0), (0, 3)])
    formlets.label(store, pd.DataFrame({"name": formlets.open(store)["name"].values, "mass": 1}))
    with pytest.raises(FormletsError, match="Pass it as the input of encode, and append to the new run"):
        formlets.encode("more.npy", store, append=True)
    count = formlets.encode(store, "again.zarr", **OPTIONS).sizes["outline"]
    assert formlets.encode("more.npy", "again.zarr", append=True).sizes["outline"] == count + 1


def test_run_without_overlap_variable_opens_and_decodes():
    run = formlets.open("first_pursuit.zarr")
    # The label "overlap" must not be read as the variable of that name in newer runs.
    assert "overlap" not in run
    assert formlets.info(run)["labels"] == {"overlap": [3, 5]}
    expected_polygons = shapely.from_wkt(Path("first_pursuit.wkt").read_text().splitlines())
    assert shapely.equals_exact(formlets.decode("first_pursuit.zarr"), expected_polygons, 1e-9).all()
    assert formlets.stats(run, by="overlap")["group"].values.tolist() == [3, 5]


def test_input_of_legacy_run_is_protected():
    with pytest.raises(FormletsError, match="never replaced"):
        formlets.decode("leaves.zarr", "leaves.csv")
