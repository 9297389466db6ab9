"""`formlets.symmetry`: align shapes with their other side or mirror image, and run a Procrustes ANOVA."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import xarray

from formlets.alignment.correspondence import align_correspondence, learn_correspondence
from formlets.alignment.landmark_tables import read_pairs
from formlets.alignment.landmarks import gather_landmarks
from formlets.alignment.population import open_population
from formlets.alignment.procrustes import are_mostly_landmarks, find_modelled_rings
from formlets.core import kinds
from formlets.core.attributes import encode_attributes, get_dict_attribute
from formlets.core.dataset import from_dataset, read_label_values, to_dataset
from formlets.core.docstrings import document_options
from formlets.core.errors import FormletsError, OptionError, format_count, format_list, warn_user
from formlets.core.groupby import build_averaging_matrix, find_groups
from formlets.core.labels import as_text, is_missing
from formlets.core.option_types import split_options
from formlets.core.options import ComputeOptions, MatchOptions, ModelOptions, ReadOptions, TestOptions
from formlets.core.paths import Location
from formlets.core.shapes import LANDMARKS, Shapes
from formlets.engine.blas_threads import with_single_threaded_blas
from formlets.engine.executor import Executor
from formlets.io.population import reject_possible_landmarks, select_model_population
from formlets.kernels.geometry.rings import Rings, as_xy
from formlets.statistics.linear_model.anova import RESIDUAL, TOTAL, AnovaRow, build_anova_variables
from formlets.statistics.linear_model.findings import SIGNIFICANCE_LEVEL, format_p_value
from formlets.statistics.linear_model.permutation_tests import (
    Permutations,
    compute_effect_size,
    compute_p_values,
    is_maximum,
    make_permutations,
)
from formlets.statistics.tables import check_table_directory, write_table_directory

_INDIVIDUAL = "individual"
_SIDE = "side"
_INTERACTION = "individual × side"


@document_options
@with_single_threaded_blas
def symmetry(
    data: Any,
    output: Location | None = None,
    *,
    individual: str | None = None,
    side: str | None = None,
    pairs: Any = None,
    landmarks: bool = False,
    points: int = MatchOptions.points,
    orientation: str = MatchOptions.orientation,
    keep_cut: bool = False,
    permutations: int | None = None,
    seed: int | None = TestOptions.seed,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> xarray.Dataset:
    """Partition variation into individual, directional asymmetry, fluctuating asymmetry and error terms.

    With `side`, left and right structures are compared. Without, each shape is compared with its mirror
    image.

    Parameters
    ----------
    {data, table_directory, SymmetryOptions, MatchOptions, TestOptions, client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    xarray.Dataset
        The ANOVA along `term`, the `directional_asymmetry` of each point, and for each `individual` its
        `asymmetry`, its `fluctuating_asymmetry` and its `symmetric_shape`.

    Examples
    --------
    >>> import formlets
    >>> kites = [[(0, 0), (2, 3), (0, 4 + lean), (-2 - lean, 3)] for lean in (0, 0.2, 0.4, 0.6)]
    >>> formlets.symmetry(kites, pairs=[(2, 4)])["asymmetry"].values.round(2).tolist()
    [0.0, 0.05, 0.09, 0.13]
    """
    if side is not None and (individual is None or pairs is not None):
        raise OptionError("`side` needs `individual`, and cannot be combined with `pairs`.")
    read_options, compute_options = split_options(options, ReadOptions, ComputeOptions)
    permutation_plan = make_permutations(permutations, seed, compute_options.workers)
    match_options = ModelOptions(
        landmarks or pairs is not None, points, orientation=orientation, keep_cut=keep_cut, tangent=True
    )
    landmark_pairs = None if pairs is None else read_pairs(pairs, read_options)
    check_table_directory(output)
    with open_population(data, match_options, options, client, progress, output) as population:
        executor = population.executor
        table = select_model_population(population.read(), keep_cut)
        [table] = executor.compute("Reading", 0, table)
        shapes = from_dataset(table)
        if are_mostly_landmarks(shapes):
            match_options = replace(match_options, landmarks=True)
        labels = read_label_values(table, individual or "name"), read_label_values(table, side or "name")
        is_included, left_out = _select_complete_individuals(shapes, match_options, *labels, side)
        shapes = shapes[is_included]
        if not (match_options.landmarks or population.source.has_explicit_roles):
            reject_possible_landmarks(shapes)
        names, individuals = find_groups([labels[0][is_included]])
        if side is not None:
            sides = find_groups([labels[1][is_included]])[1]
            aligned = _align_sides(executor, shapes, sides, match_options)
        else:
            with_mirror_images = _with_mirror_images(shapes, landmark_pairs, match_options)
            aligned = _compute_alignment(executor, with_mirror_images, match_options)["aligned"].values
            sides = np.repeat([1, 0], len(shapes))
            individuals = np.tile(individuals, 2)
    left_out += Counter(get_dict_attribute(table, "left_out"))
    result = _analyse_symmetry(aligned, individuals, sides, names, permutation_plan)
    result.attrs |= encode_attributes({"left_out": dict(left_out)})
    write_table_directory(result, output)
    return result


def _select_complete_individuals(
    shapes: Shapes, match_options: ModelOptions, individuals: np.ndarray, sides: np.ndarray, side: str | None
) -> tuple[np.ndarray, Counter[str]]:
    """Return a mask of the usable shapes of individuals with both sides, and the counts of those excluded."""
    is_usable = find_modelled_rings(shapes, match_options.landmarks) >= 0
    if names := shapes.columns["name"][~is_usable].tolist():
        warn_user(f"{format_count(len(names), 'shape')} could not be used: {format_list(names)}.")
    is_labelled = is_usable & ~is_missing(individuals) & ~is_missing(sides)
    is_included = is_labelled.copy()
    if side is not None and is_labelled.any():
        values, codes = find_groups([sides[is_labelled]])
        if len(values) != 2:
            raise FormletsError(
                f"`side` must have two values, but {side} has {format_list(as_text(values).tolist())}."
            )
        individual_codes = find_groups([individuals[is_labelled]])[1]
        has_side = [np.bincount(individual_codes, codes == code) > 0 for code in (0, 1)]
        is_included[is_labelled] = (has_side[0] & has_side[1])[individual_codes]
    if len(set(individuals[is_included].tolist())) < 2:
        raise FormletsError(
            f"Symmetry needs at least two individuals with usable shapes{' of both sides' * bool(side)}."
        )
    left_out = {
        "unusable shapes": len(names),
        "shapes without a label": int((is_usable & ~is_labelled).sum()),
        "shapes whose other side is missing": int((is_labelled & ~is_included).sum()),
    }
    return is_included, +Counter(left_out)


def _with_mirror_images(shapes: Shapes, pairs: np.ndarray | None, match_options: ModelOptions) -> Shapes:
    """Return `shapes` followed by their reflections, in which each of the landmark `pairs` is swapped."""
    if not match_options.landmarks:
        return Shapes.concat([shapes, _mirror_shapes(shapes)])
    if pairs is None:
        raise OptionError("Landmarks need `pairs` to be compared with their mirror image, or else `side`.")
    z = gather_landmarks(shapes)
    if pairs.max() >= z.shape[1]:
        raise FormletsError(f"`pairs` names landmark {pairs.max() + 1}, but the shapes have {z.shape[1]}.")
    order = np.arange(z.shape[1])
    order[pairs] = pairs[:, ::-1]
    both = np.concatenate([z, z[:, order].conj()])
    return Shapes.build(Rings.from_stack(as_xy(both)), roles=LANDMARKS, name=[*shapes.names, *shapes.names])


def _align_sides(
    executor: Executor, shapes: Shapes, sides: np.ndarray, match_options: ModelOptions
) -> np.ndarray:
    """Return the aligned points, mirroring all of side 1 if its majority handedness differs from side 0's."""
    mirrored = _compute_alignment(executor, shapes, replace(match_options, reflect=True))["mirrored"].values
    first, second = np.bincount(sides, mirrored) / np.bincount(sides) > 0.5
    same_handed = _mirror_shapes(shapes, (sides == 1) & (first != second))
    return _compute_alignment(executor, same_handed, match_options)["aligned"].values


def _compute_alignment(executor: Executor, shapes: Shapes, match_options: ModelOptions) -> xarray.Dataset:
    # Drop labels and sources, so that no shape is treated as the next time-series frame of another.
    shapes = replace(shapes, labels={}).with_columns(source="", id="")
    table = to_dataset(shapes, {"kind": kinds.SHAPES.name}, "shape")
    template, correspondence = learn_correspondence(executor, table, match_options, has_explicit_roles=True)
    [alignment] = executor.compute("Aligning", 0, align_correspondence(correspondence, template))
    return alignment


def _mirror_shapes(shapes: Shapes, mask: np.ndarray | bool = True) -> Shapes:
    return shapes.with_columns(y_down=shapes.columns["y_down"] ^ mask)


def _analyse_symmetry(
    aligned: np.ndarray,
    individuals: np.ndarray,
    sides: np.ndarray,
    names: np.ndarray,
    permutations: Permutations,
) -> xarray.Dataset:
    """Analyse `aligned`, of shape (shapes, points, 2). Every individual must have shapes on both sides.

    Additional shapes of one individual and side are replicates. With unequal replicate counts, the sides
    have equal weight and the harmonic mean of the counts is used.
    """
    rows = _compute_full_procrustes_coordinates(aligned.reshape(len(aligned), -1))
    cells = 2 * individuals + sides
    counts = np.bincount(cells)
    averaging = build_averaging_matrix(cells)
    replicates = 1 / (1 / counts).mean()
    count = len(names)
    means = (averaging @ rows).reshape(count, 2, -1)
    symmetric = means.mean(axis=1)
    differences = means[:, 1] - means[:, 0]
    fluctuations = differences - differences.mean(axis=0)

    def compute_sums_of_squares(means: np.ndarray) -> np.ndarray:
        """Compute the individual, side and interaction sums from `means` (..., individuals, 2, values)."""
        totals = means[..., 0, :] + means[..., 1, :]
        changes = means[..., 1, :] - means[..., 0, :]
        squares = totals.var(axis=-2), changes.mean(axis=-2) ** 2, changes.var(axis=-2)
        return replicates * count / 2 * np.stack([part.sum(axis=-1) for part in squares], -1)

    sums = compute_sums_of_squares(means)
    error = ((rows - means.reshape(len(counts), -1)[cells]) ** 2).sum()
    total = sums.sum() + error
    error_df = len(rows) - len(counts)
    dfs = {_INDIVIDUAL: count - 1, _SIDE: 1, _INTERACTION: count - 1}
    table = {
        term: AnovaRow.from_sum_of_squares(df, float(value), total, _INDIVIDUAL)
        for (term, df), value in zip(dfs.items(), sums, strict=True)
    }

    def test_effect(term: str, compute_ratio: Callable[..., np.ndarray], blocks: np.ndarray) -> None:
        with np.errstate(invalid="ignore", divide="ignore"):
            f = compute_ratio(np.arange(len(blocks))[None])
            null = permutations.map(compute_ratio, blocks, len(blocks) * rows.shape[1])
        p = compute_p_values(f, null[:, None]).item()
        z = compute_effect_size(f[0], null)
        is_at_floor = is_maximum(f, null).item()
        table[term] = table[term]._replace(f=f[0], z=z, p=p, p_classical=p, at_floor=is_at_floor)

    def compute_main_ratio(term: int, scale: float, orders: np.ndarray) -> np.ndarray:
        shuffled = means.reshape(2 * count, -1)[orders].reshape(len(orders), count, 2, -1)
        permuted_sums = compute_sums_of_squares(shuffled)
        return scale * permuted_sums[:, term] / permuted_sums[:, 2]

    additive = symmetric[individuals] + np.outer(sides - 0.5, differences.mean(axis=0))

    def compute_error_ratio(orders: np.ndarray) -> np.ndarray:
        residuals = (rows - additive)[orders.T]
        shuffled = (averaging @ residuals.reshape(len(rows), -1)).reshape(len(counts), len(orders), -1)
        errors = ((residuals - shuffled[cells]) ** 2).sum(axis=(0, 2))
        permuted_sums = compute_sums_of_squares(shuffled.swapaxes(0, 1).reshape(len(orders), count, 2, -1))
        return permuted_sums[:, 2] / (count - 1) / (errors / error_df)

    if sums[2] > 1e-20 * total:
        test_effect(_INDIVIDUAL, functools.partial(compute_main_ratio, 0, 1), np.arange(2 * count) % 2)
        test_effect(_SIDE, functools.partial(compute_main_ratio, 1, count - 1), np.arange(2 * count) // 2)
    if error_df:
        table[RESIDUAL] = AnovaRow.from_sum_of_squares(error_df, error, total, "shape")
    if error_df and error > 1e-20 * total:
        test_effect(_INTERACTION, compute_error_ratio, np.zeros(len(rows), int))
    table[TOTAL] = AnovaRow.from_sum_of_squares(len(rows) - 1, total, total, "shape")
    variables = build_anova_variables(table) | {
        "directional_asymmetry": (("point", "xy"), differences.mean(axis=0).reshape(-1, 2)),
        "asymmetry": (_INDIVIDUAL, np.linalg.norm(differences, axis=1)),
        "fluctuating_asymmetry": (_INDIVIDUAL, np.linalg.norm(fluctuations, axis=1)),
        "symmetric_shape": ((_INDIVIDUAL, "point", "xy"), symmetric.reshape(count, -1, 2)),
    }
    attrs = {"permutations": permutations.count, "finding": _describe_finding(table)}
    return xarray.Dataset(variables, {_INDIVIDUAL: names, "xy": np.array(["x", "y"], object)}, attrs)


def _compute_full_procrustes_coordinates(rows: np.ndarray) -> np.ndarray:
    """Shrink tangent coordinates by the cosine of their distance, as fitting each shape's scale does.

    This reproduces geomorph's symmetry results, because geomorph realigns shapes that are already aligned.
    """
    mean = rows.mean(axis=0)
    return mean + (rows - mean) * np.sqrt(np.maximum(1 - ((rows - mean) ** 2).sum(axis=1, keepdims=True), 0))


def _describe_finding(table: dict[str, AnovaRow]) -> str:
    side = table[_SIDE]
    interaction = table[_INTERACTION]
    if np.isnan(side.p):
        return "The sides differ alike in all individuals, or not at all, so there is nothing to test."
    differ = "differ" if side.p <= SIGNIFICANCE_LEVEL else "do not clearly differ"
    directional = f"The sides {differ} on average ({format_p_value(side.p, side.at_floor)})"
    if np.isnan(interaction.p):
        return f"{directional}; without replicates, fluctuating asymmetry cannot be told from error."
    exceeds = "exceeds" if interaction.p <= SIGNIFICANCE_LEVEL else "does not clearly exceed"
    p_value = format_p_value(interaction.p, interaction.at_floor)
    return f"{directional}, and fluctuating asymmetry {exceeds} the error ({p_value})."
