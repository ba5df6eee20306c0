// Numbers and times, as people read them.

const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const hours = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

export const number = (value) => digits.format(value);
export const percent = (ratio) => `${Math.round(ratio * 100)}%`;
export const cores = (value) => value.toFixed(2);
export const clock = (time) => hours.format(time * 1000);
export const count = (amount, noun) => `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;

function scaled(value, units) {
  const [size, unit] = units.find(([size]) => value >= size) ?? units.at(-1);
  return `${number(value / size)} ${unit}`;
}

export const bytes = (value) => scaled(value, [[2 ** 40, "TiB"], [2 ** 30, "GiB"], [2 ** 20, "MiB"]]);
export const duration = (seconds) => scaled(seconds, [[3600, "h"], [60, "min"], [1, "s"], [0.001, "ms"]]);

export function ago(time, now) {
  const found = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => now - time >= size);
  return found ? `${Math.floor((now - time) / found[0])} ${found[1]} ago` : "just now";
}
