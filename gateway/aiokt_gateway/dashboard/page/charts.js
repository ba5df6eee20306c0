// Line charts of a service's history.

import { html, svg } from "./dom.js";
import * as format from "./format.js";

const SHORTEST_SPAN = 60;
const LONGEST_STEP = 10; // seconds between two points, beyond which nothing is known of the time between

// Each series is [field, label, colour]. The first is shaded, and the others are dashed.
const CHARTS = [
  {
    title: "Calls per second",
    series: [
      ["calls", "all", "blue"],
      ["errors", "errors", "red"],
      ["web_errors", "5xx", "violet"],
    ],
  },
  {
    title: "Latency",
    text: format.duration,
    series: [
      ["p50", "p50", "blue"],
      ["p99", "p99", "amber"],
    ],
  },
  {
    title: "Open calls",
    series: [
      ["running", "running", "blue"],
      ["queued", "queued", "amber"],
    ],
  },
  {
    title: "Replicas",
    series: [
      ["ready", "ready", "green"],
      ["desired", "desired", "grey"],
    ],
  },
  { title: "CPU", text: format.cores, series: [["cpu", "cores", "violet"]] },
  { title: "Memory", text: format.bytes, base: 1024, series: [["memory", "resident", "violet"]] },
  { title: "GPU", text: format.percent, optional: true, series: [["gpu", "busy", "green"]] },
  {
    title: "GPU memory",
    text: format.bytes,
    base: 1024,
    optional: true,
    series: [["gpu_memory", "used", "green"]],
  },
];

function roundedUp(value, base) {
  if (!value) return 1;
  const unit = base ** Math.floor(Math.log(value) / Math.log(base));
  const power = 10 ** Math.floor(Math.log10(value / unit));
  return unit * power * [1, 2, 3, 4, 5, 6, 8, 10, 20].find((step) => unit * power * step >= value);
}

// The stretches of points that have this field. A line breaks where nothing is known.
function stretches(points, field) {
  const found = [[]];
  points.forEach((point, index) => {
    if (point[field] == null || point.time - points[index - 1]?.time > LONGEST_STEP) found.push([]);
    if (point[field] != null) found.at(-1).push(point);
  });
  return found.filter((stretch) => stretch.length);
}

function chart({ title, series, text = format.number, base = 10 }, points) {
  const latest = points.at(-1);
  const span = Math.max(SHORTEST_SPAN, latest.time - points[0].time);
  const highest = Math.max(...points.flatMap((point) => series.map(([field]) => point[field] ?? 0)));
  const top = roundedUp(highest, base);
  const x = (point) => (100 - (100 * (latest.time - point.time)) / span).toFixed(2);
  const paths = series.flatMap(([field, , tone], index) =>
    stretches(points, field).flatMap((stretch) => {
      const line = stretch
        .map((point) => `${x(point)},${(100 - (100 * point[field]) / top).toFixed(2)}`)
        .join("L");
      const area = `M${x(stretch[0])},100L${line}V100Z`;
      const trace = svg("path", { class: `trace ${tone} series-${index}`, d: `M${line}h0` });
      return index ? [trace] : [trace, svg("path", { class: `area ${tone}`, d: area })];
    }),
  );
  const legend = series.map(([field, label, tone], index) => {
    const value = html("b", { "data-series": field }, latest[field] == null ? "–" : text(latest[field]));
    return html("span", {}, html("span", { class: `swatch ${tone} series-${index}` }), `${label} `, value);
  });
  const axis = (...labels) =>
    html(
      "div",
      { class: "axis" },
      labels.map((label) => html("span", {}, label)),
    );
  return html(
    "figure",
    { class: "card" },
    html("figcaption", {}, title),
    html("div", { class: "legend" }, legend),
    axis(highest ? text(top) : "\u00a0"),
    svg(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true },
      svg("path", { class: "grid", d: "M0,0H100M0,50H100M0,100H100" }),
      paths.reverse(),
    ),
    axis(format.clock(latest.time - span), format.clock(latest.time)),
  );
}

export function charts(points, { isWeb }) {
  const fitted = (each) => ({
    ...each,
    series: each.series.filter(([field]) => isWeb || field !== "web_errors"),
  });
  const applies = ({ optional, series }) => !optional || points.some((point) => point[series[0][0]] != null);
  return points.length ? CHARTS.filter(applies).map((each) => chart(fitted(each), points)) : [];
}
