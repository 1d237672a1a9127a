//! Child requests: those that a layer sends to its bases to carry out one request, their parent.
//!
//! A parent stays here until its last child has completed, which is what lets children use its
//! buffers without a copy.

use super::PooledBuffer;
use crate::{Channel, Command, Error, Io, IoPool, Op, Status};
use dma::SegmentRef;
use reactor::Ticks;
use std::collections::VecDeque;

/// As many as [`Finished::failed_bases`] has bits.
pub(super) const MAX_BASES: usize = u32::BITS as usize;

/// A request that may be given more children. It cannot finish until it is
/// [sealed](Children::seal).
#[must_use = "a parent must be sealed"]
pub struct Parent(u16);

/// A request whose children have all completed. It has yet to be completed itself.
pub struct Finished<S> {
    pub io: Io,
    pub state: S,
    /// The first error among the children, or `Ok`.
    pub status: Status,
    /// Bit `n` is set if a child failed on base `n`.
    pub failed_bases: u32,
    /// The one that was [attached](Children::attach_buffer), if any.
    pub buffer: Option<PooledBuffer>,
}

struct Entry<S> {
    request: Finished<S>,
    /// Its children in flight, plus one until it is sealed.
    unfinished: usize,
}

/// The requests that have children, by index.
struct Parents<S> {
    entries: Box<[Option<Entry<S>>]>,
    free: Vec<u16>,
    /// Those whose children have all completed, oldest first.
    finished: VecDeque<u16>,
}

impl<S> Parents<S> {
    #[inline]
    fn get(&mut self, index: u16) -> &mut Entry<S> {
        self.entries[usize::from(index)].as_mut().expect("a parent outlives its children")
    }

    /// Notes the end of one of the things that a parent waits for.
    #[inline]
    fn release(&mut self, index: u16) {
        let entry = self.get(index);
        entry.unfinished -= 1;
        if entry.unfinished == 0 {
            self.finished.push_back(index);
        }
    }
}

/// One reactor's child requests to a set of bases. `S` is what the layer keeps for each parent.
pub struct Children<S> {
    bases: Vec<Channel>,
    pool: IoPool,
    /// The index of each child's parent, by the child's [`Io::index`].
    parent_of: Box<[u16]>,
    parents: Parents<S>,
    now: Ticks,
}

impl<S> Children<S> {
    /// Sets aside room for `depth` parents, and for as many children on each base.
    pub fn new(bases: Vec<Channel>, depth: u16) -> Result<Self, Error> {
        assert!(bases.len() <= MAX_BASES);
        let capacity = depth.saturating_mul(bases.len() as u16);
        Ok(Self {
            bases,
            pool: IoPool::new(capacity).map_err(Error::opening_queue)?,
            parent_of: vec![0; capacity.into()].into(),
            parents: Parents {
                entries: (0..depth).map(|_| None).collect(),
                free: (0..depth).rev().collect(),
                finished: VecDeque::with_capacity(depth.into()),
            },
            now: 0,
        })
    }

    /// Call it at the start of each poll. Children are stamped with this time.
    #[inline]
    pub fn set_time(&mut self, now: Ticks) {
        self.now = now;
    }

    /// Whether there is room for another parent, with one child on each base.
    #[inline]
    pub fn has_room(&self) -> bool {
        !self.parents.free.is_empty() && self.pool.available() >= self.bases.len()
    }

    /// Whether there is room for another child of a parent that is here already.
    #[inline]
    pub fn has_room_for_child(&self) -> bool {
        self.pool.available() > 0
    }

    /// How many children are in flight.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.pool.in_flight()
    }

    pub fn base_count(&self) -> usize {
        self.bases.len()
    }

    /// Closes the bases from number `count` on. None of them may have a child in flight.
    pub fn truncate_bases(&mut self, count: usize) {
        self.bases.truncate(count);
    }

    /// Passes a request to a base unchanged, as its only child.
    pub fn forward(&mut self, io: Io, state: S, base: usize) {
        let command = io.command();
        let parent = self.adopt(io, state);
        self.submit(&parent, base, command, 0);
        self.seal(parent);
    }

    /// Makes a request a parent. There must be [room](Self::has_room).
    #[inline]
    pub fn adopt(&mut self, io: Io, state: S) -> Parent {
        let index = self.parents.free.pop().expect("the layer checked for room");
        let request = Finished { io, state, status: Status::Ok, failed_bases: 0, buffer: None };
        self.parents.entries[usize::from(index)] = Some(Entry { request, unfinished: 1 });
        Parent(index)
    }

    #[inline]
    pub fn io(&mut self, parent: &Parent) -> &Io {
        &self.parents.get(parent.0).request.io
    }

    /// Gives a parent an error, as if a child had failed.
    pub fn fail(&mut self, parent: &Parent, status: Status) {
        let request = &mut self.parents.get(parent.0).request;
        if request.status == Status::Ok {
            request.status = status;
        }
    }

    /// Starts a child whose data, if it has any, is the parent's from `skip_bytes` on.
    #[inline]
    pub fn submit(&mut self, parent: &Parent, base: usize, command: Command, skip_bytes: u64) {
        let io = &self.parents.get(parent.0).request.io;
        // SAFETY: the parent leaves `self.parents` only once `poll` has put its children back.
        let child = unsafe { self.pool.alloc_child(command, io, skip_bytes) };
        self.push(parent, base, child);
    }

    /// Keeps a buffer with a parent until it finishes. A parent can have one.
    pub fn attach_buffer(&mut self, parent: &Parent, buffer: PooledBuffer) {
        let place = &mut self.parents.get(parent.0).request.buffer;
        assert!(place.is_none(), "children may be using the parent's first buffer");
        *place = Some(buffer);
    }

    /// Starts a read or write whose data is the parent's attached buffer, from `skip_bytes` on.
    pub fn submit_buffered(
        &mut self,
        parent: &Parent,
        base: usize,
        command: Command,
        skip_bytes: usize,
    ) {
        let buffer = self.parents.get(parent.0).request.buffer.as_ref();
        let data =
            buffer.and_then(|it| it.as_segment().get(skip_bytes, command.len_bytes as usize));
        let data = data.expect("the parent has a buffer that is large enough");
        // SAFETY: the buffer stays with the parent, out of everybody's reach, until `poll` has put
        // the parent's children back.
        let child = unsafe { self.pool.alloc_with_data(command, &[data]) };
        self.push(parent, base, child);
    }

    /// Starts a write of `data` to the parent's own offset, in place of the parent's data.
    ///
    /// # Safety
    /// The memory must stay valid until the parent has finished.
    pub unsafe fn submit_write(&mut self, parent: &Parent, base: usize, data: &[SegmentRef<'_>]) {
        let Command { op, offset_bytes, durable, .. } = self.io(parent).command();
        assert_eq!(op, Op::Write);
        // SAFETY: the caller keeps the memory valid, and the child is put back before that ends.
        let child = unsafe { self.pool.alloc_write(offset_bytes, durable, data) };
        self.push(parent, base, child);
    }

    #[inline]
    fn push(&mut self, parent: &Parent, base: usize, child: Io) {
        self.parent_of[child.index()] = parent.0;
        self.parents.get(parent.0).unfinished += 1;
        self.bases[base].push(child, self.now);
    }

    /// Says that a parent will get no more children.
    #[inline]
    pub fn seal(&mut self, parent: Parent) {
        self.parents.release(parent.0);
    }

    /// Hands new children to the bases, and reaps those that have completed. Returns whether any
    /// had. Call it on every poll, and then [`next_finished`](Self::next_finished).
    #[inline]
    pub fn poll(&mut self) -> bool {
        let Self { bases, pool, parent_of, parents, now } = self;
        let in_flight_before = pool.in_flight();
        if in_flight_before == 0 {
            return false;
        }
        for (base, channel) in bases.iter_mut().enumerate() {
            channel.submit();
            channel.reap(*now, |child| {
                let (parent, status) = (parent_of[child.index()], child.status());
                pool.put(child);
                if status != Status::Ok {
                    let request = &mut parents.get(parent).request;
                    request.failed_bases |= 1 << base;
                    if request.status == Status::Ok {
                        request.status = status;
                    }
                }
                parents.release(parent);
            });
        }
        pool.in_flight() < in_flight_before
    }

    /// Removes the oldest parent whose children have all completed.
    #[inline]
    pub fn next_finished(&mut self) -> Option<Finished<S>> {
        let index = self.parents.finished.pop_front()?;
        self.parents.free.push(index);
        self.parents.entries[usize::from(index)].take().map(|entry| entry.request)
    }
}
