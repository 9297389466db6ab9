"""Encode shapes, open and decode runs, and sweep settings."""

import itertools
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from typing import Any

import shapely
import xarray

from formlets.coding.appending import append_to_run, make_append_builder
from formlets.coding.decoding import decode_blocks, stack_main_outlines
from formlets.coding.encode_stage import encode_in_memory
from formlets.coding.loading import load_run, select_shapes
from formlets.coding.pursuit.methods import resolve_settings
from formlets.coding.ring_table import build_ring_dataset
from formlets.coding.run_builder import RunBuilder
from formlets.coding.run_dataset import make_run, require_finished
from formlets.coding.sweep import SweepBuilder, find_cell
from formlets.core.dataset_summary import summarise_dataset
from formlets.core.docstrings import document_options
from formlets.core.errors import OptionError
from formlets.core.option_types import split_options
from formlets.core.options import TOLERANCE, CodingOptions, DecodeOptions, EncodeComputeOptions, ReadOptions
from formlets.core.paths import Location
from formlets.core.shapes import Shapes
from formlets.core.summary import Summary
from formlets.engine.executor import Executor
from formlets.io.output import ShapeOutput, resolve_store_path
from formlets.io.reading.cleaning import keep_outlines
from formlets.io.reading.input import Input
from formlets.io.reading.pipeline import Step
from formlets.io.reading.staging import stream_input
from formlets.io.store_builder import build_header, build_store
from formlets.storage.opening import open_dataset
from formlets.storage.path import StorePath
from formlets.storage.store import Store
from formlets.storage.writer import find_existing_store


@document_options
def encode(
    data: Any,
    store: Location | None = None,
    *,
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
    append: bool = False,
    overwrite: bool = False,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> xarray.Dataset:
    """Encode each shape as an ellipse and a chain of formlets.

    Parameters
    ----------
    {data}
    store : path or URL, optional
        A Zarr store to write. If it holds an unfinished run of the same input and settings, that run is
        resumed. Without a store, everything is held in memory.
    {CodingOptions, EncodeOptions, OutputOptions, client, progress}
    {**ReadOptions, EncodeComputeOptions}

    Returns
    -------
    xarray.Dataset
        A run, with a row for each shape along `outline`, indexed by `name`. A shape that failed has the
        `status` 2 and a `message`, and a warning is issued.

    Examples
    --------
    >>> import formlets
    >>> run = formlets.encode(formlets.sample("animals"), where="name in ('duck', 'swan')", k=16)
    >>> run["scale"].shape
    (2, 16)
    >>> float(run["error"].sel(name="duck")) < 0.005
    True
    """
    settings_kwargs = CodingOptions.collect(
        method, basis, k, max_error, frame, grid, scales, descents, xtol, ftol, device
    )
    read_options, compute_options = split_options(
        options, ReadOptions, EncodeComputeOptions, explicit=CodingOptions
    )
    if append and store is None:
        raise OptionError("`append=True` needs a store to append to.")
    previous_run = find_existing_store(resolve_store_path(store)) if append and store is not None else None
    with Executor(compute_options, client, progress) as executor:
        if store is None or previous_run is None or not previous_run.has_rows:
            settings = CodingOptions(**settings_kwargs)
            return encode_input(executor, data, read_options, [], store, settings, overwrite)
        builder = make_append_builder(previous_run, settings_kwargs)
        append_to_run(executor, data, read_options, resolve_store_path(store), builder, overwrite)
    return _warn_of_run_failures(open(store))


def encode_input(
    executor: Executor,
    data: Any,
    read_options: ReadOptions,
    steps: Sequence[Step],
    store: Location | None,
    settings: CodingOptions,
    overwrite: bool,
) -> xarray.Dataset:
    """Read `data`, apply `steps`, and return the run, encoded in memory or into `store`."""
    settings = resolve_settings(settings)
    builder = RunBuilder(settings)
    path = None if store is None else resolve_store_path(store)
    source = Input(data, read_options, [*steps, keep_outlines])
    source.check_output_path(store)
    if path is not None:
        build_store(executor, source, path, builder, overwrite)
        return _warn_of_run_failures(open_dataset(Store.from_path(path)))
    executor.connect([settings])
    executor.check_workers(source.sample_paths())
    shapes = Shapes.concat(stream_input(executor, source))
    attributes = build_header(source, builder) | source.unmatched | {"left_out": dict(shapes.left_out)}
    return _warn_of_run_failures(make_run(shapes, encode_in_memory(executor, shapes, settings), attributes))


def _warn_of_run_failures(result: xarray.Dataset) -> xarray.Dataset:
    summarise_dataset(result).warn()
    return result


@document_options
def sweep(
    data: Any,
    store: Location | None = None,
    *,
    vary: Mapping[Any, Iterable[Any]],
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
) -> xarray.Dataset:
    """Encode with every combination of some options' values, as one resumable job.

    Parameters
    ----------
    {data}
    store : path or URL, optional
        A Zarr store to write or to resume. Without one, the codes are discarded.
    vary : dict
        The values of each option, as in ``{"xtol": [0.1, 0.001]}``. Options that change together share a key,
        as in ``{"grid:scales": [(51, 13), (19, 5)]}``.
    {CodingOptions, OutputOptions, client, progress}
    {**ReadOptions, EncodeComputeOptions}

    Returns
    -------
    xarray.Dataset
        The table of shapes, with `error` and `seconds` over `outline` and a dimension for each key of `vary`.

    Examples
    --------
    >>> import formlets
    >>> sweep = formlets.sweep(formlets.read(formlets.sample())[:2], vary={"k": [2, 8]})
    >>> errors = sweep["error"].mean("outline")
    >>> bool(errors.sel(k=8) < errors.sel(k=2))
    True
    """
    settings_kwargs = CodingOptions.collect(
        method, basis, k, max_error, frame, grid, scales, descents, xtol, ftol, device
    )
    builder = SweepBuilder(CodingOptions(**settings_kwargs), vary)
    read_options, compute_options = split_options(
        options, ReadOptions, EncodeComputeOptions, explicit=CodingOptions
    )
    if store is None and (client is not None or compute_options.cluster):
        raise OptionError("A sweep on a cluster needs a store that the workers can access.")
    with Executor(compute_options, client, progress) as executor:
        location = store
        if location is None:
            location = f"{executor.enter_context(tempfile.TemporaryDirectory())}/sweep.zarr"
        path = resolve_store_path(location)
        source = Input(data, read_options, [keep_outlines])
        source.check_output_path(location)
        build_store(executor, source, path, builder, overwrite)
        result = open_dataset(Store.from_path(path))
        return _warn_of_run_failures(result.load() if store is None else result)


def open(store: Location, *, partial: bool = False, chunks: Any = None, **cell: Any) -> xarray.Dataset:
    """Open a store of any kind, and of any released format.

    Models and statistics are loaded and verified immediately. Other arrays are loaded lazily.

    Parameters
    ----------
    store : path or URL
        The store.
    partial : bool
        Whether to open a run or sweep that is unfinished.
    chunks : int, dict or "auto", optional
        As for `xarray.open_zarr`. ``{}`` gives Dask arrays with the store's own chunks.
    **cell
        The values of a sweep's varied options, to open that cell as a run: ``grid=51, xtol=0.1``.

    Returns
    -------
    xarray.Dataset
        A table with a row for each shape, indexed by `name`.

    Examples
    --------
    >>> import formlets
    >>> _ = formlets.encode(formlets.read(formlets.sample())[:3], "run.zarr", k=4)
    >>> formlets.open("run.zarr")["gain"].shape
    (3, 4)
    """
    path = StorePath.from_location(store)
    root_store = Store.from_path(path)
    dataset = open_dataset(find_cell(root_store, cell) if cell else root_store, chunks)
    if not partial:
        require_finished(dataset, path)
    return dataset


@document_options
def decode(
    run: xarray.Dataset | Location,
    output: Location | None = None,
    *,
    k: int | None = None,
    points: int | None = None,
    tolerance: float = TOLERANCE,
    where: str | None = None,
    largest: bool = False,
    partial: bool = False,
    image_size: int | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> list[shapely.Polygon | shapely.MultiPolygon] | xarray.DataArray | Summary:
    """Decode a run into valid shapes, in the input's coordinates.

    Parameters
    ----------
    run : xarray.Dataset or path
        A run, any selection of its rows, or the path of its store, whose checksums are then verified.
    {output, DecodeOptions, RunOptions, ReadOptions, OutputOptions, progress}

    Returns
    -------
    list of Shapely polygons, xarray.DataArray or dict
        One polygon for each row, which is empty if the shape has no code. With `points`, one array over
        `outline`, `point` and `xy` instead, indexed by `name`. It has the main outlines, and NaN for a shape
        that has no code. With `output`, a summary.

    Examples
    --------
    >>> import formlets
    >>> run = formlets.encode([[(0, 0), (4, 0), (4, 1), (1, 1), (1, 3), (0, 3)]])
    >>> round(formlets.decode(run)[0].area, 1)
    6.0
    >>> formlets.decode(run, points=64).shape
    (1, 64, 2)
    """
    k, points, tolerance = astuple(DecodeOptions(k, points, tolerance))
    destination = ShapeOutput(output, image_size, overwrite, progress)
    run, left_out = select_shapes(load_run(run, output, partial, bool(where or largest)), where, largest)
    blocks = itertools.chain([Shapes.of([], left_out)], decode_blocks(run, k, tolerance, points))
    count = run.sizes["outline"]
    result = destination.collect_or_write(blocks, count, "Decoding", crossing_remedy="without `points`")
    if not isinstance(result, Shapes):
        return result
    return result.polygons() if points is None else stack_main_outlines(result, points)


def ring_codes(run: xarray.Dataset | Location) -> xarray.Dataset:
    """Return the codes of all rings: each shape's main outline, then its holes and other parts.

    Parameters
    ----------
    run : xarray.Dataset or path
        A run, any selection of its rows, or the path of its store.

    Returns
    -------
    xarray.Dataset
        The variables of the codes along `boundary`, with each ring's `name`, its index `ring`, `hole`, and
        the index `parent` of a hole's part. They are NaN for a small ring, which is stored unencoded.

    Examples
    --------
    >>> import formlets, shapely
    >>> frame = shapely.box(0, 0, 10, 10) - shapely.box(2, 2, 8, 8)
    >>> formlets.ring_codes(formlets.encode([frame], k=4))["hole"].values.tolist()
    [False, True]
    """
    return build_ring_dataset(load_run(run))
