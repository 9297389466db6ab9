"""Matplotlib helpers shared by the figures."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely
import xarray
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from formlets.core.dataset import read_label_values
from formlets.core.groupby import find_groups
from formlets.core.labels import as_text, is_missing
from formlets.core.shapes import LANDMARKS, Shape
from formlets.core.summary_text import escape_control_characters
from formlets.figures.colours import BLUE, LIGHT_GREY, Style, make_group_styles, sample_colormap
from formlets.kernels.geometry.rings import compute_signed_area
from formlets.kernels.geometry.self_intersections import is_simple
from formlets.statistics.linear_model.model_spec import is_covariate

_INCHES_PER_LETTER = 0.07
_LEGEND_ROWS = 16
_MAX_LEGEND_ENTRIES = 64
_MAX_UNSIMPLIFIED_POINTS = 32
_SIMPLIFY_TOLERANCE = 0.003
"""The simplification tolerance of a thumbnail, as a fraction of its side."""
_QUANTILE_BIN_COUNT = 5
_UNLABELLED = "no label"


def get_model_dataset(model: Any) -> xarray.Dataset:
    """Return a fitted model's dataset, or `model` unchanged if it is already a dataset."""
    return getattr(model, "dataset_", model)


def create_subplots(
    rows: int, columns: int, width: float = 3.2, height: float = 2.6, **options: Any
) -> tuple[Figure, Any]:
    """Return a new figure and its 2D array of axes, each `width` by `height` inches."""
    figure = Figure(figsize=(width * columns + 0.3, height * rows + 0.3), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def ensure_axes(ax: Axes | None, width: float = 5.0, height: float = 3.8) -> tuple[Figure, Any]:
    """Return the figure of `ax` and `ax` itself, creating both if `ax` is None."""
    if ax is None:
        figure, [[new_ax]] = create_subplots(1, 1, width, height)
        return figure, new_ax
    root = ax.get_figure(root=True)
    assert root is not None
    return root, ax


def escape_text(text: object) -> str:
    """Return `text` truncated to 60 characters, and escaped so that Matplotlib does not parse mathtext."""
    return escape_control_characters(str(text))[:60].replace("$", r"\$")


def estimate_text_width(names: Iterable[object]) -> float:
    """Return the approximate width in inches of the longest of `names`, as a legend entry or tick label."""
    return _INCHES_PER_LETTER * max(len(escape_text(name)) for name in names)


def draw_legend(
    ax: Any, handles: Sequence[Any], names: Sequence[object], legend_label: str | None = None, **options: Any
) -> None:
    """Add a legend. Each name gets a leading space, since Matplotlib drops labels that start with "_"."""
    texts = [f" {escape_text(name)}" for name in names]
    ax.legend(handles, texts, fontsize=8, title=legend_label, title_fontsize=8, frameon=False, **options)


class GroupStyles(NamedTuple):
    """The group code of each row and the style of each group. A continuous label is binned by quantile."""

    label_name: str | None
    names: list[str]
    codes: np.ndarray
    styles: list[Style]

    @classmethod
    def from_values(cls, label_name: str | None, values: np.ndarray) -> GroupStyles:
        """Group rows by `values`. If `label_name` is None, all rows form one group."""
        if label_name is None:
            return cls(None, [""], np.zeros(len(values), int), [Style(BLUE, "o", "-")])
        is_labelled = ~is_missing(values)
        labelled_values = values[is_labelled]
        if len(labelled_values) and is_covariate(labelled_values):
            edges = np.unique(np.quantile(labelled_values, np.linspace(0, 1, _QUANTILE_BIN_COUNT + 1)))
            ranges, labelled_codes = np.unique(np.digitize(labelled_values, edges[1:-1]), return_inverse=True)
            names = [f"{edges[index]:.3g} to {edges[index + 1]:.3g}" for index in ranges]
            styles = [Style(colour, "o", "-") for colour in sample_colormap(len(names))]
        else:
            groups, labelled_codes = find_groups([labelled_values])
            names = as_text(groups).tolist()
            styles = make_group_styles(groups)
        codes = np.full(len(values), len(names))
        codes[is_labelled] = labelled_codes
        if is_labelled.all():
            return cls(label_name, names, codes, styles)
        return cls(label_name, [*names, _UNLABELLED], codes, [*styles, Style(LIGHT_GREY, "o", "-")])

    @classmethod
    def from_model(cls, model: xarray.Dataset, label_name: str | None) -> GroupStyles:
        """Group the training shapes of `model` by a label."""
        if label_name is None:
            return cls.from_values(None, np.zeros(model.sizes["shape"]))
        return cls.from_values(label_name, read_label_values(model, label_name))

    def get_colours(self, rows: np.ndarray) -> list[str]:
        return [self.styles[code].colour for code in self.codes[rows]]

    def add_legend(self, ax: Any, as_lines: bool = False) -> None:
        """Add a legend to the right of the axes. If it is truncated, its title gives the group count."""
        if self.label_name is None:
            return
        names = self.names[:_MAX_LEGEND_ENTRIES]
        handles = [
            Line2D([], [], color=colour, ls=dashes if as_lines else "", marker="" if as_lines else marker)
            for colour, marker, dashes in self.styles[: len(names)]
        ]
        legend_label = escape_text(self.label_name)
        if len(names) < len(self.names):
            legend_label += f", first {len(names)} of {len(self.names):,}"
        ncols = math.ceil(len(names) / _LEGEND_ROWS)
        draw_legend(ax, handles, names, legend_label, loc="upper left", bbox_to_anchor=(1, 1), ncols=ncols)

    @property
    def legend_width(self) -> float:
        """The approximate width of the legend, in inches."""
        if self.label_name is None:
            return 0
        names = self.names[:_MAX_LEGEND_ENTRIES]
        return (0.6 + estimate_text_width([self.label_name, *names])) * math.ceil(len(names) / _LEGEND_ROWS)


def remove_axis_decorations(ax: Any) -> None:
    """Remove the ticks and the frame, and set an equal aspect ratio."""
    ax.set(xticks=[], yticks=[], frame_on=False, aspect="equal")


def _build_compound_path(shape: Shape) -> Path:
    """Return a shape's outlines as one path. Holes have the opposite winding, so they are not filled."""
    paths = []
    for xy, is_hole, role in zip(shape.rings, shape.holes, shape.roles, strict=True):
        if role != LANDMARKS and len(xy):
            step = 1 if (compute_signed_area(xy @ [1, 1j]) > 0) != is_hole else -1
            paths.append(Path(np.vstack([xy, xy[:1]])[::step], closed=True))
    return Path.make_compound_path(*paths)


def draw_shape(ax: Any, shape: Shape, colour: str, filled: bool = False) -> None:
    """Draw a single shape in `ax`, inverting the y axis if the shape's y points down."""
    for ring, role in zip(shape.rings, shape.roles, strict=True):
        if role == LANDMARKS:
            ax.plot(*ring.T, ".-", color=colour, linewidth=0.4, markersize=3)
    path = _build_compound_path(shape)
    # `add_patch` also updates the data limits, but slowly: it treats each edge as a Bézier curve.
    ax.add_artist(PathPatch(path, color=colour, fill=filled, linewidth=0 if filled else 1.1))
    ax.update_datalim(path.vertices)
    ax.autoscale_view()
    remove_axis_decorations(ax)
    ax.yaxis.set_inverted(shape.y_down)


def draw_shapes(
    ax: Any,
    shapes: Sequence[Shape],
    colours: Sequence[str],
    filled: bool = False,
    marker_area: float = 6,
    **options: Any,
) -> None:
    """Draw shapes whose y points up, each in its colour. Landmarks are markers of size `marker_area`."""
    paths = [_build_compound_path(shape) for shape in shapes]
    faces, edges = (colours, "none") if filled else ("none", colours)
    ax.add_collection(PathCollection(paths, facecolors=faces, edgecolors=edges, **options), autolim=False)
    ax.update_datalim(np.concatenate([path.vertices for path in paths]))
    landmark_sets = [
        (ring, colour)
        for shape, colour in zip(shapes, colours, strict=True)
        for ring, role in zip(shape.rings, shape.roles, strict=True)
        if role == LANDMARKS
    ]
    if landmark_sets:
        point_colours = [colour for ring, colour in landmark_sets for _ in ring]
        xy = np.concatenate([ring for ring, _ in landmark_sets])
        alpha, zorder = options.get("alpha"), options.get("zorder")
        ax.scatter(*xy.T, s=marker_area, c=point_colours, linewidths=0, alpha=alpha, zorder=zorder)
    ax.autoscale_view()


def simplify_ring(ring: np.ndarray, tolerance: float) -> np.ndarray:
    """Return `ring` simplified to `tolerance`, or unchanged if the result would self-intersect."""
    if len(ring) <= _MAX_UNSIMPLIFIED_POINTS:
        return ring
    line = shapely.simplify(shapely.linestrings(ring), tolerance, preserve_topology=False)
    simplified = shapely.get_coordinates(line)
    return simplified if is_simple(simplified) else ring


def fit_into_square(shape: Shape, centre: Sequence[float] | np.ndarray, side: float) -> Shape:
    """Return `shape` with y pointing up, scaled to fit a square of length `side` at `centre`."""
    points = np.concatenate(shape.rings)
    low = np.nanmin(points, axis=0)
    high = np.nanmax(points, axis=0)
    scales = side / ((high - low).max() or 1) * np.array([1, -1 if shape.y_down else 1])
    rings = [(ring - (low + high) / 2) * scales + centre for ring in shape.rings]
    if shape.roles[0] != LANDMARKS:
        rings = [simplify_ring(ring, side * _SIMPLIFY_TOLERANCE) for ring in rings]
    return Shape(shape.name, rings, shape.holes, shape.roles)


def draw_point_values(
    ax: Any, xy: np.ndarray, values: np.ndarray, is_outline: bool, **scatter_kwargs: Any
) -> Any:
    """Draw an outline or landmarks, coloured by `values`. Return the mappable for a colour bar."""
    if is_outline:
        ax.fill(*xy.T, color=LIGHT_GREY, alpha=0.4, linewidth=0)
    remove_axis_decorations(ax)
    return ax.scatter(*xy.T, c=values, s=22 if is_outline else 60, linewidths=0, zorder=3, **scatter_kwargs)
