"""Time against pool size, as a small SVG with two logarithmic axes."""

import math
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 640, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 490, 36, 272
_COLOURS = ("#0969da", "#bc4c00")


class Line(NamedTuple):
    label: str
    seconds: dict[int, float]
    """By the pool size's power of two."""
    is_rival: bool
    dashed: bool


def plot(title: str, lines: list[Line]) -> str:
    powers = sorted({power for line in lines for power in line.seconds})
    decades = [math.log10(seconds) for line in lines for seconds in line.seconds.values()]
    low, high = math.floor(min(decades)), math.floor(max(decades)) + 1

    def x(power: int) -> int:
        return round(_LEFT + (_RIGHT - _LEFT) * (power - powers[0]) / (powers[-1] - powers[0]))

    def y(decade: float) -> int:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (decade - low) / (high - low))

    parts = [
        f"<title>{escape(title)}</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        _text(_LEFT, 20, title),
    ]
    for decade in range(low, high + 1):
        label = f"{10.0 ** (decade + 6):g} µs" if decade < -3 else f"{10.0 ** (decade + 3):g} ms"
        parts += [
            f'<path d="M{_LEFT} {y(decade)}H{_RIGHT}" stroke="#ddd"/>',
            _text(_LEFT - 8, y(decade) + 4, label, "end"),
        ]
    parts += [_text(x(power), _BOTTOM + 18, f"2^{power}", "middle") for power in powers]
    parts.append(_text((_LEFT + _RIGHT) // 2, _BOTTOM + 38, "slots in the pool", "middle"))
    label_y = 0
    for line in sorted(lines, key=lambda each: -each.seconds[powers[-1]]):
        points = [(x(power), y(math.log10(line.seconds[power]))) for power in powers]
        colour, dashes = _COLOURS[line.is_rival], "6 4" if line.dashed else "none"
        path = " ".join(f"{across},{down}" for across, down in points)
        parts.append(
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"/>'
        )
        label_y = max(points[-1][1] + 4, label_y + 14)
        parts.append(_text(_RIGHT + 8, label_y, line.label, colour=colour))
    frame = f'width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def _text(x: int, y: int, words: str, anchor: str = "start", colour: str = "#222") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'
