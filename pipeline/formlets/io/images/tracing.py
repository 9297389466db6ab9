"""Trace the objects of a segmented image, and remove specks and small objects."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from formlets.core.errors import BLANK_MESSAGE, FormatError
from formlets.core.options import ReadOptions
from formlets.core.shapes import IN_BINARY_MASK, Shape, Shapes, add_flags
from formlets.io.images.planes import ChunkedArray, check_pixel_count
from formlets.io.images.segmentation import BlankImageError, Segmentation, as_segmentation
from formlets.io.reading import small_objects
from formlets.kernels.geometry.contours import count_edges, trace_contours
from formlets.kernels.geometry.rings import Rings

MIN_AREA = 9
TILE_SIDE = 4096
SPECK_AREA_FRACTION = 0.02
"""A part or hole below the minimum area is removed only if it is also below this fraction of its shape."""
MAX_EDGES = 100_000_000
"""Maximum number of pixel edges on the contours of one image."""
_MARGIN_FRACTION = 0.015
"""The edge of a scanner's glass often lies within this fraction of the image side from the border."""


def trace_shapes(segments: Segmentation, options: ReadOptions, is_whole_image: bool = True) -> Shapes:
    """Return one shape per label, named by its value, or per object of a mask, numbered from the top."""
    labels = segments.labels
    is_mask = labels.dtype == bool
    if is_mask and options.fill_holes:
        labels = _fill_holes(labels)
    if labels.size > MAX_EDGES // 4 and count_edges(labels) > 2 * MAX_EDGES:
        raise FormatError(
            f"has over {MAX_EDGES:,} pixel edges on its outlines, which is the limit. Check it for noise."
        )
    rings, ids, areas = trace_contours(labels, segments.level_set)
    if not len(ids):
        raise BlankImageError(f"{BLANK_MESSAGE}.")
    if is_mask and np.count_nonzero(areas > 0) > 1:
        from scipy import ndimage

        ids = _find_vertex_labels(ndimage.label(labels, np.ones((3, 3)))[0], rings.xy[rings.offsets[:-1]])
    order = np.lexsort((-areas, ids))
    bounds = rings.compute_bounds()[order]
    ids = ids[order]
    areas = areas[order]
    is_main = np.append(True, ids[1:] != ids[:-1])
    shape_indices = np.cumsum(is_main) - 1

    # A contour cuts half a pixel off the corners of its object.
    is_small = np.abs(areas) + 0.5 < (MIN_AREA if options.min_area is None else options.min_area)
    is_speck = is_small & (np.abs(areas) < SPECK_AREA_FRACTION * areas[is_main][shape_indices])
    # Small holes are kept in a mask unless `min_area` is set. In a photograph they are specular highlights.
    is_speck &= (areas > 0) | (options.min_area is not None or segments.is_auto_thresholded)
    is_object = ~(is_small[is_main] & is_mask)
    left_out = Counter(specks=int((~is_object).sum() + (is_speck & is_object[shape_indices]).sum()))
    if segments.is_auto_thresholded:
        is_in_margin = is_object & _are_in_margin(bounds[is_main], labels.shape)
        left_out["strips along a picture's edge"] = int(is_in_margin.sum())
        is_object &= ~is_in_margin
    if is_mask and options.min_area is None:
        is_small_object = is_object & small_objects.find_small_objects(areas[is_main] * is_object)
        left_out[small_objects.LEFT_OUT_KEY] = int(is_small_object.sum())
        is_object &= ~is_small_object
    if not is_object.any():
        raise BlankImageError("has nothing but specks. To keep them, pass `min_area=0`.")

    is_selected = is_object[shape_indices] & ~is_speck
    main_rings = np.flatnonzero(is_main[is_selected])
    rings = rings.take(order[is_selected])
    numbers = np.arange(1, len(main_rings) + 1) if is_mask else ids[is_main]
    names = [*map(str, (numbers if segments.ids is None else segments.ids[numbers]).tolist())]
    is_cut = _are_cut(rings, main_rings, bounds[is_selected], labels.shape) & is_whole_image
    speck_ids = ids[is_speck & (areas > 0 if segments.is_auto_thresholded else True)]
    has_specks = np.isin(ids[is_selected][main_rings], speck_ids)
    hidden_labels: dict[str, np.ndarray] = {}
    if is_mask and options.min_area is None:
        hidden_labels |= small_objects.build_size_labels(areas[is_selected][main_rings], labels.size)
    if is_mask and options.keeps_images_whole:
        hidden_labels[IN_BINARY_MASK] = np.ones(len(main_rings))
    shapes = Shapes.build(
        _open_at_border(rings, labels.shape) if options.keeps_gaps and is_whole_image else rings,
        np.diff(main_rings, append=len(rings)),
        holes=areas[is_selected] < 0,
        labels=hidden_labels,
        name=names,
        id=names,
        flags=np.array(["", "cut", "specks", "cut,specks"], object)[is_cut + 2 * has_specks],
        y_down=True,
    )
    return replace(shapes, left_out=+left_out, has_stated_roles=True)


def trace_mask(name: str, mask: np.ndarray, corner: tuple[float, float], options: ReadOptions) -> Shape:
    """Trace all of `mask` as one shape. `corner` is the (x, y) of the corner of its first pixel."""
    if not mask.any():
        return Shape(name, [], message="has an empty mask.", y_down=True)
    shapes = trace_shapes(Segmentation(np.pad(mask.astype(np.uint8), 1)), options)
    translated_rings = Rings(shapes.rings.xy + np.subtract(corner, 1), shapes.rings.offsets)
    return replace(replace(shapes, rings=translated_rings)[0], name=name, id="")


def trace_in_tiles(array: ChunkedArray, index: tuple[int, ...], options: ReadOptions) -> Iterator[Shapes]:
    """Trace the plane `index` of a label image that does not fit in memory, such as a whole slide.

    Yield, per tile, the shapes whose bounding box starts in it, traced in a window that contains them.
    """
    boxes = _find_bounding_boxes(array, index)
    ids_by_tile = defaultdict(list)
    for identifier, (left, top, _, _) in boxes.items():
        ids_by_tile[top // TILE_SIDE, left // TILE_SIDE].append(identifier)
    for _, ids in sorted(ids_by_tile.items()):
        corners = np.array([boxes[identifier] for identifier in ids])
        left, top = corners[:, :2].min(axis=0).tolist()
        right, bottom = corners[:, 2:].max(axis=0).tolist()
        remedy = f"This is the bounding box of the labels from {min(ids)}."
        check_pixel_count(bottom - top, right - left, remedy)
        labels = array.read_window(index, slice(top, bottom), slice(left, right))
        selected_labels = labels * np.isin(labels, np.array(ids, labels.dtype))
        shapes = trace_shapes(as_segmentation(selected_labels), options, is_whole_image=False)
        rings = Rings(shapes.rings.xy + np.array([left, top]), shapes.rings.offsets)
        is_cut = _are_touching_border(rings.compute_bounds(), shapes.main_rings, array.shape).tolist()
        old_flags = shapes.columns["flags"]
        flags = [add_flags("cut" * cut, old) for cut, old in zip(is_cut, old_flags, strict=True)]
        rings = _open_at_border(rings, array.shape) if options.keeps_gaps else rings
        yield replace(shapes, rings=rings).with_columns(flags=flags)


def _find_bounding_boxes(array: ChunkedArray, index: tuple[int, ...]) -> dict[int, list[int]]:
    """Return the left, top, right and bottom of each label."""
    boxes: dict[int, list[int]] = {}
    for top, left in itertools.product(*(range(0, size, TILE_SIDE) for size in array.shape)):
        tile = array.read_window(index, slice(top, top + TILE_SIDE), slice(left, left + TILE_SIDE))
        segments = as_segmentation(tile)
        rings, labels, _ = trace_contours(segments.labels)
        ids = labels if segments.ids is None else segments.ids[labels]
        bounds = np.rint(rings.compute_bounds()).astype(int) + np.array([left, top, left, top])
        for identifier, box in zip(ids.tolist(), bounds.tolist(), strict=True):
            merged = boxes.setdefault(identifier, box)
            merged[:2] = map(min, merged[:2], box[:2], strict=True)
            merged[2:] = map(max, merged[2:], box[2:], strict=True)
    return boxes


def _fill_holes(mask: np.ndarray) -> np.ndarray:
    from scipy import ndimage

    backgrounds = ndimage.label(np.pad(~mask, 1, constant_values=True))[0]
    return backgrounds[1:-1, 1:-1] != backgrounds[0, 0]


def _find_vertex_labels(objects: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """Return the label of the object that each vertex belongs to.

    A contour vertex lies between the centres of an object pixel and a background pixel.
    """
    centres = np.clip(xy - 0.5, 0, np.subtract(objects.shape[::-1], 1)).T[::-1]
    one, other = (objects[tuple(side(centres).astype(int))] for side in (np.floor, np.ceil))
    return np.maximum(one, other).astype(np.int64)


def _are_in_margin(bounds: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    size = np.array(shape[::-1])
    is_outside = (bounds[:, 2:] < _MARGIN_FRACTION * size) | (bounds[:, :2] > (1 - _MARGIN_FRACTION) * size)
    return is_outside.any(axis=1)


def _are_touching_border(bounds: np.ndarray, main_rings: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a mask of the objects that touch the image border, given the `bounds` of their rings."""
    is_touching = ((bounds[:, :2] <= 0) | (bounds[:, 2:] >= shape[::-1])).any(axis=1)
    return np.logical_or.reduceat(is_touching, main_rings)


def _are_cut(rings: Rings, main_rings: np.ndarray, bounds: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    size = np.array(shape[::-1])
    is_cut = _are_touching_border(bounds, main_rings, shape)
    return is_cut & (len(main_rings) > 1 or not is_cut[0] or not is_tightly_cropped(rings.xy, size))


def is_tightly_cropped(xy: np.ndarray, size: np.ndarray) -> bool:
    """Return whether the only object touches all four sides, or spans the image with short contacts."""
    low = xy.min(axis=0)
    high = xy.max(axis=0)
    if (low <= 0.5).all() and (high >= size - 1).all():
        return True
    sides = (
        (xy[is_on, 1 - axis], size[1 - axis])
        for axis in (0, 1)
        for is_on in (xy[:, axis] <= 0, xy[:, axis] >= size[axis])
    )
    is_spanning = bool((high - low >= 0.9 * size).all())
    return is_spanning and all(np.ptp(on) < 0.3 * side for on, side in sides if len(on))


def _open_at_border(rings: Rings, shape: tuple[int, ...]) -> Rings:
    """Replace the vertices on the image border with inf, which marks a gap of unknown length."""
    hidden = ((rings.xy <= 0) | (rings.xy >= shape[::-1])).any(axis=1, keepdims=True)
    return Rings(np.where(hidden, np.inf, rings.xy), rings.offsets)
