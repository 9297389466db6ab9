const PAGE_SIZE = 25;

function drawSlider(container, { title, behind, paths, captions, start }) {
  const figure = addElement(container, "figure");
  const line = addShape(figure, behind);
  const input = addElement(figure, "input", { type: "range", max: paths.length - 1, value: start, autocomplete: "off", "aria-label": title });
  const caption = addElement(figure, "figcaption");
  input.oninput = () => {
    line.setAttribute("d", paths[input.value]);
    input.setAttribute("aria-valuetext", captions[input.value]);
    caption.textContent = `${title}, ${captions[input.value]}`;
  };
  input.oninput();
}

function drawShapeList(container, { reasons, rows }) {
  const statuses = ["any", ...new Set(reasons.map(([status]) => status))];
  const controls = addElement(container, "div", { class: "controls" });
  const search = addControl(controls, "Name", "input", { type: "search" });
  const select = addSelect(controls, "Status", statuses);
  const table = addElement(addElement(container, "div", { class: "table" }), "table");
  const columnNames = ["Name", "Status", "Reason"];
  const header = addElement(addElement(table, "thead"), "tr");
  columnNames.forEach((columnName) => addElement(header, "th", { scope: "col" }, columnName));
  const body = addElement(table, "tbody");
  const count = addElement(container, "p", { class: "note", "aria-live": "polite" });
  const moreButton = addElement(container, "button", {}, "Show more");

  function renderRows(maxCount) {
    const query = search.value.trim().toLowerCase();
    const hasStatus = (reason) => select.value === "0" || reasons[reason][0] === statuses[select.value];
    const matches = rows.filter(([name, reason]) => hasStatus(reason) && name.toLowerCase().includes(query));
    body.replaceChildren();
    for (const [name, reason] of matches.slice(0, maxCount)) {
      const row = addElement(body, "tr");
      [name, ...reasons[reason]].forEach((value, column) => addElement(row, "td", { "data-title": columnNames[column] }, value));
    }
    count.textContent = `${Math.min(maxCount, matches.length)} of ${matches.length.toLocaleString("en")} are shown.`;
    moreButton.hidden = matches.length <= maxCount;
    moreButton.onclick = () => renderRows(4 * maxCount);
  }
  controls.oninput = () => renderRows(PAGE_SIZE);
  renderRows(10);
}

const WIDGETS = {
  explorer: (container, data) => new Explorer(container, data),
  sliders: (container, sliders) => sliders.forEach((slider) => drawSlider(container, slider)),
  shape: (container, { behind, path }) => addShape(container, behind).setAttribute("d", path),
  "shape-list": drawShapeList,
};
for (const data of document.querySelectorAll('script[type="application/json"]')) {
  WIDGETS[data.parentNode.className](data.parentNode, JSON.parse(data.textContent));
}
for (const image of document.querySelectorAll("img[data-file]")) {
  addElement(image.nextElementSibling, "a", { download: image.dataset.file, href: image.src }, "Download SVG");
}
