"""What `srun` runs on each node of a Slurm job: one Ray node, which lasts until standard input closes."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

from tuner.cluster.runtime.allocation import Allocation
from tuner.cluster.runtime.embedded import own_ray_variables, reaped_afterwards, short_temp_paths
from tuner.cluster.runtime.environment import changed_environment
from tuner.cluster.runtime.network import DASHBOARD_PORT, free_port
from tuner.engine.interruption import children_shielded
from tuner.runners.processes.reaper import adopting_orphans

READY = "Ray is up on"
# With these, Lightning and others would take each trial for one rank of a job that spans the allocation.
RANK_VARIABLES = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_PROCID", "SLURM_LOCALID")
# Other jobs may run Ray on the same node, so no port is left at its default.
ANY_PORTS = ("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0")


def _start_ray(flags: list[str], variables: dict[str, str]) -> None:
    """Runs `ray start` within this node's allocation, and exits with its output if it fails."""
    limits = Allocation.of_this_process().ray_options()
    flags = flags + [f"--{name.replace('_', '-')}={value}" for name, value in limits.items()]
    environment = {name: value for name, value in os.environ.items() if name not in RANK_VARIABLES}
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", *ANY_PORTS, *flags]
    with tempfile.TemporaryFile("w+") as output:  # Ray's daemons would hold a pipe open
        started = subprocess.run(
            command,
            env=environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        if started.returncode:
            output.seek(0)
            sys.exit(f"error: Ray could not start on {os.environ['SLURMD_NODENAME']}:\n{output.read()}")


def main(head_node: str, port: int, *, has_dashboard: bool) -> None:
    """Starts this node's Ray, prints a line that begins with `READY`, and stops Ray when standard input closes.

    A node other than the head first waits for a line on standard input, which says that the head is up.

    Args:
        head_node: Slurm's name of the node that runs the batch script, and so Ray's head.
        port: The head's port.
        has_dashboard: Whether the head starts its dashboard.
    """
    node = os.environ["SLURMD_NODENAME"]
    ready = f"{READY} {node}."
    if node != head_node:
        if not sys.stdin.readline():  # Ray gives up on a head that is still starting
            return
        flags = [f"--address={os.environ['SLURM_LAUNCH_NODE_IPADDR']}:{port}"]
    else:
        flags = ["--head", f"--port={port}", f"--include-dashboard={has_dashboard}"]
        if has_dashboard:
            dashboard_port = free_port(DASHBOARD_PORT)
            flags += ["--dashboard-host=127.0.0.1", f"--dashboard-port={dashboard_port}"]
            ready += f" To see its dashboard: ssh -L {dashboard_port}:localhost:{dashboard_port} {node}"
    scratch = tempfile.mkdtemp(prefix="tuner-ray-")
    with (
        adopting_orphans(),  # Ray's daemons stay this process's descendants, so that a Slurm without cgroups finds them
        children_shielded(),
        changed_environment({"RAY_TMPDIR": scratch}),
        short_temp_paths() as short_paths,
        reaped_afterwards(scratch),
    ):
        _start_ray(flags, own_ray_variables(scratch) | short_paths)
        print(ready, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), has_dashboard=sys.argv[3] == "True")
