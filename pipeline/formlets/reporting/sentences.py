"""Describe results in sentences: effects, their sizes, their significance and their locations."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray

from formlets.core.errors import format_count, format_list
from formlets.core.labels import format_label_value
from formlets.reporting.label_analysis import LabelResult, Overview
from formlets.statistics.linear_model.anova import BLOCKS, RESIDUAL, TOTAL
from formlets.statistics.linear_model.findings import SIGNIFICANCE_LEVEL, format_p_value, join_words
from formlets.statistics.linear_model.model_spec import LOG_SIZE
from formlets.statistics.linear_model.study_design import SHAPE
from formlets.statistics.summary import summarise_map

_DIRECTIONS = ("right", "upper right", "top", "upper left", "left", "lower left", "bottom", "lower right")
_ALLOMETRY = "size (allometry)"
_UNTESTED_ROWS = (RESIDUAL, TOTAL, BLOCKS)
_MIN_SHARED_VARIATION = 0.01
_MAX_REGIONS = 3
_MAX_LANDMARKS = 6


def format_left_out(counts: Mapping[str, int]) -> str:
    """Format the nonzero counts of excluded shapes. The result is empty if there are none."""
    return "; ".join(f"{count:,} {reason}" for reason, count in counts.items() if count)


def format_number(value: float) -> str:
    """Format a number with three significant digits, and without an exponent unless it is tiny."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.3g}".replace("-", "−")


def _format_row_p_value(row: xarray.Dataset) -> str:
    return format_p_value(row["p"].item(), bool(row["at_floor"]))


def _describe_effect(subject: str, row: xarray.Dataset) -> str:
    if np.isnan(row["p"].item()):
        return f"Whether shape differs with {subject} cannot be tested in this design."
    unit = row["unit"].item()
    variation = "shape" if unit == SHAPE else f"mean shape from {unit} to {unit}"
    share = f"{row['r_squared'].item():.1%} of the variation in {variation}"
    evidence = f"{_format_row_p_value(row)}, counting each {unit} once"
    if row["p"].item() <= SIGNIFICANCE_LEVEL:
        return f"Shape differs with {subject}, which accounts for {share} ({evidence})."
    reason = " With so few units, no difference could reach p = 0.05." * bool(row["at_floor"])
    return f"Shape shows no clear difference with {subject} ({share}; {evidence}).{reason}"


def _describe_effect_at_equal_size(unadjusted: xarray.Dataset, adjusted: xarray.Dataset) -> str:
    """Describe an effect after adjustment for size. The result is empty if neither test is significant."""
    evidence = f"({adjusted['r_squared'].item():.1%}, {_format_row_p_value(adjusted)})"
    was_significant = unadjusted["p"].item() <= SIGNIFICANCE_LEVEL
    if adjusted["p"].item() <= SIGNIFICANCE_LEVEL:
        return f" At equal size {'it still does' if was_significant else 'there is one'} {evidence}."
    if was_significant and adjusted["p"].item() > SIGNIFICANCE_LEVEL:
        return f" At equal size no clear difference is left {evidence}, so it may come with a change in size."
    return ""


def _get_anova_row(anova: xarray.Dataset, term: str) -> xarray.Dataset:
    return anova[["p", "at_floor", "unit", "r_squared"]].sel(term=term)


def build_headlines(overview: Overview) -> list[str]:
    """Return a sentence for each term that was tested, and one on the model."""
    return [*_describe_effects(overview), _describe_variation(overview.model)]


def _describe_effects(overview: Overview) -> Iterator[str]:
    for test in overview.tests:
        for term in (term for term in test.anova["term"].values if term not in _UNTESTED_ROWS):
            row = _get_anova_row(test.anova, term)
            subject = f"the combination {term}, beyond each alone" if " × " in term else term
            sentence = _describe_effect(subject if test.labels else _ALLOMETRY, row)
            if test.at_equal_size:
                sentence += _describe_effect_at_equal_size(row, _get_anova_row(test.at_equal_size, term))
            yield sentence
        if len(test.labels) > 1 and (shared := _compute_shared_variation(test.anova)) > _MIN_SHARED_VARIATION:
            yield (
                f"A further {shared:.1%} of the variation is shared between these labels. They go together "
                "in these data, so it cannot be given to one alone."
            )
    for test in overview.tests[:1]:
        if test.at_equal_size:
            subject = f"{_ALLOMETRY} for a given {' and '.join(test.labels)}"
            yield _describe_effect(subject, _get_anova_row(test.at_equal_size, LOG_SIZE))


def _compute_shared_variation(comparison: xarray.Dataset) -> float:
    """Compute the terms' joint R² minus the sum of their individual R² values."""
    if len({*comparison["unit"].values} - {""}) > 1:
        return 0
    return float(1 - comparison["r_squared"].drop_sel(term=TOTAL).sum())


def _describe_variation(model: xarray.Dataset) -> str:
    variance_ratios = model["variance_ratio"].values
    return (
        f"The model of {format_count(model.sizes['shape'], 'shape')} has "
        f"{format_count(len(variance_ratios), 'mode')}, or principal components, "
        f"with {variance_ratios.sum():.0%} of the variation in shape. "
        f"The first has {variance_ratios[0]:.0%}"
        + (f", and the second {variance_ratios[1]:.0%}." if len(variance_ratios) > 1 else ".")
    )


def _format_group_name(result: LabelResult, group: object) -> str:
    """Format a group's name, prefixing the label to a number or boolean."""
    return group if isinstance(group, str) else f"{result.label} {format_label_value(group)}"


def describe_groups(result: LabelResult, medians: Mapping[str, np.ndarray]) -> Iterator[str]:
    """Yield sentences on how a label's groups differ. `medians` holds their basic measures, if known."""
    comparison = result.comparison
    distances = comparison["pair_distance"].values
    if np.isfinite(distances).any():
        significant_count = int((comparison["pair_p_holm"].values <= SIGNIFICANCE_LEVEL).sum())
        if len(distances) > 1:
            yield (
                f"Of the {len(distances):,} pairs of groups, {significant_count:,} differ clearly, after a "
                "correction for their count."
            )
        pair = comparison.isel(pair=int(np.nanargmax(distances)))
        first = _format_group_name(result, pair["pair_first"].item())
        second = _format_group_name(result, pair["pair_second"].item())
        disparity = np.nan_to_num(comparison["disparity"].values)
        spread = np.sqrt(np.average(disparity, weights=comparison["count"].values))
        yield (
            f"The means of {first} and {second} lie {'furthest apart, ' * (len(distances) > 1)}at a "
            f"Procrustes distance of {np.nanmax(distances):.2g}. A single shape typically lies {spread:.2g} "
            "from its own group's mean."
        )
    groups = [_format_group_name(result, group) for group in comparison["group"].values.tolist()]
    ranges = [
        f"{name} from {format_number(np.nanmin(values))} in {groups[np.nanargmin(values)]} "
        f"to {format_number(np.nanmax(values))} in {groups[np.nanargmax(values)]}"
        for name, values in medians.items()
    ]
    if ranges:
        yield f"The groups' medians run: {'; '.join(ranges)}."
    if (disparity_p := comparison["disparity_p"].item()) <= SIGNIFICANCE_LEVEL:
        disparity = comparison["disparity"].values
        yield (
            f"The groups also differ in how much they vary ({format_p_value(disparity_p)}): "
            f"{groups[np.nanargmax(disparity)]} varies most, and {groups[np.nanargmin(disparity)]} least."
        )
    validation = result.cross_validation
    if "balanced_accuracy" in validation and np.isfinite(accuracy := validation["balanced_accuracy"].item()):
        yield (
            f"From shape alone, a classifier tells the {result.label} of shapes that it has not seen "
            f"{accuracy:.0%} of the time, as a mean over the groups. Guessing gives "
            f"{validation['chance'].item():.0%}."
        )


def describe_regions(differences: xarray.Dataset) -> Iterator[str]:
    """Yield one sentence per contrast on where the shape changes, in the orientation of the map."""
    for index, contrast in enumerate(summarise_map(differences)):
        regions = sorted(contrast["regions"], key=lambda region: -abs(region["displacement"]))
        if not regions:
            yield f"{contrast['contrast']}: no single place differs clearly."
        elif differences.attrs["landmarks"]:
            first_points = [str(region["first_point"]) for region in regions]
            numbers = format_list(first_points, max_count=_MAX_LANDMARKS)
            yield (
                f"{contrast['contrast']}: a clear move, of up to {regions[0]['displacement']:.0%} of the "
                f"radius, shows at landmark{'s' * (len(regions) > 1)} {numbers}."
            )
        else:
            z = differences["before"].values[index] @ [1, 1j]
            moves = (_describe_displacement(z, regions, sign) for sign in (1, -1))
            yield f"{contrast['contrast']}: the outline moves {', and '.join(filter(None, moves))}."


def _describe_displacement(z: np.ndarray, regions: list[dict[str, Any]], sign: int) -> str:
    if not (selected := [region for region in regions if sign * region["displacement"] > 0]):
        return ""
    directions = []
    for region in selected[:_MAX_REGIONS]:
        middle = region["first_point"] - 1 + (region["last_point"] - region["first_point"]) % len(z) // 2
        directions.append(_DIRECTIONS[round(np.angle(z[middle % len(z)] - z.mean()) / (np.pi / 4)) % 8])
    listed = join_words([*dict.fromkeys(directions)], "and")
    direction = "outwards" if sign > 0 else "inwards"
    return f"{direction} at the {listed} by up to {abs(selected[0]['displacement']):.0%} of the radius"


def describe_independence_caveat(overview: Overview) -> str:
    """Return a warning if any test treats shapes as independent, and otherwise an empty string."""
    if not any(test.anova.attrs["unit"] == SHAPE for test in overview.tests):
        return ""
    return (
        "These tests take every shape to be independent. If several come from one dish, animal or plant, "
        "name that label with `unit`, or the p-values will be too small."
    )
