"""Least-squares fit of a design, after subtracting block means."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from formlets.core.groupby import compute_group_means

_RANK_TOLERANCE = 1e-8


@dataclass(frozen=True)
class LinearFit:
    """A model whose rows are single shapes, or the means of several.

    Attributes
    ----------
    rows : ndarray of int
        The row index of each shape.
    blocks : ndarray of int
        The block of each row.
    columns : dict of ndarray
        Each term's columns, for the shapes.
    """

    rows: np.ndarray
    blocks: np.ndarray
    columns: Mapping[str, np.ndarray]

    def aggregate_rows(self, values: np.ndarray) -> np.ndarray:
        """Average the shapes' `values` within each row."""
        return compute_group_means(values, self.rows)

    def centre_within_blocks(self, values: np.ndarray) -> np.ndarray:
        """Subtract each block's mean from its rows."""
        return values - compute_group_means(values, self.blocks)[self.blocks]

    @functools.cached_property
    def _matrix(self) -> np.ndarray:
        return self.aggregate_rows(np.hstack([*self.columns.values()]))

    @functools.cached_property
    def _scales(self) -> np.ndarray:
        """Column scales from the standard deviation over shapes, so that rounding error is not amplified."""
        spreads = np.hstack([columns.std(axis=0) for columns in self.columns.values()])
        return np.where(spreads > 0, spreads, np.inf) * np.sqrt(len(self.blocks))

    @functools.cached_property
    def _decomposition(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return _compute_truncated_svd(self.centre_within_blocks(self._matrix) / self._scales)

    @property
    def basis(self) -> np.ndarray:
        """Orthonormal columns that span the model. Sub-models and estimates use coordinates in this basis."""
        return self._decomposition[0]

    @property
    def residual_df(self) -> int:
        return len(self.blocks) - int(self.blocks.max() + 1) - self.basis.shape[1]

    def compute_span(self, term_names: Iterable[str], orthogonal_to: np.ndarray | None = None) -> np.ndarray:
        """Return orthonormal coordinates for the span of `term_names`, with `orthogonal_to` projected out."""
        _, singular_values, right = self._decomposition
        column_terms = np.repeat([*self.columns], [columns.shape[1] for columns in self.columns.values()])
        coordinates = (singular_values[:, None] * right)[:, np.isin(column_terms, list(term_names))]
        if orthogonal_to is not None:
            coordinates = coordinates - orthogonal_to @ (orthogonal_to.T @ coordinates)
        return _compute_truncated_svd(coordinates)[0]

    def compute_leverages(self, span: np.ndarray | None = None) -> np.ndarray:
        """Compute each row's leverage in the model or the sub-model `span`, including the block means."""
        basis = self.basis if span is None else self.basis @ span
        return (basis**2).sum(axis=1) + 1 / np.bincount(self.blocks)[self.blocks]

    def compute_residuals(self, values: np.ndarray, span: np.ndarray | None = None) -> np.ndarray:
        """Compute the residuals of the rows' `values` under the model or the sub-model `span`."""
        basis = self.basis if span is None else self.basis @ span
        centred = self.centre_within_blocks(values)
        centred -= basis @ (basis.T @ centred)
        return centred

    def compute_contrast_weights(self, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coordinates that estimate the effects of column `changes`, and the inestimable part.

        A row of the inestimable part is zero if the data determine that effect.
        """
        _, singular_values, right = self._decomposition
        scaled = changes / np.where(np.isfinite(self._scales), self._scales, 1)
        return scaled @ right.T / singular_values, scaled - scaled @ right.T @ right

    @property
    def mean_row(self) -> np.ndarray:
        return self._matrix.mean(axis=0)

    def estimate_effects(self, changes: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Estimate the effects of column `changes` on the rows' `values`. Inestimable effects are NaN."""
        weights, inestimable = self.compute_contrast_weights(changes)
        return np.where(is_estimable(inestimable)[:, None], weights @ (self.basis.T @ values), np.nan)


def is_estimable(inestimable: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose `inestimable` part, from `compute_contrast_weights`, is zero."""
    return np.linalg.norm(inestimable, axis=-1) < 1e3 * _RANK_TOLERANCE


def _compute_truncated_svd(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    left, singular_values, right = linalg.svd(matrix, full_matrices=False)
    is_nonzero = singular_values > _RANK_TOLERANCE
    return left[:, is_nonzero], singular_values[is_nonzero], right[is_nonzero]
