"""`tuner ui`."""

from __future__ import annotations

import os
from typing import Annotated

import typer

from tuner.cli.terminal import exit_codes
from tuner.errors import InputError


@exit_codes()
def ui(
    folder: Annotated[
        str | None, typer.Argument(metavar="[FOLDER]", help="A folder, a URI or one run. Default: runs")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="Default: any that is free")] = 0,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Allow steering through a proxy of this host name")
    ] = None,
) -> None:
    """Serve a page on which to watch, compare and steer runs."""
    os.environ["OMP_NUM_THREADS"] = "1"  # or fitting the importance would take every core from the search
    from tuner.cli import steer
    from tuner.storage.uris import is_uri
    from tuner.views.model.runs import default_folder
    from tuner.views.web.server import serve

    if folder is None:
        folder = default_folder()
    elif not is_uri(folder) and not os.path.isdir(os.path.expanduser(folder)):
        raise InputError(f"{folder}: there is no such folder. Give the one that holds the runs, which is `storage`.")
    serve(folder, port, steer, allow_host or [], lambda address: print(address, flush=True))  # `say` hides tokens
