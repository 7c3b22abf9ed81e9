import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.distributions import IntDistribution

import tuner
from tuner.cli.main import app
from tuner.core.files import command_folder
from tuner.errors import InputError
from tuner.record.run import Run
from tuner.runners.command.startup import tuner_connection
from tuner.spec.commands.override_syntax import hydra_text
from tuner.spec.importers.hydra_sweeps import sweeper as sweeper_settings
from tuner.spec.importers.hydra_sweeps.parameters import parse, translate_old_form, translate_sweep
from tuner.spec.importers.hydra_sweeps.translation import as_search
from tuner.spec.search_file import load_search
from tuner.spec.space.distribution_syntax import parse_distribution
from tuner.views.model.commands import repeat_command

APPLICATION = """\
import json, hydra
from omegaconf import OmegaConf

@hydra.main(version_base="1.1", config_path="conf", config_name="config")
def main(config):
    with open(hydra.core.hydra_config.HydraConfig.get().runtime.output_dir + "/seen.json", "w") as file:
        json.dump(OmegaConf.to_container(config, resolve=True), file)
    for epoch in range(3):
        print(f"epoch {epoch} val return_value={epoch} return_value_0={epoch} loss={config.lr + epoch}")
    return eval(config.returns)

main()
"""
FILES = {
    "train.py": APPLICATION,
    "conf/config.yaml": "defaults: [_self_, {model: small}, {search: null}]\nlr: 1\nseed: 7\nreturns: config.lr * 2\n",
    "conf/model/small.yaml": "width: 1\n",
    "conf/model/large.yaml": "width: 9\n",
    "conf/model/broken.yaml": "width: 0\n",
}
OPTUNA = """\
# @package _global_
defaults:
  - override /hydra/sweeper: optuna
  - override /hydra/sweeper/sampler: random
  - override /hydra/launcher: joblib
returns: (config.lr * 2, config.model.width)
job: ${hydra:job.num}-${hydra:job.id}
hydra:
  mode: MULTIRUN
  sweeper:
    direction: [maximize, minimize]
    study_name: project
    storage: postgresql://me:hunter2@db/study
    n_trials: 2
    n_jobs: 1
    sampler:
      seed: ${seed}
    params:
      lr: tag(log, interval(1e-3, 1))
      model: glob(*, exclude=broken)
      +model.act: choice("a,b", "1")
      ++tag: ${seed}x
"""
ARGS = "${args_no_hyphens}"
JOB = ["hydra.job.num=${envvar:TUNER_TRIAL}", "hydra.job.id=${envvar:TUNER_TRIAL}"]
ONE_RUN = [ARGS, "hydra.mode=RUN", 'hydra.run.dir="${trial_dir}"', *JOB]


def sweeper(**keys):
    return yaml.safe_dump({"hydra": {"sweeper": {"params": {"lr": "1,2"}} | keys}})


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture
def translated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def translated(text, *arguments, name="sweep.yaml"):
        write(FILES | {name: text})
        return as_search(Path(name), Path("train.py"), arguments, has_mode=True)

    return translated


@pytest.fixture
def convert(project, monkeypatch):
    monkeypatch.chdir(project.folder)

    def convert(text, *overrides, name="sweep.yaml"):
        write(FILES | {name: text})
        project.file.unlink(missing_ok=True)
        result = CliRunner().invoke(app, ["convert", name, "--program=train.py", "--output=search.yaml", *overrides])
        assert result.exit_code == 0, result.output
        return result.output

    return convert


def values_of(entry):
    distribution = parse_distribution(entry)
    return [distribution.value_at(position) for position in distribution.positions()]


@pytest.mark.parametrize(
    ("text", "entry"),
    [
        ("interval(0, 1)", {"uniform": [0.0, 1.0]}),
        ("tag(log, interval(1e-4, 1))", {"loguniform": [1e-4, 1.0]}),
        ("int(interval(1, 8))", {"int": [1, 8]}),
        ("int(tag(log, interval(1, 8)))", {"logint": [1, 8]}),
        ("range(1, 5)", {"int": [1, 5]}),
        ("range(-5.5, 5.5, step=0.5)", {"quniform": [-5.5, 5.5, 0.5]}),
        ("range(3, 9, 2)", {"choice": [3, 5, 7, 9]}),
        ("range(1.0, 3.0)", {"choice": [1.0, 2.0, 3.0]}),
        ("shuffle(range(1, 4))", {"choice": [1, 2, 3]}),
        ("a, '1', [1, 'x y'], {k: null}, true", {"choice": ["a", "1", [1, "x y"], {"k": None}, True]}),
        ("float(sort(3, 1))", {"choice": [1.0, 3.0]}),
    ],
)
def test_a_sweep_means_what_it_does_to_the_optuna_sweeper(text, entry):
    assert repr(translate_sweep(parse(f"x={text}"), None, is_grid=False)) == repr(entry)


@pytest.mark.filterwarnings("ignore:The distribution is specified")
@settings(max_examples=25)
@given(st.integers(-9, 9), st.integers(1, 20), st.integers(1, 5))
def test_a_range_has_the_values_of_each_sweeper(low, width, step):
    override = parse(f"x=range({low}, {low + width}, {step})")
    optunas = IntDistribution(low, low + width, step=step)
    assert values_of(translate_sweep(override, None, is_grid=False)) == list(range(low, optunas.high + 1, step))
    ours = [f"x={hydra_text(value)}" for value in values_of(translate_sweep(override, None, is_grid=True))]
    assert ours == list(itertools.chain(*BasicSweeper.split_arguments([override], None)[0]))


@pytest.mark.parametrize(
    ("written", "entry"),
    [
        ({"type": "float", "low": 0, "high": 1}, {"uniform": [0.0, 1.0]}),
        ({"type": "float", "low": "1e-4", "high": 1, "log": True}, {"loguniform": [1e-4, 1.0]}),
        ({"type": "int", "low": 8, "high": 64, "step": 8}, {"quniform": [8, 64, 8]}),
        ({"type": "categorical", "choices": ["adam", "[1, 2]", 3]}, {"choice": ["adam", [1, 2], 3]}),
    ],
)
def test_the_older_search_space_is_read(written, entry):
    assert repr(translate_old_form(written)) == repr(entry)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("conf/config.yaml", sweeper(), []),
        ("sweep.yaml", sweeper(), []),
        ("conf/sweep.yaml", sweeper(), []),
        ("conf/search/a.yaml", "# @package _global_\n" + sweeper(), ["search=a"]),
        ("conf/extra/a.yaml", "\n#@package _global_\n" + sweeper(), ["+extra=a"]),
        ("conf/hydra/sweeper/a.yaml", "defaults: [basic]\nparams: {lr: '1,2'}", ["hydra/sweeper=[]"]),
        ("conf/sweep.yaml", "defaults: [config]\n" + sweeper(), ["--config-name=sweep"]),
        ("other/a.yaml", "defaults: [{db: x}]\n" + sweeper(), ["--config-name=a", "--config-path=other"]),
        ("sweep.yaml", "defaults: [{override /model: large}]\na: {b: 1}\n" + sweeper(), ["model=large", "++a.b=1"]),
        ("sweep.yaml", "a: {b: {}}\n" + sweeper(), ["++a.b={}"]),
    ],
)
def test_the_command_selects_the_file_wherever_it_lies(translated, name, text, words):
    data = translated(text, name=name).data
    assert data["command"] == [*words, *ONE_RUN]
    assert (data["space"], data["search"]["method"]) == ({"allocate|lr": {"choice": [1, 2]}}, "grid")


def test_a_file_inherits_and_the_command_line_comes_last(translated):
    write({"conf/search/common.yaml": OPTUNA})
    arguments = ["seed=3", "lr=0.5", "loop.length=1,2", "~x", "hydra.sweeper.n_trials=9", "hydra/sweeper/sampler=qmc"]
    text = "# @package _global_\ndefaults: [common]\nhydra: {sweeper: {direction: maximize}}"
    data = translated(text, *arguments, name="conf/search/a.yaml").data
    assert data["command"][-9:] == ["lr=0.5", "++tag=3x", "seed=3", "~x", *ONE_RUN]
    assert list(data["space"]) == ["allocate|model", "allocate|+model.act", "allocate|/loop.length"]
    assert data["objective"] == {"metric": "return_value", "mode": "max", "series": "hydra.main"}
    sampler = {"class": "optuna.samplers.QMCSampler"}
    assert data["search"] == {"trials": 9, "concurrency": 1, "seed": 3, "sampler": sampler, "halving": False}


@pytest.mark.parametrize(("trials", "key"), [(2, "method"), (1, "sampler")])
def test_a_grid_that_is_cut_short_is_taken_in_random_order(translated, trials, key):
    search = translated(sweeper(n_trials=trials, sampler={"_target_": "optuna.samplers.GridSampler"})).data["search"]
    assert search.keys() == {key, "trials", "halving"}


def test_what_is_left_behind_is_named(translated):
    text = sweeper(n_trial=5, n_jobs=1, custom_search_space="a.b", params={"lr": "tag(log, choice(1, 2))"})
    warnings = translated(text, "hydra/launcher=joblib", "hydra.run.dir=out").warnings
    named = [warning.key.removeprefix("hydra.").removeprefix("sweeper.") for warning in warnings]
    assert named == ["custom_search_space", "n_trial", "launcher", "params.lr", "run.dir"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"params": {"lr": "choise(1, 2)"}}, r"sweep.yaml:4: hydra.sweeper.params.lr: Hydra cannot read.*choise"),
        ({"params": {"lr": "interval(0, 1)"}}, "a grid cannot try all of an interval"),
        ({"params": {"lr": "range(0, 1, 1e-9)"}}, "more than 100,000"),
        ({"params": {"lr": "glob(*)"}}, "no file in"),
        ({"params": {"model": {"lr": "1,2"}}}, "`params` is flat"),
        ({"params": {"lr": 1}}, "nothing is swept"),
        ({"params": {"lr": None}}, "this has no value"),
        ({"direction": "max"}, "direction: expected minimize"),
        ({"n_trials": "${oc.env:N}"}, "pass hydra.sweeper.n_trials=N"),
        ({"_target_": "hydra_plugins.hydra_ax_sweeper.ax_sweeper.AxSweeper"}, "only the basic and the Optuna"),
        ({"_target_": "optuna_mlflow.OptunaMlflowSweeper", "optuna_config": {}}, "only the basic and the Optuna"),
    ],
)
def test_an_error_names_the_line_and_the_key(translated, keys, message):
    with pytest.raises(InputError, match=message):
        translated(sweeper(**keys))


def test_a_header_that_hydra_would_miss_is_an_error(translated):
    with pytest.raises(InputError, match="the file's first line"):
        translated("---\n" + OPTUNA, name="conf/search/a.yaml")


@pytest.mark.parametrize(
    ("params", "arguments"),
    [
        ({"d": "{p:5},{p:6}"}, ["d.p=9"]),
        ({"d.p": "5,6"}, ["d={p:9,q:9}"]),
        ({"d": "{q:3,p:0}", "d.p": "5,6"}, []),
        ({"+n": "1,2"}, ["++n=4"]),
        ({"d.p": "5,6", "d": "{p:0}"}, ["d.p=7,8"]),
        ({"lr": "1,2", "d": "{p:0}", "d.p": "5,6"}, ["d.p.x=3"]),
        ({"+extra": "a,b"}, ["+model=large"]),
    ],
)
def test_overlapping_overrides_come_in_hydras_order(translated, params, arguments):
    write({"conf/extra/a.yaml": "{}"})
    text = yaml.safe_dump({"hydra": {"sweeper": {"params": params}}}, sort_keys=False)
    data = translated(text, *arguments).data
    swept = [
        f"{key.removeprefix('allocate|')}={hydra_text(entry['choice'][0])}" for key, entry in data["space"].items()
    ]
    ours = [part for word in data["command"][: -len(ONE_RUN[1:])] for part in (swept if word == ARGS else [word])]
    overrides = [parse(word) for word in [*(f"{key}={value}" for key, value in params.items()), *arguments]]
    hydras = BasicSweeper.split_arguments(overrides, None)[0][0]
    assert [word.replace(" ", "") for word in ours if "lr" not in word] == [word for word in hydras if "lr" not in word]


def test_the_optuna_sweeper_passes_fixed_values_last(translated):
    data = translated(sweeper(n_trials=2, params={"d": "{p:0}", "d.p": "5,6"})).data
    assert data["command"][:2] == [ARGS, "d={p:0}"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["d.p=1,2", "d={p:0}", "d.q=1,2"], "cannot be kept"), (["d.p=1,2", "d={p:0},{p:3}"], "replace those of d.p")],
)
def test_an_order_that_cannot_be_kept_is_an_error(translated, arguments, message):
    with pytest.raises(InputError, match=message):
        translated(sweeper(), *arguments)


@pytest.mark.parametrize("prefix", ["", "+", "++"])
def test_the_sweeper_is_set_with_any_prefix(translated, prefix):
    settings = ["params.seed='3,4'", "sampler.seed=3", "direction=maximize"]
    arguments = [f"{prefix}hydra.sweeper.{setting}" for setting in settings]
    data = translated(sweeper(), *arguments, "~hydra.sweeper.params.lr").data
    assert data["space"] == {"allocate|seed": {"choice": [3, 4]}}
    assert (data["search"]["seed"], data["objective"]["mode"]) == (3, "max")


@pytest.mark.parametrize("text", ["name: x\n" + sweeper(), sweeper(params={"+extra": "plain,named"})])
def test_a_key_that_the_application_has_is_its_own(project, convert, text):
    write({"conf/extra/plain.yaml": "{}", "conf/extra/named.yaml": "# @package _global_\nname: x"})
    convert(text, "name=a,b", "search.concurrency=1")
    data = yaml.safe_load(project.file.read_text())
    assert data["space"]["allocate|name"] == {"choice": ["a", "b"]}
    assert (data.get("name"), data["search"]["concurrency"]) == (None, 1)


def test_what_no_config_file_has_is_named(translated):
    arguments = ["nosuch=1,2", "model=small,zzz", "model.width=1,2", "+d={p:1}", "d.p=1,2", "sed=1"]
    warnings = translated(sweeper(), *arguments).warnings
    assert [warning.key for warning in warnings] == ["nosuch", "model", "sed"]


def test_the_optuna_that_hydras_plugin_installs_is_named_as_too_old(project, convert, monkeypatch):
    convert(sweeper(n_trials=2))
    monkeypatch.setattr("optuna.__version__", "2.10.1")
    with pytest.raises(InputError, match=r"Optuna 2\.10\.1 .* hydra-optuna-sweeper"):
        tuner.run(project.file, address="inline")


def test_the_hook_and_the_importer_agree():
    assert (sweeper_settings.SERIES, sweeper_settings.METRIC) == (
        tuner_connection.HYDRA_MAIN,
        tuner_connection.RETURN_VALUE,
    )


def test_running_a_sweep_as_a_search_file_says_to_convert_it():
    with pytest.raises(InputError, match="run `tuner convert"):
        load_search(yaml.safe_load(sweeper()))


@pytest.mark.slow
def test_a_converted_sweep_is_scored_by_what_main_returns(project, convert):
    said = convert(OPTUNA, "storage=a,b (c)", name="conf/search/a.yaml")
    assert "conf/search/a.yaml:13: hydra.sweeper.storage: this is not carried over" in said
    assert "hunter2" not in said + project.file.read_text()
    trials = project.inline().status()["trials"]
    assert len(trials) == 2
    for trial in trials:
        params = trial["params"]
        seen = json.loads(Path("a,b (c)/project", command_folder(trial["number"], 0), "seen.json").read_text())
        assert (seen["lr"], seen["tag"]) == (params["lr"], "7x")
        assert seen["model"] == {"width": {"small": 1, "large": 9}[params["model"]], "act": params["+model.act"]}
        assert seen["job"] == f"{trial['number']}-{trial['number']}"
        assert trial["scores"] == [2 * params["lr"]]
        assert trial["metrics"]["return_value_1"] == seen["model"]["width"]
    assert not {"outputs", "multirun"} & set(os.listdir())
    run = Run("a,b (c)/project")
    again = subprocess.run(repeat_command(run, run.state.trials[1]), capture_output=True, text=True, check=False)
    assert again.returncode == 0, again.stderr


@pytest.mark.slow
def test_a_main_that_returns_nothing_is_not_scored_by_its_output_unless_asked(project, convert):
    assert "has no direction" in convert(sweeper(), "returns=None", "search.trials=1")
    failed = project.call("tune-run", "search.yaml", "--address=inline", code=1)
    assert "Return a number for each objective" in failed.stderr
    output = failed.stdout + failed.stderr
    assert "Future Hydra versions" in output and "hydra_main.py" not in output  # its warnings do not blame the hook
    convert(sweeper(), "objective.metric=loss", "name=printed", "search.trials=1")
    assert [trial["scores"] for trial in project.inline().status()["trials"]] == [[1, 2, 3]]
