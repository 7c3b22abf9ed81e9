import asyncio
import json
import threading
import urllib.error
import urllib.parse
import urllib.request
from contextlib import closing, suppress
from functools import partial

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


async def copy(reader, writer):
    with closing(writer), suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def forward(port, near_reader, near_writer):
    """Passes a connection on byte for byte, as `ssh -L` does."""
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
    await asyncio.gather(copy(near_reader, far_writer), copy(far_reader, near_writer))


@pytest.fixture
def serve():
    """Starts a server. With `through_tunnel`, its client gets another port than the one that it listens on."""
    loop, runners, tunnels = asyncio.new_event_loop(), [], []
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    async def start(server, through_tunnel):
        runners.append(runner := web.AppRunner(server.application()))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        port = runner.addresses[0][1]
        if through_tunnel:
            tunnels.append(await asyncio.start_server(partial(forward, port), "127.0.0.1", 0))
            port = tunnels[-1].sockets[0].getsockname()[1]
        return Served(port, server.token)

    async def stop():
        for tunnel in tunnels:
            tunnel.close()
        for runner in runners:
            await runner.cleanup()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def serve(location, host_names=(), *, through_tunnel=False):
        server = Server(Site(str(location)), steer, host_names)
        return asyncio.run_coroutine_threadsafe(start(server, through_tunnel), loop).result()

    yield serve
    asyncio.run_coroutine_threadsafe(stop(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
