"""Read and write ImageJ ROI files and the RoiSet archives of the ROI Manager."""

import json
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import shapely
import svgelements
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from formlets.core.errors import FormatError
from formlets.core.names import FileNameAllocator
from formlets.core.options import ReadOptions
from formlets.core.shapes import CURVE, LANDMARKS, OUTLINE, Shape, Shapes
from formlets.core.spool import Spool
from formlets.io.formats.annotation_selection import select_shapes
from formlets.io.formats.export_signature import ExportSettings
from formlets.io.formats.limits import check_unpacked_size
from formlets.io.formats.metadata import (
    METADATA_KEY,
    count_outlines,
    iter_export_shapes,
    map_coordinates,
    reject_missing_landmarks,
    with_metadata,
)
from formlets.io.formats.svg import flatten_path
from formlets.kernels.geometry.repair import get_ring_vertices, infer_holes
from formlets.kernels.geometry.rings import make_ellipse

_LINE_TYPES = (ROI_TYPE.LINE, ROI_TYPE.FREELINE, ROI_TYPE.POLYLINE, ROI_TYPE.ANGLE)
_OVERLAY_SUBTYPES = (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.ARROW, ROI_SUBTYPE.IMAGE)
_TYPES = {OUTLINE: ROI_TYPE.POLYGON, CURVE: ROI_TYPE.POLYLINE, LANDMARKS: ROI_TYPE.POINT}
# Path commands of a composite ROI, indexed by their code, with their argument counts.
_PATH_COMMANDS = (("M", 2), ("L", 2), ("Q", 4), ("C", 6), ("Z", 0))
_MIN_COORDINATE = -5000
_MAX_COORDINATE = 60_000


def read_shapes(path: Path, options: ReadOptions) -> Iterator[Shapes]:
    if path.suffix.lower() == ".roi":
        check_unpacked_size(path.stat().st_size)
        entries = [_read_roi(ImagejRoi.frombytes(path.read_bytes()), "")]
    else:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if member.filename.lower().endswith(".roi")]
            members = [member for member in members if "__MACOSX" not in member.filename]
            if not members:
                raise FormatError("holds no ImageJ ROI. If it is an archive of other files, unpack it.")
            check_unpacked_size(sum(member.file_size for member in members))
            entries = [_read_member(archive, member) for member in members]
    selections = list(filter(None, entries))
    left_out = {"texts, arrows and pictures": len(entries) - len(selections)}
    has_metadata = all(is_export for _, is_export in selections)
    yield select_shapes((shape for shape, _ in selections), options, left_out, has_metadata)


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[Shape, bool] | None:
    data = archive.read(member)
    stem = PurePosixPath(member.filename).stem
    try:
        return _read_roi(ImagejRoi.frombytes(data), stem)
    except (ValueError, TypeError, IndexError, struct.error) as error:
        return Shape(stem, [], message=f"is a damaged ROI ({error})."), False


def _read_roi(roi: Any, stem: str) -> tuple[Shape, bool] | None:
    """Return the ROI's shape and whether it has formlets metadata; None for a text, arrow or image."""
    if roi.subtype in _OVERLAY_SUBTYPES:
        return None
    role = LANDMARKS if roi.roitype == ROI_TYPE.POINT else CURVE if roi.roitype in _LINE_TYPES else OUTLINE
    # Integer coordinates are pixel corners for areas, but pixel centres for points and lines.
    rings = [ring + 0.5 * (role != OUTLINE) for ring in _extract_rings(roi, role)]
    positions = {
        "slice": roi.position,
        "channel": roi.c_position,
        "z": roi.z_position,
        "frame": roi.t_position,
        "group": roi.group,
    }
    labels = {label: str(value) for label, value in positions.items() if value}
    shape = Shape(roi.name or stem, rings, infer_holes(rings), [role] * len(rings), labels, y_down=True)
    metadata_lines = (line for line in roi.props.split("\n") if line.startswith(f"{METADATA_KEY}: "))
    metadata = next(metadata_lines, "").partition(": ")[2]
    return with_metadata(shape, metadata, roi.name), bool(metadata)


def _extract_rings(roi: Any, role: str) -> list[np.ndarray]:
    if roi.multi_coordinates is not None:
        path = svgelements.Path(_format_svg_path(roi.multi_coordinates.tolist()))
        return [xy for xy, _ in flatten_path(path)]
    if roi.roitype in (ROI_TYPE.RECT, ROI_TYPE.OVAL):
        box = roi.left, roi.top, roi.right, roi.bottom
        if roi.subpixelrect:
            box = roi.xd, roi.yd, roi.xd + roi.widthd, roi.yd + roi.heightd
        low, high = np.reshape(np.array(box, float), (2, 2))
        if roi.roitype == ROI_TYPE.OVAL:
            return [make_ellipse((low + high) / 2, (high - low) / 2)]
        radius = min(roi.rounded_rect_arc_size / 2, 0.499 * (high - low).min())
        return [get_ring_vertices(shapely.box(*(low + radius), *(high - radius)).buffer(radius).exterior)]
    xy = np.asarray(roi.coordinates(), float)
    is_spline = roi.options & ROI_OPTIONS.SPLINE_FIT and len(xy) > 2
    return [_sample_spline(xy, role == OUTLINE) if is_spline else xy]


def _format_svg_path(numbers: list[float]) -> str:
    tokens = []
    index = 0
    while index < len(numbers):
        letter, count = _PATH_COMMANDS[int(numbers[index])]
        tokens += [letter, *(repr(numbers[index + 1 + i]) for i in range(count))]
        index += 1 + count
    return " ".join(tokens)


def _sample_spline(knots: np.ndarray, closed: bool) -> np.ndarray:
    """Sample the cubic spline through the control points of a spline-fitted ROI.

    The ROI stores only `knots`. ImageJ parametrises them by the square root of the chord length.
    """
    from scipy.interpolate import CubicSpline

    knots = np.vstack([knots, knots[:1]]) if closed else knots
    t = np.append(0, np.cumsum(np.maximum(np.hypot(*np.diff(knots, axis=0).T) ** 0.5, 1e-3)))
    spline = CubicSpline(t, knots, bc_type="periodic" if closed else "natural")
    return np.asarray(spline(np.linspace(0, t[-1], 16 * len(knots), endpoint=not closed)))


def write_shapes(spool: Spool, path: Path, export: ExportSettings) -> None:
    shapes = iter_export_shapes(spool, y_down=True, in_pixels=True)
    rois = [roi for shape, metadata in shapes for roi in _iter_rois(shape, metadata)]
    rois[-1].props += f"generator: {export.signature}\n"
    if path.suffix.lower() == ".roi":
        if len(rois) > 1:
            raise FormatError("can hold one selection only. Write a RoiSet, .zip, instead.")
        path.write_bytes(rois[0].tobytes())
        return
    stems = FileNameAllocator()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = export.signature.encode()
        for roi in rois:
            archive.writestr(f"{stems(roi.name)}.roi", roi.tobytes())


def _iter_rois(shape: Shape, metadata: dict[str, Any]) -> Iterator[Any]:
    """Yield one ROI for all of a shape's outlines, and one for each curve or set of landmarks."""
    reject_missing_landmarks(shape)
    if any(xy.min(initial=0) < _MIN_COORDINATE or xy.max(initial=0) > _MAX_COORDINATE for xy in shape.rings):
        raise FormatError(
            f"can only hold coordinates from {_MIN_COORDINATE:,} to {_MAX_COORDINATE:,}. "
            "Write .geojson instead."
        )
    shape = map_coordinates(shape, np.asarray, np.float32)
    count = count_outlines(shape)
    groups = [(OUTLINE, shape.rings[:count])] if count else []
    groups += [(shape.roles[i], [shape.rings[i] - 0.5]) for i in range(count, len(shape.rings))]
    for role, rings in groups:
        roi = ImagejRoi.frompoints(np.concatenate(rings), name=shape.name)
        roi.roitype = _TYPES[role]
        roi.options = ROI_OPTIONS.SUB_PIXEL_RESOLUTION
        if len(rings) > 1:
            steps = [np.append(np.c_[np.arange(len(ring)) > 0, ring], 4) for ring in rings]
            roi.multi_coordinates = np.concatenate(steps).astype(np.float32)
            roi.shape_roi_size = len(roi.multi_coordinates)
            roi.roitype = ROI_TYPE.RECT
            roi.options = ROI_OPTIONS.NONE
            roi.integer_coordinates = roi.subpixel_coordinates = None
            roi.n_coordinates = 0
        roi.props = f"{METADATA_KEY}: {json.dumps(metadata)}\n"
        yield roi
