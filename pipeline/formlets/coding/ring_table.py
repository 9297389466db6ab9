"""A run's codes with a row for each ring, for decoding and for export."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import xarray

from formlets.coding.run_dataset import Values, get_basis_name, read_outcomes, read_status
from formlets.core import schema
from formlets.core.dataset import iter_row_blocks
from formlets.core.errors import FormletsError
from formlets.core.labels import as_text
from formlets.core.shapes import Shapes, find_ring_parents
from formlets.storage.further_rings import FurtherRing, unpack_further_rings

if TYPE_CHECKING:
    import pyarrow

    from formlets.io.tables.arrow_tables import Escape


@dataclass(frozen=True)
class RingTable:
    """The rings of some shapes of a run, each shape's main outline first.

    Attributes
    ----------
    shapes : Shapes
        The shapes' columns and labels, with a message for those that have no code.
    owners, indices, parents : ndarray of int
        For each ring: its shape's row, its index in that shape, and the index of its enclosing part or −1.
    codes : dict of ndarray
        The variables of `schema.RING_CODE`. They are NaN for a ring that is stored as vertices.
    vertices : dict of ndarray
        The vertices of those rings, by their row in this table.
    """

    shapes: Shapes
    owners: np.ndarray
    indices: np.ndarray
    parents: np.ndarray
    codes: Values
    vertices: dict[int, np.ndarray]

    @classmethod
    def from_run(cls, run: xarray.Dataset) -> RingTable:
        """Load the rings of a run that `as_run` has validated."""
        shapes = read_outcomes(run)
        further_rings = [*map(_unpack_rings, as_text(run["further_rings"].values), shapes.names, strict=True)]
        ring_counts = 1 + np.array([*map(len, further_rings)], int)
        main_rings = np.cumsum(ring_counts) - ring_counts
        owners = np.repeat(np.arange(len(shapes)), ring_counts)
        indices = np.arange(len(owners)) - main_rings[owners]
        parents = np.full(len(owners), -1)
        names = [name for name in schema.get_code_variables(get_basis_name(run)) if name in schema.RING_CODE]
        codes = {name: run[name].values[owners] for name in names}
        for values in codes.values():
            values[indices > 0] = np.nan

        vertices = {}
        for main_ring, rings in zip(main_rings.tolist(), further_rings, strict=True):
            if rings:
                holes = [False, *(ring.hole for ring in rings)]
                parents[main_ring : main_ring + len(holes)] = find_ring_parents(holes)
            for row, ring in enumerate(rings, main_ring + 1):
                if ring.vertices is not None:
                    vertices[row] = ring.vertices
                elif ring.code is not None:
                    _put_code(codes, row, ring.code)
        return cls(shapes, owners, indices, parents, codes, vertices)

    def get_key_columns(self) -> Values:
        """Return the columns that identify each ring."""
        names = self.shapes.columns["name"][self.owners]
        return {"name": names, "ring": self.indices, "hole": self.parents >= 0, "parent": self.parents}


def _unpack_rings(text: str, name: str) -> list[FurtherRing]:
    try:
        return unpack_further_rings(text)
    except ValueError, IndexError:
        raise FormletsError(f"The 'further_rings' of {name!r} are damaged or were edited.") from None


def _put_code(codes: Values, row: int, code: Values) -> None:
    """Write `code` to `row`. Lengths may differ if the run was truncated or concatenated with another."""
    for name, values in codes.items():
        if name in schema.FORMLET_VARIABLES:
            count = min(values.shape[1], len(code[name]))
            values[row, :count] = code[name][:count]
        else:
            values[row] = code[name]


def build_ring_dataset(run: xarray.Dataset) -> xarray.Dataset:
    """Return the codes of all rings, along the dimension `boundary`."""
    rings = RingTable.from_run(run)
    variables = {
        name: (("boundary", *schema.RING_CODE[name].dims[1:]), values, run[name].attrs)
        for name, values in rings.codes.items()
    }
    coordinates = {name: ("boundary", values) for name, values in rings.get_key_columns().items()}
    return xarray.Dataset(variables, coordinates | schema.build_code_coordinates(run.sizes["formlet"]))


def iter_code_tables(run: xarray.Dataset, escape: "Escape") -> Iterator["pyarrow.Table"]:
    """Yield flat tables with one row per ring and one column per code parameter."""
    from formlets.io.tables.arrow_tables import build_result_table

    for block in iter_row_blocks(run):
        rings = RingTable.from_run(block)
        columns = rings.get_key_columns()
        columns |= {"hole": columns["hole"].astype(np.int8), "status": read_status(block)[rings.owners]}
        columns["error"] = rings.codes["error"]
        if "overlap" in block:
            columns["overlap"] = block["overlap"].values[rings.owners]
        labels = {label: values[rings.owners] for label, values in rings.shapes.labels.items()}
        yield build_result_table(columns, labels, _flatten_codes(rings.codes), escape)


def _flatten_codes(codes: Values) -> Values:
    columns: Values = {}
    terms = {
        "embryo": (("center", "cos", "sin"), codes["embryo"]),
        "frame": (("from_x", "from_y", "offset"), codes["frame"].swapaxes(1, 2)),
    }
    for name, (term_names, values) in terms.items():
        for index, term_name in enumerate(term_names):
            columns[f"{name}_{term_name}_x"], columns[f"{name}_{term_name}_y"] = values[:, index].T
    formlets = {"center_x": codes["center"][..., 0], "center_y": codes["center"][..., 1]}
    formlets |= {name: codes[name] for name in ("scale", "gain", *schema.ANGULAR) if name in codes}
    for index in range(codes["gain"].shape[1]):
        columns |= {f"{name}_{index + 1}": values[:, index] for name, values in formlets.items()}
    return columns
