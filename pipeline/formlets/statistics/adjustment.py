"""Remove the effects of selected terms from a model's shapes."""

from collections.abc import Sequence

import numpy as np
import xarray

from formlets.core import kinds, schema
from formlets.core.attributes import encode_attributes, get_dict_attribute
from formlets.core.errors import FormletsError, OptionError, format_list
from formlets.model.reconstruction import get_modes
from formlets.statistics.linear_model.linear_fit import is_estimable
from formlets.statistics.linear_model.model_spec import LinearModelSpec
from formlets.statistics.responses import Responses


def remove_terms(model: xarray.Dataset, formula: str, removed: Sequence[str]) -> xarray.Dataset:
    """Return a model's `scores` and `adjusted` shapes, with the `removed` terms set to their means."""
    study, mask = LinearModelSpec(formula).build_study(model)
    columns = study.design.columns
    terms = {"".join(term.split()): term for term in columns}
    if unknown := [term for term in removed if "".join(term.split()) not in terms]:
        listed = format_list([*columns], max_count=12)
        raise OptionError(f"`remove` names {unknown[0]!r}, but the formula's terms are {listed}.")
    selected = {terms["".join(term.split())] for term in removed}
    changes = np.hstack([(x - x.mean(axis=0)) * (term in selected) for term, x in columns.items()])
    fit = study.shape_fit
    weights, inestimable = fit.compute_contrast_weights(changes)
    if not is_estimable(inestimable).all():
        listed = format_list(sorted(selected))
        raise FormletsError(f"The effect of {listed} is confounded with that of the other terms.")

    responses = Responses.from_model(model, mask)
    deviations = responses.deviations - weights @ (fit.basis.T @ responses.deviations)
    # The input poses do not apply to adjusted shapes, so they are dropped.
    scores = model["scores"].isel(shape=mask)
    scores = scores.drop_vars(schema.POSE.keys() - {"centroid_size"}, errors="ignore")
    result = scores.copy(data=deviations @ responses.axes @ get_modes(model).T).to_dataset()
    result = result.assign(adjusted=responses.to_shape_variable(deviations, "shape"))
    left_out = {"shapes without a label": int((~mask).sum())} if not mask.all() else {}
    attrs = {"kind": kinds.SCORES.name, "labels": get_dict_attribute(model, "labels"), "left_out": left_out}
    return result.assign_attrs(encode_attributes(attrs))
