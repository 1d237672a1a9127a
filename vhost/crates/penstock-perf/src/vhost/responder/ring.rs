//! The responder's side of a split ring. It finds each status, writes it and publishes the batch.
//! Addresses are checked only as far as memory safety needs; a chain that fails gets no status.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, fence};

use dma::Mapping;
use virtio_bindings::virtio_ring::{VRING_DESC_F_WRITE, VRING_USED_F_NO_NOTIFY};

use super::super::memory::{Atomic, prefetch_for_write};
use super::super::scsi::CAPACITY_BYTES;

/// The size of each disk: 1 GiB.
pub const BLOCKS: u64 = 1 << 21;
const BLOCK_BYTES: u32 = 512;
const MAX_SIZE: usize = 1024;

pub struct Memory {
    pub mapping: Mapping,
    pub guest_base: u64,
    pub host_base: u64,
}

impl Memory {
    #[inline]
    fn slice<T: Atomic>(&self, offset: u64, count: usize) -> Option<&[T]> {
        let room_bytes = self.mapping.len_bytes().checked_sub(offset as usize)?;
        let first = self.mapping.as_ptr().wrapping_add(offset as usize).cast::<T>();
        // SAFETY: the range is aligned and within a mapping that cannot shrink, and `T: Atomic`
        // tolerates whatever the front end writes.
        (count * size_of::<T>() <= room_bytes && first.is_aligned())
            .then(|| unsafe { std::slice::from_raw_parts(first, count) })
    }

    /// What a descriptor's address points to.
    #[inline]
    fn at<T: Atomic>(&self, address: u64) -> Option<&T> {
        self.slice(address.wrapping_sub(self.guest_base), 1)?.first()
    }
}

pub struct Ring {
    memory: Memory,
    size: usize,
    /// The offsets of the descriptor table, the used ring and the available ring.
    offsets: [u64; 3],
    call: OwnedFd,
    is_scsi: bool,
    pub next: u16,
    /// The head of each request in the batch, and the address of its status.
    batch: Box<[(u16, u64)]>,
}

impl Ring {
    pub fn new(
        memory: Memory,
        size: u16,
        addresses: [u64; 3],
        call: OwnedFd,
        is_scsi: bool,
    ) -> Option<Self> {
        let size = Some(usize::from(size)).filter(|&it| it.is_power_of_two() && it <= MAX_SIZE)?;
        let offsets = addresses.map(|address| address.wrapping_sub(memory.host_base));
        memory.slice::<AtomicU16>(offsets[1], 1)?[0].store(VRING_USED_F_NO_NOTIFY as u16, Relaxed);
        let batch = vec![(0, 0); size].into();
        Some(Self { memory, size, offsets, call, is_scsi, next: 0, batch })
    }

    #[inline]
    pub fn answer(&mut self) {
        self.try_answer();
    }

    /// `None` if there was nothing to answer.
    #[inline]
    fn try_answer(&mut self) -> Option<()> {
        let Self { memory, size, offsets: [table, used, avail], batch, .. } = self;
        let (mask, first) = (*size - 1, usize::from(self.next));
        let (avail_header, avail) = memory.slice::<AtomicU16>(*avail, 2 + *size)?.split_at(2);
        // Pairs with the generator's releasing store of the index.
        let end = avail_header[1].load(Acquire);
        let batch =
            batch.get_mut(..end.wrapping_sub(self.next).into()).filter(|it| !it.is_empty())?;
        let table = memory.slice::<[AtomicU64; 2]>(*table, *size)?;
        let used_header = memory.slice::<AtomicU16>(*used, 2)?;
        let used = memory.slice::<[AtomicU32; 2]>(*used + 4, *size)?;
        let follow = |from: &[AtomicU64; 2]| &table[(from[1].load(Relaxed) >> 48) as usize & mask];

        for (position, entry) in (first..).zip(batch.iter_mut()) {
            let head = avail[position & mask].load(Relaxed);
            let second = follow(&table[usize::from(head) & mask]);
            let is_writable = (second[1].load(Relaxed) >> 32) as u32 & VRING_DESC_F_WRITE != 0;
            // Only a SCSI read has its data last.
            let status = if self.is_scsi && is_writable { second } else { follow(second) };
            if self.is_scsi && follow(second)[1].load(Relaxed) as u32 == CAPACITY_BYTES {
                write_capacity(memory, follow(second)[0].load(Relaxed));
            }
            *entry = (head, status[0].load(Relaxed));
            if let Some(status) = memory.at::<AtomicU8>(entry.1) {
                prefetch_for_write(status);
            }
            if position % 8 == 0 {
                prefetch_for_write(&used[position & mask]);
            }
        }
        for (position, &(head, status)) in (first..).zip(batch.iter()) {
            if !self.is_scsi {
                memory.at::<AtomicU8>(status).inspect(|byte| byte.store(0, Relaxed));
            } else if let Some(response) = memory.at::<[AtomicU32; 3]>(status) {
                response.iter().for_each(|word| word.store(0, Relaxed));
            }
            used[position & mask][0].store(head.into(), Relaxed);
        }
        self.next = end;
        // Pairs with the generator's acquiring load of the index.
        used_header[1].store(end, Release);
        // Pairs with the generator's fence between enabling interrupts and reading the index again.
        fence(SeqCst);
        if avail_header[0].load(Relaxed) == 0 {
            // If the eventfd's counter is full, the generator is woken anyway.
            let _ = rustix::io::write(&self.call, &1u64.to_ne_bytes());
        }
        Some(())
    }
}

/// Answers READ CAPACITY (16), the only request whose data is shorter than a block.
#[cold]
fn write_capacity(memory: &Memory, address: u64) {
    if let Some([last_lba, rest]) = memory.at::<[AtomicU64; 2]>(address) {
        last_lba.store((BLOCKS - 1).to_be(), Relaxed);
        rest.store(BLOCK_BYTES.to_be().into(), Relaxed);
    }
}
