import re

import pytest
from playwright.sync_api import expect

from extractor.testing import ScriptedModel
from tests.samples import PARCEL, wait_for, written
from tests.web.browser.hands import click, follow, go_back, holds, press, with_cache_on_and_off
from tests.web.support import contradiction, remember


@pytest.fixture
def inventive(make):
    return make(ScriptedModel(written(result="I refunded 999 dollars.")))


@pytest.fixture
def cards(inventive):
    """Flagged episodes, in the order of the queue."""
    for number in range(8):
        remember(inventive, PARCEL, conversation_id=f"c{number}")
    return inventive.list()


def approved(memory):
    return [episode.id for episode in memory.list(approved=True)]


def test_the_queue_works_from_the_keyboard(inventive, serve, page):
    memory = inventive
    older, newer = (remember(memory, PARCEL, conversation_id=name) for name in "ab")
    wrong, right = (memory.lessons.add("A parcel is late", do=do, source="us") for do in ("Wait.", "Reship."))
    page.goto(f"{serve(memory)}/review")

    press(page, "j", "r")
    press(page, "a")
    press(page, "r")
    follow(page, lambda: page.keyboard.press("e"))
    page.get_by_label("Result").fill("I sent a replacement.")
    press(page, "Control+Enter")
    expect(page.locator(".queued")).not_to_contain_text("999")
    press(page, "a")
    expect(page.get_by_text("Nothing waits for review")).to_be_visible()
    assert [memory.lessons.get(lesson.id).state for lesson in (right, wrong)] == ["verified", "withdrawn"]
    assert memory.get(older.id).state == "retired"
    assert approved(memory) == [newer.id]

    page.get_by_role("switch").focus()
    press(page, "Control+Enter")
    assert memory.approved_only


@with_cache_on_and_off
def test_back_returns_to_the_card_that_was_opened(inventive, cards, serve, page, has_cache):
    page.goto(f"{serve(inventive)}/review")
    press(page, *"jjjjj")
    follow(page, lambda: page.keyboard.press("o"))
    go_back(page, until=f"document.activeElement.dataset.place?.includes('{cards[5].id}')")
    holds(page, f"window.wasCached === {str(has_cache).lower()}")
    page.keyboard.press("a")
    wait_for(lambda: approved(inventive))
    assert approved(inventive) == [cards[5].id]


def test_a_key_does_nothing_to_a_card_that_is_out_of_view_or_leaving_it(inventive, cards, serve, page):
    page.goto(f"{serve(inventive)}/review")
    page.evaluate("scrollTo(0, 900)")
    press(page, "a")
    expect(page.get_by_role("status")).to_contain_text("Nothing was done")
    page.evaluate("scrollTo(0, 0)")
    # Nothing may follow on this page: Chromium goes on animating the scroll, even after a reload.
    press(page, "PageDown", "a")
    assert approved(inventive) == []


def test_a_key_acts_once_and_can_be_undone(inventive, cards, serve, page):
    page.goto(f"{serve(inventive)}/review")
    # The second press comes when it is most dangerous: just as the next card has taken the first one's place.
    page.evaluate("""new MutationObserver((_, observer) => {
        observer.disconnect();
        document.activeElement.dispatchEvent(new KeyboardEvent("keydown", {key: "a", bubbles: true}));
    }).observe(document.documentElement, {childList: true})""")
    press(page, "a")
    expect(page.get_by_role("status")).to_contain_text("Approved A parcel was late.")
    assert approved(inventive) == [cards[0].id]

    press(page, "u")
    assert inventive.list() == cards
    assert cards[0].id in page.locator(":focus").get_attribute("data-place")


def test_a_successor_shows_its_changes_and_takes_over_when_verified(make, serve, page):
    def consolidated(number, advice):
        remember(make("verbatim"), PARCEL, conversation_id=f"c{number}")
        lesson = {"applies_when": "A parcel is late", "do": advice, "avoid": ""}
        return make(ScriptedModel(lesson)).lessons.consolidate(min_support=2).written

    memory = make()
    consolidated(0, "")
    old = memory.lessons.verify(consolidated(1, "Send a replacement")[0].id)
    (new,) = consolidated(2, "Send a refund")
    page.goto(f"{serve(memory)}/review")
    expect(page.locator("del")).to_have_text("replacement")
    expect(page.locator("ins")).to_have_text("refund")
    click(page, "Verify")
    assert [lesson.id for lesson in memory.lessons.list()] == [new.id]
    click(page, "Undo")
    assert memory.lessons.list() == [old]


@with_cache_on_and_off
def test_undo_outlasts_a_notice_and_back_and_is_not_undone_by_a_second_press(inventive, cards, serve, page):
    page.goto(f"{serve(inventive)}/review")
    press(page, "r")
    page.evaluate("scrollTo(0, 900)")
    press(page, "a")
    expect(page.get_by_text("Nothing was done")).to_be_visible()
    expect(page.get_by_role("button", name="Undo")).to_be_visible()
    press(page, "j")
    follow(page, lambda: page.keyboard.press("o"))
    go_back(page, until="document.querySelector('.undo') && document.activeElement.dataset.place")
    for _ in range(2):
        page.keyboard.press("u")
        holds(
            page,
            "document.body.innerText.includes('Restored') && !document.documentElement.ariaBusy",
        )
    assert inventive.list() == cards


def test_undo_pressed_during_an_action_undoes_that_action(inventive, cards, serve, page):
    page.goto(f"{serve(inventive)}/review")
    press(page, "a")
    page.evaluate("""for (const key of "ru") {
        document.activeElement.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
    }""")
    expect(page.get_by_role("status")).to_contain_text("Restored")
    assert (approved(inventive), inventive.status().retired) == ([cards[0].id], 0)


def test_a_contradiction_shows_both_sides_and_one_key_retires_the_older(folder_memory, serve, page):
    *older, _ = contradiction(folder_memory)
    page.goto(f"{serve(folder_memory)}/review")
    expect(page.get_by_role("article", name="Contradiction")).to_contain_text(
        re.compile("30 days.*14 days", re.S)
    )
    press(page, "a")
    assert folder_memory.lessons.contradictions() == []
    press(page, "u")
    press(page, "r")
    assert {episode.id for episode in folder_memory.list(state="retired")} == set(older)
    press(page, "u")
    expect(page.get_by_role("article", name="Contradiction")).to_be_visible()
