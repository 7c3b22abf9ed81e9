"""Bases and search files in JSON, TOML and Python."""

import json
import math
import sys

import pytest

from tests.support import SCRIPTED
from tuner.errors import InputError
from tuner.secrets.rules import gives_values_to_variables
from tuner.spec.search_file import load_search

CONFIG = {"lr": 0.001, "model": {"sizes": [1, 2], "url": "http://a/*b*/c"}}
MODEL = json.dumps(CONFIG["model"])
TOML = 'lr = 1e-3  # tuned\n[model]\nsizes = [1, 2]\nurl = "http://a/*b*/c"\n'


@pytest.fixture
def base_of(project, load):
    def base_of(name, text, encoding="utf-8"):
        (project.folder / name.partition(":")[0]).write_bytes(text.encode(encoding))
        return load(f"base: {name}").configs.base

    return base_of


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.toml", TOML),
        ("c.TOML", "\ufeff" + TOML.replace("\n", "\r\n")),
        ("c.json", json.dumps(CONFIG, indent="\t")),
        ("c.json", f'{{"lr"\n:1e-3,"model"\n:{MODEL}}}'),
        ("c.jsonc", f'/* it\'s "old" */ {{"lr": 0.001, // tuned\n"model": {MODEL}}}'),
        ("c.conf", f"lr: 1e-3\nmodel: {MODEL}"),
        ("c.py", f"import os\nfrom os import environ\n_one = 1\nlr = _one / 1000\nmodel = {MODEL}\ndef f(): ..."),
        ("c.py:CONFIG", f"other = 1\nCONFIG = {CONFIG}\nif __name__ == '__main__':\n    raise SystemExit(1)"),
        ("c.PY:get_config", f"def get_config():\n    return {CONFIG}"),
        ("c.py:Config", f"class Config:\n    lr = 1e-3\n    model = {MODEL}\n    def method(self): ..."),
        (
            "c.py:Config",
            "from __future__ import annotations\nfrom dataclasses import dataclass, field\nimport numpy as np\n"
            "@dataclass\nclass Model:\n    sizes: object\n    url: str = 'http://a/*b*/c'\n"
            "@dataclass\nclass Config:\n    lr: float = np.float64(1e-3)\n"
            "    model: Model = field(default_factory=lambda: Model(np.arange(1, 3)))",
        ),
        (
            "c.py:args",
            "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--lr', default=1e-3)\n"
            f"parser.set_defaults(model={MODEL})\nargs = parser.parse_args()",
        ),
    ],
    ids=lambda text: text[:20],
)
def test_every_format_gives_the_same_base(base_of, warned, name, text):
    assert repr(base_of(name, text)) == repr(CONFIG)
    assert warned == []


def test_values_that_yaml_would_read_differently(base_of):
    assert base_of("c.json", '{"limit": Infinity, "on": "\\ud83d\\ude00"}') == {"limit": math.inf, "on": "😀"}
    assert base_of("c.toml", "day = 2024-01-05\nlimit = inf") == {"day": "2024-01-05", "limit": math.inf}
    assert base_of("c.py", "from pathlib import Path\nroot = Path('d')\nb = (1, 2)") == {"root": "d", "b": (1, 2)}


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ('{\n"on": false // slow\n, "lr": 0.001}', "c.json:2: JSON has no comments"),
        ('{"on": false, "lr": 0.001/* by\nhand */}', "c.json:1: JSON has no comments"),
        ('{"on": false,\n"lr": 0.001, // tuned\n}', "c.json:2: JSON has no comments"),
        ('{"on": false,\n"lr": 0.001,}', "c.json:2: JSON has no comments or trailing commas"),
    ],
)
def test_comments_and_trailing_commas_in_json_are_skipped_with_a_warning(base_of, warned, text, warning):
    assert base_of("c.json", text) == {"on": False, "lr": 0.001}
    assert warning in "\n".join(warned)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("c.json", '{"a": 1\n"b": 2}', "c.json:2: not valid JSON: Expecting ','"),
        ("c.json", '{"a": 1,\n"a": 2}', "c.json: a: this key is repeated"),
        ("c.json", "{'lr': 0.001}", "c.json:1: not valid JSON: Expecting property name enclosed in double quotes"),
        ("c.json", "[1]", "a base must be a mapping"),
        ("c.json", '{"a":' * 100_000, "limit of 100 levels"),
        ("c.json", '{"a":' * 150 + "1" + "}" * 150, "limit of 100 levels"),
        ("c.toml", "a = 1\nb: 2", "c.toml: not valid TOML: Expected '=' after a key in a key/value pair (at line 2"),
        ("c.toml", "a = " + "[" * 100_000, "limit of 100 levels"),
        ("c.gin", "train.lr = 0.1", "load another format in a Python base"),
        ("c.py", "a = 1\nb = (", "c.py:2: not valid Python"),
        ("c.py", "a = 1\nb = open('absent')", "c.py:2: running this Python file raised FileNotFoundError"),
        ("c.py", "raise SystemExit(0)", "raised SystemExit"),
        ("c.py", "def get_config(): ...", "like c.py:NAME"),
        ("c.py:confg", "config = {}", "Did you mean 'config'?"),
        ("c.py:f", "def f(): ...", "expected a dict, or a function that returns one; got None"),
        ("c.py:c", "c = {'model': {'act': abs}}", "model.act: <built-in function abs> is not plain data"),
        ("c.py:c", "c = {}\nc['c'] = c", "limit of 100 levels"),
        ("c.py:c", "c = {'a': range(10 ** 12)}", "limit of 10,000 values"),
    ],
    ids=lambda text: text[:20],
)
def test_errors_name_the_format_and_the_cause(low_limits, base_of, name, text, expected):
    with pytest.raises(InputError) as caught:
        base_of(name, text)
    assert expected in str(caught.value)


def test_a_python_base_says_what_it_leaves_out_or_nests(base_of, warned):
    assert base_of("c.py", "thing = object()\nconfig = {'lr': 1}") == {"config": {"lr": 1}}
    assert "thing is left out" in warned[0]
    assert "write c.py:config" in warned[1]


def test_a_python_base_runs_in_the_searchs_folder_and_leaves_no_trace(base_of, project, capsys):
    before = list(sys.path), list(sys.argv)
    for width in (1, 22):
        (project.folder / "common.py").write_text(f"width = {width}")
        assert base_of("c.py", "from common import *\nprint('hello')\nopen('common.py').close()") == {"width": width}
    assert (sys.path, sys.argv) == before
    assert capsys.readouterr().out == ""


def test_a_search_file_may_be_toml_but_is_never_run(project):
    toml = project.folder / "search.toml"
    toml.write_text(
        f'task = "{SCRIPTED["task"]}"\nbase = {{x = 1}}\nobjective = {{metric = "score", mode = "max"}}\n'
        'search.trials = 2\nloop.length = "1 epoch"\n[space]\n"allocate|x" = [1, 2]\n'
    )
    assert load_search(toml).configs.space.size == 2
    with pytest.raises(InputError, match="not Python"):
        load_search(project.folder / "scripted.py")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'[environment.variables]\nTOKEN = "x"', True),
        (b'[environment.variables]\nTOKEN = "x', True),
        (b'[environment]\nvariables = {TOKEN = "x"}', True),
        (b'[environment]\nvariables = ["TOKEN"]', False),
        (b"environment = 1\nvariables = 2", False),
    ],
)
def test_secrets_in_toml_are_recognised(content, expected):
    assert gives_values_to_variables(content) == expected
