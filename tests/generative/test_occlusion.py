"""Completion behind occluders, and the assembly of fragments."""

import numpy as np
import pandas
import pytest
import shapely
from PIL import Image

import formlets
from reference import as_xy

Y, X = np.indices((120, 160)) + 0.5
OVAL = shapely.affinity.scale(shapely.Point(80, 60).buffer(1, 64), 60, 35)
BAR = np.abs(X - 75) < 8


def rasterise_region(region):
    return shapely.contains_xy(region, X, Y)


def compute_overlap(first, second):
    return first.intersection(second).area / first.union(second).area


def save_mask(path, mask):
    Image.fromarray(mask).save(path)


@pytest.mark.slow
def test_occluded_halves_are_joined(cli):
    save_mask("oval.png", rasterise_region(OVAL) & ~BAR)
    save_mask("bar.png", BAR)
    status, _, messages = cli("complete", "oval.png", "-o", "halves.zarr", "-k", 4)
    assert status == 0
    assert "Nothing was completed" in messages

    status, _, messages = cli("complete", "oval.png", "-o", "run.zarr", "--occluder", "bar.png", "-k", 8)
    assert status == 0
    assert "Nothing was completed" not in messages
    assert "1 pieces that were joined" in messages
    [shape] = formlets.read("run.zarr")
    assert {*shape.flags.split(",")} == {"joined", "completed"}
    assert compute_overlap(shapely.Polygon(shape.rings[0]), OVAL) > 0.985
    assert np.abs(shape.rings[0][shape.guessed[0], 0] - 75).max() < 11


def test_joining_pairs_correct_halves_and_preserves_holes():
    ring = shapely.Point(75, 35).buffer(30).difference(shapely.Point(75, 35).buffer(17))
    rod = shapely.LineString([(30, 80), (130, 105)]).buffer(7)
    unoccluded = shapely.Point(135, 30).buffer(15)
    mask = rasterise_region(shapely.union_all([ring, rod, unoccluded])) & ~BAR
    shapes = formlets.fill_gaps(mask, mask="binary", occluder=BAR)
    assert len(shapes) == 3
    for truth in (ring, rod, unoccluded):
        assert max(compute_overlap(polygon, truth) for polygon in shapes.polygons()) > 0.93
    assert shapes.has_flag("completed").sum() == 2
    assert len(formlets.fill_gaps(mask, mask="binary", occluder=BAR, largest=True)[0].rings) == 2


@pytest.mark.slow
def test_distinct_objects_behind_occluder_stay_separate():
    discs = [shapely.Point(x, 60).buffer(25) for x in (45, 105)]
    mask = rasterise_region(shapely.union_all(discs)) & ~BAR
    polygons = formlets.fill_gaps(mask, mask="binary", occluder=BAR).polygons()
    assert min(map(compute_overlap, polygons, discs, strict=True)) > 0.97
    labels = (rasterise_region(OVAL) & ~BAR) * np.where(X < 75, 1, 2)
    assert formlets.fill_gaps(labels, mask="labels", occluder=BAR).names == ["1", "2"]
    [one] = formlets.fill_gaps(np.minimum(labels, 1), mask="labels", occluder=BAR).polygons()
    assert compute_overlap(one, OVAL) > 0.985


def test_neighbours_act_as_occluders():
    behind = shapely.Point(60, 60).buffer(35)
    in_front = shapely.Point(105, 60).buffer(28)
    labels = np.where(rasterise_region(in_front), 2, rasterise_region(behind))
    shapes = formlets.fill_gaps(labels, mask="labels", occluder="neighbours")
    assert shapes.columns["flags"].tolist() == ["completed", ""]
    assert (
        compute_overlap(shapes.polygons()[0], behind)
        > 0.97
        > compute_overlap(behind - in_front, behind) + 0.1
    )

    split = rasterise_region(behind | in_front) * np.where(X < 87, 1, 2)
    assert formlets.fill_gaps(split, mask="labels", occluder="neighbours").has_flag("completed").all()


def test_occluder_accepts_polygon_or_directory(tmp_path):
    box = shapely.box(0, 0, 10, 2)
    bar = shapely.box(4, -5, 5, 5)
    [completed] = formlets.fill_gaps(box - bar, occluder=bar).polygons()
    assert compute_overlap(completed, box) > 0.99

    for directory, masks in (
        ("seen", (rasterise_region(OVAL) & ~BAR, rasterise_region(OVAL))),
        ("bars", (BAR, BAR & False)),
    ):
        (tmp_path / directory).mkdir()
        for name, mask in zip("ab", masks, strict=True):
            save_mask(tmp_path / directory / f"{name}.png", mask)
    shapes = formlets.fill_gaps(tmp_path / "seen", occluder=tmp_path / "bars", pixel_size="0.5um")
    assert shapes.has_flag("completed").tolist() == [True, False]
    np.testing.assert_allclose(shapely.area(shapes.polygons()), OVAL.area / 4, rtol=0.01)


def test_fully_occluded_shape_fails_with_message():
    with pytest.warns(formlets.FormletsWarning, match="no outline of its own|Nothing was completed"):
        [shape] = formlets.fill_gaps(OVAL, occluder=OVAL.buffer(1))
    assert "no outline of its own" in shape.message


def test_blank_occluder_has_no_effect():
    with pytest.warns(formlets.FormletsWarning, match="Nothing was completed"):
        [polygon] = formlets.fill_gaps(rasterise_region(OVAL), mask="binary", occluder=BAR & False).polygons()
    assert compute_overlap(polygon, OVAL) > 0.99


def test_secondary_image_size_mismatch_is_rejected(tmp_path):
    Image.fromarray(rasterise_region(OVAL) & ~BAR).save(tmp_path / "behind.png")
    Image.fromarray(BAR[::2, ::2]).save(tmp_path / "bar.png")
    sizes = "{1} × {0} pixels, but .* {3} × {2}".format(*BAR.shape, *BAR[::2, ::2].shape)
    with pytest.raises(formlets.FormletsError, match=f"behind.png has {sizes}"):
        formlets.fill_gaps(tmp_path / "behind.png", occluder=tmp_path / "bar.png")
    with pytest.raises(formlets.FormletsError, match=f"behind.png has {sizes}"):
        formlets.read(tmp_path / "behind.png", parents=tmp_path / "bar.png")
    with pytest.raises(formlets.FormletsError, match=sizes):
        formlets.fill_gaps(rasterise_region(OVAL), mask="binary", occluder=BAR[::2, ::2])


def test_exported_occluder_preserves_position(tmp_path):
    Image.fromarray(rasterise_region(OVAL) & ~BAR).save(tmp_path / "behind.png")
    formlets.convert(BAR, tmp_path / "bar.png", mask="binary", foreground="light")
    assert Image.open(tmp_path / "bar.png").size != BAR.shape[::-1]
    [polygon] = formlets.fill_gaps(tmp_path / "behind.png", occluder=tmp_path / "bar.png").polygons()
    assert compute_overlap(polygon, OVAL) > 0.97


@pytest.mark.parametrize(("option", "value"), [("occluder", BAR | True), ("prior", [])])
def test_secondary_input_error_names_option(option, value):
    with pytest.raises(formlets.FormletsError, match=f"^{option} (is blank|has no shapes)"):
        formlets.fill_gaps(OVAL, **{option: value})


def make_arcs(centre, radius, count):
    angles = 2 * np.pi * (np.arange(count)[:, None] + np.linspace(0, 0.75, 20)) / count
    return list(as_xy(centre + radius * np.exp(1j * angles)))


def test_assembly_is_invariant_to_order_and_direction(rng):
    curves = dict(zip("abcdefghi", make_arcs(0, 1, 4) + make_arcs(1.1, 1.2, 5), strict=True))
    curves |= {"x": np.c_[np.linspace(-1, 0, 9), np.full(9, 2.0)], "y": np.array([(0.2, -0.3), (0.5, 0.3)])}
    curves["c"] = curves["c"][::-1]
    shapes, table = formlets.assemble(curves)
    assert shapes.left_out == {"curves that belong to no outline": 2}
    np.testing.assert_allclose(sorted(shapely.area(shapes.polygons())), [np.pi, np.pi * 1.44], rtol=0.02)
    assert table.groupby("outline").groups.keys() == {"", "outline1", "outline2"}
    first = table.loc[list("abcd")]
    assert first["outline"].nunique() == 1
    assert abs(first.loc["a", "order"] - first.loc["c", "order"]) == 2
    assert (first["reversed"] == first.loc["c", "reversed"]).sum() == 1

    shuffled = {name: curves[name][::-1] for name in rng.permutation(list(curves))}
    assert formlets.assemble(shuffled).shapes.polygons() == shapes.polygons()


def test_assembled_names_avoid_existing_names():
    curves = dict(zip("abc", map(shapely.LineString, make_arcs(0, 1, 3)), strict=True))
    shapes, table = formlets.assemble(curves | {"outline1": OVAL})
    assert shapes.names == ["outline2", "outline1"]
    assert set(table["outline"]) == {"outline2"}


def test_assemble_command_groups_by_image(cli):
    rows = [
        (f"{image}{number}", image, x, y)
        for image, curves in (("p", make_arcs(0, 1, 3)), ("q", make_arcs(0.01, 1, 3)))
        for number, curve in enumerate(curves)
        for x, y in curve
    ]
    pandas.DataFrame(rows, columns=["name", "image", "x", "y"]).to_csv("curves.csv", index=False)
    assert cli("assemble", "curves.csv", "-o", "out.csv", "--table", "table.csv")[0] == 0
    assert formlets.read("out.csv").labels["image"].tolist() == ["p", "q"]
    assert pandas.read_csv("table.csv")["outline"].tolist() == ["outline1"] * 3 + ["outline2"] * 3
    assert cli("assemble", "curves.csv", "-o", "other.csv", "--table", "curves.csv")[0] != 0
    with pytest.raises(formlets.FormletsError, match="no open curves"):
        formlets.assemble(OVAL)


@pytest.mark.slow
def test_prior_separates_overlapping_horses(shared_directory, rng):
    horses = np.load(shared_directory / "data/horses.npz")["outlines"].astype(float)
    horses = (horses - horses.mean(axis=1, keepdims=True)) / horses.std(axis=1).mean(axis=1)[:, None, None]
    correct_count = 0
    for pair in horses[:6].reshape(3, 2, -1, 2):
        curves = [
            (horse + shift)[start : start + 48]
            for horse, shift in zip(pair, (0, 1), strict=True)
            for start in range(0, 256, 64)
        ]
        curves += [
            as_xy(np.cumsum(0.08 * np.exp(1j * np.cumsum(rng.normal(0, 0.4, 40))))) + rng.normal(size=2)
            for _ in range(4)
        ]
        outlines = formlets.assemble(curves, prior=horses[6:90]).curves["outline"].to_numpy()
        correct_count += (outlines[:4] == outlines[0]).sum() * bool(outlines[0]) + (outlines[8:] == "").sum()
        correct_count += (outlines[4:8] == outlines[4]).sum() * (outlines[4] not in ("", outlines[0]))
    assert correct_count >= 0.8 * 36
