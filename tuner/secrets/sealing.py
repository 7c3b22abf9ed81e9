"""Splits bytes into two halves that say nothing apart, so that no one place that keeps them holds a secret."""

from __future__ import annotations

import hashlib
import secrets


def new_key() -> str:
    """Returns a key, which must seal only one message."""
    return secrets.token_hex(32)


def sealed(data: bytes, key: str) -> bytes:
    """Returns the data XORed with SHAKE-256's stream for the key. Doing that again gives the data back."""
    stream = hashlib.shake_256(key.encode()).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))
