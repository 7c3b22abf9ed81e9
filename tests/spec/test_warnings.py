"""Configs as people write them for other tools: each is read as meant, or gets a warning or an error."""

import json

import pytest

from tests.support import ROOT
from tuner.cli.check import check_lines, samples
from tuner.spec.files.document import MAX_WARNINGS
from tuner.spec.files.writer import as_yaml
from tuner.spec.search_file import load_search

BASE = "base: {lr: 0.1, betas: [0.9, 0.99], kind: adam}\n"
MISREAD_VALUES = [
    ("None", "Write null"),
    ("-inf", "-.inf"),
    ("float('nan')", ".nan"),
    ("(0.9, 0.99)", "a list in brackets"),
    ("(224,)", "a list in brackets"),
    ("interval(1, 2)", "{uniform: [low, high]}"),
    ("0.001 // by hand", "Write the value alone"),
    ("false# slow", "Write the value alone"),
    ("0.001,", "Write the value alone"),
    ("0,001", "decimal point"),
    ("2**-10", "no arithmetic"),
    ("1/255", "no arithmetic"),
    ("int(64 * 0.5)", "no arithmetic"),
    ("1e\N{MINUS SIGN}4", "plain hyphen"),
]


@pytest.mark.parametrize(("written", "fix"), MISREAD_VALUES)
def test_a_value_in_another_spelling_gets_a_warning_unless_it_is_quoted(load, project, warned, written, fix):
    file = project.folder / "base.yaml"
    file.write_text(f"a: 1\nb: {written}", "utf-8")
    load("base: base.yaml")
    (warning,) = warned
    assert "base.yaml:2: base.b" in warning
    assert fix in warning

    for quoted in (f'b: "{written}"', as_yaml({"b": written})):
        file.write_text(quoted, "utf-8")
        assert load("base: base.yaml").configs.base == {"b": written}
    assert warned == [warning]


def test_ordinary_text_gets_no_warning(load, warned):
    texts = ["none", "2024-01-05", "2024/01/05", "1.2.3", "12:30", "cuda:0", "data/1/2", "nn.ReLU()", "train[:10%]"]
    texts += ["info", "a (small) model", "red, green", "3x3", "1-2", "s3://a/b", "${k0}", "${n}_${n}", "run-${n}"]
    load("base:\n  n: 1\n" + "".join(f"  k{index}: {text}\n" for index, text in enumerate(texts)))
    for file in [*ROOT.glob("search_spaces/*/search.yaml"), ROOT / "tuner/cli/starter/search.yaml"]:
        load_search(file, warn=warned.append)
    assert warned == []


@pytest.mark.parametrize(
    ("override", "fix"),
    [
        ("space.allocate|lr='tag(log, interval(1e-4, 1))'", "{loguniform: [low, high]}"),
        ("space.allocate|lr=int(interval(1, 8))", "{int: [low, high]}"),
        ("space.allocate|lr=tune.loguniform(1e-4, 1)", "{loguniform: [low, high]}"),
        ("space.allocate|kind=choice(adam, sgd)", "{choice: [a, b]}"),
        ("space.allocate|kind=adam,sgd", "[adam,sgd]"),
        ("space.allocate|lr=0.1,0.2", "a list in brackets"),
        ("space.allocate|lr=0.1..0.5", "{uniform: [low, high]}"),
        ("space.allocate|lr=[None, 0.5]", "Write null"),
        ("space.allocate|lr=['1e-3', 0.5]", "Remove the quotes"),
        ("runs=[{allocate|lr: {values: [1, 2]}}]", "{choice: [a, b]}"),
        ("runs=[{allocate|lr: None}]", "Write null"),
        ("base.lr=None", "Write null"),
        ("base={lr:0.1}", "Write `lr: 0.1`"),
        ("base={wandb_version: 1, lr: {value: 0.1}}", "is not unwrapped"),
    ],
)
def test_ranges_and_values_of_other_tools_get_one_warning(load, warned, override, fix):
    load(BASE, override)
    (warning,) = warned
    assert warning.startswith("command line: ")
    assert fix in warning


@pytest.mark.parametrize("written", ["{values: [1, 2]}", "{min: 1, max: 8}", "{type: float, low: 0, high: 1}"])
def test_a_distribution_of_another_tool_is_an_error_that_shows_ours(errors_of, written):
    assert "Write {uniform: [low, high]}" in errors_of(BASE, f"space.allocate|lr={written}")


@pytest.mark.parametrize(
    ("name", "text", "fix"),
    [
        ("c.yaml", "defaults: [common, _self_]", "--cfg job"),
        ("c.yaml", "_BASE_: common.yaml", "base: [common.yaml, THIS_FILE]"),
        ("c.yaml", "model: {extends: [./common.yaml]}", "composed config"),
        ("c.toml", 'include = "common.yaml"', "composed config"),
        ("c.py", "_base_ = ['common.yaml']\nlr = 1", "composed config"),
    ],
)
def test_inheritance_gets_a_warning_until_its_files_are_in_the_base(load, project, warned, name, text, fix):
    (project.folder / "common.yaml").write_text("width: 64")
    (project.folder / name).write_text(text)
    load(f"base: {name}")
    assert load(f"base: [common.yaml, {name}]").configs.base["width"] == 64
    (warning,) = warned
    assert fix in warning


def test_keys_that_only_look_like_inheritance_get_no_warning(load, warned):
    load("base: {defaults: {lr: 1}, base: 10, include: [bias], parent: resnet, data: data.json}")
    load("base: {defaults: [_self_, {override hydra/launcher: basic}]}")
    assert warned == []


def test_relative_references_resolve_after_injection(load, warned):
    spec = load("""
base:
  seed: 3
  model:
    width: 1
    hidden: ${.width}
    layers: [{size: '${...width}', name: 'l${.size}-${....seed}'}, '${.0.size}']
  alias: ${model.layers}
space: {allocate|width: 64}
""")
    layers = [{"size": 64, "name": "l64-3"}, 64]
    assert samples(spec, 1)[0].config == {
        "seed": 3,
        "model": {"width": 64, "hidden": 64, "layers": layers},
        "alias": layers,
    }
    assert warned == []


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("${widht}", "names no key of the base. Did you mean 'width'?"),
        ("run-${..width}", "names no key"),
        ("${eval:'${width} * 4'}", "resolvers are not run"),
        ("${oc.env:HOME}/data", "resolvers are not run"),
        ("${sizes.${width}}", "a reference inside another"),
        ("${width} * 4", "the text '8 * 4'"),
        ("(${width}+1)//2", "the text '(8+1)//2'"),
        ("1e-${width}", "the text '1e-8'"),
        ("${width", "never closed"),
        ("???", "still to be given"),
    ],
)
def test_a_reference_that_leaves_text_gets_one_warning(load, warned, written, expected):
    load(f"base:\n  width: 8\n  n: 1\n  value: {written}\n  alias: ${{value}}\nspace: {{allocate|n: [1, 2, 3]}}")
    (warning,) = warned
    assert "search.yaml:8: base.value: " in warning
    assert expected in warning


def test_a_value_that_every_trial_replaces_gets_no_warning(load, warned):
    load("base: {lr: '???', width: '${eval:1}'}\nspace: {allocate|lr: [1, 2], allocate|width: 8}")
    assert warned == []


def test_many_warnings_are_cut_short(load, warned):
    load("base:\n" + "".join(f"  key{index}: None\n" for index in range(MAX_WARNINGS + 5)))
    assert warned[MAX_WARNINGS:] == ["More warnings are not shown."]


@pytest.mark.slow
def test_commands_print_warnings_apart_from_their_json(load, project):
    load("base: {clip: None}")
    done = project.call("tuner", "check", "search.yaml", "--json")
    assert done.stderr.startswith("warning: search.yaml:5: base.clip: 'None' is read as text")
    assert json.loads(done.stdout)["samples"][0]["config"] == {"clip": "None"}


def test_settings_in_quotes_mean_the_same_as_without(load):
    text = """
base: {lr: 1, n: 1}
objective: {metric: "1", mode: max}
search: {trials: <5>, seed: <1>, target: <1e-3>, halving: {factor: <2>}}
loop: {length: 2 epochs, accumulate: <2>, clip_norm: <0.5>, compile: <true>}
plateau: <false>
resources: {gpu: <0.5>, cpu: <2>}
repeats: {folds: <3>}
space: {allocate|lr: {normal: [<0>, <1>], low: <0>}, allocate|n: {int: [<1>, <9>]}}
"""
    plain = load(text.replace("<", "").replace(">", ""))
    quoted = load(text.replace("<", '"').replace(">", '"'))
    assert quoted.settings == plain.settings
    assert quoted.settings.objective.metric == "1"
    assert [(sample.config, sample.loop) for sample in samples(quoted, 3)] == [
        (sample.config, sample.loop) for sample in samples(plain, 3)
    ]


@pytest.mark.parametrize("written", ['"one"', '"1.5"', '"-1"', '"true"'])
def test_quotes_do_not_make_a_bad_setting_valid(errors_of, written):
    assert "search.seed: expected" in errors_of("", f"search.seed={written}")


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("{quniform: [3, 9, 2]}", "4, 6, 8"),
        ("{qloguniform: [0.15, 0.4, 0.1]}", "0.2, 0.3, 0.4"),
        ("{normal: [0, 1], low: -0.9, high: 0.9, step: 0.5}", "-0.5, 0, 0.5"),
        ("{quniform: [1, 1e9, 8]}", "8, 16, 24, ..., 1000000000 (125,000,000 values)"),
    ],
)
def test_check_shows_the_values_of_a_range_with_a_step(load, written, shown):
    assert f"  allocate|lr: {shown}" in check_lines(load(BASE, f"space.allocate|lr={written}"), 1)
