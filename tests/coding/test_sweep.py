"""Parameter sweeps."""

import json

import numpy as np
import pytest
import xarray

import formlets
from formlets.coding import encode_stage as coding
from formlets.coding.sweep import find_pareto_frontier


@pytest.mark.slow
def test_sweep_cell_matches_run_with_same_settings(animals, tmp_path):
    vary = {"xtol": [0.1, 1e-3], "grid:scales": [(9, 3), (12, 4), (19, 5)]}
    sweep = formlets.sweep(animals[:3], tmp_path / "s.zarr", vary=vary, method="descent", k=4)
    assert (
        dict(sweep["error"].sizes)
        == dict(sweep["seconds"].sizes)
        == {"outline": 3, "xtol": 2, "grid_scales": 3}
    )
    assert sweep["scales"].values.tolist() == [3, 4, 5]
    assert (sweep["seconds"] > 0).all()

    run = formlets.encode(animals[:3], method="descent", k=4, xtol=1e-3, grid=12, scales=4)
    np.testing.assert_array_equal(sweep["error"].sel(xtol=1e-3, grid_scales="12:4"), run["error"])
    cell = formlets.open(tmp_path / "s.zarr", xtol=1e-3, grid=12)
    xarray.testing.assert_equal(cell.drop_vars("seconds"), run)
    number = int(sweep["cell"].sel(xtol=1e-3, grid_scales="12:4"))
    assert formlets.decode(tmp_path / "s.zarr" / "cells" / str(number)) == formlets.decode(run)
    with pytest.raises(formlets.OptionError, match="3 cells"):
        formlets.open(tmp_path / "s.zarr", xtol=0.1)


def test_sweep_command_prints_cells_and_frontier(cli, animals):
    np.save("in.npy", animals[:2])
    command = (
        "sweep in.npy -o s.zarr --vary method=fast,dictionary --vary k=1,6 --vary max-error=default --json"
    )
    status, output, messages = cli(*command.split())
    assert status == 0
    cells = json.loads(output)["cells"]
    assert [(cell["options"]["method"], cell["options"]["k"]) for cell in cells] == [
        (method, k) for method in ("fast", "dictionary") for k in (1, 6)
    ]
    assert min(cells, key=lambda cell: cell["error"])["frontier"]
    assert "method=fast k=6" in messages.partition("frontier, quickest first")[2]
    assert "other values" in cli(*command.replace("1,6", "1,7").split())[2]


@pytest.mark.slow
def test_interrupted_sweep_resumes(animals, tmp_path, monkeypatch):
    ks, original = [], coding.encode_partition

    def encode_or_interrupt(partition):
        ks.append(partition.settings.k)
        if len(ks) == 3:
            raise KeyboardInterrupt
        return original(partition)

    monkeypatch.setattr(coding, "encode_partition", encode_or_interrupt)
    arguments = {"data": animals[:2], "store": tmp_path / "s.zarr", "vary": {"k": [1, 2, 3, 4]}, "workers": 1}
    with pytest.raises(KeyboardInterrupt):
        formlets.sweep(**arguments)
    with pytest.raises(formlets.FormletsError, match="unfinished"):
        formlets.open(tmp_path / "s.zarr")
    assert [formlets.info(tmp_path / "s.zarr")[key] for key in ("done", "pending")] == [4, 4]
    assert formlets.sweep(**arguments)["error"].notnull().all()
    assert ks == [1, 2, 3, 3, 4]


def test_sweep_needs_no_store(animals):
    sweep = formlets.sweep(animals[:2], vary={"k": [2, 12]})
    assert (sweep["error"].sel(k=12) < sweep["error"].sel(k=2)).all()


def test_frontier_is_pareto_optimal(rng):
    errors, seconds = rng.random((2, 50))
    is_dominated = ((errors[:, None] > errors) & (seconds[:, None] > seconds)).any(axis=1)
    np.testing.assert_array_equal(find_pareto_frontier(errors, seconds), ~is_dominated)
