"""`penstock-perf nvmf` against the target."""

import json

import pytest

from penstock.util import processes

from ..framework.exports import HOST, Export
from ..framework.remotes import LOOPBACK, NQN
from ..framework.rig import run


def generate(export, *flags, host=HOST):
    where = [f"{LOOPBACK}:{export.port}", "--subnqn", NQN, "--hostnqn", host]
    perf = processes.find_own_program("penstock-perf")
    return run(perf, "nvmf", *where, "-t", 0.5, "--format", "json", *flags, check=False)


@pytest.mark.parametrize("c2h_success", [True, False])
def test_requests_that_it_reports_reached_the_bdev(rig, c2h_success):
    export = Export(rig, bdev := rig.bdev(), c2h_success=c2h_success)
    earlier_reads = rig.iostat(bdev)["num_read_ops"]
    done = generate(export, "-w", "randrw", "--force", "--connections", 3, "-q", 8)
    assert done.returncode == 0, done.stderr
    total, served = json.loads(done.stdout)["total"], rig.iostat(bdev)
    assert total["errors"] == 0 < total["ios"]
    late = served["num_read_ops"] - earlier_reads + served["num_write_ops"] - total["ios"]
    assert 0 <= late <= 3 * 8


@pytest.mark.parametrize(
    ("flags", "host", "status", "complaint"),
    [
        (["-w", "randwrite"], HOST, 2, "add --force"),
        (["-w", "verify", "--force"], HOST, 2, "keeps no data"),
        (["--nsid", 7], HOST, 1, "no such namespace"),
        (["-q", 500], HOST, 1, "-q"),
        ([], "nqn.2025-01.org.example:stranger", 1, "allow"),
    ],
)
def test_refusal_names_its_cause_and_nothing_is_written(rig, flags, host, status, complaint):
    done = generate(Export(rig, bdev := rig.bdev()), *flags, host=host)
    assert done.returncode == status and complaint in done.stderr
    assert rig.iostat(bdev)["num_write_ops"] == 0
