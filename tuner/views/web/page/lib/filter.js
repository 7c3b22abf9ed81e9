// Filters rows by their state and by a query such as `lr<0.01 optimizer=adam`.
import * as address from "lib/address.js";
import { h } from "lib/dom.js";
import { countText, valueText } from "lib/text.js";

const ORDERS = {
  "<=": (value, wanted) => value <= wanted,
  ">=": (value, wanted) => value >= wanted,
  "<": (value, wanted) => value < wanted,
  ">": (value, wanted) => value > wanted,
};
const QUOTED = `"[^"]*"|'[^']*'`;
const TERM = new RegExp(`(${QUOTED}|[^\\s<>=]*?)\\s*([<>!=]=|[<>=])\\s*(${QUOTED}|\\S*)|(${QUOTED}|\\S+)`, "g");
const MAX_NAMED = 30; // columns, in a remark

const unquoted = (text) => text.replace(/^(["'])(.*)\1$/, "$2");
const quoted = (name) => (/[\s<>=]/.test(name) ? `"${name}"` : name);
const isNumber = (value) => value != null && value !== "" && !Number.isNaN(Number(value));
const fullName = ({ id }) => (id.includes(".") ? id : `trial.${id}`);

// Returns the columns that go by a name. Its case counts only where that tells them apart.
function columnsNamed(name, columns) {
  const named = (fold) =>
    columns.filter((column) => [column.id, column.title, fullName(column)].map(fold).includes(fold(name)));
  return named(String).length ? named(String) : named((text) => text.toLowerCase());
}

// A number may also be written as it is shown.
function isEqual(value, wanted) {
  if (typeof value !== "number") return value.toLowerCase() === wanted;
  return value === Number(wanted) || valueText(value) === wanted;
}

// Returns the `test` of a term that compares a column with a value, unless it has a mistake, and any `remark` on it.
function comparison(name, operator, written, rows, columns) {
  const leftOut = (why) => ({ remark: `${quoted(name)}${operator}${written} is left out: ${why}` });
  const others = columnsNamed(name, columns);
  const column = others.pop();
  if (!column) {
    const names = [...new Set(columns.map(({ title }) => quoted(title)))];
    const listed = names.slice(0, MAX_NAMED).join(", ") + (names.length > MAX_NAMED ? " and more" : "");
    return leftOut(`there is no such column. There are ${listed}.`);
  }
  const wanted = unquoted(written).toLowerCase();
  if (!wanted) return {}; // it is still being typed
  const values = rows.map(column.value).filter((value) => value != null);
  const hasNumbers = values.some(isNumber);
  const needsNumber = hasNumbers && (operator in ORDERS || values.every((value) => typeof value === "number"));
  if (needsNumber && !isNumber(wanted)) return leftOut(`${quoted(name)} has numbers, and ${written} is not one.`);

  let holds = (value) => isEqual(value, wanted) === (operator !== "!=");
  if (operator in ORDERS) {
    const comparable = hasNumbers ? Number : (text) => text.toLowerCase();
    holds = (value) => ORDERS[operator](comparable(value), comparable(wanted));
  }
  const spelled = (own) => quoted(fullName(own));
  const remark = others.length > 0 &&
    `${quoted(name)} means ${spelled(column)} here. You can also write ${others.map(spelled).join(" or ")}.`;
  return { test: (row) => column.value(row) != null && holds(column.value(row)), remark };
}

// A word that is not part of a comparison has to occur in one of a row's texts.
function occurrence(word, columns) {
  const holdsWord = (value) => typeof value === "string" && value.toLowerCase().includes(word.toLowerCase());
  return { test: (row) => columns.some(({ value }) => holdsWord(value(row))) };
}

// Returns the `rows` that match, and the `remarks` on the query's terms.
export function matching(rows, columns) {
  const terms = [...(address.get("q") ?? "").matchAll(TERM)].map(([, name, operator, written, word]) =>
    word ? occurrence(unquoted(word), columns) : comparison(unquoted(name), operator, written, rows, columns));
  const tests = terms.map(({ test }) => test).filter(Boolean);
  const states = address.all("state");
  if (states.length) tests.push((row) => states.includes(row.state));
  const remarks = terms.map(({ remark }) => remark).filter(Boolean);
  return { rows: rows.filter((row) => tests.every((test) => test(row))), remarks };
}

export const queryRemarks = (remarks) =>
  remarks.length > 0 && h("p", { id: "remarks", class: "notice", role: "status" }, remarks.join("\n"));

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
