// The score plot. The controls hold all its state except the selected shape.
const PLOT = { side: 520, left: 62, top: 8, inner: 450 };
const MARKER_PATHS = {
  o: "M-1,0a1,1 0 1 0 2,0a1,1 0 1 0 -2,0",
  "^": "M0,-1.2L1.15,0.9H-1.15Z",
  s: "M-0.9,-0.9H0.9V0.9H-0.9Z",
  D: "M0,-1.25L1.25,0L0,1.25L-1.25,0Z",
  v: "M0,1.2L1.15,-0.9H-1.15Z",
  P: "M-0.4,-1.2h0.8v0.8h0.8v0.8h-0.8v0.8h-0.8v-0.8h-0.8v-0.8h0.8Z",
};
const ARROWS = { ArrowRight: [1, 0], ArrowLeft: [-1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const DEFAULT_STYLE = { colour: "#0072b2", marker: "o" };

function computeTicks(low, high) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 5));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => (high - low) / size <= 6);
  const ticks = [];
  for (let count = Math.ceil(low / step); count * step <= high; count++) ticks.push(Number((count * step).toPrecision(6)));
  return ticks;
}

function findMinIndex(values) {
  return values.reduce((best, value, index) => (value < values[best] ? index : best), 0);
}

class Explorer {
  constructor(container, data) {
    this.data = data;
    this.selectedIndex = 0;
    this.isPinned = false;
    const controls = addElement(container, "div", { class: "controls" });
    this.xMode = addSelect(controls, "Across", data.modes, 0);
    this.yMode = addSelect(controls, "Up", data.modes, Math.min(1, data.modes.length - 1));
    this.label = data.labels.length ? addSelect(controls, "Colour by", data.labels.map((label) => label.title)) : null;
    const search = addControl(controls, "Find", "input", { type: "search", placeholder: "a shape's name" });

    const preview = addElement(container, "figure", { class: "chosen" });
    this.outline = addShape(preview);
    this.caption = addElement(preview, "figcaption", { "aria-live": "polite" });
    const left = addElement(container, "div", { class: "plot" });
    this.plot = addElement(left, "svg", {
      xmlns: SVG_NAMESPACE,
      viewBox: `0 0 ${PLOT.side} ${PLOT.side}`,
      "font-family": "sans-serif",
      "font-size": 15,
      tabindex: 0,
      role: "application",
      "aria-label": "Plot of scores. The arrow keys move between shapes, Enter pins one, and Escape lets it go.",
    });
    this.legend = addElement(left, "div", { class: "legend" });
    const help = addElement(left, "p", { class: "note" }, "Point at a dot to see its shape, and click to pin it. The arrow keys move between dots. ");
    const download = addElement(help, "a", { download: "scores.svg", href: "#" }, "Download SVG");

    controls.onchange = () => this.draw();
    search.oninput = () => this.selectByName(search.value);
    this.plot.onpointermove = (event) => this.isPinned || this.show(this.findNearestPoint(event), false);
    this.plot.onclick = (event) => this.togglePin(this.findNearestPoint(event));
    this.plot.onkeydown = (event) => this.handleKey(event);
    download.onclick = () => (download.href = `data:image/svg+xml,${encodeURIComponent(new XMLSerializer().serializeToString(this.plot))}`);
    this.draw();
  }

  draw() {
    const modes = [this.xMode.value, this.yMode.value];
    const columns = modes.map((mode) => this.data.scores.map((scores) => scores[mode]));
    const span = 1.08 * Math.max(...columns.map((values) => Math.max(...values) - Math.min(...values))) || 1;
    const [xLow, yLow] = columns.map((values) => (Math.max(...values) + Math.min(...values) - span) / 2);
    const toX = (score) => PLOT.left + (PLOT.inner * (score - xLow)) / span;
    const toY = (score) => PLOT.top + PLOT.inner * (1 - (score - yLow) / span);
    this.positions = columns[0].map((x, index) => [toX(x), toY(columns[1][index])]);

    this.plot.replaceChildren();
    const bottom = PLOT.top + PLOT.inner;
    addElement(this.plot, "rect", { x: PLOT.left, y: PLOT.top, width: PLOT.inner, height: PLOT.inner, fill: "#f6f7f9" });
    for (const tick of computeTicks(xLow, xLow + span)) {
      addElement(this.plot, "path", { d: `M${toX(tick)},${PLOT.top}V${bottom}`, stroke: "#d9dee5" });
      addElement(this.plot, "text", { class: "tick", x: toX(tick), y: bottom + 20, "text-anchor": "middle" }, tick);
    }
    for (const tick of computeTicks(yLow, yLow + span)) {
      addElement(this.plot, "path", { d: `M${PLOT.left},${toY(tick)}h${PLOT.inner}`, stroke: "#d9dee5" });
      addElement(this.plot, "text", { class: "tick", x: PLOT.left - 5, y: toY(tick) + 5, "text-anchor": "end" }, tick);
    }
    const axisStyle = { class: "axis", "text-anchor": "middle" };
    addElement(this.plot, "text", { ...axisStyle, x: PLOT.left + PLOT.inner / 2, y: bottom + 46 }, this.data.modes[modes[0]]);
    addElement(this.plot, "text", { ...axisStyle, transform: `translate(14,${PLOT.top + PLOT.inner / 2}) rotate(-90)` }, this.data.modes[modes[1]]);
    this.drawDots();
    this.ring = addElement(this.plot, "circle", { r: 9, fill: "none", stroke: "black" });
    this.show(this.selectedIndex, this.isPinned);
  }

  drawDots() {
    const label = this.label && this.data.labels[this.label.value];
    const dots = addElement(this.plot, "g", { class: "dots", "fill-opacity": 0.75 });
    const size = this.positions.length > 300 ? 3.2 : 5;
    this.positions.forEach(([x, y], index) => {
      const { colour, marker } = label ? label.groups[label.codes[index]] : DEFAULT_STYLE;
      addElement(dots, "path", { d: MARKER_PATHS[marker], fill: colour, transform: `translate(${x.toFixed(1)},${y.toFixed(1)}) scale(${size})` });
    });
    this.legend.replaceChildren();
    for (const { name, colour, marker } of label ? label.groups : []) {
      const entry = addElement(this.legend, "span");
      addElement(addElement(entry, "svg", { viewBox: "-1.4 -1.4 2.8 2.8" }), "path", { d: MARKER_PATHS[marker], fill: colour });
      entry.append(name);
    }
  }

  show(index, isPinned) {
    const { names, paths, labels, remark } = this.data;
    this.selectedIndex = index;
    this.isPinned = isPinned;
    this.outline.setAttribute("d", paths[index]);
    setAttributes(this.ring, { cx: this.positions[index][0], cy: this.positions[index][1], "stroke-width": isPinned ? 4 : 1.5 });
    const values = labels.slice(0, 6).filter((label) => label.values[index]).map((label) => `${label.title} ${label.values[index]}`);
    this.caption.textContent = [names[index], ...values, remark, isPinned ? "pinned" : ""].filter(Boolean).join(", ");
  }

  togglePin(index) {
    this.show(index, !(this.isPinned && index === this.selectedIndex));
  }

  findNearestPoint(event) {
    const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(this.plot.getScreenCTM().inverse());
    return findMinIndex(this.positions.map(([x, y]) => Math.hypot(x - pointer.x, y - pointer.y)));
  }

  selectByName(query) {
    const names = this.data.names.map((name) => name.toLowerCase());
    const text = query.trim().toLowerCase();
    const index = names.includes(text) ? names.indexOf(text) : names.findIndex((name) => name.includes(text));
    if (index < 0) this.caption.textContent = "No shape in the plot has that name.";
    else this.show(index, text !== "");
  }

  handleKey(event) {
    if (event.key in ARROWS) this.show(this.findNextPoint(...ARROWS[event.key]), this.isPinned);
    else if (event.key === "Enter" || event.key === " ") this.togglePin(this.selectedIndex);
    else if (event.key === "Escape") this.show(this.selectedIndex, false);
    else return;
    event.preventDefault();
  }

  // Returns the next point in sorted order along one axis, so that every point is reachable.
  findNextPoint(dx, dy) {
    const along = this.positions.map(([x, y]) => x * dx + y * dy);
    const order = along.map((_, index) => index).sort((a, b) => along[a] - along[b] || (a - b) * (dx + dy));
    return order[Math.min(order.indexOf(this.selectedIndex) + 1, order.length - 1)];
  }
}
