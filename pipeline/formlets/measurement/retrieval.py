"""Pairwise shape distances and nearest-neighbour search."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas
import pyarrow as pa
import xarray

from formlets.core import kinds, schema
from formlets.core.attributes import encode_attributes, get_dict_attribute
from formlets.core.dataset import as_table
from formlets.core.dataset_builder import index_by_name
from formlets.core.dataset_summary import ResultSummary
from formlets.core.docstrings import document_options
from formlets.core.errors import FormletsError, OptionError
from formlets.core.option_types import split_options
from formlets.core.options import ComputeOptions, DistanceOptions, ReadOptions, SearchOptions
from formlets.core.paths import Location
from formlets.core.summary import Summary, warn_of_unusable
from formlets.engine.chunks import compute_in_slabs, map_shapes
from formlets.engine.executor import Executor
from formlets.io.formats import matrices
from formlets.io.output import is_store_name
from formlets.io.output_checks import check_output_against_dataset, check_output_against_paths
from formlets.io.population import as_population, read_population
from formlets.io.read import open_input
from formlets.io.reading.input import Input, as_paths, is_dataset
from formlets.io.result_tables import NO_OUTLINES, check_table_output, collect_or_write_table
from formlets.io.stored_results import ResultOutput
from formlets.io.tables.arrow_tables import RESULT_COUNT, Escape, to_arrow_column
from formlets.measurement.nearest_neighbours import Collection, choose_shortlist_size, find_nearest
from formlets.measurement.signatures import RECORD_OUTPUTS, RECORD_SECONDS, compute_records
from formlets.storage.opening import CHECKSUM, open_dataset
from formlets.storage.path import StorePath
from formlets.storage.records import RECORD_DIMS, write_records
from formlets.storage.results import finish_draft, open_draft
from formlets.storage.store import Store

_COLLECTION_ONLY_OPTIONS = ("where", "labels", "share_labels", "parents")
"""The reading options that select shapes of the collection, and do not apply to the queries."""


class SearchSummary(ResultSummary):
    """The summary of the queries. `collection` has the collection's `shapes` and `failed`."""

    collection: dict[str, int]

    @property
    def has_failures(self) -> bool:
        return super().has_failures or self.collection["failed"] > 0


@document_options
def distances(
    data: Any,
    output: Location | None = None,
    *,
    rerank: bool = False,
    overwrite: bool = False,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> xarray.DataArray:
    """Compute the pairwise elastic distances between outlines.

    A distance is symmetric, depends only on the pair, and is 0 between poses or mirror images of one outline.

    Parameters
    ----------
    {data}
    output : path, optional
        A .npy or .csv file, or a Zarr store, to write as well.
    {DistanceOptions, OutputOptions, client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    xarray.DataArray
        The matrix over `shape` and `other`, which are indexed by `name` and `other_name`. It is NaN for an
        unusable shape, whose `message` gives the reason.

    Examples
    --------
    >>> import formlets
    >>> matrix = formlets.distances(formlets.sample("animals"))
    >>> bool(matrix.sel(name="horse", other_name="zebra") < matrix.sel(name="horse", other_name="duck"))
    True
    """
    from formlets.measurement.distance_matrix import (
        apply_diffusion_reranking,
        compute_distance_matrix,
        require_memory,
    )

    settings = {"rerank": DistanceOptions(rerank).rerank}
    destination = ResultOutput(output if output is not None and is_store_name(output) else None, overwrite)
    file = matrices.validate_matrix_path(output) if output is not None and not destination.path else None
    with open_input(data, options, client, progress, output) as (executor, source):
        header = schema.build_header(kinds.DISTANCES.name, source.fingerprint if destination.path else "")
        header["settings"] = settings
        destination.check_replaceable(header)
        table = read_population(executor, source, output)
        require_memory(table.sizes["shape"], rerank)
        index = build_index(executor, table)
        matrix = compute_distance_matrix(executor, index)
        rows = as_population(executor, table, keep_left_out=True, kind=kinds.DISTANCES.name)
    result = rows.drop_vars("geometry").assign(
        message=index.variables["message"],
        distance=(("shape", "other"), apply_diffusion_reranking(matrix) if rerank else matrix),
    )
    result = result.assign_coords(other_name=("other", index["name"].values)).set_coords("message")
    result.attrs |= encode_attributes(header | {"inputs": source.other_inputs} | source.unmatched)
    destination.save(result)
    if file:
        matrices.write_matrix(result["distance"].values, index["name"].values, file)
    return warn_of_unusable(result).set_xindex("other_name")["distance"].assign_attrs(result.attrs)


@document_options
def index(
    data: Any,
    store: Location | None = None,
    *,
    overwrite: bool = False,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> xarray.Dataset:
    """Precompute the descriptors of a collection, so that `search` can reuse them for each query.

    Parameters
    ----------
    {data}
    store : path or URL, optional
        A Zarr store to write, which takes 5 kB per shape. Without one the index is held in memory.
    {OutputOptions, client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    xarray.Dataset
        The index, with a row along `shape` for each shape.

    Examples
    --------
    >>> import formlets
    >>> animals = formlets.read(formlets.sample("animals"))
    >>> formlets.index(animals, "index.zarr").sizes["shape"]
    99
    >>> formlets.search("index.zarr", animals[["duck"]], n=1)["match"].tolist()
    ['duck']
    """
    destination = ResultOutput(store, overwrite)
    with open_input(data, options, client, progress, store) as (executor, source):
        header = schema.build_header(kinds.INDEX.name, source.fingerprint if destination.path else "")
        destination.check_replaceable(header)
        table = read_population(executor, source, store)
        header |= {"left_out": get_dict_attribute(table, "left_out"), "inputs": source.other_inputs}
        header |= source.unmatched
        if (path := destination.path) is None:
            return warn_of_unusable(build_index(executor, table).assign_attrs(encode_attributes(header)))
        messages = np.empty(table.sizes["shape"], object)
        with open_draft(path, header, overwrite) as draft:
            checksums = write_records(draft.path, measure_records(executor, table, messages), len(messages))
            finish_draft(draft, build_index_metadata(table, messages).assign(checksums))
    return warn_of_unusable(open_dataset(Store.from_path(path)))


@document_options
def search(
    collection: Any,
    query: Any = None,
    output: Location | None = None,
    *,
    n: int = SearchOptions.n,
    shortlist: int | None = None,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> pandas.DataFrame | Summary:
    """Find the nearest neighbours of each query in a collection, by the metric of `distances`.

    Reading options apply to both inputs, except that labels and `where` apply only to the collection.

    Parameters
    ----------
    collection : index, path of an index, or any input
        The shapes to search. For repeated searches, build their `index` first.
    {table_output, SearchOptions, client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    pandas.DataFrame or dict
        The columns `query`, `rank` (from 1), `match` and `distance`; or with `output`, a summary.

    Examples
    --------
    >>> import formlets
    >>> hits = formlets.search(formlets.sample("animals"), n=3)
    >>> list(hits), len(hits)
    (['query', 'rank', 'match', 'distance'], 297)
    """
    search_options = SearchOptions(n, shortlist)
    n, shortlist = search_options.n, search_options.shortlist
    read_options, compute_options = split_options(options, ReadOptions, ComputeOptions)
    check_table_output(output)
    query_kwargs = {
        name: value for name, value in read_options.specified.items() if name not in _COLLECTION_ONLY_OPTIONS
    }
    with Executor(compute_options, client, progress) as executor:
        # Read the queries first, so that their errors are raised before a large collection is indexed.
        queries = None
        if query is not None:
            queries = _build_memory_index(executor, query, ReadOptions(**query_kwargs), output)
        if (collection_index := _as_index(executor, collection, output)) is None:
            collection_index = _build_memory_index(executor, collection, read_options, output)
        elif unsupported_options := read_options.specified.keys() - (() if query is None else query_kwargs):
            raise OptionError(
                f"`{min(unsupported_options)}` cannot change an index. Pass it when you build the index."
            )
        indexed_shapes = Collection.from_index(collection_index)
        indexed_queries = None if queries is None else Collection.from_index(queries)
        shortlist = shortlist or choose_shortlist_size(collection_index.sizes["shape"], n)
        hits = find_nearest(executor, indexed_shapes, indexed_queries, n, shortlist)
        query_index = collection_index if queries is None else queries
        names = (query_index["name"].values, collection_index["name"].values)
        frame = collect_or_write_table(functools.partial(_iter_hit_tables, hits, *names), output)
    if frame is not None:
        warn_of_unusable(query_index)
        return frame
    summary = SearchSummary.from_dataset(query_index.assign_attrs(kind=kinds.SEARCH.name))
    summary.warn()
    summary.usable = summary.usable_count
    collection_summary = ResultSummary.from_dataset(collection_index.assign_attrs(kind=kinds.INDEX.name))
    summary.collection = {"shapes": collection_summary.shapes, "failed": collection_summary.failed}
    return summary


def _build_memory_index(
    executor: Executor, data: Any, options: ReadOptions, output: Location | None
) -> xarray.Dataset:
    source = Input(data, options)
    source.check_output_path(output)
    table = read_population(executor, source, output)
    left_out = encode_attributes({"left_out": get_dict_attribute(table, "left_out")})
    return warn_of_unusable(build_index(executor, table).assign_attrs(left_out))


def _as_index(executor: Executor, collection: Any, output: Location | None) -> xarray.Dataset | None:
    """Return `collection` as a dataset if it is an index, and otherwise None."""
    paths = as_paths(collection)
    if len(paths) == 1 and is_store_name(paths[0]):
        path = StorePath.from_location(paths[0])
        if kinds.get_kind(attributes := path.read_attributes() or {}) is kinds.INDEX:
            check_output_against_paths(output, [path])
            executor.check_workers([path.local] if path.local else [])
            collection = _open_index(path, attributes.get(CHECKSUM))
    if not (is_dataset(collection) and "descriptors" in collection):
        return None
    check_output_against_dataset(output, collection)
    return as_table(collection, "shape")


@functools.lru_cache(maxsize=1)
def _open_index(path: StorePath, checksum: str | None) -> xarray.Dataset:
    """Open an index, cached by `path` and `checksum` because reading its names takes longer than a query."""
    return open_dataset(Store.from_path(path))


def _iter_hit_tables(
    hits: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]],
    query_names: np.ndarray,
    names: np.ndarray,
    escape: Escape,
) -> Iterator[pa.Table]:
    for rows, matches, hit_distances in hits:
        columns = {
            "query": to_arrow_column(np.repeat(query_names[rows], matches.shape[1]), escape),
            "rank": np.tile(np.arange(1, matches.shape[1] + 1), len(rows)),
            "match": to_arrow_column(names[matches.ravel()], escape),
            "distance": hit_distances.ravel(),
        }
        yield pa.table(columns, metadata={RESULT_COUNT: "1"})


def measure_records(
    executor: Executor, table: xarray.Dataset, messages: np.ndarray
) -> Iterator[dict[str, np.ndarray]]:
    """Yield the records of consecutive rows, and write each row's error message into `messages`."""
    measure_slab = functools.partial(map_shapes, compute_records, outputs=RECORD_OUTPUTS)
    start = 0
    for rows, records in compute_in_slabs(executor, table, measure_slab, "Measuring", RECORD_SECONDS):
        messages[start : start + len(rows)] = rows.columns["message"]
        start += len(rows)
        yield records
    if (messages != "").all():
        raise FormletsError(f"{NO_OUTLINES} {table['name'].values[0]!r} {messages[0]}")


def build_index_metadata(table: xarray.Dataset, messages: np.ndarray) -> xarray.Dataset:
    """Build an index's names, sources and messages, without its records."""
    coordinates = {name: table.variables[name].to_base_variable().compute() for name in ("name", "source")}
    rows = xarray.Dataset({"message": xarray.Variable("shape", messages, fastpath=True)}, coordinates)
    return index_by_name(rows)


def build_index(executor: Executor, table: xarray.Dataset) -> xarray.Dataset:
    """Return the index of a table, in memory."""
    count = table.sizes["shape"]
    messages = np.empty(count, object)
    # Preallocation, unlike concatenation, does not double the peak memory.
    records = {name: np.empty((count, *RECORD_OUTPUTS[name][0].values()), np.int16) for name in RECORD_DIMS}
    start = 0
    for slab in measure_records(executor, table, messages):
        stop = start + len(slab["signature"])
        for name, values in records.items():
            values[start:stop] = slab[name]
        start = stop
    variables = {name: (dims, records[name]) for name, dims in RECORD_DIMS.items()}
    return build_index_metadata(table, messages).assign(variables)
