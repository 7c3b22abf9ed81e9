import ast
import sys
from pathlib import Path

import pytest

from tuner.runners.command import startup

SPEAKER = """
    import subprocess, sys, tuner_connection
    print("printed by", sys.argv[1])
    tuner_connection.send("any", {sys.argv[1]: 1})
    assert subprocess.check_output([sys.executable, "-c", "print(1)"]) == b"1\\n"
"""


@pytest.mark.parametrize("variable", ["RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"])
def test_a_launchers_variable_sets_other_ranks_aside(script, variable):
    launcher = f'{variable}=1 "$0" train.py second && {variable}=0 "$0" train.py first'
    script.run(SPEAKER, ["sh", "-c", launcher, sys.executable])
    assert (script.output, script.other_ranks) == ("printed by first\n", "printed by second\n")
    assert script.heard("metrics") == [({"first": 1},)]


def test_the_workers_own_rank_in_slurm_silences_nothing(script):
    script.run(SPEAKER, [sys.executable, "train.py", "first"], SLURM_PROCID="3")
    assert script.output == "printed by first\n"
    assert script.heard("metrics") == [({"first": 1},)]


@pytest.mark.slow
def test_a_rank_that_only_torch_knows_is_observed(script):
    source = """
        import os, torch, tuner

        def train(rank):
            torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            print("rank", rank, flush=True)
            torch.distributed.barrier()
            if rank:
                tuner.report({"loss": 1})  # would wait for an answer if it were sent

        torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
    """
    script.run(source, ["timeout", "120", sys.executable, "train.py"], GLOO_SOCKET_IFNAME="lo")
    assert "rank 0" in script.output
    assert "rank 1" not in script.output
    assert "rank 1" in script.other_ranks
    assert not script.heard("metrics")


def test_the_startup_code_has_no_syntax_that_an_old_python_lacks():
    for file in Path(startup.__file__).parent.rglob("*.py"):
        ast.parse(file.read_text(), feature_version=(3, 7))
