"""The first two steps of a shape model as public functions: correspondence and alignment.

Each takes the result of the previous step, as do those of `model.steps`. A step that receives Dask arrays
returns Dask arrays, but computes population-level values such as the mean eagerly. Otherwise its result is in
memory.
"""

from dataclasses import replace
from typing import Any

import dask
import xarray

from formlets.alignment.correspondence import (
    align_correspondence,
    build_aligned_shapes,
    get_template,
    learn_correspondence,
)
from formlets.alignment.population import open_population, warn_of_mirror_images
from formlets.core.dataset import as_table, iter_row_blocks
from formlets.core.docstrings import document_options
from formlets.core.errors import OptionError
from formlets.core.option_types import split_options
from formlets.core.options import ComputeOptions, MatchOptions, ModelOptions, ReadOptions
from formlets.core.paths import Location
from formlets.core.summary import warn_of_unusable
from formlets.engine.chunks import MAX_CHUNK_ROWS, rechunk_rows
from formlets.engine.executor import Executor
from formlets.io.output import ShapeOutput
from formlets.io.output_checks import check_output_against_dataset
from formlets.io.population import select_model_population
from formlets.io.reading.input import is_dataset


@document_options
def correspond(
    data: Any,
    *,
    landmarks: bool = False,
    points: int = MatchOptions.points,
    match: str = MatchOptions.match,
    orientation: str = MatchOptions.orientation,
    anchors: Any = None,
    slide: bool = False,
    sliders: Any = None,
    slide_by: str = MatchOptions.slide_by,
    curve_points: int | None = None,
    impute_missing: bool = False,
    align: str = MatchOptions.align,
    reflect: bool = False,
    keep_cut: bool = False,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> xarray.Dataset:
    """Establish point correspondence across shapes.

    Outlines are matched part to part. Landmarks keep their points; semilandmarks slide along their curves.

    Parameters
    ----------
    {data, MatchOptions, AnchorOptions, client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    xarray.Dataset
        The table of shapes along `shape`, with `points` in the input's coordinates, and the `reference` that
        they were matched to. The points of an unusable shape are NaN.

    Examples
    --------
    >>> import formlets
    >>> formlets.correspond(formlets.sample("animals"), points=64)["points"].shape
    (99, 64, 2)
    """
    model_options = ModelOptions(
        *(landmarks, points, match, orientation, slide, sliders, slide_by, curve_points),
        *(impute_missing, align, reflect, keep_cut),
    )
    return _match_input(data, model_options, options | {"anchors": anchors}, client, progress)


@document_options
def align(
    data: Any,
    output: Location | None = None,
    *,
    landmarks: bool | None = None,
    points: int | None = None,
    match: str | None = None,
    orientation: str | None = None,
    anchors: Any = None,
    slide: bool | None = None,
    sliders: Any = None,
    slide_by: str | None = None,
    curve_points: int | None = None,
    impute_missing: bool | None = None,
    align: str | None = None,
    reflect: bool | None = None,
    tangent: bool = False,
    keep_cut: bool | None = None,
    image_size: int | None = None,
    overwrite: bool = False,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> xarray.Dataset:
    """Superimpose shapes by generalised Procrustes alignment.

    Parameters
    ----------
    data : xarray.Dataset, or any input
        The result of `correspond`, whose options and reference then apply. Other inputs are matched first.
    output : path, optional
        A file, directory or store to write the aligned points to, whose suffix selects the format.
    {ModelOptions, AnchorOptions, OutputOptions, client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    xarray.Dataset
        The table of shapes along `shape`, with the `aligned` points, the `mean`, each shape's Riemannian
        `distance` from it, and its pose as coordinates. `fits_mirrored` marks the shapes whose mirror images
        would clearly fit better.

    Examples
    --------
    >>> import formlets
    >>> triangles = [[(0, 0), (4, 0), (0, 3)], [(1, 1), (1, 9), (-5, 1)]]
    >>> float(formlets.align(triangles, landmarks=True)["distance"].max()) < 1e-6
    True
    """
    match_kwargs = MatchOptions.collect(
        *(landmarks, points, match, orientation, slide, sliders, slide_by, curve_points),
        *(impute_missing, align, reflect, keep_cut),
    )
    destination = ShapeOutput(output, image_size, overwrite)
    if is_dataset(data) and "points" in data.variables:
        check_output_against_dataset(output, data)
        result = _align_matched(data, match_kwargs | {"anchors": anchors}, tangent, options, client, progress)
    else:
        model_options = ModelOptions(tangent=tangent, **match_kwargs)
        options = options | {"anchors": anchors}
        if landmarks is False and not model_options.landmarks:
            options["kind"] = options.get("kind") or "outlines"
        result = _match_input(data, model_options, options, client, progress, output, should_align=True)
    if output is not None:
        with Executor(ComputeOptions(options.get("workers")), show_progress=progress) as executor:
            destination.write(executor, map(build_aligned_shapes, iter_row_blocks(result)))
    return result


def compute_unless_lazy[Result: (xarray.Dataset, xarray.DataArray)](
    executor: Executor, step_input: Any, result: Result, description: str, seconds_per_shape: float = 0
) -> Result:
    """Return `result` loaded into memory, or unchanged if `step_input` is a Dask collection."""
    if dask.is_dask_collection(step_input):
        return result
    [computed] = executor.compute(description, seconds_per_shape * result.sizes["shape"], result)
    return computed.load()


def _match_input(
    data: Any,
    model_options: ModelOptions,
    options: dict[str, Any],
    client: Any,
    progress: bool,
    output: Location | None = None,
    should_align: bool = False,
) -> xarray.Dataset:
    with open_population(data, model_options, options, client, progress, output) as population:
        executor = population.executor
        table = select_model_population(population.read(), model_options.keep_cut)
        has_roles = population.source.has_explicit_roles
        template, result = learn_correspondence(executor, table, population.model_options, has_roles)
        if dask.is_dask_collection(data) and not result["points"].chunks:
            [points] = rechunk_rows([result.variables["points"]], MAX_CHUNK_ROWS, force=True)
            result = result.assign(points=points)
        if should_align:
            result = align_correspondence(result, template)
        step_input = data if output is None else None
        result = compute_unless_lazy(executor, step_input, result, "Aligning", template.seconds_per_shape)
        return warn_of_mirror_images(warn_of_unusable(result))


def _align_matched(
    data: xarray.Dataset,
    match_kwargs: dict[str, Any],
    tangent: bool,
    options: dict[str, Any],
    client: Any,
    progress: bool,
) -> xarray.Dataset:
    read_options, compute_options = split_options(options, ReadOptions, ComputeOptions)
    correspondence = as_table(data, "shape")
    template = get_template(correspondence)
    changed_options = [
        name
        for name, value in match_kwargs.items()
        if value is not None and (name in ("anchors", "sliders") or value != getattr(template.options, name))
    ]
    if unsupported_options := [*changed_options, *read_options.specified]:
        raise OptionError(
            f"These shapes are matched already, so pass `{unsupported_options[0]}` to correspond instead."
        )
    template = replace(template, options=replace(template.options, tangent=tangent))
    result = align_correspondence(correspondence, template)
    with Executor(compute_options, client, progress) as executor:
        return compute_unless_lazy(executor, data, result, "Aligning")
