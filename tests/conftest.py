import fcntl
import gc
import os
import shutil
import sys
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")

EVERY_PROCESS = Path(__file__).parent / "every_process"


def pytest_configure(config):
    """Keeps every process that the suite starts on loopback, and away from the user's own keys and clusters."""
    home = Path(tempfile.mkdtemp(prefix="tuner-tests-"))
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    # Without this file, a Ray head asks cloud metadata services where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    for name in list(os.environ):
        if name.startswith(("RAY_", "COMET_", "AWS_")) or name.lower() in ("http_proxy", "https_proxy"):
            del os.environ[name]
    for name in ("COLUMNS", "LINES"):  # readline exports them to the processes that run tests side by side
        os.environ.pop(name, None)
    os.environ.update(
        HOME=str(home),
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        PYTHONPATH=os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(EVERY_PROCESS)])),
        MPLCONFIGDIR=str(home),
        OMP_NUM_THREADS="1",
        RAY_TMPDIR=str(home),  # or `ray start` would leave its address behind as the user's current cluster
        RAY_worker_niceness="0",  # or workers would starve beside the tests that run at the same time
        RAY_enable_worker_prestart="0",  # a search cannot use the workers that a node starts in advance
        RAY_prestart_worker_first_driver="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        COMET_URL_OVERRIDE="http://127.0.0.1:9/clientlib/",
        COMET_AUTO_LOG_ENV_DETAILS="0",
        COMET_ERROR_TRACKING_ENABLE="0",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_DEFAULT_REGION="us-east-1",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off the libraries that the tests import, since a search collects after each trial."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(100_000)  # the usual 700 spends a tenth of the tests' time on collections
        gc.enable()


@pytest.fixture(autouse=True)
def frozen_imports():
    """Does the same for the libraries that a test imports late, such as Lightning."""
    before = len(sys.modules)
    yield
    if len(sys.modules) > before + 100:
        gc.collect()
        gc.freeze()


def pytest_collection_modifyitems(items):
    for item in items:
        if {"cluster", "job_cluster", "browser", "s3"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)

    # A test that runs alone comes first, when it has nothing to wait for. Quick files come last, to even out the end.
    def files_with(marker):
        return {item.path for item in items if item.get_closest_marker(marker)}

    alone, slow = files_with("alone"), files_with("slow")
    items.sort(key=lambda item: (item.path not in alone, item.path not in slow, not item.get_closest_marker("alone")))


@contextmanager
def locked(path, mode):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not do, since a forked child may have the file open
        os.close(descriptor)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Lets no other test run beside one that is marked `alone`."""
    mode = fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH
    with ExitStack() as held:
        with locked(Path(__file__).parent, fcntl.LOCK_EX):  # so that later tests queue behind one that waits
            held.enter_context(locked(__file__, mode))
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture
def project(tmp_path):
    from tests.support import Project

    made = Project(tmp_path / "project")
    yield made
    made.end_processes()


@pytest.fixture(scope="session")
def shared_cluster():
    """One Ray head for all tests that only need somewhere to run."""
    from tests.support import ray_cluster

    with ray_cluster(num_cpus=4) as started:
        yield started


@pytest.fixture(scope="module")
def cluster_with_dashboard():
    """A dashboard takes a tenth of a core even when it is idle, so it runs only for the file that submits jobs."""
    from tests.support import free_port, ray_cluster

    dashboard = {"include_dashboard": True, "dashboard_port": 0, "dashboard_agent_listen_port": free_port()}
    with ray_cluster(num_cpus=4, **dashboard) as started:
        yield started


def as_current(cluster):
    # A job finds its cluster through this file, which each other cluster overwrites as it starts.
    Path(os.environ["RAY_TMPDIR"], "ray", "ray_current_cluster").write_text(cluster.address)
    return cluster


@pytest.fixture
def cluster(shared_cluster):
    return as_current(shared_cluster)


@pytest.fixture
def job_cluster(cluster_with_dashboard):
    return as_current(cluster_with_dashboard)


@pytest.fixture(scope="session")
def s3_endpoint():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def s3(s3_endpoint):
    """The URI of a folder in a new bucket of a local S3."""
    import boto3

    bucket = uuid.uuid4().hex
    boto3.client("s3", endpoint_url=f"http://{s3_endpoint}").create_bucket(Bucket=bucket)
    return f"s3://{bucket}/runs?endpoint_override={s3_endpoint}&scheme=http&region=us-east-1"


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    from tests.support import lacks

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        lacks("Chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
    quiet.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program, args=quiet)
        yield launched
        launched.close()
