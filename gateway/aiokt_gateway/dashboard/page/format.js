// Numbers, times and programs' output, as people read them.

const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const wholes = new Intl.NumberFormat("en");

export const number = (value) => digits.format(value);
export const whole = (value) => wholes.format(value);
export const percent = (ratio) => `${number(ratio * 100)}%`;
export const cores = (value) => value.toFixed(2);
export const count = (amount, noun) => `${whole(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const listed = (...facts) => facts.flat().filter(Boolean).join(" · ");

function scaled(value, units) {
  const [size, unit] = units.find(([size]) => value >= size) ?? units.at(-1);
  return `${number(value / size)}\u00a0${unit}`;
}

const SIZES = [
  [2 ** 40, "TiB"],
  [2 ** 30, "GiB"],
  [2 ** 20, "MiB"],
  [2 ** 10, "KiB"],
  [1, "B"],
];
const DURATIONS = [
  [86400, "d"],
  [3600, "h"],
  [60, "min"],
  [1, "s"],
  [0.001, "ms"],
];

export const bytes = (value) => scaled(value, SIZES);
export const duration = (seconds) => scaled(Math.max(seconds, 0), DURATIONS);

// In the browser's time zone.
export function dated(time) {
  const date = new Date(time * 1000);
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 19).replace("T", " ");
}

export const clock = (time) => dated(time).slice(11);

export function ago(time, now) {
  const [size, unit] = DURATIONS.slice(0, -1).find(([size]) => now - time >= size) ?? [];
  return size ? `${Math.floor((now - time) / size)} ${unit} ago` : "just now";
}

// A terminal's commands: titles and links, colours and cursor moves, the short ones, and lone control codes.
const ESCAPES = /\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b[ -/]*[0-~]/;
const CONTROLS = /[\x00-\x08\x0b-\x1f\x7f-\x9f]/;
const UNPRINTABLE = new RegExp(`${ESCAPES.source}|${CONTROLS.source}`, "g");

// As a terminal would leave it: of a line that was written over, as a progress bar is, only the last.
export function printable(text) {
  if (!CONTROLS.test(text)) return text;
  const lastWritten = (line) =>
    line
      .split("\r")
      .map((part) => part.replace(UNPRINTABLE, ""))
      .findLast(Boolean);
  return text.split("\n").map(lastWritten).join("\n");
}
