"""What programs and search files can rely on: functions, classes, arguments, flags, keys and JSON fields.

pinned/surface.txt lists what has been released, a line for each thing. Lines may be added, and none may go. At a
release, add what is new:

    python -m tests.test_public_surface
"""

import inspect
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tuner
from tuner.cli import main, run

FLOOR = Path(__file__).parent / "pinned" / "surface.txt"
FIXTURE = Path(__file__).parent / "fixtures" / "format-1"
# These fields hold the user's own keys.
FREE_FORM = {"params", "config", "final", "landings"}


def arguments(name, function):
    """A call stays valid if each argument keeps its name, its position and its default."""
    yield name
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name} takes {parameter.kind.description} arguments"
            continue
        yield f"{name} takes {parameter.name}"
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at position {position}"
        if parameter.default is not parameter.empty:
            yield f"{name} takes {parameter.name} with default {parameter.default!r}"


def members(name, cls):
    yield name
    if issubclass(cls, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in cls.__mro__ if base.__module__ == "builtins")
        return
    if cls not in (tuner.Task, tuner.Trial):  # users do not construct these
        yield from arguments(name, cls)
    else:
        assigned = re.findall(r"^ +self\.([a-z]\w*)(?::.*)? = ", inspect.getsource(cls), re.MULTILINE)
        yield from (f"{name}.{attribute}" for attribute in (*assigned, *inspect.get_annotations(cls)))
    for attribute, member in inspect.getmembers(cls):
        if attribute.startswith("_"):
            continue
        if inspect.isfunction(member):
            yield from arguments(f"{name}.{attribute}", member)
        else:
            yield f"{name}.{attribute}"


def python_names():
    for name in tuner.__all__:
        thing = getattr(tuner, name)
        describe = members if inspect.isclass(thing) else arguments
        yield from describe(f"python: tuner.{name}", thing)


def flags():
    commands = {f"tuner {name}": command for name, command in main.app.commands.items()}
    commands["tune-run"] = run.app
    for name, command in commands.items():
        yield f"command: {name}"
        positional = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        yield from (f"command: {name} takes argument {position + 1}" for position in range(len(positional)))
        for option in command.params:
            if option not in positional:
                yield from (f"command: {name} {flag}{'' if option.is_flag else ' VALUE'}" for flag in option.opts)


def command_json(*words):
    command = [sys.executable, "-m", "tuner.cli.main", *map(str, words)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def search_file_keys(schema, node, path, seen=()):
    if "$ref" in node and node["$ref"] not in seen:
        definition = schema["$defs"][node["$ref"].rpartition("/")[2]]
        yield from search_file_keys(schema, definition, path, (*seen, node["$ref"]))
    for value in node.get("enum", ()):
        yield f"{path} may be {value!r}"
    for form in node.get("anyOf", ()):
        yield from search_file_keys(schema, form, path, seen)
    if isinstance(node.get("items"), dict):
        yield from search_file_keys(schema, node["items"], f"{path}[]", seen)
    for key, child in (node.get("properties", {}) | node.get("patternProperties", {})).items():
        yield f"{path}/{key}"
        yield from search_file_keys(schema, child, f"{path}/{key}", seen)


def fields(path, value):
    if isinstance(value, list):
        for item in value:
            yield from fields(f"{path}[]", item)
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in FREE_FORM:
                yield from fields(f"{path}.{key}", item)


def json_fields(folder):
    project = shutil.copytree(FIXTURE, Path(folder, "project"))
    yield from fields("json: status", command_json("status", project / "runs" / "project", "--json"))
    yield from fields("json: best", command_json("best", project / "runs" / "project", "--json"))
    search = {
        "task": "noisy.py:Noisy",
        "base": {"x": 0},
        "space": {"allocate|x": {"uniform": [0, 1]}},
        "runs": [{"name": "baseline"}],
        "objective": {"metric": "score", "mode": "max"},
        "loop": {"length": "1 epoch"},
        "repeats": {"seeds": 2},
        "search": {"method": "random", "trials": 2, "retries": 1},
    }
    file = project / "other.json"
    file.write_text(json.dumps(search))
    yield from fields("json: check", command_json("check", file, "--json"))
    scores = iter([float("nan")])  # one divergence, so that a trial has restarts
    yield from fields("json: simulate", tuner.simulate(file, lambda *_: next(scores, 1.0)))


def surface(folder):
    schema = command_json("schema")
    return {*python_names(), *flags(), *search_file_keys(schema, schema, "file: "), *json_fields(folder)}


def test_all_that_was_released_is_still_offered(tmp_path):
    assert sorted(set(FLOOR.read_text().splitlines()) - surface(tmp_path)) == []


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = surface(scratch).union(FLOOR.read_text().splitlines())
    FLOOR.write_text("".join(f"{line}\n" for line in sorted(lines)))
