// A run's parts, put together in the form in which its pages and charts use them.
import { memoized } from "lib/dom.js";
import { partsOf } from "lib/source.js";

export const TRIAL_STATES = ["running", "paused", "completed", "plateaued", "pruned", "diverged", "failed"];
const SAME_SCORE = 1e-6; // a smaller relative difference is the rounding of 32-bit floats

export const hasCrashed = (trial) => trial.state === "diverged" || trial.state === "failed";
export const isFinished = (trial) => trial.state !== "running" && trial.state !== "paused";
export const areLevel = (first, second) =>
  Math.abs(first - second) <= SAME_SCORE * Math.max(Math.abs(first), Math.abs(second));

function byStanding(first, second) {
  for (let index = 0; index < first.standing.length; index++) {
    if (first.standing[index] !== second.standing[index]) return first.standing[index] - second.standing[index];
  }
  return 0;
}

// Trials that tie share a rank, and one that cannot win has none.
function setRanks(trials) {
  trials.forEach((trial, index) => {
    const previous = trials[index - 1];
    const isTied = previous?.rank && previous.confirmed == null && areLevel(previous.score, trial.score);
    if (trial.score == null || trial.is_unmet) trial.rank = null;
    else trial.rank = isTied ? previous.rank : index + 1;
  });
}

// It has the layout's fields. `trials` has the best first, and `all` has the retrainings of a confirmation too.
export const runOf = memoized((name, parts) => {
  const { layout, summary } = parts;
  const all = partsOf(parts, "trial");
  const trials = all.filter((trial) => !trial.is_retraining).sort(byStanding);
  setRanks(trials);
  const trial = (number) => parts[`trial/${number}`];
  return { name, parts, ...layout, summary, all, trials, trial, winner: trial(summary.winner) };
});
