// What is shown of a service. A status leaves out the fields that are at their default.

import { dot, html, pill, table } from "./dom.js";
import * as format from "./format.js";

const mono = (text) => html("span", { class: "mono", title: text }, text);
const prose = (text) => html("span", { class: "prose" }, text ?? "");
const when = (time, text) => html("span", { title: new Date(time * 1000).toLocaleString() }, text);

function readiness({ replicas = [], revisions = [], desired_replicas = 0 }) {
  const desired = revisions.reduce((sum, each) => sum + (each.desired_replicas ?? 0), 0) || desired_replicas;
  return `${replicas.filter((replica) => replica.state === "ready").length}/${desired} ready`;
}

export function link(service, point, href, isCurrent) {
  const load = point?.calls ? ` · ${format.number(point.calls)}/s` : "";
  return html(
    "a",
    { href, title: service.name, "aria-current": isCurrent },
    dot(service.state),
    html("b", {}, service.name),
    html("small", {}, service.state === "idle" ? "idle" : readiness(service) + load),
  );
}

export function heading(service) {
  const { kind = "fn", revision, owner, endpoint, routes = [], autoscaler, cause } = service;
  const facts = [kind, revision && `revision ${revision}`, owner && `by ${owner}`, endpoint, ...routes];
  return [
    html("h1", {}, service.name),
    pill(service.state),
    html("p", { class: "faint" }, facts.filter(Boolean).join(" · ")),
    autoscaler?.reason && html("p", { class: "faint" }, `Autoscaler: ${autoscaler.reason}`),
    html("p", { class: "problem" }, cause),
  ];
}

function usageCells(usage) {
  if (!usage) return [null, null, null];
  const { cpu = 0, memory = 0, memory_limit, gpu_utilization, gpu_memory } = usage;
  const gpu = [
    gpu_utilization != null && format.percent(gpu_utilization),
    gpu_memory != null && format.bytes(gpu_memory),
  ];
  return [
    format.cores(cpu),
    format.bytes(memory) + (memory_limit ? ` of ${format.bytes(memory_limit)}` : ""),
    gpu.filter(Boolean).join(", ") || null,
  ];
}

export function replicas({ replicas = [] }) {
  const rows = replicas.map(({ name, state, revision, ranks = [], in_flight = 0, restarts = 0, usage, cause }) => [
    mono(name),
    pill(state),
    revision,
    ranks.length > 1 ? `${ranks[0]}–${ranks.at(-1)}` : ranks[0],
    in_flight,
    restarts,
    ...usageCells(usage),
    cause ? prose(cause) : "",
  ]);
  const headings = ["Name", "State", "Revision", "Ranks", "Calls", "Restarts", "CPU", "Memory", "GPU", ""];
  return table(headings, rows, "None is running.");
}

export function revisions({ revisions = [] }, now) {
  const rows = revisions.map(({ number, state, created, cause, traffic }) => [
    number,
    pill(state),
    when(created, format.ago(created, now)),
    prose([traffic == null ? "" : `${+traffic.toFixed(1)}% of calls`, cause].filter(Boolean).join("; ")),
  ]);
  return table(["Number", "State", "Deployed", ""], rows.reverse(), "None yet.");
}

export function events({ events = [] }) {
  const rows = events.map(({ time, text }) => [when(time, format.clock(time)), prose(text)]);
  return table(["Time", "What happened"], rows.reverse(), "Nothing has happened since the gateway started.");
}

export function jobs(jobs, now) {
  const rows = jobs.map(({ id, method, state, created, started, ended, attempts = 0 }) => [
    mono(id),
    method || null,
    pill(state),
    when(created, format.ago(created, now)),
    started && format.duration(Math.max(0, (ended ?? now) - started)),
    attempts,
  ]);
  return table(["Id", "Method", "State", "Created", "Ran for", "Attempts"], rows, "None. spawn() starts one.");
}
