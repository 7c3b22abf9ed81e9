"""Each value of a command's config reaches its script, spelt as the script's own parser reads it."""

import argparse
import shutil

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import example, given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from tests.support import ROOT
from tuner.cli.check import check_json
from tuner.errors import InputError
from tuner.spec.commands.override_syntax import dotlist_text, hydra_text
from tuner.spec.files.writer import as_yaml
from tuner.spec.search_file import load_search

PLAIN = ["cuda:0", "../data", "s3://a/b"]
AWKWARD = ["a,b", "a b", "it's", '"', "a=b", "7", "1e-3", "null", "None", "True", "no", "", "\\", "\\'", "[1,2]", "é"]
TEXTS = st.sampled_from(AWKWARD) | st.text("ab1 ,.=:'\"\\[]{}()#-+_/*@é", max_size=8)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS
KEYS = st.from_regex(r"k[a-c_ .,:=-]{0,4}[a-c]", fullmatch=True)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=5)
SEARCH = {"objective": {"metric": "loss", "mode": "min"}, "search": {"trials": 3}, "space": {"allocate|lr": [1, 2]}}


@pytest.mark.slow
@given(VALUES)
@example(AWKWARD + PLAIN)
def test_hydra_and_omegaconf_read_each_value_as_it_was(value):
    override = OverridesParser.create().parse_override(f"key={hydra_text(value)}")
    assert not override.is_sweep_override()
    assert repr(override.value()) == repr(value)
    dotlist = OmegaConf.from_dotlist([f"key={dotlist_text(value)}"])
    assert repr(OmegaConf.to_container(dotlist)["key"]) == repr(value)


def load(project, command, warn=print, **changes):
    project.file.write_text(as_yaml(SEARCH | {"command": command} | changes))
    return load_search(project.file, warn=warn)


def arguments_for(project, command, value):
    spec = load(project, command, space={"allocate|my_key": {"value": value}})
    return check_json(spec, 1)["samples"][0]["command"][2:]


@pytest.mark.parametrize(
    ("declaration", "values"),
    [
        ("type=bool, default=True", [True, False]),
        ("action='store_true'", [True, False]),
        ("action='store_false'", [True, False]),
        ("action=argparse.BooleanOptionalAction", [True, False]),
        ("type=int", [None, 64.0, False]),
        ("type=float, default=1", [-1e-05]),
        ("type=int, nargs='+'", [[1, 2]]),
        ("action='append'", [["a", "b"]]),
        ("help='text'", [None, "None", "-x"]),
    ],
)
def test_argparse_reads_each_value_as_it_was(project, declaration, values):
    source = f"parser.add_argument('--my-key', {declaration})"
    (project.folder / "options.py").write_text(source)
    (project.folder / "train.py").write_text("from options import parser")
    parser = argparse.ArgumentParser()
    exec(source, {"parser": parser, "argparse": argparse})
    forms = ["${args}", "${args_no_equals}", "${args_no_boolean_flags}", "--my-key ${my_key}", "--my-key=${my_key}"]
    for form in forms:
        for value in values:
            assert parser.parse_args(arguments_for(project, f"python train.py {form}", value)).my_key == value


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("@hydra.main()\ndef main(): ...", "[null,'a b',inf]"),
        ("OmegaConf.from_cli()", '[null,"a b",.inf]'),
        ("import sacred", "[None, 'a b', inf]"),
    ],
)
def test_overrides_are_spelt_for_the_parser_behind_a_shell_script(project, source, text):
    (project.folder / "train.py").write_text(source)
    (project.folder / "train.sh").write_text('python -m train "$@"')
    for form in ("${args_no_hyphens}", "my_key=${my_key}"):
        assert arguments_for(project, f"sh train.sh {form}", [None, "a b", float("inf")]) == [f"my_key={text}"]


def test_a_sweep_passes_a_list_that_is_written_as_text_as_its_agent_would(project):
    parameters = {"sizes": {"value": "[64,64]"}, "note": {"value": "a,b"}}
    sweep = {"method": "grid", "metric": {"name": "loss"}, "parameters": parameters}
    project.file.write_text(as_yaml(sweep | {"command": ["app", "${args_no_hyphens}"]}))
    assert check_json(load_search(project.file), 1)["samples"][0]["command"] == ["app", "sizes=[64,64]", "note='a,b'"]


def test_a_listed_run_passes_the_bases_values_for_the_keys_that_are_active(project):
    branches = [{"allocate|kind": "adam", "allocate|eps": [1, 2]}, {"allocate|kind": "sgd", "allocate|nu": [1, 2]}]
    spec = load(
        project,
        "run ${args}",
        base={"lr": 9, "kind": "adam", "eps": 9, "nu": 9, "epochs": 3},
        space=SEARCH["space"] | {"nested|optimizer": {"choice": branches}},
        runs=[{"name": "baseline"}, {"allocate|kind": "sgd", "allocate|epochs": 5}],
    )
    assert [run["command"][1:] for run in check_json(spec, 0)["runs"]] == [
        ["--lr=9", "--kind=adam", "--eps=9", "--epochs=3"],
        ["--lr=9", "--kind=sgd", "--nu=9", "--epochs=5"],
    ]


@pytest.mark.parametrize(
    "command", ["run ${args}", "run ${args_json} ${adam.eps}", "run ${args} --adam.wd 0.4", "python uses_wandb.py"]
)
def test_a_base_key_that_nothing_passes_on_is_refused(project, command):
    (project.folder / "uses_wandb.py").write_text("import wandb")
    with pytest.raises(InputError, match=r"base.adam.wd: nothing passes adam.wd.*--adam.wd=\$\{adam.wd\}.*config_file"):
        load(project, command, base={"lr": 1, "adam": {"wd": 0.5, "eps": 1}})


@pytest.mark.parametrize(
    ("command", "changes"),
    [
        ("run ${config_file}", {}),
        ("run ${args} ${adam}", {}),
        ("run ${args} --adam.wd 5", {}),
        ("run ${args} --config=base.yaml", {"base": "base.yaml"}),
        ("run ${args} ${name}", {"base": {"lr": 1, "wd": 5, "name": "wd-${wd}"}}),
        ("run ${args}", {"space": {"allocate|lr": [1, "${adam.wd}"]}}),
        ("run ${args}", {"space": {"allocate|lr": [1], "allocate|wd": {"value": 5}}}),
        ("run ${args}", {"loop": {"length": "${adam.wd} epochs"}}),
    ],
)
def test_the_ways_to_pass_a_base_key(project, command, changes):
    base = {"lr": 1, "adam": {"wd": 5}}
    (project.folder / "base.yaml").write_text(as_yaml(base))
    assert load(project, command, **{"base": base} | changes).task.passing.left_to_wandb == []


def test_a_run_of_an_earlier_format_resumes_with_its_base(project):
    shutil.copytree(ROOT / "tests/fixtures/format-2/runs", project.folder / "runs")
    warnings = []
    load(project, "run ${args}", warn=warnings.append, base={"lr": 1, "wd": 5})
    assert "nothing passes wd" in warnings[0]


def test_a_tuned_key_that_cannot_reach_the_script_is_refused(project):
    space = {"allocate|lr": [1], "allocate|wd": [1, 2]}
    with pytest.raises(InputError, match="does not pass wd"):
        load(project, "python printing.py --x ${lr}", space=space)
    (project.folder / "logs.py").write_text("import wandb")
    assert load(project, "python printing.py --x ${lr}", space=space).task.passing.left_to_wandb == ["wd"]


@pytest.mark.parametrize("written", ["{betas: (0.9, 0.999)}", "{shape: (3,)}", "{pairs: [(1, 2), (3, 4)]}"])
def test_a_python_tuple_that_yaml_cuts_apart_is_refused(project, written):
    project.file.write_text(as_yaml(SEARCH) + f"command: run ${{config_file}}\nbase: {written}")
    with pytest.raises(InputError, match="Write a tuple as a list"):
        load_search(project.file)


@pytest.mark.parametrize("command", ["python -m tools.train", "torchrun --nproc 2 tools/train.py", "Rscript fit.R"])
def test_a_search_file_in_a_subfolder_runs_where_its_script_is(project, monkeypatch, command):
    for name in ("tools/train.py", "fit.R", "configs/search.yaml"):
        (project.folder / name).parent.mkdir(exist_ok=True)
        (project.folder / name).touch()
    project.file = project.folder / "configs/search.yaml"
    monkeypatch.chdir(project.folder)
    assert load(project, f"{command} ${{args}}").task.root == project.folder


def test_a_sweep_of_an_installed_program_runs_where_its_paths_are(project, monkeypatch):
    sweep = {"method": "grid", "metric": {"name": "loss"}, "parameters": {"lr": {"value": 1}}}
    for name in ("sweeps", "conf"):
        (project.folder / name).mkdir()
    file = project.folder / "sweeps/sweep.yaml"
    file.write_text(as_yaml(sweep | {"command": ["app", "--config-dir=conf", "${args}"]}))
    monkeypatch.chdir(project.folder)
    assert load_search(file).task.root == project.folder
