"""The real Chromium."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.tools import program

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@contextmanager
def visit(browser, url, **options):
    """Fails if the page errs, opens a dialog, or asks for anything from elsewhere."""
    troubles, own = [], url.rpartition("/")[0]
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: troubles.append(error.stack))
        page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda said: "Content Security Policy" in said.text and troubles.append(said.text))
        page.on("request", lambda request: request.url.startswith(own) or troubles.append(request.url))
        page.goto(url)
        yield page
    assert not troubles
