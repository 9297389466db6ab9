"""Summarise an ANOVA table in one sentence."""

import math
from collections.abc import Mapping, Sequence

from formlets.statistics.linear_model.anova import AnovaRow

SIGNIFICANCE_LEVEL = 0.05


def format_p_value(p: float, is_at_floor: bool = False) -> str:
    """Format a p-value. With `is_at_floor`, it is shown as an upper bound."""
    return f"p {'≤' if is_at_floor else '='} {p:.2g}" if p < 0.1 else f"p = {p:.2f}"


def describe_findings(
    table: Mapping[str, AnovaRow], unit: str, unadjusted: Mapping[str, AnovaRow] = {}
) -> str:
    """List the terms that are significant at the 5% level, and those that are not.

    `unit` names the experimental unit, or is empty for shapes. `unadjusted` holds tests without the size
    covariate, for the terms that are not significant at equal size.
    """
    tested = {term_name: row for term_name, row in table.items() if not math.isnan(row.p)}
    significant = [
        f"{term_name} ({row.r_squared:.1%} of the variation, {format_p_value(row.p, row.at_floor)})"
        for term_name, row in sorted(tested.items(), key=lambda item: -item[1].r_squared)
        if row.p <= SIGNIFICANCE_LEVEL
    ]
    nonsignificant = [
        f"{term_name} ({format_p_value(row.p)}{', the least that this design allows' * row.at_floor})"
        for term_name, row in tested.items()
        if row.p > SIGNIFICANCE_LEVEL
    ]
    suffix = f", counting each {unit} once" if unit else ""
    if with_size := [
        f"{term_name} ({format_p_value(row.p, row.at_floor)})"
        for term_name, row in unadjusted.items()
        if row.p <= SIGNIFICANCE_LEVEL
    ]:
        suffix += f"; without the adjustment for size, it does vary with {join_words(with_size, 'and')}"
    if not tested:
        return "No term could be tested."
    if not significant:
        return f"Shape shows no clear relation to {join_words(nonsignificant, 'or')}{suffix}."
    others = f", but not clearly with {join_words(nonsignificant, 'or')}" if nonsignificant else ""
    return f"Shape varies with {join_words(significant, 'and')}{others}{suffix}."


def join_words(items: Sequence[str], conjunction: str) -> str:
    """Join `items` with commas and a final `conjunction`, as in "a, b and c"."""
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} {conjunction} {items[-1]}"
