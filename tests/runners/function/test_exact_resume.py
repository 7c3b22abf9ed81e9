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
    for epochs in (1, 3):
        assert project.crash_inline(
            lambda event, epochs=epochs: event["event"] == "checkpoint" and event["at"]["epochs"] == epochs
        )
    assert project.inline().best()["scores"] == undisturbed
    if "task" in code:
        assert project.notes("epochs") == [1, 2, 3, 4] * 2
