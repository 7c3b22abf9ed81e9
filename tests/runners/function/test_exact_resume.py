"""Code with its own loop gives the same curve after a resume as undisturbed, or else it is not resumed."""

import pytest

from tests.support import runs_of

slow = pytest.mark.slow


def write(project, code, config):
    code = {"command": code} if " " in code else {"task": f"drawing.py:{code}"}
    search = {"objective": {"metric": "score", "mode": "max"}, "search": {"method": "queue"}}
    project.write(code | search, runs=runs_of({"x": 1} | config))


def resumed_twice(project):
    """Returns the status of a search that was interrupted twice, once its curve is known to be the undisturbed one."""
    undisturbed = project.inline(("name", "undisturbed")).best()["scores"]
    for epochs in (1, 3):
        project.crash_inline(
            lambda event, epochs=epochs: event["event"] == "checkpoint" and event["at"]["epochs"] == epochs
        )
    run = project.inline()
    assert run.best()["scores"] == undisturbed
    return run.status()


@pytest.mark.parametrize(
    "code",
    [
        "draws_before_its_loop",
        "saves_its_generator",
        "draws_after_some_reports",
        "decays_after_its_report",
        "shuffles_in_place",
        "runs_out_of_patience",
        "has_a_setup_of_its_own",
        "never_reads_its_counter",
        "counts_in_attributes",
        "has_a_loop_of_one_line",
        pytest.param("unfreezes", marks=slow),
        pytest.param("has_its_own_generators", marks=slow),
        pytest.param("trains_with_torch", marks=slow),
        pytest.param("python drawing.py ${args}", marks=slow),
    ],
)
@pytest.mark.slow
def test_a_resume_goes_on_with_the_generators_and_the_plain_values(project, code):
    write(project, code, {})
    assert resumed_twice(project)["warnings"] == []
    if " " not in code:
        assert project.notes("epochs") == [1, 2, 3, 4] * 2


@pytest.mark.parametrize("every", [1, 2])
def test_a_loop_that_reports_before_it_trains_resumes_at_that_report(project, every):
    write(project, "reports_before_it_trains", {"every": every})
    assert resumed_twice(project)["warnings"] == []
    assert project.notes("epochs")[4:] == [every * step for step in (0, 0, 1, 2, 2, 3)]


@pytest.mark.parametrize(
    ("function", "config", "name"),
    [
        ("forgets_its_momentum", {}, "`momentum`"),
        ("repeats_an_epoch", {}, "to judge by `epoch`"),
        ("keeps_an_iterator", {}, "`examples`"),
        ("has_a_setup_of_its_own", {"draws_only_at_first": True}, "other values in `split`"),
        ("has_a_setup_of_its_own", {"draws_only_at_first": True, "is_array": True}, "other values in `split`"),
        ("never_reads_its_counter", {"starts_over": True}, "to judge by `_`"),
        *(("rebinds", {"kind": kind}, "`current`") for kind in ("enum", "function", "builtin", "class", "object")),
        ("changes_a_librarys_number", {}, "`estimator.updates`"),
        pytest.param("shuffles_a_table", {}, "`table`", marks=slow),
        pytest.param("unfreezes", {"steps_every": 3}, "`optimizer.gradients`", marks=slow),
        pytest.param("trains_with_torch", {"forgets": True}, "`optimizer.state`", marks=slow),
        pytest.param("trains_with_torch", {"has_workers": True}, "`loader`", marks=slow),
    ],
)
@pytest.mark.slow
def test_what_a_checkpoint_lacks_is_named_and_the_trial_starts_again(project, function, config, name):
    write(project, function, config)
    [warning] = resumed_twice(project)["warnings"]
    assert name in warning


@pytest.mark.parametrize(("function", "epochs"), [("reports_within_an_epoch", []), ("runs_out_of_patience", [1, 2, 3])])
def test_a_report_after_which_no_pass_begins_is_no_place_to_resume(project, function, epochs):
    events = []
    write(project, function, {})
    best = project.inline(spy=events.append).best()
    assert [event["at"]["epochs"] for event in events if event["event"] == "checkpoint"] == epochs
    assert [str(file) for file in project.run.glob("trials/*/checkpoint*/*.json")] == [best["checkpoint"]]


def test_a_loop_with_no_place_to_resume_is_told_so(project):
    write(project, "reports_within_an_epoch", {})
    [warning] = project.inline().status()["warnings"]
    assert warning.startswith("The training loop reports its checkpoints only in the middle of a pass")
