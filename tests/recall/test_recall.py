"""What a recall returns: examples, warnings, takeaways and lessons, for whom, and why not the others."""

from datetime import UTC, datetime

import pytest
from langchain_core.prompts import FewShotPromptTemplate, PromptTemplate
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sqlalchemy import event

from extractor import EpisodeExampleSelector, InputError, telemetry
from extractor.testing import ScriptedModel
from tests.recall.cases import DESK, WordCounts, names, remember
from tests.samples import PARCEL, PASSWORD, REFUSED, chat, tool_use, written

QUERY = "my parcel is late"
MARCH = datetime(2026, 3, 2, tzinfo=UTC)
WITH_TOOLS = [
    *chat("My parcel is late, order A-1003, to Tromso."),
    *tool_use("resend", "ok", order="A-1003", depot="Tromso"),
    {"role": "assistant", "content": "I have sent a marvellous new one."},
]
PLACES = (
    "customs depot harbour airport locker neighbour sorting van border hub kiosk porch ferry lift".split()
)


def test_successes_are_examples_and_failures_only_warnings(memory):
    memory.extract(PARCEL, conversation_id="good", ended_at=MARCH)
    memory.extract(REFUSED, conversation_id="bad")
    memory.extract(chat("The courier is running late with my parcel.", "Which one?"), conversation_id="open")
    memory.extract(PASSWORD, conversation_id="other")

    found = memory.recall(QUERY, k=3)
    assert sorted(names(found.episodes)) == ["good", "open"]
    assert names(found.warnings) == ["bad"]
    assert names(memory.recall(QUERY, k=3, proven_only=True).episodes) == ["good"]
    assert sorted(names(memory.recall(QUERY, k=5, any_outcome=True).episodes)) == ["bad", "good", "open"]
    assert names(memory.recall(QUERY, conversation_id="good").episodes) == ["open"]
    assert names(memory.recall(k=2).episodes) == ["other", "open"]
    assert names(memory.recall(k=2).warnings) == ["bad"]
    assert names(memory.recall(k=2, proven_only=True).episodes) == ["other", "good"]
    assert not memory.recall("Explain the chain rule in calculus")


def test_an_unconfirmed_example_goes_behind_a_success(make):
    memory = make()
    memory.extract(chat("My parcel is late.", "Which order is it?"), conversation_id="open")
    memory.extract(
        chat("The parcel I ordered is late and not here.", *["Resent.", "Thanks!"]), conversation_id="good"
    )
    assert names(memory.recall(QUERY).episodes) == ["good", "open"]


def test_a_success_by_a_mistake_is_no_example_and_its_takeaway_can_be_searched(make):
    takeaway = "Check the customs declaration before resending."
    memory = make(ScriptedModel(written(conduct="mistaken", takeaway=takeaway)))
    memory.extract(PARCEL, conversation_id="lucky")
    found = memory.recall("customs declaration")
    assert (found.episodes, names(found.warnings)) == ([], ["lucky"])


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


def test_recall_can_be_limited_to_approved_episodes_and_verified_lessons(make):
    (episode,) = make().extract(PARCEL).episodes
    fact = make().lessons.add("A parcel is late", do="Trace it.", source="the handbook")
    make().approved_only = True
    memory = make()
    assert not memory.recall(QUERY)
    memory.update(episode.id, approved=True)
    verified = memory.lessons.verify(fact.id)
    found = memory.recall(QUERY)
    assert (len(found.episodes), found.lessons) == (1, [verified])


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


# Takeaways


def remember_delays(make, places, takeaway="Ring {0}desk and quote {0}code.", **options):
    """A case for each place. Every third one failed, and they belong to different users."""
    outcomes = {place: "success" if n % 3 else "failure" for n, place in enumerate(places)}
    prose = [
        written(observation=f"{QUERY} at {place}", takeaway=takeaway.format(place), outcome=outcome)
        for place, outcome in outcomes.items()
    ]
    memory = make(ScriptedModel(*prose), embeddings=WordCounts(), **options)
    for n, (place, outcome) in enumerate(outcomes.items()):
        remember(memory, place, f"{QUERY} at {place}", outcome=outcome, user=f"u{n}", days_ago=n / 100)
    return memory


def test_further_cases_give_their_takeaways_whatever_their_outcome(db, make):
    memory = remember_delays(make, PLACES, db=db)
    found = memory.recall(QUERY, user="stranger")
    cases = names([*found.episodes, *found.warnings, *found.takeaways])
    assert (len(found.episodes), len(found.warnings), len(set(cases)), len(cases)) == (2, 1, 12, 12)
    assert {takeaway.purpose for takeaway in found.takeaways} > {"example"}
    assert all(f"{one.conversation_id}desk" in one.text for one in found.takeaways)
    assert len(memory.recall(QUERY, k=0).takeaways) == 12
    assert not memory.recall("Write me a poem about the sea")


@pytest.mark.parametrize(
    "takeaway", ["Open a trace.", "Open a trace with the carrier before any refund ({0})."]
)
def test_a_takeaway_is_told_once(make, takeaway):
    assert remember_delays(make, PLACES[:6], takeaway).recall(QUERY).takeaways == []


def test_a_case_that_fits_far_worse_than_the_first_gives_only_its_takeaway(make):
    cases = {
        "near": (QUERY, "When a parcel is late, open a trace."),
        "far": ("Customs wants a fee for a late parcel of wine from abroad.", "Send the duty form."),
    }
    memory = make(ScriptedModel(*(written(observation=said, takeaway=rule) for said, rule in cases.values())))
    for name, (said, _) in cases.items():
        remember(memory, name, said)
    found = memory.recall(QUERY)
    assert (names(found.episodes), names(found.takeaways)) == (["near"], ["far"])


def test_a_takeaway_names_no_tool_that_the_agent_lacks(make):
    memory = make(ScriptedModel(written(takeaway="When a parcel is late, call open_trace.")))
    memory.extract([*chat(QUERY), *tool_use("open_trace", "ok"), *chat("Thanks!")], user="ann")
    texts = [memory.recall(QUERY, k=0, tools=tools).takeaways[0].text for tools in (None, ["refund"])]
    assert ["open_trace" in text for text in texts] == [True, False]


# Other users


@pytest.mark.parametrize("model", ["verbatim", "scripted"])
def test_another_users_episode_is_returned_only_as_its_copy(make, model):
    prose = written(action="I resent A-1003 from Tromso.", personal=["A-1003", "Tromso"])
    memory = make(model if model == "verbatim" else ScriptedModel(prose))
    (episode,) = memory.extract(WITH_TOOLS, user="u7", outcome="success").episodes

    def has_details(found):
        assert [hit.id for hit in found.episodes] == [episode.id]
        return [value in repr(found) + str(found.as_dict()) for value in ("A-1003", "Tromso", "u7")]

    assert all(has_details(memory.recall(QUERY, user="u7")))
    for options in ({"user": "u9"}, {}, {"any_outcome": True}, {"from_user": "u7"}):
        assert not any(has_details(memory.recall(QUERY, **options)))
        assert not any(has_details(memory.recall(**options)))
    memory.sharing = "whole"
    assert all(has_details(found := memory.recall(QUERY, user="u9")))
    assert "Tromso" in found.as_prompt()


@pytest.mark.parametrize("sharing", ["strict", "none"])
def test_what_cannot_be_shown_takes_no_place(db, make, sharing):
    memory = make("verbatim", db=db, embeddings=WordCounts())
    memory.sharing = sharing
    memory.extract_many(
        {"messages": chat(f"{QUERY} at depot{n}", "Sent."), "user": f"u{n}", "outcome": "success"}
        for n in range(25)
    )
    remember(memory, "own", f"It is a nuisance that {QUERY} again this week", user="ann")
    assert (
        names(memory.recall(QUERY, user="ann").episodes)
        == names(memory.recall(user="ann").episodes)
        == ["own"]
    )


# Lessons


def test_a_fact_is_found_by_ordinary_wordings_and_a_pinned_one_by_any(memory):
    add = memory.lessons.add
    fact = add("A customer wants to send something back", do="Mail them a label.", source="the policy")
    pinned = add("In December", do="Warn that the post is slow.", source="the policy", pinned=True)
    add("A customer asks for a VAT invoice", do="Point to the portal.", source="the policy")

    for asked in ("I'd like to send these boots back", "Can I return the toaster from order 5512?"):
        assert memory.recall(asked).lessons == [pinned, fact]
    for asked in ("What is the capital of Peru?", "Hello", None):
        assert memory.recall(asked).lessons == [pinned]
    assert not memory.recall("Hello", scope="other")


def test_a_lesson_never_stands_beside_its_successor(memory):
    old = memory.lessons.add("A parcel is late", do="Give a voucher.", source="the old policy")
    assert memory.recall(QUERY).lessons == [old]
    new = memory.lessons.add("A parcel is late", do="Open a trace.", source="the policy", replaces=old)
    assert memory.recall(QUERY).lessons == [new]
    memory.lessons.unverify(new.id)
    assert [lesson.id for lesson in memory.recall(QUERY).lessons] == [old.id]


def test_lessons_cost_a_recall_no_statement_or_embedding_each(db, make):
    def cost_in_a_new_process():
        memory = make(db=db, embeddings=(model := WordCounts()))
        statements = []
        engine = memory.components.catalog.database.engine
        event.listen(engine, "before_cursor_execute", lambda *_: statements.append(1))
        assert [lesson.do for lesson in memory.recall(QUERY).lessons] == ["Trace it."]
        return len(statements), len(model.embedded)

    writer = make(db=db, embeddings=WordCounts())
    fact = writer.lessons.add(QUERY, do="Trace it.", source="the handbook")
    writer.recall(QUERY)
    with_one = cost_in_a_new_process()
    assert 0 not in with_one
    for n in range(20):
        writer.lessons.add(f"topic{n} comes up", do="Ask.", source="the handbook")
    writer.recall(QUERY)
    writer.lessons.verify(fact.id)
    assert cost_in_a_new_process() == with_one


def test_another_users_task_lesson_comes_only_with_the_task(make):
    memory = make()
    task = memory.task("Deploy the billing service", user="ann")
    task.mistake(task.step("Ran the deploy"), "Wrong order", lesson="Run the tests first")
    assert not memory.recall("Deploy the billing service", user="bo")
    task.finish("Deployed")
    (lesson,) = memory.recall("Deploy the billing service", user="bo").lessons
    assert (lesson.do or lesson.avoid, lesson.user) == ("Run the tests first", None)


# Why not the others


def test_an_explanation_gives_the_reason_for_each_near_miss(memory):
    said = DESK["parcel"][0]
    expected = {
        "shown": remember(memory, "shown", said, tags=["web"]),
        "duplicate": remember(memory, "copy", said, days_ago=0.1, tags=["web"]),
        "budget": remember(memory, "second", "The courier lost my parcel, it is a week late.", tags=["web"]),
        "cut_off": remember(memory, "far", DESK["allergy"][0], tags=["web"]),
        "filter": remember(memory, "untagged", said),
        "sharing": remember(memory, "foreign", said, user="bo", tags=["web"]),
    }
    retired = remember(memory, "retired", said, tags=["web"])
    memory.update(retired.id, state="retired")
    memory.sharing = "none"

    found = memory.recall(said, k=1, user="ann", tags=["web"], explain=True)

    assert [hit.id for hit in found.episodes] == [expected.pop("shown").id]
    misses = {miss.episode_id: miss for miss in found.misses}
    assert misses.pop(retired.id).detail == "It is retired."
    assert {miss.reason: name for name, miss in misses.items()} == {r: e.id for r, e in expected.items()}
    assert "tags" in misses[expected["filter"].id].detail
    assert found.episodes[0].id in misses[expected["duplicate"].id].detail
    assert [miss.score for miss in found.misses] == sorted((m.score for m in found.misses), reverse=True)
    assert memory.recall(said, k=1, user="ann", tags=["web"]).misses == []


def test_an_explanation_names_what_the_tokens_leave_out(make):
    long = "For {0} " + " ".join(f"{{0}}{letter}" for letter in "abcdefghijklmnopqrstuvwxyz" * 2)[:330]
    found = remember_delays(make, PLACES[:12], long.rpartition(" ")[0]).recall(QUERY, explain=True)
    dropped = {takeaway.episode_id for takeaway in found.left_out()}
    assert {miss.episode_id for miss in found.misses if "tokens" in miss.detail} == dropped != set()


def test_the_command_explains(episodes, make, tmp_path):
    copies = [remember(make(db=tmp_path / ".episodes"), f"c{n}", QUERY, days_ago=n) for n in range(2)]
    assert f"{copies[1].id}\t" in episodes("recall", QUERY, "--explain").out.partition("Left out:")[2]
    assert "--explain" in episodes("recall", "A poem about the sea").err
    misses = episodes("recall", "A poem about the sea", "--explain", "--json").json["misses"]
    assert [miss["reason"] for miss in misses] == ["cut_off"] * 2


def test_a_recall_is_a_span_with_ids_scores_and_tokens_and_no_text(make, monkeypatch):
    memory = make()
    (episode,) = memory.extract(PARCEL).episodes
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(telemetry, "_tracer", provider.get_tracer("test"))

    found = memory.recall(QUERY, conversation_id="live")
    with pytest.raises(InputError):
        memory.recall([{"role": QUERY, "content": QUERY}])

    span, failed = exporter.get_finished_spans()
    attributes = dict(span.attributes)
    assert len(found.as_prompt()) / 6 < attributes.pop("episodes.prompt.tokens") < len(found.as_prompt()) / 2
    assert attributes == {
        "gen_ai.operation.name": span.name,
        "gen_ai.memory.store.id": "default",
        "gen_ai.conversation.id": "live",
        "gen_ai.memory.record.count": 1,
        "episodes.record.ids": (episode.id,),
        "episodes.record.scores": (found.episodes[0].score,),
    }
    assert (span.name, failed.attributes["error.type"]) == ("search_memory", "InputError")
    assert "parcel" not in failed.to_json()


def test_an_unverified_lesson_that_needs_a_missing_tool_is_left_out(make):
    memory = make("verbatim")
    for user in ("ann", "bob", "cem"):
        case = [PARCEL[0], *tool_use("reship_parcel", "ok"), PARCEL[1]]
        memory.extract(case, conversation_id=user, user=user, outcome="success")
    writer = make(
        ScriptedModel({"applies_when": "A parcel is late", "do": "Call reship_parcel", "avoid": ""})
    )
    (lesson,) = writer.lessons.consolidate().written

    def lessons(tools):
        return [found.id for found in memory.recall("My parcel is late", tools=tools).lessons]

    assert lessons(None) == lessons(["reship_parcel"]) == [lesson.id]
    assert lessons(["send_replacement"]) == []
    memory.lessons.verify(lesson.id)
    assert lessons(["send_replacement"]) == [lesson.id]
