"""Fit a linear model to a shape model's shapes, and compare groups and covariates."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray
from scipy import linalg

from formlets.classification import validation
from formlets.core.errors import FormletsError
from formlets.core.groupby import compute_group_means, find_first_rows
from formlets.core.options import CompareOptions
from formlets.statistics.linear_model import contrasts
from formlets.statistics.linear_model.anova import build_anova_variables, compute_anova_table, test_term
from formlets.statistics.linear_model.contrasts import MAX_GROUPS, predict_values
from formlets.statistics.linear_model.design_matrix import Design
from formlets.statistics.linear_model.findings import SIGNIFICANCE_LEVEL, describe_findings
from formlets.statistics.linear_model.model_spec import LOG_SIZE, LinearModelSpec
from formlets.statistics.linear_model.permutation_tests import Permutations
from formlets.statistics.linear_model.study_design import SHAPE, StudyDesign
from formlets.statistics.responses import Responses

PERCENTILES = (5, 25, 50, 75, 95)
_MAX_CLASSIFIER_COLUMNS = 256
_MIN_BLOCKS_FOR_FOLDS = 5
_MAX_COMPONENTS = 64
_SHAPES_PER_COMPONENT = 4
"""With fewer shapes per component, the variates would overfit and separate groups that do not differ."""


def compare_shapes(
    model: xarray.Dataset,
    spec: LinearModelSpec,
    options: CompareOptions,
    permutations: Permutations,
    classify: bool = True,
) -> xarray.Dataset:
    """Compute the ANOVA and all results derived from its fit. docs/statistics.md lists the variables.

    A caller that trains its own classifier passes ``classify=False`` to skip the cross-validation.
    """
    study, mask = spec.build_study(model)
    factors = spec.get_grouping_factors(study.design)
    spec.require_testable(study)
    responses = Responses.from_model(model, mask)
    values = responses.compute_values(options.features)
    table = compute_anova_table(study, values, options.type, permutations)
    unadjusted = {}
    if LOG_SIZE in study.design.predictors:
        without_size = replace(study, design=study.design.drop_predictor(LOG_SIZE))
        for term in without_size.design.terms:
            if not table[term].p <= SIGNIFICANCE_LEVEL:
                unadjusted[term] = test_term(without_size, term, values, options.type, permutations)

    result = xarray.Dataset(build_anova_variables(table) | _describe_covariates(study, responses))
    if factors:
        names, groups = study.design.find_factor_groups(factors)
        if len(names) > MAX_GROUPS:
            raise FormletsError(
                f"{' × '.join(factors)} makes {len(names):,} groups, and the limit is {MAX_GROUPS}. "
                "Name fewer labels in `by`, or pass a label of blocks as `within`."
            )
        settings = contrasts.build_group_columns(study.design, factors, groups)
        comparison = _GroupComparison(study, groups, settings, responses, values, permutations)
        result = result.assign(
            comparison.compare_means(names)
            | comparison.compare_slopes()
            | comparison.compare_disparities()
            | comparison.describe_canonical_variates()
            | (comparison.evaluate_classifier() if classify else {})
        )
        result = result.assign_coords(group=names, predicted=names, shape_group=("shape", names[groups]))
        result = result.assign_coords(name=("shape", model["name"].values[mask]))
    return result.assign_attrs(
        _describe_test(study, spec, options, permutations),
        unlabelled=int((~mask).sum()),
        finding=describe_findings(table, study.unit_name if study.has_units else "", unadjusted),
    )


def run_anova(model: xarray.Dataset, spec: LinearModelSpec, permutations: Permutations) -> xarray.Dataset:
    """Compute only the ANOVA table, with the default options."""
    options = CompareOptions()
    study, mask = spec.build_study(model)
    spec.require_testable(study)
    values = Responses.from_model(model, mask).compute_values(options.features)
    variables = build_anova_variables(compute_anova_table(study, values, options.type, permutations))
    return xarray.Dataset(variables, attrs=_describe_test(study, spec, options, permutations))


def _describe_test(
    study: StudyDesign, spec: LinearModelSpec, options: CompareOptions, permutations: Permutations
) -> dict[str, Any]:
    return {
        "by": list(spec.by),
        "formula": spec.formula or "",
        "within": spec.within or "",
        "unit": study.unit_name if study.has_units else spec.unit or SHAPE,
        "type": options.type,
        "features": options.features,
        "permutations": permutations.count,
    }


def _describe_covariates(study: StudyDesign, responses: Responses) -> dict[str, Any]:
    """Predict the shape along each covariate, with the other predictors at their averages."""
    design = study.design
    allometry = np.full(len(responses.axes), np.nan)
    covariate_values = []
    shapes = []
    for name in design.covariates:
        source = design.predictors[name].source
        ranks = np.rint(np.multiply(PERCENTILES, (len(source) - 1) / 100)).astype(int)
        rows = np.argsort(source, kind="stable")[ranks]
        # Functions of one label, such as its square, change together.
        settings = {
            other: design.predictors[other].get_columns(rows)
            for other in design.covariates
            if np.array_equal(design.predictors[other].source, source)
        }
        fit = study.select_fit([name])[0]
        covariate_values.append(source[rows])
        origin = design.build_rows({})
        shapes.append(predict_values(fit, design.build_rows(settings), responses.deviations, origin))
        if name in (LOG_SIZE, "log(size)"):
            slope_rows = contrasts.build_slope_rows(design, name, {})
            allometry = fit.estimate_effects(slope_rows, fit.aggregate_rows(responses.deviations))[0]
    variables = {"allometry": responses.to_change_variable(allometry)}
    if not covariate_values:
        return variables
    return variables | {
        "covariate": np.array(design.covariates, object),
        "percentile": np.array(PERCENTILES),
        "covariate_value": (("covariate", "percentile"), np.array(covariate_values)),
        "predicted_shape": responses.to_shape_variable(np.array(shapes), "covariate", "percentile"),
    }


@dataclass(frozen=True)
class _GroupComparison:
    """The analyses of a study's groups. Each method returns variables of the result.

    `groups` is each shape's group index, `settings` the design columns of each group, and `values` the
    response matrix that is tested.
    """

    study: StudyDesign
    groups: np.ndarray
    settings: dict[str, np.ndarray]
    responses: Responses
    values: np.ndarray
    permutations: Permutations

    def compare_means(self, names: np.ndarray) -> dict[str, Any]:
        fit = self.study.cell_fit
        rows = self.study.design.build_rows(self.settings)
        cell_groups = self.groups[find_first_rows(self.study.cells)]
        first, second = np.triu_indices(len(names), 1)
        tests = contrasts.compare_pairs(fit, rows, self.values, self.permutations)
        pairs = {"first": names[first], "second": names[second]} | tests._asdict()
        means = compute_group_means(fit.aggregate_rows(self.responses.deviations), cell_groups)
        adjusted_means = predict_values(fit, rows, self.responses.deviations)
        return {
            "count": ("group", np.bincount(self.groups)),
            "units": ("group", np.bincount(cell_groups)),
            "group_mean": self.responses.to_shape_variable(means, "group"),
            "least_squares_mean": self.responses.to_shape_variable(adjusted_means, "group"),
            **{f"pair_{name}": ("pair", column) for name, column in pairs.items()},
        }

    def compare_slopes(self) -> dict[str, Any]:
        """Compare the groups' slopes on each covariate that interacts with a grouping factor."""
        design = self.study.design
        interacting = {name for term in design.terms.values() if {*term} & {*self.settings} for name in term}
        covariates = [
            name for name in design.covariates if name in interacting and design.predictors[name].width == 1
        ]
        if not covariates:
            return {}
        parts = []
        for name in covariates:
            fit = self.study.select_fit([name])[0]
            rows = contrasts.build_slope_rows(design, name, self.settings)
            slopes = fit.estimate_effects(rows, fit.aggregate_rows(self.values))
            lengths = np.linalg.norm(slopes, axis=1)
            with np.errstate(invalid="ignore"):
                cosines = (slopes @ slopes.T / np.outer(lengths, lengths))[np.triu_indices(len(rows), 1)]
            pairs = contrasts.compare_pairs(fit, rows, self.values, self.permutations)
            changes = fit.estimate_effects(rows, fit.aggregate_rows(self.responses.deviations))
            variables = {
                "slope": self.responses.to_change_variable(changes, "group"),
                "slope_length": ("group", lengths),
                "pair_slope_angle": ("pair", np.degrees(np.arccos(cosines.clip(-1, 1)))),
                "pair_slope_distance": ("pair", pairs.distance),
                "pair_slope_p": ("pair", pairs.p),
                "pair_slope_p_holm": ("pair", pairs.p_holm),
            }
            parts.append(xarray.Dataset(variables))
        joined = xarray.concat(parts, "slope_on", data_vars="all").variables
        return {"slope_on": np.array(covariates, object)} | {str(name): joined[name] for name in joined}

    def compare_disparities(self) -> dict[str, Any]:
        """Compute each group's Procrustes variance, and test the distances from the group means.

        The p-values are NaN unless every group has at least 3 shapes or units.
        """
        groups, values = self.groups, self.values
        squares = ((values - compute_group_means(values, groups)[groups]) ** 2).sum(axis=1, keepdims=True)
        disparities = compute_group_means(squares, groups)[:, 0]
        first, second = np.triu_indices(len(disparities), 1)
        result: dict[str, Any] = {
            "disparity": ("group", disparities),
            "disparity_p": np.nan,
            "pair_disparity_difference": ("pair", disparities[first] - disparities[second]),
            "pair_disparity_p_holm": ("pair", np.full(len(first), np.nan)),
        }
        study = replace(self.study, design=Design.from_factor("group", groups))
        counts = np.bincount(groups[find_first_rows(study.cells)])[groups, None]
        if counts.min() < 3:
            return result

        # Distances from the sample mean underestimate those from the population mean. Their within-group
        # variance is also too small, which the second rescaling corrects as in O'Brien's test.
        distances = np.sqrt(squares * counts / (counts - 1))
        mean_distances = compute_group_means(distances, groups)[groups]
        distances = mean_distances + (distances - mean_distances) * np.sqrt((counts - 1) / (counts - 2))
        rows = study.design.build_rows({"group": np.eye(len(disparities))})
        result["disparity_p"] = test_term(study, "group", distances, "II", self.permutations).p
        pairs = contrasts.compare_pairs(study.cell_fit, rows, distances, self.permutations)
        return result | {"pair_disparity_p_holm": ("pair", pairs.p_holm)}

    def describe_canonical_variates(self) -> dict[str, Any]:
        """Compute canonical variates of individual shapes, after removing block and covariate effects."""
        fit = self.study.shape_fit
        rows = self.study.design.build_rows(self.settings)
        means = predict_values(fit, rows, self.values)
        residuals = fit.compute_residuals(self.values)
        if not (variates := _compute_canonical_variates(residuals, means, self.groups, fit.residual_df)):
            return {}
        scores, mean_scores, variance_ratios = variates
        first, second = np.triu_indices(len(rows), 1)
        deviations = self.responses.deviations
        adjusted = fit.compute_residuals(deviations) + predict_values(fit, rows, deviations)[self.groups]
        changes = np.linalg.lstsq(scores, adjusted - adjusted.mean(axis=0))[0]
        return {
            "variate": np.arange(1, len(variance_ratios) + 1),
            "canonical_scores": (("shape", "variate"), scores),
            "canonical_share": ("variate", variance_ratios),
            "canonical_change": self.responses.to_change_variable(changes, "variate"),
            "pair_mahalanobis": ("pair", np.linalg.norm(mean_scores[first] - mean_scores[second], axis=1)),
        }

    def evaluate_classifier(self) -> dict[str, Any]:
        """Cross-validate the classifier with equal priors. No unit is split between folds."""
        study, responses, seed = self.study, self.responses, self.permutations.seed
        views = {} if responses.signatures is None else {"signature": responses.signatures.astype(float)}
        points = responses.deviations
        if points.shape[1] > _MAX_CLASSIFIER_COLUMNS:
            points = points @ np.linalg.eigh(np.cov(points.T))[1][:, -_MAX_CLASSIFIER_COLUMNS:]
        views["points"] = points
        units = study.units if study.has_units else None
        if study.blocks.any():
            views = {name: study.shape_fit.centre_within_blocks(values) for name, values in views.items()}
            # Centring within a small block leaks information between its shapes, so hold out whole blocks.
            units = study.blocks if study.blocks.max() + 1 >= _MIN_BLOCKS_FOR_FOLDS else units
        rows, fractions = validation.sample_training_rows(self.groups, np.random.default_rng(seed))
        units = None if units is None else units[rows]
        task = validation.ClassificationTask(self.groups[rows], units, fractions, True, seed % 2**32)
        views = {name: values[rows] for name, values in views.items()}
        probabilities = validation.predict_out_of_fold(task, views, self.permutations.executor)
        metrics = validation.compute_metrics(task, probabilities)
        scores = {name: metrics[name] for name in ("accuracy", "balanced_accuracy", "chance")}
        return {"confusion": (("group", "predicted"), metrics["confusion"])} | scores


def _compute_canonical_variates(
    residuals: np.ndarray, means: np.ndarray, groups: np.ndarray, residual_df: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Analyse the leading principal components of `means` plus `residuals`. Return None if degenerate.

    The results are per-shape scores with unit within-group variance, their group means, and variance ratios.
    """
    counts = np.bincount(groups)
    means = means - counts @ means / len(groups)
    if not (np.isfinite(means).all() and residual_df > 0 and residuals.any()):
        return None
    within = residuals.T @ residuals
    between = means.T * counts @ means
    totals, axes = np.linalg.eigh(within + between)
    rank = (totals > 1e-9 * totals[-1]).sum()
    count = min(max(residual_df // _SHAPES_PER_COMPONENT, 1), _MAX_COMPONENTS, rank)
    axes = axes[:, -count:]
    within = axes.T @ within @ axes
    # Regularise `within`: groups may differ along a direction with no within-group variance.
    ratios, weights = linalg.eigh(axes.T @ between @ axes, within + 1e-12 * totals[-1] * np.eye(count))
    leading = slice(None, -min(len(means), count + 1), -1)
    weights = axes @ weights[:, leading] * np.sqrt(residual_df)
    # The first group lies on the negative side of each variate.
    weights *= np.where(means[0] @ weights > 0, -1, 1)
    variance_ratios = ratios[leading] / max(ratios[leading].sum(), 1e-300)
    return (residuals + means[groups]) @ weights, means @ weights, variance_ratios
