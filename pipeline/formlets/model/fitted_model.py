"""Fit, load and apply a shape model, which is an xarray dataset with the same layout as its store.

`formlets.model` and the estimators share these functions. They do not import scikit-learn.
"""

import functools
from collections.abc import Iterator
from dataclasses import astuple, fields
from typing import Any, Protocol

import numpy as np
import xarray

from formlets.alignment.population import open_population, warn_of_mirror_images, warn_of_unused
from formlets.core import kinds
from formlets.core.attributes import encode_attributes
from formlets.core.dataset import iter_row_blocks
from formlets.core.errors import FormletsError
from formlets.core.option_types import split_options
from formlets.core.options import (
    AnchorOptions,
    ComputeOptions,
    FitOptions,
    ModelOptions,
    ReadOptions,
    SampleOptions,
)
from formlets.core.paths import Location
from formlets.core.shapes import Shapes
from formlets.core.summary import warn_of_unusable
from formlets.engine.executor import Executor
from formlets.io.read import open_input
from formlets.io.reading.staging import stream_input
from formlets.io.stored_results import ResultOutput, load_result
from formlets.model import fitting, reconstruction

_BLOCK_ROWS = 256


class FittedEstimator(Protocol):
    dataset_: xarray.Dataset


type ModelLike = FittedEstimator | xarray.Dataset | Location
"""A fitted model, its dataset, or the path of its store."""


def load_model(model: ModelLike, *outputs: Location | None) -> xarray.Dataset:
    """Return the dataset of `model`. Raise if one of `outputs` would overwrite its store or its inputs."""
    return load_result(model, kinds.MODEL, *outputs)


def fit_dataset(
    data: Any,
    store: Location | None,
    kind: str | None = None,
    read_as: str | None = None,
    overwrite: bool = False,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> xarray.Dataset:
    """Fit a model as `formlets.model.fit` does, and return its dataset instead of an estimator.

    The CLI calls this, because importing scikit-learn takes longer than a small fit.
    """
    FitOptions(kind, read_as)
    names = [option.name for option in fields(ModelOptions) if option.name in options]
    model_options = ModelOptions(**{name: options.pop(name) for name in names})
    split_options(options, AnchorOptions, ReadOptions, ComputeOptions, explicit=ModelOptions)
    options["kind"] = read_as
    try:
        return fit_model(data, kind, model_options, options, client, progress, store, overwrite)
    except FormletsError as error:
        error.args = (error.message.replace('`kind="', '`read_as="'),)
        raise


def fit_model(
    data: Any,
    model_kind: str | None,
    model_options: ModelOptions,
    options: dict[str, Any],
    client: Any,
    progress: bool,
    store: Location | None = None,
    overwrite: bool = False,
    keep_repeats: bool = False,
) -> xarray.Dataset:
    """Fit a model and return its dataset. Save it if `store` is given.

    A conflicting store at that path raises an error before fitting starts.
    """
    destination = ResultOutput(store, overwrite)
    with open_population(data, model_options, options, client, progress, store, keep_repeats) as population:
        if destination.path:
            header = fitting.build_header(population.fingerprint, model_kind, population.model_options)
            # `landmarks`, and the default model kind that depends on it, may be unknown until after reading.
            for name in ("landmarks", "model")[: 1 if model_kind else 2]:
                del header["settings"][name]
            destination.check_replaceable(header)
        dataset = fitting.fit_pca_model(population, model_kind)
    if inputs := population.source.other_inputs:
        dataset.attrs |= encode_attributes({"inputs": inputs})
    destination.save(dataset)
    return warn_of_mirror_images(warn_of_unused(dataset))


def project_data(
    model: xarray.Dataset,
    data: Any,
    options: dict[str, Any],
    client: Any,
    progress: bool,
    output: Location | None = None,
    keep_repeats: bool = False,
) -> xarray.Dataset:
    """Read `data` and project it. With `keep_repeats`, a file that is listed twice yields its rows twice."""
    template = reconstruction.get_model_template(model)
    with open_population(
        data, template.options, options, client, progress, output, keep_repeats
    ) as population:
        result = fitting.project_shapes(population.executor, model, population.read(template))
    return warn_of_unusable(result)


def impute_data(
    model: xarray.Dataset,
    data: Any,
    options: dict[str, Any],
    client: Any,
    progress: bool,
    output: Location | None = None,
) -> Shapes:
    """Read `data` as landmarks, and return them with the missing ones imputed."""
    with open_input(data, options, client, progress, output, landmarks=True) as (executor, source):
        shapes = Shapes.concat(stream_input(executor, source))
    return reconstruction.impute_landmarks(model, shapes)


def sample_model_scores(model: xarray.Dataset, n: int, limit: float, seed: int | None) -> np.ndarray:
    """Validate the arguments, and return `n` rows of random scores within ± `limit` standard deviations."""
    n, limit, seed = astuple(SampleOptions(n, limit, seed))
    return reconstruction.sample_scores(model["variance"].values, n, limit, np.random.default_rng(seed))


def iter_shape_blocks(model: xarray.Dataset, scores: Any, workers: int | None) -> Iterator[Shapes]:
    """Yield the shapes that `scores` describe, in blocks."""
    blocks = iter_row_blocks(reconstruction.as_scores(scores, model), _BLOCK_ROWS)
    space, modes = reconstruction.get_space(model), reconstruction.get_modes(model)
    reconstruct = functools.partial(
        reconstruction.reconstruct_shapes, space, modes, model["reference"].values
    )
    return Executor(ComputeOptions(workers)).map(reconstruct, blocks)
