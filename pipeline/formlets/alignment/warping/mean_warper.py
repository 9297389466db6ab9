"""The warps from a model's mean onto matched shapes, in the shapes' own coordinates."""

import numpy as np
import xarray

from formlets.alignment.template import Template
from formlets.alignment.warping.fitting import WarpFitter
from formlets.alignment.warping.warps import Warp
from formlets.core.errors import FormletsError
from formlets.kernels.geometry.rings import as_xy
from formlets.kernels.geometry.self_intersections import smooth_until_simple


class MeanWarper:
    """Fitter of warps from a template's mean outline, and the surrounding plane, onto shapes."""

    def __init__(self, template: Template) -> None:
        if template.options.landmarks:
            raise FormletsError("This operation requires a model of outlines, not of landmarks.")
        self.outline = smooth_until_simple(as_xy(template.reference))
        self._fitter = WarpFitter(self.outline @ [1, 1j])
        self._max_shifts = template.options.formlets

    def warp_onto(self, points: np.ndarray, is_flipped: bool) -> Warp:
        """Return the warp onto a shape's corresponding points, which may be denser than the mean's.

        `is_flipped` is true if `points` run clockwise.
        """
        signs = np.array([1, -1 if is_flipped else 1])
        target = (points * signs)[:: len(points) // len(self.outline)]
        warp = self._fitter.fit(target @ [1, 1j], self._max_shifts)
        return Warp(warp.chain, warp.source, warp.target * signs[:, None])


def get_flipped_mask(correspondence: xarray.Dataset) -> xarray.Variable:
    """Return a mask of the shapes whose corresponding points run clockwise."""
    return correspondence.variables["y_down"] ^ correspondence.variables["mirrored"]
