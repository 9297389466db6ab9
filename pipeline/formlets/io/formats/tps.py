"""Read and write TPS files in tpsDig's dialect: landmarks, outlines and curves, with y up."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from formlets.core.errors import AmbiguousFormatError
from formlets.core.options import ReadOptions
from formlets.core.shapes import CURVE, LANDMARKS, OUTLINE, Shape, Shapes
from formlets.core.spool import Spool
from formlets.core.units import UNNAMED_UNIT
from formlets.io.formats.export_signature import ExportSettings
from formlets.io.formats.line_reader import LineReader, parse_numbers
from formlets.io.formats.metadata import METADATA_KEY, group_rings_by_role, iter_export_shapes, with_metadata
from formlets.io.tables.text import format_points
from formlets.kernels.geometry.curve_heuristics import is_closed_curve
from formlets.kernels.geometry.repair import infer_holes

_BLOCKS = {"OUTLINES": OUTLINE, "CURVES": CURVE}
_FIELDS = ("ID", "IMAGE", "SCALE", "COMMENT", "VARIABLES")


@dataclass
class _Specimen:
    landmarks: np.ndarray
    lines: list[tuple[str, np.ndarray]] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)
    scale: float | None = None
    metadata: str = ""


def read_shapes(path: Path, options: ReadOptions) -> Iterator[Shapes]:
    specimens = list(_iter_specimens(LineReader(path, options)))
    third_party = (specimen.landmarks for specimen in specimens if not specimen.metadata)
    landmarks = np.concatenate([np.empty((0, 2)), *third_party])
    is_missing_marker = (landmarks == -1).all(axis=1)
    if options.missing is None and is_missing_marker.any() and (landmarks[~is_missing_marker] < 0).any():
        raise AmbiguousFormatError(
            "has landmarks at -1 -1, which usually marks them as missing, and other negative ones. "
            'Pass `missing="minus-one"` or `missing="none"`.'
        )
    is_any_scaled = any(specimen.scale for specimen in specimens)
    shapes = (
        _build_shape(specimen, str(i) * (len(specimens) > 1), is_any_scaled, options)
        for i, specimen in enumerate(specimens)
    )
    yield from Shapes.of(shapes).blocks()


def _iter_specimens(lines: LineReader) -> Iterator[_Specimen]:
    specimen = None
    for line in lines:
        key, value = _parse_field(line)
        if key == "LM3":
            raise lines.make_error("has LM3=, which is 3D points; formlets are for 2D outlines")
        if key == "LM":
            if specimen:
                yield specimen
            specimen = _Specimen(lines.read_points(lines.parse_count(value, "LM=")))
        elif specimen and key in _BLOCKS:
            count = lines.parse_count(value, f"{key}=")
            for i in range(count):
                specimen.lines.append((_BLOCKS[key], _read_point_block(lines, f"block {i + 1} of {count}")))
        elif specimen and key == "COMMENT" and value.startswith(f"{METADATA_KEY} {{"):
            specimen.metadata = value.removeprefix(METADATA_KEY)
        elif specimen and key in _FIELDS and (key == "COMMENT" or key not in specimen.fields):
            specimen.fields[key] = value
            if key == "SCALE" and value:
                if len(scale := parse_numbers(value) or []) != 1 or not scale[0] > 0:
                    raise lines.make_error(f"has SCALE={value[:40]}, which is not a positive number")
                specimen.scale = scale[0]
        elif specimen or key or parse_numbers(line):
            raise lines.make_error(f"has {line[:40]!r} where LM= or a field such as ID= should be")
    if specimen:
        yield specimen


def _parse_field(line: str) -> tuple[str, str]:
    key, sign, value = line.partition("=")
    return key.strip().upper() if sign else "", value.strip()


def _read_point_block(lines: LineReader, description: str) -> np.ndarray:
    key, value = _parse_field(line := lines.read_line(f"POINTS= for {description}"))
    if key != "POINTS":
        raise lines.make_error(f"has {line[:40]!r} where POINTS= for {description} should be")
    return lines.read_points(lines.parse_count(value, "POINTS="))


def _build_shape(specimen: _Specimen, default_name: str, is_any_scaled: bool, options: ReadOptions) -> Shape:
    fields = specimen.fields
    landmarks = specimen.landmarks.copy()
    flags = []
    metadata = specimen.metadata
    if options.missing != "none" and not metadata:
        landmarks[(landmarks == -1).all(axis=1)] = np.nan
    parts = [(LANDMARKS, landmarks)] * bool(len(landmarks))
    # tpsDig users often trace a closed outline with the curve tool.
    may_close_curves = not (len(landmarks) or metadata) and options.kind != "curves"
    for role, xy in specimen.lines:
        closed = role == CURVE and may_close_curves and is_closed_curve(xy)
        parts.append((OUTLINE if closed else role, xy))
        flags += ["closed"] * closed
    flags += ["missing"] * bool(np.isnan(landmarks).any())
    flags += ["unscaled"] * (not specimen.scale and (is_any_scaled or "SCALE" in fields))
    roles = [role for role, _ in parts]
    rings = [xy * (specimen.scale or 1) for _, xy in parts]
    outlines = [xy for role, xy in parts if role == OUTLINE]
    hole_flags = iter(infer_holes(outlines))
    shape = Shape(
        fields.get("ID") or fields.get("IMAGE") or default_name,
        rings,
        [role == OUTLINE and next(hole_flags) for role in roles],
        roles,
        {key.lower(): fields[key] for key in ("IMAGE", "COMMENT", "VARIABLES") if fields.get(key)},
        unit=UNNAMED_UNIT if specimen.scale else "",
        flags=",".join(dict.fromkeys(flags)),
    )
    return with_metadata(shape, metadata, fields.get("ID", ""))


def write_shapes(spool: Spool, path: Path, export: ExportSettings) -> None:
    with path.open("w", encoding="utf-8") as file:
        for number, (shape, metadata) in enumerate(iter_export_shapes(spool, y_down=False), 1):
            if number == spool.shape_count:
                metadata["generator"] = export.signature
            by_role = group_rings_by_role(shape)
            landmarks = by_role.get(LANDMARKS, [])
            file.write(f"LM={sum(map(len, landmarks))}\n{''.join(map(_format_rows, landmarks))}")
            for key, role in _BLOCKS.items():
                if role in by_role:
                    file.write(f"{key}={len(by_role[role])}\n")
                    file.writelines(f"POINTS={len(xy)}\n{_format_rows(xy)}" for xy in by_role[role])
            file.write(f"ID={' '.join(shape.name.split())}\nCOMMENT={METADATA_KEY} {json.dumps(metadata)}\n")


def _format_rows(xy: np.ndarray) -> str:
    return format_points(xy, " ").replace("nan", "NA")
