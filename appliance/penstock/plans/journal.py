"""Keeps each finished case on disk, so that an interrupted run can be resumed.

The first line says what was asked for. Each further one is a `Results` with only the new cases.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from penstock.errors import PenstockError
from penstock.results import Results

FILE_NAME = "unfinished.jsonl"


class Journal:
    """The record in one run's folder. Nothing is made until the first case has finished."""

    def __init__(self, folder: Path, request: dict[str, Any]) -> None:
        self.file, self._request = folder / FILE_NAME, request
        self.latest: Results | None = None
        self._cases = self._bdev_cases = 0

    def save(self, results: Results) -> None:
        """Add the cases that are not there yet."""
        new = {
            "cases": results.cases[self._cases :],
            "bdev_cases": results.bdev_cases[self._bdev_cases :],
            "checks": None,
        }
        if not self.file.exists():
            self.file.parent.mkdir(parents=True, exist_ok=True)
            draft = self.file.with_suffix(".new")
            draft.write_text(json.dumps(self._request) + "\n")
            draft.replace(self.file)
        with self.file.open("a", encoding="utf-8") as file:
            file.write(results.model_copy(update=new).model_dump_json() + "\n")
            file.flush()
            os.fsync(file.fileno())
        self._note(results)

    def resume(self) -> Results | None:
        """What was measured so far. The request must be the one that it was measured for."""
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
        if parts:
            merged = {
                "cases": [case for part in parts for case in part.cases],
                "bdev_cases": [case for part in parts for case in part.bdev_cases],
            }
            self._note(parts[-1].model_copy(update=merged))
        return self.latest

    def _note(self, results: Results) -> None:
        self.latest = results
        self._cases, self._bdev_cases = len(results.cases), len(results.bdev_cases)


def _differences(then: Any, now: Any, key: str = "") -> Iterator[str]:
    if isinstance(then, dict) and isinstance(now, dict):
        for name in then | now:
            yield from _differences(then.get(name), now.get(name), f"{key}.{name}".lstrip("."))
    elif then != now:
        yield f"{key} was {json.dumps(then)} and is now {json.dumps(now)}"
