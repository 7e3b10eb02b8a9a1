"""Draws docs/benchmarks.svg from the summary table of docs/benchmarks.md: `make docs`."""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_WIDTH, _LEFT, _TOP, _ROW, _MOST = 780, 290, 44, 36, 200
_SERIES = (("Beside the peer's defaults", "#9db8d9"), ("Beside the peer at its best", "#1f5fa8"))


def _x(ratio):
    return _LEFT + (_WIDTH - _LEFT - 20) * math.log(ratio) / math.log(_MOST)


def _text(x, y, words, anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def chart():
    summary = (DOCS / "benchmarks.md").read_text().partition("## Summary")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| ([^|]+) \| (?:([\d.]+)x )?\| ([\d.]+)x", summary, re.MULTILINE)
    bottom = _TOP + _ROW * len(rows)
    parts = [f'<rect width="{_WIDTH}" height="{bottom + 44}" fill="#fff"/>']
    for tick in (1, 2, 5, 10, 20, 50, 100):
        parts.append(f'<path d="M{_x(tick):.0f} {_TOP - 6}V{bottom}" stroke="#ddd"/>')
        parts.append(_text(_x(tick), bottom + 16, f"{tick}x", "middle"))
    parts.append(_text((_LEFT + _WIDTH) / 2, bottom + 34, "times as fast, on a logarithmic scale", "middle"))
    for place, (name, colour) in enumerate(_SERIES):
        parts.append(f'<rect x="{_LEFT + 220 * place}" y="12" width="12" height="12" fill="{colour}"/>')
        parts.append(_text(_LEFT + 220 * place + 18, 22, name))
    for number, (work, *ratios) in enumerate(rows):
        top = _TOP + _ROW * number
        parts.append(_text(_LEFT - 10, top + 17, work.replace("`", ""), "end"))
        for place, (ratio, (_, colour)) in enumerate(zip(ratios, _SERIES, strict=True)):
            if not ratio:
                continue
            left, right, y = *sorted((_LEFT, _x(float(ratio)))), top + 14 * place
            parts.append(f'<rect x="{left:.0f}" y="{y}" width="{right - left:.0f}" height="12" fill="{colour}"/>')
            parts.append(_text(right + 5, y + 10, f"{ratio}x"))
    size = f'viewBox="0 0 {_WIDTH} {bottom + 44}" font-family="sans-serif" font-size="12" fill="#222"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "benchmarks.svg").write_text(chart())
