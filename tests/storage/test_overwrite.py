"""Results are overwritten atomically, and inputs are never overwritten."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray
import zarr
from PIL import Image

import formlets
from formlets import FormletsError
from formlets.storage.path import StorePath
from reference import L_SHAPE
from store_utils import read_store_files

pytestmark = pytest.mark.slow

OPTIONS = {"method": "fast", "k": 2, "workers": 1}


@pytest.fixture(autouse=True)
def _inputs(animals, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [(f"s{i}", x, y) for i, xy in enumerate(animals[:5, ::4]) for x, y in xy]
    pd.DataFrame(rows, columns=["name", "x", "y"]).to_csv("shapes.csv", index=False)


def list_directory(input_directory="."):
    return sorted(path.name for path in Path(input_directory).iterdir())


def inject_write_failures(patch, first_failure, error):
    """Make store operation number `first_failure` raise `error`. After an OSError, later writes fail too."""
    calls = itertools.count()

    def patch_method(owner, name):
        original = getattr(owner, name)

        def call_or_fail(*arguments, **options):
            call = next(calls)
            if call == first_failure or (
                call > first_failure and isinstance(error, OSError) and name != "remove"
            ):
                raise error
            return original(*arguments, **options)

        patch.setattr(owner, name, call_or_fail)

    for owner, name in (
        (StorePath, "write"),
        (StorePath, "remove"),
        (StorePath, "copy_to"),
        (zarr.Array, "__setitem__"),
    ):
        patch_method(owner, name)


COMMANDS = {
    "model": lambda new: formlets.model.fit("shapes.csv", "out.zarr", modes=2 + new, points=8, overwrite=new),
    "same model": lambda new: formlets.model.fit("shapes.csv", "out.zarr", modes=2, points=8),
    "stats": lambda new: formlets.stats(formlets.encode("shapes.csv", **OPTIONS), "out.zarr"),
    "run": lambda new: formlets.encode("shapes.csv", "out.zarr", overwrite=new, **OPTIONS | {"k": 2 + new}),
    "append": lambda new: formlets.encode(
        [L_SHAPE] if new else "shapes.csv", "out.zarr", append=True, **OPTIONS
    ),
    "label": lambda new: (
        formlets.label("out.zarr", pd.DataFrame({"name": [f"s{i}" for i in range(5)], "dose": range(5)}))
        if new
        else formlets.encode("shapes.csv", "out.zarr", **OPTIONS)
    ),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_overwrite_is_atomic_under_interruption(name):
    command = COMMANDS[name]
    command(False)
    old = formlets.open("out.zarr").load()
    shutil.copytree("out.zarr", "old.zarr")
    command(True)
    new = formlets.open("out.zarr").load()
    finished = read_store_files("out.zarr")
    errors = itertools.cycle([KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
    for stops, call in enumerate(itertools.count(0, 13)):
        shutil.rmtree("out.zarr")
        shutil.copytree("old.zarr", "out.zarr")
        with pytest.MonkeyPatch.context() as patch:
            inject_write_failures(patch, call, next(errors))
            try:
                command(True)
                assert stops > 4
                return
            except KeyboardInterrupt, FormletsError:
                pass
        current = formlets.open("out.zarr").load()
        assert current.equals(old) or current.equals(new)
        command(True)
        assert read_store_files("out.zarr") == finished


@pytest.mark.parametrize("command", ["encode", "convert"])
def test_unusable_input_does_not_replace_store(cli, command):
    assert cli(command, "shapes.csv", "-o", "out.zarr")[0] == 0
    before = read_store_files("out.zarr")
    Path("junk").mkdir()
    Path("junk/a.png").write_text("no picture")
    np.save("junk/flat.npy", L_SHAPE * (1, 0))
    status, _, messages = cli(command, "junk", "-o", "out.zarr", "--overwrite")
    assert (status, "No shape is usable, so out.zarr was left as it was" in messages) == (1, True)
    assert read_store_files("out.zarr") == before


def test_subset_stats_do_not_replace_full_stats():
    run = formlets.encode("shapes.csv", "run.zarr", **OPTIONS)
    formlets.stats("run.zarr", "stats.zarr")
    formlets.stats(run.sortby("error"), "stats.zarr")
    for subset, options in ((run.isel(outline=[0, 1]), {}), ("run.zarr", {"where": "name != 's0'"})):
        with pytest.raises(FormletsError, match=r"other input.*overwrite=True"):
            formlets.stats(subset, "stats.zarr", **options)
    assert formlets.open("stats.zarr")["count"] == 5


def test_selection_saved_by_xarray_is_not_resumed():
    run = formlets.encode("shapes.csv", "run.zarr", **OPTIONS)
    run.isel(outline=[1, 0]).to_zarr("two.zarr", consolidated=False)
    assert formlets.read("two.zarr").names == ["s1", "s0"]
    with pytest.raises(FormletsError, match="xarray saved"):
        formlets.encode("shapes.csv", "two.zarr", **OPTIONS)
    xarray.testing.assert_equal(formlets.encode("shapes.csv", "two.zarr", overwrite=True, **OPTIONS), run)


@pytest.mark.parametrize(
    "line",
    [
        "decode run.zarr -o shapes.csv",
        "decode run.zarr -o link.csv",
        "decode run.zarr -o labels.csv",
        "convert run.zarr -o shapes.csv",
        "convert run.zarr -o shapes.csv --codes",
        "synth -n 1 --like run.zarr -o shapes.csv",
        "model sample model.zarr -n 1 -o shapes.csv",
        "model project model.zarr run.zarr -o shapes.csv",
        "model reconstruct model.zarr other.npy -o shapes.csv",
        "model sample model.zarr -n 1 -o run.zarr --overwrite",
        "morph run.zarr::s0 run.zarr::s1 -o shapes.csv",
    ],
)
def test_source_files_are_never_overwritten(cli, line):
    Path("labels.csv").write_text("file,site\nshapes.csv,north\n")
    formlets.encode("shapes.csv", "run.zarr", labels="labels.csv", **OPTIONS)
    formlets.model.fit("run.zarr", "model.zarr", modes=2, points=8)
    np.save("other.npy", L_SHAPE)
    os.link("shapes.csv", "link.csv")
    before = read_store_files(".")
    status, _, messages = cli(*line.split())
    assert (status, "never replaced" in messages) == (1, True)
    assert read_store_files(".") == before


def test_source_is_protected_after_directory_move(tmp_path):
    Path("project").mkdir()
    Path("shapes.csv").rename("project/shapes.csv")
    run = formlets.encode("project/shapes.csv", **OPTIONS)
    Path("project").rename("moved")
    with pytest.raises(FormletsError, match="never replaced"):
        formlets.decode(run, "moved/shapes.csv")
    for _ in range(2):
        assert formlets.decode(run, "results/shapes.csv")["shapes"] == 5


def test_interrupted_export_leaves_directory_empty(monkeypatch):
    Path("masks").mkdir()
    original = Path.replace

    def replace_or_interrupt(path, target):
        if len(list(Path("masks").glob("*.png"))) == 2:
            raise KeyboardInterrupt
        return original(path, target)

    monkeypatch.setattr(Path, "replace", replace_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        formlets.convert("shapes.csv", "masks")
    assert list_directory("masks") == []


@pytest.mark.parametrize(("output", "moves"), [("masks/", 3), ("out.svg", 0)])
def test_rerun_removes_stale_temporary_files(output, moves):
    Path("masks").mkdir()
    script = (
        "import itertools, os, pathlib, formlets\n"
        "real, calls = pathlib.Path.replace, itertools.count()\n"
        f"pathlib.Path.replace = lambda *paths: os._exit(9) if next(calls) == {moves} else real(*paths)\n"
        f"formlets.convert('shapes.csv', {output!r})"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert list(Path().rglob(".formlets-*"))
    with pytest.raises(FormletsError, match=r"incomplete set of files|does not exist"):
        formlets.read(output)
    formlets.convert("shapes.csv", output)
    assert (len(formlets.read(output)), list(Path().rglob(".formlets-*"))) == (5, [])


@pytest.fixture
def input_directory():
    Path("in").mkdir()
    for width in (10, 20, 30):
        Image.fromarray(np.pad(np.ones((10, width), bool), 3)).save(f"in/{width}.png")
    return Path("in")


@pytest.mark.parametrize(
    "output",
    [
        "o.csv",
        "o.tsv.gz",
        "o.parquet",
        "o.npy",
        "o.npz",
        "o.geojson",
        "o.json",
        "o.svg",
        "o.tps",
        "o.zip",
        "masks/",
        "rois/*.roi",
    ],
)
def test_exports_in_input_directory_are_read_only_if_named(input_directory, output):
    formlets.decode(formlets.encode(input_directory, **OPTIONS), f"in/{output}")
    shapes = formlets.read(input_directory)
    assert shapes.names == ["10", "20", "30"]
    assert sum(shapes.left_out.values()) == (3 if "/" in output else 1)
    assert len(formlets.read(f"in/{output}")) == 3
    assert len(formlets.read([input_directory, f"in/{output}"])) == 6


def test_result_tables_in_input_directory_are_skipped(input_directory):
    run = formlets.encode(
        input_directory,
        "in/run.zarr",
        labels=pd.DataFrame({"name": [10, 20, 30], "a, b": [1, 2, 3]}),
        **OPTIONS,
    )
    formlets.convert(run, "in/codes.csv", codes=True)
    formlets.model.project(formlets.model.fit(run, modes=1), run, "in/scores.csv")
    for _ in range(2):
        formlets.convert(input_directory, "in/all.csv")
    assert formlets.info(input_directory)["failed"] == 0
    assert formlets.read(input_directory).names == ["10", "20", "30"]


def test_export_directory_is_read_without_derived_results():
    formlets.convert("shapes.csv", "in/oak/")
    formlets.convert("shapes.csv", "in/elm.csv")
    formlets.decode(formlets.encode("in", **OPTIONS), "in/decoded.csv")
    formlets.convert("in", "in/all.csv")
    assert len(formlets.read("in")) == 10
    np.save("in/oak/mine.npy", L_SHAPE)
    assert len(formlets.read("in/oak")) == 6


def test_user_table_with_export_layout_is_read(input_directory):
    formlets.convert("shapes.csv", "ours.csv")
    pd.read_csv("ours.csv").to_csv("in/pandas.csv", index=False)
    pd.read_csv("ours.csv").to_csv("in/r.csv", index=False, quoting=2)
    assert len(formlets.read(input_directory)) == 13
