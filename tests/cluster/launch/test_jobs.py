"""Reaching a cluster by its address, and the Jobs API."""

import re
import shutil

import pytest

import tuner
from tests.support import COUNTING, NOISY, free_port, runs_of, wait_for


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
    from ray.job_submission import JobSubmissionClient

    def refuse(*arguments, **options):  # what Ray raises once it has waited in vain for a job agent
        raise RuntimeError("Request failed with status code 500: Traceback:\n  File 'x'\nNo available agent.\n.")

    monkeypatch.setattr(JobSubmissionClient, "submit_job", refuse)
    with pytest.raises(tuner.SearchFailed, match=r"^The cluster .* did not take the job: No available agent\. Check"):
        tuner.run(project.write(runs=[{}]).file, address=f"http://{job_cluster.webui_url}")
