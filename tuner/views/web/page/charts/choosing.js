// Charts that help to choose among the best trials: their trade-offs, and their scores on fresh seeds.
import { axis, label, metricAxis } from "charts/axes.js";
import { chart } from "charts/chart.js";
import { markers, trialMarkers } from "charts/marks.js";
import { colour } from "lib/theme.js";

const MAX_NUMBERED = 12;

function frontTrace(run, tradeoff, place) {
  // From the best value of the other objective to the worst, so that the steps enclose what the front dominates.
  const sign = tradeoff.mode === "min" ? 1 : -1;
  const front = run.trials.filter((trial) => trial.is_on_front).sort((a, b) => sign * (place(a)[0] - place(b)[0]));
  const isPlane = run.tradeoffs.filter(({ mode }) => mode).length === 1; // or a line between them would mean nothing
  return markers(front, place, "Pareto front", { color: colour("ink"), symbol: "square-open", size: 13 }, {
    mode: `markers${isPlane ? "+lines" : ""}${front.length <= MAX_NUMBERED ? "+text" : ""}`,
    line: { shape: "hv", color: colour("ink"), width: 1.5 },
    text: front.map((trial) => String(trial.number)),
    textposition: run.objective.mode === "max" ? "top left" : "bottom left",
    cliponaxis: false,
  });
}

// The score against a further objective, with the Pareto front, or against the metric of a condition.
export function scoreAgainstMetric(run, selection, index) {
  const tradeoff = run.tradeoffs[index];
  const options = { label: `The score against ${tradeoff.metric}`, height: 340, inputs: [selection] };
  return chart(`tradeoff-${index}`, options, () => {
    const place = (trial) => [trial.metrics[index], trial.score];
    const data = trialMarkers(selection.drawn.filter((trial) => !place(trial).includes(null)), place);
    if (tradeoff.mode) data.push(frontTrace(run, tradeoff, place));
    const line = { color: colour("diverged"), dash: "dash", width: 1.5 };
    const layout = {
      xaxis: metricAxis({ metric: tradeoff.metric, mode: tradeoff.mode ?? "min" }, data.flatMap((trace) => trace.x)),
      yaxis: metricAxis(run.objective, data.flatMap((trace) => trace.y)),
      shapes: tradeoff.bounds.map((x) => ({ type: "line", yref: "paper", x0: x, x1: x, y0: 0, y1: 1, line })),
      showlegend: true,
    };
    return { data, layout };
  });
}

// Returns marks in each finalist's row, at the scores that `scoresOf` gives for it.
function finalistMarks(finalists, name, scoresOf, marker) {
  const y = finalists.flatMap((finalist, row) => scoresOf(finalist).map(() => row));
  return { mode: "markers", hoverinfo: "x", name, x: finalists.flatMap(scoresOf), y, marker };
}

// A row for each finalist, with its score on each fresh seed and the score that it had in the search.
export function confirmedScores(run) {
  const { finalists } = run.parts;
  const options = { label: "The finalists on fresh seeds", height: 90 + 36 * finalists.length, inputs: [finalists] };
  return chart("confirmed", options, () => {
    const searched = finalistMarks(finalists, "in the search", ({ searched }) => [searched],
      { color: colour("paused"), symbol: "diamond-open", size: 10 });
    const seeds = finalistMarks(finalists, "a fresh seed", ({ scores }) => scores,
      { color: colour("ink"), symbol: "line-ns-open", size: 14 });
    const means = finalistMarks(finalists, "mean, with its interval", ({ mean }) => [mean],
      { color: colour("accent"), size: 11 });
    const margins = finalists.map(({ mean, interval }) => (interval ? interval[1] - mean : 0));
    means.error_x = { array: margins, color: colour("accent"), thickness: 2 };
    const names = finalists.map(({ number }) => `${label(run.trial(number).label)} `);
    const layout = {
      xaxis: axis(run.objective.metric),
      yaxis: { tickvals: means.y, ticktext: names, range: [names.length - 0.5, -0.5], showgrid: false },
      showlegend: true,
    };
    return { data: [searched, seeds, means], layout };
  });
}
