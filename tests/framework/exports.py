"""A subsystem on a daemon under test, and mock hosts that use it."""

import pytest

from .mock_host import Host, Queue, StatusError
from .remotes import NQN, address
from .rig import noise

HOST, OTHER_HOST = "nqn.2025-01.org.example:host", "nqn.2025-01.org.example:other-host"


class Export:
    """It allows two hosts, and listens on a free port of the loopback address."""

    def __init__(self, rig, *bdevs, **transport):
        self.rig = rig
        rig.call("nvmf_create_transport", trtype="tcp", **transport)
        self.call("nvmf_create_subsystem")
        for host in (HOST, OTHER_HOST):
            self.call("nvmf_subsystem_add_host", host=host)
        for bdev in bdevs:
            self.add(bdev)
        self.port = self.listen()

    def call(self, method, **params):
        return self.rig.call(method, nqn=NQN, **params)

    def add(self, bdev, **options):
        return self.call("nvmf_subsystem_add_ns", namespace={"bdev_name": bdev, **options})

    def listen(self, port=0):
        self.call("nvmf_subsystem_add_listener", listen_address=address(port))
        return int(self.call("nvmf_subsystem_get_listeners")[-1]["address"]["trsvcid"])

    def host(self, name=HOST, nqn=NQN, port=None, **options):
        return self.rig.enter_context(Host(port or self.port, nqn, name, **options))

    def dial(self, **options):
        queue = Queue(self.port, **options)
        self.rig.callback(queue.close)
        return queue

    def queue_count(self):
        return len(self.call("nvmf_subsystem_get_qpairs"))


def works(queue, size=4096, nsid=1):
    """Whether new data can be written and read back."""
    data = noise(size)
    queue.write(0, data, nsid)
    return queue.read(0, size, nsid) == data


def fails_with(status):
    return pytest.raises(StatusError, match=f"^{status:#x}$")
