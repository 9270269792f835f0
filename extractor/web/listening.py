"""Open the port, and answer on it."""

import ipaddress
import os
import socket

import uvicorn
from starlette.types import ASGIApp

from extractor.errors import SetupError
from extractor.web.tokens import MAKE_ONE, Tokens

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
