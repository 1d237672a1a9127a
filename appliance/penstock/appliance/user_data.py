"""Which text of the user data a boot applies. Every boot loads this, so it imports little."""

import re

HEADER = "#cloud-config"
GZIP_MAGIC = b"\x1f\x8b"

_PLAIN = re.compile(rb"\s*#cloud-config(?!-archive|-jsonp)", re.IGNORECASE)
_PACKED = re.compile(
    GZIP_MAGIC + rb"|(?s:.){0,4096}mime-version:"
    rb"|\s*(#!|#include|#cloud-config-|#cloud-boothook|#part-handler|## template:)",
    re.IGNORECASE,
)


def is_plain(raw: bytes) -> bool:
    """Whether it is one cloud-config, and no more."""
    return bool(_PLAIN.match(raw))


def is_packed(raw: bytes) -> bool:
    """Whether it is in another of cloud-init's formats, which only cloud-init can read."""
    return not is_plain(raw) and bool(_PACKED.match(raw))


def applied(raw: bytes, merged: bytes) -> bytes:
    """The text with the `penstock:` section. `merged` is what cloud-init made of `raw`.

    A plain file is taken as it is written, because cloud-init turns some addresses into numbers.
    """
    if is_packed(raw) or not raw.strip():
        return merged or HEADER.encode()
    return raw
