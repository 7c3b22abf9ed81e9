// Draws charts with Plotly: those in sight first, and one at a time, so that the page goes on answering.
import * as address from "lib/address.js";
import { areSame, h, redraw } from "lib/dom.js";
import { apiUrl, isReport } from "lib/source.js";
import { colour, theme } from "lib/theme.js";

const REST_MILLISECONDS = 400; // before the charts that are out of sight are drawn
const RETRY_MILLISECONDS = 1000;
const isTouched = matchMedia("(pointer: coarse)").matches; // there, a drag has to scroll the page
const charts = new Set();
let timer = null;
let hasCaughtUp = false;

// It is by far the longest download, so a tunnel that breaks is likely to cut it short.
function loadPlotly() {
  const { nonce } = document.querySelector("script[type=module]");
  const script = document.createElement("script");
  const onerror = () => {
    script.remove();
    setTimeout(loadPlotly, RETRY_MILLISECONDS);
  };
  document.head.append(Object.assign(script, { src: apiUrl("plotly.js"), nonce, onload: schedule, onerror }));
}

if (!isReport) loadPlotly();

function fullLayout(own, element) {
  const axis = {
    gridcolor: colour("grid"),
    linecolor: colour("line"),
    ticklabelstandoff: 4,
    zeroline: false,
    automargin: true,
  };
  const layout = {
    width: element.clientWidth,
    height: element.clientHeight,
    showlegend: false,
    hovermode: "closest",
    dragmode: isTouched ? false : "zoom",
    uirevision: "kept", // an update leaves the reader's zoom alone
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    font: { color: colour("muted"), family: getComputedStyle(element).fontFamily, size: 11.5 },
    hoverlabel: { bgcolor: colour("ink"), bordercolor: colour("ink"), font: { color: colour("card") }, align: "left" },
    margin: { l: 48, r: 12, t: 8, b: 40 },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "reversed" },
    ...own,
  };
  return { ...layout, xaxis: { ...axis, ...own.xaxis }, yaxis: { ...axis, ...own.yaxis } };
}

// A mark whose `customdata` is a trial's number leads to that trial.
function openTrial({ points }) {
  if (points[0].customdata != null) location.hash = address.link({ trial: points[0].customdata });
}

function draw(element) {
  const isNew = !element.drawn;
  element.drawn = element.wanted.inputs;
  element.removeAttribute("aria-busy");
  const { data, layout } = element.wanted.build();
  Plotly.react(element, data, fullLayout(layout, element), { displayModeBar: false, showTips: false });
  if (isNew) element.on("plotly_click", openTrial);
}

function isInSight(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

const isStale = (element) => !areSame(element.drawn, element.wanted.inputs);

// A chart that is out of sight is drawn once, and after that only when it comes into sight.
function drawNext(hasRested) {
  if (!window.Plotly) return;
  for (const element of charts) {
    if (element.isConnected) continue;
    charts.delete(element);
    Plotly.purge(element);
  }
  const stale = [...charts].filter(isStale);
  const undrawn = stale.find((element) => !element.drawn);
  const next = stale.find(isInSight) ?? (hasRested && undrawn);
  if (next) {
    timer = setTimeout(drawNext, 0, hasRested);
    draw(next);
    return;
  }
  if (undrawn) timer = setTimeout(drawNext, REST_MILLISECONDS, true);
  if (charts.size && !hasCaughtUp) {
    hasCaughtUp = true;
    redraw();
  }
}

// Whether the first charts in sight have been drawn. Until then, other work would compete with them.
export const hasDrawnCharts = () => hasCaughtUp;

function schedule() {
  clearTimeout(timer);
  timer = setTimeout(drawNext, 0, false);
}

addEventListener("scroll", schedule, { passive: true });
addEventListener("beforeprint", () => [...charts].filter(isStale).forEach(draw));

// `build` gives Plotly's `data` and `layout`. It is called again only when one of the `inputs` is another.
export function chart(name, { label, height, inputs }, build) {
  const want = (element) => {
    element.wanted = { build, inputs: [...inputs, theme(), element.clientWidth, height] };
    element.ariaBusy = isStale(element) ? "true" : null;
    charts.add(element);
    schedule();
  };
  const attributes = { key: name, "data-chart": name, role: "img", "aria-label": label, style: `height: ${height}px` };
  return h("div", { class: "chart", ...attributes, draw: want });
}
