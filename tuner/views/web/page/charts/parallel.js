// Parallel coordinates: each trial is a line across the axes, and a drag along an axis selects trials.
// Plotly's own chart of this kind needs WebGL, cannot skip an inactive value, and takes no keys.
import { extent, needsLog } from "charts/axes.js";
import { brushHandlers } from "charts/brush.js";
import { CROWDED, highlights } from "charts/marks.js";
import { areSame, h, memoized } from "lib/dom.js";
import { axesOf, brushes, thinned } from "lib/selection.js";
import { numberText, shortened } from "lib/text.js";
import { colour, theme } from "lib/theme.js";

const MAX_TICKS = 8;
const AXIS_WIDTH = 76; // pixels at least, below which the chart scrolls sideways
const MARGIN = 0.04; // of an axis's height, at each end
const INACTIVE_MARGIN = 0.14; // at the bottom of an axis that some trials have no value on

// Gives an axis `heightOf(value)`, from 0 at the bottom to 1 at the top, its inverse `valueAt`, and its `ticks`.
function withScale(axis, run) {
  const ends = axis.options ? [0, axis.options.length - 1] : extent(run.trials.map(axis.value));
  const isLog = axis.isScore ? needsLog(run.objective.mode, ends) : axis.is_log;
  const [scaled, unscaled] = isLog ? [Math.log, Math.exp] : [Number, Number];
  const [low = 0, high = 1] = ends.map((end) => scaled(end));
  const hasInactive = !axis.isScore && run.trials.some((trial) => axis.value(trial) == null);
  const [bottom, top] = [hasInactive ? INACTIVE_MARGIN : MARGIN, 1 - MARGIN];
  const middle = (bottom + top) / 2;
  const span = (high - low || 1) / (top - bottom);
  const heightOf = (value) => middle + (scaled(value) - (low + high) / 2) / span;
  const valueAt = (height) => unscaled((low + high) / 2 + (height - middle) * span);
  const stride = Math.ceil((axis.options?.length ?? 0) / MAX_TICKS);
  const ticks = axis.options
    ? axis.options.map((option, index) => [index, shortened(option, 12)]).filter(([index]) => index % stride === 0)
    : [...new Set(ends)].map((value) => [value, numberText(value, 3)]);
  return { ...axis, heightOf, valueAt, ticks, hasInactive };
}

const scaledAxes = memoized((run) => axesOf(run).map((axis) => withScale(axis, run)));

// A line passes below the scale of a parameter that was not active, and ends early only if there is no score.
function tracePath(context, trial, axes, { width, height }) {
  const step = width / axes.length;
  let before = null;
  context.beginPath();
  axes.forEach((axis, index) => {
    const value = axis.value(trial);
    if (value == null && axis.isScore) return;
    const x = (index + 0.5) * step;
    const y = (1 - (value == null ? MARGIN : axis.heightOf(value))) * height;
    if (before !== null) {
      context.bezierCurveTo(x - 0.6 * step, before, x - 0.4 * step, y, x, y);
    } else {
      context.moveTo(x - 4, y);
      context.lineTo(x, y);
    }
    before = y;
  });
}

function paint(canvas, run, selection) {
  const size = { width: canvas.clientWidth, height: canvas.clientHeight };
  const inputs = [selection, theme(), size.width];
  if (areSame(canvas.drawn, inputs)) return;
  canvas.drawn = inputs;
  canvas.width = size.width * devicePixelRatio;
  canvas.height = size.height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const stroke = (trial, strokeStyle, lineWidth, globalAlpha) => {
    Object.assign(context, { strokeStyle, lineWidth, globalAlpha });
    tracePath(context, trial, scaledAxes(run), size);
    context.stroke();
  };
  const [faint, worst, middling, best] = ["line", "worst", "middling", "best"].map(colour);
  if (selection.isFiltered) for (const trial of thinned(run.trials)) stroke(trial, faint, 1, 0.8);
  const [width, opacity] = selection.drawn.length > CROWDED ? [1, 0.35] : [1.4, 0.85];
  for (const trial of selection.drawn.toReversed()) {
    const place = trial.rank ? (trial.rank - 1) / run.trials.length : 1;
    const [from, to, share] = place < 0.5 ? [best, middling, 2 * place] : [middling, worst, 2 * place - 1];
    stroke(trial, `color-mix(in srgb, ${to} ${Math.round(100 * share)}%, ${from})`, width, opacity);
  }
  for (const { trial, tint } of highlights(run, selection)) {
    stroke(trial, colour("card"), 5, 0.9);
    stroke(trial, colour(tint), 2.5, 1);
  }
}

function axisElement(axis) {
  const percent = (value) => 100 * Math.max(0, Math.min(1, axis.heightOf(value) || 0));
  const range = brushes().get(axis.id);
  const description = `${axis.label}: arrow keys move a range, Shift and arrows resize it, and Escape clears it`;
  return h("div", { class: "axis" },
    h("span", { class: axis.isScore ? "name score-name" : "name", title: axis.label }, axis.label),
    h("div", { class: "track", tabindex: 0, role: "group", "aria-label": description, ...brushHandlers(axis, range) },
      range && h("i", { class: "brush", style: `bottom: ${percent(range[0])}%; top: ${100 - percent(range[1])}%` }),
      axis.ticks.map(([value, text]) => h("span", { class: "tick", style: `bottom: ${percent(value)}%` }, text)),
      axis.hasInactive && h("span", { class: "tick", style: `bottom: ${100 * MARGIN}%` }, h("i", null, "unused"))));
}

export function parallelCoordinates(run, selection, height) {
  const axes = scaledAxes(run);
  return h("div", { class: "sideways" },
    h("div", { class: "parallel", style: `height: ${height}px; min-width: ${AXIS_WIDTH * axes.length}px` },
      h("canvas", { draw: (canvas) => paint(canvas, run, selection) }),
      axes.map(axisElement)));
}
