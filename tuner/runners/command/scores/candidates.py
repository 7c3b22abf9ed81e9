"""Sorts readings into series: by their form, and within one form by the labels that turn out to vary."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

from tuner.runners.command.scores.candidate import Candidate, Value
from tuner.runners.command.scores.joining import Joiner
from tuner.runners.command.scores.labels import is_first_rank
from tuner.runners.command.scores.readings import (
    BEFORE,
    HEADING,
    INDEX,
    LATER,
    NUMBERING,
    PRINTED,
    TURN,
    Kind,
    Others,
    Phase,
    Reading,
)

MAX_CANDIDATES = 200  # and as many parts of each; a script whose every line is different has no series
_TURNS = ("once", "again", "more")


def _label_text(kind: str, label: str) -> str:
    if kind == HEADING:
        return f"under {label}"
    return label or "alone"


def _split_off(reading: Reading, kinds: Collection[str]) -> Reading:
    """Returns a reading as the first of the series in which these kinds of label have its values."""
    heading = reading.splits.get(HEADING) if HEADING in kinds else None
    if heading == BEFORE:
        reading = replace(reading, kind=Kind.SETTING)
    elif heading and heading not in (LATER, Phase.UNLABELLED):
        reading = replace(reading, phase=Phase(heading))
    index = reading.splits.get(INDEX) if INDEX in kinds else None
    if index and not is_first_rank(index):
        reading = replace(reading, kind=Kind.PART)
    return reading


class _Form:
    """The readings with the same source and words, whole and in their parts.

    Attributes:
        pinned: The part of the name that was asked for, which exists even while its labels have not varied.
    """

    def __init__(self, first: Reading, metric: str, joiner: Joiner, pinned_name: str | None) -> None:
        self.whole = Candidate(first.name, first)
        self.joiner = joiner
        self.pinned: Candidate | None = None
        self._metric = metric
        self._pinned_name = pinned_name
        self._parts: dict[str, Candidate] = {}
        self._split_by: list[str] = []
        self._turn = 0

    def candidates(self) -> list[Candidate]:
        """Returns its series, as they have turned out so far."""
        if self._split_by:
            return list(self._parts.values())
        return [self.whole] if self.whole.values else []

    def add(self, reading: Reading, order: int) -> None:
        """Takes a reading that has all its metrics."""
        whole = self.whole
        value = Value(reading.metrics[self._metric], reading.tolerance, order)
        if reading.source == PRINTED:
            if whole.values and self._has_same_index(reading) and whole.is_recap(reading, value.number):
                return
            reading = self._with_turn(reading)
        whole.add(reading, value)
        self._add_if_pinned(reading, value)

        if whole.varied == self._split_by:
            self._add_to_part(reading, value)
        else:
            self._split_by = whole.varied
            self._parts = {}
            for earlier, its_value in zip(whole.readings, whole.values, strict=True):
                self._add_to_part(earlier, its_value)
        for part in self._parts.values():
            part.is_doubtful |= self._casts_doubt_on(part)

    def _has_same_index(self, reading: Reading) -> bool:
        return reading.splits.get(INDEX) == self.whole.readings[-1].splits.get(INDEX)

    def _with_turn(self, reading: Reading) -> Reading:
        """Labels a reading by whether it has a counter, and by how many came before it in its epoch."""
        last = self.whole.readings[-1] if self.whole.readings else None
        is_again = last is not None and reading.epoch is not None and reading.position == last.position
        is_told_apart = last is not None and any(
            last.splits.get(kind) != label for kind, label in reading.splits.items()
        )
        self._turn = min(self._turn + 1, len(_TURNS) - 1) if is_again and not is_told_apart else 0
        numbering = "numbered" if reading.position or reading.counters else "unnumbered"
        return replace(reading, splits={**reading.splits, TURN: _TURNS[self._turn], NUMBERING: numbering})

    def _add_to_part(self, reading: Reading, value: Value) -> None:
        if not self._split_by:
            return
        labels = [_label_text(kind, reading.splits.get(kind, "")) for kind in self._split_by]
        name = " ".join([self.whole.name, *labels])
        if name not in self._parts and len(self._parts) < MAX_CANDIDATES:
            self._parts[name] = Candidate(name, _split_off(reading, self._split_by), self.whole)
        if name in self._parts:
            self._parts[name].add(reading, value)

    def _add_if_pinned(self, reading: Reading, value: Value) -> None:
        if self._pinned_name is None or not self._pinned_name.startswith(f"{self.whole.name} "):
            return
        rest = self._pinned_name.removeprefix(self.whole.name) + " "
        kinds = []
        for kind in sorted(reading.splits):
            label = f" {_label_text(kind, reading.splits[kind])}"
            if rest.startswith(f"{label} "):
                rest = rest.removeprefix(label)
                kinds.append(kind)
        if rest.isspace():
            self.pinned = self.pinned or Candidate(self._pinned_name, _split_off(reading, kinds), self.whole)
            self.pinned.add(reading, value)

    def _casts_doubt_on(self, part: Candidate) -> bool:
        if HEADING in self._split_by and self.whole.has_uncertain_headings:
            return True
        if TURN in self._split_by and self.whole.has_steps_in_common:
            return True
        # What has no number, and comes before `fold 2` or `run 2`, is the first of them.
        is_unnumbered = INDEX in self._split_by and not part.first.splits.get(INDEX)
        return is_unnumbered and part.values[0].order == self.whole.values[0].order


class Candidates:
    """All the series that a command has given under the objective's name.

    Args:
        metric: The objective's name.
        required: The other metrics that an evaluation needs.
        pinned_name: The name of the series that `pinned` looks for.

    Attributes:
        readings: How many there have been.
        is_incomplete: Whether there were more series than are kept.
    """

    def __init__(self, metric: str, required: Collection[str] = (), pinned_name: str | None = None) -> None:
        self._metric = metric
        self._required = required
        self._pinned_name = pinned_name
        self._forms: dict[str, _Form] = {}
        self._for_new_forms: dict[str, Joiner] = defaultdict(lambda: Joiner(required))  # by source
        self.readings = 0
        self.is_incomplete = False

    def __iter__(self) -> Iterator[Candidate]:
        return (candidate for form in self._forms.values() for candidate in form.candidates())

    @property
    def names(self) -> list[str]:
        """The names of all forms and of all series."""
        return list(dict.fromkeys([*self._forms, *(candidate.name for candidate in self)]))

    @property
    def with_wholes(self) -> list[Candidate]:
        """All series, and then each form that was split, as one. Only a setting can select those."""
        return list(dict.fromkeys([*self, *(candidate.whole for candidate in self if candidate.whole)]))

    @property
    def pinned(self) -> Candidate | None:
        """The series of the name that was asked for, once it has a value."""
        form = self._forms.get(self._pinned_name or "")
        if form and form.whole.values:
            return form.whole
        return next((form.pinned for form in self._forms.values() if form.pinned), None)

    def add(self, item: Reading | Others) -> None:
        """Adds a reading to its series, or other numbers to all the series of their source."""
        if isinstance(item, Others):
            self._for_new_forms[item.source].add_others(item)
            for form in self._forms.values():
                if form.whole.source == item.source:
                    form.joiner.add_others(item)
                    self._add_to(form, form.joiner.due())
        elif form_of_item := self._form_of(item):
            self._add_to(form_of_item, form_of_item.joiner.add(replace(item, joined={})))

    def release(self, *, has_ended: bool) -> None:
        """Adds the readings that have waited long enough for the rest of their metrics."""
        for form in self._forms.values():
            self._add_to(form, form.joiner.finish() if has_ended else form.joiner.due())

    def _add_to(self, form: _Form, readings: list[Reading]) -> None:
        for reading in readings:
            self.readings += 1
            form.add(reading, self.readings)

    def _form_of(self, reading: Reading) -> _Form | None:
        if form := self._forms.get(reading.name):
            return form
        for form in self._forms.values():
            if _continues(reading, form.whole):
                return form
        if len(self._forms) == MAX_CANDIDATES:
            self.is_incomplete = True
            return None
        joiner = Joiner(self._required, self._for_new_forms[reading.source].ahead)
        self._forms[reading.name] = _Form(reading, self._metric, joiner, self._pinned_name)
        return self._forms[reading.name]


def _continues(reading: Reading, series: Candidate) -> bool:
    """Returns whether a line is a series' next epoch, though a word or two differ, such as `warm-up`."""
    first = series.first
    if reading.source != PRINTED or reading.epoch is None or not series.readings or not series.is_by_epoch:
        return False
    words, its_words = set(reading.words), set(first.words)
    is_alike = words < its_words or words > its_words or len(words ^ its_words) <= 2
    has_same_role = (first.source, first.phase, first.kind) == (reading.source, reading.phase, reading.kind)
    return is_alike and has_same_role and reading.epoch > series.readings[-1].position[0]
