"""A command's connection to the worker that runs it. Each message and each answer is a line of JSON on a socket."""

from __future__ import annotations

import _thread
import os

SOCKET_VARIABLE = "TUNER_TRIAL_SOCKET"
OTHER_RANKS_VARIABLE = "TUNER_OTHER_RANKS"  # the path of a FIFO, for the output of every rank but the first

# Where launchers put a process's rank. The worker removes them, so only a launcher inside the command sets any.
RANK_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "NODE_RANK",
    "GROUP_RANK",
    "SLURM_PROCID",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "MV2_COMM_WORLD_RANK",
    "JSM_NAMESPACE_RANK",
    "HOROVOD_RANK",
)

# The kinds of message. All but the last are sources of scores.
REPORT = "tuner.report"
WANDB_LOG = "wandb.log"
WANDB_SUMMARY = "wandb.summary"
MLFLOW = "mlflow.log_metric"
LIGHTNING = "lightning.log"
GET_CHECKPOINT = "tuner.get_checkpoint"


def _is_first_rank() -> bool:
    """Under `torchrun` and its like, only the first rank speaks for the trial."""
    return os.environ.get("RANK", "0") in ("0", "-1")


class Connection:
    """Sends the messages of one process."""

    def __init__(self) -> None:
        import socket  # here, since most processes never connect and every one would pay for the import

        self._lock = _thread.allocate_lock()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._socket.connect(os.environ[SOCKET_VARIABLE])
        self._answers = self._socket.makefile("rb")

    def send(self, source: str, metrics: dict[str, float] | None = None) -> None:
        """Sends metrics without waiting. Without any, announce that this source may give some."""
        if _is_first_rank():
            with self._lock:
                self._write({"source": source, "metrics": metrics})

    def report(self, metrics: dict[str, float], checkpoint: str | None) -> bool:
        """Sends a report, and returns whether the trial continues."""
        if not _is_first_rank():
            return True
        return bool(self._ask({"source": REPORT, "metrics": metrics, "checkpoint": checkpoint}))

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


_connections: dict[int, Connection] = {}  # by process id, since a forked child must not share its parent's


def connection() -> Connection | None:
    """Returns this process's connection, or None outside a command's trial."""
    if SOCKET_VARIABLE not in os.environ:
        return None
    pid = os.getpid()
    if pid not in _connections:
        _connections[pid] = Connection()
    return _connections[pid]
