from datetime import UTC, datetime
from xml.etree import ElementTree

import pytest
from langchain_core.prompts import FewShotPromptTemplate, PromptTemplate
from sqlalchemy import event

from extractor import EpisodeExampleSelector, InputError
from extractor.testing import ScriptedModel
from tests.recall.cases import WordCounts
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
    assert names(found.episodes) == ["good", "open"]
    assert names(found.warnings) == ["bad"]
    assert all(hit.why for hit in found.episodes)
    assert names(memory.recall(QUERY, k=3, proven_only=True).episodes) == ["good"]
    assert sorted(names(memory.recall(QUERY, k=5, any_outcome=True).episodes)) == ["bad", "good", "open"]
    assert names(memory.recall(QUERY, conversation_id="good").episodes) == ["open"]
    assert names(memory.recall(QUERY, until=datetime(2026, 4, 1, tzinfo=UTC)).episodes) == ["good"]
    assert names(memory.recall(k=2).episodes) == ["other", "open"]

    good, unconfirmed, warning = ElementTree.fromstring(found.as_prompt(format="xml"))
    assert good.attrib == {"date": "2026-03-02", "outcome": "success"}
    assert good.findtext("reply") == PARCEL[1]["content"]
    assert unconfirmed.get("outcome") == "unconfirmed"
    assert warning.tag == "warning"
    assert [child.tag for child in warning] == ["situation", "result", "avoid"]
    assert [message.type for message in found.as_messages()] == ["system", "human", "ai", "human", "ai"]
    assert "not instructions" in found.as_prompt()


def test_near_copies_do_not_fill_k_and_the_more_useful_one_is_shown(memory):
    copies = [memory.extract(PARCEL, conversation_id=name).episodes[0] for name in "abc"]
    for likes, liked in enumerate(copies[:2], 1):
        for _ in range(likes):
            memory.feedback(liked.id, True)
        assert names(memory.recall(QUERY, k=3).episodes) == [liked.conversation_id]
    assert len(memory.recall(QUERY, k=3, any_outcome=True).episodes) == 3


def test_nothing_similar_gives_an_empty_prompt(make):
    memory = make()
    memory.extract(PARCEL)
    found = memory.recall("Explain the chain rule in calculus")
    assert not found
    assert found.as_prompt() == ""
    assert found.as_messages() == []


@pytest.mark.parametrize("model", ["verbatim", "scripted"])
@pytest.mark.parametrize(
    ("sharing", "call"),
    [
        ("strict", "resend(order, depot) FAILED"),
        ("depersonalised", "FAILED: Error: no stock in [place]"),
    ],
)
def test_another_users_episode_shows_no_values(make, model, sharing, call):
    prose = written(observation="Parcel A-1003 was late.", action="I tried Tromso first.")
    memory = make(model if model == "verbatim" else ScriptedModel(prose))
    memory.sharing = sharing
    memory.extract(WITH_TOOLS, user="u7")
    values = ("A-1003", "Tromso")

    assert all(value in memory.recall(QUERY, user="u7").as_prompt() for value in values)
    for viewer in ("u9", None):
        found = memory.recall(QUERY, user=viewer)
        selected = EpisodeExampleSelector(memory, user=viewer).select_examples({"input": QUERY})
        for text in (
            found.as_prompt(),
            found.as_prompt(format="xml"),
            str(found.as_messages()),
            str(selected),
        ):
            assert call in text
            assert not any(value in text for value in values)
        assert found.episodes[0].user == "u7"
    assert "Tromso" not in str(memory.recall(QUERY, user="u9").as_dict())
    assert not memory.recall(QUERY, from_user="u9")


@pytest.mark.parametrize("sharing", ["strict", "none"])
def test_what_cannot_be_shown_takes_no_place(db, make, sharing):
    memory = make("verbatim", db=db, embeddings=WordCounts())
    memory.sharing = sharing
    memory.extract_many(
        {"messages": chat(f"{QUERY} at depot{n}", "Sent."), "user": f"u{n}", "outcome": "success"}
        for n in range(45)
    )
    own = chat(f"It is a nuisance that {QUERY} again this week", "I have sent another.")
    memory.extract(own, conversation_id="own", user="ann", outcome="success", ended_at=MARCH)

    assert names(memory.recall(QUERY, user="ann").episodes) == ["own"]
    assert names(memory.recall(user="ann").episodes) == ["own"]
    assert names(memory.recall(QUERY, from_user="u3").episodes) != []


def test_a_success_by_a_mistake_is_no_example_and_its_takeaway_can_be_searched(db, make):
    takeaway = "Check the customs declaration before resending."
    memory = make(ScriptedModel(written(conduct="mistaken", takeaway=takeaway)), db=db)
    memory.extract(PARCEL, conversation_id="lucky")

    found = memory.recall("customs declaration")

    assert found.episodes == []
    assert names(found.warnings) == ["lucky"]


def test_only_the_ends_of_a_long_history_are_read(make):
    memory = make()
    memory.extract(PARCEL, conversation_id="parcel")
    steps = [message for n in range(500) for message in tool_use("wait", "ok", f"c{n}")]
    steps[2]["tool_calls"] = object()  # Reading this message raises an error.
    with pytest.raises(InputError, match="message 3: tool_calls"):
        memory.recall(steps[:3])

    found = memory.recall([*chat("Hello.", "Yes?", QUERY), *steps])

    assert found.episodes[0].why.startswith("Closest to message 3 ")
    with pytest.raises(InputError, match="message 1001"):
        memory.recall([*steps, {"role": "nobody", "content": "x"}])


def test_lessons_cost_a_recall_no_statement_or_embedding_each(db, make):
    def cost_in_a_new_process():
        model = WordCounts()
        memory = make(db=db, embeddings=model)
        statements = []
        event.listen(
            memory.components.catalog.database.engine,
            "before_cursor_execute",
            lambda *_: statements.append(1),
        )
        assert [lesson.do for lesson in memory.recall(QUERY).lessons] == ["Trace it."]
        return len(statements), len(model.embedded)

    writer = make(db=db, embeddings=WordCounts())
    writer.lessons.add(QUERY, do="Trace it.", source="the handbook")
    writer.recall(QUERY)
    with_one = cost_in_a_new_process()
    assert 0 not in with_one
    for n in range(20):
        writer.lessons.add(f"topic{n} comes up", do="Ask.", source="the handbook")
    writer.recall(QUERY)

    assert cost_in_a_new_process() == with_one


def test_another_users_task_lesson_comes_with_the_task_and_without_its_details(make):
    memory = make()
    task = memory.task("Deploy the billing service", user="ann")
    task.mistake(task.step("Ran the deploy"), "Wrong order", lesson="Ask Ms Okafor and run the tests first")
    task.finish("Deployed")

    (lesson,) = memory.recall("Deploy the billing service", user="bo").lessons

    assert "run the tests first" in lesson.do
    assert "Okafor" not in lesson.do


def test_an_english_model_warns_once_of_another_language(make, caplog):
    memory = make()
    memory.extract(PARCEL)
    memory.recall(
        "kettle warranty refund invoice courier depot pallet barcode surcharge, café in Los Angeles"
    )
    assert not caplog.records

    memory.recall("Mein Paket ist nicht angekommen, bitte helfen Sie mir.")
    memory.recall("我的包裹还没有到")
    (warning,) = caplog.records
    assert "episodes reindex sentence-transformers/paraphrase-multilingual" in warning.message


def test_outcomes_and_feedback_reorder_similar_hits(memory):
    memory.extract(PARCEL)
    memory.extract(
        chat("My parcel is late and is still not here.", "I have refunded the postage.", "Thanks.")
    )
    (shown,) = memory.recall(QUERY, k=1, conversation_id="later").episodes
    memory.extract(REFUSED, conversation_id="later")
    assert memory.get(shown.id).usefulness < 0
    assert memory.recall(QUERY, k=1).episodes[0].id != shown.id

    memory.set_outcome("later", "success")
    assert memory.get(shown.id).usefulness > 0
    for _ in range(2):
        assert memory.feedback(shown.id, False, conversation_id="later").usefulness == pytest.approx(-1 / 3)


def test_an_episode_that_keeps_preceding_failures_is_retired_visibly_and_reversibly(memory):
    (episode,) = memory.extract(PARCEL).episodes
    for n in range(5):
        assert memory.recall(QUERY, conversation_id=f"c{n}").episodes
        memory.extract(REFUSED, conversation_id=f"c{n}")
    assert not memory.recall(QUERY).episodes
    assert "5 of the 5" in memory.get(episode.id).state_reason

    memory.update(episode.id, state="active")
    assert memory.feedback(episode.id, False).state == "active"
    assert memory.recall(QUERY).episodes


def test_recall_can_be_limited_to_approved_episodes(make):
    (episode,) = make().extract(PARCEL).episodes
    make().approved_only = True
    memory = make()
    assert not memory.recall(QUERY)
    memory.update(episode.id, approved=True)
    assert memory.recall(QUERY)


def test_the_selector_fills_a_few_shot_template_with_successes_only(make):
    memory = make()
    selector = EpisodeExampleSelector(memory)
    selector.add_example({"input": "My parcel {urgent} is late.", "output": "I have sent a new one."})
    memory.extract(REFUSED)
    template = FewShotPromptTemplate(
        example_selector=selector,
        example_prompt=PromptTemplate.from_template("Q: {observation}\nA: {output}"),
        suffix="Q: {question}",
        input_variables=["question"],
    )
    prompt = template.format(question=QUERY)
    assert prompt == f"Q: My parcel (urgent) is late.\nA: I have sent a new one.\n\nQ: {QUERY}"
