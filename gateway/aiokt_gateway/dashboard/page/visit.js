// All that is seen with one token in one namespace, and whether it is still true.

import { byId, show } from "./dom.js";
import * as format from "./format.js";
import { REFRESH, poll } from "./polling.js";
import { pageFor } from "./routes.js";
import { drawSidebar } from "./sidebar.js";
import { View } from "./view.js";
import { pill } from "./widgets.js";

const STALE_AFTER = 3 * REFRESH;

export const currentPlace = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export class Visit {
  overview = null;
  #ending = new AbortController();
  #view = null;
  #title = "";
  #heardAt = 0;
  #trouble = null;

  // A gateway that is away is waited for, since the page has the only copy of its token.
  constructor(gateway, { onRefused, onWaiting }) {
    this.gateway = gateway;
    const { signal } = this.#ending;
    const fail = (error) => {
      if (this.overview ? error.status === 401 || error.status === 403 : error.status < 500)
        return onRefused(error.message);
      if (!this.overview) onWaiting(`${error.message}. Still trying.`);
      this.#trouble = error.message;
      this.#drawFreshness();
    };
    poll(signal, {
      ask: () => gateway.ask("overview", {}, signal),
      take: (answer) => this.#take(answer),
      fail,
    });
    const clock = setInterval(() => this.#drawFreshness(), 1000); // a gateway that hangs fails no request for long
    signal.addEventListener("abort", () => clearInterval(clock));
  }

  end() {
    this.#ending.abort();
    this.#view?.close();
    for (const id of ["view", "services", "done"]) byId(id).replaceChildren();
    byId("app").hidden = true;
  }

  navigate() {
    if (!this.overview) return;
    this.#build();
    scrollTo(0, 0);
    byId("view").focus({ preventScroll: true });
  }

  drawSidebar() {
    if (this.#view) drawSidebar(this.#view);
  }

  #take(overview) {
    const before = this.#view?.summary;
    [this.overview, this.#heardAt, this.#trouble] = [overview, Date.now(), null];
    byId("sign-in").hidden = true;
    byId("app").hidden = false;
    show(byId("namespace"), this.gateway.namespace);
    if (!this.#view || Boolean(before) !== Boolean(this.#view.summary)) return this.#build(before);
    this.#view.redraw();
    this.drawSidebar();
    this.#drawFreshness();
  }

  #build(last) {
    this.#view?.close();
    this.#view = new View(this, currentPlace(), last);
    const { title, content } = pageFor(this.#view);
    this.#title = title;
    byId("view").replaceChildren(...content.flat(Infinity).filter(Boolean));
    this.drawSidebar();
    this.#drawFreshness();
  }

  #drawFreshness() {
    if (!this.overview) return;
    const now = Date.now();
    const isStale = this.#trouble !== null || now - this.#heardAt > STALE_AFTER;
    const heard = this.#heardAt / 1000;
    byId("app").classList.toggle("old", isStale);
    byId("stale").hidden = !isStale;
    show(byId("link"), pill(isStale ? "offline" : "live"));
    show(
      byId("stale-since"),
      isStale && `This is old: nothing has been updated since ${format.dated(heard)},`,
    );
    show(
      byId("stale-why"),
      `${format.ago(heard, now / 1000)}, as ${this.#trouble ?? "the gateway does not answer"}.`,
    );
    document.title = `${isStale ? "(offline) " : ""}${this.#title} · aiokt`;
  }
}
