"""A sweep gives the values and the brackets that W&B's server would."""

import numpy as np
import pytest
import yaml

from tuner.cli.check import check_json
from tuner.spec.importers.sweeps.parameters import translate_parameter
from tuner.spec.search_file import load_search
from tuner.spec.space.distribution_syntax import parse_distribution

SWEEP = "program: printing.py\nmethod: grid\nmetric: {name: loss}\n"


def load(project, parameters="{x: {value: 1}}", /, **keys):
    project.file.write_text(f"{SWEEP}parameters: {parameters}\n" + (yaml.safe_dump(keys) if keys else ""))
    return load_search(project.file)


def test_whole_numbers_are_passed_as_integers(project):
    spec = load(project, "{a: {values: [1e6]}, b: {value: [2.0, 0.5]}, c: {value: '1e6'}, d: {value: 1e30}}")
    assert check_json(spec, 1)["samples"][0]["command"][2:] == ["--a=1000000", "--b=[2, 0.5]", "--c=1e6", "--d=1e+30"]


@pytest.mark.parametrize(("low", "high", "q"), [(3, 9, 2), (0, 1, 0.25), (0.1, 0.4, 0.1), (1, 3, 8)])
def test_a_grid_over_q_uniform_counts_from_min(project, low, high, q):
    spec = load(project, f"{{x: {{distribution: q_uniform, min: {low}, max: {high}, q: {q}}}}}")
    (dimension,) = spec.configs.space.dimensions.values()
    assert list(dimension.distribution.options) == pytest.approx(np.arange(low, high, q).tolist())


@pytest.mark.parametrize("kind", ["q_uniform", "q_log_uniform_values"])
@pytest.mark.parametrize(("low", "high", "q"), [(3, 9, 2), (33, 100, 64), (0.07, 0.48, 0.1), (5, 7, 8)])
def test_draws_round_to_the_nearest_multiple_of_q(kind, low, high, q):
    distribution = parse_distribution(translate_parameter(kind, {"min": low, "max": high, "q": q}))
    draws = np.linspace(low, high, 1000)[1:-1]
    ours = [distribution.value_at(position) for position in distribution.positions()]
    assert ours == pytest.approx(np.unique(np.round(draws / q) * q).tolist())


@pytest.mark.parametrize(
    ("hyperband", "first", "last"),
    [
        ({"max_iter": 9, "s": 1}, 3, 3),
        ({"max_iter": 27, "s": 9}, 1, 9),
        ({"max_iter": 100, "s": 2}, 11, 33),
        ({"max_iter": 100, "s": 3}, 33 / 9, 33),
        ({"max_iter": 16, "s": 2, "eta": 2, "min_iter": 1}, 4, 8),
    ],
)
def test_no_rung_comes_after_the_last_bracket(project, hyperband, first, last):
    halving = load(project, early_terminate={"type": "hyperband", **hyperband}).settings.search.halving
    assert [float(str(span).split()[0]) for span in (halving.first, halving.last)] == pytest.approx([first, last], 1e-5)


def test_a_sweep_passes_over_nan_and_names_its_project(project):
    settings = load(project, project="vision", entity="lab").settings
    assert settings.objective.on_nan == "skip"
    assert settings.environment.variables == {"WANDB_PROJECT": "vision", "WANDB_ENTITY": "lab"}
