"""Parses and checks the `command` of a search file."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuner.core.capabilities import OWN_LOOP, Capabilities
from tuner.errors import suggest
from tuner.spec.commands.macros import ARGUMENT_FORMS, ENVVAR, MACRO, TEXT_MACROS, macros_in
from tuner.spec.commands.passing import Passing
from tuner.spec.commands.scripts import entry_file, script_of
from tuner.spec.files.document import Document
from tuner.spec.files.reader import missing_file_fix, resolve_path
from tuner.spec.files.references import MISSING, look_up, paths_to_suggest
from tuner.spec.space.configs import Configs
from tuner.spec.space.injection import InjectionTarget

KEY = ("command",)
FROM_SWEEP = "x-from-wandb"  # the key that marks a search file as the translation of a sweep file
EXAMPLE = "`command: python train.py ${args}`"
_SHELL_OPERATOR = re.compile(r"\|\|?|\|&|&&?|;|<|[12&]?>[>&]?\S*")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_CONTINUATION = re.compile(r"(?<=\s)\\(?:\s|$)")  # YAML may have folded the line break after it into a space


@dataclass(frozen=True)
class Command:
    """A command line that runs one trial.

    Attributes:
        root: The folder that each trial gets a copy of to run in.
        words: The program and its arguments, with their macros.
        entry: The script that it starts, if that is plain to see.
        passing: How it is given each trial's values.
    """

    root: Path
    words: tuple[str, ...]
    entry: Path | None = None
    passing: Passing = field(default_factory=Passing)

    @property
    def file(self) -> Path | None:
        """The script that it starts, if that lies in the root."""
        if self.entry and self.entry.is_relative_to(self.root):
            return self.entry
        return None

    @property
    def capabilities(self) -> Capabilities:
        """What the search may ask of its trials."""
        return OWN_LOOP

    @property
    def variables(self) -> list[str]:
        """The environment variables that its macros name."""
        return [name.removeprefix(ENVVAR) for name in macros_in(self.words) if name.startswith(ENVVAR)]

    def __str__(self) -> str:
        return shlex.join(self.words)


def _split(text: str) -> list[str]:
    text = _CONTINUATION.sub(" ", text)
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ValueError(f"cannot be split into arguments: {str(error).lower()}. Fix that, or write a list.") from None
    for word in words:
        if _SHELL_OPERATOR.fullmatch(word) and word in text.split():  # in quotes, it is an ordinary argument
            raise ValueError(f"no shell runs, so {word} would be an argument. Put the shell's work in a script.")
    return words


def parse_words(written: Any) -> list[str]:
    """Returns the words of a command that is written as text or as a list.

    Raises:
        ValueError: With what is wrong and how to fix it.
    """
    if isinstance(written, str):
        words = _split(written)
    elif isinstance(written, list):
        for item in written:
            if not isinstance(item, str | int | float):
                raise ValueError(f"{item!r:.80} is not an argument. Put quotes around it.")
        words = [str(item) for item in written]
    else:
        words = []
    if not words or not words[0]:
        raise ValueError(f"expected a command line or a list of arguments, like {EXAMPLE}.")
    if any("\0" in word for word in words):
        raise ValueError("an argument cannot hold a null character. Remove it.")
    if _ASSIGNMENT.match(words[0]):  # as in `OMP_NUM_THREADS=1 python train.py`
        words.insert(0, "env")
    return words


def _names_a_path(words: list[str], folder: Path) -> bool:
    """Returns whether any argument is the relative path of something in a folder, as in `--config-dir=conf`."""
    values = [word.rpartition("=")[2] for word in words[1:]]
    return any(value.strip("./") and not os.path.isabs(value) and os.path.exists(folder / value) for value in values)


def parse_command(document: Document, folder: Path, *, open_it: bool) -> Command | None:
    """Returns the command of a search file, or None if it cannot be parsed.

    Args:
        document: The search file. Errors are added to it.
        folder: The folder that its paths are relative to.
        open_it: Whether to check that the command's script exists.
    """
    if document.data.get("task") is not None:
        document.fault(KEY, "this takes the place of `task`. Keep one of the two.")
    try:
        words = parse_words(document.data["command"])
    except ValueError as error:
        document.fault(KEY, str(error))
        return None

    root = Path(os.path.abspath(folder))
    entry = entry_file(words, root)
    # W&B's users keep sweep files in a subfolder, and name the script from where they start the agent.
    if entry is None:
        entry = entry_file(words, Path.cwd())
        has_paths_here = _names_a_path(words, Path.cwd()) and not _names_a_path(words, root)
        if entry or (document.data.get(FROM_SWEEP) and has_paths_here):
            root = Path.cwd()
    script = script_of(words)
    if open_it and script and not os.path.isfile(root / script):
        fix = missing_file_fix(resolve_path(folder, script))
        if script.startswith("~"):
            fix = "No shell runs, so write ${envvar:HOME} for ~."
        document.fault(KEY, f"there is no file {folder / script}. {fix}")
    return Command(root, tuple(words), entry)


def _unknown_macro_fix(name: str, configs: Configs) -> str:
    if re.fullmatch(r"[A-Z][A-Z\d_]+", name):
        return f"For an environment variable, write ${{{ENVVAR}{name}}}."
    if name in configs.targets:
        return f"Write its full path, ${{{configs.targets[name].names[0]}}}."
    return suggest(name, [*paths_to_suggest(configs.base), *configs.targets, *ARGUMENT_FORMS, *TEXT_MACROS])


def _has_value(name: str, configs: Configs, targets: list[InjectionTarget]) -> bool:
    if name in TEXT_MACROS or name.startswith(ENVVAR) or look_up(configs.base, name) is not MISSING:
        return True
    # There may be no base, and a tuned value may be a mapping or a list whose parts the base does not show.
    paths = [f"{path}." for target in targets if not target.reaches_scalar for path in target.names]
    return any(f"{name}.".startswith(path) or path.startswith(f"{name}.") for path in paths)


def check_macros(document: Document, command: Command, configs: Configs, targets: list[InjectionTarget]) -> None:
    """Reports the macros that have no value."""
    for word in command.words:
        for name in macros_in([word]):
            if name in ARGUMENT_FORMS:
                if not MACRO.fullmatch(word):
                    document.fault(KEY, f"${{{name}}} gives several arguments, so it cannot be a part of {word!r:.80}.")
            elif not _has_value(name, configs, targets):
                problem = f"${{{name}}} is neither a macro nor a key of the config."
                fix = _unknown_macro_fix(name, configs)
                document.fault(KEY, f"{problem} {fix} To pass it on as text, write $${{{name}}}.")
