"""Figures of shape models. Each takes a model or its dataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from formlets.core.shapes import Shapes
from formlets.figures.colours import BLUE, GREEN, RED
from formlets.figures.drawing import create_subplots, draw_legend, draw_shape, ensure_axes, get_model_dataset
from formlets.model.examples import build_shapes_from_scores


def format_mode_label(model: xarray.Dataset, index: int) -> str:
    """Return an axis label with a mode's number and explained variance, or "" if `index` is out of range."""
    variance_ratios = model["variance_ratio"].values
    return f"mode {index + 1}, {variance_ratios[index]:.0%}" if index < len(variance_ratios) else ""


def compute_shapes_along_mode(model: xarray.Dataset, index: int, deviations: Sequence[float]) -> Shapes:
    """Return the shapes along mode `index`, at `deviations` standard deviations from the mean."""
    standard_deviations = np.diag(np.sqrt(model["variance"].values))
    return build_shapes_from_scores(model, np.outer(deviations, standard_deviations[index]))


def scree_figure(model: Any, *, ax: Axes | None = None) -> Figure:
    """Draw the explained variance ratio of each mode, and its cumulative sum.

    Parameters
    ----------
    model : ShapeModel or xarray.Dataset
        A fitted model, or its dataset.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> model = formlets.PointModel(modes=3).fit(formlets.sample("animals"))
    >>> formlets.figures.scree_figure(model).axes[0].get_xlabel()
    'mode'
    """
    figure, ax = ensure_axes(ax, 4.4, 3.2)
    percentages = 100 * get_model_dataset(model)["variance_ratio"]
    bars = ax.bar(percentages["mode"], percentages, color=BLUE)
    [line] = ax.plot(percentages["mode"], percentages.cumsum(), ".-", color=RED)
    draw_legend(ax, [bars, line], ["each mode", "running total"])
    ax.set(xlabel="mode", ylabel="% of the variance", ylim=(0, 102))
    ax.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    return figure


def modes_figure(model: Any, count: int = 4) -> Figure:
    """Draw the mean, and the shapes at ±1 and ±3 standard deviations along each of the first modes.

    Parameters
    ----------
    model : ShapeModel or xarray.Dataset
        A fitted model, or its dataset.
    count : int
        The maximum number of modes to draw.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> model = formlets.PointModel(modes=3).fit(formlets.sample("animals"))
    >>> len(formlets.figures.modes_figure(model, 2).axes)
    10
    """
    model = get_model_dataset(model)
    figure, axes = create_subplots(min(count, model.sizes["mode"]), 5, 1.7, 1.5, sharex=True, sharey=True)
    # Axes without ticks need no layout engine, which would dominate the drawing time.
    figure.set_layout_engine(None)
    figure.subplots_adjust(0.05, 0.01, 0.99, 1 - 0.3 / figure.get_figheight(), 0.05, 0.05)
    for mode, row in enumerate(axes):
        shapes = compute_shapes_along_mode(model, mode, (-3, -1, 0, 1, 3))
        for ax, shape, colour in zip(row, shapes, (GREEN, RED, BLUE, RED, GREEN), strict=True):
            draw_shape(ax, shape, colour)
        row[0].set_ylabel(format_mode_label(model, mode), fontsize=9)
    for ax, header in zip(axes[0], ("−3 SD", "−1 SD", "mean", "+1 SD", "+3 SD"), strict=True):
        ax.set_title(header, fontsize=9)
    return figure


def correlation_figure(model: Any, *, ax: Axes | None = None) -> Figure:
    """Draw the correlations between the coordinates x1, y1, x2, y2 and so on of a point or formlet model.

    Parameters
    ----------
    model : ShapeModel or xarray.Dataset
        A fitted model, or its dataset.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> model = formlets.PointModel(modes=3).fit(formlets.sample("animals"))
    >>> formlets.figures.correlation_figure(model).axes[0].get_xlabel()
    'coordinate'
    """
    figure, ax = ensure_axes(ax, 4.4, 3.2)
    correlation = get_model_dataset(model)["correlation"]
    image = ax.imshow(correlation, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="none")
    figure.colorbar(image, label="correlation")
    ax.set(xlabel="coordinate", ylabel="coordinate")
    return figure
