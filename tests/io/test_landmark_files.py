"""TPS, NTS, PTS and ASF."""

import re
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import formlets
from formlets import FormletsError

TPS = "LM=3\n10 20\n30 20\n10 60\nIMAGE=a.jpg\nID=one\nSCALE=0.5\n"
OUTLINES = "lm=0\noutlines=2\npoints=4\n0 0\n9 0\n9 9\n0 9\npoints=3\n1 1\n3 1\n1 3\nimage=b.jpg\n"
NTS = '" skulls\n1 3L 8 1 -999 DIM=2\na b\nc\n0 0 1 0 1 1 0 1\n0 0 2 0 -999 -999 0 2\n0 0 3 0 3 3\n-1-3\n'
PTS = "version: 1\nn_points: 3\n{\n1 2\n3 4\n5 7\n}\n"
ASF = "# points\n3\n0 0 0.1 0.2 0 2 1\n0 0 0.3 0.2 1 0 2\n0 0 0.3 0.5 2 1 0\n# image\na.bmp\n"


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    directory = tmp_path_factory.mktemp("landmarks")

    def read_text(text, suffix="tps", **options):
        (directory / f"in.{suffix}").write_text(text)
        return formlets.read(directory / f"in.{suffix}", **options)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        TPS,
        TPS.lower(),
        TPS.replace("10 20", "10,0 20,0").replace("0.5", "0,5"),
        "Title\n" + TPS.replace("\n", " \r\n\r\n"),
    ],
)
def test_tps_landmarks_are_scaled(reader, text):
    [shape] = reader(text)
    assert (shape.name, shape.roles, shape.labels, shape.y_down) == (
        "one",
        ["landmarks"],
        {"image": "a.jpg"},
        False,
    )
    assert shape.rings[0].tolist() == [[5, 10], [15, 10], [5, 30]]


def test_tps_outlines_are_closed_and_curves_stay_open(reader):
    shapes = reader(OUTLINES + OUTLINES.replace("outlines", "curves"))
    assert shapes.names == ["b.jpg", "b.jpg#2"]
    assert shapes.polygons()[0].area == 79
    assert shapes[1].roles == ["curve", "curve"]


def test_encode_ignores_landmarks_beside_outline(reader):
    run = formlets.encode(reader(OUTLINES.replace("lm=0", "lm=1\n4 4")), k=1)
    assert run["status"].values.tolist() == [1]
    assert formlets.read(run)[0].roles == ["outline", "outline"]
    assert sum(formlets.info(run)["left_out"].values()) == 1


def test_tps_specimens_without_scale_are_flagged(reader):
    assert [shape.flags for shape in reader(TPS + TPS.replace("0.5", "").replace("one", "two"))] == [
        "",
        "unscaled",
    ]


def test_minus_one_is_missing_unless_other_points_are_negative(reader):
    [shape] = reader(text := TPS.replace("30 20", "-1 -1"))
    assert np.isnan(shape.rings[0][1]).all()
    assert reader(TPS.replace("10 60", "-3.2 4"))[0].rings[0][2].tolist() == [-1.6, 2]
    with pytest.raises(FormletsError, match="missing="):
        reader(text := text.replace("10 60", "-3.2 4"))
    assert reader(text, missing="none")[0].rings[0][1].tolist() == [-0.5, -0.5]


@pytest.mark.parametrize(
    ("text", "suffix", "expected_message"),
    [
        (TPS.replace("LM=3", "LM=4"), "tps", r"point 4 of 4 should be \(line 5\)"),
        (TPS.replace("LM=3", "LM=2"), "tps", "line 4"),
        (TPS.replace("LM=", "LM3="), "tps", "3D"),
        (TPS.replace("LM=3", "LM=99999999"), "tps", "limit"),
        (TPS.replace("0.5", "big"), "tps", "line 7"),
        (NTS.replace("DIM=2", "DIM=3"), "nts", "not 2D"),
        (PTS.replace("3\n{", "2\n{"), "pts", "more than the 2 points"),
    ],
)
def test_parse_errors_report_line_number(reader, text, suffix, expected_message):
    with pytest.raises(FormletsError, match=f"in.{suffix} .*{expected_message}"):
        reader(text, suffix)


def test_nts_parses_labels_missing_values_and_adjacent_numbers(reader):
    shapes = reader(NTS, "nts")
    assert shapes.names == ["a", "b", "c"]
    assert np.isnan(shapes["b"].rings[0][2]).all()
    assert shapes["c"].rings[0].tolist() == [[0, 0], [3, 0], [3, 3], [-1, -3]]
    assert reader("1 3 2 0\n0 0\n1 0\n0 1\n", "nts")["in"].rings[0].shape == (3, 2)


def test_nts_apostrophe_starts_comment(reader):
    assert reader("' skulls\n1 2L 6 0\no'a b\n0 0 1 0 0 1\n ' more\n0 0 2 0 0 1\n", "nts").names == [
        "o'a",
        "b",
    ]


def test_closed_tps_curve_is_outline(reader):
    assert reader("LM=0\nCURVES=1\nPOINTS=4\n0 0\n4 0\n0 3\n0 0\n").polygons()[0].area == 6


def test_pts_and_asf_are_landmarks_with_y_down(reader):
    [pts], [asf] = reader(PTS, "pts"), reader(ASF, "asf")
    assert (pts.rings[0][2].tolist(), pts.roles, pts.y_down) == ([5, 7], ["landmarks"], True)
    assert (asf.rings[0][2].tolist(), asf.labels, asf.y_down) == ([0.3, 0.5], {"image": "a.bmp"}, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "suffix"), [(TPS * 2 + OUTLINES, "tps"), (NTS, "nts"), (PTS, "pts"), (ASF, "asf")]
)
@given(data=st.data())
def test_corrupt_file_never_silently_loses_points(reader, text, suffix, data):
    lines, original = text.splitlines(), reader(text, suffix, kind="landmarks")
    line_index = data.draw(st.integers(0, len(lines) - 1))
    junk = data.draw(st.text('0123456789 .,-=eLM{}"#\x00é', max_size=8))
    lines[line_index : line_index + 1] = data.draw(
        st.sampled_from(
            [[], [lines[line_index]] * 2, [junk], [lines[line_index][:-1]], [lines[line_index] + junk]]
        )
    )
    try:
        with warnings.catch_warnings(action="error", category=formlets.FormletsWarning):
            shapes = reader("\n".join(lines), suffix, kind="landmarks")
    except (FormletsError, formlets.FormletsWarning) as error:
        assert re.search(r"line \d", str(error))
    else:
        assert len(shapes) >= len(original)
        assert len(shapes.rings.xy) >= len(original.rings.xy)
