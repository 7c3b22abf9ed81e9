// The table of a run's trials, and the bar that filters them.
import * as address from "lib/address.js";
import { h, memoized } from "lib/dom.js";
import { queryBox, queryRemarks, stateChips } from "lib/filter.js";
import { isFinished, TRIAL_STATES } from "lib/run.js";
import { axesOf, brushes, SELECTION_KEYS, setBrush } from "lib/selection.js";
import { apiUrl, isReport, settings } from "lib/source.js";
import { columnChooser, table } from "lib/table.js";
import { counted, countText, durationText, numberText, scoreText, sizeText, trainedText } from "lib/text.js";
import { seriesColour } from "lib/theme.js";
import { card, meter } from "lib/widgets.js";
import { stopButton } from "pages/steering.js";

// A report has pages only for its leaders.
export function trialLink(trial, ...content) {
  const hasPage = !isReport || `trial/${trial.number}` in settings.feeds;
  return hasPage ? h("a", { href: address.link({ trial: trial.number }) }, content) : content;
}

function stateCell(run, trial) {
  const canStop = !isReport && run.summary.state === "running" && !isFinished(trial);
  const mark = h("span", { class: `state ${trial.state}`, title: trial.reason }, trial.state);
  return [mark, canStop && stopButton(run, trial)];
}

const trainedCell = (trial) => [trial.progress != null && meter(trial.progress), trainedText(trial)];

export const columnsOf = memoized((run) => {
  // The column of a field of the trials, if any of them has it.
  const field = (id, title, options) =>
    run.trials.some((trial) => trial[id] != null) && { id, title, value: (trial) => trial[id], ...options };
  const number = (id, title, text) =>
    field(id, title, { isNumeric: true, cell: (trial) => trial[id] != null && text(trial[id], trial) });
  const metric = (name, index) => ({
    id: `metrics.${name}`,
    title: name,
    value: (trial) => trial.metrics[index],
    cell: (trial) => scoreText(trial.metrics[index]),
    isNumeric: true,
    isHidden: index >= run.tradeoffs.length,
  });
  const parameter = (key, index) => ({
    id: `params.${key}`,
    title: key,
    value: (trial) => trial.values[index],
    isNumeric: run.trials.some((trial) => typeof trial.values[index] === "number"),
  });
  return [
    number("rank", "rank", countText),
    field("number", "trial", { cell: (trial) => trialLink(trial, trial.number, trial.name && ` ${trial.name}`) }),
    field("name", "name", { isHidden: true }),
    number("score", run.objective.metric, (score, trial) => h("b", null, scoreText(score, trial.spread))),
    number("confirmed", "confirmed", (mean) => scoreText(mean)),
    ...run.metrics.map(metric),
    field("state", "state", { cell: (trial) => stateCell(run, trial) }),
    field("note", "note"),
    { id: "trained", title: "trained", value: (trial) => trial.progress ?? trial.evaluations, cell: trainedCell },
    number("seconds", "time", durationText),
    number("peak_bytes", "GPU memory", sizeText),
    ...run.keys.map(parameter),
    field("reason", "reason", { isHidden: true }),
  ].filter(Boolean);
});

function brushChip(axis, [low, high]) {
  const range = axis.options
    ? axis.options.filter((_, index) => low <= index && index <= high).join(", ") || "none"
    : `${numberText(low, 3)} to ${numberText(high, 3)}`;
  return h("button", { class: "chip removable", onclick: () => setBrush(axis, null) }, axis.label, h("b", null, range));
}

function exampleQuery(run) {
  const value = run.trials[0].values[0];
  if (value == null) return "trial<10";
  return typeof value === "number" ? `${run.keys[0]}<${numberText(value, 1)}` : `${run.keys[0]}=${value}`;
}

export function filterBar(run, selection) {
  const ranges = brushes();
  const share = selection.isFiltered && `${countText(selection.trials.length)} of `;
  const clear = () => address.change(Object.fromEntries(SELECTION_KEYS.map((key) => [key, null])));
  return h("div", { class: "filters", role: "search" },
    queryBox(exampleQuery(run)),
    stateChips(run.trials, TRIAL_STATES),
    axesOf(run).map((axis) => ranges.has(axis.id) && brushChip(axis, ranges.get(axis.id))),
    h("span", { id: "count", class: "muted" }, share, counted(run.trials.length, "trial")),
    SELECTION_KEYS.some(address.get) && h("button", { class: "quiet", onclick: clear }, "Clear"),
    queryRemarks(selection.remarks));
}

// The trials are named by a bit each, in hexadecimal, since a list of thousands would not fit in an address.
const csvUrl = memoized((run, { trials, isFiltered }) => {
  if (!isFiltered) return apiUrl("csv", [["run", run.name]]);
  const digits = [0];
  for (const { number } of trials) digits[number >> 2] |= 1 << (number & 3);
  const mask = Array.from(digits, (digit = 0) => digit.toString(16)).reverse().join("");
  return apiUrl("csv", [["run", run.name], ["mask", mask]]);
});

export function leaderboard(run, selection) {
  const columns = columnsOf(run);
  const pick = (trial) => {
    const place = selection.picked.indexOf(trial);
    return h("input", {
      type: "checkbox",
      "aria-label": `Highlight ${trial.label}`,
      checked: place >= 0,
      style: place >= 0 && `accent-color: var(--${seriesColour(place)})`,
      onchange: () => address.toggle("pick", trial.number),
    });
  };
  const rowClass = (trial) => (trial === run.winner ? "winner" : trial.is_unmet && trial.score != null && "muted");
  const download = !isReport &&
    h("a", { class: "button", href: csvUrl(run, selection), download: `${run.name}.csv` }, "CSV");
  const tools = h("div", { class: "actions" }, download, columnChooser(columns));
  return card("Leaderboard", { class: "flush", tools },
    table({ id: "trials", columns, rows: selection.trials, pick, rowClass }));
}
