"""Forks, repeats and local commands in the logs of coding agents; Gemini CLI, Qwen Code and Copilot CLI."""

import pytest

from tests.readers.support import calls, lines, read_clean, read_one, results, roles, turns, typed


def claude_log(session, texts, **more):
    """A log with a turn for each letter. A line's id and time follow from it, as in a fork's copy."""
    return lines(
        *(
            {
                "type": "assistant" if number % 2 else "user",
                "uuid": text,
                "parentUuid": texts[number - 1] if number else None,
                "sessionId": session,
                "timestamp": 1616682600 + ord(text),
                "message": {"content": text},
                **more,
            }
            for number, text in enumerate(texts)
        )
    )


def codex_log(session, texts, parent=None):
    header = {"type": "session_meta", "payload": {"id": session, "forked_from_id": parent}}
    kinds = ("user_message", "agent_message")
    events = [{"type": kinds[number % 2], "message": text} for number, text in enumerate(texts)]
    return lines(header, *({"type": "event_msg", "payload": event} for event in events))


def said_by_session(*paths):
    return {found.id: "".join(text for _, text in turns(found)) for found in read_clean(*paths)}


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(
    ("original", "fork", "shares"),
    [
        (claude_log("s", "ab"), claude_log("f", "abcd"), {"s": "ab", "f": "cd"}),
        (claude_log("s", "abcd"), claude_log("f", "abef"), {"s": "abcd", "f": "ef"}),
        (claude_log("s", "abcd"), claude_log("t", "abcx"), {"s": "abcd", "t": "cx"}),
        (
            claude_log("s", "abef"),
            claude_log("f", "abcd", forkedFrom={"sessionId": "s"}),
            {"s": "abef", "f": "cd"},
        ),
        (claude_log("s", "abcd"), claude_log("f", "ab", forkedFrom={"sessionId": "s"}), {"s": "abcd"}),
        (codex_log("s", "abcd"), codex_log("f", "abef", "s"), {"s": "abcd", "f": "ef"}),
        (codex_log("s", "abcd"), codex_log("f", "abcx", "s"), {"s": "abcd", "f": "cx"}),
        (codex_log("s", "abcd"), codex_log("f", "abef"), {"s": "abcd", "f": "abef"}),
    ],
    ids=[
        "continued",
        "both go on",
        "tie",
        "marked",
        "nothing new",
        "codex",
        "mid-turn",
        "same words, no fork",
    ],
)
def test_shared_history_stays_with_the_original_in_any_file_order(save, order, original, fork, shares):
    paths = [save(original, "one"), save(fork, "other")]
    assert said_by_session(*order(paths)) == shares


def test_a_fork_alone_is_whole_and_beside_its_original_names_it(save):
    fork = save(claude_log("f", "abcd", forkedFrom={"sessionId": "s"}), "fork")
    assert said_by_session(fork) == {"f": "abcd"}
    assert read_clean(fork, save(claude_log("s", "ab")))[0].metadata["forked_from"] == "s"


def entry(number, kind, message, **more):
    links = {"uuid": f"n{number}", "parentUuid": f"n{number - 1}", "sessionId": "s"}
    return {"type": kind, **links, "message": message, **more}


def test_a_reply_that_is_logged_again_as_it_grows_counts_once(save):
    blocks = [{"type": "text", "text": "Looking."}, *({"type": "tool_use", "id": k, "name": k} for k in "ab")]
    growing = [entry(size, "assistant", {"id": "r1", "content": blocks[:size]}) for size in (1, 2, 3)]
    conversation = read_one(save(lines(entry(0, "user", {"content": "Look"}), *growing)))
    assert turns(conversation) == [("user", "Look"), ("assistant", "Looking.")]
    assert calls(conversation) == [("a", {}), ("b", {})]


def test_a_command_that_the_program_answers_itself_is_not_a_user_turn(save):
    texts = [
        "<command-name>/sandbox</command-name>",
        "<local-command-stdout>On</local-command-stdout>",
        "Fix it",
    ]
    log = lines(*(entry(number, "user", {"content": text}) for number, text in enumerate(texts)))
    assert typed(read_one(save(log))) == ["Fix it"]


def test_qwen_code_marks_failures_and_its_own_prompts(save):
    failure = {"functionResponse": {"id": "k", "name": "shell", "response": {"error": "Exit Code: 1"}}}
    log = lines(
        entry(0, "user", {"parts": [{"text": "Build it"}]}),
        entry(1, "assistant", {"parts": [{"text": "Building."}]}),
        entry(1, "assistant", {"parts": [{"functionCall": {"id": "k", "name": "shell"}}]}),
        entry(2, "tool_result", {"parts": [failure]}),
        entry(3, "user", {"parts": [{"text": "A job has ended."}]}, subtype="notification"),
    )
    conversation = read_one(save(log), format="qwen-code")
    assert roles(conversation) == ["user", "assistant", "tool", "system"]
    assert turns(conversation)[1] == ("assistant", "Building.")
    assert results(conversation) == [("Exit Code: 1", True)]


def test_an_older_gemini_session_is_one_object(save):
    call = {"id": "k", "name": "read_file", "status": "error", "resultDisplay": "No such file"}
    messages = [
        {"id": "1", "type": "user", "content": [{"text": "<session_context>today</session_context>"}]},
        {"id": "2", "type": "user", "content": "Read @a: its text", "displayContent": "Read @a"},
        {"id": "3", "type": "gemini", "content": "", "toolCalls": [call]},
    ]
    conversation = read_one(save({"sessionId": "s", "projectHash": "p", "messages": messages}))
    assert typed(conversation) == ["Read @a"]
    assert results(conversation) == [("No such file", True)]


def test_gemini_keeps_what_happened_when_it_shortens_its_history(save):
    said = [{"id": "1", "type": "user", "content": "Hi"}, {"id": "2", "type": "gemini", "content": "Hello"}]
    shortened = {"$set": {"messages": [{"id": "3", "type": "user", "content": "So far, greetings."}]}}
    log = lines({"sessionId": "s", "projectHash": "p"}, {"$set": {"messages": said}}, shortened)
    assert turns(read_one(save(log))) == [("user", "Hi"), ("assistant", "Hello")]


def test_copilot_keeps_failures_unrequested_calls_and_a_prompt_that_only_a_hook_saw(save):
    events = [
        ("session.start", {"sessionId": "s"}),
        ("hook.start", {"hookType": "userPromptSubmitted", "input": {"prompt": "Test it"}}),
        ("user.message", {"content": "How to test", "source": "skill-testing"}),
        ("tool.execution_start", {"toolCallId": "k", "toolName": "bash", "arguments": {"command": "make"}}),
        ("tool.execution_complete", {"toolCallId": "k", "success": False, "error": {"message": "No rule"}}),
    ]
    conversation = read_one(save(lines(*({"type": kind, "data": data} for kind, data in events))))
    assert typed(conversation) == ["Test it"]
    assert calls(conversation) == [("bash", {"command": "make"})]
    assert results(conversation) == [("No rule", True)]


def test_cursor_keeps_its_calls_and_only_the_query_as_the_users(save):
    asked = "<timestamp>Thursday</timestamp>\n<user_query>\nLint it\n</user_query>"
    use = {"type": "tool_use", "name": "Shell", "input": {"command": "make lint"}}
    log = lines(
        {"role": "user", "message": {"content": [{"type": "text", "text": asked}]}},
        {"role": "assistant", "message": {"content": [use]}},
        {"type": "turn_ended", "status": "success"},
    )
    conversation = read_one(save(log, "agent-transcripts/s7/s7.jsonl"))
    assert (conversation.id, typed(conversation)) == ("s7", ["Lint it"])
    assert calls(conversation) == [("Shell", {"command": "make lint"})]


def test_openclaw_follows_the_last_branch_and_takes_the_gateways_words_off(save):
    sender = 'Sender (untrusted metadata):\n```json\n{"label": "Ines"}\n```\n\n[Thu 2021-03-25 14:30 UTC] '
    said = [(None, "user", sender + "Hi"), ("0", "assistant", "Undone"), ("0", "assistant", "Hello")]
    said.append(("2", "user", "Read HEARTBEAT.md if it exists."))
    entries = [
        {"type": "message", "id": str(number), "parentId": parent, "message": {"role": role, "content": text}}
        for number, (parent, role, text) in enumerate(said)
    ]
    conversation = read_one(save(lines({"type": "session", "id": "s", "cwd": "/srv"}, *entries)))
    assert [turn for turn in turns(conversation) if turn[0] != "system"] == [
        ("user", "Hi"),
        ("assistant", "Hello"),
    ]
