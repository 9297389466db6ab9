"""Appending to a run and labelling a store without re-encoding."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray

import formlets
from formlets import FormletsError
from formlets.coding import run_builder
from store_utils import read_store_files

pytestmark = pytest.mark.slow

OPTIONS = {"method": "fast", "k": 4, "workers": 1}


@pytest.fixture(autouse=True)
def _files(animals, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run_builder, "BLOCK_ROWS", 3)
    for number, name in enumerate(("p1/a", "p1/b", "p2/a")):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        np.save(f"in/{name}.npy", animals[4 * number : 4 * number + 4])


@pytest.mark.parametrize(
    "inputs",
    [["in/p1/a.npy", "in/p1/b.npy", "in/p2"], ["in/p1", "in"], ["in/p2/a.npy", "in/p1", "in", "in"]],
)
def test_append_matches_single_run(inputs, encoded_ring_counts):
    formlets.encode(inputs[0], "run.zarr", append=True, **OPTIONS)
    for data in inputs[1:]:
        run = formlets.encode(data, "run.zarr", append=True)
    assert sum(encoded_ring_counts) == 12
    xarray.testing.assert_equal(run.sortby("name"), formlets.encode("in", **OPTIONS))
    assert formlets.info("run.zarr", verify=True)["damaged"] == []


def test_append_deduplicates_in_memory_shapes_by_geometry(animals, encoded_ring_counts):
    formlets.encode(animals[:3], "run.zarr", **OPTIONS)
    for _ in range(2):
        run = formlets.encode(animals[3:5], "run.zarr", append=True)
    assert (run["name"].values.tolist(), sum(encoded_ring_counts)) == (["0", "1", "2", "0#2", "1#2"], 5)


def test_append_adds_new_selection_of_same_files(encoded_ring_counts):
    formlets.encode("in", "run.zarr", where="id < 2", **OPTIONS)
    run = formlets.encode("in", "run.zarr", where="id >= 1", append=True)
    assert run.sizes["outline"] == sum(encoded_ring_counts) == 12


def test_append_does_not_reencode_moved_directory(encoded_ring_counts):
    formlets.encode("in/p1", "run.zarr", **OPTIONS)
    shutil.move("in", "moved")
    run = formlets.encode("moved", "run.zarr", append=True)
    assert sum(encoded_ring_counts) == 12
    xarray.testing.assert_equal(run, formlets.encode("moved", **OPTIONS))


def test_append_requires_overwrite_for_changed_shape(animals, encoded_ring_counts):
    formlets.encode("in", "run.zarr", **OPTIONS)
    before = read_store_files("run.zarr")
    np.save("in/p1/a.npy", animals[[0, 50, 2, 3]])
    with pytest.raises(FormletsError, match=r"1 shape of run.zarr changed.*'p1/a/1'"):
        formlets.encode("in", "run.zarr", append=True)
    assert read_store_files("run.zarr") == before
    run = formlets.encode("in", "run.zarr", append=True, overwrite=True)
    assert sum(encoded_ring_counts) == 13
    xarray.testing.assert_equal(run.sortby("name"), formlets.encode("in", **OPTIONS))


@pytest.mark.filterwarnings("ignore:1 shape failed")
def test_append_retries_unreadable_file(animals):
    Path("in/p2/b.npy").write_text("broken")
    formlets.encode("in", "run.zarr", **OPTIONS)
    np.save("in/p2/b.npy", animals[20:22])
    assert formlets.encode("in", "run.zarr", append=True)["status"].values.tolist() == [1] * 14


def test_append_rejects_different_settings(cli):
    formlets.encode("in/p1", "run.zarr", **OPTIONS)
    assert "k 4, not 5" in cli("encode", "in", "-o", "run.zarr", "--append", "-k", 5)[2]
    assert "--append" in cli("encode", "in", "-o", "run.zarr", "--method", "fast", "-k", 4)[2]
    assert cli("encode", "in", "-o", "run.zarr", "--append")[0] == 0
    assert cli("encode", "in", "-o", "run.zarr", "--method", "fast", "-k", 4)[0] == 0
    with pytest.raises(formlets.OptionError, match="needs a store"):
        formlets.encode("in", append=True)


@pytest.mark.parametrize("kind", ["shapes", "run", "sweep", "model", "stats"])
def test_label_changes_only_label_variables(cli, kind, encoded_ring_counts):
    {
        "shapes": lambda: formlets.convert("in", "s.zarr"),
        "run": lambda: formlets.encode("in", "s.zarr", **OPTIONS),
        "sweep": lambda: formlets.sweep("in", "s.zarr", vary={"k": [1, 2]}, method="fast"),
        "model": lambda: formlets.model.fit("in", "s.zarr", modes=2),
        "stats": lambda: formlets.stats(formlets.encode("in", **OPTIONS), "s.zarr"),
    }[kind]()
    before = formlets.open("s.zarr").load()
    encoded_ring_counts.clear()
    Path("labels.csv").write_text("file,dose\np1/a.npy,1\np1/b.npy,10\np2/a.npy,3\n")
    assert cli("label", "s.zarr", "--labels", "labels.csv")[0] == 0
    with pytest.warns(
        formlets.FormletsWarning, match="Unmatched names between the label table and the shapes"
    ):
        formlets.label("s.zarr", pd.DataFrame({"source": ["p2/a"], "id": [3], "dose": [0.5]}))
    after = formlets.open("s.zarr")
    assert after["dose"].values.tolist() == [1] * 4 + [10] * 4 + [3, 3, 3, 0.5]
    xarray.testing.assert_equal(after.drop_vars("dose"), before)
    assert (encoded_ring_counts, formlets.info("s.zarr", verify=True).get("damaged", [])) == ([], [])
    if kind == "sweep":
        assert formlets.open("s.zarr", k=2)["dose"][-1] == 0.5


def test_labels_persist_after_repair_and_append(animals):
    formlets.encode("in", "run.zarr", **OPTIONS)
    formlets.label("run.zarr", pd.DataFrame({"file": ["p1/a", "p1/b", "p2/a"], "dose": [1, 10, 3]}))
    Path("run.zarr/geometry/c/0").unlink()
    assert formlets.encode("in", "run.zarr", **OPTIONS)["dose"][-1] == 3
    np.save("in/p2/b.npy", animals[20])
    np.testing.assert_array_equal(formlets.encode("in", "run.zarr", append=True)["dose"][-2:], [3, np.nan])


def test_label_cannot_change_grouping_variable():
    formlets.stats(formlets.encode("in", **OPTIONS), "stats.zarr", by="folder")
    with pytest.raises(FormletsError, match="grouped by 'folder'"):
        formlets.label("stats.zarr", pd.DataFrame({"file": ["p1/a"], "folder": ["p3"]}))
