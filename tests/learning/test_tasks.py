"""Tasks that are recorded step by step, and the episodes and lessons that they become."""

import pytest

from extractor import InputError, NotFoundError
from tests.provider import MODEL
from tests.samples import PARCEL, on_disk


@pytest.fixture
def memory(db, make):
    """A manager with no key, so that any model call would raise."""
    return make(MODEL, db=db)


def refactor(memory, **options):
    with memory.task("Refactor the auth module", task_id="auth-1", **options) as task:
        step = task.step("Run the tests", outcome="3 fail")
        lesson = task.mistake(step, "Changed a signature before its fixtures", lesson="Update fixtures first")
        task.finish("47 of 47 pass")
    return task, lesson


def test_a_finished_task_is_an_episode_with_a_lesson_and_links(memory):
    task, lesson = refactor(memory, scope="eng")
    found = memory.recall("Refactor the auth code", scope="eng")

    assert found.episodes[0].id == task.episode.id
    assert found.lessons == [lesson]
    for text in ("Run the tests -> 3 fail", "47 of 47", "Update fixtures first", "hypothesis"):
        assert text in found.as_prompt()
    assert [(link.source, link.kind, link.target) for link in task.episode.links] == [
        ("auth-1#1", "caused_by", "auth-1#plan"),
        (lesson.id, "corrects", "auth-1#1"),
        ("auth-1#result", "summarises", "auth-1#plan"),
    ]
    assert memory.store.get(("lessons", "eng"), lesson.id).value["content"]["do"] == "Update fixtures first"
    assert memory.lessons.list("auth", scope="eng") == [lesson]
    assert memory.lessons.list("gardening", scope="eng") == []

    later = memory.task("Refactor billing", scope="eng", derived_from=lesson).finish("Done")
    assert (later.links[0].kind, later.links[0].target) == ("derived_from", lesson.id)


def test_a_crash_leaves_the_steps_so_far_and_the_task_can_go_on(memory, db, make):
    memory.task("Migrate the db", task_id="t1").step("Take a backup")

    after = make(MODEL, db=db)
    log = after.transcript("t1")
    assert [entry.text for entry in log.entries] == ["Migrate the db", "Take a backup"]
    assert not log.is_finished
    assert after.count() == 0
    assert after.status().pending == 0

    with after.task("Migrate the db", task_id="t1") as task:
        assert task.step("Run it").id == "t1#2"
    assert task.episode.outcome == "unknown"
    assert len(task.episode.steps) == 2


def test_an_exception_ends_a_task_and_its_subtask_as_failures(memory):
    with pytest.raises(KeyError), memory.task("Ship the release", task_id="t1") as task:
        with task.subtask("Write the notes") as notes:
            notes.finish("Written")
        with task.subtask("Upload the build") as upload:
            raise KeyError("token")

    assert [part.episode.outcome for part in (task, notes, upload)] == ["failure", "success", "failure"]
    assert (upload.episode.links[0].kind, upload.episode.links[0].target) == ("part_of", "t1#2")
    assert "KeyError" in memory.recall("Ship the release").warnings[0].avoid
    with pytest.raises(InputError, match="has finished"):
        task.step("Too late")


def test_routine_steps_are_folded_and_long_tasks_get_checkpoints(memory):
    with memory.task("Tidy") as short:
        for name in "abc":
            short.step(f"Open {name}", routine=True)
        short.step("Delete the copies")
    assert [(step.text, step.repeats) for step in short.episode.steps] == [
        ("Open a and other routine steps", 3),
        ("Delete the copies", 1),
    ]

    with memory.task("Convert the files") as long:
        steps = [long.step(f"File {n}") for n in range(1, 42)]
        long.mistake(steps[4], "Wrong encoding")
    assert [step.text.split(":")[0] for step in long.episode.steps] == [
        "File 5",
        "Checkpoint",
        "Checkpoint",
        "File 41",
    ]
    assert len(memory.transcript(long.id).entries) == 46


def test_tasks_are_redacted_shared_and_forgotten_like_conversations(memory, tmp_path):
    _, lesson = refactor(memory, user="u1")
    running = memory.task("Mail kim@example.com the xylophone", user="u1")
    assert "[EMAIL_1]" in memory.transcript(running.id).entries[0].text
    assert "Update fixtures first" in memory.recall("Refactor the auth module", user="u2").as_prompt()
    memory.sharing = "none"
    assert not memory.recall("Refactor the auth module", user="u2").as_prompt()

    memory.forget(user="u1")
    assert memory.lessons.list(include_past=True) == []
    assert memory.store.search(("lessons",)) == []
    assert not on_disk(tmp_path, "xylophone")
    assert not on_disk(tmp_path, lesson.do)
    with pytest.raises(NotFoundError, match="forgotten"):
        running.step("Go on")


def test_another_user_gets_a_tasks_codes_and_limits_but_not_its_goals_details(make):
    memory = make(MODEL)
    advice = "Set Retry Window to 45 seconds on the Nimbus X200 after error E-417"
    with memory.task("Repair the router of Odile Marchetti", user="u1") as task:
        task.mistake(task.step("Restart it"), "Restarted Odile Marchetti's router twice", lesson=advice)
        task.finish("It works again")
    block = memory.recall("Repair the router", user="u2").as_prompt()
    assert advice in block
    assert "Marchetti" not in block + memory.playbook()
    assert f"- {advice}" in memory.playbook()
    memory.sharing = "strict"
    assert memory.recall("Repair the router", user="u2").lessons == []


def test_a_task_and_a_conversation_cannot_share_an_id(memory):
    memory.submit(PARCEL, conversation_id="c1")
    with pytest.raises(InputError, match="belongs to a conversation"):
        memory.task("Anything", task_id="c1")
    memory.task("Anything", task_id="t1")
    with pytest.raises(InputError, match="belongs to a recorded task"):
        memory.submit(PARCEL, conversation_id="t1")
