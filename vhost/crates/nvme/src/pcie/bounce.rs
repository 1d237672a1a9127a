//! Bounce buffers, through which data is copied when the drive cannot reach it in place.
//!
//! A command of up to a page needs no PRP list, so its data takes the list's page, and as many such
//! commands can be in flight as the queue has entries. A longer one takes chunks from a pool.
//!
//! The copies of all commands are collected, and made together by [`Bounces::finish_copies`].

use super::pointer::{self, ListPage, Pointer};
use crate::Error;
use crate::identify::PAGE_BYTES;
use crate::transport::Data;
use dma::iommu::Iova;
use dma::{Buffer, CopyBatch, Segment, SegmentMut, window};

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

impl Transfer {
    /// The number of each chunk, and the length of its part of the data. `next` holds the chains.
    fn chunks(self, next: &[u16]) -> impl Iterator<Item = (usize, usize)> {
        let mut following = self.first_chunk;
        (0..self.len_bytes).step_by(CHUNK_BYTES).map(move |done| {
            let chunk = usize::from(following);
            following = next[chunk];
            (chunk, CHUNK_BYTES.min(self.len_bytes - done))
        })
    }

    fn last_chunk(self, next: &[u16]) -> usize {
        self.chunks(next).last().expect("the transfer is not empty").0
    }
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
    copies: CopyBatch<'static>,
}

impl Bounces {
    pub fn new(capacity: u16, node: Option<u32>) -> Result<Self, Error> {
        let memory = Buffer::resident_on(usize::from(CHUNK_COUNT) * CHUNK_BYTES, node)?;
        Ok(Self {
            iova: memory.expose()?,
            memory,
            next: (1..=CHUNK_COUNT).collect(),
            first_free: 0,
            free_count: CHUNK_COUNT.into(),
            transfers: vec![Transfer::default(); capacity.into()].into(),
            copies: CopyBatch::cached(),
        })
    }

    /// Gives command `id` buffers for `data`, into which the data of a write is to be copied.
    /// Returns `None` if too few are free.
    ///
    /// # Safety
    /// The data and `list` must stay valid until the next [`finish_copies`](Self::finish_copies).
    #[inline]
    pub unsafe fn begin(&mut self, id: u16, data: Data<'_>, list: ListPage<'_>) -> Option<Pointer> {
        let Data { segments, offset_bytes, len_bytes, is_read, .. } = data;
        let transfer = Transfer { offset_bytes, len_bytes, first_chunk: self.first_free };
        let pointer = if len_bytes <= PAGE_BYTES {
            Pointer::prps(list.iova.0, 0)
        } else {
            self.free_count = self.free_count.checked_sub(len_bytes.div_ceil(CHUNK_BYTES))?;
            self.first_free = self.next[transfer.last_chunk(&self.next)];
            let range = |(chunk, len_bytes): (usize, usize)| {
                Some((self.iova.0 + (chunk * CHUNK_BYTES) as u64, len_bytes as u64))
            };
            pointer::by_prp(transfer.chunks(&self.next).map(range), list)
                .expect("chunks are whole pages")
        };
        self.transfers[usize::from(id)] = transfer;
        if !is_read {
            // SAFETY: the caller keeps both valid until the copies have been made.
            unsafe { self.pair_up(transfer, segments, list, CopyBatch::push) };
        }
        Some(pointer)
    }

    /// Frees the buffers of command `id`. What it has read is to be copied to `segments`, which may
    /// be none.
    ///
    /// # Safety
    /// As for [`begin`](Self::begin), which must not be called until the copies have been made.
    #[inline]
    pub unsafe fn end(&mut self, id: u16, segments: &[SegmentMut<'_>], list: ListPage<'_>) {
        let transfer = std::mem::take(&mut self.transfers[usize::from(id)]);
        // SAFETY: the caller keeps both valid until the copies have been made.
        unsafe {
            self.pair_up(transfer, segments, list, |copies, buffer, part| {
                copies.push(part, buffer.read_only());
            });
        }
        if transfer.len_bytes > PAGE_BYTES {
            let last = transfer.last_chunk(&self.next);
            self.next[last] = std::mem::replace(&mut self.first_free, transfer.first_chunk);
            self.free_count += transfer.len_bytes.div_ceil(CHUNK_BYTES);
        }
    }

    #[inline]
    pub fn finish_copies(&mut self) {
        self.copies.run();
    }

    /// Calls `add` with each part of a transfer's data, and with its place in the bounce buffers.
    ///
    /// # Safety
    /// What `add` is given may be used only while `segments` and `list` are valid.
    #[inline]
    unsafe fn pair_up<A: Copy>(
        &mut self,
        transfer: Transfer,
        segments: &[Segment<'_, A>],
        list: ListPage<'_>,
        add: impl Fn(&mut CopyBatch<'static>, SegmentMut<'static>, Segment<'static, A>),
    ) {
        let Transfer { offset_bytes, len_bytes, .. } = transfer;
        let mut add = |buffer: SegmentMut<'_>, part: Segment<'_, A>| {
            // SAFETY: the caller answers for its memory, and the pool lasts as long as the batch.
            let (buffer, part) = unsafe { (buffer.detach(), part.detach()) };
            add(&mut self.copies, buffer, part);
        };
        let mut room = if len_bytes <= PAGE_BYTES { list.host } else { SegmentMut::EMPTY };
        // The usual request is one page.
        if let [only] = segments
            && let (Some(buffer), Some(part)) =
                (room.get(0, len_bytes), only.get(offset_bytes, len_bytes))
        {
            return add(buffer, part);
        }
        // SAFETY: the memory is never borrowed as a slice.
        let pool = unsafe { self.memory.as_segment() };
        let mut chunks = transfer.chunks(&self.next);
        for mut rest in window(segments, offset_bytes, len_bytes) {
            while !rest.is_empty() {
                if room.is_empty() {
                    let (chunk, len_bytes) = chunks.next().expect("they hold the whole transfer");
                    room = pool.get(chunk * CHUNK_BYTES, len_bytes).expect("it was allocated");
                }
                let len_bytes = rest.len().min(room.len());
                add(room.split_at(len_bytes).0, rest.split_at(len_bytes).0);
                (room, rest) = (room.split_at(len_bytes).1, rest.split_at(len_bytes).1);
            }
        }
    }
}
