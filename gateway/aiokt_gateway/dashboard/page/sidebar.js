// The links to the namespace's views, and to its services.

import { byId, html, show } from "./dom.js";
import * as format from "./format.js";
import { stateOf } from "./health.js";
import { SECTIONS } from "./routes.js";
import { choices, pill, remark } from "./widgets.js";

const SHOWN = 100;

// A service's name is made from a Python name, so `embed_text` and `EmbedText` find `embed-text`.
const letters = (text) =>
  text
    .normalize("NFKD")
    .toLowerCase()
    .replace(/[^\p{L}\p{N}]/gu, "");

function serviceLink(view, summary) {
  const { name, ready, desired, rate } = summary;
  const load = format.listed(desired > 0 && `${ready}/${desired}`, rate > 0 && `${format.number(rate)}/s`);
  return html(
    "a",
    {
      "data-key": name,
      href: view.address({ service: name }),
      "aria-current": name === view.service && "true",
    },
    html("b", {}, name),
    html("small", {}, pill(stateOf(summary)), " ", html("span", { class: "load" }, load)),
  );
}

export function drawSidebar(view) {
  const current = !view.service && (view.place.view ?? "");
  const sections = Object.entries(SECTIONS).map(([name, { title }]) => [
    title,
    view.address({ view: name }),
    name === current,
  ]);
  show(byId("sections"), choices(sections));

  const wanted = byId("service-filter").value.trim();
  const found = view.overview.services.filter(({ name }) => letters(name).includes(letters(wanted)));
  show(
    byId("services"),
    found.slice(0, SHOWN).map((summary) => serviceLink(view, summary)),
    found.length > SHOWN && remark(`${format.whole(found.length - SHOWN)} more: use the filter.`),
    !found.length && remark(wanted ? `No service matches “${wanted}”.` : "No services yet."),
  );
}
