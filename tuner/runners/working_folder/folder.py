"""The folder in which a worker runs its trials. Each finds it as the search began, and what each writes is kept."""

from __future__ import annotations

import atexit
import os
import shutil
import stat
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, chdir, closing, contextmanager, suppress
from functools import cache
from pathlib import Path

from tuner.core.decisions import Outcome
from tuner.core.files import LINKS_FILE, written_folder
from tuner.core.states import AttemptKind, Cause, TrialState
from tuner.planning.attempts import Attempt
from tuner.runners.base import WorkerContext
from tuner.runners.code.task_code import TaskCode
from tuner.runners.reporter import Reporter
from tuner.runners.working_folder.changes import CLOCK_TICK_NS, FOLDER, Listing, Stamp, differing, listing_of, stamp_of
from tuner.runners.working_folder.copy import ImageCopy, copy_file
from tuner.runners.working_folder.copy_on_write import copied_on_write
from tuner.runners.working_folder.image import Image, freeze, inside, is_frozen, new_scratch
from tuner.runners.working_folder.kept_files import KeptFiles, discard_earlier
from tuner.runners.working_folder.mixed_paths import MixedPaths, unwatched
from tuner.runners.working_folder.shared_paths import changed_shared_path, records_access
from tuner.secrets.saved_files import filled_meanwhile
from tuner.storage.store import Store

ABOVE = "_parent"  # stands for `..` among the files that are kept
CHECK_COST = 0.05  # of the time, at most, for looking behind links where trials may be very short

Gather = Callable[[Path], list[Path]]  # waits for all ranks of a trial, and returns what each has passed


def kept_name(path: str, working: Path) -> str:
    """Returns the name under which a file of a working folder, or of the folders above that, is kept."""
    return "/".join(ABOVE if part == ".." else part for part in Path(os.path.relpath(path, working)).parts)


def _restore(kept: KeptFiles, working: Path) -> None:
    """Puts the files that a trial has written back into a working folder."""
    kept.fetch()
    if not kept.folder.is_dir():
        return
    with filled_meanwhile(kept.folder):
        for name, stamp in listing_of(kept.folder).items():
            parts = [".." if part == ABOVE else part for part in name.split("/")]
            place = Path(os.path.normpath(working.joinpath(*parts)))
            if name == LINKS_FILE or place.parent.resolve() != place.parent:  # it has grown too large to be copied
                continue
            if stamp == FOLDER:
                with suppress(FileExistsError):
                    place.mkdir()
            else:
                copy_file(kept.folder / name, place)


@cache
def _scratch_until_exit() -> str:
    cleanup = ExitStack()
    atexit.register(cleanup.close)
    return cleanup.enter_context(new_scratch())


def folder_for_loading(code: TaskCode, store: Store, attempt: Attempt) -> Path:
    """Returns a new copy of the user's folder, with what a finished trial wrote in its own.

    It stays until this process ends, since the user's modules and data sets may hold absolute paths into it.
    """
    scratch = Path(tempfile.mkdtemp(dir=_scratch_until_exit()))
    working = freeze(code, scratch)
    with closing(KeptFiles(store, attempt, spare=scratch / "kept")) as kept:
        _restore(kept, working)
    return working


def _moved(source: Path, place: Path) -> bool:
    try:
        os.replace(source, place)
    except OSError:  # the run is on another disk
        return False
    return True


class WorkingFolder:
    """Lends one copy of the user's folder to each attempt on a worker in turn.

    Args:
        context: The worker.
        gather: How the ranks of a trial reach each other, if it has several. Those on one machine share one copy.

    Attributes:
        scratch: A private folder on this machine.

    Example:
        >>> with folder.lent_to(attempt, reporter):
        ...     outcome = run_command(cwd=folder.path)
        >>> return folder.checked(attempt, outcome)
    """

    def __init__(self, context: WorkerContext, gather: Gather | None = None) -> None:
        self._context = context
        self._gather = gather
        cleanup = ExitStack()
        weakref.finalize(self, cleanup.close)
        driver = context.code.driver
        is_in_search = context.store is context.code.store  # and not under `tuner train`
        if is_in_search and driver and driver.scratch and is_frozen(Path(driver.scratch)):
            scratch = Path(driver.scratch).resolve()
            self.scratch = Path(cleanup.enter_context(new_scratch(parent=scratch)))
        else:  # as on another machine
            scratch = self.scratch = Path(cleanup.enter_context(new_scratch()))
            freeze(context.code, scratch)
        self._image = Image(scratch)
        self._copy = ImageCopy(self._image, self.scratch)
        cleanup.callback(self._copy.close)
        self._knows_use = records_access(self.scratch)
        self._next_check = 0.0
        self._is_shared = False  # whether the copy is another rank's
        self._stored: Listing = {}  # the state of the copy that the kept files stand for

    @property
    def root(self) -> Path:
        """The copy, which also holds what lies above the project."""
        return self._copy.root

    @property
    def path(self) -> Path:
        """The project's place in the copy, which is a trial's working directory."""
        return inside(self.root, self._image.project)

    def listing(self) -> Listing:
        """Returns what the copy holds. This is the same object for as long as nothing changes."""
        return self._copy.listing()

    def run(self, attempt: Attempt, reporter: Reporter, call: Callable[[], Outcome]) -> Outcome:
        """Runs an attempt of a function or a task in the folder, and returns its checked outcome."""
        mixed = MixedPaths(self._image, self._copy)
        with self.lent_to(attempt, reporter), chdir(self.path):
            try:
                with mixed.watching():
                    outcome = call()
            except Exception:
                if not mixed.problem or attempt.kind is not AttemptKind.TRAIN:
                    raise
                return Outcome(TrialState.FAILED, mixed.problem, Cause.BAD_SETUP)  # the error's likely cause
        if mixed.problem and attempt.kind is AttemptKind.TRAIN:
            return Outcome(TrialState.FAILED, mixed.problem, Cause.BAD_SETUP, at=outcome.at)
        return self.checked(attempt, outcome)

    @contextmanager
    def lent_to(self, attempt: Attempt, reporter: Reporter) -> Iterator[None]:
        """Gives an attempt the files of earlier ones, and keeps what it writes, at each checkpoint and at its end."""
        with ExitStack() as stack:
            if self._gather:
                self._join_the_first_rank_here(self._gather(self._copy.first_root))
            if not self._is_shared:
                self._copy.reset()  # what the last trial's processes and other ranks wrote after its end
                stack.callback(self._copy.reset)
                # A check loads the winner as a user would, in another copy. A probe, like a fork, gets no files.
                if attempt.kind not in (AttemptKind.CHECK, AttemptKind.PROBE):
                    stack.enter_context(self._keeping(attempt, reporter))
            if self._gather:
                self._gather(self.root)  # no rank starts before the files are back
            yield

    @contextmanager
    def lasting(self) -> Iterator[None]:
        """Lets later trials have what the block writes. It is for what they share anyway: imports and cached values."""
        if self._is_shared:  # the rank that owns the copy may be past its own block, and writing the trial's files
            yield
            return
        root = self.root
        before = self._copy.listing()
        self._copy.rename(self._copy.first_root)  # so that the absolute paths which the block takes stay valid
        try:
            yield
            with unwatched():
                self._copy.make_lasting(before)
        finally:
            self._copy.rename(root)

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Enters the folder for an import of the user's code."""
        with chdir(self.path), self.lasting():
            yield

    def checked(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        """Returns the outcome, or one that stops the search if something that trials share has changed."""
        began = time.monotonic()
        if attempt.kind is not AttemptKind.TRAIN or self._is_shared or began < self._next_check:
            return outcome
        changed = changed_shared_path(self._image, self.root, knows_use=self._knows_use)
        if not self._context.code.command:
            self._next_check = began + (time.monotonic() - began) / CHECK_COST
        if not changed:
            return outcome
        reason = (
            f"{changed} has changed during the search. That is your own file and no copy, since it is too large to "
            "copy or lies outside the project. If you did not change it, a trial has overwritten it. If it is a cache "
            "that is now complete, nothing needs fixing. Otherwise move it out of the way, or have trials write to "
            "another relative path"
        )
        return Outcome(TrialState.FAILED, reason, Cause.BAD_SETUP, at=outcome.at)

    def protecting_linked_files(self) -> AbstractContextManager[None]:
        """Returns a context in which a child process that writes to a linked file gets a copy, where that can be."""
        return copied_on_write(self._image.linked_files, self._make_own)

    def own_version(self, path: str) -> str | None:
        """Returns the copy's place for an absolute path in the user's folder, or None if it has no copy of that."""
        name = self._image.name_of_copy(path)
        return name and f"{self.root}/{name}"

    def _make_own(self, name: str) -> None:
        if (link := self.root / name).is_symlink():
            os.replace(shutil.copy2(self._image.links[name], self.scratch / "own"), link)
            self._stored = self._stored | {name: stamp_of(link.lstat())}

    def _join_the_first_rank_here(self, roots: list[Path]) -> None:
        first = next(filter(os.path.isdir, roots))
        if first != self.root and not self._is_shared:
            self._copy.give_way_to(first)
            self._is_shared = True

    @contextmanager
    def _keeping(self, attempt: Attempt, reporter: Reporter) -> Iterator[None]:
        store = self._context.store
        kept = KeptFiles(store, attempt, spare=self.scratch / "kept")
        with ExitStack() as stack:
            stack.callback(kept.close)
            if not self._gather:  # ranks know their copy by its first name
                self._take_the_name_of(attempt)
                stack.callback(self._copy.rename, self._copy.first_root)
            if attempt.checkpoint or attempt.kind is AttemptKind.FINAL:
                _restore(kept, self.path)
            elif self._context.rank == 0:
                discard_earlier(store, written_folder(attempt.number, attempt.repeat), attempt)
            self._stored = self._copy.listing()
            reporter.on_checkpoint = lambda: self._keep(kept)  # or a resume after a kill would find them gone
            stack.callback(self._keep, kept, is_last=True)
            yield

    def _take_the_name_of(self, attempt: Attempt) -> None:
        """Gives the copy a name that stays the same from one attempt to the next, as checkpoints may hold paths."""
        root = self._image.scratch / f"trial-{attempt.number}-{attempt.repeat}"
        if os.path.isdir(root) and not os.path.islink(root):  # a lost worker's, whose processes may still be writing
            shutil.rmtree(root.rename(tempfile.mkdtemp(dir=self.scratch)), ignore_errors=True)
        self._copy.rename(root)

    @unwatched()
    def _keep(self, kept: KeptFiles, *, is_last: bool = False) -> None:
        """Brings the kept files up to date. The last time, they are moved out of the copy where that is possible."""
        if self._copy.listing() is self._stored:
            return
        held = self._copy.open_files() if is_last else {}
        settled_before = time.time_ns() - CLOCK_TICK_NS
        now = self._copy.listing()
        changed = {}
        for name in differing(self._stored, now):
            if name not in now or (now[name] == FOLDER) != (self._stored.get(name, now[name]) == FOLDER):
                kept.remove(self._kept_name(name))
            if name in now:
                changed[name] = now[name]
        for name, stamp in changed.items():
            if "__pycache__" not in name.split("/"):
                may_move = is_last and name not in held and not self._copy.is_lasting(name)
                with suppress(FileNotFoundError):  # a thread or a process of the trial has just removed it
                    self._put(kept, name, stamp, may_move=may_move)
        kept.publish()
        unsettled = {name: Stamp(stamp.mode) for name, stamp in changed.items() if stamp.mtime_ns > settled_before}
        self._stored = now | unsettled if unsettled else now

    def _put(self, kept: KeptFiles, name: str, stamp: Stamp, *, may_move: bool) -> None:
        source = self.root / name
        place = kept.place_for(self._kept_name(name))
        if stamp == FOLDER:
            place.mkdir(exist_ok=True)
        elif stat.S_ISLNK(stamp.mode):
            target = os.readlink(source)
            if Path(target).is_relative_to(self.root):
                target = os.path.relpath(kept.folder / kept_name(target, self.path), place.parent)
            place.unlink(missing_ok=True)
            place.symlink_to(target)
        elif stat.S_ISREG(stamp.mode) and not (may_move and _moved(source, place)):
            copy_file(source, place)

    def _kept_name(self, name: str) -> str:
        return kept_name(f"{self.root}/{name}", self.path)
