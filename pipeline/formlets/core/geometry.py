"""The geometry of a table of shapes: its rings, without names or labels."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from formlets.kernels.geometry.rings import Rings, compute_offsets, concatenate_ranges

OUTLINE = "outline"
CURVE = "curve"
LANDMARKS = "landmarks"


@dataclass(frozen=True, repr=False, eq=False)
class Geometry:
    """The rings of each shape. The subclass `Shapes` documents the attributes."""

    rings: Rings
    ring_bounds: np.ndarray
    holes: np.ndarray
    roles: np.ndarray
    guessed: np.ndarray | None = None

    @property
    def main_rings(self) -> np.ndarray:
        """The index in `rings` of each shape's first ring."""
        return self.ring_bounds[:-1]

    @property
    def ring_counts(self) -> np.ndarray:
        """The count of rings in each shape."""
        return self.ring_bounds[1:] - self.ring_bounds[:-1]

    @property
    def point_counts(self) -> np.ndarray:
        """The count of points in each shape."""
        return np.diff(self.rings.offsets[self.ring_bounds])

    @property
    def ring_owners(self) -> np.ndarray:
        """The row of each ring's shape."""
        return np.repeat(np.arange(len(self)), self.ring_counts)

    @property
    def ring_indices(self) -> np.ndarray:
        """The index of each ring within its shape."""
        return np.arange(len(self.rings)) - np.repeat(self.main_rings, self.ring_counts)

    @property
    def guessed_mask(self) -> np.ndarray:
        """The mask `guessed`, or an all-false mask if that is None."""
        return np.zeros(len(self.rings.xy), bool) if self.guessed is None else self.guessed

    def select_rings(self, rings: np.ndarray, ring_counts: np.ndarray) -> Self:
        """Return the same rows with only the ring indices `rings`, of which shape i has `ring_counts[i]`."""
        guessed = self.guessed
        if guessed is not None:
            guessed = guessed[concatenate_ranges(self.rings.offsets[rings], self.rings.counts[rings])]
        return replace(
            self,
            rings=self.rings.take(rings),
            ring_bounds=compute_offsets(ring_counts),
            holes=self.holes[rings],
            roles=self.roles[rings],
            guessed=guessed,
        )

    def __len__(self) -> int:
        return len(self.ring_bounds) - 1
