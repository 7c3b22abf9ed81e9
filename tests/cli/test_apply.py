import json

import pytest

TOKEN = "hf_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3h"
BASE = f"""\
# The model.
optimizer:
  lr: 1e-3   # start small
  name: adam
critic: {{lr: "${{optimizer.lr}}", width: 8}}
label: lr-${{optimizer.lr}}
epochs: 3
hub: {{name: a, hf_token: {TOKEN}}}
"""


@pytest.fixture
def apply(project, tuner_command):
    """Runs a search whose winner has an `lr` of 0.02, and applies it to a file with this text."""
    (project.folder / "base.yaml").write_text(BASE)
    (project.folder / "plain.py").write_text("def train(config):\n    return config['optimizer']['lr']\n")
    winner = {"allocate|lr": 0.02, "allocate|width": 16, "allocate|hub": {"name": "b", "hf_token": TOKEN}}
    search = {"task": "plain.py:train", "base": "base.yaml", "objective": {"metric": "score", "mode": "max"}}
    project.write(search, search={"method": "queue"}, runs=[{"name": "baseline"}, winner]).inline()

    def call(name, text, *options, code=0):
        file = project.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        result = tuner_command("best", project.run, "--apply", name, *options, code=code)
        assert TOKEN not in result.output
        return file.read_text(), result

    return call


def test_the_base_gets_the_winners_values_and_keeps_its_references_and_secrets(apply):
    text, result = apply("base.yaml", BASE)
    assert text == BASE.replace("1e-3", "0.02").replace("width: 8", "width: 16").replace("name: a,", "name: b,")
    assert " optimizer:\n-  lr: 1e-3   # start small\n+  lr: 0.02   # start small\n   name: adam\n" in result.stdout
    assert "--name NEW" in result.stdout
    assert result.stderr == ""
    assert "already has the values" in apply("base.yaml", text)[1].stdout
    assert apply("base.yaml", text, "--trial", 0)[0] == BASE.replace("1e-3", "0.001")


def test_keys_without_a_place_are_named_and_the_others_written(apply):
    text, result = apply("c.toml", "epochs = 5\nhub = {name = 'a'}\n[optimizer]\nlr = 1\n", "--json")
    assert text == "epochs = 5\nhub = {name = 'a'}\n[optimizer]\nlr = 0.02\n"
    assert json.loads(result.stdout)["number"] == 1
    assert "c.toml: critic.width: cannot be placed, since the file has no such key. Set it to 16" in result.stderr
    assert "hub: cannot be placed, since it is a secret" in result.stderr
    assert "other values for epochs" in result.stderr

    assert "`defaults`" in apply("conf/config.yaml", "defaults: [{optimizer: adam}]\n", code=2)[1].stderr
    assert apply("conf/optimizer/adam.yaml", "lr: 1\n")[0] == "lr: 0.02\n"
    search = "space: {}\nbase: {critic: {width: 1}}\n"
    assert apply("other.yaml", search)[0] == search.replace("1", "16")
    assert "only YAML, JSON and TOML" in apply("c.py", "lr = 1\n", code=2)[1].stderr
    assert "c.json:1" in apply("c.json", "{", code=2)[1].stderr


@pytest.fixture
def winner(project, tuner_command):
    """Runs a search whose one trial has these values. Returns a function that applies it to a file with a text."""
    (project.folder / "plain.py").write_text("def train(config):\n    return 1\nprint('score 1')\n")

    def call(name, text, code=0):
        file = project.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        result = tuner_command("best", project.run, "--apply", name, code=code)
        return file.read_text(), result.stderr, result.stdout

    def search(values, **settings):
        trains = {} if "command" in settings else {"task": "plain.py:train"}
        space = {f"allocate|{key}": {"value": value} for key, value in values.items()}
        whole = {"objective": {"metric": "score", "mode": "max"}, "space": space, "search": {"trials": 1}}
        project.write(whole | trains | settings).inline()
        return call

    return search


def test_a_tuned_group_and_the_keys_under_it_are_each_written_or_named(winner):
    apply = winner({"optimizer": "sgd", "optimizer.lr": 0.2, "seed": 5})
    text, warnings, _ = apply("conf/config.yaml", "defaults:\n  - optimizer: adam\n  - data: a\nseed: 0\n")
    assert text == "defaults:\n  - optimizer: sgd\n  - data: a\nseed: 5\n"
    assert "optimizer.lr: cannot be placed" in warnings
    assert apply("conf/optimizer/sgd.yaml", "lr: 1\nseed: 0\n")[0] == "lr: 0.2\nseed: 0\n"
    assert "tuned for optimizer=sgd" in apply("conf/optimizer/adam.yaml", "lr: 1\n", code=2)[1]
    assert "only keys under data" in apply("conf/data/a.yaml", "seed: 0\n", code=2)[1]
    assert apply("conf/data/b.yaml", "# @package _global_\nseed: 0\n")[0] == "# @package _global_\nseed: 5\n"

    text, warnings, _ = apply("flat.yaml", "optimizer: adam\n")
    assert (text, "Set it to 0.2" in warnings) == ("optimizer: sgd\n", True)
    text, warnings, _ = apply("nested.yaml", "optimizer: {lr: 1}\n")
    assert (text, "Set it to sgd" in warnings) == ("optimizer: {lr: 0.2}\n", True)


def test_a_value_goes_only_to_its_own_path(winner):
    apply = winner({"lr": 0.5, "sched.lr.init": 0.2, "dropout": 0.3, "batch-size": 5})
    before = "lr: 1\nsched: {lr: {init: 3, step: 2}}\nteacher: {dropout: 0}\nbatch_size: 4\npassword: ab1\n"
    text, warnings, diff = apply("c.yaml", before)
    assert text == "lr: 0.5\nsched: {lr: {init: 0.2, step: 2}}\nteacher: {dropout: 0}\nbatch_size: 5\npassword: ab1\n"
    assert "its teacher.dropout may mean something else. Set it to 0.3" in warnings
    assert " password: <secret:" in diff


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "{width: 128, depth: 4, act: relu}"),
        ({"base": {"model": {"width": 1, "depth": 4}}}, "{width: 128, act: relu}"),
        pytest.param(
            {"base": {"model": {"width": 1, "depth": 4}}, "command": "python plain.py ${args_no_hyphens}"},
            "{width: 128, depth: 4, act: relu}",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_key_is_deleted_only_if_the_winner_trained_without_it(winner, settings, expected):
    apply = winner({"model": {"width": 128}}, **settings)
    text, warnings, _ = apply("c.yaml", "model: {width: 32, depth: 4, act: relu}\n")
    assert text == f"model: {expected}\n"
    assert "model.act, which the tuned mapping lacks" in warnings
