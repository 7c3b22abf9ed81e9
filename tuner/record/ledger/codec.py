"""Turns events into the JSON objects of the ledger, and back. No other code knows the words on disk."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tuner.core.cards import Card
from tuner.core.files import MediaFile, SavedFile, SharedFile
from tuner.core.objective import Objective
from tuner.core.progress import Progress
from tuner.core.series import Series
from tuner.core.states import AttemptKind, Cause, CheckKind, CheckOutcome, Phase, SearchState, TrialState
from tuner.record import events, values
from tuner.record.events import Event

Json = dict[str, Any]

_KINDS: dict[str, type[Event]] = {
    "driver": events.DriverStarted,
    "end": events.SearchEnded,
    "cleaned": events.Cleaned,
    "confirm": events.ConfirmationStarted,
    "rungs": events.RungsChanged,
    "request": events.RequestAnswered,
    "trial": events.TrialCreated,
    "leg": events.AttemptStarted,
    "restart": events.Restarted,
    "state": events.StateChanged,
    "released": events.FilesReleased,
    "deleted": events.FilesDeleted,
    "passed_over": events.PassedOver,
    "series": events.SeriesChosen,
    "model": events.ModelBuilt,
    "log": events.Logged,
    "before": events.EvaluatedBefore,
    "evaluation": events.Evaluated,
    "final": events.FinalEvaluated,
    "checkpoint": events.CheckpointSaved,
    "saved": events.ModelSaved,
    "snapshot": events.SnapshotSaved,
    "check": events.Checked,
    "probed": events.KeysProbed,
    "study": events.StudyAttributesSet,
    "study_trial": events.StudyTrialAdded,
    "attributes": events.TrialAttributesSet,
    "param": events.ParamSuggested,
    "card": events.CardUsed,
    "packing": events.PackingChanged,
    "usage": events.AttemptMeasured,
}
_WORDS = {kind: word for word, kind in _KINDS.items()}
_KEYS = {"line": "n", "restarts": "attempt"}  # of the fields that have another name on disk


@dataclass(frozen=True)
class _Form:
    """How one type of value is written and read."""

    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


def encode_progress(at: Progress) -> Json:
    """Returns a position as the ledger holds it."""
    encoded = {
        "steps": at.steps,
        "examples": at.examples,
        "epochs": at.epochs,
        "seconds": at.seconds,
        "progress": at.fraction,
    }
    if at.own_epochs:
        encoded["own_epochs"] = at.own_epochs
    if at.lost_seconds:
        encoded["lost_seconds"] = at.lost_seconds
    return encoded


def decode_progress(at: Json) -> Progress:
    """Reads what `encode_progress` wrote."""
    counters = at["steps"], at["examples"], at["epochs"], at["seconds"]
    return Progress(
        *counters, at["progress"], own_epochs=at.get("own_epochs", 0), lost_seconds=at.get("lost_seconds", 0)
    )


def _write_file(file: SavedFile) -> Json:
    written: Json = {"path": file.path, "bytes": file.size, "crc": file.crc}
    if file.shared:
        written["shared"] = dict(sorted(file.shared))
    return written


def _read_file(file: Json) -> SavedFile:
    if "shared" not in file:
        return SavedFile(file["path"], file["bytes"], file["crc"])
    shared = frozenset(SharedFile(digest, size) for digest, size in dict(file["shared"]).items())
    return SavedFile(file["path"], file["bytes"], file["crc"], shared)


def _write_media(files: dict[str, MediaFile]) -> Json:
    return {name: dataclasses.asdict(file) for name, file in files.items()}


def _read_media(files: Json) -> dict[str, MediaFile]:
    return {name: MediaFile(file["kind"], file["path"]) for name, file in files.items()}


def _read_objective(objective: Json) -> Objective:
    return Objective(objective["metric"], objective["mode"], objective["use"])


def _read_series(series: Json) -> Series:
    return Series(series["source"], series["name"], series["role"], series["sample"], tuple(series["rivals"]))


def _read_card(card: Json) -> Card:
    return Card(card["node"], card["index"], card["uuid"], card["name"], card["total_bytes"])


def _read_cause(word: str) -> Cause:
    try:
        return Cause(word)
    except ValueError:
        return Cause.UNKNOWN


_AS_IT_IS = _Form(lambda value: value, lambda value: value)
_CONFIG = _Form(values.encode, values.decode)
_FILE = _Form(_write_file, _read_file)

# By the name of the field, or by the event and the name where events differ.
_FORMS: dict[str | tuple[type[Event], str], _Form] = {
    "at": _Form(encode_progress, decode_progress),
    "file": _FILE,
    "weights": _FILE,
    "files": _Form(_write_media, _read_media),
    "objective": _Form(dataclasses.asdict, _read_objective),
    "series": _Form(dataclasses.asdict, _read_series),
    "card": _Form(dataclasses.asdict, _read_card),
    "base": _CONFIG,
    "written_base": _CONFIG,
    "space": _CONFIG,
    "written_space": _CONFIG,
    "overrides": _CONFIG,
    "params": _CONFIG,
    "changes": _CONFIG,
    "loop": _CONFIG,
    "user_attrs": _CONFIG,
    "system_attrs": _CONFIG,
    "dimension": _CONFIG,
    (events.ParamSuggested, "value"): _CONFIG,
    "cause": _Form(str, _read_cause),
    "phase": _Form(str, Phase),
    "outcome": _Form(str, CheckOutcome),
    "repeat_ended": _Form(str, TrialState),
    (events.PackingChanged, "card"): _AS_IT_IS,
    (events.StateChanged, "state"): _Form(str, TrialState),
    (events.SearchEnded, "state"): _Form(str, SearchState),
    (events.AttemptStarted, "kind"): _Form(str, AttemptKind),
    (events.Checked, "kind"): _Form(str, CheckKind),
}


@dataclass(frozen=True)
class _Field:
    name: str
    key: str
    form: _Form
    default: Any


def _fields_of(kind: type[Event]) -> list[_Field]:
    found = []
    for field in dataclasses.fields(kind):
        form = _FORMS.get((kind, field.name)) or _FORMS.get(field.name, _AS_IT_IS)
        default = field.default
        if field.default_factory is not dataclasses.MISSING:
            default = field.default_factory()
        found.append(_Field(field.name, _KEYS.get(field.name, field.name), form, default))
    return found


_FIELDS = {kind: _fields_of(kind) for kind in _WORDS}
_BY_KEY = {kind: {field.key: field for field in fields} for kind, fields in _FIELDS.items()}


def encode_event(event: Event) -> Json:
    """Returns the event as a JSON object. The frequent kinds leave out the fields that have their defaults."""
    encoded: Json = {"event": _WORDS[type(event)]}
    is_sparse = not isinstance(event, events.DriverStarted)
    for field in _FIELDS[type(event)]:
        value = getattr(event, field.name)
        if field.key == "n":
            continue  # the ledger numbers its lines itself
        if is_sparse and (value is field.default or (not value and value == field.default)):
            continue
        encoded[field.key] = None if value is None else field.form.write(value)
    return encoded


def decode_event(encoded: Json) -> Event:
    """Returns the event that a line of the ledger holds, or an `UnknownEvent` if this release cannot read it."""
    try:
        kind = _KINDS[encoded["event"]]
        fields = _BY_KEY[kind]
        arguments = {}
        for key, value in encoded.items():
            if field := fields.get(key):
                arguments[field.name] = value if field.form is _AS_IT_IS or value is None else field.form.read(value)
        return kind(**arguments)
    except (KeyError, TypeError, ValueError):
        return events.UnknownEvent(kind=str(encoded.get("event")))
