"""Commands in the logs of coding agents, prompts typed in mid-turn, and logs that are still growing."""

import json

import pytest

from extractor.readers import read
from extractor.readers.content import shell_output
from extractor.readers.formats.sessions import typed_text
from extractor.readers.reading import GrowingLog
from tests.readers.support import SAMPLES, calls, lines, read_one, results, roles, typed


@pytest.mark.parametrize(
    "wrapped",
    [
        "Exit code 2\nmake: no rule",
        "Exit code: 2\nWall time: 0 seconds\nOutput:\nmake: no rule",
        "Chunk ID: 7f\nWall time: 0.1 seconds\nProcess exited with code 2\nOutput:\nmake: no rule",
        '{"output": "make: no rule", "metadata": {"exit_code": 2}}',
        '{"wall_time_seconds": 0.1, "exit_code": 2, "output": "make: no rule"}',
        "<untrusted_context>\nOutput: make: no rule\nExit Code: 2\nProcess Group PGID: 9\n"
        "</untrusted_context>\n\n<hook_context>Try &lt;this&gt;</hook_context>",
        "Command: make\nDirectory: .\nOutput: make: no rule\nError: (none)\nExit Code: 2\nSignal: (none)",
    ],
)
def test_one_error_reads_alike_whichever_agent_met_it(wrapped):
    assert shell_output(wrapped)[:2] == ("make: no rule", 2)


@pytest.mark.parametrize("text", ["Output: 12 rows\n", '{"output": "a"}', "Wall time: 3 s\nDone", ""])
def test_other_output_is_left_alone(text):
    assert shell_output(text) == (text, None, None)


def call(key, name, **arguments):
    return {"type": "function_call", "call_id": key, "name": name, "arguments": json.dumps(arguments)}


def script(key, text):
    return {"type": "custom_tool_call", "call_id": key, "name": "exec", "input": text}


def printed(key, *parts, status="completed"):
    texts = [p if isinstance(p, str) else json.dumps({"wall_time_seconds": 1, **p}) for p in parts]
    texts.insert(0, f"Script {status}\nWall time 1.0 seconds\nOutput:\n")
    output = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "custom_tool_call_output", "call_id": key, "output": output}


def ran(command, output, code, key="run"):
    item = {"type": "CommandExecution", "id": key, "command": ["/bin/sh", "-c", command], "exit_code": code}
    return {"type": "item_completed", "item": {**item, "aggregated_output": output}}


def said(key, text):
    return {"type": "function_call_output", "call_id": key, "output": text}


MAKE = "text(await tools.exec_command({cmd: 'make'}));"
BOTH = MAKE + ' text(await tools.exec_command({"cmd": "echo \\"hi\\"", yield_time_ms: 5,}));'
FAILED = {"exit_code": 2, "output": "no rule"}
RUNNING = "Wall time: 10 seconds\nProcess running with session ID 5\nOutput:\nno "


@pytest.mark.parametrize(
    "items",
    [
        [script("a", MAKE), printed("a", FAILED)],
        [script("a", MAKE), ran("make", "no rule", 2), printed("a", "no rule")],
        [
            *(script("a", MAKE), printed("a", status="running with cell ID 3")),
            *(call("b", "wait", cell_id="3"), printed("b", FAILED)),
        ],
        [
            *(script("a", MAKE), printed("a", {"session_id": 5, "output": "no "})),
            script("b", 'text(await tools.write_stdin({session_id: 5, chars: ""}))'),
            printed("b", {"exit_code": 2, "output": "rule"}),
        ],
        [
            *(call("a", "exec_command", cmd="make"), said("a", RUNNING)),
            *(call("b", "write_stdin", session_id=5), said("b", "Process exited with code 2\nOutput:\nrule")),
        ],
        [call("a", "exec_command", cmd="make"), said("a", RUNNING), ran("make", "no rule", 2, "a")],
    ],
    ids=["script", "status in an event", "slow script", "polled in a script", "polled", "never polled"],
)
def test_a_codex_command_is_one_call_with_its_whole_output_and_status(save, items):
    conversation = read_one(save(rollout(items)))
    assert calls(conversation) == [("exec_command", {"cmd": "make"})]
    assert results(conversation) == [("no rule", True)]


def rollout(items):
    kinds = ("response_item", "event_msg")
    return lines(*({"type": kinds[item["type"] == "item_completed"], "payload": item} for item in items))


@pytest.mark.parametrize(
    ("items", "commands", "outputs"),
    [
        (
            [script("a", BOTH), printed("a", FAILED, {"exit_code": 0, "output": "hi"})],
            ["make", 'echo "hi"'],
            [("no rule", True), ("hi", False)],
        ),
        ([script("a", BOTH), printed("a", "built", "hi")], ['make\necho "hi"'], [("built\nhi", False)]),
        (
            [script("a", "await tools.exec_command({cmd})"), ran("make", "no rule", 2), printed("a", "Done")],
            [None, "make"],
            [("Done", False), ("no rule", True)],
        ),
    ],
    ids=["a report for each", "output mixed", "computed"],
)
def test_a_script_is_split_only_where_its_output_can_be(save, items, commands, outputs):
    conversation = read_one(save(rollout(items)))
    assert [arguments.get("cmd") for _, arguments in calls(conversation)] == commands
    assert results(conversation) == outputs


def test_a_failed_command_of_gemini_cli_is_an_error_without_its_wrapper(save):
    output = "<untrusted_context>\nOutput: no rule\nExit Code: 2\n</untrusted_context>"
    result = [{"functionResponse": {"id": "k", "response": {"output": output}}}]
    step = {"type": "gemini", "toolCalls": [{"id": "k", "name": "run_shell_command", "result": result}]}
    log = lines({"sessionId": "s", "projectHash": "p"}, step)
    assert results(read_one(save(log))) == [("no rule", True)]


def claude(*steps):
    """Texts are turns by their first letter, and other steps are whole lines."""
    log, parent = [], None
    for number, step in enumerate(steps):
        if isinstance(step, str):
            step = {"type": "assistant" if step[0] == "A" else "user", "message": {"content": step}}
        if step["type"] != "queue-operation":
            step, parent = {**step, "uuid": str(number), "parentUuid": parent}, str(number)
        log.append({**step, "sessionId": "s"})
    return lines(*log)


def queue(operation, **more):
    return {"type": "queue-operation", "operation": operation, **more}


TYPED = queue("enqueue", content="Use tabs")
ATTACHED = {"type": "attachment", "attachment": {"type": "queued_command", "prompt": "Use tabs"}}


@pytest.mark.parametrize(
    ("steps", "prompts"),
    [
        ([TYPED, queue("remove")], ["Use tabs"]),
        ([TYPED, queue("remove", content="Use tabs", reason="absorbed_mid_turn")], ["Use tabs"]),
        ([TYPED, queue("remove"), ATTACHED], ["Use tabs"]),
        ([TYPED, ATTACHED, queue("remove")], ["Use tabs"]),
        ([TYPED, queue("dequeue"), "Use tabs"], ["Use tabs"]),
        ([TYPED, queue("remove"), "Again?", "Use tabs"], ["Use tabs", "Use tabs"]),
        ([TYPED, queue("popAll")], []),
        ([queue("enqueue", content="<task-notification>Built</task-notification>"), queue("remove")], []),
        (['<cross-session-message from="b">Rebase</cross-session-message>', "Stop hook feedback: lint"], []),
    ],
)
def test_what_was_typed_in_mid_turn_counts_once_and_a_notice_never(save, steps, prompts):
    conversation = read_one(save(claude("Format it", "At once.", *steps, "All done.")))
    assert typed(conversation) == ["Format it", *prompts]
    assert roles(conversation)[-1] == "assistant"


@pytest.mark.parametrize("name", ["claude_code.jsonl", "codex.jsonl", "gemini_cli.jsonl", "native.jsonl"])
def test_a_log_that_is_read_as_it_grows_ends_as_when_read_whole(save, name):
    content = (SAMPLES / name).read_bytes()
    log = GrowingLog(save(b""))
    for size in [*range(0, len(content), 211), len(content)]:
        path = save(content[:size])
        found = log.read()
    assert found == list(read([path]))


def test_a_growing_log_skips_what_it_has_read_unless_the_file_was_rewritten(save):
    log = GrowingLog(save(claude("Old", "Answer")))
    log.read()
    save(claude("Odd", "Answer", "More"))
    assert typed(log.read()[0]) == ["Old", "More"]
    save(claude("Another?", "New"))
    assert typed(log.read()[0]) == ["New"]


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("Fix <b>this</b>\n\n<hook_context>Cases</hook_context>", "Fix <b>this</b>"),
        ("<subagent_notification>Done</subagent_notification>", ""),
        ("System: Please continue.", ""),
        ("<bug_report>It hangs</bug_report>", "<bug_report>It hangs</bug_report>"),
    ],
)
def test_only_a_persons_words_count_as_typed(prompt, words):
    assert typed_text(prompt) == words
