"""Dotted keys, by which `--set`, `--scale` and messages name one value of a plan.

A [[tenant]] or a [[group]] goes by its name, as in "tenant.db.limit.iops". A name may hold dots.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from penstock.errors import PenstockError
from penstock.specs import Spec

NAMED_TABLES = ("tenant", "group")

_SpecT = TypeVar("_SpecT", bound=Spec)


def get(spec: Spec, dotted: str) -> Any:
    """The value of a key, or None if its table is missing."""
    name, _, rest = dotted.partition(".")
    value = getattr(spec, name, None)
    if not rest or value is None:
        return value
    if isinstance(value, tuple):
        index, rest = _pick([each.name for each in value], rest, dotted)
        value = value[index]
    return get(value, rest)


def replace(spec: _SpecT, dotted: str, new: object) -> _SpecT:
    """A copy with a new value for one key. It is not validated."""
    name, _, rest = dotted.partition(".")
    if rest and isinstance(old := getattr(spec, name), tuple):
        index, rest = _pick([each.name for each in old], rest, dotted)
        new = (*old[:index], replace(old[index], rest, new), *old[index + 1 :])
    elif rest:
        new = replace(old, rest, new)
    return spec.model_copy(update={name: new})


def put(document: dict[str, Any], dotted: str, value: Any) -> None:
    """Put a value into a plan as it was parsed. None removes a key, a table or a tenant."""
    table, (name, _, rest) = document, dotted.partition(".")
    if rest and name in NAMED_TABLES:
        tables = document[name] = named_tables(document, name)
        index, rest = _pick([str(each.get("name")) for each in tables], rest, dotted)
        if not rest:
            if value is not None:
                raise PenstockError(f"--set {dotted}: this is a table; name one of its keys")
            del tables[index]
            return
        table, (name, _, rest) = tables[index], rest.partition(".")
    while rest:
        if value is None and name not in table:
            return
        if not isinstance(table := table.setdefault(name, {}), dict):
            raise PenstockError(f"--set {dotted}: `{name}` is not a table")
        name, _, rest = rest.partition(".")
    if value is None:
        table.pop(name, None)
    else:
        table[name] = value


def named_tables(document: dict[str, Any], name: str) -> list[dict[str, Any]]:
    """The [[tenant]] or [[group]] tables of a plan as it was parsed."""
    given = document.get(name)
    return [it for it in (given if isinstance(given, list) else [given]) if isinstance(it, dict)]


def spell(document: dict[str, Any], key: Sequence[str]) -> str:
    """Join the parts of a key, with a tenant's or a group's name in place of its index."""
    if len(key) < 2 or key[0] not in NAMED_TABLES or not key[1].isdecimal():
        return ".".join(key)
    tables = named_tables(document, key[0])[int(key[1]) :][:1]
    names = [name for each in tables if isinstance(name := each.get("name"), str)]
    return ".".join([key[0], *names, *key[2:]])


def _pick(names: Sequence[str], rest: str, dotted: str) -> tuple[int, str]:
    """Find the table whose name begins `rest`. Returns its index, and the key within it."""
    matches = [name for name in names if f"{rest}.".startswith(f"{name}.")]
    if not matches:
        table = dotted.partition(".")[0]
        fix = f"write it like {table}.{names[0]}.KEY" if names else "add one to the plan's file"
        raise PenstockError(f"--set {dotted}: no [[{table}]] has this name; {fix}")
    name = max(matches, key=len)
    return names.index(name), rest[len(name) + 1 :]
