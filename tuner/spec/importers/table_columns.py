"""Finds the columns of a table of results that hold the scores and the values of the space's keys."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tuner.errors import Fault, InputError, Place
from tuner.spec.space.configs import Configs

UNNAMED_SCORES = ("score", "value")  # of `tuner status --csv`, and of Optuna

# Optuna, MLflow, Ray Tune, scikit-learn and W&B say with a prefix whether a column is a setting or a result.
_SETTING = re.compile(r"params?[._]|config\.|allocate\|")
_RESULT = re.compile(r"metrics\.|summary\.")
# These count only in a table of Optuna's, since `value_loss` is also a metric's own name. The objective's comes first.
_OPTUNA_RESULTS = ("value_", "values_", "user_attrs_")


@dataclass(frozen=True)
class Columns:
    """The index of the scores' column if there is one, and that of each key which has one."""

    score: int | None
    keys: dict[str, int]


def _normal(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold()).replace("/", ".")


class _Header:
    """A row of names, whose columns are each taken at most once."""

    def __init__(self, cells: list[str], place: Place) -> None:
        self._cells = cells
        self._place = place
        self._taken: set[int] = set()
        self.names = dict(enumerate(map(_normal, cells)))
        self.settings = self.after(_SETTING)

    def after(self, prefix: re.Pattern[str]) -> dict[int, str]:
        """Returns the rest of each name that has the prefix, by its column."""
        return {index: name[match.end() :] for index, name in self.names.items() if (match := prefix.match(name))}

    def take(self, name: str, among: dict[int, str], *, may_be_nested: bool = False) -> int | None:
        """Returns the column with this name, or with `may_be_nested`, one whose name ends in it."""
        wanted = _normal(name)
        found = [
            index
            for index, own in among.items()
            if index not in self._taken and (own == wanted or (may_be_nested and own.endswith(f".{wanted}")))
        ]
        if len(found) > 1:  # the exact spelling tells `C` from `c`
            found = [index for index in found if self._cells[index].endswith(name)] or found
        if len(found) > 1:
            first, second = (self._cells[index] for index in found[:2])
            message = f"two columns have this name, {first!r} and {second!r}. Rename or remove one."
            raise InputError(Fault(self._place, name, message))
        self._taken.update(found)
        return found[0] if found else None


def _first(columns: Iterable[int | None]) -> int | None:
    return next((column for column in columns if column is not None), None)


def _results(header: _Header) -> Iterator[dict[int, str]]:
    """Yields the names that the metric may have, with the surest first."""
    yield header.after(_RESULT)
    if any(name.startswith("params_") for name in header.names.values()):
        yield from (header.after(re.compile(prefix)) for prefix in _OPTUNA_RESULTS)
    yield header.names


def find_columns(cells: list[str], configs: Configs, metric: str, place: Place) -> Columns:
    """Returns what the columns hold, if this row is the header.

    Raises:
        InputError: If two columns fit one name equally well.
    """
    header = _Header(cells, place)
    full_names = {key: [key, *target.names] for key, target in configs.targets.items()}
    last_words = {key: key.rpartition(".")[2] for key in configs.targets}
    short_names = {key: [word] for key, word in last_words.items() if list(last_words.values()).count(word) == 1}
    keys: dict[str, int] = {}

    def take_keys(names: dict[str, list[str]], among: dict[int, str], *, may_be_nested: bool = False) -> None:
        for key in [key for key in names if key not in keys]:
            column = _first(header.take(name, among, may_be_nested=may_be_nested) for name in names[key])
            if column is not None:
                keys[key] = column

    take_keys(full_names, header.settings)
    take_keys(full_names, header.settings, may_be_nested=True)  # as under Ray Train's `train_loop_config`
    take_keys(short_names, header.settings)
    # A plain `loss` beside a `score` is the key of that name. With no other scores, it is the metric.
    has_unnamed_score = any(name in UNNAMED_SCORES for name in header.names.values())
    plain = {index: name for index, name in header.names.items() if has_unnamed_score or name != _normal(metric)}
    take_keys(full_names, plain)
    take_keys(short_names, plain)
    if not keys:
        return Columns(None, {})
    score = _first(header.take(metric, names) for names in _results(header))
    if score is None:
        score = _first(header.take(name, header.names) for name in UNNAMED_SCORES)
    return Columns(score, keys)
