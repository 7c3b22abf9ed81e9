import json
import random
import re
import shutil

import pytest

import tuner
from tests.support import NOISY, outcomes
from tuner.errors import InputError
from tuner.record.run import FORMAT, Run


@pytest.fixture
def finished(project):
    project.write(NOISY, search={"trials": 3}, loop={"length": "2 epochs", "checkpoint_every": "4 steps"}).inline()
    return project


@pytest.mark.slow
def test_the_run_opens_wherever_its_ledger_is_cut(finished):
    ledger = finished.run / "ledger" / "000001.jsonl"
    whole = finished.status()["trials"]
    content = ledger.read_bytes()
    assert [len(trial["scores"]) for trial in whole] == [2, 2, 2]
    line_ends = [match.end() for match in re.finditer(b"\n", content)]
    inside_lines = random.Random(0).sample(range(len(content)), 300)
    for cut in [0, 1, *line_ends, *inside_lines]:
        if cut + 1 in line_ends:  # a line that lacks only its newline may count or not
            continue
        ledger.write_bytes(content[:cut])
        status = finished.status()
        assert status["damage"] == []
        events = [json.loads(line) for line in content[:cut].split(b"\n")[:-1]]
        trials = [event["trial"] for event in events if event["event"] == "trial"]
        evaluations = [event["trial"] for event in events if event["event"] == "evaluation"]
        expected = [
            (whole[number]["params"], whole[number]["scores"][: evaluations.count(number)]) for number in trials
        ]
        assert [(trial["params"], trial["scores"]) for trial in status["trials"]] == expected


@pytest.mark.slow
def test_the_search_ends_the_same_wherever_its_ledger_is_cut(finished, tmp_path):
    expected, original = outcomes(finished.status()), shutil.copytree(finished.run, tmp_path / "original")
    content = (original / "ledger" / "000001.jsonl").read_bytes()
    for cut in [10, *random.Random(1).sample(range(len(content)), 15)]:
        shutil.rmtree(finished.run)
        shutil.copytree(original, finished.run)
        (finished.run / "ledger" / "000001.jsonl").write_bytes(content[:cut])
        run = finished.inline()
        assert outcomes(run.status()) == expected
        assert run.damage == []
        task = tuner.load_best(run)
        assert task.evaluate(task.trial)["loss"] == run.best()["score"]


@pytest.mark.parametrize(
    "spoil",
    [lambda line: line.replace(b'"score":', b'"score":1'), lambda line: b"", lambda line: b"\0" * 40 + b"\n"],
    ids=["changed", "deleted", "zeroed"],
)
@pytest.mark.slow
def test_damage_in_the_middle_is_named(finished, spoil):
    ledger = finished.run / "ledger" / "000001.jsonl"
    lines = ledger.read_bytes().splitlines(keepends=True)
    index = next(index for index, line in enumerate(lines) if b'"event":"evaluation"' in line)
    ledger.write_bytes(b"".join([*lines[:index], spoil(lines[index]), *lines[index + 1 :]]))
    shown = finished.call("tuner", "status", finished.run)
    assert f"000001.jsonl:{index + 1}: " in shown.stderr
    assert "3 trials" in shown.stdout


def test_a_newer_format_is_refused_by_name(finished):
    (finished.run / "run.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(InputError, match=f"format version {FORMAT + 1}"):
        Run(finished.run)
