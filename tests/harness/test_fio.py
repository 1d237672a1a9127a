"""fio's client against real fio servers on loopback, which stand in for guests."""

import itertools
import os
import signal
import socket
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from penstock import cpu_use, fio, fio_logs, histograms, processes
from penstock.errors import PenstockError
from penstock.specs import LoadSpec


def load(runtime=2, pattern="randread", **more):
    options = fio.load_options(LoadSpec(ramp=0, runtime=runtime), pattern, 1)
    return options | {"ioengine": "psync", "direct": 0, "size": "1m", "rate_iops": 100} | more


def family(pid):
    """A process and its descendants. A fio server forks for each job."""
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    return [pid, *(each for child in children for each in family(child))]


def send(server, number):
    with suppress(FileNotFoundError, ProcessLookupError):
        for pid in family(server.guest.pid):
            os.kill(pid, number)


def listens(port):
    return f"0100007F:{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()


@pytest.fixture
def servers(tmp_path):
    """Three of them."""
    with ExitStack() as stack:
        started = []
        for name in ("vm-0", "vm-1", "vm-10"):
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            command = ["fio", f"--server=127.0.0.1,{port}"]
            process = stack.enter_context(processes.background(command, tmp_path / "log"))
            guest = SimpleNamespace(name=name, pid=process.pid, failure=PenstockError)
            (disk := tmp_path / name).write_bytes(bytes(1 << 20))
            started.append(fio.Server(guest, port, SimpleNamespace(path=str(disk))))
            stack.callback(send, started[-1], signal.SIGKILL)
            deadline = time.monotonic() + 60
            while not listens(port):
                assert time.monotonic() < deadline
                time.sleep(0.05)
        yield started


def test_each_guest_has_a_histogram_and_a_series_of_all_its_threads(servers):
    outcomes = fio.measure(servers, load(3, "randrw", numjobs=2), timeout_s=120)

    assert [outcome.dropped for outcome in outcomes] == [None] * 3
    for flow in (flow for outcome in outcomes for flow in (outcome.read, outcome.write)):
        assert sum(flow.histogram.values()) == flow.ios
        assert histograms.percentile_us(flow.histogram, 99) == pytest.approx(flow.p99_us)
        assert [time_s for time_s, _ in flow.iops_over_time][:3] == [1, 2, 3]
        assert sum(iops for _, iops in flow.iops_over_time) == pytest.approx(flow.ios, rel=0.4)


def test_guests_that_die_or_never_answer_drop_out_and_the_other_keeps_its_figures(servers):
    send(servers[0], signal.SIGKILL)

    kept = fio.measure(servers, load(8), watch=lambda: send(servers[2], signal.SIGKILL))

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
    threads = threading.active_count() + 1
    late = (21 * (threading.active_count() <= threads) for _ in range(120))
    clock = itertools.chain([0], late)
    monkeypatch.setattr(fio, "time", SimpleNamespace(monotonic=lambda: next(clock)))

    outcomes = fio.measure(servers, load(1), timeout_s=20, watch=thaw)

    assert [each.dropped for each in outcomes] == ["it had not finished after 20 s", None, None]


def test_guest_whose_disk_fails_drops_out(servers):
    servers[1].disk.path = "/dev/full"

    outcomes = fio.measure(servers, load(1, "write"), timeout_s=120)

    assert [bool(each.write) for each in outcomes] == [True, False, True]
    assert "No space left" in outcomes[1].dropped


def test_job_that_fio_refuses_is_an_error_and_not_a_drop_out(servers):
    with pytest.raises(PenstockError, match="iodeph"):
        fio.measure(servers, load(1, iodeph=4), timeout_s=120)


@pytest.mark.parametrize(("ios", "third"), [(400, 0), (500, 100)], ids=["stall", "late line"])
def test_gap_in_a_log_is_a_stall_only_if_requests_are_missing(ios, third):
    log = "".join(f"{ms}, 100, 0, 0, 0\n{ms}, 7, 1, 0, 0\n" for ms in (1000, 2000, 4000, 5000))

    series = fio_logs.iops_over_time([log + "junk"], "read", ios=ios, runtime_s=5, step_s=1)

    assert series == [(1, 100), (2, 100), (3, third), (4, 100), (5, 100)]


def test_report_is_found_after_a_warning_without_a_line_end():
    output = (
        '{"note": 1}\n<vm> fio: warning{\n "fio version": "3", "client_stats": [{"jobname": "a"}]}'
    )

    assert list(fio.parse_output(output)[0]) == ["a"]


def test_cpu_use_is_the_targets_share_of_the_time_after_the_ramp(monkeypatch):
    clock = iter([0, 1, 2, 4, 9])
    monkeypatch.setattr(cpu_use, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    sampler = cpu_use.Sampler(iter([0, 1, 2, 3, 3]).__next__, ramp_s=2, runtime_s=3)
    for _ in range(3):
        sampler.sample()

    use = sampler.use()

    assert use.target_cores == 0.5
    assert 0 <= use.host_cores <= os.cpu_count()
