"""Write shapes or a table of results in the format of the output path's suffix."""

import importlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from formlets.core.errors import FormatError, OptionError, require_extra
from formlets.core.names import FileNameAllocator
from formlets.core.paths import get_suffix
from formlets.core.shapes import Shapes
from formlets.core.spool import Spool
from formlets.engine.executor import Executor
from formlets.io.formats.export_signature import ExportSettings, RenderSettings, Signature
from formlets.io.formats.registry import DELIMITED_SUFFIXES, FORMATS, Format
from formlets.storage.atomic import write_directory_atomically, write_file_atomically

STORE_SUFFIX = ".zarr"
IMAGE_SUFFIXES = (".png", ".svg")
_FORMAT_BY_SUFFIX = {suffix: entry for entry in FORMATS for suffix in entry.write_suffixes}
_TABLE_WRITERS = dict.fromkeys(DELIMITED_SUFFIXES, "delimited")
_TABLE_WRITERS |= {".parquet": "parquet", ".xlsx": "xlsx", ".h5ad": "h5ad"}
# Only image compression releases the GIL, so more threads do not help.
_MAX_THREADS = 3


def resolve_output_path(output: str | os.PathLike[str]) -> Path:
    """Return the path to write. A directory resolves to directory/*.png: one PNG mask per shape."""
    path = Path(output).expanduser()
    return path / "*.png" if os.fspath(output).endswith(("/", os.sep)) or path.is_dir() else path


def is_writable(path: Path) -> bool:
    """Return whether any format writes the suffix of `path`."""
    return get_suffix(path) in _FORMAT_BY_SUFFIX


def get_output_format(path: Path) -> Format:
    """Return the format that writes the suffix of `path`, or raise `OptionError`."""
    if entry := _FORMAT_BY_SUFFIX.get(get_suffix(path)):
        return entry
    suffixes = ", ".join([*_FORMAT_BY_SUFFIX, STORE_SUFFIX])
    raise OptionError(f"Cannot infer a format from the name {path}. End it in {suffixes} or /.")


def load_table_writer(path: Path) -> Any:
    """Import and return the module that writes result tables with the suffix of `path`."""
    suffix = get_suffix(path)
    if suffix not in _TABLE_WRITERS:
        suffixes = ".csv, .tsv, .parquet, .xlsx or .h5ad"
        raise OptionError(f"This result is a table, so {path} must end in {suffixes}.")
    if suffix == ".h5ad":
        for library in ("h5py", "anndata"):
            require_extra("hdf5", library, f"Writing {path}")
    return importlib.import_module(f"{__package__}.{_TABLE_WRITERS[suffix]}")


def write_results(make_tables: Callable[[Callable[[str], str]], Iterable[Any]], path: Path) -> None:
    """Write the Arrow tables that `make_tables` returns when passed the format's `escape_text`."""
    writer = load_table_writer(path)
    with write_file_atomically(path) as temporary_path:
        writer.write_tables(make_tables(writer.escape_text), temporary_path, Signature.DERIVED)


def write_shapes(
    blocks: Iterable[Shapes], path: Path, is_derived: bool, render_settings: RenderSettings, threads: int
) -> None:
    """Write the usable shapes to one file, or one file per shape for a path such as directory/*.png."""
    writer = get_output_format(path).module
    is_set = path.name.startswith("*.")
    usable_blocks = (block if block.usable.all() else block[block.usable] for block in blocks)
    with (
        write_directory_atomically(path.parent) if is_set else write_file_atomically(path) as temporary_path,
        Spool(usable_blocks, temporary_path.parent) as spool,
    ):
        if not spool.shape_count:
            raise FormatError("was not written: there is no usable shape.")
        signature = Signature.ONE_OF_SET if is_set else Signature.SHAPES
        if is_derived or _is_in_source_directory(path, spool.sources):
            signature = Signature.DERIVED
        extent = max(map(_compute_max_extent, spool)) if is_set and render_settings.has_shared_scale else 0
        export = ExportSettings(signature, render_settings, is_set, extent)
        if not is_set:
            writer.write_shapes(spool, temporary_path, export)
            return

        def write_single_shape(shape: Shapes, stem: str) -> None:
            writer.write_shapes(Spool([shape]), temporary_path / (stem + path.name[1:]), export)

        allocate_stem = FileNameAllocator()
        executor = Executor.from_thread_count(min(threads, _MAX_THREADS))
        for block in spool:
            shapes = (block[row : row + 1] for row in range(len(block)))
            list(executor.map(write_single_shape, shapes, map(allocate_stem, block.names)))


def _compute_max_extent(shapes: Shapes) -> float:
    bounds = shapes.rings.compute_bounds()
    return float((bounds[:, 2:] - bounds[:, :2]).max(initial=0))


def _is_in_source_directory(path: Path, sources: set[str]) -> bool:
    """Return whether `path` is in the directory of a single source, or under the common one of several."""
    directories = {Path(source).parent for source in sources if Path(source).is_absolute()}
    if len({directory.anchor for directory in directories}) != 1:
        return False
    directory = Path(os.path.commonpath(directories)).resolve()
    path = path.resolve()
    return path.is_relative_to(directory) if len(sources) > 1 else path.parent == directory
