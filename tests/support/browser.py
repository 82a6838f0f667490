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
    problems, own = [], url.rpartition("/")[0]
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(own) or problems.append(request.url))
        page.goto(url)
        yield page
    assert not problems
