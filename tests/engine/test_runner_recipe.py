"""Follows the recipe of docs/design.md for a new runner: one class, and one line in the factory."""

import inspect
from contextlib import nullcontext

from tests.support import runs_of
from tuner.core.decisions import COMPLETED
from tuner.core.progress import Progress
from tuner.runners import factory

YIELDS_SCORES = """
def train(config):
    for epoch in range(1, 4):
        yield config["x"] * epoch if epoch < 2 or config["x"] > 0 else float("nan")
"""


class GeneratorRunner:
    """Runs a function that yields its score after each epoch."""

    def __init__(self, context):
        self.train = context.code.load()

    def run(self, attempt, reporter):
        for epoch, score in enumerate(self.train(attempt.config), 1):
            at = Progress(steps=epoch, epochs=epoch, fraction=epoch / attempt.loop.length.value)
            if decision := reporter.report({"score": score}, at):
                return decision.outcome(at)
        return COMPLETED

    def isolated(self, attempt):
        return nullcontext()


def test_a_runner_trains_a_new_kind_of_code_under_the_searchs_rules(project, monkeypatch):
    entry = (lambda code: inspect.isgeneratorfunction(code.load()), GeneratorRunner)
    monkeypatch.setattr(factory, "RUNNERS", [entry, *factory.RUNNERS])
    (project.folder / "yields.py").write_text(YIELDS_SCORES)
    project.write(task="yields.py:train", runs=runs_of({"x": 1}, {"x": -1}, {"x": 2})).inline()
    assert [(trial["state"], trial["scores"]) for trial in project.status()["trials"]] == [
        ("completed", [1, 2, 3]),
        ("diverged", [-1, None]),
        ("completed", [2, 4, 6]),
    ]
