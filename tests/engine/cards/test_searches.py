"""Real searches on the stand-in for NVML, and what the views then say."""

import csv
import io
import signal
import socket
import time

import pytest

from tests.fake_nvml import GB, FakeCards, pynvml
from tests.support import ray_cluster, runs_of, wait_for
from tuner.cluster.dashboard import view as dashboard
from tuner.engine.cards import meter, monitor
from tuner.planning.status import SearchStatus
from tuner.record.run import Run
from tuner.runners.task.saving import StateSaver
from tuner.views.analysis import idle_cards
from tuner.views.model.formats import write_csv
from tuner.views.model.run import RunView
from tuner.views.terminal.board import Board
from tuner.views.terminal.leaderboard import status_lines

QUEUE = {"objective": {"metric": "score", "mode": "max"}, "search": {"method": "queue", "verify": False}}
ON_CARD = QUEUE | {"task": "on_card.py:train", "base": {"size": GB, "busy": 0.3, "reports": 2, "sleep": 0.1}}


@pytest.fixture
def cards(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "SAMPLE_SECONDS", 0.02)
    return FakeCards(tmp_path / "cards", count=2).install(monkeypatch)


def test_every_view_shows_the_card_and_each_trials_own_peak(project, cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", cards.cards[1]["uuid"])
    cards.change(1, neighbour=GB)
    began = time.monotonic()
    run = project.write(ON_CARD, runs=runs_of({"size": 4 * GB}, {"size": 2 * GB})).inline()
    seconds = time.monotonic() - began

    status = project.status()
    (card,) = status["cards"]
    assert 0.4 < status["gpu_hours"] * 3600 < seconds
    assert 0 < card.pop("utilisation") <= 0.3 and 20 < card.pop("joules") < 100 * seconds
    assert card == {"node": socket.gethostname(), "index": 1, "peak_bytes": 5 * GB, "most_trials": 1}
    assert [trial["peak_bytes"] for trial in status["trials"]] == [4 * GB, 2 * GB]

    table = io.StringIO()
    write_csv(RunView(run).trials, table)
    assert [row["peak_bytes"] for row in csv.DictReader(table.getvalue().splitlines())] == [str(4 * GB), str(2 * GB)]
    text = "\n".join(status_lines(run, top=5))
    assert all(part in text for part in ("GPU memory", " 2 GB ", "GPU hours on 1 card", "at most 5 GB of 16 GB", " Wh"))
    live = SearchStatus(state=run.state, running={0: None}, stopping=set(), examples=0, share_used=None, seconds_left=9)
    assert any(line.startswith("  GPU 1 (Fake GPU): 1 trial, ") for line in Board(lambda: live).lines(width=None))

    gauges = {}
    monkeypatch.setattr(
        dashboard.Gauge, "set", lambda gauge, value, tags=None: gauges.update({gauge.info["name"]: value})
    )
    dashboard.DashboardView("project", run.state)._gauges.update(live, slots=1)
    assert (gauges["tuner_gpu_hours"], gauges["tuner_trial_peak_bytes"]) == (status["gpu_hours"], 4 * GB)
    assert {f"tuner_card_{name}" for name in ("utilisation", "memory_bytes", "joules", "trials")} < gauges.keys()


def test_in_a_container_a_trial_gets_no_peak_that_is_not_its_own(project, cards):
    cards.change(0, is_in_container=True)
    status = project.write(ON_CARD, base={"reports": 1}, runs=[{}]).inline().status()
    assert status["cards"][0]["peak_bytes"] == GB and "peak_bytes" not in status["trials"][0]


def test_a_search_on_the_cpu_holds_no_card(project, cards):
    status = project.write(ON_CARD, base={"sleep": 0}, runs=[{}], resources={"gpu": 0}).inline().status()
    assert (status["gpu_hours"], status["cards"]) == (0, [])


@pytest.mark.slow
def test_a_resume_adds_its_hours_to_those_before_the_crash(project, cards, monkeypatch):
    monkeypatch.setattr(meter, "MIN_WINDOW_SECONDS", 0)
    project.write(ON_CARD, runs=runs_of({"size": 1}, {"size": 2}))
    assert project.crash_inline(lambda event: event["event"] == "state")
    before = project.status()["gpu_hours"] * 3600
    began = time.monotonic()
    status = project.inline().status()
    assert before >= 0.2 and 0.2 <= status["gpu_hours"] * 3600 - before <= time.monotonic() - began
    assert len(status["cards"]) == 1
    assert project.inline().status()["gpu_hours"] == status["gpu_hours"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "slow", "words"),
    [
        ("Dawdling", "data", "The cause is data loading"),
        ("Dawdling", "updates", "small batch: updates took"),
        ("Dawdling", "evaluation", "The cause is evaluation"),
        ("Dawdling", "saving", "The cause is saving"),
        ("Dawdling", "setup", "The cause is setup"),
        ("train", "data", "The cause is data loading"),
        ("train", "updates", "in their own code"),
    ],
)
def test_the_advice_names_what_an_idle_card_waited_for(project, cards, monkeypatch, task, slow, words):
    monkeypatch.setenv("TUNER_DEVICE", "cpu")
    monkeypatch.setattr(idle_cards, "MIN_SECONDS", 0)
    project.write(QUEUE, task=f"dawdling.py:{task}", base={"slow": None}, runs=[{}], loop={"length": "1 epoch"})
    project.inline(("name", "imports"))  # which would count as setup
    if slow == "saving":
        write = StateSaver._write
        monkeypatch.setattr(StateSaver, "_write", lambda *arguments: time.sleep(0.6) or write(*arguments))
    run = project.inline(("base.slow", slow))
    (advice,) = RunView(run).advice
    assert "busy for only 0% of the time" in advice.text and words in advice.text
    assert ("gpu: shared" in advice.text) == (task == "train")
    run.state.ending = None  # this advice does not wait for the search's end
    assert advice.text in status_lines(run, top=1)


@pytest.mark.parametrize("card", [{}, {"lacks": ["utilisation"]}])
def test_a_card_that_is_busy_or_cannot_say_gets_no_advice(project, cards, monkeypatch, card):
    monkeypatch.setattr(idle_cards, "MIN_SECONDS", 0)
    cards.change(0, **card)
    monkeypatch.setattr(pynvml, "_users", lambda index: {1: {"size": 0, "busy": 0.6}})
    run = project.write(ON_CARD, base={"reports": 1}, runs=[{}]).inline()
    assert run.state.cards and RunView(run).advice == []


SCRIPT = """
import time
import torch

# What `torch.cuda.init` does, for a build that has no CUDA.
torch.cuda.is_initialized = lambda: True
torch.cuda.device_count = lambda: 2
torch.cuda.max_memory_reserved = lambda device: peak * device
peak = 1000
next(call for call, _ in torch.cuda._queued_calls if call.__module__.startswith("tuner"))()

list(torch.utils.data.DataLoader([1], collate_fn=lambda batch: time.sleep(1.2)))
print("score=1")
peak = 5000
"""


@pytest.mark.slow
def test_a_command_tells_torchs_last_peak_and_its_wait_for_data(project, cards):
    (project.folder / "script.py").write_text(SCRIPT)
    run = project.write(QUEUE, command="python script.py", base={}, runs=[{}]).inline()
    usage = run.state.trials[0].attempts[-1].usage
    assert usage.peak_bytes == 5000 and usage.seconds["data"] >= 0.5


HOLDING = """
import os, time, pynvml

def train(config):
    pynvml.use(config["size"])
    time.sleep(float(os.environ.get("HOLD_SECONDS", 600)))
    pynvml.use(0)
    return 1.0
"""


@pytest.mark.slow
def test_on_ray_a_shared_card_counts_once_and_its_hours_outlive_a_kill(project, cards, monkeypatch):
    (project.folder / "holding.py").write_text(HOLDING)
    runs = runs_of({"size": GB}, {"size": 2 * GB})
    project.write(QUEUE, task="holding.py:train", base={"size": 0}, runs=runs, resources={"cpu": 0.5, "gpu": 0.5})

    def held_once_shared():
        status = project.status()
        is_shared = [(card["most_trials"], card["peak_bytes"]) for card in status.get("cards", [])] == [(2, 3 * GB)]
        return is_shared and status["gpu_hours"] * 3600

    with ray_cluster(num_cpus=1, num_gpus=1) as cluster:
        process = project.start_on(cluster, "--no-dashboard")
        shared_at = wait_for(held_once_shared)
        wait_for(lambda: held_once_shared() > shared_at + 5)
        process.send_signal(signal.SIGKILL)
        process.wait()
    state = Run(project.run).state
    before = state.gpu_hours * 3600
    first, *later = [sample for sample in next(iter(state.cards.values())).samples if sample.trials == 2]
    assert sum(sample.seconds for sample in later) < 1.5 * (later[-1].until - first.until) + 1
    assert [trial["peak_bytes"] for trial in project.status()["trials"]] == [GB, 2 * GB]

    monkeypatch.setenv("HOLD_SECONDS", "0.2")
    began = time.monotonic()
    status = project.inline().status()
    assert 0.4 <= status["gpu_hours"] * 3600 - before <= time.monotonic() - began
    assert [card["most_trials"] for card in status["cards"]] == [2]
