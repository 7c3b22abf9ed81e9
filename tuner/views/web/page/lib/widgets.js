// The small pieces that all pages are made of.
import { h } from "lib/dom.js";
import { capitalized, numberText } from "lib/text.js";

// `note` is a line under the title, `tools` go beside it, and the other options are attributes.
export function card(title, { note, tools, class: extra = "", ...attributes }, ...content) {
  return h("section", { class: `card ${extra}`, ...attributes },
    h("div", { class: "card-head" }, h("h2", null, title), tools),
    note && h("p", { class: "note" }, note),
    content);
}

// A group keeps its place on the page even while it is empty, so that what follows is not built anew.
export const columns = (...cards) => h("div", { class: "columns" }, cards);
export const stack = (...cards) => h("div", { class: "stack" }, cards);

// Charts in rows of at most `most`, which are as even as they can be.
export function grid(charts, most = 5) {
  const count = charts.filter(Boolean).length;
  return h("div", { class: "grid", style: `--across: ${Math.ceil(count / Math.ceil(count / most))}` }, charts);
}

export const badge = (state) => h("span", { class: `badge ${state}` }, capitalized(state));
export const notice = (text) => h("p", { class: "notice" }, text);
export const block = (text) => h("pre", { tabindex: 0 }, text);
export const swatch = (tint) => h("i", { class: "swatch", style: `background: var(--${tint})` });
export const meter = (share) =>
  h("span", { class: "meter", "aria-hidden": "true" }, h("i", { style: `width: ${100 * Math.min(1, share)}%` }));

// What stands in for a page whose data has not arrived.
export function pending(source) {
  return source.error ? notice(source.error.message) : h("p", { class: "empty", role: "status" }, "Reading…");
}

export function gainMark(gain, mode) {
  if (!gain) return null;
  const kind = (gain > 0) === (mode === "max") ? "better" : "worse";
  return h("span", { class: `gain ${kind}`, title: "Against the baseline" }, gain > 0 && "+", numberText(gain, 4));
}

// Pairs of a name and a value. Those without a value are left out.
export function facts(pairs, attributes) {
  const known = pairs.filter(([, value]) => value != null && value !== false && value !== "");
  return h("dl", attributes, known.map(([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value))));
}

async function copy({ currentTarget: button }) {
  const code = button.previousSibling;
  getSelection().selectAllChildren(code); // which is all that a page without HTTPS can do
  await navigator.clipboard?.writeText(code.textContent);
}

export function command(text) {
  if (!text) return null;
  return h("div", { class: "command" }, h("code", null, text), h("button", { class: "quiet", onclick: copy }, "Copy"));
}

export function figureCard({ name, kind, source }) {
  const enlargeIfSmall = ({ target }) => target.classList.toggle("small", target.naturalWidth < 200);
  return card(name, {}, h("figure", null,
    kind === "image" && h("img", { src: source, alt: name, onload: enlargeIfSmall }),
    kind === "audio" && h("audio", { src: source, controls: true }),
    kind === "text" && block(source)));
}
