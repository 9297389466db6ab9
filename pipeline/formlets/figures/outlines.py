"""Figures of outlines or landmarks: overlaid, in a grid, as group means, or as the hits of a search."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from formlets.core.errors import FormletsError, OptionError
from formlets.core.groupby import compute_group_means
from formlets.core.shapes import Shape, Shapes
from formlets.figures import drawing
from formlets.figures.colours import BLUE, DARK_GREY, RED
from formlets.io.read import read_outlines
from formlets.kernels.geometry.rings import make_subsample_slice
from formlets.model.examples import build_shapes_from_scores, build_training_shapes, select_display_rows
from formlets.statistics.responses import Responses

_MAX_STACKED_SHAPES = 200
_MAX_OVERLAID_MEANS = 8
_MAX_CAPTIONS = 64
_CELL_FILL_FRACTION = 0.82
"""The fraction of a grid cell's side that a shape fills."""


def stack_figure(model: Any, by: str | None = None, *, ax: Axes | None = None) -> Figure:
    """Draw the aligned shapes overlaid, with their mean.

    Above 200 shapes, only the most extreme and a random sample are drawn.

    Parameters
    ----------
    model : ShapeModel or xarray.Dataset
        A fitted model, or its dataset.
    by : str, optional
        A label to colour the shapes by.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> model = formlets.model.fit(formlets.read(formlets.sample("animals"))[:9], reflect=True)
    >>> len(formlets.figures.stack_figure(model).axes[0].collections[0].get_paths())
    9
    """
    model = drawing.get_model_dataset(model)
    groups = drawing.GroupStyles.from_model(model, by)
    figure, ax = drawing.ensure_axes(ax, 4 + groups.legend_width)
    rows = select_display_rows(model, _MAX_STACKED_SHAPES)
    alpha = float(np.clip(4 / math.sqrt(len(rows)), 0.25, 0.8))
    shapes = build_training_shapes(model, rows)
    drawing.draw_shapes(ax, list(shapes), groups.get_colours(rows), linewidths=0.5, alpha=alpha)
    [mean] = build_shapes_from_scores(model, np.zeros((1, model.sizes["mode"])))
    drawing.draw_shapes(ax, [mean], ["black"], marker_area=30, linewidths=2)
    drawing.remove_axis_decorations(ax)
    groups.add_legend(ax, as_lines=True)
    return figure


def panel_figure(shapes: Shapes, by: str | None = None, *, most: int = 400, ax: Axes | None = None) -> Figure:
    """Draw shapes side by side, each at the same size.

    Parameters
    ----------
    shapes : Shapes
        The shapes, as `formlets.read` returns them.
    by : str, optional
        A label to sort and colour them by.
    most : int
        The maximum number of shapes. More are subsampled evenly, and the figure title gives the counts.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> cells = formlets.read(formlets.sample("cells"))
    >>> formlets.figures.panel_figure(cells, "line", most=50).axes[0].get_title()
    '50 of 650 shapes'
    """
    if by is not None and by not in shapes.labels:
        raise OptionError(f"The shapes have no label {by!r}.")
    if not len(shapes := shapes[shapes.usable]):
        raise FormletsError("There is no usable shape to draw.")
    groups = drawing.GroupStyles.from_values(by, shapes.label(by or ""))
    rows = np.argsort(groups.codes, kind="stable")[make_subsample_slice(len(shapes), most)]
    figure, ax = drawing.ensure_axes(ax, 7 + groups.legend_width, 5)
    shown = list(shapes[rows])
    _draw_grid(ax, shown, groups.get_colours(rows), [shape.name for shape in shown])
    if len(rows) < len(shapes):
        ax.set_title(f"{len(rows):,} of {len(shapes):,} shapes", fontsize=9)
    groups.add_legend(ax)
    return figure


def means_figure(model: Any, by: str, *, ax: Axes | None = None) -> Figure:
    """Draw the groups' mean shapes: overlaid, or side by side if there are more than eight.

    Parameters
    ----------
    model : ShapeModel or xarray.Dataset
        A fitted model, or its dataset.
    by : str
        The label that defines the groups. A continuous label is split into five quantile bins.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> model = formlets.model.fit(formlets.read(formlets.sample("cells"))[::20])
    >>> [text.get_text() for text in formlets.figures.means_figure(model, "line").axes[0].get_legend().texts]
    [' dlm8', ' dunn']
    """
    model = drawing.get_model_dataset(model)
    groups = drawing.GroupStyles.from_model(model, by)
    responses = Responses.from_model(model, np.ones(model.sizes["shape"], bool))
    space = responses.space
    mean_deviations = compute_group_means(responses.deviations, groups.codes)
    means = list(space.build_shapes(space.mean + mean_deviations @ responses.axes))
    colours = [style.colour for style in groups.styles]
    if len(means) > _MAX_OVERLAID_MEANS:
        figure, ax = drawing.ensure_axes(ax, 7, 5)
        _draw_grid(ax, means, colours, groups.names)
        return figure
    figure, ax = drawing.ensure_axes(ax, 3.6 + groups.legend_width, 3.4)
    drawing.draw_shapes(ax, means, colours, marker_area=25, linewidths=1.8)
    drawing.remove_axis_decorations(ax)
    groups.add_legend(ax, as_lines=not space.options.landmarks)
    return figure


def neighbours_figure(query: Any, collection: Any, n: int = 5, *, ax: Axes | None = None) -> Figure:
    """Draw a query beside its nearest neighbours in a collection, as found by `formlets.search`.

    Parameters
    ----------
    query : str or any input
        The name of one of the collection's shapes, or an input that holds one shape.
    collection : any input
        The shapes to search.
    n : int
        The number of neighbours to draw.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> figure = formlets.figures.neighbours_figure("duck", formlets.sample("animals"), n=3)
    >>> len(figure.axes[0].texts)
    4
    """
    from formlets.measurement.retrieval import search

    shapes = read_outlines(collection, {})
    if isinstance(query, str) and query in shapes.names:
        query_shapes = shapes[[query]]
        shapes = shapes[shapes.columns["name"] != query]
    elif len(query_shapes := read_outlines(query, {})) > 1:
        raise OptionError(f"`query` must contain one shape, not {len(query_shapes):,}.")
    hits: Any = search(shapes, query_shapes, n=n)
    return plot_search_hits(query_shapes[0], shapes[hits["match"].tolist()], hits["distance"].to_numpy(), ax)


def plot_search_hits(query: Shape, hits: Shapes, distances: np.ndarray, ax: Axes | None = None) -> Figure:
    """Draw `query` beside its search `hits`, captioned with their `distances`."""
    shapes = [query, *hits]
    column_count = min(len(shapes), 6)
    row_count = math.ceil(len(shapes) / column_count)
    figure, ax = drawing.ensure_axes(ax, 1.2 * column_count, 1.6 * row_count)
    captions = [f"{name}\n{distance:.2g}" for name, distance in zip(hits.names, distances, strict=True)]
    _draw_grid(ax, shapes, [RED, *[BLUE] * len(hits)], [f"{query.name}\nquery", *captions], column_count)
    ax.axvline(0.5, 1 - 1 / row_count, color=DARK_GREY, linewidth=0.5)
    return figure


def _draw_grid(
    ax: Any, shapes: list[Shape], colours: list[str], captions: list[str], column_count: int = 0
) -> None:
    """Draw shapes in a grid, row by row, with captions if there are at most `_MAX_CAPTIONS`."""
    column_count = column_count or math.ceil(math.sqrt(1.5 * len(shapes)))
    has_captions = len(shapes) <= _MAX_CAPTIONS
    rows, columns = np.divmod(np.arange(len(shapes)), column_count)
    centres = np.c_[columns, -rows * (1.25 if has_captions else 1)]
    grid_shapes = [
        drawing.fit_into_square(shape, centre, _CELL_FILL_FRACTION)
        for shape, centre in zip(shapes, centres, strict=True)
    ]
    drawing.draw_shapes(ax, grid_shapes, colours, filled=True, marker_area=max(60 / column_count, 1))
    limit = max(110 // column_count, 8)
    for (x, y), caption in zip(centres, captions if has_captions else (), strict=False):
        lines = (line if len(line) <= limit else "…" + line[1 - limit :] for line in caption.split("\n"))
        text = "\n".join(map(drawing.escape_text, lines))
        ax.text(x, y - 0.46, text, fontsize=7, color=DARK_GREY, ha="center", va="top")
    ax.update_datalim([centres.min(axis=0) - (0.5, 0.7), centres.max(axis=0) + 0.5])
    ax.autoscale_view()
    drawing.remove_axis_decorations(ax)
