"use strict";
const root = document.documentElement;
const headings = document.querySelectorAll("#trials th");
const written = document.getElementById("charts").textContent;

function draw() {
  const style = getComputedStyle(root);
  const colour = (name) => style.getPropertyValue("--" + name).trim();
  const charts = JSON.parse(written, (key, value) =>
    key.endsWith("color") && typeof value === "string" && value.startsWith("@") ? colour(value.slice(1)) : value);
  const axis = { gridcolor: colour("line"), zeroline: false, automargin: true };
  for (const element of document.querySelectorAll("[data-chart]")) {
    const chart = charts[element.dataset.chart];
    const layout = {
      height: 320,
      showlegend: false,
      hovermode: "closest",
      paper_bgcolor: colour("card"),
      plot_bgcolor: colour("card"),
      font: { color: colour("ink"), family: "system-ui, sans-serif", size: 12 },
      margin: { l: 10, r: 10, t: 10, b: 10 },
      legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "reversed" },
      ...chart.layout,
      xaxis: { ...axis, ...chart.layout.xaxis },
      yaxis: { ...axis, ...chart.layout.yaxis },
    };
    element.style.height = layout.height + "px";
    Plotly.react(element, chart.data, layout, { displayModeBar: false, responsive: true });
  }
}

// A live report reloads itself, and keeps the reader's choices across that.
function remember(choices) {
  history.replaceState({ ...history.state, ...choices }, "");
}

function setTheme(isDark) {
  root.dataset.theme = isDark ? "dark" : "light";
  draw();
}

function compareCells(a, b, sign) {
  if (a === "" || b === "") return (a === "") - (b === "");  // empty cells stay last
  return sign * (isNaN(a - b) ? a.localeCompare(b) : a - b);
}

function sortBy(heading, sign) {
  for (const other of headings) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const valueOf = (row) => {
    const cell = row.cells[heading.cellIndex];
    return cell.dataset.value ?? cell.textContent;
  };
  const body = heading.closest("table").tBodies[0];
  body.append(...[...body.rows].sort((a, b) => compareCells(valueOf(a), valueOf(b), sign)));
}

const preference = matchMedia("(prefers-color-scheme: dark)");
preference.addEventListener("change", () => setTheme(preference.matches));
document.getElementById("theme").addEventListener("click", () => {
  const isDark = root.dataset.theme !== "dark";
  remember({ isDark });
  setTheme(isDark);
});
for (const heading of headings) {
  heading.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    remember({ column: heading.cellIndex, sign });
    sortBy(heading, sign);
  });
}
addEventListener("load", () => {
  for (const image of document.images) image.classList.toggle("small", image.naturalWidth < 200);
});

const { isDark = preference.matches, column, sign } = history.state ?? {};
setTheme(isDark);
if (headings[column]) sortBy(headings[column], sign);
