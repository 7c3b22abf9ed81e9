"""Reaching a cluster by its address, and the Jobs API. All jobs are here, since a dashboard is slow to start."""

import json
import re
import shutil
from pathlib import Path

import pytest
from ray.job_submission import JobSubmissionClient

import tuner
from tests.runners.command.test_searches import files_of
from tests.secrets.test_guarantee import MARK, OVERRIDE, VARIABLES, is_marked, marked_files, plant, shown, states
from tests.secrets.test_storage_and_jobs import with_secret
from tests.support import COUNTING, NOISY, free_port, runs_of, wait_for
from tuner.record.run import Run
from tuner.storage.uris import joined


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_an_unreachable_address_or_a_wrong_token(project, job_cluster, scheme):
    project.write(COUNTING, runs=[{}])
    nowhere = f"{scheme}127.0.0.1:{free_port()}"
    assert "cannot reach" in project.call("tune-run", "search.yaml", "--address", nowhere, code=2).stderr
    address = scheme + (job_cluster.webui_url if scheme else job_cluster.address)
    error = project.call(
        "tune-run", "search.yaml", code=2, env={"RAY_ADDRESS": address, "RAY_AUTH_TOKEN": "0" * 64}
    ).stderr
    assert "refused the token" in error and len(error.splitlines()) == 1


def test_a_submitted_job_needs_nothing_of_the_submitters_folder(project, job_cluster, tmp_path):
    library = tmp_path / "library"
    library.mkdir()
    (library / "__init__.py").write_text("BONUS = 10")
    (project.folder / "shipped.py").write_text(
        "import os\nimport library\n"
        "def train(config):\n"
        "    return {'score': config['x'] + library.BONUS + len(os.environ['TOKEN'])}\n"
    )
    environment = {"packages": ["../library"], "variables": {"TOKEN": "hunter2-secret"}}
    runs = runs_of({"x": 1}, {"x": 2})
    project.write(COUNTING, task="shipped.py:train", runs=runs, environment=environment, search={"concurrency": 1})
    process = project.start(
        "tune-run", "search.yaml", "--address", f"http://{job_cluster.webui_url}", "--storage", tmp_path / "shared"
    )
    assert "Submitted the job project-" in (process.stdout.readline() or process.stderr.read())
    shutil.rmtree(project.folder)
    shutil.rmtree(library)
    assert re.search(r"trial +score +state +trained +values\n1 +26 +completed", project.finish(process).stdout)
    run = tuner.open_run(tmp_path / "shared" / "project")
    assert run.best()["score"] == 26
    assert "torch" in run.state.drivers[0].packages
    unpacked = tmp_path / "shared" / "unpacked"
    shutil.unpack_archive(next((tmp_path / "shared").rglob("*.zip")), unpacked)
    assert not any(b"hunter2" in file.read_bytes() for file in (tmp_path / "shared").rglob("*") if file.is_file())


def test_a_detached_job_saves_when_it_is_stopped_and_a_job_passes_on_its_exit_code(project, job_cluster):
    project.write(NOISY, base={"sleep": 0.2}, search={"trials": 1}, loop={"length": "50 epochs"})
    address = f"http://{job_cluster.webui_url}"
    job = re.search(
        r"ray job stop (\S+)", project.call("tune-run", "search.yaml", "--address", address, "--detach").stdout
    )[1]
    project.wait_for_scores(1)
    project.call("ray", "job", "stop", job, "--address", address)
    wait_for(lambda: project.status()["state"] == "interrupted")
    assert list(project.run.glob("trials/0000/checkpoint-*/state.pt"))
    assert (
        "was 0.2, is now 0"
        in project.call("tune-run", "search.yaml", "base.sleep=0", "--address", address, code=2).stdout
    )


def test_a_job_that_the_cluster_does_not_take_is_one_line(project, job_cluster, monkeypatch):
    def refuse(*arguments, **options):  # what Ray raises once it has waited in vain for a job agent
        raise RuntimeError("Request failed with status code 500: Traceback:\n  File 'x'\nNo available agent.\n.")

    monkeypatch.setattr(JobSubmissionClient, "submit_job", refuse)
    with pytest.raises(tuner.SearchFailed, match=r"^The cluster .* did not take the job: No available agent\. Check"):
        tuner.run(project.write(runs=[{}]).file, address=f"http://{job_cluster.webui_url}")


def test_a_sweep_runs_as_a_job_without_the_submitters_folder(project, job_cluster, tmp_path):
    script = project.folder / "train.sh"
    script.write_text('#!/bin/sh\nexec python reporting.py "$@"\n')
    script.chmod(0o755)
    sweep = {"method": "grid", "metric": {"name": "val_loss"}, "parameters": {"x": {"values": [2, 1]}}}
    project.file.write_text(json.dumps(sweep | {"command": ["./train.sh", "${args_json}", "${trial_dir}"]}))
    project.run = tmp_path / "common" / "project"
    address = f"http://{job_cluster.webui_url}"
    job = project.start(
        "tune-run", "search.yaml", "search.concurrency=1", "--address", address, "--storage", "../common"
    )
    assert "Submitted the job" in job.stdout.readline()
    shutil.rmtree(project.folder)
    project.finish(job)
    assert tuner.open_run(project.run).best()["score"] == 1 + 1 / 9
    assert (
        tuner.open_run(project.run).state.drivers[0].overrides["search.concurrency"] == 1
    )  # for the command that widens it
    assert (files_of(project, 1) / "state").read_text() == "9"


def test_a_job_gets_its_variables_as_written_and_stores_no_secret(project, job_cluster, s3):
    value = "$HOME/${HOME}/${UNSET}/$$"
    (project.folder / "large.bin").write_bytes(bytes(11_000_000))
    (project.folder / "reading.py").write_text(
        "import os\n"
        "def train(config):\n"
        "    if config['fault']:\n"
        "        raise ValueError('\\x1b[2J')\n"
        f"    return {{'score': float(os.environ['WRITTEN'] == os.environ['PASSED'] == {value!r})}}\n"
    )
    variables = {"WRITTEN": value, "PASSED": None, "TOKEN": "hunter$"}
    project.write(
        COUNTING,
        task="reading.py:train",
        runs=runs_of({"x": 1}, {"fault": "escape"}),
        search={"concurrency": 1},
        storage=with_secret(s3, "hunter/x@y"),
        environment={"variables": variables},
        **{"x-shared": variables},
    )
    address = f"http://{job_cluster.webui_url}"
    submitted = project.call("tune-run", "search.yaml", "--address", address, env={"PASSED": value})
    assert re.search(r"warning: Too large .*: large\.bin", submitted.stderr)
    assert "\x1b" not in submitted.stdout
    run = tuner.open_run(joined(s3, "project"))
    assert run.best()["score"] == 1

    job = JobSubmissionClient(address).get_job_info(re.search(r"Submitted the job (\S+)\.", submitted.stdout)[1])
    assert "hunter" not in submitted.stdout + submitted.stderr + str(job)
    session = job_cluster.head_node.get_session_dir_path()
    (search_file,) = [file for file in Path(session).rglob(".submitted.yaml") if "reading.py" in file.read_text()]
    files = [*search_file.parent.rglob("*"), *Path(session, "logs").rglob("*")]
    assert [file for file in files if file.is_file() and re.search(rb"hunter[/$%]", file.read_bytes())] == []
    assert [path for path in run.store.sizes("") if b"hunter" in run.store.read(path)] == []


def test_no_secret_leaves_a_job(project, job_cluster, s3):
    plant(project, "function", storage=s3.replace("s3://", "s3://KEYID:MARKED/storage@"))
    address = f"http://{job_cluster.webui_url}"
    output = shown(project.call("tune-run", "search.yaml", OVERRIDE, "--address", address, env=VARIABLES))
    run = Run(joined(s3, "project"))
    assert states(joined(s3, "project")) == ["completed", "failed"]
    stored = {path: run.store.read(path) for path in run.store.sizes("")}
    assert any(b"<secret:base.hf_token>" in content for path, content in stored.items() if path.endswith(".log"))
    assert [path for path, content in stored.items() if is_marked(content)] == []

    job = JobSubmissionClient(address).get_job_info(re.search(r"Submitted the job (\S+)\.", output)[1])
    assert MARK not in output + str(job)
    session = Path(job_cluster.head_node.get_session_dir_path())
    assert marked_files(session / "logs") + marked_files(session / "runtime_resources") == []
