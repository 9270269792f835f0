"""The examples for other frameworks run with the real packages. The agents' models are scripted."""

import asyncio
import runpy

import pytest

from tests.agents.support import DONE, said
from tests.samples import PASSWORD, ROOT

OWN_PROMPT = "You are a shop's support agent."
MONDAY = ["My parcel is a week late.", "", "lost in transit", DONE]
TURNS = ["My parcel is a week late.", "Also, I forgot my password and cannot log in.", "Yes."]


@pytest.fixture
def example(groq, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    return lambda name: runpy.run_path(ROOT / f"examples/{name}.py")


@pytest.fixture
def desk(make):
    memory = make("verbatim")
    memory.extract([("user", TURNS[0]), ("assistant", DONE)], outcome="success")
    memory.extract(PASSWORD)
    return memory


def assert_tuesday_was_shown_monday(prompts):
    """Each day has two model calls: one that asks for the tool, and one that answers."""
    assert prompts[0] == OWN_PROMPT
    assert prompts[2].startswith(OWN_PROMPT)
    assert "find_parcel(" in prompts[2]
    assert prompts[3] == prompts[2]


def test_pydantic_ai_learns_from_one_conversation_for_the_next(example, make, tmp_path):
    from pydantic_ai import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    def reply(messages, about):
        prompts.append(about.instructions)
        return ModelResponse(
            [TextPart(DONE) if messages[1:] else ToolCallPart("find_parcel", {"order": "a"})]
        )

    prompts = []
    asyncio.run(example("pydantic_ai_agent")["main"](FunctionModel(reply)))

    assert_tuesday_was_shown_monday(prompts)
    assert said(make(db=tmp_path / ".episodes"), "monday") == MONDAY


def test_pydantic_ai_is_sent_notes_that_its_history_does_not_keep(example, desk, track):
    from pydantic_ai import Agent, ModelResponse, TextPart
    from pydantic_ai.models.function import FunctionModel

    def reply(messages, about):
        sent.append([part.content for message in messages for part in message.parts])
        return ModelResponse([TextPart(f"Reply {len(sent)}.")])

    async def converse():
        history = []
        for text in TURNS:
            history = (await agent.run(text, message_history=history, conversation_id="t")).all_messages()
        return history

    sent = []
    agent = Agent(FunctionModel(reply), capabilities=[example("pydantic_ai_agent")["Episodes"](track(desk))])
    kept = [part.content for message in asyncio.run(converse()) for part in message.parts]

    assert "reset link" in sent[1][-1]
    assert sent[2][: len(sent[1])] == sent[1]
    assert kept[::2] == TURNS
    assert said(desk) == kept


def test_the_openai_agents_sdk_learns_from_one_conversation_for_the_next(example, make, tmp_path):
    from agents.testing import ScriptedModel, assistant_message, function_call

    model = ScriptedModel(
        step
        for day in "12"
        for step in (
            [function_call("find_parcel", {"order": "a"}, call_id=f"call{day}")],
            [assistant_message(DONE, item_id=f"reply{day}")],
        )
    )
    asyncio.run(example("openai_agents_sdk")["main"](model))

    prompts = [call.system_instructions for call in model.calls]
    assert_tuesday_was_shown_monday(prompts)
    assert said(make(db=tmp_path / ".episodes"), "monday") == MONDAY


def test_the_openai_agents_sdk_is_sent_notes_that_its_history_does_not_keep(example, desk, track):
    from agents import Agent
    from agents.testing import ScriptedModel, assistant_message

    async def converse():
        history = []
        for text in TURNS:
            given = [*history, {"role": "user", "content": text}]
            history = (await run(agent, given, tracker, conversation_id="t", user="u7")).to_input_list()
        return history

    # The SDK gives this id to every reply of a chat-completions model.
    model = ScriptedModel([assistant_message(f"Reply {n}.", item_id="__fake_id__")] for n in "123")
    agent = Agent(name="Support", model=model)
    run = example("openai_agents_sdk")["run_with_memory"]
    tracker = track(desk)
    history = asyncio.run(converse())

    assert "reset link" in model.calls[1].input[-1]["content"]
    assert "Past episodes" not in str(history)
    assert said(desk) == [TURNS[0], "Reply 1.", TURNS[1], "Reply 2.", TURNS[2], "Reply 3."]
