import jsonschema
import pytest

from tests.support import ROOT
from tuner.cli.check import samples
from tuner.errors import InputError
from tuner.spec.files.reader import read_file
from tuner.spec.schema import search_file_schema
from tuner.spec.search_file import load_search

BASE = "base: {lr: 0, model: {lr: 0, layers: [{width: 1}, {width: 2}]}, sizes: [1, 2], low: 0, high: 1}\n"


@pytest.mark.parametrize(
    ("space", "root", "inner", "widths"),
    [
        ("{allocate|lr: 5}", 5, 5, [1, 2]),
        ("{allocate|/lr: 5}", 5, 0, [1, 2]),
        ("{allocate|model.lr: 6, allocate|lr: 5}", 5, 6, [1, 2]),
        ("{allocate|/lr: 6, allocate|lr: 5}", 6, 5, [1, 2]),
        ("{allocate|width: 9}", 0, 0, [9, 9]),
        ("{allocate|layers.1.width: 9}", 0, 0, [1, 9]),
        ("{nested|a: {allocate|lr: 6}, allocate|lr: 5}", 6, 6, [1, 2]),
        ("{nested|a: {allocate|lr: 6}, allocate|model.lr: 5}", 6, 5, [1, 2]),
        ("{allocate|lr: 0.25}", 0.25, 0.25, [1, 2]),
    ],
)
def test_injection(load, space, root, inner, widths):
    (sample,) = samples(load(f"{BASE}space: {space}"), 3)
    model = sample.config["model"]
    assert (sample.config["lr"], model["lr"], [layer["width"] for layer in model["layers"]]) == (root, inner, widths)


def test_injection_does_not_leak_through_an_anchor(load):
    spec = load("base: {a: &shared {lr: 1}, b: *shared, c: {<<: *shared}}\nspace: {allocate|a.lr: 2}")
    assert samples(spec, 1)[0].config == {"a": {"lr": 2}, "b": {"lr": 1}, "c": {"lr": 1}}


def test_references_resolve_after_injection(load):
    spec = load("""
base:
  train: {epochs: 1, sizes: [4, 5]}
  alias: ${train}
  through: ${alias.sizes.1}
  text: run-${train.epochs}-${other:x}
  foreign: ${to_dict:${train.sizes}}
  unknown: ${HOME}
space: {allocate|epochs: 7}
loop:
  length: ${train.epochs} epochs
""")
    (sample,) = samples(spec, 1)
    assert sample.loop["length"] == "7 epochs"
    assert sample.config == {
        "train": {"epochs": 7, "sizes": [4, 5]},
        "alias": {"epochs": 7, "sizes": [4, 5]},
        "through": 5,
        "text": "run-7-${other:x}",
        "foreign": "${to_dict:${train.sizes}}",
        "unknown": "${HOME}",
    }


def test_bases_merge_in_order_and_overrides_come_last(load, project):
    (project.folder / "a.yaml").write_text("m: {x: 1, y: 1, list: [1, 2]}\nlr: 1")
    spec = load(
        "base: [a.yaml, {m: {y: 2, list: [3]}}]",
        "base.lr=1e-3",
        "search.trials=60",
        "space.allocate|m.x=[4]",
        "plateau.patience=2",
    )
    assert samples(spec, 1)[0].config == {"m": {"x": 4, "y": 2, "list": [3]}, "lr": 1e-3}
    assert (spec.settings.search.trials, spec.settings.plateau.patience) == (60, 2)


def test_paths_follow_the_file_or_the_working_directory(load, project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load("storage: out").location == str(project.folder / "out" / "project")
    assert load("", "storage=out", "name=007").location == str(tmp_path / "out" / "007")


def test_constraints_take_paths_or_keys_of_the_space(load):
    spec = load(
        f"{BASE}space: {{allocate|width: {{int: [1, 99]}}}}\n"
        "constraints: ['width % 7 == 0 and model.layers.0.width > 1e1']"
    )
    assert {sample.params["width"] for sample in samples(spec, 99)} == set(range(14, 99, 7))


def test_runs_keep_the_base_and_may_leave_the_space(load):
    spec = load(
        f"{BASE}space: {{allocate|low: [0, 0.5]}}\nruns: [{{name: a, allocate|sizes: [7]}}, {{allocate|low: 9}}]"
    )
    assert [(run.name, run.config["sizes"], run.config["low"], run.point) for run in spec.runs] == [
        ("a", [7], 0, {"low": 0.25}),
        (None, [1, 2], 9, None),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            BASE + "space: {allocate|widht: 1}",
            "search.yaml:6: space.allocate|widht: 'widht' reaches no key of the base. Did you mean 'width'?",
        ),
        (BASE + "space: {allocate|sizes: [1, 2]}", "ambiguous"),
        (BASE + "space: {allocate|accumulate: [1, 2]}", "Did you mean 'loop.accumulate'?"),
        (
            BASE + "space: {allocate|loop.accumulate: [1, 0]}",
            "space.allocate|loop.accumulate: expected greater than or equal to 1",
        ),
        (BASE + "space: {lr: 1}", "Did you mean 'allocate|lr'?"),
        (BASE + "space: {nested|a: {allocate|lr: 1}, nested|b: {allocate|lr: 2}}", "neither wins"),
        (
            BASE + "space: {allocate|low: {uniform: [2, 3]}}\nconstraints: [low < high]",
            "`low < high` rules out the most",
        ),
        (BASE + "constraints: [lwo < high]", "Did you mean 'low'?"),
        (BASE + "constraints: [low + 1]", "not true or false"),
        (BASE + "constraints: [\"open('x') == 1\"]", "cannot call 'open'"),
        (BASE + "constraints: [low < high]\nruns: [{allocate|low: 5}]", "runs.0: this run breaks the constraint"),
        (BASE + "runs: [{allocate|lr: {uniform: [0, 1]}}]", "one value, not a range"),
        ("base: {a: '${b}', b: '${a}'}", "go round in a circle"),
        (
            "base: {a0: xxxx, " + ", ".join(f"a{i + 1}: '${{a{i}}}${{a{i}}}'" for i in range(40)) + "}",
            "references expand past",
        ),
        ("base: bsae.yaml", "cannot read"),
        ("loop: {length: 20}", "loop.length: expected a positive number with a unit"),
        ("loop: {lenght: 2 epochs}", "Did you mean 'length'?"),
        ("```", "at '`' in column 1"),
        ("name: ../elsewhere", "cannot name a folder"),
        ("repeats: {folds: 2, seeds: 2}", "Keep one"),
        ("resources: {gpu: 1.5}", "a fraction below 1"),
        ("tracking: {comet: {projet: x}}", "Did you mean 'project'?"),
    ],
    ids=lambda text: text[-40:],
)
def test_errors(low_limits, errors_of, text, expected):
    assert expected in errors_of(text)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("base.lrr=1", "command line: base.lrr: there is no 'lrr' to set. Did you mean 'lr'?"),
        ("search.trials=null", "a limit is required"),
        ("search.trials=true", "command line: search.trials: expected a valid integer"),
        ("search.method=grid", "a grid cannot list a continuous range"),
        ("search.method=queue", "there are none"),
        ("task=missing.py:X", "cannot read"),
        ("trials", "expected KEY=VALUE"),
    ],
)
def test_errors_in_overrides(errors_of, override, expected):
    assert expected in errors_of(BASE + "space: {allocate|lr: {uniform: [0, 1]}}", override)


def test_all_errors_come_together(project):
    project.file.write_text(
        "task: scripted.py:Scriptde\nobjective: {metric: a, mode: maximise}\nbase: {lr: 1, lr: 2}\n"
        "space:\n  allocate|lr: {loguniform: [-3, -1]}\n  allocate|rl: 1\nloop: {length: 3}\nserach: {}\n"
    )
    with pytest.raises(InputError) as caught:
        load_search(project.file)
    assert [(fault.place.line, fault.key) for fault in caught.value.faults] == [
        (None, "search"),
        (1, "task"),
        (2, "objective.mode"),
        (3, "base.lr"),
        (5, "space.allocate|lr"),
        (6, "space.allocate|rl"),
        (7, "loop.length"),
        (8, "serach"),
    ]


@pytest.mark.parametrize(
    "file",
    [*ROOT.glob("search_spaces/*/search.yaml"), ROOT / "tuner/cli/starter/search.yaml"],
    ids=lambda file: file.parent.name,
)
@pytest.mark.slow
def test_the_examples_are_valid_and_fit_the_schema(file):
    assert len(samples(load_search(file), 5)) == 5
    data = read_file(file).data
    jsonschema.validate(data, search_file_schema())
    for wrong in (
        {"serach": {}},
        {"space": {"allocate|lr": {"uniform": [1]}}},
        {"loop": {"length": "1 epoch", "precision": "fp8"}},
    ):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(data | wrong, search_file_schema())
