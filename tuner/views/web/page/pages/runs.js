// The list of runs.
import * as address from "lib/address.js";
import { h } from "lib/dom.js";
import { matching, queryBox, queryRemarks, stateChips } from "lib/filter.js";
import { feed, partsOf, settings } from "lib/source.js";
import { table } from "lib/table.js";
import { agoText, counted, countText, durationText, percentText, scoreText, sizeText } from "lib/text.js";
import { badge, gainMark, meter, notice, pending } from "lib/widgets.js";

const STATES = ["running", "completed", "stopped", "interrupted", "failed", "damaged"];

function nameCell(name, run) {
  const remark = run.damage[0] ?? (run.state === "completed" || run.reason === run.state ? null : run.reason);
  return [
    run.state === "damaged" ? h("b", null, name) : h("a", { href: address.toPage({ run: name }) }, name),
    remark && h("p", { class: "remark" }, remark),
  ];
}

// `show` gives the cell of a run that has a value under this key.
function column(id, title, show, isNumeric = true) {
  return { id, title, value: (run) => run[id], cell: (run) => run[id] != null && show(run[id], run), isNumeric };
}

const COLUMNS = [
  column("name", "run", nameCell, false),
  column("state", "state", badge, false),
  column("score", "best score", (score) => h("b", null, scoreText(score))),
  column("metric", "metric", (metric, run) => `${metric} ${run.mode === "max" ? "↑" : "↓"}`, false),
  column("gain", "gain", (gain, run) => gainMark(gain, run.mode) ?? "0"),
  column("trials", "trials", countText),
  column("progress", "progress", (share) => [meter(share), percentText(share)], false),
  column("seconds_left", "time left", durationText),
  column("bytes", "disk", sizeText),
  column("updated", "updated", agoText),
];

function pick(run) {
  return run.metric != null && h("input", {
    type: "checkbox",
    "aria-label": `Pick ${run.name}`,
    checked: address.all("pick").includes(run.name),
    onchange: () => address.toggle("pick", run.name),
  });
}

// Running searches come first and in a fixed order, or they would change places with every event.
function byRecency(first, second) {
  const time = (run) => (run.state === "running" ? Number.MAX_VALUE : run.updated ?? 0);
  return time(second) - time(first) || first.name.localeCompare(second.name);
}

export function runsPage() {
  const source = feed("runs");
  if (!source.parts) return pending(source);
  const runs = partsOf(source.parts, "run").sort(byRecency);
  const { rows, remarks } = matching(runs, COLUMNS);
  const picked = address.all("pick");
  const bytes = runs.reduce((sum, run) => sum + run.bytes, 0);
  const compare = () => (location.hash = address.toPage({ compare: picked }));
  return [
    h("header", null,
      h("div", null,
        h("h1", null, "Runs"),
        h("p", { class: "muted" }, `${counted(runs.length, "run")} · ${sizeText(bytes)} · ${settings.location}`)),
      h("button", { class: "primary", disabled: picked.length < 2, onclick: compare },
        picked.length < 2 ? "Pick runs to compare" : `Compare ${picked.length} runs`)),
    source.error && notice(source.error.message),
    h("div", { class: "filters", role: "search" }, queryBox("score>0.9"), stateChips(runs, STATES), queryRemarks(remarks)),
    h("section", { class: "card flush roomy" }, runs.length
      ? table({ id: "runs", columns: COLUMNS, rows, pick })
      : h("p", { class: "empty" }, "There is no run here yet. One appears as soon as tune-run starts it.")),
  ];
}
