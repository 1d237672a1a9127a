"""Guest memory as QEMU hands it over: oddly aligned, huge, and changing under load."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ..framework.mock_guest.memory import GIB, KIB, MIB, PAGE, Memory, Region
from ..framework.mock_guest.ring import Framing
from ..framework.rig import noise, round_trips
from ..framework.waiting import wait_until


def test_regions_aligned_to_4_kib_are_served(rig, kind):
    low, high = Region(3 * PAGE, MIB + PAGE, 5 * PAGE), Region(GIB + PAGE, 3 * PAGE, 7 * PAGE)
    guest = rig.guest(kind, rig.bdev("uring"), memory=Memory([low, high]))
    assert round_trips(guest, size=high.size, framing=Framing(data_at=high.address))
    assert round_trips(guest, framing=Framing(data_at=low.end - PAGE))


def test_4_kib_aligned_regions_on_hugepages_are_served_and_unmapped(hugepages, rig, kind):
    huge = {"file_size": 4 * MIB, "flags": os.MFD_HUGETLB}
    low, high = Region(0, 640 * KIB, **huge), Region(768 * KIB, 2 * MIB + PAGE, 768 * KIB, **huge)
    guest = rig.guest(kind, rig.bdev("aio"), memory=Memory([low, high]))
    assert round_trips(guest, size=high.size, framing=Framing(data_at=high.address))
    assert rig.guest_mappings() == 2
    guest.close()
    wait_until(lambda: rig.guest_mappings() == 0)


def test_guest_with_512_gib_connects_while_a_neighbour_works(rig):
    neighbour, controller = rig.guest(), rig.serve()
    memory = Memory([Region(0, 2 * GIB), Region(4 * GIB, 510 * GIB)])
    with ThreadPoolExecutor() as pool:
        connecting = pool.submit(rig.connect, controller, memory=memory)
        while True:
            assert round_trips(neighbour)
            if connecting.done():
                break
    top = memory.regions[1]
    assert round_trips(connecting.result(), framing=Framing(data_at=top.end - PAGE))
    assert os.fstat(top.fd).st_blocks * 512 <= 2 * MIB, "the target touched memory for no request"


@pytest.mark.parametrize("way", ["slots", "table"])
def test_memory_comes_and_goes_under_load(rig, kind, way):
    guest = rig.guest(kind, rig.delayed(rig.bdev("uring"), write_s=0.002), queues=2)
    regions = guest.memory.regions
    mappings = rig.guest_mappings()

    def under_load(change, region):
        data = noise(32 * PAGE)
        writes = [
            guest.begin_write(n * PAGE, data[n * PAGE :][:PAGE], queue=n % 2) for n in range(32)
        ]
        change(region) if way == "slots" else guest.send_memory_table()
        for write in writes:
            write.result()
        assert guest.read(0, len(data)) == data

    for number in range(4):
        dimm = Region((8 + number) * GIB, 128 * MIB)
        regions.append(dimm)
        under_load(guest.plug, dimm)
        assert round_trips(guest, framing=Framing(data_at=dimm.address))
        regions.remove(dimm)
        under_load(guest.unplug, dimm)
        dimm.close()
    assert rig.guest_mappings() == mappings
    assert rig.status(guest)["last_error"] is None


def test_region_stays_mapped_until_its_request_completes(rig):
    guest, data = rig.guest("blk", rig.delayed(rig.bdev(), write_s=0.5)), noise(PAGE)
    region = guest.memory.regions[-1]
    write = guest.begin_write(0, data, framing=Framing(data_at=region.address))
    rig.await_taken(guest, write)
    guest.unplug(region)
    assert write.is_done()
    assert guest.read(0, PAGE) == data


@pytest.mark.parametrize("holds", ["ring", "data"])
def test_region_that_is_replaced_slowly_stops_nothing(rig, holds):
    """QEMU reshapes a region by removing and adding it, and may lose the CPU in between."""
    guest, data = rig.guest(), noise(PAGE)
    region = guest.memory.regions[0 if holds == "ring" else 1]
    guest.unplug(region)
    write = guest.begin_write(0, data, framing=Framing(data_at=guest.memory.regions[1].address))
    time.sleep(0.3)
    guest.plug(region)
    assert rig.status(guest)["last_error"] is None
    write.result()
    assert guest.read(0, PAGE) == data


def test_guest_with_a_hundred_regions_is_served(rig):
    guest = rig.guest()
    pages = [Region(8 * GIB + n * PAGE, PAGE) for n in range(100)]
    for page in pages:
        guest.memory.regions.append(page)
        guest.plug(page)
    assert round_trips(guest, size=100 * PAGE, framing=Framing(data_at=8 * GIB))


def test_request_into_memory_that_never_comes_back_stops_the_device(rig):
    guest = rig.guest()
    region = guest.memory.regions[1]
    guest.unplug(region)
    write = guest.begin_write(0, noise(PAGE), framing=Framing(data_at=region.address))
    assert "outside guest memory" in wait_until(lambda: rig.status(guest)["last_error"])
    assert not write.is_done()
