"""A command's connection to the worker that runs it. Each message and each answer is a line of JSON on a socket."""

from __future__ import annotations

import _socket
import _thread
import os
import time

SOCKET_VARIABLE = "TUNER_TRIAL_SOCKET"
OTHER_RANKS_VARIABLE = "TUNER_OTHER_RANKS"  # the path of a FIFO, for the output of every rank but the first
METRIC_VARIABLE = "TUNER_METRIC"  # the objective's name

# Scripts change and delete the variables of W&B and MLflow, so the hooks are told in variables of their own.
WANDB_OFFLINE_VARIABLE = "TUNER_WANDB_OFFLINE"
WANDB_DIR_VARIABLE = "TUNER_WANDB_DIR"
WANDB_RUN_VARIABLE = "TUNER_WANDB_RUN_ID"
WANDB_TRACKED_VARIABLE = "TUNER_WANDB_TRACKED"  # set under `tracking.wandb`
WANDB_PLACEHOLDER = "tuner-local"  # stands for a sweep, an entity or a project that no server knows

# The folder in which the worker lists the values that the command passes, and the hooks note what became of each.
PASSED_VARIABLE = "TUNER_PASSED_VALUES"
PASSED_FILE = "passed.json"
FINDINGS_FILE = "findings.jsonl"
TAKEN = "taken"
DROPPED = "dropped"
REFUSED = "refused"

# Where launchers put a process's rank. The worker removes them, so only a launcher inside the command sets any.
OBSERVED_RANK_VARIABLE = "TUNER_RANK"  # what `torch.distributed` said, for a launcher that sets nothing
RANK_VARIABLES = (
    OBSERVED_RANK_VARIABLE,
    "RANK",
    "LOCAL_RANK",
    "NODE_RANK",
    "GROUP_RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "MV2_COMM_WORLD_RANK",
    "JSM_NAMESPACE_RANK",
    "HOROVOD_RANK",
)
SLURM_RANK_VARIABLE = "SLURM_PROCID"  # set to 0 instead, since libraries that see Slurm's other variables require it

# The kinds of message. The first six are sources of scores.
REPORT = "tuner.report"
WANDB_LOG = "wandb.log"
WANDB_SUMMARY = "wandb.summary"
MLFLOW = "mlflow.log_metric"
LIGHTNING = "lightning.log"
HYDRA_MAIN = "hydra.main"
GET_CHECKPOINT = "tuner.get_checkpoint"
NEXT_PASS = "tuner.next_pass"  # the training loop has come round to its top, where it can be paused
WAITING = "tuner.waiting"  # the process may have given a score, and waits until the worker has looked at its files
SAVED_WEIGHTS = "tuner.saved_weights"  # says when the weights that `torch.save` has written were first seen
TERMINATED = "tuner.terminated"  # the process that waits has had a SIGTERM
USAGE = "tuner.usage"  # a sample of a process that uses CUDA, with its activity as the context

RETURN_VALUE = "return_value"  # the metric that a Hydra application's `main` returns

CHORE_SHARE = 0.05  # of the time, for each chore that holds a script or its worker up
BURST_SECONDS = 2.0  # which such a chore may take at once, and so the longest that a script waits at a score


def is_first_rank() -> bool:
    """Returns whether this process speaks for the trial. Launchers nest, so any of them can say that it does not."""
    ranks = [os.environ.get(name, "") for name in (*RANK_VARIABLES, SLURM_RANK_VARIABLE)]
    return not any(rank.isdecimal() and int(rank) > 0 for rank in ranks)


class Connection:
    """Sends the messages of one process."""

    def __init__(self) -> None:
        import socket  # here, since most processes never connect and every one would pay for the import

        self._lock = _thread.allocate_lock()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._socket.connect(os.environ[SOCKET_VARIABLE])
        self._answers = self._socket.makefile("rb")

    def send(self, **message: object) -> None:
        """Sends a message without waiting for an answer."""
        with self._lock:
            self._write(message)

    def report(self, metrics: dict[str, float], checkpoint: str | None, resume_state: object = None) -> bool:
        """Sends a report, and returns whether the trial continues."""
        if not is_first_rank():
            return True
        message = {"source": REPORT, "metrics": metrics, "checkpoint": checkpoint, "resume_state": resume_state}
        goes_on = bool(self._ask(message))
        pacer.wait()  # so that it can tell of a SIGTERM
        return goes_on

    def next_pass(self, resume_state: object) -> bool:
        """Sends what a resume from the latest report needs, and returns whether the trial continues."""
        return bool(self._ask({"source": NEXT_PASS, "resume_state": resume_state}))

    def get_checkpoint(self) -> str | None:
        """Returns the folder to resume from, if there is one."""
        return self._ask({"source": GET_CHECKPOINT})

    def _write(self, message: dict[str, object]) -> None:
        import json

        self._socket.sendall(json.dumps(message).encode() + b"\n")

    def _ask(self, message: dict[str, object]) -> str | None:
        import json

        with self._lock:
            self._write(message)
            line = self._answers.readline()
        if not line:
            raise SystemExit("The worker that ran this trial is gone.")
        answer: str | None = json.loads(line)
        return answer


class Allowance:
    """Limits a chore to a small share of the time. Do the chore in a `with` block, and only while `is_left`."""

    def __init__(self) -> None:
        self._free_at = float("-inf")
        self._began = 0.0

    @property
    def is_left(self) -> bool:
        return time.monotonic() >= self._free_at

    def __enter__(self) -> None:
        self._began = time.monotonic()

    def __exit__(self, *_: object) -> None:
        # A token bucket: each second of the chore takes 1 / CHORE_SHARE to earn back, and BURST_SECONDS can be saved.
        earned_until = max(self._free_at, self._began - BURST_SECONDS / CHORE_SHARE)
        self._free_at = earned_until + (time.monotonic() - self._began) / CHORE_SHARE


class Pacer:
    """Holds a process up until the worker has caught up with it, as far as an allowance goes.

    It has a socket of its own, since a signal's handler may print or log while it waits.
    """

    def __init__(self) -> None:
        self._pid = 0
        self._lock = _thread.allocate_lock()
        self._socket: _socket.socket | None = None
        self._unanswered = 0
        self._allowance = Allowance()

    def wait(self) -> None:
        """Returns once the worker has read all that this process has given, or has been busy for a while."""
        if not self._allowance.is_left or not self._lock.acquire(blocking=False):
            return
        try:
            with self._allowance:
                self._wait()
        except OSError:  # the trial is over, or the worker is busy
            pass
        finally:
            self._lock.release()

    def note_termination(self) -> None:
        """Tells the worker of a SIGTERM."""
        try:
            if self._socket and self._pid == os.getpid():
                self._socket.sendall(b'{"source": "%s"}\n' % TERMINATED.encode())
        except OSError:
            return

    def _wait(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._unanswered = os.getpid(), 0
            self._socket = _socket.socket(_socket.AF_UNIX)
            self._socket.settimeout(BURST_SECONDS)
            self._socket.connect(os.environ.get(SOCKET_VARIABLE, ""))
        assert self._socket
        self._socket.send(b'{"source": "%s"}\n' % WAITING.encode(), getattr(_socket, "MSG_NOSIGNAL", 0))
        self._unanswered += 1
        while self._unanswered > 0:
            answers = self._socket.recv(4096)
            if not answers:
                return
            self._unanswered -= answers.count(b"\n")


pacer = Pacer()
_connections: dict[int, Connection] = {}  # by process id, since a forked child must not share its parent's


def connection() -> Connection | None:
    """Returns this process's connection, or None outside a command's trial."""
    if SOCKET_VARIABLE not in os.environ:
        return None
    pid = os.getpid()
    if pid not in _connections:
        _connections[pid] = Connection()
    return _connections[pid]


def send(
    source: str,
    metrics: dict[str, float] | None = None,
    step: float | None = None,
    context: str = "",
    is_part: bool = False,
    run: tuple[str, str] | None = None,
) -> None:
    """Sends metrics to the worker, if this is the first rank of a trial. Without any, announces the source.

    Args:
        source: The library call that was heard.
        metrics: The numbers by name.
        step: The step that the script gave.
        context: Words that tell the source's series apart.
        is_part: Whether the metrics cover only a part of the trial.
        run: The kind and the id of the training that they belong to, such as a `run` or a `fit`. The inbox numbers
            those of a kind, since only it sees all of a command's processes.
    """
    if metrics == {} or not is_first_rank():
        return
    try:
        worker = connection()
        if worker:
            worker.send(source=source, metrics=metrics, step=step, context=context, is_part=is_part, run=run)
            pacer.wait()
    except OSError:  # the trial is over, and the script is about to be stopped
        return
