"""The `formlets model locate` command, which fits a shape model to images."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray

from formlets.core.docstrings import document_options
from formlets.core.errors import FormatError, FormletsError, OptionError
from formlets.core.options import ComputeOptions, LocateOptions
from formlets.core.paths import Location
from formlets.core.shapes import Shape, Shapes, add_guessed_label
from formlets.core.summary import Summary
from formlets.engine.blas_threads import with_single_threaded_blas
from formlets.engine.executor import Executor
from formlets.io.image_lookup import NO_IMAGE, register_to_shape
from formlets.io.output import ShapeOutput
from formlets.io.read import label_input_errors, read_outlines
from formlets.kernels.geometry.rings import as_xy, make_subsample_slice
from formlets.model.fitted_model import ModelLike, load_model, project_data
from formlets.model.locating.appearance import TrainingExample, learn_appearance
from formlets.model.locating.image_pyramid import ImagePyramid
from formlets.model.locating.image_sources import ImageCollection, ImageSource
from formlets.model.locating.locator import Locator, make_failed_shape
from formlets.model.reconstruction import get_model_template, get_score_names

_MAX_EXAMPLES = 200
_MAX_OUTSIDE_FRACTION = 0.5
"""The maximum fraction of an example's points that may lie outside its image."""


@document_options
@with_single_threaded_blas
def locate(
    model: ModelLike,
    pictures: Any,
    output: Location | None = None,
    *,
    start: Any = None,
    box: str | Sequence[float] | None = None,
    examples: Any = None,
    images: Any = None,
    min_size: float | None = None,
    max_size: float | None = None,
    orientation: str | None = None,
    reflect: bool = False,
    limit: float = LocateOptions.limit,
    image_size: int | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    progress: bool = False,
) -> Shapes | Summary:
    """Locate a model's shape in images, as an active shape model does.

    Parameters
    ----------
    {model}
    pictures : path, array, or a list or dict of them
        Grey or colour images, probability maps or damaged masks: files, directories, globs, or arrays of
        (rows, columns) or (rows, columns, bands). Each plane of a stack is one image, with all its channels.
    {output, LocateOptions, OutputOptions, threads, progress}

    Returns
    -------
    Shapes or dict
        The shapes or, with `output`, their summary. Their labels are the scores PC1, PC2 and so on; `fit`,
        from 0 to 1; and `evidence`, the fraction of the outline that is visible in the image. The mask
        `guessed` and the label of that name mark the remaining points.

    Examples
    --------
    >>> import formlets, numpy, shapely
    >>> kites = [shapely.Polygon([(0, 0), (2, 1), (0, h), (-3, 1)]) for h in (5, 6, 7)]
    >>> y, x = numpy.indices((90, 90)) / 10
    >>> picture = shapely.contains_xy(kites[1], x - 5, 8 - y) + numpy.random.default_rng(0).random(x.shape)
    >>> [found] = formlets.model.locate(formlets.model.fit(kites), picture).polygons()
    >>> round(found.area, -2)
    1500.0
    """
    options = LocateOptions(min_size, max_size, orientation, reflect, limit)
    if start is not None and box is not None:
        raise OptionError("Pass `start` or `box`, not both.")
    if (start is not None or box is not None) and (min_size or max_size):
        raise OptionError("`start` and `box` set the size, so they conflict with `min_size` and `max_size`.")
    if (examples is None) != (images is None):
        raise OptionError("`examples` (the outlines) and `images` (their images) must be passed together.")
    destination = ShapeOutput(output, image_size, overwrite, progress, workers)
    locator = Locator(load_model(model, output), options)
    tasks = _group_starts_by_image(ImageCollection(pictures, output), start, box, output)
    if examples is not None:
        with label_input_errors("examples"):
            outlines = read_outlines(examples, {}, output)
        training = _iter_training_examples(locator, outlines, ImageCollection(images, output))
        locator = replace(locator, appearance=learn_appearance(training, locator.shape.has_fixed_points))

    search_image = functools.partial(_search_image, locator)
    blocks = Executor(ComputeOptions(workers)).map(search_image, tasks, tasks.values())
    count = sum(max(len(starts), 1) for starts in tasks.values())
    return destination.collect_or_write(blocks, count, "Locating")


def _group_starts_by_image(
    images: ImageCollection, start: Any, box: str | Sequence[float] | None, output: Location | None
) -> dict[ImageSource, Sequence[Shape | None]]:
    """Return the initial shapes for each image. A None entry means a search of the whole image."""
    if start is None:
        shared_start = None if box is None else Shape("", [_parse_box_corners(box)], y_down=True)
        return {source: [shared_start] for source in images.sources}
    starts: dict[ImageSource, list[Shape | None]] = {source: [] for source in images.sources}
    with label_input_errors("start"):
        outlines = read_outlines(start, {}, output)
    for shape in outlines:
        # Initial shapes for images that are not being searched are ignored.
        if source := images.find(shape):
            starts[source].append(shape)
    if not any(starts.values()):
        raise FormletsError("No shape in `start` matches the name of an image.")
    return dict(starts)


def _parse_box_corners(box: str | Sequence[float]) -> np.ndarray:
    try:
        left, top, right, bottom = map(float, box.split(",") if isinstance(box, str) else box)
    except TypeError, ValueError:
        left = top = right = bottom = np.nan
    if not (0 < right - left < np.inf and 0 < bottom - top < np.inf):
        raise OptionError(f"`box` must be left, top, right and bottom, such as 10,20,110,90, not {box!r}.")
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)])


def _iter_training_examples(
    locator: Locator, outlines: Shapes, images: ImageCollection
) -> Iterator[TrainingExample]:
    outlines = outlines[make_subsample_slice(len(outlines), _MAX_EXAMPLES)]
    matched = get_model_template(locator.model).match(outlines)
    for shape, z, is_mirrored in zip(outlines, matched.points, matched.mirrored.tolist(), strict=True):
        if not (source := images.find(shape)):
            raise FormletsError(f"The example {shape.name!r} {NO_IMAGE}")
        try:
            image = register_to_shape(source.load(), shape, None)
        except FormatError as error:
            raise FormletsError(f"The example {shape.name!r}, in {source.path}, {error.message}") from None
        xy = image.to_pixels(as_xy(z.conj() if shape.y_down != is_mirrored else z))
        height, width = image.pixels.shape[:2]
        if ((xy < 0) | (xy > (width, height))).any(axis=1).mean() > _MAX_OUTSIDE_FRACTION:
            raise FormletsError(
                f"The example {shape.name!r} does not lie within its image, which has {width} × {height} "
                "pixels. `examples` must be in the coordinates of their `images`."
            )
        # An outline read with y pointing up is mirrored relative to its image.
        is_flipped = not shape.y_down and image.scales[1] > 0
        yield locator.build_example(ImagePyramid(image.pixels), xy @ [1, 1j], is_mirrored != is_flipped)


def _search_image(locator: Locator, source: ImageSource, starts: Sequence[Shape | None]) -> Shapes:
    try:
        if not starts:
            raise FormatError("has no shape with a matching name in `start`.")
        pixels = source.load()
        image = ImagePyramid(pixels)
    except FormatError as error:
        located_shapes = [make_failed_shape(error.message)]
    else:
        located_shapes = [_search_from(start, locator, image, pixels) for start in starts]
    shapes = source.attach_metadata(Shapes.of(located_shapes))
    return add_guessed_label(_with_projected_scores(locator.model, shapes))


def _search_from(start: Shape | None, locator: Locator, image: ImagePyramid, pixels: np.ndarray) -> Shape:
    """Return the best fit in the whole image or, with `start`, the fit from it, with its id and labels."""
    if start is None:
        return locator.locate(image, None)
    try:
        shape = locator.locate(image, register_to_shape(pixels, start, None).to_pixels(start.rings[0]))
    except FormatError as error:
        shape = make_failed_shape(error.message)
    return replace(shape, id=start.id, labels={**start.labels, **shape.labels})


def _with_projected_scores(model: xarray.Dataset, shapes: Shapes) -> Shapes:
    """Recompute the scores by projection if the model retains size or pose, which its scores then include."""
    if get_model_template(model).options.align == "similarity" or not shapes.usable.any():
        return shapes
    projection = project_data(model, shapes[shapes.usable], {"workers": 1}, None, False, keep_repeats=True)
    scores = np.full((len(shapes), model.sizes["mode"]), np.nan)
    scores[shapes.usable] = projection["scores"].values
    return shapes.with_labels(dict(zip(get_score_names(model), scores.T, strict=True)))
