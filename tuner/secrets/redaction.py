"""Takes secrets out of text: those that this process has been given, and any that the text gives away by itself."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import quote, unquote

from tuner.secrets import rules
from tuner.secrets.rules import Span

MAX_HELD_BYTES = 1 << 16
MAX_KEY_FILE_BYTES = 1 << 16

_known: dict[str, str] = {}  # the name of each spelling of each secret
spellings: dict[str, str] = {}  # each under a name of its own, so that a saved file can get the same spelling back


def know(name: str, value: str) -> None:
    """Has this process redact a value from now on, in the spellings that programs commonly print it in."""
    pieces = [value, *value.splitlines(), re.sub(r"""\\(["'\\])""", r"\1", value)]  # a file may have escaped it
    if re.fullmatch(r"[^\s:]*:.+", value):  # the `user:password` of a URI
        password = value.partition(":")[2]
        pieces += [password, unquote(password)]
    spelt = (
        spelling
        for piece in filter(rules.is_distinctive, pieces)
        for spelling in (piece, repr(piece)[1:-1], json.dumps(piece)[1:-1], quote(piece, safe="", errors="replace"))
    )
    for index, spelling in enumerate(dict.fromkeys(spelt)):
        _known[spelling] = name
        spellings[re.sub(r"[^\w./:-]", "_", f"{name}/{index}", flags=re.ASCII)] = spelling


def know_environment() -> None:
    """Learns the secrets among this process's variables, which the user's code inherits and may print."""
    for name, value in os.environ.copy().items():
        if rules.is_secret(name, value) or name.startswith("TUNER_SECRET_"):
            know(name, value)
        else:
            for span in rules.spans_in_value(value):
                know(name, value[span.start : span.end])


def know_key_file(file: Path) -> None:
    """Learns the secrets in a key file, if this machine has it."""
    with suppress(OSError), file.open(errors="replace") as stream:
        for key, value in rules.secrets_in_key_file(file.name, stream.read(MAX_KEY_FILE_BYTES)).items():
            know(f"{file.name}:{key}", value)


def known() -> dict[str, str]:
    """Returns what this process has learnt: the name of each spelling of each secret."""
    return dict(_known)


def adopt(names: dict[str, str], named_spellings: dict[str, str]) -> None:
    """Takes on another process's `known()` and `spellings`, so that both give a secret the same placeholder."""
    _known.update(names)
    spellings.update(named_spellings)


def known_spans(text: str) -> Iterator[Span]:
    """Yields the places of the secrets that this process has learnt."""
    for spelling, name in known().items():
        start = text.find(spelling)
        while start >= 0:
            yield Span(start, start + len(spelling), name)
            start = text.find(spelling, start + len(spelling))


def merged(text: str, spans: Iterable[Span]) -> list[Span]:
    """Returns the spans in order, with those that overlap joined, and without any that is part of a placeholder."""
    ordered = sorted(spans, key=lambda span: span.start)
    if ordered and "<secret" in text:
        covered = {index for found in re.finditer(r"<secret(:[^<>\s]*)?>", text) for index in range(*found.span())}
        ordered = [span for span in ordered if span.start not in covered]
    joined: list[Span] = []
    for span in ordered:
        if joined and span.start < joined[-1].end:
            joined[-1] = joined[-1]._replace(end=max(joined[-1].end, span.end))
        else:
            joined.append(span)
    return joined


def replace_spans(text: str, spans: Iterable[Span]) -> str:
    """Returns the text with a placeholder for each span, named by its key."""
    pieces = []
    copied_to = 0
    for span in spans:
        pieces += [text[copied_to : span.start], f"<secret:{span.key}>" if span.key else "<secret>"]
        copied_to = span.end
    return "".join([*pieces, text[copied_to:]])


def redact(text: str) -> str:
    """Returns the text with a placeholder for each secret. Call it before cutting a text short."""
    unnamed = (span._replace(key="") for span in rules.spans_in(text))
    return replace_spans(text, merged(text, [*known_spans(text), *unnamed]))


class LineRedactor:
    """Redacts output that arrives in pieces. It holds back an unfinished line, which may end in half a secret."""

    def __init__(self) -> None:
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """Takes the next piece, and returns what can be passed on."""
        data = self._held + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - end > MAX_HELD_BYTES:
            data = _redact_bytes(data)
            end = len(data) - MAX_HELD_BYTES // 2
        self._held = data[end:]
        return _redact_bytes(data[:end])

    def finish(self) -> bytes:
        """Returns what was held back."""
        data, self._held = self._held, b""
        return _redact_bytes(data)


def _redact_bytes(data: bytes) -> bytes:
    return redact(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


_copiers: list[Callable[[bytes], None] | None] = [None]  # the last one is in force


@contextmanager
def output_copied(to: Callable[[bytes], None] | None) -> Iterator[None]:
    """Within the block, hands what goes through `redacted_streams` to this function as well, or to none."""
    _copiers.append(to)
    try:
        yield
    finally:
        _copiers.pop()


def copy_output(output: bytes) -> None:
    """Hands output to the function that `output_copied` was given, if any."""
    if copier := _copiers[-1]:
        copier(output)


class _RedactingStream:
    """A text stream that redacts each write. It holds nothing back, so that a debugger's prompt shows."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(BrokenPipeError):  # a trial outlives the reader of its output, such as `head`
            self._stream.write(redact(text) if isinstance(text, str) else text)
        if isinstance(text, str):
            copy_output(text.encode(errors="backslashreplace"))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with suppress(BrokenPipeError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def redacted_streams() -> Iterator[None]:
    """Redacts what Python code prints within the block, for a trial that trains in the user's own process."""
    streams = {name: getattr(sys, name) for name in ("stdout", "stderr")}
    wrappers = {name: _RedactingStream(stream) for name, stream in streams.items()}
    vars(sys).update(wrappers)
    try:
        yield
    finally:
        for name, wrapper in wrappers.items():
            if getattr(sys, name, None) is wrapper:  # code that has put its own there may have detached the first
                setattr(sys, name, streams[name])
