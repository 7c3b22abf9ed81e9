"""The actor through which the dashboard shows a search. It is apart so that its process imports nothing else."""

from __future__ import annotations

import asyncio
import sys
from collections import defaultdict
from typing import Any

import ray

# For methods that are called all the time, which would bury the trials in the dashboard's list of tasks.
unlisted: Any = ray.method(enable_task_events=False)


class Leaderboard:
    """An actor that holds tasks open under names that say what is running, and whose log is the leaderboard."""

    def __init__(self) -> None:
        self._ended: dict[int, asyncio.Event] = defaultdict(asyncio.Event)

    async def show(self, ticket: int | None = None) -> None:
        """Runs until `end` is called with the ticket. Without a ticket, it finishes at once."""
        if ticket is not None:
            await self._ended[ticket].wait()
            del self._ended[ticket]

    @unlisted
    async def end(self, ticket: int) -> None:
        self._ended[ticket].set()

    @unlisted
    async def log(self, text: str) -> None:
        text = text.replace(" ", "\N{NO-BREAK SPACE}")  # the page would collapse the spaces that align the columns
        print(text, file=sys.stderr, flush=True)  # the stream that the actor's page opens with
