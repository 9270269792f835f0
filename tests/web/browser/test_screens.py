import json

import pytest
from playwright.sync_api import expect

from tests.provider import MODEL, refusal
from tests.samples import PARCEL, PASSWORD, chat, records, tool_use
from tests.web.browser.hands import click, follow, press, settle, sign_in, try_it
from tests.web.support import ONLY_ACME, lesson_from, remember, reshipped

MARKUP = (
    "<script>document.title='ran'</script><img src=x onerror=alert(1)></textarea></pre>\"><b id=got>{{7*7}}"
)


def test_searching_editing_and_approving_an_episode_changes_recall(folder_memory, serve, page):
    remember(folder_memory, PARCEL, scope="acme")
    remember(folder_memory, PASSWORD, scope="acme")
    folder_memory.approved_only = True
    page.goto(serve(folder_memory, f"{ONLY_ACME}:acme"))
    sign_in(page, ONLY_ACME)
    try_it(page, "my parcel is late")
    expect(page.get_by_text("Nothing would be recalled")).to_be_visible()

    page.get_by_role("link", name="Episodes", exact=True).click()
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_role("searchbox").fill("parcel")
    follow(page, page.get_by_role("button", name="Search").click)
    expect(page.locator("tbody tr")).to_have_count(1)
    page.locator("tbody a").click()
    expect(page.locator("mark").first).to_have_text(PARCEL[0]["content"])
    follow(page, page.get_by_role("link", name="Edit").click)
    page.get_by_role("textbox", name="Action").fill("I reshipped it by express.")
    click(page, "Save")
    click(page, "Approve")

    try_it(page, "my parcel is late")
    expect(page.locator("#prompt")).to_contain_text("- action: I reshipped it by express.")
    assert (
        page.locator("#prompt").text_content()
        == folder_memory.recall("my parcel is late", scope="acme").as_prompt()
    )


def test_what_a_person_wrote_reaches_another_users_prompt(make, serve, page):
    memory = make("verbatim")
    messages = chat("My parcel is late.", "I have refunded it.", "And now?", "A new one is on its way.")
    episode = remember(memory, messages, user="ann", outcome="success")
    page.goto(f"{serve(memory)}/episodes/{episode.id}?edit=true")
    page.get_by_label("Drop step 1").check()
    page.get_by_role("textbox", name="Step 2").fill("I traced it first.")
    page.get_by_label("Result").fill("It went to the wrong depot.")
    click(page, "Save")
    expect(page.locator("#shared")).to_contain_text("I traced it first.")
    expect(page.locator("#shared")).not_to_contain_text("refunded")

    page.get_by_role("button", name="Failure").focus()
    press(page, "Control+Enter")
    expect(page.get_by_text("Recalled as a warning")).to_be_visible()
    expect(page.locator("#shared")).to_contain_text("It went to the wrong depot.")
    before = memory.get(episode.id)
    click(page, "Retire")
    click(page, "Restore")
    assert memory.get(episode.id) == before


def test_double_clicks_do_one_thing_and_the_lists_filter_is_kept(folder_memory, serve, page):
    remember(folder_memory, PARCEL)
    remember(folder_memory, PASSWORD)
    page.goto(f"{serve(folder_memory)}/episodes?search=parcel")
    follow(page, page.locator("tbody a").click)
    follow(page, page.get_by_role("link", name="Edit").click)
    page.get_by_label("Takeaway").fill("Trace it.")
    page.get_by_role("button", name="Save").dblclick()
    settle(page)
    expect(page.get_by_role("status")).to_contain_text("Saved")
    page.get_by_text("Forget…").click()
    page.get_by_role("button", name="Forget for good").dblclick()
    expect(page.get_by_role("status")).to_contain_text("forgotten")
    expect(page.get_by_role("searchbox")).to_have_value("parcel")
    assert folder_memory.count() == 1


def test_a_dropped_file_is_read_priced_queued_and_seen_through_trouble(make, groq, serve, page):
    groq.script = lambda *_: refusal(429, "rate_limit_exceeded", "Please try again in 4m.")
    memory = make(MODEL)
    page.goto(serve(memory))
    follow(page, page.get_by_role("link", name="Add a file").click)
    dropped = page.evaluate_handle(
        """text => {
            const drop = new DataTransfer();
            drop.items.add(new File([text], "log.json"));
            return drop;
        }""",
        json.dumps(records(2)),
    )
    page.dispatch_event("main", "drop", {"dataTransfer": dropped})
    expect(page.get_by_text("at list price")).to_be_visible()
    click(page, "Queue 2 conversations")
    follow(page, page.get_by_role("link", name="Watch the queue").click)
    with memory.worker():
        expect(page.get_by_role("alert")).to_contain_text("HTTP 429")
        groq.script = None
        click(page, "Try now")
        expect(page.get_by_text("2 conversations gave episodes")).to_be_visible()


def test_nothing_overflows_on_a_phone_with_large_text(folder_memory, serve, page):
    episode = remember(folder_memory, PARCEL, user="ann")
    url = serve(folder_memory)
    page.set_viewport_size({"width": 360, "height": 740})
    page.context.new_cdp_session(page).send("Page.setFontSizes", {"fontSizes": {"standard": 28}})
    for path in (
        "/",
        "/episodes",
        f"/episodes/{episode.id}",
        "/review",
        "/add",
        "/try",
        "/retire?search=parcel",
    ):
        page.goto(url + path)
        assert page.evaluate("parseFloat(getComputedStyle(document.body).fontSize)") > 24
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path


def test_a_transcript_full_of_html_is_shown_as_text(make, serve, page):
    memory = make("verbatim")
    messages = [
        *chat(f"My parcel is late {MARKUP}"),
        *tool_use(MARKUP, MARKUP, note=MARKUP),
        *chat(MARKUP, MARKUP),
    ]
    names = {"conversation_id": MARKUP, "scope": MARKUP, "user": MARKUP}
    episode = remember(memory, messages, metadata={MARKUP: MARKUP}, outcome="success", **names)
    memory.update(episode.id, tags=[MARKUP])
    memory.feedback(episode.id, True, conversation_id=MARKUP)
    lesson = memory.lessons.add(MARKUP, do=MARKUP, source=MARKUP, scope=MARKUP)
    url = serve(memory)

    def assert_inert():
        assert page.locator("#got, body script, main img, [onerror]").count() == 0
        assert page.title() != "ran"

    page.goto(f"{url}/episodes/{episode.id}")
    expect(page.locator("#m1 .text")).to_have_text(f"My parcel is late {MARKUP}")
    assert_inert()
    for path in ("/", "/episodes", "/review", f"/lessons/{lesson.id}", f"/episodes/{episode.id}?edit=true"):
        page.goto(url + path)
        assert_inert()
        assert MARKUP[:30] in page.locator("main").inner_text()
    expect(page.get_by_label("Observation")).to_have_value(episode.content["observation"])
    press(page, "Control+Enter")
    assert_inert()
    try_it(page, f"My parcel is late {MARKUP}")
    expect(page.get_by_role("article", name="Example")).to_contain_text(MARKUP)
    assert_inert()


@pytest.mark.parametrize(("choice", "kept"), [("Keep both", 2), ("Replace the stored ones", 1)])
def test_a_second_export_that_numbers_from_1_replaces_nothing_unasked(
    folder_memory, serve, page, choice, kept
):
    folder_memory.extract(PARCEL, conversation_id="1")
    page.goto(f"{serve(folder_memory)}/add")
    export = json.dumps([{"id": "1", "messages": PASSWORD}, {"id": "2", "messages": []}]).encode()
    page.locator("[type=file]").set_input_files(
        {"name": "b.json", "mimeType": "text/plain", "buffer": export}
    )
    expect(page.get_by_text("Different conversations are stored under 1 id")).to_be_visible()
    expect(page.get_by_text("Skipped: 1")).to_be_visible()
    page.get_by_label("Where an id is in use").select_option(label=choice)
    settle(page)
    click(page, "Queue 1 conversation")
    folder_memory.drain()
    assert folder_memory.status().stored == kept


def test_a_corrected_step_stays_corrected_and_in_view_after_failure_is_set(folder_memory, serve, page):
    episode = remember(folder_memory, reshipped(7), user="ann")
    page.goto(f"{serve(folder_memory)}/episodes/{episode.id}?edit=true")
    page.get_by_label("Drop step 4").check()
    page.get_by_role("textbox", name="Step 2").fill('file_loss_report({"signed": true})')
    page.get_by_label("Avoid").fill("Do not reship before the report is signed.")
    click(page, "Save")
    click(page, "Failure")
    expect(page.locator("code", has_text="file_loss_report")).to_be_visible()
    expect(page.locator("#shared")).to_contain_text("before the report is signed")
    expect(page.locator("#shared")).not_to_contain_text("on its way")


def test_saving_again_after_somebody_dropped_a_step_changes_no_other(folder_memory, serve, page):
    messages = chat(
        "My parcel is late.", "I will look.", "And?", "I traced it.", "And now?", "I sent another."
    )
    episode = remember(folder_memory, messages)
    other = page.context.new_page()
    url = serve(folder_memory)
    for tab in (page, other):
        tab.goto(f"{url}/episodes/{episode.id}?edit=true")
    other.get_by_label("Drop step 1").check()
    click(other, "Save")
    page.get_by_role("textbox", name="Step 1").fill("I will ask the depot.")
    page.get_by_role("textbox", name="Step 3").fill("I refunded it.")
    click(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("Somebody else changed")
    click(page, "Save")
    assert [step.text for step in folder_memory.get(episode.id).steps] == ["I traced it.", "I refunded it."]


def test_the_confirmation_of_forget_names_a_verified_lesson(folder_memory, make, serve, page):
    lesson, _ = lesson_from(folder_memory, make)
    folder_memory.lessons.verify(lesson.id)
    page.goto(f"{serve(folder_memory)}/episodes/{lesson.supporting[0]}")
    page.get_by_text("Forget…").click()
    expect(page.locator(".confirm[open]")).to_contain_text("verified lesson A parcel is late")
