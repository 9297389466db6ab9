"""Alignment and the three shape models."""

import json
import shutil
import subprocess
import sys

import dask
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray
from scipy import spatial, stats
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import formlets
from formlets import FormletModel, FormletsError, LevelSetModel, PointModel
from formlets.alignment import correspondence
from formlets.core.options import CentralProjectionOptions
from formlets.engine import chunks, executor
from formlets.io import population
from formlets.model import fitting, pca
from formlets.model.fitted_model import fit_model
from formlets.storage.path import StorePath
from formlets.storage.results import save_result
from reference import L_SHAPE, as_xy, as_z

KINDS = [PointModel, LevelSetModel, FormletModel]
UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(90) / 90)
RECTANGLE = as_z([(x, y) for x in range(-2, 3) for y in range(-1, 2) if abs(x) == 2 or abs(y) == 1])


def make_blobs(rng, count, lobe=0.2):
    """Return asymmetric outlines with three modes of variation."""
    weights = rng.normal([lobe, 0.15, 0], 0.04, (count, 3))
    return (
        1
        + (weights @ [UNIT_CIRCLE**2, 1j * UNIT_CIRCLE**3, UNIT_CIRCLE**5]).real
        + 0.1 * (UNIT_CIRCLE**4).imag
    ) * UNIT_CIRCLE


def apply_random_poses(z, rng):
    """Return each row of `z` translated, scaled and rotated at random."""
    return z * np.exp(rng.normal(size=(len(z), 1)) + 7j * rng.random((len(z), 1))) + rng.normal(
        size=(len(z), 1)
    )


def randomise_outlines(z, rng):
    return [
        as_xy(np.roll(ring, rng.integers(len(ring)))[:: rng.choice([1, -1])])
        for ring in apply_random_poses(z, rng)
    ]


def make_forks(rng, count):
    """Return forks whose two prongs rotate, so that samples from a linear model self-intersect."""
    forks = []
    for swing in rng.uniform(-0.02, 0.5, count):
        prong = 0.1 + np.exp(-1j * swing) * np.array([1 + 1j, 1 + 2j, 1 + 4j, 0.5 + 4.3j, 4j, 2j, 1j])
        forks.append(np.concatenate([[1.2 - 2j], prong, [0], -prong[::-1].conj(), [-1.2 - 2j]]))
    return as_xy(np.array(forks))


@pytest.mark.parametrize(
    ("file", "expected", "tolerance"),
    [
        ("hands/hands.npy", [65.79, 17.51, 7.95, 2.37, 1.95], 0.02),
        ("gorillas/gorf.npy", [34.83, 22.93, 11.26], 0.05),
    ],
)
def test_explained_variance_matches_published_values(shared_directory, file, expected, tolerance):
    model = PointModel(modes=len(expected), landmarks=True).fit(shared_directory / "data" / file)
    np.testing.assert_allclose(100 * model.explained_variance_ratio_, expected, atol=tolerance)


def test_stored_model_preserves_central_projection(shared_directory, tmp_path):
    """Older models used central projection onto the tangent space, as the published hand figures do."""
    hands = shared_directory / "data/hands/hands.npy"
    old = fit_model(hands, "points", CentralProjectionOptions(True, modes=5, tangent=True), {}, None, False)
    np.testing.assert_allclose(100 * old["variance_ratio"], [66.28, 17.56, 7.85, 2.33, 1.92], atol=0.02)
    old.attrs["settings"] = {
        name: value for name, value in old.attrs["settings"].items() if name != "projection"
    }
    save_result(old, StorePath.from_location(tmp_path / "old.zarr"), False)
    np.testing.assert_allclose(
        PointModel.load(tmp_path / "old.zarr").transform(hands), old["scores"], atol=1e-12
    )
    new = PointModel(modes=5, landmarks=True, tangent=True).fit(hands)
    assert np.abs(new.transform(hands).values - old["scores"].values).max() > 1e-3


def test_mirror_images_align_only_with_reflect():
    pair = [L_SHAPE, L_SHAPE * (-1, 1)]
    a, b = formlets.align(pair, landmarks=True)["aligned"].values
    assert np.sqrt(1 - abs(np.vdot(as_z(a), as_z(b))) ** 2) == pytest.approx(0.8660, abs=1e-4)
    for landmarks, bound in ((True, 1e-12), (False, 1e-3)):
        a, b = formlets.align(pair, landmarks=landmarks, reflect=True)["aligned"].values
        assert np.abs(a - b).max() < bound
    assert spatial.procrustes(*pair)[2] == pytest.approx(0)


@pytest.mark.parametrize(
    "options", [{}, {"tangent": True}, {"reflect": True}, {"align": "rigid"}, {"align": "none"}]
)
@pytest.mark.parametrize("y_axis", ["up", "down"])
def test_all_modes_reconstruct_input(rng, options, y_axis):
    z = apply_random_poses(RECTANGLE + 0.3 * as_z(rng.normal(size=(5, 12, 2))), rng)
    z[1] = z[1].conj()
    model = PointModel(1, landmarks=True, **options).fit(as_xy(z), y_axis=y_axis)
    assert model.n_components_ == 4
    np.testing.assert_allclose(model.reconstruct(as_xy(z), y_axis=y_axis), as_xy(z), atol=1e-9)


def test_pca_and_likelihood_match_sklearn(rng):
    data = as_xy(RECTANGLE) + rng.normal(size=(60, 12, 2)) * rng.random((12, 2))
    model, theirs = (
        PointModel(modes=4, landmarks=True, align="none").fit(data),
        PCA(4).fit(data.reshape(60, -1)),
    )
    np.testing.assert_allclose(model.components_, theirs.components_, atol=1e-9)
    np.testing.assert_allclose(model.explained_variance_ratio_, theirs.explained_variance_ratio_)
    np.testing.assert_allclose(model.score_samples(data), theirs.score_samples(data.reshape(60, -1)))
    np.testing.assert_allclose(model.correlation_, np.corrcoef(data.reshape(60, -1).T), atol=1e-9)


def test_rectangle_variations_have_expected_modes(rng):
    shift, zoom = as_z(rng.normal(0, 0.1, (100, 1, 2))), rng.normal(1, 0.1, (100, 1))

    def fit_model_to_points(z, variance=0.999):
        return PointModel(variance, landmarks=True, align="none").fit(as_xy(z))

    assert [
        fit_model_to_points(z).n_components_
        for z in (RECTANGLE + shift, RECTANGLE * zoom, (RECTANGLE + shift) * zoom)
    ] == [2, 1, 3]
    checkerboard = fit_model_to_points(RECTANGLE + shift).correlation_.values
    assert checkerboard[::2, ::2].min() > 0.999 > 0.25 > np.abs(checkerboard[::2, 1::2]).max()
    noise = as_z(rng.normal(0, 0.03, (100, 12, 2)))
    assert fit_model_to_points(RECTANGLE + shift + noise).n_components_ > 10
    turning = fit_model_to_points(
        RECTANGLE * np.exp(1j * rng.normal(0, 0.1, (100, 1))) + noise, 0.9
    ).components_
    assert abs(np.vdot(turning[0].view(complex), 1j * RECTANGLE).real) > 0.99 * np.linalg.norm(RECTANGLE)


@pytest.mark.parametrize("options", [{}, {"match": "arc"}, {"match": "arc", "slide": True}], ids=str)
def test_scores_are_invariant_to_order_start_direction_and_pose(rng, options):
    z = make_blobs(rng, 40)
    plain, mixed = (
        PointModel(modes=3, **options).fit(data) for data in (as_xy(z), randomise_outlines(z, rng)[::-1])
    )
    np.testing.assert_allclose(mixed.dataset_["scores"][::-1], plain.dataset_["scores"], atol=3e-4)
    np.testing.assert_allclose(
        plain.transform(randomise_outlines(z, rng)), plain.dataset_["scores"], atol=3e-4
    )


@pytest.mark.slow
def test_corpus_callosum_variance_is_invariant_to_pose_and_start(shared_directory, rng):
    z = as_z(np.load(shared_directory / "data/corpus_callosum.npz")["outlines"])
    plain, mixed = (
        PointModel(modes=10).fit(data).explained_variance_ratio_
        for data in (as_xy(z), randomise_outlines(z, rng))
    )
    np.testing.assert_allclose(mixed, plain, atol=0.005)


def test_sliding_reduces_variance_and_stays_on_outline(animals):
    even, slid = (formlets.align(animals[:12], match="arc", slide=slide) for slide in (False, True))
    assert slid["distance"].mean() < 0.9 * even["distance"].mean()
    reconstructed = PointModel(1, match="arc", slide=True).fit(animals[:12]).reconstruct(animals[:12])
    assert (
        shapely.distance(
            shapely.points(np.array(reconstructed)), shapely.linearrings(animals[:12])[:, None]
        ).max()
        < 1e-6
    )


def test_model_scores_outliers_and_imputes_landmarks(rng):
    data = as_xy(
        apply_random_poses(make_blobs(rng, 61)[:, ::6] + 0.002 * as_z(rng.normal(size=(61, 15, 2))), rng)
    )
    model, incomplete = PointModel(landmarks=True).fit(data[:50]), data[50:].copy()
    data[60, 3] = data[60, 5]
    assert model.score_samples(data).argmin("shape") == 60
    incomplete[:, 2:5] = np.nan
    errors = np.abs(np.array(model.impute(incomplete))[:10] - data[50:60]).max(axis=(1, 2))
    np.testing.assert_array_less(errors, 0.02 * data[50:60].std(axis=1).max(axis=1))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([L_SHAPE], {}, "at least 2 shapes that differ"),
        ([L_SHAPE, 2 * L_SHAPE + 1], {"landmarks": True}, "all identical"),
        ([L_SHAPE, np.roll(L_SHAPE, 2, axis=0)], {}, "all identical"),
        (
            {"a": L_SHAPE, "b": L_SHAPE, "c": L_SHAPE[:5]},
            {"landmarks": True},
            "needs 6 landmarks, but 'c' has 5",
        ),
        (
            {"a": L_SHAPE, "b": L_SHAPE * [[1], [1], [np.nan], [1], [1], [1]]},
            {"landmarks": True},
            "missing from b",
        ),
    ],
)
def test_fit_rejects_degenerate_data(data, options, message):
    with pytest.raises(FormletsError, match=message):
        PointModel(**options).fit(data)


def test_level_set_model_reconstructs_holes(rng):
    holed = rng.random(40) < 0.5
    discs = [shapely.Point(rng.normal(size=2)).buffer(rng.uniform(1, 3), 32) for _ in holed]
    for i in np.flatnonzero(holed):
        radius = shapely.minimum_bounding_radius(discs[i])
        discs[i] -= shapely.Point(discs[i].centroid.coords[0] + 0.2 * radius * rng.random(2)).buffer(
            rng.uniform(0.12, 0.5) * radius
        )
    reconstructed = LevelSetModel().fit(discs).reconstruct(discs).polygons()
    assert [len(polygon.interiors) for polygon in reconstructed] == holed.tolist()
    assert (
        max(a.symmetric_difference(b).area / a.area for a, b in zip(discs, reconstructed, strict=True)) < 0.08
    )


@pytest.mark.slow
def test_formlet_samples_are_simple_where_point_samples_cross(rng):
    forks = make_forks(rng, 30)
    linear, warped = (kind(landmarks=True, modes=2).fit(forks) for kind in (PointModel, FormletModel))
    assert not shapely.is_valid(shapely.polygons(np.array(linear.sample(300, seed=0)))).all()
    assert shapely.is_valid(warped.sample(300, seed=0).polygons()).all()
    np.testing.assert_allclose(np.corrcoef(warped.dataset_["scores"].T), np.eye(2), atol=1e-9)


def test_formlet_model_warps_interior_points(rng):
    model = FormletModel().fit(as_xy(make_blobs(rng, 30)))
    scores, inside = model.sample_scores(1, seed=1), model.mean_ * rng.uniform(0, 0.9, (128, 1))
    shape = model.inverse_transform(scores)
    np.testing.assert_allclose(model.warp(scores, model.mean_), shape[0].rings[0])
    moved = model.warp(scores, inside)
    assert shapely.contains_xy(shape.polygons()[0], *moved.T).all()
    np.testing.assert_allclose(model.warp(scores, moved, inverse=True), inside, atol=1e-10)


@pytest.mark.slow
def test_formlet_model_approximates_point_model_on_hands(shared_directory):
    hands, is_held_out = np.load(shared_directory / "data/hands/hands.npy"), np.arange(40) % 4 == 0
    linear, warped = (
        kind(modes=5, landmarks=True).fit(hands[~is_held_out]) for kind in (PointModel, FormletModel)
    )
    scores = linear.transform(hands[is_held_out]).values
    targets = linear.mean_ + (scores @ linear.components_).reshape(-1, 56, 2)
    errors = np.linalg.norm(
        [warped.warp(shape_scores, warped.mean_) for shape_scores in scores] - targets, axis=(1, 2)
    )
    residuals = linear.project(hands[is_held_out])["residual"].values
    assert np.linalg.norm(errors) < 0.45 * np.linalg.norm(residuals)
    corners = np.random.default_rng(0).uniform(-3, 3, (1000, 5)) * np.sqrt(warped.explained_variance_)
    assert shapely.is_valid(warped.inverse_transform(corners).polygons()).all()


def test_samples_are_seeded_and_truncated_at_limit(rng):
    model = PointModel(modes=2).fit(as_xy(make_blobs(rng, 30)))
    scores = model.sample_scores(2000, limit=1.5, seed=3) / np.sqrt(model.explained_variance_)
    assert stats.kstest(scores.ravel(), stats.truncnorm(-1.5, 1.5).cdf).pvalue > 0.01
    np.testing.assert_array_equal(model.sample(3, seed=3), model.sample(3, seed=3))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_models_work_in_pipeline_and_load_from_store(kind, rng, tmp_path):
    data = randomise_outlines(np.concatenate([make_blobs(rng, 15), make_blobs(rng, 15, 0.4)]), rng)
    pipeline = make_pipeline(kind(modes=3, resolution=24), LogisticRegression(C=1e4))
    assert cross_val_score(pipeline, data, np.arange(30) // 15, cv=3).mean() > 0.9
    model = kind(resolution=24).fit(data)
    model.save(tmp_path / "model.zarr")
    loaded = formlets.ShapeModel.load(tmp_path / "model.zarr")
    assert (type(loaded), loaded.get_params()) == (kind, model.get_params())
    xarray.testing.assert_equal(xarray.open_zarr(tmp_path / "model.zarr", consolidated=False), model.dataset_)
    for old, new in zip(
        formlets.read(data[:3]).polygons(), loaded.reconstruct(data[:3]).polygons(), strict=True
    ):
        assert old.symmetric_difference(new).area < 0.05 * old.area


@pytest.mark.slow
@pytest.mark.parametrize("kind", [PointModel, LevelSetModel])
def test_chunked_fit_matches_in_memory_fit(kind, rng, tmp_path, monkeypatch):
    data = as_xy(make_blobs(rng, 300))
    in_memory = kind(points=16, resolution=16, modes=3).fit(data).dataset_
    np.save(tmp_path / "in.npy", data)
    monkeypatch.setattr(chunks, "estimate_rows_per_block", lambda _: 70)
    monkeypatch.setattr(fitting, "_MAX_CACHED_BYTES", 0)
    monkeypatch.setattr(pca, "_CHUNK_VALUES", 2000)
    monkeypatch.setattr(population, "_MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(executor, "_MAX_SECONDS_PER_THREAD", 0)
    chunked = formlets.model.fit(
        tmp_path / "in.npy", tmp_path / "m.zarr", kind=kind.kind, points=16, resolution=16, modes=3, workers=2
    )
    xarray.testing.assert_allclose(
        chunked.dataset_.drop_vars("source"), in_memory.drop_vars("source"), atol=1e-7
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.npy", "m.zarr"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [PointModel, LevelSetModel])
@pytest.mark.parametrize("settings", [{}, {"scheduler": "threads"}], ids=str)
def test_population_larger_than_sample_is_matched_in_chunks(kind, settings, rng, monkeypatch):
    data = as_xy(make_blobs(rng, 600))
    monkeypatch.setattr(correspondence, "_SAMPLE_SHAPES", 100)
    monkeypatch.setattr(fitting, "_MAX_CACHED_BYTES", 0)
    with dask.config.set(settings):
        model = kind(points=16, resolution=16, modes=3).fit(data)
    np.testing.assert_allclose(model.transform(data[::50]), model.dataset_["scores"][::50], atol=1e-5)


def test_fit_on_run_uses_input_geometry(animals, tmp_path):
    expected = PointModel(modes=2).fit(animals[2:9]).explained_variance_
    for run in (formlets.encode(animals[:9], k=0), formlets.encode(animals[:9], tmp_path / "run.zarr", k=0)):
        np.testing.assert_allclose(
            PointModel(modes=2).fit(run.isel(outline=slice(2, 9))).explained_variance_, expected
        )


def test_conflicting_store_is_rejected_before_fitting(rng, tmp_path, monkeypatch):
    data, store = as_xy(make_blobs(rng, 12)), tmp_path / "m.zarr"
    formlets.model.fit(data, store, modes=2)
    monkeypatch.setattr("formlets.model.fitting.fit_pca_model", lambda *_: pytest.fail("it was fitted"))
    for other, modes, text in ((data[1:], 2, "other input"), (data, 3, "modes 2, not 3")):
        with pytest.raises(formlets.FormletsError, match=text):
            formlets.model.fit(other, store, modes=modes)


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["scores", "name", "mirrored"])
def test_model_with_missing_chunk_is_rejected(rng, tmp_path, variable):
    z = make_blobs(rng, 12)
    z[::2] = z[::2].conj()
    formlets.model.fit(as_xy(z), store := tmp_path / "m.zarr", modes=2, reflect=True)
    shutil.rmtree(store / variable / "c")
    for use in (PointModel.load, formlets.open, lambda path: formlets.info(path, verify=True)):
        with pytest.raises(formlets.FormletsError, match="damaged"):
            use(store)


@pytest.mark.slow
def test_sampling_and_quality_are_invariant_to_workers(rng):
    model = FormletModel(modes=2, formlets=4, points=16).fit(as_xy(make_blobs(rng, 12)))
    serial, threaded = (model.sample(600, seed=1, workers=workers) for workers in (1, 2))
    assert serial.names == threaded.names
    np.testing.assert_array_equal(serial.rings.xy, threaded.rings.xy)
    xarray.testing.assert_identical(model.quality(workers=1), model.quality(workers=2))


@pytest.mark.slow
def test_model_commands_do_not_import_sklearn(rng, tmp_path):
    np.save(tmp_path / "in.npy", as_xy(make_blobs(rng, 12)))
    script = "import sys; sys.modules['sklearn'] = None; from formlets.cli.main import main; main()"
    for line in ("fit in.npy -o m.zarr", "project m.zarr in.npy -o scores.csv"):
        subprocess.run([sys.executable, "-c", script, "model", *line.split()], cwd=tmp_path, check=True)
    assert len(pd.read_csv(tmp_path / "scores.csv")) == 12


@pytest.mark.slow
def test_model_commands_end_to_end(cli, rng):
    shapes = [
        formlets.Shape(f"={i}", [as_xy(z)], labels={"kind": "ab"[i % 2]})
        for i, z in enumerate(make_blobs(rng, 12))
    ]
    formlets.convert(shapes, "in.csv")
    status, _, messages = cli("model", "fit", "in.csv", "-o", "m.zarr", "--kind", "formlet", "--modes", 2)
    assert (status, "2 modes with" in messages) == (0, True)
    assert "other settings" in cli("model", "fit", "in.csv", "-o", "m.zarr")[2]
    assert json.loads(cli("info", "m.zarr", "--json")[1])["shapes"] == 12

    assert cli("model", "project", "m.zarr", "in.csv", "-o", "scores.csv")[0] == 0
    table = pd.read_csv("scores.csv")
    assert (table.columns[:4].tolist(), table["name"][0]) == (["name", "kind", "PC1", "PC2"], "'=0")
    np.testing.assert_allclose(table[["PC1", "PC2"]], formlets.open("m.zarr")["scores"], atol=1e-12)
    assert cli("model", "project", "m.zarr", "in.csv", "-o", "in.csv")[0] == 1

    assert cli("model", "reconstruct", "m.zarr", "in.csv", "-o", "back.geojson")[0] == 0
    assert [(s.name, s.labels) for s in formlets.read("back.geojson")] == [(s.name, s.labels) for s in shapes]
    assert cli("model", "sample", "m.zarr", "-n", 4, "-o", "new/", "--seed", 1)[0] == 0
    assert len(formlets.read("new")) == 4

    status, output, _ = cli("model", "compare", "m.zarr", "--by", "kind", "--json")
    assert (status, [term["term"] for term in json.loads(output)["anova"]]) == (
        0,
        ["kind", "log size", "Residual", "Total"],
    )
    assert cli("model", "compare", "m.zarr", "--by", "colour")[::2] == (
        2,
        "formlets: The model has no label 'colour'. Its labels are kind.\n",
    )


def test_landmarks_with_fewer_than_three_finite_points_are_rejected():
    square = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], float)
    incomplete = np.where([[False], [True], [True], [False]], np.nan, square)
    with pytest.raises(formlets.FormletsError, match="'2' has fewer than 3 finite landmarks"):
        formlets.model.fit([square, square * (1, 2), incomplete], impute_missing=True)
