"""Turns a run's samples into a Markdown table and an SVG chart."""

import statistics
from html import escape
from typing import Any, NamedTuple

from benchmarks.rows import ROWS, SYSTEMS, Scale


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


def chart(run: dict[str, Any]) -> str:
    """One panel a row, each on its own scale from zero. A whisker spans the repeats."""
    left, span, line, y, parts = 220, 400, 20, 8, []
    for name, row in ROWS.items():
        summaries = summarise(run, name)
        if len(summaries) < 2:
            continue
        better = "higher" if row.higher_is_better else "lower"
        heading = escape(row.heading(Scale(**run["scale"])))
        y += line
        parts.append(
            f'<text x="12" y="{y}"><tspan font-weight="bold">{heading}</tspan>'
            f'<tspan fill="#59636e" dx="8">{escape(row.unit)}, {better} is better</tspan></text>'
        )
        unit = span / (max(summary.high for summary in summaries) or 1)
        for each in summaries:
            y += line
            colour = "#0969da" if each.system.startswith("aiokt") else "#afb8c1"
            width, low, high = each.median * unit, left + each.low * unit, left + each.high * unit
            parts += [
                f'<text x="{left - 8}" y="{y}" text-anchor="end">{escape(SYSTEMS[each.system].label)}</text>',
                f'<rect x="{left}" y="{y - 12}" width="{width:.1f}" height="15" fill="{colour}"/>',
                f'<path d="M{low:.1f} {y - 4.5}H{high:.1f}" stroke="#1f2328"/>',
                f'<text x="{high + 6:.1f}" y="{y}">{_figure(each.median)}</text>',
            ]
        y += line // 2
    frame = f'viewBox="0 0 {left + span + 80} {y + 8}" font-family="sans-serif" font-size="13" fill="#1f2328"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {frame}><rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([head, *parts, "</svg>\n"])


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
