"""One host's part of a fleet that spans several, whether it stays up or serves a plan."""

from dataclasses import dataclass

from penstock.fleets import lifecycle
from penstock.fleets.setups import Setup, per_host
from penstock.ssh.agent import Session


@dataclass(frozen=True)
class Part:
    """All that a host needs to know to bring its part up."""

    fleet: str
    setup: Setup
    numbers: list[int]
    """Those of its guests."""
    force: bool

    def bring_up(self, session: Session, *, keep: bool) -> lifecycle.Fleet:
        """The session's undo takes it down. Without `keep`, it never outlasts the agent."""
        fleet = lifecycle.up(
            self.fleet,
            self.setup.fleet,
            self.setup.target,
            uri=session.uri,
            force=self.force,
            keep=keep,
            progress=session.progress,
            numbers=self.numbers,
        )
        session.undo.callback(lifecycle.clean_up, fleet.state, session.progress)
        session.undo.callback(session.progress, "Taking the fleet down")
        return fleet


def deal(fleet: str, setup: Setup, hosts: int, *, force: bool, used: int = 0) -> list[Part]:
    """The guests go to the hosts in turn. The first `used` hosts are forced in any case."""
    return [
        Part(fleet, share, numbers, force or place < used)
        for place, (share, numbers) in enumerate(per_host(setup, hosts))
    ]
