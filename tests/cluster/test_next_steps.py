from tests.search.simulated import QUICK
from tests.support import runs_of


def test_a_search_on_ray_is_steered_from_another_process_and_then_confirmed(project, cluster):
    endless = {"x": 0.0, "rounds": 10**6, "sleep": 0.05}
    search = {"method": "queue", "concurrency": 2, "confirm": {"top": 1, "seeds": 2}}
    runs = [*runs_of(endless), {"name": "baseline", "allocate|x": 0.1}]
    tuning = project.write(QUICK, runs=runs, search=search, objective={"use": "last"}).start_on(cluster)
    project.wait_for_scores(1)
    project.call("tuner", "add", project.run, "x=1e6", "name=hunch")
    project.call("tuner", "stop", project.run, 0)
    project.finish(tuning)

    status = project.status()
    assert [trial["state"] for trial in status["trials"]] == ["pruned", "completed", "completed"]
    assert [retraining["state"] for retraining in status["retrainings"]] == ["completed"] * 4
    best = project.json("best", project.run)
    assert (best["name"], round(best["confirmed"]["gain"]["mean"], 3)) == ("hunch", 1e6 - 0.1)


def test_a_finished_run_is_confirmed_on_new_workers(project, cluster):
    project.write(QUICK, runs=runs_of({"x": 0.1}, {"x": 0.6}), search={"method": "queue"}).inline()
    project.tune(cluster, "search.confirm={top: 1, seeds: 2}", "search.concurrency=1")

    assert [retraining["state"] for retraining in project.status()["retrainings"]] == ["completed"] * 4
    best = project.json("best", project.run)
    assert (best["number"], round(best["confirmed"]["gain"]["mean"], 3)) == (1, 0.5)
