"""Finds the user's own files from a run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from tuner.storage.store import LocalStore, Store

if TYPE_CHECKING:
    from tuner.record.events import DriverStarted


def search_folder(store: Store, driver: DriverStarted) -> Path | None:
    """Returns the search file's folder: where it was, or in the same place relative to the run if both have moved."""
    original = Path(driver.folder)
    places = [original]
    if isinstance(store, LocalStore) and driver.folder_from_run:
        places.append(Path(os.path.normpath(store.root / driver.folder_from_run)))
    for place in places:
        if os.path.exists(place / driver.search_file):
            return place
    if os.path.isdir(original):
        return original
    return None
