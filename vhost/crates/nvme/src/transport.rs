//! What the command layer needs of a way to a drive.

use crate::command::{Command, Outcome, opcode};
use crate::{Error, Identity, Options};
use dma::Segment;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// An admin queue. One thread at a time uses it, and may wait.
pub trait Admin {
    /// Whether a namespace may be of another kind than plain blocks.
    fn has_other_command_sets(&self) -> bool;

    /// The NQN of a subsystem on a fabric.
    fn subsystem(&self) -> Option<&str> {
        None
    }

    /// Carries out an admin command that reads at most a page. Returns the completion's first word.
    fn admin(&mut self, command: Command, into: &mut [u8]) -> Result<u32, Error>;

    /// Asks for `count` I/O queues, at least one.
    fn ask_for_queues(&mut self, count: u16) -> Result<(), Error> {
        const NUMBER_OF_QUEUES: u32 = 7;
        let wanted = u32::from(count - 1) * 0x1_0001;
        let granted =
            self.admin(Command::new(opcode::SET_FEATURES, 0, NUMBER_OF_QUEUES, wanted), &mut [])?;
        let granted = (granted & 0xffff).min(granted >> 16) + 1;
        if granted < count.into() {
            return Err(Error::Invalid(format!(
                "the drive has {granted} queues, and each of {count} cores needs one; use fewer cores"
            )));
        }
        Ok(())
    }
}

/// The control side of a drive on this host.
pub trait Transport: Admin + Send + 'static {
    type Wire: Wire;

    /// Resets the controller and enables it with only its admin queue.
    fn start(&mut self) -> Result<(), Error>;

    /// Makes I/O queue pair `id`, which counts from 1.
    fn connect(
        &mut self,
        id: u16,
        identity: &Identity,
        options: &Options,
    ) -> Result<Self::Wire, Error>;

    /// Fails if the controller is gone or has given up.
    fn check(&mut self) -> Result<(), Error>;

    /// Tells the controller that power may go, and waits until it has saved its cache.
    fn shut_down(&mut self) -> Result<(), Error>;

    /// Once this returns, the controller touches no memory.
    fn halt(&mut self);

    /// Readable once the drive is being taken away.
    fn unplugged(&self) -> BorrowedFd<'_>;
}

/// Part of a request's data.
#[derive(Clone, Copy)]
pub struct Data<'a> {
    pub segments: &'a [Segment],
    pub offset_bytes: usize,
    pub len_bytes: usize,
    pub block_bytes: usize,
    pub is_read: bool,
}

/// One queue pair. It never waits. Callers keep identifiers below `capacity` and distinct.
pub trait Wire: Send + 'static {
    fn capacity(&self) -> u16;

    /// Called before each run of sends.
    fn begin(&mut self);

    /// Sends a command with all of `segments` as its data, if they can go as they are.
    fn send_whole(&mut self, id: u16, command: Command, segments: &[Segment]) -> bool;

    /// Sends as many whole blocks from the start of `data` as one command can carry, and returns
    /// their length. `None` means that it must wait for another part to end.
    fn send_part(
        &mut self,
        id: u16,
        data: Data<'_>,
        command: impl FnOnce(usize) -> Command,
    ) -> Option<usize>;

    /// Sends a command with a copy of a few bytes, or with no data.
    fn send_small(&mut self, id: u16, command: Command, bytes: &[u8]);

    /// Ends a part. If it succeeded, its data is in `segments` on return.
    fn end_part(&mut self, id: u16, segments: Option<&[Segment]>);

    /// Tells the controller of what was sent.
    fn ring(&mut self);

    /// The next completion. Its identifier is the drive's word, and unchecked.
    fn next(&mut self) -> Option<(u16, Outcome)>;

    /// How many parts were copied since the last call.
    fn take_bounces(&mut self) -> u64;

    /// What signals an answer, unless the wire must be polled.
    fn signal(&self) -> Option<&Arc<OwnedFd>> {
        None
    }

    /// Called before a sleep. Returns whether `signal` will tell of the next answer.
    fn arm(&mut self) -> bool {
        false
    }
}

/// Asks, at growing intervals, until there is an answer.
pub fn wait<T>(
    what: &'static str,
    timeout: Duration,
    mut ask: impl FnMut() -> Result<Option<T>, Error>,
) -> Result<T, Error> {
    let start = Instant::now();
    loop {
        // Read first, so that a thread that was kept off its core still asks once more.
        let waited = start.elapsed();
        match ask()? {
            Some(answer) => return Ok(answer),
            None if waited > timeout => return Err(Error::Timeout(what)),
            None => std::thread::sleep((waited / 8).min(Duration::from_millis(10))),
        }
    }
}
