"""What this machine's network and processes say about a cluster."""

from __future__ import annotations

import socket
from contextlib import suppress
from ipaddress import ip_address

import psutil

from tuner.errors import InputError

CONNECT_SECONDS = 5
LOOPBACK = "127.0.0.1"
DASHBOARD_PORT = 8265


def check_reachable(host: str, port: int, address: str) -> None:
    """Raises InputError at once if nothing listens there. Ray itself would keep trying for minutes."""
    try:
        socket.create_connection((host.strip("[]"), port), CONNECT_SECONDS).close()
    except (OSError, OverflowError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"--address: cannot reach {address}: {reason}. "
            "Check that the cluster is up and that the host and port are right."
        ) from None


def listen(preferred: int = 0) -> socket.socket:
    """Returns a socket that listens on loopback: on the preferred port if that is free, and otherwise on any."""
    with suppress(OSError):
        return socket.create_server((LOOPBACK, preferred))
    return socket.create_server((LOOPBACK, 0))


def free_port(preferred: int = 0) -> int:
    """Returns a port that is free at this moment, for another program to listen on."""
    with listen(preferred) as probe:
        return int(probe.getsockname()[1])


def interface_with(address: str) -> str | None:
    """Returns the name of the network interface that has this IP address, or None if none does."""
    try:
        wanted = ip_address(address)
    except ValueError:  # a node may be known by a host name
        wanted = ip_address(socket.getaddrinfo(address, None)[0][4][0])
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family not in (socket.AF_INET, socket.AF_INET6):
                continue
            own = ip_address(entry.address.partition("%")[0])
            if own == wanted or (own.is_loopback and wanted.is_loopback):
                return str(name)
    return None
