"""The search benchmark's own arithmetic, on a small made-up record in ARLBench's format."""

import numpy as np
import pandas as pd
import pytest

from scripts.search_benchmark.ours import run_auto
from scripts.search_benchmark.problem import Range
from scripts.search_benchmark.results import SHARES, Regrets, losses_of, saving
from scripts.search_benchmark.suites import load_suite


@pytest.fixture
def curves(tmp_path):
    """Two tasks. A config's final score is its number, give or take its seed."""
    rows = [
        {"run_id": run, "budget": step, "performance": run * step / 2 + seed, "seed": seed, "hp_config.lr": 2.0**run}
        for run in range(11)
        for seed in (1, -1)
        for step in (2, 1)
    ]
    (tmp_path / "arlbench").mkdir()
    pd.DataFrame(rows).to_csv(tmp_path / "arlbench" / "first.csv", index=False)
    pd.DataFrame(rows).to_csv(tmp_path / "arlbench" / "second.csv.gz", index=False)
    return tmp_path


def test_development_and_reporting_share_no_task_and_no_seed(curves):
    development, reporting = (load_suite("arlbench", curves, None, is_reporting=flag) for flag in (False, True))
    assert [problem.name for problem in development.problems + reporting.problems] == ["first", "second"]
    assert not {seed for _, seed in development.searches(100)} & {seed for _, seed in reporting.searches(100)}


def test_a_record_becomes_a_problem_that_auto_can_search(curves):
    (problem,) = load_suite("arlbench", curves, None, is_reporting=True).problems
    assert problem.space == {"lr": Range("loguniform", 1, 1024)}
    assert list(problem.curve({"lr": 15}, 0)) in ([1, 3], [3, 5])
    assert (problem.loss({"lr": 1000}, 0), problem.loss({"lr": 32}, 0)) == (0, 1)
    losses = losses_of(run_auto, problem, 0, curves / "cache")
    assert np.isnan(losses[0])
    assert losses[-1] == 0


def test_a_saving_counts_from_where_the_regret_stays_low():
    curve = np.where((SHARES < 0.099) | ((SHARES > 0.2) & (SHARES < 0.249)), 1.0, 0.5)
    auto = Regrets(curve[None, None])
    assert (saving(auto, 0.6), saving(auto, 0.4)) == ("4.0×", "behind")
