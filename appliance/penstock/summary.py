"""A case's figures as a table of text, which the terminal and the HTML page both show."""

from dataclasses import dataclass

from penstock import units
from penstock.results import Case, Sample


@dataclass(frozen=True)
class Summary:
    """The first two columns are names, and the rest are figures."""

    title: str
    columns: list[str]
    rows: list[list[str]]


def summarise(case: Case) -> Summary:
    """One row for each VM. With reads and writes mixed, one for each direction of it."""
    title = f"{case.pattern}, {units.format_size(case.block_size)}, depth {case.queue_depth}"
    columns = ["VM", "Stack", "IOPS"]
    if case.limit_iops:
        columns += ["Limit", "Off by"]
    if case.control:
        columns.append("Unlimited")
    columns += ["Mean µs", "p99 µs"]
    rows = [row for sample, control in case.with_control() for row in _rows(case, sample, control)]
    return Summary(title, columns, rows)


def _rows(case: Case, sample: Sample, control: Sample | None) -> list[list[str]]:
    rows = []
    for direction, flow, unlimited in (
        ("read", sample.read, control.read if control else None),
        ("write", sample.write, control.write if control else None),
    ):
        if flow is None:
            continue
        name = f"{sample.vm} {direction}" if len(sample.flows) > 1 else sample.vm
        row = [name, sample.stack, f"{flow.iops:,.0f}"]
        if case.limit_iops:
            off = f"{sample.deviation_percent(case.limit_iops):+z.1f}%"
            row += [f"{case.limit_iops:,}", off if flow is sample.busier else ""]
        if case.control:
            row.append(f"{unlimited.iops:,.0f}" if unlimited else "")
        rows.append([*row, f"{flow.mean_us:,.0f}", f"{flow.p99_us:,.0f}"])
    return rows
