"""Starts an embedded Ray's dashboard when it is first visited, or once the search has lasted a while.

The dashboard is a dozen processes, which take as long to start as all the rest of Ray. A short search should not wait
for them. So the driver listens at the address that it prints, and relays each connection to the dashboard's own port.
"""

from __future__ import annotations

import logging
import socket
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from tuner.cluster.runtime.network import DASHBOARD_PORT, LOOPBACK, free_port, listen

logger = logging.getLogger(__name__)

START_AFTER_SECONDS = 15  # without a visit, since `ray list` and `ray status` look the dashboard up in Ray instead


def _copy(source: socket.socket, target: socket.socket) -> None:
    """Passes on what arrives, and then the end of the stream."""
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


class LateDashboard:
    """Listens at once, and starts the dashboard later. Its processes are killed with the rest of Ray's.

    Args:
        commands: Those that Ray would have run for the dashboard, with its web server first. That is given
            a `--port`.
        environment: The environment of Ray's processes.
    """

    def __init__(self, commands: Sequence[list[str]], environment: Mapping[str, str]) -> None:
        self._commands = commands
        self._environment = environment
        self._own_port = 0  # is chosen at the start, or another process might take it before
        self._processes: list[subprocess.Popen[bytes]] = []
        self._is_closed = False
        self._is_up = False
        self._listener = listen(DASHBOARD_PORT)
        self.address = f"{LOOPBACK}:{self._listener.getsockname()[1]}"
        self._thread = threading.Thread(target=self._serve, name="dashboard", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stops listening, and ends the dashboard."""
        self._is_closed = True
        with suppress(OSError), socket.create_connection(self._listener.getsockname()):  # which ends `accept`
            self._thread.join()
        self._listener.close()
        for process in self._processes:
            process.kill()
            process.wait()

    def _serve(self) -> None:
        self._listener.settimeout(START_AFTER_SECONDS)
        while not self._is_closed:
            with suppress(OSError):  # the timeout, or a visitor who has left
                visitor, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[visitor], daemon=True).start()
            if not self._processes and not self._is_closed:
                self._start()

    def _start(self) -> None:
        logger.debug("Starting the dashboard")
        self._own_port = free_port()
        server, *others = self._commands
        nowhere = subprocess.DEVNULL  # each writes its own log
        for command in ([*server, f"--port={self._own_port}"], *others):
            process = subprocess.Popen(
                command, env=self._environment, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True
            )
            self._processes.append(process)

    def _relay(self, visitor: socket.socket) -> None:
        with visitor, suppress(OSError, psutil.Error):
            if self._wait_until_up():
                with socket.create_connection((LOOPBACK, self._own_port)) as dashboard:
                    threading.Thread(target=_copy, args=[visitor, dashboard], daemon=True).start()
                    _copy(dashboard, visitor)

    def _wait_until_up(self) -> bool:
        """Returns whether the dashboard itself has its port. A visitor's token must reach no other program."""
        while not self._is_closed:
            if self._processes:
                server = self._processes[0]
                if server.poll() is not None:
                    return False
                self._is_up = self._is_up or self._holds_port(server)
            if self._is_up:
                return True
            time.sleep(0.2)
        return False

    def _holds_port(self, process: subprocess.Popen[bytes]) -> bool:
        sockets = psutil.Process(process.pid).net_connections("tcp")
        return any(found.status == psutil.CONN_LISTEN and found.laddr.port == self._own_port for found in sockets)
