"""Keeps each finished case on disk, so that an interrupted run can be resumed.

The file's first line holds the plan that the user asked for. Each later line is a `Results` with
one new case. A run resumes only with the same plan. A line that a crash cut short is ignored.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from penstock.errors import PenstockError
from penstock.results.models import Results
from penstock.util import atomic

FILE_NAME = "unfinished.jsonl"


class Checkpoint:
    """The checkpoint in one run's folder. Nothing is created until the first case has finished."""

    def __init__(self, folder: Path, request: dict[str, Any], *, resume: bool = False) -> None:
        self.file, self._request = folder / FILE_NAME, request
        if self.file.exists() and not resume:
            raise PenstockError(
                f"{folder} holds an unfinished run; add --resume, or choose another --output"
            )
        self.latest = self._read() if resume else None
        """What has been measured so far."""

    def save(self, results: Results) -> None:
        """Append the last case of `results`."""
        if not self.file.exists():
            self.file.parent.mkdir(parents=True, exist_ok=True)
            atomic.write(self.file, json.dumps(self._request) + "\n")
        line = results.model_copy(update={"checks": []})
        line.set_cases(results.all_cases[-1:])
        with self.file.open("a", encoding="utf-8") as file:
            file.write(line.model_dump_json() + "\n")
        atomic.sync(self.file)
        self.latest = results

    def _read(self) -> Results | None:
        if not self.file.exists():
            raise PenstockError(f"{self.file.parent} holds no unfinished run; leave out --resume")
        *lines, torn = self.file.read_bytes().split(b"\n")
        try:
            request = dict(json.loads(lines[0]))
            parts = [Results.model_validate_json(line) for line in lines[1:]]
        except (IndexError, TypeError, ValueError) as error:
            raise PenstockError(f"{self.file} is damaged; delete it, and start again") from error
        if changes := list(_differences(request, self._request)):
            raise PenstockError(
                f"the run in {self.file.parent} was started with another plan: "
                f"{'; '.join(changes)}. Undo that, or start again without --resume"
            )
        os.truncate(self.file, self.file.stat().st_size - len(torn))
        if not parts:
            return None
        parts[-1].set_cases([case for part in parts for case in part.all_cases])
        return parts[-1]


def _differences(then: Any, now: Any, key: str = "") -> Iterator[str]:
    if isinstance(then, dict) and isinstance(now, dict):
        for name in then | now:
            yield from _differences(then.get(name), now.get(name), f"{key}.{name}".lstrip("."))
    elif then != now:
        yield f"{key} was {json.dumps(then)} and is now {json.dumps(now)}"
