// Who asked for which change.

import { moment, mono, problem, remark, table } from "../widgets.js";

const SHOWN = 200;

export function audit(view) {
  const given = (entry) =>
    Object.entries(entry.arguments ?? {}).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
  const columns = {
    Time: ({ time }) => moment(time),
    Token: ({ token }) => token && mono(token),
    Action: ({ action }) => action,
    Arguments: (entry) => mono(given(entry).join(" ")),
  };
  const options = {
    key: ({ time, error }) => `${time} ${error}`,
    note: ({ error, note }) => note ?? problem(error && `failed: ${error}`),
    ifEmpty: "Nothing has been changed.",
  };
  const draw = (batches) => {
    const entries = batches.flat().reverse();
    return [
      table(entries, columns, options),
      entries.length >= SHOWN && remark(`The last ${SHOWN}. \`kt audit\` gives more.`),
    ];
  };
  return view.panel("Changes", { ask: () => view.ask("audit", { tail: SHOWN }), draw, every: 5000 });
}
