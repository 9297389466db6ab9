"""The `formlets model` commands that convert shapes to scores, and scores to shapes."""

import itertools
from pathlib import Path
from typing import Any

import xarray

from formlets.core.attributes import get_dict_attribute
from formlets.core.dataset import read_columns
from formlets.core.docstrings import document_options
from formlets.core.options import SampleOptions
from formlets.core.paths import Location
from formlets.core.shapes import Shapes
from formlets.core.summary import Summary
from formlets.io.formats.writing import load_table_writer, write_results
from formlets.io.output import ShapeOutput
from formlets.model.fitted_model import (
    ModelLike,
    impute_data,
    iter_shape_blocks,
    load_model,
    project_data,
    sample_model_scores,
)
from formlets.model.reconstruction import get_score_names


@document_options
def project(
    model: ModelLike,
    data: Any,
    output: Location | None = None,
    *,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> xarray.Dataset:
    """Project shapes into a model's morphospace.

    Parameters
    ----------
    {model, data}
    output : path, optional
        A CSV, TSV, Parquet, Excel or AnnData table to write, with a row for each shape.
    {client, progress}
    {**AnchorOptions, ReadOptions, ComputeOptions}

    Returns
    -------
    xarray.Dataset
        Each shape's `scores`, `residual` and `log_likelihood`, as for `ShapeModel.project`.

    Examples
    --------
    >>> import formlets
    >>> model = formlets.model.fit(formlets.sample("animals"), modes=2)
    >>> formlets.model.project(model, formlets.sample("animals"), "scores.csv")["scores"].shape
    (99, 2)
    """
    if output is not None:
        load_table_writer(Path(output))
    dataset = load_model(model, output)
    result = project_data(dataset, data, options, client, progress, output)
    if output is not None:
        _write_scores(result, get_score_names(dataset), Path(output).expanduser())
    return result


def _write_scores(result: xarray.Dataset, column_names: list[str], path: Path) -> None:
    from formlets.io.tables.arrow_tables import build_result_table

    shapes = read_columns(result)
    columns = dict(zip(column_names, result["scores"].values.T, strict=True))
    columns |= {name: result[name].values for name in ("centroid_size", "residual", "log_likelihood")}
    columns |= {name: shapes.columns[name] for name in ("source", "id", "flags")}
    names = {"name": shapes.columns["name"]}
    write_results(lambda escape: [build_result_table(names, shapes.labels, columns, escape)], path)


@document_options
def reconstruct(
    model: ModelLike,
    data: Any,
    output: Location | None = None,
    *,
    image_size: int | None = None,
    overwrite: bool = False,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> Shapes | Summary:
    """Return a model's closest approximation of each shape, in the input's coordinates.

    Parameters
    ----------
    {model, data, output, OutputOptions, client, progress}
    {**AnchorOptions, ReadOptions, ComputeOptions}

    Returns
    -------
    Shapes or dict
        The shapes or, with `output`, their summary.

    Examples
    --------
    >>> import formlets
    >>> model = formlets.model.fit(formlets.sample("animals"), modes=10)
    >>> formlets.model.reconstruct(model, formlets.sample("animals"), "nearest.svg")["shapes"]
    99
    """
    workers = options.get("workers")
    destination = ShapeOutput(output, image_size, overwrite, progress, workers)
    dataset = load_model(model, output)
    projection = project_data(dataset, data, options, client, progress, output)
    left_out = Shapes.of([], get_dict_attribute(projection, "left_out"))
    blocks = itertools.chain([left_out], iter_shape_blocks(dataset, projection, workers))
    return destination.collect_or_write(blocks, projection.sizes["shape"])


@document_options
def impute(
    model: ModelLike,
    data: Any,
    output: Location | None = None,
    *,
    overwrite: bool = False,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> Shapes | Summary:
    """Impute missing landmarks with their expected positions under a landmark model.

    Parameters
    ----------
    {model, data, output, OutputOptions, client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    Shapes or dict
        The shapes or, with `output`, their summary.

    Examples
    --------
    >>> import formlets, numpy
    >>> boxes = [[(0, 0), (4, 0), (4, height), (0, height)] for height in (1, 2, 3, 4)]
    >>> model = formlets.model.fit(boxes, landmarks=True)
    >>> incomplete = [[(0, 0), (4, 0), (4, 2), (numpy.nan, numpy.nan)]]
    >>> formlets.model.impute(model, incomplete)[0].rings[0][3].round() + 0
    array([0., 2.])
    """
    destination = ShapeOutput(output, overwrite=overwrite, progress=progress)
    shapes = impute_data(load_model(model, output), data, options, client, progress, output)
    return destination.collect_or_write([shapes], len(shapes))


@document_options
def sample(
    model: ModelLike,
    n: int,
    output: Location | None = None,
    *,
    limit: float = SampleOptions.limit,
    seed: int | None = None,
    image_size: int | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    progress: bool = False,
) -> Shapes | Summary:
    """Sample random shapes from a model.

    Parameters
    ----------
    {model, output, SampleOptions, OutputOptions, threads, progress}

    Returns
    -------
    Shapes or dict
        The shapes or, with `output`, their summary.

    Examples
    --------
    >>> import formlets
    >>> model = formlets.model.fit(formlets.sample("animals"), modes=10)
    >>> len(formlets.model.sample(model, 4, seed=0))
    4
    """
    dataset = load_model(model, output)
    blocks = iter_shape_blocks(dataset, sample_model_scores(dataset, n, limit, seed), workers)
    return ShapeOutput(output, image_size, overwrite, progress, workers).collect_or_write(blocks, n)
