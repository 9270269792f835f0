"""Which episode comes first, and when none does, with the real default model."""

import json

import pytest
from pydantic import BaseModel

from extractor.testing import ScriptedModel
from tests.recall.cases import DESK, REWORDED, UNRELATED, WordCounts, find, names, remember, remember_the_desk
from tests.samples import chat, tool_use, written


@pytest.fixture
def memory(make):
    """One backend is enough, since both share the ranking."""
    return make("verbatim")


def remember_late_parcels(memory, count):
    for n in range(count):
        remember(memory, f"late{n}", f"My parcel {5000 + n} was due on Monday and has not turned up.")


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_tiny_store_finds_a_case_in_other_words_and_no_unrelated_one(memory, size):
    for name in remember_the_desk(memory, list(DESK)[:size]):
        assert find(memory, REWORDED[name])[:1] == [name]
    assert [find(memory, asked) for asked in UNRELATED] == [[]] * len(UNRELATED)


def test_a_store_of_one_kind_tells_its_kind_from_others_and_puts_copies_last(memory):
    remember_late_parcels(memory, 20)
    assert len(find(memory, REWORDED["parcel"])) == 10
    assert [find(memory, asked) for asked in UNRELATED] == [[]] * len(UNRELATED)

    remember(memory, "courier", "The courier lost my package somewhere, it is a week late.")
    first, second, copy = memory.recall(DESK["parcel"][0], k=3, any_outcome=True).episodes
    assert second.conversation_id == "courier"
    assert first.score > second.score >= copy.score
    assert names(memory.recall(DESK["parcel"][0], k=3).episodes) == [first.conversation_id, "courier"]


def test_the_topic_follows_the_conversation(memory):
    remember_the_desk(memory)
    parcel = (DESK["parcel"][0], "What is the tracking number?", "7402")
    poem = ("Now write me a poem about the stormy sea", "Should it rhyme?", "A sonnet with sailors and gulls")

    assert find(memory, chat(*parcel, "Shall I chase it?", "yes please"))[0] == "parcel"
    assert (
        find(memory, chat(*parcel, "It comes today.", f"Thanks. Also, {REWORDED['printer']}"))[0] == "printer"
    )
    assert find(memory, chat(parcel[0], "It comes today.", *poem)) == []
    for no_request in ([], chat(""), chat("Hello!", "Hi! Is it about a parcel?"), chat("?! 🙂")):
        assert find(memory, no_request) == []


@pytest.mark.parametrize("words", [("E4012", "E4021"), ("ERR-310", "ERR-301"), ("Zephyr", "Borealis")])
def test_an_exact_word_decides_between_like_cases_however_old_they_are(memory, words):
    for word, days_ago in zip(words, (400, 0), strict=True):
        remember(memory, word, f"My dishwasher stops halfway and the display says {word}", days_ago=days_ago)
    for word in words:
        best = memory.recall(f"machine halted, screen reads {word}").episodes[0]
        assert best.conversation_id == word
        assert word.lower() in best.why.lower()


def test_a_tools_error_finds_the_episode_that_met_it(memory):
    remember_the_desk(memory)
    failed = tool_use("sync_ledger", "Error: QuotaExceeded: bucket is full")
    memory.extract([*chat("Close the books for this quarter."), *failed], conversation_id="quota")
    asked = [*chat("Tidy up the holiday photos"), *tool_use("upload", "Error: QuotaExceeded")]
    assert find(memory, asked) == find(memory, "sync_ledger") == ["quota"]


def test_an_episode_in_a_models_prose_is_found_by_the_users_words(make):
    remember_the_desk(make("verbatim"), list(DESK)[1:])
    memory = make(
        ScriptedModel(
            written(
                observation="The user reported that an expected shipment was overdue and asked where it was."
            )
        )
    )
    remember(memory, "prose", "where on earth is my stuff?? ordered ages ago")
    assert find(memory, REWORDED["parcel"]) == ["prose"]
    assert find(memory, "My name is [NAME_1], what is the capital of Peru?") == []


def test_a_takeaways_condition_counts_for_more_than_the_product(make):
    cases = {
        "lost": ("My laptop has not come.", "When a shipment is lost, file a claim with the carrier."),
        "gold": ("I am done with the monitor.", "When a Gold member returns electronics, waive the fee."),
    }
    memory = make(ScriptedModel(*(written(observation=said, takeaway=rule) for said, rule in cases.values())))
    for name, (said, _) in cases.items():
        remember(memory, name, said)
    assert find(memory, "I have Gold status, can my laptop go back?")[0] == "gold"


def test_a_schema_without_an_observation_is_indexed_by_its_first_text(make):
    class Ticket(BaseModel):
        score: int
        problem: str
        fixes: list[str]

    memory = make(schema=Ticket)
    added = memory.add_episode({"score": 3, "problem": DESK["printer"][0], "fixes": ["descale", "new drum"]})
    assert find(memory, REWORDED["printer"]) == find(memory, "drum") == [added.conversation_id]


def test_a_hit_says_which_message_and_which_words(memory):
    remember_the_desk(memory)
    [hit] = memory.recall(chat("Hello", "How can I help?", "The printer is jamming today")).episodes
    assert hit.why.startswith("Closest to message 3 (similarity 0.")
    assert hit.why.endswith("shares the words: jamming, printer.")


def test_system_messages_and_tool_data_do_not_count(memory):
    remember_the_desk(memory)
    asked = chat(REWORDED["parcel"])
    noise = [{"role": role, "content": DESK["printer"][0] * 50_000} for role in ("system", "tool")]
    assert find(memory, asked) == ["parcel"]
    assert memory.recall([*asked, *noise]).episodes == memory.recall(asked).episodes


def test_a_long_conversation_embeds_a_few_short_turns_once(make):
    memory = make("verbatim", embeddings=(model := WordCounts()))
    remember_the_desk(memory)
    asked = chat(*(f"note {n} " + "lorem ipsum " * 500 for n in range(2000)), DESK["printer"][0])
    model.embedded.clear()
    assert find(memory, asked) == find(memory, asked, outcome="success") == ["printer"]
    assert len(set(model.embedded)) == len(model.embedded) <= 4
    assert max(map(len, model.embedded)) <= 400


def test_words_are_found_in_text_without_spaces(make):
    memory = make("verbatim", embeddings=WordCounts())
    remember(memory, "parcel", "我的包裹还没有送到")
    remember(memory, "invoice", "请重新发送三月的发票")
    assert find(memory, "发票") == ["invoice"]


# Newer evidence


def test_the_newer_of_one_kind_leads_although_older_ones_fit_better(make):
    def remember_refund(name, item, days_ago, rule):
        prose = written(observation=f"The user wanted to get the price of a {item} back.", takeaway=rule)
        remember(make(ScriptedModel(prose)), name, f"Can I get a refund for my {item}?", days_ago=days_ago)

    for n, item in enumerate(["lamp", "rug"] * 2):
        remember_refund(f"old-{item}-{n}", item, 90 + n, "When a refund is wanted, pay it at once.")
    remember_refund("new", "vase", 2, "When a refund is wanted, book a collection first.")
    remember(memory := make("verbatim"), "rare", "The battery in my torch has swollen up.", days_ago=900)

    found = memory.recall("Can I get a refund for my lamp?", k=1, explain=True)
    (new,) = found.episodes
    assert new.conversation_id == "new"
    assert new.score < found.misses[0].score
    assert "ahead of an older case" in new.why
    assert names(memory.recall("My phone's battery is swollen.").episodes) == ["rare"]


def test_a_newer_case_of_another_kind_does_not_lead(memory):
    remember(memory, "refund", "I would like a refund for my lamp.", days_ago=300)
    remember(memory, "broken", "The lamp that I got flickers and buzzes.")
    assert find(memory, "I would like a refund for my lamp, please.")[0] == "refund"


def test_the_newest_near_copy_is_kept_unless_feedback_prefers_another(memory):
    copies = [remember(memory, f"c{n}", DESK["parcel"][0], days_ago=(3 - n) / 100) for n in (2, 3, 1)]
    assert names(memory.recall(REWORDED["parcel"], k=3).episodes) == ["c3"]
    memory.feedback(copies[1].id, False)
    assert names(memory.recall(REWORDED["parcel"], k=3).episodes) == ["c2"]
    memory.feedback(copies[2].id, True)
    assert names(memory.recall(REWORDED["parcel"], k=3).episodes) == ["c1"]


def test_how_a_conversation_ended_does_not_move_what_it_was_shown(memory):
    remember(memory, "first", "My parcel is late and has not arrived.")
    remember(memory, "second", "The courier lost my parcel, it is a week late.")
    before = find(memory, "my parcel is late")
    for n in range(6):
        memory.recall("my parcel is late", k=1, conversation_id=f"later{n}")
        remember(memory, f"later{n}", "Write me a poem about the sea", outcome="failure")
    assert find(memory, "my parcel is late") == before == ["first", "second"]


# Text that a harness adds


def with_header(said, n):
    about = {"channel": "web widget", "visitor": ["Ada", "Bo", "Cy"][n % 3], "message_id": 7100 + n}
    header = f"[Gateway context, not typed by the visitor]\n{json.dumps(about, indent=2)}\n"
    return f"{header}Answer in the visitor's language, keep to the house style and be brief.\n\n{said}"


@pytest.mark.parametrize("writer", ["verbatim", "a model"])
def test_a_header_on_every_conversation_does_not_decide_what_is_recalled(make, writer):
    prose = [written(observation=said) for said, _ in DESK.values()]
    memory = make("verbatim" if writer == "verbatim" else ScriptedModel(*prose))
    for n, (name, (said, reply)) in enumerate(DESK.items()):
        remember(memory, name, with_header(said, n), reply)
    assert [find(memory, with_header(asked, 8), 1) for asked in REWORDED.values()] == [[n] for n in REWORDED]
    assert [find(memory, with_header(asked, 9)) for asked in UNRELATED] == [[]] * len(UNRELATED)


def test_a_request_that_every_conversation_makes_is_no_header(memory):
    request = "The nightly build has failed, so find the cause and mend it on the branch"
    for branch in ("harbour", "meadow", "quartz"):
        remember(memory, branch, f"{request} {branch}")
    assert len(find(memory, f"{request} tundra")) == 3
