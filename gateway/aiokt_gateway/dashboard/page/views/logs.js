// One service's log: followed, kept up to a limit, and searched by text or for one request.

import { html, show } from "../dom.js";
import * as format from "../format.js";
import { poll } from "../polling.js";
import { card } from "../view.js";
import { logLine, problem, remark, row } from "../widgets.js";

const KEPT = 5000;
const SHOWN = 500; // at first, and more by as many
const FOLLOW_EVERY = 1000;
const SEARCH_EVERY = 10_000;
const TYPING_PAUSE = 200;
const MARKS = 100; // in one line

const plain = (line) => ({
  ...line,
  key: `${line.source} ${line.number}`,
  text: format.printable(line.text),
});

function gapBefore({ time, replica, source, number }, position) {
  const gap = {
    time,
    replica,
    key: `before ${source} ${number}`,
    text: "[some lines were not read in time]",
  };
  return number > (position[source] ?? 0) + 1 ? [gap] : [];
}

function asLine({ time, request_id, replica, error, traceback }) {
  const text = format.printable(traceback.trimEnd() || error);
  return { time, request_id, replica: replica || "gateway", text, key: `failure ${time}`, isFailure: true };
}

export const logs = (view) => view.restricted("Logs", () => new LogPanel(view).element);

class LogPanel {
  #view;
  #search = html("input", {
    type: "search",
    "aria-label": "Search logs",
    placeholder: "Search text, replica or request id",
  });
  #count = html("p", { class: "faint", id: "log-count" });
  #warning = html("div", { class: "warning" });
  #earlier = html("button", { onclick: () => this.#showMore() }, "Show earlier lines");
  #box = html("div", { class: "log", tabindex: 0, role: "group", "aria-label": "Log lines" });
  #lines = null; // until the first answer
  #place = {}; // the service's creation, and how far its log has been read
  #wanted = "";
  #request = []; // what the gateway has stored under the search, taken as a request id. Null until it says
  #searching = new AbortController();
  #shown = SHOWN;
  #rows = new Map();

  constructor(view) {
    this.#view = view;
    this.element = card("Logs", row(this.#count, this.#earlier, this.#search), this.#warning, this.#box);
    this.#search.addEventListener("input", () => this.#searchFor(this.#search.value));
    poll(view.signal, {
      ask: () => view.ask("logs.latest", { name: view.service, after: this.#place.position }),
      take: (answer) => this.#take(answer),
      fail: (error) => this.#fail(error),
      every: FOLLOW_EVERY,
    });
    this.#searchFor(view.place.search ?? "");
  }

  #take({ lines, position, created, trouble }) {
    const before = created === this.#place.created ? this.#place.position : null; // else it is another service
    this.#place = { created, position: trouble ? { ...before, ...position } : position };
    show(this.#warning, problem(trouble && `Lines may be missing: ${trouble}`));
    if (before && !lines.length) return;
    const kept = before ? [...this.#lines, ...gapBefore(lines[0], before)] : [];
    this.#lines = kept.concat(lines.map(plain)).slice(-KEPT);
    this.#draw();
  }

  #fail(error) {
    if (error.status !== 404) return show(this.#warning, problem(`Not being updated: ${error.message}`));
    this.#lines ??= [];
    this.#request ??= [];
    this.#draw();
  }

  #searchFor(text) {
    const view = this.#view;
    if (this.#search.value !== text) this.#search.value = text;
    [this.#wanted, this.#shown] = [text.trim(), SHOWN];
    history.replaceState(null, "", view.address({ ...view.place, search: this.#wanted }));
    this.#searching.abort();
    this.#searching = new AbortController();
    this.#request = this.#wanted ? null : [];
    const signal = AbortSignal.any([view.signal, this.#searching.signal]);
    if (this.#wanted) setTimeout(() => this.#findRequest(this.#wanted, signal), TYPING_PAUSE);
    this.#rows.clear();
    this.#box.replaceChildren();
    this.#draw();
  }

  // In all that is stored, and not only in what this page has read.
  #findRequest(request_id, signal) {
    const view = this.#view;
    const find = (kind) => view.gateway.ask("logs.latest", { name: view.service, kind, request_id }, signal);
    const take = ([output, failures]) => {
      this.#request = [...output.lines.map(plain), ...failures.lines.map(asLine)];
      this.#draw();
    };
    let output = null; // asked for once, since later lines come with all the others
    const ask = async () => [(output ??= await find("output")), await find("failures")];
    poll(signal, { ask, take, fail: (error) => this.#fail(error), every: SEARCH_EVERY, isCostly: true });
  }

  #showMore() {
    this.#shown += SHOWN;
    this.#draw();
  }

  // An id is matched whole: the lines of `a-20` are none of `a-2`'s.
  #found() {
    const [lines, wanted] = [this.#lines ?? [], this.#wanted];
    const all = `${lines.length === KEPT ? "the last " : ""}${format.count(lines.length, "line")}`;
    if (!wanted) return { lines, count: all };
    const own = [...(this.#request ?? []), ...lines.filter((line) => line.request_id === wanted)];
    if (own.length) {
      const once = [...new Map(own.map((line) => [line.key, line])).values()].sort((a, b) => a.time - b.time);
      return { lines: once, count: `${format.count(once.length, "line")} of this request` };
    }
    const pattern = new RegExp(`(${wanted.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
    const matching = lines.filter(
      ({ text, replica, rank }) =>
        pattern.test(text) || pattern.test(rank == null ? replica : `${replica} rank ${rank}`),
    );
    return { lines: matching, pattern, count: `${format.whole(matching.length)} of ${all}` };
  }

  #draw() {
    const box = this.#box;
    const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
    const { lines, pattern, count } = this.#found();
    const before = this.#rows;
    this.#rows = new Map(
      lines.slice(-this.#shown).map((line) => [line.key, before.get(line.key) ?? this.#row(line, pattern)]),
    );
    // Rows that stay are not touched, so neither is a selection in them.
    const wanted = new Set(this.#rows.values());
    for (const row of [...box.children]) if (!wanted.has(row)) row.remove();
    let next = box.firstChild;
    for (const row of wanted) {
      if (row === next) next = next.nextSibling;
      else box.insertBefore(row, next);
    }
    if (!lines.length) box.append(remark(this.#whyEmpty()));
    if (wasAtEnd) box.scrollTop = box.scrollHeight;
    this.#earlier.hidden = lines.length <= this.#shown;
    show(this.#count, count, lines.length > this.#shown && `; showing the last ${format.whole(this.#shown)}`);
  }

  #whyEmpty() {
    if (!this.#lines || !this.#request) return "Loading…";
    return this.#wanted ? "No line matches, and no request has this id." : "Nothing has been printed.";
  }

  #row(line, pattern) {
    const pieces = pattern ? line.text.split(pattern, 2 * MARKS + 1) : [line.text];
    const marked = pieces.map((piece, index) => (index % 2 ? html("mark", {}, piece) : piece));
    const id = line.request_id;
    const only =
      id && html("button", { title: "Show only this request", onclick: () => this.#searchFor(id) }, id);
    const row = logLine(line, [marked, line.text.slice(pieces.join("").length)], only);
    row.classList.toggle("failure", Boolean(line.isFailure));
    return row;
  }
}
