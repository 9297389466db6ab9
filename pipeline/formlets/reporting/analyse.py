"""The `formlets analyse` command: the full pipeline from shapes to tables, figures and a report."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray

from formlets.coding.encoding import open
from formlets.core.attributes import get_dict_attribute
from formlets.core.counter import InputSummary
from formlets.core.dataset import read_columns, read_label_values
from formlets.core.docstrings import document_options
from formlets.core.errors import OptionError, format_list
from formlets.core.labels import as_text, format_label_value
from formlets.core.option_types import as_labels, split_options
from formlets.core.options import (
    AnalysisOptions,
    ComputeOptions,
    MatchOptions,
    ModelOptions,
    ReadOptions,
    TestOptions,
)
from formlets.core.paths import Location
from formlets.engine.blas_threads import with_single_threaded_blas
from formlets.io.convert import convert
from formlets.io.reading.input import as_paths
from formlets.io.tables.arrow_tables import assign_label_column_names
from formlets.measurement.measure import measure
from formlets.model.reconstruction import get_score_names
from formlets.reporting.analysis_stores import AnalysisDirectory, AnalysisStores, CachingLabelAnalyser
from formlets.reporting.label_analysis import Overview
from formlets.reporting.methods import describe_methods
from formlets.reporting.page.document import render_page
from formlets.reporting.page.markup import Attachments
from formlets.reporting.sentences import build_headlines
from formlets.statistics.linear_model.model_spec import MAX_LABELS
from formlets.statistics.linear_model.permutation_tests import make_permutations


class AnalysisSummary(InputSummary):
    """The summary of the input, whose `left_out` also counts the shapes excluded from the model."""

    left_out: dict[str, int]

    @property
    def has_failures(self) -> bool:
        return super().has_failures or bool(self.left_out.get("unusable shapes"))


class Analysis(NamedTuple):
    """The result of `analyse`.

    Attributes
    ----------
    findings : list of str
        The summary sentences at the top of the report.
    report : pathlib.Path
        The path of the HTML report.
    summary : dict
        The `info` summary of the input, including the counts of shapes excluded from the model.
    """

    findings: list[str]
    report: Path
    summary: AnalysisSummary


@document_options
@with_single_threaded_blas
def analyse(
    data: Any,
    folder: Location,
    *,
    by: str | Sequence[str] = (),
    unit: str | None = None,
    within: str | None = None,
    reference: object = None,
    figure_format: str = AnalysisOptions.figure_format,
    landmarks: bool = False,
    points: int = MatchOptions.points,
    orientation: str = MatchOptions.orientation,
    reflect: bool = False,
    keep_cut: bool = False,
    sliders: Any = None,
    curve_points: int | None = None,
    impute_missing: bool = False,
    permutations: int | None = None,
    seed: int | None = TestOptions.seed,
    overwrite: bool = False,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> Analysis:
    """Read, measure, align, model, test, map and classify shapes, and write all results to one directory.

    A second call with the same `folder` reuses the finished stores.

    Parameters
    ----------
    {data}
    folder : path
        The output directory for the stores, tables, figures, methods paragraph and report.
    {AnalysisOptions, DesignOptions, TestOptions, MatchOptions, OutputOptions, client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    Analysis
        The `findings` as sentences, the path of the `report`, and a `summary` of the input.

    Examples
    --------
    >>> import formlets
    >>> cells = formlets.read(formlets.sample("cells"))[::20]
    >>> formlets.analyse(cells, "study", by="line", permutations=99).report.name
    'report.html'
    """
    read_options, compute_options = split_options(options, ReadOptions, ComputeOptions, explicit=ModelOptions)
    model_options = ModelOptions(
        landmarks,
        points,
        orientation=orientation,
        sliders=sliders,
        curve_points=curve_points,
        impute_missing=impute_missing,
        reflect=reflect,
        keep_cut=keep_cut,
    )
    attachments = Attachments(f".{AnalysisOptions(figure_format=figure_format).figure_format}")
    permutation_plan = make_permutations(permutations, seed, compute_options.workers)
    if len(labels := as_labels(by)) > MAX_LABELS:
        raise OptionError(f"`by` takes up to {MAX_LABELS} labels.")
    output = AnalysisDirectory(folder)
    run_kwargs = compute_options.specified | {"client": client, "progress": progress}
    if model_options.landmarks and not read_options.kind:
        read_options = replace(read_options, kind="landmarks")

    input_summary = convert(data, output.shapes, overwrite=overwrite, **read_options.specified, **run_kwargs)
    table = open(output.shapes)
    _check_labels(table, labels, unit, within, reference)
    fingerprint = table.attrs["fingerprint"] + table.attrs.get("label_revision", "")
    stores = AnalysisStores(
        output, fingerprint, read_options, model_options, compute_options, client, progress, overwrite
    )
    trains_classifiers = bool(labels) and within is None and stores.can_classify
    # The model's signatures are large, and are needed only if the comparison trains its own classifier.
    model = stores.build_model().drop_vars(["signature"] * trains_classifiers, errors="ignore")
    reference_name = None if reference is None else format_label_value(reference)
    analyser = CachingLabelAnalyser(
        model,
        permutation_plan,
        unit,
        within,
        reference_name,
        stores=stores,
        trains_classifiers=trains_classifiers,
    )
    overview = replace(analyser.analyse_labels(labels), table=table)
    if not get_dict_attribute(model, "settings")["landmarks"]:
        frame: Any = measure(output.shapes, **run_kwargs)
        attachments.store_table("measurements", _extract_columns(frame))
        overview = replace(overview, measurements=_extract_columns(frame.loc[model["name"].values]))
    output.replace_files(dict(_iter_output_files(overview, _format_page_title(data, labels), attachments)))
    summary = AnalysisSummary(**input_summary)
    summary.left_out = summary.left_out | get_dict_attribute(model, "left_out")
    return Analysis(build_headlines(overview), output.path / "report.html", summary)


def _check_labels(
    table: xarray.Dataset, labels: Sequence[str], unit: str | None, within: str | None, reference: object
) -> None:
    """Raise early if a label is missing from `table`, or `reference` is not one of the groups."""
    columns = {
        label: read_label_values(table, label) for label in (*labels, unit, within) if label is not None
    }
    if reference is None:
        return
    if not labels:
        raise OptionError("`reference` needs `by`.")
    groups = dict.fromkeys(name for label in labels for name in as_text(columns[label]).tolist() if name)
    if format_label_value(reference) not in groups:
        raise OptionError(
            f"`reference` must be one of {format_list([*groups], max_count=12)}, not {reference!r}."
        )


def _format_page_title(data: Any, labels: Sequence[str]) -> str:
    paths = as_paths(data)
    source = f" in {Path(paths[0]).absolute().name}" if len(paths) == 1 else ""
    return f"Shapes{source}" + f", by {' and '.join(labels)}" * bool(labels)


def _extract_columns(frame: Any) -> dict[str, np.ndarray]:
    """Return a data frame's index and columns, with text as Python strings."""
    columns = {str(name): values.to_numpy() for name, values in frame.reset_index().items()}
    return {name: as_text(values) if values.dtype == object else values for name, values in columns.items()}


def _iter_output_files(
    overview: Overview, page_title: str, attachments: Attachments
) -> Iterator[tuple[str, bytes]]:
    """Yield the relative path and the contents of each output file other than the stores."""
    html = render_page({page_title: overview}, attachments)
    for name, columns in _iter_extra_tables(overview):
        attachments.store_table(name, columns)
    paragraph, references = describe_methods(overview)
    yield from ((f"tables/{name}", content) for name, content in attachments.tables.items())
    yield from ((f"figures/{name}", content) for name, content in attachments.figures.items())
    yield "findings.txt", "\n".join(build_headlines(overview)).encode() + b"\n"
    yield "methods.txt", "\n\n".join([paragraph, "References", *references]).encode() + b"\n"
    yield "report.html", html.encode()


def _iter_extra_tables(overview: Overview) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Yield the name and columns of each table that is not part of the HTML report."""
    model = overview.model
    results = {"centroid_size": model["centroid_size"].values, "residual": model["residual"].values}
    results |= dict(zip(get_score_names(model), model["scores"].values.T, strict=True))
    yield "scores", _build_per_shape_table(model, results)
    for result in overview.results:
        if (classifier := result.classifier) is not None:
            held_out = {name: classifier[name].values for name in ("predicted", "probability")}
            yield f"predictions-{result.label}", _build_per_shape_table(classifier, held_out)
            yield f"confusion-{result.label}", _extract_columns(classifier[["confusion"]].to_dataframe())
        if (differences := result.differences) is not None:
            numbered = differences.assign_coords(point=np.arange(1, differences.sizes["point"] + 1))
            vectors = {
                f"{name}_{axis}": numbered[name].sel(xy=axis, drop=True)
                for name in ("before", "displacement")
                for axis in "xy"
            }
            frame = numbered[["outward", "p", "significant"]].assign(vectors).to_dataframe()
            yield f"map-{result.label}", _extract_columns(frame)


def _build_per_shape_table(result: xarray.Dataset, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return a table of each shape's name and labels, followed by `columns`."""
    rows = read_columns(result)
    column_names = assign_label_column_names(rows.labels, ["name", *columns])
    labels = {column_name: rows.labels[label] for label, column_name in column_names.items()}
    return {"name": rows.columns["name"]} | labels | columns
