"""The files in docker/, checked without a Docker engine."""

import json
import os
import re
import shlex
import shutil
import subprocess
import urllib.request
from contextlib import suppress

import jsonschema
import kubernetes_validate
import psutil
import pytest
import yaml

from tests.support import ROOT, free_port, wait_for

DOCKER = ROOT / "docker"
# `ray start` refuses to join a cluster under the setting that keeps this suite on loopback.
RAY_ON_LOOPBACK = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: "127.0.0.1"
main()
"""
RAY_JOB = yaml.safe_load((DOCKER / "rayjob.yaml").read_text())


def only(required, **properties):
    return {"type": "object", "properties": properties, "required": required.split(), "additionalProperties": False}


TEXT, WHOLE, SWITCH = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
GROUP = {"rayStartParams": {"additionalProperties": TEXT}, "template": {"type": "object"}}
# The part of KubeRay's API that the file uses. The pods are checked against Kubernetes' own schema.
RAY_JOB_SPEC = only(
    "entrypoint rayClusterSpec",
    entrypoint=TEXT,
    runtimeEnvYAML=TEXT,
    shutdownAfterJobFinishes=SWITCH,
    backoffLimit=WHOLE,
    rayClusterSpec=only(
        "headGroupSpec authOptions",
        rayVersion=TEXT,
        authOptions=only("mode", mode={"const": "token"}),
        enableInTreeAutoscaling=SWITCH,
        headGroupSpec=only("template", **GROUP),
        workerGroupSpecs={
            "items": only(
                "groupName template", groupName=TEXT, replicas=WHOLE, minReplicas=WHOLE, maxReplicas=WHOLE, **GROUP
            )
        },
    ),
)


@pytest.fixture(scope="module")
def services():
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if not shutil.which(program[0]) or subprocess.run([*program, "version"], capture_output=True).returncode:
        pytest.skip("needs Docker Compose")
    command = [
        *program,
        "-f",
        "compose.yaml",
        "-f",
        "compose.gpu.yaml",
        "--profile",
        "monitoring",
        "config",
        "--format",
        "json",
    ]
    assert subprocess.run(command, cwd=DOCKER, capture_output=True).returncode, "it must not start without a token"
    return json.loads(subprocess.check_output(command, cwd=DOCKER, env=os.environ | {"RAY_AUTH_TOKEN": "x"}))[
        "services"
    ]


def test_the_dockerfile():
    subprocess.run(["hadolint", DOCKER / "Dockerfile"], check=True)
    assert re.findall(r"(?m)^USER (.*)", (DOCKER / "Dockerfile").read_text()) == ["1000"]


@pytest.mark.parametrize(("build", "index"), [("cpu", "cpu"), ("cu126", "cu126"), ("cuda", "")])
def test_each_build_takes_torch_from_its_own_index(build, index):
    dockerfile = (DOCKER / "Dockerfile").read_text()
    install = re.search(r"(?ms)^RUN (if .*? torch)$", dockerfile)[1]
    script = f'pip() {{ echo "$PIP_INDEX_URL"; }}; {install}'
    used = subprocess.check_output(["/bin/sh", "-c", script], env={"TORCH": build}, text=True)
    assert used.strip().removeprefix("https://download.pytorch.org/whl/") == index
    assert re.search(r"(?m)^ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64\b", dockerfile)


def test_the_gpu_recipe_has_one_worker_with_every_core(services):
    assert services["worker"]["deploy"]["replicas"] == 1
    assert not any(word.startswith("--num-") for word in services["worker"]["command"])


def test_the_ray_job():
    jsonschema.validate(RAY_JOB["spec"], RAY_JOB_SPEC)
    cluster = RAY_JOB["spec"]["rayClusterSpec"]
    assert f"ray=={cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "node"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.32", strict=True)


def test_compose_publishes_on_loopback_alone(services):
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", ())] == ["127.0.0.1"] * 2
    assert all(
        os.path.exists(volume["source"]) for name in ("prometheus", "grafana") for volume in services[name]["volumes"]
    )


@pytest.mark.slow
def test_their_commands_make_a_cluster_that_runs_the_job(services, project, tmp_path):
    ports = {usual: str(free_port()) for usual in ("6379", "8265", "8080")}
    here = {
        **ports,
        "0.0.0.0": "127.0.0.1",
        "head:": "127.0.0.1:",
        "/runs": str(tmp_path / "runs"),
        "/home/tuner": str(ROOT),
    }

    def local(words):
        return [re.sub("|".join(map(re.escape, here)), lambda match: here[match[0]], word) for word in words]

    address, token = f"http://127.0.0.1:{ports['8265']}", "7" * 64

    def living_nodes():
        request = urllib.request.Request(f"{address}/api/v0/nodes", headers={"Authorization": f"Bearer {token}"})
        with suppress(OSError), urllib.request.urlopen(request) as answer:
            return [node["state"] for node in json.load(answer)["data"]["result"]["result"]].count("ALIVE")
        return 0

    quiet = {
        "env": services["head"]["environment"] | {"RAY_AUTH_TOKEN": token},
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
    }
    own_port = "--dashboard-agent-listen-port=0"  # in containers, each node has the usual one to itself
    nodes = [project.start(*local(services["head"]["command"]), own_port, **quiet)]
    try:
        # Each of Ray's commands takes a second to import, so the waiting is done over HTTP.
        wait_for(lambda: living_nodes() == 1)
        project.call(*local(services["head"]["healthcheck"]["test"][1:]), **quiet)
        program, *arguments = local(services["worker"]["command"])
        assert program == "ray"
        nodes.append(project.start("python", "-c", RAY_ON_LOOPBACK, *arguments, "--num-cpus=1", own_port, **quiet))
        wait_for(lambda: living_nodes() == 2)
        job = [
            *local(shlex.split(RAY_JOB["spec"]["entrypoint"])),
            "search={trials: 1, verify: false}",
            "loop.length=1 epoch",
        ]
        shown = project.call("ray", "job", "submit", "--address", address, "--", *job, env=quiet["env"])
        assert "Best: trial" in shown.stdout
    finally:
        roots = [psutil.Process(node.pid) for node in nodes if node.poll() is None]
        for process in [*roots, *(child for root in roots for child in root.children(recursive=True))]:
            with suppress(psutil.Error):
                process.kill()
