"""Shape classification and clustering."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import formlets
from formlets import FormletsError, Shape, ShapeClassifier
from formlets.alignment import correspondence
from formlets.classification import clustering, ensemble, validation
from formlets.classification.ensemble import Ensemble
from reference import L_SHAPE, as_xy
from synthetic_shapes import ANGLES, make_labelled_shapes, make_paws, make_random_poses


def make_labelled_outlines(z, **labels):
    return make_labelled_shapes(as_xy(z), **labels)


def make_flowers(rng, petals):
    """Return outlines with the petal counts in `petals`, in random poses."""
    depths = rng.uniform(0.15, 0.3, (len(petals), 1))
    noise = 0.03 * np.cos(2 * ANGLES + rng.uniform(0, 7, (len(petals), 1)))
    return make_random_poses(rng, len(petals))(
        (1 + depths * np.cos(np.outer(petals, ANGLES)) + noise) * np.exp(1j * ANGLES)
    )


@pytest.mark.slow
def test_predict_flags_outliers(rng, cli):
    petals = np.tile([3, 4, 5], 12)
    formlets.convert(make_labelled_outlines(make_flowers(rng, petals), petals=petals), "in.csv")
    status, output, _ = cli(
        "classify", "in.csv", "--by", "petals", "-o", "c.zarr", "--json", "--figure", "c.svg"
    )
    summary = json.loads(output)
    assert (status, summary["accuracy"], summary["balanced_accuracy"]) == (0, 1, 1)
    assert summary["confusion"] == (12 * np.eye(3)).tolist()
    assert formlets.open("c.zarr")["class"].values.tolist() == [3, 4, 5]

    new = [*make_labelled_outlines(make_flowers(rng, [5, 3, 4, 11])), Shape("flat", [L_SHAPE * (1, 0)])]
    with pytest.warns(formlets.FormletsWarning):
        formlets.convert(new, "new.zarr")
    assert cli("predict", "c.zarr", "new.zarr", "-o", "p.csv")[0] == 3
    table = pandas.read_csv("p.csv")
    assert table["predicted"][:3].tolist() == [5, 3, 4]
    assert table["unfamiliar"].tolist() == [False, False, False, True, False]
    assert table["predicted"].isna().tolist() == [False] * 4 + [True]
    np.testing.assert_allclose(table.filter(like="probability_")[:4].sum(axis=1), 1)
    assert {
        formlets.open("c.zarr")[name].dtype.kind for name in formlets.open("c.zarr") if "expert" in name
    } <= {"f", "i"}


@pytest.mark.slow
def test_classifier_uses_points_view_and_optional_size(rng):
    z = make_paws(rng, 30)[0]
    hand = np.array(["left", "right"] * 15)
    mirrored = make_random_poses(rng, 30)(np.where((hand == "left")[:, None], z.conj(), z))
    by_hand = formlets.classify(make_labelled_outlines(mirrored, hand=hand), by="hand")
    assert by_hand["accuracy"] > 0.9
    assert by_hand["view_weight"].sel(view="points") > 0.8

    sized = make_labelled_outlines(z * np.where(hand == "left", 1, 2)[:, None], hand=hand)
    by_size = ShapeClassifier(size=True).fit(sized[:20], "hand")
    assert by_size.score(sized[20:], hand[20:]) == 1
    assert ShapeClassifier().fit(sized[:20], "hand").predict_proba(sized[20:]).max() < 0.9
    with pytest.raises(FormletsError, match="uses size in pixels"):
        by_size.predict(sized, pixel_size="2mm")


@pytest.mark.slow
def test_cross_validation_holds_out_whole_units(rng):
    """Shape depends on the dish, and the drug has no effect."""
    dish = np.arange(60) // 5
    z = make_paws(rng, 12)[0][dish] * (1 + 0.01 * np.cos(3 * ANGLES + rng.uniform(0, 7, (60, 1))))
    shapes = make_labelled_outlines(z, dish=dish, drug=dish % 2)
    assert formlets.classify(shapes, by="drug")["accuracy"] > 0.95
    assert formlets.classify(shapes, by="drug", unit="dish")["accuracy"] < 0.75
    by_image = formlets.classify(make_labelled_outlines(z, image=dish, drug=dish % 2), by="drug")
    assert (by_image.attrs["unit"], by_image["accuracy"].item() < 0.75) == ("image", True)
    with pytest.raises(FormletsError, match="No class has two values of unit"):
        formlets.classify(shapes, by="drug", unit="drug")


@pytest.mark.slow
def test_template_excludes_held_out_shapes(rng, monkeypatch):
    sample_sizes = []
    original = correspondence._learn_template
    monkeypatch.setattr(
        correspondence,
        "_learn_template",
        lambda sample, *args: sample_sizes.append(sample.sizes["shape"]) or original(sample, *args),
    )
    formlets.classify(make_labelled_outlines(make_paws(rng, 10)[0], kind=np.arange(10) % 2), by="kind")
    assert sorted(sample_sizes) == [8] * 5 + [10]


@pytest.mark.parametrize("prototypes", [100, 1200])
def test_probabilities_are_calibrated(rng, monkeypatch, prototypes):
    """Two Gaussian classes of unequal size, with known posterior probabilities."""
    monkeypatch.setattr(ensemble, "_MAX_PROTOTYPES", prototypes)
    monkeypatch.setattr(ensemble.score_fold, "__defaults__", (prototypes,))
    classes = (rng.random(2600) < 0.25).astype(int)
    views = {"points": rng.normal(size=(2600, 6)) + np.outer(classes, [1.5, 0, 0, 0, 0, 0])}
    fitted = Ensemble.fit({"points": views["points"][:600]}, classes[:600], None, np.array([0.75, 0.25]), 0)
    prediction = fitted.predict_classes({"points": views["points"][600:]})
    truth = 1 / (1 + 3 * np.exp(1.125 - 1.5 * views["points"][600:, 0]))
    assert np.abs(prediction.probabilities[:, 1] - truth).mean() < 0.06
    assert 0.002 < (prediction.novelty > 1).mean() < 0.03


def test_training_sample_preserves_rare_classes(rng):
    classes = np.repeat([0, 1, 2], [90_000, 10_000, 30])
    rows, shares = validation.sample_training_rows(classes, rng)
    assert len(rows) <= validation.MAX_TRAINING
    np.testing.assert_allclose(np.bincount(classes[rows]), shares * np.bincount(classes))
    assert shares[2] == 1 > shares[1] >= shares[0]


def test_metrics_skip_unpredicted_rows_and_absent_classes():
    task = validation.ClassificationTask(np.array([0, 0, 1, 2]), None, np.array([0.5, 1, 1]), True, 0)
    probabilities = np.array([[0.5, 0.25, 0.25], [0, 0, 1], [0, 1, 0], [np.nan] * 3])
    metrics = validation.compute_metrics(task, probabilities)
    assert metrics["confusion"].tolist() == [[1, 0, 1], [0, 1, 0], [0, 0, 0]]
    np.testing.assert_array_equal(metrics["recall"], [0.5, 1, np.nan])
    assert (metrics["accuracy"], metrics["balanced_accuracy"]) == (3 / 5, 3 / 4)
    assert metrics["log_loss"] == pytest.approx(2 * np.log(2 * 1e15) / 5)

    metrics = validation.compute_metrics(task, np.full((4, 3), np.nan))
    assert metrics["confusion"].tolist() == [[0] * 3] * 3
    assert np.isnan([metrics["accuracy"], metrics["balanced_accuracy"], *metrics["recall"]]).all()


@pytest.mark.slow
def test_estimators_work_in_sklearn_pipeline(rng, tmp_path):
    names = np.array(["n10", "n9", "n3"])[np.arange(24) % 3]
    outlines = as_xy(make_flowers(rng, [int(name[1:]) for name in names]))
    classifier = clone(ShapeClassifier(seed=3)).fit(outlines[:18], names[:18])
    assert classifier.classes_.tolist() == ["n10", "n3", "n9"]
    assert classifier.predict(outlines[18:]).tolist() == names[18:].tolist()
    classifier.save(tmp_path / "c.zarr")
    np.testing.assert_array_equal(
        ShapeClassifier.load(tmp_path / "c.zarr").predict_proba(outlines), classifier.predict_proba(outlines)
    )
    pipeline = make_pipeline(formlets.ShapeFeatures(), StandardScaler(), LogisticRegression())
    assert pipeline.fit(outlines[:18], names[:18]).score(outlines[18:], names[18:]) == 1
    assert (
        formlets.ShapeFeatures("basic").set_output(transform="pandas").fit_transform(outlines).columns[0]
        == "area"
    )
    with pytest.raises(FormletsError, match="y has 3 values, but there are 24 shapes"):
        ShapeClassifier().fit(outlines, names[:3])


def test_classifier_accepts_singleton_classes_and_landmarks(rng):
    assert ShapeClassifier().fit(as_xy(make_flowers(rng, [3, 6])), [True, False]).predict(
        as_xy(make_flowers(rng, [6, 3]))
    ).tolist() == [False, True]
    points = L_SHAPE + rng.normal(0, 0.05, (30, 6, 2))
    points[::2, 2, 1] += 0.5
    shapes = [Shape(str(i), [xy], labels={"class": "ab"[i % 2]}) for i, xy in enumerate(points)]
    classifier = formlets.classify(shapes, by="class", landmarks=True)
    assert (classifier["accuracy"], classifier["point_separation"].argmax("point")) == (1, 2)


@pytest.mark.slow
def test_classifier_accuracy_on_reference_leaves(shared_directory, scores):
    leaves = np.load(shared_directory / "data/leaves.npz")
    assert scores.accuracy(scores.scrambled(leaves["outlines"]), leaves["labels"], ShapeClassifier()) >= 0.98


@pytest.mark.slow
def test_group_recovers_clusters_and_tests_frequencies_by_unit(rng, cli):
    dish = np.arange(72) // 6
    petals = np.where(dish < 6, np.tile([3, 3, 3, 3, 3, 7], 12), np.tile([3, 5, 5, 5, 7, 7], 12))
    formlets.convert(
        make_labelled_outlines(
            make_flowers(rng, petals), dish=dish, drug=np.where(dish < 6, "it's", "b"), side=dish % 2
        ),
        "in.csv",
    )
    arguments = ("group", "in.csv", "-n", 3, "--unit", "dish", "-o", "g.csv", "--json")
    status, output, _ = cli(*arguments, "--by", "drug", "--means", "means.csv", "--figure", "g.png")
    summary = json.loads(output)
    table = pandas.read_csv("g.csv")
    assert status == 0
    assert pandas.crosstab(table["group"], petals).max(axis=1).tolist() == [36, 18, 18]
    assert summary["p"] < 0.01 and [record["units"] for record in summary["frequencies"]] == [6, 6]
    assert summary["frequencies"][1]["mode 1"] == pytest.approx(5 / 6)
    assert "'it''s':" in summary["level_dendrogram"]
    for mode in summary["modes"]:
        assert table["group"][int(mode["typical"])] == mode["mode"]
        assert (
            formlets.search("in.csv", formlets.read("means.csv")[[mode["mode"] - 1]], n=1)["match"]
            .astype(int)
            .map(table["group"])
            .item()
            == mode["mode"]
        )
    assert Path("g.png").stat().st_size
    assert json.loads(cli(*arguments, "--by", "side")[1])["p"] > 0.5


@pytest.mark.slow
def test_clusters_are_invariant_to_order_and_sampling(rng, monkeypatch):
    petals = np.repeat([3, 6], [25, 15])
    z = make_flowers(rng, petals)
    expected = np.where(petals == 3, 1, 2)
    assert formlets.group(as_xy(z[::-1]), n=2)["group"].values[::-1].tolist() == expected.tolist()
    monkeypatch.setattr(clustering, "load_sample", lambda _, table: table.isel(shape=slice(None, None, 3)))
    assert formlets.group(as_xy(z), n=2)["group"].values.tolist() == expected.tolist()
    with pytest.raises(FormletsError, match="asks for 8 groups, but only 2"):
        formlets.group(as_xy(z[:4]))
