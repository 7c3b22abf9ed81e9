// Filters rows by their state and by a query such as `lr<0.01 optimizer=adam`.
import * as address from "lib/address.js";
import { h } from "lib/dom.js";
import { countText, valueText } from "lib/text.js";

const OPERATORS = {
  "<=": (order) => order <= 0,
  ">=": (order) => order >= 0,
  "!=": (order) => order !== 0,
  "<": (order) => order < 0,
  ">": (order) => order > 0,
  "=": (order) => order === 0,
};
const OPERATOR = Object.keys(OPERATORS).join("|");

// A number that is asked to be equal may also be written as it is shown.
function compared(value, operator, wanted) {
  if (typeof value !== "number") return value.toLowerCase() < wanted ? -1 : Number(value.toLowerCase() > wanted);
  return (operator === "=" || operator === "!=") && valueText(value) === wanted ? 0 : value - Number(wanted);
}

// A term compares a column with a value. Any other word has to occur in one of a row's texts.
function testOf(term, columns) {
  const [, name, operator, wanted] = term.match(`^(.+?)(${OPERATOR})(.*)$`) ?? [];
  const column = columns.findLast(({ id, title }) => id.toLowerCase() === name || title.toLowerCase() === name);
  if (!column) {
    const holdsTerm = (value) => typeof value === "string" && value.toLowerCase().includes(term);
    return (row) => columns.some(({ value }) => holdsTerm(value(row)));
  }
  if (!wanted) return () => true; // it is still being typed
  return (row) => column.value(row) != null && OPERATORS[operator](compared(column.value(row), operator, wanted));
}

export function matching(rows, columns) {
  const query = (address.get("q") ?? "").toLowerCase().replace(new RegExp(`\\s*(${OPERATOR})\\s*`, "g"), "$1");
  const tests = query.split(/\s+/).filter(Boolean).map((term) => testOf(term, columns));
  const states = address.all("state");
  if (states.length) tests.push((row) => states.includes(row.state));
  return rows.filter((row) => tests.every((test) => test(row)));
}

export function queryBox(example) {
  return h("input", {
    type: "search",
    "aria-label": "Filter",
    placeholder: `Filter, as in ${example}`,
    value: address.get("q") ?? "",
    oninput: ({ target }) => address.change({ q: target.value }),
  });
}

// A button for each of these states that any row has, with their count.
export function stateChips(rows, states) {
  return h("span", { class: "chips" }, states.map((state) => {
    const count = rows.filter((row) => row.state === state).length;
    const isChosen = address.all("state").includes(state);
    if (!count && !isChosen) return null;
    const attributes = { "aria-pressed": String(isChosen), onclick: () => address.toggle("state", state) };
    return h("button", { class: `chip state ${state}`, ...attributes }, state, h("b", null, countText(count)));
  }));
}
