"""Whatever a script prints, its trial gets exactly the true curve or a stop that names the candidates."""

import json

import pytest

from tests.runners.command.generated_scripts import generate
from tests.runners.command.listening import evaluations, listen
from tests.support import runs_of

SEEDS = range(400)
REPLAY = """
import json, os, sys, time
streams = {"stdout": 1, "stderr": 2, "other ranks": os.open(os.environ["TUNER_OTHER_RANKS"], os.O_WRONLY)}
for stream, text in json.loads(sys.argv[1]):
    os.write(streams[stream], text.encode())
    time.sleep(0.002)
"""


def curve_of(script, **options):
    found = evaluations(script.output, script.metric, **options)
    return found and [metrics[script.metric] for metrics in found]


@pytest.mark.slow
def test_a_script_gives_its_true_curve_or_a_stop_and_nine_in_ten_need_no_setting():
    stopped = 0
    for seed in SEEDS:
        script = generate(seed)
        curve = curve_of(script, piece=7 + seed)
        if curve is None:
            stopped += 1
            names = [candidate.name for candidate in listen(script.output, script.metric).chooser.candidates]
            assert script.curve in [curve_of(script, series=name) for name in names], seed
        else:
            assert curve == script.curve, seed
    assert 0 < stopped <= len(SEEDS) / 10


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1006))
def test_every_trial_of_a_search_records_that_curve(project, seed):
    script = generate(seed)
    search = {
        "command": ["python", "-c", REPLAY, json.dumps(script.output), "${args}"],
        "objective": {"metric": script.metric, "mode": "min"},
        "search": {"method": "queue"},
        "runs": runs_of({"x": 1}, {"x": 2}),
    }
    trials = project.write(search).inline().status()["trials"]
    if curve_of(script) is None:
        assert [(trial["scores"], "objective.series=" in trial["traceback"]) for trial in trials] == [([], True)]
    else:
        assert [trial["scores"] for trial in trials] == [script.curve] * 2
