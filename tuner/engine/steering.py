"""The driver's side of `tuner stop` and `tuner add`."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

from tuner.errors import InputError, StorageError
from tuner.planning.planner import Planner
from tuner.record.events import Event, RequestAnswered
from tuner.record.requests import ADD, Request, pending
from tuner.record.text import params_text
from tuner.spec.command_line.assignments import check_loop, parse_added
from tuner.spec.commands.command import Command
from tuner.spec.commands.unpassed import check_added_keys
from tuner.spec.files.references import MISSING, BadReference
from tuner.spec.search_file import SearchFile
from tuner.spec.space.configs import Candidate
from tuner.spec.space.injection import Assignment
from tuner.storage.store import Store

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0
MAX_POLLING_SHARE = 0.05  # of the driver's time, where a listing is slow


class Steering:
    """Takes requests from the run's folder, acts on them, and answers each once in the ledger.

    Args:
        spec: The search file.
        planner: The search.
        store: The run's folder.
        write: Records an event.
        say: Tells the user what was done.
    """

    def __init__(
        self,
        spec: SearchFile,
        planner: Planner,
        store: Store,
        write: Callable[[Event], None],
        say: Callable[[str], None],
    ) -> None:
        self._planner = planner
        self._spec = spec
        self._state = planner.status().state
        self._store = store.without_waiting()
        self._write = write
        self._say = say
        self._next_poll = -math.inf

    def poll(self) -> bool:
        """Answers the requests that are waiting, and returns whether there were any. It is cheap to call often."""
        started = time.monotonic()
        if started < self._next_poll or self._planner.is_halted:
            return False
        try:
            requests = pending(self._store, self._state.answers)
        except (OSError, StorageError) as error:
            logger.debug("The requests could not be read, and are left for the next look: %s", error)
            requests = {}
        self._next_poll = started + max(POLL_SECONDS, min(5, (time.monotonic() - started) / MAX_POLLING_SHARE))
        for name, request in requests.items():
            self._answer(name, request)
        return bool(requests)

    def _answer(self, name: str, request: Request | None) -> None:
        if request is None:
            self._write(RequestAnswered(request=name, action="unknown", error="the request cannot be read."))
            return
        answer = RequestAnswered(request=name, action=request.action, trial=request.trial)
        try:
            if request.action == ADD:
                self._add(answer, request.values)
            else:
                self._stop(answer)
        except (InputError, BadReference) as error:
            self._write(replace(answer, error=str(error)))
            self._say(f"Refused a `tuner {request.action}`: {error}")

    def _stop(self, answer: RequestAnswered) -> None:
        if answer.trial is None:
            self._write(answer)
            self._say("Stopping, as `tuner stop` asked: running trials are saving.")
            return
        trial = self._state.trials.get(answer.trial)
        if trial is None or trial.state.is_finished:
            raise InputError(f"trial {answer.trial} is neither running nor paused.")
        self._write(answer)
        self._planner.on_stop_request(trial)

    def _add(self, answer: RequestAnswered, values: list[str]) -> None:
        trial = self._planner.add(self._candidate(values))
        self._write(replace(answer, trial=trial.number))
        self._say(f"Added {trial.label}: {params_text(trial.params)}")

    def _candidate(self, values: list[str]) -> Candidate:
        configs = self._spec.configs
        name, assignments = parse_added(values, self._state)
        if isinstance(command := self._spec.task, Command):
            check_added_keys(command, configs, assignments)
        candidate = configs.assign(assignments, name=name)
        if filled := self._values_of_the_leader(candidate):
            candidate = configs.assign([*filled, *assignments], name=name)
        check_loop(candidate.written_loop)
        if violation := configs.violation(candidate):
            raise InputError(f"this config breaks the constraint `{violation.constraint.text}`. Change a value.")
        return replace(candidate, point=configs.space.locate(candidate.value_at))

    def _values_of_the_leader(self, candidate: Candidate) -> list[Assignment]:
        """Returns values for the tuned keys that the candidate lacks, because there is no base to give them."""
        targets = self._spec.configs.targets
        assignments = []
        for leader in self._state.ranked()[:1]:
            for key, value in leader.params.items():
                if key in targets and candidate.value_at(targets[key]) is MISSING:
                    assignments.append(Assignment(targets[key], value))
        return assignments
