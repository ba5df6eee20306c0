// What is wrong with a service, judged from its summary in the overview.

import * as format from "./format.js";
import { toneOf } from "./widgets.js";

const FAILING_SHARE = 0.05; // as the alert in the manual has it
const NOTABLE_SHARE = 0.01;

const failsAt = (share, { calls, failed }) => failed > 0 && failed >= share * calls;
const failedIn = ({ calls, failed }, time) =>
  `${format.whole(failed)} of ${format.count(calls, "call")} failed in the last ${time}`;

// A service whose replicas are ready is not well if its calls fail.
export function stateOf(summary) {
  return toneOf(summary.state) !== "red" && failsAt(FAILING_SHARE, summary.minute)
    ? "failing"
    : summary.state;
}

export function troublesOf(summary) {
  const { state, cause, failure, ready, desired, queued, minute, quarter } = summary;
  const isShort = state === "degraded" || state === "unavailable";
  return [
    failsAt(NOTABLE_SHARE, minute)
      ? failedIn(minute, "minute")
      : failsAt(NOTABLE_SHARE, quarter) && failedIn(quarter, "15 minutes"),
    isShort && `${ready} of ${format.count(desired, "replica")} ready`,
    summary.is_stalled && `${format.count(queued, "call")} waiting, and none has ended for a minute`,
    quarter.restarts > 0 && `${format.count(quarter.restarts, "restart")} in the last 15 minutes`,
    cause,
    failure !== cause && failure,
  ].filter(Boolean);
}

// 0 for what is broken, 1 for what needs a look, and 2 for the rest.
export function urgencyOf(summary) {
  if (toneOf(stateOf(summary)) === "red") return 0;
  return troublesOf(summary).length ? 1 : 2;
}

export function worstFirst(summaries) {
  return [0, 1, 2].flatMap((urgency) => summaries.filter((summary) => urgencyOf(summary) === urgency));
}
