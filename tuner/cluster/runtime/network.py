"""What this machine's network and processes say about a cluster."""

from __future__ import annotations

import socket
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


def free_port(preferred: int = 0) -> int:
    """Returns the preferred port if nothing listens on it, and otherwise any free port."""
    try:
        with socket.create_server((LOOPBACK, preferred)) as probe:
            return int(probe.getsockname()[1])
    except OSError:
        if not preferred:
            raise
        return free_port()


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
