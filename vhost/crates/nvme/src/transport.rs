//! The traits that separate the driver from its transports, which are PCIe and fabrics.

use crate::quirks::Quirks;
use crate::{Error, Identity, InvalidArgument, Options};
use dma::{SegmentMut, SegmentRef};
use nvme_spec::dwords::feature;
use nvme_spec::event::Event;
use nvme_spec::{Command, Status};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// An admin queue. One thread at a time uses it, and its methods may block.
pub trait Admin {
    /// Whether a namespace may use another command set than NVM, such as the zoned one.
    fn has_other_command_sets(&self) -> bool;

    /// The NQN of a subsystem on a fabric.
    fn subsystem(&self) -> Option<&str> {
        None
    }

    fn quirks(&self) -> Quirks {
        Quirks::default()
    }

    /// Executes an admin command that reads at most a page. Returns dword 0 of its completion.
    fn admin(&mut self, command: Command, into: &mut [u8]) -> Result<u32, Error>;

    /// Asks for `count` I/O queues, at least one, and returns how many the controller grants.
    fn negotiate_queues(&mut self, count: u16) -> Result<u32, Error> {
        let command =
            Command::set_feature(feature::NUMBER_OF_QUEUES, feature::encode_queue_count(count));
        Ok(feature::decode_queue_count(self.admin(command, &mut [])?))
    }

    /// The same, but fails unless it grants them all.
    fn request_queues(&mut self, count: u16) -> Result<(), Error> {
        let granted = self.negotiate_queues(count)?;
        if granted < count.into() {
            return Err(InvalidArgument::TooFewQueues { granted, cores: count }.into());
        }
        Ok(())
    }
}

/// The control side of a drive on this host.
pub trait Transport: Admin + Send + 'static {
    type Queue: TransportQueue;

    fn numa_node(&self) -> Option<u32>;

    /// Resets the controller and enables it with only its admin queue.
    fn start(&mut self) -> Result<(), Error>;

    /// Makes a queue for each of `count` threads, out of `granted` of the drive's queue pairs.
    fn connect(
        &mut self,
        count: u16,
        granted: u16,
        identity: &Identity,
        options: &Options,
    ) -> Result<Vec<Self::Queue>, Error>;

    /// Sends an Asynchronous Event Request. Call it once after each start.
    fn request_event(&mut self);

    /// Returns the event that has arrived, if one has, and requests the next.
    fn take_event(&mut self) -> Option<Event>;

    /// Fails if the controller was removed, has stopped or reports a fatal error.
    fn check(&mut self) -> Result<(), Error>;

    /// Tells the controller that power may go, and waits until it has saved its cache.
    fn shut_down(&mut self) -> Result<(), Error>;

    /// Once this returns, the controller touches no memory.
    fn halt(&mut self);

    /// A descriptor that becomes readable when the kernel asks for the device back.
    fn unplugged(&self) -> BorrowedFd<'_>;
}

/// Part of a request's data.
#[derive(Clone, Copy)]
pub struct Data<'a> {
    pub segments: &'a [SegmentRef<'a>],
    pub offset_bytes: usize,
    pub len_bytes: usize,
    pub block_bytes: usize,
    pub is_read: bool,
}

/// A transport's side of one I/O queue pair. No method blocks. The caller gives each command in
/// flight a distinct identifier below `capacity`.
pub trait TransportQueue: Send + 'static {
    fn capacity(&self) -> u16;

    /// Called before each batch of sends.
    fn begin_batch(&mut self);

    /// Queues one command with all of `segments` as its data. Returns false, having done nothing,
    /// if the data must be split or copied first.
    ///
    /// # Safety
    /// The list and its memory must stay valid until the command has completed or this queue has
    /// been dropped. For a read, the memory must be writable.
    unsafe fn send_whole(&mut self, id: u16, command: Command, segments: &[SegmentRef<'_>])
    -> bool;

    /// Like [`send_whole`](Self::send_whole), for a short request that it has turned down. The data
    /// goes through a bounce buffer, so the command's completion needs [`end_part`](Self::end_part).
    ///
    /// # Safety
    /// As for [`send_whole`](Self::send_whole).
    unsafe fn send_copied(
        &mut self,
        _id: u16,
        _command: Command,
        _segments: &[SegmentRef<'_>],
        _len_bytes: usize,
    ) -> bool {
        false
    }

    /// Queues a command for as many whole blocks from the start of `data` as one can carry, and
    /// returns their length. Returns `None` if another part must complete first.
    ///
    /// # Safety
    /// As for [`send_whole`](Self::send_whole).
    unsafe fn send_part(
        &mut self,
        id: u16,
        data: Data<'_>,
        command: impl FnOnce(usize) -> Command,
    ) -> Option<usize>;

    /// Queues a command with a copy of a few bytes of data, or with none.
    fn send_small(&mut self, id: u16, command: Command, bytes: &[u8]);

    /// Frees what a completed part used. For a successful read, pass the request's buffers, so that
    /// data in a bounce buffer is copied to them. Otherwise pass none.
    ///
    /// # Safety
    /// [`finish_copies`](Self::finish_copies) must be called before the request's buffers become
    /// invalid, and before the next command is sent.
    unsafe fn end_part(&mut self, _id: u16, _segments: &[SegmentMut<'_>]) {}

    /// Makes the copies to and from bounce buffers, which are put off so that they form a batch.
    fn finish_copies(&mut self) {}

    /// Tells the controller about the commands that were queued.
    fn ring_doorbell(&mut self);

    /// The identifier and status of the next completion. The identifier comes from the drive and
    /// has not been checked.
    fn next_completion(&mut self) -> Option<(u16, Status)>;

    /// If an optional kind of SGL has been sent, sends no more of them and returns true.
    fn give_up_sgls(&mut self) -> bool {
        false
    }

    /// How many parts have gone through a bounce buffer since the last call.
    fn take_bounces(&mut self) -> u64;

    /// A descriptor that signals completions, or `None` if the queue must be polled.
    fn signal(&self) -> Option<&Arc<OwnedFd>> {
        None
    }

    /// Prepares for the thread to sleep. Returns whether `signal` will report the next completion.
    fn arm(&mut self) -> bool {
        false
    }
}

/// Calls `ask` at growing intervals until it returns a value or `timeout` has passed.
pub fn wait<T>(
    what: &'static str,
    timeout: Duration,
    mut ask: impl FnMut() -> Result<Option<T>, Error>,
) -> Result<T, Error> {
    let start = Instant::now();
    loop {
        // Read the clock first, so that a thread that was descheduled still asks once more.
        let waited = start.elapsed();
        match ask()? {
            Some(answer) => return Ok(answer),
            None if waited > timeout => return Err(Error::Timeout(what)),
            None => std::thread::sleep((waited / 8).min(Duration::from_millis(10))),
        }
    }
}
