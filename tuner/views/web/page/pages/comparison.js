// Several runs side by side.
import { bestOverCompute, namedCurves } from "charts/training.js";
import * as address from "lib/address.js";
import { h } from "lib/dom.js";
import { feed, partsOf } from "lib/source.js";
import { counted, durationText, scoreText, sizeText } from "lib/text.js";
import { seriesColour } from "lib/theme.js";
import { badge, card, columns, gainMark, notice, pending, stack, swatch } from "lib/widgets.js";

const DIFFERENCES = { space: "Space", base: "Base", settings: "Settings", environment: "Environment" };
const MAX_OPEN_DIFF = 1000; // characters

// Each row is a key, followed by a cell for each run.
function sideBySide(runs, rows) {
  const title = ({ name, tint }) =>
    h("th", { scope: "col" }, swatch(tint), h("a", { href: address.toPage({ run: name }) }, name));
  const line = ([key, ...cells]) => h("tr", null,
    h("th", { scope: "row" }, key),
    cells.map((cell) => h("td", { class: cell == null && "muted" }, cell ?? "absent")));
  return h("div", { class: "scroll" },
    h("table", { class: "wrapping even", style: `min-width: ${115 * (runs.length + 1)}px` },
      h("thead", null, h("tr", null, h("td"), runs.map(title))),
      h("tbody", null, rows.map(line))));
}

function winnersCard(runs) {
  const row = (key, cell) => [key, ...runs.map(cell)];
  const keys = [...new Set(runs.flatMap((run) => run.values.map(([key]) => key)))];
  const rows = [
    row("best score", (run) => h("div", { class: "title" },
      h("span", { class: "score" }, scoreText(run.score)), run.metric, gainMark(run.gain, run.mode))),
    runs.some((run) => run.confirmed != null) && row("on fresh seeds", (run) => scoreText(run.confirmed)),
    row("search", ({ state, trials, seconds, bytes }) =>
      [badge(state), ` ${counted(trials, "trial")} in ${durationText(seconds)}, ${sizeText(bytes)}`]),
    row("winner", ({ name, winner }) =>
      winner == null ? "none" : h("a", { href: address.toPage({ run: name, trial: winner }) }, `trial ${winner}`)),
    ...keys.map((key) => row(key, (run) => new Map(run.values).get(key))),
  ];
  return card("Winners", { id: "winners", class: "flush roomy" }, sideBySide(runs, rows.filter(Boolean)));
}

function curveCards(runs) {
  const distinct = (key) => [...new Set(runs.map((run) => run[key]))].join(" or ");
  const objective = { metric: distinct("metric"), mode: distinct("mode") };
  const unit = distinct("unit");
  const height = 300;
  return columns(
    card("Best score against compute", {}, bestOverCompute(runs, objective, height)),
    card(`The winners' ${objective.metric}`, {}, namedCurves("curves", runs, { unit, objective, height })));
}

function diffBlock(diff) {
  const kinds = { "+": "added", "-": "removed", "@": "muted" };
  const lines = diff.split("\n").slice(2); // the first two only name the file
  return h("pre", { class: "diff", tabindex: 0 }, lines.map((line) => h("span", { class: kinds[line[0]] }, line)));
}

function codeCard(runs, files) {
  if (!files.length) return null;
  const rows = files.map(({ path, versions }) => [path, ...versions.map((number) => number && `version ${number}`)]);
  const namesWith = (diffs, diff) => runs.filter((_, index) => diffs[index] === diff).map(({ name }) => name).join(", ");
  const changes = ({ path, diffs }) => [...new Set(diffs)].map((diff) => diff &&
    h("details", { open: diff.length < MAX_OPEN_DIFF },
      h("summary", null, h("b", null, path), ` from ${runs[0].name} to ${namesWith(diffs, diff)}`),
      diffBlock(diff)));
  return card("Code", { id: "code", class: "flush roomy" }, sideBySide(runs, rows), files.map(changes));
}

export function comparisonPage(names) {
  const source = feed("comparison", names.map((name) => ["run", name]));
  const { parts } = source;
  if (!parts) return pending(source);
  const runs = partsOf(parts, "run").map((run, index) => ({ ...run, tint: seriesColour(index) }));
  // A warning may be that the code could not be compared.
  const kinds = parts.warnings.length ? Object.keys(DIFFERENCES) : [...Object.keys(DIFFERENCES), "code"];
  const same = kinds.filter((kind) => !parts[kind].length).join(", ");
  return [
    h("header", null, h("div", null,
      h("h1", null, "Comparison"),
      h("p", { class: "muted" }, "Below the curves is all that differs.", same && ` The same in all: ${same}.`))),
    stack(source.error && notice(source.error.message), parts.warnings.map(notice)),
    winnersCard(runs),
    curveCards(runs),
    Object.entries(DIFFERENCES).map(([kind, title]) =>
      parts[kind].length > 0 && card(title, { id: kind, class: "flush roomy" }, sideBySide(runs, parts[kind]))),
    codeCard(runs, parts.code),
    parts.other_files && h("p", { class: "muted" }, parts.other_files),
  ];
}
