"""Content hashes that identify the shapes from which a result was computed."""

import hashlib
import json
from collections.abc import Iterable

import numpy as np

from formlets.core.labels import as_text
from formlets.core.packing import pack_geometry
from formlets.core.shapes import Shapes


def hash_shapes(blocks: Iterable[Shapes]) -> str:
    """Hash the geometry, labels and all columns except `source`, independently of the block boundaries."""
    geometry = hashlib.sha256()
    table = hashlib.sha256()
    for block in blocks:
        for record in pack_geometry(block):
            geometry.update(record)
        columns = [values.tolist() for name, values in block.columns.items() if name != "source"]
        labels = [[f"{label}={text}" for text in as_text(values)] for label, values in block.labels.items()]
        for row in zip(*columns, *labels, strict=True):
            table.update(repr(row).encode(errors="replace"))
    return hashlib.sha256(geometry.digest() + table.digest()).hexdigest()


def hash_outlines(shapes: Shapes) -> list[bytes]:
    """Return for each shape a digest of the data that its code depends on: its geometry and `y_down`."""
    records = zip(pack_geometry(shapes), shapes.columns["y_down"].tolist(), strict=True)
    return [hashlib.sha256(record).digest()[:16] + bytes([y_down]) for record, y_down in records]


def hash_statistics(names: np.ndarray, errors: np.ndarray) -> str:
    """Hash the shapes' `names` and `errors`. A code's error is a proxy for its outline and settings."""
    rows = sorted(zip(names.tolist(), errors.tolist(), strict=True))
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()
