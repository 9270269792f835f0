import json
import re

import pytest

from extractor import InputError, Transcript
from extractor.evaluation.results import Move
from extractor.evaluation.sampling import split
from extractor.evaluation.scoring import score
from tests.samples import PARCEL, REFUSED, chat, write_lines

TOPICS = {
    "My parcel is late and has not arrived": "I have sent a replacement parcel.",
    "I forgot my password and cannot log in": "I have reset your login.",
    "I was charged twice on my invoice": "I have refunded the second payment.",
    "The boots I bought are too small": "I have reserved a larger size.",
}


@pytest.fixture
def log(tmp_path):
    pairs = list(TOPICS.items()) * 20
    return write_lines(
        tmp_path / "log.jsonl",
        [{"id": f"c{n}", "messages": chat(*pair, "Thanks.")} for n, pair in enumerate(pairs)],
    )


def copy_the_example(_, request):
    shown = re.search(
        r"(?:<reply>|- reply: )([^<\n]*)", "".join(message["content"] for message in request["messages"])
    )
    return shown[1] if shown else "<b>Tell me more.</b>"


@pytest.mark.parametrize("style", ["text", "xml", "messages"])
def test_a_model_that_follows_examples_gains_from_recalled_ones(episodes, groq, log, tmp_path, style):
    groq.script = copy_the_example
    arguments = ["eval", log, "--memory-model", "verbatim", "--turns", 24, "--style", style]
    done = episodes(*arguments, "--json")
    found, calls = done.json, len(groq.requests)

    assert "Estimate: 72 calls" in done.err and found["remembered"] == 56
    assert (
        found["recalled"] == pytest.approx(1, abs=0.01)
        and found["recalled"] > found["random"] > found["none"]
    )
    assert found["intervals"]["recalled_minus_random"]["low"] > 0 and found["verdict"].startswith(
        "Recalled episodes beat"
    )
    assert found["tokens_added"]["recalled"] > 0 and found["helped"] and not found["hurt"]
    page = (tmp_path / ".episodes-eval/report.html").read_text()
    assert "<svg" in page and "&lt;b&gt;Tell me" in page and "http" not in page

    assert "Recalled minus none" in episodes(*arguments).out and len(groq.requests) == calls
    assert not (tmp_path / ".episodes").exists()


def test_it_estimates_without_calling_and_says_when_the_sample_is_too_small(episodes, groq, log):
    assert episodes("eval", log, "--dry-run", "--json").json["cost"] > 0 and not groq.requests
    assert "too small to tell" in episodes("eval", log, "--memory-model", "verbatim", "--turns", 3).out


def test_labels_score_the_outcome_judgements(episodes, groq, tmp_path):
    logs = {"a": PARCEL, "b": REFUSED, "c": chat("Book it.", "I have booked it.", "Thanks.")}
    log = write_lines(
        tmp_path / "log.jsonl",
        [{"id": name, "messages": m, "outcome": "failure"} for name, m in logs.items()],
    )
    (tmp_path / "labels.json").write_text(json.dumps({"a": "success", "b": "failure", "c": "failure"}))
    found = episodes("eval", log, "--turns", 0, "--labels", "labels.json", "--json").json["outcomes"]
    assert (found["balanced_accuracy"], found["failures_stored_as_successes"]) == (0.75, 0.5)


def test_a_split_goes_by_time_or_keeps_groups_whole():
    logs = [
        Transcript(id=str(n), messages=[], ended_at=f"2026-03-{28 - n:02}", metadata={"task": n % 5})
        for n in range(20)
    ]
    assert {t.id for t in split(logs, 0.1, None, 0)[1]} == {"0", "1"}
    remembered, tested = ({t.metadata["task"] for t in part} for part in split(logs, 0.4, "task", 0))
    assert len(tested) == 2 and not remembered & tested
    with pytest.raises(InputError, match="no 'trial'"):
        split(logs, 0.3, "trial", 0)


def test_a_tool_call_is_scored_by_its_name_and_arguments():
    actual = Move(tool="refund", arguments={"order": 7, "amount": 30})
    tries = [
        actual,
        Move(tool="refund", arguments={"order": "7"}),
        Move(tool="cancel"),
        Move(reply="Refunded."),
    ]
    assert [score(move, actual, embed=None) for move in tries] == [1, 0.75, 0, 0]
