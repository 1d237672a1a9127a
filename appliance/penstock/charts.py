"""The report's charts, drawn by matplotlib as SVG.

They use no global state, no display and no font or script from elsewhere.
"""

import io
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from penstock.results import Case

_STRONG, _FAINT, _LIMIT = "#1f6fb2", "#b9c7d4", "#c2410c"
_LABEL_BOX = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}


def iops_chart(case: Case) -> str:
    """Each VM's IOPS against its limit, and against its control run."""
    figure, axes = _new_chart(case, "IOPS")
    series = [("Limited" if case.limit_iops else "IOPS", [s.busier.iops for s in case.samples])]
    if case.control:
        series.append(("Limit lifted", [sample.busier.iops for sample in case.control]))
    _draw_bars(axes, series)
    if case.limit_iops:
        label = f"Limit of {case.limit_iops:,}"
        axes.axvline(case.limit_iops, color=_LIMIT, linestyle="--", linewidth=1, label=label)
    return _finish(figure)


def latency_chart(case: Case) -> str:
    """Each VM's mean and 99th percentile latency."""
    figure, axes = _new_chart(case, "Latency (µs)" + (", limited" if case.limit_iops else ""))
    flows = [sample.busier for sample in case.samples]
    _draw_bars(axes, [("Mean", [f.mean_us for f in flows]), ("p99", [f.p99_us for f in flows])])
    return _finish(figure)


def _new_chart(case: Case, quantity: str) -> tuple[Figure, Axes]:
    count = len(case.samples)
    figure = Figure(figsize=(5.6, 1.2 + 0.5 * count), layout="constrained")
    axes = figure.add_subplot()
    labels = [f"{sample.vm}\n{sample.stack}" for sample in case.samples]
    axes.set_yticks(range(count), labels, fontsize=9, parse_math=False)
    axes.set_ylim(count - 0.5, -0.5)
    axes.set_xlabel(quantity)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.locator_params(axis="x", nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.15)
    return figure, axes


def _draw_bars(axes: Axes, series: Sequence[tuple[str, Sequence[float]]]) -> None:
    height = 0.76 / len(series)
    for index, ((label, values), colour) in enumerate(zip(series, (_STRONG, _FAINT), strict=False)):
        offset = (index - (len(series) - 1) / 2) * height
        rows = [row + offset for row in range(len(values))]
        bars = axes.barh(rows, values, height, label=label, color=colour)
        figures = [f"{value:,.0f}" for value in values]
        axes.bar_label(bars, figures, padding=4, fontsize=8, bbox=_LABEL_BOX)


def _finish(figure: Figure) -> str:
    # Debian 12's matplotlib has no "outside" places for a legend.
    figure.axes[0].legend(
        loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, fontsize=9
    )
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
