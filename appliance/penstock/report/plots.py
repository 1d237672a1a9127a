"""Draws lines and dots on two axes with pygal, as SVG that needs no script and no font.

We choose the ticks ourselves, to get round numbers and logarithmic axes.
"""

import base64
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import pygal
from pygal.style import Style

from penstock.util import units

# The first six are Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"),
    *("#6b4fbb", "#7a7a1f", "#8c564b", "#334155"),
)
FAINT, LIMIT = "#a3b1bf", "#b91c1c"

Xy = tuple[float, float]

_ROW_LETTERS = 64
"""About how many letters fit side by side under a chart."""
_STYLE = {
    "background": "white",
    "plot_background": "white",
    "foreground": "#1c2630",
    "font_family": "system-ui, sans-serif",
    "opacity": 1,
    "stroke_opacity": 1,
    "stroke_width": 2,
    **{f"{part}_font_size": 14 for part in ("label", "major_label", "title")},
}
_CSS = """inline:
.axis .guide.line, .axis .major.guide.line {
  stroke: #e6ebf0 !important; stroke-dasharray: none !important }
.axis > .line, .axis .line:not(.guide) { stroke: #a3b1bf !important }
.axis text, .axis text.major, .title { fill: #5a6875 !important }
"""


@dataclass(frozen=True)
class Series:
    """A line or a set of dots. One without a name is left out of the legend."""

    name: str | None
    values: Sequence[Xy]
    colour: str
    shape: Literal["line", "dots", "both", "dashes"] = "both"


def short(value: float) -> str:
    """Abbreviate a number, as in "1.5M", "20k" or "0.25"."""
    for suffix, factor in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= factor:
            return f"{value / factor:.4g}{suffix}"
    return f"{value:.4g}"


@dataclass(frozen=True)
class Axis:
    """Without `ticks`, a linear axis starts at 0 and either kind ends at a round number."""

    title: str
    logarithmic: bool = False
    ticks: Mapping[float, str] | None = None
    label: Callable[[float], str] = short

    def place(self, value: float) -> float:
        return math.log10(max(value, 1e-3)) if self.logarithmic else value


def latency_axis(title: str) -> Axis:
    """An axis for values in microseconds."""
    return Axis(title, logarithmic=True, label=units.format_latency)


@dataclass(frozen=True)
class Chart:
    title: str
    subtitle: str
    series: Sequence[Series]
    x: Axis
    y: Axis

    @property
    def empty(self) -> bool:
        return not any(each.values for each in self.series)

    @property
    def legend(self) -> list[Series]:
        return [each for each in self.series if each.name and each.values]

    def data_url(self) -> str:
        """Draw the chart without its titles and legend. The page writes those, so they can wrap."""
        svg = _draw([each for each in self.series if each.values], self.x, self.y)
        return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def _draw(series: Sequence[Series], x: Axis, y: Axis) -> str:
    x_ticks = _ticks(x, [value for each in series for value, _ in each.values])
    y_ticks = _ticks(y, [value for each in series for _, value in each.values])
    chart = pygal.XY(
        width=520,
        height=290,
        margin=8,
        margin_top=14,
        spacing=6,
        margin_right=24,
        js=[],
        css=["file://style.css", "file://graph.css", _CSS],
        style=Style(colors=[each.colour for each in series], **_STYLE),
        x_title=x.title,
        y_title=y.title,
        xrange=(min(x_ticks), max(x_ticks)),
        range=(min(y_ticks), max(y_ticks)),
        x_labels=[{"value": at, "label": label} for at, label in x_ticks.items()],
        y_labels=[{"value": at, "label": label} for at, label in y_ticks.items()],
        x_label_rotation=25 if len(x_ticks) * max(map(len, x_ticks.values())) > _ROW_LETTERS else 0,
        show_x_guides=False,
        show_legend=False,
        truncate_label=-1,
    )
    for each in series:
        chart.add(
            each.name,
            [(x.place(across), y.place(up)) for across, up in each.values],
            stroke=each.shape != "dots",
            show_dots=each.shape in ("dots", "both"),
            dots_size=2.8 if len(each.values) < 30 else 1.8,
            stroke_style={"dasharray": "5, 5"} if each.shape == "dashes" else {"linejoin": "round"},
        )
    return str(chart.render(is_unicode=True))


def _ticks(axis: Axis, values: Sequence[float]) -> dict[float, str]:
    if axis.ticks:
        return {axis.place(value): label for value, label in axis.ticks.items()}
    high = 1.02 * (max(values, default=0) or 1)
    if axis.logarithmic:
        low = max(min(values, default=1) / 1.02, 1e-3)
        steps = (1,) if high / low > 300 else (1, 2, 5)
        every = [step * 10.0**power for power in range(-3, 16) for step in steps]
        first = max(each for each in every if each <= low)
        last = next((each for each in every if each >= high and each > first), every[-1])
        return {axis.place(each): axis.label(each) for each in every if first <= each <= last}
    power = 10.0 ** math.floor(math.log10(high / 6))
    step = next(factor * power for factor in (1, 2, 2.5, 5, 10) if factor * power * 6 >= high)
    marks = itertools.takewhile(lambda at: at < high + step * 0.999, itertools.count(0, step))
    return {at: axis.label(at) for at in marks}
