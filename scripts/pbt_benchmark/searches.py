"""One search by each method, on the same task, space, first configs and amount of training."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import math
import random
import shutil
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import tuner
from scripts.pbt_benchmark.project import learners
from tuner.cli.check import samples
from tuner.cluster.runtime.embedded import start_ray
from tuner.spec.search_file import load_search

POPULATION = 8
EXPLOIT_EVERY = 2  # reports
WORKERS = 2
BUDGET = POPULATION * learners.REPORTS  # a copy from an older checkpoint repeats training, so all are held to this
SPACES = {  # every range is log-uniform
    "digits": {"lr": (1e-3, 0.3), "decay": (1e-5, 0.1), "noise": (0.01, 1.0)},
    "pendulum": {"lr": (1e-4, 0.03), "exploration": (0.1, 2.0), "horizon": (4.0, 200.0), "clip": (0.05, 0.5)},
}
SEARCHES: dict[str, dict[str, Any]] = {
    "pbt": {"method": "pbt", "population": POPULATION, "exploit_every": f"{EXPLOIT_EVERY} epochs"},
    "auto": {"method": "auto"},
}


@dataclass(frozen=True)
class Result:
    """A search. Its winner is the report with the lowest validation score, and `test` is from that same report."""

    validation: float
    test: float
    reports: int  # summed over its trials
    seconds: float


def _base(task: str, folder: Path) -> dict[str, Any]:
    """Returns the keys that are not tuned, and writes the data. Loading scikit-learn in each worker takes longer."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    np.savez(folder / "digits.npz", images=(images[order] / 16).astype(np.float32), labels=labels[order])
    return {"task": task, "data": str(folder / "digits.npz")}


def _search_file(task: str, method: str, seed: int, folder: Path) -> Path:
    project = shutil.copytree(Path(learners.__file__).parent, folder / "project")
    space: dict[str, Any] = {key: {"loguniform": list(bounds)} for key, bounds in SPACES[task].items()}
    space |= {key: {"value": value} for key, value in _base(task, folder).items()}
    search = {
        "task": "train.py:train",
        "objective": {"metric": "validation", "mode": "min"},
        "space": {f"allocate|{key}": values for key, values in space.items()},
        "loop": {"length": f"{learners.REPORTS} epochs"},
        "search": SEARCHES[method] | {"budget": f"{BUDGET} epochs", "seed": seed, "concurrency": WORKERS},
        "tracking": {"dashboard": False},
    }
    (project / "search.json").write_text(json.dumps(search))
    return project / "search.json"


def with_tuner(task: str, method: str, seed: int, folder: Path, address: str | None) -> Result:
    """Runs `pbt` or `auto`."""
    file = _search_file(task, method, seed, folder)
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        run = tuner.run(file, address=address)
    seconds = time.perf_counter() - began
    metrics: dict[str, Any] = run.winner().metrics
    return Result(metrics["validation"], metrics["test"], round(run.state.spent["epochs"]), seconds)


def import_tunes_trackers() -> None:
    """Imports what Tune would in a process's first search, so that its times do not depend on the slices."""
    for name in ("comet", "mlflow", "wandb"):
        import_module(f"ray.air.integrations.{name}")


def with_ray(task: str, seed: int, folder: Path) -> Result:
    """Runs Ray Tune's `PopulationBasedTraining` with its defaults, in its fastest form: a class in reused actors."""
    from ray import cloudpickle, tune
    from ray.tune.schedulers import PopulationBasedTraining
    from ray.tune.search import BasicVariantGenerator

    cloudpickle.register_pickle_by_value(learners)
    rng = random.Random(seed)
    first = samples(load_search(_search_file(task, "pbt", seed, folder)), POPULATION)
    results: list[dict[str, Any]] = []

    class Member(tune.Trainable):
        def setup(self, config: dict[str, Any]) -> None:
            self.learner = learners.LEARNERS[config["task"]](config["seed"])

        def reset_config(self, new_config: dict[str, Any]) -> bool:
            self.setup(new_config)
            return True

        def step(self) -> dict[str, float]:
            with np.errstate(all="ignore"):
                metrics = self.learner.train(self.config)
            # Its ranking cannot sort a NaN, so a member that has diverged would never be replaced.
            return {name: value if math.isfinite(value) else math.inf for name, value in metrics.items()}

        def save_checkpoint(self, checkpoint_dir: str) -> None:
            Path(checkpoint_dir, "state.pickle").write_bytes(cloudpickle.dumps(self.learner))

        def load_checkpoint(self, checkpoint: Any) -> None:
            self.learner = cloudpickle.loads(Path(checkpoint, "state.pickle").read_bytes())

    class Collect(tune.Callback):
        def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_: Any) -> None:
            results.append(result)

    class Limits(tune.Stopper):
        def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
            return bool(result["training_iteration"] >= learners.REPORTS)

        def stop_all(self) -> bool:
            return len(results) >= BUDGET

    logging.getLogger("ray.tune").setLevel(logging.WARNING)  # or it prints each mutation
    random.seed(seed)  # its scheduler draws from the global generators
    np.random.seed(seed)
    space: dict[str, Any] = {key: tune.loguniform(*bounds) for key, bounds in SPACES[task].items()}
    points = [{key: drawn.params[key] for key in space} | {"seed": rng.getrandbits(32)} for drawn in first]
    fixed = _base(task, folder) | {"seed": tune.randint(0, 2**32)}
    began = time.perf_counter()
    search = tune.Tuner(
        Member,
        param_space=space | fixed,
        tune_config=tune.TuneConfig(
            metric="validation",
            mode="min",
            scheduler=PopulationBasedTraining(
                "training_iteration", perturbation_interval=EXPLOIT_EVERY, hyperparam_mutations=space
            ),
            search_alg=BasicVariantGenerator(points_to_evaluate=points),
            num_samples=POPULATION,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            storage_path=str(folder / "ray"),
            stop=Limits(),
            callbacks=[Collect()],
            verbose=0,
        ),
    )
    with contextlib.ExitStack() as stack:
        start_ray(stack, {"num_cpus": WORKERS, "log_to_driver": False}, has_dashboard=False)
        grid = search.fit()
    seconds = time.perf_counter() - began
    if grid.errors:
        raise grid.errors[0]
    best = min(results, key=lambda result: result["validation"])
    return Result(best["validation"], best["test"], len(results), seconds)
