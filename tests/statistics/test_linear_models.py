"""Linear models of shape: formulas, permutation tests and derived statistics."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
from scipy import stats

import formlets
from formlets import FormletsError, OptionError, PointModel
from formlets.engine.executor import Executor
from formlets.statistics.linear_model import anova, contrasts
from formlets.statistics.linear_model.design_matrix import Design, Predictor
from formlets.statistics.linear_model.model_spec import is_covariate
from formlets.statistics.linear_model.permutation_tests import Permutations
from formlets.statistics.linear_model.study_design import StudyDesign
from reference import L_SHAPE
from synthetic_shapes import make_labelled_shapes


def fit_landmark_model(points, align="similarity", **labels):
    return PointModel(landmarks=True, align=align).fit(make_labelled_shapes(points, **labels))


def make_noisy_landmarks(rng, count):
    return L_SHAPE + 0.1 * rng.normal(size=(count, 6, 2))


def scale_randomly(points, rng):
    return points * rng.lognormal(0, 0.3, (len(points), 1, 1))


def make_study_design(predictor, blocks=None):
    count = len(predictor.values)
    blocks = np.zeros(count, int) if blocks is None else blocks
    return StudyDesign(Design({"x": predictor}, {"x": ("x",)}), blocks, np.arange(count), "shape")


def make_permutations(count=199, seed=0):
    return Permutations(count, seed, Executor.from_thread_count(1))


@pytest.fixture(scope="module")
def plethodon(shared_directory):
    directory = shared_directory / "data/geomorph"
    return PointModel().fit(directory / "plethodon.tps", labels=directory / "plethodon.csv")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "sums", "f"),
    [
        ("species * site", [0.02926, 0.06437, 0.03089, 0.07242, 0.19694], [14.54, 32.00, 15.35]),
        (
            "log(size) + species * site",
            [0.00375, 0.0266, 0.06268, 0.02982, 0.06867, 0.19694],
            [1.912, 13.558, 31.945, 15.198],
        ),
        ("log(size) * species:site", [0.00375, 0.11937, 0.00695, 0.06172, 0.19694], [1.945, 20.631, 1.202]),
    ],
)
def test_anova_table_matches_geomorph(plethodon, formula, sums, f):
    result = plethodon.compare(formula=formula, permutations=4999)
    np.testing.assert_allclose(result["sum_of_squares"], sums, atol=6e-6)
    np.testing.assert_allclose(result["f"][:-2], f, rtol=5e-4)
    np.testing.assert_allclose(result["disparity"], [0.00193341, 0.00179015, 0.001733, 0.00178564], rtol=1e-4)
    if "size" in formula:
        # geomorph's 999 permutations leave its Z with a standard error of about 0.06.
        assert result["z"][0] == pytest.approx(1.77, abs=0.2)
        assert result["p_classical"][0] == pytest.approx(0.04, abs=0.02)


@pytest.mark.parametrize("kind", ["I", "II", "III"])
def test_sums_of_squares_match_nested_fits(rng, kind):
    a, b = np.divmod(np.repeat([0, 1, 2, 3], [14, 16, 4, 6]), 2)
    a, b = a == 1, b == 1
    x = rng.normal(5, 1, 40)
    points = make_noisy_landmarks(rng, 40) + 0.1 * (a * b)[:, None, None]
    result = fit_landmark_model(points, "none", a=a, b=b, x=x).compare(
        formula="x + a * b", type=kind, permutations=9
    )
    columns = {"x": x, "a": 2 * a - 1, "b": 2 * b - 1, "a:b": (2 * a - 1) * (2 * b - 1)}

    def compute_residual_ss(*names):
        return np.linalg.lstsq(np.c_[np.ones(40), *map(columns.get, names)], points.reshape(40, -1))[1].sum()

    preceding_terms = {"I": ["x"], "II": ["x", "b"], "III": ["x", "b", "a:b"]}[kind]
    assert result["term"].values.tolist() == ["x", "a", "b", "a:b", "Residual", "Total"]
    assert result["df"].values.tolist() == [1, 1, 1, 1, 35, 39]
    assert result["sum_of_squares"].sel(term="a") == pytest.approx(
        compute_residual_ss(*preceding_terms) - compute_residual_ss(*preceding_terms, "a")
    )
    assert result["sum_of_squares"].sel(term="Residual") == pytest.approx(compute_residual_ss(*columns))


def test_f_and_p_match_anova_and_welch_test(rng):
    groups = np.repeat([0, 1, 2], [8, 12, 10])
    y = rng.normal(size=(30, 1)) + 0.4 * groups[:, None]
    row = anova.test_term(
        make_study_design(Predictor.from_factor(groups)), "x", y, "II", make_permutations(9999)
    )
    classic = stats.f_oneway(*(y[groups == g, 0] for g in range(3)))
    assert (row.df, row.f) == (2, pytest.approx(classic.statistic))
    assert row.p_classical == pytest.approx(classic.pvalue, abs=0.015)

    is_minority = np.arange(100) < 25
    y = stats.zscore(rng.normal(size=(100, 1))) * (1 + 2 * is_minority[:, None]) + is_minority[:, None]
    row = anova.test_term(
        make_study_design(Predictor.from_factor(is_minority)), "x", y, "II", make_permutations(9999)
    )
    assert row.p == pytest.approx(
        stats.ttest_ind(y[is_minority, 0], y[~is_minority, 0], equal_var=False).pvalue, abs=0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize("design", ["unequal", "covariate", "blocks"])
def test_type_i_error_is_controlled_under_heteroscedasticity(rng, design):
    is_minority = np.arange(68) % 17 < 2
    dose = rng.lognormal(0, 0.6, 68)
    blocks = np.arange(68) // 17 * (design == "blocks")
    study = make_study_design(
        Predictor.from_covariate(dose, dose) if design == "covariate" else Predictor.from_factor(is_minority),
        blocks,
    )
    spreads = dose if design == "covariate" else 1 + is_minority
    samples = rng.normal(size=(300, 68, 8)) * spreads[:, None] + 5 * blocks[:, None]
    rows = [
        anova.test_term(study, "x", y, "II", make_permutations(99, seed)) for seed, y in enumerate(samples)
    ]
    # With 300 data sets, a true rate of 5% gives an observed rate between 2% and 9%.
    assert 0.02 <= np.mean([row.p <= 0.05 for row in rows]) <= 0.09
    assert np.mean([row.p_classical <= 0.05 for row in rows]) > 0.3


@pytest.mark.slow
def test_pairwise_correction_controls_error_and_retains_power(rng, monkeypatch):
    groups = np.arange(96) % 12
    study = make_study_design(Predictor.from_factor(groups))
    rows = study.design.build_rows({"x": np.eye(12)})
    min_p_values = [
        contrasts.compare_pairs(study.cell_fit, rows, y, make_permutations(99, seed)).p_holm.min()
        for seed, y in enumerate(rng.normal(size=(100, 96, 6)))
    ]
    assert np.mean(np.less_equal(min_p_values, 0.05)) <= 0.1
    y = rng.normal(size=(96, 6)) + 2 * (groups == 1)[:, None] + 100 * (groups == 11)[:, None]
    pairs = contrasts.compare_pairs(study.cell_fit, rows, y, make_permutations(999))
    monkeypatch.setattr(contrasts, "_MAX_PAIR_WEIGHTS", 0)
    np.testing.assert_allclose(
        contrasts.compare_pairs(study.cell_fit, rows, y, make_permutations(999)).p, pairs.p, atol=0.003
    )
    assert (pairs.p_holm[:11] < 0.05).tolist() == [True, *[False] * 9, True]


def test_labels_expand_to_crossed_factors_and_size(rng):
    line, dose, log_size = np.arange(90) % 2, np.arange(90) % 3, rng.normal(0, 0.3, 90)
    points = make_noisy_landmarks(rng, 90)
    points[:, 1, 0] += dose == 2
    points[:, 5, 1] += log_size
    model = fit_landmark_model(points * np.exp(log_size)[:, None, None], line=line, dose=dose)
    result = model.compare(["line", "dose"])
    assert result["term"].values.tolist() == ["line", "dose", "line × dose", "log size", "Residual", "Total"]
    assert (result["p"] < 0.01).values.tolist()[:4] == [False, True, False, True]
    same = model.compare(formula="C(line) * C(dose) + log(size)")
    np.testing.assert_allclose(np.sort(result["f"]), np.sort(same["f"]))
    assert "dose" in result.attrs["finding"].partition("but not clearly")[0]

    result = model.compare("dose")
    assert (result["pair_p_holm"] < 0.01).values.tolist() == [False, True, True]
    assert result["confusion"].sel(group=2, predicted=2) == 30 > result["confusion"].sel(group=0, predicted=0)
    expected = formlets.align(points, landmarks=True)["aligned"][dose == 1].mean("shape")
    np.testing.assert_allclose(result["group_mean"].sel(group=1), expected, atol=1e-12)
    scores = result["canonical_scores"].isel(variate=0).to_pandas()
    assert scores.groupby(dose).var().mean() == pytest.approx(1, abs=0.05)
    assert result["canonical_share"][0] > 0.95


def test_continuous_label_is_covariate(rng):
    length = rng.integers(200, 240, 120)
    points = make_noisy_landmarks(rng, 120)
    points[:, 1, 0] += (length - 220) / 100
    result = fit_landmark_model(points, "none", length=length).compare("length")
    assert (result["df"][0], result["p"][0], result["at_floor"][0]) == (1, 0.001, True)
    along = result.sel(covariate="length")
    assert np.polyfit(along["covariate_value"], along["predicted_shape"][:, 1, 0], 1)[0] == pytest.approx(
        0.01, rel=0.25
    )
    assert not any(
        map(is_covariate, (np.arange(600) % 30, np.tile([0, 0.1, 1, 10], 3), np.array([3.5, 7.0])))
    )


def test_compare_adjusts_for_allometry_and_tests_slopes(rng):
    group = np.arange(80) % 2
    log_size = rng.normal(0.5 * group, 0.3)
    points = make_noisy_landmarks(rng, 80)
    points[:, 5, 1] += log_size
    model = fit_landmark_model(points * np.exp(log_size)[:, None, None], group=group)
    result = model.compare("group")
    assert result["p"][0] > 0.05 < result["pair_p"][0]
    assert "without the adjustment for size, it does vary with group" in result.attrs["finding"]
    gaps = [np.linalg.norm(result[name].diff("group")) for name in ("least_squares_mean", "group_mean")]
    assert gaps[0] < gaps[1] / 2
    adjusted = formlets.model.adjust(model, formula="log(size) + C(group)")["scores"]
    sizes = np.log(adjusted["centroid_size"].values)
    assert np.abs(np.linalg.lstsq(np.c_[sizes, group, np.ones(80)], adjusted.values)[0][0]).max() < 1e-12

    points[:, 5, 1] -= 2 * group * log_size
    slopes = fit_landmark_model(points, "none", group=group, x=log_size).compare(formula="x * C(group)")
    assert slopes["slope"][0, :, 5, 1].values == pytest.approx([1, -1], abs=0.15)
    assert (slopes["pair_slope_angle"].item() > 150, slopes["pair_slope_p"].item()) == (True, 0.001)


@pytest.mark.slow
def test_unit_accounts_for_pseudoreplication(rng):
    dish = np.arange(120) // 15
    points = scale_randomly(make_noisy_landmarks(rng, 120) + 0.2 * rng.normal(size=(8, 6, 2))[dish], rng)
    model = fit_landmark_model(points, dish=dish, drug=dish % 2)
    naive, by_dish = model.compare("drug"), model.compare("drug", unit="dish")
    assert naive["p"][0] == 0.001 < 0.05 < by_dish["p"][0]
    assert by_dish["balanced_accuracy"] < 0.8 < naive["balanced_accuracy"]
    assert by_dish["unit"].values.tolist() == ["dish", "shape", "dish", "dish"]
    with pytest.raises(FormletsError, match='unit="dish"'):
        model.compare("drug", within="dish")

    in_images = fit_landmark_model(points, image=dish, drug=dish % 2, kind=np.arange(120) % 3)
    assert in_images.compare("drug")["p"][0] == by_dish["p"][0]
    assert "counting each image once" in in_images.compare("drug").attrs["finding"]
    assert in_images.compare("drug", unit="name")["p"][0] == 0.001
    assert in_images.compare("kind").attrs["unit"] == "shape"
    split = in_images.compare(["drug", "kind"])
    assert split["df"].values.tolist()[:3] == [1, 2, 2] and split["p"][0] > 0.05


def test_minimum_attainable_p_is_reported(rng):
    dish = np.arange(40) // 10
    points = make_noisy_landmarks(rng, 40)
    points[:, 1, 0] += dish % 2
    result = fit_landmark_model(points, dish=dish, drug=dish % 2).compare("drug", unit="dish")
    assert result["at_floor"][0] and result["p"][0] == pytest.approx(1 / 3, abs=0.05)
    assert "the least that this design allows" in result.attrs["finding"]


def test_within_controls_for_block_effects(rng):
    site = np.arange(80) // 40
    drug = np.where(np.arange(80) % 8, site, 1 - site)
    model = fit_landmark_model(
        scale_randomly(make_noisy_landmarks(rng, 80) + 0.3 * rng.normal(size=(2, 6, 2))[site], rng),
        site=site,
        drug=drug,
    )
    naive, blocked = model.compare("drug"), model.compare("drug", within="site")
    assert naive["p"][0] == 0.001 < 0.05 < blocked["p"][0]
    assert blocked["pair_distance"] < naive["pair_distance"] / 3
    assert blocked["balanced_accuracy"] < 0.7 < 0.8 < naive["balanced_accuracy"]
    with pytest.raises(FormletsError, match='within="site"'):
        model.compare("drug", unit="site")


def test_disparity_difference_is_detected_with_equal_means(rng):
    group = np.repeat(["calm", "calm too", "wild"], [40, 12, 20])
    points = scale_randomly(
        L_SHAPE + rng.normal(size=(72, 6, 2)) * np.where(group == "wild", 0.2, 0.1)[:, None, None], rng
    )
    result = fit_landmark_model(points, group=group).compare("group")
    assert result["p"][0] > 0.05 > 0.002 > result["disparity_p"]
    assert (result["pair_disparity_p_holm"] < 0.05).values.tolist() == [False, True, True]
    assert result["disparity"][2] / result["disparity"][0] == pytest.approx(4, rel=0.3)


def test_signature_detects_serration_missed_by_points(rng):
    angles = 2 * np.pi * np.arange(720) / 720
    is_toothed = np.arange(30) % 2
    radii = (
        1 + 0.3 * np.cos(2 * angles) + rng.normal(0, 0.05, (30, 3)) @ np.cos(np.outer([1, 3, 4], angles) + 1)
    )
    radii += 0.004 * is_toothed[:, None] * np.cos(70 * angles + rng.uniform(0, 7, (30, 1)))
    xy = scale_randomly(radii[..., None] * np.c_[np.cos(angles), np.sin(angles)], rng)
    model = PointModel(points=32).fit(formlets.read(xy).with_labels({"toothed": is_toothed}))
    assert (
        model.compare("toothed", features="signature")["p"][0]
        == 0.001
        < 0.05
        < model.compare("toothed")["p"][0]
    )


def test_gorilla_sexual_dimorphism_matches_reference(shared_directory):
    female, male = (np.load(shared_directory / f"data/gorillas/gor{sex}.npy") for sex in "fm")
    result = fit_landmark_model([*female, *male], sex=["f"] * 30 + ["m"] * 29).compare(formula="sex")
    assert result["p"].sel(term="sex") == 0.001
    assert result["f"].sel(term="sex") == pytest.approx(22.3, abs=0.2)
    assert result["accuracy"] > 0.9


def test_pls_identifies_correlated_measurement(rng):
    wet, noise = rng.normal(size=(2, 60))
    points = make_noisy_landmarks(rng, 60)
    points[:, 1, 0] += 0.3 * wet
    model = fit_landmark_model(points, "none", wet=1000 * wet, noise=noise)
    result = formlets.model.pls(model, ["noise", "wet"])
    assert result["r"] == pytest.approx(
        np.corrcoef(result["shape_score"][:, 0], result["measurement_score"][:, 0])[0, 1]
    )
    assert result["loading"].sel(measurement="wet", axis=1) > 0.97
    assert np.abs(result["shape_change"][0].values).argmax() == 2
    assert result["p"] == 0.001 < 0.05 < formlets.model.pls(model, "noise")["p"]


def test_formula_supports_functions_quoted_names_and_missing_values(rng):
    labels = {"Water Temp": rng.uniform(1, 9, 30), "kind": np.array(["a", "b", ""])[np.arange(30) % 3]}
    model = fit_landmark_model(make_noisy_landmarks(rng, 30), **labels)
    result = model.compare(
        formula="shape ~ poly(`Water Temp`, 2) + Kind + C(`Water Temp` > 5)", permutations=9
    )
    assert (result["df"].values.tolist(), result.attrs["unlabelled"]) == ([2, 1, 1, 15, 19], 10)
    for formula in (
        "kind +",
        "0 + kind",
        "1",
        "colour",
        "log(kind)",
        "open(kind)",
        "I(kind.sum())",
        "(1 | kind)",
        "kind ~ size",
        "*".join("abcdefghijklmnop"),
    ):
        with pytest.raises(OptionError):
            model.compare(formula=formula)
    with pytest.raises(FormletsError, match="not a finite number for '"):
        model.compare(formula="log(`Water Temp` - 5)")


@pytest.mark.slow
def test_compare_writes_tables_without_replacing_user_files(rng, cli):
    fit_landmark_model(
        scale_randomly(make_noisy_landmarks(rng, 24), rng), kind=np.array(["=a", "b", "c"])[np.arange(24) % 3]
    ).save("m.zarr")
    status, output, _ = cli(
        "model", "compare", "m.zarr", "--formula", "log(size) * kind", "-o", "out", "--json"
    )
    summary = json.loads(output)
    assert status == 0
    np.testing.assert_allclose(
        pandas.read_csv("out/anova.csv")["r_squared"], [row["r_squared"] for row in summary["anova"]]
    )
    assert pandas.read_csv("out/summary.csv")["finding"].item() == summary["finding"]
    assert len(pandas.read_csv("out/means.csv")) == 3 * 6
    assert "\n=a" not in Path("out/groups.csv").read_text("utf-8")
    first, second = (cli("model", "compare", "m.zarr", "--by", "kind", "-o", "out") for _ in range(2))
    assert first == second and first[0] == 0
    assert not Path("out/slopes.csv").exists()
    Path("out/groups.csv").write_text("name,kind\n")
    assert "formlets did not write it" in cli("model", "compare", "m.zarr", "--by", "kind", "-o", "out")[2]
