"""Next steps, fixes and cautions."""

import shutil
from dataclasses import replace

import pytest
from sqlalchemy import delete

from extractor import Message
from extractor.storage.index_rows import OUTDATED_SETTING
from extractor.storage.index_tables import entries, trails
from extractor.text.injected import without_injected
from extractor.text.tools import error_key
from tests.recall.cases import WordCounts
from tests.samples import ROOT, chat, tool_use

ASK_ORDER = "Which order number is on the receipt?"
ASK_PHOTO = "Could you send a photo of the damage?"
NO_PYTEST = "Error: /usr/bin/python3: No module named pytest"


@pytest.fixture
def memory(db, make):
    return make("verbatim", db=db)


@pytest.fixture
def folder_memory(make):
    """For behaviour that does not depend on the backend."""
    return make("verbatim")


def broken(thing, second_question=ASK_PHOTO):
    """A conversation of eight messages, in which a broken thing is refunded after two questions."""
    return [
        *chat(
            f"The {thing} I ordered arrived broken.",
            ASK_ORDER,
            "It is 48213.",
            second_question,
            "Here it is.",
        ),
        *tool_use("refund", "ok", order="48213"),
        {"role": "assistant", "content": "I have refunded it."},
    ]


def remember_refunds(memory, **about):
    for thing in ("lamp", "kettle", "vase"):
        memory.extract(broken(thing), conversation_id=thing, outcome="success", **about)


def shell_run(task, *commands):
    """An agent's run in a shell. Each command is a line that succeeds, or a pair of a line and its error."""
    messages = chat(task)
    for number, command in enumerate(commands):
        line, output = command if isinstance(command, tuple) else (command, "ok")
        messages += tool_use("bash", output, f"c{number}", command=line)
    return messages


MENDED = shell_run(
    "Fix the date parser.",
    ("python3 -m pytest tests/test_dates.py", NO_PYTEST),
    "ls bin",
    "bin/test tests/test_dates.py",
    "git commit -am parser",
)
STUCK = shell_run(
    "Speed up the image resizer.", ("/opt/env/bin/python -m pytest", "Error: No module named pytest")
)


def test_the_next_step_follows_the_conversation(memory):
    remember_refunds(memory)
    live = broken("mirror")

    offered = [memory.recall(live[:length]).next_steps[0] for length in (1, 3, 5, 7)]

    assert [step.text or step.tool for step in offered] == [
        ASK_ORDER,
        ASK_PHOTO,
        "refund",
        "I have refunded it.",
    ]
    assert [step.message for step in offered] == [2, 4, 6, 8]
    assert (offered[1].support, offered[1].out_of) == (3, 3)


def test_steps_that_say_the_same_are_counted_together_and_failures_do_not_vote(folder_memory):
    remember_refunds(folder_memory)
    folder_memory.extract(broken("clock", "Please could you send a photo of the damage?"), outcome="success")
    for thing in ("desk", "bowl", "radio", "chair", "plate"):
        folder_memory.extract(broken(thing, "Did you drop it yourself?"), outcome="failure")

    found = folder_memory.recall(broken("mirror")[:3])

    assert found.next_steps[0].support == 4
    assert "drop it" not in found.as_note()


def test_thin_evidence_gives_no_next_step(folder_memory):
    folder_memory.extract(broken("lamp"), outcome="success")
    assert folder_memory.recall(broken("mirror")[:3]).next_steps == []

    for thing in ("pen", "cup"):
        folder_memory.extract(chat(f"My {thing} is late.", "I have sent a replacement."), outcome="success")
    beyond_their_end = chat("My pen is late.", "I have sent a replacement.", "Splendid, goodbye.")
    assert folder_memory.recall(beyond_their_end[:1]).next_steps
    assert folder_memory.recall(beyond_their_end).next_steps == []


def test_the_note_is_apart_from_the_lasting_block_and_is_not_learnt_again(folder_memory):
    remember_refunds(folder_memory)
    found = folder_memory.recall(broken("mirror")[:5])

    assert "- call (3 of 3): refund(order)" in found.as_note()
    assert "Example" not in found.as_note()
    assert "Example" in found.as_prompt(with_note=False)
    assert "3 of 3" not in found.as_prompt(with_note=False)
    assert without_injected(Message(role="user", content=found.as_note())) is None


def test_an_example_begins_where_the_conversation_is(folder_memory):
    folder_memory.extract(broken("lamp"), outcome="success")
    block = folder_memory.recall(broken("mirror")[:5]).as_prompt()

    assert "refund(order=48213)" in block
    assert ASK_ORDER not in block


def test_a_fix_is_found_by_its_error_in_another_task_whatever_its_outcome(memory):
    memory.extract(MENDED, conversation_id="dates", outcome="failure")

    for query in (STUCK, STUCK[1:], "ModuleNotFoundError: No module named 'pytest'"):
        (fix,) = memory.recall(query).fixes
        assert [step.arguments["command"] for step in fix.steps] == ["bin/test tests/test_dates.py"]
        assert (fix.error, fix.worked, fix.conversation_id, fix.message) == (NO_PYTEST, True, "dates", 2)
    assert memory.recall("Error: No module named numpy").fixes == []
    assert memory.recall([*STUCK, *tool_use("bash", "ok", command="ls")]).fixes == []


def test_an_error_that_was_never_got_past_tells_what_was_tried(folder_memory):
    failing = ("python3 -m pytest", NO_PYTEST)
    folder_memory.extract(
        shell_run("Fix the parser.", failing, "pip install pytest", failing), outcome="success"
    )

    found = folder_memory.recall(STUCK)

    assert not found.fixes[0].worked
    assert "- tried_in_vain: bash: pip install pytest" in found.as_note()


@pytest.mark.parametrize(
    ("first", "second", "are_the_same"),
    [
        ("bash: line 1: pytest: command not found", "zsh: command not found: pytest", True),
        ("Error: flight AB12 is full on 2026-05-13", "Error: flight XY9 is full on 2027-01-02", True),
        ("cp: /a/b.txt: Permission denied", "Exit code 1 Output: cp: ../c: Permission denied", True),
        ("KeyError: 'port'", "KeyError: 'host'", False),
        ("Error E4012", "Error E4013", False),
    ],
)
def test_errors_are_compared_without_paths_and_numbers(first, second, are_the_same):
    assert error_key(first) != 0
    assert (error_key(first) == error_key(second)) == are_the_same


@pytest.mark.parametrize(
    "error", ["failed", "AssertionError", "2 failed, 7 passed", "SyntaxError: invalid syntax"]
)
def test_an_error_that_could_be_anything_has_no_key(error):
    assert error_key(error) == 0


def test_a_call_that_has_often_failed_brings_a_caution_and_is_no_next_step(folder_memory):
    for thing in ("lamp", "kettle"):
        messages = [
            *chat(f"Refund my broken {thing}."),
            *tool_use("refund", "Error: the order is locked", order="1"),
            *tool_use("unlock", "ok", order="1"),
        ]
        folder_memory.extract(messages, outcome="success")

    found = folder_memory.recall("Refund my broken vase.")

    assert "- call (2 of 2): refund(order) FAILED: Error: the order is locked" in found.as_note()
    assert "refund" not in [step.tool for step in found.next_steps]


def told(memory, **options):
    """Whether recall offers a next step for a refund, and whether it offers a fix for the missing pytest."""
    next_steps = memory.recall(broken("mirror")[:3], **options).next_steps
    fixes = memory.recall(STUCK, **options).fixes
    return bool(next_steps), bool(fixes)


def test_moments_obey_filters_approval_sharing_retirement_and_forgetting(memory):
    remember_refunds(memory, user="ann", metadata={"shop": "north"})
    memory.extract(MENDED, user="ann", metadata={"shop": "north"})
    both = (True, True)
    neither = (False, False)
    assert told(memory, user="bo", metadata={"shop": "north"}) == both
    assert told(memory, metadata={"shop": "south"}) == neither
    assert told(memory, from_user="bo") == neither
    assert told(memory, scope="other") == neither

    memory.approved_only = True
    assert told(memory) == neither
    memory.approved_only = False

    memory.sharing = "strict"
    assert not memory.recall(STUCK, user="bo").fixes
    memory.sharing = "none"
    assert told(memory, user="bo") == neither
    assert told(memory, user="ann") == both

    for state, expected in (("retired", neither), ("active", both)):
        for episode in memory.list():
            memory.update(episode.id, state=state)
        assert told(memory, user="ann") == expected

    memory.forget(user="ann")
    assert told(memory, user="ann") == neither
    with memory.components.catalog.database.read() as connection:
        assert connection.execute(trails.select()).all() == []


def test_steps_that_a_person_corrected_are_told_no_more(folder_memory):
    remember_refunds(folder_memory)
    folder_memory.extract(MENDED)
    assert told(folder_memory) == (True, True)

    for episode in folder_memory.list():
        folder_memory.update(episode.id, {"action": "Hand it to a person."})

    assert told(folder_memory) == (False, False)


def test_a_stranger_is_told_the_step_without_its_owners_details(folder_memory):
    for name in ("Okonkwo", "Lindqvist"):
        turns = chat(f"I am Mr {name} and my lamp is broken.", f"Sorry, Mr {name}. Which order number is it?")
        folder_memory.extract(turns, user=name, outcome="success")

    found = folder_memory.recall("My lamp is broken.", user="bo")
    assert "Which order number" in found.next_steps[0].text
    assert "Okonkwo" not in str(found.as_dict())
    assert "Lindqvist" not in str(found.as_dict())

    own = folder_memory.recall("I am Mr Okonkwo and my lamp is broken.", user="Okonkwo")
    assert "Okonkwo" in own.as_note()
    assert "Okonkwo" not in replace(own, user="bo").as_prompt()


def test_what_was_deleted_from_the_store_is_not_told(folder_memory):
    remember_refunds(folder_memory)
    folder_memory.extract(MENDED)
    assert told(folder_memory) == (True, True)

    for episode in folder_memory.list():
        folder_memory.store.delete(("episodes", "default"), episode.id)

    assert not folder_memory.recall(broken("mirror")[:3])
    assert not folder_memory.recall(STUCK)


def test_rows_of_the_first_release_are_brought_up_to_date_without_embedding(db, make):
    model = WordCounts()
    memory = make("verbatim", db=db, embeddings=model)
    memory.extract(MENDED)
    with memory.components.catalog.write() as transaction:
        transaction._connection.execute(delete(trails))
        transaction._connection.execute(entries.update().values(terms=b"", leading=0, term_list=None))
        transaction.settings.put(OUTDATED_SETTING, "")
    model.embedded.clear()

    assert memory.recall(STUCK[1:]).fixes[0].worked
    assert model.embedded == []


def test_a_db_of_the_first_release_gets_its_trails_at_the_first_recall(tmp_path, make):
    shutil.copytree(ROOT / "fixtures/dbs/0003", tmp_path / "db")
    memory = make("verbatim")
    memory.recall()

    with memory.components.catalog.database.read() as connection:
        filled = {row.episode_id for row in connection.execute(trails.select())}
    assert filled
    assert filled == {episode.id for episode in memory.list(scope=None) if episode.steps}


def test_the_command_reads_an_error_from_standard_input(folder_memory, episodes, tmp_path, monkeypatch):
    folder_memory.extract(MENDED)
    (tmp_path / "error.txt").write_text(f"{NO_PYTEST}\n")
    with (tmp_path / "error.txt").open() as piped:
        monkeypatch.setattr("sys.stdin", piped)
        assert "bin/test tests/test_dates.py" in episodes("recall", "-", "--db", tmp_path / "db").out
        assert "Standard input is empty" in episodes("recall", "-", "--db", tmp_path / "db").err
