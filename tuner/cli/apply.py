"""`tuner best --apply`: finds the place of each of a trial's values in a user's config, and writes it there."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.errors import InputError
from tuner.record.code.origin import search_folder
from tuner.record.run import Run
from tuner.record.text import first_few, one_line
from tuner.record.trials import TrialRecord
from tuner.record.values import KeyPath, dotted, fingerprint, flattened, walk, with_changes
from tuner.secrets.placeholders import names_in
from tuner.spec.commands.passing import Passing
from tuner.spec.files.editing.config_file import ConfigFile
from tuner.spec.files.editing.places import Places
from tuner.spec.files.references import MISSING, BadReference, Resolver, has_references, look_up
from tuner.spec.files.writer import as_flow_yaml
from tuner.spec.space.injection import LOOP, TargetIndex
from tuner.views.analysis.values import TrialValues
from tuner.views.terminal.streams import warn


def _tuned_values(run: Run, trial: TrialRecord) -> dict[str, Any]:
    """Returns the trial's value in each place where the search has put one, by dotted path."""
    config = run.state.config(trial)
    indexes = TargetIndex({} if trial.suggested else run.state.base), TargetIndex(config)
    values = {}
    for key, value in TrialValues(run.state).shown(trial).items():
        names = [key.removeprefix("/")]
        for index in indexes:  # the second has the keys within a mapping that a branch has brought
            with suppress(ValueError):
                names = index.find(key).names
                break
        for name in names:
            used = MISSING if name.startswith(f"{LOOP}.") else look_up(config, name)
            values[name] = value if used is MISSING else used
    within_others = {dotted(path) for name, value in values.items() for path, _ in walk(value, (name,))}
    return {name: value for name, value in values.items() if name not in within_others}


def _replaced_base(run: Run, trial: TrialRecord) -> dict[str, Any]:
    """Returns the base if the trial was given its whole config. A command may merge an argument, as Hydra does."""
    driver = run.state.last_trainer(trial)
    return driver.base if not driver.command or "" in Passing.of(driver).named_paths else {}


def _with_untuned_keys(value: Any, own: Any, name: str, replaced_base: dict[str, Any]) -> Any:
    """Returns a value with the keys of the file's `own` mapping, but for those that it is known to have replaced.

    Raises:
        ValueError: If there are such keys, and the value is no mapping.
    """
    if not isinstance(own, dict):
        return value
    kept = {key: item for key, item in own.items() if look_up(replaced_base, f"{name}.{key}") is MISSING}
    if isinstance(value, dict):
        merged = {key: item for key, item in own.items() if key in kept or key in value}
        for key, item in value.items():
            merged[key] = _with_untuned_keys(item, own.get(key), f"{name}.{key}", replaced_base)
        return merged
    if kept:
        raise ValueError(f"it would delete {first_few([f'{name}.{key}' for key in kept])}")
    return value


def _with_files_secrets(value: Any, name: str, config: ConfigFile) -> Any:
    """Returns a value in which the file's own text stands for each secret, or raises ValueError."""
    secret = [path for path, item in walk([value]) if isinstance(item, str) and names_in(item)]
    own = [(path, look_up(config.data, dotted([name, *path[1:]]))) for path in secret]
    if names_in(value) and (not isinstance(value, dict) or any(item is MISSING for _, item in own) or not own):
        raise ValueError("it is a secret, and a run stores none")
    return with_changes([value], own)[0]


def _without_followers(config: ConfigFile, values: dict[KeyPath, Any]) -> dict[KeyPath, Any]:
    """Leaves out each key that holds a reference which will give its value anyway."""
    needed = dict(values)
    for path, value in values.items():
        written = look_up(config.data, dotted(path))
        if has_references(written):
            others = with_changes(config.data, (change for change in needed.items() if change[0] != path))
            with suppress(BadReference):
                if fingerprint(Resolver(others).resolve(written, path)) == fingerprint(value):
                    del needed[path]
    return needed


def _write_what_fits(config: ConfigFile, places: dict[str, KeyPath], values: dict[str, Any]) -> dict[str, str]:
    """Changes the file's text, and returns why each value that was left out could not be written."""
    problems: dict[str, str] = {}
    while True:
        wanted = {path: values[name] for name, path in places.items() if name not in problems}
        try:
            detached = config.change(_without_followers(config, wanted))
        except ValueError as error:
            failed, reason = error.args
            names = [name for name, path in places.items() if failed[: len(path)] == path and name not in problems]
            problems |= dict.fromkeys(names or places.keys() - problems.keys(), reason)
            continue
        for path in detached:
            warn(f"{config.file}: {one_line(dotted(path))} shared an anchor but was not tuned, so it keeps its value.")
        return problems


def _untuned_differences(config: ConfigFile, base: dict[str, Any], tuned: dict[str, Any]) -> list[str]:
    """Returns the other keys that the run had with another value, as after an override on the command line."""
    own = flattened(config.data)
    return [
        name
        for name, value in flattened(base).items()
        if fingerprint(own.get(name, value)) != fingerprint(value)
        and not names_in(value)
        and not any(f"{name}.".startswith(f"{other}.") for other in tuned)
    ]


def _is_part_of_the_search(run: Run, file: Path) -> bool:
    driver = run.state.drivers[-1]
    if folder := search_folder(run.store, driver):
        search_file = folder / driver.search_file
        with suppress(OSError):
            return search_file.samefile(file) or file.name.encode() in search_file.read_bytes()
    return False


def apply_values(run: Run, number: int | None, file: Path, say: Callable[[str], None]) -> None:
    """Writes the tuned values of a trial, by default the winner, into a file, and shows the difference.

    Raises:
        InputError: If the file cannot be read or written, or has a place for none of the values.
    """
    trial = run.winner() if number is None else run.trial(number)
    if not run.state.drivers:
        raise InputError(f"{run.store}: the ledger's line with the base is lost. Run the same tune-run command again.")
    if trial.state.has_crashed:
        warn(f"{trial.label} has {trial.state}, so these values may not work.")
    config = ConfigFile(file)
    base = run.state.drivers[-1].written_base
    values = _tuned_values(run, trial)
    finder = Places(config, values, run.state.config(trial))
    places: dict[str, KeyPath] = {}
    to_write = {}
    problems = {}
    for name in sorted(values, key=lambda name: name.count(".")):
        try:
            path = finder.find(name)
            if taken_by := [other for other, place in places.items() if path[: len(place)] == place]:
                raise ValueError(f"{taken_by[0]} takes its place")
            value = _with_files_secrets(values[name], dotted(path), config)
            own = look_up(config.data, dotted(path))
            to_write[name] = _with_untuned_keys(value, own, name, _replaced_base(run, trial))
            places[name] = path
        except ValueError as error:
            problems[name] = str(error)
    problems |= _write_what_fits(config, places, to_write)

    spelt = {name: as_flow_yaml(values[name]) for name in problems}
    faults = [
        one_line(f"{file}: {name}: cannot be placed, since {why}. Set it to {spelt[name]} yourself.", 600)
        for name, why in problems.items()
    ]
    if faults and len(problems) == len(values):
        raise InputError(*faults)
    if config.has_changed:
        config.save()
        say("\n".join([*config.diff(), f"Wrote the values of {one_line(trial.label)} into {file}."]))
    else:
        say(f"{file} already has {'the other' if faults else 'the'} values of {one_line(trial.label)}.")
    for fault in faults:
        warn(fault)
    written = {name: value for name, value in to_write.items() if name not in problems}
    if kept := [name for name in flattened(written) if name not in flattened(values)]:
        warn(f"{file}: kept {one_line(first_few(kept))}, which the tuned mapping lacks, as the run may have used it.")
    if others := _untuned_differences(config, base, values):
        warn(f"{file}: the run also had other values for {one_line(first_few(others))}, which it did not tune.")
    if trial.origin.parent is not None:
        warn(f"{one_line(trial.label)} is a fork, so these values are only its last. `tuner best` shows its schedule.")
    if config.has_changed and _is_part_of_the_search(run, file):
        say("A run resumes only with the base that it began with. To search on from these values, add --name NEW.")
