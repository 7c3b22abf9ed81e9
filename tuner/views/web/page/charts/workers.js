// Charts of what the workers and their GPUs did, and when.
import { axis, label, timeUnit } from "charts/axes.js";
import { chart } from "charts/chart.js";
import { byState, hoverText, lines } from "charts/marks.js";
import { colour, seriesColour } from "lib/theme.js";

const MAX_BARS = 1000;
const PATTERNS = { pruned: "/", plateaued: ".", diverged: "x", failed: "+" };

const attemptsOf = (trials) =>
  trials.flatMap((trial) => trial.attempts.map(([worker, since, seconds]) => ({ trial, worker, since, seconds })));

// Joins each worker's attempts into the stretches in which it was busy, leaving out gaps too short to see.
function busyStretches(attempts, shortestGap) {
  const stretches = [];
  for (const { worker, since, seconds } of attempts.toSorted((a, b) => a.worker - b.worker || a.since - b.since)) {
    const last = stretches.at(-1);
    const goesOn = last?.worker === worker && since - last.since - last.seconds < shortestGap;
    if (goesOn) last.seconds = since + seconds - last.since;
    else stretches.push({ worker, since, seconds });
  }
  return stretches;
}

function bars(attempts, unitSeconds, name, marker) {
  return {
    type: "bar",
    orientation: "h",
    name,
    width: 0.66,
    base: attempts.map(({ since }) => since / unitSeconds),
    x: attempts.map(({ seconds }) => seconds / unitSeconds),
    y: attempts.map(({ worker }) => worker),
    customdata: attempts.map(({ trial }) => trial?.number),
    hovertext: attempts.map(({ trial }) => (trial ? hoverText(trial) : name)),
    hoverinfo: "text",
    marker,
  };
}

export function timeline(run, selection) {
  const { workers, seconds } = run.summary;
  const options = { label: "What each worker did", height: Math.min(480, 100 + 26 * workers), inputs: [selection] };
  return chart("timeline", options, () => {
    const [unit, unitSeconds] = timeUnit(seconds);
    const trials = selection.isFiltered ? selection.trials : run.all;
    const attempts = attemptsOf(trials);
    const stateBars = ([state, group]) => bars(attemptsOf(group), unitSeconds, state, {
      color: colour(state),
      line: { color: colour("card"), width: attempts.length < 200 ? 1 : 0 },
      pattern: { shape: PATTERNS[state] ?? "", size: 5, solidity: 0.15, fillmode: "overlay", fgcolor: colour("card") },
    });
    const data = attempts.length > MAX_BARS
      ? [bars(busyStretches(attempts, seconds / 200), unitSeconds, "busy", { color: colour("accent") })]
      : byState(trials).map(stateBars);
    const layout = {
      xaxis: axis(`${unit} of searching`, { rangemode: "tozero" }),
      yaxis: axis("worker", { dtick: Math.ceil(workers / 16), range: [workers - 0.5, -0.5], showgrid: false }),
      barmode: "overlay",
      showlegend: true,
    };
    return { data, layout };
  });
}

// Returns a card's samples as steps, with a curve for each stretch in which the run held it.
function sampleCurves(points, value, unitSeconds) {
  const curves = [];
  points.forEach((point, index) => {
    if (!index || point.since - points[index - 1].until > point.until - point.since) curves.push([[], []]);
    curves.at(-1)[0].push(point.since / unitSeconds, point.until / unitSeconds);
    curves.at(-1)[1].push(value(point), value(point));
  });
  return curves;
}

// One measure of every card over time. It has the `key` of a sample, a `title`, and the `factor` that gives its unit.
export function cardUse(run, cards, { key, title, factor }) {
  if (!cards.some(({ points }) => points.some((point) => point[key] != null))) return null;
  return chart(`cards-${key}`, { label: `Each GPU's ${title}`, height: 220, inputs: cards }, () => {
    const [unit, unitSeconds] = timeUnit(run.summary.seconds);
    const value = (point) => (point[key] == null ? null : factor * point[key]);
    const data = cards.map((card, index) => lines(sampleCurves(card.points, value, unitSeconds), seriesColour(index), 2,
      { name: label(card.label), hoverinfo: "y+name" }));
    const range = key === "utilisation" ? [0, 102] : undefined;
    const yaxis = axis(title, { rangemode: "tozero", range });
    return { data, layout: { xaxis: axis(`${unit} of searching`), yaxis } };
  });
}
