"""Select shapes: the largest object of each image, or the rows of a run that meet a condition."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from formlets.core import schema
from formlets.core.errors import OptionError
from formlets.core.labels import as_text
from formlets.core.measures import compute_ring_areas
from formlets.core.options import ReadOptions
from formlets.core.shapes import Shapes, drop_rows
from formlets.io.reading.condition import ROW_INDEX_LABEL, Condition

if TYPE_CHECKING:
    import xarray

IMAGE_LABELS = ("image", "well", "field", "series", "page", "slice", "frame", "t", "z", "channel", "sheet")
"""Shapes with the same source and the same values of these labels are in the same image."""
_SMALLER = "objects smaller than the largest of their image"


def iter_image_keys(shapes: Shapes, labels: Iterable[str] = IMAGE_LABELS) -> Iterator[tuple[str, ...]]:
    """Yield a key that identifies each shape's image: its source and its values of `labels`."""
    return zip(shapes.columns["source"], *(as_text(shapes.label(name)) for name in labels), strict=True)


def keep_largest(blocks: Iterable[Shapes]) -> Iterator[Shapes]:
    """Yield the shape with the largest area in each image. The first wins ties."""
    yield from _select_largest(Shapes.concat(map(_select_largest, blocks))).blocks()


def _select_largest(shapes: Shapes) -> Shapes:
    if not len(shapes):
        return shapes
    signed_areas = compute_ring_areas(shapes.rings) * np.where(shapes.holes, -1, 1)
    areas = np.add.reduceat(signed_areas, shapes.main_rings)
    largest_rows: dict[tuple[str, ...], int] = {}
    for row, image in enumerate(iter_image_keys(shapes)):
        if image not in largest_rows or areas[row] > areas[largest_rows[image]]:
            largest_rows[image] = row
    # Keep unreadable shapes so that their failure is reported: one of them may have been the largest.
    is_selected = (shapes.point_counts == 0) & ~shapes.usable
    is_selected[list(largest_rows.values())] = True
    return drop_rows(shapes, ~is_selected, _SMALLER)


def require_images(shapes: Shapes) -> Shapes:
    """Return `shapes`, or raise `OptionError` if they have neither a source nor an image label."""
    if not any(shapes.columns["source"]) and not {*IMAGE_LABELS} & {*shapes.labels}:
        raise OptionError("`largest` needs shapes from images or files, or with the label 'image'.")
    return shapes


def select_rows(run: xarray.Dataset, options: ReadOptions) -> tuple[xarray.Dataset, Counter[str]]:
    """Apply `largest` and then `where` to a run. Return the selected rows and the counts of excluded ones.

    The condition may also use result variables such as `error` and `overlap`.
    """
    from formlets.core.dataset import iter_row_blocks, iter_shape_blocks, read_columns

    condition = None if options.where is None else Condition(options.where)
    needs_points = options.largest or (condition is not None and condition.needs_points)
    results = {name: run[name].values for name in ("error", *schema.WHOLE_SHAPE) if name in run}

    def iter_indexed_blocks() -> Iterator[Shapes]:
        start = 0
        for block in iter_shape_blocks(run) if needs_points else map(read_columns, iter_row_blocks(run)):
            rows = np.arange(start, start + len(block))
            labels = {name: values[rows] for name, values in results.items()}
            yield block.with_labels(labels | {ROW_INDEX_LABEL: rows})
            start += len(block)

    left_out = Counter[str]()
    selected_rows = []
    blocks = iter_indexed_blocks()
    if options.largest:
        blocks = keep_largest(map(require_images, blocks))
    for block in blocks:
        block = condition.select(block) if condition else block
        selected_rows.append(block.labels[ROW_INDEX_LABEL])
        left_out += block.left_out
    if condition:
        condition.finish()
    return run.isel(outline=np.concatenate(selected_rows)), left_out
