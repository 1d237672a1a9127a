//! The queue pair of a reliable connection, and the work requests that are posted to it.

use crate::sys::{self, BATCH, Handle, check_handle, check_status};
use crate::{CmId, CmIdKey, CompletionQueue, Error, ProtectionDomain, RemoteAddress, Sge, cannot};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

const WRITE: u8 = 0;
const SEND: u8 = 2;
const READ: u8 = 4;
const SEND_WITH_INVALIDATE: u8 = 9;
const SIGNALLED: u8 = 2;
const INLINE: u8 = 8;

static OUTGOING: Mutex<Vec<(CmIdKey, (SocketAddr, SocketAddr))>> = Mutex::new(Vec::new());

/// The local and the remote address of each connection that this process has asked for.
pub fn outgoing() -> Vec<(SocketAddr, SocketAddr)> {
    OUTGOING.lock().unwrap().iter().map(|&(_, ends)| ends).collect()
}

/// A send, RDMA read or RDMA write. Its completion carries its `tag`.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct WorkRequest {
    tag: u64,
    local: Sge,
    remote_address: u64,
    remote_key: u32,
    opcode: u8,
    flags: u8,
    small: [u8; 16],
}

impl WorkRequest {
    #[inline]
    fn new(opcode: u8, tag: u64, local: Sge, remote: RemoteAddress) -> Self {
        let RemoteAddress { address: remote_address, key: remote_key } = remote;
        Self { tag, local, remote_address, remote_key, opcode, flags: SIGNALLED, small: [0; 16] }
    }

    #[inline]
    pub fn send(tag: u64, message: Sge) -> Self {
        Self::new(SEND, tag, message, RemoteAddress::default())
    }

    /// Sends an inline copy of `message`. If `invalidate` is given, the message's arrival
    /// invalidates that key of the peer's.
    #[inline]
    pub fn send_small(tag: u64, message: [u8; 16], invalidate: Option<u32>) -> Self {
        let opcode = if invalidate.is_some() { SEND_WITH_INVALIDATE } else { SEND };
        let remote = RemoteAddress { address: 0, key: invalidate.unwrap_or(0) };
        let mut work = Self::new(opcode, tag, Sge::default(), remote);
        work.local.len_bytes = message.len() as u32;
        Self { flags: SIGNALLED | INLINE, small: message, ..work }
    }

    #[inline]
    pub fn read(tag: u64, from: RemoteAddress, to: Sge) -> Self {
        Self::new(READ, tag, to, from)
    }

    /// A write has a completion only if it fails. The completion of a later request shows that it
    /// is done.
    #[inline]
    pub fn write(tag: u64, from: Sge, to: RemoteAddress) -> Self {
        Self { flags: 0, ..Self::new(WRITE, tag, from, to) }
    }
}

/// Receive buffers that many queue pairs share.
pub struct SharedReceiveQueue {
    handle: Handle,
    _domain: Arc<ProtectionDomain>,
}

impl SharedReceiveQueue {
    pub fn new(domain: &Arc<ProtectionDomain>, entries: u32) -> Result<Arc<Self>, Error> {
        // SAFETY: the domain is alive.
        let handle = check_handle(unsafe { sys::shim_rdma_srq_new(domain.handle, entries) })
            .map_err(cannot("make a shared receive queue"))?;
        Ok(Arc::new(Self { handle, _domain: domain.clone() }))
    }

    #[inline]
    pub fn receive(&self, tag: u64, to: Sge) -> io::Result<()> {
        // SAFETY: the queue is alive.
        check_status(unsafe { sys::shim_rdma_receive(Some(self.handle), None, tag, to) }).map(drop)
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        // SAFETY: each queue pair holds a reference, so none is left.
        unsafe { sys::shim_rdma_srq_free(self.handle) }
    }
}

pub enum ReceiveQueue {
    /// A receive queue for this queue pair alone, with this many entries.
    Private(u32),
    Shared(Arc<SharedReceiveQueue>),
}

/// Creating and dropping a queue pair are slow, so do neither on a reactor.
pub struct QueuePair {
    id: Arc<CmId>,
    number: u32,
    completions: Arc<CompletionQueue>,
    receives: ReceiveQueue,
}

impl QueuePair {
    /// Creates the only queue pair of `id`, in the protection domain of `completions`.
    pub fn new(
        id: &Arc<CmId>,
        completions: &Arc<CompletionQueue>,
        sends: u32,
        receives: ReceiveQueue,
    ) -> Result<Self, Error> {
        let (shared, own) = match &receives {
            ReceiveQueue::Private(entries) => (None, *entries),
            ReceiveQueue::Shared(queue) => (Some(queue.handle), 0),
        };
        let (domain, cq, mut number) = (completions.domain.handle, completions.handle, 0);
        // SAFETY: all are alive, and the pair keeps them so. A second pair is refused.
        check_status(unsafe {
            sys::shim_rdma_qp_new(id.handle, domain, cq, shared, sends, own, &mut number)
        })
        .map_err(cannot("make a queue pair"))?;
        Ok(Self { id: id.clone(), number, completions: completions.clone(), receives })
    }

    pub fn id(&self) -> &CmId {
        &self.id
    }

    /// The number by which work completions identify this queue pair.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Asks the peer for a connection on which only the peer issues RDMA reads. The answer arrives
    /// as an event.
    pub fn connect(&self, private: &[u8]) -> Result<(), Error> {
        let reads_in = self.completions.domain.limits().reads_in;
        let ends = (self.id.local_address(), self.id.peer_address());
        OUTGOING.lock().unwrap().push((self.id.key(), ends));
        self.join(false, private, reads_in, 0).map_err(cannot("connect"))
    }

    /// Accepts a [`Request`](crate::Request), for a connection on which only we issue RDMA reads.
    pub fn accept(&self, private: &[u8], peers_reads: u8) -> Result<(), Error> {
        let reads_out = self.completions.domain.limits().reads_out.min(peers_reads);
        self.join(true, private, 0, reads_out).map_err(cannot("accept a connection"))
    }

    fn join(&self, accept: bool, private: &[u8], reads_in: u8, reads_out: u8) -> io::Result<()> {
        let (id, bytes, len) = (self.id.handle, private.as_ptr(), private.len() as u8);
        // SAFETY: the identifier is alive, and no more than the slice is read.
        check_status(unsafe {
            sys::shim_rdma_join(id, accept.into(), bytes, len, reads_in, reads_out)
        })
        .map(drop)
    }

    /// Tells the peer and fails all work requests. Afterwards, the peer can access no memory
    /// through this queue pair.
    pub fn disconnect(&self) {
        // SAFETY: the identifier is alive and has a pair.
        unsafe { sys::shim_rdma_disconnect(self.id.handle) }
    }

    #[inline]
    pub fn receive(&self, tag: u64, to: Sge) -> io::Result<()> {
        match &self.receives {
            ReceiveQueue::Shared(queue) => queue.receive(tag, to),
            ReceiveQueue::Private(_) => {
                // SAFETY: the identifier is alive and has a pair with a receive queue.
                check_status(unsafe { sys::shim_rdma_receive(None, Some(self.id.handle), tag, to) })
                    .map(drop)
            }
        }
    }

    /// Posts `work` in order, and removes the requests that were posted. That is all of them unless
    /// this fails.
    #[inline]
    pub fn post(&self, work: &mut Vec<WorkRequest>) -> io::Result<()> {
        let mut total = 0;
        let result = work.chunks_mut(BATCH).try_for_each(|list| {
            let mut posted = 0;
            // SAFETY: the pair is alive, and the list is not empty and no longer than the shim's.
            let result = unsafe {
                sys::shim_rdma_post(self.id.handle, list.as_mut_ptr(), list.len(), &mut posted)
            };
            total += posted;
            check_status(result).map(drop)
        });
        work.drain(..total);
        result
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        OUTGOING.lock().unwrap().retain(|&(key, _)| key != self.id.key());
        // SAFETY: the identifier is alive and has a pair.
        unsafe { sys::shim_rdma_qp_free(self.id.handle) }
    }
}
