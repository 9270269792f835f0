"""Export and import."""

import gzip
import json
import sqlite3
import sys
from contextlib import closing

import pytest

from extractor import InputError, SetupError
from extractor.testing import ScriptedModel
from tests.samples import PARCEL, PASSWORD, REFUSED, SUPPORT, records


def fill(memory):
    """Add conversations in several states, an edit, feedback, a lesson, a preference and a task."""
    (episode,) = memory.extract(PARCEL, conversation_id="kept", user="u1", metadata={"tier": 2}).episodes
    memory.extract(REFUSED, conversation_id="refused", scope="other")
    memory.extract(PASSWORD, conversation_id="gone")
    memory.forget(conversation_id="gone")
    memory.submit(PASSWORD, conversation_id="waiting")
    memory.update(episode.id, {"result": "Edited by a person."})
    memory.feedback(episode.id, True, conversation_id="later")
    memory.lessons.add("A parcel is late", do="Resend it", source="the handbook")
    memory.daily_budget, memory.sharing = 5, "strict"
    memory.preferences.add("u1", subject="tone", context="always", value="brief")
    with memory.task("Fix the login page", task_id="t1") as task:
        task.mistake(task.step("Deploy"), "Deployed untested", lesson="Test first")
        task.finish("Fixed")


def test_an_export_moves_everything_to_either_backend(db, make, tmp_path):
    source = make(db=tmp_path / "source")
    target = make(ScriptedModel(), db=db)
    fill(source)
    count = source.export_to(tmp_path / "first.jsonl")

    assert target.import_from(tmp_path / "first.jsonl").added == count
    target.export_to(tmp_path / "second.jsonl")
    first, second = (
        sorted((tmp_path / name).read_text().splitlines()) for name in ("first.jsonl", "second.jsonl")
    )
    assert first == second
    assert (target.daily_budget, target.sharing) == (5, "strict")
    assert target.chat_model.requests == []
    assert target.recall("my parcel is late").episodes[0].content["result"] == "Edited by a person."
    assert target.extract(PASSWORD, conversation_id="gone").status == "skipped"
    assert target.import_from(tmp_path / "first.jsonl").added == 0
    target.daily_budget = None  # The scripted model has no price.
    assert target.drain().stored == 1


def test_an_old_export_does_not_bring_back_a_forgotten_user(make, tmp_path):
    memory = make()
    fill(memory)
    memory.export_to(tmp_path / "old.jsonl.gz")
    assert memory.count(user="u1") == 1
    assert len(memory.preferences.list("u1")) == 1
    memory.forget(user="u1")

    assert memory.import_from(tmp_path / "old.jsonl.gz").added == 0
    assert memory.count(user="u1") == 0
    assert memory.preferences.list("u1") == []


def test_a_broken_line_is_named_and_the_rest_is_imported(make, tmp_path):
    source = make(db=tmp_path / "source")
    path = tmp_path / "export.jsonl"
    source.extract(PARCEL)
    source.export_to(path)
    header, *rest = path.read_text().splitlines()
    path.write_text("\n".join([header, "{oops", '{"type": "conversation"}', *rest]))

    memory = make()
    done = memory.import_from(path)
    assert [problem.split(": ")[0] for problem in done.problems] == [f"{path}:2", f"{path}:3"]
    assert memory.count() == 1


@pytest.mark.parametrize(
    ("kept", "cause"), [(slice(0, 3), "lacks its last line"), (slice(0, None, 2), "lacks 3 of its 5 records")]
)
def test_an_export_that_is_not_whole_is_reported_and_what_it_has_is_kept(make, tmp_path, kept, cause):
    source = make("verbatim", db=tmp_path / "source")
    for record in records(5):
        source.submit(record["messages"])
    path = tmp_path / "export.jsonl"
    source.export_to(path)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[kept]))

    done = make().import_from(path)

    assert done.added == 2
    assert cause in done.problems[0]


def test_a_packed_export_that_was_cut_short_is_an_input_error(make, tmp_path):
    path = tmp_path / "export.jsonl.gz"
    source = make(db=tmp_path / "source")
    source.extract(PARCEL)
    source.export_to(path)
    assert gzip.decompress(path.read_bytes()).endswith(b"}\n")
    path.write_bytes(path.read_bytes()[:-40])

    with pytest.raises(InputError, match="cut short"):
        make().import_from(path)


@pytest.mark.parametrize(("table", "episodes_kept"), [("episode_transcripts", 3), ("episode_records", 2)])
def test_a_damaged_record_is_reported_and_the_rest_is_exported(
    make, episodes, tmp_path, table, episodes_kept
):
    make().extract_many(records(3))
    with closing(sqlite3.connect(tmp_path / "db/catalog.sqlite")) as connection, connection:
        connection.execute(f"UPDATE {table} SET record = '{{oops' WHERE record LIKE '%Parcel 1 %'")

    done = episodes("export", "backup.jsonl", "--db", "db")

    assert done.code == 1
    assert "conversation c1 in scope default is damaged" in done.err
    other = make(db=tmp_path / "other")
    assert other.import_from(tmp_path / "backup.jsonl").problems == []
    assert other.count() == episodes_kept


def test_a_damaged_lesson_is_reported_and_a_damaged_episode_can_be_forgotten(make, tmp_path, caplog):
    memory = make()
    fill(memory)
    (damaged,) = (lesson for lesson in memory.lessons.list() if lesson.do == "Resend it")
    with closing(sqlite3.connect(tmp_path / "db/catalog.sqlite")) as connection, connection:
        connection.execute("UPDATE episode_lessons SET record = '{oops' WHERE record LIKE '%handbook%'")
        connection.execute("UPDATE episode_records SET record = '{oops' WHERE conversation_id = 'refused'")

    assert memory.forget(conversation_id="refused", scope="other").episodes == 1
    memory.export_to(tmp_path / "backup.jsonl")

    assert f"{damaged.id} among the lessons of scope default is damaged" in caplog.text
    other = make(db=tmp_path / "other")
    assert other.import_from(tmp_path / "backup.jsonl").problems == []
    assert len(other.preferences.list("u1")) == 1
    assert [lesson.do for lesson in other.lessons.list()] == ["Test first"]


@pytest.mark.parametrize(
    ("messages", "user", "is_reported"),
    [(PASSWORD, "ann", True), (PARCEL[:2], "bob", True), (PARCEL[:2], "ann", False), (PARCEL, None, False)],
    ids=["another chat", "another user", "an earlier version", "before a sign-in"],
)
def test_an_import_reports_a_conversation_whose_id_is_taken(make, tmp_path, messages, user, is_reported):
    source, target = make(db=tmp_path / "source"), make()
    source.extract(messages, conversation_id="1", user=user)
    kept = target.extract(PARCEL, conversation_id="1", user="ann").episodes
    source.export_to(tmp_path / "export.jsonl")

    problems = target.import_from(tmp_path / "export.jsonl").problems

    assert ["unrelated conversation in scope default has the id 1" in one for one in problems] == (
        [True] if is_reported else []
    )
    assert target.list() == kept


def test_a_conversation_that_is_sent_again_mends_its_damaged_transcript(make, tmp_path):
    memory = make()
    memory.submit(PARCEL[:2], conversation_id="c1")
    with closing(sqlite3.connect(tmp_path / "db/catalog.sqlite")) as connection, connection:
        connection.execute("UPDATE episode_transcripts SET record = '{oops'")

    assert memory.extract(PARCEL, conversation_id="c1").status == "stored"
    assert len(memory.transcript("c1").messages) == len(PARCEL)


@pytest.mark.parametrize("name", ["new.jsonl", "new.jsonl.gz", "public.jsonl", "link.jsonl"])
def test_an_export_is_a_private_file(make, tmp_path, name):
    (tmp_path / "public.jsonl").touch(mode=0o644)
    (tmp_path / "link.jsonl").symlink_to("public.jsonl")
    make().export_to(tmp_path / name)
    assert (tmp_path / name).stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "link.jsonl").is_symlink()


def test_an_export_that_the_shell_redirects_is_private_too(make, tmp_path, monkeypatch):
    path = tmp_path / "backup.jsonl"
    with path.open("w") as output:
        path.chmod(0o644)
        monkeypatch.setattr(sys, "stdout", output)
        make().export_to("-")
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("target", ["notes.txt/export.jsonl", "missing/export.jsonl", "folder", "."])
def test_an_export_to_a_path_that_cannot_be_written_is_an_input_error(make, tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").touch()
    (tmp_path / "folder").mkdir()

    with pytest.raises(InputError, match="Cannot write"):
        make().export_to(target)
    assert list(tmp_path.glob(".*.partial")) == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("schema", "episode"),
        ("schema", {"name": "Episode"}),
        ("schema", None),
        ("sharing", "everything"),
        ("approved_only", "no"),
        ("daily_budget", {"dollars": "five"}),
    ],
)
def test_a_damaged_header_is_refused_and_leaves_the_db_usable(make, tmp_path, name, value):
    path = tmp_path / "export.jsonl"
    path.write_text(json.dumps({"type": "header", "format": 2, "settings": {name: value}}))
    memory = make()

    with pytest.raises(InputError, match=f"header is damaged at its setting {name}"):
        memory.import_from(path)
    assert memory.extract(PARCEL).status == "stored"


def test_other_files_are_refused(make, tmp_path):
    (tmp_path / "newer.jsonl").write_text(json.dumps({"type": "header", "format": 99, "settings": {}}))
    with pytest.raises(SetupError, match="format 99"):
        make().import_from(tmp_path / "newer.jsonl")
    with pytest.raises(InputError, match="episodes extract"):
        make().import_from(SUPPORT)


def test_an_import_neither_opens_up_nor_caps_a_db_that_is_in_use(make, tmp_path):
    source, target = make(db=tmp_path / "source"), make()
    source.sharing, source.daily_budget = "whole", 1
    source.export_to(tmp_path / "export.jsonl")
    target.extract(PARCEL, user="ann")
    target.import_from(tmp_path / "export.jsonl")
    assert (target.sharing, target.daily_budget) == ("depersonalised", None)


def test_a_mistyped_db_does_not_replace_a_backup(episodes, tmp_path):
    (tmp_path / "backup.jsonl").write_text("yesterday's")
    assert episodes("export", "backup.jsonl", "--db", "mistyped").code == 2
    assert (tmp_path / "backup.jsonl").read_text() == "yesterday's"
