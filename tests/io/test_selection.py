"""The options `where` and `largest`."""

import json

import numpy as np
import pytest
import shapely
from PIL import Image

import formlets
from formlets import FormletsError, OptionError

TABLE = [
    ("a", 0, "x", 2, "true"),
    ("b", 1, "y", 4, "false"),
    ("c", 10, "x", 6, "true"),
    ("007", "", "z w", 8, "false"),
]


@pytest.fixture
def table(tmp_path):
    rows = [
        f"{name},{dose},{line},{alive},{x},{y}"
        for name, dose, line, side, alive in TABLE
        for x, y in ((0, 0), (side, 0), (side, side), (0, side))
    ]
    (tmp_path / "in.csv").write_text("\n".join(["name,Dose,cell line,alive,x,y", *rows]))
    return tmp_path / "in.csv"


@pytest.fixture
def images(tmp_path):
    """A directory of two masks, each with one small object at the border and one large object."""
    (tmp_path / "in").mkdir()
    for number in (1, 2):
        mask = np.zeros((40, 60), bool)
        mask[:5, :5] = mask[10:30, 10 : 20 + 10 * number] = True
        Image.fromarray(mask).save(tmp_path / "in" / f"{number}.png")
    return tmp_path / "in"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("condition", "names"),
    [
        ("dose > 0", "b c"),
        ("0 < Dose < 3", "b"),
        ("dose >= 2 or `cell line` == 'z w'", "c 007"),
        ("dose != 1", "a c 007"),
        ("dose in (1, 10) and not alive", "b"),
        ("`cell line` not in ['x']", "b 007"),
        ("alive == True and dose == '10'", "c"),
        ("area / perimeter > 1 and holes == 0", "c 007"),
        ("id == '007' or name == \"a\"", "a 007"),
        ("not repaired and -dose == -1", "b"),
    ],
)
def test_where_selects_matching_shapes(table, tmp_path, condition, names):
    shapes = formlets.read(table, where=condition)
    assert shapes.names == names.split()
    assert sum(shapes.left_out.values()) == 4 - len(shapes)
    formlets.convert(table, tmp_path / "out.zarr", where=condition)
    assert formlets.read(tmp_path / "out.zarr").polygons() == shapes.polygons()
    assert formlets.read(formlets.read(table), where=condition).names == names.split()


@pytest.mark.parametrize(
    ("condition", "expected_message"),
    [
        ("dosis > 0", "'dosis', which is not a label.*Dose, cell line"),
        ("not cutt", "'cutt'"),
        ("`cell line` == x", "Put text in quotes"),
        ("dose = 1", "cannot parse"),
        ("", "cannot parse"),
        ("len(name) > 1", "cannot parse"),
        ("name.upper", "cannot parse"),
        ("`cell line` > 1", "to be a number"),
        ("dose", "true or false"),
        ("dose in 3", "a list"),
        ("not " * 200 + "alive", "limit"),
    ],
)
def test_invalid_condition_is_rejected(table, condition, expected_message):
    with pytest.raises(OptionError, match=expected_message):
        formlets.read(table, where=condition)


def test_empty_selection_writes_no_output(table, tmp_path):
    for output in ("out.csv", "out.zarr"):
        with pytest.raises(FormletsError, match="No shape meets"):
            formlets.convert(table, tmp_path / output, where="dose > 99")
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_largest_preserves_name_and_id(images):
    shapes = formlets.read(images, largest=True)
    assert [(shape.name, shape.id) for shape in shapes] == [("1/2", "2"), ("2/2", "2")]
    assert shapely.area(shapes.polygons()).tolist() == [399.5, 599.5]
    assert sum(shapes.left_out.values()) == 2
    assert formlets.read(images, where="not cut").names == shapes.names


def test_largest_applies_per_page(images):
    stack = np.stack([np.array(Image.open(file)) for file in sorted(images.iterdir())])
    assert formlets.read(stack, mask="binary", largest=True).labels["page"].tolist() == [1, 2]
    with pytest.raises(OptionError, match="needs shapes from images"):
        formlets.read([shapely.box(0, 0, 1, 1)] * 2, largest=True)


@pytest.mark.slow
@pytest.mark.parametrize("selection", [["--largest"], ["--where", "not cut"], ["--where", "area > 100"]])
@pytest.mark.parametrize(
    "line",
    [
        "info in",
        "info run.zarr",
        "convert in -o out.csv",
        "convert run.zarr --codes -o out.csv",
        "encode in -o out.zarr -k 2",
        "sweep in -o out.zarr --vary k=1,2",
        "decode run.zarr -o out.csv",
        "stats run.zarr -o out.zarr",
        "model fit run.zarr -o out.zarr",
    ],
)
def test_every_command_applies_selection_and_counts_excluded_shapes(cli, images, line, selection):
    formlets.encode(images, "run.zarr", k=2)
    status, output, _ = cli(*line.split(), *selection, "--json")
    summary = json.loads(output)
    assert (status, summary["first_names"], sum(summary["left_out"].values())) == (0, ["1/2", "2/2"], 2)


def test_different_selection_is_different_input(images, tmp_path):
    formlets.encode(images, tmp_path / "run.zarr", k=2, largest=True)
    with pytest.raises(FormletsError, match="other input"):
        formlets.encode(images, tmp_path / "run.zarr", k=2)
