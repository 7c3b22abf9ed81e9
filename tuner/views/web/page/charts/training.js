// Charts of how training went: the curves, and the best score against compute.
import { axis, fittedMetricAxis, label, metricAxis, timeUnit } from "charts/axes.js";
import { chart } from "charts/chart.js";
import { byState, CROWDED, highlights, lines, rings, trialMarkers } from "charts/marks.js";
import { scoreText } from "lib/text.js";
import { colour } from "lib/theme.js";

const scoresOf = (curves) => curves.flatMap(([, scores]) => scores);

function recordSteps({ name, best: { records, seconds }, tint }, unitSeconds) {
  const points = records.length ? [...records, [seconds, ...records.at(-1).slice(1)]] : [];
  return {
    name: label(name),
    mode: "lines+markers",
    x: points.map(([spent]) => spent / unitSeconds),
    y: points.map(([, score]) => score),
    hovertext: points.map(([, score, number]) => `trial ${number}: ${scoreText(score)}`),
    hoverinfo: "text",
    line: { shape: "hv", color: colour(tint), width: 2.5 },
    marker: { size: points.map((_, index) => (index < records.length ? 6 : 0)), opacity: 1, line: { width: 0 } },
  };
}

// Leaves out the records that were broken within the first hundredth of the compute, which would flatten the rest.
function settledScores({ records, seconds }) {
  const first = records.findIndex(([spent]) => spent > seconds / 100);
  return records.slice(Math.max(0, first - 1)).map(([, score]) => score);
}

// Each of the `searches` has a `name`, its `best` part and a `tint`.
export function bestOverCompute(searches, objective, height) {
  const inputs = searches.map(({ best }) => best);
  return chart("best", { label: "The best score against compute", height, inputs }, () => {
    const [unit, unitSeconds] = timeUnit(Math.max(...inputs.map((best) => best.seconds)));
    const data = searches.map((search) => recordSteps(search, unitSeconds));
    const layout = {
      xaxis: axis(`${unit} of training, over all trials`, { rangemode: "tozero" }),
      yaxis: fittedMetricAxis(objective, inputs.flatMap(settledScores)),
      showlegend: searches.length > 1,
    };
    return { data, layout };
  });
}

export function learningCurves(run, selection, height) {
  return chart("curves", { label: "Each trial's score over its training", height, inputs: [selection] }, () => {
    const trials = selection.drawn.filter((trial) => trial.curves.length);
    const opacity = trials.length > CROWDED ? 0.3 : 0.5;
    const stateLines = ([state, group]) => lines(group.flatMap((trial) => trial.curves), state,
      state === "running" ? 2 : 1.2, { opacity: state === "running" ? 1 : opacity, legendgroup: state });
    const end = (trial) => trial.curves.at(-1).map((values) => values.at(-1));
    const data = [
      ...byState(trials).map(stateLines),
      ...trialMarkers(trials, end),
      ...highlights(run, selection).map(({ curves, name, tint }) =>
        lines(curves, tint, 2.5, { name, showlegend: true })),
    ];
    const scores = scoresOf([...(selection.focus ?? trials), ...selection.picked].flatMap((trial) => trial.curves));
    const yaxis = fittedMetricAxis(run.objective, scores);
    return { data, layout: { xaxis: axis(run.unit), yaxis, showlegend: true } };
  });
}

// For trials that give one score each, and so have no curves.
export function scoreByTrial(run, selection, height) {
  return chart("history", { label: "Each trial's score", height, inputs: [selection] }, () => {
    const trials = selection.drawn.filter((trial) => trial.score != null);
    const place = (trial) => [trial.number, trial.score];
    const data = [...trialMarkers(trials, place), ...rings(run, selection, trials, place)];
    const yaxis = fittedMetricAxis(run.objective, (selection.focus ?? trials).map((trial) => trial.score));
    return { data, layout: { xaxis: axis("trial"), yaxis } };
  });
}

// Each of the `series` has a `name`, `curves` and a `tint`. The metric's name is for a heading to give.
export function namedCurves(id, series, { unit, objective, height }) {
  const inputs = series.map(({ curves }) => curves);
  return chart(id, { label: `${objective.metric} against ${unit}`, height, inputs }, () => {
    const data = series.map(({ name, curves, tint }) => lines(curves, tint, 2, {
      name: label(name),
      mode: scoresOf(curves).length > 30 ? "lines" : "lines+markers",
      marker: { size: 5 },
      hoverinfo: "x+y",
      showlegend: true,
    }));
    const yaxis = { ...metricAxis(objective, scoresOf(inputs.flat())), title: undefined };
    return { data, layout: { xaxis: axis(unit), yaxis, showlegend: series.length > 1 } };
  });
}
