from pydantic import BaseModel

from extractor.testing import ScriptedModel
from tests.samples import PARCEL, written
from tests.web.support import (
    bare_episode,
    edit_form,
    form_on,
    form_value,
    insert_bare,
    remember,
    reshipped,
    words_on,
)


def test_correcting_retiring_restoring_and_forgetting_reach_recall(folder_memory, connect):
    memory = folder_memory
    client = connect(memory)
    episode = remember(memory, PARCEL)

    def after(action, **form):
        assert client.post(f"/episodes/{episode.id}/{action}", data=form).status_code == 200
        found = memory.recall("my parcel is late")
        return len(found.episodes), len(found.warnings)

    assert after("outcome", outcome="failure") == (0, 1)
    assert after("retire") == (0, 0)
    assert after("restore") == (0, 1)
    assert after("forget") == (0, 0)
    assert memory.status().stored == 0


def test_what_changed_or_was_retired_meanwhile_is_not_approved(folder_memory, connect):
    client = connect(folder_memory)
    episode = remember(folder_memory, PARCEL)
    for change, words in (({"takeaway": "Theirs."}, "changed"), ({"state": "retired"}, "was retired")):
        form = {"seen": form_value(client.get(f"/episodes/{episode.id}"), "seen")}
        theirs = folder_memory.update(episode.id, **change)
        refused = client.post(f"/episodes/{episode.id}/approve", data=form)
        assert f"This episode {words} after you opened it" in refused.text
        assert folder_memory.get(episode.id) == theirs


def test_two_edits_merge_and_a_conflict_shows_both_texts(folder_memory, connect):
    client = connect(folder_memory)
    episode = remember(folder_memory, PARCEL)
    form = edit_form(client, episode)
    folder_memory.update(episode.id, {"result": "Their result.", "action": "Their action."})
    address = f"/episodes/{episode.id}/edit"

    refused = client.post(address, data=form | {"content.result": "My result."})
    assert refused.status_code == 409
    assert "My result. Saved meanwhile: Their result." in words_on(refused)
    assert "Their action.</textarea>" in refused.text

    for _ in range(2):
        assert "Saved" in words_on(client.post(address, data=form | {"takeaway": "Mine."}).raise_for_status())
    merged = folder_memory.get(episode.id)
    assert (merged.takeaway, merged.content["result"]) == ("Mine.", "Their result.")


def test_an_edit_that_was_masked_says_so(folder_memory, connect):
    client = connect(folder_memory)
    episode = remember(folder_memory, PARCEL)
    form = edit_form(client, episode) | {"takeaway": "Write to depot@example.com."}
    assert "details in it were masked" in client.post(f"/episodes/{episode.id}/edit", data=form).text


def test_forgetting_or_restoring_twice_does_it_once(make, connect):
    memory = make(ScriptedModel(written(result="I refunded 999 dollars.")))
    episode = memory.update(remember(memory, PARCEL).id, state="retired")
    client = connect(memory)
    for _ in range(2):
        assert "It is flagged as before" in client.post(f"/episodes/{episode.id}/restore").text
    for words in ("is forgotten", "is gone already"):
        answer = client.post(f"/episodes/{episode.id}/forget", data={"then": "/episodes?state=flagged"})
        assert words in answer.text
        assert answer.url.params["state"] == "flagged"


def test_a_link_cannot_make_the_page_claim_what_did_not_happen(folder_memory, connect):
    episode = remember(folder_memory, PARCEL)
    client = connect(folder_memory)
    address = f"/review?done=approved&of={episode.id}"
    assert "toast" not in client.get(address).text

    folder_memory.update(episode.id, approved=True)
    assert "toast" in client.get(address).text


def test_with_approved_only_on_the_blocked_episodes_wait_for_review(memory, connect):
    insert_bare(memory, [bare_episode(0), bare_episode(1, approved=True)])
    memory.approved_only = True
    page = connect(memory).get("/review")
    assert "That keeps 1 active episode out" in words_on(page)
    assert page.text.count("Unapproved episode") == 1


def test_a_withdrawn_lesson_can_be_reached_and_a_stale_verify_says_what_happened(folder_memory, connect):
    lesson = folder_memory.lessons.add("A parcel is late", do="Wait.", source="Handbook")
    folder_memory.lessons.withdraw(lesson.id)
    client = connect(folder_memory)
    assert lesson.id in client.get("/lessons?state=withdrawn").text
    stale = client.post(f"/lessons/{lesson.id}/verify")
    assert stale.status_code == 409
    assert "so it cannot be verified. A person withdrew it." in words_on(stale)
    assert "Restored the lesson" in words_on(client.post(f"/lessons/{lesson.id}/restore"))


def test_an_edit_takes_json_fields_keeps_a_refused_draft_and_ignores_line_endings(make, connect):
    class Case(BaseModel):
        problem: str
        parts: list[str]

    memory = make(ScriptedModel({"problem": "A parcel was late.", "parts": ["box"]}), schema=Case)
    episode = memory.update(remember(memory, PARCEL).id, {"problem": "Late.\nVery."}, tags=["a, b"])
    client = connect(memory)

    def save(parts):
        form = edit_form(client, episode) | {"content.problem": "Late.\r\nVery.", "content.parts": parts}
        return client.post(f"/episodes/{episode.id}/edit", data=form)

    for wrong in ("box, lid", "7"):
        refused = save(wrong)
        assert refused.status_code == 422
        assert f"{wrong}</textarea>" in refused.text
    assert save('["box", "lid"]').status_code == 200
    saved = memory.get(episode.id)
    assert (saved.content, saved.tags) == ({"problem": "Late.\nVery.", "parts": ["box", "lid"]}, ["a, b"])


def test_saving_again_after_a_conflict_overwrites_no_other_step(folder_memory, connect):
    episode = remember(folder_memory, reshipped(7))
    client = connect(folder_memory)
    address = f"/episodes/{episode.id}/edit"
    form = edit_form(client, episode)
    second = [name for name in form if name.startswith("step.")][1]
    client.post(address, data=form | {f"drop.{second}": "on"})
    theirs = folder_memory.get(episode.id).steps

    refused = client.post(address, data=form | {second: 'file_report({"urgent": true})', "takeaway": "Mine."})
    assert 'You wrote: file_report({"urgent": true})' in words_on(refused)
    client.post(address, data=form_on(refused)).raise_for_status()
    saved = folder_memory.get(episode.id)
    assert (len(theirs), saved.steps, saved.takeaway) == (3, theirs, "Mine.")


def test_tags_are_stored_once_and_found_with_a_stray_space(folder_memory, connect):
    episode = remember(folder_memory, PARCEL, user="ann")
    client = connect(folder_memory)
    client.post(f"/episodes/{episode.id}/edit", data=edit_form(client, episode) | {"tags": "late, late ,vip"})
    assert folder_memory.get(episode.id).tags == ["late", "vip"]
    assert episode.id in client.get("/episodes", params={"tag": "vip ", "user": " ann"}).text
