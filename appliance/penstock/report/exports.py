"""Writes a run for other programs: its figures as CSV, and its checks as JUnit XML for CI."""

import csv
import re
import xml.etree.ElementTree as ET
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from penstock import points
from penstock.points import Point
from penstock.results.models import Check, Results, Totals
from penstock.util import histograms

Row = Mapping[str, str | float | None]

_FORMULA_STARTS = ("=", "+", "-", "@")
_FLOW_FIELDS = ("ios", "iops", "bytes_per_s", "mean_us", "p50_us", "p99_us", "p99_9_us")

JUNIT_FILE = "junit.xml"

# A guest's console can hold characters that XML has no way to write.
_UNWRITABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_csv(rows: Sequence[Row], file: Path) -> None:
    """Write rows by their keys, unrounded. Text that looks like a formula is escaped."""
    with file.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(columns := dict.fromkeys(key for row in rows for key in row))
        writer.writerows([_as_text(row.get(key)) for key in columns] for row in rows)


def write_csv_beside(results: Results, page: Path) -> list[Path]:
    """Write a run's CSV files beside its page and under the same name. Returns the files."""
    tables = {
        page.with_suffix(".csv"): [point_row(point) for point in points.of(results)],
        page.with_name(f"{page.stem}-vms.csv"): list(vm_rows(results)),
    }
    for file, rows in tables.items():
        if rows:
            write_csv(rows, file)
    return [file for file, rows in tables.items() if rows]


def _as_text(cell: str | float | None) -> str | float | None:
    if isinstance(cell, str) and (cell[:1] in ("\t", "\r") or cell.lstrip()[:1] in _FORMULA_STARTS):
        return f"'{cell}"
    return cell


def point_row(point: Point) -> Row:
    """A case's figures over all its VMs and repeats."""
    low, high = point.iops_range or (point.iops, point.iops)
    return {
        **point.setup.columns(),
        "repeats": len(point.repeats),
        "whole_repeats": len(point.completed),
        "dropped": " ".join(point.dropped),
        "iops": point.iops,
        "min_iops": low,
        "max_iops": high,
        "bytes_per_s": point.bytes_per_s,
        "worst_off_percent": point.worst_deviation_percent,
        "mean_us": point.mean_us,
        **{
            f"p{percent:g}_us".replace(".", "_"): point.percentile_us(percent)
            for percent in (50, 90, 99, 99.9, 99.99)
        },
        "host_cpu_cores": point.host_cpu,
        "target_cpu_cores": point.target_cpu,
        **{field: point.cost_ns(field) for field in ("submit_ns", "complete_ns", "cpu_ns")},
        **(_alone_columns(point.alone) if point.setup.tenant else {}),
    }


def _alone_columns(alone: Totals | None) -> Row:
    p99_us = histograms.percentile_us(alone.histogram, 99) if alone else None
    return {"alone_iops": alone.iops if alone else None, "alone_p99_us": p99_us}


def vm_rows(results: Results) -> Iterator[Row]:
    """Yield a row for each direction of each VM in each repeat. A VM that dropped out has one."""
    for case in results.cases:
        setup = points.setup_of(case, results.plan).columns()
        for run, samples in case.runs.items():
            for sample in samples:
                rate = case.binding_rate(sample) if run != "control" else None
                for direction in sample.directions or [""]:
                    flow = getattr(sample, direction, None)
                    judged = rate if rate and direction in rate.directions else None
                    yield {
                        **setup,
                        "stack": sample.stack,
                        "repeat": case.repeat,
                        "run": run,
                        "vm": sample.vm,
                        "direction": direction,
                        "dropped": sample.dropped,
                        **{field: getattr(flow, field, None) for field in _FLOW_FIELDS},
                        "off_percent": judged.deviation_percent if judged else None,
                        **({"host": sample.host} if results.plan.hosts else {}),
                    }


def write_junit(
    file: Path, plan_name: str, checks: Sequence[Check], error: str | None = None
) -> None:
    """Write a test for each check, and one for the run. `error` says why the run did not finish."""
    counts = {
        "tests": str(len(checks) + 1),
        "failures": str(sum(not check.passed for check in checks)),
        "errors": str(int(error is not None)),
    }
    root = ET.Element("testsuites", counts)
    skipped = str(sum(not check.judged for check in checks))
    suite = ET.SubElement(root, "testsuite", counts, skipped=skipped, name=plan_name)
    whole = ET.SubElement(suite, "testcase", classname=plan_name, name="the run finished")
    if error is not None:
        ET.SubElement(whole, "error", message=error.partition("\n")[0]).text = error
    for check in checks:
        name = ": ".join(filter(None, (check.case, check.name)))
        test = ET.SubElement(suite, "testcase", classname=plan_name, name=name)
        if not check.judged:
            ET.SubElement(test, "skipped", message=check.detail)
        elif check.passed:
            ET.SubElement(test, "system-out").text = check.detail
        else:
            ET.SubElement(test, "failure", message=check.detail).text = check.detail
    ET.indent(root)
    text = ET.tostring(root, encoding="unicode")
    declaration = '<?xml version="1.0" encoding="utf-8"?>'
    file.write_text(f"{declaration}\n{_UNWRITABLE.sub('?', text)}\n", encoding="utf-8")
