"""Follows the tutorial as a reader would, block by block.

tuner's commands and the `python` blocks run in this process, since each would spend most of its time importing torch.
"""

import json
import re
import shlex
import subprocess

import pytest
from click.testing import CliRunner

from tests.support import ROOT
from tuner.cli import main, run

PAGES = sorted((ROOT / "docs").glob("tutorial*.md"), key=lambda page: page.stem)
COMMANDS = {"tuner": main.app, "tune-run": run.app}


def run_line(line, monkeypatch):
    program, *arguments = shlex.split(line)
    if program == "cd":
        monkeypatch.chdir(*arguments)
    elif program in COMMANDS:
        result = CliRunner().invoke(COMMANDS[program], arguments, catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.output}"
    else:
        subprocess.run(["bash", "-euc", line], check=True)


def lines_of(block):
    """Returns the commands of an `sh` block. One with a here-document is a single command."""
    return [block] if "<<" in block else block.replace("\\\n", "").splitlines()


@pytest.mark.slow
def test_the_tutorial_does_what_it_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ADDRESS", "inline")  # other tests show that a search is the same on Ray
    for page in PAGES:
        for language, block in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
            if language == "python":
                exec(block, {"__name__": "__main__"})
                continue
            for line in lines_of(block):
                run_line(line, monkeypatch)

    printed = capsys.readouterr().out
    assert re.search(r"(?m)^class [01]$", printed)
    assert (tmp_path / "spirals/best/weights.safetensors").stat().st_size > 1000
    status = json.loads(CliRunner().invoke(main.app, ["status", "runs/spirals", "--json"]).stdout)
    assert len(status["trials"]) >= 12
    assert max(trial["score"] or 0 for trial in status["trials"]) > 0.9
    assert status["warnings"] == []

    assert "hunch" in [trial["name"] for trial in status["trials"]]
    assert len({retraining["seed"] for retraining in status["retrainings"]}) == 2
    assert 0 < int(re.search(r"(?m)^parameters (\d+)$", printed)[1]) < 10000
    assert (tmp_path / "spirals/final/weights.safetensors").stat().st_size > 1000
