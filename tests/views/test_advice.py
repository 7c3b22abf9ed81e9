import math
import re
import shlex

import pytest

import tuner
from tests.views.conftest import unit_space
from tests.views.test_importance import luck
from tuner.spec.command_line.overrides import parse_overrides
from tuner.spec.search_file import load_search
from tuner.views.analysis.advice import advice
from tuner.views.analysis.summary import Analysis
from tuner.views.analysis.widening import widening_command


def advised(run):
    return advice(Analysis(run.state))


def test_advice_on_an_edge_gives_the_values_and_spares_parameters_that_do_not_matter(simulated):
    space = {"allocate|lr": {"loguniform": [1e-5, 0.1]}, **unit_space("ab")}
    run = simulated(lambda _, config, epoch: -math.log(config["lr"]), space, 80, method="random")
    (edge,) = advised(run)
    low, middle, high = sorted(trial.params["lr"] for trial in run.state.ranked()[:3])
    assert f"lr of {low:.4g}, {middle:.4g} and {high:.4g}, near the upper edge of its range (1e-05 to 0.1)" in edge.text
    assert edge.command.endswith("'space.allocate|lr={loguniform: [1.0e-05, 1.0]}' search.trials=120")


@pytest.mark.parametrize("optimum", [0.3, 0.91])
def test_there_is_no_advice_where_the_best_value_lies_inside_the_range(simulated, optimum):
    assert advised(simulated(lambda _, config, epoch: (config["x"] - optimum) ** 2, unit_space("xabc"))) == []


@pytest.mark.parametrize(
    ("written", "is_upper", "expected"),
    [
        ({"uniform": [0.5, 0.99]}, True, "{uniform: [0.5, 0.995]}"),
        ({"uniform": [0.1, 0.5]}, False, "{uniform: [0.025, 0.5]}"),
        ({"uniform": [-2, 3]}, False, "{uniform: [-7.0, 3]}"),
        ({"uniform": [0, 1]}, False, None),
        ({"int": [1, 4]}, True, "{int: [1, 7]}"),
        ({"int": [1, 4]}, False, None),
        ({"logint": [16, 64]}, False, "{logint: [4, 64]}"),
        ({"quniform": [16, 64, 8]}, False, "{quniform: [8, 64, 8]}"),
        ([16, 32, 64], True, "[16, 32, 64, 128]"),
        ({"choice": [4, 3, 2]}, False, "{choice: [4, 3, 2, 1]}"),
        ({"normal": [0, 1]}, True, None),
    ],
)
def test_the_command_widens_each_kind_of_range_and_repeats_the_runs_overrides(
    simulated, project, written, is_upper, expected
):
    space = {"nested|model": {"choice": [{}, {"allocate|depth": written}]}}
    overrides = parse_overrides(["base.kind='1'", "name=007", "environment.variables={TOKEN: secret}"])
    run = simulated(lambda *_: 1, space, 2, method="random", overrides=overrides, search={"budget": "30 epochs"})
    command = widening_command(run.state, "nested|model/1/depth", is_upper=is_upper)
    if expected is None:
        assert command is None
        return
    _, _, *arguments = shlex.split(command)
    assert f"space.nested|model.choice.1.allocate|depth={expected}" in arguments and "secret" not in command
    spec = load_search(project.file, parse_overrides(arguments))
    search = spec.settings.search
    assert (spec.name, spec.configs.base["kind"], search.trials, search.budget.value) == ("007", "1", 12, 45)


def test_a_region_that_always_crashes_is_named_so_that_the_count_is_true(simulated):
    run = simulated(lambda _, c, epoch: math.nan if c["x"] > 0.8 else 1, unit_space("xab"), 60, method="random")
    (region,) = advised(run)
    count, bound = re.match(r"All (\d+) trials with x of (\S+) or more diverged", region.text).groups()
    beyond = [trial.state for trial in run.state.trials.values() if trial.params["x"] >= float(bound)]
    assert beyond == ["diverged"] * int(count)


@pytest.mark.parametrize("seed", range(4))
def test_chance_gives_no_advice(simulated, seed):
    def score(number, _, epoch):
        return math.nan if luck(seed, number) > 0.8 else 1 + 0.1 * luck(seed, number, epoch)

    assert advised(simulated(score, unit_space("abc"), method="random", seed=seed)) == []


def test_a_winner_that_was_still_improving_is_shown_with_its_scores(simulated):
    (improving,) = advised(simulated(lambda *arguments: 1 / arguments[2], unit_space("x"), 2))
    assert "went from 0.11111 after 9 evaluations to 0.083333 after 12" in improving.text


@pytest.mark.slow
def test_the_printed_command_resumes_the_run_and_finds_what_lay_beyond_the_edge(project):
    (project.folder / "distance.py").write_text("def train(config):\n    return (config['x'] - config['goal']) ** 2\n")
    search = {"task": "distance.py:train", "base": {"x": 3, "goal": 0}, "objective": {"metric": "loss", "mode": "min"}}
    project.write(search, space={"allocate|x": {"uniform": [2, 6]}}, search={"trials": 12})
    inline = ["--address", "inline"]
    shown = project.call("tune-run", "search.yaml", "base.goal=8", "--name", "my run", *inline).stdout
    command = next(line for line in shown.splitlines() if line.startswith("  tune-run"))
    project.call(*shlex.split(command), *inline)
    run = tuner.open_run(project.run.with_name("my run"))
    assert len(run.trials()) == 22 and run.best()["params"]["x"] == pytest.approx(8, abs=0.5)
    assert run.importance() == {"x": 1}
