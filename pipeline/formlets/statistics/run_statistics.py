"""`formlets.stats`: per-group moments and histograms of a run's formlets, errors and shape measures.

Each shape contributes the code of its main outline.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray

from formlets.coding.loading import load_run, select_shapes
from formlets.coding.run_dataset import get_basis_name, get_method_name, read_status
from formlets.core import kinds, schema
from formlets.core.attributes import encode_attributes, get_dict_attribute
from formlets.core.calibration import require_common_unit
from formlets.core.dataset import read_columns, read_label_values, read_row_values
from formlets.core.docstrings import document_options
from formlets.core.errors import FormletsError, OptionError
from formlets.core.groupby import combine_labels, compute_group_moments, find_groups
from formlets.core.labels import as_text, is_missing
from formlets.core.measures import compute_measures
from formlets.core.options import ComputeOptions, ModelOptions, TestOptions
from formlets.core.paths import Location
from formlets.engine.chunks import map_rows, map_shapes, reduce_rows
from formlets.engine.executor import Executor
from formlets.io.population import as_population, drop_cut_shapes
from formlets.io.stored_results import ResultOutput
from formlets.kernels.codec.basis import BASES, Basis
from formlets.statistics.linear_model.anova import test_term
from formlets.statistics.linear_model.design_matrix import Design
from formlets.statistics.linear_model.model_spec import LinearModelSpec
from formlets.statistics.linear_model.permutation_tests import Permutations, make_permutations
from formlets.statistics.linear_model.study_design import StudyDesign
from formlets.storage.fingerprints import hash_statistics

ERROR_LEVELS = np.array([0.01, 0.005, 0.002, 0.001, 0.0005])
_MAX_SUMMARISED_GROUPS = 1000
_SIGNS = ("all", "expanding", "compressing")
_BINS = 40
_CHUNK_ROWS = 1 << 13
_SECONDS_PER_SHAPE = 6e-5
_FORMLET_QUANTITIES = {"scale": "σ", "gain": "|α|", "relative_gain": "|α| / σ"}
_HISTOGRAM_DIMS = {"location": ("y", "x"), "scale": ("scale_bin",), "gain": ("gain_bin",)}

Edges = dict[str, np.ndarray]
Sums = dict[str, np.ndarray]
PARAMETERS = ("scale", "relative_gain", "radius")
"""`radius` is the norm of a formlet's centre, which unlike its position is invariant to rotation."""
THRESHOLD_COUNT = 16
_AT_BOUND = 0.97
"""Pursuit clips a gain at 98% or more of the no-fold bound."""
_GROUP = "group"


@document_options
def stats(
    run: xarray.Dataset | Location,
    store: Location | None = None,
    *,
    by: str | Sequence[str] = (),
    test: bool = False,
    unit: str | None = None,
    permutations: int | None = None,
    seed: int | None = TestOptions.seed,
    where: str | None = None,
    largest: bool = False,
    keep_cut: bool = False,
    partial: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    cluster: str | None = None,
    client: Any = None,
    progress: bool = False,
) -> xarray.Dataset:
    """Compute summary statistics of a run's formlets, errors and shapes.

    The computation is chunked, and runs on Dask's default client or scheduler unless an option sets one.

    Parameters
    ----------
    run : xarray.Dataset or path
        A run, any selection of its rows, or the path of its store.
    store : path or URL, optional
        A Zarr store to save the result in.
    {StatsOptions, RunOptions, DesignOptions, TestOptions, ReadOptions, MatchOptions, OutputOptions}
    {ComputeOptions, client, progress}

    Returns
    -------
    xarray.Dataset
        Each shape's measures along `shape`, indexed by `name`, and the means, standard errors and histograms
        that docs/statistics.md lists.

    Examples
    --------
    >>> import formlets, shapely
    >>> run = formlets.encode({"small": shapely.box(0, 0, 2, 1), "large": shapely.box(0, 0, 4, 2)}, k=4)
    >>> statistics = formlets.stats(run)
    >>> float(statistics["area"].sel(name="large")), float(statistics["perimeter_mean"])
    (8.0, 9.0)
    """
    destination = ResultOutput(store, overwrite)
    spec = LinearModelSpec(None, (by,) if isinstance(by, str) else tuple(by), unit=unit)
    if test and not spec.by:
        raise OptionError("`test` needs `by`.")
    if not test and (unit is not None or permutations is not None):
        raise OptionError(f"`{'permutations' if unit is None else 'unit'}` needs `test=True`.")
    permutation_plan = make_permutations(permutations, seed, workers) if test else None
    run, left_out = select_shapes(load_run(run, store, partial, needs_geometry=True), where, largest)
    if not ModelOptions(keep_cut=keep_cut).keep_cut:
        run, cut_counts = drop_cut_shapes(run)
        left_out += cut_counts
    if destination.path:
        destination.check_replaceable(_build_header(run, spec, permutation_plan))
    with Executor(ComputeOptions(workers, cluster), client, progress) as executor:
        result = _compute_statistics(executor, run, spec, permutation_plan, left_out)
    destination.save(result)
    return result


def _build_header(
    run: xarray.Dataset, spec: LinearModelSpec, permutations: Permutations | None
) -> dict[str, Any]:
    """Build the attributes (fingerprint and settings) that identify a statistics dataset."""
    is_done = read_status(run) == schema.DONE
    names = as_text(read_row_values(run, "name")[is_done])
    fingerprint = hash_statistics(names, run["error"].values[is_done])
    settings = get_dict_attribute(run, "settings") | {"method": get_method_name(run), "by": list(spec.by)}
    if permutations:
        settings |= {"unit": spec.unit, "permutations": permutations.count, "seed": permutations.seed}
    return schema.build_header(kinds.STATS.name, fingerprint) | {"settings": settings}


def _compute_statistics(
    executor: Executor,
    run: xarray.Dataset,
    spec: LinearModelSpec,
    permutations: Permutations | None,
    left_out: Counter[str],
) -> xarray.Dataset:
    """Compute the statistics in one pass over the run's chunks. With `permutations`, test the groups too."""
    header = _build_header(run, spec, permutations)
    max_formlet_count = np.nan_to_num(run["formlet_count"].values).max() if "formlet_count" in run else 0
    if run.sizes["formlet"] < max(max_formlet_count, header["settings"].get("k") or 0):
        raise FormletsError("The run's codes were truncated, so its errors are invalid. Select rows only.")
    status = read_status(run)
    left_out = left_out + Counter(
        failed=int((status == schema.FAILED).sum()), pending=int((status == schema.PENDING).sum())
    )
    if not (is_done := status == schema.DONE).any():
        raise FormletsError("No shape of the run is done.")
    run = run if is_done.all() else run.isel(outline=is_done)
    labels = [read_label_values(run, label) for label in spec.by]
    names, groups = find_groups(labels or [np.zeros(is_done.sum(), int)])
    if len(names) > _MAX_SUMMARISED_GROUPS:
        raise FormletsError(
            f"{' × '.join(spec.by)} makes {len(names):,} groups; the limit is {_MAX_SUMMARISED_GROUPS:,}."
        )

    table = as_population(executor, run, kind=kinds.STATS.name)
    if len(set(table["unit"].values)) > 1:
        require_common_unit(
            read_columns(table), "Read them in one unit with `pixel_size`, or select some with `where`."
        )
    basis = BASES[get_basis_name(run)]
    # A twist neither expands nor compresses, so `direction` is needed to classify the sign.
    per_formlet = ["center", "scale", "gain", "error_history", *["direction"] * basis.twisted]
    codes = run[[*per_formlet, "error"]].reset_coords(drop=True)
    codes = codes.rename_dims(outline="shape").assign(group=("shape", groups))
    edges = _make_bin_edges(basis)
    measure_shapes = functools.partial(compute_measures, names=tuple(schema.MEASURES))
    per_shape = map_shapes(measure_shapes, table, dict.fromkeys(schema.MEASURES, ({}, float)))
    per_shape["error"] = codes.variables["error"]
    per_shape |= map_rows(
        _count_formlets_needed,
        [codes.variables[name] for name in ("error", "gain", "error_history")],
        {"formlets_needed": ({"level": len(ERROR_LEVELS)}, float)},
        _CHUNK_ROWS,
    )
    accumulate = functools.partial(_accumulate_formlets, count=len(names), edges=edges, basis=basis)
    columns = [codes.variables[name] for name in ("group", *per_formlet)]
    sums = reduce_rows(accumulate, _add_sums, columns, _CHUNK_ROWS)
    seconds = _SECONDS_PER_SHAPE * len(groups)
    shapes, sums = executor.compute("Measuring", seconds, xarray.Dataset(per_shape), sums)

    variables = _summarise_formlets(sums) | _summarise_shapes(shapes, groups, len(names))
    centres = {name: (values[1:] + values[:-1]) / 2 for name, values in edges.items()}
    result = xarray.Dataset(variables, table.coords).assign_coords(
        group=names,
        formlet=np.arange(1, run.sizes["formlet"] + 1),
        sign=np.array(_SIGNS, object),
        level=ERROR_LEVELS,
        x=centres["location"],
        y=centres["location"],
        scale_bin=np.exp(centres["scale"]),
        gain_bin=centres["gain"],
    )
    if permutations:
        cdfs = map_rows(
            functools.partial(compute_parameter_cdfs, basis),
            [codes.variables[name] for name in ("center", "scale", "gain")],
            {"cdfs": ({"parameter": len(PARAMETERS), "threshold": THRESHOLD_COUNT}, np.float32)},
            _CHUNK_ROWS,
        )
        [computed] = executor.compute("Testing", seconds, xarray.Dataset(cdfs))
        tests, header["unit"] = compare_distributions(table, computed["cdfs"].values, spec, permutations)
        result = result.assign(tests)
    header |= {"left_out": dict(left_out), "labels": get_dict_attribute(table, "labels")}
    result.attrs = encode_attributes(header)
    if not spec.by:
        return result.squeeze("group", drop=True)
    return result.assign_coords(shape_group=("shape", names[groups]))


def _make_bin_edges(basis: Basis) -> Edges:
    """Return fixed bin edges, so that histograms of chunks and runs can be summed. Scale bins are in log."""
    gain_limit = 0.1 if basis.gain_is_length else basis.high
    limits = {"location": (-0.5, 0.5), "scale": (np.log(1e-3), np.log(3)), "gain": (-gain_limit, gain_limit)}
    return {name: np.linspace(low, high, _BINS + 1) for name, (low, high) in limits.items()}


def _count_formlets_needed(error: np.ndarray, gain: np.ndarray, history: np.ndarray) -> dict[str, np.ndarray]:
    # A code with no formlets has no history.
    initial_error = np.where(np.isfinite(gain).any(axis=1), np.inf, error)
    reached = np.c_[initial_error, history][..., None] <= ERROR_LEVELS
    return {"formlets_needed": np.where(reached.any(axis=1), reached.argmax(axis=1), np.nan)}


def _accumulate_formlets(
    groups: np.ndarray,
    center: np.ndarray,
    scale: np.ndarray,
    gain: np.ndarray,
    history: np.ndarray,
    direction: np.ndarray | float = 0,
    *,
    count: int,
    edges: Edges,
    basis: Basis,
) -> Sums:
    """Compute one chunk's moments and histograms for each of `count` groups."""
    is_used = np.isfinite(gain)
    is_radial = np.equal(direction, 0)
    signs = np.where(np.stack([is_used, is_radial & (gain > 0), is_radial & (gain < 0)], axis=-1), 1, np.nan)
    quantities = {"scale": scale, "gain": np.abs(gain), "relative_gain": np.abs(gain) / scale}
    quantities["at_bound"] = is_at_bound(scale, gain, basis)
    sums = {
        name: compute_group_moments(x[..., None] * signs, groups, count) for name, x in quantities.items()
    }
    sums["error_history"] = compute_group_moments(history, groups, count)

    formlet_groups = np.broadcast_to(groups[:, None], gain.shape)[is_used]
    samples: dict[str, list[np.ndarray]] = {
        "location": list(center[is_used].T[::-1]),
        "scale": [np.log(scale[is_used])],
        "gain": [gain[is_used]],
    }
    for name, axes in samples.items():
        # Out-of-range values fall into the first or last bin.
        bins = [np.searchsorted(edges[name][1:-1], values) for values in axes]
        shape = (count, *[_BINS] * len(axes))
        cells = np.ravel_multi_index((formlet_groups, *bins), shape)
        sums[f"{name}_histogram"] = np.bincount(cells, minlength=np.prod(shape)).reshape(shape)
    return sums


def _add_sums(*parts: Sums) -> Sums:
    return {name: np.sum([part[name] for part in parts], axis=0) for name in parts[0]}


def _summarise_formlets(sums: Sums) -> dict[str, Any]:
    by_sign = ("group", "formlet", "sign")
    variables: dict[str, Any] = {"formlet_count": (by_sign, sums["scale"][0].astype(int))}
    for name, description in _FORMLET_QUANTITIES.items():
        variables |= _build_mean_and_sem(name, description, by_sign, sums[name])
    with np.errstate(invalid="ignore"):
        fractions = sums["at_bound"][1] / sums["at_bound"][0]
    description = "the share of gains that lie at the no-fold bound"
    variables["at_bound"] = (by_sign, fractions, {"long_name": description})
    description = "the error with this many formlets"
    variables |= _build_mean_and_sem("error_history", description, by_sign[:2], sums["error_history"])
    for name, dims in _HISTOGRAM_DIMS.items():
        variables[f"{name}_histogram"] = (("group", *dims), sums[f"{name}_histogram"])
    return variables


def _summarise_shapes(shapes: xarray.Dataset, groups: np.ndarray, group_count: int) -> dict[str, Any]:
    descriptions = schema.MEASURES | {
        "error": schema.RING_CODE["error"].description,
        "formlets_needed": "the formlets that reach that error; NaN if the code never does",
    }
    sizes = np.bincount(groups)
    variables: dict[str, Any] = {"count": ("group", sizes)}
    moments = {name: compute_group_moments(shapes[name].values, groups, group_count) for name in descriptions}
    for name, description in descriptions.items():
        variables[name] = (shapes[name].dims, shapes[name].values, {"long_name": description})
        variables |= _build_mean_and_sem(name, description, ("group", *shapes[name].dims[1:]), moments[name])
    variables["reached"] = (("group", "level"), moments["formlets_needed"][0] / sizes[:, None])
    return variables


def _build_mean_and_sem(
    name: str, description: str, dims: tuple[Any, ...], moments: np.ndarray
) -> dict[str, Any]:
    count, total, squares = moments
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = total / count
        sem = np.where(count > 1, np.sqrt(np.maximum(squares / count - mean**2, 0) / (count - 1)), np.nan)
    return {
        f"{name}_mean": (dims, mean, {"long_name": f"mean: {description}"}),
        f"{name}_sem": (dims, sem, {"long_name": f"standard error: {description}"}),
    }


def compute_bound_fraction(scale: np.ndarray, gain: np.ndarray, basis: Basis) -> np.ndarray:
    """Compute each gain as a fraction of its no-fold bound, from −1 to 1."""
    relative = gain / scale if basis.gain_is_length else gain
    return relative / np.where(relative < 0, -basis.low, basis.high)


def is_at_bound(scale: np.ndarray, gain: np.ndarray, basis: Basis) -> np.ndarray:
    """Return a mask of the formlets whose gains were clipped at the no-fold bound."""
    return np.abs(compute_bound_fraction(scale, gain, basis)) >= _AT_BOUND


def compute_parameter_cdfs(
    basis: Basis, center: np.ndarray, scale: np.ndarray, gain: np.ndarray
) -> dict[str, np.ndarray]:
    """Compute each shape's empirical CDF of each of the `PARAMETERS`, at fixed thresholds."""
    samples = scale, compute_bound_fraction(scale, gain, basis), np.hypot(center[..., 0], center[..., 1])
    thresholds = (
        np.geomspace(0.01, 1.5, THRESHOLD_COUNT),
        np.linspace(-_AT_BOUND, _AT_BOUND, THRESHOLD_COUNT),
        np.linspace(0.02, 0.3, THRESHOLD_COUNT),
    )
    counts = [
        (values[..., None] <= limits).sum(axis=1) for values, limits in zip(samples, thresholds, strict=True)
    ]
    with np.errstate(invalid="ignore"):
        cdfs = np.stack(counts, axis=1) / np.isfinite(gain).sum(axis=1)[:, None, None]
    return {"cdfs": cdfs.astype(np.float32)}


def compare_distributions(
    table: xarray.Dataset, cdfs: np.ndarray, spec: LinearModelSpec, permutations: Permutations
) -> tuple[dict[str, Any], str]:
    """Test the shapes' CDFs between groups, and return the test variables and the unit name.

    This is a Cramér-von Mises type test in which all formlets of a shape form one observation.
    """
    labels = combine_labels([read_label_values(table, label) for label in spec.by])
    units = None if spec.unit is None else read_label_values(table, spec.unit)
    mask = ~np.isnan(cdfs[:, 0, 0]) & ~is_missing(labels) & (units is None or ~is_missing(units))
    if len(set(labels[mask].tolist())) < 2:
        raise FormletsError("`test` needs at least two groups of shapes that have formlets.")
    design = Design.from_factor(_GROUP, labels[mask])
    units = None if units is None else units[mask]
    shapes = read_columns(table)[mask]
    study = StudyDesign.from_labels(design, shapes, None, units, spec.unit, allow_paired=True)
    cdfs_by_parameter = cdfs[mask].swapaxes(0, 1)
    rows = [test_term(study, _GROUP, cdf.astype(float), "II", permutations) for cdf in cdfs_by_parameter]
    tests = {
        f"distribution_{field}": ("parameter", np.array([getattr(row, field) for row in rows]))
        for field in ("r_squared", "p", "at_floor")
    }
    return tests | {"parameter": np.array(PARAMETERS, object)}, study.unit_name
