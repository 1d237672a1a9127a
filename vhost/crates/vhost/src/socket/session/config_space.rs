//! Serves virtio-blk's configuration space, and keeps the front end's copy of it up to date.
//!
//! QEMU reads it once, and again only when we ask. It ignores that request while its device is
//! stopped, as in a paused guest, and it does not read again when it reconnects. So the request is
//! repeated at each start of the device, until the present size has been read.

use super::Session;
use crate::socket::protocol::{BACKEND_CONFIG_CHANGE_MSG, ConfigHeader, MAX_CONFIG_BYTES};
use crate::socket::wire::Packet;
use crate::{Disks, queue};
use rustix::net::{SendFlags, send};
use std::time::{Duration, Instant};
use zerocopy::IntoBytes;

/// How long the front end must have been silent before it is asked. Some releases of QEMU would act
/// on our request while they wait for a reply of ours, and then confuse the two replies.
const QUIET_TIME: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct ConfigSpace {
    /// The disk's size when the front end last read it, if it has on this connection.
    read_size_bytes: Option<u64>,
    /// The size that it has been asked to read since its device last started.
    announced_size_bytes: Option<u64>,
    pub announce_at: Option<Instant>,
}

impl ConfigSpace {
    /// That of a front end which has read the present size.
    pub fn read(disks: &Disks) -> Self {
        let Disks::Blk(disk) = disks else { return Self::default() };
        Self { read_size_bytes: Some(disk.bdev().size_bytes()), ..Self::default() }
    }

    pub fn note_message(&mut self) {
        self.announce_at = None;
    }
}

impl Session {
    pub(super) fn read_config(&mut self, range: ConfigHeader) -> Vec<u8> {
        // An empty reply is the protocol's refusal.
        let Disks::Blk(disk) = &self.disks else { return Vec::new() };
        // The size is the first field. It is noted first, so that a change from here on is announced.
        if range.start_bytes() == 0 {
            self.config.read_size_bytes = Some(disk.bdev().size_bytes());
        }
        let mut space = queue::blk_config(disk);
        space.resize(MAX_CONFIG_BYTES, 0);
        let part = &space[range.start_bytes()..][..range.size_bytes as usize];
        [ConfigHeader { flags: 0, ..range }.as_bytes(), part].concat()
    }

    /// The disk's size, if it is a blk disk and the front end may know another one.
    pub(super) fn unread_size_bytes(&self) -> Option<u64> {
        let Disks::Blk(disk) = &self.disks else { return None };
        Some(disk.bdev().size_bytes()).filter(|&size| Some(size) != self.config.read_size_bytes)
    }

    /// Asks the front end to read the configuration space again, if that is due.
    pub(super) fn reconcile_config(&mut self) {
        let unread = self.unread_size_bytes().filter(|_| self.has_started_rings());
        let config = &mut self.config;
        let (Some(_), Some(channel)) = (unread, &self.backend_channel) else {
            (config.announced_size_bytes, config.announce_at) = (None, None);
            return;
        };
        if config.announced_size_bytes == unread {
            config.announce_at = None;
        } else if *config.announce_at.get_or_insert(Instant::now() + QUIET_TIME) <= Instant::now() {
            (config.announced_size_bytes, config.announce_at) = (unread, None);
            // If the channel is full, it already holds such a request.
            let request = Packet::message(BACKEND_CONFIG_CHANGE_MSG, &[], Vec::new());
            let _ = send(channel, &request.bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}
