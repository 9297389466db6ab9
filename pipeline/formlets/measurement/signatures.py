"""The signatures of shapes, and the records that distances are computed from."""

from collections.abc import Iterator

import numpy as np
import xarray

from formlets.core.measures import Regions
from formlets.core.shapes import Shapes
from formlets.engine.chunks import map_shapes
from formlets.kernels.features.descriptors import DESCRIPTOR_POINTS, TERMS, describe_points
from formlets.kernels.features.elastic_distance import as_integers
from formlets.kernels.features.sampling import sample_standard_curves
from formlets.kernels.features.signals import compute_signals
from formlets.kernels.features.signature import OUTLINE_COLUMNS, summarise_signals

SIGNATURE_COLUMNS = tuple(
    f"signature_{name}" for name in (*OUTLINE_COLUMNS, "hole_share", "other_part_share")
)
SIGNATURE_SECONDS = 1e-4
RECORD_SECONDS = 2.5e-4
_RECORD_WIDTH = -(-len(OUTLINE_COLUMNS) // 16) * 16
"""A record's signature is zero-padded to a multiple of the SIMD width."""
RECORD_OUTPUTS = {
    "signature": ({"feature": _RECORD_WIDTH}, np.int16),
    "descriptors": ({"term": TERMS, "place": DESCRIPTOR_POINTS}, np.int16),
    "message": ({}, object),
}
_BATCH = 32
"""The signals of this many outlines fit in the CPU cache."""
_NO_OUTLINE = "is an open curve or a set of landmarks, and has no outline to measure."


def build_failure_messages(shapes: Shapes, regions: Regions) -> np.ndarray:
    """Return each shape's error message, which is empty if it can be measured."""
    messages = np.where(shapes.usable, _NO_OUTLINE, shapes.columns["message"])
    messages[regions.rows] = ""
    return messages


def compute_signatures(shapes: Shapes) -> np.ndarray:
    """Return a row of the `SIGNATURE_COLUMNS` for each shape. It is NaN for one without a usable outline."""
    regions = Regions(shapes)
    signatures = np.full((len(shapes), len(SIGNATURE_COLUMNS)), np.nan, np.float32)
    for rows, curves in _iter_curve_batches(regions):
        signatures[rows, : len(OUTLINE_COLUMNS)] = summarise_signals(*compute_signals(curves))
    signatures[regions.rows, len(OUTLINE_COLUMNS) :] = regions.compute_hole_and_part_fractions()
    return signatures


def build_signature_variable(table: xarray.Dataset, dimension: str) -> xarray.Variable:
    """Return the signatures of `table` as a variable over ``("shape", dimension)``."""
    outputs = {"signature": ({dimension: len(SIGNATURE_COLUMNS)}, np.float32)}
    return map_shapes(_compute_signature_outputs, table, outputs)["signature"]


def _compute_signature_outputs(shapes: Shapes) -> dict[str, np.ndarray]:
    return {"signature": compute_signatures(shapes)}


def compute_records(shapes: Shapes) -> dict[str, np.ndarray]:
    """Compute the `RECORD_OUTPUTS` of each shape. They are 0 for a shape with an error message."""
    regions = Regions(shapes)
    signatures = np.zeros((len(shapes), _RECORD_WIDTH), np.int16)
    descriptors = np.zeros((len(shapes), TERMS, DESCRIPTOR_POINTS), np.int16)
    for rows, curves in _iter_curve_batches(regions):
        signals, lengths = compute_signals(curves)
        signatures[rows, : len(OUTLINE_COLUMNS)] = as_integers(summarise_signals(signals, lengths))
        descriptors[rows] = as_integers(describe_points(curves, signals))
    messages = build_failure_messages(shapes, regions)
    return {"signature": signatures, "descriptors": descriptors, "message": messages}


def _iter_curve_batches(regions: Regions) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    outlines = regions.get_main_outlines()
    for start in range(0, len(outlines), _BATCH):
        stop = start + _BATCH
        yield regions.rows[start:stop], sample_standard_curves(outlines.slice_rings(start, stop))
