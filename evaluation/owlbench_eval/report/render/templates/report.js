"use strict";
const queryElement = (selector, root = document) => root.querySelector(selector);
const queryElements = (selector, root = document) => [...root.querySelectorAll(selector)];

// A section with a pane per run shows one at a time.
for (const section of queryElements("section")) {
  const panes = queryElements("[data-tab]", section);
  if (panes.length < 2) continue;
  const tabBar = Object.assign(document.createElement("div"), { className: "tabs" });
  const showPane = (selectedIndex) => panes.forEach((pane, index) => {
    pane.hidden = index !== selectedIndex;
    tabBar.children[index].setAttribute("aria-pressed", index === selectedIndex);
  });
  tabBar.append(...panes.map((pane, index) =>
    Object.assign(document.createElement("button"), { textContent: pane.dataset.tab, onclick: () => showPane(index) })));
  panes[0].before(tabBar);
  showPane(0);
}

const table = queryElement("#class-table");
const rows = queryElements("tbody tr", table);

queryElement("#filter").oninput = ({ target }) => {
  const query = target.value.trim().toLowerCase();
  for (const row of rows) {
    row.hidden = !queryElements("th, .prompts", row).some((cell) => cell.textContent.toLowerCase().includes(query));
  }
};

for (const button of queryElements("thead button", table)) {
  button.onclick = () => {
    const heading = button.parentElement, column = heading.cellIndex;
    const isAscending = heading.ariaSort ? heading.ariaSort === "descending" : column === 0;
    for (const other of queryElements("thead th", table)) other.ariaSort = null;
    heading.ariaSort = isAscending ? "ascending" : "descending";
    const sign = isAscending ? 1 : -1;
    const compareNames = (a, b) => sign * a.localeCompare(b);
    // Undefined metrics sort last in both directions.
    const compareNumbers = (a, b) => isNaN(parseFloat(a)) - isNaN(parseFloat(b)) || sign * (parseFloat(a) - parseFloat(b));
    rows.sort((a, b) => (column ? compareNumbers : compareNames)(a.cells[column].textContent, b.cells[column].textContent));
    table.tBodies[0].append(...rows);
  };
}

const details = JSON.parse(queryElement("#class-data").textContent);
const classSelect = queryElement("#curve-class");

function showClass() {
  queryElement("#class-title").textContent = `${classSelect.selectedOptions[0].textContent}, as served and at its best`;
  details[classSelect.selectedIndex].forEach(([curve, ...texts], run) => {
    const points = [...atob(curve)].map((byte, x) => `${x},${100 - byte.charCodeAt(0) / 2.55}`);
    queryElement("#class-curves").children[run].setAttribute("points", points.join(" "));
    queryElements("td", queryElement("#class-details tbody").rows[run]).forEach((cell, index) => { cell.textContent = texts[index]; });
  });
}

classSelect.onchange = showClass;
table.onclick = ({ target }) => {
  if (!target.dataset.class) return;
  classSelect.selectedIndex = target.dataset.class;
  showClass();
};
showClass();
