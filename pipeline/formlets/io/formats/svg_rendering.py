"""Rewrite an SVG document so that svgelements yields the same geometry as a browser renders."""

import copy
import itertools
from xml.etree import ElementTree

import cssselect2
import svgelements
import tinycss2

NAMESPACE = "http://www.w3.org/2000/svg"
_LINKS = ("href", "{http://www.w3.org/1999/xlink}href")
_NON_RENDERED_TAGS = ("symbol", "mask", "marker", "clipPath", "pattern", "foreignObject", "metadata")
_DESCRIPTIONS = ("title", "desc", "metadata")
_VIEWPORT = ("x", "y", "width", "height")


def get_local_tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def apply_rendering_rules(root: ElementTree.Element) -> None:
    """Convert styles to attributes, expand symbols, and move non-rendered elements into <defs>."""
    _apply_styles(root)
    by_id = {f"#{element.get('id')}": element for element in root.iter()}
    _expand_symbols(root, by_id, _get_viewport_size(root))
    for parent in list(root.iter()):
        has_selected_child = False
        for index, element in enumerate(parent):
            is_rendered = _are_conditions_met(element) and not has_selected_child
            if is_rendered and get_local_tag(parent) == "switch":
                has_selected_child = get_local_tag(element) not in _DESCRIPTIONS
            if is_zero(element.get("opacity")):
                element.set("display", "none")
            if not is_rendered or get_local_tag(element) in _NON_RENDERED_TAGS:
                # A <use> may still refer to its contents.
                parent[index] = ElementTree.Element(f"{{{NAMESPACE}}}defs")
                parent[index].append(element)


def is_zero(value: object) -> bool:
    """Return whether an opacity or a width is a number or percentage <= 0, which hides its element."""
    try:
        return float(str(value).strip().removesuffix("%")) <= 0
    except ValueError:
        return False


def _are_conditions_met(element: ElementTree.Element) -> bool:
    """Evaluate conditional attributes. Illustrator's first <switch> child requires a private extension."""
    languages = [language.strip()[:2] for language in element.get("systemLanguage", "en").split(",")]
    return "requiredExtensions" not in element.attrib and "en" in languages


def _apply_styles(root: ElementTree.Element) -> None:
    sheets = [element for element in root.iter() if get_local_tag(element) == "style"]
    matcher = cssselect2.Matcher()
    for sheet in sheets:
        for rule in tinycss2.parse_stylesheet(sheet.text or "", skip_comments=True, skip_whitespace=True):
            for selector in _compile_selectors(rule):
                matcher.add_selector(selector, _parse_declarations(rule.content))
        sheet.text = ""
    if sheets:
        for wrapper in cssselect2.ElementWrapper.from_xml_root(root).iter_subtree():
            matches = (declarations for _, _, pseudo, declarations in matcher.match(wrapper) if not pseudo)
            _apply_declarations(wrapper.etree_element, [*itertools.chain.from_iterable(matches)])
    for element in root.iter():
        if "style" in element.attrib:
            _apply_declarations(element, [])


def _compile_selectors(rule: tinycss2.ast.Node) -> list:
    try:
        return cssselect2.compile_selector_list(rule.prelude) if rule.type == "qualified-rule" else []
    except cssselect2.SelectorError:
        # Browsers also skip rules with an invalid selector.
        return []


def _parse_declarations(content: object) -> list[tuple[bool, str, str]]:
    """Return (important, name, value) for each CSS declaration in `content`."""
    parsed = (node for node in tinycss2.parse_blocks_contents(content) if node.type == "declaration")
    named = (n for n in parsed if n.lower_name.replace("-", "").isalpha() and n.lower_name[0] != "-")
    return [(node.important, node.lower_name, tinycss2.serialize(node.value).strip()) for node in named]


def _apply_declarations(element: ElementTree.Element, from_sheets: list[tuple[bool, str, str]]) -> None:
    declarations = from_sheets + _parse_declarations(element.attrib.pop("style", ""))
    for _, name, value in sorted(declarations, key=lambda declaration: declaration[0]):
        if value.lower() == "inherit":
            element.attrib.pop(name, None)
        else:
            element.set(name, value.lower() if name in ("display", "visibility", "fill-rule") else value)


def _get_viewport_size(root: ElementTree.Element) -> tuple[float, float]:
    if "viewBox" in root.attrib:
        box = svgelements.Viewbox(root.attrib["viewBox"])
        return box.width, box.height
    return _parse_length(root.get("width", "100%"), 1000), _parse_length(root.get("height", "100%"), 1000)


def _parse_length(text: str, reference_length: float) -> float:
    return float(svgelements.Length(text).value(ppi=96, relative_length=reference_length, font_size=16))


def _expand_symbols(
    parent: ElementTree.Element, by_id: dict[str, ElementTree.Element], viewport: tuple[float, float]
) -> None:
    """Replace each <use> of a <symbol> or nested <svg> with a group scaled to the size of the <use>."""
    for element in parent:
        target = by_id.get(next((element.attrib[link] for link in _LINKS if link in element.attrib), ""))
        is_use = get_local_tag(element) == "use"
        if is_use and target is not None and get_local_tag(target) in ("symbol", "svg"):
            lengths = (element.get(side) or target.get(side, "100%") for side in ("width", "height"))
            size = [*map(_parse_length, lengths, viewport, strict=True)]
            x, y = map(_parse_length, (element.get(axis, "0") for axis in "xy"), viewport, strict=True)
            transform = f"{element.get('transform', '')} translate({x!r} {y!r})"
            if "viewBox" in target.attrib:
                box = svgelements.Viewbox(target.attrib["viewBox"])
                transform += " " + box.viewbox_transform(
                    0, 0, *size, box.x, box.y, box.width, box.height, target.get("preserveAspectRatio")
                )
            attributes = {key: value for key, value in element.items() if key not in (*_LINKS, *_VIEWPORT)}
            styles = {k: v for k, v in target.items() if k not in (*_VIEWPORT, "id", "viewBox", "display")}
            element.clear()
            element.tag = f"{{{NAMESPACE}}}g"
            element.attrib = attributes | {"transform": transform}
            if not min(size) > 0:
                element.set("display", "none")
            ElementTree.SubElement(element, element.tag, styles).extend(map(copy.deepcopy, target))
        _expand_symbols(element, by_id, viewport)
