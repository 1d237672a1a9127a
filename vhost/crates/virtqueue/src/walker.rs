//! Turns the heads of a batch into chains and serves them, for both formats. The table is always
//! in the split form: a packed ring's chains are walked in the copy that its shelf keeps.

use crate::batch::{Batch, MAX_BATCH};
use crate::memory::Window;
use crate::plain::Translator;
use crate::{Chain, Error, GuestMemory, Plain, Server, Used};
use dma::Segment;
use std::sync::Arc;

pub(crate) struct Walker {
    batch: Batch,
    plains: Box<[Plain; MAX_BATCH]>,
    /// Whether the last batch had indirect chains.
    was_indirect: bool,
    largest: Window,
    pub memory: Arc<GuestMemory>,
}

impl Walker {
    pub fn new(memory: Arc<GuestMemory>) -> Self {
        let (batch, largest) = (Batch::new(), memory.largest());
        Self { batch, plains: Box::default(), was_indirect: false, largest, memory }
    }

    /// Reads the plain chains at the start of `heads`, and returns how many there are.
    #[inline(always)]
    pub fn find_plain<const PACKED: bool>(&mut self, table: Segment, heads: &[u16]) -> usize {
        let translator = Translator { largest: self.largest, memory: &self.memory };
        if std::mem::take(&mut self.was_indirect) {
            heads.iter().for_each(|&head| translator.prefetch_table(table, head));
        }
        let mut count = 0;
        for (&head, place) in heads.iter().zip(&mut *self.plains) {
            let found = translator.plain::<PACKED>(table, head, &mut self.was_indirect);
            let Some(plain) = found else { break };
            plain.prefetch();
            (*place, count) = (plain, count + 1);
        }
        count
    }

    /// Serves what `find_plain` found. An error comes with the count of those before it.
    #[inline(always)]
    pub fn serve_plain(
        &mut self,
        count: usize,
        used: &mut Used,
        server: &mut impl Server,
    ) -> Result<(), (usize, Error)> {
        for (served, plain) in self.plains[..count].iter_mut().enumerate() {
            if !server.serve_plain(plain) {
                server.serve(plain.as_chain(), used).map_err(|error| (served, error))?;
            }
        }
        Ok(())
    }

    /// Serves as many chains of any shape as there is room for, up to the first bad one.
    #[inline]
    pub fn serve_any<const PACKED: bool>(
        &mut self,
        table: Segment,
        heads: &[u16],
        used: &mut Used,
        mut serve: impl FnMut(Chain<'_>, &mut Used) -> Result<(), Error>,
    ) -> Result<(), Error> {
        heads.iter().for_each(|&head| self.batch.prefetch_behind(table, head));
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
            serve(chain, used)?;
        }
        walked
    }
}
