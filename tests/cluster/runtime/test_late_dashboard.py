"""The dashboard of an embedded Ray starts only when it is wanted. A plain web server stands in for it."""

import os
import socket
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil

from tests.support import free_port, wait_for
from tuner.cluster.runtime import late_dashboard

SERVER = """
import http.server, os, sys
os.chdir(sys.argv[1])
address = ("127.0.0.1", int(sys.argv[2].removeprefix("--port=")))
http.server.HTTPServer(address, http.server.SimpleHTTPRequestHandler).serve_forever()
"""


def dashboard_of(*arguments):
    return closing(late_dashboard.LateDashboard([[sys.executable, *map(str, arguments)]], os.environ))


def test_the_first_visit_starts_it_and_gets_its_answer(tmp_path):
    page = os.urandom(1 << 20)
    (tmp_path / "page").write_bytes(page)
    before = set(psutil.Process().children())
    with dashboard_of("-c", SERVER, tmp_path) as dashboard:
        assert set(psutil.Process().children()) <= before
        browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert [browser.open(f"http://{dashboard.address}/page").read() == page for _ in range(2)] == [True, True]
    assert set(psutil.Process().children()) <= before


def test_searches_that_start_together_each_get_a_port(monkeypatch):
    monkeypatch.setattr(late_dashboard, "DASHBOARD_PORT", free_port())
    with ThreadPoolExecutor(8) as pool, ExitStack() as stack:
        dashboards = list(map(stack.enter_context, pool.map(dashboard_of, ["--version"] * 8)))
        assert len({dashboard.address for dashboard in dashboards}) == 8


def test_it_starts_without_a_visit_and_one_that_has_died_holds_no_visitor(tmp_path, monkeypatch):
    monkeypatch.setattr(late_dashboard, "START_AFTER_SECONDS", 0.01)
    with dashboard_of("-c", f"open({str(tmp_path / 'started')!r}, 'w')") as dashboard:
        wait_for((tmp_path / "started").exists)
        host, port = dashboard.address.split(":")
        with socket.create_connection((host, int(port))) as visitor:
            assert visitor.recv(1) == b""
