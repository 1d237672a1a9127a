//! A packed virtqueue (virtio 1.2, section 2.8).
//!
//! The position at which a ring resumes comes from the first of these that is valid: the in-flight
//! record, the ring's own flags (if the device event structure confirms them), and the front end.
//! The front end comes last because, after a crash, it repeats a position that may be many laps
//! old.

mod shadow;
mod slots;
#[cfg(test)]
pub(crate) mod tests;

use crate::chain::MAX_BATCH;
use crate::descriptor::{DESCRIPTOR_BYTES, NEXT};
use crate::memory::GuestSegment;
use crate::walker::Walker;
use crate::{ChainHandler, Error, Format, GuestMemory, Inflight, MAX_SIZE, RingConfig, Used};
use dma::SegmentRef;
use shadow::ShadowTable;
use slots::{Position, Slots};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

const EVENT_ENABLE: u16 = 0;
const EVENT_DISABLE: u16 = 1;
const EVENT_DESC: u16 = 2;
/// A marker in the device event structure's position field, which is unused except with
/// `EVENT_DESC`. It says that every returned slot is marked as used, so the flags give the
/// position.
const ALL_MARKED: Position = Position(u16::MAX);

/// An event suppression structure (2.8.10).
#[derive(Clone, Copy)]
struct Event(GuestSegment);

impl Event {
    #[inline]
    fn word(&self) -> &AtomicU32 {
        // SAFETY: `Packed::new` checked its length and alignment, and the ring keeps it mapped.
        unsafe { AtomicU32::from_ptr(self.0.as_ptr().cast()) }
    }

    #[inline]
    fn get(self) -> (u16, Position) {
        let word = u32::from_le(self.word().load(Relaxed));
        ((word >> 16) as u16 & 3, Position(word as u16))
    }

    fn set(self, flags: u16, at: Position) {
        #[cfg(test)]
        if tests::has_crashed() {
            return;
        }
        self.word().store((u32::from(flags) << 16 | u32::from(at.0)).to_le(), Relaxed);
    }

    /// The position that the ring's flags give, if this event structure shows that Penstock was the
    /// last device to serve the ring.
    fn trusted_position(self, ring: Slots) -> Option<Position> {
        let event = self.get();
        ring.read_position().filter(|&at| event.1 == ALL_MARKED || event == (EVENT_DESC, at))
    }
}

pub(crate) struct Packed {
    ring: Slots,
    driver: Event,
    device: Event,
    next_avail: Position,
    next_used: Position,
    shadow: ShadowTable,
    /// Heads in the shadow table that have not been passed to the handler yet, oldest first.
    waiting: Vec<u16>,
    /// How many of the waiting heads were recovered from the previous process.
    recovered: usize,
    /// How many slots the last batch took. That many are prefetched for the next.
    batch_slots: u16,
    event_idx: bool,
    /// Whether the flags gave the position at the start. If so, they always will.
    is_all_marked: bool,
    /// Whether `keep_recoverable` was called.
    stays_recoverable: bool,
}

impl Packed {
    pub fn new(
        memory: &GuestMemory,
        config: RingConfig,
        inflight: Option<Inflight>,
    ) -> Result<Self, Error> {
        let RingConfig { layout, size, event_idx, .. } = config;
        let base = Position(config.base);
        if size > MAX_SIZE {
            return Err(Error::Size(size.into()));
        }
        if base.index() >= size {
            return Err(Error::Base { index: base.index(), size });
        }
        let ring_bytes = usize::from(size) * DESCRIPTOR_BYTES;
        let area = memory.locate("descriptor ring", layout.descriptors, ring_bytes, 16)?;
        let driver = Event(memory.locate("driver's event structure", layout.avail, 4, 4)?);
        let device = Event(memory.locate("device's event structure", layout.used, 4, 4)?);
        let record =
            inflight.unwrap_or_else(|| Inflight::private(Inflight::bytes(Format::Packed, size)));
        if !record.fits(Format::Packed, size) {
            return Err(Error::Record("in-flight region"));
        }

        let (ring, mut shadow) = (Slots { area, size }, ShadowTable::new(record, size));
        let mut waiting = match shadow.recover(ring) {
            Some(heads) => {
                ring.undo_partial_batch(shadow.next_used());
                heads
            }
            None => {
                let own = device.trusted_position(ring).inspect(|&at| ring.undo_partial_batch(at));
                shadow.begin(own.unwrap_or(base));
                Vec::new()
            }
        };
        waiting.reserve(MAX_BATCH);
        let next_used = shadow.next_used();
        let packed = Self {
            ring,
            driver,
            device,
            next_avail: next_used.plus(size - shadow.free_count, size),
            next_used,
            shadow,
            recovered: waiting.len(),
            waiting,
            batch_slots: 0,
            event_idx,
            is_all_marked: ring.read_position() == Some(next_used),
            stays_recoverable: false,
        };
        packed.set_kicks(EVENT_ENABLE);
        Ok(packed)
    }

    /// Keeps the ring recoverable without the in-flight region, provided that chains complete in
    /// order. A migration needs this, since the region stays behind.
    pub fn keep_recoverable(&mut self) {
        self.stays_recoverable = true;
    }

    pub fn unfinished(&self) -> usize {
        self.recovered
    }

    /// The number of slots whose chains the handler has received and not yet returned.
    fn slots_in_flight(&self) -> u16 {
        let waiting: u16 = self.waiting.iter().map(|&head| self.shadow.slots_of(head)).sum();
        self.ring.size - self.shadow.free_count - waiting
    }

    pub fn base(&self) -> u16 {
        self.next_used.plus(self.slots_in_flight(), self.ring.size).0
    }

    pub fn table(&self) -> SegmentRef<'_> {
        self.shadow.table()
    }

    /// Makes chains available again. `heads` must be all the chains in flight. Used descriptors may
    /// have overwritten the originals, but the device still owns the same number of slots.
    pub fn put_back(&mut self, heads: &[u16]) {
        self.waiting.splice(..0, heads.iter().copied());
        self.shadow.offer_again(self.ring, self.next_used, &self.waiting);
    }

    /// The parts of the ring that the device writes, for the dirty log.
    pub fn written(&self) -> [GuestSegment; 2] {
        [self.ring.area, self.device.0]
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
            && (self.shadow.free_count == 0
                || !self.ring.load(self.next_avail).is_available(self.next_avail))
    }

    pub fn pending(&self) -> u16 {
        let (mut count, mut at, mut is_head) = (self.waiting.len() as u16, self.next_avail, true);
        for _ in 0..self.shadow.free_count {
            let word = self.ring.load(at);
            if is_head && !word.is_available(at) {
                break;
            }
            count += u16::from(is_head);
            (is_head, at) = (word.flags() & NEXT == 0, self.ring.next(at));
        }
        count
    }

    /// Copies available chains to the shadow table until `count` are waiting.
    #[inline]
    fn copy_chains(&mut self, count: usize) -> Result<(), Error> {
        let (ring, free_count) = (self.ring, self.shadow.free_count);
        ring.prefetch(self.next_avail, self.batch_slots);
        self.shadow.copy_available(ring, &mut self.next_avail, &mut self.waiting, count)?;
        self.batch_slots = free_count - self.shadow.free_count;
        Ok(())
    }

    #[inline(never)]
    pub fn fetch(
        &mut self,
        max: usize,
        walker: &mut Walker,
        used: &mut Used,
        handler: &mut impl ChainHandler,
    ) -> Result<usize, Error> {
        let max = max.min(MAX_BATCH);
        let copied = self.copy_chains(max);
        let (table, heads) = (self.shadow.table(), &self.waiting[..max.min(self.waiting.len())]);
        let simple = if used.log.is_none() { walker.read_simple::<true>(table, heads) } else { 0 };
        let mut handled = simple;
        let result = match walker.handle_simple(simple, used, handler) {
            Err((before, error)) => {
                handled = before;
                Err(error)
            }
            Ok(()) if simple == heads.len() => Ok(()),
            Ok(()) => {
                walker.handle_general::<true>(table, &heads[simple..], used, |chain, used| {
                    handler.handle(chain, used).map(|()| handled += 1)
                })
            }
        };
        self.waiting.drain(..handled);
        self.recovered = self.recovered.saturating_sub(handled);
        // An error in copying a chain is reported only after all earlier chains are handled.
        result.and(if self.waiting.is_empty() { copied } else { Ok(()) }).map(|()| handled)
    }

    /// Writes used descriptors. Returns whether the guest wants an interrupt.
    #[inline(never)]
    pub fn publish(&mut self, finished: &[(u16, u32)]) -> bool {
        let (size, old, free_count) = (self.ring.size, self.next_used, self.shadow.free_count);
        // A batch overwrites the heads of its later chains before it takes effect, and only the
        // in-flight record can undo that. Returning one chain at a time avoids it.
        for batch in finished.chunks(if self.stays_recoverable { 1 } else { usize::MAX }) {
            self.shadow.mark_used(self.ring, &mut self.next_used, batch);
        }
        // Pairs with the guest's barrier between enabling interrupts and reading the ring again.
        fence(SeqCst);
        match self.driver.get() {
            (EVENT_DISABLE, _) => false,
            (EVENT_DESC, event) if self.event_idx && event.index() < size => {
                let (event, old) = (event.count(size), old.count(size));
                let ahead =
                    if event < old { event + 2 * u32::from(size) - old } else { event - old };
                ahead < u32::from(self.shadow.free_count - free_count)
            }
            _ => true,
        }
    }

    fn set_kicks(&self, flags: u16) {
        self.device.set(flags, if self.is_all_marked { ALL_MARKED } else { Position(0) });
    }

    pub fn enable_kicks(&mut self) {
        // `EVENT_DESC` asks for just one kick, but its position overwrites `ALL_MARKED`.
        if self.event_idx && !self.stays_recoverable && self.waiting.is_empty() {
            self.device.set(EVENT_DESC, self.next_avail);
        } else {
            self.set_kicks(EVENT_ENABLE);
        }
    }

    pub fn disable_kicks(&mut self) {
        self.set_kicks(EVENT_DISABLE);
    }
}

impl Drop for Packed {
    /// Closes the record only if the ring alone gives the right position, since the front end may
    /// never ask for the base.
    fn drop(&mut self) {
        let is_idle = self.recovered == 0 && self.slots_in_flight() == 0;
        if is_idle && self.device.trusted_position(self.ring) == Some(self.next_used) {
            self.shadow.close();
        }
    }
}
