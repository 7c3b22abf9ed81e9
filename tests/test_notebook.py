"""Searches from the cells of a real Jupyter kernel, on the Ray that `tuner.run` starts."""

import json

import pytest

import tuner
from tests.support import ROOT

pytestmark = pytest.mark.slow

SLOW_FUNCTION = """
import os, time
from helper import parabola

def slow(config):
    for epoch in range(1, 10_000):
        tuner.report({"accuracy": parabola(config["eta0"]) + epoch})
        if epoch >= 3 and os.path.exists(HURRY):
            return
        time.sleep(0.05)

one_at_a_time = {"method": "random", "trials": 2, "halving": False, "concurrency": 1}
slow_search = search | {"task": slow, "search": one_at_a_time, "plateau": False}
"""
TASK = """
import torch

class Line(torch.nn.Linear):
    pass

class Fit(tuner.Task):
    def setup(self, config, trial):
        self.model = trial.prepare(Line(1, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=config["lr"])
        x = torch.linspace(-1, 1, 16)[:, None]
        self.train_data = self.valid_data = trial.loader(torch.utils.data.TensorDataset(x, 3 * x), batch_size=8)

    def loss(self, batch):
        return {"loss": ((self.model(batch[0]) - batch[1]) ** 2).mean()}

fitted = tuner.run({
    "task": Fit,
    "space": {"allocate|lr": [0.01, 0.3]},
    "objective": {"metric": "loss", "mode": "min"},
    "search": {"method": "grid", "concurrency": 1},
    "loop": {"length": "3 epochs"},
}, address=ADDRESS)
"""
LOAD = """
best = tuner.load_best(fitted, task=Fit)
assert isinstance(best.model, Line)
assert abs(best.evaluate(best.trial)["loss"] - fitted.best()["score"]) < 1e-6
"""


class Notebook:
    def __init__(self, folder):
        from jupyter_client.manager import start_new_kernel

        self.manager, self.client = start_new_kernel(cwd=str(folder), startup_timeout=240)

    def run(self, code, error=None, interrupt_at=None):
        """Returns the text of each of the cell's outputs."""
        texts = []

        def on_output(message):
            nonlocal interrupt_at
            content = message["content"]
            texts.append(content.get("text") or content.get("data", {}).get("text/plain", ""))
            if interrupt_at and message["msg_type"] == "update_display_data" and interrupt_at in texts[-1]:
                interrupt_at = None
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(code, output_hook=on_output, timeout=280, stop_on_error=False)[
            "content"
        ]
        assert reply.get("ename") == error, "\n".join([*texts[-9:], *reply.get("traceback", [])])
        return "\n".join([*texts, reply.get("evalue", "")])


@pytest.fixture
def notebook(tmp_path):
    pytest.importorskip("ipykernel")
    made = Notebook(tmp_path)
    example = json.loads((ROOT / "search_spaces/notebook/search.ipynb").read_text())
    made.cells = ["".join(cell["source"]) for cell in example["cells"] if cell["cell_type"] == "code"]
    yield made
    made.client.stop_channels()
    made.manager.shutdown_kernel()


@pytest.mark.timeout(900)
def test_a_search_shows_progress_survives_an_interrupt_and_can_be_called_again(notebook, tmp_path):
    (tmp_path / "helper.py").write_text("def parabola(x):\n    return -x * x\n")
    *definitions, _, _ = notebook.cells
    settings = f"search['tracking'] = {{'dashboard': False}}; HURRY = {str(tmp_path / 'hurry')!r}"
    for cell in [*definitions, settings, SLOW_FUNCTION]:
        notebook.run(cell)

    output = notebook.run("tuner.run(slow_search)", error="Interrupted", interrupt_at="Best so far: trial")
    assert "The same call resumes it" in output
    interrupted = tuner.open_run(tmp_path / "runs" / "slow").status()
    assert interrupted["state"] == "interrupted"

    (tmp_path / "hurry").touch()
    assert "slow is completed" in notebook.run("tuner.run(slow_search)")
    resumed = tuner.open_run(tmp_path / "runs" / "slow").status()
    assert [trial["state"] for trial in resumed["trials"]] == ["completed", "completed"]
    for before, after in zip(interrupted["trials"], resumed["trials"], strict=False):
        assert after["scores"][: len(before["scores"])] == before["scores"]


@pytest.mark.timeout(900)
def test_the_example_and_a_task_from_a_cell(notebook, tmp_path, cluster):
    notebook.run(f"import os; ADDRESS = os.environ['RAY_ADDRESS'] = {cluster.address!r}")
    *definitions, search, result = notebook.cells
    for cell in [*definitions, "search['search'] = {'trials': 4, 'concurrency': 1}", search]:
        notebook.run(cell)
    assert "eta0" in notebook.run(result)

    assert 'tuner.load_best("runs/Fit", task=Fit)' in notebook.run(TASK)
    notebook.run(LOAD)
    assert [check["outcome"] for check in tuner.open_run(tmp_path / "runs" / "Fit").status()["checks"]] == ["passed"]
    assert "task=Fit" in notebook.run("tuner.load_best(fitted)", error="InputError")
