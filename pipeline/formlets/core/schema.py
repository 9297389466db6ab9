"""The variables of the table of shapes and of runs. docs/stores.md describes them for users."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from formlets._version import __version__
from formlets.core import kinds
from formlets.core.options import CodingOptions

FORMAT_VERSION = 2
PURSUIT_VERSION = 2
"""The version of the pursuit algorithm. One store never holds codes from two versions."""
PENDING, DONE, FAILED = range(3)
TEXT = np.dtype(object)
"""The dtype of text: Python strings, which pandas, scikit-learn and netCDF all accept."""


@dataclass(frozen=True)
class Variable:
    """The declaration of an array. A part of a store that was never written reads as `fill`."""

    description: str
    dtype: Any = np.float64
    fill: Any = np.nan
    dims: tuple[str, ...] = ("outline",)

    @classmethod
    def from_dtype(cls, dtype: np.dtype, description: str, dims: tuple[Any, ...] = ("outline",)) -> Variable:
        """Declare an array of `dtype`, with that dtype's default fill value."""
        if dtype.kind in "OTU":
            return cls(description, TEXT, "", dims)
        return cls(description, dtype, np.nan if dtype.kind == "f" else dtype.type(0), dims)

    def allocate(self, sizes: Mapping[str, int]) -> np.ndarray:
        """Return an array of the fill value, given the size of each dimension."""
        return np.full([sizes[dim] for dim in self.dims], self.fill, self.dtype)


def _declare_text(description: str) -> Variable:
    return Variable(description, TEXT, "")


def _declare_per_formlet(description: str, *dims: str) -> Variable:
    return Variable(description, dims=("outline", "formlet", *dims))


LABEL_DESCRIPTION = "a label of the shape"
IDENTIFIERS = ("name", "source", "id")
"""The columns that identify a row's shape. `name` is the index of every table."""
COLUMNS = {
    "name": _declare_text("the shape's name, which is unique within one reading"),
    "source": _declare_text("the absolute path of the file that the shape came from"),
    "id": _declare_text("the shape's id or label value within its file"),
    "y_down": Variable("whether the input's y axis points down", np.bool_, False),
    "unit": _declare_text("the unit of the input's coordinates, if the file gives one"),
    "flags": _declare_text("what was repaired or is in doubt"),
    "message": _declare_text("why the shape cannot be used"),
}
FLAGS = (
    *("repaired", "slivers", "specks", "cut", "closed", "unscaled", "missing", "completed", "placeholders"),
    *("crowd", "renamed", "unlabelled", "unread", "truncated", "imputed", "crossing", "unfaithful"),
    "joined",
)
"""The values that the column `flags` can contain. docs/inputs.md explains them."""
GEOMETRY = _declare_text("the shape's input rings, packed as text")
CODING_METHOD = "coding_method"
INPUT_MESSAGE = "input_message"
"""The name of the column `message` in a run or a sweep, where `message` holds encoding errors."""

FORMLET_VARIABLES = {
    "center": _declare_per_formlet("the formlet's centre", "xy"),
    "scale": _declare_per_formlet("the formlet's scale"),
    "gain": _declare_per_formlet("the formlet's gain"),
    "direction": _declare_per_formlet("the direction of the formlet's lobe, in radians; or π/2 for a twist"),
    "concentration": _declare_per_formlet("how narrow the formlet's lobe is"),
    "error_history": _declare_per_formlet("the estimated error when pursuit had this many formlets"),
}
RING_CODE = FORMLET_VARIABLES | {
    "embryo": Variable("the ellipse: centre, cosine term, sine term", dims=("outline", "term", "xy")),
    "frame": Variable("the map from the code's plane to the input's", dims=("outline", "xy", "affine")),
    "error": Variable("the distance from curve to curve, with the outline at a standard size"),
}
ANGULAR = ("direction", "concentration")
"""The oriented basis has both of these, the twisted basis the first, and the others neither."""
STATUS = Variable("0 pending, 1 done, 2 failed", np.uint8, PENDING)
SECONDS = Variable("processor time, shared evenly within a batch")
WHOLE_SHAPE = {
    "overlap": Variable("the decoded shape's intersection over union with the input"),
    "formlet_count": Variable("the most formlets that one of the shape's rings has", np.int16, 0),
}
"""Runs of pursuit version 1 lack these variables."""
_OUTCOME = {
    "further_rings": _declare_text("the codes of the shape's holes and further parts, packed as text"),
    "message": _declare_text("why the shape has no code"),
    "status": STATUS,
}

POSE = {
    "center_x": "where the aligned shape's origin lies in the input",
    "center_y": "where the aligned shape's origin lies in the input, with y up",
    "zoom": "the scale factor from the aligned shape to the input",
    "angle": "the rotation from the aligned shape to the input, in radians",
    "mirrored": "whether the aligned shape is a mirror image",
    "y_down": COLUMNS["y_down"].description,
    "centroid_size": "the root of the points' summed squared distances from their mean",
}
MEASURES = {
    "area": "the area of all parts, less the holes, in the input's units",
    "perimeter": "the length of all parts and holes, in the input's units",
    "solidity": "the area over that of the convex hull",
    "elongation": "1 - minor / major axis of the ellipse with the same second moments",
}

TEMPLATE_PREFIX = "template_"
"""The prefix of a model's variables that hold the template for matching new shapes."""

CHECKSUM_GROUP = "checksums"
WORK_GROUP = "work"
CELL_GROUP = "cells"

_RESERVED_IN_EVERY_TABLE = {
    *(*COLUMNS, *RING_CODE, *_OUTCOME, INPUT_MESSAGE, "geometry", "ring", "basis", CODING_METHOD, "seconds"),
    *("outline", "shape", "boundary", "hole", "parent", "point", "points", "formlet", "xy", "term", "affine"),
    *(CHECKSUM_GROUP, WORK_GROUP, CELL_GROUP, "zarr.json"),
}


def get_reserved_names(attributes: Mapping[str, Any], row_dimension: str) -> set[str]:
    """Return the names that labels must not take in a dataset with these attributes and row dimension."""
    kind = kinds.get_kind(attributes)
    if kind is None or kind.row_dimension != row_dimension:
        kind = kinds.MODEL if row_dimension == "shape" else kinds.RUN
    names = _RESERVED_IN_EVERY_TABLE | kind.variables
    if kind is kinds.SWEEP:
        for axis, steps in attributes["vary"].items():
            names |= {axis, *steps[0]}
    return names


def assign_label_variable_names(labels: Iterable[str], reserved: Iterable[str]) -> dict[str, str]:
    """Map each label to a variable name that is a valid directory name, and unique ignoring case."""
    names = {}
    used_names = {name.casefold() for name in reserved}
    for label in labels:
        name = re.sub(r'[\x00-\x1f/\\:*?"<>|]|[. ]$', "_", label)[:60]
        while not name or name.casefold() in used_names or name.startswith((".", "__", TEMPLATE_PREFIX)):
            name = f"label_{name}"
        names[label] = name
        used_names.add(name.casefold())
    return names


def get_column_variables(store_kind: str) -> dict[str, str]:
    """Return the variable that holds each of the `COLUMNS` in a dataset of this kind."""
    kind = kinds.KINDS.get(store_kind)
    renamed = {"message": INPUT_MESSAGE} if kind and kind.has_codes else {}
    return {column: renamed.get(column, column) for column in COLUMNS}


def get_code_variables(basis: str) -> dict[str, Variable]:
    """Return the variables that encoding adds to each row of a run."""
    absent = ANGULAR[{"oriented": 2, "twisted": 1}.get(basis, 0) :]
    ring_code = {name: variable for name, variable in RING_CODE.items() if name not in absent}
    return ring_code | WHOLE_SHAPE | _OUTCOME


def get_constant_variables(basis: str, method: str) -> dict[str, Variable]:
    """Return the variables of a run that have their fill value in every row.

    The basis and the method are variables, because concatenating runs discards attributes that differ.
    """
    return {
        "basis": Variable("the family of the code's formlets", TEXT, basis),
        CODING_METHOD: Variable("the method that found the code", TEXT, method),
        "ring": Variable("the ring that this row's code describes: 0, the main outline", np.int32, 0),
    }


def build_code_coordinates(formlets: int) -> dict[str, np.ndarray]:
    """Return the coordinates of a run's other dimensions."""
    return {
        "formlet": np.arange(1, formlets + 1),
        "xy": np.array(["x", "y"], TEXT),
        "term": np.array(["center", "cos", "sin"], TEXT),
    }


def get_code_sizes(rows: int, formlets: int) -> dict[str, int]:
    """Return the size of each dimension of a run."""
    return {"outline": rows, "formlet": formlets, "xy": 2, "term": 3, "affine": 3}


def build_header(store_kind: str, fingerprint: str, settings: CodingOptions | None = None) -> dict[str, Any]:
    """Return the attributes that identify a store: its kind, versions, settings and input fingerprint."""
    coding = {"settings": asdict(settings), "basis": settings.basis} if settings else {"settings": {}}
    versions = {"format_version": FORMAT_VERSION, "version": __version__}
    return {"kind": store_kind, **versions, **coding, "fingerprint": fingerprint}
