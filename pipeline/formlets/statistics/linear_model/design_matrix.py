"""The design matrix of a linear model, built from predictors and terms."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from formlets.core.errors import FormletsError
from formlets.core.groupby import find_groups

MAX_COLUMNS = 2000
_MAX_CELLS = 1 << 27


@dataclass(frozen=True)
class Predictor:
    """A factor or a covariate, such as ``species`` or ``log(size)``.

    `values` has one row per shape: a factor's level index, or a covariate's columns. `source` holds the
    untransformed values of `label`.
    """

    values: np.ndarray
    source: np.ndarray
    is_factor: bool
    label: str

    @classmethod
    def from_factor(cls, source: np.ndarray, label: str = "") -> Predictor:
        return cls(find_groups([source])[1], source, True, label)

    @classmethod
    def from_covariate(cls, columns: np.ndarray, source: np.ndarray, label: str = "") -> Predictor:
        return cls(np.asarray(columns, float).reshape(len(source), -1), source, False, label)

    @property
    def width(self) -> int:
        return int(self.values.max()) + 1 if self.is_factor else self.values.shape[1]

    def get_columns(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the design columns for `rows`. A factor's columns are one-hot indicators of its levels."""
        return np.eye(self.width)[self.values[rows]] if self.is_factor else self.values[rows]

    @property
    def average(self) -> np.ndarray:
        """One row, with equal weights for a factor's levels, or the mean of a covariate."""
        return np.full((1, self.width), 1 / self.width) if self.is_factor else self.values.mean(axis=0)[None]


@dataclass(frozen=True)
class Design:
    """Predictors by name, and for each term the names of the predictors that it multiplies."""

    predictors: Mapping[str, Predictor]
    terms: Mapping[str, tuple[str, ...]]

    @classmethod
    def from_factor(cls, name: str, values: np.ndarray) -> Design:
        """Build a one-way design."""
        return cls({name: Predictor.from_factor(values)}, {name: (name,)})

    @property
    def factors(self) -> list[str]:
        return [name for name, predictor in self.predictors.items() if predictor.is_factor]

    @property
    def covariates(self) -> list[str]:
        return [name for name, predictor in self.predictors.items() if not predictor.is_factor]

    def drop_predictor(self, name: str) -> Design:
        """Return a copy without predictor `name` and the terms that contain it."""
        return Design(
            {other: predictor for other, predictor in self.predictors.items() if other != name},
            {term_name: names for term_name, names in self.terms.items() if name not in names},
        )

    @functools.cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """The columns of each term, for all shapes."""
        count = len(next(iter(self.predictors.values())).values)
        width = sum(math.prod(self.predictors[name].width for name in names) for names in self.terms.values())
        if width > MAX_COLUMNS or width * count > _MAX_CELLS:
            raise FormletsError(
                f"The model has {width:,} columns for {count:,} shapes, and the limits are "
                f"{MAX_COLUMNS:,} columns and {_MAX_CELLS:,} cells. "
                "Pass a label of many blocks as `within`, or one of units as `unit`."
            )
        blocks = {name: predictor.get_columns(slice(None)) for name, predictor in self.predictors.items()}
        return self._build_term_columns(blocks)

    def build_rows(self, settings: Mapping[str, np.ndarray]) -> np.ndarray:
        """Build design rows with the predictors in `settings` fixed and the others at their averages."""
        count = max(map(len, settings.values()), default=1)
        blocks = {name: settings.get(name, predictor.average) for name, predictor in self.predictors.items()}
        blocks = {name: np.broadcast_to(block, (count, block.shape[1])) for name, block in blocks.items()}
        return np.hstack([*self._build_term_columns(blocks).values()])

    def find_factor_groups(self, factors: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the names of the observed level combinations of `factors`, and each shape's group index."""
        return find_groups([self.predictors[name].source for name in factors])

    def _build_term_columns(self, blocks: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Build each term's columns, with sum coding or centring where the model includes the term's margin.

        The fit is unchanged, but a main effect becomes the average effect, as type III tests require.
        """
        margins = {frozenset(names) for names in self.terms.values()} | {frozenset[str]()}
        columns = {}
        for term, names in self.terms.items():
            parts = []
            for name in names:
                block, predictor = blocks[name], self.predictors[name]
                if frozenset(names) - {name} in margins:
                    block = (
                        block[:, :-1] - block[:, -1:] if predictor.is_factor else block - predictor.average
                    )
                parts.append(block)
            columns[term] = functools.reduce(_multiply_columns, parts)
        return columns


def _multiply_columns(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first[:, :, None] * second[:, None]).reshape(len(first), -1)
