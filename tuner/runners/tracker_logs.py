"""Takes secrets out of the files that W&B and MLflow write for a trial's code.

Such a secret may be one that only that code knows, so it cannot be put back.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tuner.core import wandb_file
from tuner.secrets import redaction, rules
from tuner.secrets.saved_files import as_text, hide_in, replace_content

# In the folder of a W&B run: its records, tuner's copy of its calls, and the text files that W&B itself writes.
_WANDB_LOGS = ("*.wandb", "*.log", "logs/*.log", "files/config.yaml", "files/output.log", "files/wandb-*.json")
_MLFLOW_VALUES = ("mlruns/*/*/params/**/*", "mlruns/*/*/tags/**/*")
_BEFORE_A_VALUE = re.compile(rb"\x82\x01[\x80-\xff]*[\x00-\x7f]")  # in a record: the tag and the length of `value_json`
_NUMBER = re.compile(rb'": -?\d+(?:\.\d+)?(?:e[+-]?\d+)?(?=\n)')
_UNPRINTABLE = bytes(byte if 32 <= byte < 127 else ord("\n") for byte in range(256))


def _contents(folder: Path, patterns: Iterable[str]) -> Iterator[tuple[Path, bytes]]:
    for file in (file for pattern in patterns for file in folder.glob(pattern) if not file.is_symlink()):
        with suppress(OSError):
            yield file, file.read_bytes()


def _secrets_in(content: bytes) -> set[bytes]:
    """Returns the secrets that a log gives away by their names or their shapes."""
    lines = _BEFORE_A_VALUE.sub(b'": ', content).translate(_UNPRINTABLE)
    text = b"\n".join(set(_NUMBER.sub(b"", lines).split(b"\n"))).decode()  # without numbers, most lines are alike
    found = (text[span.start : span.end] for span in redaction.merged(text, rules.spans_in(text)))
    return {secret.encode() for secret in found if rules.is_distinctive(secret)}


def _secrets_in_records(records: list[bytes]) -> set[bytes]:
    """A quick look takes the byte after a secret for a part of it, if that is a letter. So its record is parsed."""
    texts: list[tuple[int, bytes]] = []
    for roughly in _secrets_in(b"\n".join(records)):
        with suppress(ValueError):
            texts += wandb_file.texts_in(next((record for record in records if roughly in record), b""))
    return _secrets_in(b"".join((b'": ' if field == wandb_file.VALUE_FIELD else b"\n") + text for field, text in texts))


def _split(content: bytes) -> tuple[list[bytes], bytes]:
    """Returns the records of a `.wandb` file, and whatever a kill has cut off. Any other file has no records."""
    records = list(wandb_file.unpack(content)) if content.startswith(wandb_file.MAGIC) else []
    return records, content[len(wandb_file.pack(records)) :] if records else content


def _mask(secret: bytes) -> bytes:
    """Returns what stands for a secret. It has the same length, so the records around it stay valid."""
    if secret.isdigit():
        return b"9" * len(secret)  # it may be a number in JSON
    return (b"<secret>" if len(secret) >= len("<secret>") else b"").ljust(len(secret), b"*")


def _masked(content: bytes, secrets: Iterable[bytes]) -> bytes:
    for secret in sorted(secrets, key=len, reverse=True):
        content = content.replace(secret, _mask(secret))
    return content


def hide_in_wandb_logs(folder: Path) -> None:
    """Masks the secrets in the logs of the W&B runs under a folder."""
    for run in folder.glob("**/wandb/*run-*"):
        logs = {file: _split(content) for file, content in _contents(run, _WANDB_LOGS)}
        secrets = {secret.encode(errors="replace") for secret in redaction.known()}
        for records, rest in logs.values():
            secrets |= _secrets_in_records(records) if records else _secrets_in(rest)
        for file, (records, rest) in logs.items():
            present = list(filter(b"".join(records).__contains__, secrets))
            masked_rest = _masked(rest, secrets | _secrets_in(rest) if records else secrets)
            if present or masked_rest != rest:
                packed = wandb_file.pack(_masked(record, present) for record in records) if records else b""
                with suppress(OSError):
                    replace_content(file, packed + masked_rest)


def hide_in_tracker_logs(folder: Path) -> None:
    """Takes the secrets out of W&B's logs, and out of MLflow's parameters and tags, in a trial's own folder."""
    hide_in_wandb_logs(folder)
    for file, content in _contents(folder, _MLFLOW_VALUES):
        if text := as_text(content):
            key = f"{file.name}="  # its name can show that a value is secret
            if (hidden := redaction.redact(key + text).removeprefix(key)) != text:
                with suppress(OSError):
                    replace_content(file, hidden.encode())


def hide_left_secrets(folder: Path) -> None:
    """Does for a trial's own folder what an attempt would have done as it ended, had it not been killed."""
    hide_in_tracker_logs(folder)
    hide_in(folder)
