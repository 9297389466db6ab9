"""Pair the shapes of two inputs by the image that they belong to, and find the parent of each shape."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

import numpy as np
import shapely

from formlets.core.calibration import get_pixel_size
from formlets.core.errors import FormletsError
from formlets.core.shapes import OUTLINE, Shape, Shapes
from formlets.io.images.sizes import find_canvas_size
from formlets.io.reading.selection import IMAGE_LABELS, iter_image_keys


class ImagePairing:
    """The shapes passed to `option`, paired with the source files of the main input.

    With `share_one_file`, shapes that all come from one file are paired with every input file.
    """

    def __init__(
        self, option: str, shapes: Shapes, input_sources: Iterable[str], share_one_file: bool = False
    ) -> None:
        self.shapes = shapes
        self._option = option
        sources = sorted(set(shapes.columns["source"]))
        self._shared_file = sources[0] if share_one_file and len(sources) == 1 else None
        self._files = _pair_files(sorted(set(input_sources)), sources)
        self._rows_by_image: dict[tuple[str, ...], dict[tuple[str, ...], list[int]]] = {}

    def iter_image_pairs(self, shapes: Shapes) -> Iterator[tuple[list[int], list[int]]]:
        """Yield, for each image, the rows of its outlines in `shapes` and the rows of the paired shapes."""
        shared = [label for label in IMAGE_LABELS if label in shapes.labels and label in self.shapes.labels]
        # Nuclei and cells may be channels of one file, and so on different pages.
        ignored = ("channel", "page") if "channel" in shared else ()
        labels = tuple(label for label in shared if label not in ignored)
        if labels not in self._rows_by_image:
            self._rows_by_image[labels] = group_outlines_by_image(self.shapes, labels)
        input_labels = (*labels, *(label for label in IMAGE_LABELS if label not in labels))
        for (source, *position), rows in group_outlines_by_image(shapes, input_labels).items():
            image = (self._get_paired_file(source), *position[: len(labels)])
            paired_rows = self._rows_by_image[labels].get(image, [])
            if paired_rows:
                self._require_same_grid(shapes[rows[0]], self.shapes[paired_rows[0]])
            yield rows, paired_rows

    def _require_same_grid(self, shape: Shape, paired_shape: Shape) -> None:
        """Raise if the two images differ in size, unless different pixel sizes account for it."""
        if get_pixel_size(paired_shape) in (None, get_pixel_size(shape)):
            require_same_size(self._option, shape.source, *map(find_canvas_size, (shape, paired_shape)))

    def _get_paired_file(self, source: str) -> str:
        if self._shared_file is not None:
            return self._shared_file
        if source not in self._files:
            raise FormletsError(
                f"`{self._option}` has no file that matches {source or 'the shapes in memory'}. "
                "The paths of a pair may differ only where all pairs do, as nuclei/B02.tif and cells/B02.tif."
            )
        return self._files[source]


def require_same_size(
    option: str, name: str, size: Sequence[int] | None, paired_size: Sequence[int] | None
) -> None:
    """Raise if the sizes of an image and of its paired image are both known and differ."""
    if size and paired_size and size != paired_size:
        raise FormletsError(
            f"{name} has {size[0]} × {size[1]} pixels, but the image of its `{option}` has "
            f"{paired_size[0]} × {paired_size[1]}. Crop or resize one of them to match the other."
        )


def group_outlines_by_image(
    shapes: Shapes, labels: tuple[str, ...] = IMAGE_LABELS
) -> dict[tuple[str, ...], list[int]]:
    """Group the rows of the usable outlines by their source and their values of `labels`."""
    has_outline = shapes.usable & (shapes.roles[shapes.main_rings] == OUTLINE)
    rows = defaultdict(list)
    for row, image in enumerate(iter_image_keys(shapes, labels)):
        if has_outline[row]:
            rows[image].append(row)
    return rows


def _pair_files(files: list[str], others: list[str]) -> dict[str, str]:
    """Pair files by the path tokens that distinguish each within its list, or otherwise by stem."""
    by_tokens = {tokens: other for other, tokens in _find_distinguishing_tokens(others).items()}
    by_stem = defaultdict(list)
    for other in others:
        by_stem[PurePath(other).stem].append(other)
    pairs = {}
    for file, tokens in _find_distinguishing_tokens(files or [""]).items():
        same_stem_files = by_stem[PurePath(file).stem]
        if tokens in by_tokens or len(same_stem_files) == 1:
            pairs[file] = by_tokens[tokens] if tokens in by_tokens else same_stem_files[0]
    return pairs


def _find_distinguishing_tokens(paths: list[str]) -> dict[str, tuple[str, ...]]:
    """Return the tokens of each path, without the prefix and suffix common to all paths."""
    tokens = {path: re.split(r"[\W_]+", path) for path in paths}
    start = len(os.path.commonprefix([*tokens.values()]))  # noqa: RUF071
    end = len(os.path.commonprefix([words[start:][::-1] for words in tokens.values()]))  # noqa: RUF071
    return {path: tuple(words[start : len(words) - end]) for path, words in tokens.items()}


def join_parents(shapes: Shapes, pairing: ImagePairing) -> Shapes:
    """Label each shape with the shape that contains it, such as a nucleus with its cell.

    The labels `parent_id` and `parent_name` are empty unless a parent covers at least half the area.
    """
    parents = pairing.shapes
    parent_rows = np.full(len(shapes), -1)
    for rows, candidates in pairing.iter_image_pairs(shapes):
        if candidates:
            candidate_indices = _find_parent_rows(shapes[rows], parents[candidates])
            parent_rows[rows] = np.append(candidates, -1)[candidate_indices]
    columns = {f"parent_{name}": parents.columns[name][parent_rows] for name in ("id", "name")}
    return shapes.with_labels({label: np.where(parent_rows >= 0, v, "") for label, v in columns.items()})


def _build_filled_regions(shapes: Shapes) -> np.ndarray:
    """Return each shape's region with holes filled, since a nucleus lies in the hole of its cytoplasm."""
    shells = np.flatnonzero(~shapes.holes & (shapes.roles == OUTLINE))
    rings = shapes.rings.take(shells)
    ring_indices = np.repeat(np.arange(len(rings)), rings.counts)
    parts = shapely.polygons(shapely.linearrings(rings.xy, indices=ring_indices))
    owners = shapes.ring_owners[shells]
    regions = parts[np.searchsorted(owners, np.arange(len(shapes)))]
    for row in np.flatnonzero(np.bincount(owners) > 1):
        regions[row] = shapely.union_all(parts[owners == row])
    return regions


def _find_parent_rows(children: Shapes, parents: Shapes) -> np.ndarray:
    """Return the row of the parent that covers most of each child, or −1. The smallest parent wins ties."""
    if {*children.columns["unit"]} != {*parents.columns["unit"]}:
        units = (shapes.columns["unit"][0] or "pixels" for shapes in (children, parents))
        raise FormletsError("{!r} is in {}, but its `parents` are in {}.".format(children.names[0], *units))
    child_regions = _build_filled_regions(children)
    parent_regions = _build_filled_regions(parents)
    shapely.prepare(parent_regions)
    parent, child = shapely.STRtree(child_regions).query(parent_regions, predicate="intersects")
    covered_fractions = np.ones(len(child))
    is_partial = ~shapely.contains_properly(parent_regions[parent], child_regions[child])
    overlaps = shapely.intersection(parent_regions[parent[is_partial]], child_regions[child[is_partial]])
    covered_fractions[is_partial] = shapely.area(overlaps) / shapely.area(child_regions[child[is_partial]])
    order = np.lexsort((-shapely.area(parent_regions)[parent], covered_fractions.round(9)))
    order = order[covered_fractions[order] >= 0.5]
    parent_rows = np.full(len(children), -1)
    # With repeated indices, the last assignment wins.
    parent_rows[child[order]] = parent[order]
    return parent_rows
