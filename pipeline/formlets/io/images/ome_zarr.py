"""Read OME-Zarr 0.4 and 0.5 images, label images, wells and plates from a directory or URL.

Members are found through the metadata, so no directory listing is needed. Only the full resolution is read.
"""

import contextlib
import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import zarr
from zarr.core.sync import sync

from formlets.core.errors import AmbiguousFormatError, FormatError, format_list
from formlets.core.options import ReadOptions
from formlets.core.units import PixelSize, convert_length
from formlets.engine.executor import Executor
from formlets.io.images.planes import ChunkedArray, Pixels, Plane, format_plane_position, iter_positions

_MAX_CONCURRENT_REQUESTS = 16
_LEGACY_AXES = "tczyx"


class _Image(NamedTuple):
    """An image's Zarr group, its position in the plate, and its label images."""

    group: Any
    name: str
    labels: dict[str, Any]
    label_images: dict[str, Any]


class _Address(NamedTuple):
    path: str
    y_axis: int
    x_axis: int
    position: tuple[int, ...]


@contextlib.contextmanager
def open_file(location: str, options: ReadOptions) -> Iterator[OmeZarr]:
    yield OmeZarr(zarr.open_group(location, mode="r", use_consolidated=False), options)


def _get_ome_metadata(group: Any) -> Mapping[str, Any]:
    """Return the OME attributes of `group`, which version 0.5 nests under the key "ome"."""
    attributes = group.attrs.asdict()
    return attributes.get("ome", attributes)


def _require_member(group: Any, path: str) -> Any:
    if (member := group.get(path)) is None:
        raise FormatError(f"lacks {f'{group.path}/{path}'.lstrip('/')!r}, which its metadata lists.")
    return member


class OmeZarr:
    """The `ImageFile` for an image, a well or a plate."""

    def __init__(self, root: Any, options: ReadOptions) -> None:
        self._root = root
        self._options = options
        self._open_array: tuple[str, ChunkedArray] | None = None

    def list_planes(self) -> list[Plane]:
        """Return the planes of the selected label image per field, or of the images if none has labels."""
        executor = Executor.from_thread_count(_MAX_CONCURRENT_REQUESTS)
        containers = executor.map(self._list_images, *self._list_containers())
        images = [image for container in containers for image in container]
        names = dict.fromkeys(name for image in images for name in image.label_images)
        selected = self._select_label_image([*names])
        planes_by_image = executor.map(_list_image_planes, images, [selected] * len(images))
        return [plane for planes in planes_by_image for plane in planes]

    def _list_containers(self) -> tuple[list[str], list[dict[str, Any]]]:
        """Return the paths of the wells or images, and their labels."""
        metadata = _get_ome_metadata(self._root)
        if "plate" in metadata:
            paths = [well["path"] for well in metadata["plate"]["wells"]]
            return paths, [{"well": path.replace("/", "")} for path in paths]
        if "bioformats2raw.layout" not in metadata:
            return [""], [{}]
        paths = []
        while str(len(paths)) in self._root:
            paths.append(str(len(paths)))
        return paths, [{"series": int(path)} if len(paths) > 1 else {} for path in paths]

    def _list_images(self, path: str, labels: dict[str, Any]) -> list[_Image]:
        group = _require_member(self._root, path) if path else self._root
        if "well" not in (metadata := _get_ome_metadata(group)):
            return [self._describe_image(group, format_plane_position(labels), labels)]
        images = []
        for field in (entry["path"] for entry in metadata["well"]["images"]):
            name = f"{labels.get('well', '')}/{field}".lstrip("/")
            field_labels = labels | {"field": int(field) if field.isdecimal() else field}
            images.append(self._describe_image(_require_member(group, field), name, field_labels))
        return images

    def _describe_image(self, group: Any, name: str, labels: dict[str, Any]) -> _Image:
        labels_group = group if "labels" in _get_ome_metadata(group) else group.get("labels")
        names = _get_ome_metadata(labels_group).get("labels", []) if labels_group is not None else []
        return _Image(group, name, labels, dict.fromkeys(names, labels_group))

    def _select_label_image(self, names: list[str]) -> str | None:
        requested = self._options.select
        if requested is not None and requested not in names:
            available = f", only {format_list(names)}" if names else ""
            raise FormatError(f"has no label image {requested!r}{available}.")
        if requested is None and len(names) > 1:
            listed = format_list(names)
            raise AmbiguousFormatError(f"has several label images: {listed}. Choose one with `select`.")
        return requested or next(iter(names), None)

    def get_array(self, plane: Plane) -> tuple[ChunkedArray, tuple[int, ...]]:
        path, y_axis, x_axis, index = plane.address
        if self._open_array is None or self._open_array[0] != path:
            self._open_array = path, ChunkedArray(self._root[path], y_axis, x_axis)
        return self._open_array[1], index

    def compute_digest(self, planes: list[Plane]) -> str:
        """Return the SHA-256 of `planes` and their stored chunks, without decoding the chunks."""
        digest = hashlib.sha256(repr(planes).encode())
        for path in dict.fromkeys(plane.address.path for plane in planes if plane.address):
            array = self._root[path]
            chunk_shape = array.shards or array.chunks
            counts = (-(-size // chunk) for size, chunk in zip(array.shape, chunk_shape, strict=True))
            for index in itertools.product(*map(range, counts)):
                chunk = sync((array.store_path / array.metadata.encode_chunk_key(index)).get())
                digest.update(b"-" if chunk is None else chunk.to_bytes())
        return digest.hexdigest()

    def load(self, plane: Plane) -> Pixels:
        if plane.address is None:
            return Pixels(np.zeros((1, 1), np.uint8))
        array, index = self.get_array(plane)
        return Pixels(array.read_plane(index))


def _list_image_planes(image: _Image, label_image_name: str | None) -> list[Plane]:
    group = image.group
    if label_image_name is not None:
        if label_image_name not in image.label_images:
            # A field that was not segmented is counted as blank.
            return [Plane(None, 1, image.name, content="stated labels")]
        group = _require_member(image.label_images[label_image_name], label_image_name)
    grid = _Grid(group)
    size, origin = grid.compute_calibration()
    has_parent = label_image_name is not None and "multiscales" in _get_ome_metadata(image.group)
    if has_parent and not (size and size.unit):
        # A label image often has no units and inherits those of its parent image.
        parent = _Grid(image.group)
        parent_size, parent_origin = parent.compute_calibration()
        if parent_size and parent_size.unit:
            y_scale, x_scale = np.divide(parent.plane_shape, grid.plane_shape).tolist()
            size = PixelSize(parent_size.width * x_scale, parent_size.height * y_scale, parent_size.unit)
            origin = parent_origin

    is_labels = label_image_name is not None or "image-label" in _get_ome_metadata(group)
    template = Plane(None, math.prod(grid.plane_shape), "", (), size, origin, "stated labels" * is_labels)
    axes = [axis for axis in range(grid.array.ndim) if axis not in (grid.y_axis, grid.x_axis)]
    positions = iter_positions([grid.names[i] for i in axes], [grid.array.shape[i] for i in axes])
    return [
        replace(
            template,
            address=_Address(grid.array.path, grid.y_axis, grid.x_axis, index),
            name="/".join(filter(None, [image.name, format_plane_position(position)])),
            labels=(*image.labels.items(), *position.items()),
        )
        for index, position in positions
    ]


class _Grid:
    """The full-resolution level of a group's `multiscales`."""

    def __init__(self, group: Any) -> None:
        if not (multiscales := _get_ome_metadata(group).get("multiscales")):
            raise FormatError(f"has no image at {group.path or '/'!r}.")
        if "coordinateSystems" in multiscales[0]:
            raise FormatError("is OME-Zarr of a version after 0.5, which cannot be read.")
        dataset = multiscales[0]["datasets"][0]
        self.array = _require_member(group, dataset["path"])
        axes = multiscales[0].get("axes", _LEGACY_AXES)
        self._axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in axes]
        self._transformations = [
            *dataset.get("coordinateTransformations", ()),
            *multiscales[0].get("coordinateTransformations", ()),
        ]
        by_type = {"time": "t", "channel": "channel"}
        self.names = [by_type.get(axis.get("type", ""), axis["name"].lower()) for axis in self._axes]
        if len(self.names) != self.array.ndim:
            raise FormatError(f"names {len(self.names)} axes for an array that has {self.array.ndim}.")
        has_names = {"x", "y"} <= {*self.names}
        self.y_axis = self.names.index("y") if has_names else self.array.ndim - 2
        self.x_axis = self.names.index("x") if has_names else self.array.ndim - 1
        self.plane_shape = self.array.shape[self.y_axis], self.array.shape[self.x_axis]

    def compute_calibration(self) -> tuple[PixelSize | None, tuple[float, float]]:
        """Return the pixel size and the origin. The origin is (0, 0) unless the size has a unit."""
        xy = [self.x_axis, self.y_axis]
        scale = np.ones(2)
        offset = np.zeros(2)
        for transformation in self._transformations:
            if transformation["type"] == "scale":
                scale *= np.take(transformation["scale"], xy)
                offset *= np.take(transformation["scale"], xy)
            elif transformation["type"] == "translation":
                offset += np.take(transformation["translation"], xy)
        x_unit, y_unit = (self._axes[axis].get("unit") or "" for axis in xy)
        height = convert_length(float(scale[1]), y_unit, x_unit)
        size = PixelSize.from_metadata(float(scale[0]), height, x_unit)
        origin = float(offset[0]), convert_length(float(offset[1]), y_unit, x_unit)
        return size, origin if size and size.unit else (0, 0)
