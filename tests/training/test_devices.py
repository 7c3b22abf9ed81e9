"""What a trial on a GPU needs, as far as a CPU can show it."""

import os
import subprocess
import sys

import pytest
import torch

import tuner
from tests.support import ROOT, runs_of
from tests.training.tasks import Regression
from tuner.errors import InputError
from tuner.runners.task.isolation import isolated
from tuner.spec.settings.blocks import Loop
from tuner.training.data.batches import without_overlap

LOOP = Loop.model_validate({"length": "1 step"})


@pytest.mark.slow
@pytest.mark.parametrize("device", ["standin:0", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_on_a_second_device(device, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}", "tests/training/on_device.py"]
    if device == "standin:0":  # a real card runs these in the suite's own process
        command.append("tests/training/test_resident.py")
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"TEST_DEVICE": device}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_a_gpu_that_is_missing_is_refused_and_one_that_torch_cannot_use_stops_the_search(project, capsys, monkeypatch):
    with pytest.raises(Exception, match=r"(?i)cuda|driver") as torchs:
        torch.ones(1, device="cuda")
    project.write(runs=[{}], resources={"gpu": 0.5})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(InputError, match=r"search.yaml:\d+: resources.gpu: .* 0.5 GPU, .* Write `auto`") as refusal:
        project.inline()
    assert not project.run.exists()

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(tuner.SearchFailed, match=r"has a GPU, but torch .* cannot use it") as failure:
        project.inline()
    assert all(str(torchs.value)[:25] in str(ours.value) for ours in (refusal, failure))

    (trial,) = project.inline(("resources.gpu", "auto")).status()["trials"]
    assert (trial["state"], trial["device"]) == ("completed", "cpu")
    assert "trains on cpu" in "".join(capsys.readouterr())


def test_a_poisoned_device_costs_only_its_worker_and_compiler_settings_hold(project, cluster):
    project.write(
        task="on_standin.py:OnStandIn",
        runs=runs_of(*({"fault": fault, "x": x} for x, fault in enumerate(["training", "final", None, None]))),
        search={"concurrency": 1},
        loop={"length": "2 steps"},
        environment={"variables": {"TUNER_DEVICE": "standin"}},
    )
    shown = project.tune(cluster)
    trials = project.status()["trials"]
    assert [trial["state"] for trial in trials] == ["failed", "completed", "completed", "completed"]
    assert {trial["device"] for trial in trials} == {"standin:0"}
    assert "trains on standin:0" in shown.stdout + shown.stderr
    processes, limits = zip(*project.notes("workers"), strict=True)
    assert [processes.index(process) for process in processes] == [0, 1, 2, 2]
    assert set(limits) == {77}


def test_terms_that_share_memory_with_later_ones_keep_their_values(train):
    class Reused(Regression):
        """Returns the same tensor each time, as a CUDA graph does."""

        output = torch.zeros(())

        def loss(self, batch):
            self.output.fill_(len(batch[0]))
            self.trial.log("logged", self.output)
            return {"loss": super().loss(batch), "size": self.output}

    done = train(Reused, length="1 epoch", accumulate=2)  # batches of 8, 8, 8, 8, 8 and 3
    (logged,) = done.of("log")
    assert logged["metrics"]["size"] == pytest.approx((8 + 8 + (8 * 8 + 3 * 3) / 11) / 3)
    assert logged["metrics"]["logged"] == pytest.approx(43 / 6)
    assert done.of("evaluation")[0]["metrics"]["size"] == pytest.approx((4 * 10 * 10 + 3 * 3) / 43)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
@pytest.mark.parametrize("owner", ["backends", "backends.cudnn", "backends.cuda.matmul", "backends.mkldnn.conv"])
def test_one_trials_fp32_precision_never_reaches_the_next(owner):
    def precisions():
        backends = torch.backends
        owners = [backends, backends.cudnn, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.conv]
        return [backend.fp32_precision for backend in owners]

    with isolated(LOOP):
        before = precisions()
        exec(f"torch.{owner}.fp32_precision = 'tf32'")
        assert precisions() != before
    with isolated(LOOP):
        assert precisions() == before


def test_only_an_expanded_tensor_is_copied_for_pinning():
    plain = torch.ones(2, 3).t()
    batch = without_overlap({"plain": plain, "expanded": [torch.arange(2.0).expand(3, 2)]})
    assert batch["plain"] is plain
    assert (batch["expanded"][0].stride(), batch["expanded"][0].tolist()) == ((2, 1), [[0, 1]] * 3)
