import pytest

from tuner.engine.simulation import SimulatedExecutor, play
from tuner.record.run import create_run
from tuner.spec.search_file import load_search
from tuner.storage.store import LocalStore
from tuner.views.results import open_run

HOSTILE = "</script><img src=x onerror=alert(1)><a href='http://127.0.0.1:9'>{{7*7}}"
PATIENCE = 180_000  # milliseconds; a busy machine takes long over the 5 MB of Plotly
UNIT = {"uniform": [0, 1]}


def unit_space(keys):
    return {f"allocate|{key}": UNIT for key in keys}


def wait_for_charts(page):
    """Waits until nothing will move any more. The analysis comes last, and its advice pushes the charts down."""
    page.wait_for_selector("h1")
    page.get_by_text("Fitting a model").wait_for(state="detached")
    page.wait_for_selector(".chart:not(.js-plotly-plot)", state="detached")


@pytest.fixture
def page(browser):
    """A browser's tab, which fails the test on any error in a script, any breach of its policy and any alert."""
    page, troubles = browser.new_page(viewport={"width": 1200, "height": 800}, reduced_motion="reduce"), []
    page.set_default_timeout(PATIENCE)
    page.on("console", lambda message: message.type in ("error", "warning") and troubles.append(message.text))
    page.on("pageerror", lambda error: troubles.append(str(error)))
    page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
    yield page
    page.close()
    assert [text for text in troubles if "status of 400" not in text] == []  # a refusal is shown on the page


@pytest.fixture
def simulated(project, tmp_path):
    """Plays a search that minimizes `score(number, config, epoch)`, and returns it as a run."""
    create_run(LocalStore(str(tmp_path / "simulated")), "simulated")

    def simulated(score, space, trials=30, *, method="auto", seed=0, overrides=(), **changes):
        keys = [key.partition("|")[2] for key in space] + ["kind", "depth"]
        search = {"method": method, "trials": trials, "seed": seed} | changes.pop("search", {})
        settings = {"objective": {"metric": "loss", "mode": "min"} | changes.pop("objective", {})}
        settings |= {"base": dict.fromkeys(keys, 0.5), "loop": {"length": "12 epochs"}, "plateau": False} | changes
        spec = load_search(project.write(space=space, search=search, **settings).file, overrides)
        run = open_run(tmp_path / "simulated")
        run.state = play(spec, SimulatedExecutor(spec, score, 4))
        return run

    return simulated
