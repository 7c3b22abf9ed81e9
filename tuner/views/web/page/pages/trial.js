// A trial's page: why it ended, its config against the base, its curves, its figures and its log.
import { namedCurves } from "charts/training.js";
import * as address from "lib/address.js";
import { h } from "lib/dom.js";
import { isFinished, runOf } from "lib/run.js";
import { feed, isReport, partsOf } from "lib/source.js";
import { capitalized, countText, durationText, scoreText, sizeText, trainedText } from "lib/text.js";
import { badge, block, card, columns, command, facts, figureCard, grid, notice, pending, stack } from "lib/widgets.js";
import { trialLink } from "pages/leaderboard.js";
import { logCard } from "pages/log.js";
import { addButton, stopButton } from "pages/steering.js";

const USUAL_REASONS = { running: "It is training", paused: "It is waiting", completed: "It trained to its end" };

function header(run, trial, details) {
  const place = run.trials.indexOf(trial);
  const neighbour = (other, text) =>
    place >= 0 && other && h("a", { class: "button", href: address.link({ trial: other.number }) }, text);
  const canStop = run.summary.state === "running" && !isFinished(trial) && !trial.is_retraining;
  return h("header", null,
    h("div", null,
      h("div", { class: "title" },
        h("h1", null, capitalized(trial.label)),
        badge(trial.state),
        trial === run.winner && h("span", { class: "gain better" }, "Winner")),
      h("p", { id: "reason", class: "muted" }, trial.reason || USUAL_REASONS[trial.state])),
    !isReport && h("div", { class: "actions" },
      neighbour(run.trials[place - 1], "← Better"),
      neighbour(run.trials[place + 1], "Worse →"),
      addButton(run, details.params),
      canStop && stopButton(run, trial)));
}

function summaryCard(run, trial, details) {
  const parent = run.trial(details.parent);
  return h("section", { class: "card" }, facts([
    [run.objective.metric, scoreText(trial.score, trial.spread)],
    ["On fresh seeds", trial.confirmed != null && scoreText(trial.confirmed)],
    ["Rank", trial.rank && `${countText(trial.rank)} of ${countText(run.trials.length)}`],
    ["Trained", trainedText(trial)],
    ["Training time", durationText(trial.seconds)],
    ["Trainable parameters", details.trainable_parameters && countText(details.trainable_parameters)],
    ["Device", details.device],
    ["GPU memory", trial.peak_bytes && sizeText(trial.peak_bytes)],
    parent ? ["Started from", trialLink(parent, parent.label)] : ["Note", trial.note],
  ], { class: "figures" }));
}

function changesCard({ changes }) {
  const row = ([key, base, own]) => h("tr", null,
    h("th", { scope: "row" }, key),
    h("td", { class: "muted" }, base ?? "absent"),
    h("td", null, h("b", null, own ?? "absent")));
  const table = h("table", { class: "wrapping" },
    h("thead", null, h("tr", null, ["key", "base", "this trial"].map((title) => h("th", null, title)))),
    h("tbody", null, changes.map(row)));
  return card("Against the base", { id: "changes", class: "flush" },
    changes.length ? h("div", { class: "scroll" }, table) : h("p", { class: "empty" }, "It has the base's config."));
}

export function configCard(title, details) {
  return card(title, {}, block(details.config), facts([
    ["Loop", details.loop.map((pair) => pair.join(" ")).join(", ")],
    ["Final evaluation", details.final.map(([name, value]) => `${name} ${scoreText(value)}`).join(", ")],
    ["Each repeat", details.repeats.length > 1 && details.repeats.map((score) => scoreText(score)).join(", ")],
  ]));
}

function commandsCard({ commands }) {
  return card("Commands", { id: "commands" }, facts([
    ["Train it again", command(commands.repeat)],
    ["Export its model", command(commands.export) ?? "The run has no model of this trial."],
    ["Load it in Python", command(commands.load)],
  ]));
}

// The score's chart comes first, with the winner's curve beside it.
function curvesCard({ objective, unit, winner, parts }, trial, metrics) {
  const own = metrics.find(({ name }) => name === objective.metric) ?? trial;
  const others = metrics.filter((metric) => metric !== own);
  if (!own.curves.length && !others.length) return null;
  const series = [{ name: "this trial", curves: own.curves, tint: "accent" }];
  if (winner && winner !== trial) series.unshift({ name: "winner", curves: parts.winner.curves, tint: "pruned" });
  const titled = (metric, mode, lines) => h("div", null,
    h("h3", null, metric),
    namedCurves(`metric-${metric}`, lines, { unit, objective: { metric, mode }, height: 200 }));
  const charts = others.map(({ name, curves }) => titled(name, "min", [{ name, curves, tint: "accent" }]));
  return card("Curves", {}, grid([titled(objective.metric, objective.mode, series), ...charts], 4));
}

export function trialPage(name, number) {
  const runSource = feed("run", [["run", name]]);
  const source = feed("trial", [["run", name], ["trial", number]]);
  if (isReport && !source.parts) return notice("A report has pages only for its best trials. tuner ui has them all.");
  if (!source.parts) return pending(source);
  const run = runSource.parts && runOf(name, runSource.parts);
  const trial = run?.trial(number);
  if (!trial) return pending(runSource);
  const { details } = source.parts;
  const remarks = [details.passed_over, ...details.restarts.map((reason) => `Restarted: ${reason}`)];
  return [
    header(run, trial, details),
    stack(remarks.filter(Boolean).map(notice)),
    summaryCard(run, trial, details),
    details.traceback && card("Traceback", {}, block(details.traceback)),
    curvesCard(run, trial, partsOf(source.parts, "metric")),
    columns(changesCard(details), commandsCard(details)),
    columns(partsOf(source.parts, "figure").map(figureCard)),
    !isReport && logCard(name, number),
    configCard("The whole config", details),
  ];
}
