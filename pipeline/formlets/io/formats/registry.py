"""The registry of file formats. Each has a module in `formlets.io`, which is imported on first use.

A module defines ``read_shapes(path, options)``, which yields blocks of uncleaned `Shapes`, and optionally
``write_shapes(spool, path, export)``. If a file can be read in parallel, ``plan_parts(path, options)`` lists
the parts and `read_shapes` takes one as its third argument. Image modules define
``open_file(location, options)`` instead of `read_shapes`. An unnamed shape is the only one in its file.
"""

import importlib
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from formlets.core.paths import get_suffix


@dataclass(frozen=True)
class Format:
    """A file format.

    `has_ambiguous_roles` is true if the format does not distinguish outlines from landmarks, and
    `has_typed_labels` if it distinguishes text labels from numeric ones.
    """

    name: str
    module_name: str
    suffixes: tuple[str, ...]
    write_suffixes: tuple[str, ...] = ()
    has_ambiguous_roles: bool = False
    has_typed_labels: bool = False
    is_image: bool = False
    bytes_per_second: float = 5e7

    @property
    def module(self) -> Any:
        return importlib.import_module(f"formlets.io.{self.module_name}")


DELIMITED_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_JSON = (".json", ".geojson")
_IMAGEJ = (".zip", ".roi")
_NUMPY = (".npy", ".npz")
_PARQUET = (".parquet",)
_PILLOW = (".png", ".jpg", ".jpeg", ".gif", ".bmp")
_TEXT = (*DELIMITED_SUFFIXES, ".txt", ".txt.gz", ".xy", ".dat")
FORMATS = (
    Format("text table", "formats.delimited", _TEXT, DELIMITED_SUFFIXES, has_ambiguous_roles=True),
    Format("Excel", "formats.xlsx", (".xlsx",), has_ambiguous_roles=True, bytes_per_second=5e5),
    Format("Parquet", "formats.parquet", _PARQUET, _PARQUET, has_ambiguous_roles=True, has_typed_labels=True),
    Format(
        "NumPy",
        "formats.npy",
        _NUMPY,
        _NUMPY,
        has_ambiguous_roles=True,
        has_typed_labels=True,
        bytes_per_second=1e8,
    ),
    Format("MATLAB", "formats.mat", (".mat",), has_ambiguous_roles=True, has_typed_labels=True),
    Format("TPS", "formats.tps", (".tps",), (".tps",), bytes_per_second=5e6),
    Format("NTS", "formats.nts", (".nts",), bytes_per_second=3e6),
    Format("PTS", "formats.landmark_files", (".pts",)),
    Format("ASF", "formats.landmark_files", (".asf",)),
    Format("image", "images.pillow_files", _PILLOW, (".png",), is_image=True, bytes_per_second=1e6),
    Format("TIFF", "images.tiff", (".tif", ".tiff"), is_image=True, bytes_per_second=5e7),
    Format("ImageJ ROI", "formats.imagej", _IMAGEJ, _IMAGEJ, bytes_per_second=2e6),
    Format("COCO, LabelMe or GeoJSON", "formats.json_files", _JSON, _JSON, bytes_per_second=5e6),
    Format("SVG", "formats.svg", (".svg",), (".svg",), bytes_per_second=5e5),
)
OME_ZARR = Format("OME-Zarr", "images.ome_zarr", (), is_image=True, bytes_per_second=2e8)
"""Detected by metadata, not by suffix. Its size is measured in pixels."""


def find_format(path: PurePath) -> Format | None:
    """Return the format that reads the suffix of `path`, or None."""
    suffix = get_suffix(path)
    return next((entry for entry in FORMATS if suffix in entry.suffixes), None)
