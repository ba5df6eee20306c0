// The small parts that all views are made of.

import { html } from "./dom.js";
import * as format from "./format.js";

export const remark = (text) => html("p", { class: "faint" }, text);
export const problem = (text) => text && html("p", { class: "problem" }, text);
export const mono = (text) => html("span", { class: "mono" }, text);
export const link = (href, ...content) => html("a", { href }, content);
export const row = (...content) => html("div", { class: "row" }, content);
export const button = (text, subject, onclick) =>
  html("button", { "aria-label": `${text} ${subject}`, onclick }, text);

export const moment = (time) => html("time", {}, format.dated(time));
export const since = (time, now) => html("time", { title: format.dated(time) }, format.ago(time, now));

// Each tone has a sign of its own too (style.css). A state that a later release adds is grey.
const STATES = {
  green: ["ready", "serving", "succeeded", "live"],
  blue: ["starting", "updating", "candidate", "canary", "running", "receiving"],
  amber: ["degraded", "pending", "draining", "queued", "leaving", "abandoned"],
  red: ["unavailable", "unhealthy", "failed", "failing", "offline", "not deployed"],
};
export const toneOf = (state) => Object.keys(STATES).find((tone) => STATES[tone].includes(state)) ?? "grey";
export const pill = (state, tone = toneOf(state)) =>
  html("span", { class: `pill ${tone}` }, html("span", {}, state));

// Long text scrolls, which the keyboard must be able to do too.
export const code = (text) => html("pre", { tabindex: 0 }, text);

export function folded(title, text) {
  return text && html("details", {}, html("summary", {}, title), code(text));
}

// `columns` gives each heading a function from an item to its cell, or nothing to leave it out.
// An item's `note` gets a line of its own, so that no column has to share its width with prose.
// In a narrow place its rows become blocks, unless it `isSlim` enough for any.
export function table(items, columns, { key, note, ifEmpty, isSlim }) {
  if (!items.length) return remark(ifEmpty);
  const shown = Object.entries(columns).filter(([, cell]) => cell);
  const body = (item) => {
    const noted = note?.(item);
    const cells = shown.map(([heading, cell]) => html("td", { "data-label": heading }, cell(item) ?? null));
    return html(
      "tbody",
      { "data-key": key(item) },
      html("tr", {}, cells),
      noted && html("tr", { class: "note" }, html("td", { colspan: shown.length }, noted)),
    );
  };
  const head = html(
    "thead",
    {},
    html(
      "tr",
      {},
      shown.map(([heading]) => html("th", { scope: "col" }, heading)),
    ),
  );
  return html("table", { class: !isSlim && "broad" }, head, items.map(body));
}

export function facts(named) {
  const known = Object.entries(named).filter(([, value]) => value != null && value !== "");
  return html(
    "dl",
    {},
    known.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))),
  );
}

// Each choice is [text, address, whether it is the current one].
export function choices(list) {
  return list.map(([text, href, isCurrent]) =>
    html("a", { href, "aria-current": isCurrent && "page" }, text),
  );
}

export function logLine({ time, replica, rank }, text, ...more) {
  const source = rank == null ? replica : `${replica} rank ${rank}`;
  return html(
    "div",
    { class: "line" },
    moment(time),
    html("span", {}, source),
    html("bdi", { class: "text" }, text),
    more,
  );
}
