"""Back, and sessions that end while a page is open."""

import pytest
from playwright.sync_api import expect

from tests.samples import PARCEL
from tests.web.browser.hands import click, follow, go_back, holds, sign_in, try_it, with_cache_on_and_off
from tests.web.support import EVERYTHING, ONLY_ACME, TOKENS, remember


@with_cache_on_and_off
def test_back_after_signing_out_shows_no_transcript(folder_memory, serve, page):
    episode = remember(folder_memory, PARCEL)
    page.goto(f"{serve(folder_memory, EVERYTHING)}/episodes/{episode.id}")
    sign_in(page, EVERYTHING)
    follow(page, page.get_by_role("link", name="Lessons").click)
    follow(page, page.get_by_role("button", name="Sign out").click)
    is_sent_to_sign_in = "location.pathname == '/sign-in' && location.search.includes('back=')"
    go_back(page, pages=2, until=f"{is_sent_to_sign_in} && !document.body.innerText.includes('parcel')")


@with_cache_on_and_off
def test_back_to_try_it_shows_the_paste_and_its_answer(folder_memory, serve, page):
    remember(folder_memory, PARCEL)
    page.goto(serve(folder_memory))
    try_it(page, "Customer: my parcel is late\nAgent: Since when?")
    follow(page, page.get_by_role("article", name="Example").get_by_role("link").click)
    go_back(page, until="document.querySelector('#prompt') && trial.situation.value.includes('Since')")


@with_cache_on_and_off
def test_back_leaves_no_dropdown_with_a_value_that_is_not_applied(folder_memory, serve, page):
    remember(folder_memory, PARCEL)
    page.goto(f"{serve(folder_memory)}/episodes")
    follow(page, lambda: page.get_by_label("Outcome").select_option("failure"))
    go_back(page, until="!location.search && document.querySelector('[name=outcome]').value == ''")


def test_an_edit_outlives_the_end_of_its_session(folder_memory, serve, page):
    episode = remember(folder_memory, PARCEL)
    page.goto(f"{serve(folder_memory, EVERYTHING)}/episodes/{episode.id}?edit=true")
    sign_in(page, EVERYTHING)
    page.get_by_label("Takeaway").fill("Trace it first.")
    page.context.clear_cookies()
    click(page, "Save")
    page.get_by_label("Token").fill("not-the-token-at-all")
    click(page, "Sign in")
    expect(page.get_by_role("alert")).to_contain_text("not one of this server's tokens")
    page.get_by_label("Token").fill(EVERYTHING)
    click(page, "Sign in")
    assert folder_memory.get(episode.id).takeaway == "Trace it first."


@pytest.mark.parametrize("signs_out", [True, False], ids=["signed-out", "session-ended"])
def test_a_paste_leaves_every_tab_when_somebody_else_signs_in(folder_memory, serve, page, signs_out):
    url = serve(folder_memory, *TOKENS)
    page.goto(url)
    sign_in(page, EVERYTHING)
    try_it(page, "Customer: my tortoise is ill")
    other = page.context.new_page()
    other.goto(url)
    if signs_out:
        follow(other, other.get_by_role("button", name="Sign out").click)
        holds(page, "location.pathname == '/sign-in'")
    else:
        page.context.clear_cookies()
        other.reload()
    sign_in(other, ONLY_ACME)
    holds(page, "location.pathname != '/try' && sessionStorage.length == 0")
    assert "tortoise" not in page.content()
