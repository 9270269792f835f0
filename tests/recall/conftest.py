import pytest

from tests.recall.cases import IndexedCatalog


@pytest.fixture
def open_memory():
    """Opens a db as another process would: with its own connections and caches."""
    opened = []

    def open_at(location, embeddings=None):
        opened.append(IndexedCatalog(location, embeddings))
        return opened[-1]

    yield open_at
    for memory in opened:
        memory.database.close()


@pytest.fixture
def memory(open_memory, tmp_path):
    """A db in a folder, with the default model. One backend is enough, since both share the ranking code."""
    return open_memory(tmp_path / "db")
