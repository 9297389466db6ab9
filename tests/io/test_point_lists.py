"""Role inference for plain point lists: outlines, landmarks, open curves or unordered points."""

import numpy as np
import pandas as pd
import pytest
import shapely

import formlets
from formlets import FormletsError
from reference import L_SHAPE

WING = np.array([(2, 2), (5, 1.6), (8, 2), (9, 4), (7.5, 5.4), (5, 6), (2.4, 4.6), (6, 4), (6.4, 2.6)])
DISC = np.argwhere(np.hypot(*np.mgrid[-10:11, -10:11]) < 9.5).astype(float)


def make_wings(rng, count=6):
    """Return landmark configurations of which only the last self-intersects as a polygon."""
    stack = WING + 0.02 * rng.normal(size=(count, *WING.shape))
    stack[-1, -1] = (6.7, 1)
    return stack


def test_one_self_intersection_classifies_all_as_landmarks(rng):
    stack = make_wings(rng)
    shapes = formlets.read(stack)
    assert set(shapes.roles) == {"landmarks"}
    np.testing.assert_array_equal(shapes, stack)


def test_role_is_inferred_across_files(rng, tmp_path):
    stack = make_wings(rng)
    for number, xy in enumerate(stack):
        np.savetxt(tmp_path / f"wing{number}.txt", xy)
    assert set(formlets.read(tmp_path).roles) == {"landmarks"}


def test_file_name_does_not_affect_role(tmp_path):
    np.savetxt(tmp_path / "landmarks.txt", L_SHAPE)
    assert formlets.read(tmp_path / "landmarks.txt")[0].roles == ["outline"]


def test_bow_tie_among_quadrilaterals_is_repaired():
    shapes = formlets.read([[(0, 0), (2, 0), (2, 2), (0, 2)], [(0, 0), (2, 2), (2, 0), (0, 2)]])
    assert (shapes.columns["flags"].tolist(), shapes.polygons()[1].area) == (["", "repaired"], 2)


def test_sparse_outlines_require_explicit_kind(rng, cli, tmp_path):
    stack = make_wings(rng)[:-1]
    formlets.convert(stack, "in.csv")
    for data in (stack, "in.csv", formlets.read("in.csv"), formlets.encode(stack, k=1)):
        with pytest.raises(FormletsError, match=r'just 9 points.*landmarks=True.*kind="outlines"'):
            formlets.align(data)
    assert formlets.align(stack, landmarks=True).sizes["point"] == 9
    assert formlets.align(stack, kind="outlines").sizes["point"] == 128
    assert formlets.align(list(shapely.polygons(stack))).sizes["point"] == 128
    assert "--read-as outlines" in cli("model", "fit", "in.csv", "-o", "m.zarr")[2]
    assert cli("model", "fit", "in.csv", "-o", "m.zarr", "--read-as", "outlines")[0] == 0


@pytest.mark.parametrize("ordering", ["rows", "columns", "small", "boundary by rows", "shuffled boundary"])
def test_unordered_points_fail(rng, ordering):
    boundary = DISC[np.hypot(*(DISC - 10).T) > 8.5]
    xy = {
        "rows": DISC[:, ::-1],
        "columns": DISC,
        "small": DISC[np.hypot(*(DISC - 10).T) < 4.5],
        "boundary by rows": boundary,
        "shuffled boundary": rng.permutation(boundary),
    }[ordering]
    options = {"kind": "outlines"} if "shuffled" in ordering else {}
    with pytest.warns(formlets.FormletsWarning, match="no order"):
        assert not formlets.read(xy, **options).usable.any()


@pytest.mark.parametrize("options", [{}, {"kind": "curves"}])
def test_arcs_numbered_as_rings_complete_to_one_outline(options):
    angles = np.pi / 2 * (np.arange(4)[:, None] + np.linspace(0, 0.8, 40)).ravel()
    table = pd.DataFrame(
        {"ring": np.repeat(range(4), 40), "x": 100 * np.cos(angles), "y": 100 * np.sin(angles)}
    )
    [circle] = formlets.fill_gaps(table.assign(name="c"), **options).polygons()
    assert circle.area == pytest.approx(np.pi * 100**2, rel=0.005)
