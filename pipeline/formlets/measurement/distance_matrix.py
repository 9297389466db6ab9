"""The distances between all pairs of shapes, and their re-ranking by diffusion."""

import itertools

import numpy as np
import xarray
from scipy import sparse

from formlets.core.errors import FormletsError
from formlets.engine.executor import Executor, Workload
from formlets.engine.jobs import Job
from formlets.kernels.features.elastic_distance import PAIR_SECONDS, compute_pair_distances
from formlets.measurement.nearest_neighbours import Records

_TILE = 256
_MAX_MEMORY_FRACTION = 0.6
_RERANKING_COPIES = 6
_NEIGHBOURS = 10
_SCALE_NEIGHBOURS = 15
"""A shape's distances are normalised by those to this many nearest neighbours."""
_DIFFUSION_ALPHA = 0.9
"""The fraction of similarity that each diffusion step takes from the neighbours."""
_STEPS = 20


def require_memory(count: int, rerank: bool) -> None:
    """Raise if the distance matrix of `count` shapes would not fit in memory."""
    required_bytes = 4 * count**2 * (_RERANKING_COPIES if rerank else 1)
    if required_bytes < 1 << 28:
        return
    from distributed.system import MEMORY_LIMIT

    if required_bytes > _MAX_MEMORY_FRACTION * MEMORY_LIMIT:
        raise FormletsError(
            f"The distances of {count:,} shapes need {required_bytes / 1e9:,.1f} GB"
            f"{' with `rerank`' * rerank}, and this machine has {MEMORY_LIMIT / 1e9:,.1f} GB in all. "
            "Select fewer with `where`, or find each shape's nearest with `formlets search`."
        )


def compute_distance_matrix(executor: Executor, index: xarray.Dataset) -> np.ndarray:
    """Compute the symmetric distance matrix. Rows and columns of shapes with an error message are NaN."""
    count = index.sizes["shape"]
    signatures = index["signature"].values
    descriptors = index["descriptors"].values
    # Use smaller tiles for a small matrix, so that every worker gets several.
    side = int(np.clip(count / np.sqrt(16 * executor.workers), 32, _TILE))
    blocks = [slice(start, start + side) for start in range(0, count, side)]
    records = [(signatures[rows], descriptors[rows]) for rows in blocks]
    jobs = (
        Job.from_call((blocks[i], blocks[j]), _compute_tile, records[i], None if i == j else records[j])
        for i, j in itertools.combinations_with_replacement(range(len(blocks)), 2)
    )
    matrix = np.empty((count, count), np.float32)
    workload = Workload(PAIR_SECONDS * count**2 / 2, len(blocks) ** 2 // 2 + 1)
    executor.progress.start_stage("Comparing", "tiles", len(blocks) * (len(blocks) + 1) // 2)
    for (rows, columns), tile in executor.run(jobs, workload):
        matrix[rows, columns] = tile
        matrix[columns, rows] = tile.T
        executor.progress.advance(1)
    is_unusable = index["message"].values != ""
    matrix[is_unusable] = np.nan
    matrix[:, is_unusable] = np.nan
    return matrix


def _compute_tile(first: Records, second: Records | None) -> np.ndarray:
    """Compute one tile of the matrix. If `second` is None, it is a symmetric tile on the diagonal."""
    mask = np.ones((len(first[0]), len((second or first)[0])), bool)
    mask = mask if second else np.triu(mask, 1)
    tile = np.zeros(mask.shape, np.float32)
    tile[mask] = compute_pair_distances(first, second or first, np.argwhere(mask))
    return tile if second else tile + tile.T


def apply_diffusion_reranking(distances: np.ndarray) -> np.ndarray:
    """Re-rank `distances` by diffusion on the nearest-neighbour graph (Bai and others, 2017).

    The result is the negative logarithm of the diffused similarity. NaN rows remain NaN.
    """
    is_usable = ~np.isnan(distances.diagonal())
    if not is_usable.all():
        reranked = np.full_like(distances, np.nan)
        usable_pairs = np.ix_(is_usable, is_usable)
        reranked[usable_pairs] = apply_diffusion_reranking(distances[usable_pairs])
        return reranked
    if not distances.any():
        return distances

    count = len(distances)
    nearest = np.sort(distances, axis=1)[:, : min(_SCALE_NEIGHBOURS, count - 1) + 1].copy()
    scales = np.maximum((nearest[:, 1:] ** 2).mean(axis=1), 1e-6 * distances.max() ** 2)
    # Clipping the exponent avoids subnormal floats, which are slow.
    similarity = np.exp(-np.minimum(2 * distances**4 / np.outer(scales, scales), 30))
    weights = sparse.csr_array(similarity * (distances <= nearest[:, [min(_NEIGHBOURS, count - 1)]]))
    weights = weights + weights.T
    normaliser = sparse.diags_array(weights.sum(axis=1) ** -0.5)
    step = sparse.csr_array(normaliser @ weights @ normaliser)

    diffused = similarity
    for _ in range(_STEPS):
        diffused = _DIFFUSION_ALPHA * (step @ (step @ diffused).T) + (1 - _DIFFUSION_ALPHA) * similarity
    norms = np.sqrt(diffused.diagonal())
    diffused = (diffused + diffused.T) / (2 * np.outer(norms, norms))
    # A small multiple of the original distance breaks ties.
    return np.where(distances > 0, 0.01 * distances - np.log(diffused.clip(1e-12, 1)), 0)
