"""The server behind `tuner ui`."""

from __future__ import annotations

import asyncio
import gzip
import json
import logging
import secrets
import socket
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import asdict
from typing import Protocol
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from tuner.errors import InputError, TunerError
from tuner.record.run import Run
from tuner.secrets.redaction import redact
from tuner.views.web.shell import plotly_file, render_page
from tuner.views.web.site import EVERY_TRIAL, Site

logger = logging.getLogger(__name__)

HOST = "127.0.0.1"
LOCAL_NAMES = (HOST, "localhost", "::1")
MIN_COMPRESSED_BYTES = 10_000
MAX_START_SECONDS = 5  # that the address waits for the runs to be read
# Chrome then compiles a script in the background as it arrives, while the page draws its table. Others ignore it.
COMPILE_AT_ONCE = b"//# allFunctionsCalledOnLoad\n"
HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'self'",
    "Referrer-Policy": "same-origin",  # the address holds the token
    "X-Content-Type-Options": "nosniff",
}


class Steering(Protocol):
    """What `tuner stop` and `tuner add` do. Each returns what to tell the user."""

    def stop(self, run: Run, number: int | None) -> str: ...

    def add(self, run: Run, values: list[str]) -> str: ...


def _text(request: web.Request, key: str) -> str:
    if key not in request.query:
        raise InputError(f"The request lacks `{key}`.")
    return request.query[key]


def _integer(request: web.Request, key: str, base: int = 10) -> int:
    try:
        return int(_text(request, key), base)
    except ValueError:
        raise InputError(f"`{key}` must be a whole number.") from None


def _is_from_this_site(request: web.Request) -> bool:
    """Returns whether a request comes from the page itself, or from a program that is not a browser."""
    if site := request.headers.get("Sec-Fetch-Site"):  # unlike the next check, it holds behind any proxy
        return site == "same-origin"
    origin = request.headers.get("Origin")
    return origin is None or origin.partition("://")[2] == request.host


class Server:
    """Answers the page's requests. There is no cookie, so no other site can make a browser send the token.

    Args:
        site: The runs.
        steering: Acts on them.
        host_names: Those under which steering is allowed, besides this machine's own.
    """

    def __init__(self, site: Site, steering: Steering, host_names: Collection[str] = ()) -> None:
        self.token = secrets.token_urlsafe(24)
        self._site = site
        self._steering = steering
        self._host_names = {*LOCAL_NAMES, *(name.lower() for name in host_names)}

    def application(self) -> web.Application:
        """Returns the routes. They take any prefix, since not every proxy removes its own."""
        application = web.Application(middlewares=[self._guard])
        routes = [
            web.get("/{prefix:(.*/)?}", self._page),
            web.get("/{prefix:(.*/)?}api/plotly.js", self._plotly),
            web.get("/{prefix:(.*/)?}api/{what:runs|run|analysis|trial|comparison|log|csv}", self._read),
            web.post("/{prefix:(.*/)?}api/{what:stop|add}", self._steer),
        ]
        application.add_routes(routes)
        return application

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        response: web.StreamResponse
        try:
            if refusal := self._refusal(request):
                response = web.Response(status=403, text=refusal)
            else:
                response = await handler(request)
        except web.HTTPException:
            raise
        except (TunerError, OSError) as error:
            response = web.Response(
                status=400, body=redact(str(error)).encode(errors="replace"), content_type="text/plain"
            )
        except Exception as error:  # a ledger that was edited may hold anything
            logger.debug("%s failed:", request.path, exc_info=True)
            response = web.Response(status=500, text=redact(f"This cannot be shown: {error!r}"))
        for name, value in HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    def _refusal(self, request: web.Request) -> str | None:
        if not secrets.compare_digest(request.query.get("token", "").encode(errors="replace"), self.token.encode()):
            return "This needs the token. Open the address that `tuner ui` printed."
        if request.method in ("GET", "HEAD"):
            return None
        if not _is_from_this_site(request):
            return "Another site cannot steer a search."
        with suppress(ValueError):
            if urlsplit(f"//{request.host}").hostname in self._host_names:
                return None
        return "Steering is refused under this host name. If it is your proxy's, start `tuner ui --allow-host NAME`."

    async def _page(self, request: web.Request) -> web.Response:
        page = render_page({"location": self._site.location, "run": self._site.only_run})
        return web.Response(body=page, content_type="text/html", charset="utf-8")

    async def _plotly(self, request: web.Request) -> web.Response:
        script = COMPILE_AT_ONCE + await asyncio.to_thread(plotly_file().read_bytes)
        headers = {"Cache-Control": "private, max-age=86400"}
        return web.Response(body=script, headers=headers, content_type="text/javascript", charset="utf-8")

    async def _read(self, request: web.Request) -> web.Response:
        body = (await asyncio.to_thread(self._content, request)).encode(errors="replace")
        headers = {}
        if len(body) > MIN_COMPRESSED_BYTES and "gzip" in request.headers.get("Accept-Encoding", ""):
            body = await asyncio.to_thread(gzip.compress, body, 1)  # aiohttp's own level takes three times as long
            headers["Content-Encoding"] = "gzip"
        content_type = "text/csv" if request.match_info["what"] == "csv" else "application/json"
        return web.Response(body=body, headers=headers, content_type=content_type, charset="utf-8")

    def _content(self, request: web.Request) -> str:
        site = self._site
        cursor = request.query.get("since", "")
        match request.match_info["what"]:
            case "runs":
                return site.runs(cursor)
            case "run":
                return site.run(_text(request, "run"), cursor)
            case "analysis":
                return site.analysis(_text(request, "run"), cursor)
            case "trial":
                return site.trial(_text(request, "run"), _integer(request, "trial"), cursor)
            case "comparison":
                return site.comparison(request.query.getall("run", []), cursor)
            case "log":
                chunk = site.log(_text(request, "run"), _integer(request, "trial"), _integer(request, "offset"))
                return json.dumps(asdict(chunk))
            case _:
                mask = _integer(request, "mask", 16) if "mask" in request.query else EVERY_TRIAL
                return site.csv(_text(request, "run"), mask)

    async def _steer(self, request: web.Request) -> web.Response:
        def act() -> str:
            run = Run(self._site.store(_text(request, "run")))  # of its own, since waiting for the answer refreshes it
            if request.match_info["what"] == "stop":
                return self._steering.stop(run, _integer(request, "trial") if "trial" in request.query else None)
            values = [value for value in form.getall("value", []) if isinstance(value, str)]
            if not values:
                raise InputError("Give at least one value.")
            return self._steering.add(run, values)

        form = await request.post()
        return web.json_response({"message": await asyncio.to_thread(act)})


def _read_ahead(site: Site) -> None:
    with suppress(Exception):  # the page shows what is wrong with a run
        if site.only_run:
            site.run(site.only_run)
        else:
            site.runs()


def serve(
    location: str, port: int, steering: Steering, host_names: Collection[str], announce: Callable[[str], None]
) -> None:
    """Serves the runs at a location until the process is interrupted or terminated.

    Args:
        location: A folder or a URI that holds runs, or one run.
        port: On 127.0.0.1, or 0 for any that is free.
        steering: Acts on the runs.
        host_names: Those of proxies through which steering is allowed.
        announce: Is given the address, once the page can be opened.
    """
    site = Site(location)
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise InputError(
            f"--port {port}: cannot listen there: {error.strerror}. Choose another, or leave it out."
        ) from None
    reader = threading.Thread(target=_read_ahead, args=[site], daemon=True)
    reader.start()
    reader.join(MAX_START_SECONDS)
    server = Server(site, steering, host_names)
    address = f"http://{HOST}:{listener.getsockname()[1]}/?token={server.token}"
    web.run_app(
        server.application(), sock=listener, access_log=None, shutdown_timeout=1, print=lambda _: announce(address)
    )
