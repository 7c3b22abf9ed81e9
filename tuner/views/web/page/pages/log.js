// A trial's log, which follows its end as it grows unless the reader has scrolled up.
import { h } from "lib/dom.js";
import { request, watch } from "lib/source.js";
import { card, notice } from "lib/widgets.js";

const TAIL = 200_000; // the most that is shown, in bytes at first and in characters from then on

function logSource(run, trial) {
  return watch(JSON.stringify(["log", run, trial]), () => ({
    text: "",
    unfinished: "", // a last line that may still be redrawn, as a progress bar is
    offset: -TAIL,
    isCut: false,
    async fetchNews() {
      const chunk = await request("log", [["run", run], ["trial", trial], ["offset", this.offset]]);
      const hasNews = chunk.text !== "" || chunk.unfinished !== this.unfinished;
      const text = (this.offset < 0 ? "" : this.text) + chunk.text;
      this.isCut ||= text.length > TAIL || (this.offset < 0 && chunk.start > 0);
      this.text = text.slice(-TAIL);
      this.unfinished = chunk.unfinished;
      this.offset = chunk.has_more ? -TAIL : chunk.end;
      return hasNews;
    },
  }));
}

function noteScroll({ target }) {
  target.isScrolledUp = target.scrollTop + target.clientHeight < target.scrollHeight - 4;
}

function follow(element) {
  if (!element.isScrolledUp) element.scrollTop = element.scrollHeight;
}

export function logCard(run, trial) {
  const log = logSource(run, trial);
  const text = log.text + log.unfinished;
  return card("Log", { note: log.isCut && "This is its end. tuner logs prints all of it." },
    log.error && notice(log.error.message),
    text
      ? h("pre", { id: "log", tabindex: 0, onscroll: noteScroll, draw: follow }, text)
      : h("p", { class: "muted" }, "It has printed nothing."));
}
