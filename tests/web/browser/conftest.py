import functools
import os
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def chromium():
    """Gives a browser with the back/forward cache on or off. Each is started once."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        give_up = pytest.fail if os.environ.get("TEST_REQUIRE_SERVICES") else pytest.skip
        give_up("there is no Chromium on PATH")
    with sync_playwright() as playwright, ExitStack() as cleanup:

        @functools.cache
        def chromium(has_cache):
            browser = playwright.chromium.launch(
                executable_path=path,
                args=["--disable-gpu", "--disable-quic"],
                ignore_default_args=["--disable-back-forward-cache"] if has_cache else [],
            )
            cleanup.callback(browser.close)
            return browser

        yield chromium


@pytest.fixture
def has_cache():
    """Tests that go Back are run both ways, with `with_cache_on_and_off`."""
    return False


@pytest.fixture
def page(chromium, has_cache):
    """A script error or a breach of the content policy fails the test. An answer such as 409 does not."""
    page = chromium(has_cache).new_context().new_page()
    complaints = []
    page.on("console", lambda message: complaints.append(message.text) if message.type == "error" else None)
    page.on("pageerror", lambda error: complaints.append(error.message))
    page.add_init_script("addEventListener('pageshow', (event) => (window.wasCached = event.persisted))")
    yield page
    page.context.close()
    assert [text for text in complaints if "responded with a status of 4" not in text] == []


@pytest.fixture
def serve(serve, has_cache):
    """Chromium caches no page marked `no-store`, as other browsers do, so that mark is taken off."""

    def cacheable(app):
        async def without_no_store(scope, receive, send):
            async def relay(message):
                if "headers" in message:
                    message["headers"] = [pair for pair in message["headers"] if pair[1] != b"no-store"]
                    message["headers"].append((b"cache-control", b"no-cache"))
                await send(message)

            await app(scope, receive, relay)

        return without_no_store

    return functools.partial(serve, wrap=cacheable) if has_cache else serve
