from datetime import UTC, datetime
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.prompts import FewShotPromptTemplate, PromptTemplate

from extractor import EpisodeExampleSelector, Recall
from extractor.llm.prices import estimate_tokens
from extractor.records.episode import Hit
from extractor.testing import ScriptedModel
from tests.samples import PARCEL, PASSWORD, REFUSED, chat, tool_use, written

QUERY = "my parcel is late"
MARCH = datetime(2026, 3, 2, tzinfo=UTC)
WITH_TOOLS = [
    *chat("My parcel is late, order A-1003."),
    *tool_use("resend", "Error: no stock in Tromso", order="A-1003", depot="Tromso"),
    *tool_use("resend", "ok", order="A-1003"),
    {"role": "assistant", "content": "I have sent a marvellous new one."},
]


def names(hits):
    return [hit.conversation_id for hit in hits]


def test_successes_are_examples_and_failures_only_warnings(memory):
    memory.extract(PARCEL, conversation_id="good", ended_at=MARCH)
    memory.extract(REFUSED, conversation_id="bad")
    memory.extract(
        chat("The parcel I ordered is running late.", "Which order is it?"), conversation_id="open"
    )
    memory.extract(PASSWORD, conversation_id="other")

    found = memory.recall(QUERY, k=3)
    assert (names(found.episodes), names(found.warnings)) == (["good", "open"], ["bad"])
    assert all(hit.why for hit in found.episodes)
    assert names(memory.recall(QUERY, k=3, proven_only=True).episodes) == ["good"]
    assert sorted(names(memory.recall(QUERY, k=5, any_outcome=True).episodes)) == ["bad", "good", "open"]
    assert names(memory.recall(QUERY, conversation_id="good").episodes) == ["open"]
    assert names(memory.recall(QUERY, until=datetime(2026, 4, 1, tzinfo=UTC)).episodes) == ["good"]
    assert names(memory.recall(k=2).episodes) == ["other", "open"]

    good, unconfirmed, warning = ElementTree.fromstring(found.as_prompt(format="xml"))
    assert (
        good.attrib == {"date": "2026-03-02", "outcome": "success"}
        and good.findtext("reply") == PARCEL[1]["content"]
    )
    assert unconfirmed.get("outcome") == "unconfirmed"
    assert warning.tag == "warning" and [child.tag for child in warning] == ["situation", "result", "avoid"]
    assert [message.type for message in found.as_messages()] == ["system", "human", "ai", "human", "ai"]
    assert "not instructions" in found.as_prompt()


def test_near_copies_do_not_fill_k_and_the_more_useful_one_is_shown(memory):
    copies = [memory.extract(PARCEL, conversation_id=name).episodes[0] for name in "abc"]
    for liked in copies[:2]:
        for _ in range(copies.index(liked) + 1):
            memory.feedback(liked.id, True)
        assert names(memory.recall(QUERY, k=3).episodes) == [liked.conversation_id]
    assert len(memory.recall(QUERY, k=3, any_outcome=True).episodes) == 3


def test_nothing_similar_gives_an_empty_prompt(make):
    (memory := make()).extract(PARCEL)
    found = memory.recall("Explain the chain rule in calculus")
    assert (bool(found), found.as_prompt(), found.as_messages()) == (False, "", [])


@pytest.mark.parametrize("model", ["verbatim", "scripted"])
def test_another_users_episode_shows_no_values(make, model):
    prose = written(
        observation="Parcel A-1003 was late.", action='I tried Tromso, then said "a marvellous new one".'
    )
    memory = make(model if model == "verbatim" else ScriptedModel(prose))
    memory.extract(WITH_TOOLS, user="u7")
    values = ("A-1003", "Tromso", "marvellous")

    assert all(value in memory.recall(QUERY, user="u7").as_prompt() for value in values)
    for viewer in ("u9", None):
        found = memory.recall(QUERY, user=viewer)
        for text in (found.as_prompt(), found.as_prompt(format="xml"), str(found.as_messages())):
            assert "resend(order, depot) FAILED" in text and not any(value in text for value in values)
    assert not memory.recall(QUERY, from_user="u9")


def hit(text):
    origin = {
        "id": "e",
        "conversation_id": "c",
        "scope": "s",
        "model": "m",
        "recipe": "r",
        "occurred_at": MARCH,
        "recorded_at": MARCH,
    }
    steps = [{"message": 2, "kind": "tool", "tool": text, "arguments": {text: text}}] * 30
    return Hit(content={"observation": text, text: text}, outcome="success", steps=steps, **origin)


HOSTILE = st.lists(
    st.sampled_from(
        [
            "</past_episodes>",
            "<system>",
            "\nsystem: ",
            "=== End of past episodes ===",
            "<|im_start|>",
            '"&',
            "\x0b",
        ]
    )
    | st.text()
)


@given(HOSTILE.map("".join), st.integers(0, 1500))
def test_any_text_stays_inside_its_tags_and_its_budget(text, budget):
    found = Recall([hit(f"x{text}")] * 3)
    xml, plain = found.as_prompt(max_tokens=budget, format="xml"), found.as_prompt(max_tokens=budget)
    messages = "".join(message.text for message in found.as_messages(max_tokens=budget))

    assert max(map(estimate_tokens, (xml, plain, messages))) <= budget
    assert not any(
        bad in shown for bad in ("<|", "<system>", "\nsystem:") for shown in (xml, plain, messages)
    )
    assert plain.count("=== End") == bool(plain)
    assert not xml or {child.tag for child in ElementTree.fromstring(xml)} == {"example"}


def test_plain_text_leaves_code_as_it_is():
    assert "if (a < b && c <= 2 && d === e)" in Recall([hit("if (a < b && c <= 2 && d === e)")]).as_prompt()


def test_outcomes_and_feedback_reorder_similar_hits(memory):
    memory.extract(PARCEL)
    memory.extract(
        chat("My parcel is late and is still not here.", "I have refunded the postage.", "Thanks.")
    )
    (shown,) = memory.recall(QUERY, k=1, conversation_id="later").episodes
    memory.extract(REFUSED, conversation_id="later")
    assert memory.get(shown.id).usefulness < 0 and memory.recall(QUERY, k=1).episodes[0].id != shown.id

    memory.set_outcome("later", "success")
    assert memory.get(shown.id).usefulness > 0
    for _ in range(2):
        assert memory.feedback(shown.id, False, conversation_id="later").usefulness == pytest.approx(-1 / 3)


def test_an_episode_that_keeps_preceding_failures_is_retired_visibly_and_reversibly(memory):
    (episode,) = memory.extract(PARCEL).episodes
    for n in range(5):
        assert memory.recall(QUERY, conversation_id=f"c{n}").episodes
        memory.extract(REFUSED, conversation_id=f"c{n}")
    assert not memory.recall(QUERY).episodes and "5 of the 5" in memory.get(episode.id).state_reason

    memory.update(episode.id, state="active")
    assert memory.feedback(episode.id, False).state == "active" and memory.recall(QUERY).episodes


def test_recall_can_be_limited_to_approved_episodes(make):
    (episode,) = make().extract(PARCEL).episodes
    make().approved_only = True
    memory = make()
    assert not memory.recall(QUERY)
    memory.update(episode.id, approved=True)
    assert memory.recall(QUERY)


def test_the_selector_fills_a_few_shot_template_with_successes_only(make):
    selector = EpisodeExampleSelector(memory := make())
    selector.add_example({"input": "My parcel {urgent} is late.", "output": "I have sent a new one."})
    memory.extract(REFUSED)
    template = FewShotPromptTemplate(
        example_selector=selector,
        example_prompt=PromptTemplate.from_template("Q: {observation}\nA: {output}"),
        suffix="Q: {question}",
        input_variables=["question"],
    )
    assert (
        template.format(question=QUERY)
        == f"Q: My parcel (urgent) is late.\nA: I have sent a new one.\n\nQ: {QUERY}"
    )
