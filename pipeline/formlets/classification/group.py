"""Cluster shapes without supervision."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray

from formlets.alignment.population import open_population
from formlets.classification.clustering import build_cluster_means, build_dendrogram, find_shape_clusters
from formlets.core import kinds
from formlets.core.attributes import encode_attributes
from formlets.core.dataset import read_columns, read_label_values
from formlets.core.docstrings import document_options
from formlets.core.errors import FormletsError, OptionError
from formlets.core.groupby import combine_labels, compute_group_means, find_first_rows
from formlets.core.labels import as_text, is_missing
from formlets.core.option_types import as_labels, split_options
from formlets.core.options import (
    ComputeOptions,
    GroupOptions,
    MatchOptions,
    ModelOptions,
    ReadOptions,
    TestOptions,
)
from formlets.core.paths import Location
from formlets.core.summary import warn_of_unusable
from formlets.engine.blas_threads import with_single_threaded_blas
from formlets.io.figure_output import check_figure_output, write_result_figure
from formlets.io.output import ShapeOutput
from formlets.io.output_checks import require_distinct_outputs
from formlets.io.population import select_model_population
from formlets.io.result_tables import check_table_output, collect_or_write_rows
from formlets.statistics.linear_model.anova import compute_term_spans, test_pointwise, test_term
from formlets.statistics.linear_model.contrasts import MAX_GROUPS
from formlets.statistics.linear_model.design_matrix import Design, Predictor
from formlets.statistics.linear_model.permutation_tests import Permutations, make_permutations
from formlets.statistics.linear_model.study_design import StudyDesign


@document_options
@with_single_threaded_blas
def group(
    data: Any,
    output: Location | None = None,
    *,
    n: int = GroupOptions.n,
    by: str | Sequence[str] = (),
    unit: str | None = None,
    handed: bool = False,
    means: Location | None = None,
    figure: Location | None = None,
    landmarks: bool = False,
    orientation: str = MatchOptions.orientation,
    keep_cut: bool = False,
    permutations: int | None = None,
    seed: int = TestOptions.seed,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> xarray.Dataset:
    """Find shape clusters (also called shape modes), and their frequencies for each level of a label.

    `figure` gets the `formlets.figures.groups_figure`.

    Parameters
    ----------
    {data}
    output : path, optional
        A .csv, .tsv, .parquet, .xlsx or .h5ad table to write, with each shape's `group`.
    {GroupOptions, DesignOptions, TestOptions, MatchOptions, OutputOptions, client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    xarray.Dataset
        Each shape's `group`, from 1 for the largest cluster, or 0 if it is unusable; each cluster's `mean`
        and `typical` shape along `mode`; and the other variables listed in docs/classes.md.

    Examples
    --------
    >>> import formlets
    >>> cells = formlets.read(formlets.sample("cells"))[::4]
    >>> modes = formlets.group(cells, n=3, by="treatment")
    >>> modes["frequency"].dims, bool(modes["p"] < 0.01)
    (('level', 'mode'), True)
    """
    group_options = GroupOptions(n, handed)
    labels = list(as_labels(by))
    if not labels and (unit is not None or permutations is not None):
        raise OptionError(f"`{'permutations' if unit is None else 'unit'}` needs `by`.")
    compute_options = split_options(options, ReadOptions, ComputeOptions, explicit=GroupOptions)[1]
    permutation_plan = make_permutations(permutations, seed, compute_options.workers)
    match_options = ModelOptions(
        landmarks, reflect=not group_options.handed, orientation=orientation, keep_cut=keep_cut
    )
    require_distinct_outputs("The output table, `means` and `figure`", output, means, figure)
    check_table_output(output)
    means_output = ShapeOutput(means)
    check_figure_output(figure)
    with open_population(data, match_options, options, client, progress, output) as population:
        for path in (means, figure):
            population.source.check_output_path(path)
        table = select_model_population(population.read(result_kind=kinds.GROUPS.name), keep_cut)
        check_table_output(output, table.sizes["shape"])
        levels = combine_labels([read_label_values(table, label) for label in labels]) if labels else None
        units = None if unit is None else read_label_values(table, unit)
        has_roles = population.source.has_explicit_roles
        result = find_shape_clusters(
            population.executor, table, group_options.n, match_options, has_roles, permutation_plan.seed
        )
    if levels is not None:
        result = _with_frequencies(result, " × ".join(labels), levels, units, unit, permutation_plan)
    result.attrs |= encode_attributes({"by": labels} | population.source.unmatched)

    if output is not None:
        clusters = np.ma.masked_equal(result["group"].values, 0)
        columns = {"group": clusters, "distance": result["distance"].values}
        collect_or_write_rows([(read_columns(result), columns)], output)
    if means is not None:
        shapes = build_cluster_means(result)
        means_output.collect_or_write([shapes], len(shapes))
    write_result_figure(result, figure)
    return warn_of_unusable(result)


def _with_frequencies(
    result: xarray.Dataset,
    factor_name: str,
    levels: np.ndarray,
    units: np.ndarray | None,
    unit: str | None,
    permutations: Permutations,
) -> xarray.Dataset:
    is_included = (result["group"].values > 0) & ~is_missing(levels) & (units is None or ~is_missing(units))
    factor = Predictor.from_factor(levels[is_included]) if is_included.any() else None
    if factor is None or not 2 <= factor.width <= MAX_GROUPS:
        raise FormletsError(
            f"`by` must define from 2 to {MAX_GROUPS} groups, not {factor.width if factor else 0:,}."
        )
    design = Design({factor_name: factor}, {factor_name: (factor_name,)})
    units = None if units is None else units[is_included]
    study = StudyDesign.from_labels(
        design, read_columns(result)[is_included], None, units, unit, allow_paired=True
    )
    clusters = result["group"].values[is_included] - 1
    variables = compare_frequencies(study, clusters, result.sizes["mode"], permutations)
    centres = compute_group_means(result["scores"].values[is_included], factor.values)
    variables |= build_dendrogram(centres, as_text(variables["level"]).tolist(), "level_")
    return result.assign(variables).assign_attrs(unit=study.unit_name, unlabelled=int((~is_included).sum()))


def compare_frequencies(
    study: StudyDesign, clusters: np.ndarray, cluster_count: int, permutations: Permutations
) -> dict[str, Any]:
    """Return each level's `frequency` of each cluster, and the tests. `study` must have a single factor.

    Each unit is one observation: the fractions of its shapes in each cluster.
    """
    [term_name] = study.design.terms
    levels, codes = study.design.find_factor_groups([term_name])
    indicators = np.eye(cluster_count)[clusters]
    cell_levels = codes[find_first_rows(study.cells)]
    overall = test_term(study, term_name, indicators, "II", permutations)
    fit = study.select_fit([term_name])[0]
    spans = compute_term_spans(study, fit, term_name, "II")
    by_cluster = test_pointwise(fit, fit.aggregate_rows(indicators)[..., None], *spans, permutations)
    frequencies = compute_group_means(compute_group_means(indicators, study.cells), cell_levels)
    return {
        "level": levels,
        "frequency": (("level", "mode"), frequencies),
        "units": ("level", np.bincount(cell_levels)),
        "p": overall.p,
        "at_floor": overall.at_floor,
        "mode_p": ("mode", np.full(cluster_count, np.nan) if by_cluster is None else by_cluster.adjusted_p),
    }
