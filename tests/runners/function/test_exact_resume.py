"""Code with its own loop draws the same random numbers after a resume as it would have undisturbed."""

import pytest


@pytest.mark.parametrize(
    "code",
    [
        {"task": "drawing.py:draws_before_its_loop"},
        {"task": "drawing.py:saves_its_generator"},
        pytest.param({"task": "drawing.py:has_its_own_generators"}, marks=pytest.mark.slow),
        pytest.param({"command": "python drawing.py"}, marks=pytest.mark.slow),
    ],
)
def test_a_resume_goes_on_with_the_random_numbers(project, code):
    project.write(code | {"objective": {"metric": "score", "mode": "max"}, "search": {"method": "grid"}})
    undisturbed = project.inline(("name", "undisturbed")).best()["scores"]
    for epochs in (2, 3):
        assert project.crash_inline(
            lambda event, epochs=epochs: event["event"] == "checkpoint" and event["at"]["epochs"] == epochs
        )
    assert project.inline().best()["scores"] == undisturbed
    if "task" in code:
        assert project.notes("epochs") == [1, 2, 3, 4] * 2


@pytest.mark.parametrize(
    ("function", "epochs"),
    [
        ("logs_after_its_report", [2, 3, 4]),
        ("calls_in_its_condition", [1, 2, 3, 4]),
        ("draws_after_some_reports", []),
        ("decays_after_its_report", []),
        pytest.param("steps_a_scheduler_after_its_report", [], marks=pytest.mark.slow),
        ("reports_within_an_epoch", []),
        ("keeps_an_iterator", []),
        ("shuffles_in_place", []),
    ],
)
def test_a_report_from_which_a_resume_would_differ_is_no_place_to_resume(project, function, epochs):
    events = []
    objective = {"metric": "score", "mode": "max"}
    project.write({"task": f"drawing.py:{function}", "objective": objective, "search": {"method": "grid"}})
    assert project.inline(spy=events.append).best()["checkpoint"]
    assert [event["at"]["epochs"] for event in events if event["event"] == "checkpoint"] == epochs
