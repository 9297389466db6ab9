"""Read and write COCO annotations: polygons and run-length encoded masks."""

import itertools
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from formlets.core.errors import FormatError
from formlets.core.labels import format_label_value
from formlets.core.options import ReadOptions
from formlets.core.shapes import OUTLINE, Shape, Shapes, add_flags
from formlets.core.spool import Spool
from formlets.io.formats.annotation_selection import with_image_size
from formlets.io.formats.export_signature import ExportSettings
from formlets.io.formats.metadata import METADATA_KEY, iter_export_shapes, with_metadata
from formlets.io.images.planes import check_pixel_count
from formlets.io.images.sizes import find_canvas_size, read_image_size
from formlets.io.images.tracing import trace_mask
from formlets.kernels.geometry.self_intersections import build_polygon

_DEFAULT_CATEGORY = "shape"


def parse_document(document: Any, options: ReadOptions) -> Shapes:
    """Return the shapes of a COCO dataset or of a list of detection results."""
    document = document if isinstance(document, dict) else {"annotations": document}
    images = {format_label_value(image["id"]): image for image in document.get("images", [])}
    categories = {format_label_value(item["id"]): item["name"] for item in document.get("categories", [])}
    shapes = []
    entries = document.get("annotations", [document])
    for number, entry in enumerate(entries):
        if not entry.get("segmentation"):
            continue
        name = format_label_value(entry.get("id", number))
        try:
            shape = _parse_annotation(name, entry, options)
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            shape = Shape(name, [], message=f"has an invalid segmentation ({error}).")
        ids = {key: format_label_value(entry.get(key)) for key in ("category_id", "image_id")}
        image = images.get(ids["image_id"], {})
        labels = {
            "category": format_label_value(categories.get(ids["category_id"], ids["category_id"])),
            "image": format_label_value(image.get("file_name", ids["image_id"])),
        }
        labels = {label: text for label, text in (labels | ids).items() if text}
        is_crowd = format_label_value(entry.get("iscrowd")).lower() not in ("", "0", "false")
        shape = replace(shape, labels=labels, flags=add_flags(shape.flags, "crowd" * is_crowd), y_down=True)
        if metadata := entry.get(METADATA_KEY):
            # The other labels are placeholders that the writer added because COCO requires them.
            selected = {*metadata["labels"]}
            if labels.get("category") != _DEFAULT_CATEGORY:
                selected.add("category")
            labels = {key: text for key, text in labels.items() if key in selected}
            shapes.append(with_metadata(replace(shape, labels=labels), metadata))
        else:
            height, width = entry["segmentation"]["size"] if "size" in entry["segmentation"] else (0, 0)
            size = image.get("width", width), image.get("height", height)
            shapes.append(with_image_size(shape, *map(format_label_value, size)))
    return Shapes.of(shapes, {"annotations without an outline": len(entries) - len(shapes)})


def _parse_annotation(name: str, entry: dict[str, Any], options: ReadOptions) -> Shape:
    segmentation = entry["segmentation"]
    if isinstance(segmentation, dict):
        return _parse_run_length_mask(name, segmentation, options)
    polygons = [np.array(numbers, float).reshape(-1, 2) for numbers in segmentation]
    counts = entry.get(METADATA_KEY, {}).get("rings", [])
    # The metadata lists the lengths of the rings joined into each polygon. A mismatch means it was edited.
    joined_lengths = [sum(ring_counts) + 2 * len(ring_counts) - 1 for ring_counts in counts]
    if joined_lengths != [len(polygon) for polygon in polygons]:
        return Shape(name, polygons)
    rings: list[np.ndarray] = []
    for xy, ring_counts in zip(polygons, counts, strict=True):
        starts = np.cumsum([0, ring_counts[0] + 1, *(count + 2 for count in ring_counts[1:])])
        rings += (xy[start : start + count] for start, count in zip(starts, ring_counts, strict=False))
    return Shape(name, rings, [i > 0 for ring_counts in counts for i in range(len(ring_counts))])


def _parse_run_length_mask(name: str, segmentation: dict[str, Any], options: ReadOptions) -> Shape:
    """Trace a run-length encoded mask. Runs are in column-major order and start with the background."""
    height, width = map(int, segmentation["size"])
    counts = segmentation["counts"]
    check_pixel_count(height, width)
    runs = np.array(_decode_runs(counts) if isinstance(counts, str) else counts, np.int64)
    if (runs < 0).any() or sum(runs.tolist()) != height * width:
        raise ValueError(f"its run lengths do not fill {height} × {width} pixels")
    left = int(runs[0]) // height
    runs[0] -= left * height
    runs[-1] %= height if len(runs) % 2 else runs[-1] + 1
    mask = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(-1, height).T
    return trace_mask(name, mask, (left, 0), options)


def _decode_runs(text: str) -> list[int]:
    """Decode COCO's compressed run lengths.

    Each character holds five data bits and a continuation bit. Runs after the third are delta-encoded.
    """
    runs: list[int] = []
    value = 0
    shift = 0
    for code in (ord(character) - 48 for character in text):
        if not 0 <= code < 64 or shift > 60:
            raise ValueError("its run lengths are not in COCO's compressed encoding")
        value = value | (code & 31) << shift
        shift = shift + 5
        if not code & 32:
            runs.append(value - (bool(code & 16) << shift) + (runs[-2] if len(runs) > 2 else 0))
            value = 0
            shift = 0
    return runs


def write_shapes(spool: Spool, path: Path, export: ExportSettings) -> None:
    if spool.roles != {OUTLINE}:
        raise FormatError("is COCO, which cannot hold open curves or landmarks. Write .geojson instead.")
    rows = [shape for block in spool for shape in block.without_points()]
    ids = _assign_ids((shape.name, shape.id if "image_id" in shape.labels else "") for shape in rows)
    images = _assign_ids((_get_image_name(shape), shape.labels.get("image_id")) for shape in rows)
    categories = _assign_ids((_get_category_name(shape), shape.labels.get("category_id")) for shape in rows)
    sizes: dict[str, tuple[int, int] | None] = {}
    extent = np.ones(2)
    with path.open("w", encoding="utf-8") as file:
        file.write('{"annotations": [')
        for number, (shape, metadata) in enumerate(iter_export_shapes(spool, y_down=True, in_pixels=True)):
            polygon = build_polygon(shape.rings, shape.parents)
            left, top, right, bottom = polygon.bounds
            extent = np.maximum(extent, (right, bottom))
            if (image := _get_image_name(shape)) not in sizes:
                sizes[image] = find_canvas_size(shape) or read_image_size(Path(shape.source))
            families = shape.families
            entry = {
                "id": ids[shape.name],
                "image_id": images[image],
                "category_id": categories[_get_category_name(shape)],
                "segmentation": [_join_holes_to_outline(rings).ravel().tolist() for rings in families],
                "area": polygon.area,
                "bbox": [left, top, right - left, bottom - top],
                "iscrowd": int("crowd" in shape.flags.split(",")),
                METADATA_KEY: metadata | {"rings": [[len(ring) for ring in rings] for rings in families]},
            }
            file.write(f"{',' * (number > 0)}\n{json.dumps(entry)}")
        # COCO requires an image size. If it is unknown, use one that contains all shapes.
        image_entries = []
        for name, number in images.items():
            width, height = sizes[name] or np.ceil(extent).astype(int).tolist()
            image_entries.append({"id": number, "file_name": name, "width": width, "height": height})
        trailer = {
            "images": image_entries,
            "categories": [{"id": number, "name": name} for name, number in categories.items()],
            "info": {"description": export.signature},
        }
        file.write(f"],\n{json.dumps(trailer)[1:]}\n")


def _assign_ids(pairs: Iterable[tuple[str, Any]]) -> dict[str, int]:
    """Map each name to its original integer id, or to an unused id if that is missing or a duplicate."""
    original_ids: dict[str, str] = {}
    for name, identifier in pairs:
        original_ids[name] = original_ids.get(name) or format_label_value(identifier)
    name_by_id = {int(t): name for name, t in reversed(original_ids.items()) if t.isascii() and t.isdecimal()}
    preserved_ids = {name: number for number, name in name_by_id.items()}
    unused_ids = itertools.count(max(name_by_id, default=0) + 1)
    return {name: preserved_ids[name] if name in preserved_ids else next(unused_ids) for name in original_ids}


def _get_image_name(shape: Shape) -> str:
    return format_label_value(shape.labels.get("image")) or Path(shape.source).name


def _get_category_name(shape: Shape) -> str:
    category, class_name = (format_label_value(shape.labels.get(label)) for label in ("category", "class"))
    return category or class_name or _DEFAULT_CATEGORY


def _join_holes_to_outline(rings: list[np.ndarray]) -> np.ndarray:
    """Return one ring that joins each hole to the outline by a zero-width cut, since COCO has no holes."""
    start = rings[0][:1]
    detours = (part for hole in rings[1:] for part in (hole, hole[:1], start))
    return np.concatenate([rings[0], start, *detours])
