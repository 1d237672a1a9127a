"""A guest's disk requests, as virtio-blk and virtio-scsi encode them (virtio 1.2, 5.2 and 5.6)."""

import struct
from dataclasses import dataclass
from typing import Literal

Operation = Literal["read", "write", "flush", "trim", "write zeroes", "write zeroes and unmap"]

_SECTOR_BYTES = 512
# LUN 0 of target 0, then a tag, a task attribute, a priority and a CRN that are all 0.
_SCSI_ADDRESS = bytes([1, 0, 0x40]).ljust(19, b"\0")


@dataclass(frozen=True, eq=False)
class Request:
    operation: Operation
    offset: int = 0
    size_bytes: int = 0
    data: bytes = b""

    def __str__(self) -> str:
        extent = f" of {self.size_bytes} bytes at byte {self.offset}" if self.size_bytes else ""
        return f"the {self.operation} request{extent}"


class Blk:
    request_queue = 0
    status_bytes = 1
    is_status_first = False

    def encode(self, request: Request) -> tuple[bytes, bytes]:
        """The header, and the data that goes to the disk."""
        sector, sectors = request.offset // _SECTOR_BYTES, request.size_bytes // _SECTOR_BYTES
        if (kind := {"read": 0, "write": 1, "flush": 4}.get(request.operation)) is not None:
            return struct.pack("<I4xQ", kind, sector), request.data
        extent = struct.pack("<QII", sector, sectors, request.operation.endswith("unmap"))
        return struct.pack("<I12x", 11 if request.operation == "trim" else 13), extent

    def failure(self, status: bytes) -> str | None:
        return f"virtio-blk status {status[0]}" if status[0] else None


@dataclass(frozen=True)
class Scsi:
    block_bytes: int
    request_queue = 2
    status_bytes = 108
    is_status_first = True

    def encode(self, request: Request) -> tuple[bytes, bytes]:
        """The header, which holds an SBC-3 command, and the data that goes to the disk."""
        blocks = request.offset // self.block_bytes, request.size_bytes // self.block_bytes
        data = request.data
        match request.operation:
            case "read" | "write":
                cdb = struct.pack(">BxQI", 0x8A if data else 0x88, *blocks)
            case "flush":
                cdb = bytes([0x35])
            case "trim":
                data = struct.pack(">HH4xQI4x", 22, 16, *blocks)
                cdb = struct.pack(">B6xH", 0x42, len(data))
            case _:
                data = bytes(self.block_bytes)
                cdb = struct.pack(">BBQI", 0x93, request.operation.endswith("unmap") << 3, *blocks)
        return _SCSI_ADDRESS + cdb.ljust(32, b"\0"), data

    def failure(self, status: bytes) -> str | None:
        scsi_status, response, key, code = struct.unpack_from(">10xBB2xB9xH", status)
        if response:
            return f"virtio-scsi response {response}"
        sense = f"sense key {key & 0xF:#x}, additional sense {code:#06x}"
        return f"SCSI status {scsi_status:#x}, {sense}" if scsi_status else None
