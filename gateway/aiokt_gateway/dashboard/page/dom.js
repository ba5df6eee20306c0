// Building elements. A string becomes a text node and never markup.

import { printable } from "./format.js";

export const byId = (id) => document.getElementById(id);

function nodes(children) {
  const present = children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
  return present.map((child) => (child instanceof Node ? child : new Text(printable(String(child)))));
}

function filled(element, { onclick, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) element.setAttribute(name, value);
  }
  if (onclick) element.onclick = onclick;
  for (const node of nodes(children)) element.append(node);
  return element;
}

export function html(tag, attributes, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const keyOf = (node) => node.dataset?.key;

// Changes only what differs, so that a selection, the focus or an opened traceback survives a refresh.
// An element with a `data-key` keeps those wherever it moves among its siblings.
export function show(parent, ...children) {
  const wanted = nodes(children);
  const keys = new Set(wanted.map(keyOf));
  const keyed = new Map();
  for (const child of [...parent.children].filter(keyOf)) {
    if (keys.has(keyOf(child))) keyed.set(keyOf(child), child);
    else child.remove();
  }
  let next = parent.firstChild;
  for (const node of wanted) {
    const present = keyOf(node) ? keyed.get(keyOf(node)) : next && !keyOf(next) && next;
    keyed.delete(keyOf(node));
    const placed = present && present.nodeName === node.nodeName ? patched(present, node) : node;
    if (placed === next) next = next.nextSibling;
    else parent.insertBefore(placed, next);
  }
  while (next) {
    const surplus = next;
    next = next.nextSibling;
    surplus.remove();
  }
}

function patched(present, node) {
  if (node instanceof Text) {
    if (present.data !== node.data) present.data = node.data;
    return present;
  }
  for (const name of present.getAttributeNames()) {
    if (name !== "open" && !node.hasAttribute(name)) present.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (present.getAttribute(name) !== value) present.setAttribute(name, value);
  }
  present.onclick = node.onclick;
  show(present, [...node.childNodes]);
  return present;
}
