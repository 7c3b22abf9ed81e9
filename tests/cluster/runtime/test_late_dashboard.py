"""The dashboard of an embedded Ray starts only when it is wanted. A plain web server stands in for it."""

import os
import socket
import sys
import urllib.request
from contextlib import closing

import psutil

from tests.support import wait_for
from tuner.cluster.runtime import late_dashboard
from tuner.cluster.runtime.network import free_port


def dashboard_of(*arguments, port):
    return closing(late_dashboard.LateDashboard([[sys.executable, *map(str, arguments)]], os.environ, port))


def test_the_first_visit_starts_it_and_gets_its_answer(tmp_path):
    page = os.urandom(1 << 20)
    (tmp_path / "page").write_bytes(page)
    port = free_port()
    before = set(psutil.Process().children())
    with dashboard_of("-m", "http.server", "-b", "127.0.0.1", "-d", tmp_path, port, port=port) as dashboard:
        assert set(psutil.Process().children()) <= before
        browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert [browser.open(f"http://{dashboard.address}/page").read() == page for _ in range(2)] == [True, True]
    assert set(psutil.Process().children()) <= before


def test_it_starts_without_a_visit_and_one_that_has_died_holds_no_visitor(tmp_path, monkeypatch):
    monkeypatch.setattr(late_dashboard, "START_AFTER_SECONDS", 0.01)
    with dashboard_of("-c", f"open({str(tmp_path / 'started')!r}, 'w')", port=free_port()) as dashboard:
        wait_for((tmp_path / "started").exists)
        host, port = dashboard.address.split(":")
        with socket.create_connection((host, int(port))) as visitor:
            assert visitor.recv(1) == b""
