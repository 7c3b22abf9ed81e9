"""Turns a command's words into one trial's arguments. W&B's macros give what its agent gives, where that works."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from tuner.errors import TaskError
from tuner.spec.commands.script_parser import HYDRA, ScriptParser
from tuner.spec.files.references import MISSING, Resolver, look_up
from tuner.spec.settings.blocks import Loop
from tuner.spec.space.injection import LOOP

MACRO = re.compile(r"(?P<escape>\$)?\$\{(?P<name>[^{}]*)\}")  # `$${x}` is the text `${x}`
ENVVAR = "envvar:"
_NAMED_VALUE = re.compile(r"(?:(?P<key>[^=$]+)=)?\$\{(?P<name>[^{}]*)\}")  # `--lr=${lr}`, `lr=${lr}` or `${lr}`
_OPTION = re.compile(r"--?[^\W\d][\w.-]*")

# The files that a command is given, in a folder within its trial's.
INPUTS_FOLDER = "inputs"
CONFIG_FILE = "config.yaml"
ARGS_FILE = "args.json"
WANDB_FILE = "wandb.yaml"
SPELLING_FILE = "spelling.json"  # only if the script's parser needed other arguments than the command had

# The macros that give arguments for each tuned value: as options, or as overrides with a prefix.
OPTION_FORMS = ("args", "args_no_equals", "args_no_boolean_flags")
_OVERRIDE_PREFIXES = {"args_no_hyphens": "", "args_append_hydra": "+", "args_override_hydra": "++"}
ARGUMENT_FORMS = (*OPTION_FORMS, *_OVERRIDE_PREFIXES)
# The macros that give one piece of text, and so can also stand inside an argument.
TEXT_MACROS = ("args_json", "args_json_file", "config_file", "trial_dir", "interpreter", "env", "hydra_stand_ins")


def macros_in(words: Iterable[str]) -> list[str]:
    """Returns the names of the macros in some words, in order."""
    return [match["name"].strip() for word in words for match in MACRO.finditer(word) if not match["escape"]]


def trial_variables(number: int, seed: int, repeat: int) -> dict[str, str]:
    """Returns the environment variables that tell a command its trial, its seed, and its fold or repeat."""
    return {"TUNER_TRIAL": str(number), "TUNER_SEED": str(seed), "TUNER_REPEAT": str(repeat)}


def tuned_values(params: Mapping[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Returns the values that `${args}` passes, by their keys in the space.

    Loop settings are ours, and are left out. A key that lies inside another is passed as a part of that one, which is
    how W&B passes nested parameters.

    Example:
        >>> tuned_values({"lr": 0.1, "adam": {}, "adam.eps": 1e-8}, {"lr": 0.1, "adam": {"eps": 1e-8}})
        {'lr': 0.1, 'adam': {'eps': 1e-08}}
    """
    loop_keys = {f"{LOOP}.{setting}" for setting in Loop.model_fields}
    values = {}
    for key, value in params.items():
        if key in loop_keys:
            continue
        name = key.removeprefix("/")
        values[name] = look_up(config, name)
        if values[name] is MISSING:  # the key is the end of a longer path
            values[name] = Resolver(config).resolve(value)
    groups = tuple(f"{name}." for name, value in values.items() if isinstance(value, dict))
    return {name: value for name, value in values.items() if not name.startswith(groups)}


@dataclass(frozen=True)
class PassedValue:
    """A value of the config, the option that it is meant for, and the arguments that the command has for it."""

    key: str
    flag: str
    value: Any
    arguments: list[str]


@dataclass(frozen=True)
class Macros:
    """The values of the macros for one trial.

    Attributes:
        params: The trial's injected values, by key.
        config: Its whole config.
        trial_dir: Its own folder.
        inputs_dir: The folder that holds its `CONFIG_FILE` and `ARGS_FILE`.
        variable: Returns the value of an environment variable, or None if it is not set.
        parser: How the script reads its arguments.

    Example:
        >>> macros = Macros({"lr": 0.1}, {"lr": 0.1}, "out", "in", os.environ.get)
        >>> macros.expand(["python", "train.py", "${args}", "--save=${trial_dir}/model.pt"])
        ['python', 'train.py', '--lr=0.1', '--save=out/model.pt']
    """

    params: Mapping[str, Any]
    config: dict[str, Any]
    trial_dir: str
    inputs_dir: str
    variable: Callable[[str], str | None]
    parser: ScriptParser = field(default_factory=ScriptParser)

    def expand(self, words: Iterable[str], respelt: Mapping[str, list[str]] | None = None) -> list[str]:
        """Returns the arguments. Values are never split or expanded again, whatever they hold.

        Args:
            words: The command.
            respelt: What a trial's `SPELLING_FILE` holds: other arguments for some of `passed_values`, by their places.

        Raises:
            TaskError: If a macro has no value in this trial.
        """
        arguments: list[str] = []
        places = map(str, count())
        for piece in self._pieces(words):
            if isinstance(piece, str):
                arguments.append(piece)
            else:
                arguments += (respelt or {}).get(next(places), piece.arguments)
        return arguments

    def passed_values(self, words: Iterable[str]) -> list[PassedValue]:
        """Returns the values that a command passes as options."""
        return [piece for piece in self._pieces(words) if isinstance(piece, PassedValue)]

    def _pieces(self, words: Iterable[str]) -> list[str | PassedValue]:
        pieces: list[str | PassedValue] = []
        previous = ""
        for word in words:
            whole = MACRO.fullmatch(word)
            if whole and not whole["escape"] and (form := whole["name"].strip()) in ARGUMENT_FORMS:
                pieces += [self._tuned(form, *item) for item in tuned_values(self.params, self.config).items()]
            elif (named := self._named_value(word, previous)) is not None:
                if whole:
                    del pieces[-1]  # the option's name, which is spelt with its value
                pieces.append(named)
            else:
                pieces.append(MACRO.sub(self._replacement, word))
            previous = word
        return pieces

    def _tuned(self, form: str, key: str, value: Any) -> str | PassedValue:
        if form in _OVERRIDE_PREFIXES:
            prefix = _OVERRIDE_PREFIXES[form]
            return f"{prefix}{key}={self.parser.override_text(value, HYDRA if prefix else None)}"
        return PassedValue(key, f"--{key}", value, self._arguments(form, key, value))

    def _arguments(self, form: str, key: str, value: Any) -> list[str]:
        flag = f"--{key}"
        if option := self.parser.options.get(key):
            flag = option.flag
            if (spelt := option.arguments(value)) is not None:
                return spelt
        if form == "args_no_boolean_flags" and isinstance(value, bool):
            return [flag] if value else []
        if form == "args_no_equals":
            return [flag, str(value)]
        return [f"{flag}={value}"]

    def _named_value(self, word: str, previous: str) -> str | PassedValue | None:
        """Returns what `--lr=${lr}`, `--lr ${lr}` or `lr=${lr}` passes, or None for any other word."""
        match = _NAMED_VALUE.fullmatch(word)
        if not match or (name := match["name"].strip()) in TEXT_MACROS:
            return None
        value = look_up(self.config, name)
        key = match["key"] or previous
        if value is MISSING:
            return None
        if _OPTION.fullmatch(key):
            option = self.parser.options.get(key.removeprefix("--"))
            spelt = option.arguments(value) if option else None
            if spelt is None:
                spelt = [f"{key}={value}"] if match["key"] else [key, str(value)]
            return PassedValue(name, key, value, spelt)
        if match["key"] and not key.startswith("-") and self.parser.overrides:
            return f"{key}={self.parser.override_text(value)}"
        return None

    def args_json(self) -> str:
        """Returns the tuned values as a JSON object."""
        return json.dumps(tuned_values(self.params, self.config))

    def _replacement(self, match: re.Match[str]) -> str:
        if match["escape"]:
            return match[0].removeprefix("$")
        name = match["name"].strip()
        if name == "args_json":
            return self.args_json()
        if name.startswith(ENVVAR):
            return self._variable(name.removeprefix(ENVVAR))
        paths = {
            "args_json_file": f"{self.inputs_dir}/{ARGS_FILE}",
            "config_file": f"{self.inputs_dir}/{CONFIG_FILE}",
            "trial_dir": self.trial_dir,
            "interpreter": sys.executable,
            "env": "/usr/bin/env",
            "hydra_stand_ins": str(Path(__file__).with_name("hydra_stand_ins")),
        }
        if name in paths:
            return paths[name]
        value = look_up(self.config, name)
        if value is MISSING:
            raise TaskError(f"The command has ${{{name}}}, which this trial's config lacks. Give it a value in `base`.")
        return str(value)

    def _variable(self, name: str) -> str:
        value = self.variable(name)
        if value is None:
            raise TaskError(f"The command has ${{{ENVVAR}{name}}}, but that variable is not set. Set it.")
        return value
