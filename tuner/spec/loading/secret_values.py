"""Takes the secrets out of a search as it is loaded, and reads those of a run again from where they came."""

from __future__ import annotations

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.core.files import DICT
from tuner.errors import InputError
from tuner.record.code.origin import search_folder
from tuner.record.values import walk
from tuner.secrets import rules
from tuner.secrets.jobs import job_secrets
from tuner.secrets.placeholders import Secrets, activate, given_for, names_in
from tuner.secrets.redaction import know, know_environment
from tuner.spec.commands.command import parse_words
from tuner.spec.files.document import Document
from tuner.spec.loading.merging import merged_document
from tuner.spec.settings.blocks import Environment
from tuner.spec.settings.validation import validated
from tuner.storage.store import Store

if TYPE_CHECKING:
    from tuner.record.events import DriverStarted

PARTS_FOR_TRIALS = ("base", "space", "runs", "command")  # the others are for tuner itself, which needs their values


def _passed_on(data: dict[str, Any]) -> dict[str, str]:
    """Returns the variables that a search passes on, as far as they are valid and set."""
    environment, _ = validated(Environment, data.get("environment") or {})
    written = dict.fromkeys(re.findall(r"\$\{envvar:(\w+)\}", str(data.get("command"))))
    if environment:
        written |= environment.variables
    values = {name: os.environ.get(name) if value is None else value for name, value in written.items()}
    return {name: value for name, value in values.items() if value is not None}


def _take(document: Document, visited: tuple[str, ...] = ()) -> Secrets:
    know_environment()
    for name, value in job_secrets().items():
        know(name, str(value))
    if names_in(document.data):  # as in a job's file, an exported config, or the winner of an earlier run
        earlier = Secrets()
        for run in document.base_runs:
            if str(run.store) not in visited:
                earlier.values |= _read_again(run.store, run.state.drivers[-1], visited)[0].values
        document.data = earlier.fill(document.data)

    data = document.data
    parts = {key: data[key] for key in PARTS_FOR_TRIALS if data.get(key) and key != "command"}
    with suppress(ValueError):  # there is none, or it is reported with the file's other errors
        parts["command"] = parse_words(data.get("command"))
    secrets = Secrets()
    objective = str(data.get("objective"))  # no score could be read if the metric's name were redacted
    variables = {name: value for name, value in _passed_on(data).items() if value not in objective}
    taken = secrets.take_from_search(parts, variables)
    data |= {key: part for key, part in taken.items() if names_in(part)}
    for key in data.keys() - {*parts, "environment"}:
        secrets.take(data[key], str(key))
    return secrets


def take_secrets(document: Document) -> Secrets:
    """Replaces the secrets that are meant for trials with placeholders, and returns all that the search has."""
    secrets = _take(document)
    if missing := set(names_in(document.data)) - secrets.values.keys():
        for path, value in walk(document.data):
            for name in missing.intersection(names_in(value)) if isinstance(value, str) else ():
                document.fault(path, secrets.describe_missing(name))
    return secrets


def _read_again(store: Store, driver: DriverStarted, visited: tuple[str, ...] = ()) -> tuple[Secrets, dict[str, str]]:
    """Returns the secrets of a run as its search file gives them now, and the variables that the file passes on."""
    from tuner.record.formats.secrets import secrets_in_ledger  # here, since loading a file reads no ledger

    if given := given_for(str(store)):
        return given, {}
    # An override that held a secret has a placeholder, so the file's own value never stands in for it.
    overrides = list(driver.overrides.items())
    if not names_in(driver.written_base):  # reading a Python base would run it
        overrides = [*((key, value) for key, value in overrides if not key.startswith("base.")), ("base", {})]
    secrets = Secrets(obstacle="The search was given as a dict.")
    variables = {}
    if driver.search_file != DICT:
        file = Path(search_folder(store, driver) or driver.folder, driver.search_file)
        try:
            document = merged_document(file, overrides)
        except InputError as error:
            secrets.obstacle = str(error)
        else:
            secrets = _take(document, (*visited, str(store)))
            secrets.obstacle = " ".join(map(str, document.faults))
            variables = _passed_on(document.data)
        secrets.key_files = list(filter(rules.is_key_file, file.parent.glob("*")))  # for what saved files held of them
    secrets.values = secrets_in_ledger(str(store)).values | secrets.values
    return secrets, variables


def restore_secrets(store: Store, driver: DriverStarted) -> None:
    """Gives this process the secrets of a run. Unless it has run that search, it reads them from where they came.

    A secret of the config that is missing is an error only once the user's code needs it.
    """
    secrets, variables = _read_again(store, driver)
    activate(secrets)
    if secrets is given_for(str(store)):
        return
    for name in driver.settings.get("environment", {}).get("variables", ()):
        if name in os.environ or rules.is_setting(name):  # a setting for workers may not suit the caller
            continue
        if name in variables:
            os.environ[name] = variables[name]
        else:
            warnings.warn(f"The search passed on the variable {name}, which is not set here.", stacklevel=2)
