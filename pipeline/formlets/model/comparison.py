"""The `formlets model` commands that test a model's shapes against their labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray

from formlets.core import kinds, schema
from formlets.core.attributes import encode_attributes, get_dict_attribute
from formlets.core.dataset import iter_row_blocks, read_columns
from formlets.core.docstrings import document_options
from formlets.core.errors import OptionError
from formlets.core.option_types import as_labels
from formlets.core.options import AdjustOptions, CompareOptions, TestOptions
from formlets.core.paths import Location
from formlets.core.shapes import Shapes
from formlets.engine.blas_threads import with_single_threaded_blas
from formlets.io.figure_output import check_figure_output, write_result_figure
from formlets.io.output import ShapeOutput
from formlets.io.output_checks import require_distinct_outputs
from formlets.io.result_tables import check_table_output, collect_or_write_rows
from formlets.io.stored_results import ResultOutput
from formlets.model.fitted_model import ModelLike, load_model
from formlets.model.reconstruction import get_score_names, get_space
from formlets.statistics.linear_model.model_spec import SIZE, LinearModelSpec
from formlets.statistics.linear_model.permutation_tests import make_permutations
from formlets.statistics.tables import check_table_directory, write_table_directory
from formlets.storage.opening import compute_result_checksum

_BLOCK_ROWS = 256


@document_options
def compare(
    model: ModelLike,
    by: str | Sequence[str] = (),
    output: Location | None = None,
    *,
    formula: str | None = None,
    within: str | None = None,
    unit: str | None = None,
    type: str | None = None,
    features: str | None = None,
    permutations: int | None = None,
    seed: int | None = TestOptions.seed,
    workers: int | None = None,
) -> xarray.Dataset:
    """Test how a model's shapes depend on their labels, and evaluate the model's quality.

    Without `by` or `formula`, only the quality metrics are computed.

    Parameters
    ----------
    {model, table_directory, CompareOptions, DesignOptions, TestOptions, threads}

    Returns
    -------
    xarray.Dataset
        The results of `ShapeModel.compare` and of `ShapeModel.quality`.

    Examples
    --------
    >>> import formlets
    >>> model = formlets.model.fit(formlets.read(formlets.sample("cells"))[::4], kind="points", modes=5)
    >>> formlets.model.compare(model, formula="log(size) + line", permutations=99)["term"].values.tolist()
    ['log(size)', 'line', 'Residual', 'Total']
    """
    dataset = load_model(model, output)
    check_table_directory(output)
    kwargs: dict[str, Any] = {
        "within": within,
        "unit": unit,
        "type": type,
        "features": features,
        "permutations": permutations,
    }
    result = xarray.Dataset()
    if len(by) or formula is not None:
        result = compare_groups(dataset, by, formula, seed=seed, workers=workers, **kwargs)
    elif specified := [name for name, value in kwargs.items() if value is not None]:
        raise OptionError(f"`{specified[0]}` needs `by` or `formula`.")
    # This imports scikit-learn, so it follows the validation.
    from formlets.model.quality import evaluate_model

    result = result.merge(evaluate_model(dataset, seed, workers))
    write_table_directory(result, output)
    return result


@with_single_threaded_blas
def compare_groups(
    model: xarray.Dataset,
    by: str | Sequence[str],
    formula: str | None,
    within: str | None,
    unit: str | None,
    type: str,
    features: str,
    permutations: int | None,
    seed: int | None,
    workers: int | None,
) -> xarray.Dataset:
    """Validate the arguments, and return the Procrustes ANOVA of the model's training shapes."""
    from formlets.statistics.comparison import compare_shapes

    if formula is None and not len(by):
        raise OptionError("A comparison needs `by` or `formula`.")
    model_spec = LinearModelSpec(formula, as_labels(by), within, unit)
    permutation_plan = make_permutations(permutations, seed, workers)
    return compare_shapes(model, model_spec, CompareOptions(type, features), permutation_plan)


@document_options
@with_single_threaded_blas
def map(
    model: ModelLike,
    by: str | Sequence[str],
    store: Location | None = None,
    *,
    reference: object = None,
    formula: str | None = None,
    within: str | None = None,
    unit: str | None = None,
    figure: Location | None = None,
    permutations: int | None = None,
    seed: int | None = TestOptions.seed,
    overwrite: bool = False,
    workers: int | None = None,
) -> xarray.Dataset:
    """Map the local shape differences between groups, or along a covariate.

    `figure` gets the `formlets.figures.map_figure`.

    Parameters
    ----------
    {model}
    store : path or URL, optional
        A Zarr store to save the map in.
    {MapOptions, DesignOptions, TestOptions, OutputOptions, threads}

    Returns
    -------
    xarray.Dataset
        For each `contrast`: the `displacement` of each point, the `area_change` at interior sites, and their
        significance, corrected for multiple testing over the whole shape. docs/statistics.md lists the rest.

    Examples
    --------
    >>> import formlets
    >>> model = formlets.PointModel(points=64).fit(formlets.read(formlets.sample("cells"))[::4])
    >>> formlets.model.map(model, "treatment")["contrast"].values.tolist()
    ['cytd against control', 'jasp against control']
    """
    from formlets.statistics.difference_maps import map_differences

    if not (labels := as_labels(by)):
        raise OptionError("`by` must name the labels or the covariate to map.")
    destination = ResultOutput(store, overwrite)
    check_figure_output(figure)
    dataset = load_model(model, figure, store)
    permutation_plan = make_permutations(permutations, seed, workers)
    if formula is None and labels == (SIZE,) and SIZE not in get_dict_attribute(dataset, "labels"):
        formula = f"log({SIZE})"
    model_spec = LinearModelSpec(formula, labels, within, unit)
    header = schema.build_header(kinds.MAP.name, compute_result_checksum(dataset) if destination.path else "")
    header["settings"] = {
        "by": list(labels),
        "formula": formula,
        "within": within,
        "unit": unit,
        "seed": permutation_plan.seed,
        "reference": None if reference is None else str(reference),
        "permutations": permutation_plan.count,
    }
    destination.check_replaceable(header)
    result = map_differences(dataset, model_spec, reference, permutation_plan)
    result.attrs |= encode_attributes(header | {"inputs": get_dict_attribute(dataset, "inputs")})
    destination.save(result)
    write_result_figure(result, figure)
    return result


@document_options
def adjust(
    model: ModelLike,
    output: Location | None = None,
    *,
    remove: str | Sequence[str] = AdjustOptions.remove,
    formula: str | None = None,
    shapes: Location | None = None,
    overwrite: bool = False,
) -> xarray.Dataset:
    """Regress the effects of some terms out of a model's shapes, as in a correction for allometry.

    Parameters
    ----------
    {model}
    output : path, optional
        A .csv, .tsv, .parquet, .xlsx or .h5ad table to write the adjusted scores to.
    {AdjustOptions, OutputOptions}

    Returns
    -------
    xarray.Dataset
        The `scores` and the `adjusted` points of each shape, with its name and labels.

    Examples
    --------
    >>> import formlets
    >>> model = formlets.PointModel(modes=3).fit(formlets.sample("animals"))
    >>> formlets.model.adjust(model, remove="log(size)")["scores"].shape
    (99, 3)
    """
    from formlets.statistics.adjustment import remove_terms

    if not (removed_terms := as_labels(remove)):
        raise OptionError("`remove` must name at least one term.")
    require_distinct_outputs("The score table and `shapes`", output, shapes)
    check_table_output(output)
    shapes_output = ShapeOutput(shapes, overwrite=overwrite)
    dataset = load_model(model, shapes, output)
    result = remove_terms(dataset, " + ".join(removed_terms) if formula is None else formula, removed_terms)
    if output is not None:
        scores = dict(zip(get_score_names(dataset), result["scores"].values.T, strict=True))
        collect_or_write_rows([(read_columns(result), scores)], output)
    if shapes is not None:
        blocks = (_build_adjusted_shapes(dataset, block) for block in iter_row_blocks(result, _BLOCK_ROWS))
        shapes_output.collect_or_write(blocks, result.sizes["shape"])
    return result


def _build_adjusted_shapes(model: xarray.Dataset, block: xarray.Dataset) -> Shapes:
    rows = read_columns(block)
    shapes = get_space(model).build_shapes(np.reshape(block["adjusted"].values, (len(rows), -1)))
    identifiers = {name: rows.columns[name] for name in schema.IDENTIFIERS}
    return replace(shapes, labels=rows.labels).with_columns(**identifiers)


@document_options
@with_single_threaded_blas
def pls(
    model: ModelLike,
    against: str | Sequence[str],
    output: Location | None = None,
    *,
    within: str | None = None,
    unit: str | None = None,
    features: str = CompareOptions.features,
    permutations: int | None = None,
    seed: int | None = TestOptions.seed,
    workers: int | None = None,
) -> xarray.Dataset:
    """Relate shape to other measurements, by two-block partial least squares.

    Parameters
    ----------
    {model, table_directory, PlsOptions, CompareOptions, DesignOptions, TestOptions, threads}

    Returns
    -------
    xarray.Dataset
        The correlation `r` along the first axes, with its `z` and `p`; and for each `axis`, the measurements'
        `loading`, the `shape_change`, and the scores of both blocks.

    Examples
    --------
    >>> import formlets
    >>> model = formlets.PointModel(modes=3).fit(formlets.read(formlets.sample("cells"))[::4])
    >>> bool(formlets.model.pls(model, "size")["p"] < 0.01)
    True
    """
    from formlets.statistics.covariation import fit_partial_least_squares

    dataset = load_model(model, output)
    check_table_directory(output)
    permutation_plan = make_permutations(permutations, seed, workers)
    labels = as_labels(against)
    features = CompareOptions(features=features).features
    result = fit_partial_least_squares(dataset, labels, within, unit, features, permutation_plan)
    write_table_directory(result, output)
    return result
