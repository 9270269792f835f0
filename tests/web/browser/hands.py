"""What a person does in the browser, each step waiting until the page has answered."""

import pytest
from playwright.sync_api import Error, expect

from tests.samples import wait_for

with_cache_on_and_off = pytest.mark.parametrize("has_cache", [True, False], ids=["cache", "no-cache"])


def settle(page):
    expect(page.locator("html")).not_to_have_attribute("aria-busy", "true")


def click(page, name):
    page.get_by_role("button", name=name, exact=True).click()
    settle(page)


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    settle(page)


def follow(page, action):
    with page.expect_navigation():
        action()


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    follow(page, page.get_by_role("button", name="Sign in").click)


def try_it(page, situation):
    follow(page, page.get_by_role("navigation").get_by_role("link", name="Try it").click)
    page.get_by_label("Situation").fill(situation)
    click(page, "Recall")


def holds(page, condition):
    """Wait for a JavaScript condition. Playwright cannot, once a page is back from the browser's cache."""
    session = page.context.new_cdp_session(page)

    def check():
        try:
            answer = session.send("Runtime.evaluate", {"expression": f"Boolean({condition})"})
        except Error:
            return False  # The page is between two documents.
        return answer["result"].get("value")

    wait_for(check)


def go_back(page, until, pages=1):
    page.evaluate(f"history.go(-{pages})")
    holds(page, f"!document.documentElement.hidden && document.readyState == 'complete' && {until}")
