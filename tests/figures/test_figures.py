"""The functions of `formlets.figures`."""

import numpy as np
import pytest
import shapely
from matplotlib.figure import Figure

import formlets
from study_model import fit_study_model

MATHTEXT = "$\\bad$ <b>"


@pytest.fixture(scope="module")
def study_model(animals):
    return fit_study_model(animals)


@pytest.fixture(scope="module")
def labelled_shapes(animals):
    return [
        formlets.Shape(f"{i} {MATHTEXT}", [xy], labels={MATHTEXT: f"{i % 2}{MATHTEXT}"})
        for i, xy in enumerate(animals[:8])
    ]


@pytest.fixture(scope="module")
def run(labelled_shapes):
    return formlets.encode(labelled_shapes[:2], k=5)


def test_figures_draw_into_existing_axes(study_model, animals):
    figures = formlets.figures
    comparison = study_model.compare("dose", permutations=9)
    differences = formlets.model.map(study_model, "side", permutations=9)
    calls = {
        figures.stack_figure: (study_model, "side"),
        figures.panel_figure: (formlets.read(animals[:5]),),
        figures.morphospace_figure: (study_model, "site"),
        figures.means_figure: (study_model, "dose"),
        figures.allometry_figure: (study_model, "side"),
        figures.grid_figure: (differences, "right against left"),
        figures.displacement_figure: (differences,),
        figures.canonical_figure: (comparison,),
        figures.confusion_figure: (comparison,),
        figures.dendrogram_figure: (comparison,),
        figures.neighbours_figure: ("1", animals[:5], 2),
    }
    figure = Figure()
    for ax, (function, arguments) in zip(figure.subplots(1, len(calls)), calls.items(), strict=True):
        assert function(*arguments, ax=ax) is figure
        assert ax.collections
    assert len(figure.axes[2].get_legend().texts) == 11
    assert [text.get_text().strip() for text in figure.axes[3].get_legend().texts] == ["2", "10", "100"]


def test_figure_hulls_and_means_match_groups(study_model):
    dataset = study_model.dataset_
    is_left = dataset["side"].values == "left"
    [ax] = formlets.figures.scores_figure(study_model, "side", modes=(3, 1), regions="hull").axes
    hull = shapely.multipoints(dataset["scores"].values[is_left][:, [2, 0]]).convex_hull
    assert shapely.Polygon(ax.lines[0].get_xydata()).equals(hull)
    [ax] = formlets.figures.means_figure(study_model, "side").axes
    mean = dataset["examples"].values[is_left].mean(axis=0).reshape(-1, 2)
    np.testing.assert_allclose(ax.collections[0].get_paths()[0].vertices[:-1], mean, atol=1e-9)
    with pytest.raises(formlets.OptionError, match="modes"):
        formlets.figures.morphospace_figure(study_model, modes=(1, 99))


@pytest.mark.slow
@pytest.mark.parametrize("stored", [False, True])
def test_fits_figure_overlays_inputs_sorted_by_error(animals, tmp_path, stored):
    shapes = {f"s{i}": shapely.Polygon(xy) for i, xy in enumerate(animals[:6])}
    shapes["s2"] = shapely.box(0, 0, 9, 9) - shapely.box(2, 2, 4, 5)
    run = formlets.encode(shapes, tmp_path / "run.zarr" if stored else None, k=3)
    axes = formlets.figures.fits_figure(run).axes
    names = [ax.get_xlabel().partition(",")[0] for ax in axes]
    errors = run["error"].values
    assert names == [f"s{i}" for i in np.argsort(errors)[[0, 1, 2, 3, 5, 4]]]
    for ax, name in zip(axes, names, strict=True):
        target, code = (patch.get_path() for patch in ax.patches)
        assert tuple(target.get_extents().extents) == shapes[name].bounds
        assert len(code.to_polygons()) == 1 + len(shapes[name].interiors)
        assert ax.get_xlim()[0] <= shapes[name].bounds[0] < shapes[name].bounds[2] <= ax.get_xlim()[1]


@pytest.mark.parametrize("count", [1, 2])
def test_fits_figure_of_small_run_shows_each_shape_once(run, count):
    assert len(formlets.figures.fits_figure(run.isel(outline=slice(count))).axes) == count


def test_error_figure_rejects_run_without_finished_shapes(run):
    with pytest.raises(formlets.FormletsError, match="no finished shape"):
        formlets.figures.error_figure(run.assign(status=run["status"] * 0))


def test_scores_figure_groups_one_mode_model_by_label(labelled_shapes):
    model = formlets.LevelSetModel(modes=1, resolution=24).fit(labelled_shapes)
    figure = formlets.figures.scores_figure(model, by=MATHTEXT)
    assert isinstance(figure, Figure)
    assert [len(dots.get_offsets()) for dots in figure.axes[0].collections] == [4, 4]
