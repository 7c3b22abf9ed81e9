"""Swaps the secrets in a config or a file for placeholders such as `<secret:base.hf_token>`, and back.

A placeholder is named after the place of its secret, and never after its value. So a changed secret changes no config.
"""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import Any, TypeVar

from tuner.errors import InputError
from tuner.secrets import redaction, rules
from tuner.secrets.jobs import job_secrets
from tuner.secrets.redaction import know, know_environment, know_key_file, known_spans, merged, replace_spans
from tuner.secrets.rules import Span, Syntax

T = TypeVar("T")
PLACEHOLDER = re.compile(r"<secret:([^<>\s]+)>")
_OPTIONS_OF_A_KEY = ("choice", "grid", "values", "value")  # as in `allocate|api_key: {choice: [...]}`


def variable_for(name: str) -> str:
    """Returns the environment variable that can give a secret whose own place no longer has it."""
    return "TUNER_SECRET_" + re.sub(r"[^A-Za-z0-9]+", "_", name).upper()


def as_name(place: str) -> str:
    """Returns a dotted path or a file's path in the characters that are safe in any format."""
    return re.sub(r"[^\w./:-]+", "_", re.sub(r"\b(allocate|nested)\|/?", "", place), flags=re.ASCII)


def names_in(value: object) -> list[str]:
    """Returns the names of the placeholders anywhere in a value."""
    return list(dict.fromkeys(PLACEHOLDER.findall(repr(value))))


def map_texts(value: Any, change: Callable[[str], Any]) -> Any:
    """Returns plain data with each text in it changed. Any other object is left as it is."""
    if type(value) is str:
        return change(value)
    if isinstance(value, dict):
        changed = copy.copy(value)  # which keeps a subclass, such as Lightning's for hyperparameters
        changed.update({key: map_texts(item, change) for key, item in value.items()})
        return changed
    if type(value) in (list, tuple):
        return type(value)(map_texts(item, change) for item in value)
    return value


def _map_leaves(value: Any, place: str, key: str, change: Callable[[Any, str, str], Any]) -> Any:
    """Calls `change` with each leaf, its dotted path, and the key that says what it is."""
    if isinstance(value, dict):
        is_group = rules.is_group_of_secrets(key)
        keys = {name: key if is_group or name in _OPTIONS_OF_A_KEY else str(name) for name in value}
        if isinstance(label := value.get("name"), str) and rules.is_secret(label, str(value.get("value"))):
            keys["value"] = label  # as in `{name: DB_PASSWORD, value: ...}`
        return {name: _map_leaves(item, f"{place}.{name}", keys[name], change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        # An entry of `runs` goes by its name, which stays when another is put before it.
        labels = (item.get("name", index) if isinstance(item, dict) else index for index, item in enumerate(value))
        return type(value)(
            _map_leaves(item, f"{place}.{label}", key, change) for label, item in zip(labels, value, strict=True)
        )
    return change(value, place, key)


@dataclass
class Secrets:
    """The secrets of one search.

    Attributes:
        values: Each by its name.
        key_files: The files of the project that hold nothing but secrets. Only their paths ever travel.
        variables: What is secret of the environment variables that the search passes on.
        obstacle: Why some could not be read again, if that is known.
    """

    values: dict[str, str | int] = field(default_factory=dict, repr=False)
    key_files: list[Path] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    obstacle: str = ""

    def add(self, place: str, value: str | int) -> str:
        """Notes a secret, and returns its name. A value that is in several places is named after the first."""
        for name, earlier in self.values.items():
            if earlier == value:
                return name
        return self._add_new(as_name(place), value)

    def _add_new(self, first_choice: str, value: str | int) -> str:
        names = chain([first_choice], (f"{first_choice}-{number}" for number in count(2)))
        name = next(name for name in names if self.values.get(name, value) == value)
        self.values[name] = value
        know(name, str(value))
        return name

    def take(self, value: T, place: str) -> T:
        """Returns plain data with a placeholder for each secret that its key or its shape shows to be one."""
        taken: T = _map_leaves(value, place, place.rpartition(".")[2], self._take_leaf)
        return taken

    def take_copies(self, value: T, place: str) -> T:
        """Returns plain data with a placeholder for each secret that is known from elsewhere, such as a variable."""

        def take_known(leaf: Any, place: str, key: str) -> Any:
            return self._take_spans(leaf, place, known_spans(leaf)) if isinstance(leaf, str) else leaf

        taken: T = _map_leaves(value, place, "", take_known)
        return taken

    def override(self, key: str, value: T) -> T:
        """Returns a new value for a key of the config with placeholders. Its secrets replace those of that key."""
        place = f"base.{key.removeprefix('base.')}"
        given = Secrets()
        taken = given.take_copies(given.take(value, place), place)
        self.values |= given.values
        return taken

    def take_from_search(self, parts: Mapping[str, Any], variables: Mapping[str, str]) -> dict[str, Any]:
        """Returns parts of a search file, by their keys, with placeholders. A `command` is a list of words.

        Args:
            parts: The parts. Their order decides the name of a secret that is in several.
            variables: The environment variables that the search passes on.
        """
        taken = {
            key: self._take_from_command(part) if key == "command" and part else self.take(part, key)
            for key, part in parts.items()
        }
        for name, value in variables.items():
            # `DATASET=cifar100` is no secret if the config says so too.
            is_public = value in repr(taken) and not rules.looks_random(value)
            if rules.is_secret(name, value) or (rules.may_be_secret_variable(name, value) and not is_public):
                self.variables[name] = value
            elif span := next(rules.spans_in_value(value), None):
                self.variables[name] = value[span.start : span.end]
        for name, value in self.variables.items():
            know(name, value)
        return {key: self.take_copies(part, key) for key, part in taken.items()}

    def _take_from_command(self, words: list[str]) -> list[str]:
        """Returns a command's words with a placeholder for each secret, as in `--api-key=KEY` or `--api-key KEY`."""
        taken = []
        for index, (previous, word) in enumerate(zip(["", *words], words, strict=False)):
            key, value = "", word
            if assigned := re.fullmatch(r"([\w.+-]+)=(.*)", word, re.DOTALL):
                key, value = assigned.groups()
            elif re.fullmatch(r"--?[\w.-]+", previous) and not word.startswith("-"):
                key = previous
            place = f"command.{key.lstrip('+-') or index}"
            taken.append(word.removesuffix(value) + self._take_leaf(value, place, key))
        return taken

    def take_from_file(self, text: str, path: str, syntax: Syntax | None) -> str:
        """Returns a file's text with placeholders that start with its path. With no syntax, only known secrets go."""
        spans = merged(text, chain(rules.spans_in(text, syntax) if syntax else (), known_spans(text)))
        prefix = f"{as_name(path)}:"
        named: list[Span] = []
        for span in spans:
            start = max(span.start - 80, named[-1].end if named else 0)  # the secret before must not name this one
            words_before = re.findall(r"[A-Za-z]\w*", text[start : span.start], re.ASCII)
            name = prefix + "".join(words_before[-1:])
            named.append(span._replace(key=self._add_new(name, text[span.start : span.end])))
        return replace_spans(text, named)

    def find_in_file(self, redacted: str, original: str) -> None:
        """Notes the missing secrets of a redacted file, from between the same surroundings in the user's own."""
        pieces = PLACEHOLDER.split(redacted)
        position = 0
        for before, name, after in zip(pieces[::2], pieces[1::2], pieces[2::2], strict=False):
            line_start = before.rpartition("\n")[2]
            lead = re.escape(line_start if line_start.strip() else before[-80:]) or "^"
            tail = re.escape("".join(after.partition("\n")[:2])[:20]) or r"\Z"
            secret = r"-----BEGIN(?s:.*?)END [A-Z ]*-----|.+?"
            if found := re.compile(f"{lead}({secret})(?={tail})").search(original, position):
                position = found.end()
                if self.value_of(name) is None and found[1] != f"<secret:{name}>":
                    self._add_new(name, found[1])

    def _take_leaf(self, value: Any, place: str, key: str) -> Any:
        is_number = type(value) is int and "pass" in key.lower()
        if (isinstance(value, str) or is_number) and rules.is_secret(key, str(value)):
            return f"<secret:{self.add(place, value)}>"
        if isinstance(value, str):
            return self._take_spans(value, place, rules.spans_in_value(value))
        return value

    def _take_spans(self, text: str, place: str, spans: Iterator[Span]) -> str:
        named = [span._replace(key=self.add(place, text[span.start : span.end])) for span in merged(text, spans)]
        return replace_spans(text, named)

    def value_of(self, name: str) -> str | int | None:
        """Returns a secret's value, or None if it is missing."""
        if name in self.values:
            return self.values[name]
        if name in self.variables:
            return self.variables[name]
        if name in redaction.spellings:
            return redaction.spellings[name]
        return job_secrets().get(name, os.environ.get(variable_for(name)))

    def hide(self, text: str) -> str:
        """Returns a text that the user's code has saved, with placeholders that `fill` turns back exactly."""
        spans = [
            Span(*found.span(), name)
            for name, value in (self.variables | self.values | redaction.spellings).items()
            if isinstance(value, str) and value in text and rules.is_distinctive(value)
            for found in re.finditer(rules.pattern_in_saved_file(value), text)
        ]
        if not spans:
            return text
        apart: list[Span] = []  # joining two that overlap could not be undone
        for span in sorted(spans, key=lambda span: (span.start, -span.end)):
            if not apart or span.start >= apart[-1].end:
                apart.append(span)
        return replace_spans(text, merged(text, apart))

    def fill(self, value: T) -> T:
        """Returns plain data with the value of each secret in it. The placeholder of a missing one stays."""

        def text_for(found: re.Match[str]) -> str:
            secret = self.value_of(found[1])
            return found[0] if secret is None else str(secret)

        def fill_text(text: str) -> str | int:
            whole = PLACEHOLDER.fullmatch(text)
            if whole and (secret := self.value_of(whole[1])) is not None:
                return secret
            return PLACEHOLDER.sub(text_for, text)

        filled: T = map_texts(value, fill_text)
        return filled

    def describe_missing(self, name: str) -> str:
        """Returns the message for a secret that has no value."""
        fix = f"A run stores no secrets, so give it again where it was given, or set {variable_for(name)}."
        return " ".join(filter(None, [f"The secret {name} is missing.", fix, self.obstacle]))


_active = Secrets()
_by_run: dict[str, Secrets] = {}


def activate(secrets: Secrets, location: str | None = None) -> None:
    """Makes these the secrets that this process gives to the user's code, and has it redact them.

    Args:
        secrets: The secrets.
        location: The run that they were given for, for which they then need not be read again.
    """
    global _active
    _active = secrets
    if location:
        _by_run[location] = secrets
    know_environment()
    for file in secrets.key_files:
        know_key_file(file)
    for name, value in secrets.values.items():
        know(name, str(value))
    for name, value in secrets.variables.items():
        know(name, value)


def active() -> Secrets:
    """Returns the secrets of the search that this process works on."""
    return _active


def knowledge() -> list[Any]:
    """Returns all that this process knows of secrets as plain data, for a helper process's `adopt_knowledge`."""
    return [_active.values, _active.variables, redaction.known(), redaction.spellings]


def adopt_knowledge(values: dict[str, str | int], variables: dict[str, str], *learnt: dict[str, str]) -> None:
    """Has this process hide secrets just as the one whose `knowledge` it is given."""
    activate(Secrets(values, variables=variables))
    redaction.adopt(*learnt)


@contextmanager
def active_kept() -> Iterator[None]:
    """Undoes what the block activates. A trial may load another run's winner, and needs its own secrets afterwards."""
    before = _active
    try:
        yield
    finally:
        activate(before)


def given_for(location: str) -> Secrets | None:
    """Returns the secrets that this process was given for a run, if it was given any."""
    return _by_run.get(location)


def reveal(value: T) -> T:
    """Returns plain data as the user's code gets it, with the value of each secret.

    Raises:
        InputError: Naming each secret that is missing.
    """
    names = names_in(value)
    if missing := [name for name in names if _active.value_of(name) is None]:
        raise InputError(*map(_active.describe_missing, missing))
    return _active.fill(value) if names else value
