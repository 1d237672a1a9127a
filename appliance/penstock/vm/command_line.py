"""Parses the arguments in a domain's <qemu:commandline>, by QEMU's own rules."""

import itertools
import json
import os
import re
import xml.etree.ElementTree as ET
from dataclasses import dataclass
from pathlib import Path

QEMU_NAMESPACE = "http://libvirt.org/schemas/domain/qemu/1.0"
COMMAND_LINE = f"{{{QEMU_NAMESPACE}}}commandline"
ARGUMENT = f"{{{QEMU_NAMESPACE}}}arg"

# The key of a first value that is written without one, as in `-device virtio-rng`.
_IMPLIED_KEYS = {
    "chardev": "backend",
    "device": "driver",
    "m": "size",
    "machine": "type",
    "numa": "type",
    "object": "qom-type",
}
_TRUE = ("on", "yes", "true", "y")


@dataclass(frozen=True)
class Option:
    """An option with its value, such as `-chardev socket,id=a,path=/run/a`."""

    flag: ET.Element
    value: ET.Element
    properties: dict[str, str]

    def is_on(self, key: str, *, default: bool = False) -> bool:
        return self.properties[key] in _TRUE if key in self.properties else default


def options(domain: ET.Element, name: str) -> list[Option]:
    """Each use of the option `name`, which QEMU takes with one dash or with two."""
    names = (name, "M") if name == "machine" else (name,)
    flags = {dashes + each for dashes in ("-", "--") for each in names}
    return [
        Option(flag, value, _properties(value.get("value", ""), _IMPLIED_KEYS.get(name)))
        for flag, value in itertools.pairwise(domain.iterfind(f"{COMMAND_LINE}/{ARGUMENT}"))
        if flag.get("value") in flags
    ]


def split(text: str) -> list[str]:
    """Split at single commas. A doubled comma is an escape, and stays doubled in its part."""
    return re.findall(r"(?:[^,]|,,)+", text)


def _properties(text: str, implied_key: str | None) -> dict[str, str]:
    if text.startswith("{"):
        try:
            found = json.loads(text)
        except ValueError:
            return {}  # QEMU will not start with it.
        return {key: v if isinstance(v, str) else json.dumps(v) for key, v in found.items()}
    properties = {}
    for index, part in enumerate(split(text)):
        key, has_value, value = part.replace(",,", ",").partition("=")
        if has_value:
            properties[key] = value
        elif index == 0 and implied_key:
            properties[implied_key] = key
        else:
            properties[key.removeprefix("no")] = "off" if key.startswith("no") else "on"
    return properties


def is_same(path: str | None, socket: Path) -> bool:
    return path is not None and os.path.realpath(path) == os.path.realpath(socket)


def chardevs(domain: ET.Element, socket: Path | None = None) -> list[Option]:
    """The command line's socket chardevs, or only those that connect to `socket`."""
    return [
        each
        for each in options(domain, "chardev")
        if each.properties.get("backend") == "socket"
        and (socket is None or is_same(each.properties.get("path"), socket))
    ]
