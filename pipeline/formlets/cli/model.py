"""The commands that align shapes, and fit and apply shape models."""

from typing import Any

import click

import formlets
from formlets.cli.commands import command
from formlets.cli.options import (
    INPUTS,
    JSON,
    MODEL,
    OVERWRITE,
    SHAPE_OUTPUT,
    SHAPES_FILE,
    TABLE_FILE,
    THREADS,
    add_options,
    add_output,
)
from formlets.cli.output import finish_command
from formlets.core.options import (
    AnchorOptions,
    ComputeOptions,
    FitOptions,
    LandmarkOptions,
    LocateOptions,
    MatchOptions,
    ModelOptions,
    ReadOptions,
    SampleOptions,
    TextureOptions,
)


@command.command("align")
@INPUTS
@SHAPES_FILE
@add_options(MatchOptions, AnchorOptions, ModelOptions.pick("tangent"))
@add_options(SHAPE_OUTPUT, ReadOptions, ComputeOptions)
@JSON
def run_align(inputs: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Match points, and superimpose shapes (Procrustes)."""
    return finish_command(formlets.align(inputs, output, progress=True, **kwargs), output)


@command.group()
def model() -> None:
    """Fit PCA shape models, use them, and compare groups."""


@model.command("fit")
@INPUTS
@add_output("MODEL.zarr", "Store to write.")
@add_options(FitOptions, ModelOptions, AnchorOptions, OVERWRITE)
@add_options(ReadOptions.pick(exclude="kind"), ComputeOptions)
@JSON
def run_fit(inputs: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Align shapes, and find their modes of variation."""
    from formlets.model.fitted_model import fit_dataset

    return finish_command(fit_dataset(inputs, output, progress=True, **kwargs), output)


@model.command("project")
@MODEL
@INPUTS
@TABLE_FILE
@add_options(AnchorOptions, ReadOptions, ComputeOptions)
def run_project(path: str, inputs: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Write shapes' scores and log-likelihoods."""
    return finish_command(formlets.model.project(path, inputs, output, progress=True, **kwargs), output)


@model.command("reconstruct")
@MODEL
@INPUTS
@SHAPES_FILE
@add_options(AnchorOptions, SHAPE_OUTPUT, ReadOptions, ComputeOptions)
@JSON
def run_reconstruct(path: str, inputs: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Write the model's nearest shapes, in the input's coordinates."""
    return finish_command(formlets.model.reconstruct(path, inputs, output, progress=True, **kwargs), output)


@model.command("impute")
@MODEL
@INPUTS
@SHAPES_FILE
@add_options(OVERWRITE, ReadOptions, ComputeOptions)
@JSON
def run_impute(path: str, inputs: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Impute missing landmarks with their expected positions."""
    return finish_command(formlets.model.impute(path, inputs, output, progress=True, **kwargs), output)


@model.command("landmark")
@MODEL
@INPUTS
@SHAPES_FILE
@add_options(LandmarkOptions, AnchorOptions, OVERWRITE, ReadOptions, ComputeOptions)
@JSON
def run_landmark(path: str, inputs: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Transfer landmarks from annotated specimens to all others."""
    return finish_command(formlets.model.landmark(path, inputs, output, progress=True, **kwargs), output)


@model.command("texture")
@MODEL
@INPUTS
@add_output("OUT.zarr", "Store to write.")
@add_options(TextureOptions, MatchOptions.pick("keep_cut"), AnchorOptions, OVERWRITE)
@add_options(ReadOptions, ComputeOptions)
@JSON
def run_texture(path: str, inputs: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Warp each specimen's image into the mean shape."""
    return finish_command(formlets.model.texture(path, inputs, output, progress=True, **kwargs), output)


@model.command("locate")
@MODEL
@click.argument("images_to_search", nargs=-1, required=True, metavar="IMAGE...")
@SHAPES_FILE
@add_options(LocateOptions, SHAPE_OUTPUT, THREADS)
@JSON
def run_locate(path: str, images_to_search: tuple[str, ...], output: str, **kwargs: Any) -> int:
    """Locate the model's shape in images, probability maps or damaged masks."""
    return finish_command(
        formlets.model.locate(path, images_to_search, output, progress=True, **kwargs), output
    )


@model.command("sample")
@MODEL
@SHAPES_FILE
@add_options(SampleOptions, SHAPE_OUTPUT, THREADS)
@JSON
def run_sample(path: str, n: int, output: str, **kwargs: Any) -> int:
    """Write random shapes from a model."""
    return finish_command(formlets.model.sample(path, n, output, progress=True, **kwargs), output)
