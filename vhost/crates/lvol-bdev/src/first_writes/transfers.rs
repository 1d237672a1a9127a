//! The I/O of one reactor's first writes: their data, the rest of their granules, and their commits.
//!
//! A guest's data and the zeroes around it go to the device as one request, and are not copied.

use bdev::layer::{BufferPool, PooledBuffer};
use bdev::{Bdev, Channel, Command, Error, Io, IoPool, MAX_SEGMENTS, Op, Status};
use dma::SegmentRef;
use lvol::{DataSource, DataWrite, PAGE_BYTES, PageWrite};
use reactor::{Ticks, Waker};
use std::collections::VecDeque;
use std::sync::Arc;

const DEPTH: u16 = 512;
const BUFFER_COUNT: u16 = 64;
/// A granule of the default size.
const BUFFER_BYTES: u64 = 16 << 10;
/// Adjacent writes are joined up to this length, which drives take as one command.
const JOINED_BYTES: u64 = 128 << 10;
/// The most commits that are written at once. With more, a batch waits less for its commit, but
/// fewer batches share each page of the log.
const MAX_PAGES: usize = 4;

/// What a request to the device is for.
enum Purpose {
    /// The buffer is that of a copy.
    Data {
        batch: u64,
        _buffer: Option<PooledBuffer>,
    },
    ReadForCopy(Copy, PooledBuffer),
    /// One mirror of the page at this place in `pages`.
    Page(usize),
}

/// Bytes of the device that pass through one buffer.
struct Copy {
    batch: u64,
    from: u64,
    to: u64,
    len: u64,
}

/// Adjacent bytes that are written together.
#[derive(Default, Clone)]
struct Joined {
    batch: u64,
    offset: u64,
    len: u64,
    segments: Vec<SegmentRef<'static>>,
}

struct Page {
    write: PageWrite,
    mirrors_left: u8,
    status: Status,
    _buffer: PooledBuffer,
}

pub struct Transfers {
    channel: Channel,
    pool: IoPool,
    /// By [`Io::index`].
    purposes: Box<[Option<Purpose>]>,
    buffers: BufferPool,
    zeroes: PooledBuffer,
    joined: Joined,
    /// What waits for a free request, or for a buffer.
    unsent_writes: VecDeque<Joined>,
    unread_copies: VecDeque<Copy>,
    read_copies: Vec<(Copy, PooledBuffer)>,
    pages: [Option<Page>; MAX_PAGES],
}

/// Cuts a length into parts that fit a buffer, each with its distance from the start.
fn buffer_parts(len: u64) -> impl Iterator<Item = (u64, u64)> {
    (0..len).step_by(BUFFER_BYTES as usize).map(move |done| (done, BUFFER_BYTES.min(len - done)))
}

fn start_of(buffer: &PooledBuffer, len: u64) -> dma::SegmentMut<'_> {
    buffer.as_segment().get(0, len as usize).expect("it fits a buffer")
}

impl Transfers {
    pub fn new(device: &Arc<Bdev>, waker: &Waker) -> Result<Self, Error> {
        let buffers = BufferPool::new(BUFFER_COUNT, BUFFER_BYTES as usize)?;
        if device.capabilities().wants_exposed_memory() {
            buffers.expose();
        }
        Ok(Self {
            channel: Channel::open(device, false, waker)?.uncounted(),
            pool: IoPool::new(DEPTH).map_err(Error::opening_queue)?,
            purposes: (0..DEPTH).map(|_| None).collect(),
            zeroes: buffers.take().expect("a new pool has buffers, all zeroed"),
            buffers,
            joined: Joined::default(),
            unsent_writes: VecDeque::new(),
            unread_copies: VecDeque::new(),
            read_copies: Vec::new(),
            pages: Default::default(),
        })
    }

    fn push(&mut self, io: Io, purpose: Purpose, now: Ticks) {
        self.purposes[io.index()] = Some(purpose);
        self.channel.push(io, now);
    }

    /// Starts writing a batch's data. `request` gives the guest's write that has a number.
    ///
    /// # Safety
    /// Those writes must not complete until [`reap`](Self::reap) has reported all of the data.
    pub unsafe fn write_data<'a>(
        &mut self,
        batch: u64,
        data: &[DataWrite],
        request: impl Fn(usize) -> &'a Io,
        now: Ticks,
    ) {
        self.joined.batch = batch;
        for &DataWrite { offset, len, source } in data {
            match source {
                DataSource::Request { number, skip } => {
                    let all = request(number).data();
                    self.continue_at(offset, len, all.len(), now);
                    let segments = dma::window(all, skip as usize, len as usize);
                    // SAFETY: the caller keeps the request, and so its memory.
                    self.joined.segments.extend(segments.map(|it| unsafe { it.detach() }));
                }
                DataSource::Zeroes => {
                    for (done, len) in buffer_parts(len) {
                        self.continue_at(offset + done, len, 1, now);
                        // SAFETY: the buffer is kept until the channel has closed.
                        let zeroes = unsafe { start_of(&self.zeroes, len).read_only().detach() };
                        self.joined.segments.push(zeroes);
                    }
                }
                DataSource::Device(from) => {
                    let copy =
                        |(done, len)| Copy { batch, from: from + done, to: offset + done, len };
                    self.unread_copies.extend(buffer_parts(len).map(copy));
                }
            }
        }
        self.send_joined(now);
    }

    /// Extends the joined write by a range, or sends it and begins another. The caller then adds
    /// the range's segments, of which there are at most `segment_count`.
    fn continue_at(&mut self, offset: u64, len: u64, segment_count: usize, now: Ticks) {
        let joined = &self.joined;
        if joined.offset + joined.len != offset
            || joined.len + len > JOINED_BYTES
            || joined.segments.len() + segment_count > MAX_SEGMENTS
        {
            self.send_joined(now);
            self.joined.offset = offset;
        }
        self.joined.len += len;
    }

    fn send_joined(&mut self, now: Ticks) {
        let mut joined = std::mem::take(&mut self.joined);
        if joined.len > 0 && self.pool.available() > 0 && self.unsent_writes.is_empty() {
            self.send(&joined, now);
        } else if joined.len > 0 {
            self.unsent_writes.push_back(joined.clone());
        }
        joined.segments.clear();
        self.joined = Joined { len: 0, ..joined };
    }

    fn send(&mut self, Joined { batch, offset, segments, .. }: &Joined, now: Ticks) {
        // SAFETY: the segments are valid until their batch's data is reported; see `write_data`.
        let io = unsafe { self.pool.alloc_write(*offset, false, segments) };
        self.push(io, Purpose::Data { batch: *batch, _buffer: None }, now);
    }

    pub fn has_room_for_page(&self) -> bool {
        self.pool.available() >= 2
            && self.buffers.available() > 0
            && self.pages.iter().any(Option::is_none)
    }

    /// Starts writing a commit to both mirrors. There must be [room](Self::has_room_for_page).
    pub fn write_page(&mut self, write: PageWrite, bytes: &[u8; PAGE_BYTES], now: Ticks) {
        let place = self.pages.iter().position(Option::is_none).expect("there is room");
        let buffer = self.buffers.take().expect("there is room");
        let page = start_of(&buffer, PAGE_BYTES as u64);
        page.write(bytes);
        for offset in write.offsets {
            // SAFETY: the buffer stays in `pages` until both requests are put back.
            let io = unsafe { self.pool.alloc_write(offset, false, &[page.read_only()]) };
            self.push(io, Purpose::Page(place), now);
        }
        self.pages[place] =
            Some(Page { write, mirrors_left: 2, status: Status::Ok, _buffer: buffer });
    }

    pub fn has_ended_page(&self) -> bool {
        self.pages.iter().flatten().any(|page| page.mirrors_left == 0)
    }

    pub fn take_ended_page(&mut self) -> Option<(PageWrite, Status)> {
        let mut places = self.pages.iter_mut();
        let page = places.find_map(|place| place.take_if(|page| page.mirrors_left == 0))?;
        Some((page.write, page.status))
    }

    /// Hands the device whatever there are requests and buffers for.
    pub fn submit(&mut self, now: Ticks) {
        while self.pool.available() > 0
            && let Some(joined) = self.unsent_writes.pop_front()
        {
            self.send(&joined, now);
        }
        while !self.unread_copies.is_empty()
            && self.pool.available() > 0
            && let Some(buffer) = self.buffers.take()
        {
            let copy = self.unread_copies.pop_front().expect("it is not empty");
            let read = Command::new(Op::Read, copy.from, copy.len);
            // SAFETY: the buffer stays with the request's purpose until the request is put back.
            let io = unsafe { self.pool.alloc_contiguous(read, start_of(&buffer, copy.len)) };
            self.push(io, Purpose::ReadForCopy(copy, buffer), now);
        }
        self.channel.submit();
    }

    /// Tells `note_data` the batch, the length and the status of each write of data that has ended.
    /// Returns whether any request had.
    pub fn reap(&mut self, now: Ticks, mut note_data: impl FnMut(u64, u64, Status)) -> bool {
        let in_flight = self.pool.in_flight();
        if in_flight == 0 {
            return false;
        }
        self.channel.reap(now, |io| {
            let (index, len, status) = (io.index(), io.len_bytes(), io.status());
            self.pool.put(io);
            match self.purposes[index].take().expect("each request has one") {
                Purpose::ReadForCopy(copy, buffer) if status == Status::Ok => {
                    self.read_copies.push((copy, buffer));
                }
                Purpose::Data { batch, .. } | Purpose::ReadForCopy(Copy { batch, .. }, _) => {
                    note_data(batch, len, status);
                }
                Purpose::Page(place) => {
                    let page = self.pages[place].as_mut().expect("it outlives its requests");
                    page.mirrors_left -= 1;
                    if status != Status::Ok {
                        page.status = status;
                    }
                }
            }
        });
        let worked = self.pool.in_flight() < in_flight;
        // Each of these writes takes the request that its read has just given back.
        while let Some((Copy { batch, to, len, .. }, buffer)) = self.read_copies.pop() {
            // SAFETY: as for the read.
            let io =
                unsafe { self.pool.alloc_write(to, false, &[start_of(&buffer, len).read_only()]) };
            self.push(io, Purpose::Data { batch, _buffer: Some(buffer) }, now);
        }
        worked
    }
}
