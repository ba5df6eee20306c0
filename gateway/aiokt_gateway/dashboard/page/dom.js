// Building elements. A string becomes a text node and never markup.

export const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child != null));
  return element;
}

export function html(tag, attributes, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Changes only what differs, so that a selection, the focus or a click in progress survives a refresh.
export function show(parent, ...children) {
  const wanted = children.flat().filter((child) => child != null);
  wanted.forEach((node, index) => {
    const present = parent.childNodes[index];
    if (!present) parent.append(node);
    else if (!present.cloneNode().isEqualNode(node.cloneNode())) present.replaceWith(node);
    else show(present, [...node.childNodes]);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export const remark = (text) => html("p", { class: "faint" }, text);

export function table(headings, rows, ifEmpty) {
  if (!rows.length) return remark(ifEmpty);
  const row = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell ?? "–")));
  return html(
    "table",
    {},
    html("thead", {}, row("th", headings)),
    html("tbody", {}, rows.map((cells) => row("td", cells))),
  );
}

const STATES = {
  green: ["ready", "serving", "succeeded", "live"],
  blue: ["starting", "updating", "candidate", "canary", "running"],
  amber: ["degraded", "pending", "draining", "queued"],
  red: ["unavailable", "unhealthy", "failed", "offline"],
};
const toneOf = (state) => Object.keys(STATES).find((tone) => STATES[tone].includes(state)) ?? "grey";

export const pill = (state) => html("span", { class: `pill ${toneOf(state)}` }, state);
export const dot = (state) => html("span", { class: `dot ${toneOf(state)}`, title: state });
