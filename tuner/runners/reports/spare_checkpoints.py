"""Local copies of the checkpoints that a function has reported, in case it goes on to return the score of one."""

from __future__ import annotations

import math
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tuner.core.objective import Objective

MAX_BYTES = 1_000_000_000


def is_same_score(one: float, other: float | None) -> bool:
    """Returns whether two scores differ by no more than a second evaluation of one model may."""
    return other is not None and math.isclose(one, other, rel_tol=1e-6)


def _size(source: Path) -> int:
    return sum(file.stat().st_size for file in (source, *source.rglob("*")) if file.is_file())


def is_too_large(source: Path) -> bool:
    """Returns whether a checkpoint is too large for a spare copy at every report."""
    return _size(source) > MAX_BYTES / 10


@dataclass(frozen=True)
class Spare:
    """The copy of a checkpoint, and the score of its report."""

    score: float
    path: Path
    size: int


class SpareCheckpoints:
    """Holds the checkpoints with the best scores, as far as there is room, and the latest."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._spares: list[Spare] = []
        self._folder = tempfile.TemporaryDirectory(prefix="tuner-spares-", ignore_cleanup_errors=True)

    def add(self, score: float, source: Path) -> None:
        """Copies a checkpoint, unless it is too large."""
        with suppress(OSError):  # there is no room, or it holds a pipe
            size = _size(source)
            if not math.isfinite(score) or is_too_large(source):
                return
            while self._spares and size + sum(spare.size for spare in self._spares) > MAX_BYTES:
                worst = min(self._spares, key=lambda spare: self._objective.signed(spare.score))
                self._spares.remove(worst)
                shutil.rmtree(worst.path.parent)
            path = Path(tempfile.mkdtemp(dir=self._folder.name), source.name)
            if source.is_dir():
                shutil.copytree(source, path, ignore_dangling_symlinks=True)
            else:
                shutil.copy2(source, path)
            self._spares.append(Spare(score, path, size))

    def with_score(self, score: float) -> Spare | None:
        """Returns the latest checkpoint that has this score."""
        return next((spare for spare in reversed(self._spares) if is_same_score(score, spare.score)), None)

    def better_than(self, score: float | None) -> Spare | None:
        """Returns the best checkpoint, if it beats this score."""
        best = max(self._spares, key=lambda spare: self._objective.signed(spare.score), default=None)
        return best if best and (score is None or self._objective.is_better(best.score, than=score)) else None

    def close(self) -> None:
        self._folder.cleanup()
