// A service's revisions, a canary beside the one that serves, and changing which of them does.

import { action } from "../confirm.js";
import * as format from "../format.js";
import { card } from "../view.js";
import { pill, remark, row, since, table } from "../widgets.js";

const canaryAmong = (revisions) => revisions.find(({ state }) => state === "canary");

function rollBack(view, name, revision, detail) {
  const args = () => ({ name, revision, wait: false });
  return action(view, "Roll back", `${name} to revision ${revision}`, {
    detail,
    operation: "rollback",
    args,
  });
}

export function revisions(view, { name, revision: serving, revisions = [] }) {
  const trial = canaryAmong(revisions);
  const detail = [
    `Its code and settings are deployed again as a new revision, which takes all calls from revision ${serving}.`,
    trial && ` The canary, revision ${trial.number}, is withdrawn.`,
  ];
  const isRetired = ({ state }) => state === "retired";
  const columns = {
    Number: ({ number }) => number,
    State: ({ state }) => pill(state),
    Deployed: ({ created }) => since(created, view.now),
    Action:
      view.canDeploy &&
      revisions.some(isRetired) &&
      ((each) => isRetired(each) && rollBack(view, name, each.number, detail)),
  };
  const options = {
    key: ({ number }) => number,
    note: ({ cause }) => cause,
    ifEmpty: "None yet.",
    isSlim: true,
  };
  return card("Revisions", table(revisions.toReversed(), columns, options));
}

export function canary(view, { name, revision: serving, revisions = [], replicas = [] }) {
  const trial = canaryAmong(revisions);
  if (!trial) return null;
  const readyOf = (number) =>
    replicas.filter((each) => each.revision === number && each.state === "ready").length;
  const columns = {
    Revision: ({ number, state }) => [number, " ", pill(state)],
    Share: ({ traffic }) => traffic != null && format.percent(traffic / 100),
    Ready: ({ number, desired_replicas = 0 }) => `${readyOf(number)} of ${desired_replicas}`,
    Calls: ({ calls = 0 }) => format.whole(calls),
    Failed: ({ calls, errors = 0 }) =>
      calls ? `${format.whole(errors)} (${format.percent(errors / calls)})` : 0,
    p50: ({ p50 }) => p50 && format.duration(p50),
    p95: ({ p95 }) => p95 && format.duration(p95),
  };
  const promote = action(view, "Promote", `revision ${trial.number} of ${name}`, {
    detail: `It takes all calls once its replicas are ready, and revision ${serving} is retired.`,
    operation: "promote",
    args: () => ({ name, revision: trial.number, wait: false }),
  });
  const withdraw = rollBack(view, name, serving, `The canary, revision ${trial.number}, is withdrawn.`);
  const sides = revisions.filter(({ number }) => number === serving || number === trial.number);
  return card(
    "Canary",
    row(remark("Counted since the share last changed."), promote, withdraw),
    table(sides, columns, { key: ({ number }) => number, note: ({ cause }) => cause }),
  );
}
