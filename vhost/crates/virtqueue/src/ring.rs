//! The available and used rings: fetching in batches, publishing once, and the rules for kicks
//! and calls.

use crate::batch::{Batch, DESCRIPTOR_BYTES, MAX_BATCH};
use crate::dirty::DirtyLog;
use crate::memory::Window;
use crate::plain::Translator;
use crate::{Chain, Error, GuestMemory, Inflight, Plain, UserAddr};
use dma::{Mapping, Segment, prefetch, prefetch_for_write};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU16, AtomicU32, fence};

pub const MAX_SIZE: u16 = 32768;

const AVAIL_F_NO_INTERRUPT: u16 = 1;
const USED_F_NO_NOTIFY: u16 = 1;
// Both rings start with these two 16-bit fields, and end with the other side's event index.
const FLAGS: usize = 0;
const INDEX: usize = 2;
const ENTRIES: usize = 4;
const AVAIL_ENTRY_BYTES: usize = 2;
const USED_ENTRY_BYTES: usize = 8;

/// Where the front end put a ring.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Layout {
    pub descriptors: UserAddr,
    pub avail: UserAddr,
    pub used: UserAddr,
}

/// The available or the used ring, aligned for its widest field.
#[derive(Clone, Copy)]
struct Area(Segment);

impl Area {
    #[inline]
    fn u16_at(&self, offset: usize) -> &AtomicU16 {
        debug_assert!(offset + 2 <= self.0.len() && offset.is_multiple_of(2));
        // SAFETY: callers pass the offset of a field, with any ring index masked. `Ring::new`
        // checked the area's length and alignment, and the ring keeps it mapped.
        unsafe { AtomicU16::from_ptr(self.0.as_ptr().add(offset).cast()) }
    }

    #[inline]
    fn u32_at(&self, offset: usize) -> &AtomicU32 {
        debug_assert!(offset + 4 <= self.0.len() && offset.is_multiple_of(4));
        // SAFETY: as in `u16_at`; only the used ring, aligned to 4, has such fields.
        unsafe { AtomicU32::from_ptr(self.0.as_ptr().add(offset).cast()) }
    }

    #[inline]
    fn event(&self) -> &AtomicU16 {
        self.u16_at(self.0.len() - 2)
    }
}

/// Takes fetched chains.
pub trait Server {
    /// A short cut. If it returns false, with nothing changed, the chain goes to `serve`.
    #[inline]
    fn serve_plain(&mut self, _chain: &Plain) -> bool {
        false
    }

    fn serve(&mut self, chain: Chain<'_>, used: &mut Used) -> Result<(), Error>;
}

impl<F: FnMut(Chain<'_>, &mut Used) -> Result<(), Error>> Server for F {
    fn serve(&mut self, chain: Chain<'_>, used: &mut Used) -> Result<(), Error> {
        self(chain, used)
    }
}

/// The used ring, on its own so that it can be added to while fetched chains are borrowed.
pub struct Used {
    /// Heads and lengths. They are written at once, since a polling guest takes the line back.
    finished: Vec<(u16, u32)>,
    area: Area,
    mask: u16,
    /// The count of entries, whose low bits are the ring's index.
    next: u64,
    inflight: Option<Inflight>,
    log: Option<Box<DirtyLog>>,
}

impl Used {
    /// Returns a chain to the guest, which sees it after [`Ring::publish`]. Nothing may be written
    /// to its buffers afterwards.
    #[inline]
    pub fn push(&mut self, head: u16, written_bytes: u32) {
        self.finished.push((head, written_bytes));
    }

    /// Puts what has finished in the order that the log needs, and keeps back what is not due.
    #[cold]
    #[inline(never)]
    fn log_finished(&mut self) {
        let Some(log) = &mut self.log else { return };
        self.finished.drain(..).for_each(|(head, written_bytes)| log.finished(head, written_bytes));
        self.finished.extend(std::iter::from_fn(|| log.next_due()));
    }

    #[inline]
    fn entry(&self, count: u64) -> usize {
        ENTRIES + usize::from(count as u16 & self.mask) * USED_ENTRY_BYTES
    }

    #[inline]
    fn write_finished(&mut self) {
        let (area, mask, first) = (self.area, self.mask, self.next);
        for (&(head, written_bytes), count) in self.finished.iter().zip(first..) {
            let entry = ENTRIES + usize::from(count as u16 & mask) * USED_ENTRY_BYTES;
            area.u32_at(entry).store(u32::from(head).to_le(), Relaxed);
            area.u32_at(entry + 4).store(written_bytes.to_le(), Relaxed);
        }
        if let Some(inflight) = &self.inflight {
            (self.finished.iter().zip(first + 1..))
                .for_each(|(it, count)| inflight.used(it.0, count));
        }
        self.next += self.finished.len() as u64;
        self.finished.clear();
    }

    /// Call it after any store to the ring.
    #[inline]
    fn log_changes(&self) {
        if let Some(log) = &self.log {
            log.mark(self.area.0);
        }
    }
}

pub struct Ring {
    avail: Area,
    next_avail: u16,
    /// Heads that a predecessor left unfinished. They stand for the next entries of the ring.
    unfinished: Vec<u16>,
    event_idx: bool,
    pub used: Used,
    descriptors: Segment,
    batch: Batch,
    plains: Box<[Plain; MAX_BATCH]>,
    /// Whether the last batch had indirect chains.
    was_indirect: bool,
    largest: Window,
    memory: Arc<GuestMemory>,
}

impl Ring {
    /// Takes up a ring whose next request is at index `base`.
    ///
    /// # Safety
    /// The ring must outlive every use of the segments of its chains.
    pub unsafe fn new(
        memory: Arc<GuestMemory>,
        layout: Layout,
        size: u16,
        base: u16,
        event_idx: bool,
    ) -> Result<Self, Error> {
        if !size.is_power_of_two() {
            return Err(Error::Size(size.into()));
        }
        let locate = |part, address: UserAddr, len, align: usize| {
            let found = memory.by_user_address(address, len);
            found
                .filter(|segment| segment.as_ptr().addr().is_multiple_of(align))
                .ok_or(Error::Placement { part, address: address.0 })
        };
        let entries = usize::from(size);
        let ring_bytes = |entry_bytes| ENTRIES + entries * entry_bytes + 2;
        let descriptors =
            locate("descriptor table", layout.descriptors, entries * DESCRIPTOR_BYTES, 1)?;
        let avail = Area(locate("available ring", layout.avail, ring_bytes(AVAIL_ENTRY_BYTES), 2)?);
        let area = Area(locate("used ring", layout.used, ring_bytes(USED_ENTRY_BYTES), 4)?);
        let next = u16::from_le(area.u16_at(INDEX).load(Relaxed)).into();
        let finished = Vec::with_capacity(entries.min(1024) + MAX_BATCH);
        let used = Used { finished, area, mask: size - 1, next, inflight: None, log: None };
        let (batch, unfinished) = (Batch::new(), Vec::new());
        Ok(Self {
            avail,
            next_avail: base,
            unfinished,
            event_idx,
            used,
            descriptors,
            batch,
            plains: Box::default(),
            was_indirect: false,
            largest: memory.largest(),
            memory,
        })
    }

    /// Keeps a record from which a successor can go on, and goes on from a predecessor's. Call it
    /// before the first fetch.
    pub fn track(&mut self, inflight: Inflight) -> Result<(), Error> {
        if !inflight.fits(self.size()) {
            return Err(Error::Record("in-flight region"));
        }
        let avail_index = self.next_avail.wrapping_add(self.pending());
        let from = inflight.open(self.size(), self.next_avail, self.used.next as u16, avail_index);
        (self.next_avail, self.unfinished) = (from.base, from.unfinished);
        self.used.next = from.published;
        self.used.inflight = Some(inflight);
        Ok(())
    }

    /// Notes each page that is written in a dirty log. Call it before the first fetch.
    pub fn log_to(&mut self, bits: Arc<Mapping>) -> Result<(), Error> {
        let log = DirtyLog::new(bits, self.memory.clone(), self.size());
        self.used.log = Some(Box::new(log.ok_or(Error::Record("dirty log"))?));
        Ok(())
    }

    /// How many of a predecessor's requests are still to be fetched. They come first, and until
    /// they are fetched the base does not say which requests are done.
    pub fn unfinished(&self) -> usize {
        self.unfinished.len()
    }

    pub fn size(&self) -> u16 {
        self.used.mask + 1
    }

    /// The index of the first request that has not been fetched.
    pub fn base(&self) -> u16 {
        self.next_avail
    }

    /// How many requests the guest says are waiting. `fetch` checks the figure.
    #[inline]
    pub fn pending(&self) -> u16 {
        // Pairs with the guest's barrier between filling an entry and raising the index.
        u16::from_le(self.avail.u16_at(INDEX).load(Acquire)).wrapping_sub(self.next_avail)
    }

    /// [`fetch_for`](Self::fetch_for), with no short cut.
    pub fn fetch(
        &mut self,
        max: usize,
        mut serve: impl FnMut(Chain<'_>, &mut Used) -> Result<(), Error>,
    ) -> Result<usize, Error> {
        self.fetch_for(max, &mut serve)
    }

    /// Passes up to `max` waiting chains to `server`, and returns how many. After an error the
    /// base is at the bad chain, and those before it have been served.
    ///
    /// The guest has just written all of it on another core, so each step starts the loads of
    /// the whole batch before the next step waits for any.
    #[inline]
    pub fn fetch_for(&mut self, max: usize, server: &mut impl Server) -> Result<usize, Error> {
        let pending = self.pending();
        if pending > self.size() {
            let (from, to) = (self.next_avail, self.next_avail.wrapping_add(pending));
            return Err(Error::AvailIndex { from, to });
        }
        let count = usize::from(pending).min(max).min(MAX_BATCH);
        if count == 0 {
            return Ok(0);
        }
        let mut heads = [0; MAX_BATCH];
        let heads = &mut heads[..count];
        let (avail, mask, descriptors) = (self.avail, self.used.mask, self.descriptors);
        for (head, index) in heads.iter_mut().zip(usize::from(self.next_avail)..) {
            let place = avail.u16_at(ENTRIES + (index & usize::from(mask)) * AVAIL_ENTRY_BYTES);
            *head = u16::from_le(place.load(Relaxed));
            prefetch(descriptors.as_ptr().wrapping_add(usize::from(*head) * DESCRIPTOR_BYTES));
        }
        let mut plain = 0;
        if !self.unfinished.is_empty() {
            heads.iter_mut().zip(&self.unfinished).for_each(|(head, old)| *head = *old);
        } else if self.used.log.is_none() {
            plain = self.fetch_plain(heads, server)?;
        }
        if plain == count {
            Ok(count)
        } else {
            Ok(plain + self.fetch_any(&heads[plain..], server)?)
        }
    }

    /// Serves the plain chains at the start of `heads`.
    #[inline]
    fn fetch_plain(&mut self, heads: &[u16], server: &mut impl Server) -> Result<usize, Error> {
        let (table, translator) =
            (self.descriptors, Translator { largest: self.largest, memory: &self.memory });
        if std::mem::take(&mut self.was_indirect) {
            heads.iter().for_each(|&head| translator.prefetch_table(table, head));
        }
        let mut count = 0;
        for (&head, place) in heads.iter().zip(&mut *self.plains) {
            let Some(plain) = translator.plain(table, head, &mut self.was_indirect) else { break };
            plain.prefetch();
            (*place, count) = (plain, count + 1);
        }
        for ahead in (0..count as u64).step_by(8) {
            let entry = self.used.entry(self.used.next + ahead + 7);
            prefetch_for_write(self.used.area.0.as_ptr().wrapping_add(entry));
        }
        // Recorded before they can have any effect.
        if let Some(inflight) = &self.used.inflight {
            heads[..count].iter().for_each(|&head| inflight.fetched(head));
        }
        for (served, plain) in self.plains[..count].iter_mut().enumerate() {
            if !server.serve_plain(plain)
                && let Err(error) = server.serve(plain.as_chain(), &mut self.used)
            {
                if let Some(inflight) = &self.used.inflight {
                    heads[served..count].iter().for_each(|&head| inflight.forget(head));
                }
                self.next_avail = self.next_avail.wrapping_add(served as u16);
                return Err(error);
            }
        }
        self.next_avail = self.next_avail.wrapping_add(count as u16);
        Ok(count)
    }

    #[inline(never)]
    fn fetch_any(&mut self, heads: &[u16], server: &mut impl Server) -> Result<usize, Error> {
        heads.iter().for_each(|&head| self.batch.prefetch_behind(self.descriptors, head));
        self.batch.clear();
        let mut walked = Ok(());
        for &head in heads {
            walked = self.batch.walk(&self.memory, self.descriptors, head);
            if walked.is_err() || !self.batch.has_room() {
                break;
            }
        }
        let mut served = 0;
        for chain in self.batch.chains() {
            let head = chain.head;
            // Recorded before it can have any effect.
            if let Some(inflight) = &self.used.inflight {
                inflight.fetched(head);
            }
            if let Some(log) = &mut self.used.log {
                log.fetched(&chain);
            }
            if let Err(error) = server.serve(chain, &mut self.used) {
                let is_new = served >= self.unfinished.len();
                self.used.inflight.iter().filter(|_| is_new).for_each(|it| it.forget(head));
                walked = Err(error);
                break;
            }
            served += 1;
        }
        self.next_avail = self.next_avail.wrapping_add(served as u16);
        if !self.unfinished.is_empty() {
            self.unfinished.drain(..served.min(self.unfinished.len()));
        }
        walked.map(|()| served)
    }

    /// Shows the guest what was pushed since the last time. Returns `None` if that is nothing,
    /// and else whether the guest wants a call.
    #[inline]
    pub fn publish(&mut self) -> Option<bool> {
        if self.used.log.is_some() {
            self.used.log_finished();
        }
        if self.used.finished.is_empty() {
            return None;
        }
        let old = self.used.next as u16;
        self.used.write_finished();
        let new = self.used.next as u16;
        // Pairs with the guest's barrier between reading the index and reading the entries.
        self.used.area.u16_at(INDEX).store(new.to_le(), Release);
        if let Some(inflight) = &self.used.inflight {
            inflight.published(self.used.next);
        }
        self.used.log_changes();
        // Pairs with the guest's barrier between asking for a call and reading the index again.
        fence(SeqCst);
        Some(if self.event_idx {
            let event = u16::from_le(self.avail.event().load(Relaxed));
            event.wrapping_sub(old) < new.wrapping_sub(old)
        } else {
            u16::from_le(self.avail.u16_at(FLAGS).load(Relaxed)) & AVAIL_F_NO_INTERRUPT == 0
        })
    }

    /// Asks for a kick with the next request. Returns false if one is waiting already.
    pub fn enable_kicks(&mut self) -> bool {
        self.used.area.u16_at(FLAGS).store(0, Relaxed);
        if self.event_idx {
            self.used.area.event().store(self.next_avail.to_le(), Relaxed);
        }
        self.used.log_changes();
        // Pairs with the guest's barrier between raising the index and deciding whether to kick.
        fence(SeqCst);
        self.pending() == 0
    }

    /// Tells the guest that the ring is polled.
    pub fn disable_kicks(&mut self) {
        if self.event_idx {
            // An index that the guest has just passed, so it kicks once in 65,536 requests.
            self.used.area.event().store(self.next_avail.wrapping_sub(1).to_le(), Relaxed);
        } else {
            self.used.area.u16_at(FLAGS).store(USED_F_NO_NOTIFY.to_le(), Relaxed);
        }
        self.used.log_changes();
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        if let Some(inflight) = self.used.inflight.as_ref().filter(|_| self.unfinished.is_empty()) {
            inflight.close_if_settled(self.next_avail, self.used.next as u16);
        }
    }
}
