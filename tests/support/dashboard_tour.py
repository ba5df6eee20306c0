"""A short use of the dashboard, with each kind of request that it makes, however a gateway is reached."""

import concurrent.futures
import contextlib

import pytest
from playwright.sync_api import expect

import aiokt as kt
from support import troubled
from support.browser import cells, click, confirm, kt_dashboard, launched
from support.callers import small
from support.faults.copies import copy_of


def tour(page, dashboard, remote):
    name = remote.service_name
    with pytest.raises(ValueError):
        remote.fail_quietly.options(request_id=f"toured-{name}")("on tour")
    job = remote.read.spawn("/absent")
    remote.item.spawn_map(range(5), name=f"of-{name}")

    page.goto(dashboard.at())
    expect(page.locator("#needs-attention article", has_text=name).first).to_contain_text(
        "failed in the last"
    )
    click(page.locator("#recent-errors"), f"toured-{name}")
    expect(page.locator("#logs .text")).to_contain_text(["ValueError: on tour"])
    click(page.locator(".tabs"), "Batches")
    click(page, "1 item")
    expect(page.locator("#failed-items")).to_contain_text("KeyError: 3")
    click(page.locator(".tabs"), "Jobs")
    click(page, job.id)
    expect(page.locator("#error")).to_contain_text("FileNotFoundError")
    remote.mend()
    confirm(page, f"job {job.id}", "Retry")
    expect(page.locator("#job .pill")).to_have_text("succeeded")
    click(page.locator(".tabs"), "Summary")
    expect(page.locator("[data-series=ready]")).to_have_text("1")
    click(page, "Audit log")
    expect(page.locator("#changes tr", has_text=job.id)).to_contain_text("jobs.retry")


def tour_through_kt_dashboard(gateways, names=("toured",), owners=None):
    """On the default client's gateways. `owners` has the name of a gateway for some services."""

    def visit(page):
        for remote in remotes:
            tour(page, dashboard, remote)
        click(page, "Gateways")
        expect(cells(page, "owners", "State")).to_have_text(["serving"] * gateways)
        for name, owner in (owners or {}).items():
            expect(
                page.locator("#owners tbody", has_text=owner).get_by_role("link", name=name, exact=True)
            ).to_be_visible()

    with copy_of(troubled) as module, contextlib.ExitStack() as stack:
        with concurrent.futures.ThreadPoolExecutor() as threads:
            deploys = [threads.submit(kt.cls(module.Troubled, name=name).to, small()) for name in names]
            dashboard, in_chromium = stack.enter_context(kt_dashboard()), stack.enter_context(launched())
        remotes = [deploy.result().options(stream_logs=False) for deploy in deploys]
        for remote in remotes:
            stack.callback(remote.teardown)
        in_chromium(visit)
