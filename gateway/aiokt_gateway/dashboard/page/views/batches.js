// Batches with their progress, or one with its failed items.

import { action } from "../confirm.js";
import { html } from "../dom.js";
import * as format from "../format.js";
import { facts, link, pill, problem, remark, row, since } from "../widgets.js";
import { failure, requestLink } from "./errors.js";

const LISTED = 100;
const PAGE = 50;

export const batchAddress = (view, { service, id }, skip) =>
  view.address({ service, view: "batches", batch: id, skip });

function actions(view, { service, id, name, state, failed, cancelled, step }) {
  const cancel = action(view, "Cancel", `batch ${name}`, {
    detail: "Its unfinished items are cancelled. The results so far are kept.",
    operation: "batches.cancel",
    args: () => ({ name: service, id }),
  });
  const retry = action(view, "Retry", `batch ${name}`, {
    detail: `${format.count(failed + cancelled, "item")} that failed or were cancelled will run again.`,
    operation: "batches.retry",
    args: () => ({ name: service, id, step }),
  });
  return [(state === "running" || state === "receiving") && cancel, failed + cancelled > 0 && retry];
}

function progress(view, batch) {
  const { name, service, total, queued, running, succeeded, failed, cancelled, rate, has_all_inputs } = batch;
  const left = queued + running;
  return html(
    "article",
    { "data-key": batch.id },
    row(html("h3", {}, name, " ", pill(batch.state)), actions(view, batch)),
    html("progress", { max: total || 1, value: succeeded + failed, "aria-label": `Progress of ${name}` }),
    facts({
      Service: view.service ? null : link(view.address({ service }), service),
      Ended: `${format.whole(succeeded + failed)} of ${format.whole(total)}${has_all_inputs ? "" : " so far"}`,
      Failed: failed ? link(batchAddress(view, batch), format.count(failed, "item")) : 0,
      Running: format.whole(running),
      Queued: format.whole(queued),
      Cancelled: cancelled ? format.whole(cancelled) : null,
      Rate: left && rate != null ? `${format.number(rate)}/s` : null,
      "Time left":
        left && rate ? `${has_all_inputs ? "about" : "at least"} ${format.duration(left / rate)}` : null,
      Size: format.bytes(batch.size),
      Created: since(batch.created, view.now),
    }),
    problem(batch.trouble),
  );
}

function failedItems(view, id) {
  const [service, skip] = [view.service, Number(view.place.skip ?? 0)];
  const item = (each) =>
    html(
      "article",
      { "data-key": each.item },
      html("p", {}, `Item ${each.item}, with the logs of `, requestLink(view, service, each.request_id)),
      failure(each),
    );
  const draw = (items) => [
    row(
      remark(items.length ? `Failures ${skip + 1} to ${skip + items.length}, as they ended.` : "None here."),
      skip > 0 && link(batchAddress(view, { service, id }, Math.max(skip - PAGE, 0)), "Earlier"),
      items.length === PAGE && link(batchAddress(view, { service, id }, skip + PAGE), "Later"),
    ),
    items.map(item),
  ];
  return view.panel("Failed items", {
    ask: () => view.ask("batches.failures", { name: service, id, skip }),
    draw,
  });
}

export function batches(view) {
  const { batch: id } = view.place;
  const draw = (all) => {
    const shown = all.filter((batch) => !id || batch.id === id);
    return [
      shown.map((batch) => progress(view, batch)),
      !shown.length &&
        remark(id ? "It is not among this service's newest batches." : "None. spawn_map() starts one."),
      shown.length === LISTED && remark(`These are the newest ${LISTED}. \`kt batches list\` gives more.`),
    ];
  };
  const list = view.panel("Progress", {
    ask: () => view.ask("batches.overview", { name: view.service }),
    draw,
  });
  return [list, id && view.canDeploy && failedItems(view, id)];
}
