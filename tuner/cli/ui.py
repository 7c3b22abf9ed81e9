"""`tuner ui`."""

from __future__ import annotations

import os

import click

from tuner.cli.command import Command, WholeNumber
from tuner.errors import InputError


@click.command(cls=Command)
@click.argument("folder", required=False)
@click.option("--port", type=WholeNumber(0, 65535), default=0, metavar="N", help="Default: any that is free")
@click.option("--allow-host", multiple=True, metavar="NAME", help="Allow steering through a proxy of this host name")
def ui(folder: str | None, port: int, allow_host: tuple[str, ...]) -> None:
    """Serve a page on which to watch, compare and steer runs.

    FOLDER may be a URI or one run. Its default is `runs`.
    """
    os.environ["OMP_NUM_THREADS"] = "1"  # or fitting the importance would take every core from the search
    from tuner.cli import steer
    from tuner.storage.uris import is_uri
    from tuner.views.model.runs import default_folder
    from tuner.views.web.server import serve

    if folder is None:
        folder = default_folder()
    elif not is_uri(folder) and not os.path.isdir(os.path.expanduser(folder)):
        raise InputError(f"{folder}: there is no such folder. Give the one that holds the runs, which is `storage`.")
    serve(folder, port, steer, list(allow_host), lambda address: print(address, flush=True))  # `say` hides tokens
