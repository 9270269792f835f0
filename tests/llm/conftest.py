from contextlib import ExitStack

import pytest

from tests.llm.servers import SERVERS


@pytest.fixture
def serve(monkeypatch):
    """Starts the loopback server for a model's provider, and points that provider's client at it."""
    with ExitStack() as cleanup:

        def serve(name, kind=None):
            server = cleanup.enter_context((kind or SERVERS[name.partition(":")[0]])())
            for variable, value in server.environment.items():
                monkeypatch.setenv(variable, value)
            return server

        yield serve
