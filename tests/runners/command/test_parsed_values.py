"""A script's real parser gets each value, with our hooks and in the command that repeats the trial, or nothing runs."""

import json
import os
import subprocess
import sys

import pytest

import tuner
from tuner.errors import InputError, SearchFailed
from tuner.runners.command.execution import STARTUP_FOLDER
from tuner.runners.command.inputs.parsed_values import ParsedValues
from tuner.spec.commands.macros import SPELLING_FILE, Macros
from tuner.spec.files.writer import as_yaml
from tuner.spec.search_file import load_search

START = "import argparse, json, sys\np = argparse.ArgumentParser()\nadd = p.add_argument\n"
PARSE = "\nprint(json.dumps(vars(p.parse_args()), default=str))"


def start(folder, source, values, words=("${args}",)):
    """Runs a script with the hooks, and returns the findings, its output and the command that repeats it."""
    (folder / "train.py").write_text(START + source)
    words = [sys.executable, "train.py", *words]
    macros = Macros(values, values, "", "", os.environ.get)
    parsed = ParsedValues(macros.passed_values(words), folder)
    environment = os.environ | parsed.variables | {"PYTHONPATH": str(STARTUP_FOLDER)}
    done = subprocess.run(macros.expand(words), cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 or parsed.refusal(), done.stderr
    parsed.keep_spelling(folder)
    respelt = json.loads((folder / SPELLING_FILE).read_text()) if (folder / SPELLING_FILE).exists() else None
    return parsed, done.stdout, macros.expand(words, respelt)


def assert_gets(folder, source, values, words=("${args}",), expected=None):
    parsed, output, again = start(folder, source, values, words)
    assert parsed.refusal() is None
    assert parsed.dropped() == []
    assert json.loads(output) == (expected or values)
    assert subprocess.check_output(again, cwd=folder, text=True) == output


@pytest.mark.parametrize("form", ["${args}", "${args_no_equals}", "${args_no_boolean_flags}"])
def test_each_action_gets_its_value(tmp_path, form):
    source = """
add('--pin', action='store_true'); add('--no-pin', action='store_false', dest='pin'); p.set_defaults(pin=True)
add('--amp', type=bool, default=True)
add('--ema', type=lambda text: text == 'true')
add('--aug', action=argparse.BooleanOptionalAction, default=True)
add('--batch-size', type=int)
add('--bounds', type=float, nargs=2)
add('--sizes', type=lambda text: text.split(','))
add('--steps', type=int, action='append', default=[30])
add('--clip', type=float)
add('-v', '--verbose', action='count')
"""
    values = {"pin": False, "amp": False, "ema": True, "aug": False, "batch_size": 64.0, "bounds": [-1e-5, 2]}
    values |= {"sizes": ["a", "b"], "steps": [30, 60], "clip": None, "verbose": 2}
    assert_gets(tmp_path, source + PARSE, values, [form])


def test_conversions_and_named_values_raise_no_alarm(tmp_path):
    source = """
add('--amp', default=True); add('--lr', type=lambda text: round(float(text), 1)); add('--betas', nargs=2)
add('--quiet', action='store_true'); add('data')
"""
    values = {"amp": False, "lr": 0.26, "a": 1, "b": 2, "data": "x"}
    words = ["--lr=9", "--amp", "${amp}", "--lr=${lr}", "--betas", "${a}", "${b}", "--quiet", "${data}"]
    expected = {"amp": "", "lr": 0.3, "betas": ["1", "2"], "quiet": True, "data": "x"}
    assert_gets(tmp_path, source + PARSE, values, words, expected)


@pytest.mark.parametrize(
    "source",
    [
        "rest = p.parse_known_args()[1]\nOPTION\nprint(json.dumps(vars(p.parse_args(rest))))",
        "p.parse_known_args()\nOPTION\np.parse_args([])" + PARSE,
        "sub = p.add_subparsers().add_parser('fit'); add = sub.add_argument\nOPTION\nsys.argv.insert(1, 'fit')" + PARSE,
        "add('--amp', action='store_true', default=True); add('script'); add('rest', nargs=argparse.REMAINDER)\n"
        "rest = p.parse_args(['fit.py', *sys.argv[1:]]).rest\np = argparse.ArgumentParser(); add = p.add_argument\n"
        "OPTION\nprint(json.dumps(vars(p.parse_args(rest))))",
    ],
)
def test_a_later_parser_gets_the_value(tmp_path, source):
    assert_gets(tmp_path, source.replace("OPTION", "add('--amp', type=bool, default=True)"), {"amp": False})


@pytest.mark.parametrize(
    ("use", "is_dropped"),
    [("print(rest)", True), ("p.parse_known_args(rest)", True), ("' '.join(rest)", False), ("['x'] + rest", False)],
)
def test_an_unknown_option_is_dropped_unless_the_script_reads_the_leftovers(tmp_path, use, is_dropped):
    parsed, _, _ = start(tmp_path, f"_, rest = p.parse_known_args()\n{use}", {"lr": 1})
    assert bool(parsed.dropped()) == is_dropped


@pytest.mark.parametrize(
    ("declaration", "value", "words", "fix"),
    [
        ("action='store_true', default=True", False, ["${args}"], "BooleanOptionalAction"),
        ("action='store_true'", False, ["--key", "${args}"], "Remove that one"),
        ("'-k', type=float", 0.5, ["${args}", "-k0.1"], "gets 0.1"),
        ("action='append', default=['a']", ["b"], ["${args}"], "Remove that default"),
        ("action='append'", ["b"], ["--key=a", "${args}"], "Remove that one"),
        ("default='cosine'", None, ["${args}"], "default=None"),
        ("type=lambda text: text == 'Y'", True, ["${args}"], "reads True as False"),
        ("type=list", [64, 32], ["${args}"], "nargs"),
    ],
)
def test_a_value_that_cannot_arrive_ends_the_script(tmp_path, declaration, value, words, fix):
    parsed, output, _ = start(tmp_path, f"add('--key', {declaration}){PARSE}", {"key": value}, words)
    assert f"key={json.dumps(value)}" in parsed.refusal()
    assert fix in parsed.refusal()
    assert not output


def test_click_gets_its_values(tmp_path):
    source = """
import click
@click.command()
@click.option('--amp/--no-amp', default=True)
@click.option('--batch-size', default=1)
@click.option('--tag', multiple=True)
@click.option('--note')
def main(**values): print(json.dumps(values, sort_keys=True))
main()
"""
    assert_gets(tmp_path, source, {"amp": False, "batch_size": 4, "tag": ["a", "b"], "note": None})


def test_typer_gets_its_values(tmp_path):
    source = "import typer\ndef main(amp: bool = True, top_k: int = 1): print(json.dumps(locals()))\ntyper.run(main)"
    assert_gets(tmp_path, source, {"amp": False, "top_k": 4.0})


def write_search(project, source, command="python train.py ${args}"):
    (project.folder / "train.py").write_text(START + source)
    search = {"command": command, "objective": {"metric": "loss", "mode": "min"}, "search": {"method": "grid"}}
    project.file.write_text(as_yaml(search | {"space": {"allocate|amp": [False]}}))


@pytest.mark.parametrize("words", ["--amp ${args}", "${args_no_equals} --amp=1", "${args_no_hyphens} ++amp=true"])
def test_a_command_that_overrides_a_tuned_key_is_refused(project, words):
    write_search(project, "p.add_argument('--amp', action='store_true')", f"python train.py {words}")
    with pytest.raises(InputError, match="would override its value"):
        load_search(project.file)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("p.parse_known_args()", "no option --amp"),
        ("add('--amp', action='store_true', default=True); p.parse_args()", "amp=false: it is True with --amp"),
    ],
)
def test_the_search_stops_for_a_value_that_did_not_arrive(project, source, reason):
    write_search(project, f"{source}\nprint('loss 1')")
    with pytest.raises(SearchFailed, match=reason):
        tuner.run(project.file, address="inline")


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "for name in ['amp']: add(f'--{name}', type=bool, default=True)\nprint('loss', 1 + p.parse_args().amp)",
        "p.parse_known_args()\nprint('loss', 2 - ('--amp=False' in sys.argv))",
    ],
)
def test_the_winners_command_repeats_it(project, source):
    write_search(project, source)
    best = tuner.run(project.file, address="inline").best()
    assert best["score"] == 1
    assert subprocess.check_output(best["command"], text=True) == "loss 1\n"
