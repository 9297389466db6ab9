"""Remove relatively small objects (the manual's "dust") from masks and images, but not from label images."""

import numpy as np

from formlets.core.shapes import Shapes, drop_rows

LEFT_OUT_KEY = "specks of dust"
MAX_AREA_RATIO = 0.02
"""An object is small if its area is below this fraction of a typical object's area."""
_MAX_TOTAL_AREA_FRACTION = 0.1
"""If small objects total more than this fraction of an image's object area, they are kept as specimens."""
# Internal labels that pass sizes from the readers to `SmallObjectFilter`. The NUL prevents name collisions.
_AREA = "\0area"
_IMAGE_FRACTION = "\0share of the image"
_IS_LARGEST = "\0largest of the image"


def find_small_objects(areas: np.ndarray) -> np.ndarray:
    """Return a mask of one image's small objects, relative to the area-weighted median of `areas`."""
    ordered = np.sort(areas)
    median_area = ordered[np.searchsorted(np.cumsum(ordered), ordered.sum() / 2)]
    is_small = areas < MAX_AREA_RATIO * median_area
    return is_small & (areas[is_small].sum() < _MAX_TOTAL_AREA_FRACTION * areas.sum())


def build_size_labels(areas: np.ndarray, image_area: int) -> dict[str, np.ndarray]:
    """Return the labels with which `SmallObjectFilter` compares objects across images."""
    is_largest = np.arange(len(areas)) == areas.argmax()
    return {_AREA: areas, _IMAGE_FRACTION: areas / image_area, _IS_LARGEST: is_largest.astype(float)}


class SmallObjectFilter:
    """Removes small objects from images that contain no larger one. Call `update` on the whole input first.

    An object must be small both in pixels and as a fraction of its image, so that neither a low resolution
    nor a wide margin causes a specimen to be removed.
    """

    def __init__(self) -> None:
        self._largest: list[np.ndarray] = []
        self._limits: np.ndarray | None = None

    def update(self, shapes: Shapes) -> bool:
        """Record a block's object sizes, and return whether `apply` might remove any of its objects."""
        if _AREA not in shapes.labels:
            return False
        sizes = _get_sizes(shapes)
        self._largest.append(sizes[shapes.labels[_IS_LARGEST] == 1])
        self._limits = None
        return bool((sizes[:, 1] < MAX_AREA_RATIO).any())

    def apply(self, shapes: Shapes) -> Shapes:
        """Return the block without its small objects and size labels."""
        if _AREA not in shapes.labels:
            return shapes
        sizes = _get_sizes(shapes)
        if self._limits is None and (sizes[:, 1] < MAX_AREA_RATIO).any():
            self._limits = MAX_AREA_RATIO * np.median(np.concatenate(self._largest), axis=0)
        # In an image that has a specimen, `find_small_objects` has already filtered the other objects.
        is_largest = shapes.labels[_IS_LARGEST] == 1
        is_small = (sizes < (0 if self._limits is None else self._limits)).all(axis=1)
        sources = shapes.columns["source"]
        is_small &= np.isin(sources, sources[is_small & is_largest]) if is_small.any() else False
        filtered = drop_rows(shapes, is_small, LEFT_OUT_KEY)
        for label in (_AREA, _IMAGE_FRACTION, _IS_LARGEST):
            del filtered.labels[label]
        return filtered


def _get_sizes(shapes: Shapes) -> np.ndarray:
    return np.c_[shapes.labels[_AREA], shapes.labels[_IMAGE_FRACTION]]
