"""A vhost disk, together with a copy of what its start, its middle and its end must hold."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from penstock.errors import PenstockError
from penstock.load.qualify.front_end import BATCH_BYTES, BATCH_REQUESTS, POISON, FrontEnd
from penstock.load.qualify.requests import Blk, Request, Scsi
from penstock.specs import Bus
from penstock.util.units import KIB, MIB

WINDOW_BYTES = 2 * MIB
# The largest of these are beyond most drives' MDTS, so the driver must split them.
_MOST_BYTES = (4 * KIB, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB)


@dataclass(frozen=True)
class DataPath:
    """One way from a guest to the drive. As text, it names the disk that takes it."""

    bus: Bus
    layout: Literal["split", "lvol"]
    memory: Literal["copied", "pinned"]

    def __str__(self) -> str:
        return f"{self.bus}-{self.layout}-{self.memory}"


class CheckedDisk:
    """The windows are taken to hold zeroes at first, as those of a new volume do."""

    def __init__(
        self, path: DataPath, size_bytes: int, block_bytes: int, chance: random.Random
    ) -> None:
        self.path, self.block_bytes, self._chance = path, block_bytes, chance
        self.windows = [0]
        if size_bytes >= 4 * WINDOW_BYTES:
            self.windows += [size_bytes // 2 // MIB * MIB, size_bytes - WINDOW_BYTES]
        self._expected = {start: bytearray(WINDOW_BYTES) for start in self.windows}

    def connect(self, socket: Path) -> None:
        bus = Blk() if self.path.bus == "blk" else Scsi(self.block_bytes)
        self.front_end = FrontEnd(socket, bus, self._chance)

    def writes(self, window: int, share: float = 1) -> list[Request]:
        """Writes of new data in random order and sizes, to about this share of a window."""
        extents = self._extents(window)
        chosen = self._chance.sample(extents, max(1, int(share * len(extents))))
        return [self.write(*extent) for extent in chosen]

    def write(self, offset: int, size_bytes: int) -> Request:
        return Request("write", offset, size_bytes, self._chance.randbytes(size_bytes))

    def run(self, requests: Sequence[Request]) -> dict[Request, bytes]:
        """Run requests that do not overlap. Returns the data of each."""
        done: dict[Request, bytes] = {}
        for batch in batches(requests):
            self.front_end.prepare(batch)
            self.front_end.publish()
            self.front_end.wait()
            done |= self.record_completed()
        return done

    def record_completed(self) -> dict[Request, bytes]:
        """Expect from now on what the requests that have completed wrote."""
        done = self.front_end.completed()
        for request in done:
            if request.operation.startswith("write"):
                self._expected_at(request)[:] = request.data or bytes(request.size_bytes)
        return done

    def verify(self) -> None:
        """Read every window, and fail unless each byte is as expected."""
        reads = [Request("read", *extent) for at in self.windows for extent in self._extents(at)]
        for request, found in self.run(reads).items():
            if found != self._expected_at(request).tobytes():
                self._compare(request, found, [])

    def settle(self, *requests: Request) -> None:
        """Find out in which blocks requests have taken effect, if they were free to or not."""
        reads = {Request("read", each.offset, each.size_bytes): each for each in requests}
        for read, found in self.run(list(reads)).items():
            self._compare(read, found, [reads[read].data or bytes(read.size_bytes)])
            self._expected_at(read)[:] = found

    def _compare(self, read: Request, found: bytes, also_right: list[bytes]) -> None:
        right = [self._expected_at(read).tobytes(), *also_right]
        blocks = (slice(at, at + self.block_bytes) for at in range(0, len(found), self.block_bytes))
        if wrong := [at for at in blocks if all(found[at] != each[at] for each in right)]:
            # The bytes themselves may be the owner's old data, so they stay out of the report.
            fills = {b"\0": "zeroes", b"\xff": "all ones", POISON: "nothing"}
            block = found[wrong[0]]
            what = next((fills[it] for it in fills if not block.strip(it)), "other data")
            raise PenstockError(
                f"wrong data: {read} returned {what} at byte {read.offset + wrong[0].start}, "
                f"and {len(wrong)} of its {len(found) // self.block_bytes} blocks differ"
            )

    def _expected_at(self, request: Request) -> memoryview:
        window = max(start for start in self.windows if start <= request.offset)
        return memoryview(self._expected[window])[request.offset - window :][: request.size_bytes]

    def _extents(self, window: int) -> list[tuple[int, int]]:
        extents, offset, end = [], window, window + WINDOW_BYTES
        while offset < end:
            most_blocks = max(1, self._chance.choice(_MOST_BYTES) // self.block_bytes)
            size_bytes = min(end - offset, self._chance.randint(1, most_blocks) * self.block_bytes)
            extents.append((offset, size_bytes))
            offset += size_bytes
        return extents


def batches(requests: Sequence[Request]) -> Iterator[list[Request]]:
    """Group requests so that each group fits in a front end's ring and memory."""
    batch: list[Request] = []
    for request in requests:
        total_bytes = request.size_bytes + sum(each.size_bytes for each in batch)
        if len(batch) == BATCH_REQUESTS or total_bytes > BATCH_BYTES:
            yield batch
            batch = []
        batch.append(request)
    if batch:
        yield batch
