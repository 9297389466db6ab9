"""Complete partially occluded outlines, and assemble outlines from fragments."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from formlets.coding.pursuit.methods import get_method
from formlets.core import kinds
from formlets.core.counter import ShapeCounter
from formlets.core.docstrings import document_options
from formlets.core.errors import BLANK_MESSAGE, FormletsError, OptionError, warn_user
from formlets.core.option_types import split_options
from formlets.core.options import (
    CodingOptions,
    CompletionOptions,
    ComputeOptions,
    EncodeComputeOptions,
    GapReadOptions,
    OccludedReadOptions,
    ReadOptions,
)
from formlets.core.paths import Location
from formlets.core.shapes import CURVE, Shapes
from formlets.core.summary import Summary
from formlets.engine.executor import Executor
from formlets.generative.assembly import group_table
from formlets.generative.completion import Completion
from formlets.generative.occlusion import Occlusion
from formlets.generative.prior import Prior
from formlets.io.output import ShapeOutput
from formlets.io.output_checks import require_distinct_outputs
from formlets.io.read import label_input_errors, read_outlines
from formlets.io.reading.discovery import find_sources
from formlets.io.reading.file_pairing import ImagePairing, require_same_size
from formlets.io.reading.input import Input, as_paths, is_dataset
from formlets.io.reading.staging import stream_input

if TYPE_CHECKING:
    import pandas
    import xarray

NOTHING_COMPLETED = (
    "Nothing was completed: no usable outline has a gap, or touches the image border or an `occluder`."
)


@document_options
def fill_gaps(
    data: Any,
    *,
    occluder: Any = None,
    prior: Any = None,
    samples: int = CompletionOptions.samples,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> Shapes:
    """Estimate the missing segments of outlines. This is the first step of `complete`.

    Parameters
    ----------
    data : path, array, geometry, table, Shapes or xarray.Dataset
        Outlines with NaN for hidden points, open curves, or masks that an occluder or the border cuts.
    {CompletionOptions, client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    Shapes
        Closed outlines, whose mask `guessed` marks the estimated points.

    Examples
    --------
    >>> import formlets, numpy
    >>> angles = numpy.linspace(0, 1.5 * numpy.pi, 50)
    >>> [shape] = formlets.fill_gaps([numpy.c_[numpy.cos(angles), numpy.sin(angles)]])
    >>> int((~shape.guessed[0]).sum())
    50
    """
    read_options, compute_options = split_options(options, _get_read_options_type(occluder), ComputeOptions)
    completion = _build_completion(data, occluder, prior, samples, False, read_options, None)
    counter = ShapeCounter()
    with Executor(compute_options, client, progress) as executor:
        source = Input(data, read_options, [completion])
        shapes = Shapes.concat(counter.count_blocks(stream_input(executor, source))).with_typed_labels()
    (counter.summarise() | source.unmatched).warn()
    if not shapes.has_flag("completed").any():
        warn_user(NOTHING_COMPLETED)
    return shapes


@document_options
def complete(
    data: Any,
    store: Location | None = None,
    *,
    occluder: Any = None,
    prior: Any = None,
    samples: int = CompletionOptions.samples,
    method: str | None = None,
    basis: str | None = None,
    k: int | None = None,
    max_error: float | None = None,
    frame: str | None = None,
    grid: int | None = None,
    scales: int | None = None,
    descents: int | None = None,
    xtol: float | None = None,
    ftol: float | None = None,
    device: str | None = None,
    overwrite: bool = False,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> "xarray.Dataset":
    """Estimate the missing segments of outlines as `fill_gaps` does, and encode the completed outlines.

    The methods "descent" and "dictionary" skip the estimation, and run pursuit on the visible points only.

    Parameters
    ----------
    data : path, array, geometry, table, Shapes or xarray.Dataset
        Outlines with NaN for hidden points, open curves, or masks that an occluder or the border cuts.
    store : path or URL, optional
        A Zarr store to write or to resume.
    {CompletionOptions, CodingOptions, OutputOptions, client, progress}
    {**ReadOptions, EncodeComputeOptions}

    Returns
    -------
    xarray.Dataset
        A run, whose input is the completed outlines.

    Examples
    --------
    >>> import formlets, numpy
    >>> angles = numpy.linspace(0, 1.5 * numpy.pi, 50)
    >>> run = formlets.complete([numpy.c_[numpy.cos(angles), numpy.sin(angles)]], k=8)
    >>> round(formlets.decode(run)[0].area)
    3
    """
    from formlets.coding.encoding import encode_input

    settings_kwargs = CodingOptions.collect(
        method, basis, k, max_error, frame, grid, scales, descents, xtol, ftol, device
    )
    settings = CodingOptions(**settings_kwargs)
    read_options, compute_options = split_options(
        options, _get_read_options_type(occluder), EncodeComputeOptions, explicit=CodingOptions
    )
    placeholders = not get_method(settings).rematch
    completion = _build_completion(data, occluder, prior, samples, placeholders, read_options, store)
    with Executor(compute_options, client, progress) as executor:
        run = encode_input(executor, data, read_options, [completion], store, settings, overwrite)
    if not any("completed" in flags for flags in run["flags"].values):
        warn_user(NOTHING_COMPLETED)
    return run


class Assembly(NamedTuple):
    """The result of `assemble`.

    Attributes
    ----------
    shapes : Shapes
        The completed outlines. The label `curves` names the curves of each, in order.
    curves : pandas.DataFrame
        For each curve its `outline`, which is empty for clutter, its `order` there, and whether it is
        `reversed`.
    """

    shapes: Shapes
    curves: "pandas.DataFrame"


@document_options
def assemble(
    data: Any,
    output: Location | None = None,
    *,
    prior: Any = None,
    table: Location | None = None,
    image_size: int | None = None,
    overwrite: bool = False,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> Assembly | Summary:
    """Group and order open curves into outlines, and complete each outline.

    Parameters
    ----------
    data : path, array, geometry, table, Shapes or xarray.Dataset
        Open curves from several objects, with clutter. Each file or image is processed separately.
    {output, CompletionOptions, AssembleOptions, OutputOptions, client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    Assembly or dict
        The completed `shapes` and a data frame of the `curves`; or, with `output`, the shapes' summary.

    Examples
    --------
    >>> import formlets, numpy
    >>> angles = numpy.linspace(0, 2.6, 30)
    >>> arc = numpy.c_[numpy.cos(angles), numpy.sin(angles)]
    >>> shapes, curves = formlets.assemble({"upper": arc, "lower": -arc, "stray": arc / 9 + 7})
    >>> curves["outline"].tolist()
    ['outline1', 'outline1', '']
    """
    from formlets.io.result_tables import check_table_output, collect_or_write_rows

    read_options, compute_options = split_options(options, GapReadOptions, ComputeOptions)
    destination = ShapeOutput(output, image_size, overwrite)
    check_table_output(table)
    require_distinct_outputs("`table` and `output`", table, output)
    shape_prior = _build_prior(prior, read_options, output, table)
    with Executor(compute_options, client, progress) as executor:
        source = Input(data, read_options)
        source.check_output_path(output)
        source.check_output_path(table)
        shapes = Shapes.concat(stream_input(executor, source)).with_typed_labels()
    grouping = group_table(shapes if source.has_explicit_roles else shapes.with_roles(CURVE), shape_prior)
    assignments = [(grouping.curves, grouping.assignments)]
    if table is not None:
        collect_or_write_rows(assignments, table)
    if output is not None and not len(grouping.outlines):
        raise FormletsError("No subset of the curves forms a closed outline.")
    completed = Completion(shape_prior)(grouping.outlines)
    result = destination.collect_or_write([completed], len(completed))
    if not isinstance(result, Shapes):
        return result
    frame: Any = collect_or_write_rows(assignments, None)
    return Assembly(result, frame.set_index("name"))


def _get_read_options_type(occluder: Any) -> type[ReadOptions]:
    """Return the `ReadOptions` subclass with the defaults for outlines with gaps, or for occluded ones."""
    return GapReadOptions if occluder is None else OccludedReadOptions


def _build_completion(
    data: Any,
    occluder: Any,
    prior: Any,
    samples: int,
    placeholders: bool,
    read_options: ReadOptions,
    output: Location | None,
) -> Completion:
    samples = CompletionOptions(samples=samples).samples
    if samples and prior is None:
        raise OptionError("`samples` needs `prior`.")
    if placeholders and prior is not None:
        raise OptionError("`prior` needs the method fast, refined or best.")
    occlusion = None if occluder is None else _build_occlusion(occluder, data, read_options, output)
    return Completion(_build_prior(prior, read_options, output), samples, placeholders, occlusion)


def _build_prior(prior: Any, read_options: ReadOptions, *outputs: Location | None) -> Prior | None:
    """Return a `Prior` built from shapes or from a model's training shapes, or None if `prior` is None."""
    if prior is None:
        return None
    if not _is_model(prior):
        options = {"y_axis": read_options.y_axis, "encoding": read_options.encoding}
        with label_input_errors("prior"):
            return Prior(read_outlines(prior, options, *outputs))
    from formlets.model.fitted_model import load_model
    from formlets.model.reconstruction import build_example_outlines

    return Prior(build_example_outlines(load_model(prior, *outputs)))


def _is_model(data: Any) -> bool:
    from formlets.storage.store import Store

    if paths := as_paths(data):
        [source, *others] = find_sources(paths).sources
        return not others and source.is_store and Store.from_path(source.path).kind == kinds.MODEL.name
    is_model_dataset = is_dataset(data) and kinds.get_kind(data.attrs) is kinds.MODEL
    return is_model_dataset or hasattr(data, "inverse_transform")


def _is_image_array(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.ndim == 2 and data.shape[1] != 2


def _build_occlusion(
    occluder: Any, data: Any, read_options: ReadOptions, output: Location | None
) -> Occlusion | None:
    """Return the `Occlusion` for `occluder`, or None if it is an all-zero array."""
    if isinstance(occluder, str) and occluder.lower() in ("neighbours", "neighbors"):
        return Occlusion()
    options = ReadOptions(encoding=read_options.encoding, min_area=0)
    if _is_image_array(occluder):
        if _is_image_array(data):
            require_same_size("occluder", "The mask", data.shape[::-1], occluder.shape[::-1])
        options = ReadOptions(mask="binary", foreground="light", min_area=0)
        occluder = occluder != 0
        if not occluder.any():
            return None
    elif isinstance(occluder, Shapes) or is_dataset(occluder):
        options = ReadOptions()
    with label_input_errors("occluder"), Executor(ComputeOptions(workers=1)) as executor:
        source = Input(occluder, options)
        source.check_output_path(output)
        shapes = Shapes.concat(stream_input(executor, source))
    # A blank mask is valid: nothing in its image is occluded.
    for shape in shapes[~shapes.usable]:
        if BLANK_MESSAGE not in shape.message:
            raise FormletsError(f"The `occluder` {shape.name!r} {shape.message}")
    sources = [source.location for source in find_sources(as_paths(data), read_options.labels).sources]
    return Occlusion(ImagePairing("occluder", shapes, sources, share_one_file=True))
