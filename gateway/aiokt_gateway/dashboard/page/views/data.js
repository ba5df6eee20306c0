// What the namespace has stored, against its quota, and its keys by folder.

import { html } from "../dom.js";
import * as format from "../format.js";
import { link, mono, remark, table } from "../widgets.js";

export const USAGE_EVERY = 60_000; // the gateway reads every listing to answer
const SHOWN = 500;

export const usageText = ({ bytes, quota }) =>
  `${format.bytes(bytes)} of ${format.bytes(quota)} used (${Math.floor((100 * bytes) / (quota || 1))}%)`;

function usage(view) {
  const draw = (found) => [
    html("p", {}, usageText(found)),
    html("progress", { max: found.quota || 1, value: found.bytes, "aria-label": "Share of the quota" }),
    remark("Keys, refs, and large arguments and results. What several of them share counts once."),
  ];
  return view.panel("Quota", { ask: () => view.ask("keys.usage"), draw, every: USAGE_EVERY });
}

function keys(view) {
  const folders = (view.place.key ?? "").split("/").filter(Boolean);
  const open = (path, text) => link(view.address({ view: "data", key: path.join("/") }), text);
  const columns = {
    Name: ({ name, is_directory }) =>
      is_directory ? open([...folders, name.slice(0, -1)], mono(name)) : mono(name),
    "Kept in": ({ locale }) => (locale === "local" ? "a pod" : "the store"),
  };
  const draw = (all) => [
    folders.length > 0 &&
      html(
        "p",
        {},
        open([], "All keys"),
        folders.map((name, depth) => [" / ", open(folders.slice(0, depth + 1), name)]),
      ),
    table(all.slice(0, SHOWN), columns, {
      key: ({ name }) => name,
      ifEmpty: "None here. kt.put() stores one.",
      isSlim: true,
    }),
    all.length > SHOWN && remark(`The first ${SHOWN} of ${format.whole(all.length)}. \`kt ls\` gives all.`),
  ];
  return view.panel("Keys", {
    ask: () => view.ask("keys.list", { key: folders.join("/") }),
    draw,
    every: 10_000,
  });
}

export const data = (view) => [usage(view), view.canDeploy && keys(view)];
