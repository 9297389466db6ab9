"""Figures of shape difference maps."""

from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from formlets.core.errors import OptionError, format_list
from formlets.figures import drawing
from formlets.figures.colours import BLUE, LIGHT_GREY, RED

_DIVERGING_COLORMAP = "RdBu_r"


def _select_contrast(differences: xarray.Dataset, contrast: int | str) -> xarray.Dataset:
    names = differences["contrast"].values.tolist()
    if contrast not in names and contrast not in range(len(names)):
        choices = format_list(names, max_count=8)
        raise OptionError(f"`contrast` must be an index or one of {choices}, not {contrast!r}.")
    return differences.isel(contrast=names.index(contrast) if isinstance(contrast, str) else contrast)


def _draw_ring(ax: Any, contrast_map: xarray.Dataset, variable: str, **style: Any) -> None:
    xy = contrast_map[variable].values
    ax.plot(*np.vstack([xy, xy[:1]]).T, "." if contrast_map.attrs["landmarks"] else "-", **style)


def grid_figure(differences: xarray.Dataset, contrast: int | str = 0, *, ax: Axes | None = None) -> Figure:
    """Draw the deformation grid that maps one group's mean shape onto another's.

    A small difference is magnified, and the figure title gives the factor. The grid never folds.

    Parameters
    ----------
    differences : xarray.Dataset
        The result of `formlets.model.map`.
    contrast : int or str
        The contrast to draw: its index, or its name such as "cytd against control".
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> model = formlets.PointModel(points=64).fit(formlets.read(formlets.sample("cells"))[::20])
    >>> formlets.figures.grid_figure(formlets.model.map(model, "line")).axes[0].get_ylabel()
    'dunn against dlm8'
    """
    contrast_map = _select_contrast(differences, contrast)
    figure, ax = drawing.ensure_axes(ax, 3.8, 3.4)
    ax.add_collection(LineCollection(list(contrast_map["grid_after"].values), colors=BLUE, linewidths=0.4))
    _draw_ring(ax, contrast_map, "before", color="grey", linewidth=1.2)
    _draw_ring(ax, contrast_map, "outline_after", color=RED, linewidth=1.2)
    drawing.remove_axis_decorations(ax)
    ax.set_ylabel(drawing.escape_text(contrast_map["contrast"].item()))
    ax.set_title(f"deformation × {contrast_map['magnification'].item():g}", fontsize=10)
    return figure


def displacement_figure(
    differences: xarray.Dataset, contrast: int | str = 0, *, ax: Axes | None = None
) -> Figure:
    """Colour the reference group's mean shape by displacement. Black circles mark the significant points.

    Landmarks also get an arrow, with the same magnification as the deformation grid.

    Parameters
    ----------
    differences : xarray.Dataset
        The result of `formlets.model.map`.
    contrast : int or str
        The contrast to draw: its index, or its name such as "cytd against control".
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> model = formlets.PointModel(points=64).fit(formlets.read(formlets.sample("cells"))[::20])
    >>> formlets.figures.displacement_figure(formlets.model.map(model, "line")).axes[1].get_ylabel()
    'outward, % of the radius'
    """
    contrast_map = _select_contrast(differences, contrast)
    figure, ax = drawing.ensure_axes(ax, 4.2, 3.4)
    is_outline = not differences.attrs["landmarks"]
    before = contrast_map["before"].values
    displacement = contrast_map["displacement"].values
    distances = contrast_map["outward"].values if is_outline else np.hypot(*displacement.T)
    percentages = 100 * distances / (before @ [1, 1j]).std()
    limit = np.abs(percentages).max() or 1
    ax.scatter(*before[contrast_map["significant"].values].T, s=50 if is_outline else 130, color="black")
    scale = {"cmap": _DIVERGING_COLORMAP, "vmin": -limit} if is_outline else {"cmap": "Reds", "vmin": 0}
    mappable = drawing.draw_point_values(ax, before, percentages, is_outline, vmax=limit, **scale)
    if not is_outline:
        _draw_arrows(ax, before, contrast_map["magnification"].item() * displacement)
    ax.set_title(drawing.escape_text(contrast_map["contrast"].item()), fontsize=10)
    quantity = "outward" if is_outline else "distance"
    figure.colorbar(mappable, ax=ax, shrink=0.7, label=f"{quantity}, % of the radius")
    return figure


def _draw_arrows(ax: Any, landmarks: np.ndarray, arrows: np.ndarray) -> None:
    ax.quiver(*landmarks.T, *arrows.T, angles="xy", scale_units="xy", scale=1, width=0.006, zorder=4)
    ax.update_datalim(landmarks + arrows)
    ax.margins(0.08, 0.25)
    for number, point in enumerate(landmarks if len(landmarks) <= 60 else (), 1):
        ax.annotate(str(number), point, (6, 6), textcoords="offset points", fontsize=7)


def _draw_area_changes(ax: Any, contrast_map: xarray.Dataset) -> None:
    sites = contrast_map["sites"].values
    changes = 100 * np.log(contrast_map["area_change"].values)
    limit = np.abs(changes).max(initial=0) or 1
    _draw_ring(ax, contrast_map, "before", color=LIGHT_GREY)
    style = {"s": 70, "marker": "s", "cmap": _DIVERGING_COLORMAP}
    mappable = ax.scatter(*sites.T, c=changes, vmin=-limit, vmax=limit, **style)
    ax.scatter(*sites[contrast_map["area_significant"].values].T, s=4, color="black")
    drawing.remove_axis_decorations(ax)
    ax.figure.colorbar(mappable, shrink=0.7, label="change of area, log %")


def map_figure(differences: xarray.Dataset) -> Figure:
    """Draw each contrast as a deformation grid, and as heat maps of the outline and of the interior.

    Black markers show the points and sites that are significant after the multiple-testing correction.

    Parameters
    ----------
    differences : xarray.Dataset
        The result of `formlets.model.map`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> model = formlets.PointModel(points=64).fit(formlets.read(formlets.sample("cells"))[::20])
    >>> formlets.figures.map_figure(formlets.model.map(model, "line")).axes[0].get_ylabel()
    'dunn against dlm8'
    """
    figure, axes = drawing.create_subplots(differences.sizes["contrast"], 3, 3.6, 3.2)
    for index, (grid_ax, outline_ax, area_ax) in enumerate(axes):
        grid_figure(differences, index, ax=grid_ax)
        displacement_figure(differences, index, ax=outline_ax)
        _draw_area_changes(area_ax, differences.isel(contrast=index))
    return figure
