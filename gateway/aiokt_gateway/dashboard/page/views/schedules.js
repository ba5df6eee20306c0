// Schedules, with when each runs next.

import * as format from "../format.js";
import { link, moment, mono, table } from "../widgets.js";

export function schedules(view) {
  const columns = {
    Name: ({ name }) => mono(name),
    Calls: ({ service, method }) => [link(view.address({ service }), service), method && `.${method}`],
    When: ({ cron, timezone }) => [mono(cron), ` ${timezone}`],
    "Next run": ({ next_runs: [next] }) => next && moment(Date.parse(next) / 1000),
    "Last job": ({ service, last_job: job }) =>
      job && link(view.address({ service, view: "jobs", job }), mono(job)),
    Skipped: ({ skipped }) => format.whole(skipped),
  };
  const options = {
    key: ({ service, name }) => `${service} ${name}`,
    note: (each) => each.description,
    ifEmpty: "None. schedule() makes one.",
  };
  return view.panel("Timetable", {
    ask: () => view.ask("schedules.list"),
    draw: (all) =>
      table(
        all.filter(({ service }) => !view.service || service === view.service),
        columns,
        options,
      ),
    every: 5000,
  });
}
