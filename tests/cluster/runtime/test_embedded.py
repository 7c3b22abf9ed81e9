"""With no address: Ray starts inside the command."""

import ipaddress
import json
import os
import re
import signal
import socket
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.support import COUNTING, NOISY, is_alive, outcomes, runs_of, wait_for


def listening_addresses(processes):
    found = set()
    for process in processes:
        with suppress(psutil.Error):
            found |= {end.laddr.ip for end in process.net_connections() if end.status == psutil.CONN_LISTEN}
    return {getattr(address, "ipv4_mapped", None) or address for address in map(ipaddress.ip_address, found)}


@pytest.mark.slow
def test_the_starter_project_runs_quietly_and_leaves_nothing_behind(project):
    project.call("tuner", "init", "mine")
    process = project.start("tune-run", "mine/search.yaml", "search.trials=6", "search.concurrency=1", "--no-dashboard")
    family = set()
    while process.poll() is None:
        with suppress(psutil.Error):
            family |= set(psutil.Process(process.pid).children(recursive=True))
        with suppress(Exception):
            process.wait(0.3)
    shown = project.finish(process)
    assert len(family) > 4 and not any(map(is_alive, family))
    assert all("Waiting for a worker" in line for line in shown.stderr.splitlines())  # which a busy machine may say
    assert "\x1b" not in shown.stdout and not re.search(r"(?i)\bray|dashboard", shown.stdout)
    assert "allocate|width      -> model.width" in shown.stdout
    assert shown.stdout.endswith('tuner.load_best("mine/runs/mine")\n')
    assert project.json("best", "mine/runs/mine")["score"] > 0.9
    assert (project.folder / "mine/runs/mine/report.html").exists()


@pytest.mark.slow
@pytest.mark.alone
def test_rays_memory_monitor_ends_only_the_trial_that_took_the_memory(project):
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_used_memory

    used, total = get_used_memory(), get_system_memory()
    if total - used < 9e9:
        pytest.skip("needs 9 GB of free memory")
    runs = runs_of({"fault": "hog memory", "x": 0.1}, {"sleep": 3}, {"x": 0.9})
    project.write(COUNTING, runs=runs, resources={"cpu": 0.5}, search={"concurrency": 2})
    limit = {"RAY_memory_usage_threshold": f"{(used + 3e9) / total:.3f}"}
    project.call("tune-run", "search.yaml", "--no-dashboard", env=limit)
    trials = project.status()["trials"]
    assert [trial["state"] for trial in trials] == ["failed", "completed", "completed"]
    assert trials[0]["reason"].startswith("out of memory")
    assert (project.run / "trials/0000/output.log").read_text().count("starting with x=0.1") == 2


@pytest.mark.slow
def test_a_killed_driver_leaves_no_process_or_lock_and_loses_nothing(project):
    project.write(
        NOISY,
        base={"sleep": 0.1, "loader_workers": 1},
        search={"trials": 2, "concurrency": 1},
        loop={"checkpoint_every": "4 steps"},
    )
    process = project.start("tune-run", "search.yaml", "--no-dashboard")
    project.wait_for_scores(2)
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    psutil.wait_procs(family, 15)
    assert [member.cmdline() for member in family if is_alive(member)] == []
    status = project.status()
    assert status["state"] == "interrupted" and "running" not in [trial["state"] for trial in status["trials"]]
    assert outcomes(project.inline().status()) == outcomes(
        project.inline(("name", "alone"), ("base.sleep", 0)).status()
    )


def test_the_dashboard_shows_the_running_trials_on_loopback(project, browser, tmp_path):
    runs = [{"name": "brief"}, {"name": "lasting", "allocate|sleep": 2}]  # it outlasts the test
    project.write(COUNTING, runs=runs, loop={"length": "200 epochs"}, search={"concurrency": 1}, name="watched")
    project.run = project.run.with_name("watched")
    with ExitStack() as stack:
        for port in (8265, 52365):  # the dashboard's and the agent's
            with suppress(OSError):  # the usual port is taken, if not by this test then by another program
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
        # In a folder of its own, since any other Ray would overwrite the file that gives the address of its gauges.
        process = project.start("tune-run", "search.yaml", env={"RAY_TMPDIR": str(tmp_path)})
        address = next(match[0] for line in process.stdout if (match := re.search(r"http://\S+", line)))
        project.wait_for_scores(202)
    family = psutil.Process(process.pid).children(recursive=True)
    assert all(listener.is_loopback for listener in listening_addresses(family))
    token = project.call("ray", "get-auth-token").stdout.strip()

    page = browser.new_page(viewport={"width": 1400, "height": 1600})
    page.set_default_timeout(120_000)
    page.goto(f"{address}/#/jobs")
    page.get_by_role("dialog").locator("input").fill(token)
    page.keyboard.press("Enter")
    page.get_by_text("watched").first.wait_for()
    page.get_by_role("link", name="01000000").first.click()
    page.get_by_text("Task Table").click()
    page.get_by_role("link", name="Log", exact=True).first.wait_for()

    def task_named(pattern, state):  # the page's table shows ten tasks, in no order
        listing = urllib.request.Request(f"{address}/api/v0/tasks", headers={"Authorization": f"Bearer {token}"})
        tasks = json.load(urllib.request.urlopen(listing))["data"]["result"]["result"]
        return next((task for task in tasks if re.match(pattern, task["name"]) and task["state"] == state), None)

    wait_for(lambda: task_named(r"trial 1 \(lasting\): score [\d.]+, sleep=2", "RUNNING"))
    wait_for(lambda: task_named(r"trial 0 \(brief\) completed: score 2.5, sleep=0", "FINISHED"))
    page.goto(f"{address}/#/actors/{wait_for(lambda: task_named('Leaderboard', 'RUNNING'))['actor_id']}")

    def shows_the_leaderboard():
        page.reload()  # the page asks for the log only once
        page.get_by_text(":actor_name:Leaderboard").wait_for()
        return re.search(r"0\sbrief\s+[\d.]+\s+(running|completed)", page.inner_text("body"))

    wait_for(shows_the_leaderboard)
    page.close()

    session = next(
        Path(argument.partition("=")[2])
        for member in family
        if is_alive(member)
        for argument in member.cmdline()
        if argument.startswith("--session_dir=")
    )
    assert any("[trial 1] starting with x=0.5" in log.read_text() for log in session.glob("logs/worker-*.out"))
    target = re.search(
        r"127\.0\.0\.1:\d+",
        wait_for(lambda: next(session.parent.glob("prom_metrics_service_discovery.json"), None)).read_text(),
    )[0]
    request = urllib.request.Request(f"http://{target}/metrics", headers={"Authorization": f"Bearer {token}"})

    def gauges():
        text = urllib.request.urlopen(request).read().decode()
        return re.search(r'ray_tuner_trials\{.*search="watched".*state="completed".*\} 1', text) and text

    exported = wait_for(gauges, 40)
    assert all(f"ray_tuner_{name}{{" in exported for name in ("best_score", "examples_per_second", "busy_slots_share"))

    os.killpg(process.pid, signal.SIGINT)  # as a terminal sends it
    assert "tune-run search.yaml" in project.finish(process, 130).stderr
    assert project.status()["trials"][1]["state"] == "paused"
