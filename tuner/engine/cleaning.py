"""Frees the saved state of all of a run's trials but the winner."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from tuner.core.files import SHARED_FOLDER
from tuner.errors import InputError, StorageError
from tuner.record.events import Cleaned, FilesDeleted, FilesReleased
from tuner.record.recorder import SAVED_STATE, Recorder, with_companion
from tuner.record.retention.script_files import ScriptFiles, stored_bytes
from tuner.record.retention.shared_files import missing_part, shared_by
from tuner.record.run import Run
from tuner.record.trials import KeptFile, TrialRecord
from tuner.runners.command.models import kinds
from tuner.storage.store import Store, checksum


@dataclass(frozen=True)
class Cleaning:
    """What cleaning a run would do.

    Attributes:
        winner: The training whose files stay, along with those of the trial that it stands for.
        trials: Those that lose files.
        script_files: The size of each file that goes of what scripts have written, by its trial and its path.
        trackers_files: The size of each that stays, since only a tracker's server knows whether it has been sent.
        paths: Every file that goes, with its size.
        size: The bytes that the run takes now.
        freed: The bytes that it will take less.
    """

    winner: TrialRecord
    trials: list[TrialRecord]
    script_files: dict[int, dict[str, int]]
    trackers_files: dict[str, int]
    paths: dict[str, int]
    size: int
    freed: int


def _is_whole(store: Store, file: KeptFile) -> bool:
    if missing_part(store, file.saved):
        return False
    with store.reading(file.path) as local:
        return checksum(local) == file.saved.crc


def _model_to_keep(run: Run) -> TrialRecord:
    """Returns the winner's training, or raises InputError unless it is known to make the others' files needless."""
    if run.is_live:
        raise InputError(f"{run.store}: this search is running. Wait for its end, or stop it with `tuner stop`.")
    if run.state.winner() is None:
        raise InputError(
            f"{run.store}: this run has no winner to keep, and `tuner status` shows why. "
            "Resume its search, or delete the whole folder."
        )
    model = run.model()
    weights = [repeat.weights for repeat in model.repeats if repeat.weights]
    has_none = run.state.saves_models and not weights and not run.saved_by_command(model)
    if has_none or model.has_lost_weights or not all(_is_whole(run.store, file) for file in weights):
        raise InputError(
            f"{run.store}: the weights of the winner, {model.label}, are missing or damaged, so the other trials' are "
            "all that is left. Run the same tune-run command again, which trains the winner anew, and clean then."
        )
    return model


def _may_be_saved_state(path: str, size: int) -> bool:
    """Returns whether a file that a script has written is no plot, table, config or note."""
    name = path.split("/", 3)[3]
    return not (kinds.is_log(name) or kinds.is_description(name) or kinds.is_note(name, size))


def _files_of_scripts(run: Run, trials: list[TrialRecord]) -> tuple[dict[int, dict[str, int]], dict[str, int]]:
    """Returns the sizes of the files that go, by trial, and of those that stay for a tracker."""
    written = ScriptFiles(run.state, run.store, counts_trial_dir=bool(run.state.drivers[-1].command))
    needless: dict[int, dict[str, int]] = {}
    trackers_files = {}
    for trial in trials:
        for path, size in written.besides_logs(trial).items():
            if not _may_be_saved_state(path, size):
                continue
            if written.is_for_a_tracker(path):
                trackers_files[path] = size
            else:
                needless.setdefault(trial.number, {})[path] = size
    return needless, trackers_files


def _paths_of(files: list[KeptFile]) -> set[str]:
    own = {path for file in files for path in with_companion(file.path)}
    return own | {shared.path for shared in shared_by(files)}


def plan_cleaning(run: Run) -> Cleaning:
    """Returns what cleaning would do, and changes nothing.

    Raises:
        InputError: If the search is running, or has no winner with whole weights.
    """
    model = _model_to_keep(run)
    kept = {trial.number: trial for trial in (run.winner(), model)}
    losers = [trial for trial in run.state.all_trials() if trial.number not in kept]
    script_files, trackers_files = _files_of_scripts(run, losers)
    sizes = {path: size for path, size in run.store.sizes("trials").items() if SAVED_STATE.fullmatch(path)}
    sizes |= run.store.sizes(SHARED_FOLDER)
    stored = set(sizes)
    if run.damage:  # a damaged line may have named any of the others, and even made it the winner's
        stored &= {path for trial in losers for file in trial.files() for path in with_companion(file.path)}
    stored -= _paths_of([file for trial in kept.values() for file in trial.files()])
    paths = {path: sizes[path] for path in stored}
    for written in script_files.values():
        paths |= written
    trials = [trial for trial in losers if any(trial.files()) or trial.number in script_files]
    size = stored_bytes(run.store)
    freed = size - stored_bytes(run.store, without=paths)
    return Cleaning(model, trials, script_files, trackers_files, paths, size, freed)


@contextmanager
def _as_storage_error(run: Run) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"{error.filename or run.store}: {error.strerror}. Fix that, and clean again.") from None


def clean(run: Run, cleaning: Cleaning, say: Callable[[str], None]) -> None:
    """Records the cleaning in the ledger and then deletes its files, so one that is cut short can be run again.

    Args:
        run: The run, as it was when the cleaning was planned.
        cleaning: The plan.
        say: Tells the user when the run's lock has to be waited for.
    """
    with closing(Recorder(run.store, run.name, say)) as recorder, _as_storage_error(run):
        if recorder.run.reader.count != run.reader.count:
            raise InputError(f"{run.store}: the search has gone on meanwhile, so nothing was deleted. Try again.")
        recorder.write(Cleaned(trials=[trial.number for trial in cleaning.trials]))
        for trial in cleaning.trials:
            if paths := [file.path for file in trial.files()]:
                recorder.write(FilesReleased(trial=trial.number, paths=paths))
            if sizes := cleaning.script_files.get(trial.number):
                recorder.write(FilesDeleted(trial=trial.number, paths=sorted(sizes), size=sum(sizes.values())))
        recorder.flush(now=True)
        for path in sorted(cleaning.paths):
            run.store.delete(path)
