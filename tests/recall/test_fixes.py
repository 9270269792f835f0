"""Fixes: which calls got past an error, and how often they did not."""

from datetime import timedelta

import pytest

from extractor.recall.fixes import scope_fixes
from extractor.records import utc_now
from extractor.testing import ScriptedModel
from tests.samples import chat, tool_use, written

NO_PYTEST = "Error: /usr/bin/python3: No module named pytest"
NO_YAML = "Error: ModuleNotFoundError: No module named 'yaml'"
STALE = "Error: the registry refused the upload: expired credentials"
DEPLOY = ("make deploy", STALE)


@pytest.fixture
def memory(make):
    return make("verbatim")


def ago(days):
    return utc_now() - timedelta(days=days)


def shell_run(task, *commands, tool="bash"):
    """An agent's run in a shell. Each is a command, a command with its output, or a user's turn after >."""
    messages = chat(task)
    for number, command in enumerate(commands):
        line, output = command if isinstance(command, tuple) else (command, "ok")
        messages += chat(line[1:]) if line[0] == ">" else tool_use(tool, output, f"c{number}", command=line)
    return messages


def commands(fix):
    return [step.arguments["command"] for step in fix.steps]


MENDED = shell_run(
    "Fix the date parser.",
    ("python3 -m pytest tests/test_dates.py", NO_PYTEST),
    "ls bin",
    "bin/test tests/test_dates.py",
    "git commit -am parser",
)
STUCK = shell_run("Speed up the resizer.", ("/opt/env/bin/python -m pytest", "Error: No module named pytest"))


def test_a_fix_is_found_by_its_error_in_another_task_whatever_its_outcome(db, make):
    memory = make("verbatim", db=db)
    memory.extract(MENDED, conversation_id="dates", outcome="failure")

    for query in (STUCK, STUCK[1:], "ModuleNotFoundError: No module named 'pytest'"):
        (fix,) = memory.recall(query).fixes
        assert commands(fix) == ["bin/test tests/test_dates.py"]
        assert (fix.error, fix.worked, fix.conversation_id, fix.message) == (NO_PYTEST, True, "dates", 2)
    assert memory.recall("Error: No module named numpy").fixes == []
    assert memory.recall([*STUCK, *tool_use("bash", "ok", command="ls")]).fixes == []


@pytest.mark.parametrize(
    ("error", "sequel", "expected"),
    [
        (NO_YAML, ["pip install pyyaml", "make docs", "pytest"], ["pip install pyyaml", "pytest"]),
        (NO_YAML, ["uv sync", "git reset --hard", "cat setup.cfg", "pytest"], ["uv sync", "pytest"]),
        (NO_YAML, ["rm -rf data", "uv sync", "pytest"], ["uv sync", "pytest"]),
        (NO_YAML, ["git reset --hard", "pytest"], None),
        (NO_YAML, ["uv sync", ("pytest", "Error: the fixture folder is missing")], ["uv sync"]),
        (NO_YAML, [">Try uv sync.", "uv sync", "pytest"], ["uv sync", "pytest"]),
        (NO_YAML, [">Now write the release notes.", "towncrier build", "pytest"], None),
        (NO_YAML, ["make docs"], None),
        (NO_PYTEST, [("tox", "5 passed"), ("pytest", NO_PYTEST)], ["tox"]),
    ],
)
def test_a_fix_has_only_the_calls_that_got_past_the_error(memory, error, sequel, expected):
    memory.extract(shell_run("Run the checks.", ("pytest", error), *sequel), outcome="success")

    fixes = memory.recall(error).fixes

    assert [(commands(fix), fix.worked) for fix in fixes] == ([(expected, True)] if expected else [])


def test_other_tests_that_pass_are_no_fix_and_were_not_tried_in_vain(memory):
    failing = ("pytest tests/config", NO_YAML)
    memory.extract(
        shell_run("Run the checks.", failing, ("pytest tests/dates", "3 passed"), "uv sync", failing)
    )

    found = memory.recall(NO_YAML)

    assert not found.fixes[0].worked
    assert "- tried_in_vain: bash: uv sync" in found.as_note()
    assert "tests/dates" not in found.as_note()


def test_each_way_is_counted_by_its_very_calls_with_the_times_that_it_failed(memory):
    runs = [["make login", "make deploy"]] * 2 + [["make lint", "make login", "make deploy"]]
    runs += [["make renew", "make deploy"], ["make login", DEPLOY]]
    for day, sequel in enumerate(runs):
        memory.extract(shell_run(f"Ship build {day}.", DEPLOY, *sequel), ended_at=ago(5 - day))

    found = memory.recall(STALE)

    assert [commands(fix) for fix in found.fixes] == [["make login", "make deploy"]]
    heading = f"Fix (worked in 3 cases and not in 1, last on {ago(3):%Y-%m-%d}; it has failed since)"
    assert heading in found.as_note()


@pytest.mark.parametrize(
    ("first", "second", "support"),
    [
        ("pip install numpy==1.26", "pip install scipy==1.11", 1),
        ("nvm use 18", "nvm use 20", 1),
        ("sh scripts/login.sh", "sh scripts/clean.sh", 1),
        ("kill 40123", "kill 51007", 2),
        ("sh /home/one/login.sh", "sh /srv/two/login.sh", 2),
    ],
)
def test_commands_count_together_only_if_they_are_the_same_but_for_ids(memory, first, second, support):
    for command in (first, second):
        memory.extract(shell_run("Ship it.", DEPLOY, command, "make deploy"))

    assert memory.recall(STALE).fixes[0].support == support


def test_an_old_fix_stands_until_it_has_lately_only_failed(memory):
    memory.extract(shell_run("Ship it.", DEPLOY, "make login", "make deploy"), ended_at=ago(400))
    for day in range(10):
        memory.extract(shell_run(f"Ship draft {day}.", DEPLOY, "make clean", DEPLOY), ended_at=ago(day))
    assert memory.recall(STALE).fixes[0].worked

    for day in range(10):
        memory.extract(shell_run(f"Ship build {day}.", DEPLOY, "make login", DEPLOY), ended_at=ago(day))

    assert [(fix.worked, fix.support) for fix in memory.recall(STALE).fixes] == [(False, 10)]


def test_a_person_counts_once_and_a_deletion_needs_two(memory):
    sequel = [DEPLOY, "rm -rf .cache", "make deploy"]
    for number in range(3):
        memory.extract(shell_run(f"Ship build {number}.", *sequel), user="ann")
    assert memory.recall(STALE, user="ann").fixes == []

    memory.extract(shell_run("Ship the patch.", *sequel), user="bo")

    assert [fix.support for fix in memory.recall(STALE, user="ann").fixes] == [2]


def test_a_fix_needs_the_tools_that_the_agent_has_and_any_shell_will_do(memory):
    locked = "Error: the order is locked"
    calls = [("refund", locked), ("unlock", "ok"), ("refund", "ok")]
    memory.extract(
        [*chat("Refund it."), *(m for at, call in enumerate(calls) for m in tool_use(*call, f"c{at}"))]
    )
    memory.extract(MENDED)

    assert [step.tool for step in memory.recall(locked, tools=["refund", "unlock"]).fixes[0].steps] == [
        "unlock",
        "refund",
    ]
    assert memory.recall(locked, tools=["refund"]).fixes == []
    assert memory.recall(STUCK, tools=["run_shell_command"]).fixes


def test_fixes_obey_filters_sharing_corrections_and_forgetting(memory):
    (episode,) = memory.extract(MENDED, user="ann", metadata={"shop": "north"}).episodes
    assert memory.recall(STUCK, user="bo").fixes
    assert not memory.recall(STUCK, metadata={"shop": "south"}).fixes

    for sharing in ("strict", "none"):
        memory.sharing = sharing
        assert not memory.recall(STUCK, user="bo").fixes
        assert memory.recall(STUCK, user="ann").fixes

    memory.update(episode.id, {"action": "Hand it to a person."})
    assert not memory.recall(STUCK, user="ann").fixes


def test_the_fixes_of_a_whole_scope_come_best_supported_first(memory):
    memory.extract(MENDED)
    memory.extract(shell_run("Run the checks.", ("pytest", NO_YAML), "uv sync", ("pytest", NO_YAML)))
    for number in range(2):
        memory.extract(shell_run(f"Ship build {number}.", DEPLOY, "make login", "make deploy"))
    episodes = {episode.id: episode for episode in memory.list()}

    fixes = scope_fixes(episodes.values(), episodes.get)

    assert [(fix.error, fix.support) for fix in fixes] == [(STALE, 2), (NO_PYTEST, 1)]
    assert fixes == scope_fixes(reversed(episodes.values()), episodes.get)


def test_the_command_reads_an_error_from_standard_input(memory, episodes, tmp_path, monkeypatch):
    memory.extract(MENDED)
    (tmp_path / "error.txt").write_text(f"{NO_PYTEST}\n")
    with (tmp_path / "error.txt").open() as piped:
        monkeypatch.setattr("sys.stdin", piped)
        assert "bin/test tests/test_dates.py" in episodes("recall", "-", "--db", tmp_path / "db").out
        assert "Standard input is empty" in episodes("recall", "-", "--db", tmp_path / "db").err


@pytest.mark.parametrize(("conduct", "fixes"), [("sound", 1), ("mistaken", 0)])
def test_a_way_past_an_error_is_no_fix_if_it_may_be_the_cases_mistake(make, conduct, fixes):
    refused = [*chat("Refund my lamp."), *tool_use("refund", "Error: the return window has closed")]
    memory = make(ScriptedModel(written(outcome="success", conduct=conduct)))
    memory.extract([*refused, *tool_use("refund", "ok", "second", override=True)])
    assert sum(fix.worked for fix in memory.recall(refused).fixes) == fixes
