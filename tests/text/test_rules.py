"""The rules that read words, commands and errors."""

import json

import pytest

from extractor import Message
from extractor.text import phrases, shell
from extractor.text.signals import claims_success
from extractor.text.tools import error_key, error_line, error_text
from extractor.text.words import is_english


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Refund order 12.", True),
        ("The office printer jams on every second page, and the rollers are clean.", True),
        ('File "/srv/app/main.py", line 3, in load\nKeyError: port', True),
        ("parcel late refund voucher courier tracking invoice address delivery damaged", True),
        ("The hotel in Las Vegas was near the Los Angeles bus.", True),
        ("Mein Paket ist nicht angekommen.", False),
        ("Mon colis est en retard, je veux un remboursement.", False),
        ("荷物がまだ届いていません", False),
        (
            "Mitt paket har inte kommit fram och jag vill ha pengarna tillbaka så snart som möjligt. " * 2,
            False,
        ),
    ],
)
def test_a_text_is_english_unless_something_says_otherwise(text, expected):
    assert is_english(text) == expected


@pytest.mark.parametrize(
    ("text", "refuses"),
    [
        ("There is an appointment available.", False),
        ("We have a replacement in stock.", False),
        ("That discount valid until May applies.", False),
        ("The agent found it, and the payment allowed it.", False),
        ("That slot isn't available.", True),
        ("It isnt possible.", True),
        ("The lamp is not currently in stock.", True),
    ],
)
def test_a_refusal_takes_a_whole_word_of_negation(text, refuses):
    assert phrases.is_bad_news(text) == refuses


@pytest.mark.parametrize(
    ("replied", "said", "expected"),
    [
        ("It is booked.", "One more thing: my invoice is wrong.", "announced"),
        ("Anything else?", "I need a new password.", "announced"),
        ("Anything else?", "No, goodbye.", "possible"),
        ("Which day?", "Next Friday.", "none"),
        ("Which day?", "Can you cancel my order instead?", "possible"),
        ("It is fixed.", "It is still broken, by the way.", "none"),
        ("It is booked.", "Also, I don't need insurance.", "possible"),
    ],
)
def test_a_change_of_topic(replied, said, expected):
    assert phrases.topic_change(said, replied) == expected


@pytest.mark.parametrize(
    ("tool", "expected"),
    [
        *(
            (name, True)
            for name in ("Bash", "exec_command", "run_shell_command", "runInTerminal", "PowerShell")
        ),
        *(
            (name, False)
            for name in ("prune_orders", "executive_summary", "run_report", "execute_trade", "Edit")
        ),
    ],
)
def test_a_shell_is_known_by_the_whole_words_of_its_name(tool, expected):
    assert shell.is_shell(tool) == expected


@pytest.mark.parametrize(
    ("rule", "hits", "misses"),
    [
        (
            lambda tool: shell.edits_a_file(tool, {}),
            "Edit MultiEdit apply_patch str_replace_editor write_file createFile",
            "dispatch edit_profile create_profile credit_file",
        ),
        (
            shell.is_side_tool,
            "think TodoWrite update_plan transfer_to_human_agents log_note",
            "change_plan transfer_money login log_in get_reason_codes",
        ),
    ],
)
def test_what_a_tool_does_goes_by_the_whole_words_of_its_name(rule, hits, misses):
    assert list(filter(rule, f"{hits} {misses}".split())) == hits.split()


def test_undoing_something_is_no_negation():
    assert claims_success("I have unlocked your account.")
    assert not claims_success("I have booked it, and the fee is unresolved.")


def test_neither_colours_nor_what_was_printed_first_change_an_error():
    outputs = ["fatal: no remote", "Fetching\nfatal: no remote", "\x1b[31mfatal:\x1b[0m no remote"]

    assert {error_line(output, 200) for output in outputs} == {outputs[0]}


@pytest.mark.parametrize(
    ("first", "second", "are_the_same"),
    [
        ("bash: line 1: pytest: command not found", "(eval):1: command not found: pytest", True),
        ("Error: flight AB12 is full on 2026-05-13", "Error: flight XY9 is full on 2027-01-02", True),
        ("cp: /a/b.txt: Permission denied", "Exit code 1 Output: cp: ../c: Permission denied", True),
        ("/bin/sh: 1: pytest: not found", "bash: pytest: command not found", True),
        ("KeyError: 'port'", "KeyError: 'host'", False),
        ("Error E4012", "Error E4013", False),
    ],
)
def test_errors_are_compared_without_paths_and_numbers(first, second, are_the_same):
    assert error_key(first) != 0
    assert (error_key(first) == error_key(second)) == are_the_same


@pytest.mark.parametrize(
    "error", ["failed", "AssertionError", "2 failed, 7 passed", "SyntaxError: bad syntax"]
)
def test_an_error_that_could_be_anything_has_no_key(error):
    assert error_key(error) == 0


@pytest.mark.parametrize(
    "output",
    [
        "make: *** No rule to make target 'ship'.  Stop.",
        "Checking the lock file\n" * 7 + "lock file is out of date",
        "\x1b[1mfatal:\x1b[0m not a git repository",
        "Would reformat: a.py\n" * 20 + "20 files would be reformatted",
        'Traceback (most recent call last):\n  File "<stdin>", in <module>\nTypeError: <int> is no list',
    ],
)
def test_an_error_has_one_key_whichever_coding_agent_met_it(output):
    escaped = output.replace("<", "&lt;").replace(">", "&gt;")
    wrappings = [
        output,
        f"Exit code 1\n{output}",
        f"<tool_use_error>{output}</tool_use_error>",
        f"Exit code: 1\nWall time: 0.2 seconds\nOutput:\n{output}",
        f"Chunk ID: 9f\nWall time: 1 seconds\nProcess exited with code 1\n"
        f"Original token count: 9\nOutput:\n{output}",
        json.dumps({"output": output, "exit_code": 1}),
        f"<untrusted_context>\nOutput: {escaped}\nExit Code: 1\nProcess Group PGID: 4\n</untrusted_context>",
        f"Command: make\nDirectory: (root)\nOutput: {output}\nError: (none)\nExit Code: 1\nSignal: (none)",
        f"<returncode>1</returncode>\n<output>\n{output}\n</output>",
    ]

    lines = {error_line(error_text(Message(role="tool", content=text)), 200) for text in wrappings}

    assert len(lines) == 1
    assert error_key(lines.pop()) != 0
