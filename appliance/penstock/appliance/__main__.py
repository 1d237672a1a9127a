"""The program of penstock-appliance.service: sets the machine up, then keeps the screen current."""

import os
import socket
import time

from penstock.appliance import status
from penstock.appliance.boot import Setup
from penstock.target import Target

_REFRESH_S = 5


def main() -> None:
    watched = Target(timeout_s=30)

    def progress(step: str) -> None:
        print(step or "Set-up has ended", flush=True)
        status.report(setup.problems, step)
        status.show(status.gather(watched))

    setup = Setup(progress)
    setup.prepare()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.sendto(b"READY=1", os.environ.pop("NOTIFY_SOCKET"))
    progress("Waiting for the target")
    setup.finish()
    for problem in setup.problems:
        print(problem)
    progress("")
    while True:
        time.sleep(_REFRESH_S)
        status.show(status.gather(watched))


main()
