"""Cleaning, directory input, label joins, and export to every format."""

import csv
import json
import zipfile
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pycocotools.coco
import pytest
import roifile
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import formlets
from formlets import FormletsError, Shape
from formlets.engine import executor
from formlets.io.formats import delimited
from formlets.io.reading import cleaning
from formlets.kernels.geometry.rings import Rings
from formlets.kernels.geometry.simplicity_precheck import compute_roundness_if_simple
from reference import L_SHAPE

SPECIAL_NAMES = ["=1+2", "../../up", '<b x="&">', "007", "a,b\n;c", "Ærø", "CON", "con"]
PARTS = [
    shapely.box(0, 0, 30, 30) - shapely.box(5, 5, 9, 12) - shapely.box(15, 15, 16, 16),
    shapely.box(40, 3, 49, 8),
]
SHAPES = [
    Shape.of_polygons("whole", PARTS, labels={"kind": "@a"}),
    *(
        Shape(name, [L_SHAPE * 10.1 + (60 + 50 * i, 2.3)], labels={"kind": name})
        for i, name in enumerate(SPECIAL_NAMES)
    ),
]
LOSSLESS_SUFFIXES = ["csv", "tsv.gz", "parquet", "npz", "geojson", "svg", "tps", "zip", "json", "zarr"]


def test_bow_tie_repair_preserves_both_lobes():
    shapes = formlets.read([[(0, 0), (2, 2), (2, 0), (0, 2)]])
    assert (shapes.polygons()[0].area, shapes[0].flags) == (2, "repaired")


def test_duplicate_points_are_removed_only_from_outlines():
    doubled = L_SHAPE[[0, 1, 1, 2, 3, 4, 5, 0]]
    np.testing.assert_array_equal(formlets.read([doubled])[0].rings[0], L_SHAPE)
    np.testing.assert_array_equal(formlets.read([doubled], kind="landmarks")[0].rings[0], doubled)


@pytest.mark.filterwarnings("ignore::formlets.FormletsWarning")
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=3, max_size=14), st.integers(0, 13))
def test_ring_repair_is_invariant_to_start_and_direction(points, start):
    shapes = formlets.read([np.array(points), np.roll(points, start, axis=0)[::-1]], kind="outlines")
    one, other = shapes.polygons()
    assert one.is_valid
    assert one.is_empty == bool(shapes[0].message)
    assert one.normalize().equals_exact(other.normalize(), 0)


@given(st.integers(0, 2**32), st.integers(3, 200), st.floats(0, 3), st.booleans())
def test_simplicity_precheck_matches_geos(seed, count, jitter, is_quantised):
    rng, turn = np.random.default_rng(seed), np.linspace(0, 2 * np.pi, count, endpoint=False)
    stack = count / 6 * np.c_[np.cos(turn), np.sin(turn)] + rng.normal(size=(50, count, 2)) * jitter * (
        rng.random((50, count, 1)) < 0.1
    )
    stack = np.rint(2 * stack) if is_quantised else stack
    passed, valid = (
        compute_roundness_if_simple(Rings.from_stack(stack)) > 1e-9,
        shapely.is_valid(shapely.polygons(stack)),
    )
    assert not (passed & ~valid).any()
    assert is_quantised or (passed == valid).all()


def test_shape_over_point_limit_fails(monkeypatch):
    monkeypatch.setattr(cleaning, "MAX_POINTS", 5)
    with pytest.warns(formlets.FormletsWarning, match="'0' has 6 points; the limit is 5"):
        formlets.read([L_SHAPE, L_SHAPE[:3]])


@pytest.mark.parametrize("y_axis", ["up", "down"])
@pytest.mark.parametrize("suffix", [*LOSSLESS_SUFFIXES, "png", "/"])
def test_round_trip_preserves_shapes_names_and_labels(tmp_path, suffix, y_axis):
    path = f"{tmp_path}/out/deep/out{'.' * (suffix != '/')}{suffix}"
    formlets.convert(SHAPES, path, y_axis=y_axis)
    before, after = formlets.read(SHAPES), formlets.read(path)
    assert [file.name for file in tmp_path.iterdir()] == ["out"]
    assert len(list((tmp_path / "out" / "deep").iterdir())) == 1
    if suffix == "/":
        after = after[[[name.partition("/")[2] for name in after.names].index(name) for name in before.names]]
    else:
        assert after.names == before.names
    assert [(shape.labels, shape.y_down) for shape in after] == [
        (shape.labels, y_axis == "down") for shape in before
    ]
    for old, new in zip(before.polygons(), after.polygons(), strict=True):
        assert old.symmetric_difference(new).area < (1e-5 if suffix in LOSSLESS_SUFFIXES else 0.1) * old.area


@pytest.mark.parametrize("suffix", [suffix for suffix in LOSSLESS_SUFFIXES if suffix != "json"])
@pytest.mark.parametrize("kind", ["curves", "landmarks"])
def test_round_trip_preserves_curve_and_landmark_roles(tmp_path, suffix, kind):
    rings = [L_SHAPE - 1, L_SHAPE[:4] + 0.25]
    formlets.convert(rings, tmp_path / f"out.{suffix}", kind=kind)
    for shape, ring in zip(formlets.read(tmp_path / f"out.{suffix}"), rings, strict=True):
        assert shape.roles == [kind.replace("curves", "curve")]
        np.testing.assert_allclose(shape.rings[0], ring, atol=1e-6)


def test_exports_are_readable_by_other_libraries(tmp_path):
    for suffix in ("json", "zip", "geojson", "svg", "csv", "png"):
        formlets.convert(SHAPES, tmp_path / f"out.{suffix}", y_axis="down")
    coco, multipolygon = pycocotools.coco.COCO(tmp_path / "out.json"), shapely.MultiPolygon(PARTS)
    assert (
        coco.annToMask(coco.anns[1]).sum()
        == (np.array(Image.open(tmp_path / "out.png")) == 1).sum()
        == multipolygon.area
    )
    assert [roi.name for roi in roifile.roiread(tmp_path / "out.zip")][1:] == SPECIAL_NAMES
    assert not any(
        "/" in name or name.startswith(".") for name in zipfile.ZipFile(tmp_path / "out.zip").namelist()
    )
    assert shapely.from_geojson((tmp_path / "out.geojson").read_text()).geoms[0].equals(multipolygon)
    assert {node.tag.partition("}")[2] for node in ElementTree.parse(tmp_path / "out.svg").iter()} == {
        "svg",
        "path",
        "title",
    }
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        assert not any(cell.startswith(("=", "@")) for row in csv.reader(file) for cell in row)


def test_export_flips_y_axis_for_images(tmp_path):
    formlets.convert([L_SHAPE], tmp_path / "out.png", image_size=64)
    mask = np.array(Image.open(tmp_path / "out.png"))
    assert mask.shape == (64, 64)
    assert mask[32:].sum() > 2 * mask[:32].sum()


def test_imagej_rounding_preserves_validity(tmp_path):
    neck = np.array([(0, 0), (5, 1 - 1e-7), (9, 0), (9, 2), (5, 1 + 1e-7), (0, 2)]) + 1000
    formlets.convert([neck], tmp_path / "out.roi", y_axis="down")
    assert shapely.Polygon(roifile.roiread(tmp_path / "out.roi").coordinates()).is_valid


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("out.npy", "holes"), ("out.png", "overlaps another shape"), ("out.roi", "one selection")],
)
def test_unsupported_geometry_for_format_is_rejected(tmp_path, name, expected_message):
    with pytest.raises(FormletsError, match=expected_message):
        formlets.convert([SHAPES[0], replace(SHAPES[0], name="twin")], tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_failed_write_preserves_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "out.csv").write_text("old")
    monkeypatch.setattr(delimited, "_format_rows", raise_disk_full)
    with pytest.raises(FormletsError, match="No space"):
        formlets.convert(SHAPES, tmp_path / "out.csv")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.fixture
def input_directory(tmp_path):
    for name in ("oak/leaf10.png", "oak/leaf2.png", "ash/leaf2.png"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.pad(np.ones((10, 10), bool), 3)).save(tmp_path / "in" / name)
    points = "".join(f"{x} {y}\n" for x, y in L_SHAPE)
    (tmp_path / "in/ash/more.tps").write_text(
        "".join(f"LM=0\nOUTLINES=1\nPOINTS=6\n{points}ID={i}\n" for i in "ab")
    )
    (tmp_path / "in/oak/._leaf2.png").write_text("left by macOS")
    return tmp_path / "in"


def test_read_directories_globs_and_mixed_formats(input_directory):
    shapes = formlets.read(input_directory)
    assert shapes.names == ["ash/leaf2", "ash/more/a", "ash/more/b", "oak/leaf2", "oak/leaf10"]
    assert [shape.labels["folder"] for shape in shapes] == ["ash"] * 3 + ["oak"] * 2
    assert (shapes[1].source, shapes[1].y_down, shapes[0].y_down) == (
        str(input_directory / "ash/more.tps"),
        False,
        True,
    )
    assert formlets.read(f"{input_directory}/*/leaf2.*").names == ["ash/leaf2", "oak/leaf2"]
    with pytest.raises(FormletsError, match="never replaced"):
        formlets.convert(input_directory, f"{input_directory}/oak/")
    with pytest.raises(FormletsError, match="not empty"):
        formlets.convert(SHAPES, f"{input_directory}/oak/")


@pytest.mark.slow
def test_unreadable_file_is_reported_and_skipped(input_directory, cli, monkeypatch):
    (input_directory / "ash/broken.png").write_bytes((input_directory / "ash/leaf2.png").read_bytes()[:50])
    serial_result = cli("convert", input_directory, "-o", "here.csv")
    monkeypatch.setattr("formlets.io.reading.batches._BATCH_FILES", 1)
    monkeypatch.setattr(executor, "_MAX_SECONDS_PER_THREAD", 0)
    assert cli("convert", input_directory, "-o", "there.csv", "--workers", 2)[0] == serial_result[0] == 3
    assert "Failed: 'ash/broken.png' could not be read" in serial_result[2]
    assert (input_directory.parent / "there.csv").read_text() == (
        input_directory.parent / "here.csv"
    ).read_text()
    status, output, _ = cli("encode", input_directory, "-o", "run.zarr", "-k", 2, "--workers", 2, "--json")
    assert (status, json.loads(output)["done"], json.loads(output)["failed"]) == (3, 5, 1)


def test_label_join_reports_unmatched_names(input_directory, cli):
    (input_directory / "labels.csv").write_text(
        "June\nSite;Name\nnorth;leaf10\nsouth;ash/more.tps\nwest;ash/leaf2\neast;leaf3\n"
    )
    status, _, messages = cli(
        "encode", input_directory, "-o", "run.zarr", "-k", 1, "--labels", input_directory / "labels.csv"
    )
    assert status == 0
    assert formlets.open("run.zarr")["Site"].values.tolist() == ["west", "south", "south", "", "north"]
    assert "Not in the table of labels: oak/leaf2\nIn the table of labels only: leaf3" in messages
    with pytest.raises(FormletsError, match="matches no shape"):
        formlets.read(SHAPES, labels=input_directory / "labels.csv")


@pytest.mark.parametrize(("name", "load"), [("codes.csv", pd.read_csv), ("codes.parquet", pd.read_parquet)])
def test_codes_export_as_flat_table(cli, name, load):
    run = formlets.encode(SHAPES[:2], "run.zarr", k=3)
    assert cli("convert", "run.zarr", "-o", name, "--codes")[0] == 0
    table = load(name)
    rings = formlets.ring_codes(run)
    assert table["ring"].tolist() == [0, 1, 2, 3, 0]
    np.testing.assert_allclose(
        table[["center_y_2", "gain_3", "frame_offset_x"]].T,
        [rings["center"][:, 1, 1], rings["gain"][:, 2], rings["frame"][:, 0, 2]],
    )
    np.testing.assert_allclose(table["gain_3"][table["ring"] == 0], run["gain"][:, 2])


@pytest.mark.parametrize("suffix", [suffix for suffix in LOSSLESS_SUFFIXES if suffix != "json"])
def test_round_trip_preserves_mixed_roles(tmp_path, suffix):
    shapes = [
        Shape("all", [L_SHAPE, L_SHAPE[:4] + 5, L_SHAPE[:2] + 9], roles=["outline", "curve", "landmarks"]),
        Shape("line", [L_SHAPE[:3] + 20], roles=["curve"]),
    ]
    formlets.convert(shapes, tmp_path / f"out.{suffix}")
    for old, new in zip(shapes, formlets.read(tmp_path / f"out.{suffix}"), strict=True):
        assert new.name == old.name
        assert {role: sorted(xy.tolist()) for role, xy in zip(new.roles, new.rings, strict=True)} == {
            role: sorted(xy.tolist()) for role, xy in zip(old.roles, old.rings, strict=True)
        }


def test_external_edits_override_embedded_metadata(tmp_path):
    def read_after_edit(suffix, old, new):
        formlets.convert([shape], path := tmp_path / f"out.{suffix}")
        path.write_text(path.read_text().replace(old, new, 1))
        return formlets.read(path)[0]

    shape = Shape("leaf", [L_SHAPE], labels={"kind": "oak", "category": "tree"})
    assert read_after_edit("tps", "ID=leaf", "ID=twig").name == "twig"
    scaled = read_after_edit("tps", "ID=leaf", "ID=leaf\nIMAGE=a.jpg\nSCALE=2")
    assert (scaled.unit, scaled.labels) == ("scaled", shape.labels | {"image": "a.jpg"})
    assert read_after_edit("geojson", '"leaf"', '"twig"').name == "twig"
    assert read_after_edit("geojson", '"oak"', '"ash", "age": 3').labels == shape.labels | {
        "kind": "ash",
        "age": 3,
    }
    assert read_after_edit("json", '"name": "tree"', '"name": "bush"').labels == shape.labels | {
        "category": "bush"
    }

    formlets.convert([shape], tmp_path / "out.roi")
    replace(roifile.roiread(tmp_path / "out.roi"), name="twig").tofile(tmp_path / "new.roi")
    [renamed] = formlets.read(tmp_path / "new.roi")
    assert (renamed.name, renamed.labels) == ("twig", shape.labels)


def test_existing_directory_is_written_in_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    formlets.convert({"a": L_SHAPE}, "./")
    assert [file.name for file in Path().iterdir()] == ["a.png"]
    Path("a.png").rename(".DS_Store")
    with pytest.raises(FormletsError, match="cannot hold open curves"):
        formlets.convert([Shape("a", [L_SHAPE]), Shape("b", [L_SHAPE], roles=["curve"])], "./")
    assert [file.name for file in Path().iterdir()] == [".DS_Store"]


def test_export_rejects_invalid_unicode_name(tmp_path):
    with pytest.raises(FormletsError, match=r"out\.csv cannot hold the text 'a\\ud800'"):
        formlets.convert({"a\ud800": L_SHAPE}, tmp_path / "out.csv")


def test_oversized_mask_error_suggests_image_size(tmp_path):
    with pytest.raises(FormletsError, match=r"40,004 × 30,004 pixels.*image_size"):
        formlets.convert([L_SHAPE * 10_000], tmp_path / "out.png", y_axis="down")


def test_symlinked_directories_are_searched_once(tmp_path):
    for name in ("in/own/a", "elsewhere/b", "elsewhere/deep/c"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / name, L_SHAPE)
    links = {"in/deep": "elsewhere/deep", "in/far": "elsewhere", "in/again": "in/own", "elsewhere/up": "."}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert [shape.source.removeprefix(f"{tmp_path}/in/") for shape in formlets.read(tmp_path / "in")] == [
        "deep/c.npy",
        "far/b.npy",
        "own/a.npy",
    ]


def test_numeric_names_and_labels_round_trip(tmp_path):
    formlets.convert([formlets.Shape(3, [np.array(L_SHAPE)], labels={"dose": 0.5})], tmp_path / "out.csv")
    shapes = formlets.read(tmp_path / "out.csv")
    assert shapes["3"].labels == shapes[-1].labels == {"dose": 0.5}
    with pytest.raises(KeyError, match="no shape '4' among 3"):
        shapes["4"]


@pytest.mark.parametrize(("name", "separator"), [("leaves.tsv.csv", ","), ("leaves.csv.TSV", "\t")])
def test_last_suffix_selects_separator(name, separator, animals, tmp_path):
    formlets.convert(animals[:2], tmp_path / name)
    assert (tmp_path / name).read_text("utf-8").startswith(f"name{separator}ring{separator}")
