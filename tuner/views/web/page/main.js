// Chooses the page that the address names, and draws it again whenever the address or the data changes.
import * as address from "lib/address.js";
import { h, onRedraw, redraw, render } from "lib/dom.js";
import { isReport, isUnreachable, settings, watchWhile } from "lib/source.js";
import { applyTheme, toggleTheme } from "lib/theme.js";
import { comparisonPage } from "pages/comparison.js";
import { runPage } from "pages/run.js";
import { runsPage } from "pages/runs.js";
import { steeringLayer } from "pages/steering.js";
import { trialPage } from "pages/trial.js";

// Returns the pages that lead to the present one. Each has a name, a link and a function that gives its content.
function trail() {
  const pages = settings.run ? [] : [{ name: "Runs", href: address.toPage({}), content: runsPage }];
  const run = settings.run ?? address.get("run");
  const trial = address.get("trial");
  if (run) {
    pages.push({ name: run, href: address.link({ trial: null }), content: () => runPage(run) });
    if (trial) pages.push({ name: `trial ${trial}`, content: () => trialPage(run, Number(trial)) });
  } else if (address.get("compare")) {
    pages.push({ name: "Comparison", content: () => comparisonPage(address.all("compare")) });
  }
  return pages;
}

function topBar(pages) {
  const crumbs = pages.map((page) =>
    page === pages.at(-1) ? h("span", { "aria-current": "page" }, page.name) : h("a", { href: page.href }, page.name));
  return h("div", { class: "top" },
    h("span", { class: "logo" }, "tuner"),
    h("nav", { "aria-label": "Pages" }, crumbs),
    isUnreachable() && h("span", { class: "badge failed", role: "alert" }, "No answer from tuner ui"),
    isReport && h("span", { class: "muted" }, "Report"),
    h("button", { id: "theme", class: "quiet", "aria-label": "Light or dark", onclick: toggleTheme }));
}

let shownKey = null;
const scrolledTo = new Map();

onRedraw(() => {
  const pages = trail();
  const key = pages.map((page) => page.name).reverse().join(" · ");
  const hasMoved = shownKey !== null && key !== shownKey;
  if (hasMoved) scrolledTo.set(shownKey, scrollY);
  applyTheme();
  document.title = `${key} · tuner`;
  const content = watchWhile(pages.at(-1).content);
  render(document.getElementById("page"), [topBar(pages), h("main", { key, tabindex: -1 }, content), steeringLayer()]);
  if (hasMoved) {
    document.querySelector("main").focus({ preventScroll: true });
    scrollTo(0, scrolledTo.get(key) ?? 0);
  }
  shownKey = key;
});

addEventListener("resize", redraw);
if (settings.reload_seconds) setTimeout(() => location.reload(), 1000 * settings.reload_seconds);
