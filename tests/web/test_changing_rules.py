from tests.samples import PARCEL, PASSWORD, on_disk
from tests.web.support import ONLY_ACME, contradiction, form_value, lesson_from, remember, reshipped, words_on


def test_retiring_by_phrase_previews_takes_a_reason_and_is_undone_together(memory, connect):
    for user in ("ann", "bob", "bob"):
        remember(memory, reshipped(memory.count()), user=user)
    remember(memory, PASSWORD, user="bob")
    client = connect(memory)
    asked = {"search": "file_report ", "user": "bob"}
    preview = client.get("/retire", params=asked)
    assert "Retire 2 episodes and 0 lessons" in words_on(preview)
    form = asked | {"seen": form_value(preview, "seen"), "reason": "Reports are automatic now."}

    remember(memory, reshipped(9), user="bob")
    changed = client.post("/retire", data=form)
    assert (changed.status_code, memory.status().retired) == (409, 0)

    done = client.post("/retire", data=form | {"seen": form_value(changed, "seen")})
    assert "Retired 3 episodes and 0 lessons. Undo" in words_on(done)
    assert {episode.state_reason for episode in memory.list(state="retired")} == {form["reason"]}
    assert "3 retired" in words_on(client.get("/"))
    client.post(f"/retirements/{done.url.params['of']}/restore")
    assert memory.status().retired == 0


def test_a_limited_token_cannot_settle_or_restore_in_another_scope(folder_memory, connect):
    contradiction(folder_memory, "rival")
    client = connect(folder_memory, ONLY_ACME)
    assert client.post("/contradictions/c-1/retire").status_code == 404
    retired = folder_memory.retire("30 days", scope="rival")
    assert client.post(f"/retirements/{retired.id}/restore").status_code == 404
    assert "Retired" not in words_on(client.get(f"/review?done=retired&of={retired.id}"))
    assert folder_memory.status().retired == 2


def test_a_limited_token_that_lands_in_another_scope_is_taken_to_its_own(folder_memory, connect):
    page = connect(folder_memory, ONLY_ACME).get("/review?scope=rival")
    assert (page.status_code, page.url.path, page.url.params["scope"]) == (200, "/review", "acme")
    assert "a scope that this token does not open" in page.text


def test_a_fact_is_pinned_from_its_page(folder_memory, connect):
    fact = folder_memory.lessons.add("A refund is due", do="Allow 14 days", source="Policy")
    client = connect(folder_memory)
    assert "Pin to every block" in client.post(f"/lessons/{fact.id}/verify").text
    assert "Unpin" in client.post(f"/lessons/{fact.id}/pin").text
    assert "Allow 14 days" in folder_memory.recall("I forgot my password").as_prompt()


def test_forgetting_names_the_verified_lesson_that_goes_too(folder_memory, make, connect):
    lesson, _ = lesson_from(folder_memory, make)
    folder_memory.lessons.verify(lesson.id)
    page = connect(folder_memory).get(f"/episodes/{lesson.supporting[0]}")
    assert "It also erases the verified lesson A parcel is late" in words_on(page)


def test_a_rejected_lesson_that_returns_is_marked(folder_memory, make, connect):
    lesson, writer = lesson_from(folder_memory, make)
    folder_memory.lessons.withdraw(lesson.id)
    remember(folder_memory, PARCEL, conversation_id="later")
    writer.lessons.consolidate()
    assert "A person rejected a lesson like it : Send another" in words_on(
        connect(folder_memory).get("/review")
    )


def test_lessons_says_that_approved_only_holds_hypotheses_back(folder_memory, connect):
    client = connect(folder_memory)
    assert "held back" not in client.get("/lessons").text
    folder_memory.approved_only = True
    assert "a hypothesis is held back" in client.get("/lessons").text


def test_an_episode_lists_what_its_conversation_was_shown_and_try_it_says_why_not(folder_memory, connect):
    earlier = remember(folder_memory, PARCEL, conversation_id="earlier")
    folder_memory.recall("My parcel is late", conversation_id="later")
    later = remember(folder_memory, PARCEL, conversation_id="later")
    client = connect(folder_memory)
    page = client.get(f"/episodes/{later.id}").text
    assert earlier.id in page.partition("What its conversation was shown")[2]
    assert (
        "Duplicate"
        in words_on(client.post("/try", data={"situation": "My parcel is late"})).partition("Near misses")[2]
    )


def test_a_lesson_that_a_conversation_was_shown_is_listed_moved_and_forgotten(
    make, connect, episodes, tmp_path
):
    memory = make("verbatim")
    fact = memory.lessons.add("A parcel is late", do="Trace it first", source="Handbook")
    for name in ("now", "never-stored"):
        memory.recall(PARCEL[:1], conversation_id=name, user="ann")
    (episode,) = memory.extract(PARCEL, conversation_id="now", user="ann").episodes
    page = connect(memory).get(f"/episodes/{episode.id}").text
    assert fact.id in page.partition("What its conversation was shown")[2]

    memory.export_to(tmp_path / "export.jsonl")
    make(db=tmp_path / "other").import_from(tmp_path / "export.jsonl")
    assert "Trace it first" in episodes("show", "now", "--db", "other").out
    memory.forget(scope="default")
    assert not on_disk(tmp_path / "db", "never-stored")
