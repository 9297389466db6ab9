"""Register and morph two outlines by warps that cannot fold, and express a code as such a warp."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from formlets.alignment.pairwise import (
    Pairing,
    build_arcs,
    compute_vertex_positions,
    pair_outlines,
    refine_pairing,
)
from formlets.alignment.profile_sets import make_uniform_positions
from formlets.alignment.warping.fitting import WarpFitter, sample_interior
from formlets.alignment.warping.warps import FormletChain, Warp
from formlets.coding.pursuit.batch import strip_padding
from formlets.core.counter import ShapeCounter
from formlets.core.docstrings import document_options
from formlets.core.errors import FormletsError, OptionError
from formlets.core.option_types import check_number, split_options
from formlets.core.options import MorphOptions, OutputOptions, ReadOptions
from formlets.core.paths import Location
from formlets.core.shapes import Shape, Shapes
from formlets.core.summary import Summary
from formlets.io.output import ShapeOutput
from formlets.io.read import read_outlines
from formlets.kernels.geometry.rings import Rings, as_xy, compute_signed_area
from formlets.kernels.geometry.self_intersections import remove_self_intersections

if TYPE_CHECKING:
    import xarray

_ANIMATION_SIDE = 400
_POINT_COUNT = 512
_SHIFTS_PER_ROUND = (200, 100, 50, 25)
"""Shift limits, tried in order until the warp has no excessive stretch."""
_MAX_STRETCH_RATIO = 80
_PROBE_COUNT = 4096
_TANGENTIAL_WEIGHTS = (0.2, 0.05, 0.05, 0.05, 0.05)
"""For each round, the weight of the tangential error relative to the normal error."""
_SPLINE_DECAY = 0.3
_MIN_STAGES = 24
_MAX_SHIFTS = 128


@document_options
def morph(
    a: Any,
    b: Any,
    output: Location | None = None,
    *,
    frames: int = MorphOptions.frames,
    image_size: int | None = None,
    overwrite: bool = False,
    progress: bool = False,
    **options: Any,
) -> Shapes | Summary:
    """Interpolate between two main outlines. Each frame is a warp of the previous one.

    Parameters
    ----------
    a, b : any input
        One shape each. "FILE::NAME" selects one shape from a file.
    output : path, optional
        A file, directory or store to write, whose suffix selects the format. A .gif is an animation.
    {MorphOptions, OutputOptions, progress}
    {**ReadOptions}

    Returns
    -------
    Shapes or dict
        The shapes or, with `output`, their summary.

    Examples
    --------
    >>> import formlets, shapely
    >>> formlets.morph(shapely.box(0, 0, 2, 1), shapely.Point(0, 0).buffer(1), frames=3).names
    ['frame000', 'frame001', 'frame002']
    """
    split_options(options, ReadOptions)
    frames = MorphOptions(frames).frames
    is_animation = str(output).lower().endswith(".gif")
    animation_side = OutputOptions(image_size).image_size or _ANIMATION_SIDE
    destination = None if is_animation else ShapeOutput(output, image_size, overwrite, progress)
    start, end = (_read_single_shape(data, options, output) for data in (a, b))
    y_up_rings = interpolate_outlines(_orient_main_ring(start), _orient_main_ring(end), frames)
    rings = Rings.from_arrays([ring * (1, -1) if end.y_down else ring for ring in y_up_rings])
    names = [f"frame{number:03}" for number in range(frames)]
    shapes = Shapes.build(rings, name=names, id=names, y_down=end.y_down)
    if destination:
        return destination.collect_or_write([shapes], frames)
    from formlets.io.formats.animation import write_animation

    write_animation(shapes, Path(str(output)).expanduser(), animation_side)
    counter = ShapeCounter()
    counter.add(shapes)
    return counter.summarise()


def register(a: Any, b: Any) -> Warp:
    """Find the warp of the plane that maps one main outline onto another, matching corresponding parts.

    It is an affine map and a chain of local shifts. It cannot fold, and changes area as evenly as possible.

    Parameters
    ----------
    a, b : any input
        One shape each. "FILE::NAME" selects one shape from a file.

    Returns
    -------
    Warp
        It maps points from the coordinates of `a` to those of `b`.

    Examples
    --------
    >>> import formlets, shapely
    >>> warp = formlets.register(shapely.box(0, 0, 2, 1), shapely.box(10, 0, 14, 2))
    >>> warp([1, 0.5]).round(1)
    array([12.,  1.])
    """
    start, end = (_read_single_shape(data, {}, None) for data in (a, b))
    warp = register_outlines(_orient_main_ring(start), _orient_main_ring(end))
    source_signs, target_signs = ([[1], [-1 if shape.y_down else 1]] for shape in (start, end))
    return Warp(warp.chain, warp.source * source_signs, warp.target * target_signs)


def warp_of(run: "xarray.Dataset | Location", row: int | str = 0) -> Warp:
    """Return the warp that maps a code's ellipse onto the shape's main outline.

    Parameters
    ----------
    run : xarray.Dataset or path
        A run, or the path of its store.
    row : int or str
        The shape's row index or name.

    Returns
    -------
    Warp

    Examples
    --------
    >>> import formlets, shapely
    >>> run = formlets.encode({"box": shapely.box(0, 0, 2, 1)}, k=4)
    >>> bool(formlets.warp_of(run, "box").area_change([1, 0.5]) > 0)
    True
    """
    # These load xarray and Zarr, which `morph` and `register` do not need.
    from formlets.coding.loading import load_run
    from formlets.coding.run_dataset import read_main_codes, read_outcomes
    from formlets.core.dataset import read_row_values

    run = load_run(run)
    if isinstance(row, str):
        rows = np.flatnonzero(read_row_values(run, "name") == row)
        if len(rows) != 1:
            raise OptionError(f"The run has {len(rows) or 'no'} shape{'s' * bool(len(rows))} named {row!r}.")
        row = int(rows[0])
    code = run.isel(outline=[check_number("row", row, int, -run.sizes["outline"], run.sizes["outline"] - 1)])
    [outcome] = read_outcomes(code)
    if outcome.message:
        raise FormletsError(f"{outcome.name!r} {outcome.message}")
    basis, codes = read_main_codes(code)
    frame = code["frame"].values[0]
    return Warp(FormletChain(basis, strip_padding(codes[0])), frame, frame)


def _read_single_shape(data: Any, options: dict[str, Any], output: Location | None) -> Shape:
    path, separator, name = str(data).rpartition("::") if isinstance(data, str | Path) else ("", "", "")
    shapes = read_outlines(path if separator else data, options, output)
    if name not in shapes.names if separator else len(shapes) > 1:
        raise FormletsError(
            f"A morph needs exactly one shape per input. Select one by name, as in FILE::{shapes.names[0]}."
        )
    return shapes[name if separator else 0]


def _orient_main_ring(shape: Shape) -> np.ndarray:
    """Return a shape's main outline as complex points, counter-clockwise with y up."""
    z = shape.rings[0] @ [1, -1j if shape.y_down else 1j]
    return z if compute_signed_area(z) > 0 else z[::-1]


def register_outlines(first: np.ndarray, second: np.ndarray) -> Warp:
    """Return the warp from one counter-clockwise complex ring onto another.

    The first round fits their elastic correspondence. Later rounds rematch the warped outline and penalise
    tangential error less, so that points can slide along the target.
    """
    pairing = pair_outlines(first, second)
    # Space the points by the mean arc length of both outlines, so that a part that grows has enough.
    to_source = Pairing((pairing.first + pairing.second) / 2, pairing.first)
    source_positions = to_source.map_to_second(to_source.first[0] + make_uniform_positions(_POINT_COUNT))
    positions = pairing.map_to_second(source_positions)
    source = build_arcs(first)
    fitter = WarpFitter(source.interpolate(source_positions)[0], _POINT_COUNT)

    # Overstretched regions are thin, so the probes fill both shapes and sample the first outline densely.
    inside_first, inside_second = (as_xy(sample_interior(ring, _PROBE_COUNT)) for ring in (first, second))
    on_outline = as_xy(source.interpolate(make_uniform_positions(2 * _PROBE_COUNT))[0])
    for shift_count in _SHIFTS_PER_ROUND:
        warp = _fit_in_rounds(fitter, second, positions, shift_count)
        probes = np.concatenate([inside_first, warp.inverse(inside_second), on_outline])
        if not _has_excessive_stretch(warp, probes):
            break
    return warp


def _has_excessive_stretch(warp: Warp, points: np.ndarray) -> bool:
    """Return whether some point stretches far more than the median, as when a warp must create a limb."""
    steps = 1e-7 * np.ptp(points, axis=0).max() * np.eye(2)
    stretches = np.linalg.norm(warp(points + steps[:, None]) - warp(points), axis=(0, 2))
    return bool(stretches.max() > _MAX_STRETCH_RATIO * np.median(stretches))


def _fit_in_rounds(fitter: WarpFitter, second: np.ndarray, positions: np.ndarray, shift_count: int) -> Warp:
    """Return the fitted warp. `positions` are the initial goals of its points on `second`, in turns."""
    target = build_arcs(second)
    builder = fitter.start_fit(target.interpolate(positions)[0])
    for round_index, tangential_weight in enumerate(_TANGENTIAL_WEIGHTS):
        if round_index:
            outline = builder.outline
            source_positions = compute_vertex_positions(outline)
            pairing = refine_pairing(outline, second, Pairing(source_positions, positions))
            positions = pairing.map_to_second(source_positions)
            builder.scale_spline_weight(_SPLINE_DECAY)
        behind, goals, ahead = (
            target.interpolate(positions + step / _POINT_COUNT)[0] for step in (-0.5, 0, 0.5)
        )
        builder.set_goals(goals, np.exp(1j * np.angle(ahead - behind)), tangential_weight)
        if builder.add_shifts(shift_count):
            break
    return builder.warp


def interpolate_outlines(first: np.ndarray, second: np.ndarray, frame_count: int) -> list[np.ndarray]:
    """Return simple rings at equal steps from one counter-clockwise complex ring to another.

    Corresponding points follow straight lines, apart from the change of pose. They are moved by invertible
    warps, so parts deform instead of intersecting.
    """
    if _compute_order_key(second) < _compute_order_key(first):
        return interpolate_outlines(second, first, frame_count)[::-1]
    pairing = pair_outlines(first, second)
    midpoints = (pairing.first + pairing.second) / 2
    sides = (Pairing(midpoints, pairing.first), Pairing(midpoints, pairing.second))
    # Each frame has the vertices of both end shapes, and `_POINT_COUNT` points to which the warps are fitted.
    corners = [
        side.reversed.map_to_second(compute_vertex_positions(ring))
        for side, ring in zip(sides, (first, second), strict=True)
    ]
    positions = np.concatenate([make_uniform_positions(_POINT_COUNT), *corners]) % 1
    start, end = (
        build_arcs(ring).interpolate(side.map_to_second(positions))[0]
        for side, ring in zip(sides, (first, second), strict=True)
    )

    centres = np.array([z[:_POINT_COUNT].mean() for z in (start, end)])
    sizes = np.array([z[:_POINT_COUNT].std() for z in (start, end)])
    start = (start - centres[0]) / sizes[0]
    end = (end - centres[1]) / sizes[1]
    angle = np.angle(np.vdot(start[:_POINT_COUNT], end[:_POINT_COUNT]))
    end = end * np.exp(-1j * angle)

    stages_per_frame = -(-_MIN_STAGES // (frame_count - 1))
    shapes = _warp_in_stages(start, end, stages_per_frame * (frame_count - 1))[::stages_per_frame]
    order = np.unique(positions.round(9), return_index=True)[1]
    rings = []
    for fraction, z in zip(np.linspace(0, 1, frame_count), shapes, strict=True):
        # Distribute the last warp's residual over all frames.
        z = z + fraction * (end - shapes[-1])
        weights = [1 - fraction, fraction]
        rings.append(as_xy(weights @ centres + weights @ sizes * np.exp(1j * fraction * angle) * z[order]))
    return [as_xy(first), *map(remove_self_intersections, rings[1:-1]), as_xy(second)]


def _compute_order_key(ring: np.ndarray) -> tuple[float, ...]:
    """Return a sort key that makes the result independent of the order of the two rings."""
    length = np.abs(ring - np.roll(ring, 1)).sum()
    return length, ring.real.mean(), ring.imag.mean(), ring.real.max(), ring.imag.max()


def _warp_in_stages(start: np.ndarray, end: np.ndarray, stage_count: int) -> list[np.ndarray]:
    shapes = [start]
    for fraction in np.linspace(0, 1, stage_count + 1)[1:]:
        target = (start + fraction * (end - start))[:_POINT_COUNT]
        warp = WarpFitter(shapes[-1][:_POINT_COUNT]).fit(target, _MAX_SHIFTS)
        shapes.append(warp(as_xy(shapes[-1])) @ [1, 1j])
    return shapes
