"""Write docs/api.md from the docstrings of the public functions and classes.

Run ``python docs/build_api.py`` after changing any of them. tests/test_api_page.py checks that the page is
up to date.
"""

import dataclasses
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import formlets
from formlets.core import options
from formlets.core.docstrings import document_options

PAGE = Path(__file__).with_name("api.md")
WIDTH = 110
MODULES: dict[str, ModuleType] = {
    "formlets": formlets,
    "formlets.model": formlets.model,
    "formlets.figures": formlets.figures,
}
INTRODUCTION = """\
# API reference

<!-- docs/build_api.py writes this page from the docstrings. Edit those, and then run the script. -->

This page describes every public function and class, as `help()` does in Python.
[Commands and functions](reference.md) says which function belongs to which command, and the
[glossary](glossary.md) explains the terms. The keyword arguments that many functions accept as `**options`
are listed once, under [Shared options](#shared-options)."""

# Each key is the heading of a group of options that functions accept as `**options`.
SHARED_OPTIONS = {"reading options": options.ReadOptions, "computing options": options.ComputeOptions}

_SECTION_HEADING = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)
_LIST_SECTIONS = ("Parameters", "Attributes", "Returns", "Yields", "Raises", "Warns")


def build_page() -> str:
    """Return the whole page as Markdown."""
    blocks = [INTRODUCTION, _format_contents()]
    for prefix, module in MODULES.items():
        blocks.append(f"## The module `{prefix}`")
        for name, member in _list_public_members(module):
            blocks.extend(_describe_member(f"{prefix}.{name}", member, heading="###"))
            for method_name, method in _list_documented_methods(member):
                blocks.extend(_describe_member(f"{name}.{method_name}", method, heading="####"))
    blocks.extend(_format_shared_options())
    return "\n\n".join(blocks) + "\n"


def _list_public_members(module: ModuleType) -> list[tuple[str, Any]]:
    """Return a module's functions and then its classes, each in alphabetical order."""
    members = [(name, getattr(module, name)) for name in sorted(module.__all__)]
    functions = [(name, member) for name, member in members if inspect.isfunction(member)]
    classes = [(name, member) for name, member in members if inspect.isclass(member)]
    return functions + classes


def _list_documented_methods(member: Any) -> list[tuple[str, Any]]:
    """Return a class's documented methods and properties.

    Methods inherited from scikit-learn or from another public class are documented there.
    """
    if not inspect.isclass(member):
        return []
    methods = {}
    for base in member.__mro__:
        if not base.__module__.startswith("formlets") or (base is not member and _is_public(base)):
            break
        for name, value in vars(base).items():
            is_method = inspect.isfunction(value) or isinstance(value, property | classmethod)
            if is_method and not name.startswith("_") and value.__doc__:
                methods[name] = getattr(member, name)
    return sorted(methods.items())


def _is_public(cls: type) -> bool:
    return cls.__name__ in formlets.__all__


def _format_contents() -> str:
    rows = ["| Module | Functions and classes |", "|---|---|"]
    for prefix, module in MODULES.items():
        links = [_format_link(name, f"{prefix}.{name}") for name, _ in _list_public_members(module)]
        rows.append(f"| `{prefix}` | {', '.join(links)} |")
    return "\n".join(rows)


def _format_link(text: str, section_title: str) -> str:
    return f"[`{text}`](#{section_title.replace('.', '').lower()})"


def _describe_member(section_title: str, member: Any, heading: str) -> Iterator[str]:
    """Yield the heading, the signature and the NumPy-style docstring of one function, class or property."""
    yield f"{heading} `{section_title}`"
    is_exception = inspect.isclass(member) and issubclass(member, BaseException)
    if callable(member) and not is_exception:
        yield _format_code_block(_format_signature(section_title, member))
    summary, *sections = _SECTION_HEADING.split(inspect.getdoc(member) or "")
    yield from _format_paragraphs(summary)
    if inspect.isclass(member) and _is_public(parent := member.__bases__[0]):
        yield f"It is a subclass of {_format_link(parent.__name__, f'formlets.{parent.__name__}')}."
    for section, body in itertools.batched(sections, 2, strict=True):
        yield f"**{section}**"
        if section == "Examples":
            yield _format_code_block(body.strip())
        elif section in _LIST_SECTIONS:
            yield _format_bullets(body)
        else:
            yield from _format_paragraphs(body)


def _format_signature(section_title: str, member: Any) -> str:
    """Return the signature without its annotations, since the docstring gives the types in words."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(member).parameters.values()
        if parameter.name != "self"
    ]
    return _wrap_text(f"{section_title}{inspect.Signature(parameters)}", indent="    ")


def _format_bullets(body: str) -> str:
    """Turn a section whose entries are a line of ``name : type`` and an indented description into a list."""
    bullets = []
    for entry in re.split(r"\n(?=\S)", body.strip()):
        header, _, description = entry.partition("\n")
        name, _, kind = header.partition(" : ")
        if header == "**options":
            text = f"`**options`: {_summarise_options(description)}"
        else:
            text = f"`{name}` ({kind})" if kind else f"`{name}`"
            text += f": {description}" if description.strip() else ""
        bullets.append(_wrap_text(f"- {_convert_to_markdown(text)}", indent="  "))
    return "\n".join(bullets)


def _summarise_options(description: str) -> str:
    """Replace a list of shared options by links to their groups. Options outside those groups stay."""
    listed = {entry.split()[0]: entry for entry in re.split(r"\n\s+- ", description)[1:]}
    if not listed:
        return description
    links = []
    for section_title, group in SHARED_OPTIONS.items():
        names = {option.name for option in dataclasses.fields(group)}
        if names <= listed.keys():
            links.append(f"[{section_title}](#{section_title.replace(' ', '-')})")
            listed = {name: entry for name, entry in listed.items() if name not in names}
    sentences = [f"Any of the {' and '.join(links)}."] if links else []
    for name, entry in listed.items():
        kind, _, meaning = " ".join(entry.split()).removeprefix(f"{name} : ").partition(". ")
        sentences.append(f"Also `{name}` ({kind}): {meaning}")
    return " ".join(sentences)


def _format_shared_options() -> Iterator[str]:
    yield "## Shared options"
    for section_title, group in SHARED_OPTIONS.items():
        # `document_options` lists the options that a signature has, and a group's constructor has them all.
        holder = document_options(type("Holder", (group,), {"__doc__": f"{{{group.__name__}}}"}))
        yield f"### {section_title.capitalize()}"
        yield _format_bullets(holder.__doc__ or "")


def _format_paragraphs(text: str) -> list[str]:
    return [
        _wrap_text(_convert_to_markdown(paragraph)) for paragraph in text.split("\n\n") if paragraph.strip()
    ]


def _convert_to_markdown(text: str) -> str:
    """Join the lines, use Markdown's quotes for code, and turn the names of manual pages into links."""
    text = " ".join(text.split()).replace("``", "`")
    return re.sub(r"docs/(\w+\.md)", r"[docs/\1](\1)", text)


def _wrap_text(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _format_code_block(code: str) -> str:
    return f"```text\n{code}\n```"


if __name__ == "__main__":
    PAGE.write_text(build_page(), "utf-8")
