"""Fails by name when the installed Ray no longer has what tuner/cluster/runtime/compat.py relies on."""

import inspect
import re
from pathlib import Path

import pytest
import ray

from tests.support import ROOT
from tuner.cluster.runtime import compat
from tuner.errors import SearchFailed

PRIVATE_NAMES = [value for value in vars(compat).values() if isinstance(value, compat.PrivateName)]
RAY = Path(ray.__file__).parent


@pytest.mark.parametrize("name", PRIVATE_NAMES, ids=str)
def test_each_private_name_exists(name):
    assert name.find() is not None, f"{name} is gone: adapt its use in tuner/cluster/runtime/compat.py"


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        (compat.ENTRYPOINT_NAME, []),
        (compat.ACTOR_TASK_FAILED, ["self", "tracked_actor_task", "exception"]),
        (compat.KILL_PROCESSES, ["self", "check_alive", "allow_graceful", "wait"]),
        (compat.COUNT_CPUS, ["override_docker_cpu_warning", "truncate"]),
        (compat.TAG_CALLBACKS, ["callbacks"]),
        (compat.CLUSTER_STATE, ["gcs_client"]),
    ],
    ids=str,
)
def test_each_private_function_takes_what_it_is_given(name, parameters):
    assert list(inspect.signature(name.find()).parameters) == parameters


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("_private/worker.py", "print_to_stdstream("),
        ("_private/worker.py", "ray._private.utils.get_entrypoint_name()"),
        ("_private/worker.py", "worker.gcs_client = "),
        ("tune/tune.py", "air_usage.tag_callbacks(callbacks)"),
        ("tune/execution/class_cache.py", "env_vars = DEFAULT_ENV_VARS.copy()"),
        ("dashboard/modules/usage_stats/usage_stats_head.py", f"~/{compat.BOOTSTRAP_FILE}"),
        ("_private/worker.py", "if ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV:"),
        ("_private/worker.py", f'kwargs.pop("{compat.MEMORY_OPTION}"'),
        ("_private/services.py", f'f"{compat.HEAD_ADDRESS_FLAG}'),
        ("_private/runtime_env/pip.py", "self._pip_env.update(self._runtime_env.env_vars())"),
        *(("_private/worker.py", f'kwargs.pop("{option}"') for option in compat.BIND_TO_LOOPBACK),
        *(("core/src/ray/raylet/raylet", variable) for variable in compat.NO_SPARE_WORKERS),
    ],
)
def test_ray_still_reads_what_is_set_for_it(file, text):
    is_read = text.encode() in (RAY / file).read_bytes()
    assert is_read, f"Ray's {file} no longer has {text}: adapt tuner/cluster/runtime/compat.py"


def test_a_missing_name_is_left_alone_or_named_in_an_error():
    gone = compat.PrivateName("ray._private.worker", "Worker.no_such_method")
    with gone.patched(lambda original: print):
        assert gone.find() is None
    with pytest.raises(SearchFailed, match=r"has no ray\._private\.worker\.Worker\.no_such_method.*pip install"):
        gone.require()


def test_a_patch_lasts_for_its_block():
    original = compat.ENTRYPOINT_NAME.find()
    with compat.job_titled("digits"):
        assert ray._private.utils.get_entrypoint_name() == "digits"
    assert compat.ENTRYPOINT_NAME.find() is original


def test_no_other_source_reaches_into_ray():
    private = re.compile(r"\bray(\.\w+)*\._[a-z]|ray\.autoscaler|unittest")
    sources = [file for file in (ROOT / "tuner").rglob("*.py") if file != Path(compat.__file__)]
    assert [file.name for file in sources if private.search(file.read_text())] == []
