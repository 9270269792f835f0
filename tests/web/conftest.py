import threading
from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient

from extractor.web.app import Background, create_app, listen, server_for, url_of
from extractor.web.tokens import Tokens
from tests.web.support import TOKENS


@pytest.fixture
def folder_memory(make):
    """For what does not depend on the backend."""
    return make()


@pytest.fixture
def connect():
    """Makes a client of the app. With `token`, the server has tokens and the client sends that one."""
    with ExitStack() as cleanup:

        def connect(memory, token=None, worker=None):
            tokens = Tokens([] if token is None else TOKENS)
            app = create_app(memory, tokens, worker or Background())
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            return cleanup.enter_context(TestClient(app, base_url="http://localhost", headers=headers))

        yield connect


@pytest.fixture
def serve():
    """Runs the app on a free loopback port, and gives its URL."""
    with ExitStack() as cleanup:

        def serve(memory, *secrets, wrap=lambda app: app):
            tokens = Tokens(secrets)
            listener = cleanup.enter_context(listen("127.0.0.1", 0, tokens))
            url = url_of(listener)
            server = server_for(wrap(create_app(memory, tokens, Background())))
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            cleanup.callback(thread.join)
            cleanup.callback(setattr, server, "should_exit", True)
            return url

        yield serve
