"""The response matrix of a shape model, and its conversion back to shapes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray

from formlets.classification.base_classifiers import SIGNATURE_STD_FLOOR
from formlets.core.dataset import require_variable
from formlets.core.errors import FormletsError
from formlets.model.examples import has_all_examples
from formlets.model.reconstruction import get_modes, get_space
from formlets.model.spaces import LevelSetSpace, PointSpace


@dataclass(frozen=True)
class Responses:
    """The training shapes of a model, one per row.

    ``deviations @ axes`` is each shape's features minus the model's mean. This is exact if the model stores
    its examples; for a very large model, `deviations` are only the scores.
    """

    space: PointSpace
    deviations: np.ndarray
    axes: np.ndarray
    signatures: np.ndarray | None

    @classmethod
    def from_model(cls, model: xarray.Dataset, mask: np.ndarray) -> Responses:
        space = get_space(model)
        signatures = None
        if "signature" in model:
            signatures = require_variable(model, "signature", ("shape", "signature_feature")).values[mask]
        if not has_all_examples(model):
            return cls(space, model["scores"].values[mask], get_modes(model), signatures)
        rows = model["examples"].values[mask] - space.mean
        if len(rows) >= rows.shape[1]:
            return cls(space, rows, np.eye(rows.shape[1]), signatures)
        axes = np.linalg.qr(rows.T)[0].T
        return cls(space, rows @ axes.T, axes, signatures)

    def compute_values(self, features: str) -> np.ndarray:
        """Compute the response matrix: the standardised signatures, or the shape coordinates.

        Shapes of unit size lie on a sphere. As in geomorph, they are projected onto its tangent at the mean.
        """
        if features == "signature":
            if self.signatures is None:
                raise FormletsError(
                    'The model holds no signatures for `features="signature"`. A model of outlines does, '
                    "if it is fitted with this version to at most 131,072 shapes."
                )
            signatures = self.signatures.astype(float)
            return (signatures - signatures.mean(axis=0)) / (signatures.std(axis=0) + SIGNATURE_STD_FLOOR)
        options = self.space.options
        if isinstance(self.space, LevelSetSpace) or options.align != "similarity" or options.tangent:
            return self.deviations
        pole = self.axes @ self.space.mean / np.linalg.norm(self.space.mean)
        # `axes` may span only part of the pole; the projection shortens that part by this factor.
        shortening = 1 / (1 + np.sqrt(max(1 - pole @ pole, 0)))
        return self.deviations - shortening * np.outer(self.deviations @ pole, pole)

    def to_change_variable(self, deviations: np.ndarray, *dims: str) -> tuple[Any, ...]:
        """Convert `deviations` to a variable of shape changes, over `dims` and the model's dimensions."""
        changes = (deviations @ self.axes).reshape(*deviations.shape[:-1], *self.space.shape)
        return (*dims, *self.space.dims), changes

    def to_shape_variable(self, deviations: np.ndarray, *dims: str) -> tuple[Any, ...]:
        """Convert `deviations` to a variable of shapes, by adding the mean shape."""
        all_dims, changes = self.to_change_variable(deviations, *dims)
        return all_dims, changes + self.space.mean.reshape(self.space.shape)
