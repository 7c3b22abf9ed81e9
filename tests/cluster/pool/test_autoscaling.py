import json

import psutil
import pytest

from tests.support import COUNTING, free_port, is_alive, wait_for

HEAD_ID, HEAD_TYPE = "f" * 51 + "00000", "ray.head.default"  # what Ray's local pretend provider calls its head
# That provider's file of defaults is not in Ray's wheel, so the autoscaler is pointed at the config itself.
SITE = """
import sys
if any(word.endswith("monitor.py") for word in sys.orig_argv):
    from ray.autoscaler._private import providers
    providers._DEFAULT_CONFIGS["fake_multinode"] = lambda: {config!r}
"""


@pytest.mark.slow
def test_on_an_autoscaling_cluster_a_request_waits_for_a_node_and_says_so(project, tmp_path):
    port = free_port()
    sizes = {HEAD_TYPE: {"CPU": 0}, "large": {"CPU": 3, "GPU": 1, "object_store_memory": 10**8}}
    switches = ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple")
    stages = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    config = {
        "cluster_name": "pretend",
        "provider": {
            "type": "fake_multinode",
            "head_node_id": HEAD_ID,
            "gcs_address": f"127.0.0.1:{port}",
            **dict.fromkeys(switches, True),
        },
        "head_node_type": HEAD_TYPE,
        "available_node_types": {
            name: {"resources": size, "node_config": {}, "max_workers": int(name != HEAD_TYPE)}
            for name, size in sizes.items()
        },
        "max_workers": 1,
        "upscaling_speed": 1.0,
        "idle_timeout_minutes": 5,
        **{key: {} for key in ("auth", "docker", "file_mounts")},
        **{key: [] for key in ("cluster_synced_files", *(f"{stage}_commands" for stage in stages))},
    }
    file = tmp_path / "cluster.yaml"
    file.write_text(json.dumps(config))
    (tmp_path / "sitecustomize.py").write_text(SITE.format(config=str(file)))
    environment = {"RAY_AUTH_TOKEN": "5" * 64, "RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    own = {
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
        "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
        "RAY_enable_autoscaler_v2": "1",
    }
    options = [
        "--head",
        "--block",
        f"--port={port}",
        "--num-cpus=0",
        "--include-dashboard=false",
        "--object-store-memory=100000000",
    ]
    head = project.start(
        "ray",
        "start",
        *options,
        f"--autoscaling-config={file}",
        env=environment | own | {"PYTHONUNBUFFERED": "1", "PYTHONPATH": str(tmp_path)},
    )
    try:
        assert any("block forever" in line for line in head.stdout), head.stderr.read()
        project.write(COUNTING, runs=[{}], resources={"cpu": 3, "gpu": 1})
        shown = project.call("tune-run", "search.yaml", "--address", f"127.0.0.1:{port}", env=environment)
        assert "Waiting for the autoscaler to add a node: a trial asks for 3 CPU and 1 GPU" in shown.stderr
        assert project.status()["state"] == "completed"
    finally:
        family = [psutil.Process(head.pid), *psutil.Process(head.pid).children(recursive=True)]
        for process in filter(is_alive, family):
            process.kill()
        wait_for(lambda: not any(map(is_alive, family)))
