"""Export settings, and the signatures by which input discovery recognises files that formlets wrote."""

import enum
import gzip
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from formlets.core.paths import get_suffix
from formlets.io.formats.registry import DELIMITED_SUFFIXES

_SIGNATURE_SEARCH_BYTES = 512
"""Writers put the signature within this many bytes of the start or end of the file."""
_FIRST_SIGNATURE_COLUMN = 2
_RESULT_SIGNATURE_COLUMN = 1
"""Column quoted in a table that has no row per shape, or too few columns for the other signatures."""
_NEEDS_QUOTES = re.compile(r'[,\t"\r\n]')
_CELL = re.compile(r'(?:"[^"]*")+|[^,\t\r\n]+')


class Signature(enum.StrEnum):
    """The kind of an exported file. The value is stored in an otherwise unused field of the format."""

    SHAPES = "written by formlets: shapes"
    """Converted or generated shapes."""
    ONE_OF_SET = "written by formlets: one of a set"
    """The same, in a directory with one file per shape."""
    DERIVED = "written by formlets: derived from its input"
    """A result, or a copy of shapes in the same directory."""
    PREVIEW = "written by formlets: a preview"
    """A preview image or figure, which contains no shapes to read."""


@dataclass(frozen=True)
class RenderSettings:
    """Settings for rendering shapes as images. With `has_shared_scale`, all files of a set use one scale."""

    image_size: int | None = None
    antialias: bool = False
    has_shared_scale: bool = False


@dataclass(frozen=True)
class ExportSettings:
    """Settings for writing one file.

    `is_one_of_set` means one file per shape. `extent` is the minimum length that an image spans, in the
    units of the shapes.
    """

    signature: Signature
    render_settings: RenderSettings = RenderSettings()
    is_one_of_set: bool = False
    extent: float = 0.0


def format_signed_header(column_names: Sequence[str], separator: str, signature: Signature) -> str:
    """Return a header line that encodes `signature` as redundant quotes around one column name.

    Delimited text has no metadata field. Readers ignore the quotes, and other writers quote all or none.
    """
    quoted_index = _FIRST_SIGNATURE_COLUMN + list(Signature).index(signature)
    if signature == Signature.DERIVED and (column_names[0] != "name" or len(column_names) <= quoted_index):
        quoted_index = _RESULT_SIGNATURE_COLUMN
    cells = [
        '"' + name.replace('"', '""') + '"' if index == quoted_index or _NEEDS_QUOTES.search(name) else name
        for index, name in enumerate(column_names)
    ]
    return separator.join(cells) + "\n"


def read_signature(path: Path) -> Signature | None:
    """Return the signature of a file, or None if it is unsigned or unreadable."""
    try:
        if get_suffix(path) in DELIMITED_SUFFIXES:
            return _read_table_signature(path)
        text = _read_parquet_generator(path) if get_suffix(path) == ".parquet" else _read_head_and_tail(path)
    except OSError, EOFError, ValueError, zlib.error:
        return None
    return next((signature for signature in Signature if signature.encode() in text), None)


def _read_table_signature(path: Path) -> Signature | None:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        header = file.readline(_SIGNATURE_SEARCH_BYTES).decode("latin-1")
    cells = _CELL.findall(header)[: _FIRST_SIGNATURE_COLUMN + list(Signature).index(Signature.PREVIEW)]
    quoted = [i for i, cell in enumerate(cells) if cell[0] == '"' and not _NEEDS_QUOTES.search(cell[1:-1])]
    if cells[:1] == ["name"] and len(quoted) == 1 and quoted[0] >= _FIRST_SIGNATURE_COLUMN:
        return list(Signature)[quoted[0] - _FIRST_SIGNATURE_COLUMN]
    return Signature.DERIVED if quoted == [_RESULT_SIGNATURE_COLUMN] else None


def _read_parquet_generator(path: Path) -> bytes:
    import pyarrow.parquet

    return bytes((pyarrow.parquet.read_schema(path).metadata or {}).get(b"generator", b""))


def _read_head_and_tail(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(_SIGNATURE_SEARCH_BYTES)
        file.seek(max(file.seek(0, os.SEEK_END) - _SIGNATURE_SEARCH_BYTES, 0))
        # ImageJ stores text as UTF-16.
        return (start + file.read()).replace(b"\0", b"")
