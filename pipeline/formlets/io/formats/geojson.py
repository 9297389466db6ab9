"""Read and write GeoJSON: maps and QuPath annotations."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import shapely

from formlets.core.labels import format_label_value
from formlets.core.options import ReadOptions
from formlets.core.shapes import LANDMARKS, Shape, Shapes
from formlets.core.spool import Spool
from formlets.io.formats.annotation_selection import select_shapes
from formlets.io.formats.export_signature import ExportSettings
from formlets.io.formats.geometries import build_shape_from_geometry
from formlets.io.formats.map_projection import is_geographic, project_if_geographic
from formlets.io.formats.metadata import (
    METADATA_KEY,
    build_shape_metadata,
    count_outlines,
    reject_missing_landmarks,
    with_metadata,
)
from formlets.kernels.geometry.self_intersections import build_polygon

_QUPATH_KEYS = {"objectType", "object_type", "classification", "isLocked"}
_PLANE_LABELS = {"c": "channel", "z": "z", "t": "t"}
_GEOMETRY_KEYS = {"type", "coordinates", "geometries", "bbox", "plane", "crs"}


def parse_document(document: Any, options: ReadOptions) -> Shapes:
    """Return the shapes of a GeoJSON document.

    A top-level GeometryCollection gives one shape per member; within a feature, it is a single shape.
    """
    root = {"features": document} if isinstance(document, list) else document
    features = [*map(_as_feature, root.get("features", root.get("geometries", [root])))]
    shapes = [_parse_feature(feature, str(i) * (len(features) > 1)) for i, feature in enumerate(features)]
    if any(shape.y_down and shape.labels.keys() & {"z", "t"} for shape in shapes):
        # QuPath omits the `plane` key for the first plane.
        shapes = [replace(shape, labels={"z": 0, "t": 0, **shape.labels}) for shape in shapes]
    nonempty_shapes = [shape for shape in shapes if shape.rings or shape.message]
    left_out = {
        "features without a geometry": len(shapes) - len(nonempty_shapes),
        "nuclei of cells": sum(bool(feature.get("nucleusGeometry")) for feature in features),
    }
    has_metadata = [METADATA_KEY in feature for feature in features]
    table = select_shapes(nonempty_shapes, options, left_out, all(has_metadata))
    is_drawing = any(has_metadata) or any(shape.y_down for shape in shapes)
    in_degrees = is_geographic(root.get("crs"))
    return project_if_geographic(table, False if is_drawing and not in_degrees else in_degrees, options)


def _as_feature(member: dict[str, Any]) -> dict[str, Any]:
    """Return a member of a collection as a feature.

    A bare geometry may have an id and properties among its keys, such as `cell` in Baysor's output.
    """
    if "geometry" in member or member.get("type") == "Feature":
        return member
    properties = {key: value for key, value in member.items() if key not in _GEOMETRY_KEYS}
    identifier = properties.pop("cell", None)
    return {"geometry": member, "id": identifier, "properties": properties | (member.get("properties") or {})}


def _parse_feature(feature: dict[str, Any], default_name: str) -> Shape:
    properties = dict(feature.get("properties") or {})
    geometry = feature.get("geometry")
    y_down = bool(_QUPATH_KEYS & properties.keys())
    if isinstance(path_class := properties.get("classification"), dict):
        properties["classification"] = path_class.get("name") or ": ".join(path_class.get("names", ()))
    if isinstance(geometry, dict) and isinstance(plane := geometry.get("plane"), dict):
        # QuPath writes −1 for all channels.
        properties |= {label: plane[key] for key, label in _PLANE_LABELS.items() if plane.get(key, -1) >= 0}
    explicit_name = format_label_value(properties.get("name"))
    name_key = next((key for key in ("name", "id") if properties.get(key) not in (None, "")), None)
    if feature.get("id") is not None and METADATA_KEY not in feature:
        name = feature["id"]
    else:
        name = properties.pop(name_key) if name_key else default_name
    labels = {key: value for key, value in properties.items() if isinstance(value, str | int | float)}
    shape = build_shape_from_geometry(format_label_value(name), geometry)
    shape = replace(shape, labels=labels, y_down=y_down)
    return shape if shape.message else with_metadata(shape, feature.get(METADATA_KEY), explicit_name)


def write_shapes(spool: Spool, path: Path, export: ExportSettings) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"type": "FeatureCollection", "generator": "{export.signature}", "features": [')
        for number, shape in enumerate(spool.iter_shapes()):
            metadata = build_shape_metadata(shape)
            properties = metadata["labels"] | {"name": shape.name}
            feature = json.dumps({"type": "Feature", "properties": properties, METADATA_KEY: metadata})
            file.write(f'{"," * bool(number)}\n{feature[:-1]}, "geometry": {_serialize_geometry(shape)}}}')
        file.write("\n]}\n")


def _serialize_geometry(shape: Shape) -> str:
    reject_missing_landmarks(shape)
    count = count_outlines(shape)
    parts = []
    if count:
        parts.append(shapely.orient_polygons(build_polygon(shape.rings[:count], shape.parents[:count])))
    for xy, role in zip(shape.rings[count:], shape.roles[count:], strict=True):
        parts.append(shapely.multipoints(xy) if role == LANDMARKS else shapely.linestrings(xy))
    return str(shapely.to_geojson(parts[0] if len(parts) == 1 else shapely.GeometryCollection(parts)))
