"""`tuner doctor`."""

from __future__ import annotations

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tuner.api import is_job_address, load, resolve_address
from tuner.cli.command import PATH, Command, json_option
from tuner.cli.terminal import print_json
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


@click.command(cls=Command)
@click.argument("file", type=PATH, required=False)
@click.option("--address", metavar="ADDRESS", help="HOST:PORT or auto checks each node of that cluster")
@click.option("--storage", metavar="FOLDER", help="The folder or URI that holds runs")
@json_option
def doctor(file: Path | None, address: str | None, storage: str | None, as_json: bool) -> None:
    """Check the versions, GPUs and storage here or on a cluster.

    FILE is a search file, which gives the storage.
    """
    from tuner.cluster.doctor.checks import examine
    from tuner.cluster.doctor.findings import Level

    reports = examine(storage or _storage_of(file), _cluster_address(address))
    is_ok = all(finding.level is not Level.ERROR for report in reports for finding in report.findings)
    if as_json:
        print_json({"ok": is_ok, "nodes": [asdict(report) for report in reports]})
    else:
        say("\n".join(_report_lines(reports)))
    if not is_ok:
        raise click.exceptions.Exit(1)
