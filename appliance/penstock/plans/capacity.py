"""The search for the most VMs that meet a plan's criteria.

It assumes that if a fleet misses the criteria, every larger fleet misses them too.
"""

from collections.abc import Callable


def search(fewest: int, most: int, passes: Callable[[int], bool]) -> int:
    """Return the largest count that passes, or 0. No count is tried twice.

    It doubles the count and then bisects, so it boots no fleet far beyond what the host can carry.
    """
    good, trial = 0, fewest
    while passes(trial):
        if trial == most:
            return most
        good, trial = trial, min(2 * trial, most)
    bad = trial
    while good and bad - good > 1:
        trial = (good + bad) // 2
        good, bad = (trial, bad) if passes(trial) else (good, trial)
    return good


def longest_search(fewest: int, most: int) -> list[int]:
    """The counts that are tried when the search takes the most trials, for an estimate."""

    def trials(answer: int) -> list[int]:
        tried = []

        def passes(count: int) -> bool:
            tried.append(count)
            return count <= answer

        search(fewest, most, passes)
        return tried

    return max(map(trials, range(most, fewest - 1, -1)), key=len)
