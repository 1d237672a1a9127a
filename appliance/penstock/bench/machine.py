"""The hardware under the benchmark: which two cores to use, and what to say about them."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path

from penstock.errors import PenstockError
from penstock.host import facts

_CPUS = Path("/sys/devices/system/cpu")


@dataclass(frozen=True)
class Machine:
    """Where a benchmark runs."""

    processor: str
    kernel: str
    target_core: int
    generator_core: int


def probe() -> Machine:
    """Give the target the last usable core, and the generator the nearest that is not its twin.

    Two hardware threads of one core are taken only if there is nothing else.
    """
    *others, target_core = sorted(os.sched_getaffinity(0))
    if not others:
        raise PenstockError("the benchmark needs two cores: one for the target, one for the load")

    def preference(core: int) -> tuple[bool, bool, int]:
        def shares(attribute: str) -> bool:
            return _attribute(core, attribute) == _attribute(target_core, attribute)

        twins = shares("topology/thread_siblings_list")
        return not twins, shares("cache/index3/shared_cpu_list"), core

    processor = facts.cpu_model() or platform.machine()
    return Machine(processor, platform.release(), target_core, max(others, key=preference))


def _attribute(core: int, name: str) -> str | None:
    try:
        return (_CPUS / f"cpu{core}" / name).read_text()
    except OSError:
        return None
