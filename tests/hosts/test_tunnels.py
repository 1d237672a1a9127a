"""The tunnel that a migration's sockets lead through."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from penstock.errors import PenstockError
from penstock.ssh import tunnels
from penstock.util.units import MIB

KEY = tunnels.new_key()
DEADLINE_S = 60


class Ends(ExitStack):
    """A server behind a far end on loopback, and the path of a near end's socket."""

    def __init__(self, folder, uid):
        super().__init__()
        self.server = self.enter_context(socket.socket(socket.AF_UNIX))
        self.server.settimeout(DEADLINE_S)
        self.server.bind(str(folder / "far"))
        self.server.listen()
        channels = {"other": folder / "missing", "memory": folder / "far"}
        self.address = self.enter_context(tunnels.far_end(("127.0.0.1", 0), KEY, channels, uid))
        self.near = {"memory": folder / "near"}

    def connect(self):
        self.enter_context(tunnels.near_end(self.address, KEY, self.near))
        client = self.enter_context(socket.socket(socket.AF_UNIX))
        client.settimeout(DEADLINE_S)
        client.connect(str(self.near["memory"]))
        return client

    def accept(self):
        served = self.enter_context(self.server.accept()[0])
        served.settimeout(DEADLINE_S)
        return served


@pytest.fixture
def ends(tmp_path):
    with Ends(tmp_path, os.geteuid()) as made:
        yield made


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(MIB), b""))


def test_data_passes_both_ways_beside_clients_that_say_nothing(ends):
    for _ in range(100):
        ends.enter_context(socket.create_connection(ends.address))
    client, data = ends.connect(), os.urandom(8 * MIB)
    served = ends.accept()

    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(read_all, served)
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        assert received.result() == data
    served.sendall(b"done")
    served.close()

    assert read_all(client) == b"done"


def test_client_with_another_key_never_reaches_the_server(ends):
    with pytest.raises(PenstockError, match="cannot connect to port"):
        ends.enter_context(tunnels.near_end(ends.address, tunnels.new_key(), ends.near))

    ends.connect().sendall(b"ours")
    assert ends.accept().recv(4) == b"ours"


def test_far_end_without_the_key_is_sent_no_data(tmp_path):
    def answer(listener):
        with listener.accept()[0] as connection:
            connection.sendall(bytes(64))
            return read_all(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(answer, listener)
        near = tunnels.near_end(listener.getsockname(), KEY, {"memory": tmp_path / "near"})
        with pytest.raises(PenstockError, match="another program listens there"), near:
            pass

    assert not (tmp_path / "near").exists()


def test_socket_of_another_user_than_qemus_is_sent_no_data(tmp_path):
    with Ends(tmp_path, os.geteuid() + 1) as ends:
        ends.connect().sendall(b"memory")

        assert read_all(ends.accept()) == b""
