"""The dashboard's page itself: signing in, moving about, knowing when it is old, and being readable."""

import re
import shlex
import signal
import sys
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

import aiokt as kt
from aiokt._blocking import run
from aiokt._client.client import default_client
from aiokt.wire.host.home import LocalHome
from support import troubled
from support.browser import Dashboard, cells, click, confirm, in_browser, kt_dashboard
from support.command import Kt
from support.dashboard_tour import tour
from support.faults.copies import copy_of
from support.nginx import NGINX, nginx_before

pytestmark = pytest.mark.early

HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=2</script> &amp; $& (['
LONG_NAME = "a-service-with-a-very-long-name-indeed-1"
PHONE, LAPTOP = {"width": 390, "height": 800}, {"width": 1024, "height": 768}


@pytest.fixture(scope="module")
def module():
    with kt.testing.gateway(), copy_of(troubled) as module:
        yield module


@pytest.fixture(scope="module")
def remote(module):
    return kt.cls(module.Troubled, name="embed_text").to(kt.Compute()).options(stream_logs=False)


@pytest.fixture(scope="module")
def dashboard(remote):
    with kt_dashboard() as dashboard:
        return dashboard


def operate(operation, **arguments):
    return run(default_client()._operate(operation, arguments))


def ask_again(page):
    """As a tab does when it is looked at again. It only saves waiting."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


@in_browser
def test_a_service_is_found_and_shown_and_back_leads_back(page, dashboard, remote):
    page.goto(dashboard.url)
    expect(page.locator("#needs-attention")).to_contain_text("Nothing.")
    assert "token" not in page.url
    page.get_by_label("Filter services").fill("nothing")
    expect(page.locator("#services")).to_have_text("No service matches “nothing”.")
    page.get_by_label("Filter services").fill(" Embed_Text")
    page.locator("#services a").click()
    [replica] = run(default_client().status("embed-text")).replicas
    expect(page.locator("#replicas tbody")).to_contain_text([f"{replica.name}ready1"])
    expect(page.locator("#events")).to_contain_text("revision 1 is serving")
    job = remote.hold.spawn()
    remote.say()
    expect(page.locator("[data-series=running]")).to_have_text("1")
    expect(page.locator("figure", has_text="Latency").locator(".axis").first).to_have_text(
        re.compile(r"\d\sm?s")
    )
    job.cancel()
    page.go_back()
    expect(page.locator("h1:visible")).to_have_text("Overview")

    # From now on the page learns of no new point, so what it draws was there when it opened.
    kept = operate("history", name="embed-text")
    page.route(
        "**/history", lambda route: route.continue_() if '"since":0' in route.request.post_data else None
    )
    page.go_forward()
    line = page.locator("figure", has_text="Open calls").locator(".trace.series-0")
    assert line.get_attribute("d").count("L") >= len(kept) - 1 and any(point["running"] for point in kept)


@in_browser
def test_lines_have_dates_and_no_escape_codes_and_are_searched(page, dashboard, remote):
    remote.say.options(request_id="early")("a Needle", "some hay")
    page.goto(dashboard.at(service="embed-text", view="logs"))
    lines = page.locator("#logs .text")
    expect(page.locator("#logs .line").last).to_have_text(
        re.compile(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d.*some hay")
    )
    remote.say(
        "\x1b[31manother\x1b[0m\x1b[2K\x1b[?25l \x1b]8;;http://a.test\x1b\\nee\x1b]8;;\x07\x1b(Bdle\x07"
    )
    page.get_by_label("Search logs").fill("NEEDLE")
    expect(lines).to_have_text(["a Needle", "another needle"])
    expect(page.locator("#logs mark")).to_have_text(["Needle", "needle"])
    click(page, "early", "button")
    expect(lines).to_have_text(["a Needle", "some hay"])
    assert page.url.endswith("search=early")


@in_browser
def test_a_missing_service_is_not_deployed_and_a_failed_first_deploy_says_why(page, dashboard, module):
    page.goto(dashboard.at(service="newcomer"))
    expect(page.locator("#heading .row")).to_have_text("newcomernot deployed")
    with pytest.raises((RuntimeError, kt.StartupError)):
        kt.cls(module.Unstartable, name="newcomer").to(kt.Compute(), init_args={"reason": "no weights"})
    ask_again(page)
    expect(page.locator("#events")).to_contain_text(re.compile("torn down.*revision 1 failed.*no weights"))
    expect(page.locator("#heading .row")).to_have_text("newcomernot deployed")


@in_browser
def test_hostile_names_and_lines_stay_text(page, dashboard, remote, module):
    remote.say.options(request_id=HOSTILE)(HOSTILE)
    with pytest.raises(ValueError):
        remote.fail_quietly.options(request_id=HOSTILE)(HOSTILE)
    with pytest.raises((RuntimeError, kt.StartupError)):
        kt.cls(module.Unstartable, name="embed-text").to(kt.Compute(), init_args={"reason": HOSTILE})
    remote.fail_quietly.spawn_map([HOSTILE], name=HOSTILE)
    for place, parts in [
        ({"service": "embed-text"}, ["#heading", "#revisions", "#events", "#recent-errors"]),
        (
            {"service": "embed-text", "view": "logs", "search": HOSTILE},
            [".text >> nth=0", ".line button >> nth=0"],
        ),
        ({"view": "batches"}, ["#progress h3"]),
        ({"service": HOSTILE}, ["#heading h1"]),
    ]:
        page.goto(dashboard.at(**place))
        for part in parts:
            expect(page.locator(part)).to_contain_text(HOSTILE)
        expect(page.locator("#view img, #view script")).to_have_count(0)
    page.goto(dashboard.at(namespace="<b>bold"))
    expect(page.locator("#refusal")).to_contain_text("<b>bold")


@in_browser
def test_a_call_token_asks_nothing_that_is_refused_and_lasts_until_it_is_revoked(page, dashboard):
    def enter(token):
        page.get_by_label("Token").fill(token)
        click(page, "Open", "button")

    token, statuses = operate("tokens.create", name="viewer", scope="call"), set()
    page.goto(f"{dashboard.page}/index.html")
    enter("wrong")
    expect(page.locator("#refusal")).to_contain_text("wrong or revoked")
    page.on("response", lambda response: statuses.add(response.status))
    enter(token)
    for section in "Errors", "Jobs", "Batches", "Schedules", "Data", "Audit log":
        click(page.locator("#sections"), section)
        expect(page.locator("#view")).to_contain_text(
            re.compile(f"^{section}.*needs a token with scope 'deploy'")
        )
    page.locator("#services a").click()
    expect(page.locator("#replicas")).to_contain_text("ready")
    expect(page.locator("#view button, #recent-errors")).to_have_count(0)
    for tab in "Logs", "Running calls":
        click(page, tab)
        expect(page.get_by_role("region", name=tab)).to_contain_text("needs a token with scope 'deploy'")
    assert statuses == {200}

    click(page, "Sign out", "button")
    click(page, "Go back", "button")
    expect(page.locator("#app")).to_be_visible()
    click(page, "Sign out", "button")
    click(page.get_by_role("dialog"), "Sign out", "button")
    expect(page.locator("#view")).to_be_empty()
    enter(token)
    expect(page.locator("#app")).to_be_visible()
    operate("tokens.revoke", name="viewer")
    ask_again(page)
    expect(page.locator("#refusal")).to_contain_text("wrong or revoked")
    expect(page.locator("#app")).to_be_hidden()


@in_browser
def test_old_data_is_marked_and_logs_and_errors_outlast_the_gateway(page, dashboard, remote):
    def green_things():
        green = "getComputedStyle(document.documentElement).getPropertyValue('--green')"
        tones = "[...document.querySelectorAll('.pill, .trace')].map((each) => getComputedStyle(each))"
        return page.evaluate(
            f"{tones}.filter((style) => style.getPropertyValue('--tone') === {green}).length"
        )

    remote.say("parting words")
    with pytest.raises(ValueError):
        remote.fail_quietly("a parting shot")
    page.set_viewport_size(PHONE)
    page.goto(dashboard.at(service="embed-text"))
    page.locator("#events").scroll_into_view_if_needed()
    assert green_things()
    gateway = LocalHome(kt.config.home).gateway().process
    gateway.signal(signal.SIGSTOP)  # no request fails for long
    try:
        expect(page.locator("#stale")).to_contain_text("nothing has been updated since")
    finally:
        gateway.signal(signal.SIGTERM)
        gateway.signal(signal.SIGCONT)
    gateway.wait(60)
    expect(page.locator("#stale")).to_contain_text("cannot be reached")
    expect(page.locator("#stale")).to_be_in_viewport(ratio=1)
    assert not green_things() and page.title().startswith("(offline)")
    assert violations(page) == []

    later = page.context.new_page()
    remote.say("first words")
    ask_again(page)
    expect(page.locator("#link")).to_have_text("live")
    expect(page.locator("#stale")).to_be_hidden()
    later.goto(dashboard.at(service="embed-text", view="logs", search=" words"))
    expect(later.locator("#logs .text")).to_have_text(["parting words", "first words"])
    click(later.locator(".tabs"), "Errors")
    expect(later.locator("#recent-errors")).to_contain_text("ValueError: a parting shot")


@in_browser
def test_one_part_that_cannot_be_updated_says_so(page, dashboard):
    page.route("**/gateways", lambda route: route.abort())
    page.goto(dashboard.url)
    expect(page.locator("#needs-attention article", has_text="Gateways")).to_contain_text("unknown")
    click(page, "Audit log")
    expect(cells(page, "changes", "Action").last).to_have_text("deploy")
    page.route("**/audit", lambda route: route.abort())
    ask_again(page)
    expect(page.locator("#changes .warning")).to_contain_text("Not updated since")
    expect(page.locator("#link")).to_have_text("live")


@in_browser
def test_a_rollback_says_that_it_also_withdraws_a_canary(page, dashboard):
    revisions = [
        {"number": number, "state": state, "created": 0}
        for number, state in enumerate(["retired", "serving", "canary"], 1)
    ]
    status = {"name": "embed-text", "revision": 2, "revisions": revisions}
    page.route("**/status", lambda route: route.fulfill(json=status))
    page.goto(dashboard.at(service="embed-text"))
    click(page, "Roll back embed-text to revision 1", "button")
    expect(page.get_by_role("dialog")).to_contain_text("revision 2. The canary, revision 3, is withdrawn.")


def violations(page):
    found = Axe().run(page).response["violations"]
    return [(each["id"], [node["html"] for node in each["nodes"]]) for each in found]


@in_browser
def test_every_view_is_accessible_and_fits_a_phone_and_a_laptop(page, dashboard, remote, module, tmp_path):
    reason = tmp_path / "reason"
    unwell = kt.cls(module.Unwell, name=LONG_NAME).to(kt.Compute(), init_args={"path": str(reason)})
    reason.write_text(f"cannot read /models/{'0123456789' * 12}, since {'the volume is not there; ' * 8}")
    with pytest.raises(kt.WorkerCrashed):
        unwell.crash()
    kt.cls(module.Troubled, name="embed-text").to(kt.Compute(), init_args={"edition": 2}, traffic=10)
    failed, running = remote.read.spawn("/absent"), remote.hold.spawn()
    remote.say.schedule("0 3 * * *", name="nightly")
    remote.item.spawn_map(range(5), name="five")
    ours = {"service": "embed-text"}
    places = [
        ({"service": LONG_NAME}, "#replicas .note >> text=the volume"),
        ({}, "#recent-errors article"),
        (ours, "#canary"),
        (ours | {"view": "logs"}, ".line"),
        (ours | {"view": "calls"}, "tbody"),
        ({"view": "jobs", "job": failed.id}, "#error"),
        ({"view": "batches"}, "progress"),
        ({"view": "data"}, "progress"),
        *(({"view": view}, "tbody") for view in ("jobs", "schedules", "gateways", "audit")),
    ]
    for number, (place, content) in enumerate(places):
        page.goto(dashboard.at(**place))
        page.locator(content).first.wait_for()
        for size in (PHONE, LAPTOP)[:: 1 if number % 2 else -1]:
            page.set_viewport_size(size)
            assert page.evaluate("document.documentElement.scrollWidth") <= size["width"], place
            if not number:
                assert page.locator("#replicas .note td").bounding_box()["width"] > 0.6 * size["width"]
        for scheme in ("light", "dark") if number < 3 else ("light",):  # those three have every colour
            page.emulate_media(color_scheme=scheme)
            assert violations(page) == [], (place, scheme)

    page.set_viewport_size(LAPTOP)
    name = page.locator("#services b", has_text=LONG_NAME)
    assert name.evaluate("(name) => name.scrollWidth <= name.clientWidth")
    page.goto(dashboard.at(**ours))
    click(page, "Scale embed-text", "button")
    assert violations(page) == []
    page.keyboard.press("Escape")
    confirm(page, "embed-text to revision 1", "Roll back")
    expect(page.locator("#canary")).to_have_count(0)
    page.goto(dashboard.page)
    expect(page.locator("#sign-in")).to_be_visible()
    assert violations(page) == []
    running.cancel()
    unwell.teardown()


@in_browser
def test_ranks_and_states_of_a_later_release_are_shown(page, dashboard, module):
    def with_new_state(route):
        status = route.fetch().json()
        status["replicas"][0] |= {"state": "hibernating", "spot": True}
        route.fulfill(json=status)

    gang = kt.cls(module.Troubled, name="gang").to(kt.Compute().distribute("spmd", workers=1, num_proc=2))
    with pytest.raises(kt.CallTimeout):
        gang.hold.options(timeout=1)()
    page.route("**/status", with_new_state)
    page.goto(dashboard.at(service="gang"))
    expect(page.locator("#replicas tbody")).to_contain_text(" (spot)hibernating10\N{EN DASH}1")
    expect(page.locator("#heading")).to_contain_text("1 of 1 call failed")
    page.unroute_all(behavior="wait")
    gang.teardown()
    ask_again(page)
    expect(page.locator("#heading .row")).to_have_text("gangnot deployed")


@in_browser
def test_a_crowd_of_services_is_drawn_a_page_at_a_time_with_the_worst_first(page, dashboard):
    def crowded(route):
        overview = route.fetch().json()
        well = overview["services"][0] | {"minute": none, "quarter": none, "cause": None, "failure": None}
        services = [well | {"name": f"s{number:03}", "state": "ready"} for number in range(500)]
        services[-1]["state"] = "unavailable"
        route.fulfill(json=overview | {"services": services})

    none = {"calls": 0, "failed": 0, "restarts": 0}
    page.route("**/overview", crowded)
    page.goto(dashboard.url)
    names = cells(page, "all-services", "Name")
    expect(names).to_have_text(["s499", *(f"s{number:03}" for number in range(49))])
    expect(page.locator("#services p")).to_have_text("400 more: use the filter.")
    click(page, "Next")
    expect(names.first).to_have_text("s049")
    page.unroute_all(behavior="wait")


@pytest.mark.skipif(not NGINX, reason="needs nginx")
@in_browser
def test_it_works_over_tls(page, dashboard, remote, tmp_path):
    origin = dashboard.page.partition("/_/")[0]
    with nginx_before(origin, "gateway.example.test", tmp_path) as port:
        tour(page, Dashboard(dashboard.url.replace(origin, f"https://127.0.0.1:{port}")), remote)


@in_browser
def test_the_browser_gets_the_token_from_a_private_file(page, dashboard):
    echo = shlex.join([sys.executable, "-c", "import sys; print(sys.argv[1])", "%s"])
    printed, opened = Kt(None, BROWSER=echo)("dashboard", "embed_text").stdout.splitlines()
    assert dashboard.token in printed and dashboard.token not in opened
    assert Path(urlsplit(opened).path).stat().st_mode & 0o077 == 0
    page.goto(opened, wait_until="commit")
    expect(page.locator("#heading h1")).to_have_text("embed-text")


def test_the_page_is_locked_down_and_only_its_own_files_are_served(dashboard):
    with httpx.Client(trust_env=False, timeout=60) as http:
        policy = http.get(dashboard.page).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        for name in "__init__.py", "..%2F__init__.py", "views/..%2F..%2F__init__.py", "absent.js":
            assert http.get(f"{dashboard.page}/{name}").status_code == 404
        assert http.get(f"{dashboard.page}/", follow_redirects=True).url == dashboard.page


def test_a_port_makes_no_sense_without_a_cluster(tmp_path):
    assert "--port" in Kt(tmp_path).refuses("dashboard", "--port", "1234")
