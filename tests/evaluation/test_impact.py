import random

import pytest

from extractor import ConversationTracker
from extractor.evaluation import impact
from extractor.storage.arms import Trial
from tests.samples import PARCEL, tool_use


def run_traffic(memory, users, succeeds):
    """Each user asks once. Without a block the agent first tries a call that fails."""
    memory.extract(PARCEL, conversation_id="seed")
    tracker = ConversationTracker(memory, holdout=0.5, worker=False, timeout=60)
    helped = {}
    for number in range(users):
        whose = {"conversation_id": f"c{number}", "user": f"u{number}"}
        helped[number] = bool(tracker.before_model(PARCEL[:1], **whose).added_to(""))
        detour = [] if helped[number] else tool_use("trace", "Error: no such parcel")
        tracker.after_turn([PARCEL[0], *detour, PARCEL[1]], **whose)
    tracker.close()
    report_outcomes(memory, helped, succeeds)
    return helped


def report_outcomes(memory, helped, succeeds):
    for number, had_memory in helped.items():
        memory.set_outcome(f"c{number}", "success" if succeeds(number, had_memory) else "failure")


def test_a_planted_effect_is_found_and_none_is_not(memory, db, episodes):
    helped = run_traffic(memory, 90, lambda number, had_memory: had_memory or number % 3 == 0)

    found = episodes("impact", "--db", db, "--json").json
    given, held = found["with_memory"], found["held_out"]
    assert (found["finding"], found["outcomes"]) == ("helps", "supplied")
    assert 0 < found["interval"][0] < 2 / 3 < found["interval"][1]
    assert (given["conversations"], given["success_rate"]) == (sum(helped.values()), 1)
    assert (given["turns"], given["tool_errors"], held["tool_errors"]) == (1, 0, 1)
    assert given["tokens_added"] > held["tokens_added"] == 0

    report_outcomes(memory, helped, lambda number, _: number % 2)
    low, high = episodes("impact", "--db", db, "--json").json["interval"]
    assert low < 0 < high
    assert "too small to tell this from no effect" in episodes("impact", "--db", db).out


def test_a_small_sample_and_the_lack_of_a_holdout_are_said_plainly(make, tmp_path, episodes):
    memory = make()
    memory.extract(PARCEL)
    assert "holdout=0.1" in episodes("impact", "--db", tmp_path / "db").out

    run_traffic(memory, 12, lambda _, had_memory: had_memory)
    assert "The sample is too small to tell: one arm" in episodes("impact", "--db", tmp_path / "db").out


@pytest.mark.parametrize("pitfall", ["users come back", "the share changes"])
def test_the_interval_covers_no_effect_95_times_in_100(pitfall):
    generator = random.Random(0)

    def covers():
        arms = {False: [], True: []}
        for user in range(300):
            is_late = user % 2
            share = 0.5 if is_late and pitfall == "the share changes" else 0.15
            held_out = generator.random() < share
            succeeded = generator.random() < (0.8 if is_late else 0.3)
            trial = Trial("", "", f"u{user}", held_out, share, 0, None, None)
            arms[held_out] += [(trial, succeeded)] * (5 if pitfall == "users come back" else 1)
        (given, (low, high)), (held, (least, most)) = (
            impact._success_rate(arms[one]) for one in (False, True)
        )
        results = [
            impact.ArmResult.model_construct(success_rate=rate, interval=interval)
            for rate, interval in ((given, (low, high)), (held, (least, most)))
        ]
        below, above = impact._difference(*results)[1]
        return below < 0 < above

    assert 0.91 < sum(covers() for _ in range(300)) / 300 < 0.99
