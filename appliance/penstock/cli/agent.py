"""`penstock agent`."""

from penstock.ssh import agent as far_end


def agent() -> None:
    """Work for a penstock command on another host, which starts this."""
    far_end.serve()
