"""Reading tables and arrays in the layouts that users' files have."""

import datetime
import gzip
import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import shapely

import formlets
from formlets import FormletsError
from formlets.io.formats import limits as archives
from formlets.io.formats.writing import write_results
from formlets.io.tables import csv_splitting, header
from formlets.io.tables.arrow_tables import build_result_table
from reference import L_SHAPE

SHAPES = {"007": L_SHAPE + 0.5, "7": L_SHAPE * 1.25, "NA": L_SHAPE[::-1] - 2.5, "Müller": L_SHAPE + 9.5}
ROWS = [(name, f"kind {i % 2}", x, y) for i, (name, xy) in enumerate(SHAPES.items()) for x, y in xy.tolist()]
CLEAN = "name,kind,x,y\n" + "".join(",".join(map(str, row)) + "\n" for row in ROWS)


@pytest.fixture
def reader(tmp_path):
    def read_content(content, name="in.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return formlets.read(tmp_path / name, **options)

    return read_content


def assert_expected_shapes(shapes, labelled=True):
    assert shapes.names == list(SHAPES)
    np.testing.assert_array_equal([shape.rings[0] for shape in shapes], list(SHAPES.values()))
    if labelled:
        assert [list(shape.labels.values()) for shape in shapes] == [["kind 0"], ["kind 1"]] * 2


@pytest.mark.parametrize("block", [1 << 22, 150])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "Leaves, June\n\n" + CLEAN,
        CLEAN.replace("\n7,", "\n,,,\n\n7,", 1) + "\n\n",
        CLEAN.replace("name,kind,x,y", '"ID","Kind","X (mm)","Y (mm)"'),
        CLEAN.replace("\nNA,", "\nname,kind,x,y\nNA,", 1),
        CLEAN.replace("\n", ",\n"),
        CLEAN.partition("\n")[2],
        CLEAN.replace("x,y\n", "x,y\n,,mm,mm\n"),
        CLEAN.replace("x,y\n", "x,y\n,,-,-\n"),
        "Leaves as x y pairs, x and y in mm\n" + CLEAN,
        CLEAN + "Total,,61.5,40\nMean,,2.5,1.7\n",
        CLEAN.replace("kind 0,4.5,1.5", "Kind 0,4.5,1.5"),
        CLEAN.replace("Müller,kind 1,13.5", "Mu\u0308ller,kind 1,13.5"),
    ],
    ids=range(18),
)
def test_table_formatting_variants(reader, text, block, monkeypatch):
    monkeypatch.setattr(csv_splitting, "BLOCK_CHARACTERS", block)
    assert_expected_shapes(reader(text))


def test_gzip_table_with_uppercase_suffix(reader):
    assert_expected_shapes(reader(gzip.compress(CLEAN.encode()), "IN.CSV.GZ"))
    with pytest.raises(FormletsError, match=r"in\.csv\.gz is truncated"):
        reader(gzip.compress(CLEAN.encode())[:-20], "in.csv.gz")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_table_requires_encoding_option(reader, encoding):
    with pytest.raises(FormletsError, match=f'encoding="{encoding}"'):
        reader(CLEAN.encode(encoding))
    assert_expected_shapes(reader(CLEAN.encode(encoding), encoding=encoding))


def test_rows_sorted_by_point_are_grouped_by_shape(reader):
    table = pd.DataFrame(ROWS, columns=["name", "kind", "x", "y"]).assign(point=list(range(6)) * 4)
    assert_expected_shapes(reader(table.sort_values("point", kind="stable").to_csv(index=False)))


def test_wide_columns_sort_numerically_and_ignore_padding(reader):
    ring = np.array(shapely.Point(0, 0).buffer(1, 3).exterior.coords[:-1])
    table = pd.DataFrame(
        [
            {f"{a}{i + 1}": v for i, p in enumerate(xy) for a, v in zip("xy", p, strict=True)}
            for xy in (ring, L_SHAPE)
        ]
    )
    shapes = reader(table[sorted(table)].assign(id=["round", "L"]).to_csv(index=False))
    np.testing.assert_array_equal(shapes["round"].rings[0], ring)
    np.testing.assert_array_equal(shapes["L"].rings[0], L_SHAPE)


@pytest.mark.parametrize(("layout", "order"), [("xyxy", "C"), ("xxyy", "F")])
def test_unnamed_wide_columns_require_layout(reader, layout, order):
    text = "".join(f"n{name}," + ",".join(map(str, xy.ravel(order))) + "\n" for name, xy in SHAPES.items())
    with pytest.raises(FormletsError, match='layout="xyxy" or layout="xxyy"'):
        reader(text)
    np.testing.assert_array_equal(reader(text, layout=layout)["n7"].rings[0], SHAPES["7"])


@pytest.mark.parametrize(("cell", "expected_message"), [("", "missing"), ("4.5o", r"'4.5o' on line 3")])
def test_invalid_cell_fails_only_its_shape(reader, cell, expected_message):
    with pytest.warns(formlets.FormletsWarning, match=f"1 shape failed. '007'.*{expected_message}"):
        assert len(reader(CLEAN.replace("4.5,0.5", f"{cell},0.5"))) == 4


def test_ambiguous_comma_requires_decimal_option(reader):
    text = "x;y\n0;0\n1,500;0\n0;2\n"
    with pytest.raises(FormletsError, match="decimal="):
        reader(text)
    assert [reader(text, decimal=mark).polygons()[0].area for mark in ("comma", "point")] == [1.5, 1500]


def make_long_table(column_names, *keys):
    return f"{column_names},x,y\n" + "".join(f"{key},{x},{y}\n" for key in keys for x, y in L_SHAPE)


def test_ids_repeated_across_groups_get_suffix(reader):
    shapes = reader(make_long_table("id,dish", "1,a", "2,a", "1,b"))
    assert [(shape.name, shape.labels["dish"]) for shape in shapes] == [("1", "a"), ("2", "a"), ("1#2", "b")]


@pytest.mark.parametrize("block", [1 << 22, 100])
def test_label_varying_within_shape_requires_columns_option(reader, block, monkeypatch):
    monkeypatch.setattr(csv_splitting, "BLOCK_CHARACTERS", block)
    monkeypatch.setattr(header, "HEAD_ROWS", 3)
    text = make_long_table("id,dish", *(f"{i},a" for i in range(9)), "8,b")
    with pytest.raises(
        FormletsError, match=r"'dish' within the shape '8', on line 56.*name=id\+dish.*ignore=dish"
    ):
        reader(text)
    assert reader(text, columns="name=id+dish").names[-2:] == ["8/a", "8/b"]
    assert reader(text, columns="ignore=dish", kind="curves").point_counts.tolist() == [6] * 8 + [12]


def test_single_inconsistent_label_suggests_correction(reader):
    with pytest.raises(FormletsError, match=r"line 4\. If it is the same shape, correct"):
        reader(CLEAN.replace("kind 0,4.5,1.5", "kind 9,4.5,1.5"))


@pytest.mark.parametrize("column_name", ["frame", "T", "z", "Image", "fov", "cell_id"])
def test_frame_column_splits_shapes(reader, column_name):
    shapes = reader(make_long_table(f"name,{column_name}", "a,1", "a,2", "b,2"))
    assert [polygon.area for polygon in shapes.polygons()] == [6] * 3
    assert [str(value) for value in shapes.labels[column_name]] == ["1", "2", "2"]


def test_name_column_is_inferred_only_if_unambiguous(reader):
    assert reader(make_long_table("genus,wing", "x,w1", "x,w2", "y,w3")).names == ["w1", "w2", "w3"]
    text = make_long_table("wing,margin", "w1,front", "w1,back", "w2,front", "w2,back")
    with pytest.raises(FormletsError, match=r"'margin', 'wing'.*wing\+margin"):
        reader(text)
    assert len(reader(text, columns="name=wing+margin")) == 4


def test_trailing_hole_rows_join_their_shapes(reader):
    hole = [(0.2, 0.2), (0.8, 0.2), (0.8, 0.7), (0.2, 0.7)]
    text = make_long_table("name,ring", "a,0", "b,0") + "".join(f"a,1,{x},{y}\n" for x, y in hole)
    assert [polygon.area for polygon in reader(text).polygons()] == pytest.approx([5.7, 6])


def test_stray_empty_row_does_not_split_outline(reader):
    lines = [f"{x},{y}\n" for x, y in L_SHAPE]
    assert [polygon.area for polygon in reader("".join([*lines[:3], "\n", *lines[3:]])).polygons()] == [6]


@pytest.mark.parametrize("block", [1 << 22, 30])
@pytest.mark.parametrize("row", [0, 2])
def test_quoted_cell_may_span_lines(reader, row, block, monkeypatch):
    monkeypatch.setattr(csv_splitting, "BLOCK_CHARACTERS", block)
    monkeypatch.setattr(header, "HEAD_ROWS", 5)
    notes = ["south"] * 9
    notes[row] = notes[7] = 'north,\n"by" the wall\n\n1,2'
    table = pd.read_csv(io.StringIO(make_wide_table([*"abcdefghi"]))).assign(site=notes)
    shapes = reader(table[["id", "site", *table.columns[1:-1]]].to_csv(index=False))
    assert shapes.labels["site"].tolist() == notes
    assert [polygon.area for polygon in shapes.polygons()] == [6] * 9


def test_unclosed_quote_is_rejected(reader):
    text = make_long_table("name", "a", "b").replace("\n", ",ok\n").replace("ok\nb", '"ok\nb', 1)
    with pytest.raises(FormletsError, match="stray quotation mark on line 7"):
        reader(text)


@pytest.mark.parametrize(
    "column_names",
    [
        ["fov", "cellID", "x_local_px", "y_local_px", "x_global_px", "y_global_px"],
        [f"PC{i}" for i in range(1, 7)],
        [f"{letter}{i}" for letter in "ABCD" for i in range(1, 7)],
    ],
)
def test_layout_is_not_suggested_for_non_coordinate_columns(reader, column_names):
    with pytest.raises(
        FormletsError, match=rf"'{column_names[0]}', '{column_names[1]}'.*columns="
    ) as error_info:
        reader(",".join(column_names) + "\n" + (",".join(["1.5"] * len(column_names)) + "\n") * 3)
    assert "layout=" not in str(error_info.value)


@pytest.mark.parametrize(("stem", "options"), [("ProcCoord", {}), ("V", {"layout": "xyxy"})])
@pytest.mark.parametrize("extra", [["Centroid Size"], ["Centroid Size", "Log Centroid Size"]])
def test_centroid_size_columns_are_labels(reader, stem, options, extra):
    table = pd.DataFrame([L_SHAPE.ravel()] * 2, columns=[f"{stem}{i + 1}" for i in range(12)])
    table = pd.concat(
        [pd.DataFrame({"Id": ["a", "b"]} | dict.fromkeys(extra, 5.5)), table.assign(age=3)], axis=1
    )
    shapes = reader(table.to_csv(index=False, sep="\t"), "in.txt", **options)
    np.testing.assert_array_equal(shapes, [L_SHAPE] * 2)
    assert (shapes.names, shapes[0].labels) == (["a", "b"], dict.fromkeys(extra, 5.5) | {"age": 3})


@pytest.mark.parametrize(
    "dtype", [pa.binary(), pa.large_binary(), pa.binary(2), pa.dictionary(pa.int32(), pa.binary())]
)
@pytest.mark.parametrize(
    ("ids", "names"), [([b"c1", b"c2"], ["c1", "c2"]), ([b"\xff\0", b"\xfe\0"], ["ff00", "fe00"])]
)
def test_binary_parquet_ids_become_names(tmp_path, dtype, ids, names):
    x, y = np.tile(L_SHAPE, (2, 1)).T
    cells = pa.array([each for each in ids for _ in L_SHAPE], dtype)
    pq.write_table(pa.table({"cell_id": cells, "vertex_x": x, "vertex_y": y}), tmp_path / "in.parquet")
    assert formlets.read(tmp_path / "in.parquet").names == names


def test_workbook_skips_hidden_sheets_and_formats_dates(tmp_path):
    book = openpyxl.Workbook()
    for row in [["name", "date", "x", "y"], *(["oak", datetime.date(2021, 3, 14), x, y] for x, y in L_SHAPE)]:
        book.active.append(row)
    book.copy_worksheet(book.active).sheet_state = "hidden"
    book.save(tmp_path / "in.xlsx")
    shapes = formlets.read(tmp_path / "in.xlsx")
    assert (shapes.names, shapes[0].labels, shapes.left_out) == (
        ["oak"],
        {"date": "2021-03-14"},
        {"hidden sheets": 1},
    )
    assert formlets.read(tmp_path / "in.xlsx", select="Sheet Copy").names == ["oak"]


@pytest.mark.parametrize(
    "text",
    ['"","group"\n"a","low"\n"b","high"\n', ";group\na;low\nb;high\n", '"group"\n"a" "low"\n"b" "high"\n'],
)
def test_label_table_with_unnamed_key_column(reader, tmp_path, text):
    (tmp_path / "labels.txt").write_text(text)
    shapes = reader(make_long_table("name", "a", "b"), labels=tmp_path / "labels.txt")
    assert {label: values.tolist() for label, values in shapes.labels.items()} == {"group": ["low", "high"]}


@pytest.mark.parametrize("shape", [(6, 1, 2), (1, 6, 1, 2), (1, 1, 6, 2), (6, 2, 1)])
def test_singleton_axes_are_ignored(tmp_path, shape):
    array = L_SHAPE.reshape(shape)
    np.save(tmp_path / "in.npy", array)
    np.savez(tmp_path / "in.npz", contours=array)
    for data in (array, [array], tmp_path / "in.npy", tmp_path / "in.npz"):
        np.testing.assert_array_equal(formlets.read(data), [L_SHAPE])


def make_wide_table(names):
    rows = [["id", *(f"{axis}{i + 1}" for i in range(6) for axis in "xy")]]
    rows += [[name, *(L_SHAPE + i).ravel()] for i, name in enumerate(names)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize("block", [1 << 22, 1])
@pytest.mark.parametrize(
    "summary_rows", [["Total"], ["Mean", "SD"], ["GRAND TOTAL:"], ["Mean", "Std. dev.", "Min", "Max"]]
)
def test_trailing_summary_rows_are_left_out(reader, summary_rows, block, monkeypatch):
    monkeypatch.setattr(csv_splitting, "BLOCK_CHARACTERS", block)
    monkeypatch.setattr(header, "HEAD_ROWS", 3)
    shapes = reader(make_wide_table(["a", "b", "c", *summary_rows]))
    assert (shapes.names, shapes.left_out) == (["a", "b", "c"], {"summary rows": len(summary_rows)})


@pytest.mark.parametrize(
    "names", [["mean"], ["min", "mean", "max"], ["a", "b", "total", "c"], [*"ab", "Max"], [*"ab", "SD"]]
)
def test_shapes_named_like_summary_rows_are_read(reader, names):
    assert reader(make_wide_table(names)).names == names
    long = "name,x,y\n" + "".join(f"{name},{x},{y}\n" for name in [*names, "sum"] for x, y in L_SHAPE)
    assert [polygon.area for polygon in reader(long).polygons()] == [6] * (len(names) + 1)


def test_total_row_is_not_read_as_point(reader):
    text = "point,x,y\n" + "".join(f"{i},{x},{y}\n" for i, (x, y) in enumerate(L_SHAPE)) + "Total,10,8\n"
    np.testing.assert_array_equal(reader(text)[0].rings[0], L_SHAPE)


@pytest.mark.parametrize(
    ("column_name", "values"), [("Order", ["Fagales", "Rosales"]), ("sequence", ["1", "2"])]
)
def test_label_named_like_point_index_is_preserved(reader, column_name, values):
    text = CLEAN.replace("kind 0", values[0]).replace("kind 1", values[1]).replace("kind", column_name)
    assert [shape.labels for shape in reader(text)] == [
        {column_name: int(value) if value.isdecimal() else value} for value in values * 2
    ]


@pytest.mark.parametrize("separator", [",", "  "])
@pytest.mark.parametrize("row", [0, 2, 5])
def test_missing_point_preserves_its_index(reader, separator, row):
    lines = [f"{x}{separator}{y}\n" for x, y in L_SHAPE]
    lines[row] = f"NA{separator}NA\n"
    [shape] = reader("".join(lines), kind="landmarks")
    np.testing.assert_array_equal(shape.rings[0], np.where(np.arange(6)[:, None] == row, np.nan, L_SHAPE))


@pytest.mark.parametrize("separator", [",", "  "])
@pytest.mark.parametrize("between", ["", "NaN,NaN"])
@pytest.mark.parametrize("count", [1, 2])
def test_empty_or_nan_rows_separate_outlines(reader, separator, between, count):
    text = ("".join(f"{x},{y}\n" for x, y in L_SHAPE) + between + "\n") * count
    assert [polygon.area for polygon in reader(text.replace(",", separator)).polygons()] == [6] * count


def test_single_decimal_comma_does_not_change_decimal_points(reader):
    [shape] = reader("x;y\n0.5;0\n1.125;0\n4,5;2.5\n")
    assert shape.rings[0].tolist() == [[0.5, 0], [1.125, 0], [4.5, 2.5]]


def test_space_thousands_separator_without_header(reader):
    [shape] = reader("1\u00a0000,5\t0\n2\u00a0000,5\t0\n0\t3\n")
    assert shape.rings[0].tolist() == [[1000.5, 0], [2000.5, 0], [0, 3]]


def test_z_column_is_counted_as_left_out(reader):
    text = "x,y,z\n" + "".join(f"{x},{y},{x + y}\n" for x, y in L_SHAPE)
    assert reader(text).left_out == {"column of z coordinates": 1}


def test_workbook_ignores_decimal_option(tmp_path):
    pd.DataFrame(L_SHAPE + 1.125, columns=["x", "y"]).to_excel(tmp_path / "in.xlsx", index=False)
    [shape] = formlets.read(tmp_path / "in.xlsx", decimal="comma")
    np.testing.assert_array_equal(shape.rings[0], L_SHAPE + 1.125)


def test_overlong_workbook_row_is_rejected(tmp_path):
    book = openpyxl.Workbook()
    for xy in [L_SHAPE[:4]] * 120 + [L_SHAPE]:
        book.active.append(xy.ravel().tolist())
    book.save(tmp_path / "in.xlsx")
    with pytest.raises(FormletsError, match="12 cells in row 121, but 8 columns"):
        formlets.read(tmp_path / "in.xlsx", layout="xyxy")


def test_dataframe_with_mixed_ids_or_duplicated_index_column():
    table = pd.DataFrame([(name, x, y) for name in (7, "a") for x, y in L_SHAPE], columns=["id", "x", "y"])
    assert formlets.read(table).names == formlets.read(table.set_index("id", drop=False)).names == ["7", "a"]
    renamed = table.set_axis(["leaf", "col", "row"], axis=1)
    assert formlets.read(renamed, columns="name=1,x=2,y=3").names == ["7", "a"]


def test_boolean_array_in_npz_requires_mask_option(tmp_path):
    np.savez(tmp_path / "in.npz", mask=np.pad(np.ones((10, 10), bool), 3))
    with pytest.raises(FormletsError, match='mask="binary"'):
        formlets.read(tmp_path / "in.npz")
    assert formlets.read(tmp_path / "in.npz", mask="binary").polygons()[0].area == 99.5


def test_matlab_struct_beside_array_requires_select(tmp_path):
    stack = np.array(list(SHAPES.values()))
    scipy.io.savemat(path := tmp_path / "in.mat", {"leaves": stack, "setup": {"corners": L_SHAPE[:3]}})
    with pytest.raises(FormletsError, match=r"setup, leaves.*with select"):
        formlets.read(path)
    np.testing.assert_array_equal(formlets.read(path, select="leaves"), stack)


def test_numeric_columns_option_preserves_first_data_row(reader):
    xy = [[0, 0], [5, 0], [5, 5], [2, 3], [0, 5]]
    text = "".join(f"a,{x},{y}\n" for x, y in xy)
    assert reader(text, columns="name=1,x=2,y=3")["a"].rings[0].tolist() == xy


def test_ambiguous_pandas_header_requires_columns_option(reader):
    text = "0,1\n4,0\n4,4\n0,4\n"
    with pytest.raises(FormletsError, match=r'columns="x=1,y=2".*columns="x=0,y=1"'):
        reader(text)
    assert [len(reader(text, columns=columns)[0].rings[0]) for columns in ("x=1,y=2", "x=0,y=1")] == [4, 3]
    for xy in (L_SHAPE * 1.0, L_SHAPE.astype(int) + 50):
        np.testing.assert_array_equal(reader(pd.DataFrame(xy).to_csv(index=False))[0].rings[0], xy)


def test_r_row_names_need_no_header(reader):
    rows = (f'"{i}" "{name}" "{kind}" {x} {y}\n' for i, (name, kind, x, y) in enumerate(ROWS, 1))
    assert_expected_shapes(reader('"name" "kind" "x" "y"\n' + "".join(rows), "in.txt"))


def test_name_starting_with_hash_is_not_comment(reader):
    [shape] = reader("name,x,y\n#1,0,0\n#1,NA,NA\n# checked,,\n#1,2,3\n", kind="landmarks")
    np.testing.assert_array_equal(shape.rings[0], [[0, 0], [np.nan, np.nan], [2, 3]])


def test_dataframe_with_duplicate_column_names():
    table = pd.DataFrame([(x, y, "a", "b") for x, y in L_SHAPE], columns=[*"xykk"])
    assert formlets.read(table)[0].labels == {"k": "a", "k4": "b"}


def test_geometry_table_preserves_rows_with_duplicate_index():
    boxes = [shapely.box(0, 0, side, side) for side in (1, 2)]
    shapes = formlets.read(pd.DataFrame({"geometry": boxes}, index=[0, 0]))
    assert (shapes.names, [polygon.area for polygon in shapes.polygons()]) == (["0", "0#2"], [1, 4])


def test_read_plain_point_list(reader):
    [shape] = reader("".join(f"  {x}   {y}\n" for x, y in L_SHAPE), "leaf.txt")
    assert (shape.name, shape.roles) == ("leaf", ["outline"])
    np.testing.assert_array_equal(shape.rings[0], L_SHAPE)


def test_scattered_points_are_landmarks(rng, tmp_path):
    np.save(tmp_path / "in.npy", rng.random((15, 2)) + 0.01 * rng.random((6, 15, 2)))
    assert formlets.info(tmp_path / "in.npy")["kind"] == "landmarks"
    assert formlets.info(tmp_path / "in.npy", kind="outlines")["kind"] == "outlines"


def test_read_workbook_sheets_and_parquet(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("data")
    for row in (["Leaves"], [], ["Name", "Kind", "X", "Y"], *ROWS):
        sheet.append(row)
    book.save(tmp_path / "in.xlsx")
    assert_expected_shapes(formlets.read(tmp_path / "in.xlsx"))
    book.copy_worksheet(sheet).title = "more"
    book.save(tmp_path / "in.xlsx")
    assert formlets.read(tmp_path / "in.xlsx").names[3:5] == ["data/Müller", "more/007"]
    assert_expected_shapes(formlets.read(tmp_path / "in.xlsx", select="more"))

    pd.DataFrame(ROWS, columns=["name", "kind", "x", "y"]).astype({"kind": "category"}).to_parquet(
        tmp_path / "in.parquet"
    )
    assert_expected_shapes(formlets.read(tmp_path / "in.parquet"))


def test_dataframe_reads_like_file():
    table = pd.DataFrame(ROWS, columns=["name", "kind", "x", "y"])
    assert_expected_shapes(formlets.read(table))
    assert_expected_shapes(formlets.read(table.set_index("name")))


def test_array_axis_order_is_inferred(tmp_path):
    stack = np.array(list(SHAPES.values()))
    for array in (stack, stack.transpose(1, 2, 0), stack @ [1, 1j], np.asfortranarray(stack).astype(">f4")):
        np.save(tmp_path / "in.npy", array)
        np.testing.assert_array_equal([shape.rings[0] for shape in formlets.read(tmp_path / "in.npy")], stack)
    with pytest.raises(FormletsError, match="layout="):
        formlets.read(stack[:2].transpose(1, 2, 0))
    np.savez(tmp_path / "in.npz", outlines=stack, names=list(SHAPES), kind=["kind 0", "kind 1"] * 2)
    assert_expected_shapes(formlets.read(tmp_path / "in.npz"))


def test_mask_like_array_requires_mask_option(tmp_path):
    np.save(tmp_path / "in.npy", np.pad(np.ones((10, 10), np.uint8), 3))
    with pytest.raises(FormletsError, match='mask="binary"'):
        formlets.read(tmp_path / "in.npy")
    assert formlets.read(tmp_path / "in.npy", mask="binary").polygons()[0].area == 99.5


def test_pickles_are_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    np.save(tmp_path / "cells_seg.npy", {"masks": Trap()})
    np.savez(tmp_path / "in.npz", outlines=np.array([Trap()]))
    for name in ("cells_seg.npy", "in.npz"):
        with pytest.raises(FormletsError, match=r"pickled.*export the masks"):
            formlets.read(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


def test_archive_over_unpacked_size_limit_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "in.npz", "w") as archive, archive.open("a.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (archives.MAX_UNPACKED_BYTES, 2)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(FormletsError, match="the limit is 4 GiB"):
        formlets.read(tmp_path / "in.npz")


def test_read_matlab_structs_cells_and_matrices(tmp_path):
    structs = [
        {"name": name, "kind": f"kind {i % 2}", "xy": xy} for i, (name, xy) in enumerate(SHAPES.items())
    ]
    scipy.io.savemat(path := tmp_path / "in.mat", {"leaves": structs, "note": "June"})
    assert_expected_shapes(formlets.read(path))
    scipy.io.savemat(path, {"x": L_SHAPE[:, 0], "y": L_SHAPE[:, 1]})
    assert formlets.read(path).polygons()[0].area == 6
    scipy.io.savemat(path, {"all": np.array([L_SHAPE.ravel() + 0.01 * i for i in range(8)]).T})
    np.testing.assert_array_equal(formlets.read(path, layout="xyxy")[0].rings[0], L_SHAPE)


def test_matlab_7_3_is_read_without_following_links(tmp_path):
    import h5py

    def save_matlab_file(fill):
        with h5py.File(path := tmp_path / "in.mat", "w", userblock_size=512) as file:
            fill(file)
        with path.open("r+b") as file:
            file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
        return path

    plain = save_matlab_file(
        lambda file: file.create_dataset("leaf", data=L_SHAPE.T).attrs.create(
            "MATLAB_class", np.bytes_("double")
        )
    )
    np.testing.assert_array_equal(formlets.read(plain)["leaf"].rings[0], L_SHAPE)
    with pytest.raises(FormletsError, match="never followed"):
        formlets.read(
            save_matlab_file(lambda file: file.__setitem__("leaf", h5py.ExternalLink("other.mat", "/leaf")))
        )


@pytest.mark.parametrize("column_name", ["hybrid", "is_valid"])
def test_column_ending_in_id_is_not_name_column(column_name):
    xy = np.tile([(0, 0), (4, 0), (4, 1), (0, 3)], (3, 1))
    table = pd.DataFrame(
        {column_name: [*"yyyyyyyynnnn"], "sample": [*"aaaabbbbcccc"], "x": xy[:, 0], "y": xy[:, 1]}
    )
    shapes = formlets.read(table)
    assert (shapes.names, shapes.labels[column_name].tolist()) == ([*"abc"], [*"yyn"])


def test_h5ad_joins_tables_and_keeps_dtypes(tmp_path):
    import anndata

    def iter_tables(escape):
        for names in (["a", "b\0"], ["c", "d"]):
            labels = {"mg/l": np.array([1, 2]), "_index": np.array(["x", "x"], object)}
            results = {"area": np.array([0.5, np.nan]), "count": np.array([3, 4]), "valid": np.ones(2, bool)}
            yield build_result_table({"name": np.array(names, object)}, labels, results, escape)

    write_results(iter_tables, tmp_path / "out.h5ad")
    data = anndata.read_h5ad(tmp_path / "out.h5ad")
    np.testing.assert_array_equal(data.X, np.array([[0.5, 3], [np.nan, 4]] * 2), strict=True)
    assert data.var_names.tolist() == ["area", "count"]
    assert data.obs_names.tolist() == ["a", "b\N{REPLACEMENT CHARACTER}", "c", "d"]
    dtypes = [*data.obs.dtypes.astype(str).items()]
    assert dtypes == [("mg\N{DIVISION SLASH}l", "int64"), ("label__index", "str"), ("valid", "bool")]
