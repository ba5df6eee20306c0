"""What the dashboard shows of services that go wrong, and what it can change, on each backend."""

import concurrent.futures
import re
import signal
import types

import httpx
import pytest
from playwright.sync_api import expect

import aiokt as kt
from aiokt._blocking import run
from aiokt._client.client import default_client
from aiokt._cluster.api import path_to
from support import troubled
from support.browser import cells, click, confirm, in_browser, kt_dashboard
from support.callers import small
from support.faults.copies import copy_of
from support.faults.machine import Machine

pytestmark = pytest.mark.early


@pytest.fixture(scope="module")
def site(backend, request):
    installation = request.getfixturevalue("installation") if backend == "kubernetes" else None
    with copy_of(troubled) as module, kt_dashboard() as dashboard:
        targets = [
            (kt.cls(module.Troubled, name="troubled"), small().serving(concurrency=4)),
            (kt.fn(module.sleepy), small().serving(concurrency=2)),
            (kt.asgi(module.broken_app, name="shop"), small()),
        ]
        with concurrent.futures.ThreadPoolExecutor() as threads:
            remote, sleepy, shop = threads.map(lambda each: each[0].to(each[1], stream_logs=False), targets)
        remote, at = remote.options(stream_logs=False), dashboard.at
        origin, headers = dashboard.page.partition("/_/")[0], {"X-Aiokt-Token": dashboard.token}
        with httpx.Client(base_url=origin, headers=headers, trust_env=False, timeout=60) as http:
            yield types.SimpleNamespace(**locals())


def metric(site, name, service):
    [value] = re.findall(rf'^{name}{{[^}}]*service="{service}"}} (.*)', site.http.get("/metrics").text, re.M)
    return float(value)


def audited(page):
    click(page, "Audit log")
    return cells(page, "changes", "Action")


@in_browser
def test_timeouts_are_errors_at_once_and_their_threads_can_be_seen(page, site):
    outcomes, timed = [], site.sleepy.options(timeout=0.5)
    with concurrent.futures.ThreadPoolExecutor(12) as threads:
        # Two begin and sleep on, and the others time out in the queue.
        while len(run(default_client()._operate("calls", {"name": "sleepy"}))) < 2:
            outcomes += [call.exception() for call in [threads.submit(timed) for _ in range(12)]]
    assert {type(error) for error in outcomes} == {kt.CallTimeout}
    count = len(outcomes)
    page.goto(site.at(service="sleepy"))
    expect(page.locator("#heading")).to_contain_text(f"{count} of {count} calls failed in the last")
    expect(page.locator("#recent-errors article")).to_contain_text(
        [re.compile(f"CallTimeout.*{count} times, not all with this message")]
    )
    assert [metric(site, f"aiokt_{kind}_total", "sleepy") for kind in ("calls", "call_errors")] == [count] * 2
    click(page, "Running calls")
    expect(cells(page, "running-calls", "State")).to_have_text(["abandoned"] * 2)
    click(page, "Take stacks", "button")
    expect(page.locator("#stacks")).to_contain_text("time.sleep(600)")
    [replica] = run(default_client().status("sleepy")).replicas
    run(default_client().terminate_replica("sleepy", replica.name, force=True))  # or its teardown would wait
    assert metric(site, "aiokt_restarts_total", "sleepy") == 0


@in_browser
def test_an_app_that_answers_5xx_is_failing_and_comes_first(page, site):
    app = f"/{site.dashboard.place['namespace']}/shop/http"
    replies = [
        site.http.get(f"{app}/{path}?secret=1", headers={"X-Request-ID": path}) for path in ("cart", "stream")
    ]
    assert [reply.status_code for reply in replies] == [500, 503]
    page.goto(site.at())
    finding = page.locator("#needs-attention article", has_text="shop")
    expect(finding).to_have_text("shop failing2 of 2 calls failed in the last minute")
    expect(cells(page, "all-services", "Name").last).to_have_text("troubled")
    assert [metric(site, f"aiokt_{kind}_errors_total", "shop") for kind in ("web", "call")] == [2, 0]
    click(finding, "shop")
    expect(page.locator("#recent-errors .problem")).to_have_text(
        ["HTTP 503: GET /stream", "HTTP 500: GET /cart"]
    )
    click(page, "cart")
    expect(page.locator("#logs")).to_contain_text("RuntimeError: no database")


@in_browser
def test_a_request_id_finds_its_own_lines_and_its_exception(page, site):
    for number in "2", "20", "2ff":
        site.remote.say.options(request_id=f"run-{number}")(f"first of {number}", f"second of {number}")
    site.remote.say.options(request_id="run-21")(*range(5100))  # which is more than the page keeps
    with pytest.raises(ValueError):
        site.remote.fail_quietly.options(request_id="run-quiet")("out of tea")
    page.goto(site.at(service="troubled", view="logs"))
    lines, search = page.locator("#logs .text"), page.get_by_label("Search logs")
    expect(lines).to_have_count(500)
    expect(page.locator("#log-count")).to_have_text("the last 5,000 lines; showing the last 500")
    click(page, "Show earlier lines", "button")
    expect(lines.first).to_have_text("4100")
    search.fill("  run-2 ")
    expect(lines).to_have_text(["first of 2", "second of 2"])
    search.fill("run-quiet")
    expect(lines).to_have_text([re.compile(r"Traceback.*in fail_quietly.*ValueError: out of tea", re.S)])
    search.fill("run-")
    expect(page.locator("#logs .log")).to_have_text("No line matches, and no request has this id.")


@in_browser
def test_jobs_have_totals_pages_and_causes_and_can_be_cancelled(page, site):
    raised = site.remote.read.options(retries=1, retry_on=(OSError,)).spawn("/absent")
    late = site.remote.hold.options(timeout=3).spawn()
    for job in raised, late:
        with pytest.raises((FileNotFoundError, kt.CallTimeout)):
            job.result()
    with concurrent.futures.ThreadPoolExecutor(20) as threads:
        slow = list(threads.map(site.remote.hold.options(delay=3600).spawn, range(80)))
    page.goto(site.at(service="troubled", view="jobs"))
    totals = ["All 82", "2 failed", "0 running", "80 queued", "0 succeeded", "0 cancelled"]
    expect(page.locator(".filters a")).to_have_text(totals)
    expect(page.locator("#jobs-by-state")).to_contain_text("Showing 50 of 82")
    click(page, "Older")
    expect(cells(page, "jobs-by-state", "State")).to_have_text(["queued"] * 30 + ["failed"] * 2)
    click(page, "2 failed")
    expect(page.locator("#jobs-by-state .problem")).to_contain_text(["CallTimeout", "FileNotFoundError"])

    click(page, raised.id)
    expect(page.locator("#error pre")).to_contain_text("open(path)")
    expect(page.locator("#job")).to_contain_text("Attempts2")
    expect(page.locator("#failed-attempts .problem")).to_contain_text(["FileNotFoundError"] * 2)
    expect(page.locator("#output .text")).to_have_text(["opening /absent"] * 2)
    page.go_back()
    click(page, late.id)
    expect(page.locator("#error")).to_contain_text("did not finish within its timeout")
    expect(page.locator("#output .text")).to_have_text(["holding"])

    page.goto(site.at(view="jobs", job=slow[0].id))
    click(page, f"Cancel job {slow[0].id}", "button")
    click(page, "Go back", "button")
    assert slow[0].status() == "queued"
    confirm(page, f"job {slow[0].id}", "Cancel")
    assert slow[0].status() == "cancelled"
    expect(audited(page).first).to_have_text("jobs.cancel")
    click(page, "Overview")
    expect(page.locator("#needs-attention")).to_contain_text("2 jobs failed in the last hour")


@in_browser
def test_a_batch_shows_its_progress_and_failures_and_can_be_cancelled_and_retried(page, site):
    batch = site.remote.item.spawn_map(range(22), name="chapters")
    page.goto(site.at(view="batches"))
    progress = page.locator("#progress article")
    expect(progress).to_contain_text(re.compile(r"Ended20 of 22Failed4 items.*Rate[\d.]+/sTime leftabout \d"))
    click(page, "4 items")
    expect(page.locator("#failed-items .problem")).to_have_count(4)
    page.locator("#failed-items article", has_text="KeyError: 13").get_by_text(
        "Traceback", exact=True
    ).click()
    expect(page.locator("#failed-items details[open]")).to_contain_text("raise KeyError(number)")
    site.remote.mend()
    confirm(page, "batch chapters", "Retry")
    expect(progress).to_contain_text("Ended20 of 22Failed0")
    confirm(page, "batch chapters", "Cancel")
    assert (batch.progress().state, batch.progress().succeeded) == ("cancelled", 20)
    expect(audited(page)).to_contain_text(["batches.cancel", "batches.retry"])


@in_browser
def test_schedules_and_stored_data_are_listed(page, site, tmp_path):
    site.remote.say.schedule("0 3 * * *", name="nightly", timezone="Europe/Paris")
    (tmp_path / "weights").write_bytes(b"w" * 2**20)
    kt.put("models/v1/weights", src=str(tmp_path / "weights"))
    page.goto(site.at(view="schedules"))
    expect(page.locator("#timetable tbody")).to_contain_text(
        re.compile(r"nightlytroubled.say0 3 \* \* \* Europe/Paris20\d\d-")
    )
    click(page, "Data")
    expect(page.locator("#quota")).to_contain_text(re.compile(r"[\d.]+\sMiB of [\d.,]+\s.iB used"))
    for folder in "models/", "v1/":
        click(page, folder)
    expect(cells(page, "keys", "Name")).to_have_text(["weights"])
    kt.rm("models", recursive=True)


@in_browser
def test_six_tabs_and_a_seventh_all_follow_a_log(page, site):
    tabs = [page, *(page.context.new_page() for _ in range(6))]
    site.remote.say.options(request_id="tabs")("to begin")
    for tab in tabs:
        tab.goto(site.at(service="troubled", view="logs", search="tabs"))
    site.remote.say.options(request_id="tabs")("to all")
    for tab in tabs:
        expect(tab.locator("#logs .text")).to_have_text(["to begin", "to all"])
        expect(tab.locator("#link")).to_have_text("live")


@in_browser
def test_restarts_add_up_and_come_after_their_causes(page, site):
    for _ in range(2):
        with pytest.raises(kt.WorkerCrashed):
            site.remote.kill_worker()
    site.remote.say()
    [replica] = run(default_client().status("troubled")).replicas
    page.goto(site.at(service="troubled"))
    expect(page.locator("#events li div")).to_contain_text(["is restarting", "SIGKILL"] * 2)
    if site.backend == "local":
        [pod] = Machine().pods("troubled")
        pod.signal(signal.SIGKILL)
        expect(cells(page, "replicas", "Restarts")).to_have_text(["3"])
    else:
        site.installation.api.delete(path_to("Pod", site.installation.namespace, replica.name))
    expect(page.locator("#replicas")).to_contain_text("1 of 1 ready · 3 restarts in all")
    assert metric(site, "aiokt_restarts_total", "troubled") == 3


@in_browser
def test_a_canary_is_promoted_rolled_back_and_scaled(page, site):
    def deploy(edition, traffic):
        target = kt.cls(site.module.Troubled, name="troubled")
        target.to(small().serving(concurrency=4), init_args={"edition": edition}, traffic=traffic)

    deploy(2, traffic=25)
    list(site.remote.say.map(range(40)))
    page.goto(site.at(service="troubled"))
    expect(cells(page, "canary", "Revision")).to_have_text(["1 serving", "2 canary"])
    expect(cells(page, "canary", "Share")).to_have_text(["75%", "25%"])
    expect(cells(page, "canary", "p50")).to_have_text([re.compile(r"[\d.]+\sm?s")] * 2)
    confirm(page, "revision 2 of troubled", "Promote")
    expect(cells(page, "revisions", "State")).to_have_text(["serving", "retired"])
    confirm(page, "troubled to revision 1", "Roll back")
    expect(cells(page, "revisions", "State")).to_have_text(["serving", "retired", "retired"])
    expect(page.locator("#events")).to_contain_text("rolling back to revision 1")
    run(default_client().wait("troubled"))

    click(page, "Scale troubled", "button")
    page.get_by_role("spinbutton").fill("100000")
    click(page.get_by_role("dialog"), "Scale", "button")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("replicas")
    page.get_by_role("spinbutton").fill("0")
    page.keyboard.press("Enter")
    expect(page.locator("#replicas")).to_contain_text("0 of 0 ready · 3 restarts in all")
    expect(audited(page)).to_contain_text(["scale", "rollback", "promote"])
