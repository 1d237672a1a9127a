"""Holds counts of instructions to instructions.json. Run as a program, it records new ones."""

import json
import os
from pathlib import Path

from penstock.bench.cases.instructions import Counts, measure

BASELINE = Path(__file__).with_name("instructions.json")
# How much a count may grow. Another compiler moves it by itself, so that case has more room.
GROWTH, GROWTH_WITH_ANOTHER_COMPILER = 0.05, 0.15
_PROFILE = ("LTO", "CODEGEN_UNITS", "OPT_LEVEL", "INCREMENTAL")


def profile() -> str:
    """The name of a baseline: how the environment changes cargo's release profile."""
    settings = {key: os.environ.get(f"CARGO_PROFILE_RELEASE_{key}") for key in _PROFILE}
    changes = [f"{key.lower()}={value}" for key, value in settings.items() if value]
    return " ".join(["release", *changes])


def complaints(now: Counts, baseline_file: Path) -> list[str]:
    """One line for each count that has outgrown the baseline of this build profile."""
    recorded = json.loads(baseline_file.read_text()).get(profile())
    if not recorded:
        return [f'there is no baseline for the profile "{profile()}"']
    before = Counts(**recorded)
    limit = GROWTH if now.compiler == before.compiler else GROWTH_WITH_ANOTHER_COMPILER
    return [
        f"{case} takes {now.counts[case]:g} instructions with rustc {now.compiler}, "
        f"over {limit:.0%} more than {count:g} with {before.compiler}"
        for case, count in before.counts.items()
        if now.counts[case] > count * (1 + limit)
    ]


def record():
    baselines, now = json.loads(BASELINE.read_text()), measure()
    before = baselines.get(profile(), {}).get("counts", {})
    for case, count in now.counts.items():
        print(f"{case:<17} {count:7.1f}  was {before.get(case, 'not recorded')}")
    baselines[profile()] = vars(now)
    BASELINE.write_text(json.dumps(baselines, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    record()
