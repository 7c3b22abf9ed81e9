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
from tuner.secrets.placeholders import Secrets, names_in
from tuner.spec.files.editing.config_file import ConfigFile
from tuner.spec.files.references import MISSING, BadReference, Resolver, has_references, look_up
from tuner.spec.space.injection import LOOP, TargetIndex
from tuner.views.analysis.values import TrialValues
from tuner.views.terminal.streams import warn


def _tuned_values(run: Run, trial: TrialRecord) -> dict[str, Any]:
    """Returns the trial's value in each place that the search has tuned, by dotted path."""
    config = run.state.config(trial)
    index = TargetIndex(config)
    values = {}
    for key, value in TrialValues(run.state).shown(trial).items():
        try:
            target = index.find(key)
        except ValueError:  # another key has replaced the mapping around it
            continue
        for name, path in zip(target.names, target.paths, strict=True):
            values[name] = value if path[0] == LOOP else look_up(config, name)
    return {name: value for name, value in values.items() if not any(name.startswith(f"{other}.") for other in values)}


class _Placer:
    """Finds the key of a file that stands for a key of a run's config."""

    def __init__(self, config: ConfigFile, base: dict[str, Any]) -> None:
        self._folders = config.file.resolve().parent.parts
        self._data = config.data
        self._base = base
        self._paths = {dotted(path): path for path, _ in walk(config.data)}

    def find(self, name: str, value: Any) -> KeyPath:
        """Returns the key with the same path, or else the only one that can be meant. Otherwise raises ValueError."""
        name = name.lstrip("+")  # Hydra's mark for a key that its config may lack
        names = [name] if name in self._paths else self._within_group(name) or self._ending_with(name)
        if len(names) > 1:
            raise ValueError(f"it could be any of {first_few(names)}")
        if not names and "defaults" in self._data:
            raise ValueError("the file has no such key, and its `defaults` may name the file that has")
        if not names:
            raise ValueError("the file has no such key")
        was_mapping = isinstance(look_up(self._base, name), dict) or isinstance(value, dict)
        if isinstance(look_up(self._data, names[0]), dict) and not was_mapping:
            raise ValueError(f"the file has a mapping at {names[0]}")
        return self._paths[names[0]]

    def _within_group(self, name: str) -> list[str]:
        """In Hydra, `lr` in the file `optimizer/adam.yaml` is `optimizer.lr`."""
        parts = tuple(name.split("."))
        inner = (dotted(parts[depth:]) for depth in range(1, len(parts)) if self._folders[-depth:] == parts[:depth])
        return [name for name in inner if name in self._paths]

    def _ending_with(self, name: str) -> list[str]:
        """Returns deeper keys, as `base.lr` in a search file. One that the run's config has too is another key."""
        return [path for path in self._paths if path.endswith(f".{name}") and look_up(self._base, path) is MISSING]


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
    config = ConfigFile(file)
    Secrets().take(config.data, "base")  # so that no line of the difference shows one
    base = run.state.drivers[-1].written_base
    placer = _Placer(config, base)
    values = _tuned_values(run, trial)
    places = {}
    problems = {}
    for name, value in values.items():
        try:
            path = placer.find(name, value)
            values[name] = _with_files_secrets(value, dotted(path), config)
            places[name] = path
        except ValueError as error:
            problems[name] = str(error)
    problems |= _write_what_fits(config, places, values)

    faults = [
        one_line(f"{file}: {name}: cannot be placed, since {reason}. Set it to {values[name]!r} yourself.", 600)
        for name, reason in problems.items()
    ]
    if faults and len(problems) == len(values):
        raise InputError(*faults)
    if diff := config.diff():
        config.save()
        say("\n".join([*diff, f"Wrote the values of {one_line(trial.label)} into {file}."]))
    else:
        say(f"{file} already has {'the other' if faults else 'the'} values of {one_line(trial.label)}.")
    for fault in faults:
        warn(fault)
    if others := _untuned_differences(config, base, values):
        warn(f"{file}: the run also had other values for {one_line(first_few(others))}, which it did not tune.")
    if trial.origin.parent is not None:
        warn(f"{one_line(trial.label)} is a fork, so these values are only its last. `tuner best` shows its schedule.")
    if diff and _is_part_of_the_search(run, file):
        say("A run resumes only with the base that it began with. To search on from these values, add --name NEW.")
