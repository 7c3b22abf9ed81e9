"""The search file's JSON Schema, for completion in editors."""

from __future__ import annotations

from typing import Any

from tuner.spec.distributions import ARGUMENTS, PRIOR_OPTIONS
from tuner.spec.settings import Loop, Settings

# Editors that follow YAML 1.1 read 1e-4 as text, so a number may be spelt as one.
_NUMBER = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^[-+]?[\d_.]+([eE][-+]?\d+)?$"}]}
_ENTRIES = {"$ref": "#/$defs/Entries"}


def _only(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def _distribution() -> dict[str, Any]:
    forms = [_only({"value": {}}, "value"), _only({"choice": {"type": "array", "minItems": 1}}, "choice")]
    for kind, names in ARGUMENTS.items():
        arguments = {"type": "array", "items": _NUMBER, "minItems": len(names), "maxItems": len(names)}
        options = dict.fromkeys(PRIOR_OPTIONS if kind.endswith("normal") else (), _NUMBER)
        forms.append(_only({kind: {**arguments, "description": f"[{', '.join(names)}]"}, **options}, kind))
    return {"anyOf": [{"not": {"type": "object"}}, *forms]}


def search_file_schema() -> dict[str, Any]:
    schema = Settings.model_json_schema(mode="serialization")
    definitions = schema["$defs"]
    loop = Loop.model_json_schema(mode="serialization")
    reference = {"type": "string", "pattern": r"\$\{"}
    loop["properties"] = {
        key: {"anyOf": [form, reference], "description": form.get("description", "")}
        for key, form in loop["properties"].items()
    }
    for block, key in ((schema, "plateau"), (definitions["Search"], "halving"), (definitions["Tracking"], "comet")):
        block["properties"][key]["anyOf"].append({"type": "boolean"})
    branches = _only({"choice": {"type": "array", "items": _ENTRIES, "minItems": 1}}, "choice")
    definitions["Entries"] = {
        "type": ["object", "null"],
        "patternProperties": {r"^allocate\|.": _distribution(), r"^nested\|.": {"anyOf": [_ENTRIES, branches]}},
        "additionalProperties": False,
    }
    run = {**_only({"name": {"type": ["string", "number"]}}), "patternProperties": {r"^allocate\|.": {}}}
    schema["properties"] |= {
        "name": {"type": ["string", "number"], "description": "The run is <storage>/<name>"},
        "task": {"type": "string", "pattern": ":", "description": "file.py:Class or package.module:Class"},
        "base": {"type": ["string", "array", "object"], "description": "A file, a mapping, or a list merged in order"},
        "space": _ENTRIES,
        "constraints": {"type": ["array", "string"], "items": {"type": "string"}},
        "runs": {"type": "array", "items": run, "description": "Tried first, in order"},
        "loop": loop,
        "storage": {"type": "string", "default": "runs", "description": "A folder or a URI"},
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "tuner search file",
        "required": ["task", "objective", "loop"],
        "patternProperties": {"^x-": {}},
    }
