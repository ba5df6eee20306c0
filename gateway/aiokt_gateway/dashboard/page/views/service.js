// A service's summary. A status leaves out the fields that are at their default.

import { charts } from "../charts.js";
import { html } from "../dom.js";
import * as format from "../format.js";
import { card } from "../view.js";
import { folded, link, moment, remark } from "../widgets.js";
import { errorGroups } from "./errors.js";
import { logs } from "./logs.js";
import { replicas } from "./replicas.js";
import { canary, revisions } from "./revisions.js";

const CHARTED_SECONDS = 900;
const ERRORS_SHOWN = 3;
const EVENTS_SHOWN = 50;

export function service(view) {
  if (!view.summary) return remains(view);
  let points = [];
  // The page keeps its points, so a chart goes on across a change of gateway.
  const ask = async () => {
    const name = view.service;
    const [status, later, errors] = await Promise.all([
      view.ask("status", { name }),
      view.ask("history", { name, since: points.at(-1)?.time ?? 0 }),
      view.canDeploy ? view.ask("errors", { name }) : [],
    ]);
    points = points.concat(later).filter(({ time }) => time > view.now - CHARTED_SECONDS);
    return [status, errors];
  };
  const draw = ([status, errors]) => [
    description(status),
    canary(view, status),
    html(
      "div",
      { id: "charts", "data-key": "charts" },
      charts(points, { isWeb: ["asgi", "app"].includes(status.kind) }),
    ),
    errors.length > 0 && latestErrors(view, errors),
    replicas(view, status),
    html(
      "div",
      { class: "pair", "data-key": "pair" },
      revisions(view, status),
      card("Events", events(status.events)),
    ),
  ];
  return view.polled({ ask, draw });
}

function description({ kind = "fn", revision, owner, endpoint, routes = [], autoscaler }) {
  return [
    remark(format.listed(kind, revision && `revision ${revision}`, owner && `by ${owner}`, endpoint, routes)),
    autoscaler?.reason && remark(`Autoscaler: ${autoscaler.reason}`),
  ];
}

function latestErrors(view, errors) {
  const all = link(
    view.address({ service: view.service, view: "errors" }),
    `All ${errors.length} kinds of error`,
  );
  return card(
    "Recent errors",
    errorGroups(view, errors.slice(0, ERRORS_SHOWN)),
    errors.length > ERRORS_SHOWN && all,
  );
}

// The newest first. An event may go on with a stack or a list.
function events(list = []) {
  const item = ({ time, text }) => {
    const [first, ...rest] = format.printable(text).split("\n");
    return html(
      "li",
      { "data-key": `${time} ${first}` },
      moment(time),
      html("div", {}, first, folded("More", rest.join("\n"))),
    );
  };
  if (!list.length) return remark("Nothing has happened yet.");
  return html(
    "ol",
    { class: "events", tabindex: 0, "aria-label": "Events, the newest first" },
    list.toReversed().map(item),
  );
}

// A first deploy that fails leaves no service, and only these say why.
function remains(view) {
  return [
    view.panel("Events", {
      ask: () => view.ask("logs.latest", { name: view.service, kind: "events", limit: EVENTS_SHOWN }),
      draw: ({ lines }) => events(lines),
      ifMissing: remark,
    }),
    view.canDeploy && logs(view),
  ];
}
