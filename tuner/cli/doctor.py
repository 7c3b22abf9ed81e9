"""`tuner doctor`."""

from __future__ import annotations

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tuner.api import is_job_address, load, resolve_address
from tuner.cli.terminal import exit_codes, print_json
from tuner.errors import InputError
from tuner.views.terminal.streams import say

if TYPE_CHECKING:
    from tuner.cluster.doctor.checks import NodeReport


def _cluster_address(given: str | None) -> str | None:
    address = resolve_address(given)
    if address == "inline":
        return None
    if is_job_address(address):
        raise InputError(
            "--address: the doctor has to run on one of the cluster's nodes. "
            f"From here, run: ray job submit --address {address} -- tuner doctor --address auto"
        )
    return address


def _storage_of(file: Path | None) -> str:
    return load(file, ()).storage if file else os.getcwd()


def _report_lines(reports: list[NodeReport]) -> list[str]:
    lines = []
    for report in reports:
        lines.append(report.node)
        for finding in report.findings:
            lines.append(f"  {finding.level:<8} {finding.topic:<9} {finding.text}")
            if finding.fix:
                lines.append(f"  {'':<8} {'fix':<9} {finding.fix}")
    return lines


@exit_codes()
def doctor(
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="A search file, for its storage")] = None,
    address: Annotated[str | None, typer.Option(help="HOST:PORT or auto checks each node of that cluster")] = None,
    storage: Annotated[str | None, typer.Option(help="The folder or URI that holds runs")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON")] = False,
) -> None:
    """Check the versions, GPUs and storage here or on a cluster."""
    from tuner.cluster.doctor.checks import examine
    from tuner.cluster.doctor.findings import Level

    reports = examine(storage or _storage_of(file), _cluster_address(address))
    is_ok = all(finding.level is not Level.ERROR for report in reports for finding in report.findings)
    if as_json:
        print_json({"ok": is_ok, "nodes": [asdict(report) for report in reports]})
    else:
        say("\n".join(_report_lines(reports)))
    if not is_ok:
        raise typer.Exit(1)
