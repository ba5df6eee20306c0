// One service's log: followed, kept up to a limit, and searched.

import { Refusal, pause } from "./api.js";
import { byId, html, remark } from "./dom.js";
import * as format from "./format.js";

const KEPT = 5000;
const SHOWN = 500;
const RETRY = 2000;
const REDRAW = 100;
const COLOURING = /\x1b\[[0-9;]*m/g;

const sourceOf = ({ replica, rank }) => (rank == null ? replica : `${replica} rank ${rank}`);

export class LogView {
  #box = byId("logs");
  #search = byId("log-search");
  #following = new AbortController();
  #lines = [];
  #rows = new Map(); // by line, for those that are shown
  #pattern = null;
  #problem = null;
  #redrawDue = false;

  constructor() {
    this.#search.addEventListener("input", () => this.#searchFor(this.#search.value));
  }

  stop() {
    this.#following.abort();
    this.#lines = [];
    this.#problem = null;
    this.#searchFor("");
  }

  async follow(gateway, name) {
    this.stop();
    const { signal } = (this.#following = new AbortController());
    while (!signal.aborted) {
      try {
        let lines = []; // each connection starts with the recent past
        for await (const batch of gateway.follow("logs", { name, follow: true, tail: KEPT }, signal)) {
          if (signal.aborted) return;
          const plain = batch.map((line) => ({ ...line, text: line.text.replace(COLOURING, "") }));
          this.#lines = lines = lines.concat(plain).slice(-KEPT);
          this.#redrawSoon();
        }
      } catch (error) {
        if (error instanceof Refusal && error.status === 403 && !signal.aborted) {
          this.#problem = error.message;
          return this.#redraw();
        }
      }
      await pause(RETRY);
    }
  }

  #searchFor(text) {
    if (this.#search.value !== text) this.#search.value = text;
    this.#pattern = text ? new RegExp(`(${text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null;
    this.#rows.clear();
    this.#box.replaceChildren();
    this.#redraw();
  }

  #redrawSoon() {
    if (this.#redrawDue) return;
    this.#redrawDue = true;
    setTimeout(() => {
      this.#redrawDue = false;
      this.#redraw();
    }, REDRAW);
  }

  #redraw() {
    const box = this.#box;
    const pattern = this.#pattern;
    const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
    const matches = (line) => [line.text, sourceOf(line), line.request_id ?? ""].some((text) => pattern.test(text));
    const found = pattern ? this.#lines.filter(matches) : this.#lines;
    const before = this.#rows;
    this.#rows = new Map(found.slice(-SHOWN).map((line) => [line, before.get(line) ?? this.#row(line)]));
    // Rows that stay are not touched, so neither is a selection in them.
    const wanted = new Set(this.#rows.values());
    for (const row of [...box.children]) if (!wanted.has(row)) row.remove();
    box.append(...[...wanted].filter((row) => !row.isConnected));
    if (!found.length) box.append(remark(this.#problem ?? (pattern ? "No line matches." : "Nothing yet.")));
    if (wasAtEnd) box.scrollTop = box.scrollHeight;
    const all = format.count(this.#lines.length, "line");
    byId("log-count").textContent =
      (pattern ? `${found.length.toLocaleString("en")} of ${all}` : all) +
      (found.length > SHOWN ? `; showing the last ${SHOWN}` : "");
  }

  #row(line) {
    const pieces = this.#pattern ? line.text.split(this.#pattern, 201) : [line.text];
    const rest = line.text.slice(pieces.join("").length);
    const marked = pieces.map((piece, index) => (index % 2 ? html("mark", {}, piece) : piece));
    return html(
      "div",
      { class: "line" },
      html("span", {}, format.clock(line.time)),
      html("span", {}, sourceOf(line)),
      html("bdi", { class: "text" }, marked, rest),
      line.request_id && this.#requestButton(line.request_id),
    );
  }

  #requestButton(id) {
    const button = html("button", { title: `Show only the lines of request ${id}` }, id);
    button.addEventListener("click", () => this.#searchFor(id));
    return button;
  }
}
