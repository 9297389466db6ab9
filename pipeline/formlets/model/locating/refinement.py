"""Refine the pose and scores of a placement until its boundary matches the image evidence."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from formlets.model.locating.appearance import LEVELS, MAX_OFFSET, Appearance
from formlets.model.locating.deformable import Boundary, DeformableShape, Placement
from formlets.model.locating.image_pyramid import ImagePyramid

_OFFSETS = np.arange(-MAX_OFFSET, MAX_OFFSET + 1)
_SHARPNESS = 10.0
_THRESHOLD = 0.3
"""An offset whose response is below this is more likely background than boundary."""
_INDEPENDENT_POINTS = 60
_COLOUR_UPDATE_INTERVAL = 3
_POSE_STIFFNESS = 40.0
_BOX_TOLERANCE = 0.04
_SCORE_COST = 0.002
_GENERATIONS = 9
_POPULATION = 72
_ELITE = 12
_POSE_SIGMA = (0.05, 0.12, 0.06, 0.06)
_SCORE_SIGMA = 1.3


class Fit(NamedTuple):
    """A placement, its quality in [0, 1], and each boundary point's probability of having evidence."""

    placement: Placement
    boundary: Boundary
    quality: float
    support: np.ndarray

    @property
    def penalised_quality(self) -> float:
        """The quality minus a penalty on the squared scores."""
        return self.quality - _SCORE_COST * float(self.placement.scores @ self.placement.scores)


@dataclass(frozen=True)
class Refiner:
    """Fitter of one model to one image. `box` has the corners of a box that the object is known to fill."""

    shape: DeformableShape
    appearance: Appearance
    image: ImagePyramid
    limit: float
    box: tuple[complex, complex] | None = None

    def refine(self, placement: Placement, level: int, iterations: int) -> Fit:
        """Alternate between locating the boundary along each normal, and fitting the model to the offsets."""
        first_radius = placement.radius
        for iteration in range(iterations + 1):
            boundary = self.shape.compute_boundary(placement)
            if iteration % _COLOUR_UPDATE_INTERVAL == 0 or iteration == iterations:
                sampler = self.appearance.build_sampler(self.image, boundary, placement.radius, level)
            pixel_step = LEVELS[level].compute_pixel_step(placement.radius)
            profiles = sampler.sample_profiles(boundary, pixel_step)
            responses = self.appearance.compute_responses(profiles, level)
            # The search range narrows as the fit converges.
            sigma = MAX_OFFSET * (0.6 - 0.35 * iteration / max(iterations, 1))
            offsets, variances, support = _estimate_offsets(responses, sigma)
            if iteration == iterations:
                break
            step = pixel_step / placement.radius
            squared_errors = variances * step**2 + LEVELS[level].tolerance ** 2
            weights = _INDEPENDENT_POINTS * boundary.length_fractions * support / squared_errors
            updated = self._solve_step(placement, boundary, offsets * step, weights)
            placement = updated if 0.5 < updated.radius / first_radius < 2 else placement
        near_responses = responses[:, MAX_OFFSET - 1 : MAX_OFFSET + 2].max(axis=1)
        on_boundary = np.clip(near_responses, 0, 1) @ boundary.length_fractions
        return Fit(placement, boundary, float(np.sqrt(on_boundary * max(sampler.contrast, 0))), support)

    def search_neighbourhood(self, fit: Fit) -> Iterator[Placement]:
        """Yield placements near a fit that cover the most evidence, by the cross-entropy method.

        This escapes local minima, such as a limb on its neighbour's edges, that gradient steps cannot.
        """
        sampler = self.appearance.build_sampler(self.image, fit.boundary, fit.placement.radius, 1)
        area = max(sampler.window.rasterise(fit.boundary).sum(), 1)

        def score_change(change: np.ndarray) -> float:
            placement = self._apply_change(fit.placement, change)
            covered = sampler.region[sampler.window.rasterise(self.shape.compute_boundary(placement))].sum()
            return float(covered / area - _SCORE_COST * placement.scores @ placement.scores)

        rng = np.random.default_rng(0)
        mean = np.append(np.zeros(4), -fit.placement.scores / 2)
        covariance = np.diag(np.append(_POSE_SIGMA, np.full(len(mean) - 4, _SCORE_SIGMA)) ** 2)
        for generation in range(1, _GENERATIONS + 1):
            changes = rng.multivariate_normal(mean, covariance, _POPULATION, method="cholesky")
            elite = np.array(sorted(changes, key=score_change, reverse=True)[:_ELITE])
            covariance = 0.6 * covariance + 0.4 * (elite - mean).T @ (elite - mean) / _ELITE
            mean = elite.mean(axis=0)
            if generation % 3 == 0:
                yield from (self._apply_change(fit.placement, change) for change in (mean, elite[0]))

    def _solve_step(
        self, placement: Placement, boundary: Boundary, offsets: np.ndarray, weights: np.ndarray
    ) -> Placement:
        """Take a Gauss-Newton step towards these offsets along the normals, which are in radii."""
        points = (boundary.points - placement.shift) / placement.radius
        normals = boundary.normals
        motions = boundary.motions / placement.radius
        if self.box is not None:
            extremes, directions, distances = _compute_box_distances(boundary.points, *self.box)
            points = np.append(points, points[extremes])
            motions = np.vstack([motions, motions[extremes]])
            normals = np.append(normals, directions)
            offsets = np.append(offsets, distances / placement.radius)
            weights = np.append(weights, np.full(4, _BOX_TOLERANCE**-2))
        rotated = points * normals.conj()
        jacobian = np.c_[rotated.real, -rotated.imag, normals.real, normals.imag, motions]
        stiffness = np.append(np.full(4, _POSE_STIFFNESS), np.ones(len(placement.scores)))
        weighted = jacobian.T * weights
        negative_gradient = weighted @ offsets - np.append(np.zeros(4), placement.scores)
        change = np.linalg.solve(weighted @ jacobian + np.diag(stiffness), negative_gradient)
        return self._apply_change(placement, change)

    def _apply_change(self, placement: Placement, change: np.ndarray) -> Placement:
        """Apply a change in the log of the scale, the rotation, x and y in radii, and then the scores."""
        return placement._replace(
            factor=placement.factor * np.exp(complex(*change[:2])),
            shift=placement.shift + placement.radius * complex(*change[2:4]),
            scores=np.clip(placement.scores + change[4:], -self.limit, self.limit),
        )


def _estimate_offsets(responses: np.ndarray, sigma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean and variance of each point's offset in steps, and the probability that it has one.

    A hidden segment has no response and therefore no weight, which makes the loss robust.
    """
    proximity = np.exp(-0.5 * (_OFFSETS / sigma) ** 2)
    proximity /= proximity.sum()
    odds = np.exp(_SHARPNESS * (np.minimum(responses, 1.5) - _THRESHOLD)) * proximity + 1e-30
    total = odds.sum(axis=1)
    means = odds @ _OFFSETS / total
    return means, odds @ _OFFSETS**2 / total - means**2, total / (1 + total)


def _compute_box_distances(
    z: np.ndarray, low: complex, high: complex
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices of the extreme points in 4 directions, the directions, and the gaps to the box."""
    directions = np.array([-1, -1j, 1, 1j])
    extremes = (z[:, None] * directions.conj()).real.argmax(axis=0)
    return extremes, directions, ((np.array([low, low, high, high]) - z[extremes]) * directions.conj()).real
