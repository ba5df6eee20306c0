// Failed calls, in groups by their class and the line that raised them.

import { html } from "../dom.js";
import * as format from "../format.js";
import { folded, link, mono, problem, remark, since } from "../widgets.js";

export function failure({ error, traceback }) {
  return [problem(error), folded("Traceback", traceback)];
}

export function requestLink(view, service, id) {
  return link(view.address({ service, view: "logs", search: id }), mono(id));
}

function group(view, each) {
  const { service, kind, method, replica, count, time, first, is_job, request_id, request_ids } = each;
  const where = format.listed(method && `${method}()`, replica);
  return html(
    "article",
    { "data-key": `${service} ${kind}` },
    problem(each.error),
    html(
      "p",
      { class: "faint" },
      html("b", {}, count > 1 ? format.count(count, "time") : "Once"),
      !view.service && [" in ", link(view.address({ service }), service)],
      each.messages_differ && ", not all with this message",
      count > 1 ? [": the first ", since(first, view.now), ", the latest "] : ", ",
      since(time, view.now),
      where && ` · ${where}`,
    ),
    html(
      "p",
      { class: "links faint" },
      is_job && link(view.address({ service, view: "jobs", job: request_id }), "Latest job"),
      html("span", {}, "Logs of"),
      request_ids.map((id) => requestLink(view, service, id)),
    ),
    folded("Traceback", each.traceback),
  );
}

export function errorGroups(view, groups) {
  return groups.length ? groups.map((each) => group(view, each)) : remark("No call has failed.");
}

export function errors(view, shown = Infinity) {
  return view.panel("Recent errors", {
    ask: () => view.ask("errors", { name: view.service }),
    draw: (groups) => [
      errorGroups(view, groups.slice(0, shown)),
      groups.length > shown && link(view.address({ view: "errors" }), "More errors"),
    ],
  });
}
