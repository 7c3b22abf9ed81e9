// Where data comes from: the server, which is asked for what is new, or the report's own file.
import { redraw } from "lib/dom.js";

// `run` names the only run, or else `location` holds several. A report has `feeds`, and a live one `reload_seconds`.
export const settings = JSON.parse(document.getElementById("settings").textContent);
export const isReport = "feeds" in settings;

const POLL_MILLISECONDS = 1000;
const KEPT_SOURCES = 8;
const sources = new Map(); // with the one that was used last at the end
let watched = new Set();

// Relative to the page, so that it holds under a proxy's prefix.
export function apiUrl(path, query = []) {
  const token = new URLSearchParams(location.search).get("token");
  return `${location.pathname.replace(/\/?$/, "/")}api/${path}?${new URLSearchParams([...query, ["token", token]])}`;
}

// Returns the server's JSON. Throws a TypeError if there is no answer, and an Error with the text of a refusal.
export async function request(path, query, options) {
  const response = await fetch(apiUrl(path, query), options).catch(() => {
    throw new TypeError("There is no answer. Check that tuner ui is still running, and that any tunnel to it is open.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

async function poll(source) {
  if (source.isBusy) return;
  source.isBusy = true;
  const errorBefore = source.error?.message;
  let hasNews = false;
  try {
    hasNews = await source.fetchNews();
    source.error = null;
  } catch (error) {
    source.error = error;
  }
  source.isBusy = false;
  if (hasNews || source.error?.message !== errorBefore) redraw();
}

// Returns the source of this key, which is kept up to date for as long as the page goes on asking for it.
// `create` gives an object whose `fetchNews` resolves to whether anything changed.
export function watch(key, create) {
  const source = sources.get(key) ?? create();
  sources.delete(key);
  sources.set(key, source);
  if (sources.size > KEPT_SOURCES) sources.delete(sources.keys().next().value);
  watched.add(source);
  return source;
}

// Builds a page, and from then on watches only the sources that it asked for.
export function watchWhile(build) {
  const before = watched;
  watched = new Set();
  const content = build();
  if (!isReport) for (const source of watched) if (!before.has(source)) poll(source);
  return content;
}

export const isUnreachable = () => [...watched].some((source) => source.error instanceof TypeError);

// The named parts of a page's data. `parts` is null until they have arrived, and is a new object after each change.
export function feed(path, query = []) {
  if (isReport) return { parts: settings.feeds[path === "trial" ? `trial/${new Map(query).get("trial")}` : path] };
  return watch(JSON.stringify([path, query]), () => ({
    parts: null,
    cursor: "",
    async fetchNews() {
      const news = await request(path, [...query, ["since", this.cursor]]);
      this.cursor = news.cursor;
      if (!news.is_whole && !Object.keys(news.parts).length) return false;
      this.parts = news.is_whole ? news.parts : { ...this.parts, ...news.parts };
      return true;
    },
  }));
}

// Returns the parts whose names start with `KIND/`. A part that is gone is null.
export function partsOf(parts, kind) {
  const prefix = `${kind}/`;
  return Object.keys(parts ?? {}).filter((name) => name.startsWith(prefix) && parts[name]).map((name) => parts[name]);
}

if (!isReport) setInterval(() => document.hidden || watched.forEach(poll), POLL_MILLISECONDS);
