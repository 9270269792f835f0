"""Put the routes and their guards together, open the port, and run the server's own worker."""

import ipaddress
import os
import socket
from importlib.metadata import version
from typing import Literal, Self

import uvicorn
from fastapi import FastAPI
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from extractor.errors import ExtractorError, SetupError
from extractor.jobs.worker import Worker
from extractor.manager import EpisodeManager
from extractor.web import api, monitoring
from extractor.web.guard import MAX_BODY_BYTES, Guard, answer_failures
from extractor.web.pages import episode, episodes, lessons, overview, sign_in, trying, uploads
from extractor.web.rendering import Commands
from extractor.web.tokens import MAKE_ONE, Tokens


class Background:
    """Runs the worker. If it halts, the server stays up: it still accepts conversations and recalls."""

    def __init__(self, worker: Worker | None = None) -> None:
        self._worker = worker

    @property
    def state(self) -> Literal["running", "halted", "off"]:
        if self._worker is None:
            return "off"
        return "halted" if self._worker.wait(0) else "running"

    def halt_cause(self) -> str | None:
        error = self._worker.halted_by if self._worker else None
        if error is None:
            return None
        # Only our own messages are known to hold no transcript text.
        return str(error) if isinstance(error, ExtractorError) else f"It failed with {type(error).__name__}."

    def __enter__(self) -> Self:
        if self._worker:
            self._worker.start()
        return self

    def __exit__(self, *raised: object) -> None:
        if self._worker:
            self._worker.stop()


GRACE_SECONDS = 10


def listen(host: str, port: int, tokens: Tokens) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise SetupError(f"--host {host!r} is no address or known name. Try 127.0.0.1.") from error
    # IPv4 first: for `localhost`, that is what every client tries.
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not tokens and not ipaddress.ip_address(address[0]).is_loopback:
        raise SetupError(
            f"Other machines can reach {host}, so it needs a token: "
            f"set EPISODES_TOKENS or pass --token. {MAKE_ONE}"
        )
    # With the protocol named, asyncio turns off Nagle's delay on each connection.
    listener = socket.socket(family, kind, protocol)
    try:
        if os.name == "posix":  # On Windows this would let two servers share the port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        raise SetupError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port or --host."
        ) from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(app: ASGIApp) -> uvicorn.Server:
    # No access log: its lines would hold what people search for.
    config = uvicorn.Config(
        app,
        access_log=False,
        log_config=None,
        server_header=False,
        ws="none",
        lifespan="off",
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    return uvicorn.Server(config)


def create_app(
    memory: EpisodeManager, tokens: Tokens, background: Background, commands: Commands | None = None
) -> FastAPI:
    request_seconds = monitoring.request_histogram()
    app = FastAPI(
        title="Episode Extractor",
        summary="Episodic memory for LLM agents: finished conversations in, few-shot examples out.",
        version=version("episode-extractor"),
        # FastAPI's documentation pages load from a CDN, and its telemetry logs quote rejected values.
        docs_url=None,
        redoc_url=None,
        telemetry={"logs": False},
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        middleware=[
            Middleware(monitoring.Timing, request_seconds),
            Middleware(Guard, memory, tokens),
            # The guard refuses a declared length; this counts the bytes of a chunked body.
            Middleware(RequestBodyLimitMiddleware, MAX_BODY_BYTES),
        ],
    )
    app.state.memory = memory
    app.state.tokens = tokens
    app.state.background = background
    app.state.commands = commands or Commands({"db": memory.components.catalog.location})
    app.state.impacts = {}
    app.state.request_seconds = request_seconds
    answer_failures(app)
    app.include_router(api.router)
    app.include_router(monitoring.router)
    for page in (overview, episodes, episode, lessons, uploads, trying, sign_in):
        app.include_router(page.router, include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[("extractor.web", "static")]))
    return app
