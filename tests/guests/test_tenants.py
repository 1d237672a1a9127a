"""Tenants in real guests: the shipped noisy-neighbour plan, and the other keys of a limit."""

import xml.etree.ElementTree as ET

import pytest

from penstock import points, results

pytestmark = [pytest.mark.slow, pytest.mark.quiet]


@pytest.fixture
def run(penstock, tmp_path, leftovers):
    def run(*arguments, status=0):
        penstock("run", *arguments, "--output", tmp_path, status=status)
        assert leftovers() == []
        return results.load(tmp_path / "results.json")

    return run


def test_noisy_neighbour_leaves_the_database_its_minimum(run):
    measured = run("noisy-neighbour", "--scale")

    (group,), (db, batch) = measured.plan.group, points.of(measured)
    assert measured.caveats() == []
    assert [db.iops, batch.iops] == pytest.approx([group.iops / 2] * 2, rel=0.05)
    assert [db.alone.iops, batch.alone.iops] == pytest.approx([group.iops] * 2, rel=0.1)
    late = measured.cases[1]
    before = [iops for at_s, iops in late.samples[0].write.iops_over_time if at_s <= late.start_s]
    assert before == [0] * late.start_s


def test_noisy_neighbour_fails_with_its_minimum_taken_away(run, tmp_path):
    settings = "--set", "tenant.db.limit.min_iops=", "--set", "matrix.alone=false"

    measured = run("noisy-neighbour", "--scale", *settings, status=1)

    (group,), (db, _) = measured.plan.group, points.of(measured)
    assert db.iops == pytest.approx(group.iops / 4, rel=0.1)
    (failed,) = ET.parse(tmp_path / "junit.xml").findall(".//testcase[failure]")
    assert ": db: at least " in failed.get("name")


def test_weights_are_swept_and_zeros_beside_the_users_data_are_kept(run, tmp_path):
    before = bytes(25 << 20) + b"data without a signature".ljust(7 << 20, b"\0")
    (drive := tmp_path / "drive.raw").write_bytes(before)
    (tmp_path / "plan.toml").write_text("""
        target = { path = "drive.raw" }
        fleet = { disk_size = "16MiB", setup = "agent" }
        load = { queue_depth = 16, runtime = 8 }
        matrix = { tenant = "gold", limit.weight = [100, 300] }
        group = [{ name = "drive", iops = 200, burst = "100ms" }]
        tenant = [
            { name = "gold", limit = { group = "drive" } },
            { name = "plain", limit = { group = "drive" } },
        ]
    """)

    measured = run(tmp_path / "plan.toml")

    assert [case.iops for case in measured.cases] == pytest.approx([100, 100, 150, 50], rel=0.15)
    assert [check.judged for check in measured.checks if "by weight" in check.name] == [True] * 2
    assert drive.read_bytes() == before
    assert any("did not fill the disks of 2 VMs" in each for each in measured.caveats())


def test_promise_is_judged_on_a_blank_drive_that_is_filled_first(run, tmp_path):
    (drive := tmp_path / "drive.raw").write_bytes(bytes(16 << 20))
    (tmp_path / "plan.toml").write_text("""
        target = { path = "drive.raw" }
        fleet = { disk_size = "16MiB", setup = "agent" }
        load = { runtime = 3 }
        limit = { p99 = "5s" }
    """)

    measured = run(tmp_path / "plan.toml")

    assert [check.judged for check in measured.checks if "promised p99" in check.name] == [True]
    assert bytes(512) not in drive.read_bytes()
    assert measured.caveats() == []
