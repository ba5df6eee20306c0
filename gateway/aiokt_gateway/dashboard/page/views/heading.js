// A service's name and health, above each of its views.

import { html } from "../dom.js";
import { stateOf, troublesOf } from "../health.js";
import { pill, problem, remark, row } from "../widgets.js";

function absence({ gateway, last }) {
  const cause = last?.failure ?? last?.cause;
  return [
    remark(`The namespace ${gateway.namespace} has no service of this name${last ? " any more" : ""}.`),
    problem(cause && `When last seen: ${cause}`),
  ];
}

export function heading(view) {
  return view.live(html("div", { id: "heading" }), () => {
    const { summary } = view;
    return [
      row(html("h1", {}, view.service), pill(summary ? stateOf(summary) : "not deployed")),
      summary ? troublesOf(summary).map(problem) : absence(view),
    ];
  });
}
