"""Which of the files in a run's `shared` folder are there, and which are still needed."""

from __future__ import annotations

from collections.abc import Iterable

from tuner.core.files import SHARED_FOLDER, SavedFile, SharedFile
from tuner.record.state import RunState
from tuner.record.trials import KeptFile
from tuner.storage.store import Store


def shared_by(files: Iterable[KeptFile]) -> frozenset[SharedFile]:
    """Returns the shared files that any of these files needs."""
    return frozenset().union(*(file.saved.shared for file in files))


def missing_part(store: Store, file: SavedFile) -> str | None:
    """Returns the path of a saved file, or of a shared file that it needs, that is absent or has the wrong size."""
    if store.size(file.path) != file.size:
        return file.path
    if file.shared:
        sizes = store.sizes(SHARED_FOLDER)
        for shared in sorted(file.shared):
            if sizes.get(shared.path) != shared.size:
                return shared.path
    return None


def unneeded_shared_files(state: RunState, store: Store) -> set[str]:
    """Returns the paths of the shared files that no kept file needs and no running attempt has claimed.

    What a killed worker left half-written is among them.
    """
    kept = shared_by(file for trial in state.all_trials() for file in trial.files())
    kept_paths = {shared.path for shared in kept}
    claimed = tuple({shared.path for claim in state.claims.values() for shared in claim})
    # A file that is being written has a longer name, which starts with its final one.
    return {path for path in store.sizes(SHARED_FOLDER) if path not in kept_paths and not path.startswith(claimed)}
