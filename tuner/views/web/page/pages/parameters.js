// The part of a run's page about its parameters: which of them matter and how, or how a population changed them.
import { parameterPair, scoreAgainst } from "charts/parameters.js";
import { lineage, scheduleOf } from "charts/population.js";
import * as address from "lib/address.js";
import { h } from "lib/dom.js";
import { hasCrashed } from "lib/run.js";
import { axesOf } from "lib/selection.js";
import { percentText } from "lib/text.js";
import { card, columns, grid, meter, stack } from "lib/widgets.js";

const MAX_CHARTS = 24;

const parametersOf = (run) => axesOf(run).filter((axis) => !axis.isScore);

function importanceCard(run, importance) {
  const title = "Which parameters matter";
  if (!importance?.shares.length) {
    const why = importance?.why_unknown ?? "Fitting a model…";
    return card(title, { id: "importance" }, h("p", { class: "empty" }, why));
  }
  const note = `Each parameter's share of the effect on ${run.objective.metric}, over the ranges that were tried. ` +
    `The model explains ${percentText(importance.explained)} of the differences between trials that it had not seen.`;
  const bar = ([label, share]) => [h("span", null, label), meter(share), h("b", null, percentText(share))];
  return card(title, { id: "importance", note }, h("div", { class: "bars" }, importance.shares.map(bar)));
}

function pairCard(run, selection, ranked) {
  const chosen = (key, usual) => ranked.find(({ label }) => label === address.get(key)) ?? usual;
  const menu = (key, parameter) => {
    const onchange = ({ target }) => address.change({ [key]: target.value });
    return h("select", { "aria-label": `The ${key} axis`, value: parameter.label, onchange },
      ranked.map(({ label }) => h("option", { value: label }, label)));
  };
  const across = chosen("x", ranked[0]);
  const up = chosen("y", ranked[1]);
  const tools = h("div", { class: "actions" }, menu("y", up), "against", menu("x", across));
  const note = "The stronger its colour, the better a trial's rank.";
  return card("Two at a time", { tools, note }, parameterPair(run, selection, across, up));
}

function scoreCard(run, selection, ranked) {
  const leftOut = ranked.slice(MAX_CHARTS).map(({ label }) => label);
  const note = [
    "Filled marks trained to their end. Hollow ones did not, so their scores may understate them. ",
    run.trials.some(hasCrashed) && "Crosses, in the strip below, crashed. ",
    run.trials.some((trial) => trial.is_unmet) && "An orange ring marks a trial that fails a condition. ",
    "Each chart shows only the trials in which its parameter was active. ",
    leftOut.length > 0 && `Left out for lack of room: ${leftOut.join(", ")}.`,
  ];
  const charts = ranked.slice(0, MAX_CHARTS).map((parameter, index) => scoreAgainst(run, selection, parameter, index));
  const title = `${run.objective.metric} against each parameter`;
  return card(title, { id: "parameters", note }, grid(charts));
}

export function parameterCards(run, selection, importance) {
  if (!run.parameters.length || run.trials[1]?.score == null) return null;
  const shares = new Map(importance?.shares);
  const ranked = parametersOf(run).sort((a, b) => (shares.get(b.label) ?? 0) - (shares.get(a.label) ?? 0));
  return stack(
    columns(importanceCard(run, importance), ranked.length > 1 && pairCard(run, selection, ranked)),
    scoreCard(run, selection, ranked));
}

// A fork's score comes from its ancestors' values too, so the score against its own values would mislead.
export function populationCards(run) {
  const parameters = run.winner ? parametersOf(run).filter(({ value }) => value(run.winner) != null) : [];
  return columns(
    card("Lineage", { note: "Each line is a trial, which starts from its parent's checkpoint." }, lineage(run)),
    parameters.length > 0 && card("Schedule", { note: "The values that trained the winner, stage by stage." },
      grid(parameters.map((parameter, index) => scheduleOf(run, parameter, index)), 2)));
}
