"""Reading and joining label tables."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import formlets
from formlets import FormletsError
from reference import L_SHAPE

SHAPES = {"oak": L_SHAPE, "Müller": L_SHAPE + 9}
CLEAN = "name,site,age\noak,north,1\nMüller,south,2\n"


@pytest.fixture
def label_reader(tmp_path):
    def read_labels(text, data=SHAPES):
        (tmp_path / "labels.csv").write_text(text, "utf-8")
        return [shape.labels for shape in formlets.read(data, labels=tmp_path / "labels.csv")]

    return read_labels


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "Leaves, June\n" + CLEAN,
        "Details,,Values\n" + CLEAN,
        CLEAN + ",checked,\n,by eye,\n",
        CLEAN.replace("ü", "u\u0308"),
    ],
    ids=range(5),
)
def test_label_table_formatting_variants(label_reader, text):
    assert label_reader(text) == [{"site": "north", "age": 1}, {"site": "south", "age": 2}]


def test_label_join_normalises_unicode(label_reader):
    assert label_reader("name,site\nMüller,south\n", {"Mu\u0308ller": L_SHAPE}) == [{"site": "south"}]


def test_duplicate_label_columns_are_preserved(label_reader):
    assert label_reader(CLEAN.replace("age", "site"))[0] == {"site": "north", "site3": 1}


def test_shape_column_is_not_used_as_join_key(label_reader):
    assert label_reader("leaf,shape\noak,lobed\nMüller,lobed\n") == [{"shape": "lobed"}] * 2


def test_empty_table_or_conflicting_rows_are_rejected(label_reader):
    with pytest.raises(FormletsError, match=r"labels\.csv has no rows"):
        label_reader("name,site\n")
    with pytest.raises(FormletsError, match="two different rows for 'oak'"):
        label_reader(CLEAN + "oak,west,3\n")


def test_numeric_key_matches_file_before_object_id(label_reader, tmp_path):
    (tmp_path / "in").mkdir()
    for number in (1, 2):
        mask = np.tile(np.pad(np.ones((10, 10), bool), 3), 2)
        Image.fromarray(mask).save(tmp_path / "in" / f"{number}.png")
    labels = label_reader("id,drug\n1,none\n2,some\n", tmp_path / "in")
    assert [shape_labels["drug"] for shape_labels in labels] == ["none", "none", "some", "some"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["1", "10", "3"], [1, 10, 3]),
        (["0.5", "-2", "1e-05"], [0.5, -2.0, 1e-5]),
        (["0,5", "2", "1,500"], [0.5, 2.0, 1.5]),
        (["1", "NA", ""], [1.0, np.nan, np.nan]),
        (["TRUE", "false", "True"], [True, False, True]),
        (["007", "8", "9"], ["007", "8", "9"]),
        (["1", "2", "high"], ["1", "2", "high"]),
        (["1E10", "2E10", "3"], ["1E10", "2E10", "3"]),
        (["1,500", "2", "3"], ["1,500", "2", "3"]),
        (["12345678901234567", "2", "3"], ["12345678901234567", "2", "3"]),
        (["NA", "EU", ""], ["NA", "EU", ""]),
    ],
)
@pytest.mark.parametrize("suffix", ["zarr", "csv", "parquet", "npz", "geojson", "tps"])
def test_label_dtype_is_inferred_across_files_and_preserved(tmp_path, monkeypatch, texts, values, suffix):
    monkeypatch.setattr("formlets.io.reading.batches._BATCH_FILES", 1)
    (tmp_path / "in").mkdir()
    for number, text in enumerate(texts):
        rows = "".join(f"s;{text};{x};{y}\n" for x, y in L_SHAPE)
        (tmp_path / "in" / f"{number}.csv").write_text(f"name;dose;x;y\n{rows}")
    formlets.convert(tmp_path / "in", tmp_path / f"out.{suffix}")
    for data in (tmp_path / "in", tmp_path / f"out.{suffix}"):
        assert repr(formlets.read(data).labels["dose"].tolist()) == repr(values)


def test_dataframe_labels_preserve_types_and_ids_stay_text(label_reader):
    frame = pd.DataFrame(
        {"code": ["1", "2"], "age": [1, None], "day": pd.to_datetime(["2021-03-14"] * 2)}, list(SHAPES)
    )
    assert formlets.read(SHAPES, labels=frame)[0].labels == {"code": "1", "age": 1.0, "day": "2021-03-14"}
    assert label_reader("name,fish_id,age\noak,1,1\nMüller,2,2\n")[0] == {"fish_id": "1", "age": 1}


def test_numeric_groups_sort_numerically(animals):
    shapes = [
        formlets.Shape(str(i), [xy], labels={"dose": [10, 1, 3][i % 3]}) for i, xy in enumerate(animals[:9])
    ]
    run = formlets.encode(shapes, k=1)
    assert formlets.stats(run, by="dose")["group"].values.tolist() == [1, 3, 10]
    assert formlets.PointModel().fit(run).compare("dose", permutations=9)["group"].values.tolist() == [
        1,
        3,
        10,
    ]


@pytest.fixture
def plates(tmp_path):
    image = np.zeros((20, 40), np.uint16)
    image[5:15, 5:15] = 7
    image[5:15, 20:35] = 12
    for name in ("p1/cells/B02.png", "p1/cells/B03.png", "p2/cells/B02.png"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "in" / name)
    return tmp_path / "in"


def test_source_and_id_are_independent_of_input_set(plates, monkeypatch):
    formlets.convert(plates, plates / "all.zarr")
    monkeypatch.chdir(plates / "p1")
    cells = [formlets.read(data)[0] for data in ("cells/B02.png", "cells", plates, plates / "all.zarr")]
    assert [cell.name for cell in cells] == ["7", "B02/7", "p1/cells/B02/7", "p1/cells/B02/7"]
    assert {(cell.source, cell.id) for cell in cells} == {(str(plates / "p1/cells/B02.png"), "7")}


@pytest.mark.filterwarnings("ignore:Names that")
@pytest.mark.parametrize("data", ["p1/cells/B02.png", "p1", "."])
@pytest.mark.parametrize(
    ("columns", "doses"),
    [
        ({"source": ["p1/cells/B02.png"], "dose": [5]}, [5, 5]),
        ({"File": ["p1\\cells\\B02"], "dose": [5]}, [5, 5]),
        ({"source": ["p1/cells/B02.png"] * 2, "id": [12, 7], "dose": [1, 2]}, [2, 1]),
    ],
)
def test_labels_join_on_source_or_on_source_and_id(plates, data, columns, doses):
    joined_doses = formlets.read(plates / data, labels=pd.DataFrame(columns)).labels["dose"]
    assert joined_doses[:2].tolist() == doses
    assert np.isnan(joined_doses[2:]).all()


def test_exported_table_joins_as_labels(plates):
    table = formlets.read(plates).to_pandas()[["source", "id", "flags"]].assign(number=range(6))
    with pytest.warns(formlets.FormletsWarning, match="Unmatched names"):
        assert formlets.read(plates / "p2/cells/B02.png", labels=table).labels["number"].tolist() == [4, 5]


@pytest.mark.parametrize(
    "text", ["file,dose\nB02.png,1\nB03.png,2\n", "id,dose\n7,1\n12,2\n", "image,id,dose\nB02,7,1\n"]
)
def test_row_matching_several_directories_requires_share_labels(plates, cli, text):
    (plates / "labels.csv").write_text(text)
    line = ["convert", plates, "-o", "out.zarr", "--labels", plates / "labels.csv"]
    status, _, messages = cli(*line)
    assert (status, "different directories" in messages, "--share-labels" in messages) == (1, True, True)
    assert cli(*line, "--share-labels")[0] == 0
    assert formlets.open("out.zarr")["dose"][[0, 4]].values.tolist() == [1, 1]


def test_source_column_without_paths_is_label(label_reader):
    assert label_reader("id,source\noak,museum\nMüller,field\n") == [
        {"source": "museum"},
        {"source": "field"},
    ]
