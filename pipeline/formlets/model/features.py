"""Convert an alignment to one row of features per shape."""

import functools

import numpy as np
import xarray

from formlets.alignment.procrustes import Pose, to_aligned_coordinates
from formlets.core import schema
from formlets.core.attributes import get_dict_attribute
from formlets.core.dataset import from_dataset, read_row_values, require_variable
from formlets.core.errors import FormletsError
from formlets.core.shapes import OUTLINE, Shapes
from formlets.engine.chunks import map_rows, map_shapes
from formlets.kernels.geometry.contours import rasterise_rings
from formlets.kernels.geometry.distance import compute_squared_distances
from formlets.kernels.geometry.rings import Rings
from formlets.model.pca import ROTATED_POINTS

_LEVEL_SET_ROWS = 256
_BOX_MARGIN = 1.15


def compute_point_features(alignment: xarray.Dataset) -> xarray.DataArray:
    """Return the aligned points as x1, y1, x2, y2 and so on."""
    aligned = require_variable(alignment, "aligned", ("shape", "point", "xy"))
    outputs = {"features": ({"feature": 2 * aligned.sizes["point"]}, float)}
    features = _as_features(map_rows(_flatten_points, [aligned], outputs)["features"], alignment)
    is_rotated = get_dict_attribute(alignment, "settings").get("align") != "none"
    return features.assign_attrs({ROTATED_POINTS: aligned.sizes["point"]} if is_rotated else {})


def _flatten_points(aligned: np.ndarray) -> dict[str, np.ndarray]:
    return {"features": aligned.reshape(len(aligned), -1)}


def _as_features(values: xarray.Variable, alignment: xarray.Dataset) -> xarray.DataArray:
    features = alignment.assign(features=values)["features"]
    return features.assign_attrs(labels=alignment.attrs.get("labels", "{}"))


def reject_landmarks(landmarks: bool) -> None:
    """Raise if `landmarks` is true, because level sets require outlines."""
    if landmarks:
        raise FormletsError("A level-set model needs outlines or masks, not landmarks.")


def compute_bounding_square(sample: xarray.Dataset) -> np.ndarray:
    """Return the x, y and side of a square that encloses all rings of a loaded alignment, with a margin."""
    reject_landmarks(get_dict_attribute(sample, "settings").get("landmarks", False))
    pose = {name: read_row_values(sample, name) for name in schema.POSE}
    with np.errstate(invalid="ignore"):
        xy = to_aligned_coordinates(from_dataset(sample), pose).xy
    low = np.nanmin(xy, axis=0)
    high = np.nanmax(xy, axis=0)
    side = _BOX_MARGIN * (high - low).max()
    return np.append((low + high - side) / 2, side)


def compute_level_set_features(
    alignment: xarray.Dataset, box: np.ndarray, resolution: int
) -> xarray.DataArray:
    """Return the signed distance to each shape's aligned rings, negative inside, on a grid over the box."""
    pose = [require_variable(alignment, name, ("shape",)) for name in schema.POSE]
    outputs = {"features": ({"feature": resolution**2}, float)}
    compute = functools.partial(_compute_level_sets, box, resolution)
    fields = map_shapes(compute, alignment, outputs, pose, _LEVEL_SET_ROWS)
    return _as_features(fields["features"], alignment).assign_attrs(box=box.tolist())


def _compute_level_sets(
    box: np.ndarray, side: int, shapes: Shapes, *pose_values: np.ndarray
) -> dict[str, np.ndarray]:
    pose: Pose = dict(zip(schema.POSE, pose_values, strict=True))
    with np.errstate(invalid="ignore"):
        xy = (to_aligned_coordinates(shapes, pose).xy - box[:2]) * (side / box[2])
    rings = Rings(xy, shapes.rings.offsets)
    # The distance kernel processes 16 points at a time and is fastest if they are adjacent: use 4 × 4 tiles.
    tiles = -(-side // 4)
    row, column = np.indices((4 * tiles,) * 2).reshape(2, tiles, 4, tiles, 4).swapaxes(2, 3).reshape(2, -1)
    centres = np.c_[column, row][None] + 0.5
    squares = np.empty((4 * tiles,) * 2)
    fields = np.full((len(shapes), side, side), np.nan)
    for index in np.flatnonzero(shapes.usable & np.isfinite(pose["zoom"])).tolist():
        outlines = [i for i in range(*shapes.ring_bounds[index : index + 2]) if shapes.roles[i] == OUTLINE]
        to_rings = [compute_squared_distances(centres, rings.slice_rings(i, i + 1))[0] for i in outlines]
        squares[row, column] = np.min(to_rings, axis=0)
        is_inside = rasterise_rings([rings[ring] for ring in outlines], (side, side))
        fields[index] = np.sqrt(squares[:side, :side]) * np.where(is_inside, -1, 1)
    fields *= box[2] / side
    return {"features": fields.reshape(len(fields), -1)}
