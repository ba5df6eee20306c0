// Jobs: their totals and a page of them, or one with its errors and its output.

import { action } from "../confirm.js";
import { html } from "../dom.js";
import * as format from "../format.js";
import { card } from "../view.js";
import {
  choices,
  code,
  facts,
  link,
  logLine,
  moment,
  mono,
  pill,
  problem,
  remark,
  row,
  since,
  table,
} from "../widgets.js";
import { failure } from "./errors.js";

const STATES = ["failed", "running", "queued", "succeeded", "cancelled"];
const ATTEMPTS_SHOWN = 20;

export const jobs = (view) => (view.place.job ? oneJob(view, view.place.job) : list(view));

const ranFor = (view, { started, ended }) => started && format.duration((ended ?? view.now) - started);

function actionOn(view, { id, state, created }) {
  if (state === "succeeded") return null;
  if (state === "failed" || state === "cancelled") {
    const detail = "It is queued again with the same arguments. Its present error and output are deleted.";
    return action(view, "Retry", `job ${id}`, {
      detail,
      operation: "jobs.retry",
      args: () => ({ id, created }),
    });
  }
  const detail = "It ends as cancelled. What it has done so far is not undone.";
  return action(view, "Cancel", `job ${id}`, { detail, operation: "jobs.cancel", args: () => ({ id }) });
}

function list(view) {
  const { service, state, before } = view.place;
  const address = (more) => view.address({ service, view: "jobs", ...more });
  const columns = {
    Id: (job) => link(view.address({ service: job.service, view: "jobs", job: job.id }), mono(job.id)),
    Service: !service && ((job) => link(view.address({ service: job.service }), job.service)),
    Method: ({ method }) => method && mono(method),
    State: (job) => pill(job.state),
    Created: ({ created }) => since(created, view.now),
    "Ran for": (job) => ranFor(view, job),
    Attempts: ({ attempts }) => attempts,
    Action: (job) => actionOn(view, job),
  };
  const draw = ({ totals, jobs, next }) => {
    const all = Object.values(totals).reduce((sum, count) => sum + count, 0);
    const filters = STATES.map((each) => [
      `${format.whole(totals[each] ?? 0)} ${each}`,
      address({ state: each }),
      each === state,
    ]);
    const ifEmpty = all ? "None here." : "None. spawn() starts one.";
    return [
      html(
        "nav",
        { class: "filters", "aria-label": "State" },
        choices([[`All ${format.whole(all)}`, address(), !state], ...filters]),
      ),
      jobs.length > 0 &&
        row(
          remark(
            `Showing ${jobs.length} of ${format.whole(state ? (totals[state] ?? 0) : all)}, the newest first.`,
          ),
          before && link(address({ state }), "Newest"),
          next && link(address({ state, before: next }), "Older"),
        ),
      table(jobs, columns, { key: ({ id }) => id, note: ({ error }) => problem(error), ifEmpty }),
    ];
  };
  const ask = () => view.ask("jobs.page", { name: service, state, before: before && Number(before) });
  return view.panel("Jobs by state", { ask, draw, isCostly: true });
}

function oneJob(view, id) {
  const failuresOf = ({ service, request_id, created }) =>
    view.ask("logs.latest", { name: service, kind: "failures", request_id, limit: ATTEMPTS_SHOWN }).then(
      ({ lines }) => lines.filter(({ time }) => time >= created),
      (error) => (error.status === 404 ? [] : Promise.reject(error)), // its service's logs have expired
    );
  const ask = async () => {
    const job = await view.ask("jobs.describe", { id });
    return [job, job.attempts > 1 || (job.attempts && job.state === "queued") ? await failuresOf(job) : []];
  };
  const draw = ([job, failures]) => [
    card("Job", description(view, job)),
    job.error && card("Error", problem(job.error), job.traceback && code(job.traceback)),
    failures.length > 0 && card("Failed attempts", failures.map(attempt)),
    card("Output", output(job)),
  ];
  return view.restricted("Job", () => view.polled({ ask, draw, isCostly: true }));
}

function description(view, job) {
  const at = (time) => time && moment(time);
  return [
    row(html("h3", {}, mono(job.id), " ", pill(job.state)), actionOn(view, job)),
    facts({
      Method: job.method,
      Attempts: job.attempts,
      "Retries allowed": job.retries,
      Timeout: job.timeout && format.duration(job.timeout),
      Created: at(job.created),
      Due: at(job.due),
      Started: at(job.started),
      Ended: at(job.ended),
      "Ran for": ranFor(view, job),
      Replica: job.replicas.join(", "),
    }),
  ];
}

function attempt(each) {
  return html(
    "article",
    { "data-key": each.time },
    remark([moment(each.time), ` ${each.replica}`]),
    failure(each),
  );
}

function output({ lines, line_count }) {
  if (!lines.length) return remark("It has printed nothing.");
  return [
    line_count > lines.length &&
      remark(`The last ${lines.length} of ${format.count(line_count, "line")}. \`kt jobs logs\` gives all.`),
    html(
      "div",
      { class: "log", tabindex: 0, role: "group", "aria-label": "Lines" },
      lines.map((line) => logLine(line, line.text)),
    ),
  ];
}
