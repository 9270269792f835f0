from sqlalchemy import select

from extractor.storage.index import entries, trails
from tests.recall.cases import WordCounts, desk, episode

SECRET = episode(
    "secret", "My xylophone was impounded", "Quote ZX_99817.", scope="wayne", user="bruce", tags=["nocturnal"]
)


def test_the_index_holds_nothing_readable(db, open_memory):
    memory = open_memory(db, WordCounts())
    memory.add(SECRET)
    with memory.database.read() as connection:
        rows = repr([connection.execute(select(table)).one() for table in (entries, trails)]).lower()
    for word in ("xyloph", "zx_99817", "wayne", "bruce", "nocturnal", "chat-"):
        assert word not in rows


def test_removal_leaves_no_vector_or_term_in_the_folder(open_memory, tmp_path):
    memory = open_memory(tmp_path, WordCounts())
    [entry] = memory.index.prepare([SECRET])

    def traces():
        memory.database.close()
        stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        return [column for column in ("vector", "terms") if entry.row[column] in stored]

    memory.add(*desk(), SECRET)
    memory.change(SECRET.model_copy(update={"approved": True}))
    assert traces() == ["vector", "terms"]
    memory.remove(SECRET)
    assert traces() == []
