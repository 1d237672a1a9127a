//! The metadata log: a checkpoint followed by commits. Each page is written once, to two mirrors. A
//! commit counts only if it and all earlier ones are complete.

use super::bytes::{Field, struct_field};
use super::layout::{Layout, SEGMENTS_IN_PAGE, Segment, list_pages};
use super::superblock::{COPIES, Probe, Superblock, VERSION, probe};
use super::{CHECKSUM_BYTES, PAGE_BYTES, has_valid_checksum, set_checksum};
use crate::device::Device;
use crate::{BadRecord, Damage, Error, Host, LogPage, Transfer};
use bdev::Status;
use dma::Buffer;

const HEADER_BYTES: usize = 19;
pub const PAYLOAD_BYTES: usize = PAGE_BYTES - CHECKSUM_BYTES - HEADER_BYTES;
/// Pages in one transfer. It is also how far past the log's end we look for signs of damage.
const CHUNK_PAGES: usize = 64;
const CHUNK_BYTES: usize = CHUNK_PAGES * PAGE_BYTES;
/// Commits may take this many pages, or as many as the checkpoint, before a new checkpoint is
/// written. That bounds the time to open a store.
const MIN_TAIL_PAGES: u32 = 8192;

struct Header {
    nonce: u64,
    number: u32,
    /// How many pages were known to be flushed when this one was written.
    durable_pages: u32,
    payload_bytes: u16,
    ends_commit: bool,
}

struct_field!(Header { nonce, number, durable_pages, payload_bytes, ends_commit });

impl Header {
    fn encode(&self, payload: &[u8], page: &mut [u8]) {
        let mut header = Vec::with_capacity(HEADER_BYTES);
        self.put(&mut header);
        page[..HEADER_BYTES].copy_from_slice(&header);
        let (used, unused) = page[HEADER_BYTES..][..PAYLOAD_BYTES].split_at_mut(payload.len());
        used.copy_from_slice(payload);
        unused.fill(0);
        set_checksum(page);
    }
}

fn pages_for(bytes: &[u8]) -> u64 {
    bytes.len().div_ceil(PAYLOAD_BYTES) as u64
}

/// A page that a reactor is to write to both mirrors.
#[must_use = "no later commit counts until this write has ended"]
pub struct PageWrite {
    pub(crate) number: u32,
    pub offsets: [u64; 2],
}

pub struct Log {
    superblock: Superblock,
    segments: Vec<Segment>,
    /// The copy of the superblock that is known to be good. The other is written first.
    good_copy: usize,
    /// Set when `superblock` may not be durable: after it is read, and after an error in writing
    /// it. Either it or its predecessor may then be current, so neither pair of areas may be
    /// overwritten.
    superblock_is_in_doubt: bool,
    next_page: u32,
    durable_pages: u32,
    /// The pages that reactors are writing, in ascending order.
    appending: Vec<u32>,
    /// The first page that a reactor failed to write. Only a checkpoint may follow.
    failed_page: Option<u32>,
    buffer: Buffer,
}

impl Log {
    /// A log with nothing in it, for a first checkpoint to start.
    pub fn new(superblock: Superblock, numa_node: Option<u32>) -> Result<Self, Error> {
        Ok(Self {
            superblock,
            segments: Vec::new(),
            good_copy: 0,
            superblock_is_in_doubt: false,
            next_page: 0,
            durable_pages: 0,
            appending: Vec::new(),
            failed_page: None,
            buffer: Buffer::zeroed_on(2 * CHUNK_BYTES, numa_node)?,
        })
    }

    pub fn superblock(&self) -> &Superblock {
        &self.superblock
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    fn layout(&self) -> Layout<'_> {
        Layout { superblock: &self.superblock, segments: &self.segments }
    }

    pub fn len_bytes(&self) -> u64 {
        u64::from(self.next_page) * PAGE_BYTES as u64
    }

    pub fn is_flushed(&self) -> bool {
        self.durable_pages == self.next_page
    }

    pub fn flush(&mut self, device: &mut Device<impl Host>) -> Result<(), Status> {
        device.flush()?;
        self.note_flush();
        Ok(())
    }

    /// Notes that all pages are durable, up to the first that is not written.
    pub fn note_flush(&mut self) {
        let unwritten = self.appending.first().copied().into_iter().chain(self.failed_page);
        self.durable_pages = unwritten.min().unwrap_or(self.next_page);
    }

    /// How many pages the log has once a commit is appended. `None` if it is time for a checkpoint.
    pub fn end_after(&self, commit: &[u8]) -> Option<u64> {
        let checkpoint_pages = u64::from(self.superblock.durable_pages);
        let limit = checkpoint_pages + checkpoint_pages.max(MIN_TAIL_PAGES.into());
        let end = u64::from(self.next_page) + pages_for(commit);
        (end <= limit.min(self.layout().pages())).then_some(end)
    }

    /// After an error the commit may or may not be on the device, and only a checkpoint may follow.
    pub fn append(&mut self, device: &mut Device<impl Host>, commit: &[u8]) -> Result<(), Status> {
        let layout = Layout { superblock: &self.superblock, segments: &self.segments };
        let (first, durable_pages) = (self.next_page, self.durable_pages);
        self.next_page =
            write_commit(device, &mut self.buffer, layout, first, durable_pages, commit)?;
        Ok(())
    }

    /// Encodes a commit of one page, for the caller to write. `None` if it is time for a checkpoint.
    pub fn start_append(&mut self, commit: &[u8], page: &mut [u8]) -> Option<PageWrite> {
        self.end_after(commit)?;
        let (nonce, number) = (self.superblock.nonce, self.next_page);
        let (offsets, _) = self.layout().locate(number)?;
        let (durable_pages, payload_bytes) = (self.durable_pages, commit.len() as u16);
        Header { nonce, number, durable_pages, payload_bytes, ends_commit: true }
            .encode(commit, page);
        self.appending.push(number);
        self.next_page += 1;
        Some(PageWrite { number, offsets })
    }

    pub fn end_append(&mut self, PageWrite { number, .. }: PageWrite, status: Status) {
        self.appending.retain(|&other| other != number);
        if status != Status::Ok && self.is_whole_through(number) {
            self.failed_page = Some(number);
        }
    }

    pub fn has_failed_page(&self) -> bool {
        self.failed_page.is_some()
    }

    /// Whether the writes of this page and of all earlier ones have ended.
    pub fn has_ended_through(&self, number: u32) -> bool {
        self.appending.first().is_none_or(|&first| first > number)
    }

    /// Whether none of those writes has failed.
    pub fn is_whole_through(&self, number: u32) -> bool {
        self.failed_page.is_none_or(|failed| failed > number)
    }

    /// Starts a new log with `state`, in areas that the current one does not use. `shape` is the
    /// current superblock, or one for a grown store.
    pub fn checkpoint(
        &mut self,
        device: &mut Device<impl Host>,
        shape: Superblock,
        segments: &[Segment],
        state: &[u8],
    ) -> Result<(), Status> {
        if self.superblock_is_in_doubt {
            self.make_superblock_durable(device)?;
        }
        let next = Superblock {
            version: VERSION,
            sequence: self.superblock.sequence + 1,
            second_pair: !self.superblock.second_pair,
            nonce: device.host.random(),
            durable_pages: (list_pages(segments.len()) + pages_for(state)) as u32,
            segment_count: segments.len() as u32,
            ..shape
        };
        let (layout, mut page) = (Layout { superblock: &next, segments }, 0);
        for listed in segments.chunks(SEGMENTS_IN_PAGE) {
            let list: Vec<_> =
                listed.as_flattened().iter().flat_map(|it| it.to_le_bytes()).collect();
            page = write_commit(device, &mut self.buffer, layout, page, 0, &list)?;
        }
        write_commit(device, &mut self.buffer, layout, page, 0, state)?;
        // The log must be whole before a superblock names it.
        self.flush(device)?;
        (self.superblock, self.segments) = (next, segments.into());
        (self.next_page, self.durable_pages) = (next.durable_pages, next.durable_pages);
        self.failed_page = None;
        self.write_superblocks(device)
    }

    /// Makes sure that no power cut brings back the log that is about to be overwritten.
    fn make_superblock_durable(&mut self, device: &mut Device<impl Host>) -> Result<(), Status> {
        // What is read after this is durable, whatever became of the device's cache before.
        self.flush(device)?;
        let found = probe(&mut device.host).map_err(|_| Status::Failed)?;
        self.good_copy = found.copy;
        if found.superblock != self.superblock {
            self.write_superblocks(device)?;
        }
        self.superblock_is_in_doubt = false;
        Ok(())
    }

    /// Notes in the superblocks where the log ends, so that damage to its last pages cannot be
    /// taken for a power cut.
    pub fn mark_end(&mut self, device: &mut Device<impl Host>) -> Result<(), Status> {
        self.flush(device)?;
        self.superblock.sequence += 1;
        self.superblock.durable_pages = self.durable_pages;
        self.write_superblocks(device)
    }

    fn write_superblocks(&mut self, device: &mut Device<impl Host>) -> Result<(), Status> {
        self.superblock_is_in_doubt = true;
        self.superblock.encode(&mut self.buffer[..PAGE_BYTES]);
        for _ in COPIES {
            let copy = 1 - self.good_copy;
            let from = &self.buffer[..PAGE_BYTES];
            device.run(vec![Transfer::Write { offset: COPIES[copy], from }])?;
            // One copy must be safe before the other is touched.
            self.flush(device)?;
            self.good_copy = copy;
        }
        self.superblock_is_in_doubt = false;
        Ok(())
    }

    /// Reads the log and passes each complete commit to `apply`. Also returns a warning for each
    /// flushed page that one mirror has lost. Unless `thorough` is set, the second mirror is read
    /// only where the first has a gap.
    ///
    /// Nothing may be appended to the returned log before the next checkpoint.
    pub fn read(
        host: &mut impl Host,
        probe: &Probe,
        thorough: bool,
        mut apply: impl FnMut(&[u8]) -> Result<(), BadRecord>,
    ) -> Result<(Self, Vec<String>), Error> {
        let superblock = probe.superblock;
        // The superblock may be from a run that died before flushing it.
        let mut log =
            Self { superblock_is_in_doubt: true, ..Self::new(superblock, host.numa_node())? };
        let (mut commit, mut missing, mut single_copy_pages) = (Vec::new(), None, Vec::new());
        let (mut durable_pages, mut first, mut last_found) = (superblock.durable_pages, 0, 0);
        while first - last_found <= CHUNK_PAGES as u32
            && let Some((offsets, adjacent)) = log.layout().locate(first)
        {
            let count = CHUNK_PAGES.min(adjacent as usize);
            let (one, other) = log.buffer.split_at_mut(CHUNK_BYTES);
            let read = |host: &mut _, mirror: usize, into| {
                read_pages(host, superblock.nonce, offsets[mirror], first, count, into)
            };
            let pages = read(host, 0, one);
            let is_enough = !thorough && pages.iter().all(|page| matches!(page, Ok(Some(_))));
            let mut mirrored = (!is_enough).then(|| read(host, 1, other).into_iter());
            for (page, number) in pages.into_iter().zip(first..) {
                let (header, payload) = match (page, mirrored.as_mut().and_then(Iterator::next)) {
                    (Ok(Some(page)), None | Some(Ok(Some(_)))) => page,
                    (Ok(Some(page)), _) | (_, Some(Ok(Some(page)))) => {
                        single_copy_pages.push(number);
                        page
                    }
                    (Err(status), Some(Err(_))) if missing.is_none() => return Err(status.into()),
                    _ => {
                        missing.get_or_insert(number);
                        continue;
                    }
                };
                last_found = number;
                durable_pages = durable_pages.max(header.durable_pages);
                if missing.is_none() {
                    commit.extend_from_slice(payload);
                    if header.ends_commit {
                        let commit = std::mem::take(&mut commit);
                        let applied = match log.segments.len() < superblock.segment_count as usize {
                            true => read_segments(&superblock, &commit, &mut log.segments),
                            false => apply(&commit),
                        };
                        applied.map_err(|cause| Damage::BadCommit { last_page: number, cause })?;
                        (log.next_page, log.durable_pages) = (number + 1, number + 1);
                    }
                }
            }
            first += count as u32;
        }
        let place =
            |number| LogPage { number, offsets: log.layout().locate(number).map(|it| it.0) };
        if log.next_page < durable_pages {
            let page = place(missing.unwrap_or(log.next_page));
            return Err(Damage::LostPage(page).into());
        }
        let flushed = single_copy_pages.into_iter().filter(|&page| page < durable_pages);
        let notes = flushed.map(|page| format!("{} is bad in one mirror", place(page))).collect();
        Ok((log, notes))
    }
}

/// Writes a commit from page `number` on, and returns the page after it.
fn write_commit(
    device: &mut Device<impl Host>,
    buffer: &mut [u8],
    layout: Layout<'_>,
    mut number: u32,
    durable_pages: u32,
    mut commit: &[u8],
) -> Result<u32, Status> {
    let (end, nonce) = (u64::from(number) + pages_for(commit), layout.superblock.nonce);
    while !commit.is_empty() {
        let (offsets, adjacent) =
            layout.locate(number).expect("room is made before the state grows");
        let chunk_bytes = commit.len().min(CHUNK_PAGES.min(adjacent as usize) * PAYLOAD_BYTES);
        let chunk = commit.split_off(..chunk_bytes).expect("it is no longer than the commit");
        for (payload, page) in chunk.chunks(PAYLOAD_BYTES).zip(buffer.chunks_mut(PAGE_BYTES)) {
            let (payload_bytes, ends_commit) = (payload.len() as u16, u64::from(number) + 1 == end);
            Header { nonce, number, durable_pages, payload_bytes, ends_commit }
                .encode(payload, page);
            number += 1;
        }
        let from = &buffer[..pages_for(chunk) as usize * PAGE_BYTES];
        device.run(offsets.map(|offset| Transfer::Write { offset, from }).into())?;
    }
    Ok(number)
}

/// Adds one page of the segment list to `segments`.
fn read_segments(
    superblock: &Superblock,
    mut list: &[u8],
    segments: &mut Vec<Segment>,
) -> Result<(), BadRecord> {
    while !list.is_empty() {
        let clusters = Segment::default().map(|_| u32::get(&mut list).unwrap_or(u32::MAX));
        if clusters.iter().any(|&cluster| cluster >= superblock.total_clusters)
            || segments.len() == superblock.segment_count as usize
        {
            return Err(BadRecord::Segment);
        }
        segments.push(clusters);
    }
    Ok(())
}

/// A page that belongs to the log, `None` for any other content, or the device's error.
type Page<'a> = Result<Option<(Header, &'a [u8])>, Status>;

/// Reads `count` adjacent pages, of which the one at `offset` is number `first`.
fn read_pages<'a>(
    host: &mut impl Host,
    nonce: u64,
    offset: u64,
    first: u32,
    count: usize,
    buffer: &'a mut [u8],
) -> Vec<Page<'a>> {
    let mut read = |page: u32, into: &mut [u8]| {
        let offset = offset + u64::from(page - first) * PAGE_BYTES as u64;
        host.run(vec![Transfer::Read { offset, into }])
    };
    let buffer = &mut buffer[..count * PAGE_BYTES];
    let all = read(first, buffer);
    let page = |(page, number): (&'a mut [u8], u32)| {
        // After an error, read page by page, so that one bad sector does not lose its neighbours.
        all.or_else(|_| read(number, page))?;
        let header = Header::get(&mut &*page).filter(|header| {
            (header.nonce, header.number) == (nonce, number) && has_valid_checksum(page)
        });
        let payload = &page[HEADER_BYTES..][..PAYLOAD_BYTES];
        Ok(header.and_then(|header| {
            payload.get(..header.payload_bytes.into()).map(|bytes| (header, bytes))
        }))
    };
    buffer.chunks_mut(PAGE_BYTES).zip(first..).map(page).collect()
}
