"""Stores: resuming, conflict detection, verification and repair."""

import errno
import json
import shutil

import numpy as np
import pytest
import xarray

import formlets
from formlets import FormletsError
from formlets.coding import encode_stage as coding
from formlets.coding import planning, run_builder
from formlets.io import ingest
from formlets.io.reading import staging
from formlets.storage.array_group import ArrayGroup
from formlets.storage.journal import Journal
from reference import L_SHAPE
from store_utils import read_store_files

pytestmark = pytest.mark.slow

OPTIONS = {"method": "fast", "k": 4, "workers": 1}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(run_builder, "BLOCK_ROWS", 5)
    monkeypatch.setattr(ingest, "TABLE_ROWS", 7)
    monkeypatch.setattr(ingest, "_TARGET_GEOMETRY_POINTS", 1100)
    monkeypatch.setattr(ingest, "_MIN_GEOMETRY_ROWS", 1)
    monkeypatch.setattr(ingest, "_POINTS_PER_JOB", 2200)


@pytest.fixture
def source(animals, tmp_path):
    np.save(tmp_path / "in.npy", animals[:18])
    return tmp_path / "in.npy"


@pytest.fixture
def complete_store(source, tmp_path):
    formlets.encode(source, tmp_path / "whole.zarr", **OPTIONS)
    return tmp_path / "whole.zarr"


@pytest.fixture
def encoded_partitions(monkeypatch):
    """The numbers of the encoded partitions, in call order."""
    numbers, original = [], coding.encode_partition

    def record_partition(partition):
        numbers.append(partition.rows.start // 5)
        return original(partition)

    monkeypatch.setattr(coding, "encode_partition", record_partition)
    return numbers


def inject_failure(patch, owner, name, call_index, error):
    """Patch `owner.name` to raise `error` on the call with the zero-based `call_index`."""
    original, calls = getattr(owner, name), iter(range(10**6))

    def call_or_fail(*arguments, **options):
        if next(calls) == call_index:
            raise error
        return original(*arguments, **options)

    patch.setattr(owner, name, call_or_fail)


def interrupt_run(source, store, **options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        inject_failure(patch, coding, "encode_partition", 2, KeyboardInterrupt)
        formlets.encode(source, store, **OPTIONS | options)


def test_store_matches_in_memory_run_and_contains_input(source, complete_store, animals):
    xarray.testing.assert_equal(formlets.open(complete_store), formlets.encode(source, **OPTIONS))
    source.unlink()
    np.testing.assert_array_equal([shape.rings[0] for shape in formlets.read(complete_store)], animals[:18])


def test_resume_skips_finished_partitions(source, complete_store, tmp_path, encoded_partitions):
    interrupt_run(source, tmp_path / "run.zarr")
    assert [formlets.info(tmp_path / "run.zarr")[key] for key in ("done", "pending")] == [10, 8]
    formlets.encode(source, tmp_path / "run.zarr", **OPTIONS)
    formlets.encode(source, tmp_path / "run.zarr", **OPTIONS)
    assert encoded_partitions == [0, 1, 2, 3]
    assert read_store_files(tmp_path / "run.zarr") == read_store_files(complete_store)


def test_resume_after_any_write_gives_identical_store(source, complete_store, tmp_path):
    from formlets.storage.path import StorePath

    stops = 0
    for owner, name, stride in ((ArrayGroup, "write", 2), (StorePath, "write", 6)):
        for call in range(0, 999, stride):
            store = tmp_path / f"{owner.__name__}{call}.zarr"
            with pytest.MonkeyPatch.context() as patch:
                inject_failure(patch, owner, name, call, KeyboardInterrupt)
                try:
                    formlets.encode(source, store, **OPTIONS)
                    break
                except KeyboardInterrupt:
                    stops += 1
            with pytest.raises(FormletsError):
                formlets.decode(store)
            formlets.encode(source, store, **OPTIONS)
            assert read_store_files(store) == read_store_files(complete_store)
    assert stops > 12


def test_unfinished_run_requires_partial(source, tmp_path):
    interrupt_run(source, store := tmp_path / "run.zarr")
    for use in (
        formlets.open,
        formlets.decode,
        lambda s: formlets.decode(xarray.open_zarr(s, consolidated=False)),
    ):
        with pytest.raises(FormletsError, match="8 of 18 outlines are pending"):
            use(store)
    with pytest.warns(formlets.FormletsWarning, match="pending"):
        assert sum(not polygon.is_empty for polygon in formlets.decode(store, partial=True)) == 10


def test_different_settings_or_input_are_rejected(source, complete_store, animals):
    before = read_store_files(complete_store)
    with pytest.raises(FormletsError, match="k 4, not 5"):
        formlets.encode(source, complete_store, **OPTIONS | {"k": 5})
    np.save(source, animals[1:19])
    with pytest.raises(FormletsError, match="other input"):
        formlets.encode(source, complete_store, **OPTIONS)
    assert read_store_files(complete_store) == before


def test_overwrite_preserves_unrelated_files(complete_store):
    (complete_store / "notes.txt").write_text("mine")
    assert formlets.encode([L_SHAPE], complete_store, overwrite=True, k=2).sizes["outline"] == 1
    assert (complete_store / "notes.txt").read_text() == "mine"
    assert formlets.info(complete_store, verify=True)["damaged"] == []


def test_overwrite_with_invalid_input_preserves_run(complete_store, tmp_path):
    before = read_store_files(complete_store)
    (tmp_path / "bad.csv").write_text("nothing\nhere\n")
    with pytest.raises(FormletsError, match="no coordinates"):
        formlets.encode(tmp_path / "bad.csv", complete_store, overwrite=True)
    assert read_store_files(complete_store) == before


def test_interrupted_overwrite_resumes(source, complete_store, encoded_partitions):
    interrupt_run(source, complete_store, k=3, overwrite=True)
    formlets.encode(source, complete_store, overwrite=True, **OPTIONS | {"k": 3})
    assert encoded_partitions == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["thesis.txt", "zarr.json", "work/notes.txt"])
def test_overwrite_rejects_non_store_directory(tmp_path, name):
    (file := tmp_path / "out.zarr" / name).parent.mkdir(parents=True)
    file.write_text("{}")
    with pytest.raises(FormletsError, match="not a formlets store"):
        formlets.encode([L_SHAPE], tmp_path / "out.zarr", overwrite=True)
    assert file.read_text() == "{}"


def test_store_cannot_overwrite_its_input(complete_store):
    with pytest.raises(FormletsError, match="never replaced"):
        formlets.encode(complete_store, complete_store, overwrite=True)


def test_partially_encoded_block_resumes(source, complete_store, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "_MAX_ROWS", 2)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        inject_failure(patch, coding, "encode_partition", 5, KeyboardInterrupt)
        formlets.encode(source, store := tmp_path / "run.zarr", **OPTIONS)
    # One block of five rows, and two partitions of the next block.
    assert formlets.info(store)["done"] == 9
    partial, expected = formlets.open(store, partial=True), formlets.open(complete_store)
    xarray.testing.assert_equal(partial.isel(outline=slice(9)), expected.isel(outline=slice(9)))
    assert partial["center"][6, 1, 0] == expected["center"][6, 1, 0]
    first, _ = sorted(store.rglob("*.npz"))
    first.write_bytes(first.read_bytes()[:100])

    starts = []
    original = coding.encode_partition
    monkeypatch.setattr(
        coding,
        "encode_partition",
        lambda partition: starts.append(partition.rows.start) or original(partition),
    )
    formlets.encode(source, store, **OPTIONS)
    assert starts == [5, 9, 10, 12, 14, 15, 17]
    assert read_store_files(store) == read_store_files(complete_store)


def test_resume_after_last_partition_of_block_reencodes_nothing(
    source, complete_store, tmp_path, monkeypatch, encoded_partitions
):
    monkeypatch.setattr(planning, "_MAX_ROWS", 3)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        inject_failure(patch, Journal, "complete", 1, KeyboardInterrupt)
        formlets.encode(source, tmp_path / "run.zarr", **OPTIONS)
    formlets.encode(source, tmp_path / "run.zarr", **OPTIONS)
    assert encoded_partitions == [0, 0, 1, 1, 2, 2, 3]
    assert read_store_files(tmp_path / "run.zarr") == read_store_files(complete_store)


def test_full_disk_is_reported_and_run_resumes(source, complete_store, tmp_path, cli):
    command = ["encode", source, "-o", "run.zarr", "--method", "fast", "-k", 4]
    with pytest.MonkeyPatch.context() as patch:
        inject_failure(patch, ArrayGroup, "write", 12, OSError(errno.ENOSPC, "No space left on device"))
        status, _, messages = cli(*command)
    assert status == 1
    assert "Cannot write run.zarr: No space left on device" in messages
    assert cli(*command)[0] == 0
    assert read_store_files(tmp_path / "run.zarr") == read_store_files(complete_store)


@pytest.mark.parametrize(
    ("file", "part", "block"),
    [
        ("gain/c/1/0", "codes", 1),
        ("center/c/3/0/0", "codes", 3),
        ("checksums/codes/c/2", "codes", 2),
        ("name/c/2", "table", 2),
        ("geometry/c/1", "geometry", 1),
        ("checksums/labels/c/0", "labels", 0),
    ],
)
@pytest.mark.parametrize("corruption", ["flip", "cut", "remove"])
def test_corruption_is_reported_and_repaired(
    source, complete_store, encoded_partitions, file, part, block, corruption
):
    before, data = read_store_files(complete_store), bytearray((complete_store / file).read_bytes())
    data[len(data) // 2] ^= 4
    if corruption == "remove":
        (complete_store / file).unlink()
    else:
        (complete_store / file).write_bytes(data if corruption == "flip" else data[:5])
    assert [
        (entry["part"], entry["block"]) for entry in formlets.info(complete_store, verify=True)["damaged"]
    ] == [(part, block)]
    with pytest.raises(FormletsError, match="damaged"):
        (formlets.read if part == "geometry" else formlets.decode)(complete_store)
    formlets.encode(source, complete_store, **OPTIONS)
    assert encoded_partitions == [block] * (part == "codes")
    assert read_store_files(complete_store) == before


@pytest.mark.parametrize("array_name", ["gain", "status", "geometry", "checksums"])
def test_missing_array_is_rebuilt(source, complete_store, array_name):
    before = read_store_files(complete_store)
    shutil.rmtree(complete_store / array_name)
    formlets.encode(source, complete_store, **OPTIONS)
    assert read_store_files(complete_store) == before


def test_resume_skips_staged_files(animals, tmp_path, monkeypatch):
    monkeypatch.setattr("formlets.io.reading.batches._BATCH_FILES", 1)
    (tmp_path / "in").mkdir()
    for i in range(4):
        np.save(tmp_path / "in" / f"{i}.npy", animals[i])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        inject_failure(patch, staging, "_write_staged_blocks", 3, KeyboardInterrupt)
        formlets.encode(tmp_path / "in", tmp_path / "run.zarr", **OPTIONS)
    assert formlets.info(tmp_path / "run.zarr")["stage"] == "reading"
    inject_failure(monkeypatch, staging, "_write_staged_blocks", 1, AssertionError("read again"))
    assert formlets.encode(tmp_path / "in", tmp_path / "run.zarr", **OPTIONS).sizes["outline"] == 4


def test_newer_format_version_is_rejected(complete_store):
    document = json.loads((complete_store / "zarr.json").read_text())
    document["attributes"] |= {"format_version": 99, "version": "9.0"}
    (complete_store / "zarr.json").write_text(json.dumps(document))
    with pytest.raises(FormletsError, match=r"formlets 9\.0\. Upgrade"):
        formlets.open(complete_store)


def test_label_names_are_sanitised_in_store(tmp_path):
    labels = {"error": "a", "../up": "b", "Error": "c", "shapes": "d"}
    run = formlets.encode([formlets.Shape("L", [L_SHAPE], labels=labels)], tmp_path / "run.zarr", k=1)
    assert run["error"].dtype == float
    assert formlets.read(tmp_path / "run.zarr")[0].labels == labels
    assert [path.name for path in tmp_path.iterdir()] == ["run.zarr"]
