//! Lets several threads use one of a drive's queue pairs, if it grants fewer than there are threads.
//!
//! Each thread has rings of its own as usual, but their doorbells lead here. A thread that rings
//! passes its commands on under new identifiers, and sorts the drive's completions by thread. It
//! never waits for another thread: if one is at work here, it tries again on its next poll.

use super::controller_side::{ControllerSide, Ring};
use super::function::RegisterWrite;
use super::rings::Rings;
use crate::Error;
use nvme_spec::{Command, Completion, Status, register};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

struct SharedQueue {
    rings: Rings,
    /// For each identifier that the drive has, the member that sent the command, and its own one.
    senders: Box<[Option<(usize, u16)>]>,
    free_ids: Vec<u16>,
    /// The commands that wait for an identifier, each with its member.
    backlog: VecDeque<(usize, Command)>,
    /// For each member, the completions that it has yet to take.
    answers: Box<[VecDeque<(u16, Status)>]>,
}

impl SharedQueue {
    fn exchange(&mut self, caller: usize) {
        while let Some(done) = self.rings.pop() {
            let id = done.cid.get();
            let sender = self.senders.get_mut(usize::from(id)).and_then(Option::take);
            self.free_ids.extend(sender.map(|_| id));
            // The caller has the drive reset when it is given an identifier that cannot be in use.
            let (member, own_id) = sender.unwrap_or((caller, u16::MAX));
            self.answers[member].push_back((own_id, done.status()));
        }
        let count = self.free_ids.len().min(self.backlog.len());
        for (member, command) in self.backlog.drain(..count) {
            let id = self.free_ids.pop().expect("they were counted");
            self.senders[usize::from(id)] = Some((member, command.cid.get()));
            self.rings.push(command.with_cid(id));
        }
        if count > 0 {
            self.rings.ring_doorbell();
        }
    }
}

/// The doorbells of one thread's rings.
struct Member {
    index: usize,
    /// Only the thread that has the rings takes this lock.
    side: Mutex<ControllerSide>,
    shared: Arc<Mutex<SharedQueue>>,
}

impl RegisterWrite for Member {
    fn write(&self, offset: usize, value: u32) {
        let side = &mut *self.side.lock().unwrap();
        match offset {
            register::DOORBELLS => side.submissions.tail = value as usize,
            _ => side.completions.head = value as usize,
        }
        let Ok(mut shared) = self.shared.try_lock() else { return };
        while let Some(command) = side.peek() {
            side.consume();
            shared.backlog.push_back((self.index, command));
        }
        shared.exchange(self.index);
        while side.has_room()
            && let Some((id, status)) = shared.answers[self.index].pop_front()
        {
            side.post(0, id, Err(status));
        }
    }

    fn needs_polling(&self) -> bool {
        true
    }
}

/// Returns `count` pairs of rings, each as deep as `rings`, whose commands all go through those.
pub fn share(rings: Rings, count: usize, node: Option<u32>) -> Result<Vec<Rings>, Error> {
    let capacity = rings.capacity();
    let shared = Arc::new(Mutex::new(SharedQueue {
        rings,
        senders: vec![None; capacity.into()].into(),
        free_ids: (0..capacity).collect(),
        backlog: VecDeque::with_capacity(count * usize::from(capacity)),
        answers: (0..count).map(|_| VecDeque::with_capacity(capacity.into())).collect(),
    }));
    let entries = capacity + 1;
    let member = |index| {
        let member = Arc::new(Member { index, side: Mutex::default(), shared: shared.clone() });
        let rings = Rings::new(member.clone(), 0, size_of::<u32>(), entries, entries, node)?;
        let ring = |address, entry_bytes| {
            Ring::new(address, entries.into(), entry_bytes).expect("the rings are exposed")
        };
        let mut side = member.side.lock().unwrap();
        side.submissions = ring(rings.submissions().0, Command::BYTES);
        side.completions = ring(rings.completions().0, Completion::BYTES);
        Ok(rings)
    };
    (0..count).map(member).collect()
}
