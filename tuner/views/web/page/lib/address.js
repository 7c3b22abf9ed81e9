// The address after its `#` holds the page and all that is selected on it, so a link or a reload shows the same view.
import { redraw } from "lib/dom.js";

const REST_MILLISECONDS = 100;
let current = new URLSearchParams(location.hash.slice(1));
let writing = null;

export const get = (key) => current.get(key);
export const all = (key) => current.getAll(key);

// Each change is a value, a list of values, or null to remove the key.
function changed(start, changes) {
  const result = new URLSearchParams(start);
  for (const [key, value] of Object.entries(changes)) {
    result.delete(key);
    for (const item of [value].flat()) if (item != null && item !== "") result.append(key, item);
  }
  return result;
}

// Returns a link that keeps the selection.
export const link = (changes) => `#${changed(current, changes)}`;

// Returns a link to another page, which starts with nothing selected.
export const toPage = (values) => `#${changed("", { ...values, theme: get("theme") })}`;

// Browsers limit how often the address may change, so one that `isPassing`, as in a drag, is written once it rests.
export function change(changes, { isPassing = false } = {}) {
  current = changed(current, changes);
  redraw();
  const write = () => history.replaceState(null, "", `#${current}`);
  clearTimeout(writing);
  if (isPassing) writing = setTimeout(write, REST_MILLISECONDS);
  else write();
}

// Adds a value to a key's list, or takes it out.
export function toggle(key, value) {
  const others = all(key).filter((item) => item !== String(value));
  change({ [key]: others.length < all(key).length ? others : [...others, value] });
}

addEventListener("popstate", () => {
  current = new URLSearchParams(location.hash.slice(1));
  redraw();
});
