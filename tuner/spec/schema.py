"""The search file's JSON Schema, for completion in editors."""

from __future__ import annotations

from typing import Any

from tuner.spec.settings.blocks import Loop, Settings
from tuner.spec.space.distribution_syntax import ARGUMENTS, PRIOR_OPTIONS, PRIORS

# Editors that follow YAML 1.1 read 1e-4 as text, so a number may be spelt as one.
_NUMBER = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^[-+]?[\d_.]+([eE][-+]?\d+)?$"}]}
_ENTRIES = {"$ref": "#/$defs/Entries"}


def _object(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    """Returns the schema of a mapping that has these keys and no others."""
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def _distribution_schema() -> dict[str, Any]:
    forms = [
        {"not": {"type": "object"}},
        _object({"value": {}}, "value"),
        _object({"choice": {"type": "array", "minItems": 1}, "weights": {"type": "array", "items": _NUMBER}}, "choice"),
    ]
    for kind, names in ARGUMENTS.items():
        arguments = {"type": "array", "items": _NUMBER, "minItems": len(names), "maxItems": len(names)}
        properties: dict[str, Any] = {kind: {**arguments, "description": f"[{', '.join(names)}]"}}
        if kind in PRIORS:
            properties |= dict.fromkeys(PRIOR_OPTIONS, _NUMBER)
        forms.append(_object(properties, kind))
    return {"anyOf": forms}


def _entries_schema() -> dict[str, Any]:
    """Returns the schema of `space`, which is also that of each branch in it."""
    branches = _object({"choice": {"type": "array", "items": _ENTRIES, "minItems": 1}}, "choice")
    return {
        "type": ["object", "null"],
        "patternProperties": {r"^allocate\|.": _distribution_schema(), r"^nested\|.": {"anyOf": [_ENTRIES, branches]}},
        "additionalProperties": False,
    }


def _loop_schema() -> dict[str, Any]:
    """Returns the schema of `loop`, in which any setting may also be a reference."""
    loop = Loop.model_json_schema(mode="serialization")
    reference = {"type": "string", "pattern": r"\$\{"}
    for key, form in loop["properties"].items():
        loop["properties"][key] = {"anyOf": [form, reference], "description": form.get("description", "")}
    del loop["required"]  # only a Task needs a length, and a schema cannot tell it from a function
    return loop


def _run_schema() -> dict[str, Any]:
    return {**_object({"name": {"type": ["string", "number"]}}), "patternProperties": {r"^allocate\|.": {}}}


def _allow_boolean(block: dict[str, Any], key: str) -> None:
    block["properties"][key]["anyOf"].append({"type": "boolean"})


def search_file_schema() -> dict[str, Any]:
    """Returns the JSON Schema that `tuner schema` prints."""
    schema = Settings.model_json_schema(mode="serialization")
    definitions = schema["$defs"]
    definitions["Entries"] = _entries_schema()
    _allow_boolean(schema, "plateau")
    definitions["Objective"]["required"].remove("metric")  # an Optuna objective needs none, and may list its modes
    mode = definitions["Objective"]["properties"]["mode"]
    definitions["Objective"]["properties"]["mode"] = {"anyOf": [mode, {"type": "array", "items": mode}]}
    _allow_boolean(definitions["Search"], "halving")
    _allow_boolean(definitions["Search"], "confirm")
    for tracker in ("comet", "wandb", "mlflow"):
        _allow_boolean(definitions["Tracking"], tracker)
    schema["properties"] |= {
        "name": {"type": ["string", "number"], "description": "The run is <storage>/<name>"},
        "task": {"type": "string", "pattern": ":", "description": "file.py:Class or package.module:Class"},
        "command": {"type": ["string", "array"], "description": "In place of task, like python train.py ${args}"},
        "base": {"type": ["string", "array", "object"], "description": "A file, a mapping, or a list merged in order"},
        "space": _ENTRIES,
        "constraints": {"type": ["array", "string"], "items": {"type": "string"}},
        "runs": {"type": "array", "items": _run_schema(), "description": "Tried first, in order"},
        "loop": _loop_schema(),
        "storage": {"type": "string", "default": "runs", "description": "A folder or a URI"},
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "tuner search file",
        "required": ["objective"],
        "oneOf": [{"required": ["task"]}, {"required": ["command"]}, {"required": ["optuna"]}],
        "patternProperties": {"^x-": {}},
    }
