import asyncio
import json
import threading
import urllib.error
import urllib.parse
import urllib.request

import pytest
from aiohttp import web

from tuner.cli import steer
from tuner.views.web.server import Server
from tuner.views.web.site import Site


class Served:
    """A server on loopback, and a client of it."""

    def __init__(self, port, token):
        self.root, self.token = f"http://127.0.0.1:{port}", token
        self.address = f"{self.root}/?token={token}"

    def ask(self, path, *pairs, data=None, headers=None, **query):
        """Returns the status and the text of the answer. With `data`, it is a POST."""
        query = urllib.parse.urlencode([*pairs, *({"token": self.token} | query).items()])
        request = urllib.request.Request(f"{self.root}{path}?{query}", data, headers or {})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def feed(self, name, *pairs, **query):
        status, text = self.ask(f"/api/{name}", *pairs, **query)
        assert status == 200, text
        return json.loads(text)


@pytest.fixture
def serve():
    loop, runners = asyncio.new_event_loop(), []
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    async def start(server):
        runners.append(runner := web.AppRunner(server.application()))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return Served(runner.addresses[0][1], server.token)

    def serve(location, host_names=()):
        return asyncio.run_coroutine_threadsafe(start(Server(Site(str(location)), steer, host_names)), loop).result()

    yield serve
    for runner in runners:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
