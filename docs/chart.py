"""The README's chart: a bar for each row of speed.md's tables that has a `Ratio`, so the figures stand only there."""

import re
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import NamedTuple

WIDTH, LABELS, MARGIN, LINE = 760, 290, 16, 22
LONGEST_BAR = WIDTH - LABELS - 70
STYLE = """text { font: 13px system-ui, sans-serif; fill: #1f2328; dominant-baseline: middle }
.title { font-weight: 600 } .bar { fill: #2f81f7 } .page { fill: #fff } line { stroke: #1f2328; stroke-dasharray: 3 }
@media (prefers-color-scheme: dark) { text { fill: #e6edf3 } .page { fill: #0d1117 } line { stroke: #e6edf3 } }"""


class Group(NamedTuple):
    title: str
    ratios: dict[str, float]


def groups_in(page: str) -> Iterator[Group]:
    """One for each section whose heading names a peer."""
    for title, body in re.findall(r"^## ([^\n]*, beside [^\n]*)\n(.*?)(?=^## |\Z)", page, re.M | re.S):
        head, _, *rows = ([cell.strip() for cell in row.split("|")] for row in re.findall(r"^\|(.*)\|$", body, re.M))
        yield Group(title, {row[0].partition(":")[0]: float(row[head.index("Ratio")]) for row in rows})


def speed_chart() -> str:
    groups = list(groups_in((Path(__file__).parent / "speed.md").read_text("utf-8")))
    unit = LONGEST_BAR / max(ratio for group in groups for ratio in group.ratios.values())
    shapes, y, level = [], MARGIN + LINE // 2, round(LABELS + unit)
    for title, ratios in groups:
        shapes.append(f'<text class="title" x="{MARGIN}" y="{y}">{escape(title)}</text>')
        top = y + LINE // 2
        for label, ratio in ratios.items():
            y += LINE
            length = round(ratio * unit)
            shapes += [
                f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{escape(label)}</text>',
                f'<rect class="bar" x="{LABELS}" y="{y - 8}" width="{length}" height="16" rx="2"/>',
                f'<text x="{max(LABELS + length, level) + 6}" y="{y}">{ratio:.2f}&#215;</text>',
            ]
        shapes.append(f'<line x1="{level}" x2="{level}" y1="{top}" y2="{y + LINE // 2}"/>')
        y += LINE * 3 // 2
    shapes.append(f'<text x="{level}" y="{y - 8}" text-anchor="middle">as fast as the peer</text>')
    size = f'width="{WIDTH}" height="{y + MARGIN}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {y + MARGIN}">'
    return "\n".join([head, f"<style>{STYLE}</style>", f'<rect class="page" {size}/>', *shapes, "</svg>\n"])
