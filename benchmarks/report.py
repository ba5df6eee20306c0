"""Turns a run's samples into a Markdown table, a CSV file and an SVG chart."""

import csv
import io
import math
import statistics
from collections.abc import Iterator
from html import escape
from typing import Any, NamedTuple

from benchmarks.rows import ROWS, SYSTEMS, Scale

_FLOORS = "sockets", "bare-pod"
_RIVALS = {"aiokt-sockets": "dask", "aiokt-asgi": "nginx"}  # that do the same work the same way


class Summary(NamedTuple):
    system: str
    median: float
    low: float
    high: float
    cpu_us: float | None
    rss_mb: float | None


def summarise(run: dict[str, Any], row: str) -> list[Summary]:
    def median(samples: list[dict[str, float]], name: str) -> float | None:
        return statistics.median(sample[name] for sample in samples) if name in samples[0] else None

    summaries = []
    for system in SYSTEMS:
        if samples := run["samples"].get(row, {}).get(system):
            values = [sample["value"] for sample in samples]
            spread = statistics.median(values), min(values), max(values)
            summaries.append(Summary(system, *spread, median(samples, "cpu_us"), median(samples, "rss_mb")))
    return summaries


def table(run: dict[str, Any]) -> str:
    lines = [
        "| Work | System | Median | Range | CPU µs a call | RSS MB | aiokt ÷ this |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for name, row in ROWS.items():
        summaries = summarise(run, name)
        ours = next((summary for summary in summaries if summary.system == "aiokt"), None)
        cells = [
            [
                SYSTEMS[each.system].label,
                f"{_figure(each.median)} {row.unit}",
                f"{_figure(each.low)} to {_figure(each.high)}",
                _figure(each.cpu_us),
                _figure(each.rss_mb),
                f"{_figure(ours.median / each.median)}x" if ours and each is not ours and each.median else "",
            ]
            for each in summaries
        ]
        cells += [[SYSTEMS[system].label, "failed", "", "", "", ""] for system in run["errors"].get(name, ())]
        for index, rest in enumerate(cells):
            lines.append(f"| {'' if index else row.heading(Scale(**run['scale']))} | {' | '.join(rest)} |")
    return "\n".join(lines) + "\n"


def data(run: dict[str, Any]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["work", "unit", *Summary._fields])
    for name, row in ROWS.items():
        for system, *figures in summarise(run, name):
            cells = ("" if figure is None else f"{figure:.5g}" for figure in figures)
            writer.writerow([row.heading(Scale(**run["scale"])), row.unit, SYSTEMS[system].label, *cells])
    return text.getvalue()


def _leads(run: dict[str, Any]) -> Iterator[tuple[str, str, float]]:
    """Each piece of work, the best peer at it, and how many times better aiokt is."""
    for name, row in ROWS.items():
        medians = {each.system: each.median for each in summarise(run, name) if each.median}
        peers = [each for each in medians if not each.startswith("aiokt")]
        peers = [each for each in peers if each not in _FLOORS] or peers
        for ours in [each for each in medians if each.startswith("aiokt")]:
            if rivals := [each for each in peers if each == _RIVALS.get(ours, each)]:
                best = (max if row.higher_is_better else min)(rivals, key=medians.__getitem__)
                ratio, variant = medians[ours] / medians[best], SYSTEMS[ours].label.removeprefix("aiokt")
                work = row.heading(Scale(**run["scale"])) + variant
                yield work, SYSTEMS[best].label, ratio if row.higher_is_better else 1 / ratio


def chart(run: dict[str, Any]) -> str:
    """A bar for each piece of work, on a log scale."""
    even, decade, line, y = 560, 110, 22, 22
    parts = [f'<text x="12" y="{y}" font-weight="bold">How many times better than the best peer</text>']
    for work, peer, lead in _leads(run):
        y, end = y + line, even + decade * math.log10(min(max(lead, 0.05), 50))
        colour = "#0969da" if lead >= 1 else "#cf222e"
        parts += [
            f'<text x="12" y="{y}">{escape(work)}</text>',
            f'<path d="M{even} {y - 4}H{end:.1f}" stroke="{colour}" stroke-width="15"/>',
            f'<text x="{max(end, even) + 6:.1f}" y="{y}">{lead:.2g}x'
            f'<tspan fill="#59636e" dx="6">{escape(peer)}</tspan></text>',
        ]
    parts.append(f'<path d="M{even} 28V{y + 8}" stroke="#1f2328"/>')
    frame = f'viewBox="0 0 920 {y + 14}" font-family="sans-serif" font-size="13" fill="#1f2328"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {frame}><rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([head, *parts, "</svg>\n"])


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
