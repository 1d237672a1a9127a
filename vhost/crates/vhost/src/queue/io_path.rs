//! Moves requests from a ring to the bdevs, and their completions back. It takes no lock, allocates
//! nothing and copies no data.
//!
//! A request is fetched only when there is a free slot for it, so under load requests wait in the
//! ring and none fails.

use super::StartError;
use super::deferred::DeferredRequests;
use super::held::HeldChains;
use super::interrupts::InterruptCoalescer;
use super::protocol::{Protocol, Request};
use super::running::Setup;
use super::status::QueueStatus;
use crate::Disk;
use bdev::{Channel, Command, Io, IoList, IoPool, Status, Verdict};
use reactor::{CallFd, TaskId, Ticks, Waker, Watch};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use virtqueue::{Chain, ChainHandler, Error, Ring, SimpleChain, Used};

/// The most requests that one queue has in flight.
const MAX_DEPTH: u16 = 256;

const _: () = assert!(virtqueue::MAX_CHAIN <= bdev::MAX_SEGMENTS);

/// What the queue remembers about a request in flight.
#[derive(Default)]
pub(super) struct Slot<Pending> {
    /// The head of the request's chain, by which it is returned to the guest.
    pub head: u16,
    pub pending: Pending,
}

/// Everything in a worker that refers to guest memory or to a device. The ring keeps guest memory
/// mapped, and the worker drops all this only when no request is in flight.
pub(super) struct IoPath<P: Protocol> {
    pub protocol: P,
    /// One for each disk.
    pub channels: Vec<Channel>,
    pub pool: IoPool,
    /// Indexed by [`Io::index`].
    slots: Box<[Slot<P::Pending>]>,
    /// For each deferred request, an `Io` that is never submitted and only reserves the slot.
    placeholders: Box<[Option<Io>]>,
    pub held: HeldChains,
    /// Requests that have just come back from a channel with an error.
    failed: IoList,
    pub ring: Ring,
    pub kick: Option<Watch<OwnedFd>>,
    pub interrupts: InterruptCoalescer,
}

impl<P: Protocol> IoPath<P> {
    /// See [`Poller::prefetch`](reactor::Poller::prefetch).
    #[inline]
    pub fn prefetch(&self, step: usize) -> bool {
        if step == Ring::PREFETCH_STEPS {
            self.prefetch_map_entry();
            return false;
        }
        let has_requests = self.ring.prefetch(step);
        if step == 1 && (has_requests || self.pool.in_flight() > 0) {
            self.ring.prefetch_used();
        }
        has_requests
    }

    /// Decodes the next request early, if its volume will have to wait for memory to look it up.
    #[inline]
    fn prefetch_map_entry(&self) {
        if self.channels.iter().any(Channel::has_large_map)
            && let Some(chain) = self.ring.peek()
            && let Some((disk, command, _)) =
                self.protocol.decode_simple(&chain, &mut P::Pending::default())
        {
            self.channels[disk].prefetch_entry(command);
        }
    }

    /// Fetches up to `max` requests from the ring and submits them. Returns how many.
    #[inline]
    pub fn fetch_and_submit(&mut self, max: usize, now: Ticks) -> Result<usize, Error> {
        let Self { protocol, channels, pool, slots, placeholders, ring, .. } = self;
        let max = max.min(pool.available());
        let mut submitter = Submitter { protocol, channels, pool, slots, placeholders, now };
        let fetched = ring.fetch_for(max, &mut submitter);
        if fetched != Ok(0) {
            channels.iter_mut().for_each(Channel::submit);
        }
        fetched
    }

    /// Returns completed requests to the guest, and interrupts it if that is due. Returns whether
    /// there were any.
    #[inline]
    pub fn complete(&mut self, now: Ticks) -> bool {
        let Self { channels, pool, slots, held, failed, ring, interrupts, .. } = self;
        let in_flight_before = pool.in_flight();
        if in_flight_before > 0 {
            for channel in channels {
                channel.reap(now, |io| {
                    if io.status() != Status::Ok {
                        return note_failed(failed, io);
                    }
                    let Slot { head, pending } = &slots[io.index()];
                    ring.used.push(*head, P::finish(pending, io.op(), Status::Ok));
                    pool.put(io);
                });
                if !failed.is_empty() {
                    finish_failed::<P>(failed, channel, pool, slots, held, &mut ring.used, now);
                }
            }
        }
        let wants_interrupt = ring.publish();
        if wants_interrupt == Some(true) {
            interrupts.request(in_flight_before);
        }
        interrupts.send_if_due(pool.in_flight(), now);
        wants_interrupt.is_some()
    }

    /// Resubmits a write that waits for space, if one is due for another try.
    pub fn retry_held(&mut self, now: Ticks) -> Result<(), Error> {
        let Self { protocol, channels, pool, slots, placeholders, held, ring, .. } = self;
        while let Some(head) = held.writes.next_due(pool, now) {
            let mut submitter = Submitter { protocol, channels, pool, slots, placeholders, now };
            ring.refetch(head, &mut submitter).inspect_err(|_| held.writes.cancel_try())?;
            channels.iter_mut().for_each(Channel::submit);
            // If it was answered at once, note that before another request takes its slot.
            held.writes.note_answers(pool);
        }
        Ok(())
    }

    /// Lets the protocol resolve its deferred requests.
    #[cold]
    pub fn poll_deferred(&mut self, now: Ticks) {
        let Self { protocol, channels, pool, slots, placeholders, held, ring, .. } = self;
        let used = &mut ring.used;
        let mut deferred =
            DeferredRequests { channels, pool, slots, placeholders, held, used, now };
        protocol.poll_deferred(&mut deferred);
        channels.iter_mut().for_each(Channel::submit);
    }

    /// Starts the ring and opens a channel to each disk, on the calling reactor.
    pub fn open<'a>(
        protocol: impl FnOnce(TaskId) -> P,
        disks: impl IntoIterator<Item = &'a Arc<Disk>>,
        setup: Setup,
        status: Arc<QueueStatus>,
        waker: &Waker,
    ) -> Result<Self, StartError> {
        let mut ring = setup.start_ring()?;
        let open = |disk: &Arc<Disk>| {
            Channel::open(disk.bdev(), disk.read_only(), waker).map(Channel::holding_writes)
        };
        let channels = disks.into_iter().map(open).collect::<Result<_, _>>()?;
        let depth = ring.size().min(MAX_DEPTH);
        let pool = IoPool::new(depth)?;
        let kick = setup.kick.map(|fd| waker.watch(fd)).transpose()?;
        ring.disable_kicks();
        Ok(Self {
            protocol: protocol(waker.id()),
            channels,
            pool,
            slots: (0..depth).map(|_| Slot::default()).collect(),
            placeholders: (0..depth).map(|_| None).collect(),
            held: HeldChains::new(ring.size(), setup.wait_times, status, waker),
            failed: IoList::default(),
            ring,
            kick,
            interrupts: InterruptCoalescer::new(setup.call.map(|fd| CallFd::new(fd, waker))),
        })
    }
}

/// Decodes each fetched chain, and adds its request to the batch of its disk's channel.
struct Submitter<'a, P: Protocol> {
    protocol: &'a mut P,
    channels: &'a mut [Channel],
    pool: &'a mut IoPool,
    slots: &'a mut [Slot<P::Pending>],
    placeholders: &'a mut [Option<Io>],
    now: Ticks,
}

impl<P: Protocol> ChainHandler for Submitter<'_, P> {
    #[inline(always)]
    fn handle_simple(&mut self, chain: &SimpleChain<'_>) -> bool {
        let Slot { head, pending } = &mut self.slots[self.pool.next_index()];
        let Some((disk, command, data)) = self.protocol.decode_simple(chain, pending) else {
            return false;
        };
        *head = chain.head;
        // SAFETY: the data is guest memory, which stays mapped while a request is in flight.
        self.channels[disk].push(unsafe { self.pool.alloc_contiguous(command, data) }, self.now);
        true
    }

    #[inline(never)]
    fn handle(&mut self, chain: Chain<'_>, used: &mut Used) -> Result<(), Error> {
        let slot = self.pool.next_index();
        let Slot { head, pending } = &mut self.slots[slot];
        *head = chain.head;
        match self.protocol.decode(chain, pending)? {
            Request::Answered(written_bytes) => used.push(*head, written_bytes),
            Request::Submit { disk, command, data } => {
                // SAFETY: as in `handle_simple`.
                let io = unsafe { self.pool.alloc_with_data(command, data.segments()) };
                self.channels[disk].push(io, self.now);
            }
            Request::Deferred => {
                self.placeholders[slot] = Some(self.pool.alloc(Command::FLUSH));
                self.protocol.note_deferred(slot);
            }
        }
        Ok(())
    }
}

/// This is out of line so that the loop over successful requests keeps its values in registers.
#[cold]
#[inline(never)]
fn note_failed(failed: &mut IoList, io: Io) {
    failed.push(io);
}

/// Answers the requests that `channel` has failed, except for writes that are to wait for space.
#[cold]
#[inline(never)]
fn finish_failed<P: Protocol>(
    failed: &mut IoList,
    channel: &Channel,
    pool: &mut IoPool,
    slots: &[Slot<P::Pending>],
    held: &mut HeldChains,
    used: &mut Used,
    now: Ticks,
) {
    for io in failed {
        let Slot { head, pending } = &slots[io.index()];
        let verdict = if io.found_no_room() {
            let range_bytes = io.offset_bytes()..io.offset_bytes() + io.len_bytes();
            held.refused(*head, io.index(), range_bytes, channel, used, now)
        } else {
            Verdict::Fail
        };
        match verdict {
            Verdict::Hold => {}
            Verdict::Fail => used.push(*head, P::finish(pending, io.op(), io.status())),
            Verdict::Resend => used.push(*head, P::ask_to_resend(pending)),
        }
        pool.put(io);
    }
}
