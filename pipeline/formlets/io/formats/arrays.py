"""Read shapes from arrays, the named arrays of NPZ and MATLAB files, and other Python objects."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import shapely

from formlets.core.errors import AmbiguousFormatError, FormatError, format_list
from formlets.core.labels import as_label_column, as_text
from formlets.core.options import ReadOptions
from formlets.core.shapes import OUTLINE, ROLES, Shape, Shapes
from formlets.io.formats.geometries import build_shape_from_geometry
from formlets.io.images.stacks import read_mask_array
from formlets.kernels.geometry.repair import are_valid_rings, drop_repeated_points
from formlets.kernels.geometry.rings import as_xy, strip_nan_padding

_NAME_KEYS = ("name", "names", "id", "ids")


def as_stack(array: np.ndarray, options: ReadOptions) -> np.ndarray:
    """View an array as (shapes, points, 2), or as (shapes, points) if it is complex."""
    layout = options.layout
    array = _drop_singleton_axes(array, layout)
    size = array.shape
    if array.dtype.kind not in "fiuc":
        raise FormatError(f'holds {array.dtype} values, not coordinates. For an image, pass `mask="binary"`.')
    if array.dtype.kind == "c" and array.ndim in (1, 2):
        return np.atleast_2d(array)
    if array.ndim == 2 and layout and layout.startswith(("xyxy", "xxyy")):
        array = array.T if _has_shapes_in_columns(array, layout) else array
        if array.shape[1] % 2:
            reason = f'`layout="{layout}"` needs an even count of numbers'
            raise FormatError(f"has the shape {size}, but {reason}.")
        if layout.startswith("xyxy"):
            return array.reshape(len(array), -1, 2)
        return array.reshape(len(array), 2, -1).swapaxes(1, 2)
    if array.ndim == 2 and 2 in size:
        return (array if size[1] == 2 else array.T)[None]
    if array.ndim == 3 and 2 in size[1:]:
        views = {"nk2": array, "k2n": array.transpose(2, 0, 1), "n2k": array.transpose(0, 2, 1)}
        compatible_layouts = [name for name, view in views.items() if view.shape[2] == 2]
        if layout in compatible_layouts:
            return views[layout]
        if layout:
            raise FormatError(f'has the shape {size}, which does not fit `layout="{layout}"`.')
        if compatible_layouts == ["nk2"]:
            return array
        if "nk2" not in compatible_layouts:
            n2k, k2n = views["n2k"], views["k2n"]
            is_n2k = size[0] < 3 or _compute_simple_fraction(n2k) > _compute_simple_fraction(k2n) + 0.5
            return n2k if is_n2k else k2n
        raise AmbiguousFormatError(
            f"has the shape {size}, which may be (shapes, points, 2) or (points, 2, shapes). "
            'Pass `layout="nk2"` or `layout="k2n"`.'
        )
    if array.ndim == 2:
        raise AmbiguousFormatError(
            f"has the shape {size}. If each row or column is a shape, "
            'pass `layout="xyxy"` or `layout="xxyy"`. '
            'If it is an image, pass `mask="binary"` or `mask="labels"`.'
        )
    raise FormatError(
        f"has the shape {size}; outlines need (shapes, points, 2) or (points, 2). "
        "For a stack of images, pass `mask`."
    )


def _drop_singleton_axes(array: np.ndarray, layout: str | None) -> np.ndarray:
    """Drop axes of length 1, as in OpenCV contours, down to the number of axes that `layout` requires."""
    min_ndim = 1 if array.dtype.kind == "c" else 3 if layout in ("nk2", "k2n", "n2k") else 2
    while array.ndim > min_ndim and 1 in array.shape:
        array = array.squeeze(array.shape.index(1))
    return array


def _has_shapes_in_columns(array: np.ndarray, layout: str) -> bool:
    """Return whether each column of the matrix, rather than each row, is a shape.

    The variance of one coordinate across shapes is lower than that of the coordinates within a shape.
    """
    if "-" in layout:
        return layout.endswith("columns")
    if array.shape[0] % 2 or array.shape[1] % 2 or 1 in array.shape:
        return bool(array.shape[1] % 2)
    column_variance, row_variance = (np.nanvar(array[:1000, :1000], axis=axis).mean() for axis in (0, 1))
    if max(column_variance, row_variance) < 1.5 * min(column_variance, row_variance):
        raise AmbiguousFormatError(
            "may have a shape in each row or column. "
            f'Pass `layout="{layout}-rows"` or `layout="{layout}-columns"`.'
        )
    return bool(row_variance < column_variance)


def _compute_simple_fraction(stack: np.ndarray) -> float:
    rings = strip_nan_padding(stack[:8])
    if not len(rings):
        return 0
    return float(are_valid_rings(drop_repeated_points(rings, np.ones(len(rings), bool))).mean())


def build_shapes_from_stack(stack: np.ndarray, options: ReadOptions, first_index: int = 0) -> Shapes:
    """Return one shape per row of `stack`, named by its row index plus `first_index`."""
    names = np.arange(first_index, first_index + len(stack)).astype(str)
    return Shapes.build(strip_nan_padding(stack, not options.keeps_gaps), name=names)


def read_objects(data: Any, options: ReadOptions) -> Shapes:
    """Return the shapes of an array, a Shapely geometry, a list or dict of either, or a DataFrame."""
    if hasattr(data, "iterrows"):
        return _read_data_frame(data, options)
    if hasattr(data, "to_frame") and hasattr(data, "crs"):
        return _read_data_frame(data.to_frame("geometry"), options)
    if options.mask and hasattr(data, "ndim") and data.dtype != object:
        return Shapes.concat(read_mask_array(data, options))
    if options.mask and isinstance(data, list | tuple):
        return Shapes.concat(read_mask_array(np.stack(data), options))
    if isinstance(data, shapely.Geometry | Shape):
        data = [data]
    if hasattr(data, "__array__") and np.asanyarray(data).dtype != object:
        return build_shapes_from_stack(as_stack(np.asanyarray(data), options), options)
    if not isinstance(data, Iterable):
        raise FormatError(f"is {data!r}, not a path, an array, a polygon or a list of them.")
    items = list(data.items() if isinstance(data, Mapping) else enumerate(data))
    if items and not isinstance(data, Mapping) and all(_is_point(item) for _, item in items):
        return read_objects(np.array([item for _, item in items]), options)
    shapes = Shapes.of(build_shape_from_object(str(name), item) for name, item in items)
    has_explicit_roles = all(isinstance(item, shapely.Geometry | Shape) for _, item in items)
    return shapes.with_stated_roles() if has_explicit_roles else shapes


def _read_data_frame(frame: Any, options: ReadOptions) -> Shapes:
    from formlets.io.formats import parquet

    column = getattr(frame, "active_geometry_name", None) or "geometry"
    if column not in frame.columns:
        return parquet.read_pandas(frame, options)
    if all(isinstance(item, shapely.Geometry) for item in frame[column].dropna()):
        return parquet.read_geometry_frame(frame, column, options)
    return Shapes.of(build_shape_from_object(str(name), item) for name, item in frame[column].items())


def _is_point(item: Any) -> bool:
    return isinstance(item, tuple | list | np.ndarray) and len(item) == 2 and all(map(np.isscalar, item))


def build_shape_from_object(name: str, item: Any) -> Shape:
    """Convert a geometry or a list of points to a shape. Any other object gives a failed shape."""
    if isinstance(item, Shape):
        return item
    if isinstance(item, shapely.Polygon | shapely.MultiPolygon):
        return Shape.of_polygons(name, shapely.get_parts(item))
    if isinstance(item, shapely.Geometry):
        return build_shape_from_geometry(name, item)
    try:
        points = np.asarray(item)
        points = as_xy(points) if points.dtype.kind == "c" else points.astype(float)
    except TypeError, ValueError:
        return Shape(name, [], message=f"is a {type(item).__name__}, not a polygon or a list of points.")
    points = _drop_singleton_axes(points, None)
    if points.size and (points.ndim != 2 or 2 not in points.shape):
        return Shape(name, [], message=f"has the shape {points.shape}; an outline needs (points, 2).")
    return Shape(name, [points.T if points.size and points.shape[1] != 2 else points.reshape(-1, 2)])


def read_named_arrays(arrays: Mapping[str, np.ndarray], options: ReadOptions) -> Iterator[Shapes]:
    """Yield the shapes of a single stack, or else one shape per point list, named after its array."""
    ndim = {key: np.squeeze(array).ndim for key, array in arrays.items()}
    kind = {key: array.dtype.kind for key, array in arrays.items()}
    numeric = [key for key in arrays if kind[key] in "fiuc" and ndim[key] >= 2 - (kind[key] == "c")]
    point_lists = [key for key in numeric if ndim[key] == 1 or (ndim[key] == 2 and 2 in arrays[key].shape)]
    if options.mask or not numeric:
        numeric += [key for key in arrays if kind[key] == "b" and ndim[key] >= 2]
    stacks = [key for key in numeric if key not in point_lists]
    if options.select is not None or (len(stacks) == 1 and (len(point_lists) <= 1 or ndim[stacks[0]] == 3)):
        array = arrays[options.select or stacks[0]]
        if options.mask:
            yield from read_mask_array(array, options)
            return
        stack = as_stack(array, options)
        yield from attach_columns(build_shapes_from_stack(stack, options).blocks(), len(stack), arrays)
    elif point_lists and not stacks:
        shapes = Shapes.of(build_shape_from_object(key, arrays[key]) for key in point_lists)
        yield from attach_columns([shapes], len(shapes), arrays)
    elif stacks:
        raise AmbiguousFormatError(
            f"has several arrays that may be shapes: {format_list(numeric)}. Choose one with `select`."
        )
    else:
        raise FormatError(f"has no array of points, only {format_list(list(arrays)) or 'nothing'}.")


def attach_columns(
    blocks: Iterable[Shapes], count: int, arrays: Mapping[str, np.ndarray]
) -> Iterator[Shapes]:
    """Attach the arrays of length `count` to `count` single-ring shapes, as names and labels.

    If the arrays `ring` and `hole` of a formlets export are present, group the rings into shapes.
    """
    vectors = {key: array.ravel() for key, array in arrays.items() if array.size == count in array.shape}
    columns = {key: vector for key, vector in vectors.items() if vector.dtype.kind != "c"}
    name_key = next((key for key in columns if key.lower() in _NAME_KEYS), None)
    names = None if name_key is None else as_text(columns.pop(name_key))
    structure = {}
    if "ring" in columns and "hole" in columns and columns["ring"][:1].astype(str).tolist() == ["0"]:
        structure = {key: columns.pop(key) for key in ("ring", "hole", "role", "y_down") if key in columns}
        if not set(structure.get("role", ())) <= set(ROLES.values()):
            raise FormatError(f"has a role other than {', '.join(ROLES.values())}.")
    labels = {key: as_label_column(values) for key, values in columns.items()}
    is_main = structure["ring"].astype(int) == 0 if structure else np.ones(count, bool)

    start = 0
    pending_rings = Shapes.of([])
    for block in blocks:
        block = Shapes.concat([pending_rings, block]) if len(pending_rings) else block
        # Defer a shape whose rings continue in the next block.
        stop = start + len(block)
        while start < stop < count and not is_main[stop]:
            stop -= 1
        pending_rings = block[stop - start :]
        ring_rows = slice(start, stop)
        main_rings = np.flatnonzero(is_main[ring_rows])
        shape_rows = start + main_rings
        yield Shapes.build(
            block.rings.slice_rings(0, stop - start),
            np.diff(main_rings, append=stop - start),
            holes=structure["hole"][ring_rows] if structure else False,
            roles=structure["role"][ring_rows] if "role" in structure else OUTLINE,
            labels={key: values[shape_rows] for key, values in labels.items()},
            name=block.columns["name"][main_rings] if names is None else names[shape_rows],
            y_down="y_down" in structure and structure["y_down"][shape_rows],
            message=block.columns["message"][main_rings],
        )
        start = stop
