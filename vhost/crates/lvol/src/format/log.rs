//! The log: a checkpoint, then commits. Each page is written once, to two mirrors, and a commit
//! counts only if it and all before it are whole.

use super::bytes::{Field, struct_field};
use super::superblock::{COPIES, Probe, Superblock};
use super::{CHECKSUM_AT, PAGE_BYTES, is_sealed, seal};
use crate::{Error, Host, Transfer};
use bdev::Status;
use dma::Buffer;

const HEADER_BYTES: usize = 19;
const PAYLOAD_BYTES: usize = CHECKSUM_AT - HEADER_BYTES;
/// Pages in one transfer. It is also how far past the log's end we look for signs of damage.
const CHUNK_PAGES: usize = 64;
const CHUNK_BYTES: usize = CHUNK_PAGES * PAGE_BYTES;
/// Commits may outgrow the checkpoint up to this, which bounds the time to open a store.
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

fn pages_for(bytes: &[u8]) -> u64 {
    bytes.len().div_ceil(PAYLOAD_BYTES) as u64
}

/// How many bytes of records an area holds.
pub fn capacity_bytes(superblock: &Superblock) -> u64 {
    u64::from(superblock.area_pages) * PAYLOAD_BYTES as u64
}

pub struct Log {
    superblock: Superblock,
    /// A copy that is known to be good. The other is written first.
    good_copy: usize,
    /// Whether `superblock` has yet to reach both copies. Until it has, either it or the one
    /// before may be current, so neither pair of areas may be written.
    superblock_is_due: bool,
    next_page: u32,
    durable_pages: u32,
    buffer: Buffer,
}

impl Log {
    /// A log with nothing in it, for a first checkpoint to start.
    pub fn new(superblock: Superblock, good_copy: usize) -> Result<Self, Error> {
        let buffer = Buffer::zeroed(2 * CHUNK_BYTES)?;
        Ok(Self {
            superblock,
            good_copy,
            superblock_is_due: false,
            next_page: 0,
            durable_pages: 0,
            buffer,
        })
    }

    pub fn superblock(&self) -> &Superblock {
        &self.superblock
    }

    pub fn is_flushed(&self) -> bool {
        self.durable_pages == self.next_page
    }

    pub fn flush(&mut self, host: &mut impl Host) -> Result<(), Status> {
        host.run(vec![Transfer::Flush])?;
        self.durable_pages = self.next_page;
        Ok(())
    }

    /// Whether a commit should be appended. If not, it is time for a checkpoint.
    pub fn takes(&self, commit: &[u8]) -> bool {
        let checkpoint_pages = u64::from(self.superblock.durable_pages);
        let limit = checkpoint_pages + checkpoint_pages.max(MIN_TAIL_PAGES.into());
        u64::from(self.next_page) + pages_for(commit)
            <= limit.min(self.superblock.area_pages.into())
    }

    /// After an error the commit may or may not be there, and only a checkpoint may follow.
    pub fn append(&mut self, host: &mut impl Host, commit: &[u8]) -> Result<(), Status> {
        self.write_pages(host, self.superblock, self.next_page, self.durable_pages, commit)?;
        self.next_page += pages_for(commit) as u32;
        Ok(())
    }

    fn write_pages(
        &mut self,
        host: &mut impl Host,
        log: Superblock,
        mut number: u32,
        durable_pages: u32,
        commit: &[u8],
    ) -> Result<(), Status> {
        let end = u64::from(number) + pages_for(commit);
        assert!(end <= log.area_pages.into(), "room is checked before the state grows");
        for chunk in commit.chunks(CHUNK_PAGES * PAYLOAD_BYTES) {
            let offsets = log.page_offsets(number);
            for (payload, page) in
                chunk.chunks(PAYLOAD_BYTES).zip(self.buffer.chunks_mut(PAGE_BYTES))
            {
                let (payload_bytes, ends_commit) =
                    (payload.len() as u16, u64::from(number) + 1 == end);
                let mut bytes = Vec::with_capacity(PAGE_BYTES);
                Header { nonce: log.nonce, number, durable_pages, payload_bytes, ends_commit }
                    .put(&mut bytes);
                bytes.extend_from_slice(payload);
                bytes.resize(PAGE_BYTES, 0);
                page.copy_from_slice(&bytes);
                seal(page);
                number += 1;
            }
            let from = &self.buffer[..pages_for(chunk) as usize * PAGE_BYTES];
            host.run(offsets.map(|offset| Transfer::Write { offset, from }).into())?;
        }
        Ok(())
    }

    /// Starts a new log with `state`, in areas that the current one does not use. `layout` is the
    /// current superblock, or one for a grown store.
    pub fn checkpoint(
        &mut self,
        host: &mut impl Host,
        layout: Superblock,
        state: &[u8],
    ) -> Result<(), Status> {
        if self.superblock_is_due {
            self.write_superblocks(host)?;
        } else {
            // A superblock that was read may be from a run that died before flushing it, and a
            // power cut would then bring back the log that is about to be overwritten.
            self.flush(host)?;
        }
        let next = Superblock {
            sequence: self.superblock.sequence + 1,
            second_pair: !self.superblock.second_pair,
            nonce: host.random(),
            durable_pages: pages_for(state) as u32,
            ..layout
        };
        self.write_pages(host, next, 0, 0, state)?;
        // The log must be whole before a superblock names it.
        self.flush(host)?;
        (self.superblock, self.next_page, self.durable_pages) =
            (next, next.durable_pages, next.durable_pages);
        self.write_superblocks(host)
    }

    /// Notes in the superblocks where the log ends, so that damage to its last pages cannot be
    /// taken for a power cut.
    pub fn mark_end(&mut self, host: &mut impl Host) -> Result<(), Status> {
        self.flush(host)?;
        self.superblock.sequence += 1;
        self.superblock.durable_pages = self.durable_pages;
        self.write_superblocks(host)
    }

    fn write_superblocks(&mut self, host: &mut impl Host) -> Result<(), Status> {
        self.superblock_is_due = true;
        self.superblock.encode(&mut self.buffer[..PAGE_BYTES]);
        for _ in COPIES {
            let copy = 1 - self.good_copy;
            host.run(vec![Transfer::Write {
                offset: COPIES[copy],
                from: &self.buffer[..PAGE_BYTES],
            }])?;
            // One copy must be safe before the other is touched.
            self.flush(host)?;
            self.good_copy = copy;
        }
        self.superblock_is_due = false;
        Ok(())
    }

    /// Reads the log and passes each whole commit to `apply`. Returns it with a note for each
    /// flushed page that one mirror had lost; only a `thorough` reading looks at both throughout.
    /// Nothing may be appended before the next checkpoint.
    pub fn read(
        host: &mut impl Host,
        probe: &Probe,
        thorough: bool,
        mut apply: impl FnMut(&[u8]) -> Result<(), String>,
    ) -> Result<(Self, Vec<String>), Error> {
        let superblock = probe.superblock;
        let mut log = Self::new(superblock, probe.copy)?;
        let (mut commit, mut missing, mut halves) = (Vec::new(), None, Vec::new());
        let mut durable_pages = superblock.durable_pages;
        for first in (0..superblock.area_pages).step_by(CHUNK_PAGES) {
            let count = CHUNK_PAGES.min((superblock.area_pages - first) as usize);
            let (one, other) = log.buffer.split_at_mut(CHUNK_BYTES);
            let read = |host: &mut _, mirror, into| {
                read_pages(host, &superblock, mirror, first, count, into)
            };
            let pages = read(host, 0, one);
            let is_enough = !thorough && pages.iter().all(|page| matches!(page, Ok(Some(_))));
            let mut mirrored = (!is_enough).then(|| read(host, 1, other).into_iter());
            let mut found = false;
            for (page, number) in pages.into_iter().zip(first..) {
                let (header, payload) = match (page, mirrored.as_mut().and_then(Iterator::next)) {
                    (Ok(Some(page)), None | Some(Ok(Some(_)))) => page,
                    (Ok(Some(page)), _) | (_, Some(Ok(Some(page)))) => {
                        halves.push(number);
                        page
                    }
                    (Err(status), Some(Err(_))) if missing.is_none() => return Err(status.into()),
                    _ => {
                        missing.get_or_insert(number);
                        continue;
                    }
                };
                found = true;
                durable_pages = durable_pages.max(header.durable_pages);
                if missing.is_none() {
                    commit.extend_from_slice(payload);
                    if header.ends_commit {
                        let located = |text| {
                            Error::Damaged(format!(
                                "the commit that ends at log page {number} {text}"
                            ))
                        };
                        apply(&std::mem::take(&mut commit)).map_err(located)?;
                        (log.next_page, log.durable_pages) = (number + 1, number + 1);
                    }
                }
            }
            if !found {
                break;
            }
        }
        let place = |page| {
            let [one, other] = superblock.page_offsets(page);
            format!("log page {page} (at bytes {one} and {other})")
        };
        if log.next_page < durable_pages {
            let page = place(missing.unwrap_or(log.next_page));
            return Err(Error::Damaged(format!("{page} is bad or out of date in both mirrors")));
        }
        let flushed = halves.into_iter().filter(|&page| page < durable_pages);
        Ok((log, flushed.map(|page| format!("{} is bad in one mirror", place(page))).collect()))
    }
}

/// A page that belongs to the log, `None` for any other content, or the device's error.
type Page<'a> = Result<Option<(Header, &'a [u8])>, Status>;

fn read_pages<'a>(
    host: &mut impl Host,
    log: &Superblock,
    mirror: usize,
    first: u32,
    count: usize,
    buffer: &'a mut [u8],
) -> Vec<Page<'a>> {
    let mut read = |page, into: &mut [u8]| {
        host.run(vec![Transfer::Read { offset: log.page_offsets(page)[mirror], into }])
    };
    let buffer = &mut buffer[..count * PAGE_BYTES];
    let all = read(first, buffer);
    let page = |(page, number): (&'a mut [u8], u32)| {
        // One bad sector must not cost its neighbours.
        all.or_else(|_| read(number, page))?;
        let header = Header::get(&mut &*page).filter(|header| {
            (header.nonce, header.number) == (log.nonce, number) && is_sealed(page)
        });
        let payload = &page[HEADER_BYTES..CHECKSUM_AT];
        Ok(header.and_then(|header| {
            payload.get(..header.payload_bytes.into()).map(|bytes| (header, bytes))
        }))
    };
    buffer.chunks_mut(PAGE_BYTES).zip(first..).map(page).collect()
}
