import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from extractor.testing import ScriptedModel
from tests.samples import PARCEL, PASSWORD, chat, tool_use, written
from tests.web.support import ONLY_ACME, remember

MARKUP = (
    "<script>document.title='ran'</script><img src=x onerror=alert(1)></textarea></pre>\"><b id=got>{{7*7}}"
)

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("TEST_REQUIRE_SERVICES") else pytest.skip)(
            "there is no Chromium on PATH"
        )
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    """A script error, a blocked resource or a breach of the content policy fails the test."""
    page, complaints = browser.new_page(), []
    page.on("console", lambda message: complaints.append(message.text) if message.type == "error" else None)
    page.on("pageerror", lambda error: complaints.append(error.message))
    yield page
    page.close()
    assert complaints == []


def press_button(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).click()


def try_it(page, situation):
    page.get_by_role("navigation").get_by_role("link", name="Try it").click()
    page.get_by_label("Situation").fill(situation)
    press_button(page, "Recall")


def test_searching_editing_and_approving_an_episode_changes_recall(folder_memory, serve, page):
    remember(folder_memory, PARCEL, scope="acme")
    remember(folder_memory, PASSWORD, scope="acme")
    folder_memory.approved_only = True
    page.goto(serve(folder_memory, f"{ONLY_ACME}:acme"))
    page.get_by_label("Token").fill(ONLY_ACME)
    press_button(page, "Sign in")
    try_it(page, "my parcel is late")
    expect(page.get_by_text("Nothing would be recalled")).to_be_visible()

    page.get_by_role("link", name="Episodes", exact=True).click()
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_role("searchbox").fill("parcel")
    press_button(page, "Search")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.locator("tbody a").click()
    expect(page.locator("mark").first).to_have_text(PARCEL[0]["content"])
    page.get_by_role("link", name="Edit").click()
    page.get_by_label("Action").fill("I reshipped it by express.")
    press_button(page, "Save")
    press_button(page, "Approve")

    try_it(page, "my parcel is late")
    expect(page.locator("#prompt")).to_contain_text("- action: I reshipped it by express.")
    assert (
        page.locator("#prompt").text_content()
        == folder_memory.recall("my parcel is late", scope="acme").as_prompt()
    )


def test_the_review_queue_works_from_the_keyboard(make, serve, page):
    memory = make(ScriptedModel(written(result="I refunded 999 dollars.")))
    older, newer = (remember(memory, PARCEL, conversation_id=name) for name in "ab")
    wrong, right = (memory.lessons.add("A parcel is late", do=do, source="us") for do in ("Wait.", "Reship."))
    page.goto(f"{serve(memory)}/review")

    def press(*keys):
        expect(page.locator(":focus")).to_have_count(1)
        with page.expect_navigation():
            for key in keys:
                page.keyboard.press(key)

    press("j", "r")
    press("a")
    press("r", "Enter")
    press("e")
    page.get_by_label("Result").fill("I sent a replacement.")
    press("Control+Enter")
    press("a")
    expect(page.get_by_text("Nothing waits for review")).to_be_visible()
    assert [memory.lessons.get(lesson.id).state for lesson in (right, wrong)] == ["verified", "withdrawn"]
    kept = memory.get(newer.id)
    assert (memory.get(older.id).state, kept.state, kept.approved) == ("retired", "active", True)
    assert kept.content["result"] == "I sent a replacement."

    with page.expect_navigation():
        page.get_by_role("switch").press("Space")
    assert memory.approved_only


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

    def is_inert():
        assert page.locator("#got, body script, main img, [onerror]").count() == 0
        return page.title() != "ran"

    page.goto(f"{url}/episodes/{episode.id}")
    expect(page.locator("#m1 .text")).to_have_text(f"My parcel is late {MARKUP}")
    assert is_inert()
    for path in ("/", "/episodes", "/review", f"/lessons/{lesson.id}", f"/episodes/{episode.id}?edit=true"):
        page.goto(url + path)
        assert is_inert() and MARKUP[:30] in page.locator("main").inner_text()
    expect(page.get_by_label("Observation")).to_have_value(episode.content["observation"])
    try_it(page, f"My parcel is late {MARKUP}")
    expect(page.get_by_role("article", name="Example")).to_contain_text(MARKUP)
    assert is_inert()
