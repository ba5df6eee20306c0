// The calls that a service's workers are running, and where each thread is.

import { html, show } from "../dom.js";
import * as format from "../format.js";
import { card } from "../view.js";
import { code, mono, pill, problem, remark, row, table } from "../widgets.js";
import { requestLink } from "./errors.js";

const SHOWN = 100;

function running(view, list) {
  const oldest = list.toSorted((a, b) => b.age - a.age).slice(0, SHOWN);
  const columns = {
    Request: ({ request_id }) => requestLink(view, view.service, request_id),
    State: ({ abandoned }) => pill(abandoned ? "abandoned" : "running"),
    Method: ({ method }) => method && mono(method),
    Replica: ({ replica }) => mono(replica),
    Age: ({ age }) => format.duration(age),
  };
  const totals = format.listed(
    `${format.whole(list.length)} running`,
    `${format.whole(view.summary?.queued ?? 0)} queued`,
    list.length > SHOWN && `showing the oldest ${SHOWN}`,
    list.some((call) => call.abandoned) && "an abandoned call has timed out or was cancelled, and still runs",
  );
  const key = ({ replica, request_id }) => `${replica} ${request_id}`;
  return [remark(totals), table(oldest, columns, { key, ifEmpty: "No call is running." })];
}

// Only on request, since it interrupts every worker.
function stacks(view) {
  const content = html("div", { class: "content" });
  const take = async () => {
    show(content, remark("Loading…"));
    try {
      const found = Object.entries(await view.ask("stacks", { name: view.service }));
      const each = ([worker, text]) => html("article", {}, html("h3", {}, worker), code(text));
      show(
        content,
        remark(`As of ${format.dated(Date.now() / 1000)}.`),
        found.map(each),
        !found.length && remark("No worker is running."),
      );
    } catch (error) {
      show(content, problem(error.message));
    }
  };
  return card(
    "Stacks",
    row(remark("Where each call is now."), html("button", { onclick: take }, "Take stacks")),
    content,
  );
}

export function calls(view) {
  const source = {
    ask: () => view.ask("calls", { name: view.service }),
    draw: (list) => running(view, list),
  };
  return [view.panel("Running calls", source), view.canDeploy && stacks(view)];
}
