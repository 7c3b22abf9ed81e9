"""Gives a trial its own copy of a large linked file at the moment when something opens that file to write to it.

This protects the likes of a large `best.pt` from a script that saves under the same name. It uses Linux's file leases:
the kernel holds a writer's `open` back until the holder of the lease lets go. By then the link has been replaced with a
copy, and the writer has been stopped and continued, which makes its `open` start again and find that copy.
"""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tuner.runners.working_folder.leases import MAX_LEASES, end_lease, is_wanted_by_writer, take_lease

MAX_LEASED_BYTES = 4_000_000_000  # the kernel waits for 45 s, in which the copy has to be made
POLL_SECONDS = 0.05


def _waiting_descendants() -> list[psutil.Process]:
    waiting = re.findall(r"BREAKER +WRITE +(\d+)", Path("/proc/locks").read_text())
    return [process for process in psutil.Process().children(recursive=True) if str(process.pid) in waiting]


def _restart_waiting_opens() -> None:
    for process in _waiting_descendants():
        with suppress(psutil.Error):
            process.suspend()
            while process in _waiting_descendants():
                time.sleep(POLL_SECONDS / 10)
            process.resume()


def _serve(leases: dict[str, int], make_own: Callable[[str], None], is_over: threading.Event) -> None:
    while leases and not is_over.wait(POLL_SECONDS):
        for link, descriptor in list(leases.items()):
            if not is_wanted_by_writer(descriptor):
                continue
            with suppress(OSError):  # with no room for a copy, the write goes through and is noticed later
                make_own(link)
                _restart_waiting_opens()
            end_lease(leases.pop(link))


def _end_all(leases: dict[str, int]) -> None:
    for descriptor in leases.values():
        end_lease(descriptor)


@contextmanager
def copied_on_write(files: Mapping[str, Path], make_own: Callable[[str], None]) -> Iterator[None]:
    """Protects linked files within the block, as far as the system allows.

    Args:
        files: The file that each link leads to.
        make_own: Replaces a link with a copy of its file.
    """
    if not files:
        yield
        return
    sizes = {link: file.stat().st_size for link, file in files.items() if file.exists()}
    links = sorted((link for link in sizes if sizes[link] <= MAX_LEASED_BYTES), key=lambda link: -sizes[link])
    with ExitStack() as stack:
        leases: dict[str, int] = {}
        stack.callback(_end_all, leases)
        for link in links[:MAX_LEASES]:
            if (descriptor := take_lease(files[link])) is not None:
                leases[link] = descriptor
        is_over = threading.Event()
        thread = threading.Thread(target=_serve, args=(leases, make_own, is_over), name="copy-on-write", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(is_over.set)
        yield
