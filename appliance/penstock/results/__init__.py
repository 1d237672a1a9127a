"""Saves and loads `results.json`, from which a run's report can be made again.

`models` defines the contents, and `judge` checks a case against its plan. A file of format 1 is
converted as it is loaded, so no other code needs to know about that format.
"""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from penstock.errors import PenstockError
from penstock.results import judge
from penstock.results.models import Results
from penstock.util import atomic, text_files, units

FILE_NAME = "results.json"


def save(results: Results, file: Path) -> None:
    """Write the file. An interruption leaves the old one whole."""
    atomic.write(file, results.model_dump_json() + "\n")


def load(file: Path) -> Results:
    """Read a file that this release or an earlier one wrote."""
    try:
        document = json.loads(text_files.read(file, "the results", units.GIB))
        if isinstance(document, dict) and document.get("format") == 1:
            return _from_format_1(document)
        return Results.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}"
    except (ValueError, RecursionError) as error:
        cause = f"invalid JSON: {error}"
    raise PenstockError(f"{file} is not the {FILE_NAME} of a run ({cause})")


def _from_format_1(document: dict[str, Any]) -> Results:
    """Format 1 stored no checks, and its cases took their limit and cores from the whole run."""
    results = Results.model_validate(document | {"format": 2})
    for case in results.cases:
        case.limit, case.target_cores = results.plan.limit, len(results.environment.target_cores)
        title = f"{case.pattern} at depth {case.queue_depth}"
        results.checks += judge.check_together(results.plan, [case], title)
    return results
