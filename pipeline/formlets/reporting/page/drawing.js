// Shared widget helpers. User-supplied text only goes into textContent. Drawings carry their styles as
// attributes, so that a copied or downloaded SVG looks the same.
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SVG_TAGS = ["svg", "g", "path", "circle", "text", "rect"];

function addElement(parent, tag, attributes = {}, text = "") {
  const node = SVG_TAGS.includes(tag) ? document.createElementNS(SVG_NAMESPACE, tag) : document.createElement(tag);
  setAttributes(node, attributes);
  node.textContent = text;
  return parent.appendChild(node);
}

function setAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
}

// A browser would restore a control's value after Back, but not the matching drawing.
function addControl(parent, labelText, tag, attributes = {}) {
  return addElement(addElement(parent, "label", {}, `${labelText} `), tag, { autocomplete: "off", ...attributes });
}

function addSelect(parent, labelText, options, selectedIndex = 0) {
  const select = addControl(parent, labelText, "select");
  options.forEach((option, index) => addElement(select, "option", { value: index }, option));
  select.value = selectedIndex;
  return select;
}

// Draws an optional grey background shape, and returns the path element of the line over it.
function addShape(parent, backgroundPath = "") {
  const svg = addElement(parent, "svg", { xmlns: SVG_NAMESPACE, viewBox: "0 0 1000 1000", "aria-hidden": true });
  const isOutline = backgroundPath.endsWith("Z");
  addElement(svg, "path", { d: backgroundPath, fill: "#dfe4ea", "fill-rule": "evenodd", stroke: isOutline ? "none" : "#9aa3ad", "stroke-width": 8 });
  return addElement(svg, "path", { fill: "none", stroke: "#d55e00", "stroke-width": 9, "stroke-linejoin": "round" });
}
