"""Figures of runs, of their statistics and of sweeps."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from formlets.coding.decoding import decode_block
from formlets.coding.run_dataset import as_run, read_status
from formlets.coding.summary import summarise_sweep
from formlets.core.attributes import get_dict_attribute
from formlets.core.dataset import from_dataset
from formlets.core.errors import FormletsError, format_count
from formlets.core.labels import as_text
from formlets.core.options import TOLERANCE
from formlets.core.schema import DONE
from formlets.core.shapes import Shape, Shapes
from formlets.figures.colours import BLUE, DARK_GREY, LIGHT_GREY, PALETTE, RED
from formlets.figures.drawing import create_subplots, draw_legend, draw_shape, ensure_axes, escape_text


def growth_figure(
    shapes: Shapes, run_with: Callable[[int], xarray.Dataset], counts: Sequence[int] = (0, 1, 2, 4, 8, 16, 32)
) -> Figure:
    """Draw shapes as they grow from an ellipse, as in the paper's Figure 6.

    Parameters
    ----------
    shapes : Shapes
        The shapes to draw, one per row.
    run_with : callable
        Takes a number of formlets, and returns the run of `shapes` encoded with that many.
    counts : list of int
        The numbers of formlets, one per column.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> ducks = formlets.read(formlets.sample())[["duck"]]
    >>> len(formlets.figures.growth_figure(ducks, lambda k: formlets.encode(ducks, k=k), [0, 4]).axes)
    2
    """
    figure, axes = create_subplots(len(shapes), len(counts), 1.55, 1.45, sharex="row", sharey="row")
    for column, count in zip(axes.T, counts, strict=True):
        run = as_run(run_with(count))
        column[0].set_title(format_count(count, "formlet") if count else "ellipse", fontsize=10)
        fits = zip(column, shapes, decode_block(run, None, TOLERANCE), run["error"].values, strict=True)
        for ax, target, code, error in fits:
            _draw_fit(ax, target, code, f"error {error:.2g}")
    for ax, name in zip(axes[:, 0], shapes.names, strict=True):
        ax.set_ylabel(escape_text(name), fontsize=10)
    return figure


def _draw_fit(ax: Any, target: Shape, code: Shape, caption: str) -> None:
    draw_shape(ax, target, LIGHT_GREY, filled=True)
    draw_shape(ax, code, RED)
    ax.set_xlabel(caption, fontsize=8, color=DARK_GREY, labelpad=0)


def _find_done_rows(run: xarray.Dataset) -> np.ndarray:
    if not len(rows := np.flatnonzero(read_status(run) == DONE)):
        raise FormletsError("The run has no finished shape to draw.")
    return rows


def select_example_fits(run: xarray.Dataset, count: int) -> dict[str, list[tuple[Shape, xarray.Dataset]]]:
    """Return up to `count` each of the best, typical and worst fits, as (input shape, run row) pairs.

    The lists are disjoint, so a run of one or two shapes lacks some of them.
    """
    run = as_run(run)
    rows = _find_done_rows(run)
    order = rows[np.argsort(run["error"].values[rows], kind="stable")]
    count = min(count, max(len(order) // 3, 1))
    ranks = {
        "best": order[:count],
        "typical": order[(len(order) - count) // 2 :][:count],
        "worst": order[::-1][:count],
    }
    names = list(ranks) if len(order) > 2 else ["best", "worst"][: len(order)]
    selected = run.isel(outline=np.concatenate([ranks[name] for name in names])).compute()
    fits = [(target, selected.isel(outline=[row])) for row, target in enumerate(from_dataset(selected))]
    return {name: fits[index * count : (index + 1) * count] for index, name in enumerate(names)}


def fits_figure(run: xarray.Dataset, count: int = 5) -> Figure:
    """Draw the best, typical and worst fits over their targets.

    Parameters
    ----------
    run : xarray.Dataset
        A run, or any selection of its rows.
    count : int
        The maximum number of shapes in each of the three rows.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> run = formlets.encode(formlets.read(formlets.sample())[:3], k=4)
    >>> len(formlets.figures.fits_figure(run).axes)
    3
    """
    rows = select_example_fits(run, count)
    figure, axes = create_subplots(len(rows), len(rows["best"]), 1.9, 1.8)
    for row, (rank, fits) in zip(axes, rows.items(), strict=True):
        row[0].set_ylabel(rank)
        for ax, (target, part) in zip(row, fits, strict=True):
            caption = f"{escape_text(target.name[-24:])}, {part['error'].values[0]:.2g}"
            _draw_fit(ax, target, decode_block(part, None, TOLERANCE)[0], caption)
    return figure


def error_figure(run: xarray.Dataset, *, ax: Axes | None = None) -> Figure:
    """Draw the distribution of the error.

    Parameters
    ----------
    run : xarray.Dataset
        A run, or any selection of its rows.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> run = formlets.encode(formlets.read(formlets.sample())[:3], k=4)
    >>> formlets.figures.error_figure(run).axes[0].get_xlabel()
    'error'
    """
    figure, ax = ensure_axes(ax, 6.4, 2.6)
    run = as_run(run)
    errors = np.maximum(run["error"].values[_find_done_rows(run)], 1e-7)
    ax.hist(errors, np.geomspace(errors.min() / 1.2, errors.max() * 1.2, 41).tolist(), color=BLUE)
    ax.set(xscale="log", xlabel="error", ylabel="shapes")
    _set_plain_log_ticks(ax.xaxis, errors)
    ax.yaxis.get_major_locator().set_params(integer=True)
    return figure


def _set_plain_log_ticks(axis: Any, values: np.ndarray) -> None:
    """Format the ticks of a logarithmic axis as plain numbers, as in the text summaries."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if values.max() < 100 * values.min() else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def statistics_figure(stats: xarray.Dataset) -> Figure:
    """Draw formlet parameters by pursuit step, as in the paper's Figure 10, with the error and solidity.

    Parameters
    ----------
    stats : xarray.Dataset
        The result of `formlets.stats`. Up to eight groups get a line each.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> run = formlets.encode(formlets.read(formlets.sample())[:3], k=4)
    >>> len(formlets.figures.statistics_figure(formlets.stats(run)).axes)
    6
    """
    figure, axes = create_subplots(2, 3)
    for ax in axes.flat:
        ax.set_prop_cycle(color=PALETTE)
    is_grouped = "group" in stats.dims
    grouped_stats = stats if is_grouped else stats.expand_dims(group=["all"])
    lines = grouped_stats.sel(sign="all").isel(group=slice(len(PALETTE)))
    group_names = as_text(lines["group"].values)
    if is_grouped:
        parts = {name: lines.isel(group=index) for index, name in enumerate(group_names)}
    else:
        parts = {sign: stats.sel(sign=sign) for sign in ("expanding", "compressing")}
    axis_labels = {
        "scale": "mean scale σ",
        "gain": "mean gain |α|",
        "relative_gain": "mean |α| / σ",
        "error_history": "mean error",
    }
    steps = stats["formlet"]
    for ax, (name, axis_label) in zip(axes.flat, axis_labels.items(), strict=False):
        for part in parts.values() if is_grouped or name != "error_history" else [stats]:
            mean = part[f"{name}_mean"].values
            sem = part[f"{name}_sem"].values
            [line] = ax.plot(steps, mean)
            ax.fill_between(steps, mean - sem, mean + sem, color=line.get_color(), alpha=0.2, linewidth=0)
        ax.set(xlabel="formlet number", ylabel=axis_label, ylim=(0, None))
    group_count = grouped_stats.sizes["group"]
    note = f"first {len(PALETTE)} of {group_count:,} groups" if group_count > len(PALETTE) else None
    draw_legend(axes[0, 0], axes[0, 0].get_lines(), list(parts), note)
    locations = grouped_stats["location_histogram"].sum("group")
    axes[1, 1].pcolormesh(stats["x"], stats["y"], locations, cmap="Greys")
    axes[1, 1].set(aspect="equal", xlabel="formlet centres")
    for name in group_names:
        members = as_text(stats["shape_group"].values) == name if is_grouped else slice(None)
        axes[1, 2].hist(stats["solidity"].values[members], np.linspace(0, 1, 31), histtype="step")
    axes[1, 2].set(xlabel="solidity", ylabel="shapes")
    return figure


def sweep_figure(sweep: xarray.Dataset) -> Figure:
    """Draw heat maps of error and time, with the first varied option on the y axis, and the Pareto frontier.

    Parameters
    ----------
    sweep : xarray.Dataset
        A finished sweep.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import formlets
    >>> sweep = formlets.sweep(formlets.read(formlets.sample())[:2], vary={"k": [2, 4]})
    >>> formlets.figures.sweep_figure(sweep).axes[2].get_title()
    'frontier'
    """
    figure, [[error_ax, time_ax, frontier_ax]] = create_subplots(1, 3, 3.6, 3.2)
    cells = summarise_sweep(sweep)["cells"]
    row_option, *column_options = get_dict_attribute(sweep, "vary")
    keys = "error", "seconds", "frontier"
    error, time, is_on_frontier = (np.array([cell[key] for cell in cells]) for key in keys)
    milliseconds = 1000 * time
    for ax, values, name in ((error_ax, error, "mean error"), (time_ax, milliseconds, "ms for each shape")):
        figure.colorbar(ax.imshow(values.reshape(sweep.sizes[row_option], -1), aspect="auto"), ax=ax)
        ax.set(title=name, ylabel=row_option, xlabel=" × ".join(column_options), xticks=[])
        ax.set_yticks(range(sweep.sizes[row_option]), map(escape_text, sweep[row_option].values), fontsize=8)
        if len(column_options) == 1:
            names = sweep[column_options[0]].values
            ax.set_xticks(range(len(names)), map(escape_text, names), fontsize=8, rotation=90)
    frontier_ax.loglog(milliseconds, error, ".", color="#9ca3af")
    frontier = np.sort(milliseconds[is_on_frontier]), np.sort(error[is_on_frontier])[::-1]
    frontier_ax.plot(*frontier, "o-", color=RED, drawstyle="steps-post")
    frontier_ax.set(xlabel="ms for each shape", ylabel="mean error", title="frontier")
    _set_plain_log_ticks(frontier_ax.xaxis, time)
    _set_plain_log_ticks(frontier_ax.yaxis, error)
    return figure
