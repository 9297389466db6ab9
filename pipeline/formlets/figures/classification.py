"""Figures of classifiers and shape clusters."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from formlets.core.attributes import get_dict_attribute
from formlets.core.errors import OptionError
from formlets.core.labels import as_text
from formlets.core.shapes import LANDMARKS, OUTLINE, Shape
from formlets.figures import drawing
from formlets.figures.colours import BLUE, LIGHT_GREY, RED

_MAX_TICK_LABELS = 100
_MAX_VECTOR_CELLS = 3000
"""A heat map with more cells than this is rasterised instead of drawn as one vector path per cell."""
_TOP_FEATURE_COUNT = 12


def groups_figure(groups: xarray.Dataset) -> Figure:
    """Draw the shape clusters under their dendrogram, and their frequencies beside the labels' dendrogram.

    Each cluster's mean is drawn as a line over its typical shape.

    Parameters
    ----------
    groups : xarray.Dataset
        The result of `formlets.group`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> groups = formlets.group(formlets.sample("animals"), n=4)
    >>> len(formlets.figures.groups_figure(groups).axes)
    5
    """
    count = groups.sizes["mode"]
    levels = groups.sizes.get("level", 0)
    heights = [1.2, 1.3, *([min(0.6 + 0.22 * levels, 20)] if levels else [])]
    widths = [1.1] * count + [1.2] * bool(levels)
    figure = Figure(figsize=(sum(widths) + 1.2, sum(heights) + 0.3), layout="constrained")
    grid = figure.add_gridspec(len(heights), len(widths), height_ratios=heights, width_ratios=widths)
    order = _draw_dendrogram(figure.add_subplot(grid[0, :count]), groups["linkage"].values, "top")
    role = LANDMARKS if groups.attrs["landmarks"] else OUTLINE
    for column, cluster in enumerate(groups.isel(mode=index) for index in order):
        ax = figure.add_subplot(grid[1, column])
        typical_shape = Shape("", [cluster["typical_points"].values], [False], [role])
        drawing.draw_shape(ax, typical_shape, LIGHT_GREY, filled=True)
        drawing.draw_shape(ax, Shape("", [cluster["mean"].values], [False], [role]), RED)
        fraction = cluster["count"].item() / groups["count"].sum().item()
        ax.set_title(f"{cluster['mode'].item()}: {fraction:.0%}", fontsize=9)
    if levels:
        rows = _draw_dendrogram(figure.add_subplot(grid[2, count]), groups["level_linkage"].values, "right")
        ax = figure.add_subplot(grid[2, :count])
        frequencies = groups["frequency"].values[np.ix_(rows, order)]
        _draw_fraction_heatmap(ax, frequencies, groups["level"].values[rows])
        ax.set_xticks(range(count), groups["mode"].values[order])
        ax.set(xlabel="mode", ylim=(-0.5, levels - 0.5))
    return figure


def _draw_dendrogram(ax: Any, linkage_matrix: np.ndarray, orientation: str) -> list[int]:
    """Draw the dendrogram of a SciPy linkage matrix, and return the order of its leaves."""
    from scipy.cluster.hierarchy import dendrogram

    tree = dendrogram(linkage_matrix, no_plot=True)
    branches = np.dstack([tree["icoord"], tree["dcoord"]])[..., :: 1 if orientation == "top" else -1]
    ax.add_collection(LineCollection(list(branches), colors=BLUE, linewidths=1))
    ax.autoscale_view()
    ax.set(**{"xlim" if orientation == "top" else "ylim": (0, 10 * len(tree["leaves"]))})
    ax.set_axis_off()
    return tree["leaves"]


def _set_tick_labels(axis: Any, names: Sequence[object] | np.ndarray, rotation: float = 0) -> None:
    if len(names) <= _MAX_TICK_LABELS:
        labels = [*map(drawing.escape_text, as_text(names))]
        axis.set_ticks(range(len(names)), labels, rotation=rotation, fontsize=8 if len(names) < 30 else 5)


def _draw_fraction_heatmap(ax: Any, fractions: np.ndarray, names: Sequence[object] | np.ndarray) -> None:
    edges = (np.arange(count + 1) - 0.5 for count in fractions.shape[::-1])
    ax.pcolormesh(*edges, fractions, cmap="Blues", vmin=0, rasterized=fractions.size > _MAX_VECTOR_CELLS)
    ax.set_ylim(len(fractions) - 0.5, -0.5)
    _set_tick_labels(ax.yaxis, names)
    if max(fractions.shape) <= 20:
        for (row, column), fraction in np.ndenumerate(fractions):
            colour = "white" if fraction > 0.6 * fractions.max() else "black"
            ax.text(column, row, f"{fraction:.0%}", color=colour, fontsize=7, ha="center", va="center")


def confusion_figure(result: xarray.Dataset, *, ax: Axes | None = None) -> Figure:
    """Draw the cross-validated confusion matrix, with each true class's predictions as fractions.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `formlets.classify`, or of a model's `compare` for groups.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> model = formlets.model.fit(formlets.read(formlets.sample("cells"))[::20])
    >>> formlets.figures.confusion_figure(model.compare("line", permutations=9)).axes[0].get_ylabel()
    'true'
    """
    if "confusion" not in result:
        raise OptionError("This result was not cross-validated. Train a classifier with `formlets classify`.")
    counts = result["confusion"].values
    names = result[result["confusion"].dims[0]].values
    side = min(2.8 + 0.12 * len(names), 9) + drawing.estimate_text_width(as_text(names))
    figure, ax = drawing.ensure_axes(ax, side + 0.4, side)
    _draw_fraction_heatmap(ax, counts / np.maximum(counts.sum(axis=1, keepdims=True), 1), names)
    _set_tick_labels(ax.xaxis, names, rotation=90)
    ax.set(xlabel="predicted", ylabel="true")
    ax.set_title(f"{result['accuracy'].item():.1%} right when held out", fontsize=10)
    return figure


def dendrogram_figure(result: xarray.Dataset | xarray.DataArray, *, ax: Axes | None = None) -> Figure:
    """Draw a dendrogram by average linkage, which is also called UPGMA.

    Parameters
    ----------
    result : xarray.Dataset or xarray.DataArray
        The result of a model's `compare`, for a tree of the groups' mean shapes; of `formlets.distances`,
        for a tree of individual shapes; or of `formlets.group`, for a tree of its shape clusters.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> distances = formlets.distances(formlets.read(formlets.sample("animals"))[["duck", "swan", "ant"]])
    >>> formlets.figures.dendrogram_figure(distances).axes[0].get_xlabel()
    'distance'
    """
    linkage_matrix, names, axis_label = _compute_linkage(result)
    width = 4 + drawing.estimate_text_width(as_text(names[:_MAX_TICK_LABELS]))
    figure, ax = drawing.ensure_axes(ax, width, min(1.4 + 0.17 * len(names), 14))
    order = _draw_dendrogram(ax, linkage_matrix, "right")
    ax.set_axis_on()
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.set(xlabel=axis_label, xlim=(0, None), yticks=[])
    if len(names) <= _MAX_TICK_LABELS:
        ax.set_yticks(
            5 + 10 * np.arange(len(names)), map(drawing.escape_text, as_text(names[order])), fontsize=8
        )
    return figure


def _compute_linkage(result: xarray.Dataset | xarray.DataArray) -> tuple[np.ndarray, np.ndarray, str]:
    """Return SciPy's linkage matrix, the names of its leaves, and the label of the height axis."""
    from scipy.cluster.hierarchy import linkage

    if isinstance(result, xarray.DataArray):
        is_usable = np.isfinite(np.diag(result.values))
        matrix = result.values[np.ix_(is_usable, is_usable)]
        distances = matrix[np.triu_indices(len(matrix), 1)]
        return linkage(distances, "average"), result["name"].values[is_usable], "distance"
    if "linkage" in result:
        return result["linkage"].values, result["mode"].values, "distance"
    if "group_mean" not in result:
        raise OptionError("A dendrogram needs a comparison of groups, a distance matrix, or shape clusters.")
    means = result["group_mean"].values
    linkage_matrix = linkage(means.reshape(len(means), -1), "average")
    return linkage_matrix, result["group"].values, "distance between mean shapes"


def classifier_figure(classifier: xarray.Dataset) -> Figure:
    """Draw the confusion matrix, and the outline segments and features that best separate the classes.

    Parameters
    ----------
    classifier : xarray.Dataset
        The result of `formlets.classify`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> classifier = formlets.classify(formlets.read(formlets.sample("cells"))[::20], by="line")
    >>> formlets.figures.classifier_figure(classifier).axes[0].get_xlabel()
    'predicted'
    """
    has_features = "feature_separation" in classifier
    figure, [axes] = drawing.create_subplots(1, 2 + has_features, 4.4, 4)
    confusion_figure(classifier, ax=axes[0])

    mean = classifier["class_mean"].mean("class").values
    is_outline = not get_dict_attribute(classifier, "matching")["landmarks"]
    separation = classifier["point_separation"].values
    mappable = drawing.draw_point_values(axes[1], mean, separation, is_outline, cmap="viridis", vmin=0)
    figure.colorbar(mappable, shrink=0.6, label="share of variance between classes")
    if has_features:
        top_features = classifier["feature_separation"].to_series().nlargest(_TOP_FEATURE_COUNT)[::-1]
        feature_names = [name.removeprefix("signature_") for name in top_features.index]
        axes[2].barh(feature_names, top_features, color=BLUE)
        axes[2].set(xlabel="share of variance between classes")
        axes[2].tick_params(axis="y", labelsize=8)
    return figure
