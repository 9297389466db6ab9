"""Locate a model's shape in an image: propose placements, refine the best, and build the shape."""

import functools
import itertools
from dataclasses import dataclass, field, replace

import numpy as np
import xarray
from scipy import ndimage

from formlets.core.options import LocateOptions
from formlets.core.shapes import Shape
from formlets.kernels.geometry.rings import Rings, as_xy, compute_signed_area
from formlets.model.examples import build_shapes_from_scores
from formlets.model.locating.appearance import LEVELS, Appearance, TrainingExample
from formlets.model.locating.deformable import Boundary, DeformableShape, Placement, select_distinct
from formlets.model.locating.image_pyramid import ImagePyramid
from formlets.model.locating.pose_search import PoseSearch
from formlets.model.locating.refinement import Fit, Refiner
from formlets.model.reconstruction import get_score_names, get_space

_ANGLE_STEP = np.pi / 12
_ORIENTED_MAX_ANGLE = np.pi / 4
_PROPOSAL_COUNT = 16
_ITERATIONS = 7
_MIN_POSE_DISTANCE = 0.1
_MIN_QUALITY_RATIO = 0.75
"""A fit whose quality is below this fraction of the best quality is not refined further."""
_MEAN_ANGLE_BONUS = 0.02
_SIZE_BONUS = 0.12
"""Small patches of a cluttered image fit well by chance, so larger fits are preferred."""
_MIN_PIXELS = 24
_MIN_START_PIXELS = 4
"""A smaller shape has no interior pixels, so its fit is meaningless."""
_MIN_SIZE_FRACTION = 0.04
_MIN_QUALITY = 0.2
"""Fits to pure noise reach about half of this."""


@dataclass(frozen=True)
class Locator:
    """Reusable state for searching images with one model."""

    model: xarray.Dataset
    options: LocateOptions
    appearance: Appearance = field(default_factory=Appearance)

    @functools.cached_property
    def shape(self) -> DeformableShape:
        return DeformableShape.from_model(self.model)

    @functools.cached_property
    def _mean_rotation(self) -> complex:
        """The mean of the training shapes' unit rotations in the image. Near 0 if they are dispersed."""
        unmirrored = self.model["angle"].values[~self.model["mirrored"].values]
        return complex(np.exp(-1j * unmirrored).mean()) if len(unmirrored) else 0j

    def _get_mean_rotation(self, is_mirrored: bool) -> complex:
        return -self._mean_rotation.conjugate() if is_mirrored else self._mean_rotation

    @functools.cached_property
    def _search(self) -> PoseSearch:
        model_options = get_space(self.model).options
        if (self.options.orientation or model_options.orientation) == "keep":
            angles = np.arange(-_ORIENTED_MAX_ANGLE, _ORIENTED_MAX_ANGLE + 1e-9, _ANGLE_STEP)
        else:
            angles = np.arange(0, 2 * np.pi - 1e-9, _ANGLE_STEP)
        reflections = (False, True) if self.options.reflect or model_options.reflect else (False,)
        poses = []
        for scores, angle, is_mirrored in itertools.product(self.shape.typical_scores, angles, reflections):
            factor = np.exp(1j * (angle + np.angle(self._get_mean_rotation(is_mirrored))))
            poses.append(Placement(factor, 0, scores, is_mirrored))
        return PoseSearch(self.shape, poses)

    def _compute_mean_boundary(self, is_mirrored: bool) -> Boundary:
        return self.shape.compute_boundary(Placement(1, 0, self.shape.typical_scores[0], is_mirrored))

    def build_example(
        self, image: ImagePyramid, matched_points: np.ndarray, is_mirrored: bool
    ) -> TrainingExample:
        """Return a training example from `matched_points`, the outline's corresponding points in `image`."""
        points = self.shape.densify_ring(matched_points)
        boundary = Boundary.from_ring(points, np.zeros((0, len(points))))
        mean = self._compute_mean_boundary(is_mirrored)
        if not self.shape.has_fixed_points:
            # Without corresponding points, a smoothed outline approximates the model's initial fit.
            mean = boundary._replace(points=ndimage.gaussian_filter1d(points, len(points) / 32, mode="wrap"))
        centred = mean.points - mean.points.mean()
        factor = np.vdot(centred, points) / np.vdot(centred, centred)
        initial_boundary = mean.transform(factor, points.mean() - factor * mean.points.mean())
        radius = float(np.std(points))
        windows = (image.extract_window(boundary.points, radius, level.pixels) for level in LEVELS)
        copies = [window._replace(pixels=window.pixels.copy()) for window in windows]
        return TrainingExample(copies, boundary, initial_boundary, radius)

    def locate(self, image: ImagePyramid, start: np.ndarray | None) -> Shape:
        """Return the best fit as an unnamed shape in pixels. `start` is an approximate outline or a box."""
        if image.is_blank:
            return make_failed_shape("is blank.")
        if start is not None and (length := np.ptp(start, axis=0).max()) < _MIN_START_PIXELS:
            return make_failed_shape(
                f"has a start that is {length:.2g} pixels long; at least {_MIN_START_PIXELS} are needed. "
                "Give it in pixels, not as fractions of the image size."
            )
        box = None if start is None else _as_box(start)
        if start is None:
            proposals = self._propose_placements(image)
        elif box:
            proposals = self._search.fit_to_box(*box)
        else:
            proposals = self._search.fit_to_outline(start, _PROPOSAL_COUNT)
        refiner = Refiner(self.shape, self.appearance, image, self.options.limit, box)
        fits = self._refine_and_select(refiner, proposals, level=0, count=8, iterations=0)
        fits = self._refine_and_select(refiner, [fit.placement for fit in fits], level=0, count=3)
        starts = [*(fit.placement for fit in fits), *refiner.search_neighbourhood(fits[0])]
        fits = self._refine_and_select(refiner, starts, level=1, count=2)
        [fit] = self._refine_and_select(refiner, [fit.placement for fit in fits], level=2, count=1)
        if not fit.quality >= _MIN_QUALITY:
            return make_failed_shape(f"has no match to the model's shape: the best fit is {fit.quality:.2f}.")
        return self._build_shape(fit)

    def _propose_placements(self, image: ImagePyramid) -> list[Placement]:
        """Return placements from searching `image` and, if colours were learned, its colour evidence."""
        z = self._compute_mean_boundary(False).points
        length = np.abs(z - z[:, None]).max()
        diagonal = np.hypot(image.width, image.height)
        max_length = self.options.max_size or max(diagonal, self.options.min_size or 0)
        min_length = max(_MIN_PIXELS, _MIN_SIZE_FRACTION * np.sqrt(image.width * image.height))
        radii = min(self.options.min_size or min_length, max_length) / length, max_length / length
        placements = []
        for search_image in (image, *self.appearance.build_evidence_images(image)):
            placements += self._search.search_image(search_image, *radii, _PROPOSAL_COUNT)
        return placements

    def _refine_and_select(
        self, refiner: Refiner, starts: list[Placement], level: int, count: int, iterations: int = _ITERATIONS
    ) -> list[Fit]:
        fits = [refiner.refine(start, level, iterations) for start in starts]
        fits.sort(key=self._score_fit, reverse=True)
        if iterations:
            fits[1:] = [fit for fit in fits[1:] if fit.quality > _MIN_QUALITY_RATIO * fits[0].quality]
        return [fits[i] for i in select_distinct([fit.placement for fit in fits], _MIN_POSE_DISTANCE, count)]

    def _score_fit(self, fit: Fit) -> float:
        rotation = fit.placement.factor / fit.placement.radius
        cosine = (rotation * self._get_mean_rotation(fit.placement.is_mirrored).conjugate()).real
        return fit.penalised_quality + _MEAN_ANGLE_BONUS * cosine + _SIZE_BONUS * np.log(fit.placement.radius)

    def _build_shape(self, fit: Fit) -> Shape:
        scores = fit.placement.scores * np.sqrt(self.model["variance"].values)
        model_shapes = build_shapes_from_scores(self.model, scores[None])
        z = self.shape.to_image_coordinates(model_shapes.rings.xy @ [1, 1j], fit.placement)
        # Per-point evidence is noisy, so smooth the support along each ring.
        by_ring = np.split(fit.support, fit.boundary.offsets[1:-1])
        support = np.concatenate([ndimage.gaussian_filter1d(ring, 1, mode="wrap") for ring in by_ring])
        has_evidence = support > 0.5
        is_guessed = ~has_evidence[np.abs(z[:, None] - fit.boundary.points).argmin(axis=1)]
        located = replace(model_shapes, rings=Rings(as_xy(z), model_shapes.rings.offsets), guessed=is_guessed)
        evidence = float(fit.boundary.length_fractions @ has_evidence)
        labels = {"fit": min(fit.quality, 1.0), "evidence": min(evidence, 1.0)}
        labels |= dict(zip(get_score_names(self.model), scores, strict=True))
        return replace(located[0], labels=labels, y_down=True)


def make_failed_shape(message: str) -> Shape:
    """Return the result of a failed search, with `message` as the reason."""
    return Shape("", [], message=message, y_down=True)


def _as_box(ring: np.ndarray) -> tuple[complex, complex] | None:
    """Return two opposite corners of `ring` if it is an axis-aligned rectangle, otherwise None."""
    low = ring.min(axis=0)
    high = ring.max(axis=0)
    fills_its_bounds = abs(compute_signed_area(ring @ [1, 1j])) > 0.99 * (high - low).prod()
    return (complex(*low), complex(*high)) if fills_its_bounds else None
