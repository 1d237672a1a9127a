"""Runs in a guest: reads a known pattern into pages that no vCPU ever writes to.

Each buffer is checked a whole lap after it was read. So a migration that does not hear of the
target's writes leaves old data in some of them. Arguments: the pattern's offset, and devices.
"""

import itertools
import mmap
import os
import sys

CHUNK_BYTES = 32 * 1024
BUFFERS = 128
# Not a multiple of BUFFERS, so that each lap changes each buffer.
CHUNKS = BUFFERS + 1


def chunk(number):
    return (number + 1).to_bytes(8, "little") * (CHUNK_BYTES // 8)


def main(offset, devices):
    files = [os.open(device, os.O_RDONLY | os.O_DIRECT) for device in devices]
    buffers = [mmap.mmap(-1, CHUNK_BYTES) for _ in range(BUFFERS)]
    for step in itertools.count():
        buffer, disk = buffers[step % BUFFERS], step % BUFFERS % len(devices)
        if step >= BUFFERS and buffer[:] != chunk((step - BUFFERS) % CHUNKS):
            sys.exit(f"stale page: what was read from {devices[disk]} is not in memory")
        os.preadv(files[disk], [buffer], offset + step % CHUNKS * CHUNK_BYTES)
        if step % BUFFERS == BUFFERS - 1:
            print("lap", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
