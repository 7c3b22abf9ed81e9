import os
import subprocess
import sys
import textwrap
import time
from types import SimpleNamespace

import pytest

from tuner.runners.command import startup
from tuner.runners.command.inbox import Inbox
from tuner.runners.command.inputs.wandb_agent import wandb_agent
from tuner.runners.command.startup.tuner_connection import (
    METRIC_VARIABLE,
    OTHER_RANKS_VARIABLE,
    SOCKET_VARIABLE,
    WAITING,
)
from tuner.spec.settings.blocks import Tracking


class Script:
    """Runs a script as a trial's command, and keeps all that the worker could hear of it."""

    def __init__(self, folder):
        self.folder = folder / "project"
        self.inputs = folder / "inputs"
        self.trial_dir = folder / "files"
        self.fifo = folder / "other-ranks"
        for made in (self.folder, self.inputs, self.trial_dir):
            made.mkdir()
        os.mkfifo(self.fifo)

    def run(self, source, command=(sys.executable, "train.py"), **variables):
        (self.folder / "train.py").write_text(textwrap.dedent(source))
        context = SimpleNamespace(settings=SimpleNamespace(tracking=Tracking()))
        attempt = SimpleNamespace(number=3, params={"lr": 0.1}, config={"lr": 0.1})
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "MLFLOW"))}
        environment |= variables
        inbox = Inbox()
        fifo = os.open(self.fifo, os.O_RDONLY | os.O_NONBLOCK)
        ours = {
            "PWD": str(self.folder),
            "PYTHONPATH": os.pathsep.join([*startup.__path__, *filter(None, [os.environ.get("PYTHONPATH")])]),
            METRIC_VARIABLE: "loss",
            SOCKET_VARIABLE: str(inbox.path),
            OTHER_RANKS_VARIABLE: str(self.fifo),
        }
        log = self.folder.with_name("log")
        self.messages = []
        with wandb_agent(context, attempt, self.inputs, self.trial_dir, environment) as added, log.open("w") as output:
            options = {"cwd": self.folder, "env": environment | added | ours, "stdout": output, "stderr": output}
            with subprocess.Popen(command, **options) as process:
                while process.poll() is None:
                    self._receive(inbox)
                    time.sleep(0.01)
        self._receive(inbox)
        inbox.close()
        with open(fifo) as other_ranks:
            self.other_ranks = other_ranks.read()
        self.output = log.read_text()
        assert process.returncode == 0, self.output + self.other_ranks

    def _receive(self, inbox):
        for message in inbox.receive():
            if message.source == WAITING:
                message.answer(None)
            else:
                self.messages.append(message)

    def heard(self, *fields):
        sent = [message for message in self.messages if message.metrics]
        return [tuple(getattr(message, field) for field in fields) for message in sent]


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)
