// A service's replicas, and changing their number.

import { action } from "../confirm.js";
import { html } from "../dom.js";
import * as format from "../format.js";
import { card } from "../view.js";
import { mono, pill, remark, row, table } from "../widgets.js";

function scale(view, { name, desired_replicas = 0 }) {
  const input = () =>
    html("input", { type: "number", min: 0, step: 1, required: "", autofocus: "", value: desired_replicas });
  return action(view, "Scale", name, {
    detail: `It is set to ${format.count(desired_replicas, "replica")}. Those that go finish their calls first.`,
    field: () => html("label", {}, "Replicas", input()),
    operation: "scale",
    args: (input) => ({ name, replicas: input.valueAsNumber, wait: false }),
  });
}

function memory({ usage }) {
  return (
    usage &&
    format.bytes(usage.memory ?? 0) + (usage.memory_limit ? ` of ${format.bytes(usage.memory_limit)}` : "")
  );
}

function gpu({ gpu_type, usage: { gpu_utilization, gpu_memory } = {} }) {
  return format.listed(
    gpu_type,
    gpu_utilization != null && format.percent(gpu_utilization),
    gpu_memory != null && format.bytes(gpu_memory),
  );
}

const ranks = ({ ranks = [] }) => (ranks.length > 1 ? `${ranks[0]}–${ranks.at(-1)}` : ranks[0]);
const calls = ({ in_flight = 0, abandoned }) =>
  abandoned ? `${in_flight} (${abandoned} abandoned)` : in_flight;

export function replicas(view, status) {
  const { replicas: list = [], autoscaler } = status;
  const { ready = 0, desired = 0, restarts = 0 } = view.summary ?? {};
  const isGang = list.some((replica) => replica.ranks);
  const columns = {
    Name: ({ name, spot }) => [mono(name), spot && " (spot)"],
    State: ({ state }) => pill(state),
    Revision: ({ revision }) => revision,
    Ranks: isGang && ranks,
    Calls: calls,
    Restarts: ({ restarts = 0 }) => restarts,
    CPU: ({ usage }) => usage && format.cores(usage.cpu ?? 0),
    Memory: memory,
    GPU: list.some(gpu) && gpu,
  };
  const totals = format.listed(`${ready} of ${desired} ready`, `${format.count(restarts, "restart")} in all`);
  return card(
    "Replicas",
    row(remark(totals), !autoscaler && !isGang && status.revision && scale(view, status)),
    table(list, columns, {
      key: ({ name }) => name,
      note: ({ cause }) => cause,
      ifEmpty: "None is running.",
    }),
  );
}
