"""`penstock nvme qualify` on simulated drives. test_nvme.py has its guards."""

import json
import socket

import pytest

from penstock.load.qualify import qualification, steps
from penstock.target import Target

pytestmark = pytest.mark.optimised


def results_of(report):
    return {step["name"]: step["result"] for step in report["steps"]}


def qualify(penstock, profile, status=0):
    address = f"memory:profile={profile},size_mib=64"
    return penstock("nvme", "qualify", address, "--load=1s", "--report=r.json", status=status)


@pytest.mark.parametrize(
    "profile",
    [
        "p4510",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("cached", "trims-to-ones", "refuses-zeroes", "refuses-sgl", "large-unit")
        ),
    ],
)
def test_sound_drive_passes_and_its_report_identifies_nobody(
    penstock, profile, state_dir, tmp_path
):
    assert "has passed" in qualify(penstock, profile).stdout

    text = (tmp_path / "r.json").read_text()
    report = json.loads(text)
    results = results_of(report)
    assert results.pop("daemon crash") == "skipped"
    assert report["passed"] and set(results.values()) == {"passed"}
    assert report["drive"]["firmware_revision"] and report["host"]["kernel"]
    assert report["drive"]["driver_counters"]["resets"] == 1
    assert "FOLDER/rpc.sock" in text and str(state_dir) not in text
    assert "serial" not in text and f'"{socket.gethostname()}"' not in text
    assert list(state_dir.iterdir()) == []


def test_drive_that_drops_writes_fails(penstock, state_dir, tmp_path):
    assert "wrong data" in qualify(penstock, "drops-writes", status=1).stderr

    report = json.loads((tmp_path / "r.json").read_text())
    results = results_of(report)
    assert not report["passed"]
    assert (results["write and read"], results["load"]) == ("failed", "not run")
    assert list(state_dir.iterdir()) == []


@pytest.mark.parametrize(
    ("shape", "words"), [("namespaces=2", "choose one with"), ("size_mib=8", "is too small")]
)
def test_refusal_is_no_verdict_and_leaves_no_report(penstock, tmp_path, shape, words):
    said = penstock("nvme", "qualify", f"memory:{shape}", "--report=r.json", status=1).stderr

    assert words in said and "Please send" not in said
    assert not (tmp_path / "r.json").exists()


def only(monkeypatch, name, step):
    monkeypatch.setattr(
        steps.Trial,
        "steps",
        lambda trial: {"create disks": trial.create_disks, name: lambda: step(trial)},
    )


def test_drive_that_loses_its_cache_in_a_reset_fails(monkeypatch, tmp_path):
    def cut_power_first(target, method, **params):
        if method == "bdev_nvme_reset_controller":
            call(target, "penstock_nvme_inject", fault="power_loss", **params)
        return call(target, method, **params)

    call = Target.call
    monkeypatch.setattr(Target, "call", cut_power_first)
    only(monkeypatch, "controller reset", steps.Trial.reset)
    report = qualification.run("memory:profile=cached,size_mib=64", tmp_path / "r.json")

    assert [step.result for step in report.steps] == ["passed", "passed", "failed"]
    assert "wrong data" in report.steps[-1].detail


def test_drive_that_loses_its_data_with_the_daemon_fails(monkeypatch, tmp_path):
    def crash(trial):
        trial._is_simulated = False
        monkeypatch.setattr(trial, "start_target", restart(trial))
        return trial.crash()

    def restart(trial):
        start = trial.start_target

        def without_hugepages():
            trial._is_simulated = True
            start()

        return without_hugepages

    monkeypatch.setattr(steps, "_RESTORE_TIMEOUT_S", 0)
    only(monkeypatch, "daemon crash", crash)
    report = qualification.run("memory:size_mib=64", tmp_path / "r.json")

    assert not report.passed and report.steps[-1].result == "failed"
    assert "did not come back" in report.steps[-1].detail
