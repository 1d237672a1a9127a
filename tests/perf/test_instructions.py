"""The instructions for each request stay within 5% of the recorded baseline."""

import json

import pytest

from penstock.bench.cases import instructions
from penstock.bench.cases.instructions import Counts

from .instruction_baseline import BASELINE, complaints, profile


@pytest.mark.optimised
def test_no_request_takes_more_instructions_than_its_baseline_allows():
    now = instructions.measure()
    found = complaints(now, BASELINE)
    assert not found, "\n".join(
        [*found, "If that is meant, run `make instruction-baseline` and commit the result."]
    )
    # A count that missed the work would pass for ever.
    assert len(now.counts) == 8
    assert min(now.counts.values()) > 20


@pytest.mark.parametrize(
    ("compiler", "count", "fails"),
    [("1.0", 104.9, False), ("1.0", 105.1, True), ("2.0", 114, False), ("2.0", 116, True)],
)
def test_growth_is_held_to_the_limit_for_its_compiler(tmp_path, compiler, count, fails):
    baseline = tmp_path / "baseline.json"
    baseline.write_text(json.dumps({profile(): vars(Counts("1.0", {"a": 100}))}))
    assert bool(complaints(Counts(compiler, {"a": count}), baseline)) == fails


def test_profile_without_a_baseline_fails(monkeypatch):
    monkeypatch.setenv("CARGO_PROFILE_RELEASE_OPT_LEVEL", "z")
    [complaint] = complaints(Counts("1.0", {}), BASELINE)
    assert "opt_level=z" in complaint


@pytest.mark.parametrize("batch", [[5000], [3000, 2000]])
@pytest.mark.parametrize("idle_polls", [0, 500])
def test_idle_polls_and_the_queue_s_start_and_stop_are_left_out(batch, idle_polls):
    polls = [700, *([*batch, *[90] * idle_polls] * 12), 40_000]
    assert instructions.per_batch(polls, 12) == 5000
