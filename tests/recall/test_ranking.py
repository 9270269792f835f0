"""Which episode comes first, and when none does, with the real default model."""

import pytest

from extractor.records import Message, Step, ToolCall
from tests.recall.cases import DESK, REWORDED, UNRELATED, WordCounts, chat, desk, episode


def late_parcels(count):
    return [
        episode(f"late{n}", f"My parcel {5000 + n} was due on Monday and has not turned up.")
        for n in range(count)
    ]


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_tiny_store_finds_a_case_in_other_words_and_no_unrelated_one(memory, size):
    memory.add(*desk()[:size])
    for name in list(DESK)[:size]:
        assert memory.find(REWORDED[name])[:1] == [name]
    for asked in UNRELATED:
        assert memory.find(asked) == [], asked


def test_a_store_of_one_kind_still_tells_its_kind_from_others(memory):
    memory.add(*late_parcels(40))
    assert len(memory.find(REWORDED["parcel"])) == 10
    assert [memory.find(asked) for asked in UNRELATED] == [[]] * len(UNRELATED)


def test_near_copies_come_after_distinct_matches(memory):
    memory.add(
        *late_parcels(40), episode("courier", "The courier lost my package somewhere, it is a week late.")
    )
    first, second, third = memory.search(DESK["parcel"][0], 3)
    assert (first.copy_of, second.copy_of, third.copy_of) == (None, None, first.episode_id)
    assert second.episode_id == "courier"
    assert first.score > second.score >= third.score


def test_a_short_answer_keeps_the_topic(memory):
    memory.add(*desk())
    asked = chat(REWORDED["parcel"], "What is the order number?", "7402", "Shall I chase it?", "yes please")
    assert memory.find(asked) == ["parcel"]


def test_a_new_request_changes_the_topic(memory):
    memory.add(*desk())
    before = (DESK["parcel"][0], "What is the tracking number?", "7402", "It arrives tomorrow.")
    assert memory.find(chat(*before, "Thanks. Also, " + REWORDED["printer"]))[0] == "printer"


def test_a_topic_left_behind_is_not_offered_for_an_unknown_one(memory):
    memory.add(*desk())
    after = (
        "Now write me a poem about the stormy sea",
        "Should it rhyme?",
        "A sonnet with sailors and gulls",
    )
    assert memory.find(chat(DESK["parcel"][0], "It arrives tomorrow.", *after)) == []


@pytest.mark.parametrize(
    ("first", "second"), [("E4012", "E4021"), ("ERR-310", "ERR-301"), ("Zephyr", "Borealis")]
)
def test_an_exact_word_decides_between_like_cases(memory, first, second):
    memory.add(
        *(
            episode(word, f"My dishwasher stops halfway and the display says {word}")
            for word in (first, second)
        )
    )
    for word in (first, second):
        [best, *_] = memory.search(f"machine halted, screen reads {word}")
        assert best.episode_id == word
        assert word.lower() in best.why.lower()


def test_a_tools_error_finds_the_episode_that_met_it(memory):
    step = Step(message=2, kind="tool", tool="sync_ledger", error="QuotaExceeded: bucket is full")
    memory.add(*desk(), episode("quota", "Close the books for this quarter.", steps=[step]))
    asked = [
        *chat("Tidy up the holiday photos"),
        Message(role="assistant", tool_calls=[ToolCall(name="upload")]),
        Message(role="tool", content="QuotaExceeded", is_error=True),
    ]
    assert memory.find(asked) == memory.find("sync_ledger") == ["quota"]


def test_an_episode_in_a_models_prose_is_found_by_the_users_words(memory):
    prose = {
        "observation": "[NAME_1] reported that an expected shipment was overdue and asked where it was.",
        "thoughts": "I should check with the carrier before promising anything.",
        "action": "Opened a trace with the carrier.",
        "result": "A replacement was sent.",
    }
    memory.add(*desk()[1:], episode("prose", "where on earth is my stuff?? ordered ages ago", content=prose))
    assert memory.find(REWORDED["parcel"]) == ["prose"]
    assert memory.find("My name is [NAME_1], what is the capital of Peru?") == []


def test_a_schema_without_an_observation_is_indexed_by_its_first_text(memory):
    content = {"score": 3, "problem": DESK["printer"][0], "fixes": ["descale", {"part": "drum"}]}
    memory.add(episode("custom", "", content=content), episode("blank", "", content={}, steps=[]))
    assert memory.find(REWORDED["printer"]) == memory.find("drum") == ["custom"]


def test_a_match_says_which_message_and_which_words(memory):
    memory.add(*desk())
    [match] = memory.search(chat("Hello", "How can I help?", "The printer is jamming again"))
    assert match.why.startswith("Closest to message 3 (similarity 0.")
    assert match.why.endswith("shares the words: jamming, printer.")


@pytest.mark.parametrize("asked", [[], chat(""), chat("Hello!", "Hi! Is it about a parcel?"), chat("?! 🙂")])
def test_a_conversation_without_a_request_finds_nothing(memory, asked):
    memory.add(*desk())
    assert memory.find(asked) == []


def test_system_messages_and_tool_data_do_not_count(memory):
    memory.add(*desk())
    asked = chat(REWORDED["parcel"])
    noise = [Message(role=role, content=DESK["printer"][0] * 50_000) for role in ("system", "tool")]
    assert memory.find(asked) == ["parcel"]
    assert memory.search([*asked, *noise]) == memory.search(asked)


def test_a_long_conversation_embeds_a_few_short_turns_once(open_memory, tmp_path):
    model = WordCounts()
    memory = open_memory(tmp_path / "db", model)
    memory.add(*desk())
    asked = chat(*(f"note {n} " + "lorem ipsum " * 500 for n in range(2000)), DESK["printer"][0])
    model.embedded.clear()
    assert memory.find(asked) == memory.find(asked, outcomes=("unknown",)) == ["printer"]
    assert len(model.embedded) <= 4
    assert len(set(model.embedded)) == len(model.embedded)
    assert max(map(len, model.embedded)) <= 400


def test_words_are_found_in_text_without_spaces(open_memory, tmp_path):
    memory = open_memory(tmp_path / "db", WordCounts())
    memory.add(episode("parcel", "我的包裹还没有送到"), episode("invoice", "请重新发送三月的发票"))
    assert memory.find("发票") == ["invoice"]
