// The trials that are training now. They rank low until they have caught up, so the leaderboard would hide them.
import { h } from "lib/dom.js";
import { isReport } from "lib/source.js";
import { scoreText, trainedText, valueText } from "lib/text.js";
import { meter } from "lib/widgets.js";
import { trialLink } from "pages/leaderboard.js";
import { stopButton } from "pages/steering.js";

const workerOf = (trial) => trial.attempts.at(-1)?.[0];

function tile(run, trial) {
  const pairs = run.keys.map((key, index) => trial.values[index] != null && `${key}=${valueText(trial.values[index])}`);
  const values = pairs.filter(Boolean).join(" ");
  return h("li", { class: "card" },
    h("div", { class: "card-head" },
      h("span", { class: "state running" }, trialLink(trial, trial.label)),
      !isReport && !trial.is_retraining && stopButton(run, trial)),
    h("div", { class: "card-head" },
      h("b", null, scoreText(trial.score)),
      h("span", { class: "note" }, trial.progress != null && meter(trial.progress), trainedText(trial))),
    h("p", { class: "note", title: values }, values));
}

// They are in the order of their workers, and the strip keeps its height, so that nothing moves under the pointer.
export function runningTrials(run) {
  if (run.summary.state !== "running") return null;
  const trials = run.all.filter((trial) => trial.state === "running").sort((a, b) => workerOf(a) - workerOf(b));
  return h("ul", { id: "running", "aria-label": "Running trials" },
    trials.map((trial) => tile(run, trial)),
    trials.length === 0 && h("li", { class: "empty" }, "No trial is training at the moment."));
}
