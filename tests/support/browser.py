"""A real Chromium for the dashboard, and `kt dashboard` for its address."""

import concurrent.futures
import contextlib
import functools
import inspect
import shutil
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
TIMEOUT = 60_000
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@contextlib.contextmanager
def launched():
    """Gives a function that runs a test on a new page. Playwright takes over its thread's event loop."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=TIMEOUT)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        playwright = thread.submit(lambda: sync_playwright().start()).result()
        try:
            browser = thread.submit(
                playwright.chromium.launch, executable_path=CHROMIUM, args=_FLAGS
            ).result()
            yield lambda test: thread.submit(_visit, browser, test).result()
        finally:
            thread.submit(playwright.stop).result()


def _visit(browser, test):
    """Its pages must raise nothing, break no policy, ask nobody else and keep no token."""
    with browser.new_context(ignore_https_errors=True) as context:
        problems, requested = [], []
        context.set_default_timeout(TIMEOUT)
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("console", lambda said: "Failed to load" in said.text or problems.append(said.text))
        context.on("request", lambda request: requested.append(urlsplit(request.url)))
        test(page := context.new_page())
        assert problems == []
        assert len({each.netloc for each in requested} - {""}) == 1 and not any(
            each.query for each in requested
        )
        assert context.cookies() == [] and page.evaluate("localStorage.length + sessionStorage.length") == 0


@pytest.fixture(scope="module")
def chromium():
    if CHROMIUM is None:
        pytest.skip("needs Chromium")
    with launched() as visit:
        yield visit


def in_browser(test):
    """Gives the test a `page`, beside its fixtures."""

    @functools.wraps(test)
    def run_it(chromium, **fixtures):
        chromium(lambda page: test(page, **fixtures))

    page, *others = inspect.signature(test).parameters.values()
    run_it.__signature__ = inspect.Signature([page.replace(name="chromium"), *others])
    return run_it


class Dashboard:
    def __init__(self, url):
        self.url = url
        self.page, _, fragment = url.partition("#")
        self.place = dict(parse_qsl(fragment))
        self.token = self.place["token"]

    def at(self, **place):
        """With the token, so the page asks for everything afresh."""
        return f"{self.page}#{urlencode(self.place | place)}"


@contextlib.contextmanager
def kt_dashboard():
    """Of the default client's gateway. On a cluster the command goes on, to forward a port."""
    from support.command import Kt

    with Kt(None).started("dashboard", "--no-browser") as process:
        url = process.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:"), process.stderr.read()
        yield Dashboard(url)


def click(place, name, role="link"):
    place.get_by_role(role, name=name, exact=True).first.click()


def confirm(page, action, verb):
    """Presses a button, and then that of its question."""
    from playwright.sync_api import expect

    click(page, f"{verb} {action}", "button")
    expect(page.get_by_role("dialog").get_by_role("heading")).to_have_text(f"{verb} {action}?")
    click(page.get_by_role("dialog"), verb, "button")
    expect(page.locator("#done")).to_have_text(f"Accepted: {verb.lower()} {action}.")


def cells(page, card, heading):
    return page.locator(f"#{card} td[data-label='{heading}']")
