"""Users' text cannot steer the terminal, whichever command shows it."""

import csv
import io

import pytest

from tests.support import runs_of
from tuner.record.run import Run
from tuner.views.terminal.leaderboard import status_lines

CODES = "\x1b[2J\x9b1m\x07\r"
SPELT_OUT = r"\x1b[2J\x9b1m\x07\r"
TASK = f"""
from scripted import Scripted

class Loud(Scripted):
    def evaluate(self, trial):
        if self.config["x"] < 0:
            raise ValueError({"error" + CODES + "."!r})
        return {{{"metric" + CODES!r}: self.config["x"]}}
"""


@pytest.mark.slow
def test_no_command_prints_a_control_character(project, capsys, tuner_command):
    (project.folder / "loud.py").write_text(TASK)
    project.write(
        task="loud.py:Loud",
        base={f"key{CODES}.": ""},
        objective={"metric": f"metric{CODES}"},
        runs=[{"name": f"name{CODES}", f"allocate|key{CODES}.": f"value{CODES}"}, *runs_of({"x": -1})],
    ).inline()
    outputs = ["".join(capsys.readouterr())]
    commands = [["status", project.run, *flags] for flags in (["--csv"], [], ["--json"])]
    for arguments in [*commands, ["best", project.run], ["check", "search.yaml"]]:
        outputs.append(tuner_command(*arguments).output_bytes.decode().replace("\r\n", "\n"))
    crashed = project.call("tuner", "train", "search.yaml", "base.x=-1", code=1, text=False)
    outputs.append((crashed.stdout + crashed.stderr).decode())
    assert [output for output in outputs if set(output) & set("\x1b\x9b\x07\r")] == []
    assert f"error{SPELT_OUT}" in outputs[-1]
    winner, failure = csv.DictReader(io.StringIO(outputs[1]))
    assert winner["name"] == f"name{SPELT_OUT}"
    assert winner[f"key{SPELT_OUT}."] == f"value{SPELT_OUT}"
    assert r"error\x1b[2J\x9b1m\x07" in failure["reason"]


@pytest.mark.slow
def test_the_reason_that_a_search_ended_is_text_in_the_watched_table(project):
    search = {"retries": 0, "on_diverged": "stop"}
    project.write(runs=[{"name": f"name{CODES}", "allocate|fault": "nan"}], search=search, loop={"diverge_after": 1})
    project.inline()
    assert f"(name{SPELT_OUT}) diverged" in status_lines(Run(project.run), top=5)[0]
