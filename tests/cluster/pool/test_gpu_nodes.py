"""Asking for GPUs, on a real Ray node with a pretend one."""

import json
import socket
from types import SimpleNamespace

import psutil
import pytest

from tests.support import ray_cluster, runs_of
from tuner.cluster.runtime.network import interface_with
from tuner.engine.provenance import import_checked
from tuner.errors import InputError
from tuner.spec.search_file import load_search

NEEDS_GPU = {"task": "needs_gpu.py:train", "base": {"needs": 0}, "search": {"concurrency": 2}}


@pytest.fixture(scope="module")
def gpu_cluster():
    with ray_cluster(num_cpus=2, num_gpus=1) as cluster:
        yield cluster


@pytest.mark.slow
def test_a_task_that_only_imports_on_a_gpu_runs_and_is_blamed_only_with_a_whole_card(project, gpu_cluster):
    needs = (0.8, 0.1, 1.5, 0.2)
    project.write(**NEEDS_GPU, runs=runs_of(*({"needs": need} for need in needs)), resources={"gpu": 0.5})
    project.tune(gpu_cluster, env={"CUDA_VISIBLE_DEVICES": ""})
    shares = {need: [note["share"] for note in project.notes("shares") if note["needs"] == need] for need in needs}
    assert shares == {0.8: [0.5, 1], 0.1: [0.5], 1.5: [0.5, 1], 0.2: [0.5]}
    trials = project.status()["trials"]
    assert [trial["state"] for trial in trials] == ["completed", "completed", "failed", "completed"]
    assert trials[2]["reason"].startswith("out of memory")


@pytest.mark.slow
def test_the_doctor_names_a_node_whose_gpu_torch_cannot_use_or_that_lacks_the_storage(project, gpu_cluster):
    # /proc/self/cwd is another folder in every process, as a path that is not shared is on every node.
    options = ["--address", gpu_cluster.address, "--storage", "/proc/self/cwd/runs", "--json"]
    (node,) = json.loads(project.call("tuner", "doctor", *options, code=1).stdout)["nodes"]
    errors = {finding["topic"]: finding["text"] for finding in node["findings"] if finding["level"] == "error"}
    assert node["node"].startswith(socket.gethostname())
    assert "missing on this node" in errors.pop("storage")
    has_real_gpu = any("ran a kernel" in finding["text"] for finding in node["findings"])
    assert has_real_gpu or list(errors) == ["gpu"]
    assert not list(project.folder.glob(".tuner-doctor*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "gpu", "has_other_nodes"),
    [("raise OSError('libcuda.so.1')", 1, False), ("raise OSError('libcuda.so.1')", 0, True), ("import tpyo", 1, True)],
)
def test_an_import_error_that_no_workers_gpu_could_fix_is_still_refused(project, source, gpu, has_other_nodes):
    (project.folder / "broken.py").write_text(f"{source}\ndef train(config): pass\n")
    project.write(task="broken.py:train", runs=[{}], resources={"gpu": gpu})
    check = import_checked(load_search(project.file), has_other_nodes=has_other_nodes)
    with pytest.raises(InputError, match="cannot be imported"), check:
        pass


def test_ranks_that_would_share_a_card_are_refused_and_idle_cards_are_named(project):
    with pytest.raises(InputError, match=r"search.yaml:\d+: resources.gpu: .*NCCL"):
        load_search(project.write(runs=[{}], resources={"gpu": 0.5, "workers": 2}).file)
    warnings = []
    load_search(project.write(runs=[{}], resources={"gpu": 4}).file, warn=warnings.append)
    load_search(project.write(runs=[{}], resources={"gpu": 1, "workers": 4}).file, warn=warnings.append)
    load_search(project.write(**NEEDS_GPU, runs=[{}], resources={"gpu": 4}).file, warn=warnings.append)
    (warning,) = warnings
    assert "the other 3 stay idle" in warning and "`workers: 4`" in warning


@pytest.mark.parametrize(
    ("address", "interface"),
    [("10.1.0.7", "ib0"), ("fd00::7", "eth0"), ("127.0.0.1", "lo"), ("127.0.1.1", "lo"), ("10.9.9.9", None)],
)
def test_gloos_interface_is_the_one_with_the_nodes_address(monkeypatch, address, interface):
    table = {
        "lo": [(socket.AF_INET, "127.0.0.1")],
        "eth0": [
            (psutil.AF_LINK, "02:42:ac:11:00:02"),
            (socket.AF_INET6, "fe80::1%eth0"),
            (socket.AF_INET6, "fd00::7"),
        ],
        "ib0": [(socket.AF_INET, "10.1.0.7")],
    }
    entries = {name: [SimpleNamespace(family=kind, address=own) for kind, own in rows] for name, rows in table.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    assert interface_with(address) == interface
