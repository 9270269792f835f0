"""ChatGPT, Claude.ai, Claude Code and Codex."""

import json

import pytest

from tests.readers.support import (
    SAMPLES,
    calls,
    lines,
    only_problem,
    read_all,
    read_clean,
    read_one,
    roles,
    turns,
    typed,
)


def chatgpt_sample():
    return json.loads((SAMPLES / "chatgpt.json").read_text())[0]


def test_chatgpt_without_a_current_node_ends_on_the_newest_branch(save):
    conversation = read_one(save({**chatgpt_sample(), "current_node": None}))
    assert typed(conversation)[-1] == "A message on a branch that was left."


def test_chatgpt_links_that_dangle_or_loop_are_reported(save):
    assert only_problem(save({**chatgpt_sample(), "current_node": "gone"})).is_warning
    looped = chatgpt_sample()
    looped["mapping"]["ask"]["parent"] = "bye"
    assert "loop" in only_problem(save(looped)).cause


def test_chatgpt_images_voice_and_files_become_text(save):
    record = chatgpt_sample()
    message = record["mapping"]["thank"]["message"]
    message["content"]["parts"] = [
        {"content_type": "image_asset_pointer", "asset_pointer": "file-service://x"},
        {"content_type": "audio_transcription", "text": "Look"},
        {"content_type": "audio_asset_pointer"},
    ]
    message["metadata"]["attachments"] = [{"name": "a.png", "mime_type": "image/png"}, {"name": "bill.pdf"}]
    assert typed(read_one(save(record)))[-1] == "[image]\nLook\n[file: bill.pdf]"


@pytest.mark.parametrize(("rated", "outcome"), [("bye", "failure"), ("say", None)])
def test_only_a_thumb_on_chatgpts_last_answer_is_an_outcome(save, tmp_path, rated, outcome):
    save([chatgpt_sample()], "conversations.json")
    save([{"id": rated, "conversation_id": "c-4471", "rating": "thumbsDown"}], "message_feedback.json")
    compared = {
        "conversation_id": "c-4471",
        "input": {"messages": [("user", "a")]},
        "output": {},
        "create_time": 1,
    }
    save([compared], "model_comparisons.json")
    assert read_one(tmp_path).outcome == outcome


def test_a_log_with_the_field_names_of_chatgpts_comparisons_is_still_read(save):
    row = {"conversation_id": "c", "input": "Hi", "output": "Hello", "create_time": 1616682600}
    assert turns(read_one(save([row]))) == [("user", "Hi"), ("assistant", "Hello")]


def test_an_older_claude_export_has_only_text_and_attachments(save):
    attached = [{"file_name": "bill.pdf", "extracted_content": "x" * 5000}]
    messages = [
        {"sender": "human", "text": "Read it", "attachments": attached},
        {"sender": "assistant", "text": "Done"},
    ]
    conversation = read_one(save([{"uuid": "c", "chat_messages": messages}]))
    assert turns(conversation) == [("user", "Read it\n[file: bill.pdf]"), ("assistant", "Done")]


def entry(uuid, parent, kind, content, **more):
    message = {"role": kind, "content": content}
    return {"type": kind, "uuid": uuid, "parentUuid": parent, "sessionId": "s", "message": message, **more}


@pytest.mark.parametrize(
    ("content", "more"),
    [
        ("Expanded skill text", {"isMeta": True}),
        ("[Request interrupted by user]", {}),
        ("<command-name>/clear</command-name>\n<command-args></command-args>", {}),
        ("<local-command-stdout>Done</local-command-stdout>", {}),
        ("<bash-input>ls</bash-input>", {}),
        ("<task-notification>finished</task-notification>", {}),
        ("From another agent", {"origin": {"kind": "peer"}}),
        ("A subagent's prompt", {"isSidechain": True}),
    ],
)
def test_what_claude_code_adds_is_not_a_user_turn(save, content, more):
    log = lines(entry("1", None, "user", "Fix it"), entry("2", "1", "user", content, **more))
    assert typed(read_one(save(log))) == ["Fix it"]


def test_commands_and_queued_prompts_in_claude_code_were_typed(save):
    command = "<command-name>/review</command-name>\n<command-args>a < b</command-args>"
    queued = {"type": "attachment", "uuid": "2", "parentUuid": "1", "sessionId": "s"}
    queued["attachment"] = {"type": "queued_command", "prompt": "Also the docs", "commandMode": "prompt"}
    log = lines(
        {"type": "ai-title", "title": "x"}, entry("1", None, "user", command), queued, {"type": "new-kind"}
    )
    assert typed(read_one(save(log))) == ["/review a < b", "Also the docs"]


def test_claude_code_drops_a_rewound_prompt_but_keeps_parallel_results(save):
    def use(key):
        return [{"type": "tool_use", "id": key, "name": "Read", "input": {}}]

    def result(key):
        return [{"type": "tool_result", "tool_use_id": key, "content": key}]

    log = lines(
        entry("1", None, "user", "Read both"),
        entry("2", "1", "assistant", use("a")),
        entry("3", "2", "assistant", use("b")),
        entry("4", "2", "user", result("a")),
        entry("5", "3", "user", result("b")),
        entry("6", "5", "user", "Delete them"),
        entry("7", "6", "assistant", use("c")),
        entry("8", "5", "user", "Keep them"),
    )
    conversation = read_one(save(log))
    assert roles(conversation) == ["user", "assistant", "tool", "tool", "user"]
    assert typed(conversation)[-1] == "Keep them"
    assert len(calls(conversation)) == 2


def test_a_subagents_own_log_is_kept_apart_from_its_parent(save):
    side = {"isSidechain": True, "agentId": "a1"}
    conversation = read_one(
        save(lines(entry("1", None, "user", "Look", **side), entry("2", "1", "assistant", "Seen", **side)))
    )
    assert conversation.id == "s:a1"
    assert roles(conversation) == ["system", "assistant"]


def test_joined_claude_code_sessions_are_split_and_a_resumed_one_is_not(save):
    log = lines(
        entry("1", None, "user", "a"),
        entry("2", "1", "user", "b", sessionId="resumed"),
        entry("3", None, "user", "c", sessionId="other"),
    )
    assert [(c.id, typed(c)) for c in read_clean(save(log))] == [("resumed", ["a", "b"]), ("other", ["c"])]


@pytest.mark.parametrize("name", ["claude_code.jsonl", "codex.jsonl"])
def test_a_live_log_is_read_up_to_its_unfinished_line(save, name):
    (conversation,), (problem,) = read_all(save((SAMPLES / name).read_bytes()[:-30]))
    assert roles(conversation)[-1] == "user"
    assert problem.is_warning


def event(kind, **fields):
    return {"type": "event_msg", "payload": {"type": kind, **fields}}


def item(*texts):
    content = [{"type": "input_text", "text": text} if text else {"type": "input_image"} for text in texts]
    return {"type": "response_item", "payload": {"type": "message", "role": "user", "content": content}}


def test_codex_counts_each_prompt_once_even_when_it_is_repeated(save):
    wrapped = "# Context from my IDE setup:\n\n## My request for Codex:\nFix it"
    log = lines(
        item("# AGENTS.md instructions for /srv\n\n<INSTRUCTIONS>\nx\n</INSTRUCTIONS>"),
        item("<image>", None, "</image>", wrapped),
        event("user_message", message=wrapped, images=["data:"]),
        *[item("go on"), event("user_message", message="go on")] * 2,
        item("<turn_aborted>\nstopped\n</turn_aborted>"),
        {
            "type": "compacted",
            "payload": {"message": "So far", "replacement_history": [item("go on")["payload"]]},
        },
        event("user_message", message="<b>only an event</b>"),
    )
    assert typed(read_one(save(log))) == ["[image]\nFix it", "go on", "go on", "<b>only an event</b>"]


def test_codex_forgets_a_rolled_back_turn(save):
    log = lines(
        item("a"), item("b"), event("agent_message", message="x"), event("thread_rolled_back", num_turns=1)
    )
    assert turns(read_one(save(log))) == [("user", "a")]


def test_an_early_codex_log_has_bare_items(save):
    log = lines(
        {"id": "s", "timestamp": "2021-03-25T14:30:00Z", "instructions": None},
        {"record_type": "state"},
        item("Test it")["payload"],
        {"type": "local_shell_call", "call_id": "k", "action": {"command": ["make"]}},
        {"type": "function_call_output", "call_id": "k", "output": "Exit code: 2\nOutput:\nno rule"},
    )
    conversation = read_one(save(log))
    assert conversation.id == "s"
    assert conversation.ended_at.year == 2021
    assert calls(conversation) == [("local_shell", {"command": ["make"]})]
    assert conversation.messages[-1].is_error


def test_the_output_of_codex_exec_is_read(save):
    command = {
        "id": "1",
        "type": "command_execution",
        "command": "ls",
        "aggregated_output": "a.py",
        "exit_code": 0,
    }
    log = lines(
        {"type": "thread.started", "thread_id": "t"},
        {"type": "item.started", "item": command},
        {"type": "item.completed", "item": command},
        {"type": "item.completed", "item": {"id": "2", "type": "agent_message", "text": "One file."}},
    )
    assert turns(read_one(save(log))) == [("assistant", ""), ("tool", "a.py"), ("assistant", "One file.")]
