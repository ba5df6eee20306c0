"""Draws a burst of calls, second by second, as SVG."""

import itertools
from typing import NamedTuple


class Second(NamedTuple):
    calls: int
    ready_replicas: int
    median_ms: float | None  # of the calls made in it, if any


_PANELS = ("Calls a second", "Ready replicas", "Median latency, ms")


def chart(seconds: list[Second]) -> str:
    width, height, left = 720, 130, 50
    parts = [f'<rect width="{width}" height="{3 * height + 20}" fill="white"/>']
    for panel, title in enumerate(_PANELS):
        values = [second[panel] for second in seconds]
        top, bottom = max(value or 0 for value in values), (panel + 1) * height - 10
        step = (width - left - 15) / len(values)
        path = ""
        for at, (before, value) in enumerate(itertools.pairwise([None, *values])):
            if value is not None:
                move = "M" if before is None else "L"
                path += f"{move}{left + at * step:.1f} {bottom - 90 * value / top:.1f}h{step:.1f}"
        parts += [
            f'<text x="{left}" y="{bottom - 100}" font-weight="bold">{title}</text>',
            f'<text x="{left - 6}" y="{bottom - 86}" text-anchor="end">{top:.0f}</text>',
            f'<text x="{left - 6}" y="{bottom + 4}" text-anchor="end">0</text>',
            f'<path d="M{left} {bottom - 90}V{bottom}H{width - 15}" fill="none" stroke="#bbb"/>',
            f'<path d="{path}" fill="none" stroke="#2563eb" stroke-width="2"/>',
        ]
    parts += [
        f'<text x="{left + at * step:.0f}" y="{3 * height + 8}">{at} s</text>'
        for at in range(0, len(values), 10)
    ]
    size = f'width="{width}" height="{3 * height + 20}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
