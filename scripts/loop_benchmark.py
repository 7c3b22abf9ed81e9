"""The cost of one update in tuner's loop against a plain torch loop, on the digits example's model."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tuner.planning.attempts import Attempt
from tuner.runners.base import WorkerContext
from tuner.runners.code.task_code import TaskCode
from tuner.runners.task.debugging import Aids, train_here
from tuner.runners.working_folder.folder import WorkingFolder
from tuner.spec.search_file import load_search
from tuner.spec.settings.blocks import Loop
from tuner.storage.store import LocalStore

EPOCHS, ROUNDS, BATCH, EXAMPLES = 30, 9, 32, 1348
UPDATES = EPOCHS * -(-EXAMPLES // BATCH)


def plain(batches_of: Callable[[TensorDataset], Iterable[Any]]) -> None:
    data = TensorDataset(torch.rand(EXAMPLES, 64), torch.randint(10, (EXAMPLES,)))
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(EPOCHS):
        for x, y in batches_of(data):
            optimizer.zero_grad()
            logits = model(x)
            (logits.argmax(1) == y).float().mean()  # the task's loss works this out too
            nn.functional.cross_entropy(logits, y).backward()
            optimizer.step()


def main() -> None:
    torch.set_num_threads(1)
    spec = load_search(Path(__file__).parents[1] / "search_spaces/digits/search.yaml", [("plateau", False)])
    code = TaskCode(str(spec.task), spec.task.root, spec.folder)
    task = code.load()
    loop = Loop.model_validate({"length": f"{EPOCHS} epochs", "evaluate_every": f"{EPOCHS} epochs", "final": "none"})

    def ours() -> None:
        with tempfile.TemporaryDirectory() as folder:
            worker = WorkerContext(spec.settings, LocalStore(folder), code)
            attempt = Attempt(0, spec.configs.base, loop, 0)
            result = train_here(worker, WorkingFolder(worker), task, attempt, Aids(), lambda _: None)
        assert result.outcome.at and result.outcome.at.steps == UPDATES

    contenders: dict[str, Callable[[], None]] = {
        "tuner, with its setup and one evaluation": ours,
        "plain loop over a DataLoader": lambda: plain(lambda data: DataLoader(data, BATCH, shuffle=True)),
        "plain loop that indexes tensors": lambda: plain(
            lambda data: (data[rows] for rows in torch.randperm(EXAMPLES).split(BATCH))
        ),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            began = time.perf_counter()
            contender()
            times[name].append((time.perf_counter() - began) / UPDATES)
    own = statistics.median(next(iter(times.values())))
    for name, samples in times.items():
        print(f"{name}: {statistics.median(samples) * 1e6:.0f} us; tuner {own / statistics.median(samples):.2f}x")


if __name__ == "__main__":
    main()
