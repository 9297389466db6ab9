"""The command-line interface."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import shapely
import xarray

import formlets
from reference import L_SHAPE


@pytest.mark.slow
def test_demo_writes_run_report_and_figure(cli, tmp_path):
    status, _, messages = cli("demo", "out")
    assert status == 0
    assert "out/growth.png" in messages
    assert "What differs with treatment" in (tmp_path / "out/report.html").read_text("utf-8")
    assert (tmp_path / "out/growth.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads(cli("info", "out/animals.zarr", "--json")[1])["done"] == 99


def test_encode_decode_preserves_names_and_labels(cli):
    rows = [
        (name, kind, x + i, y)
        for i, (name, kind) in enumerate([("007", "a"), ("7", "b"), ("NA", "a")])
        for x, y in L_SHAPE
    ]
    pd.DataFrame(rows, columns=["name", "kind", "x", "y"]).to_csv("in.csv.gz", index=False)
    status, output, messages = cli("encode", "in.csv.gz", "-o", "run.zarr", "--method", "fast")
    assert (status, output) == (0, "")
    assert "3 done" in messages
    assert "run.zarr" in messages

    run = xarray.open_zarr("run.zarr", consolidated=False)
    assert run["name"].values.tolist() == ["007", "7", "NA"]
    assert run["kind"].values.tolist() == ["a", "b", "a"]
    assert run["center"].dims == ("outline", "formlet", "xy")
    assert (run.attrs["kind"], run.attrs["basis"], run.attrs["settings"]["k"]) == ("run", "gabor", None)

    assert cli("decode", "run.zarr", "-o", "out.csv")[0] == 0
    table = pd.read_csv("out.csv", dtype={"name": str}, keep_default_na=False)
    assert table.columns.tolist() == ["name", "ring", "hole", "x", "y", "kind"]
    areas = {name: shapely.Polygon(part[["x", "y"]]).area for name, part in table.groupby("name")}
    assert areas == pytest.approx({"007": 6, "7": 6, "NA": 6}, rel=0.01)


def test_failed_shape_is_reported_with_exit_status_3(cli):
    np.savez("in.npz", good=L_SHAPE, flat=L_SHAPE * (1, 0))
    status, _, messages = cli("encode", "in.npz", "-o", "run.zarr", "-k", 2)
    assert status == 3
    assert "'flat' in in.npz has zero area" in messages
    summary = json.loads(cli("info", "run.zarr", "--json")[1])
    assert [summary[key] for key in ("kind", "shapes", "done", "failed", "pending")] == ["run", 2, 1, 1, 0]
    assert cli("decode", "run.zarr", "-o", "out.csv")[0] == 3
    assert formlets.read("out.csv").names == ["good"]


def test_unusable_input_exits_with_status_1(cli):
    np.save("in.npy", L_SHAPE * (1, 0))
    assert cli("encode", "in.npy", "-o", "run.zarr")[0] == 1


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("encode missing.csv -o run.zarr", 1, "missing.csv does not exist"),
        ("encode in.npy -o run.zarr --method quick", 2, "quick"),
        ("encode in.npy -o run.zarr -k -3", 2, "k must be"),
        ("encode in.npy -o run.csv", 2, ".zarr"),
        ("encode in.npy", 2, "-o"),
        ("encode in.npy -o run.zarr --cluster nowhere.yaml", 1, "nowhere.yaml"),
        ("encode empty.csv -o run.zarr", 1, "empty.csv is empty"),
        ("decode in.npy -o out.csv", 1, "not a formlets store"),
        ("convert in.npy -o out.xyz", 2, "out.xyz"),
        ("convert in.npy -o in.npy", 1, "never replaced"),
        ("sweep in.npy -o s.zarr --vary xtol", 2, "--vary"),
        ("sweep in.npy -o s.zarr --vary xtl=1", 2, "xtol"),
        ("sweep in.npy -o s.zarr --vary grid:scales=5", 2, "2 part"),
        ("sweep in.npy -o s.zarr --vary k=2,two", 2, "'two'"),
    ],
)
def test_usage_error_prints_one_line_and_writes_nothing(cli, tmp_path, arguments, status, text):
    np.save("in.npy", L_SHAPE)
    (tmp_path / "empty.csv").touch()
    actual_status, _, messages = cli(*arguments.split())
    assert actual_status == status
    assert text in messages
    assert messages.count("\n") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty.csv", "in.npy"]


def test_grid_flag_defaults_to_published_size(cli):
    np.save("in.npy", L_SHAPE)
    assert cli("encode", "in.npy", "-o", "run.zarr", "--grid", "-k", 2)[0] == 0
    assert formlets.open("run.zarr").attrs["settings"]["grid"] == 51


def test_control_characters_in_names_are_escaped(cli):
    np.savez("in.npz", **{"\x1b[2J[red]": L_SHAPE, "b": L_SHAPE})
    assert "\\x1b[2J[red]" in cli("info", "in.npz")[1]


def test_help_imports_no_heavy_library():
    script = "import sys; from formlets.cli.main import run; run(['encode', '--help']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--max-error" in loaded
    assert not {"numpy", "numba", "dask", "xarray"} & set(loaded.split())


@pytest.mark.slow
def test_kernels_run_with_unwritable_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FORMLETS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    script = (
        "from formlets.kernels.geometry.rings import Rings; import numpy as np;"
        "print(Rings.from_arrays([np.eye(3)[:, :2]]).resample(4).shape)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "(1, 4, 2)"


def test_error_formats_option_for_cli_or_python(cli):
    np.savez("in.npz", a=L_SHAPE, b=L_SHAPE, c=L_SHAPE[:5])
    assert "drop --landmarks." in cli("model", "fit", "in.npz", "-o", "m.zarr", "--landmarks")[2]
    with pytest.raises(formlets.FormletsError, match=r"drop landmarks=True\."):
        formlets.model.fit("in.npz", landmarks=True)
    assert "pass --kind outlines." in cli("encode", "in.npz", "-o", "run.zarr", "--kind", "curves")[2]
    assert "pass --read-as outlines." in cli("model", "fit", "run.zarr", "-o", "m.zarr")[2]
    with pytest.warns(formlets.FormletsWarning, match='pass kind="outlines"'):
        formlets.encode("in.npz", kind="curves")
