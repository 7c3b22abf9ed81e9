"""Refuses a command that would leave a value of its config behind, since the record would show what never ran."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

from tuner.errors import InputError, TunerError, listed
from tuner.record.code.file_kinds import is_code
from tuner.record.values import KeyPath, dotted
from tuner.spec.commands.command import FROM_SWEEP, KEY, Command
from tuner.spec.commands.macros import ARGUMENT_FORMS, ENVVAR, OPTION_FORMS, TEXT_MACROS, macros_in
from tuner.spec.commands.passing import Passing
from tuner.spec.commands.script_parser import ScriptParser, may_drop_options, observe_parser
from tuner.spec.commands.scripts import python_sources
from tuner.spec.files.document import Document
from tuner.spec.files.reader import read_file
from tuner.spec.files.references import LOOP_ROOT, look_up, overlaps, references_in, with_referenced
from tuner.spec.space.configs import Candidate, Configs
from tuner.spec.space.distributions import Choice
from tuner.spec.space.injection import BASE, LOOP, Assignment, InjectionTarget


def _referenced_by_injected(configs: Configs, runs: list[Candidate], target: InjectionTarget) -> list[str]:
    """Returns the paths that the values of one key refer to, as in `allocate|width: ${depth}`."""
    values = [run.params.get(target.key) for run in runs]
    for distribution in configs.space.distributions_of(target.key):
        if isinstance(distribution, Choice):
            values += distribution.options
    return [reference.target for value in values for reference in references_in(value, target.paths[0][1:])]


def _leaves(base: dict[str, Any]) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in base.items():
        if isinstance(value, dict) and value:
            yield from (((key, *path), leaf) for path, leaf in _leaves(value))
        else:
            yield (key,), value


def _is_written_out(command: Command, path: KeyPath, value: Any) -> bool:
    """Returns whether the command has this very value, as in `--epochs 20`."""
    words = [*command.words, *map("=".join, pairwise(command.words))]
    wanted = f"{dotted(path).replace('-', '_')}={value}"
    for word in words:
        name, equals, text = word.lstrip("-+").partition("=")
        if f"{name.replace('-', '_')}{equals}{text}" == wanted:
            return True
    return False


def _configs_named_by(command: Command) -> list[Any]:
    """Returns the data of the config files that the command hands to its script, as in `--config base.yaml`."""
    found = []
    for word in command.words:
        if re.search(r"\.(ya?ml|json|toml)$", word):
            with suppress(OSError, TunerError):
                found.append(read_file(command.root / word.rpartition("=")[2]).data)
    return found


def _unpassed_base_keys(command: Command, base: dict[str, Any], reached: list[str]) -> list[KeyPath]:
    left = [(path, value) for path, value in _leaves(base) if not any(overlaps(dotted(path), name) for name in reached)]
    if not left:
        return []
    files = _configs_named_by(command)
    return [
        path
        for path, value in left
        if not _is_written_out(command, path, value) and all(look_up(data, dotted(path)) != value for data in files)
    ]


def _passes_every_key(command: Command) -> bool:
    return any(name in (*ARGUMENT_FORMS, "args_json", "args_json_file") for name in macros_in(command.words))


def _overriding_words(words: Sequence[str], keys: set[str], parser: ScriptParser) -> Iterator[str]:
    """Yields each word that sets a tuned key again after `${args}` or its like, as in `${args} --lr 0.1`.

    A flag counts wherever it stands, since leaving it out of `${args}` cannot undo it.
    """
    if set(macros_in(words)) & set(OPTION_FORMS):
        options = [option for key, option in parser.options.items() if key in keys]
        flags = {option.flag for option in options if option.action in ("store_true", "store_false")}
        yield from (word for word, after in pairwise([*words, ""]) if word in flags and after.strip("${}") not in keys)
    names = {key.replace("-", "_") for key in keys}
    prefix = None
    for word, following in pairwise([*words, ""]):
        forms = [name for name in macros_in([word]) if name in ARGUMENT_FORMS]
        if forms:
            prefix = "--" if forms[0] in OPTION_FORMS else ""
        name, equals, value = word.lstrip("+").partition("=")
        if prefix is None or not name.startswith(prefix) or not (prefix or equals):
            continue
        if name.removeprefix(prefix).replace("-", "_") in names and not macros_in([value if equals else following]):
            yield word


def check_added_keys(command: Command, configs: Configs, assignments: list[Assignment]) -> None:
    """Raises InputError if `tuner add` sets a key that the command has no way to pass."""
    if _passes_every_key(command) or command.passing.left_to_wandb:
        return
    for target in (assignment.target for assignment in assignments):
        is_named = target.overlaps_any(command.passing.named_paths)
        if not is_named and target.key not in configs.targets and target.paths[0][0] != LOOP:
            raise InputError(f"the command does not pass {target.key}, so the script would never see it. Leave it out.")


def _may_read_wandb(command: Command) -> bool:
    """Returns False only if the script lies in the project, and no code of the project mentions W&B."""
    if command.file is None:
        return True
    from tuner.record.code.snapshot import take_snapshot  # its imports would slow every `tuner check`

    files = {*take_snapshot(command.root).files.values(), *python_sources(command.file, command.root), command.file}
    return any(is_code(file) and b"wandb" in file.read_bytes().lower() for file in files)


def _has_scores(location: str) -> bool:
    """Returns whether the run has scores. It can then change neither its base nor its command to mend them."""
    from tuner.record.run import Run  # here, since few search files come this far

    try:
        return any(trial.scores for trial in Run(location).state.trials.values())
    except (OSError, TunerError):
        return False


def _report_base_keys(document: Document, paths: list[KeyPath], location: str) -> None:
    names = [dotted(path) for path in paths]
    first = names[0]
    problem = f"nothing passes {listed(names)} on to the command, so the script would use its own default."
    if _has_scores(location):
        document.warn((BASE, *paths[0]), f"{problem} The run's configs show a value that its trials never had.")
        return
    document.fault(
        (BASE, *paths[0]),
        f"{problem} Add --{first}=${{{first}}} to the command, or `allocate|{first}: {{value: ...}}` to the space for "
        "${args} to pass, or hand the script ${config_file}. If the script has it already, remove it from `base`.",
    )


def with_passing(
    document: Document,
    command: Command,
    configs: Configs,
    targets: list[InjectionTarget],
    runs: list[Candidate],
    location: str,
) -> Command:
    """Returns the command with the way in which it passes values, and reports the keys that it cannot pass.

    Args:
        document: The search file. Errors are added to it.
        command: Its command, whose macros are valid.
        configs: Its base, loop and space.
        targets: The keys that its space and its runs set.
        runs: The configs of `runs`.
        location: The run's folder or URI.
    """
    is_sweep = bool(document.data.get(FROM_SWEEP))
    macros = macros_in(command.words)
    named = [name for name in macros if name not in (*ARGUMENT_FORMS, *TEXT_MACROS) and not name.startswith(ENVVAR)]
    if "config_file" in macros:
        named.append("")
    in_base = list(references_in(configs.base))
    named = with_referenced(named, in_base)
    # A value that sets the loop has its effect, whether or not the script hears of it.
    in_loop = [reference.target for reference in references_in(configs.loop, LOOP_ROOT)]
    used = with_referenced([*named, *in_loop], in_base)
    referenced = [name for target in targets for name in _referenced_by_injected(configs, runs, target)]
    tuned = [target for target in targets if target.paths[0][0] != LOOP]

    unpassed = []
    if not _passes_every_key(command):
        through = [*used, *referenced]
        unpassed = [target.key for target in tuned if not target.overlaps_any(through)]
    if unpassed and not is_sweep and not _may_read_wandb(command):
        fix = f"Add ${{args}} or ${{config_file}}, or name each value, as in ${{{unpassed[0].removeprefix('/')}}}."
        document.fault(KEY, f"this does not pass {', '.join(unpassed)}, so the script would never see it. {fix}")

    tuned_paths = [name for target in tuned for name in target.names]
    reached = with_referenced([*used, *referenced, *tuned_paths], in_base)
    if paths := _unpassed_base_keys(command, configs.base, reached):
        _report_base_keys(document, paths, location)

    tuned_keys = {target.key.removeprefix("/") for target in tuned}
    keys = tuned_keys | {word.removeprefix("--").partition("=")[0] for word in command.words if word.startswith("--")}
    sources = python_sources(command.entry, command.root) if command.entry else []
    run_keys = [target.key for target in tuned if target.key not in configs.targets]
    parser = observe_parser(sources, keys, is_sweep=is_sweep)
    for word in dict.fromkeys(_overriding_words(command.words, tuned_keys, parser)):
        report = document.warn if _has_scores(location) else document.fault
        report(KEY, f"{word} sets a tuned key, and would override its value. Remove it.")
    needs_parser = may_drop_options(sources) and not {"config_file", "args_json", "args_json_file"} & set(macros)
    return replace(command, passing=Passing(parser, run_keys, unpassed, named, needs_parser))
