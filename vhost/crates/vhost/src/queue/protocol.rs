//! What a queue needs from virtio-blk or virtio-scsi: to decode a chain into a bdev command, and to
//! write the result back into the chain.

use super::deferred::DeferredRequests;
use bdev::{Command, Op, Status};
use dma::{Scatter, SegmentMut};
use virtqueue::{Chain, Error, SimpleChain};

/// What a chain asks for.
pub enum Request<'a> {
    /// The protocol has already answered it, and wrote this many bytes to the chain.
    Answered(u32),
    /// A command for the disk at index `disk` in the worker's list.
    Submit { disk: usize, command: Command, data: Scatter<'a> },
    /// It cannot be decided yet. It keeps its slot until the protocol
    /// [resolves](DeferredRequests::resolve) it.
    Deferred,
}

/// A protocol may [`detach`](SegmentMut::detach) a chain's segments and use them until it has
/// answered that request. The worker keeps guest memory mapped while any request is unanswered.
pub trait Protocol: 'static {
    /// What the protocol must remember about a request in order to answer it.
    type Pending: Default;

    /// The fast path: returns the disk, command and data of a valid read or write. For anything
    /// else it returns `None`, and the chain goes to [`decode`](Self::decode).
    fn decode_simple<'a>(
        &self,
        chain: &SimpleChain<'a>,
        pending: &mut Self::Pending,
    ) -> Option<(usize, Command, SegmentMut<'a>)>;

    /// Decodes any chain. An error means that it has no room for an answer, and stops the device.
    fn decode<'a>(
        &mut self,
        chain: Chain<'a>,
        pending: &mut Self::Pending,
    ) -> Result<Request<'a>, Error>;

    /// Writes the request's status. Returns how many bytes of the chain were written in all.
    fn finish(pending: &Self::Pending, op: Op, status: Status) -> u32;

    /// Answers a write that can no longer wait for space. If the protocol can ask the guest to send
    /// it again, it does so.
    fn ask_to_resend(pending: &Self::Pending) -> u32 {
        Self::finish(pending, Op::Write, Status::NoSpace)
    }

    /// Tells the protocol the slot of the request that `decode` has just deferred.
    fn note_deferred(&mut self, _slot: usize) {}

    /// Whether to call [`poll_deferred`](Self::poll_deferred). This is asked on every poll.
    #[inline]
    fn has_deferred_work(&self) -> bool {
        false
    }

    fn poll_deferred(&mut self, _requests: &mut DeferredRequests<'_, Self::Pending>) {}
}
