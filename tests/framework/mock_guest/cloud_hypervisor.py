"""A virtio-blk guest under cloud-hypervisor, which speaks vhost-user differently from QEMU."""

import struct

from . import protocol
from .blk import Blk
from .memory import PAGE, USER_BASE, Region
from .protocol import Connection, Message, state, u64

PROTOCOL_FEATURES = protocol.P_MQ | protocol.P_REPLY_ACK | protocol.P_CONFIG | protocol.P_MEM_SLOTS
PROTOCOL_FEATURES |= protocol.P_LOG | protocol.P_INFLIGHT
# Where releases before 51 look for the configuration space.
OLD_CONFIG_OFFSET = 0x100
CONFIG_BYTES, CONFIG_WRITABLE = 60, 1


class CloudHypervisor(Blk):
    def connect(self, *, keep_inflight=False):
        link = self.link = Connection(self.path)
        link.tell(Message.SET_OWNER)
        self.features = link.ask_number(Message.GET_FEATURES) & ~self._without
        link.tell(Message.SET_PROTOCOL_FEATURES, u64(PROTOCOL_FEATURES))
        link.acknowledged = True
        link.tell(Message.SET_FEATURES, u64(self.features))
        self.send_memory_table()
        self.share_inflight(keep=keep_inflight)

    def config_space(self, offset):
        """The reply must repeat the offset and the size."""
        request = struct.pack("=III", offset, CONFIG_BYTES, CONFIG_WRITABLE) + bytes(CONFIG_BYTES)
        reply = self.link.ask(Message.GET_CONFIG, request)
        assert (reply[:8], len(reply)) == (request[:8], len(request))
        return reply[12:]

    def resume_ring(self, index, base, *, enable=True):
        """Whatever has happened, its base is the available index."""
        ring, tell = self.rings[index], self.link.tell
        places = (USER_BASE + address for address in (ring.table, ring.used, ring.avail))
        tell(Message.SET_VRING_NUM, state(index, ring.size))
        tell(Message.SET_VRING_ADDR, struct.pack("=II4Q", index, 0, *places, 0))
        tell(Message.SET_VRING_BASE, state(index, ring.next_avail))
        tell(Message.SET_VRING_CALL, u64(index), [ring.call_fd])
        tell(Message.SET_VRING_KICK, u64(index), [ring.kick_fd])
        self.enable_ring(index, enable)
        self.await_queues()

    def _replace_log(self):
        size = (max(region.end for region in self.memory.regions) - 1) // (8 * PAGE) + 1
        log, description = Region(0, size), u64(size) + u64(0)
        assert self.link.ask(Message.SET_LOG_BASE, description, [log.fd]) == description
        return log

    def start_logging(self):
        self.log = self._replace_log()
        self.link.tell(Message.SET_FEATURES, u64(self.features | protocol.F_LOG_ALL))

    def take_dirty_pages(self):
        """It gives the target a new log, and then reads the old one."""
        new = self._replace_log()
        pages = super().take_dirty_pages()
        self.log.close()
        self.log = new
        return pages
