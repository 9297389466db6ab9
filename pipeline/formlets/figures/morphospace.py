"""Scatter plots of shapes: on principal components, on canonical variates, or against size."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import shapely
import xarray
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from formlets.core.dataset import read_label_values, read_row_values
from formlets.core.errors import OptionError
from formlets.core.groupby import compute_group_means
from formlets.core.option_types import check_number
from formlets.figures import drawing
from formlets.figures.colours import DARK_GREY, LIGHT_GREY
from formlets.figures.model import format_mode_label
from formlets.kernels.geometry.rings import make_subsample_slice
from formlets.model.examples import build_shapes_from_scores, select_display_rows
from formlets.statistics.linear_model.model_spec import SIZE

_MAX_SCATTER_POINTS = 3000
_GRID_SHAPES_PER_SIDE = 6
_ELLIPSE_RADIUS = np.sqrt(-2 * np.log(0.05))
"""An ellipse of this many standard deviations contains 95% of a bivariate normal distribution."""
_MAX_REGIONS = 16


def _draw_scatter(ax: Any, xy: np.ndarray, groups: drawing.GroupStyles, rows: np.ndarray) -> None:
    size = float(np.clip(600 / np.sqrt(len(rows)) / 3, 5, 24))
    for code, (colour, marker, _) in enumerate(groups.styles):
        xs, ys = xy[rows[groups.codes[rows] == code]].T
        ax.scatter(xs, ys, s=size, color=colour, marker=marker, alpha=0.75, linewidths=0, zorder=3)
    groups.add_legend(ax)


def _draw_regions(ax: Any, xy: np.ndarray, groups: drawing.GroupStyles, regions: str | None) -> None:
    """Draw an ellipse or a convex hull around each group that has at least 3 shapes."""
    if regions not in ("ellipse", "hull", None):
        raise OptionError(f'`regions` must be "ellipse", "hull" or None, not {regions!r}.')
    angles = np.linspace(0, 2 * np.pi, 65)
    for code, style in enumerate(groups.styles if regions else ()):
        if len(members := xy[groups.codes == code]) < 3:
            continue
        if regions == "hull":
            ring = shapely.get_coordinates(shapely.multipoints(members).convex_hull)
        else:
            variances, axes = np.linalg.eigh(np.cov(members.T))
            radii = _ELLIPSE_RADIUS * np.sqrt(np.maximum(variances, 0))
            ring = members.mean(axis=0) + (np.c_[np.cos(angles), np.sin(angles)] * radii) @ axes.T
        ax.plot(*ring.T, color=style.colour, linestyle=style.dashes, linewidth=1.2, zorder=4)


def get_default_regions(group_count: int) -> str | None:
    """Return "ellipse", or None if `group_count` ellipses would obscure the points."""
    return "ellipse" if group_count <= _MAX_REGIONS else None


def _select_mode_scores(model: xarray.Dataset, modes: Sequence[int]) -> tuple[np.ndarray, list[int]]:
    """Return the scores on two `modes`, and their indices. A one-mode model has zeros for the second."""
    if len(modes) != 2 or modes[0] == modes[1]:
        raise OptionError(f"`modes` must be two different modes, such as (1, 3), not {modes!r}.")
    count = model.sizes["mode"]
    indices = [check_number("modes", mode, int, 1, max(count, 2)) - 1 for mode in modes]
    scores = np.pad(model["scores"].values, ((0, 0), (0, 1)))
    return scores[:, indices], indices


def scores_figure(
    model: Any,
    by: str | None = None,
    *,
    modes: Sequence[int] = (1, 2),
    regions: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw a scatter plot of the training shapes' scores on two modes, with an equal aspect ratio.

    Above 3,000 shapes, only the most extreme and a random sample are drawn. Regions use all shapes.

    Parameters
    ----------
    model : ShapeModel or xarray.Dataset
        A fitted model, or its dataset.
    by : str, optional
        A label to colour the points by.
    modes : (int, int)
        The modes along x and y, counting from 1.
    regions : {"ellipse", "hull"}, optional
        Enclose each group in its 95% normal ellipse, or in its convex hull.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> model = formlets.PointModel(modes=3).fit(formlets.sample("animals"))
    >>> formlets.figures.scores_figure(model, modes=(3, 1)).axes[0].get_xlabel()[:6]
    'mode 3'
    """
    model = drawing.get_model_dataset(model)
    xy, indices = _select_mode_scores(model, modes)
    groups = drawing.GroupStyles.from_model(model, by)
    figure, ax = drawing.ensure_axes(ax, 5.2 + groups.legend_width, 4.4)
    _draw_scatter(ax, xy, groups, select_display_rows(model, _MAX_SCATTER_POINTS))
    _draw_regions(ax, xy, groups, regions)
    ax.set(xlabel=format_mode_label(model, indices[0]), ylabel=format_mode_label(model, indices[1]))
    ax.set_aspect("equal", adjustable="datalim")
    return figure


def morphospace_figure(
    model: Any,
    by: str | None = None,
    *,
    modes: Sequence[int] = (1, 2),
    regions: str | None = "ellipse",
    ax: Axes | None = None,
) -> Figure:
    """Draw a scatter plot of the scores on two modes, over a grid of the model's shapes at those scores.

    Parameters
    ----------
    model : ShapeModel or xarray.Dataset
        A fitted model, or its dataset.
    by : str, optional
        A label to colour the points by.
    modes : (int, int)
        The modes along x and y, counting from 1.
    regions : {"ellipse", "hull", None}
        Enclose each group in its 95% normal ellipse, or in its convex hull.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> model = formlets.model.fit(formlets.read(formlets.sample("cells"))[::20])
    >>> len(formlets.figures.morphospace_figure(model, "line", regions="hull").axes[0].lines)
    2
    """
    model = drawing.get_model_dataset(model)
    figure = scores_figure(model, by, modes=modes, regions=regions, ax=ax)
    ax = ax or figure.axes[0]
    xy, indices = _select_mode_scores(model, modes)
    low = xy.min(axis=0)
    high = xy.max(axis=0)
    step = (high - low).max() / (_GRID_SHAPES_PER_SIDE - 1)
    counts = np.rint((high - low) / step).astype(int) + 1
    lattice = np.indices(counts).reshape(2, -1).T - (counts - 1) / 2
    positions = (low + high) / 2 + step * lattice
    scores = np.zeros((len(positions), model.sizes["mode"] + 1))
    scores[:, indices] = positions
    shapes = build_shapes_from_scores(model, scores[:, :-1])
    grid_shapes = [
        drawing.fit_into_square(shape, position, 0.7 * step)
        for shape, position in zip(shapes, positions, strict=True)
        if not shape.message
    ]
    drawing.draw_shapes(
        ax, grid_shapes, [LIGHT_GREY] * len(grid_shapes), filled=True, marker_area=7, zorder=1
    )
    return figure


def allometry_figure(
    model: Any, by: str | None = None, *, against: str = SIZE, ax: Axes | None = None
) -> Figure:
    """Draw the regression score of shape against log centroid size, and the shapes at both ends.

    The regression score of Drake and Klingenberg (2008) is a shape's projection onto the direction in which
    shape changes with size. That direction is estimated within the groups.

    Parameters
    ----------
    model : ShapeModel or xarray.Dataset
        A fitted model, or its dataset.
    by : str, optional
        A categorical label. Each group gets a colour and a regression line.
    against : str
        "size", or a numeric label to use instead.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> model = formlets.model.fit(formlets.read(formlets.sample("cells"))[::20])
    >>> formlets.figures.allometry_figure(model, "line").axes[0].get_xlabel()
    'log centroid size'
    """
    model = drawing.get_model_dataset(model)
    if against == SIZE:
        values, axis_label = np.log(read_row_values(model, "centroid_size")), "log centroid size"
    else:
        values, axis_label = read_label_values(model, against), drawing.escape_text(against)
    if values.dtype.kind not in "fiu" or len(np.unique(values[np.isfinite(values)])) < 2:
        raise OptionError(f"`against` must name a numeric, non-constant label, and {against!r} does not.")
    model = model.isel(shape=np.isfinite(values))
    values = values[np.isfinite(values)].astype(float)
    groups = drawing.GroupStyles.from_model(model, by)
    scores = model["scores"].values
    within = values - compute_group_means(values, groups.codes)[groups.codes]
    # If the covariate is constant within each group, there is no within-group slope: use the overall one.
    centred = within if np.ptp(within) > 1e-9 * np.ptp(values) else values - values.mean()
    slope = centred @ scores / (centred @ centred)
    xy = np.c_[values, scores @ slope / (np.linalg.norm(slope) or 1)]

    figure, ax = drawing.ensure_axes(ax, 5.2 + groups.legend_width, 4)
    _draw_scatter(ax, xy, groups, select_display_rows(model, _MAX_SCATTER_POINTS))
    for code, style in enumerate(groups.styles[:_MAX_REGIONS]):
        x, y = xy[groups.codes == code].T
        if len(x) > 2 and np.ptp(x):
            ends = np.array([x.min(), x.max()])
            line = np.polynomial.Polynomial.fit(x, y, 1)
            ax.plot(ends, line(ends), color=style.colour, linestyle=style.dashes)
    ax.set(xlabel=axis_label, ylabel="regression score")
    end_scores = np.outer([values.min() - values.mean(), values.max() - values.mean()], slope)
    corners = ((0.01, 0.79), (0.79, 0.01))
    for shape, corner in zip(build_shapes_from_scores(model, end_scores), corners, strict=True):
        inset = ax.inset_axes((*corner, 0.2, 0.2), zorder=1)
        drawing.draw_shapes(inset, [shape], [DARK_GREY])
        drawing.remove_axis_decorations(inset)
    return figure


def canonical_figure(
    comparison: xarray.Dataset, *, regions: str | None = "ellipse", ax: Axes | None = None
) -> Figure:
    """Draw the shapes on the first two canonical variates, or each group's histogram if there is only one.

    Parameters
    ----------
    comparison : xarray.Dataset
        The result of a model's `compare` for groups.
    regions : {"ellipse", "hull", None}
        Enclose each group in its 95% normal ellipse, or in its convex hull.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> model = formlets.model.fit(formlets.read(formlets.sample("cells"))[::10], reflect=True)
    >>> comparison = model.compare("treatment", permutations=9)
    >>> formlets.figures.canonical_figure(comparison).axes[0].get_xlabel()[:19]
    'canonical variate 1'
    """
    if "canonical_scores" not in comparison:
        raise OptionError("This comparison has no canonical variates. They need within-group variance.")
    label_name = " × ".join(comparison.attrs["by"]) or "group"
    groups = drawing.GroupStyles.from_values(label_name, comparison["shape_group"].values)
    figure, ax = drawing.ensure_axes(ax, 5.2 + groups.legend_width, 4)
    scores = comparison["canonical_scores"].values[:, :2]
    shares = comparison["canonical_share"].values
    axis_labels = [f"canonical variate {number}, {share:.0%}" for number, share in enumerate(shares, 1)]
    if scores.shape[1] == 1:
        edges = np.histogram_bin_edges(scores, min(max(len(scores) // 6, 8), 40))
        for code, style in enumerate(groups.styles):
            counts, _ = np.histogram(scores[groups.codes == code], edges)
            ax.stairs(counts, edges, color=style.colour, linewidth=1.5)
        ax.set(xlabel=axis_labels[0], ylabel="shapes")
        groups.add_legend(ax, as_lines=True)
        return figure
    rows = np.arange(len(scores))[make_subsample_slice(len(scores), _MAX_SCATTER_POINTS)]
    _draw_scatter(ax, scores, groups, rows)
    _draw_regions(ax, scores, groups, regions)
    ax.set(xlabel=axis_labels[0], ylabel=axis_labels[1])
    ax.set_aspect("equal", adjustable="datalim")
    return figure
