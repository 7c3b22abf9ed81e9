"""Carries secrets to a submitted job, in two halves that say nothing apart: sealed bytes and their key."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
from collections.abc import Mapping

JOB_SECRETS = "TUNER_JOB_SECRETS"  # in the driver of a submitted job, the values by name as JSON


def job_secrets() -> Mapping[str, str | int]:
    """Returns the secrets that a submitted job was sent. Any other process has none."""
    return dict(json.loads(os.environ.get(JOB_SECRETS, "{}")))


def new_key() -> str:
    """Returns a key, which must seal only one message."""
    return secrets.token_hex(32)


def sealed(data: bytes, key: str) -> bytes:
    """Returns the data XORed with SHAKE-256's stream for the key. Doing that again gives the data back."""
    stream = hashlib.shake_256(key.encode()).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))
