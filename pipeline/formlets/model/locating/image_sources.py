"""Images in which to locate a model: image files, planes of stacks, or arrays."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from formlets.core.calibration import calibrate_shapes
from formlets.core.errors import FormatError, FormletsError, OptionError, prefix_format_errors
from formlets.core.options import ReadOptions
from formlets.core.paths import strip_suffix
from formlets.core.shapes import Shape, Shapes, make_column
from formlets.io.image_lookup import (
    NO_IMAGE,
    ImageFileIndex,
    get_plane_position,
    load_bands,
    make_plane_key,
    make_position_key,
)
from formlets.io.images.planes import Plane, check_pixel_count, format_plane_position
from formlets.io.output_checks import check_output_against_paths
from formlets.io.reading.discovery import Source, find_sources
from formlets.io.reading.input import as_paths
from formlets.storage.path import StorePath

_MAX_BANDS = 64


@dataclass(frozen=True, eq=False)
class ImageSource:
    """One image with all its channels: an array, or a file and the image's first `plane` in it."""

    name: str
    path: Path
    array: np.ndarray | None = None
    plane: Plane | None = None

    @property
    def position(self) -> dict[str, Any]:
        """The labels that give the image's position in its stack."""
        return get_plane_position(self.plane) if self.plane else {}

    @property
    def key(self) -> tuple[tuple[str, str], ...]:
        return make_position_key(self.position)

    def load(self) -> np.ndarray:
        """Return the pixels with shape (rows, columns, bands), or raise `FormatError`."""
        return load_bands(self.path, self.key) if self.array is None else self.array

    def attach_metadata(self, shapes: Shapes) -> Shapes:
        """Apply this image's name, source, labels and calibration to shapes located in it."""
        ids = [identifier or str(row + 1) for row, identifier in enumerate(shapes.columns["id"])]
        names = [f"{self.name}/{identifier}" for identifier in ids] if len(shapes) > 1 else [self.name]
        source = str(self.path) if self.array is None else ""
        labels = {
            label: np.array([value] * len(shapes), type(value) if isinstance(value, int) else object)
            for label, value in self.position.items()
        }
        shapes = shapes.with_columns(name=names, id=ids, source=source).with_labels(labels)
        directory = self.name.removesuffix("/" + format_plane_position(self.position)).rpartition("/")[0]
        if directory and self.array is None:
            shapes = shapes.with_labels({"folder": make_column(directory, len(shapes))})
        return calibrate_shapes(shapes, self.plane.pixel_size, self.plane.origin) if self.plane else shapes


class ImageCollection:
    """The images that `data` expands to. Construction raises if `output` would overwrite one of them."""

    def __init__(self, data: Any, output: str | os.PathLike[str] | None) -> None:
        if paths := as_paths(data):
            files = [source for source in find_sources(paths).sources if source.is_image]
            if not files:
                raise FormletsError(f"{paths[0]} is not an image, and contains no images.")
            if output is not None:
                check_output_against_paths(StorePath.from_location(output), [source.path for source in files])
            self.sources = [image for source in files for image in _list_images(source)]
        else:
            arrays = data if isinstance(data, list | tuple) else [data]
            items = data.items() if isinstance(data, Mapping) else enumerate(arrays)
            self.sources = [_wrap_array(str(name), array) for name, array in items]
        self._by_path: dict[Path, list[ImageSource]] = {}
        for source in self.sources:
            self._by_path.setdefault(source.path, []).append(source)
        self._index = ImageFileIndex([*self._by_path])

    def find(self, shape: Shape) -> ImageSource | None:
        """Return the image that matches the shape's name, or None. A single file is the default match."""
        try:
            path = self._index.find(shape)
        except FormatError as error:
            if error.message != NO_IMAGE:
                raise FormletsError(f"{shape.name!r} {error.message}") from None
            if len(self._by_path) > 1:
                return None
            [path] = self._by_path
        key = set(make_plane_key(shape))
        return next((source for source in self._by_path[path] if key.issuperset(source.key)), None)


def _list_images(source: Source) -> list[ImageSource]:
    if source.path.local is None:
        raise FormletsError(f"{source.path} is not a local file. Copy it to a local disk first.")
    stem = strip_suffix(source.relative_path)
    try:
        with source.open_image(ReadOptions()) as file:
            planes = file.list_planes()
    except FormatError:
        # Loading raises the same error later, and it is then recorded as this image's message.
        return [ImageSource(stem, Path(source.location))]
    images: dict[str, ImageSource] = {}
    for plane in planes:
        position = format_plane_position(get_plane_position(plane))
        name = f"{stem}/{position}".rstrip("/")
        images.setdefault(position, ImageSource(name, Path(source.location), plane=plane))
    return list(images.values())


def _wrap_array(name: str, data: Any) -> ImageSource:
    array = np.asarray(data)
    is_image = array.dtype.kind in "biuf" and array.ndim in (2, 3) and array.size
    if not is_image or np.atleast_3d(array).shape[2] > _MAX_BANDS:
        raise OptionError(
            f"The image {name!r} must be a numeric array of shape (rows, columns) or (rows, columns, bands) "
            f"with up to {_MAX_BANDS} bands, not {array.dtype} of {array.shape}. "
            "Pass several images as a list."
        )
    with prefix_format_errors(f"The image {name!r}"):
        check_pixel_count(*array.shape[:2])
    return ImageSource(name, Path(name), np.atleast_3d(array))
