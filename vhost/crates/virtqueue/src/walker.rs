//! Turns the heads of a batch into chains and passes them to the handler, for both ring formats.
//! The descriptor table always has the split layout, since a packed ring's chains are read from its
//! shadow table.

use crate::chain::{ChainBatch, MAX_BATCH};
use crate::simple_chain::Translator;
use crate::{Chain, ChainHandler, Error, GuestMemory, SimpleChain, Used};
use dma::{SegmentRef, prefetch};
use std::sync::Arc;

const CACHE_LINE_BYTES: usize = 64;
/// The processor's own prefetcher follows a longer table.
const MAX_PREFETCHED_BYTES: usize = 1024;
/// How many chains ahead of the one that it walks the general path prefetches.
const TABLES_AHEAD: usize = 3;

pub(crate) struct Walker {
    batch: ChainBatch,
    simple_chains: Box<[SimpleChain<'static>; MAX_BATCH]>,
    /// Whether the last batch had indirect chains. If so, the next one prefetches their tables.
    was_indirect: bool,
    pub memory: Arc<GuestMemory>,
}

impl Walker {
    pub fn new(memory: Arc<GuestMemory>) -> Self {
        let (batch, simple_chains) = (ChainBatch::new(), Box::default());
        Self { batch, simple_chains, was_indirect: false, memory }
    }

    /// Prefetches the indirect table of the chain at `head`, or else its header.
    #[inline]
    pub fn prefetch_table(&self, table: SegmentRef<'_>, head: u16) {
        let buffer = Translator(&self.memory).first_buffer(table, head);
        let (mut line, end) = (buffer.as_ptr(), buffer.len().min(MAX_PREFETCHED_BYTES));
        while line < buffer.as_ptr().wrapping_add(end) {
            prefetch(line);
            line = line.wrapping_add(CACHE_LINE_BYTES);
        }
    }

    /// Reads a split ring's chain, if it is a simple one, without fetching it.
    #[inline]
    pub fn peek(&self, table: SegmentRef<'_>, head: u16) -> Option<SimpleChain<'_>> {
        Translator(&self.memory).read_chain::<false>(table, head, &mut false)
    }

    /// Reads the simple chains at the start of `heads`, and returns how many there are.
    #[inline(always)]
    pub fn read_simple<const PACKED: bool>(
        &mut self,
        table: SegmentRef<'_>,
        heads: &[u16],
    ) -> usize {
        let translator = Translator(&self.memory);
        if std::mem::take(&mut self.was_indirect) && heads.len() > 1 {
            heads.iter().for_each(|&head| prefetch(translator.first_buffer(table, head).as_ptr()));
        }
        let mut count = 0;
        for (&head, place) in heads.iter().zip(&mut *self.simple_chains) {
            let found = translator.read_chain::<PACKED>(table, head, &mut self.was_indirect);
            let Some(simple) = found else { break };
            simple.prefetch();
            (*place, count) = (simple, count + 1);
        }
        count
    }

    /// Passes on what `read_simple` found. An error comes with the number handled before it.
    #[inline(always)]
    pub fn handle_simple(
        &mut self,
        count: usize,
        used: &mut Used,
        handler: &mut impl ChainHandler,
    ) -> Result<(), (usize, Error)> {
        for (handled, simple) in self.simple_chains[..count].iter_mut().enumerate() {
            if !handler.handle_simple(simple) {
                handler.handle(simple.as_chain(), used).map_err(|error| (handled, error))?;
            }
        }
        Ok(())
    }

    /// Passes on as many chains of any shape as fit in the batch, and stops at the first bad one.
    #[inline]
    pub fn handle_general<const PACKED: bool>(
        &mut self,
        table: SegmentRef<'_>,
        heads: &[u16],
        used: &mut Used,
        mut handle: impl FnMut(Chain<'_>, &mut Used) -> Result<(), Error>,
    ) -> Result<(), Error> {
        heads.iter().take(TABLES_AHEAD).for_each(|&head| self.prefetch_table(table, head));
        self.batch.clear();
        let mut walked = Ok(());
        for (index, &head) in heads.iter().enumerate() {
            if let Some(&later) = heads.get(index + TABLES_AHEAD) {
                self.prefetch_table(table, later);
            }
            walked = self.batch.walk::<PACKED>(&self.memory, table, head);
            if walked.is_err() || !self.batch.has_room() {
                break;
            }
        }
        for chain in self.batch.chains() {
            if let Some(log) = &mut used.log {
                log.fetched(&chain);
            }
            handle(chain, used)?;
        }
        walked
    }
}
