"""Bar charts as one SVG that reads on a light page and on a dark one."""

from html import escape

from benchmarks.catalog import label
from benchmarks.figures import Figures, number

WIDTH, LABELS, BARS, LINE = 720, 170, 460, 22
STYLE = """text { font: 13px system-ui, sans-serif; fill: #1f2328 } .title { font-weight: 600 }
rect { fill: #8c959f } .ours { fill: #d9480f } .page { fill: #fff }"""


def svg(charts: list[Figures]) -> str:
    parts, y = [], 8
    for figures in charts:
        measure, medians = figures.measure, figures.medians
        better = "lower" if measure.lower_is_better else "higher"
        y += LINE
        title = escape(f"{measure.title} ({measure.unit}, {better} is better)")
        parts.append(f'<text class="title" x="12" y="{y - 6}">{title}</text>')
        for name, value in medians.items():
            width = BARS * value / (max(medians.values()) or 1)
            ours = ' class="ours"' if name.startswith("bullwork") else ""
            parts += [
                f'<text x="{LABELS - 8}" y="{y + 15}" text-anchor="end">{escape(label(name))}</text>',
                f'<rect{ours} x="{LABELS}" y="{y + 3}" width="{width:.1f}" height="{LINE - 6}" rx="2"/>',
                f'<text x="{LABELS + width + 6:.1f}" y="{y + 15}">{number(value)}</text>',
            ]
            y += LINE
        y += LINE // 2
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}">'
    page = f'<rect class="page" width="{WIDTH}" height="{y}" rx="6"/>'
    return "\n".join([head, f"<style>{STYLE}</style>", page, *parts, "</svg>\n"])
