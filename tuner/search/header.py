"""The event with which each driver starts its part of the ledger, and the check that it may go on with a run."""

from __future__ import annotations

from typing import Any

from tuner.errors import Fault, InputError
from tuner.record.ledger import Event
from tuner.record.values import KeyPath, decode, dotted, encode, fingerprint
from tuner.spec.distributions import Choice
from tuner.spec.references import MISSING
from tuner.spec.search_file import SearchFile
from tuner.spec.settings import SCORING_KEYS, Loop, validated
from tuner.spec.space import Dimension

MOST_DIFFERENCES = 20


def _described(dimension: Dimension) -> dict[str, Any]:
    distribution = dimension.distribution
    described: dict[str, Any] = {"label": dimension.label, "under": dimension.under}
    if dimension.branches:
        return {**described, "branches": len(dimension.branches)}
    if isinstance(distribution, Choice):
        return {**described, "options": list(distribution.options)}
    prior = [distribution.prior.mean, distribution.prior.stdev] if distribution.prior else None
    return {**described, **{key: getattr(distribution, key) for key in ("low", "high", "log", "step")}, "prior": prior}


def _fixed_loop(spec: SearchFile) -> dict[str, Any]:
    """As the file has it, with defaults filled in and amounts spelt one way, so that only a real change shows."""
    written, fixed = spec.document.data["loop"], {}
    for key in SCORING_KEYS:
        alone, _ = validated(Loop, {"length": "1 step", **({key: written[key]} if key in written else {})})
        fixed[key] = alone.model_dump(mode="json")[key] if alone else written[key]
    return fixed


def driver_event(spec: SearchFile) -> Event:
    settings = spec.settings.model_dump(mode="json")
    settings["environment"] = {"variables": list(spec.settings.environment.variables)}  # values may be secrets
    return {
        "event": "driver",
        "task": str(spec.task),
        "base": encode(spec.configs.assign([]).config),
        "written_base": encode(spec.configs.base),
        "space": encode({name: _described(each) for name, each in spec.configs.space.dimensions.items()}),
        "written_space": encode(spec.document.data.get("space") or {}),
        "loop": encode(_fixed_loop(spec)),
        "objective": settings["objective"],
        "settings": settings,
    }


def _differences(old: Any, new: Any, path: KeyPath) -> list[tuple[KeyPath, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = ((key, old.get(key, MISSING), new.get(key, MISSING)) for key in old | new)
        return [found for key, was, now in pairs for found in _differences(was, now, (*path, key))]
    is_same = old is not MISSING and new is not MISSING and fingerprint(old) == fingerprint(new)
    return [] if is_same else [(path, old, new)]


def _comparable(event: Event) -> dict[str, Any]:
    fixed = {key: decode(event[key]) for key in ("task", "objective", "loop")}
    return {**fixed, "base": decode(event["written_base"]), "repeats": event["settings"]["repeats"]}


def check_comparable(spec: SearchFile, earlier: Event, location: str) -> None:
    now = driver_event(spec)
    differences = _differences(_comparable(earlier), _comparable(now), ())
    if fingerprint(earlier["space"]) != fingerprint(now["space"]):
        differences += _differences(decode(earlier["written_space"]), decode(now["written_space"]), ("space",))
    if not differences:
        return

    def shown(value: Any) -> str:
        return "absent" if value is MISSING else f"{value!r:.120}"

    raise InputError(
        *(
            Fault(spec.document.place(path), dotted(path), f"was {shown(old)}, is now {shown(new)}.")
            for path, old, new in differences[:MOST_DIFFERENCES]
        ),
        f"With these changes, new scores could not be compared with those in {location}. "
        "Undo them to go on with that run, or start a new one with --name NEW_NAME.",
    )
