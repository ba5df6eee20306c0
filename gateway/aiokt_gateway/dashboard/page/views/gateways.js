// The gateways, and which of this namespace's services each one owns.

import { html } from "../dom.js";
import * as format from "../format.js";
import { card } from "../view.js";
import { link, mono, pill, problem, table } from "../widgets.js";

export const GATEWAYS_EVERY = 5000; // each answer tries the bucket

export function gatewayTroubles({ owners, database, bucket }) {
  const unowned = owners.filter((owner) => !owner).length;
  return [
    database,
    bucket,
    unowned && `${format.count(unowned, "shard")} of ${owners.length} without an owner`,
  ].filter(Boolean);
}

export function gateways(view) {
  const draw = (report) => {
    const ownedBy = ({ name }) => view.overview.services.filter(({ shard }) => report.owners[shard] === name);
    const columns = {
      Name: ({ name }) => mono(name),
      State: ({ leaving }) => pill(leaving ? "leaving" : "serving"),
      Version: ({ version }) => version,
      Shards: ({ shards }) => `${shards} of ${report.owners.length}`,
      Services: (gateway) => format.whole(ownedBy(gateway).length),
    };
    const note = (gateway) => {
      const links = ownedBy(gateway).map(({ name }) => link(view.address({ service: name }), name));
      return links.length > 0 && html("p", { class: "links" }, links);
    };
    return [
      gatewayTroubles(report).map(problem),
      table(report.gateways, columns, { key: ({ name }) => name, note, ifEmpty: "None holds a lease." }),
    ];
  };
  return card("Owners", view.polled({ ask: () => view.ask("gateways"), draw, every: GATEWAYS_EVERY }));
}
