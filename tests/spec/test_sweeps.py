import pytest
import yaml
from click.testing import CliRunner

from tuner.cli.check import check_json, samples
from tuner.cli.main import app
from tuner.errors import InputError
from tuner.spec.command_line.overrides import parse_overrides
from tuner.spec.search_file import load_search

SWEEP = """\
program: printing.py
method: bayes
metric: {name: val_loss, goal: maximize, target: 0.9}
run_cap: 7
early_terminate: {type: hyperband, min_iter: 2, eta: 2}
parameters:
  lr: {distribution: log_uniform_values, min: 1e-4, max: 1e-1}
  act: {values: [relu, "yes"], probabilities: [0.9, 0.1]}
  sizes: {value: [1, 2]}
  model.depth: {min: 3, max: 3}
  loop.length: {value: 5}
  adam:
    parameters:
      lr: {value: 1e-8}
      schedule: {parameters: {warmup: {value: 10}}}
"""


@pytest.fixture
def load_sweep(project, warned):
    def load_sweep(text=SWEEP, *overrides, **changes):
        if changes:
            text = yaml.safe_dump(yaml.safe_load(text) | changes, sort_keys=False)
        project.file.write_text(text)
        return load_search(project.file, parse_overrides(overrides), warn=warned.append)

    return load_sweep


def first_command(spec):
    return check_json(spec, 1)["samples"][0]["command"]


def test_a_sweep_gives_its_settings_and_arguments(load_sweep, warned):
    spec = load_sweep()
    search = spec.settings.search
    assert (search.method, search.trials, search.target) == ("auto", 7, 0.9)
    assert (str(search.halving.first), search.halving.factor) == ("2 epochs", 2)
    assert (spec.settings.objective.mode, spec.settings.plateau) == ("max", None)
    _, script, _, _, *constants = first_command(spec)
    assert script == "printing.py"
    assert constants == [
        "--sizes=[1, 2]",
        "--model.depth=3",
        "--loop.length=5",
        "--adam={'lr': 1e-08, 'schedule': {'warmup': 10}}",
    ]
    assert 80 <= [sample.params["act"] for sample in samples(spec, 100)].count("relu") < 100
    assert warned == []


def test_without_early_terminate_nothing_is_pruned_and_the_goal_is_to_minimise(load_sweep):
    settings = load_sweep(early_terminate=None, metric={"name": "loss"}).settings
    assert (settings.search.halving, settings.plateau, settings.objective.mode) == (None, None, "min")


@pytest.mark.parametrize(("s", "first"), [(2, "3 epochs"), (1, "9 epochs"), (10**9, "1 epoch")])
def test_brackets_count_back_from_max_iter(load_sweep, s, first):
    spec = load_sweep(early_terminate={"type": "hyperband", "max_iter": 27, "s": s})
    assert str(spec.settings.search.halving.first) == first


def test_a_sweeps_own_command_keeps_text_that_is_no_macro_of_wandbs(load_sweep):
    command = ["${env}", "python", "${program}", 3, "dir=${now:%H}/${envvar:USER}", "${args_no_hyphens}"]
    spec = load_sweep(command=command, parameters={"x": {"value": True}})
    assert first_command(spec) == [
        "/usr/bin/env",
        "python",
        "printing.py",
        "3",
        "dir=${now:%H}/${envvar:USER}",
        "x=True",
    ]


def test_each_key_that_is_not_honoured_is_named_with_its_line(load_sweep, warned):
    text = SWEEP.replace("eta: 2", "strict: true").replace("target:", "impute: best, taget:")
    load_sweep(text.replace("max: 3}", "max: 3, q: 2}") + "controller: local\ndescription: fine\n")
    assert [warning.split("search.yaml:")[1].split(": this key is not honoured")[0] for warning in warned] == [
        *("3: metric.impute", "3: metric.taget", "5: early_terminate.strict", "10: parameters.model.depth.q"),
        "16: controller",
    ]


def test_a_sweep_without_a_limit_gets_one_and_the_command_line_takes_either_spelling(load_sweep, warned):
    text = SWEEP.replace("run_cap: 7\n", "").replace(", target: 0.9", "")
    assert load_sweep(text, "run_cap=3").settings.search.trials == 3
    assert load_sweep(text, "search.timeout=1h").settings.search.trials is None
    assert warned == []
    assert load_sweep(text).settings.search.trials == 100
    assert "ends after 100 trials" in warned[0]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("bayes", "bayesian", ":2: method: expected bayes or random or grid"),
        ("name: val_loss, ", "", ":3: metric: .*name is required"),
        ("min: 1e-4", "min: 1", ":7: parameters.lr: min .* Swap"),
        ("printing.py", "prnting.py", ":1: .*Did you mean 'printing.py'"),
        ("program: printing.py", "", "program: the script to run is required"),
        ("min_iter: 2", "max_iter: 2", ":5: early_terminate: hyperband needs"),
        ("run_cap: 7", "run_cap: 0", ":4: "),
        ("bayes", "grid", ":7: .*a grid cannot list a continuous range"),
    ],
)
def test_errors_point_at_the_sweep_file(load_sweep, old, new, expected):
    with pytest.raises(InputError, match=expected):
        load_sweep(SWEEP.replace(old, new))


def test_a_sweep_in_a_subfolder_runs_where_the_agent_would(project, monkeypatch):
    (project.folder / "sweeps").mkdir()
    (project.folder / "sweeps/a.yaml").write_text(SWEEP)
    monkeypatch.chdir(project.folder)
    assert load_search("sweeps/a.yaml").task.root == project.folder


def test_convert_writes_an_equivalent_search_file_and_overwrites_nothing(project, load_sweep, warned):
    sweep = load_sweep()
    output = project.folder / "converted.yaml"
    printed = CliRunner().invoke(app, ["convert", str(project.file)])
    assert CliRunner().invoke(app, ["convert", str(project.file), "--output", str(output)]).exit_code == 0
    assert output.read_text() == printed.stdout
    converted = load_search(output, warn=warned.append)
    assert (converted.settings, converted.location) == (sweep.settings, sweep.location)
    assert check_json(converted, 5) == check_json(sweep, 5)
    assert warned == []
    assert CliRunner().invoke(app, ["convert", str(project.file), "--output", str(project.file)]).exit_code == 2
    assert CliRunner().invoke(app, ["convert", str(output)]).exit_code == 2
