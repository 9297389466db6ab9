"""Convert shapes between pixels and physical units."""

from dataclasses import replace

import numpy as np

from formlets.core.errors import FormletsError, format_list
from formlets.core.labels import as_text, format_label_value
from formlets.core.shapes import Shape, Shapes, make_column
from formlets.core.units import PixelSize, normalise_unit
from formlets.kernels.geometry.rings import Rings

PIXEL_SIZE_LABEL = "pixel_size"


def calibrate_shapes(shapes: Shapes, size: PixelSize | None, origin: tuple[float, float] = (0, 0)) -> Shapes:
    """Scale pixel coordinates by `size` and add `origin`. Record `size` in the label `pixel_size`."""
    if size in (None, PixelSize(1, 1)) and origin == (0, 0):
        return shapes
    size = size or PixelSize(1, 1)
    xy = shapes.rings.xy * (size.width, size.height)
    scaled = replace(shapes, rings=Rings(xy + origin if any(origin) else xy, shapes.rings.offsets))
    labels = {PIXEL_SIZE_LABEL: make_column(str(size), len(shapes))}
    return scaled.with_columns(unit=size.unit).with_labels(labels)


def get_pixel_size(shape: Shape) -> PixelSize | None:
    """Return the pixel size that `calibrate_shapes` applied to `shape`, or None."""
    size = PixelSize.parse(format_label_value(shape.labels.get(PIXEL_SIZE_LABEL)))
    return size if size and size.unit == shape.unit and size != PixelSize(1, 1) else None


def parse_pixel_sizes(shapes: Shapes) -> np.ndarray:
    """Return the width and height of a pixel in each shape's coordinates. They are 1 if none is known."""
    if PIXEL_SIZE_LABEL not in shapes.labels:
        return np.ones((len(shapes), 2))
    texts = as_text(shapes.labels[PIXEL_SIZE_LABEL]).tolist()
    sizes = {text: (PixelSize.parse(text) or PixelSize(1, 1))[:2] for text in set(texts)}
    return np.array([sizes[text] for text in texts], float).reshape(-1, 2)


def have_common_unit(shapes: Shapes) -> bool:
    """Return whether all shapes have the same unit, so that their sizes are comparable."""
    is_unscaled = shapes.has_flag("unscaled")
    units = {*map(normalise_unit, set(shapes.columns["unit"]))}
    return len(units) <= 1 and is_unscaled.all() == is_unscaled.any()


def get_size_units(shapes: Shapes) -> np.ndarray:
    """Return the unit of each shape's size, which is empty for pixels."""
    units = np.where(shapes.has_flag("unscaled"), "", shapes.columns["unit"])
    symbols = {unit: normalise_unit(unit) for unit in set(units)}
    return np.array([symbols[unit] for unit in units], object)


def require_common_unit(shapes: Shapes, remedy: str) -> None:
    """Raise `FormletsError`, with `remedy` in its message, if the shapes have different units."""
    if have_common_unit(shapes):
        return
    examples = dict(zip(get_size_units(shapes)[::-1], shapes.names[::-1], strict=True))
    examples_text = format_list([f"{name!r} is in {unit or 'pixels'}" for unit, name in examples.items()])
    raise FormletsError(f"The shapes' sizes cannot be compared: {examples_text}. {remedy}")
