"""One writer on a file that two hosts reach, against Linux's NFS server.

One guest plays both hosts by mounting the export twice. Its kernel keeps the locks of the two
mounts apart, so only the server can see a conflict.
"""

import pytest

from ..framework.waiting import wait_until
from .machine import DEADLINE_S, HERE, AgentError

pytestmark = pytest.mark.slow

LOG = "/run/penstockd.log"
# There is no rpc.mountd, so the answers that it would give are put in the server's caches.
NFS_SERVER = r"""
modprobe -a nfsd nfsv4
mkdir -p /run/export /run/one /run/two
mount -t tmpfs export /run/export
truncate -s 8M /run/export/disk
mount -t nfsd nfsd /proc/fs/nfsd
echo 10 >/proc/fs/nfsd/nfsv4gracetime
mkdir -p /var/lib/nfs/v4recovery
echo -3 >/proc/fs/nfsd/versions
echo 'tcp 2049' >/proc/fs/nfsd/portlist
echo 2 >/proc/fs/nfsd/threads
cd /proc/net/rpc
never=2147483647
echo nfsd 127.0.0.1 $never guest >auth.unix.ip/channel
echo guest /run/export $never 8192 0 0 0 >nfsd.export/channel
printf '%s\n' "guest 1 \\x00000000 $never /run/export" >nfsd.fh/channel
for name in one two; do
    mount -i -t nfs4 -o vers=4.2,addr=127.0.0.1,clientaddr=127.0.0.1,nosharecache \
        127.0.0.1:/ /run/$name
done
"""


def answers(machine):
    try:
        return machine.rpc("spdk_get_version")
    except AgentError:
        return False


@pytest.fixture
def daemon(linux):
    flags = "--no-huge --seccomp on --state-dir $(mktemp -d)"
    start = f"echo $$ >/run/pid; exec penstockd {flags} >{LOG} 2>&1"
    job = linux.call("start", "sh", start)
    wait_until(lambda: linux.call("is_done", job) or answers(linux), "penstockd", DEADLINE_S)
    yield linux
    linux.sh("kill $(cat /run/pid)")
    assert linux.call("finish", job)[0] == 0, linux.call("read", LOG)


@pytest.fixture(scope="module")
def nfs_file(linux):
    linux.sh(f"set -e{NFS_SERVER}")
    return "/run/one/disk", "/run/two/disk"


def test_shared_file_has_one_writer_across_hosts(daemon, nfs_file):
    here, there = nfs_file
    daemon.rpc("bdev_aio_create", name="here", filename=here, shared=True)
    calls = daemon.rpc("framework_get_config", name="bdev")
    (saved,) = (call["params"] for call in calls if call["method"] == "bdev_aio_create")
    # What one host has saved of the disk must be recognised on the other.
    identity = {"identity": saved["identity"]} if "identity" in saved else {}
    daemon.rpc("bdev_aio_create", name="there", filename=there, shared=True, **identity)
    for name in ("here", "there"):
        daemon.rpc("vhost_create_blk_controller", ctrlr=name, dev_name=name)
    daemon.sh(f"python {HERE}/two_writers.py /run/penstock/here /run/penstock/there {LOG}")
    assert identity["identity"].keys() & {"birth_time", "handle"}
