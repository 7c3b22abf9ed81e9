"""Keeps the state of a sampler's generators on record, so that a resumed search goes on with their next draws."""

from __future__ import annotations

import base64
import json
import random
import sys
import zlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from tuner.methods.optuna.study import STUDY, Storage, Study
from tuner.record.values import children, fingerprint
from tuner.spec.search_file import SearchFile

Generator = random.Random | np.random.RandomState | np.random.Generator
MAX_DEPTH = 8  # of a path; the longest under `gp` has six steps


def _generators_in(value: Any, path: tuple[Any, ...], seen: set[int]) -> Iterator[tuple[str, Generator]]:
    """Yields the generators that an object holds, each with the path to it."""
    if id(value) in seen or len(path) > MAX_DEPTH or isinstance(value, type | ModuleType | random.SystemRandom):
        return
    seen.add(id(value))
    if isinstance(value, Generator):
        yield ".".join(map(str, (*path, type(value).__name__))), value
        return
    for key, item in children(getattr(value, "__dict__", value)):
        yield from _generators_in(item, (*path, key), seen)


def _state_of(generator: Generator) -> dict[str, str]:
    """Returns a generator's state as texts. A Mersenne Twister's `words` take 3 KB, and change once in 624 draws."""
    state: Any
    if isinstance(generator, np.random.Generator):
        return {"words": "", "rest": json.dumps(generator.bit_generator.state, default=np.ndarray.tolist)}
    if isinstance(generator, random.Random):
        version, (*words, position), gauss = generator.getstate()
        state = version, position, gauss
    else:
        state = generator.get_state(legacy=False)
        words = state["state"].pop("key", [])
    return {"words": base64.b64encode(np.array(words, "<u4").tobytes()).decode(), "rest": json.dumps(state)}


def _set_state(generator: Generator, words: str, rest: str) -> None:
    numbers = np.frombuffer(base64.b64decode(words), "<u4").tolist()
    state = json.loads(rest)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        version, position, gauss = state
        generator.setstate((version, (*numbers, position), gauss))
    else:
        state["state"]["key"] = numbers
        generator.set_state(state)


def _reseed(generator: Generator) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)().state
    else:
        generator.seed()


class Generators:
    """The generators of Python's and NumPy's that a sampler holds, or that its class or its module does.

    Their states are system attributes of the study, whose names change with the sampler's settings.

    Args:
        study: The study, with a sampler that has drawn nothing yet.
        storage: Its storage, with the attributes that are on record.
        spec: The search file.
        is_resumed: Whether the run has trials already. The generators then go on from the record.
    """

    def __init__(self, study: Study, storage: Storage, spec: SearchFile, *, is_resumed: bool) -> None:
        self._storage = storage
        sampler = study.sampler
        if is_resumed:
            sampler.reseed_rng()  # for generators of other kinds, which would repeat their first draws
        search = spec.settings.search
        settings = zlib.crc32(fingerprint([search.method, search.sampler, search.seed]).encode())
        outer = {**getattr(sys.modules.get(type(sampler).__module__), "__dict__", {}), **vars(type(sampler))}
        held = vars(sampler), {name: value for name, value in outer.items() if isinstance(value, Generator)}
        self._found = {f"tuner:generator:{settings}:{path}": found for path, found in _generators_in(held, (), set())}
        if is_resumed:
            self._resume()
        self.note()

    def note(self) -> None:
        """Writes into the study what has changed. It has to reach the record before the values that were drawn."""
        recorded = self._storage.get_study_system_attrs(STUDY)
        for name, generator in self._found.items():
            for part, text in _state_of(generator).items():
                if recorded.get(f"{name}:{part}") != text:
                    self._storage.set_study_system_attr(STUDY, f"{name}:{part}", text)

    def _resume(self) -> None:
        recorded = self._storage.get_study_system_attrs(STUDY)
        for name, generator in self._found.items():
            try:
                _set_state(generator, recorded[f"{name}:words"], recorded[f"{name}:rest"])
            except (KeyError, ValueError):  # the sampler is new to the run, or its code has changed
                _reseed(generator)
