"""Random shapes whose statistics match those of a population.

Each shape uses the statistics of one member as its target, and no other data of that member. It starts as an
ellipse. Random local shifts, which cannot fold the plane, are then proposed in turn and accepted if they
reduce the distance to the target.
"""

from dataclasses import dataclass

import numpy as np

from formlets.alignment.procrustes import get_main_arcs
from formlets.alignment.profile_sets import make_uniform_positions
from formlets.core.measures import compute_measures
from formlets.core.options import SynthesisOptions
from formlets.core.shapes import Shapes
from formlets.kernels.codec.shifts import BOUND
from formlets.kernels.geometry.hull import compute_convex_hulls
from formlets.kernels.geometry.moments import compute_area_moments, compute_centroids_and_covariances
from formlets.kernels.geometry.rings import Rings, as_xy, make_subsample_slice
from formlets.kernels.geometry.simplicity_precheck import compute_roundness_if_simple
from formlets.kernels.geometry.thickness import are_thick

_MAX_MEMBERS = 5000
_POINT_COUNT = 192
_CHORD_STEPS = 3
"""Curvature is the turning angle between chords that span this many points."""
_LOG_SOLIDITY, _LOG_COMPACTNESS, _LOG_AXIS_RATIO = range(3)
_TOLERANCES = np.array([0.015, 0.03, 0.05, 0.04, 0.06, 0.06, 0.12, 0.12])
"""Tolerance of each statistic: the three above, then the five of `_compute_curvature_statistics`."""
_LOSS_TOLERANCE = 2.5
_MAX_TRIALS = 500
_GROWTH_TRIALS = 60
"""Over this many trials, the target moves from the ellipse's statistics to the member's."""
_MIN_RADIUS = 0.1
_MAX_RADIUS = 1.4
_DEFAULT_MIN_THICKNESS = 0.06
"""Default minimum thickness, unless `_THICKNESS_WIDTH_RATIO` times the member's width is smaller."""
_THICKNESS_WIDTH_RATIO = 0.2


def compute_scale_factors(areas: np.ndarray, covariances: np.ndarray, equal_area: bool) -> np.ndarray:
    """Return the factors that give shapes the unit disc's area, or else its radius of gyration."""
    return np.sqrt(np.pi / areas if equal_area else 0.5 / np.linalg.trace(covariances))


def _compute_curvature_statistics(z: np.ndarray) -> np.ndarray:
    """Return the mean concave turn, and the 2-norm and 4-norm of the concave and of the convex turns."""
    chords = (np.roll(z, -_CHORD_STEPS, axis=1) - z).astype(np.complex64)
    turns = np.angle(chords * np.roll(chords, _CHORD_STEPS, axis=1).conj())
    concave = np.maximum(-turns, 0)
    squares = np.stack([concave, concave + turns]) ** 2
    return np.c_[concave.mean(axis=1), np.sqrt(squares.mean(axis=2)).T, (squares**2).mean(axis=2).T ** 0.25]


def _standardise_rings(z: np.ndarray, equal_area: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the rings centred, scaled and resampled to equal spacing, and their statistics."""
    rings = Rings.from_stack(Rings.from_stack(z.view(float).reshape(*z.shape, 2)).resample(_POINT_COUNT))
    moments = compute_area_moments(rings)
    areas = moments[:, 0, 0]
    centres, covariances = compute_centroids_and_covariances(moments)
    z = rings.xy.view(complex).reshape(z.shape)
    with np.errstate(invalid="ignore", divide="ignore"):
        variances = np.linalg.eigvalsh(covariances)
        ratios = np.c_[
            areas / compute_area_moments(compute_convex_hulls(rings))[:, 0, 0],
            4 * np.pi * areas / rings.compute_lengths() ** 2,
            np.sqrt(variances[:, 0] / variances[:, 1]),
        ]
        statistics = np.c_[np.log(ratios), _compute_curvature_statistics(z)]
        factors = compute_scale_factors(areas, covariances, equal_area)
        return (z - centres.view(complex)) * factors[:, None], statistics


def _compute_major_axis_angles(z: np.ndarray) -> np.ndarray:
    centred = z - z.mean(axis=1, keepdims=True)
    return np.angle((centred**2).sum(axis=1)) / 2


@dataclass(frozen=True)
class TargetStatistics:
    """The `statistics` of some members of a population, and the `angles` of their major axes."""

    statistics: np.ndarray
    angles: np.ndarray

    @classmethod
    def from_population(cls, population: Shapes) -> TargetStatistics:
        members = population[make_subsample_slice(len(population), _MAX_MEMBERS)]
        z = get_main_arcs(members).interpolate(make_uniform_positions(_POINT_COUNT))
        values = compute_measures(members, ("solidity", "circularity", "elongation"))
        ratios = np.c_[values["solidity"], values["circularity"], 1 - values["elongation"]]
        statistics = np.c_[np.log(np.maximum(ratios, 1e-3)), _compute_curvature_statistics(z)]
        return cls(statistics, _compute_major_axis_angles(z))

    def __getitem__(self, rows: np.ndarray | slice) -> TargetStatistics:
        return TargetStatistics(self.statistics[rows], self.angles[rows])

    def sample(self, count: int, rng: np.random.Generator) -> TargetStatistics:
        """Return `count` members, stratified by compactness so that a small sample is representative."""
        order = np.argsort(self.statistics[:, _LOG_COMPACTNESS], kind="stable")
        quantiles = (rng.permutation(count) + rng.random(count)) / count
        return self[order[(quantiles * len(order)).astype(int)]]


def generate_matched_shapes(
    targets: TargetStatistics, options: SynthesisOptions, rng: np.random.Generator
) -> Shapes:
    """Return a shape for each target."""
    goals = targets.statistics
    axis_ratios = np.exp(goals[:, _LOG_AXIS_RATIO])
    if options.min_thickness is None:
        widths = np.minimum(_DEFAULT_MIN_THICKNESS, _THICKNESS_WIDTH_RATIO * 2 * axis_ratios)
    else:
        widths = np.full(len(goals), options.min_thickness)
    z, statistics = _build_ellipses(axis_ratios, widths, options.equal_area)
    initial_statistics = statistics.copy()
    shifts = np.zeros((len(z), 3), complex)
    was_accepted = np.zeros(len(z), bool)
    accepted_counts = np.zeros(len(z), int)
    for trial in range(_MAX_TRIALS):
        progress = min((trial + 1) / _GROWTH_TRIALS, 1)
        current_goals = initial_statistics + progress * (goals - initial_statistics)
        losses = _compute_loss(statistics, current_goals)
        is_active = losses > _LOSS_TOLERANCE * (progress == 1)
        if options.k is not None:
            is_active &= accepted_counts < options.k
        if not len(rows := np.flatnonzero(is_active)):
            break
        extended = _extend_shifts(shifts[rows], rng)
        shifts[rows] = np.where(was_accepted[rows, None], extended, _sample_shifts(z[rows], rng))
        shifted = _apply_shifts(z[rows], shifts[rows])
        trials, trial_statistics = _standardise_rings(shifted, options.equal_area)
        is_accepted = _compute_loss(trial_statistics, current_goals[rows]) < losses[rows]
        is_accepted[is_accepted] = are_thick(trials[is_accepted], widths[rows[is_accepted]])
        roundness = compute_roundness_if_simple(Rings.from_stack(as_xy(trials[is_accepted])))
        is_accepted[is_accepted] = roundness > 1e-6
        z[rows[is_accepted]] = trials[is_accepted]
        statistics[rows[is_accepted]] = trial_statistics[is_accepted]
        was_accepted[rows] = is_accepted
        accepted_counts[rows] += is_accepted
    z *= np.exp(1j * (targets.angles - _compute_major_axis_angles(z)))[:, None]
    return Shapes.build(Rings.from_stack(as_xy(z)))


def _compute_loss(statistics: np.ndarray, current_goals: np.ndarray) -> np.ndarray:
    return (((statistics - current_goals) / _TOLERANCES) ** 2).sum(axis=1)


def _build_ellipses(
    axis_ratios: np.ndarray, widths: np.ndarray, equal_area: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return ellipses and their statistics. Those that would be too thin are made rounder."""
    circle = np.exp(2j * np.pi * make_uniform_positions(_POINT_COUNT))
    while True:
        z, statistics = _standardise_rings(circle.real + 1j * axis_ratios[:, None] * circle.imag, equal_area)
        if not (is_thin := ~are_thick(z, widths) & (axis_ratios < 1)).any():
            return z, statistics
        axis_ratios = np.minimum(axis_ratios * np.where(is_thin, 1.1, 1), 1)


def _sample_shifts(z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a shift for each ring: a centre on it, a vector roughly normal to it, and a radius."""
    count = len(z)
    rows = np.arange(count)
    indices = rng.integers(_POINT_COUNT, size=count)
    tangents = z[rows, (indices + 2) % _POINT_COUNT] - z[rows, indices - 2]
    angles = np.angle(tangents) + rng.choice([-np.pi / 2, np.pi / 2], count) + rng.normal(0, 0.5, count)
    radii = np.exp(rng.uniform(np.log(_MIN_RADIUS), np.log(_MAX_RADIUS), count))
    vectors = np.exp(1j * angles) * radii * BOUND * rng.uniform(0.15, 0.95, count)
    return np.c_[z[rows, indices], vectors, radii]


def _extend_shifts(shifts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return shifts that start at the endpoints of `shifts`, which elongates a limb or a concavity."""
    centres, vectors, radii = shifts.T
    return np.c_[centres + vectors, vectors * np.exp(1j * rng.normal(0, 0.3, len(shifts))), radii]


def _apply_shifts(z: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Apply one shift, as `kernels.codec.shifts` defines it, to each ring."""
    centres, vectors, radii = shifts.T[..., None]
    offsets = z - centres
    falloff = np.maximum(1 - (offsets.real**2 + offsets.imag**2) / radii.real**2, 0)
    return z + vectors * (falloff * falloff * falloff)
