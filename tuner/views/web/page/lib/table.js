// A table that can be sorted, and whose columns can be chosen.
//
// A column has an `id`, a `title` and a `value(row)` to sort and filter by. It may have a `cell(row)` to show in the
// value's place, and may be `isNumeric` or `isHidden` at first.
import * as address from "lib/address.js";
import { h } from "lib/dom.js";
import { countText, valueText } from "lib/text.js";

const FIRST_ROWS = 50;
const collator = new Intl.Collator("en", { numeric: true });

// The address lists the columns that are not as they were at first.
const isShown = (column) => Boolean(column.isHidden) === address.all("column").includes(column.id);

function compareValues(first, second, sign) {
  if (first == null || second == null) return (first == null) - (second == null); // empty cells stay last
  const areNumbers = typeof first === "number" && typeof second === "number";
  return sign * (areNumbers ? first - second : collator.compare(first, second));
}

// The address has a column's id, with `-` before it for a falling order.
function sorting(columns) {
  const written = address.get("sort") ?? "";
  const column = columns.find(({ id }) => id === written.replace(/^-/, ""));
  return { column, sign: written.startsWith("-") ? -1 : 1 };
}

function sorted(rows, { column, sign }) {
  if (!column) return rows;
  const keyed = rows.map((row) => [column.value(row), row]);
  return keyed.sort(([first], [second]) => compareValues(first, second, sign)).map(([, row]) => row);
}

function heading(column, order) {
  const sign = order.column === column ? order.sign : 0;
  const sort = () => address.change({ sort: sign > 0 ? `-${column.id}` : column.id });
  const attributes = { scope: "col", class: column.isNumeric && "number" };
  return h("th", { ...attributes, "aria-sort": sign !== 0 && (sign > 0 ? "ascending" : "descending") },
    h("button", { onclick: sort }, column.title));
}

function cell(column, row) {
  const content = column.cell ? column.cell(row) : valueText(column.value(row));
  return h("td", { class: column.isNumeric && "number" }, content);
}

// `pick(row)` gives the control at the start of a row, and `rowClass(row)` its class.
export function table({ id, columns, rows, pick, rowClass }) {
  const order = sorting(columns);
  const shown = columns.filter(isShown);
  const most = Number(address.get("rows")) || FIRST_ROWS;
  const showMore = () => address.change({ rows: 4 * most });
  const line = (row) => h("tr", { class: rowClass?.(row) },
    h("td", { class: "pick" }, pick(row)),
    shown.map((column) => cell(column, row)));
  return h("div", { class: "scroll" },
    h("table", { id },
      h("thead", null, h("tr", null, h("td", { class: "pick" }), shown.map((column) => heading(column, order)))),
      h("tbody", null, sorted(rows, order).slice(0, most).map(line))),
    rows.length === 0 && h("p", { class: "empty" }, "Nothing matches."),
    rows.length > most && h("button", { class: "more", onclick: showMore }, `Show more of ${countText(rows.length)}`));
}

export function columnChooser(columns) {
  const choice = (column) => h("label", null,
    h("input", { type: "checkbox", checked: isShown(column), onchange: () => address.toggle("column", column.id) }),
    column.title);
  return [
    h("button", { popovertarget: "columns" }, "Columns"),
    h("div", { id: "columns", popover: "auto" }, columns.map(choice)),
  ];
}
