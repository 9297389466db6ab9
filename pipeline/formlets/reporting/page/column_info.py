"""The headers and descriptions of the report's table columns."""

from typing import NamedTuple


class ColumnInfo(NamedTuple):
    header: str
    description: str
    is_percentage: bool = False


COLUMN_INFO = {
    "p": ColumnInfo(
        "p",
        "How often shuffled data give a difference as large as this. Below 0.05, chance is an unlikely "
        "cause. The sign ≤ says that no shuffle did, so that p is only a bound.",
    ),
    "p_holm": ColumnInfo(
        "Corrected p", "The p-value after a correction for having compared every pair of groups."
    ),
    "r_squared": ColumnInfo("R²", "The share of all variation in shape that the term accounts for.", True),
    "z": ColumnInfo(
        "Effect size z",
        "How many standard deviations the difference lies above those of shuffled data. It grows with the "
        "count of shapes.",
    ),
    "f": ColumnInfo(
        "F", "The variation that the term accounts for over that which is left, for each degree of freedom."
    ),
    "df": ColumnInfo("df", "The degrees of freedom."),
    "unit": ColumnInfo(
        "Counted once", "What the test takes to be independent: single shapes, or groups such as dishes."
    ),
    "count": ColumnInfo("Shapes", "The count of shapes."),
    "units": ColumnInfo("Units", "The count of independent units, such as shapes or dishes."),
    "disparity": ColumnInfo(
        "Disparity", "How much the group's shapes vary: their mean squared distance from its mean."
    ),
    "distance": ColumnInfo(
        "Distance",
        "The Procrustes distance between the two mean shapes. For aligned shapes of one size, 0.1 says that "
        "points lie about a tenth of the radius apart.",
    ),
    "mahalanobis": ColumnInfo(
        "Mahalanobis", "The distance between the two means, in standard deviations within groups."
    ),
    "variance_ratio": ColumnInfo(
        "Share of variance", "The share of all variation in shape along the mode.", True
    ),
    "circularity": ColumnInfo(
        "Circularity", "4π times the area over the squared perimeter. It is 1 for a disc."
    ),
    "solidity": ColumnInfo("Solidity", "The area over that of the convex hull. It is 1 for a convex shape."),
    "elongation": ColumnInfo(
        "Elongation", "One less the ratio of the minor axis to the major one. It is 0 for a disc."
    ),
    "error": ColumnInfo(
        "Error",
        "The root mean square distance between an outline and its code's curve, with the outline scaled to a "
        "radius of 1/8. An error of 0.001 is thus 0.8% of the radius.",
    ),
    "at_bound": ColumnInfo(
        "At the bound", "The share of formlets that are as strong as they can be without folding.", True
    ),
}
