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
    assert "-  lr: 1e-3   # start small\n+  lr: 0.02   # start small\n" in result.stdout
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
    assert apply("other.yaml", "base: {critic: {width: 1}}\n")[0] == "base: {critic: {width: 16}}\n"
    two = "a: {critic: {width: 1}}\nb: {critic: {width: 1}}\n"
    assert "could be any of a.critic.width, b.critic.width" in apply("two.yaml", two, code=2)[1].stderr
    assert "only YAML, JSON and TOML" in apply("c.py", "lr = 1\n", code=2)[1].stderr
    assert "c.json:1" in apply("c.json", "{", code=2)[1].stderr
