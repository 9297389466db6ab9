"""The shape models as scikit-learn estimators, and their individual pipeline steps."""

import dataclasses
import pickle
import subprocess
import sys

import dask
import numpy as np
import pandas as pd
import pytest
import sklearn
import xarray
from distributed import Client, get_task_stream
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.utils import estimator_checks

import formlets
from formlets import FormletModel, LevelSetModel, OptionError, PointModel
from formlets.core.options import ModelOptions
from formlets.model.fitted_model import load_model

KINDS = [PointModel, LevelSetModel, FormletModel]


@pytest.fixture(scope="module")
def outlines(animals):
    return animals[:12]


@pytest.fixture(scope="module")
def model(outlines):
    return PointModel(modes=5).fit(outlines)


# The other checks pass a random matrix as X, which is not a list of shapes.
@pytest.mark.parametrize(
    "check",
    [
        "check_do_not_raise_errors_in_init_or_set_params",
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_estimator_tags_renamed",
        "check_get_params_invariance",
        "check_mixin_order",
        "check_no_attributes_set_in_init",
        "check_parameters_default_constructible",
        "check_set_params",
        "check_valid_tag_types",
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_sklearn_estimator_checks(kind, check):
    getattr(estimator_checks, check)(kind.__name__, kind())


@pytest.mark.parametrize("kind", KINDS)
def test_parameters_and_defaults_match_model_options(kind):
    assert kind().get_params() == dataclasses.asdict(ModelOptions())
    assert (
        repr(sklearn.clone(kind(0.5, 3, points=64))) == f"{kind.__name__}(modes=3, points=64, variance=0.5)"
    )
    with pytest.raises(TypeError):
        kind(0.5, 3, "rigid")


def test_load_model_accepts_estimator_dataset_or_store(model, tmp_path):
    model.save(tmp_path / "model.zarr")
    for source in (model, model.dataset_, tmp_path / "model.zarr"):
        xarray.testing.assert_equal(load_model(source), model.dataset_)
    for source in (PointModel(), xarray.Dataset(), None):
        with pytest.raises(OptionError, match=f"must be a fitted model .* not {type(source).__name__}"):
            load_model(source)


@pytest.mark.slow
def test_applying_stored_model_does_not_import_sklearn(model, tmp_path):
    model.save(path := tmp_path / "model.zarr")
    code = (
        "import sys, formlets\n"
        "formlets.model.project(sys.argv[1], formlets.model.sample(sys.argv[1], 2, limit=0.1, seed=0))\n"
        "assert 'sklearn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)


def test_fit_preserves_parameters_and_model_is_picklable(outlines):
    model = PointModel(modes=2)
    with pytest.raises(NotFittedError):
        model.transform(outlines)
    assert model.fit(outlines).get_params() == PointModel(modes=2).get_params()
    xarray.testing.assert_identical(
        pickle.loads(pickle.dumps(model)).transform(outlines), model.transform(outlines)
    )


def test_fit_transform_forwards_read_options(outlines):
    model = PointModel(modes=3)
    np.testing.assert_allclose(
        model.fit_transform(outlines, y_axis="down"), model.dataset_["scores"], atol=1e-12
    )


def test_inverse_transform_uses_mode_coordinates(model, outlines):
    scores = model.transform(outlines)
    expected = np.array(model.inverse_transform(scores.where(scores["mode"].isin([3, 4]), 0)))
    for subset in (scores.sel(mode=[3, 4]), scores.sel(mode=[4, 3]).T):
        np.testing.assert_allclose(model.inverse_transform(subset), expected)
    np.testing.assert_allclose(
        model.inverse_transform(scores.sel(name="2", mode=3)),
        model.inverse_transform(scores.where(scores["mode"] == 3, 0))[2:3],
    )
    in_frame = np.array(model.inverse_transform([[0, 0, 0.1, 0.2]]))
    for table in (pd.DataFrame({"PC4": [0.2], "PC3": [0.1]}), pd.Series({"PC4": 0.2, "PC3": 0.1})):
        np.testing.assert_allclose(model.inverse_transform(table), in_frame)


def test_group_mean_scores_invert_to_mean_shapes(model, outlines):
    scores = model.transform(outlines).assign_coords(kind=("shape", list("ab" * 6)))
    means = model.inverse_transform(scores.groupby("kind").mean())
    assert means.names == ["a", "b"]
    np.testing.assert_allclose(
        means["b"].rings[0], model.inverse_transform(scores.values[1::2].mean(axis=0))[0].rings[0]
    )


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        (lambda scores: scores.assign_coords(mode=scores["mode"] + 1), "has 5 modes"),
        (lambda scores: scores.drop_vars("angle"), "lack some pose coordinates: angle"),
        (lambda scores: pd.DataFrame(scores.values, columns=list("abcde")), "PC1"),
    ],
)
def test_inverse_transform_rejects_malformed_scores(model, outlines, change, expected_message):
    with pytest.raises(OptionError, match=expected_message):
        model.inverse_transform(change(model.transform(outlines)))


def test_pandas_output_is_indexed_by_name_and_preserves_pose(model, outlines):
    pandas_model = PointModel(modes=5).set_output(transform="pandas")
    named = dict(zip("abcdefghijkl", outlines, strict=True))
    table = pandas_model.fit_transform(named)
    assert (table.index.tolist(), table.columns[-1]) == (list(named), "PC5")
    np.testing.assert_allclose(pandas_model.reconstruct(outlines), model.reconstruct(outlines))
    with sklearn.config_context(transform_output="pandas"):
        assert model.transform(pd.Series(list(outlines[:2]), index=[7, 9])).index.tolist() == [7, 9]


@pytest.mark.parametrize("container", [list, np.array, pd.Series])
def test_transform_returns_one_row_per_path(model, outlines, tmp_path, container):
    paths = [str(tmp_path / f"{name}.npy") for name in "ba"]
    for path, outline in zip(paths, outlines, strict=False):
        np.save(path, outline)
    scores = model.transform(container([paths[0], paths[0], paths[1]]))
    np.testing.assert_allclose(scores, model.transform(outlines[[0, 0, 1]]), atol=1e-12)


def test_unknown_or_unused_option_is_rejected(model, outlines):
    for call in (
        lambda: formlets.model.compare(model, premutations=9),
        lambda: formlets.model.compare(model, permutations=9),
        lambda: formlets.model.fit(outlines, mode=3),
        lambda: model.transform(outlines, yaxis="down"),
        lambda: formlets.align(outlines, modes=3),
        lambda: formlets.stats(formlets.encode(outlines, k=0), y_axis="down"),
        lambda: formlets.model.sample(model, 1, image_size=64),
    ):
        with pytest.raises((OptionError, TypeError)):
            call()


def test_compare_is_invariant_to_row_order(outlines):
    model = PointModel(modes=3).fit(outlines, labels=pd.DataFrame({"name": range(12), "kind": [*"aab"] * 4}))
    before = model.compare("kind", permutations=9)
    model.dataset_ = model.dataset_.sortby("centroid_size")
    np.testing.assert_allclose(model.compare("kind", permutations=9)["f"], before["f"])


@pytest.mark.slow
@pytest.mark.parametrize(("estimator", "kind"), [(PointModel, "points"), (LevelSetModel, "levelset")])
@pytest.mark.parametrize("options", [{}, {"reflect": True, "slide": True}, {"align": "rigid"}])
def test_pipeline_steps_match_estimator(outlines, estimator, kind, options):
    alignment = formlets.align(formlets.correspond(outlines, points=32, y_axis="down", **options))
    xarray.testing.assert_identical(alignment, formlets.align(outlines, points=32, y_axis="down", **options))
    result = formlets.pca(formlets.extract_features(alignment, kind), modes=3)
    model = estimator(modes=3, points=32, **options).fit(outlines, y_axis="down")
    xarray.testing.assert_allclose(result["scores"], model.dataset_["scores"], atol=1e-9)


def test_corresponding_points_lie_on_outlines(outlines):
    import shapely

    points = formlets.correspond(outlines, reflect=True, y_axis="down")["points"].values
    assert shapely.distance(shapely.points(points), shapely.linearrings(outlines)[:, None]).max() < 1e-6
    with pytest.raises(OptionError, match="matched already"):
        formlets.align(formlets.correspond(outlines), points=64)


@pytest.mark.parametrize("shape", [(300, 6), (9, 40)])
def test_chunked_pca_matches_sklearn_and_skips_missing_rows(rng, shape):
    rows = 1e6 + rng.normal(size=shape) * rng.random(shape[1])
    features = xarray.DataArray(np.vstack([rows, np.full(shape[1], np.nan)]), dims=("shape", "feature"))
    result = formlets.pca(features.chunk(shape=7), modes=3)
    theirs = PCA(3, svd_solver="full").fit(rows)
    np.testing.assert_allclose(result["modes"], theirs.components_, atol=1e-7)
    np.testing.assert_allclose(result["scores"][:-1], theirs.transform(rows), atol=1e-6)
    assert result["scores"].chunks and result["scores"][-1].isnull().all()


def test_steps_on_dask_arrays_stay_lazy(outlines, tmp_path):
    formlets.convert(outlines, tmp_path / "shapes.zarr")
    features = formlets.extract_features(
        formlets.align(formlets.open(tmp_path / "shapes.zarr").chunk(outline=5))
    )
    assert features.chunks
    np.testing.assert_allclose(features, formlets.extract_features(formlets.align(outlines)), atol=1e-12)


def test_analyses_use_configured_dask_scheduler(model, outlines):
    graphs = []

    def record_graph(graph, keys, **options):
        graphs.append(graph)
        return dask.get(graph, keys, **options)

    run = formlets.encode(outlines, k=2)
    for analyse in (formlets.stats, PointModel(modes=5).fit, model.transform):
        graphs.clear()
        with dask.config.set(scheduler=record_graph):
            analyse(run)
        assert graphs


@pytest.mark.slow
def test_analyses_use_default_client(model, outlines, tmp_path):
    run = formlets.encode(outlines, tmp_path / "run.zarr", k=2)
    expected = formlets.stats(run)
    loopback_options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with Client(n_workers=1, processes=False, protocol="tcp://", **loopback_options):
        for analyse, expected_result in (
            (formlets.stats, expected),
            (lambda run: PointModel(modes=5).fit(run).dataset_, model.dataset_),
        ):
            with get_task_stream() as tasks:
                xarray.testing.assert_allclose(analyse(run), expected_result)
            assert tasks.data
