"""The words around a value: which of them stay the same from line to line, and what they say about the value."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tuner.runners.command.scores.readings import Kind, Phase

_PHASES = {
    Phase.VALIDATION: r"val|valid|validat(?:e|ed|ion|ing)|eval|evaluat(?:e|ed|ion|ing)|dev|h[oe]ld.?out|oo[bf]|cv",
    Phase.TEST: r"test|tested|testing|tst",
    Phase.TRAINING: r"train|training|trainval|trn|learn",
}
_KINDS = {
    Kind.SETTING: r"initial|untrained|sanity|target|threshold|namespace|args|arguments|hparams|hyperparameters|config"
    r"|baseline|majority|chance",
    Kind.BEST: r"best|lowest|highest|min|max|minimum|maximum|previous|prev|saving|saved",
    Kind.MEAN: r"mean|averaged?|avg|overall|total|all|global|across|aggregated?",
    Kind.BATCH: r"batch|minibatch",
}


def _any_of(labels: dict[Phase, str] | dict[Kind, str]) -> re.Pattern[str]:
    alternatives = "|".join(f"(?P<{label}>{words})" for label, words in labels.items())
    return re.compile(rf"(?<![a-z])(?:{alternatives})(?:set)?(?![a-z])", re.IGNORECASE)


_PHASE = _any_of(_PHASES)
_KIND = _any_of(_KINDS)
_RANK_WORDS = r"(?:local[ _]|global[ _])?rank|worker|process|proc|gpu|replica|shard"
_PART_WORDS = r"fold|cv|split|seed|class|task|run|repeat|fit|client|subject|(?:data)?loader(?:_idx)?"
_INDEX = re.compile(
    rf"(?<![a-z])(?P<word>{_RANK_WORDS}|{_PART_WORDS})[\s_:=#'\"(\[-]{{0,4}}(?P<n>\d+)(?![.\d])",
    re.IGNORECASE,
)
_FIRST_RANK = re.compile(rf"(?:{_RANK_WORDS}) 0")
_TOKEN = re.compile(r"[\w?][\w?./@+-]*")
_PATH = re.compile(r".*/.*/.*|.*\.[a-z]{1,4}", re.DOTALL)
# These come and go with the clock or with a number's size, and say nothing of what a line is.
_PASSING = re.compile(
    r"nan|inf|none|null|n/a|true|false|[mun]?s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|days?|[kmgt]i?b|[ap]m|eta"
    r"|it/s|s/it|mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec",
    re.IGNORECASE,
)
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")


def stable_words(text: str) -> list[str]:
    """Returns the words of some text that do not change from one epoch to the next.

    Example:
        >>> stable_words("Dec 31 10:02 [E12] 3s valid_1's loss nan")
        ['E', 'valid_1', 'loss']
    """
    words = []
    for token in _TOKEN.findall(text):
        word = token.strip("._/-+")
        if not word[:1].isalpha() or _PATH.fullmatch(word):
            continue
        if not _PHASE.match(word):  # `valid_0` and `valid_1` are two data sets, but `epoch3` is just an epoch
            word = re.split(r"[-_./@]*\d", word)[0]
        if not _PASSING.fullmatch(word):
            words.append(word)
    return words


def words_of_name(name: str) -> list[str]:
    """Returns a metric's name as words that need no quoting in a search file."""
    return re.findall(r"[\w/.@+-]+", name)


def phase_of(words: Iterable[str]) -> Phase:
    """Returns the phase that the last label among some words names."""
    labels = list(_PHASE.finditer(_CAMEL_CASE.sub(" ", " ".join(words))))
    if not labels:
        return Phase.UNLABELLED
    return Phase(str(labels[-1].lastgroup))


def kind_of(words: Iterable[str]) -> Kind:
    """Returns what some words say that a value covers."""
    named = {label.lastgroup for label in _KIND.finditer(" ".join(words))}
    return next((kind for kind in _KINDS if kind in named), Kind.PLAIN)


def index_in(text: str) -> str:
    """Returns the folds, ranks and the like that some text names, as in `fold 2 rank 0`."""
    return " ".join(f"{found['word'].lower()} {int(found['n'])}" for found in _INDEX.finditer(text))


def is_first_rank(index: str) -> bool:
    """Returns whether an index names the rank that speaks for a trial, and nothing else."""
    return bool(index) and not _FIRST_RANK.sub("", index).strip()
