//! Carries out first writes on the reactor that received them. All of a store's volumes on a
//! reactor share one [`FirstWriter`], so the writes of one turn form a batch and share a commit.
//!
//! The store plans each batch and decides when it may go on. A write that the store refuses, or
//! whose batch fails, returns to its queue, which hands it to the store's thread.

mod transfers;

use crate::shared_store::{Admitted, Locked, SharedStore};
use crate::volume::Volume;
use crate::worker::Message;
use bdev::{Error, Io, IoList, Status};
use lvol::{Admission, Batch, PAGE_BYTES, VolumeId};
use reactor::{Mailbox, MailboxSender, Poll, Poller, Ticks, Waker, clock};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use transfers::Transfers;

/// How often a writer that would sleep looks whether another reactor has let it go on.
const RECHECK_PERIOD: Duration = Duration::from_micros(20);

thread_local! {
    /// This reactor's writers, one for each store. Each is owned by the queues that use it.
    static WRITERS: RefCell<Vec<(*const SharedStore, Weak<FirstWriter>)>> = RefCell::default();
}

/// The queue that a write came from.
struct Origin {
    volume: VolumeId,
    returned: RefCell<IoList>,
    waker: Waker,
}

struct Write {
    io: Io,
    origin: Rc<Origin>,
}

impl Write {
    fn return_to_queue(self) {
        self.origin.returned.borrow_mut().push(self.io);
        self.origin.waker.wake();
    }
}

/// One volume's connection to its reactor's writer.
pub struct FirstWrites {
    writer: Rc<FirstWriter>,
    origin: Rc<Origin>,
}

impl FirstWrites {
    /// `waker` is woken when a write is [returned](Self::take_returned).
    pub fn open(volume: &Volume, waker: &Waker) -> Result<Self, Error> {
        let origin =
            Origin { volume: volume.id, returned: RefCell::default(), waker: waker.clone() };
        Ok(Self { writer: FirstWriter::of(volume)?, origin: Rc::new(origin) })
    }

    pub fn submit(&self, io: Io) {
        self.writer.batches.borrow_mut().new.push_back(Write { io, origin: self.origin.clone() });
        self.writer.waker.wake();
    }

    /// Whether the writer has none of this volume's writes.
    pub fn is_idle(&self) -> bool {
        Rc::strong_count(&self.origin) == 1
    }

    /// The writes that need the store's thread.
    pub fn take_returned(&self) -> IoList {
        self.origin.returned.take()
    }
}

struct FirstWriter {
    store: Arc<SharedStore>,
    batches: RefCell<Batches>,
    waker: Waker,
}

impl FirstWriter {
    fn of(volume: &Volume) -> Result<Rc<Self>, Error> {
        let key = Arc::as_ptr(&volume.shared_store);
        let known = WRITERS.with_borrow_mut(|writers| {
            writers.retain(|(_, writer)| writer.strong_count() > 0);
            writers.iter().find(|(store, _)| *store == key)?.1.upgrade()
        });
        if let Some(writer) = known {
            return Ok(writer);
        }
        let waker = Waker::new();
        let batches = RefCell::new(Batches::new(volume, &waker)?);
        let writer = Rc::new(Self { store: volume.shared_store.clone(), batches, waker });
        WRITERS.with_borrow_mut(|writers| writers.push((key, Rc::downgrade(&writer))));
        reactor::spawn(&writer.waker, WriterPoller(Rc::downgrade(&writer)));
        Ok(writer)
    }
}

impl Drop for FirstWriter {
    fn drop(&mut self) {
        // Its poller then finds it gone, and ends.
        self.waker.wake();
    }
}

struct WriterPoller(Weak<FirstWriter>);

impl Poller for WriterPoller {
    fn poll(&mut self, now: Ticks) -> Poll {
        let Some(writer) = self.0.upgrade() else { return Poll::Finished };
        let mut batches = writer.batches.borrow_mut();
        let worked = batches.poll(&writer.store, now);
        if !worked && batches.may_wait_for_others {
            writer.waker.wake_at(now + clock::ticks(RECHECK_PERIOD));
        }
        Poll::busy_if(worked)
    }

    fn is_helper(&self) -> bool {
        true
    }
}

/// Whether a writer may start batches.
#[derive(PartialEq)]
enum Entry {
    NotAsked,
    TurnedAway,
    Admitted,
}

struct Batches {
    /// The writes that are in no batch yet.
    new: VecDeque<Write>,
    /// Those that wait for a batch which is changing one of their clusters.
    blocked: VecDeque<Write>,
    /// By ascending number, each with its writes.
    started: Vec<(Batch, Vec<Write>)>,
    transfers: Transfers,
    page: Box<[u8; PAGE_BYTES]>,
    /// Whether I/O has ended that lets a batch take its next step.
    is_step_due: bool,
    /// Whether other reactors had batches at the last step, which ours may be waiting for.
    may_wait_for_others: bool,
    seen_progress: u64,
    entry: Entry,
    admissions: Mailbox<Admitted>,
    address: MailboxSender<Admitted>,
    thread: mpsc::Sender<Message>,
}

impl Batches {
    fn new(volume: &Volume, waker: &Waker) -> Result<Self, Error> {
        let (admissions, address) = Mailbox::new(waker).map_err(Error::opening_queue)?;
        Ok(Self {
            new: VecDeque::new(),
            blocked: VecDeque::new(),
            started: Vec::new(),
            transfers: Transfers::new(&volume.device, waker)?,
            page: Box::new([0; PAGE_BYTES]),
            is_step_due: false,
            may_wait_for_others: false,
            seen_progress: 0,
            entry: Entry::NotAsked,
            admissions,
            address,
            thread: volume.store.clone(),
        })
    }

    /// Returns whether it did anything, or must be polled again at once.
    fn poll(&mut self, shared: &SharedStore, now: Ticks) -> bool {
        let mut worked = self.transfers.reap(now, |number, len_bytes, status| {
            let place = self.started.binary_search_by_key(&number, |(batch, _)| batch.number());
            let (batch, _) = &mut self.started[place.expect("a batch outlives its I/O")];
            batch.note_data(len_bytes, status);
            self.is_step_due |= batch.has_ended_data();
        });
        if self.entry == Entry::TurnedAway && self.admissions.receive().is_some() {
            self.entry = Entry::Admitted;
        }
        if self.is_step_due
            || self.transfers.has_ended_page()
            || self.may_wait_for_others && shared.progress() != self.seen_progress
            || !self.new.is_empty() && self.entry != Entry::TurnedAway
        {
            worked = true;
            if let Some(mut locked) = shared.try_lock() {
                self.step(shared, &mut locked, now);
            }
        }
        self.transfers.submit(now);
        worked
    }

    fn step(&mut self, shared: &SharedStore, locked: &mut Locked<'_>, now: Ticks) {
        self.is_step_due = false;
        if !self.started.is_empty() {
            self.commit(locked, now);
            self.finish(locked);
        }
        if std::mem::replace(&mut self.seen_progress, shared.progress()) != self.seen_progress {
            // They are older, so they go first.
            self.blocked.drain(..).rev().for_each(|write| self.new.push_front(write));
        }
        if !self.new.is_empty() && self.entry == Entry::NotAsked {
            let is_admitted = locked.enter(&self.address);
            self.entry = if is_admitted { Entry::Admitted } else { Entry::TurnedAway };
        }
        if self.entry == Entry::Admitted {
            while !self.new.is_empty() {
                self.start(locked, now);
            }
            self.entry = Entry::NotAsked;
            locked.remove_user();
        }
        let has_writes = !self.started.is_empty() || !self.blocked.is_empty();
        self.may_wait_for_others = has_writes && locked.users() > self.started.len();
    }

    /// Makes a batch of the oldest new writes, and starts writing its data.
    fn start(&mut self, locked: &mut Locked<'_>, now: Ticks) {
        let store = locked.store();
        let (mut batch, mut writes) = (store.new_batch(), Vec::new());
        while !batch.is_full()
            && let Some(write) = self.new.pop_front()
        {
            match store.admit_write(&mut batch, write.origin.volume, write.io.command()) {
                Admission::Planned => writes.push(write),
                Admission::Blocked => self.blocked.push_back(write),
                Admission::Refused => write.return_to_queue(),
            }
        }
        if !writes.is_empty() {
            let data = store.start_batch(&mut batch);
            // SAFETY: the writes stay in `started` until all of the batch's data has been reported.
            unsafe { self.transfers.write_data(batch.number(), &data, |it| &writes[it].io, now) };
            self.started.push((batch, writes));
            locked.add_user();
        }
    }

    /// Reports the commits that have been written, and starts those that are due.
    fn commit(&mut self, locked: &mut Locked<'_>, now: Ticks) {
        while let Some((write, status)) = self.transfers.take_ended_page() {
            locked.store().end_commit(write, status);
            locked.note_progress();
        }
        while self.transfers.has_room_for_page()
            && let batches = self.started.iter_mut().map(|(batch, _)| batch)
            && let Some(write) = locked.store().start_commit(batches, &mut self.page)
        {
            self.transfers.write_page(write, &self.page, now);
        }
    }

    /// Answers the writes of the batches that have ended.
    fn finish(&mut self, locked: &mut Locked<'_>) {
        let (store, before) = (locked.store(), self.started.len());
        while let Some(place) = self.started.iter().position(|(batch, _)| store.has_ended(batch)) {
            let (batch, writes) = self.started.remove(place);
            if store.finish_batch(batch) {
                writes.into_iter().for_each(|write| write.io.complete(Status::Ok));
            } else {
                writes.into_iter().for_each(Write::return_to_queue);
                // If its commit was refused, later batches have not been offered theirs yet.
                self.is_step_due = true;
            }
        }
        if self.started.len() == before {
            return;
        }
        crate::worker::publish_space(store);
        if locked.has_new_background_work() {
            self.thread.send(Message::Wake).expect("a store outlives its volumes' claims");
        }
        locked.note_progress();
        (self.started.len()..before).for_each(|_| locked.remove_user());
    }
}
