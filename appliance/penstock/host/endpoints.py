"""The network addresses at which NVMe-oF subsystems listen."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Literal

from penstock.errors import PenstockError

Transport = Literal["tcp", "rdma"]

DEFAULT_PORT = 4420
UUID_NQN = "nqn.2014-08.org.nvmexpress:uuid:"


def check_address(text: str) -> str:
    """Return a unicast IP address in its canonical form, or raise ValueError."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        raise ValueError(f'{text!r} is not an IP address; write it like "192.0.2.1"') from None
    if address.is_unspecified or address.is_multicast:
        raise ValueError(f"nothing can connect to {address}; give the address of one interface")
    return str(address)


@dataclass(frozen=True)
class Endpoint:
    """Where a subsystem listens. With port 0 the kernel chooses a free port."""

    transport: Transport
    address: str
    port: int

    @classmethod
    def parse(cls, text: str, transport: Transport = "tcp") -> "Endpoint":
        """Parse ADDRESS, ADDRESS:PORT or [ADDRESS]:PORT."""
        match = re.fullmatch(r"(?:\[(.*)\]|([^:]*))(?::([0-9]{1,5}))?", text)
        address, port = (match[1] or match[2] or "", match[3]) if match else (text, None)
        try:
            if port and int(port) > 65535:
                raise ValueError(f"{port} is not a port; choose one up to 65535")
            return cls(transport, check_address(address), int(port or DEFAULT_PORT))
        except ValueError as error:
            raise PenstockError(f"--address: {error}") from error

    @property
    def family(self) -> str:
        return "IPv6" if ":" in self.address else "IPv4"

    @property
    def parameters(self) -> dict[str, str]:
        """The address as RPC parameters, for both the target and the initiator."""
        where = {"traddr": self.address, "trsvcid": str(self.port)}
        return {"trtype": self.transport, "adrfam": self.family, **where}

    def __str__(self) -> str:
        address = f"[{self.address}]" if ":" in self.address else self.address
        return f"{address}:{self.port} ({self.transport.upper()})"
