"""Freezes the user's folder as a `tune-run` starts, so that every trial can begin from the same files.

The image stands for the whole file system. The project lies at its own path in it, and each folder above holds links
to its real neighbours, so `../data` reads what it always did. Within the project, what is small is copied and what is
large is linked. Scripts are always copied, since Python would follow a link back to the user's folder.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tuner.core.files import MARKER
from tuner.record.code.file_kinds import MAX_FILE_BYTES, is_code, is_config, is_program
from tuner.record.code.snapshot import MAX_FILES, MAX_TOTAL_BYTES
from tuner.runners.code.task_code import TaskCode
from tuner.runners.processes.reaper import deleted_afterwards
from tuner.runners.working_folder.changes import listing_of
from tuner.spec.commands.scripts import entry_file, python_sources
from tuner.storage.store import LocalStore

IMAGE = "image"
PROJECT_LINK = "project"  # to the folder that the image stands for; it is made last, so its time is that of the freeze
CROWD_LINK = "crowd"  # to a crowded parent of the project; the links to its entries lead through this one
SCRATCH_PREFIX = "tuner-folders-"
MAX_NEIGHBOURS = 200  # a folder with more, such as /tmp or /home, takes too long to link unless it is the parent
_PATH_ABOVE = re.compile(r"(?<![\w./])(?:\./)?((?:\.\./)+[\w.-]*\w)")
_JOINED_ABOVE = re.compile(r"""(?:["']\.\.["']\)?|\.parent\.parent) *[,/] *["']([\w.-]*\w)""")  # join("..", "out")


def is_managed(folder: Path) -> bool:
    """Returns whether a folder belongs to a tool, such as git, Python or tuner. It is neither copied nor watched."""
    if folder.name in (".git", "node_modules") or folder.name.startswith(SCRATCH_PREFIX):
        return True
    is_run = os.path.exists(folder / MARKER) and os.path.exists(folder / "ledger")
    return is_run or os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")


@contextmanager
def new_scratch(parent: Path | None = None) -> Iterator[str]:
    """Yields a private folder for an image or a copy of it. It is outside the run, as it holds `.env`."""
    folder = os.path.realpath(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent or os.environ.get("TUNER_SCRATCH")))
    with deleted_afterwards(folder):
        yield folder


def is_frozen(scratch: Path) -> bool:
    """Returns whether this process can use the image in a scratch folder."""
    return os.path.lexists(scratch / PROJECT_LINK) and os.access(scratch, os.W_OK)


class Image:
    """The image in a scratch folder.

    Attributes:
        root: The folder that stands for the file system's root.
        project: The user's folder.
        frozen_at: When the image was made, in nanoseconds by the disk's clock.
        listing: All that it holds.
        links: The target of each link that leaves it.
    """

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.root = scratch / IMAGE
        self.project = (scratch / PROJECT_LINK).readlink()
        self.frozen_at = (scratch / PROJECT_LINK).lstat().st_ctime_ns
        self.listing = listing_of(self.root)
        self.name_of_copy = cache(self._name_of_copy)
        names = [name for name, stamp in self.listing.items() if stat.S_ISLNK(stamp.mode)]
        targets = {name: os.readlink(f"{self.root}/{name}") for name in names}
        self.links = {name: Path(target) for name, target in targets.items() if os.path.isabs(target)}
        crowd = scratch / CROWD_LINK
        self._outside_the_crowd = {name: target for name, target in self.links.items() if target.parent != crowd}
        self.links |= {name: Path("/", name) for name in self.links.keys() - self._outside_the_crowd.keys()}

    def links_in_reach(self) -> dict[str, Path]:
        """Returns `links`, without those in a crowded parent for as long as nobody has followed any of them."""
        is_crowded = len(self._outside_the_crowd) < len(self.links)
        if is_crowded and (self.scratch / CROWD_LINK).lstat().st_atime_ns > 0:
            return self.links
        return self._outside_the_crowd

    @cached_property
    def linked_files(self) -> dict[str, Path]:
        """The links that stand for files which were too large to copy."""
        above = set(self.project.parents)
        return {name: target for name, target in self.links.items() if target.parent not in above and target.is_file()}

    def _name_of_copy(self, path: str) -> str | None:
        """Returns the name in `listing` of an absolute path in the project, unless that is only linked."""
        real = Path(os.path.realpath(path))
        name = str(real.relative_to(real.anchor))
        is_copied = name in self.listing and name not in self.links
        return name if is_copied and os.path.isabs(path) and real.is_relative_to(self.project) else None


def inside(image: Path, path: Path) -> Path:
    """Returns the place of an absolute path in an image, or in a copy of one."""
    return image / path.relative_to(path.anchor)


def _project_of(code: TaskCode) -> Path:
    """Returns the user's own folder where this machine has it, and otherwise the run's copy of it."""
    if not code.command:
        return code.working_folder.resolve()
    if code.home and code.home.is_dir():
        return code.home.resolve()
    return code.root.resolve()


def _names_in(folder: str | Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:  # such as /home on a shared machine
        return []


def _children(folder: str | Path) -> list[str]:
    return [os.path.join(folder, name) for name in sorted(_names_in(folder))]


class _Entry(NamedTuple):
    """A file to copy, a folder to make, or something that is only ever linked."""

    path: str  # and no `Path`, which would take most of the time in a large folder
    is_folder: bool = False
    size: int | None = None  # of a file that may be copied


class _Freezer:
    """Fills an image, and keeps what each trial has to copy within the limits of a run's copy of the code.

    Args:
        image: The folder to fill, which has the project's own folder already.
        project: The user's folder.
        code_folders: The folders around the script and its modules, which are entered however much they hold.
    """

    def __init__(self, image: Path, project: Path, code_folders: set[Path]) -> None:
        self._image = image
        self._project = project
        self._code_folders = code_folders
        self._bytes_left = MAX_TOTAL_BYTES
        self._entries_left = MAX_FILES

    def add(self, paths: Iterable[str]) -> None:
        """Adds files and folders, the smallest first.

        A folder is either rebuilt to its full depth or linked as a whole, because `os.walk` and `rglob` would pass
        over a linked folder within it.
        """
        listings = [list(islice(self._walk(path), self._entries_left + 1)) for path in paths]
        for entries in sorted(listings, key=_share_of_the_limits):
            top = entries[0].path
            if len(entries) <= max(1, self._entries_left):
                self._rebuild(entries)
            elif Path(top) in self._code_folders:
                os.mkdir(f"{self._image}{top}")
                self.add(_children(top))
            else:
                os.symlink(top, f"{self._image}{top}")

    def link_the_rest(self, folder: Path) -> None:
        """Links whatever a folder above the project holds that has not been added."""
        names = _names_in(folder)
        way = folder
        if len(names) > MAX_NEIGHBOURS:
            if folder != self._project.parent:
                return
            way = self._image.with_name(CROWD_LINK)
            way.symlink_to(folder)
            os.utime(way, ns=(0, 0), follow_symlinks=False)  # so that its first use shows
        for name in names:
            with suppress(FileExistsError):
                os.symlink(os.path.join(way, name), f"{self._image}{folder}/{name}")

    def _walk(self, path: str, parents: tuple[str, ...] = ()) -> Iterator[_Entry]:
        if not os.access(path, os.R_OK) or (os.path.islink(path) and self._stays_a_link(path, parents)):
            yield _Entry(path)
        elif os.path.isfile(path):
            yield _Entry(path, size=os.path.getsize(path))
        elif not os.path.isdir(path) or is_managed(Path(path)):
            yield _Entry(path)
        else:
            yield _Entry(path, is_folder=True)
            for child in _children(path):
                yield from self._walk(child, (*parents, path))

    def _stays_a_link(self, link: str, parents: tuple[str, ...]) -> bool:
        """Returns False for a link of the user's that is treated as the file or the folder that it leads to."""
        target = Path(link).resolve()
        if target.is_relative_to(self._project) or target.suffix == ".py":  # a script imports from beside its target
            return True
        return any(Path(folder).resolve().is_relative_to(target) for folder in (str(self._project), *parents))

    def _rebuild(self, entries: list[_Entry]) -> None:
        self._entries_left = max(0, self._entries_left - len(entries))
        copied = self._files_to_copy([entry for entry in entries if entry.size is not None])
        self._bytes_left -= _total_bytes(copied)
        for entry in entries:
            place = f"{self._image}{entry.path}"
            if entry.is_folder:
                os.mkdir(place)
            elif entry in copied:
                with suppress(FileNotFoundError):  # the user's other work has just removed it
                    shutil.copy2(entry.path, place)
            else:
                os.symlink(self._link_target(entry.path), place)

    def _link_target(self, path: str) -> str:
        """Returns the path itself, unless it is a link within the project, which has to lead to the trial's own."""
        target = os.path.realpath(path) if os.path.islink(path) else path
        if target != path and Path(target).is_relative_to(self._project):
            return os.path.relpath(target, os.path.dirname(path))
        return path

    def _files_to_copy(self, files: list[_Entry]) -> set[_Entry]:
        """Returns all the files if they fit. Of a data folder, it returns the code, the configs and the smallest."""
        if _total_bytes(files) <= self._bytes_left:
            return set(files)
        copied = set()
        allowance = min(MAX_FILE_BYTES, self._bytes_left)
        for file in sorted(files, key=lambda file: file.size or 0):
            size = file.size or 0
            allowance -= size
            if allowance >= 0 or (size <= MAX_FILE_BYTES and (is_config(Path(file.path)) or is_code(Path(file.path)))):
                copied.add(file)
        return copied


def _total_bytes(entries: Iterable[_Entry]) -> int:
    return sum(entry.size or 0 for entry in entries)


def _share_of_the_limits(entries: list[_Entry]) -> float:
    return max(len(entries) / MAX_FILES, _total_bytes(entries) / MAX_TOTAL_BYTES)


def _named_neighbours(code: TaskCode, project: Path, files: list[Path]) -> set[Path]:
    """Returns what the command, the config or the code names outside the project, as in `../results/best.pt`."""
    texts = [*code.command]
    if code.driver:
        texts.append(str([code.driver.base, code.driver.written_space]))
    texts += [file.read_text(errors="replace") for file in files if is_code(file) or is_config(file)]
    texts = [text for text in texts if ".." in text or ".parent" in text]  # which is far quicker than the patterns
    names = {name for text in texts for name in _PATH_ABOVE.findall(text)}
    names |= {f"../{name}" for text in texts for name in _JOINED_ABOVE.findall(text)}
    paths = {Path(os.path.normpath(project / name)) for name in names}
    return {path for path in paths if os.path.lexists(path) and not project.is_relative_to(path)}


def _copied_files(folder: Path) -> list[Path]:
    """Returns the files that a folder of the image holds itself, and not as links."""
    return [folder / name for name, stamp in listing_of(folder).items() if stat.S_ISREG(stamp.mode)]


def _restore_recorded(file: Path, place: Path) -> None:
    """Puts a file of the run's copy of the code in place of the user's, if that has changed since or is gone."""
    if place.resolve() != place:  # it would be written through a link
        return
    if place.is_file() and place.read_bytes() == file.read_bytes():
        return
    place.parent.mkdir(parents=True, exist_ok=True)
    place.unlink(missing_ok=True)
    shutil.copy(file, place)


def _hide(run: Path) -> None:
    """Takes the link to the run itself out, or a script that looks for a checkpoint would find another trial's."""
    if run.parent.resolve() == run.parent and run.is_symlink():
        run.unlink()


def _make_programs_executable(files: list[Path]) -> None:
    """An archive does not keep the permission to execute."""
    for file in filter(is_program, files):
        file.chmod(file.stat().st_mode | stat.S_IXUSR)


def freeze(code: TaskCode, scratch: Path) -> Path:
    """Writes the image of the user's folder into `scratch`. For a command, the run's copy of the code wins over it.

    Returns:
        The project's place in the image. Code that runs only once can run right there, and needs no further copy.
    """
    image = scratch.resolve() / IMAGE
    project = _project_of(code)
    recorded = [code.root / name for name in code.files]
    _make_programs_executable(recorded)  # first, since the run's copy may be the project
    entry = entry_file(code.command, project)
    sources = [entry, *python_sources(entry, project)] if entry else []
    code_folders = {folder for source in sources for folder in source.parents}
    inside(image, project).mkdir(parents=True)

    freezer = _Freezer(image, project, code_folders)
    freezer.add(_children(project))
    own_files = recorded or _copied_files(inside(image, project))  # there may be no run yet, as under `tuner train`
    neighbours = _named_neighbours(code, project, [*own_files, *sources])
    if str(entry) not in code.command:  # `python ../train.py`, with the modules beside it
        around = {path for source in sources for path in (source, *source.parents) if path.parent in project.parents}
        neighbours |= {path for path in around if not project.is_relative_to(path)}
    freezer.add(map(str, sorted(neighbours)))
    for folder in project.parents:
        freezer.link_the_rest(folder)
    if code.command:  # a task or a function is imported from the run's copy itself
        for file in recorded:
            _restore_recorded(file, inside(image, project / file.relative_to(code.root)))
    if isinstance(code.store, LocalStore):
        _hide(inside(image, code.store.root.resolve()))
    (scratch / PROJECT_LINK).symlink_to(project)
    return inside(image, project)
