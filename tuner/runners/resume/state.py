"""What a reported checkpoint needs besides the code's own files, so that a resume from it is exact.

It is stored beside the checkpoint, so that an export holds only what the code has saved.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.core.files import SavedFile
from tuner.errors import DamagedFile
from tuner.secrets.placeholders import active, map_texts

if TYPE_CHECKING:  # a script that reports imports this module, and should start quickly
    from tuner.storage.store import Store

SUFFIX = ".resume"  # the recorder knows it too, and deletes such a file with its checkpoint

# Plain data, such as the states of random generators. A report's may also have an `obstacle`, which says why it is
# not exact, or a `difference`, which says how the resume before it went wrong.
ResumeState = dict[str, Any]

NOT_EXACT: ResumeState = {"is_exact": False}  # no trial resumes from the checkpoint
AWAITS_NEXT_PASS: ResumeState = {"awaits_next_pass": True}  # the state follows once the loop has come round


def is_exact(state: ResumeState | None) -> bool:
    """Returns whether a trial may resume from the checkpoint that came with this state."""
    return not state or bool(state.get("is_exact", True))


def store_resume_state(store: Store, checkpoint: SavedFile, state: ResumeState | None) -> None:
    """Writes the state beside its checkpoint in the run."""
    if not state or not is_exact(state):
        return
    with store.writing(checkpoint.path + SUFFIX) as file:
        file.write_text(json.dumps(map_texts(state, active().hide)), "utf-8")


def unpack_resume_state(
    store: Store, checkpoint: SavedFile, folder: Path, *, is_forked: bool, is_checked: bool
) -> None:
    """Writes a checkpoint's state, if it has one, beside the folder into which the checkpoint was unpacked.

    Raises:
        DamagedFile: If it is not whole.
    """
    path = checkpoint.path + SUFFIX
    if store.size(path) is None:
        return
    with store.reading(path) as file:
        try:
            state = json.loads(file.read_bytes())
        except ValueError:
            raise DamagedFile(store.address(path), checkpoint.path) from None
    if is_forked or not is_checked:  # another config or edited code rightly gives another setup
        state.pop("setup", None)
    Path(f"{folder}{SUFFIX}").write_text(json.dumps(active().fill(state) | {"is_forked": is_forked}), "utf-8")


def read_resume_state(folder: Path) -> ResumeState:
    """Returns the state of the checkpoint that was unpacked into this folder."""
    file = Path(f"{folder}{SUFFIX}")
    state: ResumeState = json.loads(file.read_bytes()) if file.exists() else {}
    return state
