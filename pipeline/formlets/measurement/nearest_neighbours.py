"""Find each query's nearest shapes: shortlist them by signature, and rank those by the full distance."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xarray

from formlets.core.dataset import read_row_values, require_variable
from formlets.engine.executor import Executor, Workload
from formlets.engine.jobs import Job
from formlets.kernels.features.elastic_distance import (
    PAIR_SECONDS,
    compute_pair_distances,
    compute_signature_distances,
)
from formlets.storage.records import RECORD_DIMS

Records = tuple[np.ndarray, np.ndarray]
"""The signatures and descriptors of a batch of shapes."""

_SCAN_SECONDS = 5e-8
_SCAN_ROWS = 2048
_RANKED_ROWS = 1024
_MAX_BATCH_QUERIES = 64
_MAX_BATCH_DIFFERENCES = 1 << 24
_EXCLUDED = np.iinfo(np.int32).max


def choose_shortlist_size(count: int, match_count: int) -> int:
    """Return how many of `count` shapes to rank by full distance, for high recall of the `match_count`."""
    return max(math.ceil(12 * math.sqrt(count)), 30 * match_count)


@dataclass(frozen=True)
class Collection:
    """The records of an index, which may be loaded lazily from its store."""

    signatures: xarray.Variable
    descriptors: xarray.Variable
    is_usable: np.ndarray

    @classmethod
    def from_index(cls, index: xarray.Dataset) -> Collection:
        signatures, descriptors = (require_variable(index, name, dims) for name, dims in RECORD_DIMS.items())
        return cls(signatures, descriptors, read_row_values(index, "message") == "")

    def read_records(self, rows: np.ndarray) -> Records:
        return self.signatures[rows].values, self.descriptors[rows].values

    def compare_signatures(self, signatures: np.ndarray, start: int) -> np.ndarray:
        """Return the differences between `signatures` and the `_SCAN_ROWS` rows from `start`."""
        return compute_signature_distances(signatures, self.signatures[start : start + _SCAN_ROWS].values)

    def compute_distances(self, queries: Records, query: int, rows: np.ndarray) -> np.ndarray:
        """Compute the full distances from row `query` of `queries` to the collection's `rows`."""
        pairs = np.c_[np.full(len(rows), query), np.arange(len(rows))]
        return compute_pair_distances(queries, self.read_records(rows), pairs)


def find_nearest(
    executor: Executor, collection: Collection, queries: Collection | None, match_count: int, shortlist: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield batches of usable query rows, with the rows and distances of their nearest shapes, nearest first.

    If `queries` is None, each shape of the collection is a query against the others. The lowest index wins
    ties.
    """
    count = len(collection.is_usable)
    candidates = int(collection.is_usable.sum()) - (queries is None)
    shortlist = min(shortlist, candidates)
    query_rows = np.flatnonzero((queries or collection).is_usable)
    batch_size = min(_MAX_BATCH_QUERIES, _MAX_BATCH_DIFFERENCES // count)
    batch_size = max(min(batch_size, len(query_rows) // (4 * executor.workers)), 1)
    seconds = len(query_rows) * (count * _SCAN_SECONDS + shortlist * PAIR_SECONDS)
    workload = Workload(seconds, math.ceil(len(query_rows) / batch_size))
    # A single query cannot be split into jobs, so it uses threads instead.
    threads = executor.workers if executor.is_local and len(query_rows) == 1 else 1
    search = functools.partial(_search_batch, match_count=match_count, shortlist=shortlist, threads=threads)
    shared = executor.broadcast(collection, workload)
    batches = (query_rows[start : start + batch_size] for start in range(0, len(query_rows), batch_size))
    jobs = (
        Job.from_call(rows, search, shared, rows, queries and queries.read_records(rows)) for rows in batches
    )
    executor.progress.start_stage("Searching", "shapes", len(query_rows))
    for rows, (matches, distances) in executor.run(jobs, workload):
        executor.progress.advance(len(rows))
        yield rows, matches, distances


def _search_batch(
    collection: Collection,
    rows: np.ndarray,
    queries: Records | None,
    match_count: int,
    shortlist: int,
    threads: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the matches and their distances. If `queries` is None, query the collection's `rows`."""
    records = queries or collection.read_records(rows)
    matches = np.empty((len(rows), min(match_count, shortlist)), int)
    distances = np.empty(matches.shape, np.float32)
    executor = Executor.from_thread_count(threads)
    scan = functools.partial(collection.compare_signatures, records[0])
    differences = np.hstack([*executor.map(scan, range(0, len(collection.is_usable), _SCAN_ROWS))])
    differences[:, ~collection.is_usable] = _EXCLUDED
    if queries is None:
        differences[np.arange(len(rows)), rows] = _EXCLUDED
    for query in range(len(rows) if shortlist else 0):
        cutoff = np.partition(differences[query], shortlist - 1)[shortlist - 1]
        candidates = np.flatnonzero(differences[query] <= cutoff)
        parts = np.array_split(candidates, math.ceil(len(candidates) / _RANKED_ROWS))
        compare = functools.partial(collection.compute_distances, records, query)
        candidate_distances = np.concatenate([*executor.map(compare, parts)])
        nearest = np.argsort(candidate_distances, kind="stable")[:match_count]
        matches[query] = candidates[nearest]
        distances[query] = candidate_distances[nearest]
    return matches, distances
