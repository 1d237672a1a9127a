//! Makes writes durable on a target that may ignore FUA, as SPDK's does. Such a write completes
//! only after a flush that was sent after it has succeeded. Writes that the target completes while
//! a flush is in flight share the next flush.

use nvme_spec::Status;
use std::collections::VecDeque;

pub(super) struct WriteThrough {
    /// For each command identifier, the namespace of a write in flight that will need a flush.
    namespaces: Box<[Option<u32>]>,
    /// The identifiers and namespaces of completed writes that no flush covers yet.
    unflushed: Vec<(u16, u32)>,
    /// The writes that the flush in flight covers. The flush reuses the first one's identifier.
    flushing: Vec<u16>,
    answers: VecDeque<(u16, Status)>,
}

impl WriteThrough {
    pub fn new(capacity: usize) -> Self {
        Self {
            namespaces: vec![None; capacity].into(),
            unflushed: Vec::with_capacity(capacity),
            flushing: Vec::with_capacity(capacity),
            answers: VecDeque::with_capacity(capacity),
        }
    }

    pub fn note_write(&mut self, id: u16, nsid: u32) {
        self.namespaces[usize::from(id)] = Some(nsid);
    }

    /// Handles the completion of any command.
    pub fn complete(&mut self, id: u16, status: Status, is_flush: bool) {
        if is_flush && !status.is_success() {
            // The cache may have been lost, and the next flush would then succeed without these
            // writes.
            self.answers.extend(self.unflushed.drain(..).map(|(id, _)| (id, status)));
        }
        if self.flushing.first() == Some(&id) {
            return self.answers.extend(self.flushing.drain(..).map(|id| (id, status)));
        }
        match self.namespaces[usize::from(id)].take() {
            Some(nsid) if status.is_success() => self.unflushed.push((id, nsid)),
            _ => self.answers.push_back((id, status)),
        }
    }

    /// The identifier and namespace of a flush that the caller must send now.
    pub fn next_flush(&mut self) -> Option<(u16, u32)> {
        let &(id, nsid) = self.unflushed.first().filter(|_| self.flushing.is_empty())?;
        let covered = self.unflushed.extract_if(.., |(_, other)| *other == nsid);
        self.flushing.extend(covered.map(|(id, _)| id));
        Some((id, nsid))
    }

    pub fn next_answer(&mut self) -> Option<(u16, Status)> {
        self.answers.pop_front()
    }
}
