// The trials that the filters and the brushes leave, which the table and every chart show.
import * as address from "lib/address.js";
import { memoized } from "lib/dom.js";
import { matching } from "lib/filter.js";

export const SELECTION_KEYS = ["q", "state", "brush", "pick", "focus"]; // of the address
const MAX_DRAWN = 300;
const LEADERS_DRAWN = 100;

// What a brush can be put on: each parameter, and the score. The value of a choice is the index of its option.
export const axesOf = memoized((run) => [
  ...run.parameters.map((axis, index) => ({ ...axis, id: axis.label, value: (trial) => trial.point[index] })),
  { id: "", label: run.objective.metric, isScore: true, value: (trial) => trial.score },
]);

// The address has each brush as `LOW_HIGH_ID`.
export function brushes() {
  return new Map(address.all("brush").map((written) => {
    const [low, high, ...id] = written.split("_");
    return [id.join("_"), [Number(low), Number(high)]];
  }));
}

export function setBrush(axis, range, options) {
  const all = brushes();
  if (range) all.set(axis.id, range);
  else all.delete(axis.id);
  address.change({ brush: [...all].map(([id, [low, high]]) => `${low}_${high}_${id}`) }, options);
}

// Returns the leaders, those that are running, and a sample of the rest that changes little as trials are added.
export function thinned(trials) {
  if (trials.length <= MAX_DRAWN) return trials;
  const share = (MAX_DRAWN - LEADERS_DRAWN) / (trials.length - LEADERS_DRAWN);
  const isSampled = (trial) => (trial.number * Math.SQRT2) % 1 < share;
  return trials.filter((trial, place) => place < LEADERS_DRAWN || trial.state === "running" || isSampled(trial));
}

const select = memoized((run, columns) => {
  let { rows: trials, remarks } = matching(run.trials, columns);
  for (const { id, value } of axesOf(run)) {
    const [low, high] = brushes().get(id) ?? [];
    const isInside = (number) => number != null && low <= number && number <= high;
    if (low !== undefined) trials = trials.filter((trial) => isInside(value(trial)));
  }
  const picked = address.all("pick").map(run.trial).filter(Boolean);
  const drawn = thinned(trials);
  const focus = address.get("focus") ? drawn.slice(0, Math.ceil(drawn.length / 3)) : null;
  return { trials, drawn, picked, focus, remarks, isFiltered: trials.length < run.trials.length };
});

// `trials` are all that match, `drawn` are as many as a chart can take, and `picked` were ticked in the table.
// If there is a `focus`, the scores of those trials fill the charts' height.
export const selectionOf = (run, columns) => select(run, columns, JSON.stringify(SELECTION_KEYS.map(address.all)));
