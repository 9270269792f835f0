"""The tracker by itself, with plain dicts that have no ids."""

import threading

import pytest

from extractor import InputError
from extractor.agents import deployment, recording
from extractor.agents import guidance as guidance_module
from extractor.agents.guidance import Guidance
from extractor.records.conversation import conversation_key, part_id
from extractor.storage.arms import ArmRows
from tests.agents.support import LATE, said
from tests.samples import PARCEL, PASSWORD, chat, tool_use, wait_for

BOOKING = chat(
    "I would like to book a flight to Lisbon.",
    "Which day would you like to fly?",
    "On Friday.",
    "Your seat is booked.",
)
DISPUTE = chat(
    "My insurance claim was refused and I need the insurance to pay.",
    "I have opened a dispute with the underwriter.",
)


class Chat:
    """A user's side of one conversation."""

    def __init__(self, tracker, **whose):
        self.tracker = tracker
        self.whose = {"conversation_id": "t"} | whose
        self.history = []

    def ask(self, text, reply="Let me look."):
        self.history.append({"role": "user", "content": text})
        guidance = self.tracker.before_model(self.history, **self.whose)
        self.history.append({"role": "assistant", "content": reply})
        self.tracker.after_turn(self.history, **self.whose)
        return guidance


@pytest.fixture
def desk(make, request):
    memory = make("verbatim")
    for name, messages in {"parcel": PARCEL, "login": PASSWORD, "booking": BOOKING, "claim": DISPUTE}.items():
        memory.extract(
            messages, conversation_id=name, user=getattr(request, "param", None), outcome="success"
        )
    return memory


@pytest.mark.parametrize(
    ("question", "remark"),
    [
        ("Will you pay by card?", "Yes. I don't need insurance or any claim cover."),
        ("One moment.", "I don't need insurance or any claim cover"),
        ("Will you pay by card?", "Yes, my insurance claim was finally paid."),
    ],
)
@pytest.mark.parametrize("desk", [None, "another user"], indirect=True)
def test_a_side_remark_does_not_bring_another_task(desk, track, question, remark):
    assert desk.recall(chat(BOOKING[0]["content"], question, remark)).episodes[0].conversation_id == "claim"
    user = Chat(track(desk, k=1))
    first = user.ask(BOOKING[0]["content"], question)
    later = [user.ask(remark, "Shall I book the flight?"), user.ask("Yes please.")]

    assert "seat is booked" in first.system
    assert "underwriter" not in str(later)


@pytest.mark.parametrize("desk", [None, "another user"], indirect=True)
def test_a_new_request_brings_its_example_once(desk, track):
    user = Chat(track(desk))
    user.ask(BOOKING[0]["content"], "Your seat is booked. Anything else?")
    user.ask("My insurance claim was refused.", "Which claim?")
    guidance = user.ask("The insurance claim from March.")

    assert "underwriter" in guidance.notes[2]
    assert str(guidance).count("Example (") == 2


def test_after_a_greeting_the_first_block_still_goes_in_the_system_prompt_of_every_process(desk, track):
    user = Chat(track(desk))
    assert user.ask("Hello.") == Guidance()
    block = user.ask(LATE).system
    user.tracker = track(desk)
    guidance = user.ask("Also, I forgot my password and cannot log in.")

    assert "replacement" in block
    assert guidance.system == block
    assert "reset link" in guidance.notes[4]


def shown_in(memory, conversation_id):
    """The conversations whose episodes are recorded as shown in this one."""
    with memory.components.catalog.read() as transaction:
        uses = {episode.conversation_id: transaction.uses.latest(episode.id, 99) for episode in memory.list()}
    return {
        name for name, used in uses.items() if any(use.conversation_id == conversation_id for use in used)
    }


def arm_of(memory, conversation_id):
    with memory.components.catalog.read() as transaction:
        return transaction.rows(ArmRows).get(conversation_key("default", conversation_id))


def test_only_what_reached_the_prompt_is_recorded_as_shown(desk, track):
    user = Chat(track(desk, k=1))
    user.ask(BOOKING[0]["content"], "One moment.")
    user.ask("I don't need insurance or any claim cover")

    assert shown_in(desk, "t") == {"booking"}


def test_takeaways_join_the_first_block_are_recorded_and_leave_when_retired(make, track):
    memory = make()
    rules = {
        "abroad": "When a late parcel is abroad, ask customs for form CN23.",
        "locker": "When a late parcel is in a locker, send a new pickup code.",
        "frozen": "When a late parcel holds frozen food, refund it at once.",
    }
    episodes = [
        memory.add_episode(
            {"observation": f"A parcel is late: {name}.", "thoughts": name, "action": name, "result": name},
            takeaway=rule,
        )
        for name, rule in rules.items()
    ]
    user = Chat(track(memory, k=1))
    first, second = user.ask(LATE), user.ask("It is order twelve.")
    assert [first.system.count(rule) for rule in rules.values()] == [1, 1, 1]
    assert second == first
    assert shown_in(memory, "t") == {episode.conversation_id for episode in episodes}

    line = memory.recall(LATE, k=1).takeaways[0]
    memory.update(line.episode_id, state="retired")
    assert line.text not in str(user.ask("Is my parcel lost?"))


@pytest.mark.parametrize(("before", "after"), [("depersonalised", "none"), ("whole", "strict")])
def test_a_change_of_sharing_reaches_the_next_turn(make, track, before, after):
    memory = make("verbatim")
    memory.sharing = before
    memory.extract(PARCEL, user="ann", outcome="success")
    user = Chat(track(memory), user="bob")
    assert "replacement" in user.ask(LATE).system

    make("verbatim").sharing = after  # As an operator does, from another process.
    assert "replacement" not in str(user.ask("It is order twelve."))


@pytest.fixture
def refunds(make):
    memory = make("verbatim")
    for item in ("lamp", "kettle", "chair"):
        refunded = [*tool_use("issue_refund", "ok"), ("assistant", "It is refunded.")]
        memory.extract([*chat(f"Please refund my {item}."), *refunded], outcome="success")
    return memory


@pytest.mark.parametrize(
    ("tools", "is_suggested"),
    [
        (None, True),
        ([], False),
        (["create_return"], False),
        ([{"type": "function", "function": {"name": "issue_refund"}}], True),
        ([{"toolSpec": {"name": "issue_refund"}}], True),
        ([{"function_declarations": [{"name": "create_return"}, {"name": "issue_refund"}]}], True),
        ([{"type": "web_search"}], False),
    ],
)
def test_only_a_tool_that_is_offered_is_suggested(refunds, track, tools, is_suggested):
    guidance = track(refunds).before_model(chat("Please refund my desk."), conversation_id="t", tools=tools)

    assert ("issue_refund" in str(guidance.notes)) == is_suggested


def test_a_suggestion_leaves_with_its_tool_but_a_further_tool_changes_nothing(refunds, track):
    tracker = track(refunds)
    history = chat("Please refund my desk.", "Which desk?", "The oak one. Please refund it.")

    def notes(length, *tools):
        return tracker.before_model(history[:length], conversation_id="t", tools=tools).notes

    first = notes(1, "issue_refund")
    assert "issue_refund" in first[0]
    assert notes(3, "issue_refund", "create_return")[0] == first[0]
    assert "issue_refund" not in str(notes(3, "create_return"))


def test_metadata_stamps_conversations_and_keeps_recall_to_that_stamp(make, track):
    memory = make("verbatim")
    old, new = (track(memory, metadata={"policy": version}) for version in ("2026-03-01", "2026-09-01"))
    Chat(old, conversation_id="march").ask(LATE, "I have sent a replacement.")
    memory.drain()
    assert not Chat(new, conversation_id="september").ask(LATE, "I have refunded you.").system
    memory.drain()

    block = Chat(new).ask(LATE).system
    assert "refunded" in block
    assert "replacement" not in block


def test_a_share_of_users_is_held_out_in_every_conversation_and_still_learnt_from(memory, track):
    memory.extract(PARCEL)
    users = [f"u{number}" for number in range(8)]

    def held_out(day, holdout):
        tracker = track(memory, holdout=holdout)
        return {u for u in users if Chat(tracker, conversation_id=day + u, user=u).ask(LATE) == Guidance()}

    monday = held_out("monday", 0.4)
    assert 1 <= len(monday) <= 6
    assert monday <= held_out("tuesday", 0.6) < set(users)
    arms = {user: arm_of(memory, f"monday{user}") for user in users}
    assert {user for user, arm in arms.items() if arm.held_out} == monday
    assert all(arm.holdout == 0.4 and (arm.tokens > 20) != arm.held_out for arm in arms.values())
    assert memory.status().pending == 2 * len(users)


def test_a_visitor_who_signs_in_keeps_their_arm_and_gets_their_episodes_at_once(make, track, tmp_path):
    memory = make("verbatim")
    memory.extract(PARCEL)
    user = Chat(track(memory, holdout=1))
    user.ask(LATE)
    memory.drain()
    user.tracker, user.whose["user"] = track(memory), "ann"

    assert user.ask("I have signed in. Where is my late parcel?") == Guidance()
    assert [episode.user for episode in memory.list(conversation_id="t")] == ["ann"]
    memory.export_to(tmp_path / "all.jsonl")
    copy = make("verbatim", db=tmp_path / "copy")
    copy.import_from(tmp_path / "all.jsonl")
    assert arm_of(copy, "t").held_out
    memory.forget(user="ann")
    assert arm_of(memory, "t") is None


def test_turns_that_waited_out_an_outage_are_written_without_another_turn(make, track, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "RETRY_SECONDS", 0.02)
    obstacle = tmp_path / "db/catalog.sqlite"
    obstacle.mkdir(parents=True)
    memory = make()
    tracker = track(memory, after=0, worker=True)
    for name in ("one", "two"):
        Chat(tracker, conversation_id=name).ask(LATE, "Sorry.")
    obstacle.rmdir()

    wait_for(lambda: memory.count() == 2)
    assert said(memory, "one") == said(memory, "two") == [LATE, "Sorry."]


def test_a_turn_that_is_not_recorded_is_logged_with_the_reason(make, track, tmp_path, caplog):
    memory = make()
    memory.forget(conversation_id="t")
    Chat(track(memory)).ask(LATE)
    assert "forgotten" in caplog.text

    (tmp_path / "down/catalog.sqlite").mkdir(parents=True)
    with track(make(db=tmp_path / "down")) as tracker:
        Chat(tracker).ask(LATE)
    assert "the last turns of 1 conversations are not recorded" in caplog.text


def test_a_turn_that_cannot_be_redacted_is_logged_and_holds_up_no_other(make, track, caplog):
    def redact(text):
        if "printer" in text:
            raise RuntimeError(text)
        return text

    memory = make(redact=redact)
    tracker = track(memory)
    tracker.after_turn(chat("My printer is jammed.", "Sorry."), conversation_id="t")
    tracker.after_turn(chat(LATE, "Sorry."), conversation_id="t")

    assert "was not recorded" in caplog.text
    assert "printer" not in caplog.text
    assert said(memory) == [LATE, "Sorry."]


@pytest.mark.parametrize(
    "options", [{"k": 1.5}, {"holdout": 10}, {"holdout": float("nan")}, {"timeout": 0}, {"outcome": "good"}]
)
def test_a_wrong_option_is_refused_before_the_first_turn(make, track, options):
    with pytest.raises(InputError, match=next(iter(options))):
        track(make(), **options)


@pytest.mark.parametrize("change", ["forget", "retire", "edit", "approval"])
def test_a_persons_change_reaches_a_conversation_under_way(desk, track, change):
    user = Chat(track(desk))
    assert "Example (" in user.ask(LATE).system
    [episode] = desk.list(conversation_id="parcel")
    if change == "forget":
        desk.forget(conversation_id="parcel")
    elif change == "retire":
        desk.update(episode.id, state="retired")
    elif change == "edit":
        desk.update(episode.id, outcome="failure", avoid="Ask for the order first.")
    else:
        desk.approved_only = True

    assert "Example (" not in str(user.ask("It is order twelve."))


def test_a_tool_error_brings_its_fix_after_the_result(make, track):
    memory = make("verbatim")
    failed = tool_use("shell", "Error: No module named pytest", "a", command="python -m pytest")
    fixed = tool_use("shell", "5 passed", "b", command="tox -e py")
    memory.extract([*chat("Mend the link checker."), *failed, *fixed, ("assistant", "It is mended.")])
    tracker = track(memory)
    history = chat("Add a dark theme.")
    before = tracker.before_model(history, conversation_id="t")
    guidance = tracker.before_model([*history, *failed], conversation_id="t")

    assert guidance.system == before.system
    assert "tox -e py" in guidance.with_notes([*history, *failed])[-1]["content"]
    assert failed[-1]["content"] == "Error: No module named pytest"
    assert tracker.before_model([*history, *failed], conversation_id="t") == guidance


def test_a_caution_is_given_once_and_a_next_step_when_it_changes(make, track):
    memory = make("verbatim")
    asked = chat("Please book the flight to Lisbon.")
    looked = tool_use("find_flight", "TP12", "a", to="Lisbon")
    priced = tool_use("get_fare", "100", "e", flight="TP12")
    refused = tool_use("book", "Error: the payment does not add up", "b", paid=90)
    booked = [*tool_use("book", "Booked.", "c", paid=100), ("assistant", "Your seat is booked.")]
    for number in range(5):
        memory.extract(
            [*asked, *looked, *priced, *refused, *booked], conversation_id=f"c{number}", outcome="success"
        )
    tracker = track(memory)
    for history in (
        asked,
        [*asked, *looked],
        [*asked, *looked, *tool_use("find_flight", "TP14", "d", to="Lisbon")],
    ):
        notes = tracker.before_model(history, conversation_id="t").notes

    assert "find_flight(to)" in notes[0]
    assert "get_fare(flight)" in notes[2]
    assert str(notes).count("Caution") == 1
    assert 4 not in notes


def test_notes_do_not_pile_up_and_leave_with_their_messages(make, track, monkeypatch):
    monkeypatch.setattr(guidance_module, "MAX_NOTES", 3)
    memory = make()
    tracker = track(memory)
    user = Chat(tracker, user="ann")
    counts = []
    for number in range(6):
        memory.preferences.add(
            "ann", subject=f"topic{chr(97 + number) * 3}", context="always", value="Be brief."
        )
        counts.append(len(user.ask(f"Question {number}.").notes))
    assert counts == [0, 1, 2, 3, 1, 2]

    user.history = user.history[-2:]
    assert list(user.ask("And now?").notes) == [2]


def test_a_turn_reads_and_redacts_only_the_end_of_a_long_thread(make, track):
    class Counted(dict):
        def __getitem__(self, key):
            read.add(id(self))
            return super().__getitem__(key)

        def get(self, key, default=None):
            read.add(id(self))
            return super().get(key, default)

    read = set()
    redacted = []
    memory = make(redact=lambda text: redacted.append(text) or text)
    user = Chat(track(memory), user="ann")
    user.history = [Counted(message) for message in chat(*(f"Message {n}." for n in range(600)))]
    user.ask("One more.")
    read.clear()
    redacted.clear()
    user.ask("And the last.")

    assert 0 < len(read) < 120
    assert 0 < len(redacted) < 120
    assert said(memory) == [message["content"] for message in user.history]


def test_users_of_one_history_without_ids_stay_apart(make, track):
    memory = make()
    user = Chat(track(memory))
    for number, name in enumerate(["ann", "bob", "ann", "bob"]):
        user.whose["user"] = name
        user.ask(f"{name} says {number}", f"reply {number}")

    assert said(memory) == ["ann says 0", "reply 0", "ann says 2", "reply 2"]
    assert said(memory, part_id("t", "bob")) == ["bob says 1", "reply 1", "bob says 3", "reply 3"]


def test_a_stall_delays_a_turn_once_and_keeps_the_block(desk, track, monkeypatch, caplog):
    tracker = track(desk)
    user = Chat(tracker)
    block = user.ask(LATE).system
    released = threading.Event()
    monkeypatch.setattr(desk, "recall", lambda *a, **k: released.wait(60))
    monkeypatch.setattr(tracker, "_timeout", 0.05)
    history = [*user.history, *chat("It is order twelve.")]
    calls = [history, [*history, *tool_use("find", "lost")]]
    blocks = [tracker.before_model(messages, conversation_id="t").system for messages in calls]
    released.set()

    assert blocks == [block, block]
    assert caplog.text.count("goes on without memory") == 1


def test_a_wrong_call_raises_but_an_unreadable_message_is_only_logged(make, track, caplog):
    tracker = track(make())
    with pytest.raises(InputError, match="list of messages"):
        tracker.before_model("Hello", conversation_id="t")
    with pytest.raises(InputError, match="conversation_id is needed"):
        tracker.before_model(PARCEL, conversation_id=None)
    with pytest.raises(TypeError, match="user_id"):
        tracker.after_turn(PARCEL, conversation_id="t", user_id="ann")

    assert tracker.before_model([{"role": "oracle", "content": LATE}], conversation_id="t") == Guidance()
    assert "unknown role" in caplog.text
    assert LATE not in caplog.text


@pytest.mark.parametrize(
    ("message", "noted"),
    [
        (("user", "Hi"), ("user", "Hi\n\nN")),
        (
            {"type": "function_call_output", "output": "x"},
            {"type": "function_call_output", "output": "x\n\nN"},
        ),
        ({"content": [{"type": "image"}]}, {"content": [{"type": "image"}, {"type": "text", "text": "N"}]}),
        (
            {"content": [{"type": "input_image"}]},
            {"content": [{"type": "input_image"}, {"type": "input_text", "text": "N"}]},
        ),
    ],
)
def test_a_note_takes_the_shape_of_its_message(message, noted):
    assert Guidance(notes={0: "N"}).with_notes([message]) == [noted]


@pytest.mark.parametrize(
    ("location", "variables", "is_served", "warns"),
    [
        ("/srv/app/a", ["K_SERVICE"], False, True),
        ("/srv/app/b", [], True, True),
        ("/srv/app/c", [], False, False),
        ("/srv/app/d", ["K_SERVICE", "EPISODES_DB_IS_DURABLE"], True, False),
        ("/volume/e", ["KUBERNETES_SERVICE_HOST"], True, False),
        ("postgresql://db/episodes", ["K_SERVICE"], True, False),
    ],
)
def test_a_db_that_a_deployment_would_lose_is_warned_of_once(
    monkeypatch, caplog, location, variables, is_served, warns
):
    monkeypatch.setattr(deployment, "_CONTAINER_FILES", ())
    monkeypatch.setattr(deployment.os.path, "ismount", lambda path: str(path) == "/volume")
    for name in deployment._PLATFORM_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name in variables:
        monkeypatch.setenv(name, "1")
    for _ in range(2):
        if checking := deployment.warn_if_ephemeral(location, is_served=is_served):
            checking.result()

    assert caplog.text.count("Pass a postgresql:// URL") == warns
