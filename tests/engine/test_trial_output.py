"""A trial's log, in a process whose standard streams are its own, as a worker's are."""

import subprocess
import sys
import textwrap

import pytest

from tuner.storage.store import open_store

WORKER = """
import gc, io, os, sys
from types import SimpleNamespace
from tuner.engine import output
from tuner.storage.store import open_store

store = open_store(sys.argv[1])
trial_output = output.TrialOutput(store, 0)

def trial(number):
    return trial_output.capture(SimpleNamespace(number=number, id="0.1"))
"""


def run_worker(location, script):
    command = [sys.executable, "-c", WORKER + textwrap.dedent(script), str(location)]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.mark.parametrize(
    "habit",
    [
        "sys.stdout.close(); sys.stderr.close()",
        "os.close(1); os.close(2)",
        "sys.stdout = sys.stderr = open(os.devnull, 'w')",
        "sys.stdout = None; del sys.stderr",
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach())",
        "held = sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
        "held = sys.stdout = os.fdopen(sys.stdout.fileno(), 'w', 1)",
        "os.dup2(os.open(os.devnull, os.O_WRONLY), 1)",
    ],
)
def test_what_a_trial_does_to_its_streams_does_not_reach_the_next(tmp_path, habit):
    script = f"""
        with trial(0):
            {habit}
        with trial(1):
            held = None
            gc.collect()
            print("out", flush=True)
            print("error", file=sys.stderr, flush=True)
            os.write(1, b"raw")
        assert trial_output.last_words == "out\\nerror\\nraw"
        print("the worker's own")
    """
    echoed = run_worker(tmp_path, script)
    assert (tmp_path / "trials/0001/output.log").read_text() == "out\nerror\nraw"
    assert echoed == "[trial 1] out\n[trial 1] error\n[trial 1] raw\nthe worker's own\n"


def test_each_byte_of_a_log_is_uploaded_once(s3):
    script = """
        output.UPLOAD_SECONDS = 0
        uploaded = []
        write = store.write
        store.write = lambda path, data: (uploaded.append(len(data)), write(path, data))
        with trial(0):
            for line in range(20):
                print(f"\\x1b[2J{line:05d}", flush=True)
                while len(uploaded) <= line:  # the line is still on its way to the log
                    trial_output.forward()
                trial_output.forward()
        print(len(uploaded), sum(uploaded))
    """
    echoed = run_worker(s3, script)
    assert echoed.splitlines()[-1] == "20 200"
    assert "\x1b" not in echoed
    store = open_store(s3)
    log = b"".join(store.read(path) for path in sorted(store.sizes("trials/0000")))
    assert log == b"".join(b"\x1b[2J%05d\n" % line for line in range(20))
