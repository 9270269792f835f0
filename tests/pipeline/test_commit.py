"""What holds for every writer, because all go through one commit."""

import json
from datetime import timedelta

import pytest

from extractor import InputError
from extractor.testing import ScriptedModel
from tests.samples import PARCEL, PASSWORD, written


def test_finishing_a_task_again_keeps_a_persons_verdict_and_retirement(memory):
    episode = memory.task("Clean up", task_id="t").finish("Dropped the old tables")
    memory.update(episode.id, outcome="failure", state="retired")

    again = memory.task("Clean up", task_id="t").finish("Dropped some more")

    assert again.id == episode.id
    assert (again.outcome, again.outcome_source) == ("failure", "person")
    assert again.state == "retired"


def test_a_task_that_goes_on_after_pruning_overwrites_neither_its_episode_nor_its_lesson(make):
    memory = make()
    for goal in ("Rotate the keys", "Renew the certificate"):
        task = memory.task(goal, task_id="t")
        task.mistake(task.step("Began"), "Too early", lesson=f"Wait before you {goal.lower()}")
        task.finish("Done")
        memory.prune(keep_transcripts=timedelta())

    assert memory.count() == 2
    assert len(memory.lessons.list()) == 2


def test_a_tasks_outcome_rates_the_episodes_shown_in_it(make):
    memory = make()
    memory.task("Refactor the login").finish("All tests pass")
    with memory.task("Refactor the login") as task:
        (shown,) = memory.recall("Refactor the login", conversation_id=task.id).episodes
        task.finish("It broke", outcome="failure")
    assert memory.get(shown.id).usefulness < 0


def test_a_retirement_holds_for_both_halves_of_a_case_that_is_split(make):
    memory = make()
    (whole,) = memory.extract(PARCEL + PASSWORD).episodes
    memory.update(whole.id, state="retired")
    halves = [
        written(first_message=1, last_message=3),
        written(first_message=4, last_message=6, observation="A forgotten password kept them out."),
    ]

    make(ScriptedModel(halves), instructions="One case each.").reprocess()

    assert [episode.state for episode in memory.list()] == ["retired", "retired"]


def test_a_persons_verdict_stays_when_the_model_finds_nothing_the_second_time(make):
    memory = make()
    (episode,) = memory.extract(PARCEL).episodes
    memory.update(episode.id, outcome="failure")
    finds_nothing = ScriptedModel([])

    make(finds_nothing, instructions="Be strict.").reprocess()

    assert len(finds_nothing.requests) == 1
    assert memory.get(episode.id).outcome == "failure"


MALFORMED = {"subject": "tone", "context": None}
SOUND = {"subject": "carrier", "context": "parcels", "value": "a replacement", "message": 1, "stated": True}


@pytest.mark.parametrize(
    ("reply", "values"),
    [({"preferences": [MALFORMED, SOUND]}, ["a replacement"]), ("Sorry, here is some prose.", [])],
    ids=["one malformed", "no list"],
)
def test_trouble_with_preferences_is_noted_and_costs_no_episode(make, reply, values):
    memory = make(ScriptedModel(written(), reply), preferences=True)

    report = memory.extract(PARCEL, user="u1")

    assert report.status == "stored"
    assert len(report.episodes) == 1
    assert "preferences" in report.reason
    assert [preference.value for preference in memory.preferences.list("u1")] == values


def test_a_dry_run_counts_the_call_for_preferences(make):
    memory = make(preferences=True)
    logs = [{"id": "a", "user": "u1", "messages": PARCEL}, {"id": "b", "messages": PASSWORD}]
    assert memory.extract_many(logs, dry_run=True).calls == memory.extract_many(logs).calls == 3


@pytest.mark.parametrize("schema", [None, "episode"])
def test_an_edit_is_checked_against_the_schema_that_the_db_remembers(make, tmp_path, schema):
    fields = {
        "observation": {"type": "string"},
        "remedy": {"enum": ["resend", "refund"]},
        "note": {"type": "string"},
    }
    file = tmp_path / "case.json"
    file.write_text(json.dumps({"type": "object", "properties": fields}))
    writer = make(ScriptedModel({"observation": "A parcel was late.", "remedy": "resend"}), schema=file)
    (episode,) = writer.extract(PARCEL).episodes

    editor = make(schema=schema)
    with pytest.raises(InputError, match="remedy"):
        editor.update(episode.id, {"remedy": "banana"})
    assert editor.update(episode.id, {"remedy": "refund"}).content["remedy"] == "refund"


def test_a_contradicted_episode_is_written_again_once_and_the_models_verdict_is_counted(db, make):
    again = written(outcome="failure", result="It never came.", avoid="Trace it before you resend it.")
    memory = make(ScriptedModel(written(), written(), again), db=db)
    for name in ("right", "wrong"):
        memory.extract(PARCEL, conversation_id=name)

    memory.set_outcome("right", "success")
    memory.set_outcome("wrong", "failure")

    assert memory.drain().stored == 1
    assert memory.list(conversation_id="wrong")[0].avoid == "Trace it before you resend it."
    status = memory.status()
    assert (status.outcomes_agreed, status.outcomes_compared) == (1, 2)
    assert status.pending == 0


def test_waiting_to_be_written_again_does_not_keep_a_transcript_from_being_pruned(make):
    memory = make()
    memory.extract(PARCEL, conversation_id="c1")
    memory.set_outcome("c1", "failure")
    assert memory.conversation("c1").status == "pending"

    assert memory.prune(keep_transcripts=timedelta()).transcripts == 1
    assert memory.conversation("c1").status == "stored"
