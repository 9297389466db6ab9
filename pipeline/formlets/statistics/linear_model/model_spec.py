"""Build a `StudyDesign` from a formula over the shapes' labels, or from a list of labels."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import xarray

from formlets.core.calibration import have_common_unit, require_common_unit
from formlets.core.dataset import read_columns, read_label_values, read_row_values
from formlets.core.errors import FormletsError, OptionError, format_list
from formlets.core.labels import is_missing
from formlets.statistics.linear_model.design_matrix import Design, Predictor
from formlets.statistics.linear_model.formula_terms import parse_formula
from formlets.statistics.linear_model.study_design import StudyDesign

SIZE = "size"
LOG_SIZE = "log size"
"""The name of the size term that is added when `by` is used without a formula."""
MAX_LABELS = 4
_MAX_NUMERIC_LEVELS = 12


@dataclass(frozen=True)
class LinearModelSpec:
    """A linear model: a `formula` or labels `by`, and the labels of any blocks (`within`) and units.

    With `at_equal_size` and no formula, log centroid size is added as a covariate.
    """

    formula: str | None
    by: tuple[str, ...] = ()
    within: str | None = None
    unit: str | None = None
    at_equal_size: bool = True

    def build_study(self, model: xarray.Dataset) -> tuple[StudyDesign, np.ndarray]:
        """Return the study design, and a mask of the shapes that have a value for every label it uses."""
        if len(self.by) > MAX_LABELS:
            raise OptionError(f"`by` takes up to {MAX_LABELS} labels. For more, use `formula`.")
        terms = None if self.formula is None else parse_formula(self.formula)
        factors = [factor for term in terms or () for factor in term]
        used_labels = self.by if terms is None else [label for factor in factors for label in factor.labels]
        columns = {name: self._get_column(model, name) for name in used_labels}
        grouping_labels = (name for name in (self.within, self.unit) if name is not None)
        grouping = {name: read_label_values(model, name) for name in grouping_labels}
        mask = ~np.any([is_missing(values) for values in (*columns.values(), *grouping.values())], axis=0)
        if not mask.any():
            raise FormletsError(f"No shape has a value for all of {', '.join(columns | grouping)}.")
        columns = {name: values[mask] for name, values in columns.items()}
        for name, values in columns.items():
            if (values == values[0]).all():
                value = values.item(0)
                raise FormletsError(f"Every shape has the {name} {value!r}, so there is nothing to compare.")

        rows = read_columns(model)[mask]
        if terms is None:
            design = _build_design_from_labels(columns)
        else:
            if SIZE in columns:
                remedy = "Read them in one unit with `pixel_size`, or leave size out of the formula."
                require_common_unit(rows, remedy)
            by_name = {factor.name: factor for factor in factors}
            predictors = {name: by_name[name].build_predictor(columns, rows.names) for name in by_name}
            term_factors = [tuple(factor.name for factor in term) for term in terms]
            design = Design(predictors, {":".join(names): names for names in term_factors})
        blocks, units = (None if name is None else grouping[name][mask] for name in (self.within, self.unit))
        study = StudyDesign.from_labels(design, rows, blocks, units, self.unit)
        if terms is None and self.at_equal_size and have_common_unit(rows):
            study = _add_size_term(study, read_row_values(model, "centroid_size")[mask])
        return study, mask

    def get_grouping_factors(self, design: Design) -> list[str]:
        """Return the factors whose combinations are the groups: those in `by`, or else all."""
        factors = design.factors
        if self.formula is None or not self.by:
            return factors
        factors_by_label = {design.predictors[name].label.casefold(): name for name in factors}
        if unknown := [label for label in self.by if label.casefold() not in factors_by_label]:
            raise OptionError(
                f"With `formula`, `by` must name its factors, and {unknown[0]!r} is not one of them"
                f"{': ' * bool(factors)}{format_list(factors)}."
            )
        return [factors_by_label[label.casefold()] for label in self.by]

    def require_testable(self, study: StudyDesign) -> None:
        """Raise if no term varies within blocks, or no residual degrees of freedom remain."""
        terms = study.design.terms
        fits = {term: study.select_fit(terms[term])[0] for term in terms if term != LOG_SIZE}
        if self.within and not any(fit.compute_span([term]).size for term, fit in fits.items()):
            raise FormletsError(
                f"No {self.within} holds more than one group. If those are dishes or animals, "
                f'pass `unit="{self.within}"`.'
            )
        if not any(fit.residual_df for fit in fits.values()):
            raise FormletsError(
                f"Each group has a single {study.unit_name}, "
                "so there is no residual variance to test against."
            )

    def _get_column(self, model: xarray.Dataset, name: str) -> np.ndarray:
        """Return a column. In a formula, size means centroid size; another letter case selects a label."""
        is_size = self.formula is not None and name == SIZE
        return read_row_values(model, "centroid_size") if is_size else read_label_values(model, name)


def is_covariate(values: np.ndarray) -> bool:
    """Return whether a label's values are a covariate rather than a factor.

    Numbers are factor levels if they repeat, and are few or consecutive from 0 or 1.
    """
    if values.dtype.kind not in "fiu":
        return False
    distinct = np.unique(values)
    are_codes = distinct[0] in (0, 1) and bool((np.diff(distinct) == 1).all())
    are_groups = 2 * len(distinct) <= len(values) and (len(distinct) <= _MAX_NUMERIC_LEVELS or are_codes)
    return len(distinct) > 2 and not are_groups


def _build_design_from_labels(columns: Mapping[str, np.ndarray]) -> Design:
    """Build a design with all interactions of the factors, and additive covariates."""
    predictors = {
        name: Predictor.from_covariate(values, values, name)
        if is_covariate(values)
        else Predictor.from_factor(values, name)
        for name, values in columns.items()
    }
    factors = [name for name, predictor in predictors.items() if predictor.is_factor]
    terms: dict[str, tuple[str, ...]] = {name: (name,) for name in predictors}
    for size in range(2, len(factors) + 1):
        terms |= {" × ".join(names): names for names in itertools.combinations(factors, size)}
    return Design(predictors, terms)


def has_size_variation(sizes: np.ndarray) -> bool:
    """Return whether the centroid sizes differ by more than rounding error."""
    return bool(np.ptp(np.log(sizes)) >= 1e-9)


def _add_size_term(study: StudyDesign, sizes: np.ndarray) -> StudyDesign:
    """Add the `LOG_SIZE` term, unless size is constant or at most 2 residual degrees of freedom remain."""
    if not has_size_variation(sizes) or study.cell_fit.residual_df <= 2:
        return study
    predictors = {**study.design.predictors, LOG_SIZE: Predictor.from_covariate(np.log(sizes), sizes, SIZE)}
    return replace(study, design=Design(predictors, {**study.design.terms, LOG_SIZE: (LOG_SIZE,)}))
