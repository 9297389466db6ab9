"""`formlets.synth`: random shapes, from formlets composed on a circle or matched to a population."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from formlets.alignment.warping.warps import apply_formlets
from formlets.core.docstrings import document_options
from formlets.core.errors import OptionError
from formlets.core.options import PLANNED_FORMLETS, SampleOptions, SynthesisOptions
from formlets.core.paths import Location
from formlets.core.shapes import Shape, Shapes
from formlets.core.summary import Summary
from formlets.engine.executor import Executor
from formlets.generative.statistics_matching import (
    TargetStatistics,
    compute_scale_factors,
    generate_matched_shapes,
)
from formlets.io.output import ShapeOutput
from formlets.io.read import label_input_errors, read_outlines
from formlets.kernels.codec.basis import BASES, TAU
from formlets.kernels.codec.decode import build_ring_in_frame
from formlets.kernels.codec.formlet import CENTER_X, CENTER_Y, COLUMNS, GAIN, SCALE
from formlets.kernels.codec.trace import trace_curves
from formlets.kernels.geometry.moments import compute_area_moments, compute_centroids_and_covariances
from formlets.kernels.geometry.rings import Rings
from formlets.kernels.geometry.simplicity_precheck import compute_roundness_if_simple
from formlets.kernels.geometry.thickness import are_thick

_BASIS = BASES["gabor"]
_POINT_COUNT = 64
_TOLERANCE = 2e-4
_RADIUS = 1 / 8
_THICKNESS_POINTS = 512
_MAX_DRAWS = 100
"""With `min_thickness`, the maximum number of shapes sampled per requested shape."""
_BLOCK_ROWS = 512
_MATCHED_BLOCK_ROWS = 128


@document_options
def synth(
    n: int,
    output: Location | None = None,
    *,
    like: Any = None,
    seed: int | None = None,
    k: int | None = None,
    min_scale: float | None = None,
    max_scale: float | None = None,
    gain: float | None = None,
    equal_area: bool = False,
    min_thickness: float | None = None,
    image_size: int | None = None,
    antialias: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> Shapes | Summary:
    """Generate random shapes without self-intersections, about the size of the unit circle.

    Parameters
    ----------
    {output}
    seed : int, optional
        Random seed. The same seed and options give the same shapes.
    {SynthesisOptions, OutputOptions, progress}

    Returns
    -------
    Shapes or dict
        The shapes or, with `output`, their summary.

    Examples
    --------
    >>> import formlets
    >>> [round(polygon.area, 2) for polygon in formlets.synth(3, equal_area=True).polygons()]
    [3.14, 3.14, 3.14]
    """
    kwargs = SynthesisOptions.collect(k, min_scale, max_scale, gain, equal_area, min_thickness, n)
    options = SynthesisOptions(**kwargs)
    destination = ShapeOutput(
        output, image_size, overwrite, progress, antialias=antialias, has_shared_scale=options.equal_area
    )
    n = options.n
    rng = np.random.default_rng(SampleOptions(seed=seed).seed)
    blocks: Iterator[Shapes]
    if like is None:
        sizes = (min(_BLOCK_ROWS, n - start) for start in range(0, n, _BLOCK_ROWS))
        blocks = (_generate_random_shapes(size, options, rng) for size in sizes)
    elif (min_scale, max_scale, gain) != (None, None, None):
        raise OptionError("`like` determines the scales and gains. Omit `min_scale`, `max_scale` and `gain`.")
    else:
        with label_input_errors("like"):
            population = read_outlines(like, {}, output)
        blocks = _iter_matched_blocks(n, population, options, rng)
    return destination.collect_or_write(_assign_sequential_names(blocks), n, is_derived=like is not None)


def _generate_random_shapes(count: int, options: SynthesisOptions, rng: np.random.Generator) -> Shapes:
    """Return simple outlines about the size of the unit circle, rejecting those below `min_thickness`."""
    if not options.min_thickness:
        return _trace_shapes(_sample_codes(count, options, rng), options.equal_area)
    accepted: list[Shapes] = []
    for _ in range(_MAX_DRAWS):
        shapes = _trace_shapes(_sample_codes(max(count, 16), options, rng), options.equal_area)
        shapes = shapes[shapes.usable]
        z = shapes.rings.resample(_THICKNESS_POINTS) @ [1, 1j]
        accepted.append(shapes[are_thick(z, np.full(len(z), options.min_thickness))])
        if sum(map(len, accepted)) >= count:
            return Shapes.concat(accepted)[:count]
    raise OptionError(
        f"Under 1 in {_MAX_DRAWS} shapes are as thick as `min_thickness`. Lower it, `gain` or `k`."
    )


def _sample_codes(count: int, options: SynthesisOptions, rng: np.random.Generator) -> np.ndarray:
    """Return codes of formlets in descending scale, each centred near a random point of the current curve."""
    size = (count, PLANNED_FORMLETS if options.k is None else options.k)
    codes = np.zeros((count, 1 + size[1], COLUMNS))
    codes[:, 0] = (0, 0, _RADIUS, 0, 0, _RADIUS)
    formlets = codes[:, 1:]
    limits = np.log([options.min_scale, options.max_scale])
    formlets[..., SCALE] = _RADIUS * np.exp(-np.sort(-rng.uniform(limits[0], limits[1], size)))
    depths = formlets[..., SCALE] * rng.uniform(-0.25, 0.25, size)
    magnitudes = options.gain * rng.uniform(0.5, 1, size)
    formlets[..., GAIN] = magnitudes * rng.choice([_BASIS.low, _BASIS.high], size)

    rows = np.arange(count)
    z = np.tile(_RADIUS * np.exp(1j * TAU * np.arange(_POINT_COUNT) / _POINT_COUNT), (count, 1))
    for formlet, depth in zip(formlets.swapaxes(0, 1), depths.T, strict=True):
        edges = np.roll(z, -1, axis=1) - z
        arcs = np.cumsum(np.abs(edges), axis=1)
        edge_indices = (arcs < rng.random((count, 1)) * arcs[:, -1:]).sum(axis=1)
        edge = edges[rows, edge_indices]
        centres = z[rows, edge_indices] + edge / 2 + 1j * depth * np.exp(1j * np.angle(edge))
        formlet[:, CENTER_X] = centres.real
        formlet[:, CENTER_Y] = centres.imag
        z = apply_formlets(_BASIS, formlet, z)[0]
    return codes


def _compute_moments(rings: Rings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the area, centroid and covariance of each ring."""
    first_points = rings.xy[rings.offsets[:-1]]
    sums = compute_area_moments(rings.translate(-first_points))
    with np.errstate(all="ignore"):
        centres, covariances = compute_centroids_and_covariances(sums)
    centres = centres + first_points
    # The edges of a very thin shape may cross, which invalidates area moments. Use the vertices instead.
    for i in np.flatnonzero(~(compute_roundness_if_simple(rings) > 1e-6)).tolist():
        centres[i] = rings[i].mean(axis=0)
        covariances[i] = np.cov(rings[i].T)
    return sums[:, 0, 0], centres, covariances


def _trace_shapes(codes: np.ndarray, equal_area: bool) -> Shapes:
    """Return the shapes of `codes`, centred and normalised in size for use as stimuli."""
    try:
        t, curves = trace_curves(_BASIS, codes, _TOLERANCE)
        areas, centres, covariances = _compute_moments(curves)
        maps = np.eye(2) * compute_scale_factors(areas, covariances, equal_area)[:, None, None]
        frames = np.concatenate([maps, -maps @ centres[..., None]], axis=2)
        code_traces = zip(codes, frames, np.split(t, curves.offsets[1:-1]), curves, strict=True)
        rings = [build_ring_in_frame(_BASIS, *traced) for traced in code_traces]
        return Shapes.build(Rings.from_arrays(rings))
    except ValueError:
        if len(codes) == 1:
            message = "is too intricate to draw. Use fewer formlets or a lower gain."
            return Shapes.of([Shape("", [], message=message)])
    return Shapes.concat(_trace_shapes(code[None], equal_area) for code in codes)


def _iter_matched_blocks(
    count: int, population: Shapes, options: SynthesisOptions, rng: np.random.Generator
) -> Iterator[Shapes]:
    targets = TargetStatistics.from_population(population).sample(count, rng)
    blocks = [targets[start : start + _MATCHED_BLOCK_ROWS] for start in range(0, count, _MATCHED_BLOCK_ROWS)]
    return Executor().map(generate_matched_shapes, blocks, [options] * len(blocks), rng.spawn(len(blocks)))


def _assign_sequential_names(blocks: Iterator[Shapes]) -> Iterator[Shapes]:
    start = 0
    for block in blocks:
        names = np.arange(start, start + len(block)).astype(str)
        yield block.with_columns(name=names, id=names)
        start += len(block)
