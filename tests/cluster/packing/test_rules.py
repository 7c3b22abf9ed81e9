"""Which searches share their cards."""

import pytest

from tests.search.simulated import search_file
from tuner.cluster.packing.rules import reason_not_to_share, wants_sharing
from tuner.cluster.pool.retries import may_stem_from_sharing
from tuner.core.decisions import Outcome
from tuner.core.states import TrialState
from tuner.errors import InputError
from tuner.spec.search_file import load_search
from tuner.spec.settings.blocks import Loop


@pytest.mark.parametrize(
    ("task", "resources", "shares"),
    [
        ("scripted.py:Scripted", {}, True),
        ("scripted.py:Scripted", {"gpu": 1}, False),
        ("scripted.py:Scripted", {"workers": 2}, False),
        ("counting.py:train", {}, False),
        ("counting.py:train", {"gpu": "shared"}, True),
    ],
)
def test_tasks_share_by_default_and_other_code_when_asked(project, task, resources, shares):
    assert wants_sharing(load_search(project.write(task=task, runs=[{}], resources=resources).file)) is shares


def test_ranks_cannot_share(project):
    with pytest.raises(InputError, match=r"resources.gpu: .*NCCL"):
        load_search(project.write(runs=[{}], resources={"gpu": "shared", "workers": 2}).file)


def reason(folder, loop=None, **changes):
    settings = load_search(search_file(folder, **changes), open_task=False).settings
    return reason_not_to_share(settings, Loop.model_validate({"length": "3 epochs"} | (loop or {})))


def test_a_result_that_depends_on_the_clock_is_not_shared(tmp_path):
    assert reason(tmp_path, {"length": "5 min"}) == "loop.length is a time"
    assert reason(tmp_path, {"evaluate_every": "10 s"}) == "loop.evaluate_every is a time"
    assert reason(tmp_path, search={"halving": {"first": "1 min"}}) == "search.halving.first is a time"
    assert reason(tmp_path, {"checkpoint_every": "1 min"}, search={"budget": "1 h", "timeout": "1 h"}) is None


@pytest.mark.parametrize("metric", ["latency_ms", "val/step_time", "tokensPerSecond", "images/s", "eval_runtime"])
def test_a_search_that_measures_speed_is_not_shared(tmp_path, metric):
    assert metric in reason(tmp_path, objective={"also": {"metric": metric, "mode": "min"}})


@pytest.mark.parametrize("metric", ["val/loss", "rmse", "timesteps_to_goal", "sentiment_f1"])
def test_other_metrics_are(tmp_path, metric):
    assert reason(tmp_path, objective={"metric": metric}) is None


@pytest.mark.parametrize(
    ("text", "is_suspect"),
    [
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 bytes.", True),
        ("ResourceExhaustedError: OOM when allocating tensor", True),
        ("RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable", True),
        ("KeyError: 'room'", False),
    ],
)
def test_which_failures_beside_others_are_retried_alone(text, is_suspect):
    assert may_stem_from_sharing(Outcome(TrialState.FAILED, text)) is is_suspect
