"""The files of napari, YOLO, StereoMorph and SHAPE, and tables of geometries."""

import math

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image

import formlets
from formlets import FormletsError
from reference import L_SHAPE, compute_areas

YOLO = "0 0.1 0.1 0.3 0.1 0.3 0.5 0.1 0.5\n2 0 0.2 0.5 0.2 0.5 0.4 0 0.4 0.93\n"
STEREOMORPH = """<shapes type=list>
\t<image.name type=character >fish 1.jpg</image.name>
\t<scaling type=numeric >0.5</scaling>
\t<scaling.units type=character >mm</scaling.units>
\t<landmarks.pixel type=matrix rownames=TRUE colnames=FALSE nrow=3 ncol=2 as.numeric=TRUE >
\t\tsnout\t10\t40
\t\teye\t30\t20
\t\ttail\t120\t42
\t</landmarks.pixel>
\t<curves.control type=list>
\t\t<back type=matrix rownames=FALSE colnames=FALSE nrow=1 ncol=2 as.numeric=TRUE >
\t\t\t1\t1
\t\t</back>
\t</curves.control>
\t<curves.pixel type=list>
\t\t<back type=matrix rownames=FALSE colnames=FALSE nrow=2 ncol=2 as.numeric=TRUE >
\t\t\t30\t20
\t\t\t60\t10
\t\t</back>
\t</curves.pixel>
</shapes>
"""


@pytest.fixture
def reader(tmp_path):
    def read_text(text, name="in.txt", **options):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_bytes(text.encode())
        return formlets.read(tmp_path / name, **options)

    return read_text


@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize("with_time", [False, True])
def test_read_napari_shapes(reader, separator, with_time):
    tilted_box = [(0, 0), (30, 40), (38, 34), (8, -6)]
    geometries = {"polygon": L_SHAPE, "ellipse": tilted_box, "path": L_SHAPE[:3]}
    rows = [
        (index, shape_type, vertex, *[index] * with_time, y, x)
        for index, (shape_type, points) in enumerate(geometries.items())
        for vertex, (x, y) in enumerate(points)
    ]
    column_names = ["index", "shape-type", "vertex-index", *(f"axis-{i}" for i in range(2 + with_time))]
    text = pd.DataFrame(rows, columns=column_names).to_csv(index=False, sep=separator)
    shapes = reader(text, "in.csv")
    assert compute_areas(shapes) == pytest.approx([6, math.pi * 25 * 5], rel=1e-3)
    np.testing.assert_array_equal(shapes[0].rings[0], L_SHAPE)
    assert (shapes[1].y_down, shapes.left_out) == (True, {"open lines": 1})
    assert shapes[1].labels == {"shape_type": "ellipse"} | ({"axis-0": 1} if with_time else {})
    assert reader(text, "in.csv", kind="curves").names == ["2"]


@pytest.mark.parametrize("text", [YOLO, YOLO.replace("\n", "\r\n\r\n").replace(" ", "\t")])
def test_yolo_polygons_require_image_size(reader, tmp_path, text):
    with pytest.raises(FormletsError, match="source_size") as error_info:
        reader(text, "labels/train/a.txt")
    assert "layout" not in str(error_info.value)
    with_size = reader(text, "labels/train/a.txt", source_size=(200, 100))
    (tmp_path / "images/train").mkdir(parents=True)
    Image.new("L", (200, 100)).save(tmp_path / "images/train/a.jpg")
    for shapes in (with_size, reader(text, "labels/train/a.txt")):
        assert compute_areas(shapes) == pytest.approx([1600, 2000])
        assert [(s.labels["class"], s.flags, s.y_down) for s in shapes] == [(0, "", True), (2, "cut", True)]
        assert shapes[1].labels["confidence"] == 0.93


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [("0 0.5 0.5 0.2 0.1\n", "boxes"), ("#CONST 0 0\n#HARMO 2\nleaf\n1 0 0 0.6\n0.2 0 0 0.1\n", "Fourier")],
)
def test_non_coordinate_files_are_identified_in_error(reader, text, expected_message):
    with pytest.raises(FormletsError, match=expected_message):
        reader(text)


@pytest.mark.parametrize("text", [STEREOMORPH, STEREOMORPH.replace("\n", "\r\n").replace("\t", "  ")])
def test_read_stereomorph_file(reader, text):
    [shape] = reader(text)
    assert (shape.name, shape.roles, shape.unit, shape.y_down) == ("in", ["landmarks", "curve"], "mm", True)
    assert [ring.tolist() for ring in shape.rings] == [[[5, 20], [15, 10], [60, 21]], [[15, 10], [30, 5]]]
    assert shape.labels == {"image": "fish 1.jpg", "landmark_names": "snout eye tail"}


def test_stereomorph_landmark_mismatch_is_rejected(reader, tmp_path):
    reader(STEREOMORPH, "a.txt")
    reader(STEREOMORPH.replace("eye", "fin"), "b.txt")
    with pytest.raises(FormletsError, match="'a' has snout eye tail; 'b' has snout fin tail"):
        formlets.align(tmp_path)
    with pytest.raises(FormletsError, match="truncated"):
        reader(STEREOMORPH.partition("\t\ttail")[0])


@pytest.fixture
def frame():
    ring = shapely.box(0, 0, 3, 3) - shapely.box(1, 1, 2, 2)
    geometries = [ring, shapely.MultiPolygon([shapely.box(0, 0, 1, 1), shapely.box(2, 2, 4, 4)])]
    return geopandas.GeoDataFrame(
        {"cell_id": ["007", "7"], "dose": [0.5, 2], "outline": geometries}, geometry="outline"
    )


@pytest.mark.parametrize("encoding", [None, "WKB", "geoarrow"])
def test_geodataframe_columns_become_labels(frame, tmp_path, encoding):
    def read_table(table):
        if encoding is None:
            return formlets.read(table)
        table.to_parquet(tmp_path / "in.parquet", geometry_encoding=encoding)
        return formlets.read(tmp_path / "in.parquet")

    shapes = read_table(frame)
    assert (shapes.names, compute_areas(shapes), [s.labels for s in shapes]) == (
        ["007", "7"],
        [8, 5],
        [{"dose": 0.5}, {"dose": 2}],
    )
    assert compute_areas(read_table(frame.set_crs(32633))) == [8, 5]
    assert compute_areas(read_table(frame.set_crs(4269))) == pytest.approx(
        111.195**2 * np.array([8, 5]), rel=2e-3
    )


def test_wkb_parquet_reports_missing_geometry(tmp_path):
    pd.DataFrame({"geometry": [shapely.box(0, 0, 2, 2).wkb, None]}).to_parquet(tmp_path / "in.parquet")
    with pytest.warns(formlets.FormletsWarning, match="'1' has no geometry"):
        assert compute_areas(formlets.read(tmp_path / "in.parquet")) == [4, 0]


def test_line_strings_are_curves():
    line = shapely.LineString(L_SHAPE)
    shapes = formlets.read([line, shapely.MultiLineString([line, line]), shapely.LinearRing(L_SHAPE)])
    assert [shape.roles for shape in shapes] == [["curve"], ["curve", "curve"], ["outline"]]
    assert formlets.read(geopandas.GeoSeries([line], index=["vein"]))["vein"].roles == ["curve"]
