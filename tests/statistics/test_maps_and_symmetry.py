"""Pointwise difference maps and bilateral symmetry."""

import json
from pathlib import Path

import numpy as np
import pytest

import formlets
from formlets import FormletsError, OptionError, PointModel
from reference import L_SHAPE, as_xy, as_z
from synthetic_shapes import ANGLES, make_labelled_shapes, make_random_poses

LOBED = 1 + 0.25 * np.cos(2 * ANGLES) + 0.15 * np.cos(3 * ANGLES + 1) + 0.1 * np.sin(5 * ANGLES)
MIRRORED = 1 + 0.3 * np.cos(2 * ANGLES) + 0.2 * np.cos(3 * ANGLES) + 0.1 * np.cos(5 * ANGLES)


def make_outlines(rng, radii, bumps, noise_scale=0.02, **labels):
    """Return smoothly varying outlines with bumps of the heights in `bumps` at 2 radians."""
    terms = rng.normal(size=(len(bumps), 8, 2)) @ [1, 1j] / np.arange(2, 10)
    noise = (terms @ np.exp(1j * np.outer(np.arange(2, 10), ANGLES))).real
    z = (radii + noise_scale * noise + np.outer(bumps, np.exp(30 * (np.cos(ANGLES - 2) - 1)))) * np.exp(
        1j * ANGLES
    )
    return make_labelled_shapes(as_xy(z), **labels)


@pytest.mark.slow
def test_map_localises_known_bump(rng, cli):
    kind = np.array(["bumped", "plain", "plain too"])[np.arange(120) % 3]
    PointModel().fit(make_outlines(rng, LOBED, 0.2 * (kind == "bumped"), kind=kind)).save("m.zarr")
    arguments = ("--by", "kind", "--reference", "plain", "-o", "map.zarr", "--figure", "map.png", "--json")
    status, output, _ = cli("model", "map", "m.zarr", *arguments)
    bumped, plain = json.loads(output)["contrasts"]
    assert (status, len(bumped["regions"]), plain["regions"]) == (0, 1, [])
    assert bumped["regions"][0]["displacement"] > 0.1

    difference_map = formlets.open("map.zarr").sel(contrast="bumped against plain")
    # The outlines are not rotated, so angles on the mean equal angles on the inputs.
    for points, is_marked in (("before", "significant"), ("sites", "area_significant")):
        angles = np.angle(as_z(difference_map[points].values))[difference_map[is_marked].values]
        assert len(angles) and np.abs(angles - 2).max() < 0.55
    assert (difference_map["area_change"][difference_map["area_significant"]] > 1.1).all()
    assert (difference_map["area_change"] > 0).all()
    assert Path("map.png").stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize("quarter_turns", range(4))
def test_map_of_large_bump_stays_local(rng, quarter_turns):
    is_bumped = np.arange(60) % 2 == 0
    shapes = make_outlines(rng, np.roll(LOBED, 90 * quarter_turns), 0.5 * is_bumped, bumped=is_bumped)
    difference_map = formlets.model.map(PointModel().fit(shapes), "bumped", permutations=199).isel(contrast=0)
    assert difference_map["is_local"]
    assert 0 < difference_map["significant"].mean() < 0.2


@pytest.mark.slow
def test_map_false_positive_rate(rng):
    model = PointModel(points=48).fit(
        make_outlines(rng, LOBED, np.zeros(30), **{f"x{i}": rng.permutation(30) % 2 for i in range(20)})
    )
    maps = [formlets.model.map(model, f"x{i}", permutations=99) for i in range(20)]
    assert sum(bool(difference_map["significant"].any()) for difference_map in maps) <= 3


def test_map_of_covariate_marks_one_landmark(rng):
    dose = rng.uniform(0, 10, 60)
    points = L_SHAPE + rng.normal(0, 0.02, (60, 6, 2))
    points[:, 1, 0] += 0.05 * dose
    model = PointModel(landmarks=True).fit(make_labelled_shapes(points, dose=dose))
    difference_map = formlets.model.map(model, "dose").isel(contrast=0)
    assert difference_map["significant"].values.tolist() == [False, True, False, False, False, False]
    with pytest.raises(OptionError, match="has no reference"):
        formlets.model.map(model, "dose", reference=1)


def test_matching_symmetry_matches_geomorph(shared_directory):
    directory = shared_directory / "data/geomorph"
    result = formlets.symmetry(
        directory / "mosquito.tps", labels=directory / "mosquito.csv", individual="individual", side="side"
    )
    assert result["df"].values.tolist() == [9, 1, 9, 20, 39]
    np.testing.assert_allclose(
        result["sum_of_squares"], [0.10391, 0.003195, 0.03867, 0.08255, 0.22832], rtol=5e-4
    )
    np.testing.assert_allclose(result["f"][:3], [2.687, 0.744, 1.041], rtol=1e-3)
    np.testing.assert_allclose(result["p"][1:3], [0.681, 0.389], atol=0.06)


def test_symmetry_mirrors_sides_and_skips_unpaired_shapes(rng):
    individual = np.arange(41) // 4
    is_left = np.arange(41) % 2 == 0
    points = L_SHAPE + rng.normal(0, 0.1, (11, 6, 2))[individual] + rng.normal(0, 0.01, (41, 6, 2))
    points[is_left, 1, 0] += 0.1

    def analyse_symmetry(points):
        shapes = make_labelled_shapes(points, fly=individual, left=is_left)
        return formlets.symmetry(shapes, individual="fly", side="left", landmarks=True)

    result = analyse_symmetry(points)
    assert (result["p"][:3] < 0.01).values.tolist() == [True, True, False]
    assert result.attrs["left_out"] == {"shapes whose other side is missing": 1}
    np.testing.assert_allclose(
        analyse_symmetry(np.where(is_left[:, None, None], points * (-1, 1), points))["f"], result["f"]
    )


def test_outline_asymmetry_increases_with_bump_height(rng):
    heights = np.repeat([0, 0.1, 0.2, 0.3], 3)
    shapes = make_outlines(rng, MIRRORED, heights, noise_scale=0)
    posed = as_xy(make_random_poses(rng, 12)(np.array([as_z(shape.rings[0]) for shape in shapes])))
    result = formlets.symmetry(posed)
    asymmetry = result["asymmetry"].values.reshape(4, 3)
    assert asymmetry[0].max() < 0.2 * asymmetry[1].min()
    assert (np.diff(asymmetry, axis=0) > 0).all()
    assert result["p"].sel(term="side") < 0.05
    assert "without replicates" in result.attrs["finding"]


@pytest.mark.parametrize("text", ["left,right\n2,4\n", '"","V1","V2"\n"1",2,4\n', "Pairs\n\n4;2\n"])
def test_landmark_symmetry_requires_pairs(rng, cli, text):
    kites = np.array([(0, 0), (2, 3), (0, 4), (-2, 3)]) + rng.normal(0, 0.05, (12, 4, 2))
    formlets.convert(kites, "kites.tps", kind="landmarks")
    Path("pairs.csv").write_text(text)
    assert cli("symmetry", "kites.tps")[0] == 2
    status, output, _ = cli("symmetry", "kites.tps", "--pairs", "pairs.csv", "-o", "out", "--json")
    expected = formlets.symmetry("kites.tps", pairs=[(2, 4)])["asymmetry"]
    assert status == 0
    np.testing.assert_allclose([row["asymmetry"] for row in json.loads(output)["individuals"]], expected)
    Path("pairs.csv").write_text("left,right\nn/a,3\n2,4\n")
    assert "needs two columns" in cli("symmetry", "kites.tps", "--pairs", "pairs.csv")[2]
    with pytest.raises(FormletsError, match="names landmark 9"):
        formlets.symmetry("kites.tps", pairs=[(2, 9)])


def test_map_attributes_narrowing_to_width(rng):
    turn = np.exp(2j * np.pi * np.arange(64) / 64)
    is_narrow = np.arange(20) % 2 == 1
    widths = np.where(is_narrow, 0.2, 0.7) + rng.normal(0, 0.01, len(is_narrow))
    outlines = [
        np.c_[turn.real + 0.4 * np.maximum(turn.real, 0) ** 20, width * turn.imag] for width in widths
    ]
    model = formlets.model.fit(formlets.read(outlines).with_labels({"narrow": is_narrow}), kind="points")
    differences = formlets.model.map(model, "narrow", permutations=199).isel(contrast=0)
    y = differences["before"].values[:, 1]
    widest = [y.argmin(), y.argmax()]
    assert (differences["outward"].values[widest] < 0).all()
    assert differences["significant"].values[widest].all()


@pytest.mark.parametrize("block_count", [1, 3])
def test_projected_and_refitted_pointwise_permutations_agree(rng, monkeypatch, block_count):
    from formlets.engine.executor import Executor
    from formlets.statistics.linear_model import anova, permutation_tests
    from formlets.statistics.linear_model.linear_fit import LinearFit

    groups = np.repeat([0, 1, 2], [30, 11, 1])
    values = rng.normal(size=(len(groups), 5, 2)) * np.where(groups == 1, 4, 1)[:, None, None]
    rows = np.arange(len(groups))
    fit = LinearFit(
        rows, rows % block_count, {"group": np.eye(3)[groups, 1:], "slope": rng.random((len(rows), 1))}
    )
    reduced = fit.compute_span(["slope"])
    arguments = (
        fit,
        values,
        reduced,
        fit.compute_span(["group"], reduced),
        permutation_tests.Permutations(50, 0, Executor.from_thread_count(1)),
    )
    projected = anova.test_pointwise(*arguments)
    monkeypatch.setattr(permutation_tests, "_PROJECTION_PARAMETER_LIMIT", 0)
    refitted = anova.test_pointwise(*arguments)
    assert not np.allclose(refitted.permuted, refitted.rescaled)
    for first, second in zip(projected, refitted, strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-3)
