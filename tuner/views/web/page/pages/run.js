// A run's page: its result first, and then the trials, the parameters and the compute.
import { hasDrawnCharts } from "charts/chart.js";
import { confirmedScores, scoreAgainstMetric } from "charts/choosing.js";
import { parallelCoordinates } from "charts/parallel.js";
import { learningCurves, scoreByTrial } from "charts/training.js";
import { cardUse, timeline } from "charts/workers.js";
import * as address from "lib/address.js";
import { h } from "lib/dom.js";
import { isFinished, runOf } from "lib/run.js";
import { selectionOf } from "lib/selection.js";
import { feed, isReport, partsOf } from "lib/source.js";
import { counted, countText, shortened } from "lib/text.js";
import { seriesColour } from "lib/theme.js";
import { block, card, columns, command, figureCard, grid, notice, pending, stack, swatch } from "lib/widgets.js";
import { columnsOf, filterBar, leaderboard } from "pages/leaderboard.js";
import { parameterCards, populationCards } from "pages/parameters.js";
import { runHeader, winnerCard } from "pages/result.js";
import { runningTrials } from "pages/running.js";
import { configCard } from "pages/trial.js";

const CARD_MEASURES = [
  { key: "utilisation", title: "busy, in %", factor: 100 },
  { key: "peak_bytes", title: "memory, in GB", factor: 1e-9 },
  { key: "watts", title: "power, in W", factor: 1 },
  { key: "trials", title: "trials at once", factor: 1 },
];

function adviceCard(advice) {
  if (!advice?.length) return null;
  return card("What to try next", { id: "advice", class: "advice" },
    h("ul", null, advice.map((piece) => h("li", null, piece.text, command(piece.command)))));
}

function explorer(run, selection) {
  const { drawn, trials } = selection;
  const note = drawn.length < trials.length
    ? `Charts draw the leaders and a sample: ${countText(drawn.length)} trials.`
    : "Click a mark to open its trial, and drag to zoom.";
  const ramp = h("span", { class: "ramp" }, "worst", h("i"), "best");
  const onclick = () => address.toggle("focus", "best");
  const focus = h("button", { class: "chip small", "aria-pressed": String(selection.focus !== null), onclick },
    "Zoom to the best third");
  const height = 280;
  return h("div", { class: "columns explorer" },
    run.parameters.length > 0 && card("The parameters together",
      { id: "parallel", note: "Drag along an axis to select trials. Click it to clear.", tools: ramp },
      parallelCoordinates(run, selection, height)),
    run.trials.some((trial) => trial.evaluations > 1) || !run.trials.some(isFinished)
      ? card("Learning curves", { note, tools: focus }, learningCurves(run, selection, height))
      : card("Scores, trial by trial", { note, tools: focus }, scoreByTrial(run, selection, height)));
}

function choosingCards(run, selection) {
  const note = "They share their seeds, so two of them are compared seed by seed. " +
    "That can tell them apart even where their intervals overlap.";
  return columns(
    run.parts.finalists && card("The finalists, retrained on fresh seeds", { note }, confirmedScores(run)),
    run.tradeoffs.map(({ metric }, index) =>
      card(`${run.objective.metric} against ${metric}`, {}, scoreAgainstMetric(run, selection, index))));
}

function gpuCard(run) {
  const cards = partsOf(run.parts, "card");
  if (!cards.length) return null;
  return card("GPUs", { id: "gpus", note: run.summary.gpu_hours },
    h("div", null, cards.map(({ text }, index) => h("p", null, swatch(seriesColour(index)), text))),
    grid(CARD_MEASURES.map((measure) => cardUse(run, cards, measure))));
}

function failuresCard(run) {
  const failures = partsOf(run.parts, "failure").sort((a, b) => b.count - a.count);
  if (!failures.length) return null;
  const group = ({ count, trials, state, reason, traceback }) => h("details", null,
    h("summary", null, h("b", null, `${counted(count, "trial")} ${state}:`), " ", shortened(reason ?? "", 200)),
    h("p", { class: "note" }, `Trials ${trials}`),
    block(traceback ?? reason));
  return card("Failures, by cause", { id: "failures" }, failures.map(group));
}

function trialSections(run, analysis) {
  const selection = selectionOf(run, columnsOf(run));
  return stack(
    filterBar(run, selection),
    explorer(run, selection),
    leaderboard(run, selection),
    run.parts.population ? populationCards(run) : parameterCards(run, selection, analysis?.importance),
    choosingCards(run, selection),
    card("Workers", { id: "workers", note: run.summary.savings }, timeline(run, selection)));
}

export function runPage(name) {
  const source = feed("run", [["run", name]]);
  if (!source.parts) return pending(source);
  const run = runOf(name, source.parts);
  const analysis = isReport || hasDrawnCharts() ? feed("analysis", [["run", name]]).parts : null;
  return [
    runHeader(run),
    stack(source.error && notice(source.error.message), run.summary.notices.map(notice)),
    winnerCard(run),
    runningTrials(run),
    adviceCard(analysis?.advice),
    run.trials.length > 0 && trialSections(run, analysis),
    gpuCard(run),
    failuresCard(run),
    columns(
      run.winner && configCard("The winner's config", run.parts.winner),
      partsOf(analysis, "figure").map(figureCard)),
  ];
}
