"""python -m scripts.ui_benchmark [--trials N] [--repeats N]

Times `tuner ui` and its page in headless Chromium, on a run of 10,000 trials. A view counts as shown once its table
and every chart in sight have been drawn. Beside each time is the CPU time of the server and the browser together.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from playwright.sync_api import Browser, Page

from tuner.record.events import Event, TrialCreated

from .large_run import append_events, simulated_events
from .programs import chromium, new_tab, served

LATE_TRIALS = 10  # are added while the server runs, to measure an update
QUERIES = ("lr<0.01", "lr<0.001 optimizer=adam", "completed")
UNTIL_SHOWN = """async () => {
    const pause = () => new Promise((resolve) => setTimeout(resolve, 10));
    const isInSight = ({ top, bottom }) => bottom > 0 && top < innerHeight;
    const waiting = () => [...document.querySelectorAll("[aria-busy]")].map((chart) => chart.getBoundingClientRect());
    do await pause(); while (!document.querySelector("#trials td") || waiting().some(isInSight));
    await new Promise(requestAnimationFrame);
}"""


def _cpu_seconds() -> float:
    """Returns the CPU time of the server and the browser, without that of Playwright's driver."""
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "run-driver" not in process.cmdline():
                total += sum(process.cpu_times()[:2])
    return total


class Timings:
    """The seconds that each kind of step took, on the clock and of CPU."""

    def __init__(self) -> None:
        self._seconds: dict[str, list[tuple[float, float]]] = defaultdict(list)

    @contextmanager
    def of(self, step: str) -> Iterator[None]:
        cpu = _cpu_seconds()
        started = time.perf_counter()
        yield
        self._seconds[step].append((time.perf_counter() - started, _cpu_seconds() - cpu))

    def show(self) -> None:
        for step, pairs in self._seconds.items():
            clock, cpu = zip(*pairs, strict=True)
            median = statistics.median
            print(f"{step:32} median {median(clock):.2f} s, at most {max(clock):.2f} s; CPU {median(cpu):.2f} s")


def _select(page: Page, timings: Timings) -> None:
    page.wait_for_selector("#importance .bars")
    page.wait_for_selector(".chart:not(.js-plotly-plot)", state="detached")
    page.locator("#parallel").evaluate("card => card.scrollIntoView()")
    search = page.get_by_role("searchbox")
    for query in QUERIES:
        search.focus()
        search.select_text()
        before = page.inner_text("#count")
        with timings.of("a filter"):
            page.keyboard.insert_text(query)
            page.evaluate(UNTIL_SHOWN)
        assert page.inner_text("#count") != before
    search.fill("")
    page.locator(".track").first.focus()
    page.evaluate(UNTIL_SHOWN)
    for _ in range(3):
        before = page.inner_text("#count")
        with timings.of("a brush"):
            page.keyboard.press("ArrowDown" if " of " in before else "ArrowUp")
            page.evaluate(UNTIL_SHOWN)
        assert page.inner_text("#count") != before


def _feed(address: str, cursor: str) -> bytes:
    with urllib.request.urlopen(f"{address.replace('/?', '/api/run?')}&run=large&since={cursor}") as response:
        return bytes(response.read())


def _update(address: str, run: Path, events: list[Event], timings: Timings) -> str:
    whole = _feed(address, "")
    append_events(run, events)
    with timings.of("an update, on the server"):
        update = _feed(address, json.loads(whole)["cursor"])
    changed = sum(name.startswith("trial/") for name in json.loads(update)["parts"])
    return f"The first view is {len(whole) / 1e6:.1f} MB, and an update of {changed} trials {len(update) / 1e3:.0f} kB."


def _visit(browser: Browser, run: Path, late_events: list[Event], timings: Timings) -> str:
    """Starts a server, and opens its page with an empty cache."""
    page = new_tab(browser)
    with ExitStack() as stack:
        with timings.of("from the command to its address"):
            _, address = stack.enter_context(served(run))
        with timings.of("the first view"):
            page.goto(address, wait_until="commit")
            page.evaluate(UNTIL_SHOWN)
        _select(page, timings)
        page.close()
        return _update(address, run, late_events, timings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    timings = Timings()
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        events = simulated_events(Path(folder), arguments.trials + LATE_TRIALS)
        cut = [index for index, event in enumerate(events) if isinstance(event, TrialCreated)][arguments.trials]
        for repeat in range(arguments.repeats):
            run = Path(folder, str(repeat), "large")
            append_events(run, events[:cut])
            sizes = _visit(browser, run, events[cut:], timings)
    print(f"{arguments.trials:,} trials, in {cut:,} events. {sizes}")
    timings.show()


if __name__ == "__main__":
    main()
