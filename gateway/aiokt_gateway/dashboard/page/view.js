// One address of the page, for as long as it is shown: what its panels share.

import { html, show } from "./dom.js";
import * as format from "./format.js";
import { poll } from "./polling.js";
import { problem, remark } from "./widgets.js";

export function card(title, ...content) {
  const id = title.toLowerCase().replace(/\W+/g, "-");
  return html(
    "section",
    { id, "data-key": id, class: "card", "aria-label": title },
    html("h2", {}, title),
    content,
  );
}

export class View {
  #visit;
  #closing = new AbortController();
  #followers = [];

  // `last` is the summary of its service, if that has just gone.
  constructor(visit, place, last) {
    this.#visit = visit;
    this.place = place;
    this.last = last;
    this.service = place.service; // none in a view of the whole namespace
    this.signal = this.#closing.signal;
  }

  get gateway() {
    return this.#visit.gateway;
  }

  get overview() {
    return this.#visit.overview;
  }

  get canDeploy() {
    return this.overview.scope === "deploy";
  }

  // By the gateway's clock. It stands still while the gateway is away.
  get now() {
    return this.overview.time;
  }

  get summary() {
    return this.overview.services.find(({ name }) => name === this.service);
  }

  close() {
    this.#closing.abort();
  }

  address(place) {
    const given = Object.entries({ namespace: this.gateway.namespace, ...place });
    return `#${new URLSearchParams(given.filter(([, value]) => value != null && value !== ""))}`;
  }

  ask(operation, args) {
    return this.gateway.ask(operation, args, this.signal);
  }

  // Fills an element now, and again with each new overview.
  live(element, draw) {
    this.#followers.push(() => show(element, draw()));
    show(element, draw());
    return element;
  }

  redraw() {
    for (const follower of this.#followers) follower();
  }

  // An element that keeps itself current, and says so when it cannot.
  polled({ draw, ifMissing = problem, ...source }) {
    const [warning, content] = [
      html("div", { class: "warning" }),
      html("div", { class: "content" }, remark("Loading…")),
    ];
    const element = html("div", { class: "polled" }, warning, content);
    let updated = null;
    const take = (answer) => {
      show(content, draw(answer));
      show(warning);
      element.classList.remove("old");
      updated = Date.now() / 1000;
    };
    const fail = (error) => {
      const isOld = updated !== null && error.status !== 404;
      element.classList.toggle("old", isOld);
      show(warning, isOld && problem(`Not updated since ${format.clock(updated)}: ${error.message}`));
      if (!isOld) show(content, (error.status === 404 ? ifMissing : problem)(error.message));
    };
    poll(this.signal, { ...source, take, fail });
    return element;
  }

  // `build` is not called for a token that would be refused.
  restricted(title, build) {
    return this.canDeploy ? build() : card(title, remark("This needs a token with scope 'deploy'."));
  }

  panel(title, source) {
    return this.restricted(title, () => card(title, this.polled(source)));
  }
}
