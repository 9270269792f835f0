import json
import subprocess
import sys
from datetime import datetime, timedelta

import pytest
from pydantic import BaseModel

from extractor.testing import ScriptedModel
from tests.provider import refusal
from tests.samples import PARCEL, SUPPORT, chat, start, write_lines

COMPLAINT = "My parcel is late and has not arrived"


def test_logs_are_extracted_once_and_can_be_listed_recalled_and_shown(episodes, groq):
    first = episodes("extract", SUPPORT, "--json")
    assert (first.code, first.json["stored"], first.json["episodes"]) == (0, 5, 5)
    assert first.json["input_tokens"] > 0
    assert "5 unchanged" in episodes("extract", SUPPORT).out
    assert len(groq.requests) == 5

    listed = episodes("list", "--json").lines
    found = episodes("recall", COMPLAINT, "--json").json
    assert len(listed) == 5
    assert (
        found["episodes"][0].items()
        >= {name: listed[-1][name] for name in ("id", "content", "steps")}.items()
    )
    assert found["warnings"][0]["conversation_id"] == "missed-birthday"
    assert "track_parcel" in found["prompt"]
    assert "send_replacement" in episodes("show", listed[-1]["id"]).out
    assert "[EMAIL_1]" in episodes("show", "double-charge").out
    assert listed[0]["id"] in episodes("list").out
    assert "WHY" in episodes("recall", COMPLAINT).out
    assert episodes("status", "--json").json["stored"] == 5
    assert episodes("recall", "--conversations", SUPPORT, "--json").lines[-1]["id"] == "wrong-size"


def test_a_bad_line_is_named_and_the_rest_goes_on(episodes, tmp_path):
    log = tmp_path / "log.jsonl"
    good = [json.dumps({"id": name, "messages": PARCEL}) for name in "ab"]
    log.write_text(f'{good[0]}\n{{"messages": [\n{good[1]}\n')
    done = episodes("extract", log, "--model", "verbatim", "--json")
    assert (done.code, done.json["stored"], done.json["failed"]) == (1, 2, 1)
    assert "log.jsonl:2" in done.err


def test_a_refused_key_exits_2_and_accounts_for_everything(episodes, groq):
    groq.script = lambda *_: refusal(401, "invalid_api_key")
    done = episodes("extract", SUPPORT, "--json")
    assert (done.code, done.json["pending"]) == (2, 5)
    assert "refused the API key" in done.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["extract", "missing.jsonl"], "missing.jsonl"),
        (["list", "--since", "soon"], "'soon' is not a time"),
        (["list", "--outcome", "great"], "outcomes"),
        (["list", "--db", "mysql://host/db"], "postgresql://"),
        (["show", "nothing"], "no episode, lesson, conversation or task nothing"),
        (["recall"], "Give one of"),
        (["worker"], "GROQ_API_KEY"),
        (["worker", "--app", "nowhere:memory"], "Cannot load --app"),
        (["forget", "--user", "u1"], "--yes"),
        (["submit", SUPPORT, "--after", "10"], "needs a unit"),
    ],
)
def test_a_wrong_call_exits_2_with_its_cause(episodes, arguments, cause):
    done = episodes(*arguments)
    assert done.code == 2
    assert cause in done.err
    assert not done.out


def test_flags_beat_the_environment_which_beats_the_file(episodes, tmp_path, monkeypatch):
    (tmp_path / "episodes.toml").write_text('model = "verbatim"\ndb = "from-file"\nscope = "shop"\n')
    episodes("extract", SUPPORT)
    monkeypatch.setenv("EPISODES_DB", "from-env")
    episodes("extract", SUPPORT)
    episodes("extract", SUPPORT, "--db", "from-flag")
    assert sorted(path.name for path in tmp_path.glob("from-*")) == ["from-env", "from-file", "from-flag"]
    assert episodes("list", "--json").json["scope"] == "shop"

    (tmp_path / "episodes.toml").write_text('modle = "local"\n')
    assert "modle" in episodes("list").err


def test_looking_and_estimating_create_nothing(episodes, tmp_path):
    assert episodes("list").code == episodes("status").code == 0
    assert episodes("extract", SUPPORT, "--dry-run", "--json").json["cost"] > 0
    assert list(tmp_path.iterdir()) == []


def test_submit_and_a_worker_configured_in_code(episodes, tmp_path):
    (tmp_path / "shop_app.py").write_text(
        "from extractor import EpisodeManager\nmemory = EpisodeManager('verbatim', db='shop')\n"
    )
    assert episodes("submit", SUPPORT, "--db", "shop", "--json").json["pending"] == 5
    assert "No worker is alive" in episodes("status", "--db", "shop").err
    done = episodes("worker", "--app", "shop_app:memory", "--until-idle", "--json")
    assert (done.code, done.json["stored"]) == (0, 5)


def test_a_conversation_that_waits_for_quiet_is_explained_and_can_be_drained(episodes):
    episodes("submit", SUPPORT, "--after", "10m")
    idle = episodes("worker", "--model", "verbatim", "--until-idle", "--json")
    assert (idle.code, idle.json["pending"]) == (1, 5)
    assert "--drain" in idle.err
    drained = episodes("worker", "--model", "verbatim", "--drain", "--json")
    assert (drained.code, drained.json["stored"]) == (0, 5)


def test_reprocess_says_what_other_scopes_hold(episodes):
    episodes("extract", SUPPORT, "--model", "verbatim", "--scope", "shop")
    assert "Other scopes hold 5 more" in episodes("reprocess", "--model", "verbatim", "--force").err


def test_reprocess_previews_and_retry_requeues(episodes, groq):
    episodes("extract", SUPPORT, "--model", "verbatim")
    assert "OLD" in episodes("reprocess", "--preview", 1).out
    assert {line["model"] for line in episodes("list", "--json").lines} == {"verbatim"}

    groq.script = lambda *_: "No JSON today."
    assert episodes("reprocess", "--until", "2026-03-03T00:00Z", "--json").json["failed"] == 1
    assert "late-parcel" in episodes("status").out
    assert episodes("retry", "--json").json == {"requeued": 1}


def test_a_missing_key_does_not_replace_what_a_hosted_model_wrote(episodes, groq, monkeypatch):
    episodes("extract", SUPPORT)
    before = episodes("list", "--json").lines
    monkeypatch.delenv("GROQ_API_KEY")

    again = episodes("extract", SUPPORT, "--json")
    assert again.json["unchanged"] == 5
    assert episodes("list", "--json").lines == before


def test_an_episode_is_corrected_reviewed_and_forgotten_and_the_rest_is_exported(episodes):
    episodes("extract", SUPPORT, "--model", "verbatim")
    name = episodes("recall", COMPLAINT, "--json").json["episodes"][0]["id"]

    edited = episodes("edit", name, "--set", "result=Resent.", "--tag", "vip", "--json").json
    assert edited["content"]["result"] == "Resent."
    assert [line["id"] for line in episodes("list", "--tag", "vip", "--json").lines] == [name]
    assert episodes("retire", name, "--json").json["state"] == "retired"
    assert episodes("restore", name, "--json").json["state"] == "active"
    assert episodes("feedback", name, "--unhelpful", "--json").json["usefulness"] < 0
    assert episodes("review", "--approved-only", "--json").json["approved_only"]
    episodes("approve", name)
    assert len(episodes("recall", "--recent", "-k", 9, "--json").json["episodes"]) == 1
    corrected = episodes("set-outcome", "late-parcel", "failure", "--json").json
    assert corrected["episodes"][0]["outcome"] == "failure"
    assert episodes("forget", "--conversation", "late-parcel", "--yes", "--json").json["episodes"] == 1
    assert episodes("prune", "--keep-transcripts", "0d", "--json").json["transcripts"] == 4

    episodes("export", "all.jsonl")
    assert episodes("import", "all.jsonl", "--db", "copy").code == 0
    copied = episodes("list", "--db", "copy", "--json").lines
    assert len(copied) == 4
    assert copied == episodes("list", "--json").lines


def test_past_work_is_found_by_day_by_topic_and_by_task(episodes, make):
    memory = make(db=".episodes")
    noon = datetime.now().astimezone().replace(hour=12)
    memory.extract(PARCEL, conversation_id="earlier", ended_at=noon - timedelta(1))
    with memory.task("Refactor the auth module", task_id="auth-1", scope="eng") as task:
        task.mistake(task.step("Run the tests"), "Broke the fixtures", lesson="Update fixtures first")

    for until in ("today", "yesterday"):
        done = episodes("list", "--since", "yesterday", "--until", until, "--all-scopes", "--json")
        assert [line["conversation_id"] for line in done.lines] == ["earlier"]
    assert episodes("lessons", "auth", "--scope", "eng", "--json").json["do"] == "Update fixtures first"
    assert "caused by auth-1#plan" in episodes("show", "auth-1").out
    entries = episodes("show", "auth-1", "--json").json["task"]["entries"]
    assert [entry["kind"] for entry in entries] == ["plan", "step", "mistake", "result"]

    fact = episodes(
        "add-lesson", "A refund is asked for", "--do", "Check the date", "--source", "policy", "--json"
    ).json
    assert fact["id"] in episodes("review").out
    assert episodes("approve", fact["id"], "--json").json["state"] == "verified"


def test_show_gives_a_schemas_fields_beside_the_episodes_own_of_the_same_name(episodes, make):
    class Delivery(BaseModel):
        state: str
        steps: str

    memory = make(ScriptedModel({"state": "late", "steps": "sent a replacement"}), schema=Delivery)
    (episode,) = memory.extract(PARCEL).episodes
    memory.update(episode.id, state="retired")
    shown = " ".join(episodes("show", episode.id, "--db", "db").out.split())

    assert "state retired:" in shown
    assert "state late" in shown
    assert "steps sent a replacement" in shown


def test_thoughts_that_a_person_wrote_are_not_shown_as_inferred(episodes, make):
    (episode,) = make().extract(PARCEL).episodes
    assert "(inferred)" in episodes("show", episode.id, "--db", "db").out

    edited = episodes("edit", episode.id, "--set", "thoughts=It was lost.", "--db", "db").out
    assert "It was lost." in edited
    assert "(inferred)" not in edited


def test_stored_text_cannot_drive_the_terminal(episodes, tmp_path):
    log = write_lines(
        tmp_path / "log.jsonl",
        [{"id": "c", "messages": chat("\x1b[2J [bold]Help[/x] me", "I have done it.")}],
    )
    episodes("extract", log, "--model", "verbatim")
    for shown in (episodes("list").out, episodes("show", "c").out):
        assert "\x1b" not in shown
        assert "[bold]Help[/x]" in shown


def test_help_and_import_load_nothing_heavy_and_create_nothing(tmp_path, episodes):
    script = (
        "import sys, extractor.cli; print([m for m in ('langchain_core', 'sqlalchemy', 'numpy', "
        "'pydantic') if m in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == "[]"
    assert list(tmp_path.iterdir()) == []
    assert episodes("--version").out.startswith("episodes 0.")


def test_a_flag_is_not_shown_as_taking_a_value(episodes):
    for command, flag in (([], "--version"), (["extract"], "--dry-run")):
        shown = episodes(*command, "--help").out
        assert flag in shown
        assert "bool" not in shown


def test_a_listing_survives_a_console_with_a_legacy_code_page(make, tmp_path, monkeypatch):
    make("verbatim").extract(
        [("user", "My parcel is late \U0001f621"), ("assistant", "I have sent another.")]
    )
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    with start("list", "--db", tmp_path / "db", encoding="cp1252") as listing:
        out, _ = listing.communicate()
    assert listing.returncode == 0
    assert "My parcel is late ?" in out


def test_slips_that_would_do_nothing_or_overspend_are_named(episodes, make):
    make("verbatim", db=".episodes").extract(PARCEL, conversation_id="c", scope="shop")
    assert "Is it in another?" in episodes("forget", "--conversation", "c", "--yes").err
    assert "leave out --batch and --max-cost" in episodes("reprocess", "--preview", 1, "--max-cost", 1).err
    assert episodes("reindex", "--json").json == {"episodes": 1}
