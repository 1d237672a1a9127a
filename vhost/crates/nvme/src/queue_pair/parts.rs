//! The requests that cannot be sent as one command.
//!
//! Those that are sent in parts take turns, one command at a time, and a flush goes first. A long
//! zeroing or unmap is *bulk* work, which gets only a few commands and a share of the indexes, so
//! that other tenants wait behind it neither here nor in the drive.

use super::{CommandSlot, QueuePair};
use crate::identify::NAMESPACE_SHIFT;
use crate::part::Part;
use crate::transport::TransportQueue;
use bdev::{Io, IoList, Op};
use std::collections::VecDeque;

/// A request without data is bulk work if it is longer than this.
const BULK_BYTES: u64 = 1 << 20;
/// At 128 KiB each, these keep a flash drive busy, and take it about a third of a millisecond.
const MAX_BULK_COMMANDS: u16 = 8;

pub(super) fn is_bulk(io: &Io) -> bool {
    io.len_bytes() > BULK_BYTES && matches!(io.op(), Op::Unmap | Op::WriteZeroes | Op::UnmapZeroes)
}

pub(super) struct Bulk {
    /// How many more bulk requests may have an index.
    requests_left: u16,
    /// The requests that may not have one yet.
    pub waiting: IoList,
    commands_in_flight: u16,
    max_commands: u16,
    /// The requests that have left `unsent` until a bulk command completes.
    pub parked: VecDeque<u16>,
}

impl Bulk {
    pub fn new(request_count: u16, part_count: u16) -> Self {
        let requests_left = request_count.div_ceil(4);
        Self {
            requests_left,
            waiting: IoList::default(),
            commands_in_flight: 0,
            max_commands: part_count.div_ceil(2).min(MAX_BULK_COMMANDS),
            parked: VecDeque::with_capacity(requests_left.into()),
        }
    }

    /// Returns the request whose turn it now is.
    pub fn end_command(&mut self) -> Option<u16> {
        self.commands_in_flight -= 1;
        self.parked.pop_front()
    }

    /// Returns the request that may now have an index.
    pub fn end_request(&mut self) -> Option<Io> {
        self.requests_left += 1;
        self.waiting.pop()
    }

    /// The drive has forgotten every command.
    pub fn forget_commands(&mut self) {
        self.commands_in_flight = 0;
        self.parked.clear();
    }
}

impl<Q: TransportQueue> QueuePair<Q> {
    /// Takes a request that `send_whole_requests` has returned, so an index is free.
    #[inline(never)]
    pub(super) fn submit_unusual(&mut self, io: Io) {
        let namespace = &self.namespaces[(io.offset_bytes() >> NAMESPACE_SHIFT) as usize];
        match io.op() {
            // An unmap is allowed to leave the data as it is.
            Op::Unmap if !namespace.deallocates => return self.completed.push(io),
            Op::Flush if !self.shared.identity.needs_flush => return self.completed.push(io),
            _ if !is_bulk(&io) => {}
            _ if self.bulk.requests_left == 0 => return self.bulk.waiting.push(io),
            _ => self.bulk.requests_left -= 1,
        }
        let request = self.free_requests.pop().expect("an index is free");
        self.progress[usize::from(request)].is_unsent = true;
        match io.op() {
            Op::Flush => self.unsent.push_front(request),
            _ => self.unsent.push_back(request),
        }
        self.requests[usize::from(request)] = Some(io);
    }

    /// Sends parts until there are no more, or command identifiers or bounce buffers run out.
    #[inline(never)]
    pub(super) fn send_parts(&mut self) {
        let Some(queue) = &mut self.queue else { return };
        let counters = &self.shared.counters[self.index];
        queue.begin_batch();
        while let (Some(&request), Some(&id)) = (self.unsent.front(), self.free_part_ids.last()) {
            let io = self.requests[usize::from(request)].as_ref().expect("the index is in use");
            if is_bulk(io) && self.bulk.commands_in_flight == self.bulk.max_commands {
                self.bulk.parked.extend(self.unsent.pop_front());
                continue;
            }
            let progress = &mut self.progress[usize::from(request)];
            let part = Part {
                namespace: &self.namespaces[(io.offset_bytes() >> NAMESPACE_SHIFT) as usize],
                io,
                done: progress.sent_bytes,
                max_bytes: self.limits.max_bytes_from(io.offset_bytes() + progress.sent_bytes),
            };
            let Some(len_bytes) = part.send(queue, id, &self.shared.zeroes) else { break };
            self.free_part_ids.pop();
            self.slots[usize::from(id)] = CommandSlot::new(request, self.period);
            counters
                .split_requests
                .add((progress.sent_bytes == 0 && len_bytes < io.len_bytes()).into());
            progress.sent_bytes += len_bytes;
            progress.commands_in_flight += 1;
            self.bulk.commands_in_flight += u16::from(is_bulk(io));
            self.commands_since_doorbell += 1;
            self.unsent.pop_front();
            progress.is_unsent = progress.sent_bytes < io.len_bytes();
            if progress.is_unsent {
                self.unsent.push_back(request);
            }
        }
        counters.bounced_commands.add(queue.take_bounces());
    }
}
