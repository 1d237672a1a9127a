//! The transport queue of a PCIe drive. It adds a data pointer to each command, and puts the
//! command on the rings.
//!
//! The drive transfers data directly to and from the request's own pages. Data goes through a
//! bounce buffer only if it is misaligned or is not mapped in the IOMMU.

use super::pointer::{self, Coverage, ListPage, Pointer};
use super::rings::Rings;
use crate::Error;
use crate::identify::PAGE_BYTES;
use crate::transport::{Data, TransportQueue};
use dma::iommu::{Iova, View};
use dma::{Buffer, SegmentMut, SegmentRef, window};
use nvme_spec::{Command, Status};

const BOUNCE_COUNT: usize = 8;
/// The size of a bounce buffer, which is a multiple of every block size.
const BOUNCE_BYTES: usize = 128 << 10;
/// Data that would have to be split into commands shorter than this is copied instead. Copying is
/// cheaper, and it keeps a small write in one command, which the drive executes atomically.
const MIN_PART_BYTES: usize = 32 << 10;

/// The command that is using a bounce buffer.
#[derive(Clone, Copy)]
struct Bounce {
    id: u16,
    /// For a read, the offset and length of its data within the request.
    read: Option<(usize, usize)>,
}

pub struct PcieQueue {
    rings: Rings,
    /// Translates this process's addresses to the IOVAs that the drive uses.
    view: View,
    has_sgl: bool,
    /// The bounce buffers, followed by a list page for each command identifier. The drive changes
    /// this memory, so it is never borrowed as a slice.
    memory: Buffer,
    iova: Iova,
    bounces: [Option<Bounce>; BOUNCE_COUNT],
    bounce_count: u64,
}

impl PcieQueue {
    pub(super) fn new(rings: Rings, has_sgl: bool) -> Result<Self, Error> {
        let memory = Buffer::zeroed(
            BOUNCE_COUNT * BOUNCE_BYTES + usize::from(rings.capacity()) * PAGE_BYTES,
        )?;
        let (iova, view, bounces) = (memory.expose()?, View::default(), [None; BOUNCE_COUNT]);
        Ok(Self { rings, view, has_sgl, memory, iova, bounces, bounce_count: 0 })
    }

    pub(super) fn rings(&self) -> &Rings {
        &self.rings
    }

    /// The page for the PRP list or SGL of command `id`.
    fn list(memory: &Buffer, iova: Iova, id: u16) -> ListPage<'_> {
        let offset = BOUNCE_COUNT * BOUNCE_BYTES + usize::from(id) * PAGE_BYTES;
        let (host, iova) = part_of(memory, iova, offset, PAGE_BYTES);
        ListPage { host, iova }
    }

    /// Writes a list that describes all of `segments`, if the drive can reach them in place.
    #[inline(never)]
    fn write_list(&mut self, id: u16, segments: &[SegmentRef<'_>]) -> Option<Pointer> {
        let (parts, list) = (|| segments.iter().copied(), Self::list(&self.memory, self.iova, id));
        let coverage = Coverage::of(&mut self.view, parts(), self.has_sgl);
        let len_bytes = parts().map(SegmentRef::len).sum();
        (coverage.bytes() == len_bytes)
            .then(|| coverage.describe(&mut self.view, parts(), len_bytes, list))
    }
}

/// A range of a queue's memory, as the CPU and as the drive address it.
fn part_of(memory: &Buffer, iova: Iova, offset: usize, len: usize) -> (SegmentMut<'_>, Iova) {
    // SAFETY: the buffer is never borrowed as a slice.
    let host = unsafe { memory.as_segment() }.get(offset, len).expect("it was allocated");
    (host, Iova(iova.0 + offset as u64))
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
        if let [only] = segments
            && let Some(pointer) =
                self.view.translate(*only).and_then(|iova| pointer::without_list(iova, only.len()))
        {
            self.rings.push(pointer.attach(command, id));
            return true;
        }
        // Any other needs a PRP list or an SGL.
        let Some(pointer) = self.write_list(id, segments) else { return false };
        self.rings.push(pointer.attach(command, id));
        true
    }

    unsafe fn send_part(
        &mut self,
        id: u16,
        data: Data<'_>,
        command: impl FnOnce(usize) -> Command,
    ) -> Option<usize> {
        let Data { segments, offset_bytes, len_bytes, block_bytes, is_read } = data;
        let parts = |len_bytes| window(segments, offset_bytes, len_bytes);
        let list = Self::list(&self.memory, self.iova, id);
        let coverage = Coverage::of(&mut self.view, parts(len_bytes), self.has_sgl);
        let direct_bytes = coverage.bytes() - coverage.bytes() % block_bytes;
        let (len_bytes, pointer) = if direct_bytes >= len_bytes.min(MIN_PART_BYTES) {
            // The drive can reach enough of the data in place.
            let parts = parts(direct_bytes);
            (direct_bytes, coverage.describe(&mut self.view, parts, direct_bytes, list))
        } else {
            // Use a bounce buffer. A write is copied in now, and a read is copied out in `end_part`.
            let index = self.bounces.iter().position(Option::is_none)?;
            let (host, iova) =
                part_of(&self.memory, self.iova, index * BOUNCE_BYTES, len_bytes.min(BOUNCE_BYTES));
            if !is_read {
                let mut rest = host;
                for from in parts(host.len()) {
                    let to;
                    (to, rest) = rest.split_at(from.len());
                    to.copy_from(from);
                }
            }
            self.bounces[index] =
                Some(Bounce { id, read: is_read.then_some((offset_bytes, host.len())) });
            self.bounce_count += 1;
            (host.len(), pointer::by_prp([(iova.0, host.len() as u64)].into_iter(), list))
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

    fn end_part(&mut self, id: u16, segments: &[SegmentMut<'_>]) {
        let Some(index) =
            self.bounces.iter().position(|bounce| bounce.is_some_and(|it| it.id == id))
        else {
            return;
        };
        if let Some((offset, len)) = self.bounces[index].take().and_then(|bounce| bounce.read) {
            let (mut rest, _) = part_of(&self.memory, self.iova, index * BOUNCE_BYTES, len);
            for to in window(segments, offset, len) {
                let from;
                (from, rest) = rest.split_at(to.len());
                to.copy_from(from);
            }
        }
    }

    #[inline]
    fn ring_doorbell(&mut self) {
        self.rings.ring_doorbell();
    }

    #[inline]
    fn next_completion(&mut self) -> Option<(u16, Status)> {
        self.rings.pop().map(|completion| (completion.cid.get(), completion.status()))
    }

    fn take_bounces(&mut self) -> u64 {
        std::mem::take(&mut self.bounce_count)
    }
}
