"""The `formlets model` commands that apply a model's warps to landmarks and images."""

import hashlib
from typing import Any

import xarray

from formlets.alignment.correspondence import compute_correspondence
from formlets.alignment.population import open_population
from formlets.alignment.warping.landmark_transfer import transfer_landmarks
from formlets.alignment.warping.mean_warper import MeanWarper
from formlets.core import kinds, schema
from formlets.core.attributes import encode_attributes, get_dict_attribute
from formlets.core.docstrings import document_options
from formlets.core.options import TextureOptions
from formlets.core.paths import Location
from formlets.core.shapes import Shapes
from formlets.core.summary import Summary, warn_of_unusable
from formlets.io.output import ShapeOutput
from formlets.io.population import select_model_population
from formlets.io.stored_results import ResultOutput
from formlets.model.fitted_model import ModelLike, load_model
from formlets.model.reconstruction import get_model_template


@document_options
def landmark(
    model: ModelLike,
    data: Any,
    output: Location | None = None,
    *,
    examples: Any,
    overwrite: bool = False,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> Shapes | Summary:
    """Transfer landmarks from a few annotated specimens to all others.

    Landmarks on the outline are mapped by the correspondence, and the others by the warp from the mean.

    Parameters
    ----------
    model : ShapeModel or path
        A fitted model of outlines, or its store.
    {data, output, LandmarkOptions, OutputOptions, client, progress}
    {**AnchorOptions, ReadOptions, ComputeOptions}

    Returns
    -------
    Shapes or dict
        Each shape's landmarks, in its own coordinates; or, with `output`, their summary. Shapes with the
        label `marked` keep their original landmarks.

    Examples
    --------
    >>> import formlets, shapely
    >>> kites = {f"k{h}": shapely.Polygon([(0, 0), (2, 1), (0, h), (-3, 1)]) for h in (5, 6, 7)}
    >>> model = formlets.model.fit(kites)
    >>> found = formlets.model.landmark(model, kites, examples={"k5": [(0, 0), (2, 1), (0, 5)]})
    >>> found["k7"].rings[0][2].round() + 0
    array([0., 7.])
    """
    destination = ShapeOutput(output, overwrite=overwrite, progress=progress)
    template = get_model_template(load_model(model, output))
    with open_population(data, template.options, options, client, progress, output) as population:
        landmark_input = population.open_landmarks(examples)
        table = population.read(template)
        points = population.join_landmarks(table, landmark_input, "examples")
        shapes = transfer_landmarks(population.executor, table, template, points)
    shapes = shapes.with_left_out(get_dict_attribute(table, "left_out"))
    return destination.collect_or_write([shapes], len(shapes))


@document_options
def texture(
    model: ModelLike,
    data: Any,
    store: Location | None = None,
    *,
    images: Location,
    image_size: int = TextureOptions.image_size,
    keep_cut: bool = False,
    overwrite: bool = False,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> xarray.Dataset:
    """Warp each specimen's image into the mean shape.

    Parameters
    ----------
    model : ShapeModel or path
        A fitted model of outlines, or its store.
    {data}
    store : path or URL, optional
        A Zarr store to write.
    {TextureOptions, MatchOptions, OutputOptions, client, progress}
    {**AnchorOptions, ReadOptions, ComputeOptions}

    Returns
    -------
    xarray.Dataset
        Each shape's `texture` over `row`, `column` and `band`, and their `mean`. They are NaN where `inside`
        is false, and for a shape without a texture, whose `message` gives the reason.

    Examples
    --------
    >>> import formlets, pathlib, PIL.Image, shapely
    >>> kites = {f"k{h}": shapely.Polygon([(5, 0), (7, 1), (5, h), (2, 1)]) for h in (5, 6, 7)}
    >>> pathlib.Path("photos").mkdir()
    >>> for name, grey in zip(kites, (10, 20, 60)):
    ...     PIL.Image.new("L", (8, 8), grey).save(f"photos/{name}.png")
    >>> float(formlets.model.texture(formlets.model.fit(kites), kites, images="photos")["mean"].max())
    30.0
    """
    from formlets.alignment.warping.textures import warp_textures
    from formlets.io.image_lookup import ImageFileIndex

    image_size = TextureOptions(image_size=image_size).image_size
    destination = ResultOutput(store, overwrite)
    template = get_model_template(load_model(model, store))
    warper = MeanWarper(template)
    image_index = ImageFileIndex.from_directory(images)
    with open_population(data, template.options, options, client, progress, store) as population:
        executor = population.executor
        files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in image_index.files]
        contents = repr((population.fingerprint, template.reference.tolist(), files))
        header = schema.build_header(kinds.TEXTURES.name, hashlib.sha256(contents.encode()).hexdigest())
        header["settings"] = {"image_size": image_size, "keep_cut": keep_cut}
        destination.check_replaceable(header)
        table = select_model_population(population.read(template, kinds.TEXTURES.name), keep_cut)
        matched = compute_correspondence(table, template).drop_vars("geometry")
        [matched] = executor.compute("Matching", template.seconds_per_shape * table.sizes["shape"], matched)
        result = warp_textures(matched, warper, image_index, image_size, options.get("y_axis"), executor)
    header |= {name: get_dict_attribute(table, name) for name in ("labels", "left_out")}
    result.attrs = encode_attributes(header)
    destination.save(result)
    return warn_of_unusable(result)
