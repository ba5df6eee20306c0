// Signing in, choosing a service, and keeping the page current.

import { Gateway, Refusal, pause } from "./api.js";
import { charts } from "./charts.js";
import { byId, pill, remark, show } from "./dom.js";
import { History } from "./history.js";
import { LogView } from "./logs.js";
import * as views from "./views.js";

const REFRESH = 2000;
const JOBS = 50;

const logs = new LogView();
const fragment = () => new URLSearchParams(location.hash.slice(1));
let visit = null;

// All that is seen with one token in one namespace.
class Visit {
  #services = [];
  #histories = new Map();
  #now = 0; // by the gateway's clock
  #shown; // the name of the service

  constructor(gateway) {
    this.gateway = gateway;
  }

  async run() {
    while (visit === this) {
      try {
        const answers = await Promise.all([this.gateway.ask("services"), this.gateway.ask("metrics")]);
        if (visit === this) this.#take(...answers);
      } catch (error) {
        if (visit === this) this.#fail(error);
      }
      await pause(REFRESH);
    }
  }

  #take(services, { time, latency_bounds, services: figures }) {
    const before = this.#histories;
    this.#histories = new Map(figures.map(({ name }) => [name, before.get(name) ?? new History()]));
    for (const each of figures) this.#histories.get(each.name).add(time, latency_bounds, each);
    [this.#services, this.#now] = [services, time];
    byId("sign-in").hidden = true;
    byId("app").hidden = false;
    byId("namespace").textContent = this.gateway.namespace;
    show(byId("link"), pill("live"));
    this.draw();
  }

  #fail(error) {
    if (error instanceof Refusal && error.status < 500) signOut(error.message);
    else if (!this.#now) signOut(`The gateway cannot be reached: ${error.message}`);
    else show(byId("link"), pill("offline"));
  }

  draw() {
    const named = (name) => this.#services.find((service) => service.name === name);
    const service = named(fragment().get("service")) ?? named(this.#shown) ?? this.#services[0];
    byId("nothing").hidden = Boolean(service);
    byId("service").hidden = !service;
    if (service?.name !== this.#shown) this.#turnTo(service?.name);
    this.drawList();
    if (!service) return;
    show(byId("heading"), views.heading(service));
    show(byId("charts"), charts(this.#points(service.name)));
    show(byId("replicas"), views.replicas(service));
    show(byId("revisions"), views.revisions(service, this.#now));
    show(byId("events"), views.events(service));
    this.#drawJobs(service.name);
  }

  drawList() {
    const wanted = byId("service-filter").value.trim().toLowerCase();
    const links = this.#services
      .filter(({ name }) => name.includes(wanted))
      .map((service) => {
        const place = new URLSearchParams({ namespace: this.gateway.namespace, service: service.name });
        return views.link(service, this.#points(service.name).at(-1), `#${place}`, service.name === this.#shown);
      });
    show(byId("services"), links);
  }

  #points(name) {
    return this.#histories.get(name)?.points ?? [];
  }

  #turnTo(name) {
    this.#shown = name;
    document.title = name ? `${name} · aiokt` : "aiokt";
    show(byId("jobs"));
    if (name) logs.follow(this.gateway, name);
    else logs.stop();
  }

  async #drawJobs(name) {
    const content = await this.gateway.ask("jobs.list", { name, limit: JOBS }).then(
      (jobs) => views.jobs(jobs, this.#now),
      (error) => (error instanceof Refusal ? remark(error.message) : null),
    );
    if (content && visit === this && this.#shown === name) show(byId("jobs"), content);
  }
}

function signIn(namespace, token) {
  byId("token-field").value = "";
  visit = new Visit(new Gateway(namespace, token));
  visit.run();
}

function signOut(reason) {
  visit = null;
  logs.stop();
  byId("app").hidden = true;
  byId("sign-in").hidden = false;
  byId("refusal").textContent = reason;
  byId("token-field").focus();
}

function readFragment() {
  const given = fragment();
  const [namespace, token] = [given.get("namespace") || "default", given.get("token")];
  byId("namespace-field").value = namespace;
  if (token) {
    given.delete("token");
    history.replaceState(null, "", `#${given}`);
    signIn(namespace, token);
  } else if (visit?.gateway.namespace === namespace) visit.draw();
  else signOut("");
}

addEventListener("hashchange", readFragment);
byId("leave").addEventListener("click", () => signOut(""));
byId("service-filter").addEventListener("input", () => visit?.drawList());
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const [given, namespace] = [fragment(), byId("namespace-field").value.trim()];
  given.set("namespace", namespace);
  history.replaceState(null, "", `#${given}`);
  signIn(namespace, byId("token-field").value.trim());
});
readFragment();
