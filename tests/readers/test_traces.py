import json

import pytest
from langchain.agents import create_agent
from langchain_core.load import dumpd
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph.checkpoint.memory import InMemorySaver

from tests.readers.agents import parcel_model, track
from tests.readers.support import (
    lines,
    only_problem,
    read_all,
    read_clean,
    read_one,
    roles,
    turns,
    typed,
)

CALL = {"role": "assistant", "tool_calls": [{"id": "k", "function": {"name": "track", "arguments": "{}"}}]}


def said(script):
    """`s:Rules u:Hi a:Hello` as messages."""
    names = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": names[word[0]], "content": word[2:].replace("_", " ")} for word in script.split()]


def run(number, sent, answer, *, trace=None, **more):
    """A LangSmith model run in the thread `t`. `sent` and `answer` may be scripts for `said`."""
    return {
        "id": f"r{number}",
        "trace_id": trace or f"r{number}",
        "run_type": "llm",
        "start_time": f"2021-03-25T14:30:{number:02}",
        "inputs": {"messages": said(sent) if isinstance(sent, str) else sent},
        "outputs": said(answer)[0] if isinstance(answer, str) else answer,
        "extra": {"metadata": {"thread_id": "t"}},
        **more,
    }


def script_of(conversation):
    return " ".join(f"{role[0]}:{text.replace(' ', '_')}" for role, text in turns(conversation))


@pytest.mark.parametrize(
    "sent",
    [
        ["u:A", "u:A a:1 u:yes", "u:A a:1 u:yes a:2 u:yes"],
        ["u:A", "u:yes", "u:yes"],
        ["u:A", "u:A a:1 u:yes", "u:yes a:2 u:yes"],
        ["u:A", "a:1 u:yes", "a:2 u:yes"],
        ["u:A", "u:A a:one u:yes", "u:A a:one u:yes a:two u:yes"],
    ],
    ids=["whole history", "no history", "sliding window", "last answer only", "reworded answers"],
)
def test_a_thread_has_each_turn_once_whatever_history_its_calls_carry(save, sent):
    runs = [
        run(number, f"s:Rules{number} {history}", f"a:{number}") for number, history in enumerate(sent, 1)
    ]
    assert script_of(read_one(save(runs[::-1]))) == "s:Rules1 u:A a:1 u:yes a:2 u:yes a:3"


def test_a_retry_replaces_the_answer(save):
    runs = [
        run(1, "u:A", None),
        run(2, "u:A", "a:1"),
        run(3, "u:A a:1 u:B", "a:bad"),
        run(4, "u:A a:1 u:B", "a:2"),
    ]
    assert script_of(read_one(save(runs))) == "u:A a:1 u:B a:2"


def test_guardrails_judges_and_prompt_templates_are_not_the_conversation(save):
    question = "Where_is_my_parcel?"
    answer = "It_arrives_tomorrow_before_noon."
    root = {
        **run(0, "", None, trace="x"),
        "run_type": "chain",
        "inputs": {"question": question.replace("_", " ")},
    }
    runs = [
        run(1, f"s:Guard u:{question}", "a:safe", trace="x"),
        run(2, f"s:Help u:Context:_none._{question}", f"a:{answer}", trace="x"),
        run(3, f"s:Judge u:{question}_{answer}", "a:good", trace="x"),
    ]
    (conversation,), (problem,) = read_all(save([root, *runs]))
    assert script_of(conversation) == f"s:Help u:{question} a:{answer}"
    assert problem.cause.startswith("item 2: a model call with a prompt of its own")
    assert problem.cause.endswith("item 4)")


def test_a_model_inside_a_tool_is_left_out_and_the_last_result_is_kept(save):
    tool = {
        **run(2, "", {"output": "late"}, trace="x"),
        "run_type": "tool",
        "name": "track",
        "error": "Timeout\n  at x",
    }
    inner = run(3, "u:a a:b u:c", "a:d", trace="x", parent_run_id="r2")
    conversation = read_one(save([run(1, "u:A", CALL, trace="x"), tool, inner]))
    assert script_of(conversation) == "u:A a: t:Timeout"
    assert conversation.messages[-1].is_error


def test_a_call_that_two_instruments_recorded_counts_once(save):
    outer = run(1, "s:Outer u:A", "a:one", trace="x")
    inner = run(2, "u:A", "a:1", trace="x", parent_run_id="r1")
    assert script_of(read_one(save([outer, inner]))) == "u:A a:1"


def test_a_thread_is_joined_across_files_and_posts_with_their_patches(save):
    post = run(1, "u:A", None)
    patch = {"id": "r1", "trace_id": "r1", "outputs": {"generations": [[{"text": "1"}]]}}
    conversation = read_one(save({"post": [post], "patch": [patch]}, "a"), save(run(2, "u:B", "a:2"), "b"))
    assert script_of(conversation) == "u:A a:1 u:B a:2"


def test_runs_without_a_thread_are_separate_and_the_project_does_not_join_them(save):
    runs = [run(number, "u:A", "a:1", extra={}, session_id="project") for number in (1, 2)]
    assert [conversation.id for conversation in read_clean(save({"runs": runs}))] == ["r1", "r2"]


@pytest.mark.parametrize(
    ("rated", "key", "score", "outcome"),
    [
        ("r2", "correctness", 0, "failure"),
        ("r2", "user_feedback", True, "success"),
        ("r2", "user_feedback", 1, None),
        ("r2", "correctness", 0.6, None),
        ("r2", "toxicity", 1, None),
        ("r1", "correctness", 0, None),
    ],
)
def test_only_a_clear_score_of_the_last_turn_is_an_outcome(save, rated, key, score, outcome):
    log = lines(run(1, "u:A", "a:1"), run(2, "u:B", "a:2"), {"run_id": rated, "key": key, "score": score})
    assert read_one(save(log)).outcome == outcome


def test_the_runs_of_a_real_agent_give_its_conversation(save):
    collector = RunCollectorCallbackHandler(_schema_format="original+chat")  # as LangSmith's tracer does
    agent = create_agent(parcel_model(), [track], system_prompt="Be kind.", checkpointer=InMemorySaver())
    config = {"callbacks": [collector], "configurable": {"thread_id": "t"}, "metadata": {"thread_id": "t"}}
    for text in ("Where is it?", "Thanks"):
        agent.invoke({"messages": [("user", text)]}, config)

    def exported(traced):
        names = ("id", "trace_id", "parent_run_id", "run_type", "name", "start_time", "end_time", "extra")
        fields = {name: getattr(traced, name) for name in names}
        children = [exported(child) for child in traced.child_runs]
        return {
            **fields,
            "inputs": dumpd(traced.inputs),
            "outputs": dumpd(traced.outputs),
            "child_runs": children,
        }

    conversation = read_one(
        save(json.dumps([exported(traced) for traced in collector.traced_runs], default=str))
    )
    assert conversation.id == "t"
    assert typed(conversation) == ["Where is it?", "Thanks"]
    assert roles(conversation) == ["system", "user", "assistant", "tool", "assistant", "user", "assistant"]


def test_a_langfuse_blob_export_is_joined_from_its_three_files(save, tmp_path):
    tool = {"role": "tool", "content": {"type": "function", "function": {"name": "track", "parameters": {}}}}
    generation = {"id": "g", "trace_id": "x", "type": "GENERATION", "input": json.dumps([*said("u:A"), tool])}
    save(lines({**generation, "output": '{"late": true}'}), "observations/1.jsonl")
    save(lines({"name": "resolved", "data_type": "BOOLEAN", "value": 0, "session_id": "s"}), "scores/1.jsonl")
    save(
        lines(
            {"id": "x", "timestamp": "2021-03-25 14:30:00", "name": "n", "project_id": "p", "session_id": "s"}
        ),
        "traces/1",
    )
    conversation = read_one(tmp_path)
    assert conversation.id == "s"
    assert conversation.outcome == "failure"
    assert turns(conversation) == [("user", "A"), ("assistant", '{"late":true}')]


def test_a_langfuse_list_of_traces_is_read_from_their_inputs_and_outputs(save):
    trace = {
        "id": "x",
        "timestamp": "2021-03-25T14:30:00Z",
        "observations": ["g"],
        "input": "A",
        "output": "1",
    }
    assert script_of(read_one(save({"data": [trace], "meta": {"page": 1, "totalPages": 1}}))) == "u:A a:1"
    assert "one page" in only_problem(save({"data": [trace], "meta": {"page": 1, "totalPages": 2}})).cause
