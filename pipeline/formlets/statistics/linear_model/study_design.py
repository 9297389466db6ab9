"""A design with blocks and experimental units, which determine the stratum in which each term is tested."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from formlets.core.errors import FormletsError
from formlets.core.groupby import combine_codes, find_first_rows, find_groups
from formlets.core.shapes import Shapes
from formlets.io.reading.selection import IMAGE_LABELS
from formlets.statistics.linear_model.design_matrix import Design, Predictor
from formlets.statistics.linear_model.linear_fit import LinearFit

SHAPE = "shape"
IMAGE = "image"


def is_constant_within(values: np.ndarray, codes: np.ndarray) -> bool:
    """Return whether all rows with the same code have the same values."""
    return bool((values == values[find_first_rows(codes)][codes]).all())


def infer_image_units(rows: Shapes, predictor_values: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return each shape's image index if images are the experimental units, and otherwise None.

    Images are units if they hold several shapes each, and a predictor is constant within each image and
    replicated across images.
    """
    columns = [rows.columns["source"], *(rows.labels[name] for name in IMAGE_LABELS if name in rows.labels)]
    images = find_groups(columns)[1]
    count = images.max() + 1
    constant = [values for values in predictor_values if is_constant_within(values, images)]
    if not constant or count < 3 or 2 * count > len(images):
        return None
    # Unlike a factor, a covariate leaves residual degrees of freedom even if it differs for every image.
    factors = [values for values in constant if values.dtype.kind != "f"]
    return images if not factors or len(find_groups(factors)[0]) < count else None


@dataclass(frozen=True)
class StudyDesign:
    """A design with, for each shape, its block and its unit.

    A term that is constant within units is tested on their means. One that varies within them is tested
    within them, as in a split-plot design.
    """

    design: Design
    blocks: np.ndarray
    units: np.ndarray
    unit_name: str

    @classmethod
    def from_labels(
        cls,
        design: Design,
        rows: Shapes,
        blocks: np.ndarray | None,
        units: np.ndarray | None,
        unit: str | None,
        allow_paired: bool = False,
    ) -> StudyDesign:
        """Build a study from the labels `blocks` and `units`. Without `units`, images may serve as units.

        Units that contain several groups raise, unless they are the blocks or `allow_paired` is set.
        """
        codes = np.zeros(len(rows), int) if blocks is None else find_groups([blocks])[1]
        if units is None:
            predictor_values = [
                predictor.values if predictor.is_factor else predictor.values[:, 0]
                for predictor in design.predictors.values()
            ]
            images = infer_image_units(rows, [values for values in predictor_values if np.ptp(values)])
            if images is None or is_constant_within(images, codes):
                return cls(design, codes, np.arange(len(rows)), SHAPE)
            return cls(design, codes, combine_codes([images, codes]), IMAGE)

        # Unit labels, such as dish numbers, may restart in each block.
        study = cls(design, codes, combine_codes([find_groups([units])[1], codes]), unit or SHAPE)
        if not study.has_units:
            return cls(design, codes, np.arange(len(rows)), unit or SHAPE)
        is_permutable = allow_paired or study._is_paired or not design.factors
        if not (is_permutable or any(map(study._is_constant_within_units, design.factors))):
            raise FormletsError(
                f"At least one {unit} holds shapes of several groups, so it cannot be permuted as a unit. "
                f'If the same ones were measured in each group, add `within="{unit}"`. '
                "If their numbering restarts in each group, give each a unique name."
            )
        return study

    @property
    def has_units(self) -> bool:
        return bool(self.units.max() + 1 < len(self.units))

    @property
    def _is_paired(self) -> bool:
        return bool(self.units.max() == self.blocks.max())

    def _is_constant_within_units(self, name: str) -> bool:
        return is_constant_within(self.design.predictors[name].values, self.units)

    def _has_repeated_values(self, predictor: Predictor) -> bool:
        """Return whether the predictor's values repeat within units, like the days of repeated measures."""
        if predictor.is_factor:
            return True
        return 2 * (combine_codes([self.units, *predictor.values.T]).max() + 1) <= len(self.units)

    @functools.cached_property
    def cells(self) -> np.ndarray:
        """For each shape, the index of its unit and condition."""
        if not self.has_units:
            return self.units
        columns = [self.units]
        for predictor in filter(self._has_repeated_values, self.design.predictors.values()):
            columns.extend(np.atleast_2d(predictor.values.T))
        return combine_codes(columns)

    def select_fit(self, names: Sequence[str]) -> tuple[LinearFit, str]:
        """Return the fit in which the term of predictors `names` is tested, and the name of its row unit."""
        if not self.has_units or all(map(self._is_constant_within_units, names)):
            return self.unit_fit, self.unit_name
        if all(self._has_repeated_values(self.design.predictors[name]) for name in names):
            return self._within_unit_cell_fit, self.unit_name
        return self._within_unit_shape_fit, SHAPE

    @functools.cached_property
    def cell_fit(self) -> LinearFit:
        """The fit with one row per cell, in which any two groups can be compared."""
        return self._fit(self.cells, self.blocks) if self.has_units else self.unit_fit

    @functools.cached_property
    def shape_fit(self) -> LinearFit:
        """The fit with one row per shape, for estimates that need no test."""
        return self._fit(np.arange(len(self.units)), self.blocks) if self.has_units else self.unit_fit

    @functools.cached_property
    def unit_fit(self) -> LinearFit:
        """The fit with one row per unit."""
        return self._fit(self.units, self.blocks)

    @functools.cached_property
    def _within_unit_cell_fit(self) -> LinearFit:
        return self._fit(self.cells, self.units)

    @functools.cached_property
    def _within_unit_shape_fit(self) -> LinearFit:
        return self._fit(np.arange(len(self.units)), self.units)

    def _fit(self, rows: np.ndarray, blocks: np.ndarray) -> LinearFit:
        return LinearFit(rows, blocks[find_first_rows(rows)], self.design.columns)
