// Which view an address leads to. It is all after the `#`: namespace, service, view, and the view's own.

import { html } from "./dom.js";
import { audit } from "./views/audit.js";
import { batches } from "./views/batches.js";
import { calls } from "./views/calls.js";
import { data } from "./views/data.js";
import { errors } from "./views/errors.js";
import { gateways } from "./views/gateways.js";
import { heading } from "./views/heading.js";
import { jobs } from "./views/jobs.js";
import { logs } from "./views/logs.js";
import { overview } from "./views/overview.js";
import { schedules } from "./views/schedules.js";
import { service } from "./views/service.js";
import { choices, remark } from "./widgets.js";

// These show one service's, or the whole namespace's.
const OF_EITHER = {
  errors: { title: "Errors", build: errors },
  jobs: { title: "Jobs", build: jobs },
  batches: { title: "Batches", build: batches },
  schedules: { title: "Schedules", build: schedules },
};

export const SECTIONS = {
  "": { title: "Overview", build: overview },
  ...OF_EITHER,
  data: { title: "Data", build: data },
  gateways: { title: "Gateways", build: gateways },
  audit: { title: "Audit log", build: audit },
};

const TABS = {
  "": { title: "Summary", build: service },
  logs: { title: "Logs", build: logs },
  calls: { title: "Running calls", build: calls },
  ...OF_EITHER,
};

const UNKNOWN = { title: "Not found", build: () => remark("This address names no view of the dashboard.") };

export function pageFor(view) {
  const [known, name] = [view.service ? TABS : SECTIONS, view.place.view ?? ""];
  const { title, build } = Object.hasOwn(known, name) ? known[name] : UNKNOWN;
  if (!view.service) return { title, content: [html("h1", {}, title), build(view)] };
  const tab = ([each, { title }]) => [
    title,
    view.address({ service: view.service, view: each }),
    each === name,
  ];
  const tabs = html(
    "nav",
    { class: "tabs", "aria-label": "Service" },
    choices(Object.entries(TABS).map(tab)),
  );
  return { title: view.service, content: [heading(view), tabs, build(view)] };
}
