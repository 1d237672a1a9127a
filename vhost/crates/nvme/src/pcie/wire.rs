//! An I/O queue pair over PCIe. The drive reaches a request's own pages where it can, and
//! otherwise a bounce buffer.

use super::pointer::{self, List, Reach};
use super::rings::Rings;
use crate::Error;
use crate::command::{Command, Outcome};
use crate::identify::PAGE_BYTES;
use crate::transport::{Data, Wire};
use dma::iommu::{Iova, View};
use dma::{Buffer, Segment, window};

const BOUNCE_COUNT: usize = 8;
/// A multiple of every block size.
const BOUNCE_BYTES: usize = 128 << 10;
/// Data that would be cut into commands shorter than this is copied instead. That is cheaper, and
/// keeps a small write in the one command that the drive makes atomic.
const MIN_PART_BYTES: usize = 32 << 10;

/// A bounce buffer's use.
#[derive(Clone, Copy)]
struct Bounce {
    id: u16,
    /// For a read, the offset and length of its data within the request.
    read: Option<(usize, usize)>,
}

pub struct PcieWire {
    rings: Rings,
    view: View,
    has_sgl: bool,
    /// The bounce buffers, then a list for each identifier. It is never borrowed as a slice.
    memory: Buffer,
    iova: Iova,
    bounces: [Option<Bounce>; BOUNCE_COUNT],
    bounce_count: u64,
}

impl PcieWire {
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

    fn own(&self, offset: usize, len: usize) -> (Segment, Iova) {
        // SAFETY: the segment is used only while `self` lives.
        let host = unsafe { self.memory.segment() }.get(offset, len).expect("it was allocated");
        (host, Iova(self.iova.0 + offset as u64))
    }

    fn list(&self, id: u16) -> List {
        let (host, iova) =
            self.own(BOUNCE_COUNT * BOUNCE_BYTES + usize::from(id) * PAGE_BYTES, PAGE_BYTES);
        List { host, iova }
    }

    #[inline(never)]
    fn send_listed(&mut self, id: u16, command: Command, segments: &[Segment]) -> bool {
        let (parts, list) = (|| segments.iter().copied(), self.list(id));
        let reach = Reach::of(&mut self.view, parts(), self.has_sgl);
        let len_bytes = parts().map(Segment::len).sum();
        if reach.bytes() == len_bytes {
            let (flags, fields) = reach.describe(&mut self.view, parts(), len_bytes, list);
            self.rings.push(command.encode(id, flags, fields));
        }
        reach.bytes() == len_bytes
    }
}

/// Calls `copy` with each piece of a request's data and its place in a bounce buffer.
fn each_pair(segments: &[Segment], offset: usize, mut bounce: Segment, copy: fn(Segment, Segment)) {
    for piece in window(segments, offset, bounce.len()) {
        let (place, rest) = bounce.split_at(piece.len());
        copy(piece, place);
        bounce = rest;
    }
}

impl Wire for PcieWire {
    fn capacity(&self) -> u16 {
        self.rings.capacity()
    }

    #[inline]
    fn begin(&mut self) {
        self.view.refresh();
    }

    #[inline]
    fn send_whole(&mut self, id: u16, command: Command, segments: &[Segment]) -> bool {
        if let [only] = segments
            && let Some((flags, fields)) =
                self.view.translate(*only).and_then(|iova| pointer::short(iova, only.len()))
        {
            self.rings.push(command.encode(id, flags, fields));
            return true;
        }
        self.send_listed(id, command, segments)
    }

    fn send_part(
        &mut self,
        id: u16,
        data: Data<'_>,
        command: impl FnOnce(usize) -> Command,
    ) -> Option<usize> {
        let Data { segments, offset_bytes, len_bytes, block_bytes, is_read } = data;
        let (parts, list) = (|len_bytes| window(segments, offset_bytes, len_bytes), self.list(id));
        let reach = Reach::of(&mut self.view, parts(len_bytes), self.has_sgl);
        let direct_bytes = reach.bytes() - reach.bytes() % block_bytes;
        let (len_bytes, (flags, fields)) = if direct_bytes >= len_bytes.min(MIN_PART_BYTES) {
            (direct_bytes, reach.describe(&mut self.view, parts(direct_bytes), direct_bytes, list))
        } else {
            let index = self.bounces.iter().position(Option::is_none)?;
            let (host, iova) = self.own(index * BOUNCE_BYTES, len_bytes.min(BOUNCE_BYTES));
            if !is_read {
                each_pair(segments, offset_bytes, host, |piece, place| place.copy_from(piece));
            }
            self.bounces[index] =
                Some(Bounce { id, read: is_read.then_some((offset_bytes, host.len())) });
            self.bounce_count += 1;
            (host.len(), pointer::by_prp([(iova.0, host.len() as u64)].into_iter(), list))
        };
        self.rings.push(command(len_bytes).encode(id, flags, fields));
        Some(len_bytes)
    }

    fn send_small(&mut self, id: u16, command: Command, bytes: &[u8]) {
        let list = self.list(id);
        list.host.write(bytes);
        self.rings.push(command.encode(id, 0, [if bytes.is_empty() { 0 } else { list.iova.0 }, 0]));
    }

    fn end_part(&mut self, id: u16, segments: Option<&[Segment]>) {
        let Some(index) =
            self.bounces.iter().position(|bounce| bounce.is_some_and(|it| it.id == id))
        else {
            return;
        };
        if let (Some((offset, len)), Some(segments)) =
            (self.bounces[index].take().and_then(|it| it.read), segments)
        {
            each_pair(segments, offset, self.own(index * BOUNCE_BYTES, len).0, Segment::copy_from);
        }
    }

    #[inline]
    fn ring(&mut self) {
        self.rings.ring();
    }

    #[inline]
    fn next(&mut self) -> Option<(u16, Outcome)> {
        self.rings.next().map(|done| (done.id, done.outcome))
    }

    fn take_bounces(&mut self) -> u64 {
        std::mem::take(&mut self.bounce_count)
    }
}
