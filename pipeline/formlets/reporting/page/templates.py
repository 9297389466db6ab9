"""The Jinja2 environment of the report, which escapes every value that is not `Markup`."""

import base64
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import jinja2.ext
from jinja2.lexer import Token, TokenStream
from markupsafe import Markup

from formlets.core.errors import format_as_flags
from formlets.core.summary_text import escape_control_characters

ASSET_DIRECTORY = Path(__file__).parent


class _StripIndentation(jinja2.ext.Extension):
    """Removes the line breaks and indentation of templates, which would become text nodes of the page."""

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for token in stream:
            yield token._replace(value=re.sub(r"\n\s*", "", token.value)) if token.type == "data" else token


environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(ASSET_DIRECTORY),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    extensions=[_StripIndentation],
    finalize=lambda value: value if isinstance(value, Markup) else escape_control_characters(str(value)),
)
environment.filters["base64"] = lambda content: Markup(base64.b64encode(content).decode())
environment.filters["format_as_flags"] = format_as_flags
environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}

macros: Any = environment.get_template("macros.html").module
"""The macros of macros.html, as functions that return `Markup`."""
