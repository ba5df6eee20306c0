"""`kt dashboard`, and its page in a real browser."""

import concurrent.futures
import re
import shlex
import shutil
import sys
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

import aiokt as kt
from aiokt._blocking import run
from aiokt._client.client import default_client
from aiokt.wire.host.home import LocalHome
from support.command import Kt
from support.watched import Unstartable, Watched

HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=2</script> &amp; $& (['
TIMEOUT = 60_000
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

expect.set_options(timeout=TIMEOUT)


@pytest.fixture(scope="module")
def watched():
    with kt.testing.gateway():
        yield kt.cls(Watched).to(kt.Compute()).options(stream_logs=False)


@pytest.fixture(scope="module")
def url(watched, tmp_path_factory):
    return Kt(tmp_path_factory.mktemp("cwd")).json("dashboard", "watched")["url"]


@pytest.fixture(scope="module")
def chromium():
    """In a thread of its own, since Playwright takes over its thread's event loop."""
    if CHROMIUM is None:
        pytest.skip("needs Chromium")
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        playwright = thread.submit(lambda: sync_playwright().start()).result()
        try:
            flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
            yield (
                thread,
                thread.submit(playwright.chromium.launch, executable_path=CHROMIUM, args=flags).result(),
            )
        finally:
            thread.submit(playwright.stop).result()


def in_browser(test):
    """Gives the test a page, which must raise nothing, break no policy and leak no token."""

    def visit(browser, url, watched):
        with browser.new_context() as context:
            page, problems, requested = context.new_page(), [], []
            page.set_default_timeout(TIMEOUT)
            page.on("pageerror", lambda error: problems.append(error))
            page.on("console", lambda said: "Failed to load" in said.text or problems.append(said.text))
            page.on("request", lambda request: requested.append(urlsplit(request.url)))
            test(page, url, watched)
            assert problems == []
            assert {(each.netloc, each.query) for each in requested} <= {(urlsplit(url).netloc, ""), ("", "")}
            assert (
                context.cookies() == [] and page.evaluate("localStorage.length + sessionStorage.length") == 0
            )

    def run_it(chromium, url, watched):
        thread, browser = chromium
        thread.submit(visit, browser, url, watched).result()

    return run_it


def token_in(url):
    return parse_qs(urlsplit(url).fragment)["token"][0]


@in_browser
def test_it_shows_a_service_and_follows_its_load(page, url, watched):
    page.goto(url)
    expect(page.locator("#heading h1")).to_have_text("watched")
    assert "token" not in page.url
    [replica] = run(default_client().status("watched")).replicas
    expect(page.locator("#replicas tbody tr")).to_contain_text([f"{replica.name}ready1"])
    expect(page.locator("#revisions")).to_contain_text("serving")
    expect(page.locator("#events")).to_contain_text("revision 1 is serving")
    expect(page.locator("[data-series=running]")).to_have_text("0")  # the reading that p50 counts from
    list(watched.say.map(range(20)))
    expect(page.locator("[data-series=p50]")).to_have_text(re.compile(r"[\d.]+ m?s"))
    job = watched.hold.spawn()
    expect(page.locator("[data-series=running]")).to_have_text("1")
    expect(page.locator("#jobs tbody tr").first).to_contain_text("holdrunning")
    job.cancel()
    expect(page.locator("[data-series=running]")).to_have_text("0")


@in_browser
def test_logs_arrive_and_are_searched_by_text_and_request(page, url, watched):
    watched.say.options(request_id="early")("a Needle", "some hay")
    page.goto(url)
    lines = page.locator("#logs .text")
    expect(lines.last).to_have_text("some hay")
    watched.say("\x1b[31manother needle\x1b[0m")
    page.get_by_label("Search logs").fill("NEEDLE")
    expect(lines).to_have_text(["a Needle", "another needle"])
    expect(page.locator("#logs mark")).to_have_text(["Needle", "needle"])
    page.get_by_role("button", name="early").click()
    expect(lines).to_have_text(["a Needle", "some hay"])
    page.get_by_label("Search logs").fill("")
    watched.say(*range(600))
    expect(lines.last).to_have_text("599")
    expect(lines).to_have_count(500)


@in_browser
def test_it_goes_on_with_the_next_gateway(page, url, watched):
    watched.say("parting words")
    page.goto(url)
    expect(page.locator("#logs .text").last).to_have_text("parting words")
    LocalHome(kt.config.home).gateway().process.kill()
    expect(page.locator("#link")).to_have_text("offline")
    watched.say("first words")
    expect(page.locator("#link")).to_have_text("live")
    expect(page.locator("#logs .text", has_text=" words")).to_have_text(["parting words", "first words"])


@in_browser
def test_hostile_names_and_lines_stay_text(page, url, watched):
    watched.say.options(request_id=HOSTILE)(HOSTILE)
    with pytest.raises((RuntimeError, kt.StartupError)):
        kt.cls(Unstartable, name="watched").to(kt.Compute(), init_args={"reason": HOSTILE})
    page.goto(url)
    page.get_by_label("Search logs").fill(HOSTILE)
    for place in "#heading", "#revisions", "#events", "#logs mark >> nth=0", "#logs button >> nth=0":
        expect(page.locator(place)).to_contain_text(HOSTILE)
    expect(page.locator("main img, main script")).to_have_count(0)
    assert page.title() == "watched · aiokt"
    page.locator("#leave").click()
    page.get_by_label("Namespace").fill("<b>bold")
    page.get_by_label("Token").fill(token_in(url))
    page.get_by_role("button", name="Open").click()
    expect(page.locator("#refusal")).to_contain_text("<b>bold")


@in_browser
def test_the_form_takes_a_token_until_it_is_revoked(page, url, watched):
    def enter(token):
        page.get_by_label("Token").fill(token)
        page.get_by_role("button", name="Open").click()

    token = run(default_client()._operate("tokens.create", {"name": "viewer", "scope": "call"}))
    page.goto(url.partition("#")[0])
    enter("wrong")
    expect(page.locator("#refusal")).to_contain_text("wrong or revoked")
    enter(token)
    expect(page.locator("#services a")).to_contain_text(["watched"])
    expect(page.locator("#logs")).to_contain_text("needs a token with scope 'deploy'")
    run(default_client()._operate("tokens.revoke", {"name": "viewer"}))
    expect(page.locator("#app")).to_be_hidden()
    expect(page.locator("#refusal")).to_contain_text("wrong or revoked")


@in_browser
def test_ranks_are_shown_and_services_come_and_go(page, url, watched):
    page.goto(url)
    gang = kt.cls(Watched, name="gang").to(kt.Compute().distribute("spmd", workers=1, num_proc=2))
    page.locator("#services a", has_text="gang").click()
    expect(page.locator("#replicas tbody td").nth(3)).to_have_text("0\N{EN DASH}1")
    gang.teardown()
    expect(page.locator("#heading h1")).to_have_text("watched")
    page.route("**/api/**", lambda route: route.abort())
    expect(page.locator("#link")).to_have_text("offline")
    page.unroute("**/api/**")
    expect(page.locator("#link")).to_have_text("live")


@in_browser
def test_rates_and_quantiles_come_from_differences(page, url, watched):
    page.goto(url)
    points = page.evaluate("""async () => {
        const history = new (await import("./dashboard/history.js")).History();
        const totals = [[0, [50, 50, 50]], [2, [50, 150, 150]], [4, [1, 1, 1]], [6, [1, 1, 5]]];
        for (const [time, counts] of totals)
            history.add(time, [1, 3], {calls: counts[2], latency_counts: counts, replicas: []});
        return history.points.map((point) => [point.calls ?? null, point.p50]);
    }""")
    assert points == [[None, None], [50, 2], [None, None], [2, 3]]


@in_browser
def test_the_browser_gets_the_token_from_a_private_file(page, url, watched):
    echo = shlex.join([sys.executable, "-c", "import sys; print(sys.argv[1])", "%s"])
    printed, opened = Kt(None, BROWSER=echo)("dashboard", "watched").stdout.splitlines()
    assert printed == url and token_in(url) not in opened
    assert Path(urlsplit(opened).path).stat().st_mode & 0o077 == 0
    page.goto(opened, wait_until="commit")
    expect(page.locator("#heading h1")).to_have_text("watched")


def test_the_page_is_locked_down_and_only_its_own_files_are_served(url):
    with httpx.Client(trust_env=False, timeout=60) as http:
        page = url.partition("#")[0]
        policy = http.get(page).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        for name in "__init__.py", "..%2F__init__.py", "absent.js":
            assert http.get(f"{page}/{name}").status_code == 404


def test_a_port_makes_no_sense_without_a_cluster(tmp_path):
    assert "--port" in Kt(tmp_path).refuses("dashboard", "--port", "1234")


@pytest.mark.cluster
def test_on_a_cluster_it_forwards_a_port(installation, tmp_path):
    with Kt(tmp_path, **installation.environment).started("dashboard", "--no-browser") as process:
        url = process.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:"), process.stderr.read()
        with httpx.Client(base_url=url.partition("/_/")[0], trust_env=False, timeout=60) as http:
            assert "class Visit" in http.get("/_/dashboard/main.js").text
            assert http.get("/metrics").status_code == 401
            assert "aiokt_gateway_info" in http.get("/metrics", headers={"X-Aiokt-Token": token_in(url)}).text
