//! The responder's side of split rings. It fetches the cache lines that any target must read,
//! writes each status, and calls if asked. A request that it cannot follow gets no status.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, fence};

use virtio_bindings::virtio_ring::{VRING_DESC_F_WRITE, VRING_USED_F_NO_NOTIFY};

use super::super::memory::{LINE_BYTES, prefetch, prefetch_for_write};
use super::super::ring::Descriptor;
use super::super::scsi::CAPACITY_BYTES;
use super::calls::Caller;
use super::memory::Memory;

/// The size of each disk: 1 GiB.
pub const BLOCKS: u64 = 1 << 21;
const BLOCK_BYTES: u32 = 512;
const MAX_SIZE: usize = 1024;
/// The part of a SCSI response before its sense data. All zeroes mean success.
const SCSI_STATUS_BYTES: usize = 12;

/// What the front end has said about a ring.
#[derive(Clone, Copy, Default)]
pub struct Setup {
    pub is_scsi: bool,
    pub event_idx: bool,
    pub size: u16,
    /// The descriptor table, the used ring and the available ring.
    pub addresses: [u64; 3],
}

pub struct Ring {
    memory: Memory,
    setup: Setup,
    /// The file offsets of [`Setup::addresses`].
    offsets: [u64; 3],
    call: OwnedFd,
    pub next: u16,
    batch: Vec<Request>,
}

/// What is known of a request. Each step of [`answer`] fills in more.
#[derive(Default)]
struct Request {
    head: u16,
    table_address: u64,
    table_length: usize,
    status_address: u64,
}

/// Answers what these rings hold. Each step starts to fetch what the next one reads, for every
/// request of every ring, so that the cache misses overlap.
pub fn answer(rings: &mut [&mut Ring], caller: &mut Caller) -> io::Result<()> {
    rings.iter_mut().for_each(|ring| _ = ring.take_heads());
    if rings.iter().all(|ring| ring.batch.is_empty()) {
        return Ok(());
    }
    rings.iter_mut().for_each(|ring| _ = ring.find_tables());
    rings.iter_mut().for_each(|ring| ring.find_statuses());
    rings.iter_mut().for_each(|ring| _ = ring.complete());
    // Pairs with the generator's fence between enabling interrupts and reading the index again.
    fence(SeqCst);
    caller.call(rings.iter_mut().filter_map(|ring| ring.end_batch()))
}

impl Ring {
    pub fn new(memory: Memory, setup: Setup, call: OwnedFd) -> Option<Self> {
        let size =
            Some(usize::from(setup.size)).filter(|&it| it.is_power_of_two() && it <= MAX_SIZE)?;
        let offsets = setup.addresses.map(|address| memory.offset_of_host(address));
        let ring = Self { memory, setup, offsets, call, next: 0, batch: Vec::with_capacity(size) };
        ring.used_words()?[0].store(VRING_USED_F_NO_NOTIFY as u16, Relaxed);
        ring.put_off_kicks()?;
        Some(ring)
    }

    #[inline]
    fn size(&self) -> usize {
        self.setup.size.into()
    }

    /// The flags, the index, the entries and `used_event`.
    #[inline]
    fn avail_words(&self) -> Option<&[AtomicU16]> {
        self.memory.slice(self.offsets[2], self.size() + 3)
    }

    /// The flags, the index, four words for each entry, and `avail_event`.
    #[inline]
    fn used_words(&self) -> Option<&[AtomicU16]> {
        self.memory.slice(self.offsets[1], 4 * self.size() + 3)
    }

    /// Keeps `avail_event` between a quarter and a half of a lap ahead.
    #[inline]
    fn put_off_kicks(&self) -> Option<()> {
        let (event, far) = (self.used_words()?.last()?, (self.next & 0xc000) ^ 0x8000);
        if event.load(Relaxed) != far {
            event.store(far, Relaxed);
        }
        Some(())
    }

    #[inline]
    fn take_heads(&mut self) -> Option<()> {
        let (size, first) = (self.size(), usize::from(self.next));
        let avail = self.memory.slice::<AtomicU16>(self.offsets[2], size + 2)?;
        let descriptors = self.memory.slice::<Descriptor>(self.offsets[0], size)?;
        // Pairs with the generator's releasing store of the index.
        let count = usize::from(avail[1].load(Acquire).wrapping_sub(self.next)).min(size);
        self.batch.extend((first..first + count).map(|position| {
            let head = avail[2 + (position & (size - 1))].load(Relaxed);
            prefetch(&descriptors[usize::from(head) & (size - 1)]);
            Request { head, ..Request::default() }
        }));
        Some(())
    }

    #[inline]
    fn find_tables(&mut self) -> Option<()> {
        let size = self.size();
        let descriptors = self.memory.slice::<Descriptor>(self.offsets[0], size)?;
        for request in &mut self.batch {
            let [address, rest] = &descriptors[usize::from(request.head) & (size - 1)];
            request.table_address = address.load(Relaxed);
            request.table_length = rest.load(Relaxed) as u32 as usize / size_of::<Descriptor>();
            let table =
                self.memory.at::<Descriptor>(request.table_address, request.table_length)?;
            table.iter().step_by(LINE_BYTES / size_of::<Descriptor>()).for_each(prefetch);
        }
        Some(())
    }

    #[inline]
    fn find_statuses(&mut self) {
        let memory = &self.memory;
        for request in &mut self.batch {
            let table = memory.at::<Descriptor>(request.table_address, request.table_length);
            let Some(table @ [header, second, ..]) = table else { continue };
            let last = &table[table.len() - 1];
            let is_writable = (second[1].load(Relaxed) >> 32) as u32 & VRING_DESC_F_WRITE != 0;
            // Only a SCSI read has its data last.
            let status = if self.setup.is_scsi && is_writable { second } else { last };
            if last[1].load(Relaxed) as u32 == CAPACITY_BYTES {
                write_capacity(memory, last[0].load(Relaxed));
            }
            request.status_address = status[0].load(Relaxed);
            memory
                .at::<AtomicU8>(request.status_address, 1)
                .inspect(|it| prefetch_for_write(&it[0]));
            memory.at::<AtomicU8>(header[0].load(Relaxed), 1).inspect(|it| prefetch(&it[0]));
        }
    }

    #[inline]
    fn complete(&mut self) -> Option<()> {
        self.batch.first()?;
        let used = self.memory.slice::<[AtomicU32; 2]>(self.offsets[1] + 4, self.size())?;
        let status_bytes = if self.setup.is_scsi { SCSI_STATUS_BYTES } else { 1 };
        for (position, request) in (usize::from(self.next)..).zip(&self.batch) {
            let status = self.memory.at::<AtomicU8>(request.status_address, status_bytes);
            status.unwrap_or_default().iter().for_each(|byte| byte.store(0, Relaxed));
            used[position & (used.len() - 1)][0].store(request.head.into(), Relaxed);
        }
        self.next = self.next.wrapping_add(self.batch.len() as u16);
        // Pairs with the generator's acquiring load of the index.
        self.used_words()?[1].store(self.next, Release);
        prefetch(self.avail_words()?.last()?);
        self.put_off_kicks()
    }

    /// Returns the call eventfd if the ring asks for a call.
    #[inline]
    fn end_batch(&mut self) -> Option<BorrowedFd<'_>> {
        let count = self.batch.len() as u16;
        self.batch.clear();
        let avail = self.avail_words().filter(|_| count > 0)?;
        let is_asked = match self.setup.event_idx {
            true => self.next.wrapping_sub(avail.last()?.load(Relaxed)).wrapping_sub(1) < count,
            false => avail[0].load(Relaxed) == 0,
        };
        is_asked.then(|| self.call.as_fd())
    }
}

/// Answers READ CAPACITY (16), the only request whose last part has this length.
#[cold]
fn write_capacity(memory: &Memory, address: u64) {
    if let Some([last_lba, rest]) = memory.at::<AtomicU64>(address, 2) {
        last_lba.store((BLOCKS - 1).to_be(), Relaxed);
        rest.store(BLOCK_BYTES.to_be().into(), Relaxed);
    }
}
