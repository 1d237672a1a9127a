"""Places a fleet's guests on several hosts, for `fleet up` and for plans alike."""

from dataclasses import dataclass

from penstock.fleets import lifecycle
from penstock.fleets.setups import Setup, per_host
from penstock.ssh.agent import Session


@dataclass(frozen=True)
class Placement:
    """The guests of a fleet that one host runs, with all that it needs to start them."""

    fleet: str
    setup: Setup
    numbers: list[int]
    """The numbers in the guests' names."""
    force: bool

    def bring_up(self, session: Session, *, keep: bool) -> lifecycle.Fleet:
        """Start the guests until the session's undo. Without `keep`, they end with the agent."""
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


def place(fleet: str, setup: Setup, hosts: int, *, force: bool, used: int = 0) -> list[Placement]:
    """Assign guests round-robin. The first `used` hosts are forced, as they hold our own data."""
    return [
        Placement(fleet, part, numbers, force or index < used)
        for index, (part, numbers) in enumerate(per_host(setup, hosts))
    ]
