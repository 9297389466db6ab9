"""Feature spaces: the map from features to shapes for each kind of model."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import ndimage

from formlets.alignment.warping.fitting import WarpFitter
from formlets.alignment.warping.warps import Warp
from formlets.core.errors import FormletsError
from formlets.core.options import ModelOptions
from formlets.core.shapes import LANDMARKS, Shape, Shapes
from formlets.io.reading.cleaning import clean_shapes
from formlets.kernels.codec.decode import build_simple_ring
from formlets.kernels.geometry.contours import trace_contours
from formlets.kernels.geometry.repair import are_valid_rings
from formlets.kernels.geometry.rings import Rings, as_xy
from formlets.kernels.geometry.self_intersections import is_simple, smooth_until_simple

CROSSING = "crossing"
"""The flag of an outline that crosses itself."""


@dataclass(frozen=True)
class PointSpace:
    """Features are the aligned points: x1, y1, x2, y2 and so on.

    `mean` is the model's mean. `box` is the x, y and side of the square that a level set's grid covers.
    """

    options: ModelOptions
    mean: np.ndarray
    box: np.ndarray

    model_kind: ClassVar = "points"
    dims: ClassVar = ("point", "xy")
    seconds_per_shape: ClassVar = 5e-5
    """Estimated time to compute one shape's features."""

    @property
    def shape(self) -> tuple[int, int]:
        """The sizes of `dims`."""
        return len(self.mean) // 2, 2

    def build_shapes(self, features: np.ndarray) -> Shapes:
        """Return an unnamed shape in the model's frame for each row of `features`."""
        rings = Rings.from_stack(features.reshape(len(features), *self.shape))
        if self.options.landmarks:
            return Shapes.build(rings, roles=LANDMARKS)
        return Shapes.build(rings, flags=np.where(are_valid_rings(rings), "", CROSSING))

    def reconstruct_features(self, features: np.ndarray) -> np.ndarray:
        """Return the features of the shapes that `build_shapes` makes from `features`."""
        return features


class LevelSetSpace(PointSpace):
    """Features are signed distances to the aligned rings, negative inside, at a grid's cell centres."""

    model_kind: ClassVar = "levelset"
    dims: ClassVar = ("row", "column")
    seconds_per_shape: ClassVar = 1e-3

    @property
    def shape(self) -> tuple[int, int]:
        return (self.options.resolution,) * 2

    def build_shapes(self, features: np.ndarray) -> Shapes:
        return clean_shapes(Shapes.of(map(self._trace, features.reshape(-1, *self.shape))))

    def _trace(self, field: np.ndarray) -> Shape:
        rings, _, areas = trace_contours(field < 0, -field / self.box[2])
        scaled_rings = [ring * (self.box[2] / len(field)) + self.box[:2] for ring in rings]
        message = "" if scaled_rings else "is empty: its signed distance field has no interior."
        return Shape("", scaled_rings, (areas < 0).tolist(), message=message)

    def count_parts_and_holes(self, features: np.ndarray) -> tuple[int, int]:
        """Return one field's counts of parts and of holes."""
        inside = np.pad(features.reshape(self.shape) < 0, 1)
        return ndimage.label(inside, np.ones((3, 3)))[1], ndimage.label(~inside)[1] - 1


class FormletSpace(PointSpace):
    """Features are aligned points, used as the target of a chain of local warps of the mean."""

    model_kind: ClassVar = "formlet"

    @functools.cached_property
    def base_outline(self) -> np.ndarray:
        """The mean. For outlines it is smoothed until it does not self-intersect."""
        mean = self.mean.reshape(-1, 2)
        outline = mean if self.options.landmarks else smooth_until_simple(mean)
        if not is_simple(outline):
            raise FormletsError(
                "A formlet model needs a mean that does not cross itself, so points must follow an outline."
            )
        return outline

    @functools.cached_property
    def _fitter(self) -> WarpFitter:
        return WarpFitter(self.base_outline @ [1, 1j])

    def fit_warp(self, features: np.ndarray) -> Warp:
        """Return the warp from the mean to one row of features."""
        return self._fitter.fit(features.reshape(self.shape) @ [1, 1j], self.options.formlets)

    def build_shapes(self, features: np.ndarray) -> Shapes:
        """Return warps of the mean's vertices. Vertices are added only where edges would intersect."""
        return Shapes.build(Rings.from_arrays([self._warp_outline(self.fit_warp(row)) for row in features]))

    def _warp_outline(self, warp: Warp) -> np.ndarray:
        outline = self.base_outline
        closed = np.append(outline, outline[:1], axis=0).view(complex)[:, 0]

        def evaluate_curve(t: np.ndarray) -> np.ndarray:
            return warp(as_xy(np.interp(t * len(outline), np.arange(len(closed)), closed)))

        return build_simple_ring(np.arange(len(outline)) / len(outline), warp(outline), evaluate_curve)

    def reconstruct_features(self, features: np.ndarray) -> np.ndarray:
        return np.array([self.fit_warp(row)(self.base_outline).ravel() for row in features])


SPACES = {space.model_kind: space for space in (PointSpace, LevelSetSpace, FormletSpace)}
