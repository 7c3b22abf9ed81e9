"""Reads the objective from a line of named numbers, with what the line's words say about it."""

from __future__ import annotations

import re
from dataclasses import replace

from tuner.runners.command.scores.labels import index_in, kind_of, phase_of, stable_words, words_of_name
from tuner.runners.command.scores.printed.fields import (
    ANY_FIELD,
    Field,
    FieldFinder,
    Number,
    json_values,
    metrics_in,
    number_at,
    second_value,
)
from tuner.runners.command.scores.readings import INDEX, PATTERN, PRINTED, Kind, Phase, Reading

_CLOCK = re.compile(r"\d+:\d\d(?::\d\d)?(?:[.,]\d+)?")
_COUNTER = re.compile(r"(?<![\d.])\d{1,12}(?![\d.])")
_LABEL_AFTER = re.compile(r"%?\s*(?:[(\[]\s*([A-Za-z_ -]+)[)\]]|on (?:the )?([A-Za-z_-]+))")
_TEXT_FIELD = re.compile(
    r"(?<![\w./])(?:split|phase|mode|stage|set|subset|dataset|data)['\"]?\s*[=:]\s*['\"]?([\w-]+)", re.I
)
_DATA_SET_AFTER = re.compile(r"%? on (?:the )?([\w.-]+)")
# Neither `dev=cuda` nor `(next eval in 100 steps)` is a label.
_ASIDE = re.compile(r"\b\w++=(?=[A-Za-z])|\((?:[^()\s]+ ){3,}[^()\s]+\)")
_PAIR_OF_LABELS = re.compile(r"[A-Za-z]/(?:best|val|valid|test) $")
# A meter shows a batch's value and the average so far, as in `[ 3/40] Acc@1 98.0 ( 71.5)`.
_BATCH_COUNTER = re.compile(r"\[\s*\d+\s*/\s*\d+\s*\]|(?i:batch|iter\w*)\W*\d+\s*/\s*\d+")
_IN_PARENTHESES = re.compile(r"%?\s*\((?:\s*(?:avg|average|mean)[:=]?)?\s*([^()\s%]+)%?\s*\)")


def _labels_before(prefix: str) -> list[str]:
    """Returns the words that may label what follows them. `val loss 1.5` labels it, and `val_loss 1.5` does not."""
    names = {field.name for field in ANY_FIELD.find(prefix) if re.search("[_/.-]|[a-z][A-Z]", field.name)}
    # In `valid_1's l2` or `train_inner | epoch 3`, no number follows the word.
    return [word for word in stable_words(_ASIDE.sub("", prefix)) if word not in names]


def _own_words(line: str, field: Field) -> list[str]:
    """Returns the words between the number before a field and its name."""
    return stable_words(re.split(r"(?<![\w'])\d[\w.%]*|\|", line[: field.start])[-1])


def _kind_of(own_words: list[str], labels: list[str]) -> Kind:
    """Returns what a field covers. Only `batch` and a first word such as `Namespace` speak for a whole line."""
    if kind_of(labels[:1]) is Kind.SETTING:
        return Kind.SETTING
    kind = kind_of(own_words)
    if kind in (Kind.PLAIN, Kind.MEAN) and kind_of(labels) is Kind.BATCH:
        return Kind.BATCH
    return kind


def _has_unknown_qualifier(field: Field) -> bool:
    return bool(field.qualifier) and phase_of([field.qualifier]) is Phase.UNLABELLED


class LineReader:
    """Looks for one metric in lines.

    Args:
        metric: Its name, which may hold spaces.
        pattern: A regular expression whose one group is its value. All the lines that match are one series.
    """

    def __init__(self, metric: str, pattern: str | None = None) -> None:
        self._metric = metric
        self._phase = phase_of([metric])
        self._finder = FieldFinder(metric)
        self._pattern = re.compile(pattern) if pattern else None

    def read(self, line: str, *, follows_meter: bool = False) -> list[Reading]:
        """Returns a reading for each place in the line that holds the metric."""
        if self._pattern:
            found = self._pattern.search(line)
            number = number_at(found[1] or "") if found else None
            if number is None:
                return []
            metrics = metrics_in(line) | {self._metric: number.value}
            return [Reading(PRINTED, PATTERN, metrics, line.strip(), Phase.VALIDATION, ambiguous=number.ambiguous)]

        text = line
        values = json_values(line)
        if isinstance(values.get(self._metric), float):
            text = line[: line.index("{")] + ", ".join(f"{name}={value!r}" for name, value in values.items())
            text = re.sub(r"(?<=\d)\.0\b", "", text)  # so that counters look like counters
        fields = list(self._finder.find(text))
        readings = []
        for field in fields:
            if not self._is_another_metric(field, fields):
                readings += self._read_field(text, field, metrics_in(line), follows_meter=follows_meter)
        return [replace(reading, sample=line.strip()) for reading in readings]

    def _is_another_metric(self, field: Field, fields: list[Field]) -> bool:
        """Returns whether this is the `aux loss` of a line that also has a bare `loss`."""
        return _has_unknown_qualifier(field) and not _has_unknown_qualifier(fields[0])

    def _read_field(self, line: str, field: Field, others: dict[str, float], *, follows_meter: bool) -> list[Reading]:
        prefix = line[: field.start]
        after = _LABEL_AFTER.match(line, field.end)
        own_labels = [field.note, *(filter(None, after.groups()) if after else ())]
        own_labels = [word for word in stable_words(" ".join(own_labels)) if phase_of([word]) is not Phase.UNLABELLED]
        text_fields = _TEXT_FIELD.findall(line, field.end)
        data_sets = [*text_fields, *(found[1] for found in [_DATA_SET_AFTER.match(line, field.end)] if found)]
        words = [*stable_words(prefix), *words_of_name(self._metric), *own_labels, *stable_words(" ".join(text_fields))]
        if field.is_in_brackets:
            words.append("list")
        if prefix.isspace():  # as in a printed config
            words.insert(0, "indented")
        elif prefix.startswith("{"):
            words.insert(0, "dict")

        labels = _labels_before(prefix)
        kind = _kind_of(_own_words(line, field), labels)
        if field.is_last_of_list:  # either a history that grows, or a value for each class
            kind = Kind.PART
        number = field.number
        if field.total and _PAIR_OF_LABELS.search(prefix):  # as in `now/best: 55/60`
            number = Number(round(number.value * field.total, 9))
        if (follows_meter or _BATCH_COUNTER.search(prefix)) and (average := _average_after(line, field)):
            number = average
            kind = Kind.MEAN if not _BATCH_COUNTER.search(prefix) else Kind.BAR

        reading = Reading(
            PRINTED,
            tuple(words),
            others | {self._metric: number.value},
            line,
            self._phase_of(labels, text_fields, own_labels),
            kind,
            tolerance=number.tolerance,
            ambiguous=number.ambiguous,
            counters=tuple(map(int, _COUNTER.findall(_CLOCK.sub("", prefix)))),
            splits={INDEX: " ".join(filter(None, [index_in(line), *data_sets]))},
        )
        if field.total and _PAIR_OF_LABELS.search(prefix):
            return self._pair(reading, prefix, Number(field.total))
        if second := second_value(line, field):
            labels_of_pair = f"{field.note} {prefix}"
            if label := re.match(r"%? *\((\w+)", line[field.end :]):
                labels_of_pair = f"train/{label[1]}"
            return self._pair(reading, labels_of_pair, second)
        is_training_metric = phase_of([field.qualifier]) is Phase.TRAINING and self._phase is Phase.UNLABELLED
        return [replace(reading, needs_setting=is_training_metric)]

    def _phase_of(self, before: list[str], text_fields: list[str], own_labels: list[str]) -> Phase:
        """The nearest label decides. Whatever phase the metric's own name has is the one that the user asked for."""
        if self._phase is not Phase.UNLABELLED:
            return Phase.VALIDATION
        return phase_of([*before, *text_fields, *own_labels])

    def _pair(self, first: Reading, text: str, number: Number) -> list[Reading]:
        """Returns the two readings of `train/val loss: 0.5/0.3`."""
        phases = [Phase.UNLABELLED] * 2
        for labels in re.findall(r"(\w+)\s?/\s?(\w+)", text):
            named = [phase_of([label]) for label in labels]
            if Phase.UNLABELLED not in named:
                phases = named
        metrics = first.metrics | {self._metric: number.value}
        return [
            replace(first, words=(*first.words, "first"), phase=phases[0]),
            replace(
                first, words=(*first.words, "second"), phase=phases[1], metrics=metrics, ambiguous=number.ambiguous
            ),
        ]


def _average_after(line: str, field: Field) -> Number | None:
    found = _IN_PARENTHESES.match(line, field.end)
    if found is None or field.total:
        return None
    return number_at(found[1])
