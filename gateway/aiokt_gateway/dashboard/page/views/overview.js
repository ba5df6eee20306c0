// The namespace at a glance, with what is wrong first.

import { html } from "../dom.js";
import * as format from "../format.js";
import { stateOf, troublesOf, urgencyOf, worstFirst } from "../health.js";
import { poll } from "../polling.js";
import { card } from "../view.js";
import { link, pill, remark, row, table } from "../widgets.js";
import { batchAddress } from "./batches.js";
import { USAGE_EVERY, usageText } from "./data.js";
import { errors } from "./errors.js";
import { GATEWAYS_EVERY, gatewayTroubles } from "./gateways.js";

const PAGE = 50;
const ERRORS_SHOWN = 5;
const RECENT = 3600; // seconds for which failed work needs attention
const NEARLY_FULL = 0.9;

// A finding is {subject, href, state, tone, troubles}. These find those that are not of one service.
const CHECKS = [
  {
    subject: "Gateways",
    section: "gateways",
    operation: "gateways",
    every: GATEWAYS_EVERY,
    forAll: true,
    find: ofGateways,
  },
  {
    subject: "Jobs",
    section: "jobs",
    operation: "jobs.page",
    args: { state: "failed" },
    every: 10_000,
    find: ofJobs,
  },
  { subject: "Batches", section: "batches", operation: "batches.overview", every: 10_000, find: ofBatches },
  { subject: "Data", section: "data", operation: "keys.usage", every: USAGE_EVERY, find: ofData },
];

function ofGateways(view, report) {
  const troubles = gatewayTroubles(report);
  return troubles.length ? [{ state: "degraded", tone: "red", troubles }] : [];
}

function ofJobs(view, { jobs, next }) {
  const recent = jobs.filter(({ ended }) => view.now - ended < RECENT);
  if (!recent.length) return [];
  const many = `${format.count(recent.length, "job")}${next && recent.length === jobs.length ? " or more" : ""}`;
  const href = view.address({ view: "jobs", state: "failed" });
  return [{ href, state: "failed", tone: "amber", troubles: [`${many} failed in the last hour`] }];
}

function ofBatches(view, batches) {
  const isCurrent = ({ state, idle_since }) =>
    state !== "cancelled" && view.now - (idle_since ?? view.now) < RECENT;
  return batches
    .filter((batch) => (batch.failed || batch.trouble) && isCurrent(batch))
    .map((batch) => ({
      subject: `Batch ${batch.name}`,
      href: batchAddress(view, batch),
      state: batch.state,
      tone: "amber",
      troubles: [
        batch.failed && `${format.whole(batch.failed)} of ${format.count(batch.total, "item")} failed`,
        batch.trouble,
      ],
    }));
}

function ofData(view, usage) {
  return usage.bytes > NEARLY_FULL * usage.quota
    ? [{ state: "nearly full", tone: "amber", troubles: [usageText(usage)] }]
    : [];
}

function ofServices(view) {
  return view.overview.services
    .filter((summary) => urgencyOf(summary) < 2)
    .map((summary) => ({
      subject: summary.name,
      href: view.address({ service: summary.name }),
      state: stateOf(summary),
      tone: urgencyOf(summary) ? "amber" : "red",
      troubles: troublesOf(summary),
    }));
}

// A check that cannot be made is a finding too, so that silence means that all is well.
function attention(view) {
  const checks = CHECKS.filter((check) => check.forAll || view.canDeploy);
  const found = new Map();
  for (const check of checks) {
    const keep = (findings) => {
      const usual = { subject: check.subject, href: view.address({ view: check.section }) };
      found.set(
        check,
        findings.map((finding) => ({ ...usual, ...finding })),
      );
      view.redraw();
    };
    poll(view.signal, {
      ask: () => view.ask(check.operation, check.args),
      take: (answer) => keep(check.find(view, answer)),
      fail: (error) => keep([{ state: "unknown", tone: "amber", troubles: [error.message] }]),
      every: check.every,
      isCostly: true,
    });
  }
  const item = ({ subject, href, state, tone, troubles }) =>
    html(
      "article",
      { "data-key": href, class: `finding ${tone}` },
      html("h3", {}, link(href, subject), " ", pill(state, tone)),
      troubles.filter(Boolean).map((text) => html("p", {}, text)),
    );
  const draw = () => {
    const all = [...ofServices(view), ...checks.flatMap((check) => found.get(check) ?? [])];
    const ordered = ["red", "amber"].flatMap((tone) => all.filter((finding) => finding.tone === tone));
    const allWell = view.canDeploy
      ? "Nothing."
      : "Nothing among the services and gateways. The rest needs a token with scope 'deploy'.";
    return [
      ordered.slice(0, PAGE).map(item),
      ordered.length > PAGE && remark(`And ${format.whole(ordered.length - PAGE)} more.`),
      !ordered.length && remark(found.size < checks.length ? "Checking…" : allWell),
    ];
  };
  return card("Needs attention", view.live(html("div", { class: "content" }), draw));
}

function services(view) {
  const skip = Number(view.place.skip) || 0;
  const columns = {
    Name: ({ name }) => link(view.address({ service: name }), name),
    State: (summary) => [pill(stateOf(summary)), summary.canary != null && [" ", pill("canary")]],
    Ready: ({ ready, desired }) => `${ready} of ${desired}`,
    "Calls/s": ({ rate }) => format.number(rate),
    "Failed, 1 min": ({ minute }) => format.whole(minute.failed),
    p99: ({ p99 }) => p99 && format.duration(p99),
    Queued: ({ queued }) => format.whole(queued),
  };
  const draw = () => {
    const all = worstFirst(view.overview.services);
    const shown = all.slice(skip, skip + PAGE);
    const ifEmpty = all.length
      ? "None here."
      : "None yet. Deploy one with `kt deploy FILE`, and it will appear by itself.";
    return [
      (all.length > PAGE || skip > 0) &&
        row(
          remark(`Showing ${shown.length} of ${format.whole(all.length)}, the worst first.`),
          skip > 0 && link(view.address({ skip: Math.max(skip - PAGE, 0) }), "Previous"),
          skip + PAGE < all.length && link(view.address({ skip: skip + PAGE }), "Next"),
        ),
      table(shown, columns, { key: ({ name }) => name, ifEmpty }),
    ];
  };
  return card("All services", view.live(html("div", { class: "content" }), draw));
}

export const overview = (view) => [
  attention(view),
  view.canDeploy && errors(view, ERRORS_SHOWN),
  services(view),
];
