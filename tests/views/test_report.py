import math

import pytest

from tests.support import NOISY, runs_of, wait_for
from tests.views.conftest import HOSTILE, unit_space, wait_for_charts
from tests.views.test_importance import luck
from tuner.core.cards import Card
from tuner.record.events import CardUsed
from tuner.record.run import Run, create_run
from tuner.storage.store import LocalStore
from tuner.views.report.render import RELOAD_SECONDS, render_report

WAITING = """
import os, time, tuner

def train(config):
    for epoch in range(3):
        tuner.report({"score": config["x"] + epoch})
    while not os.path.exists(os.environ["GO"]):
        time.sleep(0.05)
"""


@pytest.fixture
def opened(page, tmp_path):
    """Opens a run's report, and fails if it asks for anything else."""
    requests = []
    page.on("request", lambda request: requests.append(request.url))

    def opened(run):
        (tmp_path / "report.html").write_bytes(render_report(run))
        page.goto((tmp_path / "report.html").as_uri())
        wait_for_charts(page)
        return page

    yield opened
    assert [url for url in requests if not url.endswith("/report.html") and not url.startswith("data:")] == []


def test_the_first_screen_the_table_and_both_themes(project, opened):
    runs = [{"name": "paper", "allocate|lr": 0.001}, *runs_of({"raise_at": 1}, {"raise_at": 2})]
    run = project.write(NOISY, task="draws.py:Draws", runs=runs, search={"trials": 12}).inline()
    page, best = opened(run), run.best()
    hero = page.locator(".hero")
    assert hero.bounding_box()["y"] + hero.bounding_box()["height"] < 800
    for text in (f"{best['score']:.5g}", f"{best['score'] - run.trial(0).score:+.4g}", "paper", "tuner.load_best("):
        assert text in hero.inner_text()
    assert page.locator("figure img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 8
    assert page.locator("#failures summary").all_inner_texts() == ["2 trials failed: ValueError: only this rank"]
    page.get_by_role("button", name="trial", exact=True).click()
    numbers = page.locator("#trials tbody td:nth-child(3)").all_inner_texts()
    assert [int(text.split()[0]) for text in numbers] == list(range(12))
    light = page.locator(".main-svg").first.get_attribute("style")
    page.click("#theme")
    page.wait_for_function("light => document.querySelector('.main-svg').getAttribute('style') != light", arg=light)
    assert page.get_by_role("button", name="Add a config").count() == 0
    hero.get_by_role("link").click()
    assert f"--trial {best['number']}" in page.inner_text("#commands")


def test_users_text_stays_text_and_rounding_is_no_gain(project, opened):
    space = {f"allocate|{HOSTILE}": [HOSTILE, "@ink"], "allocate|x": {"uniform": [0, 1]}}
    run = project.write(
        name="<b>{{7}}",
        base={HOSTILE: "", "scores": [0.9] * 3},
        space=space,
        runs=[{"name": HOSTILE}, *runs_of({"scores": [0.9 + 2e-8] * 3})],
        search={"method": "random", "trials": 7, "halving": False},
    ).inline()
    page = opened(run)
    assert page.locator("h1").inner_text() == "<b>{{7}}"
    assert HOSTILE in page.locator("#trials").inner_text()
    assert any(text.startswith("</script><img") for text in page.locator(".xtitle").all_text_contents())
    assert page.locator("a:not([href^='#']), img").count() == 0
    assert "Level with trial 0" in page.locator(".hero").inner_text()
    assert max(map(len, page.locator("[data-chart=best] .ytick").all_text_contents())) < 7


def test_no_trial_no_score_and_a_thousand_trials(project, opened, simulated, tmp_path):
    create_run(LocalStore(str(tmp_path / "empty")), "empty")
    run = Run(tmp_path / "empty")
    assert "no winner" in opened(run).inner_text("main")
    assert "no winner" in opened(project.write(name="fails", runs=runs_of({"fault": "raise"})).inline()).inner_text(
        "main"
    )
    assert b"No trial beat" in render_report(project.write(runs=runs_of({}, {"x": 0})).inline())

    def loss(_, config, epoch):
        return math.nan if config["x"] > 0.7 else config["x"] / epoch

    run = simulated(loss, unit_space("xy"), 1000, method="random", loop={"length": "3 epochs"})
    page = opened(run)
    assert page.inner_text("#count") == "1,000 trials"
    page.click(".more")
    assert page.locator("#trials tbody tr").count() == 200


def test_parameters_that_a_chart_leaves_out_are_named(opened, simulated):
    keys = [f"key_{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    page = opened(
        simulated(
            lambda _, config, epoch: config["key_z"], unit_space(keys), 60, method="random", loop={"length": "1 epoch"}
        )
    )
    drawn = page.locator("#parameters .xtitle").all_text_contents()
    named = [key for key in keys if key in page.locator("#parameters > p").inner_text()]
    assert "key_z" in drawn and len(named) == 2 and sorted(drawn + named) == keys
    assert page.locator("[data-chart=history] .scatterlayer .point").count() == 60 + 1  # and the winner's ring
    assert page.locator("#parallel .name").all_text_contents() == [*keys, "loss"]


def test_a_confirmation_and_a_front_are_drawn(opened, simulated):
    def metrics(number, config, epoch):
        return {"loss": 1 - config["x"] + config["y"] + 0.01 * luck(number), "size": 100 * config["x"]}

    objective = {"also": [{"metric": "size", "mode": "min"}], "subject_to": ["size < 70"]}
    run = simulated(metrics, unit_space("xy"), method="random", objective=objective, search={"confirm": True})
    page = opened(run)
    traces = page.locator("[data-chart=tradeoff-0]").evaluate("chart => chart.data")
    points = {trace["name"]: trace["x"] for trace in traces}
    assert points["Pareto front"] == sorted(trial.metrics["size"] for trial in run.state.front())
    assert min(points["fails a condition"]) >= 70
    assert page.locator(".score").inner_text() == f"{run.state.confirmation.winner.mean:.5g}"
    assert page.locator("[data-chart=confirmed] .errorbar").count() == len(run.state.confirmation.finalists)


def test_a_live_report_reloads_itself_until_the_search_ends_or_is_killed(project, page):
    (project.folder / "waiting.py").write_text(WAITING)
    project.write(task="waiting.py:train", loop=None, runs=[{}])
    go = project.folder / "go"
    command = ["tune-run", "search.yaml", "--address", "inline"]
    process = project.start(*command, env={"GO": str(go)})
    killed = project.start(*command, "--name", "killed", env={"GO": "never"})

    report = project.run.with_name("killed") / "report.html"
    wait_for(report.exists)
    killed.kill()
    wait_for(lambda: 'http-equiv="refresh"' not in report.read_text())
    assert "Interrupted" in report.read_text()

    report = project.run / "report.html"
    wait_for(lambda: report.exists() and "Best score so far" in report.read_text())
    page.clock.install(time=0)
    page.clock.pause_at(10**6)  # so that no reload comes in the middle of a click
    page.goto(report.as_uri())
    page.click("#theme")
    go.touch()
    project.finish(process)
    page.clock.fast_forward(1000 * RELOAD_SECONDS)
    page.locator("header").get_by_text("Completed").wait_for()
    page.wait_for_load_state()
    assert "reloads itself" not in page.inner_text("header")
    assert page.locator("html").get_attribute("data-theme") == "dark"
    assert "load_best" not in page.inner_text("main")


def test_a_population_and_the_use_of_its_gpus_are_drawn(opened, simulated):
    search = {"population": 4, "exploit_every": "2 epochs"}
    run = simulated(lambda _, config, epoch: config["x"] - epoch, unit_space("x"), 12, method="pbt", search=search)
    run.state.apply(CardUsed(card=Card("node", 0), seconds=5, utilisation=0.3, peak_bytes=2 * 10**9, trials=2))
    page, stages = opened(run), run.best()["schedule"]

    def drawn(name):
        return page.locator(f"[data-chart={name}]").evaluate("chart => chart.data")

    assert len(stages) > 1 and drawn("schedule-0")[0]["y"][:-1] == [stage["params"]["x"] for stage in stages]
    assert sorted(number for trace in drawn("lineage") for number in trace.get("customdata", [])) == [*run.state.trials]
    assert page.locator("#importance, [data-chart=cards-watts]").count() == 0
    assert drawn("cards-utilisation")[0]["y"][0] == 30 and drawn("cards-peak_bytes")[0]["y"][0] == 2
    assert "up to 2 trials at once" in page.inner_text("#gpus")
