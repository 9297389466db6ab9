"""Generate candidate formlets from the grid dictionary, or by proposals near points with large residuals."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from formlets.kernels.codec.basis import TAU, Basis
from formlets.kernels.codec.formlet import COLUMNS, DIRECTION, GAIN
from formlets.kernels.codec.scan import SITE_COLUMNS, SITE_SCALE, scan_candidates
from formlets.kernels.codec.view import A_RESIDUAL, B_RESIDUAL, X, Y
from formlets.kernels.gpu.launch import Scanner as GpuScanner
from formlets.kernels.jit import compile_kernel
from formlets.kernels.simd import LANES

Ranking = tuple[np.ndarray, np.ndarray]

GRID_EXTENT = 0.4
GRID_MAX_SCALE = 0.8
_GRID_LOBES = np.array([(0, 0), *((TAU * n / 6, 3) for n in range(6))])
_GRID_TWISTS = np.array([(0, 0), (TAU / 4, 0)])
_TWIST_FRACTION = 0.6
_STRIP_WIDTH = 6
_PROPOSAL_SCALE_FACTORS = np.array([0.7, 1, 1.4], np.float32)


def _build_formlets(basis: Basis, sites: np.ndarray, scale_factors: np.ndarray) -> np.ndarray:
    """Return code rows with zero gain for `sites`."""
    formlets = np.zeros((*sites.shape[:-1], COLUMNS))
    formlets[..., :GAIN] = sites[..., :GAIN]
    formlets[..., GAIN + 1 :] = sites[..., GAIN:]
    formlets[..., SITE_SCALE] *= scale_factors
    if basis.twisted:
        # Sites are float32, and the right angle must be exact.
        formlets[..., DIRECTION] = TAU / 4 * (formlets[..., DIRECTION] > 0)
    return formlets


@dataclass(frozen=True)
class Dictionary:
    """The paper's dictionary: a square grid of centres, each at evenly spaced scales.

    The oriented basis adds six directions at each centre, and the twisted basis adds a twist. Candidates are
    indexed by centre, then direction, then scale. Centres are ordered along narrow strips, so that those in
    one SIMD tile are close together.
    """

    basis: Basis
    grid: int
    scales: int
    device: str = "cpu"

    @property
    def _lobes(self) -> np.ndarray:
        if self.basis.twisted:
            return _GRID_TWISTS
        return _GRID_LOBES if self.basis.oriented else _GRID_LOBES[:1]

    @property
    def site_count(self) -> int:
        return self.grid**2 * len(self._lobes)

    def __len__(self) -> int:
        return self.site_count * self.scales

    @property
    def scale_factors(self) -> np.ndarray:
        return (GRID_MAX_SCALE * np.arange(1, self.scales + 1) / self.scales).astype(np.float32)

    def build_sites(self, site_indices: np.ndarray) -> np.ndarray:
        """Return the sites at `site_indices`, in the layout of `scan_candidates`."""
        centre, lobe = np.divmod(site_indices, len(self._lobes))
        strip, strip_offset = np.divmod(centre, _STRIP_WIDTH * self.grid)
        row, column = np.divmod(strip_offset, np.minimum(_STRIP_WIDTH, self.grid - _STRIP_WIDTH * strip))
        column += _STRIP_WIDTH * strip
        axis = np.linspace(-GRID_EXTENT, GRID_EXTENT, self.grid)
        columns = axis[column], axis[row], np.ones(centre.shape), self._lobes[lobe, 0], self._lobes[lobe, 1]
        return np.stack(columns, axis=-1).astype(np.float32)

    def scan(self, views: np.ndarray, top_k: int, shard: int = 0, shard_count: int = 1) -> Ranking:
        """Return the error reductions and indices of each view's best candidates in one shard."""
        site_indices, scanner = self.get_shard(shard, shard_count)
        reductions, index = scanner.scan(views, top_k)
        site, level = np.divmod(index, self.scales)
        return reductions, site_indices[site] * self.scales + level

    def get_shard(self, shard: int = 0, shard_count: int = 1) -> tuple[np.ndarray, Any]:
        """Return a shard's site indices, padded with one entry for empty results, and its scanner."""
        return _build_shard(self, shard, shard_count)

    def build_formlets(self, index: np.ndarray) -> np.ndarray:
        """Return the candidates at `index` as code rows."""
        site, level = np.divmod(index, self.scales)
        return _build_formlets(self.basis, self.build_sites(site), self.scale_factors[level])


@dataclass
class _CpuScanner:
    basis: Basis
    sites: np.ndarray
    scale_factors: np.ndarray

    def scan(self, views: np.ndarray, top_k: int) -> Ranking:
        return scan_candidates(self.basis, views, self.sites[None], self.scale_factors, top_k)


@functools.lru_cache(maxsize=64)
def _build_shard(dictionary: Dictionary, shard: int, shard_count: int) -> tuple[np.ndarray, Any]:
    # Sites far from the curve are faster to scan, so tiles are assigned round-robin to balance the shards.
    tile_starts = np.arange(shard * LANES, dictionary.site_count, shard_count * LANES)
    site_indices = (tile_starts[:, None] + np.arange(LANES)).ravel()
    site_indices = site_indices[site_indices < dictionary.site_count]
    scanner_class = GpuScanner if dictionary.device == "gpu" else _CpuScanner
    scanner = scanner_class(dictionary.basis, dictionary.build_sites(site_indices), dictionary.scale_factors)
    return np.append(site_indices, 0), scanner


def merge_rankings(*rankings: Ranking) -> Ranking:
    """Merge the rankings of several shards. The result equals that of a single scan."""
    reductions, index = (np.concatenate(parts, axis=1) for parts in zip(*rankings, strict=True))
    best = np.lexsort((index, -reductions))[:, : rankings[0][0].shape[1]]
    return np.take_along_axis(reductions, best, axis=1), np.take_along_axis(index, best, axis=1)


def propose_candidates(
    basis: Basis,
    views: np.ndarray,
    count: int,
    site_count: int,
    top_k: int,
    ranked_count: int,
    min_scale: float,
) -> np.ndarray:
    """Return the best `top_k` proposals for each view of a code that has `count` formlets.

    The first `ranked_count` are sorted by score. The others are in curve order, so that adjacent candidates
    affect the same points.
    """
    sites = np.empty((len(views), site_count, SITE_COLUMNS), np.float32)
    _assign_sites(views, _generate_site_offsets(basis, count, site_count, min_scale), sites)
    _, index = scan_candidates(basis, views, sites, _PROPOSAL_SCALE_FACTORS, top_k)
    index[:, ranked_count:].sort()
    site, level = np.divmod(index, len(_PROPOSAL_SCALE_FACTORS))
    return _build_formlets(basis, sites[np.arange(len(views))[:, None], site], _PROPOSAL_SCALE_FACTORS[level])


@functools.lru_cache(maxsize=1024)
def _generate_site_offsets(basis: Basis, count: int, site_count: int, min_scale: float) -> np.ndarray:
    """Return sites relative to a curve point. They depend only on the step, never on the outline."""
    # A low-discrepancy sequence in five dimensions, from the powers of the positive root of x⁶ = x + 1.
    steps = 1.1347241384015194 ** -np.arange(1.0, 6.0)
    samples = ((count * site_count + np.arange(site_count)) * steps[:, None] + 0.5) % 1
    u_scale, u_radius, u_angle, u_direction, u_concentration = samples
    max_scale = max(0.6 - 0.02 * count, 0.3)
    scale = min_scale * (max_scale / min_scale) ** u_scale
    radius = 0.48 * scale * np.sqrt(u_radius)
    angle = TAU * u_angle
    direction = concentration = np.zeros(site_count)
    if basis.twisted:
        direction = TAU / 4 * (u_direction < _TWIST_FRACTION)
    elif basis.oriented:
        direction = angle + TAU / 2 + 3 * (u_direction - 0.5)
        concentration = 6 * u_concentration
    columns = radius * np.cos(angle), radius * np.sin(angle), scale * basis.stretch, direction, concentration
    return np.stack(columns, axis=1).astype(np.float32)


@compile_kernel
def _assign_sites(views: np.ndarray, offsets: np.ndarray, sites: np.ndarray) -> None:
    """Distribute `offsets` over each view's points in proportion to their squared residuals."""
    points = views.shape[2]
    for curve in range(len(views)):
        view = views[curve]
        cost = 0.0
        for i in range(points):
            cost += view[A_RESIDUAL, i] ** 2 + view[B_RESIDUAL, i] ** 2
        i = -1
        cumulative_cost = 0.0
        cost_per_site = cost / len(offsets)
        for s in range(len(offsets)):
            while i < 0 or (i < points - 1 and cumulative_cost < cost_per_site * (s + 0.5)):
                i += 1
                cumulative_cost += view[A_RESIDUAL, i] ** 2 + view[B_RESIDUAL, i] ** 2
            for column in range(SITE_COLUMNS):
                sites[curve, s, column] = offsets[s, column]
            sites[curve, s, X] += view[X, i]
            sites[curve, s, Y] += view[Y, i]
