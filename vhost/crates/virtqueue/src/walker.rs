//! Turns the heads of a batch into chains and passes them to the handler, for both ring formats.
//! The descriptor table always has the split layout, since a packed ring's chains are read from its
//! shadow table.

use crate::chain::{ChainBatch, MAX_BATCH};
use crate::memory::RegionView;
use crate::simple_chain::Translator;
use crate::{Chain, ChainHandler, Error, GuestMemory, SimpleChain, Used};
use dma::SegmentRef;
use std::sync::Arc;

pub(crate) struct Walker {
    batch: ChainBatch,
    simple_chains: Box<[SimpleChain<'static>; MAX_BATCH]>,
    /// Whether the last batch had indirect chains. If so, the next one prefetches their tables.
    was_indirect: bool,
    largest: RegionView,
    pub memory: Arc<GuestMemory>,
}

impl Walker {
    pub fn new(memory: Arc<GuestMemory>) -> Self {
        let (batch, largest) = (ChainBatch::new(), memory.largest());
        Self { batch, simple_chains: Box::default(), was_indirect: false, largest, memory }
    }

    /// Reads the simple chains at the start of `heads`, and returns how many there are.
    #[inline(always)]
    pub fn read_simple<const PACKED: bool>(
        &mut self,
        table: SegmentRef<'_>,
        heads: &[u16],
    ) -> usize {
        let translator = Translator { largest: self.largest, memory: &self.memory };
        if std::mem::take(&mut self.was_indirect) {
            heads.iter().for_each(|&head| translator.prefetch_table(table, head));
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
        heads.iter().for_each(|&head| self.batch.prefetch_target(table, head));
        self.batch.clear();
        let mut walked = Ok(());
        for &head in heads {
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
