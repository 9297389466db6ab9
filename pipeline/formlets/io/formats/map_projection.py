"""Detect geographic coordinates (longitude and latitude) and project them to the plane."""

import itertools
import json
import re
from dataclasses import replace
from typing import Any

import numpy as np

from formlets.core.errors import AmbiguousFormatError, FormatError
from formlets.core.options import ReadOptions
from formlets.core.shapes import Shapes
from formlets.kernels.geometry.rings import Rings

_EARTH_RADIUS_KM = 6371.0088
# Most geographic CRSs have EPSG codes 4000-4999. The other codes are newer CRSs in wide use.
_GEOGRAPHIC = re.compile(r"CRS:?(84|83|27)|EPSG\D*(?:[\d.]+[:/])?(4\d{3}|6318|6668|7844)$", re.I)


def is_geographic(crs: Any) -> bool | None:
    """Return whether a GeoJSON `crs` or a PROJJSON document is in degrees, or None if unknown."""
    if isinstance(crs, dict) and str(crs.get("type")).endswith("CRS"):
        horizontal = crs.get("source_crs") or next(iter(crs.get("components", ())), None)
        return is_geographic(horizontal) if horizontal else crs["type"] in ("GeographicCRS", "GeodeticCRS")
    properties = crs.get("properties", {}) if isinstance(crs, dict) else {"name": crs}
    name = f"EPSG:{properties['code']}" if "code" in properties else properties.get("name")
    return True if _GEOGRAPHIC.search(json.dumps(name).strip('"')) else None


def project_if_geographic(shapes: Shapes, in_degrees: bool | None, options: ReadOptions) -> Shapes:
    """Project `shapes` if `options.coordinates` or `in_degrees` declares degrees; raise if ambiguous."""
    xy = shapes.rings.xy
    if options.coordinates == "plane" or (options.coordinates is None and in_degrees is False):
        return shapes
    if (np.abs(xy) > (360.001, 90.001)).any():
        if options.coordinates == "lonlat":
            raise FormatError(
                'has coordinates beyond the range of degrees, so `coordinates="lonlat"` is wrong.'
            )
        return shapes
    if options.coordinates == "lonlat" or in_degrees:
        return _project_equal_area(shapes)
    # Pixel coordinates and hand-drawn figures are usually multiples of 0.25.
    if (np.abs(xy) <= 180.001).all() and (4 * xy % 1).any():
        raise AmbiguousFormatError(
            'may be a map in longitude and latitude. Pass `coordinates="lonlat"` to project each shape, '
            'or `coordinates="plane"` to use the coordinates unchanged.'
        )
    return shapes


def _project_equal_area(shapes: Shapes) -> Shapes:
    """Apply the Lambert azimuthal equal-area projection about the centre of each shape."""
    longitudes, latitudes = np.radians(shapes.rings.xy).T
    unit_vectors = np.c_[
        np.cos(latitudes) * np.cos(longitudes), np.cos(latitudes) * np.sin(longitudes), np.sin(latitudes)
    ]
    xy = np.empty_like(shapes.rings.xy)
    centres = np.full((len(shapes), 2), np.nan)
    for row, (start, stop) in enumerate(itertools.pairwise(shapes.rings.offsets[shapes.ring_bounds])):
        if start == stop:
            continue
        points = unit_vectors[start:stop]
        up = points.mean(axis=0) / np.linalg.norm(points.mean(axis=0))
        longitude = np.arctan2(up[1], up[0])
        east = [-np.sin(longitude), np.cos(longitude), 0]
        xy[start:stop] = np.sqrt(2 / (1 + points @ up))[:, None] * (points @ np.c_[east, np.cross(up, east)])
        centres[row] = np.degrees([longitude, np.arcsin(up[2])]).round(6)
    labels = {"longitude": centres[:, 0], "latitude": centres[:, 1]} | shapes.labels
    rings = Rings(_EARTH_RADIUS_KM * xy, shapes.rings.offsets)
    return replace(shapes, rings=rings, labels=labels).with_columns(unit="km")
