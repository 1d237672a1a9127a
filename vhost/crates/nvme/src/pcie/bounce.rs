//! Bounce buffers, through which data is copied when the drive cannot reach it in place.
//!
//! A command of up to a page needs no PRP list, so its data takes the list's page, and as many such
//! commands can be in flight as the queue has entries. A longer one takes chunks from a pool.

use super::pointer::{self, ListPage, Pointer};
use crate::Error;
use crate::identify::PAGE_BYTES;
use crate::transport::Data;
use dma::iommu::Iova;
use dma::{Buffer, SegmentMut, window};

/// The most data that one command copies, which is a multiple of every block size.
pub const MAX_BOUNCE_BYTES: usize = 128 << 10;
const CHUNK_BYTES: usize = 16 << 10;
/// The pool holds what a drive of 14 GB/s transfers in 300 µs.
const CHUNK_COUNT: u16 = 256;

/// What one command has in bounce buffers. Its length is 0 if it has nothing there.
#[derive(Clone, Copy, Default)]
struct Transfer {
    /// Where the data lies within its request.
    offset_bytes: usize,
    len_bytes: usize,
    first_chunk: u16,
}

pub struct Bounces {
    /// The chunks. The drive changes this memory, so it is never borrowed as a slice.
    memory: Buffer,
    iova: Iova,
    /// The chunks form chains: one for each transfer, and one of those that are free.
    next: Box<[u16]>,
    first_free: u16,
    free_count: usize,
    /// Indexed by command identifier.
    transfers: Box<[Transfer]>,
}

impl Bounces {
    pub fn new(capacity: u16, node: Option<u32>) -> Result<Self, Error> {
        let memory = Buffer::zeroed_on(usize::from(CHUNK_COUNT) * CHUNK_BYTES, node)?;
        Ok(Self {
            iova: memory.expose()?,
            memory,
            next: (1..=CHUNK_COUNT).collect(),
            first_free: 0,
            free_count: CHUNK_COUNT.into(),
            transfers: vec![Transfer::default(); capacity.into()].into(),
        })
    }

    /// Each chunk of a transfer: its number, and the offset and length of its part of the data.
    fn chunks(&self, transfer: Transfer) -> impl Iterator<Item = (usize, usize, usize)> {
        let Transfer { offset_bytes, len_bytes, first_chunk } = transfer;
        (0..len_bytes).step_by(CHUNK_BYTES).scan(usize::from(first_chunk), move |next, done| {
            let chunk = *next;
            *next = self.next[chunk].into();
            Some((chunk, offset_bytes + done, CHUNK_BYTES.min(len_bytes - done)))
        })
    }

    fn buffer(&self, chunk: usize, len_bytes: usize) -> SegmentMut<'_> {
        // SAFETY: the memory is never borrowed as a slice.
        let all = unsafe { self.memory.as_segment() };
        all.get(chunk * CHUNK_BYTES, len_bytes).expect("it was allocated")
    }

    /// Gives command `id` buffers for `data`, and copies the data of a write into them. Returns
    /// `None` if too few are free.
    #[inline]
    pub fn begin(&mut self, id: u16, data: Data<'_>, list: ListPage<'_>) -> Option<Pointer> {
        let Data { segments, offset_bytes, len_bytes, is_read, .. } = data;
        let copy_in = |offset_bytes, mut rest: SegmentMut<'_>| {
            for from in window(segments, offset_bytes, rest.len()) {
                let to;
                (to, rest) = rest.split_at(from.len());
                to.copy_from(from);
            }
        };
        let transfer = Transfer { offset_bytes, len_bytes, first_chunk: self.first_free };
        let pointer = if len_bytes <= PAGE_BYTES {
            if !is_read {
                copy_in(offset_bytes, list.host.split_at(len_bytes).0);
            }
            Pointer::prps(list.iova.0, 0)
        } else {
            self.free_count = self.free_count.checked_sub(len_bytes.div_ceil(CHUNK_BYTES))?;
            let mut last = 0;
            for (chunk, offset_bytes, len_bytes) in self.chunks(transfer) {
                if !is_read {
                    copy_in(offset_bytes, self.buffer(chunk, len_bytes));
                }
                last = chunk;
            }
            self.first_free = self.next[last];
            let range = |(chunk, _, len_bytes): (usize, usize, usize)| {
                (self.iova.0 + (chunk * CHUNK_BYTES) as u64, len_bytes as u64)
            };
            pointer::by_prp(self.chunks(transfer).map(range), list)
        };
        self.transfers[usize::from(id)] = transfer;
        Some(pointer)
    }

    /// Copies what command `id` has read to `segments`, which may be none, and frees its buffers.
    #[inline]
    pub fn end(&mut self, id: u16, segments: &[SegmentMut<'_>], list: ListPage<'_>) {
        let transfer = std::mem::take(&mut self.transfers[usize::from(id)]);
        let copy_out = |offset_bytes, mut rest: SegmentMut<'_>| {
            for to in window(segments, offset_bytes, rest.len()) {
                let from;
                (from, rest) = rest.split_at(to.len());
                to.copy_from(from);
            }
        };
        if transfer.len_bytes <= PAGE_BYTES {
            return copy_out(transfer.offset_bytes, list.host.split_at(transfer.len_bytes).0);
        }
        let mut last = 0;
        for (chunk, offset_bytes, len_bytes) in self.chunks(transfer) {
            copy_out(offset_bytes, self.buffer(chunk, len_bytes));
            last = chunk;
        }
        self.next[last] = std::mem::replace(&mut self.first_free, transfer.first_chunk);
        self.free_count += transfer.len_bytes.div_ceil(CHUNK_BYTES);
    }
}
