//! The controller's side of a pair of [`Rings`](super::rings::Rings), for software that stands in
//! for a drive. It fetches commands and posts completions.

use dma::SegmentMut;
use dma::iommu::{Iova, View};
use nvme_spec::{Command, Completion, Status};
use zerocopy::IntoBytes;

/// A submission or completion queue in the host's memory.
#[derive(Clone, Copy, Default)]
pub struct Ring {
    memory: SegmentMut<'static>,
    pub entries: usize,
    pub head: usize,
    pub tail: usize,
}

impl Ring {
    pub fn new(address: u64, entries: usize, entry_bytes: usize) -> Option<Self> {
        let mut view = View::default();
        view.refresh();
        // SAFETY: the driver keeps a queue's memory until it has disabled the controller.
        let memory = unsafe { view.locate(Iova(address), entries * entry_bytes) }?;
        Some(Self { memory, entries, head: 0, tail: 0 })
    }

    #[inline]
    fn after(&self, index: usize) -> usize {
        if index + 1 == self.entries { 0 } else { index + 1 }
    }
}

#[derive(Default)]
pub struct ControllerSide {
    pub submissions: Ring,
    pub completions: Ring,
    /// Whether the completions have wrapped an odd number of times.
    wrapped: bool,
}

impl ControllerSide {
    /// The command at the head of the submission queue, which stays there until `consume`.
    #[inline]
    pub fn peek(&self) -> Option<Command> {
        let Ring { memory, head, tail, .. } = self.submissions;
        (head != tail).then(|| {
            let mut command = Command::default();
            memory.split_at(head * Command::BYTES).1.read(command.as_mut_bytes());
            command
        })
    }

    #[inline]
    pub fn consume(&mut self) {
        self.submissions.head = self.submissions.after(self.submissions.head);
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.completions.after(self.completions.tail) != self.completions.head
    }

    /// How many completions can be posted.
    pub fn room(&self) -> usize {
        let Ring { entries, head, tail, .. } = self.completions;
        if head > tail { head - tail - 1 } else { (head + entries - tail).saturating_sub(1) }
    }

    #[inline]
    pub fn post(&mut self, queue_id: usize, command_id: u16, result: Result<u32, Status>) {
        let mut completion = Completion {
            result: u64::from(result.unwrap_or(0)).into(),
            sqhd: (self.submissions.head as u16).into(),
            sqid: (queue_id as u16).into(),
            ..Completion::new(command_id, result.err().unwrap_or(Status::SUCCESS))
        };
        completion.phase_and_status |= u16::from(!self.wrapped);
        let ring = &mut self.completions;
        ring.memory.split_at(ring.tail * Completion::BYTES).1.write(completion.as_bytes());
        ring.tail = ring.after(ring.tail);
        self.wrapped ^= ring.tail == 0;
    }
}
