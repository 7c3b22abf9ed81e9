"""A run's own copy of the task's code."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from pathspec import GitIgnoreSpec

from tuner.core.files import MARKER
from tuner.errors import InputError
from tuner.record.code.file_kinds import MAX_FILE_BYTES, is_code, is_config
from tuner.secrets import rules as secret_rules
from tuner.secrets.placeholders import Secrets
from tuner.secrets.redaction import know_key_file
from tuner.secrets.rules import Syntax
from tuner.secrets.saved_files import MAX_TEXT_BYTES, as_text

PROJECT = "project"
PACKAGES = "packages"
MAX_TOTAL_BYTES = 100_000_000
MAX_FILES = 10_000
_NEVER = GitIgnoreSpec.from_lines([".*", "__pycache__/", "*.egg-info/", "node_modules/"])
_NOT_A_PROJECT = (MARKER, "pyvenv.cfg", "conda-meta")
_CONFIG_NAME = re.compile(r"conf|configs?|cfgs?|h?params")


def _syntax_of(file: Path) -> Syntax:
    if is_config(file):
        return Syntax.CONFIG
    is_shell = file.suffix.endswith("sh") or not file.suffix
    return Syntax.CODE if is_code(file) and not is_shell else Syntax.TEXT


def _shapes_a_command(path: Path, file: Path, words: Sequence[str]) -> bool:
    """Returns whether an edit of this file of the project changes what a command does, unlike a log or a result."""
    if is_code(file):
        return True
    is_named = any(Path(word.rpartition("=")[2]) == path for word in words)
    has_config_name = any(map(_CONFIG_NAME.fullmatch, path.parent.parts or [path.stem]))
    if file.suffix == ".json":
        return has_config_name or (is_named and _CONFIG_NAME.search(path.stem) is not None)
    return is_config(file) and (is_named or has_config_name)


@dataclass
class Snapshot:
    """What to copy into a run.

    Attributes:
        files: The files, by their names there.
        left_out: Those that were too large.
        secrets: The key files that were left out, and what `content` has taken out of the others.
    """

    files: dict[str, Path]
    left_out: list[str] = field(default_factory=list)
    secrets: Secrets = field(default_factory=Secrets)

    def content(self, name: str) -> bytes:
        """Returns what the copy holds of a file: its bytes, with a placeholder for each secret."""
        return self._redacted.get(name) or self.files[name].read_bytes()

    @cached_property
    def _redacted(self) -> dict[str, bytes]:
        for file in self.secrets.key_files:
            know_key_file(file)
        redacted = {}
        # Code and configs come first, since they show what is secret in a log or a note beside them.
        for name, file in sorted(self.files.items(), key=lambda item: not (is_code(item[1]) or is_config(item[1]))):
            if text := as_text(file.read_bytes()):
                syntax = _syntax_of(file) if len(text) <= MAX_TEXT_BYTES or file.suffix == ".ipynb" else None
                if (taken := self.secrets.take_from_file(text, name.removeprefix(f"{PROJECT}/"), syntax)) != text:
                    redacted[name] = taken.encode()
        return redacted

    def size_warning(self) -> str | None:
        """Names the files that were left out for their size, if there are any."""
        if not self.left_out:
            return None
        names = ", ".join(self.left_out[:3])
        if len(self.left_out) > 3:
            names += f" and {len(self.left_out) - 3} more"
        return f"Too large for the run's copy of the code, so read from where they are: {names}."

    def source_digest(self, command: Sequence[str] = (), script: Path | None = None) -> str:
        """Returns a digest of the source files alone, since logs and results may lie beside them.

        For a task, those are the Python files. For a command, they are its script, code in any language, and configs.
        """
        digest = hashlib.sha256()
        for name, file in sorted(self.files.items()):
            is_source = name.endswith(".py")
            if command and not is_source:
                is_source = file == script or _shapes_a_command(Path(name.partition("/")[2]), file, command)
            if is_source:
                digest.update(os.fsencode(name) + hashlib.sha256(self.content(name)).digest())
        if script and script not in self.files.values():  # it lies outside the project, or is a large program
            digest.update(hashlib.sha256(script.read_bytes()).digest())
        return digest.hexdigest()[:16]


Rules = list[tuple[Path, GitIgnoreSpec]]


def _rules_in(folder: Path) -> Rules:
    file = folder / ".gitignore"
    if not file.is_file():
        return []
    return [(folder, GitIgnoreSpec.from_lines(file.read_text(errors="replace").splitlines()))]


def _for_matching(name: str, path: Path) -> str:
    """Returns the name as git's patterns expect it, with a slash after a folder."""
    return f"{name}/" if path.is_dir() else name


def _is_ignored(path: Path, rules: Rules) -> bool:
    for folder, spec in reversed(rules):  # the nearest file that speaks of it decides
        is_ignored = spec.check_file(_for_matching(path.relative_to(folder).as_posix(), path)).include
        if is_ignored is not None:
            return is_ignored
    return False


def _inherited_rules(root: Path) -> Rules:
    repository = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    above = [folder for folder in reversed(root.parents) if folder.is_relative_to(repository)]
    rules = [rule for folder in above for rule in _rules_in(folder)]
    if _is_ignored(root, rules):
        return []  # a project in an ignored folder still needs its code
    return rules


def _files_under(folder: Path, rules: Rules, visited: set[Path], key_files: list[Path]) -> Iterator[Path]:
    """Yields the files that may be copied, and adds the key files that it passes over to a list."""
    if folder.resolve() in visited or not os.access(folder, os.R_OK | os.X_OK):
        return
    visited = visited | {folder.resolve()}
    rules = rules + _rules_in(folder)
    for path in sorted(folder.iterdir()):
        if secret_rules.is_key_folder(path) if path.is_dir() else secret_rules.is_key_file(path):
            key_files += filter(Path.is_file, [path, *path.glob("*")])
            continue
        if _NEVER.match_file(_for_matching(path.name, path)) or _is_ignored(path, rules):
            continue
        if path.is_file() and os.access(path, os.R_OK):
            yield path
        elif path.is_dir() and not any((path / sign).exists() for sign in _NOT_A_PROJECT):
            yield from _files_under(path, rules, visited, key_files)


def _gives_values_to_variables(file: Path) -> bool:
    if file.suffix == ".py" or file.stat().st_size > MAX_FILE_BYTES:
        return False
    return secret_rules.gives_values_to_variables(file.read_bytes())


def take_snapshot(
    root: Path,
    packages: Sequence[Path] = (),
    *,
    always: Sequence[Path] = (),
    never: Sequence[Path] = (),
    copies_root: bool = True,
) -> Snapshot:
    """Chooses the files of a run's copy of the code, leaving out key files and whatever git ignores.

    Args:
        root: The task's folder.
        packages: Local packages and modules outside it.
        always: Files under `root` that are copied whatever the rules say.
        never: Files that are left out.
    """
    files = {}
    key_files: list[Path] = []
    for prefix, folder in [(PROJECT, root), *((f"{PACKAGES}/{package.name}", package) for package in packages)]:
        if prefix == PROJECT and not copies_root:
            continue
        if folder.is_file():
            files[prefix] = folder
            continue
        for file in _files_under(folder, _inherited_rules(folder), set(), key_files):
            if file not in never:
                files[f"{prefix}/{file.relative_to(folder).as_posix()}"] = file
    unnamed_keys = set(filter(secret_rules.holds_only_a_key, files.values()))
    key_files += sorted(unnamed_keys)
    files = {
        name: file for name, file in files.items() if not (file in unnamed_keys or _gives_values_to_variables(file))
    }
    files |= {f"{PROJECT}/{file.relative_to(root).as_posix()}": file for file in always}
    return replace(_within_limits(root, files), secrets=Secrets(key_files=key_files))


def _in_data_folders(files: dict[str, Path], sizes: dict[str, int]) -> set[str]:
    """Returns the data files of the subfolders that pass the limits by themselves. A part of one is of no use."""
    by_folder = defaultdict(list)
    for name, file in files.items():
        *folder, _ = name.split("/", 2)
        if len(folder) == 2 and sizes[name] <= MAX_FILE_BYTES and not is_config(file) and not is_code(file):
            by_folder[tuple(folder)].append(name)
    data: set[str] = set()
    for names in by_folder.values():
        if len(names) > MAX_FILES or sum(sizes[name] for name in names) > MAX_TOTAL_BYTES:
            data.update(names)
    return data


def _within_limits(root: Path, files: dict[str, Path]) -> Snapshot:
    """Keeps all Python files, and then the others from the top down, for as long as they fit."""
    sizes = {name: file.stat().st_size for name, file in files.items()}
    data = _in_data_folders(files, sizes)
    kept: dict[str, Path] = {}
    total = 0
    for name in sorted(files, key=lambda name: (not name.endswith(".py"), name.count("/"), sizes[name])):
        if name in data:
            continue
        fits = total + sizes[name] <= MAX_TOTAL_BYTES and len(kept) < MAX_FILES
        if name.endswith(".py") and not fits:
            raise InputError(
                f"{root}: the Python files here pass the limit of {MAX_FILES:,} files or {MAX_TOTAL_BYTES // 10**6} MB "
                "for a run's copy of the code. Give the task a folder of its own, or list the rest in .gitignore."
            )
        if fits and (name.endswith(".py") or sizes[name] <= MAX_FILE_BYTES):
            kept[name] = files[name]
            total += sizes[name]
    return Snapshot(kept, [name.partition("/")[2] for name in files if name not in kept])


def git_state(folder: Path) -> dict[str, str | bool] | None:
    """Returns the commit that the folder is at and whether it has been edited, or None outside a repository."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()

    try:
        return {"commit": git("rev-parse", "HEAD"), "dirty": bool(git("status", "--porcelain", "-uno", "."))}
    except (OSError, subprocess.SubprocessError):
        return None
