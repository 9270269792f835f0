"""Any sequence of operations keeps the catalog, the store and the index true to what was asked."""

import itertools
import json
import re
from dataclasses import dataclass, field
from datetime import timedelta
from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from sqlalchemy import select

from extractor import ConversationTracker, InputError, StorageError
from extractor.storage.index import STATES, VERDICTS, entries, key
from tests.recall.cases import WordCounts
from tests.samples import chat, on_disk, tool_use, wait_for

CHATS = st.sampled_from(["a", "b", "c"])
USERS = st.sampled_from(["ann", "bo"])
PICK = st.integers(0, 20)

_numbers = itertools.count()


def new_word():
    """A word that occurs nowhere else, so that it can be looked for."""
    return "zq" + "".join(chr(ord("a") + int(digit)) for digit in f"{next(_numbers):05}")


@dataclass
class Expected:
    """What the db should hold of one conversation or task."""

    user: str
    transcript: list | None = None
    words: list = field(default_factory=list)
    """The unique word of every exchange that was ever sent under this id."""
    outliving: set = field(default_factory=set)
    """Episodes whose turns were pruned, and which must stay."""


class Operations(RuleBasedStateMachine):
    """Each run has a scope and users of its own, so that all runs can share one db."""

    def __init__(self, memory, other_process, elsewhere, folder):
        super().__init__()
        self.memory = memory
        self.other_process = other_process
        self.elsewhere = elsewhere
        self.folder = folder
        self.scope = new_word()
        self.expected = {}
        self.forgotten = {}
        self.closed = set()
        self.expired = []
        self.decisions = {}
        self.backup = None

    def episodes(self, **where):
        return self.memory.list(scope=self.scope, **where)

    def exported(self, memory):
        path = self.folder / "export.jsonl"
        memory.export_to(path, scope=self.scope)
        return path.read_text()

    def send(self, how, name, user, history, **options):
        """Sends `history` and one new exchange, and returns the exchange if it was accepted."""
        word = new_word()
        exchange = chat(f"My parcel {word} is late.", f"I have sent another for {word}.")
        about = {"conversation_id": name, "scope": self.scope, "user": f"{self.scope}-{user}"}
        if name in self.expected and self.expected[name].user != user:
            with pytest.raises(InputError, match="another user"):
                how(history + exchange, **about, **options)
            return None
        if how(history + exchange, **about, **options).status == "skipped":
            assert self.closed & {name, (name, user)}
            return None
        self.expected.setdefault(name, Expected(user)).words.append(word)
        return exchange

    @rule(name=CHATS, user=USERS, is_now=st.booleans())
    def replace(self, name, user, is_now):
        if exchange := self.send(self.memory.extract if is_now else self.memory.submit, name, user, []):
            self.expected[name].transcript = exchange
            self.expected[name].outliving = set()

    @rule(name=CHATS, resent=st.sampled_from([0, 2, 4, 100]))
    def append(self, name, resent):
        known = self.expected.get(name, Expected("ann"))
        before = known.transcript or []
        history = before[-resent:] if resent else []
        if exchange := self.send(self.memory.submit, name, known.user, history, append=True):
            self.expected[name].transcript = before + exchange

    @rule(name=CHATS, resent=st.sampled_from([0, 100]), kind=st.sampled_from(["a number", "ids", "a result"]))
    def say_nearly_the_same_again(self, name, resent, kind):
        """It differs from the last such turn only in a masked value, in its ids, or in what a tool gave."""
        known = self.expected.get(name)
        if not (known and known.transcript):
            return
        for _ in range(2):
            word = new_word()
            turn = chat("Try again.", "I have tried.")
            if kind == "a number":
                turn[0]["content"] = f"+44 20 7946 {next(_numbers) % 10_000:04}"
            elif kind == "ids":
                turn = [message | {"id": new_word()} for message in turn]
            else:
                turn[1:1] = tool_use("retry", word, call_id=new_word())
            sender = self.other_process if len(known.transcript) % 4 else self.memory
            history = known.transcript[-resent:] if resent else []
            sender.submit(history + turn, conversation_id=name, scope=self.scope, append=True)
            known.transcript = known.transcript + turn
        self.append(name, 0)

    @rule(name=CHATS)
    def wait_out_an_outage(self, name):
        """The turn is written when the db is back, without another turn."""
        known = self.expected.get(name)
        if not (known and known.transcript):
            return
        known.words.append(word := new_word())
        known.transcript = known.transcript + chat(f"Is {word} there?", "Yes, it is.")
        whose = {"conversation_id": name, "scope": self.scope, "user": f"{self.scope}-{known.user}"}
        with ConversationTracker(self.memory, worker=False, timeout=60) as tracker:
            with mock.patch.object(
                self.memory.components.catalog, "write", side_effect=StorageError("Down.")
            ):
                tracker.after_turn(known.transcript, **whose)
            wait_for(lambda: word in self.memory.transcript(name, scope=self.scope).model_dump_json())

    @precondition(lambda self: self.expected)
    @rule()
    def expire(self):
        """Retention takes everything, and closes no id."""
        self.memory.prune(keep_episodes=timedelta())
        self.expired += [word for known in self.expected.values() for word in known.words]
        self.expected = {}
        self.decisions = {}

    @rule()
    def drain(self):
        self.memory.drain()
        for name, known in self.expected.items():
            episodes = self.episodes(conversation_id=name)
            # An episode that a person edited is kept as it is, so it may lack the latest request.
            if known.transcript and not any(episode.edited for episode in episodes):
                latest_request = known.transcript[-2]["content"]
                assert latest_request in str([episode.user_turns for episode in episodes])

    @rule()
    def reprocess(self):
        assert self.memory.reprocess(scope=self.scope, force=True).failed == 0

    @rule(user=USERS)
    def finish_a_task(self, user):
        name = f"task-{user}"
        if name not in self.forgotten:
            word = new_word()
            task = self.memory.task(
                "Mend the lamp", task_id=name, scope=self.scope, user=f"{self.scope}-{user}"
            )
            task.mistake(task.step(f"Tried {word}"), "Too soon", lesson=f"Check {word} first")
            task.finish("Mended")
            self.expected.setdefault(name, Expected(user)).words.append(word)

    @precondition(lambda self: self.expected)
    @rule(pick=PICK, change=st.sampled_from(["edit", "retire", "verdict"]))
    def decide(self, pick, change):
        if not (found := self.episodes()):
            return
        episode = found[pick % len(found)]
        decided = self.decisions.setdefault((episode.conversation_id, episode.id), {})
        if change == "edit":
            decided["action"] = f"A person wrote {new_word()}."
            self.memory.update(episode.id, {"action": decided["action"]})
        elif change == "retire":
            decided["state"] = self.memory.update(episode.id, state="retired").state
        else:
            decided["outcome"] = self.memory.update(episode.id, outcome="partial").outcome

    @precondition(lambda self: self.expected)
    @rule(pick=PICK)
    def supply_an_outcome(self, pick):
        name = sorted(self.expected)[pick % len(self.expected)]
        self.memory.set_outcome(name, "failure", scope=self.scope)

    @rule()
    def prune(self):
        waiting = {
            n for n in self.expected if self.memory.conversation(n, scope=self.scope).has_unread_transcript
        }
        self.memory.prune(keep_transcripts=timedelta())
        for name in self.expected.keys() - waiting:
            self.expected[name].transcript = None
            self.expected[name].outliving = {episode.id for episode in self.episodes(conversation_id=name)}

    @precondition(lambda self: self.expected)
    @rule(name=CHATS, user=st.none() | USERS)
    def forget(self, name, user):
        if user:
            self.memory.forget(user=f"{self.scope}-{user}")
        else:
            self.memory.forget(conversation_id=name, scope=self.scope)
        names = [n for n, known in self.expected.items() if known.user == user] if user else [name]
        for gone in names:
            self.closed.add((gone, user) if user else gone)
            self.forgotten.setdefault(gone, []).extend(self.expected.pop(gone, Expected("")).words)
        self.decisions = {place: what for place, what in self.decisions.items() if place[0] not in names}

    @rule()
    def export_or_import(self):
        """An old backup must bring back nothing that was forgotten, and undo nothing."""
        if self.backup is None:
            self.backup = self.exported(self.memory)
        else:
            path = self.folder / "backup.jsonl"
            path.write_text(self.backup)
            assert self.memory.import_from(path).problems == []

    @invariant()
    def the_store_agrees_with_the_catalog(self):
        episodes = self.episodes()
        published = {
            item.key: item.value for item in self.memory.store.search(("episodes", self.scope), limit=99)
        }
        assert published == {e.id: e.model_dump(mode="json") for e in episodes if e.state == "active"}
        lessons = {item.key for item in self.memory.store.search(("lessons", self.scope), limit=99)}
        assert lessons == {lesson.id for lesson in self.memory.lessons.list(scope=self.scope)}

    @invariant()
    def the_index_agrees_with_the_catalog(self):
        episodes = self.episodes()
        columns = select(entries.c.episode_id, entries.c.outcome, entries.c.state, entries.c.user)
        with self.memory.components.catalog.database.read() as connection:
            indexed = connection.execute(columns.where(entries.c.scope == key(self.scope))).all()
        lessons = {lesson.id for lesson in self.memory.lessons.list(scope=self.scope)}
        assert lessons <= {row.episode_id for row in indexed}
        assert sorted(tuple(row) for row in indexed if row.episode_id not in lessons) == sorted(
            (e.id, VERDICTS.index((e.outcome, e.purpose)), STATES.index(e.state), key(e.user))
            for e in episodes
        )

    @invariant()
    def nothing_accepted_is_missing(self):
        for name, known in self.expected.items():
            assert known.outliving <= {episode.id for episode in self.episodes(conversation_id=name)}
            if known.transcript:
                stored = self.memory.transcript(name, scope=self.scope).messages
                assert [re.sub(r"\[PHONE_\d+\]", "", message.content) for message in stored] == [
                    re.sub(r"\+44.*", "", turn.get("content") or "") for turn in known.transcript
                ]

    @invariant()
    def nothing_forgotten_is_present(self):
        if words := [word for some in self.forgotten.values() for word in some] + self.expired:
            everything = self.exported(self.memory)
            assert [word for word in words if word in everything or on_disk(self.folder / "db", word)] == []

    @invariant()
    def no_persons_change_is_undone(self):
        for (_, episode_id), decided in self.decisions.items():
            episode = self.memory.get(episode_id)
            now = {"action": episode.content["action"], "state": episode.state, "outcome": episode.outcome}
            assert {name: now[name] for name in decided} == decided

    def teardown(self):
        """What is left moves whole to another db."""

        def records(export):
            return sorted(
                line
                for line in export.splitlines()[1:]
                if json.loads(line)["type"] not in ("tombstone", "end")
            )

        here = self.exported(self.memory)
        assert self.elsewhere.import_from(self.folder / "export.jsonl").problems == []
        assert records(self.exported(self.elsewhere)) == records(here)


def test_any_sequence_of_operations_keeps_the_invariants(db, make, tmp_path, monkeypatch):
    monkeypatch.setattr("extractor.agents.recording.RETRY_SECONDS", 0.02)
    memory = make("verbatim", db=db, embeddings=WordCounts(64))
    other_process = make("verbatim", db=db, embeddings=WordCounts(64))
    elsewhere = make("verbatim", db=tmp_path / "elsewhere", embeddings=WordCounts(64))
    # Shrinking a failure takes many minutes, and a run is short enough to read as it is.
    quick = settings(
        max_examples=10,
        stateful_step_count=25,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    run_state_machine_as_test(lambda: Operations(memory, other_process, elsewhere, tmp_path), settings=quick)
