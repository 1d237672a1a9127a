"""Writes a run's checks as JUnit XML, which CI systems show as tests."""

import re
import xml.etree.ElementTree as ET
from collections.abc import Sequence
from pathlib import Path

from penstock.results.models import Check

FILE_NAME = "junit.xml"

# A guest's console can hold characters that XML has no way to write.
_UNWRITABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write(file: Path, plan_name: str, checks: Sequence[Check], error: str | None = None) -> None:
    """Write a test for each check, and one for the run. `error` says why the run did not finish."""
    counts = {
        "tests": str(len(checks) + 1),
        "failures": str(sum(not check.passed for check in checks)),
        "errors": str(int(error is not None)),
    }
    root = ET.Element("testsuites", counts)
    suite = ET.SubElement(root, "testsuite", counts, name=plan_name)
    whole = ET.SubElement(suite, "testcase", classname=plan_name, name="the run finished")
    if error is not None:
        ET.SubElement(whole, "error", message=error.partition("\n")[0]).text = error
    for check in checks:
        name = ": ".join(filter(None, (check.case, check.name)))
        test = ET.SubElement(suite, "testcase", classname=plan_name, name=name)
        if check.passed:
            ET.SubElement(test, "system-out").text = check.detail
        else:
            ET.SubElement(test, "failure", message=check.detail).text = check.detail
    ET.indent(root)
    text = ET.tostring(root, encoding="unicode")
    declaration = '<?xml version="1.0" encoding="utf-8"?>'
    file.write_text(f"{declaration}\n{_UNWRITABLE.sub('?', text)}\n", encoding="utf-8")
