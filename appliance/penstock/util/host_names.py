"""What a user calls a host: `[USER@]HOST[:PORT]`, a libvirt URI over SSH, or `local`.

A name that is accepted holds nothing that ssh could take for an option, or a shell for a command.
"""

import re
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass

LOCAL = "local"

_DESTINATION = re.compile(
    r"(?:(?P<user>\w[\w.-]*)@)?(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[0-9A-Fa-f:.]+)\])"
    r"(?::(?P<port>[0-9]{1,5}))?",
    re.ASCII,
)
_FORMS = f'"node1", "root@node1:22", "qemu+ssh://node1/system" or "{LOCAL}"'


@dataclass(frozen=True)
class HostName:
    label: str
    """What reports and messages call it."""
    ssh_arguments: tuple[str, ...]
    """The arguments with which ssh reaches it. They are empty for this host."""
    uri: str | None = None
    """The URI of its libvirt, for use on that host."""


def parse(text: str) -> HostName:
    """Parse one name. A ValueError shows the forms that are accepted."""
    if text == LOCAL:
        return HostName(LOCAL, ())
    destination, uri = text, None
    if "://" in text:
        parts = urllib.parse.urlsplit(text)
        query = dict(urllib.parse.parse_qsl(parts.query))
        if parts.scheme == "qemu+ssh" and parts.path in ("/system", "/session"):
            uri = f"qemu+unix://{parts.path}"
            if socket := query.pop("socket", None):
                uri += f"?socket={urllib.parse.quote(socket)}"
        elif parts.scheme != "ssh" or parts.path not in ("", "/"):
            raise ValueError(f"{text!r} is not a host that SSH reaches; write it like {_FORMS}")
        if query:
            raise ValueError(
                f"{text!r}: `{next(iter(query))}` cannot be passed on; put it in ~/.ssh/config"
            )
        destination = parts.netloc
    match = _DESTINATION.fullmatch(destination)
    if not match or not 0 < int(match["port"] or 22) < 65536:
        raise ValueError(f"{text!r} is not a host; write it like {_FORMS}")
    user = ("-l", match["user"]) if match["user"] else ()
    port = ("-p", match["port"]) if match["port"] else ()
    address = match["host"] or match["ipv6"]
    return HostName(destination.rpartition("@")[2], (*user, *port, "--", address), uri)


def parse_all(texts: Sequence[str]) -> list[HostName]:
    """Parse several names, and refuse a host that is listed twice."""
    found: dict[str, HostName] = {}
    for name in map(parse, texts):
        if found.setdefault(name.label, name) is not name:
            raise ValueError(f"{name.label} is listed twice; remove one")
    return list(found.values())
