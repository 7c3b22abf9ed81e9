"""Storage URIs, and the credentials that they may hold."""

from __future__ import annotations

import os
import re
from urllib.parse import quote, unquote

from tuner.secrets.rules import ENDPOINT_CREDENTIALS, URI_CREDENTIALS, URI_OPTION

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+://"
_WELL_FORMED = re.compile(r"(?:[\w.~!$&'()*+,;=:-]|%[0-9A-Fa-f]{2})*@[\w.:-]*(?:[/?]|$)", re.ASCII)


def is_uri(location: str) -> bool:
    """Returns whether the location has a scheme, like `s3://`."""
    return re.match(_SCHEME, location) is not None


def without_secrets(location: str) -> str:
    """Returns the URI as it may be shown or stored. Any other location comes back as it is."""
    if "://" not in location:
        return location
    location = URI_CREDENTIALS.sub("", location)
    location = ENDPOINT_CREDENTIALS.sub("", location)
    return URI_OPTION.sub(r"\1...", location)


def reason_without_secrets(error: BaseException, location: str) -> str:
    """Returns a library's error about a URI without its secrets, which it may quote whole or in pieces."""
    reason = str(error)
    for spelling in (location, with_encoded_credentials(location)):
        reason = reason.replace(spelling, without_secrets(location))
    if credentials := URI_CREDENTIALS.search(location):
        pieces = {*re.split(r"[:/@?#]", credentials[0]), *re.split(r"[:/@?#]", unquote(credentials[0]))}
        for piece in sorted(filter(None, pieces), key=len, reverse=True):
            reason = re.sub(rf"(?<![A-Za-z0-9]){re.escape(piece)}(?![A-Za-z0-9])", "...", reason)
    return reason


def with_encoded_credentials(location: str) -> str:
    """Returns the URI in a form that a parser accepts. One that was well formed already keeps its meaning."""
    credentials = URI_CREDENTIALS.search(location)
    if not credentials or _WELL_FORMED.match(location, credentials.start()):
        return location
    encoded = quote(unquote(credentials[0].removesuffix("@")), safe=":")
    return f"{location[: credentials.start()]}{encoded}@{location[credentials.end() :]}"


def joined(location: str, name: str) -> str:
    """Returns the location of a name inside a folder or a URI."""
    if not is_uri(location):
        return os.path.join(location, name)
    if URI_CREDENTIALS.search(location):
        location = with_encoded_credentials(location)
        name = name.replace("@", "%40")  # or it would be taken for the end of the secret
    path, mark, query = location.partition("?")
    return f"{path.rstrip('/')}/{name}{mark}{query}"
