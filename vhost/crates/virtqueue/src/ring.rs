//! A virtqueue of either format. It fetches requests in batches, publishes completions in batches,
//! and suppresses notifications. The format is checked once for each batch.

use crate::chain::MAX_BATCH;
use crate::dirty_log::DirtyLog;
use crate::packed::Packed;
use crate::split::Split;
use crate::walker::Walker;
use crate::{Chain, Error, GuestMemory, Inflight, SimpleChain, UserAddr};
use dma::Mapping;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

pub const MAX_SIZE: u16 = 32768;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Split,
    Packed,
}

/// The addresses of a ring's three parts. For a packed ring, `avail` is the driver event
/// suppression structure and `used` is the device's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Layout {
    pub descriptors: UserAddr,
    pub avail: UserAddr,
    pub used: UserAddr,
}

/// A ring's parameters, as negotiated with the front end.
#[derive(Debug, Clone, Copy)]
pub struct RingConfig {
    pub format: Format,
    pub layout: Layout,
    pub size: u16,
    /// The index of the next request. For a packed ring, the top bit is the wrap counter.
    pub base: u16,
    pub event_idx: bool,
}

/// Receives fetched chains.
///
/// A chain's segments are lent only for the call. A handler that needs them until it completes the
/// request must `detach` them, which is sound for as long as the [`Ring`] exists.
///
/// ```compile_fail,E0521
/// fn keep(ring: &mut virtqueue::Ring) {
///     let mut kept = Vec::new();
///     let _ = ring.fetch(1, |chain, _| Ok(kept.push(chain.writable.segments()[0])));
/// }
/// ```
pub trait ChainHandler {
    /// The fast path. If it returns false, it must have changed nothing, and the chain goes to
    /// `handle`.
    #[inline]
    fn handle_simple(&mut self, _chain: &SimpleChain<'_>) -> bool {
        false
    }

    fn handle(&mut self, chain: Chain<'_>, used: &mut Used) -> Result<(), Error>;
}

impl<F: FnMut(Chain<'_>, &mut Used) -> Result<(), Error>> ChainHandler for F {
    fn handle(&mut self, chain: Chain<'_>, used: &mut Used) -> Result<(), Error> {
        self(chain, used)
    }
}

/// The completions that are not yet published. It is separate from the rest of the ring, so that a
/// handler can add to it during a fetch.
pub struct Used {
    /// Heads and written lengths. They go to the used ring together, since a polling guest pulls
    /// that cache line back to its core after each write.
    finished: Vec<(u16, u32)>,
    pub(crate) log: Option<Box<DirtyLog>>,
}

impl Used {
    /// Returns a chain to the guest, which sees it after [`Ring::publish`]. Nothing may be written
    /// to its buffers afterwards.
    #[inline]
    pub fn push(&mut self, head: u16, written_bytes: u32) {
        self.finished.push((head, written_bytes));
    }

    /// Notes that a chain will stay unanswered for a long time, so that during a migration later
    /// chains do not wait for it. It must later be passed to [`Ring::refetch`] or
    /// [`Ring::put_back`].
    pub fn mark_held(&mut self, head: u16) {
        self.log.iter_mut().for_each(|log| log.mark_held(head));
    }

    /// Logs the pages of finished requests, and holds back any that finished ahead of an older one.
    #[cold]
    #[inline(never)]
    fn log_finished(&mut self) {
        let Some(log) = &mut self.log else { return };
        self.finished.drain(..).for_each(|(head, written_bytes)| log.finished(head, written_bytes));
        self.finished.extend(std::iter::from_fn(|| log.next_due()));
    }
}

enum Inner {
    Split(Split),
    Packed(Box<Packed>),
}

pub struct Ring {
    /// Declared before `walker`, which keeps guest memory mapped, because its `Drop` reads the
    /// ring.
    inner: Inner,
    pub used: Used,
    walker: Walker,
    size: u16,
}

impl Ring {
    pub const PREFETCH_STEPS: usize = 4;

    /// Starts serving a ring. With `inflight`, it resumes from the record there, if a crashed
    /// process left one, and keeps that record from now on.
    pub fn new(
        memory: Arc<GuestMemory>,
        config: RingConfig,
        inflight: Option<Inflight>,
    ) -> Result<Self, Error> {
        let RingConfig { format, layout, size, base, event_idx } = config;
        let inner = match format {
            Format::Split => {
                let mut split = Split::new(&memory, layout, size, base, event_idx)?;
                inflight.into_iter().try_for_each(|inflight| split.track(inflight))?;
                split.repair_available_ring();
                Inner::Split(split)
            }
            Format::Packed => Inner::Packed(Box::new(Packed::new(&memory, config, inflight)?)),
        };
        let finished = Vec::with_capacity(usize::from(size).min(1024) + MAX_BATCH);
        Ok(Self { inner, used: Used { finished, log: None }, walker: Walker::new(memory), size })
    }

    /// Logs each guest page that is written to `bits`, for a live migration. Call it before the
    /// first fetch.
    pub fn log_to(&mut self, bits: Arc<Mapping>) -> Result<(), Error> {
        let log = DirtyLog::new(bits, self.walker.memory.clone(), self.size);
        self.used.log = Some(Box::new(log.ok_or(Error::Record("dirty log"))?));
        if let Inner::Packed(packed) = &mut self.inner {
            packed.keep_recoverable();
        }
        Ok(())
    }

    /// How many recovered requests are still to be fetched. They come first, and until they are all
    /// fetched the base does not show which requests are done.
    pub fn unfinished(&self) -> usize {
        match &self.inner {
            Inner::Split(split) => split.unfinished(),
            Inner::Packed(packed) => packed.unfinished(),
        }
    }

    pub fn size(&self) -> u16 {
        self.size
    }

    /// The index of the first request that has not been fetched, as in [`RingConfig::base`].
    pub fn base(&self) -> u16 {
        match &self.inner {
            Inner::Split(split) => split.base(),
            Inner::Packed(packed) => packed.base(),
        }
    }

    /// How many requests the guest says are waiting. The number is unchecked. A packed ring has to
    /// count them, so do not call this on the I/O path.
    pub fn pending(&self) -> u16 {
        match &self.inner {
            Inner::Split(split) => split.pending(),
            Inner::Packed(packed) => packed.pending(),
        }
    }

    /// Whether no request is waiting.
    #[inline]
    pub fn is_empty(&self) -> bool {
        match &self.inner {
            Inner::Split(split) => split.pending() == 0,
            Inner::Packed(packed) => packed.is_empty(),
        }
    }

    /// Starts loading what the next fetch reads, which the guest has written on another core. Each
    /// step needs what the one before it loaded: step 0 loads the ring, 1 the first descriptors, 2
    /// their indirect tables and 3 the requests' headers. Returns whether to take the next step.
    ///
    /// A packed ring is not prefetched, since finding its chains is most of fetching them.
    #[inline]
    pub fn prefetch(&self, step: usize) -> bool {
        matches!(&self.inner, Inner::Split(split) if split.prefetch(step, &self.walker))
    }

    /// The next chain of a split ring, if it is a simple one. It is only a hint of what the next
    /// fetch will find, since the guest may change it.
    #[inline]
    pub fn peek(&self) -> Option<SimpleChain<'_>> {
        let Inner::Split(split) = &self.inner else { return None };
        self.walker.peek(split.table(), split.next_head()?)
    }

    /// Starts loading what the next [`publish`](Self::publish) needs.
    #[inline]
    pub fn prefetch_used(&self) {
        if let Inner::Split(split) = &self.inner {
            split.prefetch_used();
        }
    }

    /// [`fetch_for`](Self::fetch_for) with a closure as the handler.
    pub fn fetch(
        &mut self,
        max: usize,
        mut handle: impl FnMut(Chain<'_>, &mut Used) -> Result<(), Error>,
    ) -> Result<usize, Error> {
        self.fetch_for(max, &mut handle)
    }

    /// Passes up to `max` available chains to `handler`, and returns how many. After an error, the
    /// base is at the bad chain, and all chains before it have been handled.
    #[inline]
    pub fn fetch_for(
        &mut self,
        max: usize,
        handler: &mut impl ChainHandler,
    ) -> Result<usize, Error> {
        let Self { inner, used, walker, .. } = self;
        match inner {
            Inner::Split(split) => split.fetch(max, walker, used, handler),
            Inner::Packed(packed) if packed.is_empty() => Ok(0),
            Inner::Packed(packed) => packed.fetch(max, walker, used, handler),
        }
    }

    /// Reads a held chain again, and passes it to `handler`.
    pub fn refetch(&mut self, head: u16, handler: &mut impl ChainHandler) -> Result<(), Error> {
        let Self { inner, used, walker, .. } = self;
        let handle = |chain: Chain<'_>, used: &mut Used| handler.handle(chain, used);
        match inner {
            Inner::Split(split) => {
                walker.handle_general::<false>(split.table(), &[head], used, handle)
            }
            Inner::Packed(packed) => {
                walker.handle_general::<true>(packed.table(), &[head], used, handle)
            }
        }
    }

    /// Makes held chains available again, in this order and ahead of all others, and moves the base
    /// back to them. They are then in guest memory, and so migrate with the guest. Every other
    /// fetched chain must have been published.
    pub fn put_back(&mut self, heads: &[u16]) {
        if heads.is_empty() {
            return;
        }
        match &mut self.inner {
            Inner::Split(split) => split.put_back(heads),
            Inner::Packed(packed) => packed.put_back(heads),
        }
        self.log_changes();
    }

    /// Publishes the completions that were pushed since the last call. Returns `None` if there were
    /// none, and otherwise whether the guest wants an interrupt.
    #[inline]
    pub fn publish(&mut self) -> Option<bool> {
        if self.used.log.is_some() {
            self.used.log_finished();
        }
        if self.used.finished.is_empty() {
            return None;
        }
        let wants_interrupt = match &mut self.inner {
            Inner::Split(split) => split.publish(&self.used.finished),
            Inner::Packed(packed) => packed.publish(&self.used.finished),
        };
        self.used.finished.clear();
        self.log_changes();
        Some(wants_interrupt)
    }

    /// Asks the guest to kick for its next request. Returns false if a request is waiting already.
    pub fn enable_kicks(&mut self) -> bool {
        match &mut self.inner {
            Inner::Split(split) => split.enable_kicks(),
            Inner::Packed(packed) => packed.enable_kicks(),
        }
        self.log_changes();
        // Pairs with the guest's barrier between offering a request and deciding whether to kick.
        fence(Ordering::SeqCst);
        self.is_empty()
    }

    /// Tells the guest not to kick, because the ring is being polled.
    pub fn disable_kicks(&mut self) {
        match &mut self.inner {
            Inner::Split(split) => split.disable_kicks(),
            Inner::Packed(packed) => packed.disable_kicks(),
        }
        self.log_changes();
    }

    /// Marks the ring's own pages in the dirty log. Call it after any store to the ring.
    #[inline]
    fn log_changes(&self) {
        match (&self.used.log, &self.inner) {
            (None, _) => {}
            (Some(log), Inner::Split(split)) => split.written().for_each(|part| log.mark(part)),
            (Some(log), Inner::Packed(packed)) => {
                packed.written().into_iter().for_each(|part| log.mark(part));
            }
        }
    }
}
