import os
import subprocess
import sys

import pytest

from tests.support import free_port
from tuner.runners.command.inputs.wandb_agent import repeat_variables

slow = pytest.mark.slow


@pytest.fixture
def no_server():
    return {"WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}"}


@slow
def test_a_script_sees_the_run_of_an_agent_and_needs_no_account(script, no_server):
    source = """
        import os, torch, wandb

        def train():
            run = wandb.init(mode="online", id="mine", project="mine", dir="out", config={"lr": 9, "kept": 1})
            assert wandb.init() is run
            assert run.sweep_id == run.settings.sweep_id == os.environ["WANDB_SWEEP_ID"] == sweep_id
            assert run.id == os.environ["WANDB_RUN_ID"]
            assert run.path.split("/") == [os.environ["WANDB_ENTITY"], "vision", run.id]
            assert run.name.endswith("-3")
            assert run.url == run.project_url + "/runs/" + run.id
            assert run.sweep_url.endswith(sweep_id)
            wandb.config.update({"lr": 8}, allow_val_change=True)
            model = torch.nn.Linear(1, 1)
            wandb.watch(model, log="all", log_freq=1)
            model(torch.ones(1)).backward()
            artifact = wandb.Artifact("code", "code")
            artifact.add_file(__file__)
            run.link_artifact(run.log_artifact(artifact).wait(), "registry/code")
            wandb.log({"loss": run.config.lr + run.config.kept})
            run.finish()

        os.environ["WANDB_MODE"] = "online"
        assert wandb.login(key="0" * 40)
        sweep_id = wandb.sweep({})
        wandb.agent(sweep_id, function=train, count=5)
    """
    script.run(source, WANDB_PROJECT="vision", **no_server)
    assert script.heard("source", "metrics", "context", "is_part") == [("wandb.log", {"loss": 1.1}, "", False)]
    assert (script.inputs / "wandb.yaml").exists()
    (record,) = script.folder.glob("out/wandb/offline-run-*/*.wandb")
    assert b"vision" in record.read_bytes()
    assert b"tuner-local" not in record.read_bytes()  # or `wandb sync` would name a sweep that no server knows


def test_the_values_are_not_kept_for_a_script_without_wandb(script):
    script.run("import os; assert os.path.exists(os.environ['WANDB_SWEEP_PARAM_PATH'])")
    assert not (script.inputs / "wandb.yaml").exists()


@slow
def test_rows_have_their_steps_and_later_runs_their_own_context(script):
    source = """
        import wandb
        with wandb.init() as run:
            run.log({"loss": 1})
            run.log({"loss": 2}, step=10)
            run.define_metric("*", step_metric="batch")
            run.define_metric("loss", step_metric="epoch")
            run.log({"rate": 5, "batch": 70, "loss": 3}, commit=False)
            run.log({"epoch": 4})
            run.log({"rate": 6})
            run.log({"loss": 4}, commit=False)
        with wandb.init() as run, wandb.init(reinit="create_new") as other:
            run.log({"loss": 5})
            other.log({"loss": 6})
            run.summary["loss"] = 7
    """
    script.run(source)
    assert script.heard("metrics", "step", "context") == [
        ({"loss": 1}, None, ""),
        ({"loss": 2}, 10, ""),
        ({"rate": 5, "batch": 70, "loss": 3, "epoch": 4}, 4, ""),
        ({"rate": 6}, 70, ""),
        ({"loss": 4}, 4, ""),
        ({"loss": 5}, None, "run 2"),
        ({"loss": 6}, None, "run 3"),
        ({"loss": 7}, None, "run 2"),
    ]
    assert not any(message.is_part for message in script.messages)


@slow
def test_runs_that_leave_the_sweep_are_parts_and_stay_offline(script, no_server):
    source = """
        import multiprocessing, os, wandb

        def fold(loss):
            for name in [name for name in os.environ if name.startswith("WANDB_") and name != "WANDB_BASE_URL"]:
                del os.environ[name]
            with wandb.init(job_type="fold") as run:
                assert run.offline and not run.sweep_id and "lr" not in run.config
                run.log({"loss": loss})

        for loss in (1, 3):
            process = multiprocessing.get_context("fork").Process(target=fold, args=(loss,))
            process.start()
            process.join()
        with wandb.init() as run:
            run.log({"loss": 2})
    """
    script.run(source, **no_server)
    assert script.heard("metrics", "context", "is_part") == [
        ({"loss": 1}, "fold run 1", True),
        ({"loss": 3}, "fold run 2", True),
        ({"loss": 2}, "", False),
    ]
    assert not (script.folder / "wandb").exists()


@slow
def test_synced_scalars_are_heard_only_where_the_worker_reads_no_files(script):
    source = """
        import wandb
        from tensorboardX import SummaryWriter
        with wandb.init(sync_tensorboard=True):
            for folder in ("inside", "../elsewhere"):
                with SummaryWriter(folder) as writer:
                    writer.add_scalar("loss", 0.5, 10)
                    writer.add_scalar("loss", 0.25, 20)
    """
    script.run(source)
    assert script.heard("metrics", "step", "context") == [
        ({"loss": 0.5}, 10, "elsewhere"),
        ({"loss": 0.25}, 20, "elsewhere"),
    ]


@slow
def test_a_repeat_outside_the_search_is_in_the_sweep_too(tmp_path, no_server):
    (tmp_path / "wandb.yaml").write_text("lr: {value: 0.1}")
    source = "import wandb; run = wandb.init(mode='online'); print(bool(run.sweep_id), run.name, run.config.lr)"
    variables = os.environ | no_server | repeat_variables(3) | {"WANDB_SWEEP_PARAM_PATH": "wandb.yaml"}
    printed = subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path, env=variables, text=True)
    assert "True run-again-3 0.1" in printed.splitlines()


@slow
def test_a_users_own_server_is_not_told_of_a_sweep_that_it_does_not_know(script, no_server):
    source = """
        import os, wandb
        wandb.login(prompt=False, verify=False)
        assert os.environ["WANDB_SWEEP_ID"] and "WANDB_ENTITY" not in os.environ
        settings = wandb.setup().settings
        assert (settings.mode, settings.sweep_id) == ("online", None)
    """
    script.run(source, WANDB_MODE="online", **no_server)


@slow
def test_a_rows_phase_is_its_context(script):
    source = """
        import wandb
        with wandb.init() as run:
            run.log({"phase": "train", "loss": 1, "note": "hello"})
            run.log({"training": False}, commit=False)
            run.log({"loss": 2})
            run.log({"loss": 3})
    """
    script.run(source)
    heard = script.heard("context", "metrics")
    assert [(context, row["loss"]) for context, row in heard] == [("phase train", 1), ("validation", 2), ("", 3)]
