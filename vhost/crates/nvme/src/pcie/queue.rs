//! The transport queue of a PCIe drive. It adds a data pointer to each command, and puts the
//! command on the rings.
//!
//! The drive transfers data directly to and from the request's own pages. Data goes through a
//! bounce buffer only if it is misaligned or is not mapped in the IOMMU.

use super::bounce::{Bounces, MAX_BOUNCE_BYTES};
use super::pointer::{self, Coverage, ListPage, Pointer};
use super::rings::Rings;
use crate::Error;
use crate::identify::PAGE_BYTES;
use crate::transport::{Data, TransportQueue};
use dma::iommu::{Iova, View};
use dma::{Buffer, SegmentMut, SegmentRef, window};
use nvme_spec::{Command, Status, opcode};

/// Data that would have to be split into commands shorter than this is copied instead. Copying is
/// cheaper, and it keeps a small write in one command, which the drive executes atomically.
const MIN_PART_BYTES: usize = 32 << 10;

pub struct PcieQueue {
    rings: Rings,
    /// Translates this process's addresses to the IOVAs that the drive uses.
    view: View,
    has_sgl: bool,
    has_sent_sgl: bool,
    /// A list page for each command identifier. The drive changes this memory, so it is never
    /// borrowed as a slice.
    memory: Buffer,
    iova: Iova,
    bounces: Bounces,
    bounce_count: u64,
    /// Whether a part waits for bounce buffers, which whole requests must then leave to it.
    is_part_waiting: bool,
}

impl PcieQueue {
    pub(super) fn new(rings: Rings, has_sgl: bool, node: Option<u32>) -> Result<Self, Error> {
        let memory = Buffer::resident_on(usize::from(rings.capacity()) * PAGE_BYTES, node)?;
        Ok(Self {
            bounces: Bounces::new(rings.capacity(), node)?,
            rings,
            view: View::default(),
            has_sgl,
            has_sent_sgl: false,
            iova: memory.expose()?,
            memory,
            bounce_count: 0,
            is_part_waiting: false,
        })
    }

    /// The page for the PRP list or SGL of command `id`.
    #[inline]
    fn list(memory: &Buffer, iova: Iova, id: u16) -> ListPage<'_> {
        let offset = usize::from(id) * PAGE_BYTES;
        // SAFETY: the buffer is never borrowed as a slice.
        let host = unsafe { memory.as_segment() }.get(offset, PAGE_BYTES);
        ListPage { host: host.expect("it was allocated"), iova: Iova(iova.0 + offset as u64) }
    }

    /// Writes a list that describes all of `segments`, if the drive can reach them in place.
    #[inline(never)]
    fn write_list(&mut self, id: u16, segments: &[SegmentRef<'_>]) -> Option<Pointer> {
        let (parts, list) = (|| segments.iter().copied(), Self::list(&self.memory, self.iova, id));
        // A guest's pages nearly always suit PRP entries, which take only one pass.
        let range = |part: SegmentRef<'_>| Some((self.view.translate(part)?.0, part.len() as u64));
        if let Some(pointer) = pointer::by_prp(parts().map(range), list) {
            return Some(pointer);
        }
        let coverage = Coverage::of(&mut self.view, parts(), self.has_sgl);
        let len_bytes = parts().map(SegmentRef::len).sum();
        (coverage.bytes() == len_bytes).then(|| {
            self.has_sent_sgl = true;
            coverage.describe(&mut self.view, parts(), len_bytes, list)
        })
    }
}

impl TransportQueue for PcieQueue {
    fn capacity(&self) -> u16 {
        self.rings.capacity()
    }

    #[inline]
    fn begin_batch(&mut self) {
        self.view.refresh();
    }

    #[inline]
    unsafe fn send_whole(
        &mut self,
        id: u16,
        command: Command,
        segments: &[SegmentRef<'_>],
    ) -> bool {
        // The usual request is one segment that spans at most two pages.
        if let [only] = segments {
            let Some(iova) = self.view.translate(*only) else { return false };
            if let Some(pointer) = pointer::without_list(iova, only.len()) {
                self.rings.push(pointer.attach(command, id));
                return true;
            }
        }
        // Any other needs a PRP list or an SGL.
        let Some(pointer) = self.write_list(id, segments) else { return false };
        self.rings.push(pointer.attach(command, id));
        true
    }

    #[inline(never)]
    unsafe fn send_copied(
        &mut self,
        id: u16,
        command: Command,
        segments: &[SegmentRef<'_>],
        len_bytes: usize,
    ) -> bool {
        let max_bytes = if self.is_part_waiting { PAGE_BYTES } else { MIN_PART_BYTES };
        if len_bytes > max_bytes {
            return false;
        }
        let is_read = command.opcode == opcode::READ;
        let data = Data { segments, offset_bytes: 0, len_bytes, block_bytes: len_bytes, is_read };
        let list = Self::list(&self.memory, self.iova, id);
        // SAFETY: the caller keeps the data valid, and the list page is this queue's own.
        let Some(pointer) = (unsafe { self.bounces.begin(id, data, list) }) else { return false };
        self.rings.push(pointer.attach(command, id));
        true
    }

    unsafe fn send_part(
        &mut self,
        id: u16,
        data: Data<'_>,
        command: impl FnOnce(usize) -> Command,
    ) -> Option<usize> {
        let Data { segments, offset_bytes, len_bytes, block_bytes, .. } = data;
        let parts = |len_bytes| window(segments, offset_bytes, len_bytes);
        let list = Self::list(&self.memory, self.iova, id);
        let coverage = Coverage::of(&mut self.view, parts(len_bytes), self.has_sgl);
        let direct_bytes = coverage.bytes() - coverage.bytes() % block_bytes;
        let (len_bytes, pointer) = if direct_bytes >= len_bytes.min(MIN_PART_BYTES) {
            // The drive can reach enough of the data in place.
            let parts = parts(direct_bytes);
            self.has_sent_sgl |= coverage.by_prp < direct_bytes;
            (direct_bytes, coverage.describe(&mut self.view, parts, direct_bytes, list))
        } else {
            // A write is copied in before the doorbell, and a read is copied out after `end_part`.
            let data = Data { len_bytes: len_bytes.min(MAX_BOUNCE_BYTES), ..data };
            // SAFETY: as in `send_copied`.
            let pointer = unsafe { self.bounces.begin(id, data, list) };
            self.is_part_waiting = pointer.is_none();
            self.bounce_count += u64::from(pointer.is_some());
            (data.len_bytes, pointer?)
        };
        self.rings.push(pointer.attach(command(len_bytes), id));
        Some(len_bytes)
    }

    fn send_small(&mut self, id: u16, command: Command, bytes: &[u8]) {
        let list = Self::list(&self.memory, self.iova, id);
        list.host.write(bytes);
        let address = if bytes.is_empty() { 0 } else { list.iova.0 };
        self.rings.push(Pointer::prps(address, 0).attach(command, id));
    }

    #[inline]
    unsafe fn end_part(&mut self, id: u16, segments: &[SegmentMut<'_>]) {
        // SAFETY: the caller keeps the segments valid, and sends nothing until they are filled.
        unsafe { self.bounces.end(id, segments, Self::list(&self.memory, self.iova, id)) };
    }

    #[inline]
    fn finish_copies(&mut self) {
        self.bounces.finish_copies();
    }

    #[inline]
    fn ring_doorbell(&mut self) {
        // The drive must never see a write whose bounce buffer still has another request's data.
        self.finish_copies();
        self.rings.ring_doorbell();
    }

    #[inline]
    fn next_completion(&mut self) -> Option<(u16, Status)> {
        self.rings.pop().map(|completion| (completion.cid.get(), completion.status()))
    }

    fn give_up_sgls(&mut self) -> bool {
        self.has_sgl &= !self.has_sent_sgl;
        self.has_sent_sgl
    }

    fn take_bounces(&mut self) -> u64 {
        std::mem::take(&mut self.bounce_count)
    }
}
