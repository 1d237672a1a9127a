"""fio's client against real fio servers behind bridges, which stand in for guests."""

import inspect
import itertools
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from penstock.errors import PenstockError
from penstock.load import (
    cpu_use,
    fio,
    fio_bridge,
    fio_jobs,
    fio_loads,
    fio_reports,
    fio_servers,
    job_files,
)
from penstock.specs import LoadSpec
from penstock.util import histograms, processes, waiting

from ..framework.waiting import wait_until
from .made_up_runs import sample


def load(runtime=2, pattern="randread", **more):
    (options,) = fio_loads.of_pattern(LoadSpec(ramp=0, runtime=runtime), pattern, 1, 4096).jobs
    return options | {"ioengine": "psync", "direct": 0, "size": "1m", "rate_iops": 100} | more


def measure(servers, job, **more):
    return fio.measure(servers, [fio_loads.FioLoad("test", (job,))] * len(servers), **more)


def loads_of(tmp_path, jobs):
    (tmp_path / "my.fio").write_text(jobs)
    spec = job_files.with_times(LoadSpec(job_file=tmp_path / "my.fio", ramp=0))
    return job_files.loads(spec, limited=False)


def send(server, number):
    """To the server and, in the same instant, to all that it has forked for jobs."""
    with suppress(ProcessLookupError):
        os.killpg(server.guest.pid, number)


def play_qemu(listener, port):
    """Joins one client at a time to a guest's port. The guest is never told that one has left."""
    with suppress(OSError):
        while True:
            with listener.accept()[0] as client, suppress(ConnectionError):
                while data := (source := select.select([client, port], [], [])[0][0]).recv(1000):
                    (port if source is client else client).sendall(data)


def start_channel(stack, channel, server_socket, pid):
    listener = stack.enter_context(socket.create_server(str(channel), family=socket.AF_UNIX))
    ours, port = map(stack.enter_context, socket.socketpair())
    source = inspect.getsource(fio_bridge)
    (pid_file := channel.with_suffix(".pid")).write_text(f"{pid}\n")
    command = [sys.executable, "-IS", "-c", source, server_socket, pid_file]
    bridge = subprocess.Popen(command, stdin=port)
    qemu = threading.Thread(target=play_qemu, args=(listener, ours), daemon=True)
    qemu.start()
    stack.callback(qemu.join)
    stack.callback(listener.shutdown, socket.SHUT_RDWR)
    stack.callback(bridge.wait)
    stack.callback(bridge.kill)


@pytest.fixture
def servers(tmp_path):
    """Three of them."""
    with ExitStack() as stack:
        started = []
        for name in ("vm-0", "vm-1", "vm-10"):
            own, channel = tmp_path / f"{name}.sock", tmp_path / f"{name}.port"
            command = ["fio", f"--server=sock:{own}"]
            process = stack.enter_context(processes.background(command, tmp_path / "log"))
            start_channel(stack, channel, own, process.pid)
            guest = SimpleNamespace(name=name, pid=process.pid, failure=PenstockError)
            (disk := tmp_path / name).write_bytes(bytes(1 << 20))
            started.append(fio_servers.Server(guest, channel, SimpleNamespace(path=str(disk))))
            stack.callback(send, started[-1], signal.SIGKILL)
        wait_until(lambda: len(list(tmp_path.glob("*.sock"))) == 3)
        yield started


def test_what_a_broken_connection_left_in_the_channel_does_not_reach_the_next(servers):
    for server, cut_at in zip(servers, (5, 11, -2), strict=True):
        with socket.socket(socket.AF_UNIX) as earlier:
            earlier.connect(str(server.socket))
            line = fio_bridge.encode(b"earlier", b"no command of fio's" * 9)
            earlier.sendall(line + line[:cut_at])

    assert all(report["read"]["total_ios"] for report in fio.run(servers, load(1), timeout_s=120))


def test_listener_is_stopped_during_a_job_and_accepts_the_next(servers):
    stat, states = Path(f"/proc/{servers[0].guest.pid}/stat"), set()

    for _ in range(2):
        (outcome,) = measure(
            servers[:1], load(2), watch=lambda: states.add(stat.read_text().split()[2])
        )
        assert outcome.read.ios

    assert "T" in states


def test_guest_in_which_nothing_listens_drops_out(tmp_path, monkeypatch):
    monkeypatch.setattr(fio_servers, "_FIRST_ANSWER_TIMEOUT_S", 1)
    guest, disk = SimpleNamespace(name="vm-0"), SimpleNamespace(path="/dev/vdb")

    with socket.create_server(str(tmp_path / "port"), family=socket.AF_UNIX):
        (outcome,) = measure([fio_servers.Server(guest, tmp_path / "port", disk)], load(1))

    assert "hung up" in outcome.dropped


def test_each_guest_has_a_histogram_and_a_series_of_all_its_threads(servers):
    # fio logs no line for its last second. At a set rate, a burst there would make up for a stall.
    paced = load(8, "randrw", numjobs=2, rate_iops=0, thinktime="10ms")

    outcomes = measure(servers, paced, timeout_s=120)

    assert [outcome.dropped for outcome in outcomes] == [None] * 3
    for flow in (flow for outcome in outcomes for flow in (outcome.read, outcome.write)):
        assert sum(flow.histogram.values()) == flow.ios
        assert histograms.percentile_us(flow.histogram, 99) == pytest.approx(flow.p99_us)
        assert [time_s for time_s, _ in flow.iops_over_time][:3] == [1, 2, 3]
        assert sum(iops for _, iops in flow.iops_over_time) == pytest.approx(flow.ios, rel=0.4)


def test_guests_that_die_or_never_answer_drop_out_and_the_other_keeps_its_figures(servers):
    send(servers[0], signal.SIGKILL)

    kept = measure(servers, load(8), watch=lambda: send(servers[2], signal.SIGKILL))

    assert [bool(outcome.read) for outcome in kept] == [False, True, False]
    assert ["hung up" in (outcome.dropped or "") for outcome in kept] == [True, False, True]
    with pytest.raises(PenstockError, match="did not complete its fio job"):
        fio.run(servers, load(1))


def test_frozen_guest_is_given_up_and_one_that_answers_late_is_not(servers, monkeypatch):
    for server in servers[:2]:
        send(server, signal.SIGSTOP)
    thaw_at = time.monotonic() + 7  # fio's own patience is 5 s.

    def thaw():
        if time.monotonic() > thaw_at:
            send(servers[1], signal.SIGCONT)

    # Time runs out once the frozen guest's relay is the only one left.
    others = set(threading.enumerate())
    late = (21 * (len(set(threading.enumerate()) - others) <= 1) for _ in range(120))
    clock = itertools.chain([0], late)
    fake_time = SimpleNamespace(monotonic=lambda: next(clock), sleep=time.sleep)
    monkeypatch.setattr(waiting, "time", fake_time)

    outcomes = measure(servers, load(1), timeout_s=20, watch=thaw)

    assert [each.dropped for each in outcomes] == ["it had not finished after 20 s", None, None]


def test_guest_whose_disk_fails_drops_out(servers):
    servers[1].disk.path = "/dev/full"

    outcomes = measure(servers, load(1, "write"), timeout_s=120)

    assert [bool(each.write) for each in outcomes] == [True, False, True]
    assert "No space left" in outcomes[1].dropped


def test_job_that_fio_refuses_is_an_error_and_not_a_drop_out(servers):
    with pytest.raises(PenstockError, match="iodeph"):
        measure(servers, load(1, iodeph=4), timeout_s=120)


@pytest.mark.slow
def test_each_guest_has_its_own_load_and_a_late_one_is_on_the_same_time_axis(servers):
    reader, writer = (
        fio_loads.FioLoad(rw, (load(4, rw, ramp_time=1),), ramp_s=1) for rw in ("read", "write")
    )

    early, late = fio.measure(servers[:2], [reader, writer.starting_at(2)], timeout_s=120)

    assert (early.write, late.read) == (None, None)
    assert [iops > 0 for _, iops in early.read.iops_over_time][:4] == [True] * 4
    assert [iops > 0 for _, iops in late.write.iops_over_time][:3] == [False, False, True]
    assert late.write.iops == pytest.approx(late.write.ios / 2, rel=0.25)


@pytest.mark.slow
def test_jobs_side_by_side_are_added_up_over_the_time_of_the_whole_load(servers, tmp_path):
    (both,) = loads_of(
        tmp_path, "[global]\nrate_iops=200\nnumber_ios=200\n[first]\n[second]\nstartdelay=1\n"
    )

    (outcome,) = fio.measure(servers[:1], [both], timeout_s=120)

    assert outcome.read.ios == sum(outcome.read.histogram.values()) == 400
    assert 0 < outcome.read.iops < 210


@pytest.mark.slow
@pytest.mark.parametrize("backlog", ["", "verify_backlog=32"])
def test_job_that_verifies_runs_to_its_end_and_its_rates_add_up(servers, tmp_path, backlog):
    job = f"[check]\nrw=randwrite\nsize=512k\nloops=2\nverify=md5\nrate_iops=500\n{backlog}"

    (outcome,) = fio.measure(servers[:1], loads_of(tmp_path, job), timeout_s=120)

    assert (outcome.write.ios, outcome.read.ios, outcome.corruption) == (256, 256, None)
    assert outcome.read.iops == outcome.write.iops < 550
    assert outcome.read.time_share + outcome.write.time_share == pytest.approx(1)


@pytest.mark.parametrize("more", ["verify_async=2", "continue_on_error=all\nverify_fatal=0"])
def test_disk_that_loses_writes_fails_verification(servers, tmp_path, more):
    servers[1].disk.path = "/dev/zero"
    (check,) = loads_of(tmp_path, f"[check]\nrw=write\nsize=64k\nverify=crc32c\n{more}")

    good, bad = fio.measure(servers[:2], [check] * 2, timeout_s=120)

    assert (good.corruption, good.dropped) == (None, None)
    assert bad.corruption and bad.dropped


def test_later_job_finds_the_one_byte_that_changed(servers, tmp_path):
    write, read = loads_of(
        tmp_path, "[global]\nverify=sha1\nstonewall\n[a]\nrw=write\ndo_verify=0\n[b]\nrw=read\n"
    )
    assert [each.dropped for each in fio.measure(servers[:2], [write] * 2)] == [None] * 2
    data = bytearray((tmp_path / "vm-1").read_bytes())
    data[41_000] ^= 1
    (tmp_path / "vm-1").write_bytes(data)

    good, bad = fio.measure(servers[:2], [read] * 2, timeout_s=120)

    assert good.read.ios == 256
    assert "sha1: verify failed" in bad.corruption and "offset 40960" in bad.corruption


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "gets_there"),
    [
        ("rw=write", False),
        ("rw=randrw", False),
        ("rw=randrw\nverify_backlog=1k", False),
        ("rw=randrw\nverify_backlog=2", True),
        ("rw=randrw\nsize=32k\ntime_based", False),
        ("rw=randrw\nsize=32k\nloops=1000", True),
        ("rw=randrw\nsize=16k", True),
    ],
)
def test_job_passes_only_if_it_would_have_found_lost_writes(servers, tmp_path, lines, gets_there):
    servers[1].disk.path = "/dev/zero"
    job = f"[check]\nverify=crc32c\nsize=1m\nthinktime=20ms\nruntime=2\n{lines}"

    good, bad = fio.measure(servers[:2], loads_of(tmp_path, job) * 2, timeout_s=120)

    assert bool(bad.corruption) == (good.dropped is None) == gets_there
    assert gets_there or "before it had verified a block" in good.dropped


@pytest.mark.slow
def test_job_with_exitall_ends_those_beside_it(servers, tmp_path):
    both = loads_of(tmp_path, "[long]\nruntime=1h\nrate_iops=50\n[short]\nnumber_ios=9\nexitall")

    assert fio.measure(servers[:1], both, timeout_s=60)[0].dropped is None


@pytest.mark.slow
def test_options_that_fio_finds_at_odds_are_named(servers):
    (outcome,) = measure(servers[:1], load(1, rate="1m"), timeout_s=120)

    assert "rate and rate_iops are mutually exclusive" in outcome.dropped


def test_long_series_of_a_job_without_a_runtime_gets_wider_steps():
    flows = [sample("", 10).read for _ in range(2)]
    flows[0].iops_over_time = [(second + 1, 10 * (second % 2)) for second in range(600)]
    flows[1].iops_over_time = [(1, 4), (2, 2)]

    fio_reports.thin_out([fio.Outcome(flow) for flow in flows], step_s=1)

    assert flows[0].iops_over_time == [(second, 5) for second in range(2, 601, 2)]
    assert flows[1].iops_over_time == [(2, 3)]


@pytest.mark.parametrize(("ios", "third"), [(400, 0), (500, 100)], ids=["stall", "late line"])
def test_gap_in_a_log_is_a_stall_only_if_requests_are_missing(ios, third):
    log = "".join(f"{ms}, 100, 0, 0, 0\n{ms}, 7, 1, 0, 0\n" for ms in (1000, 2000, 4000, 5000))

    series = fio_jobs.iops_over_time([log + "junk"], "read", ios=ios, runtime_s=5, step_s=1)

    assert series == [(1, 100), (2, 100), (3, third), (4, 100), (5, 100)]


def test_what_the_log_rounds_away_is_added_back_but_not_to_a_second_without_requests():
    log = "".join(f"{ms}, {iops}, 0, 0, 0\n" for ms, iops in ((1000, 9), (2000, 0), (3000, 10)))

    series = fio_jobs.iops_over_time([log], "read", ios=20, runtime_s=3, step_s=1)

    assert series == [(1, 9.5), (2, 0), (3, 10.5)]


def test_series_keeps_a_rate_that_is_just_outside_3_percent_of_10_iops():
    log = "".join(f"{second}000, 9, 0, 0, 0\n" for second in range(1, 101))
    flow = sample("", 10).read
    flow.iops_over_time = fio_jobs.iops_over_time([log], "read", ios=966, runtime_s=100, step_s=1)

    fio_reports.thin_out([fio.Outcome(flow)], step_s=1)

    assert {iops for _, iops in flow.iops_over_time} == {9.66}


def test_report_is_found_after_a_warning_without_a_line_end():
    output = (
        '{"note": 1}\n<vm> fio: warning{\n "fio version": "3", "client_stats": [{"jobname": "a"}]}'
    )

    assert list(fio.parse_output(output)[0]) == ["a"]


def cpu_use_of(monkeypatch, cpu_s_at, begins_s=0, **times):
    """With a reading at each time of `cpu_s_at`."""
    now_s, *later, last_s = cpu_s_at
    monkeypatch.setattr(cpu_use, "time", SimpleNamespace(monotonic=lambda: now_s))
    sampler = cpu_use.Sampler(lambda: cpu_s_at[now_s], has_begun=lambda: now_s >= begins_s, **times)
    for each in later:
        now_s = each
        sampler.sample()
    now_s = last_s
    return sampler.use()


def test_cpu_use_is_the_targets_share_of_the_time_after_the_ramp(monkeypatch):
    use = cpu_use_of(monkeypatch, {0: 0, 1: 1, 2: 2, 4: 3, 9: 3}, ramp_s=2, runtime_s=3)

    assert use.target_cores == 0.5
    assert 0 <= use.host_cores <= os.cpu_count()


@pytest.mark.parametrize(
    ("cpu_s_at", "begins_s", "runtime_s", "cores"),
    [
        ({0: 0, 1: 0, 2: 0, 3: 0.4, 4: 1.2, 5: 2, 6: 2.4}, 2.5, 3, 0.8),
        ({0: 0, 0.6: 0, 1.2: 0, 1.8: 0.3, 2.4: 0.9, 2.7: 0.9}, 1.4, 1, 0.6),
        ({0: 0, 2: 0, 4: 1}, 2.5, 1, 0.5),
        ({0: 0, 0.001: 0.001, 4: 1}, 0, 1, 0.25),
        ({0: 0, 1: 0, 4: 1}, 0, 1, 0.25),
    ],
    ids=["late load", "short load", "load between readings", "stalled reader", "unseen late load"],
)
def test_cpu_use_without_a_ramp_is_of_the_load(monkeypatch, cpu_s_at, begins_s, runtime_s, cores):
    use = cpu_use_of(monkeypatch, cpu_s_at, begins_s, runtime_s=runtime_s)

    assert use.target_cores == pytest.approx(cores)
