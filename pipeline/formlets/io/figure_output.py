"""Write Matplotlib figures as PNG, SVG or PDF."""

import io
import os
from pathlib import Path
from typing import Any

from formlets.core.errors import OptionError, ignore_warnings
from formlets.core.kinds import KINDS
from formlets.core.paths import Location, get_suffix
from formlets.io.formats.export_signature import Signature
from formlets.storage.atomic import write_file_atomically

_SUFFIXES = (".png", ".svg", ".pdf")
_DPI = 200


def check_figure_output(output: Location | None) -> None:
    """Raise `OptionError` unless `output` is None or a local path with a figure suffix."""
    if output is not None and (get_suffix(Path(output)) not in _SUFFIXES or "://" in os.fspath(output)):
        raise OptionError(f"`figure` must be a .png, .svg or .pdf file, not {output}.")


def render_figure(figure: Any, suffix: str) -> bytes:
    """Return the file contents of a figure, with a signature that prevents it from being read as shapes.

    Text remains editable in SVG and PDF.
    """
    import matplotlib

    metadata: dict[str, Any] = {"Software" if suffix == ".png" else "Creator": Signature.PREVIEW.value}
    # Omitting the date and fixing the ids makes the output reproducible.
    metadata |= {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}.get(suffix, {})
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "formlets", "pdf.fonttype": 42}
    # Shape names may contain glyphs that the font lacks.
    with matplotlib.rc_context(settings), ignore_warnings(message="Glyph"):
        figure.savefig(file := io.BytesIO(), format=suffix[1:], dpi=_DPI, metadata=metadata)
    return file.getvalue() + f"<!-- {Signature.PREVIEW} -->\n".encode() * (suffix == ".svg")


def write_result_figure(result: Any, output: Location | None) -> None:
    """Save the figure that the kind of the dataset `result` declares, unless `output` is None."""
    if output is not None:
        figure = KINDS[result.attrs["kind"]].resolve("figure")(result)
        with write_file_atomically(path := Path(output).expanduser()) as temporary_path:
            temporary_path.write_bytes(render_figure(figure, get_suffix(path)))
