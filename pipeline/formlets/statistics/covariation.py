"""Two-block partial least squares: covariation of shape with other measurements."""

from collections.abc import Sequence

import numpy as np
import xarray

from formlets.core.errors import FormletsError, OptionError
from formlets.core.groupby import find_first_rows
from formlets.statistics.linear_model.findings import format_p_value
from formlets.statistics.linear_model.model_spec import LinearModelSpec
from formlets.statistics.linear_model.permutation_tests import (
    Permutations,
    compute_effect_size,
    compute_p_values,
    is_maximum,
)
from formlets.statistics.responses import Responses


def fit_partial_least_squares(
    model: xarray.Dataset,
    against: Sequence[str],
    within: str | None,
    unit: str | None,
    features: str,
    permutations: Permutations,
) -> xarray.Dataset:
    """Return the pairs of axes of greatest covariance, and a test of the correlation along the first.

    The measurements are standardised, because their units differ.
    """
    if not against or any("`" in label for label in against):
        raise OptionError("`against` must name at least one label of numbers, and none with a backtick.")
    formula = " + ".join(f"`{label}`" for label in against)
    study, mask = LinearModelSpec(formula, (), within, unit).build_study(model)
    if study.design.factors:
        raise OptionError(f"`against` takes numbers, and {study.design.factors[0]} is not.")
    # Use one row per unit, unless the units are the blocks.
    fit = study.unit_fit if study.unit_fit.basis.size else study.shape_fit
    if len(fit.blocks) - fit.blocks.max() < 4:
        raise FormletsError(
            f"Partial least squares needs at least four {study.unit_name}s beyond one for each block."
        )
    responses = Responses.from_model(model, mask)
    shapes = fit.centre_within_blocks(fit.aggregate_rows(responses.compute_values(features)))
    measurements = fit.centre_within_blocks(fit.aggregate_rows(np.hstack([*study.design.columns.values()])))
    measurements /= np.maximum(measurements.std(axis=0, ddof=1), 1e-300)
    gram = shapes.T @ shapes

    def compute_correlations(orders: np.ndarray) -> np.ndarray:
        products = measurements[orders].swapaxes(1, 2).reshape(-1, len(shapes)) @ shapes
        products = products.reshape(len(orders), len(against), -1)
        left, singular_values, right = np.linalg.svd(products, full_matrices=False)
        measurement_squares = ((left[:, :, 0] @ measurements.T) ** 2).sum(axis=1)
        shape_squares = (right[:, 0] @ gram * right[:, 0]).sum(axis=1)
        return singular_values[:, 0] / np.sqrt(np.maximum(measurement_squares * shape_squares, 1e-300))

    observed = compute_correlations(np.arange(len(shapes))[None])
    null = permutations.map(compute_correlations, fit.blocks, measurements.size + len(gram) * len(against))
    left, singular_values, right = np.linalg.svd(measurements.T @ shapes, full_matrices=False)
    signs = np.sign(left[np.abs(left).argmax(axis=0), np.arange(len(singular_values))])
    shape_scores = shapes @ right.T * signs
    norms = np.maximum(np.linalg.norm(shape_scores, axis=0), 1e-300)
    changes = (shape_scores / norms / np.sqrt(len(shapes) - 1)).T @ fit.aggregate_rows(responses.deviations)
    p = compute_p_values(observed, null[:, None]).item()
    is_at_floor = is_maximum(observed, null).item()
    first_rows = find_first_rows(fit.rows)
    return xarray.Dataset(
        {
            "r": observed[0],
            "z": compute_effect_size(observed[0], null),
            "p": p,
            "at_floor": is_at_floor,
            "covariance_share": ("axis", singular_values**2 / (singular_values**2).sum()),
            "loading": (("measurement", "axis"), left * signs),
            "shape_change": responses.to_change_variable(changes, "axis"),
            "shape_score": (("shape", "axis"), shape_scores),
            "measurement_score": (("shape", "axis"), measurements @ left * signs),
        },
        {
            "axis": np.arange(1, len(singular_values) + 1),
            "measurement": np.array(against, object),
            "name": ("shape", model["name"].values[mask][first_rows]),
        },
        {
            "unit": study.unit_name if len(shapes) < mask.sum() else "shape",
            "permutations": permutations.count,
            "unlabelled": int((~mask).sum()),
            "finding": f"Shape and {', '.join(against)} correlate by {observed[0]:.2f} "
            f"along their first axes ({format_p_value(p, is_at_floor)}).",
        },
    )
