"""The template: the state learned from a population for matching and aligning new shapes."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import xarray

from formlets.alignment import outlines
from formlets.alignment.atlas import Atlas
from formlets.alignment.landmarks import LandmarkMatcher
from formlets.alignment.procrustes import MatchedPoints, compute_procrustes_mean, compute_upright_rotation
from formlets.alignment.semilandmarks import Semilandmarks
from formlets.core.options import ModelOptions
from formlets.core.schema import TEMPLATE_PREFIX
from formlets.core.shapes import Shapes
from formlets.kernels.geometry.rings import as_xy

_ELASTIC_SECONDS = 2e-4
_NON_ELASTIC_SECONDS = 5e-5


@dataclass(frozen=True)
class Template:
    """Reference to which shapes are matched and aligned.

    Attributes
    ----------
    options : ModelOptions
    reference : complex ndarray
        The Procrustes mean, at the size of the aligned shapes.
    atlas : Atlas, optional
        For outlines that are matched elastically.
    semilandmarks : Semilandmarks, optional
        For landmarks that have curves or sliders.
    """

    options: ModelOptions
    reference: np.ndarray
    atlas: Atlas | None = None
    semilandmarks: Semilandmarks | None = None

    @classmethod
    def learn(cls, shapes: Shapes, options: ModelOptions, anchors: np.ndarray | None = None) -> Template:
        """Learn from usable shapes in any order. With an atlas, call `with_mean_reference` afterwards."""
        if options.landmarks:
            matcher = LandmarkMatcher.learn(shapes, options)
            return cls(options, matcher.reference, semilandmarks=matcher.semilandmarks)
        if options.match == "arc":
            return cls(options, outlines.compute_arc_length_mean(shapes, options))
        placeholder = np.full(options.points, np.nan, complex)
        return cls(options, placeholder, outlines.learn_outline_atlas(shapes, options, anchors))

    def with_mean_reference(self, z: np.ndarray, mirrored: np.ndarray) -> Template:
        """Return a copy whose reference is the upright Procrustes mean of the matched points `z`."""
        mean = compute_procrustes_mean(z, replace(self.options, reflect=False))
        if self.options.align != "none":
            mean = mean * compute_upright_rotation(mean, np.angle(z @ mean.conj()) + np.pi * mirrored)
        return replace(self, reference=mean)

    @property
    def seconds_per_shape(self) -> float:
        """Estimated time to match one shape."""
        return _ELASTIC_SECONDS if self.atlas or self.semilandmarks else _NON_ELASTIC_SECONDS

    @property
    def landmark_matcher(self) -> LandmarkMatcher:
        return LandmarkMatcher(self.options, self.reference, self.semilandmarks)

    def match(
        self, shapes: Shapes, anchors: np.ndarray | None = None, links: np.ndarray | None = None
    ) -> MatchedPoints:
        """Return the corresponding points of usable shapes. `anchors` and `links` apply only to an atlas."""
        if self.options.landmarks:
            return self.landmark_matcher.match(shapes)
        if self.atlas is None:
            return outlines.match_by_arc_length(shapes, self.reference, self.options)
        matcher = outlines.ElasticMatcher(self.options, self.atlas, len(self.reference))
        return matcher.match(shapes, anchors, links)

    def to_variables(self) -> dict[str, xarray.Variable]:
        """Return the variables that store the template in a model. Their names derive from field names."""
        variables = {"reference": xarray.Variable(("anchor", "xy"), as_xy(self.reference))}
        if (part := self.atlas or self.semilandmarks) is not None:
            for field in fields(part):
                values = getattr(part, field.name)
                values = as_xy(values) if values.dtype.kind == "c" else values
                name = TEMPLATE_PREFIX + field.name
                variables[name] = xarray.Variable([f"{name}_{axis}" for axis in range(values.ndim)], values)
        return variables

    @classmethod
    def from_variables(cls, model: xarray.Dataset, options: ModelOptions) -> Template:
        template = cls(options, model["reference"].values @ [1, 1j])
        if arrays := _read_field_arrays(model, Atlas):
            return replace(template, atlas=Atlas(**arrays))
        if arrays := _read_field_arrays(model, Semilandmarks):
            arrays["means"] = arrays["means"] @ [1, 1j]
            return replace(template, semilandmarks=Semilandmarks(**arrays))
        return template


def _read_field_arrays(model: xarray.Dataset, dataclass_type: type) -> dict[str, Any]:
    names = {field.name: TEMPLATE_PREFIX + field.name for field in fields(dataclass_type)}
    return {field: np.array(model[name].values) for field, name in names.items() if name in model.variables}
