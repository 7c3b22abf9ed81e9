import os
import re
import signal
import socket
import sys
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect

from tests.support import COUNTING, runs_of
from tests.views.conftest import HOSTILE, PATIENCE, unit_space, wait_for_charts
from tuner.record.run import Run

expect.set_options(timeout=PATIENCE)

ENDLESS = """
import itertools, time, tuner

def train(config):
    for step in itertools.count():
        print(f"<b>step {step}</b>", flush=True)
        tuner.report({"score": config["x"], "size": 10 * step})
        time.sleep(0.5)
"""
# On a busy machine, a search may take longer to answer than steering usually waits.
PATIENT_TUNER = "from tuner.cli import main, steer; steer.PATIENCE_SECONDS = 180; main.main()"
NOTE_ANSWERS = """element => {
    const everything = {subtree: true, childList: true, characterData: true};
    window.answers = [];
    new MutationObserver(() => answers.push(element.textContent)).observe(element, everything);
}"""


@pytest.fixture
def page(serve, page):
    """Is closed before the server stops, or its next poll would be an error."""
    return page


@contextmanager
def answered(page, text):
    """Expects the answer to some steering, which the page shows only for a few seconds."""
    page.locator("#answer").evaluate(NOTE_ANSWERS)
    yield
    page.wait_for_function("text => answers.some(answer => answer.includes(text))", arg=text)


def numbers(page):
    return [int(text.split()[0]) for text in page.locator("#trials tbody td:nth-child(3)").all_inner_texts()]


def wait_for_curves_of(page, trials):
    page.locator("[data-chart=curves]").scroll_into_view_if_needed()
    drawn = "document.querySelector('[data-chart=curves]').data?.flatMap(trace => trace.customdata ?? [])"
    page.wait_for_function(f"wanted => String({drawn}.sort((a, b) => a - b)) == wanted", arg=sorted(trials))


def test_a_live_search_is_watched_and_steered_to_its_end(project, page):
    (project.folder / "endless.py").write_text(ENDLESS)
    project.write(task="endless.py:train", loop=None, runs=runs_of({"x": 1}, {"x": 2}), plateau=False)
    ui = project.start(sys.executable, "-c", PATIENT_TUNER, "ui")
    address = ui.stdout.readline().strip()
    port = int(re.fullmatch(r"http://127\.0\.0\.1:(\d+)/\?token=[\w-]{32}", address)[1])
    listening = [own.laddr for own in psutil.Process(ui.pid).net_connections() if own.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", port)]
    page.goto(address)
    expect(page.locator("main")).to_contain_text("There is no run here yet")

    search = project.start("tune-run", "search.yaml", "--address", "inline")
    page.get_by_role("link", name="project").click()
    expect(page.locator(".score")).to_have_text("1")
    page.locator("#running").get_by_role("link", name="trial 0").click()
    steps = len(page.inner_text("#log").splitlines()) + 2
    expect(page.locator("#log")).to_contain_text("\n".join(f"<b>step {step}</b>" for step in range(steps + 1)))
    sizes = "document.querySelector('[data-chart=metric-size]')?.data?.[0].y"
    page.wait_for_function(f"size => {sizes}?.includes(size)", arg=10 * steps)

    page.get_by_role("button", name="Add a variation").click()
    value = page.get_by_role("textbox", name="x", exact=True)
    expect(value).to_have_value("1")
    page.fill("textarea", "nothing=1")
    value.press("Enter")
    expect(page.locator("dialog .notice")).to_contain_text("'nothing' reaches no key")
    page.fill("textarea", "name=hunch")
    value.fill("7")
    with answered(page, "(hunch): x=7"):
        value.press("Enter")

    page.get_by_role("button", name="Stop trial 0").click()
    with answered(page, "Stopped trial 0."):
        page.locator("dialog").get_by_role("button", name="Stop").click()
    expect(page.locator("#reason")).to_contain_text("tuner stop")
    page.go_back()
    expect(page.locator(".score")).to_have_text("7")
    wait_for_curves_of(page, [0, Run(project.run).winner().number])

    page.get_by_role("button", name="Stop the search").click()
    with answered(page, "The search is stopping"):
        page.locator("dialog").get_by_role("button", name="Stop").click()
    search.communicate(timeout=240)
    expect(page.locator("header .badge")).to_have_text("Stopped")
    assert Run(project.run).phase != "running"

    page.goto("about:blank")
    os.kill(ui.pid, signal.SIGTERM)
    assert project.finish(ui).stderr == ""


@pytest.mark.slow
def test_a_taken_port_and_a_missing_folder_are_named(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"--port {port}: cannot listen there" in project.call("tuner", "ui", "--port", port, code=2).stderr
    assert "nowhere: there is no such folder" in project.call("tuner", "ui", "nowhere", code=2).stderr


def test_brushes_filters_sorting_and_columns_act_together_and_stay_in_the_address(project, page, serve):
    search = {"method": "random", "trials": 20, "halving": False}
    run = project.write(COUNTING, base={"y": 0}, space=unit_space("xy"), search=search).inline()
    params = {number: trial.params for number, trial in run.state.trials.items()}
    served = serve(project.run, through_tunnel=True)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.route("**/plotly.js?*", lambda route: route.fulfill(status=400), times=1)  # the page has to ask again
    page.goto(f"{served.root}/user/me/proxy/?token={served.token}")
    wait_for_charts(page)
    assert numbers(page) == [trial.number for trial in run.state.ranked()]

    track = page.locator(".track").first
    track.scroll_into_view_if_needed()
    box = track.bounding_box()
    page.mouse.move(box["x"] + 10, box["y"] + 1)
    page.mouse.down()
    page.mouse.move(box["x"] + 10, box["y"] + box["height"] / 2, steps=2)
    page.mouse.up()
    low = float(re.search(r"brush=([\d.]+)_", page.evaluate("location.hash"))[1])
    brushed = {number for number, own in params.items() if own["x"] >= low}
    assert 0.4 < low < 0.6 and set(numbers(page)) == brushed
    wait_for_curves_of(page, brushed)

    page.get_by_role("searchbox").fill("Y < 0.5 completed")
    page.get_by_role("button", name="y", exact=True).press("Enter")
    page.get_by_role("button", name="Columns").click()
    page.get_by_label("time", exact=True).uncheck()
    wanted = sorted((number for number in brushed if params[number]["y"] < 0.5), key=lambda number: params[number]["y"])
    assert 1 < len(wanted) < len(brushed) and numbers(page) == wanted
    page.reload()
    wait_for_charts(page)
    assert numbers(page) == wanted and "time" not in page.locator("#trials th").all_inner_texts()
    wait_for_curves_of(page, wanted)
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    assert {int(line.split(",")[0]) for line in download.value.path().read_text().splitlines()[1:]} == set(wanted)

    page.get_by_role("button", name="Clear").click()
    page.locator(".track").nth(1).press("ArrowUp")
    assert 0 < len(numbers(page)) < 20 and all(params[number]["y"] > 0.6 for number in numbers(page))
    page.keyboard.press("Escape")
    assert len(numbers(page)) == 20
    for query, count, remark in [
        ("trial == 3", 1, None),
        ("\"trial\"<5 state='completed' trial!=0", 4, None),
        ("nothing>1 trial<2", 2, "nothing>1 is left out: there is no such column"),
        ("x<abc", 20, "x has numbers, and abc is not one"),
    ]:
        page.get_by_role("searchbox").fill(query)
        assert len(numbers(page)) == count
        assert remark in page.inner_text("#remarks") if remark else page.locator("#remarks").count() == 0

    page.get_by_role("button", name="Add a config").click()
    page.get_by_role("textbox", name="x", exact=True).fill("3")
    with answered(page, "The request is saved"):
        page.keyboard.press("Enter")
    assert all(url.startswith((f"{served.root}/user/me/proxy/", "data:")) for url in requests)


def test_runs_are_listed_and_compared_on_a_phone_and_users_text_stays_text(project, page, serve):
    odd = "<img src=x> & #1?"
    project.write(COUNTING, name="plain", runs=runs_of({"x": 1}, {"x": 3})).inline()
    with (project.folder / "counting.py").open("a") as file:
        file.write(f"# {HOSTILE}\n")
    project.write(COUNTING, name=odd, base={HOSTILE: HOSTILE}, runs=[{"name": HOSTILE, "allocate|x": 2}]).inline()
    (project.run.with_name("torn")).mkdir()
    (project.run.with_name("torn") / "run.json").write_text('{"format": 3, "na')

    def fits_and_is_text():
        wait_for_charts(page)
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        assert page.locator("img, a:not([href^='#']):not([download])").count() == 0

    page.set_viewport_size({"width": 375, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.goto(serve(project.run.parent).address)
    fits_and_is_text()
    assert page.locator("html").get_attribute("data-theme") == "dark"
    rows = page.locator("#runs tbody tr")
    assert "this file is damaged" in rows.filter(has_text="torn").inner_text()
    assert "+2" in rows.filter(has_text="plain").inner_text()
    page.get_by_role("button", name="best score").click()
    assert rows.get_by_role("link").all_inner_texts() == [odd, "plain"]
    page.get_by_role("searchbox").fill("trials>1")
    assert rows.get_by_role("link").all_inner_texts() == ["plain"]
    page.get_by_label("Pick plain").check()
    page.get_by_role("searchbox").fill("")
    page.get_by_label(f"Pick {odd}").check()

    page.get_by_role("button", name="Compare 2 runs").click()
    expect(page.locator("#winners tr").last.locator("td")).to_have_text(["3", "2"])
    assert HOSTILE in page.inner_text("#base") and page.inner_text("#code .added") == f"+# {HOSTILE}"
    fits_and_is_text()
    page.locator("#winners").get_by_role("link", name=odd).click()
    expect(page.locator("h1")).to_have_text(odd)
    fits_and_is_text()
    page.locator(".hero").get_by_role("link").click()
    expect(page.locator("#changes tbody tr > *")).to_have_text(["x", "0.5", "2"])
    assert HOSTILE in page.inner_text("h1")
    fits_and_is_text()
    page.evaluate("location.hash = 'run=plain&trial=9'")
    expect(page.locator(".notice")).to_contain_text("there is no trial 9")
