"""Plans as people type and save them either work, or name the line and the fix."""

import codecs
import re
from pathlib import Path

import pytest

from penstock.errors import PenstockError
from penstock.plans import loader
from penstock.util import units


@pytest.fixture
def load(tmp_path):
    def load(content):
        file = tmp_path / "plan.toml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return loader.load(file)

    return load


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
    ],
    ids=["crlf", "bom"],
)
def test_plan_saved_on_windows_reads_the_same(load, save):
    assert load(save(loader.DEMO.read_text())) == loader.load(loader.DEMO)


@pytest.mark.parametrize("spelling", ['"4k"', '"4K"', '"4KiB"', '"4 kB"', '"4096"', "4096"])
def test_sizes_are_binary_however_they_are_spelt(load, spelling):
    assert load(f"[load]\nblock_size = {spelling}").load.block_size == (4096,)


def test_counts_are_decimal_and_durations_take_units(load):
    plan = load('[limit]\niops = "10k"\n[load]\nruntime = "5m"\nramp = 0\nqueue_depth = [1, "8"]')

    assert (plan.limit.iops, plan.load.runtime, plan.load.ramp) == (10_000, 300, 0)
    assert plan.load.queue_depth == (1, 8)


@pytest.mark.parametrize("latency", ["1.5ms", "1500us", "1500 µs", "1.5 MS"])
@pytest.mark.parametrize("bandwidth", ["2m", "2MiB/s", "2 MB / s"])
def test_latencies_and_bandwidths_take_units_and_survive_saving(load, latency, bandwidth):
    plan = load(f'[criteria]\np99 = "{latency}"\n[limit]\nbandwidth = "{bandwidth}"')

    assert (plan.criteria.p99, plan.limit.bandwidth) == (1500, 2 << 20)
    assert plan.model_validate_json(plan.model_dump_json()) == plan


@pytest.mark.parametrize("text", ["", "k", "-4k", "4x", "1,5k", "1e3", "0.3k", "True", "4k4"])
def test_doubtful_size_is_refused(text):
    with pytest.raises(ValueError, match="is not a"):
        units.parse_size(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[fleet]\n\nvsm = 4", ":3: fleet.vsm: unknown key; did you mean `vms`?"),
        ("[load]\niodepth = 4", ":2: load.iodepth: unknown key; did you mean `queue_depth`?"),
        ("[load]\niops = 4", ":2: load.iops: unknown key; `iops` belongs under [limit]"),
        ("[limits]\niops = 4", ":1: limits: unknown key; did you mean `limit`?"),
        ("fleet.vms = 0", ":1: fleet.vms: 0 is not allowed; it should be greater than 0"),
        ("fleet = 4", ":1: fleet: this is a table"),
        ("[fleet]\nvms = true", ":2: fleet.vms: True is not a count"),
        ('[fleet]\nstack = "nvme"', "it should be 'blk/split', 'scsi/split', 'blk/lvol', "),
        ("[fleet]\nmemory = 512", ":2: fleet.memory: a guest needs an even number of MiB"),
        ("\n[limit]\ntolerance = 5", ":2: limit.iops: this key is required"),
        ("[load]\nruntime = 5m", 'need quotes; write runtime = "5m"'),
        ("[load]\nramp = 1\nramp = 2\n", ":3: ramp = 2: this is given twice"),
        ('[load]\nblock_size = "1000"', ":2: load.block_size: 1000 B is not a multiple"),
        ('name = "../up"', ":1: name: '../up' is not a valid name"),
        ('[target]\npath = "nowhere.raw"', "nowhere.raw does not exist"),
        ('[target]\nbdev = "Nvme0n1"', ":2: target.bdev: this also needs `rpc_socket`"),
        ('[fleet]\nstack = "blk/split"\nmix = ["scsi/split"]', ":3: fleet.mix: give `stack` or"),
        ("[matrix]\nrepeat = 3", ":2: matrix.repeat: unknown key; did you mean `repeats`?"),
        ("[matrix]\nvms = [1]\n[fleet]\nvms = 2", ":2: matrix.vms: fleet.vms settles this too"),
        ("[matrix]\nmax_vms = 36", ":2: matrix.max_vms: this caps `vms_per_core`"),
        ("[criteria]\np99 = 5", ':2: criteria.p99: 5 is not a latency; write it like "500us"'),
        ("[criteria]\ntolerance = 5", ":2: criteria.tolerance: unknown key; `tolerance` belongs"),
        ("[capacity]\nmax_vms = 8", ":1: capacity: a search needs something to meet"),
        ('[load]\nprecondition = "stedy"', ":2: load.precondition: 'stedy' is not allowed; write"),
        ('[load]\njob_file = "no.fio"', ":2: load.job_file: "),
        ('[load]\njob_file = "a"\nqueue_depth = 8', ":3: load.queue_depth: the job file settles"),
        (
            '[limit]\nwhere = "target"\niops = 1\n[matrix]\nstack = "qsd/blk"',
            ":2: limit.where: qsd/blk takes no limit in the target",
        ),
        ('```toml\nname = "a"\n```\n', ":1: ```toml: this is not valid TOML"),
        ('hosts = "node1, node2"', ":1: hosts: 'node1, node2' is several hosts; write a list"),
        ('[fleet]\nhosts = ["node1"]', ":2: fleet.hosts: unknown key; `hosts` belongs above all"),
        ('name = "a"'.encode("utf-16"), ":1: this is not UTF-8 text; save it as UTF-8"),
        ("name = \u201ca\u201d", ":1: name = \u201ca\u201d: this is not valid TOML"),
        ('kind = ["bdev"]', ":1: kind: ['bdev'] is not allowed; write"),
        ("# nothing\n", "the plan is empty"),
        (b'\ndescription = "caf\xe9"', ":2: this is not UTF-8"),
    ],
)
def test_mistake_is_named_with_its_place_and_fix(load, tmp_path, text, expected):
    with pytest.raises(PenstockError) as failure:
        load(text)

    assert str(failure.value).startswith(str(tmp_path / "plan.toml"))
    assert expected in str(failure.value)


def test_buffered_io_is_refused_only_under_a_limit(load):
    assert not load("[load]\ndirect = false").load.direct
    with pytest.raises(PenstockError, match=r":4: load\.direct: .*page cache would hide the limit"):
        load("[limit]\niops = 100\n[load]\ndirect = false")


def test_all_mistakes_are_reported_at_once(load):
    with pytest.raises(PenstockError, match=r"(?s):2: fleet\.vms.*:4: load\.runtime"):
        load('[fleet]\nvms = "many"\n[load]\nruntime = "soon"')


def test_relative_path_starts_from_the_plans_folder(load, tmp_path):
    (tmp_path / "drive.raw").touch()

    assert load('[target]\npath = "drive.raw"').target.path == (tmp_path / "drive.raw",)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("name = " + "[" * 5000 + "]" * 5000, "nested over 32 deep"),
        ("[target]\npath = " + "[" * 300 + "]" * 300, "nested over 32 deep"),
        ("name = " + "{a = " * 5000 + "1" + "}" * 5000, "nested over 32 deep"),
        ("a." * 100_000 + "a = 1", "nested over 32 deep"),
        ("".join(f"key{n} = 1\n" for n in range(5000)), "first of 5,000 mistakes; over 20 are"),
        ("[fleet]\nvms = " + "9" * 5000, "a number has over 4,300 digits"),
        (f'name = "{"x" * 200_000}"', "is not a valid name"),
        ("name = " + "x " * 100_000, "this is not valid TOML"),
        (bytes(4096), "is not UTF-8 text, so it cannot be the plan"),
        ('[target]\npath = "~nobody-at-all/x"', "~nobody-at-all/x does not exist"),
    ],
    ids=lambda value: str(value[:16]),
)
def test_plan_beyond_a_bound_gets_one_short_line(load, text, expected):
    with pytest.raises(PenstockError, match=expected) as failure:
        load(text)

    assert "\n" not in str(failure.value) and len(str(failure.value)) < 800


def test_setting_that_is_nested_too_deeply_is_refused():
    with pytest.raises(PenstockError, match="--set: this is nested over 32 deep"):
        loader.parse_overrides(["fleet.vms=" + "[" * 5000 + "]" * 5000])


@pytest.mark.parametrize("command", [["run", "--check"], ["report"], ["appliance", "check"]])
def test_disk_image_in_place_of_a_file_is_refused_unread(penstock, tmp_path, command):
    with (tmp_path / "vm.raw").open("wb") as image:
        image.truncate(1 << 40)

    (line,) = penstock(*command, "vm.raw", status=1).stderr.splitlines()

    assert re.search(r"vm.raw is over \d+ .iB, the most for the", line)


def test_endless_device_in_place_of_a_plan_is_refused():
    with pytest.raises(PenstockError, match="/dev/zero is over 256 KiB"):
        loader.load(Path("/dev/zero"))
