"""Building user data's splits, pools and disks on a real target, with files for namespaces."""

import os
from contextlib import contextmanager

import pytest

from penstock import target
from penstock.appliance import apply, config
from penstock.appliance.drives import EMPTY, POOL
from penstock.appliance.record import Problems
from penstock.storage import disks, files, pools

USER_DATA = """#cloud-config
penstock:
  drives: [{name: d, serial: S}]
  splits: [{bdev: dn1, parts: 2}]
  pools: [{name: fast, bdev: dn2}]
  disks:
    - {name: part, bdev: dn1p1, bus: scsi}
    - {name: volume, pool: fast, size: 8MiB}
"""
BOTH_EMPTY = {"dn1": EMPTY, "dn2": EMPTY}


@contextmanager
def booted(folder, state="state"):
    flags = ["--state-dir", str(folder / state)]
    with target.running_target(folder, extra_args=flags) as running:
        for name in BOTH_EMPTY.keys() - running.client.bdevs().keys():
            if not (folder / name).exists():
                files.create_file(folder / name, 64 << 20)
            files.open_file(running.client, name, folder / name, readonly=False)
        yield running


def build(client, text=USER_DATA, namespaces=BOTH_EMPTY):
    problems = Problems()
    apply.build(client, config.parse(text.encode()), namespaces, os.getuid(), problems)
    return problems


def served(client):
    return [(disk.name, disk.bus, disk.size_bytes) for disk in disks.list_disks(client)]


EXPECTED = [("part", "scsi", 32 << 20), ("volume", "blk", 8 << 20)]


@pytest.mark.parametrize(
    "last_call", ["bdev_split_create", "penstock_pool_create", "penstock_disk_create"]
)
def test_set_up_that_is_cut_short_is_finished_by_the_next(state_dir, monkeypatch, last_call):
    ask = target._ask
    with booted(state_dir) as running, monkeypatch.context() as patch:

        def ask_then_die(connection, method, params):
            result = ask(connection, method, params)
            if method == last_call:
                running.process.kill()
                running.process.wait()
            return result

        patch.setattr(target, "_ask", ask_then_die)
        assert build(running.client) != []
    with booted(state_dir) as running:
        assert build(running.client) == []
        assert served(running.client) == EXPECTED
        assert len(pools.list_volumes(running.client)) == 1


@pytest.mark.parametrize("held", [EMPTY, POOL])
def test_pool_that_the_target_has_forgotten_is_reused_and_not_formatted(state_dir, held):
    with booted(state_dir) as running:
        build(running.client)
        volumes = pools.list_volumes(running.client)
    with booted(state_dir, "new-state") as running:
        assert build(running.client, namespaces={"dn1": EMPTY, "dn2": held}) == []
        assert pools.list_volumes(running.client) == volumes
        assert served(running.client) == EXPECTED


def test_changed_user_data_never_replaces_what_exists(state_dir):
    changes = {
        ("parts: 2", "parts: 4"): "split of dn1: it is split in another way",
        ("fast", "other"): "pool other: dn2 holds the pool fast",
        ("dn1p1", "dn1p0"): "disk part: another disk has this name",
    }
    with booted(state_dir) as running:
        build(running.client)
        before = disks.list_disks(running.client)
        for change, message in changes.items():
            (problem,) = build(running.client, USER_DATA.replace(*change))
            assert problem.startswith(message)
        assert disks.list_disks(running.client) == before


def test_namespace_that_was_not_checked_or_holds_a_pool_is_not_written(state_dir):
    with booted(state_dir) as running:
        (problem,) = build(running.client, namespaces={"dn1": POOL})
        assert "dn1 holds a pool" in problem
        assert served(running.client) == pools.list_pools(running.client) == []
