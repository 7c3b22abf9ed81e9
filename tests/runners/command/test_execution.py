import os
import re
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from tests.runners.command.listening import listener_for
from tuner.runners.command.execution import Execution, Launch, Output

# Leaves a child, a child that ignores SIGTERM, and an orphan in a session of its own. Each writes down its id.
FAMILY = """
    trap 'echo asked > polite; exit 0' TERM
    sleep 300 & echo $! >> pids
    (trap '' TERM; exec sleep 300) & echo $! >> pids
    (setsid sleep 300 & echo $! >> pids)
    echo $$ >> pids
    echo loss=1
    wait
"""


def start(folder, *arguments, environment=None, **options):
    offline = {"WANDB_DIR": str(folder), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    return Execution(Launch(arguments, folder, {**os.environ, **offline, **(environment or {})}), "loss", **options)


def python(source):
    return sys.executable, "-c", textwrap.dedent(source)


def metrics_of(folder, *arguments, **options):
    listener = listener_for("loss")
    with start(folder, *arguments, **options) as execution:
        for event in filter(None, execution.events()):
            (listener.on_output if isinstance(event, Output) else listener.on_message)(event)
        assert execution.exit_code() == 0, listener.transcript.last_lines(30)
    listener.finish()
    (chosen,) = listener.chooser.conclude()
    return [reading.joined | reading.metrics for reading in chosen.readings]


def first_score(execution):
    deadline = time.monotonic() + 60
    output = b""
    for event in execution.events():
        assert time.monotonic() < deadline
        output += event.data if isinstance(event, Output) else b""
        if found := re.search(rb"loss=(.+)\n", output):
            return float(found[1])
    return None


def living(folder):
    pids = [int(pid) for pid in (folder / "pids").read_text().split()]
    assert len(pids) == 4
    return [pid for pid in pids if psutil.pid_exists(pid)]


def wait_until_gone(folder):
    deadline = time.monotonic() + 60
    while living(folder):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_scores_come_from_either_stream_and_the_last_line_needs_no_end(tmp_path):
    metrics = metrics_of(tmp_path, "sh", "-c", "echo loss=1 >&2; printf loss=2")
    assert metrics == [{"loss": 1}, {"loss": 2}]


@pytest.mark.parametrize(
    "command",
    [
        python("import time; print('loss=1'); time.sleep(300)"),
        ("perl", "-e", 'print "loss=1\\n"; sleep 300'),
        ("sh", "-c", f"{sys.executable} -c \"import time; print('loss=1'); time.sleep(300)\" | cat"),
    ],
)
def test_output_is_not_held_in_a_buffer(tmp_path, command):
    with start(tmp_path, *command) as execution:
        assert first_score(execution) == 1


@pytest.mark.slow
def test_stopping_asks_first_and_then_kills_the_whole_tree(tmp_path):
    with start(tmp_path, "bash", "-c", FAMILY, grace_seconds=1) as execution:
        first_score(execution)
        assert len(living(tmp_path)) == 4
        execution.stop()
        list(execution.events())
        assert living(tmp_path) == []
    assert (tmp_path / "polite").exists()


@pytest.mark.slow
def test_what_a_finished_command_leaves_running_is_ended(tmp_path):
    assert metrics_of(tmp_path, "bash", "-c", FAMILY.replace("wait", ""), grace_seconds=0.1) == [{"loss": 1}]
    assert living(tmp_path) == []


@pytest.mark.parametrize("victims", ["worker", "worker and its children"])
@pytest.mark.slow
def test_nothing_is_left_after_kill_9(tmp_path, victims):
    source = f"""
        from tests.runners.command.test_execution import *
        with start({str(tmp_path)!r}, "bash", "-c", FAMILY) as execution:
            print(first_score(execution), flush=True)
            sys.stdin.read()
    """
    with subprocess.Popen(python(source), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline() == b"1.0\n"
        children = psutil.Process(worker.pid).children() if "children" in victims else []
        for process in (worker, *children):
            process.kill()
        wait_until_gone(tmp_path)


@pytest.mark.parametrize(("script", "code"), [("exit 3", 3), ("kill -SEGV $$", -signal.SIGSEGV), ("read line", 1)])
def test_the_exit_code_is_the_commands_own(tmp_path, script, code):
    with start(tmp_path, "sh", "-c", script) as execution:
        assert first_score(execution) is None
        assert execution.exit_code() == code


def test_a_missing_program_is_an_error_that_names_it(tmp_path):
    with start(tmp_path, "no-such-program") as execution, pytest.raises(FileNotFoundError, match="no-such-program"):
        execution.exit_code()


@pytest.mark.slow
def test_a_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("VALUE = 7")
    script = python("import sys; print('loss:', sys.modules['sitecustomize'].VALUE)")
    assert metrics_of(tmp_path, *script, environment={"PYTHONPATH": str(tmp_path)}) == [{"loss": 7}]


@pytest.mark.slow
def test_wandb_log_is_heard_and_beats_the_printed_copy(tmp_path):
    script = """
        import numpy, wandb
        wandb.login()
        run = wandb.init(project="any")
        print("loss=0.12")
        wandb.log({"train": {"acc": 1}, "note": "text", "array": numpy.zeros(3)}, commit=False)
        wandb.log({"loss": numpy.float32(0.125)})
        run.log(data={"loss": 0.25}, step=7)
        run.summary["loss"] = 9
        wandb.finish()
    """
    assert metrics_of(tmp_path, *python(script)) == [{"train.acc": 1, "loss": 0.125}, {"loss": 0.25}]


@pytest.mark.slow
def test_a_wandb_summary_is_the_score_where_none_is_logged(tmp_path):
    script = """
        import wandb
        with wandb.init() as run:
            run.log({"other": 1})
            run.summary["loss"] = 9
            run.summary.update({"loss": 2})
    """
    assert metrics_of(tmp_path, *python(script))[-1] == {"loss": 2}


@pytest.mark.slow
def test_printed_scores_count_where_a_better_source_stays_silent(tmp_path):
    script = "import tuner; print('loss=1'); print('loss=2')"
    assert metrics_of(tmp_path, *python(script)) == [{"loss": 1}, {"loss": 2}]
