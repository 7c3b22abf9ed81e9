// The buttons and the dialog that stop a trial, stop the search and add a config.
import { h, redraw } from "lib/dom.js";
import { request } from "lib/source.js";
import { notice } from "lib/widgets.js";

const ANSWER_MILLISECONDS = 8000;
let question = null; // the open dialog: its `title`, `content` and `verb`, and the `path` and `query` to post to
let answer = null;

function ask(next) {
  question = next;
  redraw();
}

function showAnswer(message) {
  answer = message;
  setTimeout(() => {
    if (answer === message) answer = null;
    redraw();
  }, ANSWER_MILLISECONDS);
}

// Returns what the form holds, as `tuner add` takes it.
function assignments(form) {
  const filled = [...form.querySelectorAll("input")].filter((input) => input.value.trim());
  const lines = form.querySelector("textarea")?.value.split("\n") ?? [];
  const all = [...filled.map((input) => `${input.dataset.key}=${input.value.trim()}`), ...lines];
  return all.map((line) => line.trim()).filter(Boolean);
}

async function submit(event) {
  event.preventDefault();
  const asked = question;
  const body = new URLSearchParams(assignments(event.target).map((value) => ["value", value]));
  Object.assign(asked, { isWaiting: true, error: null });
  redraw();
  try {
    showAnswer((await request(asked.path, asked.query, { method: "POST", body })).message);
    if (question === asked) document.querySelector("dialog").close();
  } catch (error) {
    Object.assign(asked, { isWaiting: false, error: error.message.replace(/^command line: /gm, "") });
  }
  redraw();
}

// Stops a trial or, without one, the whole search.
export function stopButton(run, trial) {
  const title = trial ? `Stop ${trial.label}` : "Stop the search";
  const effect = trial
    ? "It keeps the score that it has, and its worker goes to another trial."
    : "Its running trials save first. The same tune-run command resumes it.";
  const query = trial ? [["run", run.name], ["trial", trial.number]] : [["run", run.name]];
  const onclick = () => ask({ title: `${title}?`, content: h("p", null, effect), verb: "Stop", path: "stop", query });
  return h("button", { class: "danger", "aria-label": title, onclick }, trial ? "Stop" : title);
}

// `params` fills the form, as pairs of a key and its value in YAML.
export function addButton(run, params) {
  const values = new Map(params);
  const hints = new Map([...(params ?? []).map(([key]) => [key, ""]), ...run.space]);
  if (!hints.has("name")) hints.set("name", "optional");
  const prefill = (input) => (input.defaultValue = values.get(input.dataset.key) ?? "");
  const field = ([key, hint]) =>
    h("label", null, key, h("input", { "data-key": key, placeholder: hint, draw: prefill }));
  const when = run.summary.state === "running" ? "next" : "when tune-run resumes the search";
  const content = [
    h("p", { class: "muted" }, `It trains ${when}. ${run.empty_key}`),
    h("div", { class: "fields" },
      [...hints].map(field),
      h("label", null, "other keys", h("textarea", { rows: 2, placeholder: "KEY=VALUE, one on each line" }))),
  ];
  const title = params ? "Add a variation" : "Add a config";
  const onclick = () => ask({ title, content, verb: "Add", path: "add", query: [["run", run.name]] });
  return h("button", { onclick }, title);
}

function openOnce(element) {
  if (!element.wasOpened) element.showModal();
  element.wasOpened = true;
}

function dialog({ title, content, verb, error, isWaiting }) {
  return h("dialog", { "aria-label": title, draw: openOnce, onclose: () => ask(null) },
    h("form", { onsubmit: submit },
      h("h2", null, title),
      h("div", null, content),
      h("div", { role: "alert" }, error && notice(error)),
      h("div", { class: "actions" },
        h("button", { type: "button", onclick: ({ target }) => target.closest("dialog").close() }, "Cancel"),
        h("button", { class: "primary", disabled: isWaiting }, isWaiting ? "Waiting for the search…" : verb))));
}

export function steeringLayer() {
  return [h("div", { id: "answer", role: "status" }, answer && h("p", null, answer)), question && dialog(question)];
}
