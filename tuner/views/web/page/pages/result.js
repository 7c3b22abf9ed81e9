// The top of a run's page: how far the search is, and its winner.
import { bestOverCompute } from "charts/training.js";
import { h } from "lib/dom.js";
import { isReport, settings } from "lib/source.js";
import { capitalized, counted, countText, durationText, percentText, scoreText, valueText } from "lib/text.js";
import { badge, card, command, facts, gainMark, meter } from "lib/widgets.js";
import { trialLink } from "pages/leaderboard.js";
import { addButton, stopButton } from "pages/steering.js";

function progressBar({ progress, seconds_left: secondsLeft }) {
  const timeLeft = secondsLeft != null && `about ${durationText(secondsLeft)} left`;
  return h("div", { class: "progress" }, h("p", null, h("b", null, percentText(progress)), timeLeft), meter(progress));
}

export function runHeader(run) {
  const { summary } = run;
  const isRunning = summary.state === "running";
  const sentences = [
    `${counted(run.trials.length, "trial")} in ${durationText(summary.seconds)}`,
    summary.reason && capitalized(summary.reason),
    summary.is_stopping && "Stopping, while its trials save",
    settings.reload_seconds && "This page reloads itself until the search ends",
  ];
  return h("header", null,
    h("div", null,
      h("div", { class: "title" }, h("h1", null, run.name), badge(summary.state)),
      h("p", { class: "muted" }, sentences.filter(Boolean).join(" · "))),
    isRunning && summary.progress != null && progressBar(summary),
    !isReport && h("div", { class: "actions" }, addButton(run), isRunning && stopButton(run)));
}

function noWinner(run) {
  const isUnmet = run.trials[0]?.is_unmet && run.trials[0].score != null;
  const when = run.summary.state === "running" ? " yet" : "";
  return card("Result", {},
    h("p", null, `No trial ${isUnmet ? "meets the conditions" : "has a score"}${when}, so there is no winner.`),
    run.summary.outcome.map((sentence) => h("p", null, sentence)));
}

export function winnerCard(run) {
  const { winner, summary, objective } = run;
  if (!winner) return noWinner(run);
  const { commands, trainable_parameters: size } = run.parts.winner;
  const isConfirmed = winner.confirmed != null;
  const caption = [
    `Best ${objective.metric}`,
    summary.state === "running" && " so far",
    isConfirmed && ", as the mean on fresh seeds",
    ` (${objective.mode === "max" ? "higher" : "lower"} is better)`,
  ];
  const sizeNote = size > 0 && `, with ${countText(size)} trainable parameters`;
  const values = run.keys.map((key, index) => [key, valueText(winner.values[index])]);
  const metrics = run.tradeoffs.map(({ metric }, index) => [h("i", null, metric), scoreText(winner.metrics[index])]);
  return h("section", { class: "card hero" },
    h("div", null,
      h("h2", { class: "caption" }, caption),
      h("div", { class: "title" },
        h("p", { class: "score" }, isConfirmed ? scoreText(winner.confirmed) : scoreText(winner.score, winner.spread)),
        gainMark(summary.gain, objective.mode),
        h("p", null, "from ", trialLink(winner, winner.label), sizeNote)),
      h("p", { class: "outcome" }, summary.outcome.join(" ")),
      facts([...values, ...metrics], { class: "tiles" }),
      h("div", { class: "commands" }, command(commands.load), command(commands.export))),
    h("div", null,
      h("h2", { class: "caption" }, "Best score against compute"),
      bestOverCompute([{ name: run.name, best: run.parts.best, tint: "accent" }], objective, 200)));
}
