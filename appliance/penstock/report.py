"""The HTML report: one file, with its charts inside it, that needs no network and no script."""

import base64
from importlib.util import find_spec
from pathlib import Path

from penstock import summary, templates, units
from penstock.results import Case, Results

FILE_NAME = "report.html"


def write(results: Results, file: Path) -> None:
    """Write the page. Without matplotlib, which the .deb only recommends, it has no charts."""
    cases = [{"summary": summary.summarise(case), **_charts(case)} for case in results.cases]
    page = templates.render("report.html.j2", results=results, cases=cases, size=units.format_size)
    file.write_text(page, encoding="utf-8")


def _charts(case: Case) -> dict[str, str | None]:
    if not find_spec("matplotlib"):
        return {"iops_chart": None, "latency_chart": None}
    # matplotlib takes a second to load, which no other command should wait for.
    from penstock import charts

    return {
        "iops_chart": _data_url(charts.iops_chart(case)),
        "latency_chart": _data_url(charts.latency_chart(case)),
    }


def _data_url(svg: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
