"""Refuses YAML that would take unbounded time or stack to read, before anything walks it.

cloud-init's Python imports this too, so it needs only PyYAML.
"""

from dataclasses import dataclass

import yaml

from penstock.errors import PenstockError

MAX_DEPTH = 32
MAX_VALUES = 50_000


@dataclass
class _Extent:
    """A value's size with its aliases expanded."""

    anchor: str | None = None
    values: int = 1
    depth: int = 0


def check(text: bytes | str, source: str) -> None:
    """Text that is not valid YAML passes, since whoever loads it says so better."""
    anchored: dict[str | None, _Extent] = {}
    unfinished, total = [_Extent()], 0
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            done = None
            if isinstance(event, yaml.CollectionStartEvent):
                unfinished.append(_Extent(event.anchor))
                total += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                done = unfinished.pop()
                anchored[done.anchor] = done
            elif isinstance(event, yaml.NodeEvent):
                is_alias = isinstance(event, yaml.AliasEvent)
                done = anchored.get(event.anchor, _Extent()) if is_alias else _Extent()
                total += done.values
            if done:
                unfinished[-1].values += done.values
                unfinished[-1].depth = max(unfinished[-1].depth, done.depth + 1)
            place = f"{source}:{event.start_mark.line + 1}" if event.start_mark else source
            if len(unfinished) + unfinished[-1].depth - 2 > MAX_DEPTH:
                raise PenstockError(f"{place}: this is nested over {MAX_DEPTH} deep; flatten it")
            if total > MAX_VALUES:
                raise PenstockError(
                    f"{place}: with its aliases expanded, this has over {MAX_VALUES:,} values; "
                    "use fewer"
                )
    except yaml.YAMLError:
        return
