// The marks and lines that the charts share. A `tint` is the name of one of the style sheet's colours.
import { label } from "charts/axes.js";
import { TRIAL_STATES } from "lib/run.js";
import { scoreText, trainedText } from "lib/text.js";
import { colour, seriesColour } from "lib/theme.js";

export const CROWDED = 100; // trials, from which on marks are smaller and lines are fainter
// Each state has a shape of its own as well as a colour.
const SYMBOLS = {
  running: "triangle-right",
  paused: "square-open",
  completed: "circle",
  plateaued: "diamond",
  pruned: "circle-open",
  diverged: "x",
  failed: "cross",
};

export const hoverText = (trial) =>
  `<b>${label(trial.label)}</b><br>${trial.state} at ${trainedText(trial)}<br>score ${scoreText(trial.score)}`;

// Groups trials in the order of drawing.
export function byState(trials) {
  const groups = TRIAL_STATES.map((state) => [state, trials.filter((trial) => trial.state === state)]);
  return groups.filter(([, group]) => group.length).reverse();
}

// Returns a mark for each trial, at the x and y that `place` gives.
export function markers(trials, place, name, marker, options) {
  const points = trials.map(place);
  return {
    mode: "markers",
    name,
    legendgroup: name,
    x: points.map(([x]) => x),
    y: points.map(([, y]) => y),
    marker,
    customdata: trials.map((trial) => trial.number),
    hovertext: trials.map(hoverText),
    hoverinfo: "text",
    ...options,
  };
}

// Returns marks that show how each trial ended. One that fails a condition gets a ring around its mark.
export function trialMarkers(trials, place, options) {
  const size = trials.length > CROWDED ? 5 : 7;
  const traces = byState(trials).map(([state, group]) =>
    markers(group, place, state, { color: colour(state), symbol: SYMBOLS[state], size }, options));
  const failing = trials.filter((trial) => trial.is_unmet && trial.score != null);
  const ring = { color: colour("diverged"), symbol: "circle-open", size: size + 6 };
  return failing.length ? [...traces, markers(failing, place, "fails a condition", ring, options)] : traces;
}

// Returns the trials that stand out in every chart, each with its curves, its name and its tint.
// The winner's curves include what it has inherited.
export function highlights({ winner, parts }, { drawn, picked }) {
  const found = picked.map((trial, index) =>
    ({ trial, curves: trial.curves, name: label(trial.label), tint: seriesColour(index) }));
  if (!drawn.includes(winner) || picked.includes(winner)) return found;
  return [{ trial: winner, curves: parts.winner.curves, name: "winner", tint: "ink" }, ...found];
}

// Returns a ring around the mark of each of these trials that stands out.
export function rings(run, selection, trials, place) {
  return highlights(run, selection).filter(({ trial }) => trials.includes(trial)).map(({ trial, name, tint }) =>
    markers([trial], place, name, { color: colour(tint), symbol: "circle-open", size: 15, line: { width: 2 } }));
}

// Returns many curves, each a list of x and a list of y, as one trace.
export function lines(curves, tint, width, options) {
  return {
    mode: "lines",
    x: curves.flatMap(([x]) => [...x, null]),
    y: curves.flatMap(([, y]) => [...y, null]),
    line: { color: colour(tint), width },
    hoverinfo: "skip",
    showlegend: false,
    ...options,
  };
}
