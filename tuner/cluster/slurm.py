"""The body of a Slurm job: it starts Ray on every node, runs `tune-run`, and requeues the job when time runs out.

`slurm/search.sbatch` runs it as `python -m tuner.cluster.slurm FILE [ARGUMENT]...`.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from tuner.cluster.launch import slurm_node
from tuner.cluster.runtime.embedded import token_variables
from tuner.cluster.runtime.environment import STARTED_BY_TUNER, token_authentication
from tuner.cluster.runtime.network import free_port
from tuner.errors import InputError, SearchFailed, TunerError

WARNING_SIGNAL = signal.SIGUSR1
MAX_REQUEUES = 100  # so that a job whose time limit is too short for any progress does not return for ever
INTERRUPTED_CODE = 128 + signal.SIGTERM


def _say(text: str) -> None:
    print(text, flush=True)


class _Signals:
    """Records Slurm's signals, and passes each on to the driver as the request to save and stop."""

    def __init__(self) -> None:
        self.received: set[int] = set()
        self.driver: subprocess.Popen[bytes] | None = None
        for number in (WARNING_SIGNAL, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._handle)

    def _handle(self, number: int, _: FrameType | None) -> None:
        self.received.add(number)
        if self.driver:
            self.driver.terminate()


def _share_token() -> None:
    """Puts the user's token in the environment, which reaches every node even if the home folder does not."""
    os.environ.update(token_authentication() | token_variables())
    file = os.environ.pop("RAY_AUTH_TOKEN_PATH", None)
    if file:
        os.environ.setdefault("RAY_AUTH_TOKEN", Path(file).read_text().strip())


@contextmanager
def _ray_on_every_node(*, has_dashboard: bool) -> Iterator[str]:
    """Runs Ray across the allocation within the block, with its head on this node, and yields its address."""
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    port = free_port()
    srun = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--kill-on-bad-exit=1"]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # from Slurm 22.05 to 23.11, a step does not inherit the job's
        srun.append(f"--cpus-per-task={cpus}")
    node = [sys.executable, "-m", slurm_node.__name__, os.environ["SLURMD_NODENAME"], str(port), str(has_dashboard)]
    # Leaving the block closes the step's standard input, on which each node stops its Ray.
    with subprocess.Popen([*srun, *node], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as step:
        assert step.stdin and step.stdout
        ready_lines = (line for line in step.stdout if line.startswith(slurm_node.READY))
        for index in range(nodes):
            line = next(ready_lines, None)
            if line is None:
                raise SearchFailed("Ray could not start on every node; the reason is above. Nothing was lost.")
            _say(line.rstrip())
            if index == 0:  # `srun` passes this line to every node
                print("The head is up.", file=step.stdin, flush=True)
        try:
            yield f"127.0.0.1:{port}"
        finally:
            step.communicate()


def _run_driver(arguments: list[str], address: str, signals: _Signals) -> int:
    """Runs `tune-run`, and returns its exit code as a shell would give it."""
    command = [sys.executable, "-m", "tuner.cli.run", "--address", address, *arguments]
    signals.driver = subprocess.Popen(command, env=os.environ | {STARTED_BY_TUNER: "1"})
    if signals.received:  # it came before there was a driver to pass it to
        signals.driver.terminate()
    code = signals.driver.wait()
    if code < 0:
        return 128 - code
    return code


def _requeue() -> None:
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= MAX_REQUEUES:
        raise SearchFailed(f"The job has been requeued {MAX_REQUEUES} times. Submit it again to resume the search.")
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # one task's own id is also that of the whole array
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    _say(f"The search is saved. Requeueing the job {job}, which will resume it.")
    # The code is negative if the SIGTERM that ends a requeued job reaches `scontrol` itself.
    if subprocess.run(["scontrol", "requeue", job]).returncode > 0:
        raise SearchFailed("Slurm did not requeue the job. Submit it again to resume the search.")


def run_job(arguments: list[str]) -> int:
    """Runs the search on this job's allocation, and returns the job's exit code.

    Args:
        arguments: The arguments of `tune-run`, without `--address`.
    """
    if not arguments or "SLURMD_NODENAME" not in os.environ:
        raise InputError("This runs as a Slurm job, with a search file: sbatch search.sbatch search.yaml")
    signals = _Signals()
    _share_token()
    with _ray_on_every_node(has_dashboard="--no-dashboard" not in arguments) as address:
        if WARNING_SIGNAL in signals.received:
            raise SearchFailed("Slurm's warning came before the search could start. Ask for a longer --time.")
        code = _run_driver(arguments, address, signals)
    if code == INTERRUPTED_CODE and signals.received == {WARNING_SIGNAL}:
        _requeue()
    return code


if __name__ == "__main__":
    try:
        sys.exit(run_job(sys.argv[1:]))
    except TunerError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
