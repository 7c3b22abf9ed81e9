import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.errors import InputError, TaskError
from tuner.spec.commands.command import parse_words
from tuner.spec.commands.macros import ARGUMENT_FORMS, Macros
from tuner.spec.commands.script_parser import PYTHON, ScriptParser
from tuner.spec.search_file import load_search

VALUES = {"lr": 1e-5, "a.b": 3, "on": True, "off": False, "none": None, "v": [1, 2], "adam": {"eps": 0.1}, "s": "x y"}


def expand(command, params, config=None, overrides=None):
    macros = Macros(params, config or params, "/trial", "/inputs", {"SET": "a b"}.get, ScriptParser(overrides))
    return macros.expand(parse_words(command))


@pytest.mark.parametrize("macro", [*(form for form in ARGUMENT_FORMS if "hydra" not in form), "args_json"])
@pytest.mark.slow
def test_values_are_passed_as_wandbs_own_agent_passes_them(macro):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    theirs = create_sweep_command_args({"args": {key: {"value": value} for key, value in VALUES.items()}})
    assert expand(f"run ${{{macro}}}", VALUES, overrides=PYTHON) == ["run", *theirs[macro]]


@given(st.text() | st.sampled_from(["${args}", "$(ls); 'a\" *", "", "\\1"]))
def test_a_value_stays_one_argument_whatever_it_holds(value):
    arguments = expand("run ${args} ${x} -x${x} ${args_json}", {"x": value})
    assert arguments == ["run", f"--x={value}", value, f"-x{value}", json.dumps({"x": value})]


def test_paths_variables_and_escapes():
    command = "run ${trial_dir}/m.pt ${config_file} ${args_json_file} -v=${envvar:SET} $${args} ${model.sizes.1}"
    assert expand(command, {}, {"model": {"sizes": [4, 8]}})[1:] == [
        *("/trial/m.pt", "/inputs/config.yaml", "/inputs/args.json", "-v=a b", "${args}", "8")
    ]
    with pytest.raises(TaskError, match=r"UNSET.*not set"):
        expand("run ${envvar:UNSET}", {})


def test_keys_are_passed_as_written_with_references_resolved_and_without_loop_settings():
    params = {"lr": 0.1, "/seed": 1, "width": "${seed}", "loop.length": "3 epochs"}
    config = {"seed": 1, "model": {"lr": 0.1, "width": 1}}
    assert expand("run ${args}", params, config) == ["run", "--lr=0.1", "--seed=1", "--width=1"]


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("a 'b c' \"d\" '|'", ["a", "b c", "d", "|"]),
        ("a \\\n  --b \\ --c\n", ["a", "--b", "--c"]),
        ("A=1 b", ["env", "A=1", "b"]),
        (["a", 20, "b c", ""], ["a", "20", "b c", ""]),
    ],
)
def test_a_command_is_split_as_a_shell_would(written, words):
    assert parse_words(written) == words


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("a | tee log", "no shell"),
        ("a 2>&1", "no shell"),
        ("cd a && b", "no shell"),
        ("a 'b", "no closing quotation"),
        (["a", {"b": 1}], "quotes"),
        ([], "expected a command"),
    ],
)
def test_commands_that_cannot_run(written, expected):
    with pytest.raises(ValueError, match=expected):
        parse_words(written)


def search_file(project, command, more=""):
    head = "objective: {metric: loss, mode: min}\nsearch: {trials: 1}\nspace: {allocate|lr: [1, 2]}\n"
    project.file.write_text(f"command: {command}\n{head}{more}")
    return project.file


@pytest.mark.parametrize(
    ("command", "more", "expected"),
    [
        ("run ${arg}", "", "Did you mean 'args'"),
        ("run ${HOME}", "", r"write \$\{envvar:HOME\}"),
        ("run ${lr}", "base: {adam: {lr: 1}}", r"full path, \$\{adam.lr\}"),
        ("run --all=${args}", "", "gives several arguments"),
        ("python printng.py ${args}", "", "Did you mean 'printing.py'"),
        ("run ${args}", "task: a.py:B", "takes the place of `task`"),
        ("run ${args}", "resources: {workers: 2}", "torchrun"),
    ],
)
def test_errors_in_a_search_files_command(project, command, more, expected):
    with pytest.raises(InputError, match=expected):
        load_search(search_file(project, command, more))


@pytest.mark.parametrize(("pattern", "expected"), [("loss", "0 groups"), ("(a", "not a regular expression")])
def test_errors_in_a_pattern(project, pattern, expected):
    with pytest.raises(InputError, match=expected):
        load_search(search_file(project, "run ${lr}"), [("objective.pattern", pattern)])
