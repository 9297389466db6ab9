"""Procrustes ANOVA: the sums of squares of a linear model's terms, and their tests."""

from typing import Any, NamedTuple

import numpy as np

from formlets.statistics.linear_model.linear_fit import LinearFit
from formlets.statistics.linear_model.permutation_tests import (
    NullDistribution,
    Permutations,
    compute_columnwise_null_distribution,
    compute_effect_size,
    compute_null_distribution,
    compute_p_values,
    compute_squared_norms,
    compute_squared_residual_weights,
    make_variance_estimator,
)
from formlets.statistics.linear_model.study_design import StudyDesign

RESIDUAL = "Residual"
TOTAL = "Total"
BLOCKS = "Blocks"
_ROUNDING_TOLERANCE = 1e-20
"""Variation below this fraction of the total is rounding error."""


class AnovaRow(NamedTuple):
    """An ANOVA table row. `f`, `z` and `p_classical` match geomorph; `p` allows for unequal variances."""

    df: int
    sum_of_squares: float
    mean_square: float
    r_squared: float
    f: float = np.nan
    z: float = np.nan
    p: float = np.nan
    p_classical: float = np.nan
    at_floor: bool = False
    unit: str = ""

    @classmethod
    def from_sum_of_squares(cls, df: int, sum_of_squares: float, total: float, unit: str) -> AnovaRow:
        """Build a row without test statistics."""
        mean_square = sum_of_squares / df if df else np.nan
        r_squared = sum_of_squares / total if total else np.nan
        return cls(int(df), sum_of_squares, mean_square, r_squared, unit=unit)


def compute_anova_table(
    study: StudyDesign, values: np.ndarray, ss_type: str, permutations: Permutations
) -> dict[str, AnovaRow]:
    """Test each term on the shapes' values, and add the rows of any blocks, the residual and the total."""
    table = {name: test_term(study, name, values, ss_type, permutations) for name in study.design.terms}
    # If terms are tested in several strata, the remaining rows describe the coarsest.
    levels = (study.select_fit(names) for names in study.design.terms.values())
    fit, unit = min(levels, key=lambda level: (not level[0].basis.size, len(level[0].blocks)))
    rows = fit.aggregate_rows(values)
    total = _sum_squares(rows - rows.mean(axis=0))
    if fit.blocks.any():
        between_blocks = total - _sum_squares(fit.centre_within_blocks(rows))
        table[BLOCKS] = AnovaRow.from_sum_of_squares(fit.blocks.max(), between_blocks, total, unit)
    residual = _sum_squares(fit.compute_residuals(rows))
    table[RESIDUAL] = AnovaRow.from_sum_of_squares(fit.residual_df, residual, total, unit)
    table[TOTAL] = AnovaRow.from_sum_of_squares(len(rows) - 1, total, total, unit)
    return table


def build_anova_variables(table: dict[str, AnovaRow]) -> dict[str, Any]:
    """Return an ANOVA's columns along the dimension `term`."""
    columns = {field: np.array([getattr(row, field) for row in table.values()]) for field in AnovaRow._fields}
    columns["unit"] = columns["unit"].astype(object)
    return {"term": np.array([*table], object)} | {name: ("term", values) for name, values in columns.items()}


def compute_term_spans(
    study: StudyDesign, fit: LinearFit, term_name: str, ss_type: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sub-model that a term is adjusted for, and what the term adds to it."""
    terms = study.design.terms
    if ss_type == "I":
        adjusted_for = [*terms][: [*terms].index(term_name)]
    elif ss_type == "III":
        adjusted_for = [other for other in terms if other != term_name]
    else:
        adjusted_for = [other for other in terms if not {*terms[term_name]} <= {*terms[other]}]
    reduced = fit.compute_span(adjusted_for)
    return reduced, fit.compute_span([term_name], orthogonal_to=reduced)


def test_term(
    study: StudyDesign, term_name: str, values: np.ndarray, ss_type: str, permutations: Permutations
) -> AnovaRow:
    """Test the term `term_name`, and return its ANOVA row."""
    fit, unit = study.select_fit(study.design.terms[term_name])
    rows = fit.aggregate_rows(values)
    reduced, term = compute_term_spans(study, fit, term_name, ss_type)
    total = _sum_squares(rows - rows.mean(axis=0))
    explained = _sum_squares(term.T @ (fit.basis.T @ rows))
    row = AnovaRow.from_sum_of_squares(term.shape[1], explained, total, unit)
    is_testable = row.df and fit.residual_df
    if not (is_testable and _sum_squares(fit.compute_residuals(rows, reduced)) > _ROUNDING_TOLERANCE * total):
        return row

    estimate_variances = make_variance_estimator(fit)
    weights = ((fit.basis @ term) ** 2).sum(axis=1).astype(np.float32)

    def compute_ratios(coordinates: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Return the studentised ratio, which for one factor is Anderson's F₂, and the classical F."""
        projected = np.tensordot(term.T.astype(coordinates.dtype), coordinates, 1)
        effects = compute_squared_norms(projected).sum(axis=0)
        squares = compute_squared_norms(errors)
        expected = weights @ estimate_variances(squares), squares.sum(axis=0) * (row.df / fit.residual_df)
        return effects[:, None] / np.maximum(np.transpose(expected), 1e-15 * effects[:, None] + 1e-37)

    null = compute_null_distribution(fit, rows, reduced, compute_ratios, permutations)
    robust = NullDistribution(*(statistics[..., :1] for statistics in null))
    f = float(null.observed[1])
    return row._replace(
        f=f,
        z=compute_effect_size(f, null.permuted[:, 1]),
        p=robust.p.item(),
        p_classical=compute_p_values(null.observed, null.permuted)[1],
        at_floor=robust.is_at_floor.item(),
    )


def test_pointwise(
    fit: LinearFit, values: np.ndarray, reduced: np.ndarray, term: np.ndarray, permutations: Permutations
) -> NullDistribution | None:
    """Test `term` at each point of `values` (rows, points, components). Return None if it is untestable."""
    rows = values.reshape(len(values), -1)
    if not (term.shape[1] and fit.residual_df and fit.compute_residuals(rows, reduced).any()):
        return None
    weights = compute_squared_residual_weights(fit, ((fit.basis @ term) ** 2).sum(axis=1))

    def compute_ratios(coordinates: np.ndarray, variances: np.ndarray) -> np.ndarray:
        pointwise_shape = (len(variances), *values.shape[1:])
        effects = (np.tensordot(term.T.astype(coordinates.dtype), coordinates, 1) ** 2).sum(axis=0)
        expected = variances.reshape(pointwise_shape).sum(axis=2)
        # The variance floor stops rounding error at a nearly constant point from becoming significant.
        floor = 1e-6 * expected.mean(axis=1, keepdims=True)
        return effects.reshape(pointwise_shape).sum(axis=2) / (expected + floor + 1e-30)

    return compute_columnwise_null_distribution(fit, rows, reduced, weights, compute_ratios, permutations)


def _sum_squares(values: np.ndarray) -> float:
    return float(np.vdot(values, values))
